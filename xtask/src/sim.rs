//! `cargo xtask sim`: builds and runs the simulation in `tests/sim`.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::workspace::Build;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Use the dev profile, which checks for overflow
    #[arg(long)]
    debug: bool,
    /// For the simulation: --seeds N, --seed S, --help
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    rest: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let build = Build::locate(args.debug)?;
    build.compile_packages(&["uct-tests"])?;
    let status = Command::new(build.product("uct-sim"))
        .args(&args.rest)
        .status();
    let status = status.context("cannot run uct-sim")?;
    ensure!(status.success(), "the simulation failed ({status})");
    Ok(())
}
