//! `mlx5-emu run`: runs a command with software ConnectX adapters in place of the host's.

mod child;
mod library;
mod options;
mod report;
mod scratch;

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use mlx5_emu_shm::Session;

use crate::options::{Cli, Run};
use crate::report::{Report, say};
use crate::scratch::Scratch;

/// The command succeeded, but a NIC saw a violation.
const VIOLATION: u8 = 99;
/// The launcher itself failed. This and the next two are the statuses of `env` and `timeout`.
const LAUNCHER_FAILED: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

fn main() -> ExitCode {
    let Cli::Run(options) = Cli::parse();
    ExitCode::from(run(&options).unwrap_or_else(|error| {
        say(&format!("{error:#}"));
        LAUNCHER_FAILED
    }))
}

fn run(options: &Run) -> Result<u8> {
    let library = library::find()?;
    let report = Report::prepare(options)?;
    let scratch = Scratch::new()?;
    let session = Session::create(scratch.path(), options.settings()?)
        .with_context(|| format!("cannot set up the devices in {}", scratch.path().display()))?;

    let (program, arguments) = options.command.split_first().context("no command")?;
    let mut command = Command::new(program);
    command.args(arguments).envs(session.environment()).env(
        "LD_PRELOAD",
        library::preload_list(&library, scratch.path())?,
    );
    if let Some(bytes) = session.settings().memlock {
        child::show_memlock_limit(bytes);
    }
    let status = match child::run(command) {
        Ok(status) => status,
        Err(error) => {
            say(&format!("cannot run {}: {error}", program.display()));
            let missing = error.kind() == std::io::ErrorKind::NotFound;
            return Ok(if missing { NOT_FOUND } else { CANNOT_EXECUTE });
        }
    };
    let clean = report.finish(&session)?;
    Ok(if status == 0 && !clean {
        VIOLATION
    } else {
        status
    })
}
