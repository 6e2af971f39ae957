//! Development tasks, run as `cargo xtask TASK`.

use clap::Parser;

#[derive(Parser)]
#[command(about = "Development tasks")]
enum Task {}

fn main() -> anyhow::Result<()> {
    match Task::try_parse()? {}
}
