//! `cargo xtask sim`: builds and runs the simulation in `tests/sim`.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::workspace::root;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Use the dev profile, which checks for overflow
    #[arg(long)]
    debug: bool,
    /// Build with the feature `trace`, so that the subscriber also panics at WQEs and CQEs
    #[arg(long)]
    trace: bool,
    /// For the simulation: --seeds N, --seed S, --help
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    rest: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let status = Command::new(env!("CARGO"))
        .args(["run", "--package=uct-tests", "--bin=uct-sim"])
        .args((!args.debug).then_some("--release"))
        .args(args.trace.then_some("--features=trace"))
        .arg("--")
        .args(&args.rest)
        .current_dir(root())
        .status();
    let status = status.context("cannot run cargo")?;
    ensure!(status.success(), "the simulation failed ({status})");
    Ok(())
}
