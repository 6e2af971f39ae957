//! Running commands under `mlx5-emu run`.

use std::ffi::OsStr;
use std::fs;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::pair::{Pair, PairOutput};
use crate::process::{Cmd, Output};
use crate::stats::Stats;
use crate::workspace::Build;

/// The launcher with its options. Each run gets a fabric of its own.
#[derive(Clone)]
#[must_use]
pub struct Emu {
    launcher: Cmd,
}

impl Emu {
    pub fn new(build: &Build) -> Self {
        Self {
            launcher: Cmd::new(build.product("mlx5-emu")).arg("run"),
        }
    }

    /// Adds launcher options, as in `"--link roce --no-devx"`.
    pub fn options(self, options: &str) -> Self {
        Self {
            launcher: self.launcher.words(options),
        }
    }

    /// Adds one launcher argument that may hold spaces, such as a path.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        Self {
            launcher: self.launcher.arg(arg),
        }
    }

    /// The launcher's command line around `cmd`, for a run that is meant to fail or be killed.
    pub fn wrap(&self, cmd: &Cmd) -> Cmd {
        self.launcher.clone().arg("--").wrapping(cmd)
    }

    /// Runs `cmd`, and fails if it does or if the NIC saw a violation.
    pub fn run(&self, cmd: &Cmd) -> Result<(Output, Stats)> {
        let (output, stats) = self.counted(cmd)?;
        Ok((output.success()?, stats?))
    }

    /// Runs a server and its client on one fabric, and fails if either does or if the NIC saw a
    /// violation.
    pub fn run_pair(&self, pair: &Pair) -> Result<(PairOutput, Stats)> {
        let (output, stats) = self.pair_output(pair)?;
        Ok((output.success()?, stats))
    }

    /// Like [`Emu::run_pair`], but leaves the two exit statuses to the caller.
    pub fn pair_output(&self, pair: &Pair) -> Result<(PairOutput, Stats)> {
        let file = NamedTempFile::new()?;
        serde_json::to_writer(&file, pair)?;
        let (mut launcher, stats) = self.counted(&Cmd::xtask()?.arg("pair").arg(file.path()))?;
        let output: PairOutput = serde_json::from_str(&launcher.stdout)
            .with_context(|| format!("the pair did not run\n{launcher}"))?;
        launcher.stdout.clear();
        ensure!(
            launcher.status().success(),
            "the launcher failed\n{launcher}{output}"
        );
        Ok((output, stats?))
    }

    /// Runs `cmd` with counters. The caller checks the output first, since a failed command explains
    /// missing counters.
    fn counted(&self, cmd: &Cmd) -> Result<(Output, Result<Stats>)> {
        let file = NamedTempFile::new()?;
        let counting = self.clone().arg("--stats-json").arg(file.path());
        let output = counting.wrap(cmd).output()?;
        let stats = Stats::from_json(&fs::read_to_string(&file)?);
        Ok((output, stats.context("the launcher wrote no counters")))
    }
}
