//! The files that a run writes, and what is said when it ends.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use mlx5_emu_fabric::Session;
use serde_json::Value;

use crate::options::Run;
use crate::say;

pub struct Report {
    print_counters: bool,
    counters_file: Option<File>,
}

impl Report {
    /// Creates every output file, so that a bad path fails before the command starts.
    pub fn prepare(options: &Run) -> Result<Report> {
        options.trace_json.as_deref().map(create).transpose()?;
        options.pcap.as_deref().map(create).transpose()?;
        let counters_file = options.stats_json.as_deref().map(create).transpose()?;
        Ok(Report {
            print_counters: options.stats,
            counters_file,
        })
    }

    /// Reports the counters and the violations, and says whether there were none of the latter.
    pub fn finish(self, session: &Session) -> Result<bool> {
        let counters = session.counters().context("cannot read the counters")?;
        if self.print_counters {
            let mut table = String::from("counts over all processes");
            tabulate(&mut table, "", &counters);
            say(&table);
        }
        if let Some(mut file) = self.counters_file {
            writeln!(file, "{counters}").context("cannot write the file of --stats-json")?;
        }
        let violations = session.violations().context("cannot read the violations")?;
        match &violations[..] {
            [] => {}
            [only] => say(&format!("the run failed with a violation: {only}")),
            [first, ..] => {
                let count = violations.len();
                say(&format!(
                    "the run failed with {count} violations, the first being: {first}"
                ));
            }
        }
        Ok(violations.is_empty())
    }
}

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Adds a line for each counter that is not zero.
fn tabulate(table: &mut String, name: &str, value: &Value) {
    if let Some(count @ 1..) = value.as_u64() {
        let _ = write!(table, "\n  {:<48}{count:>14}", name.trim_start_matches('.'));
    }
    for (key, value) in value.as_object().into_iter().flatten() {
        tabulate(table, &format!("{name}.{key}"), value);
    }
}
