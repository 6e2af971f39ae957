//! The figures of one case, and their recorded values.

use std::fmt;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cases::{self, HEAP};
use crate::workspace;

/// How far a figure may rise over its recorded value.
const TOLERANCE: f64 = 0.03;

/// Each figure is per accepted operation. One that was not measured is null.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub transport: String,
    pub case: String,
    /// The compiler that built our side, as in `rustc 1.95.0`.
    pub compiler: String,
    /// Instructions; or for [`HEAP`], bytes.
    pub ours: f64,
    pub ucx: Option<f64>,
    /// The instructions of posting, of the receiver and of the sender.
    pub ours_parts: Option<[f64; 3]>,
    pub ucx_parts: Option<[f64; 3]>,
    pub ours_ns: Option<f64>,
    pub ucx_ns: Option<f64>,
    pub ours_doorbells: Option<f64>,
    pub ucx_doorbells: Option<f64>,
    pub ours_fences: Option<f64>,
    pub ucx_fences: Option<f64>,
    /// With the doorbell of a worker that may move between threads, which is our mode.
    pub ucx_movable_fences: Option<f64>,
    pub ours_mmio_bytes: Option<f64>,
    pub ucx_mmio_bytes: Option<f64>,
}

/// The outcome of a check that did not fail.
#[derive(Debug, PartialEq)]
pub enum Checked {
    WithinTolerance,
    /// The count was not compared, because the record is of this other compiler.
    RecordedWith(String),
}

pub const HEADING: &str = "transport case                    ours    ucx share target     \
    post+recv+send (ours | ucx)            ns    doorbells       fences   MMIO bytes";

fn record_file(transport: &str) -> PathBuf {
    workspace::root().join(format!("benches/cost/recorded/{transport}.jsonl"))
}

/// The recorded rows of `transport`.
pub fn recorded(transport: &str) -> Result<Vec<Row>> {
    let file = record_file(transport);
    if !file.exists() {
        return Ok(Vec::new());
    }
    let text = fs::read_to_string(&file)?;
    let rows = text.lines().map(serde_json::from_str).collect();
    Result::with_context(rows, || format!("in {}", file.display()))
}

impl Row {
    pub fn share(&self) -> Option<f64> {
        self.ucx.map(|ucx| self.ours / ucx)
    }

    pub fn target(&self) -> Option<f64> {
        let case = cases::CASES.iter().find(|case| case.name == self.case);
        case.map(|case| case.target)
    }

    /// Replaces the recorded figures with those that this row has.
    pub fn record(&self) -> Result<()> {
        let old = recorded(&self.transport)?;
        let mut text = String::new();
        for case in cases::offered_by(&self.transport) {
            let mut row = old.iter().find(|row| row.case == case.name).cloned();
            if case.name == self.case {
                row = Some(self.over(&row.unwrap_or_default())?);
            }
            if let Some(row) = row {
                text += &(serde_json::to_string(&row)? + "\n");
            }
        }
        Ok(fs::write(record_file(&self.transport), text)?)
    }

    fn over(&self, old: &Row) -> Result<Row> {
        let mut merged = serde_json::to_value(old)?;
        for (name, value) in serde_json::to_value(self)?
            .as_object()
            .into_iter()
            .flatten()
        {
            if !value.is_null() {
                merged[name] = value.clone();
            }
        }
        Ok(serde_json::from_value(merged)?)
    }

    /// Fails if our figure has risen over the one in `recorded`. Instructions compare only under
    /// one compiler, and bytes of heap under any.
    pub fn check(&self, recorded: &[Row]) -> Result<Checked> {
        let name = format!("{} {}", self.transport, self.case);
        let old = recorded.iter().find(|row| row.case == self.case);
        let old = old.with_context(|| format!("{name} has no recorded value"))?;
        if self.case != HEAP && self.compiler != old.compiler {
            return Ok(Checked::RecordedWith(old.compiler.clone()));
        }
        ensure!(
            self.ours <= old.ours * (1.0 + TOLERANCE),
            "{name} rose from {} to {}, more than {}%",
            old.ours,
            self.ours,
            TOLERANCE * 100.0
        );
        Ok(Checked::WithinTolerance)
    }
}

pub fn shown(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".into(), |value| format!("{value:.decimals$}"))
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = usize::from(self.case != HEAP);
        let [ours, ucx] = [Some(self.ours), self.ucx].map(|value| shown(value, decimals));
        let [share, target] = [self.share(), self.target()].map(|value| shown(value, 2));
        let (transport, case) = (&self.transport, &self.case);
        write!(f, "{transport:9} {case:21} {ours:>6} {ucx:>6} {share:>5}")?;
        if self.case == HEAP {
            return Ok(());
        }
        let missed = self.share().is_some() && self.share() > self.target();
        let [our_parts, ucx_parts] = [self.ours_parts, self.ucx_parts]
            .map(|parts| parts.map_or("-".into(), |[a, b, c]| format!("{a:.0}+{b:.0}+{c:.0}")));
        let verdict = if missed { "MISS" } else { "" };
        write!(
            f,
            " {target:>6} {verdict:4} {our_parts:>12} | {ucx_parts:12}"
        )?;
        for (ours, ucx, decimals) in [
            (self.ours_ns, self.ucx_ns, 1),
            (self.ours_doorbells, self.ucx_doorbells, 2),
            (self.ours_fences, self.ucx_movable_fences, 2),
            (self.ours_mmio_bytes, self.ucx_mmio_bytes, 1),
        ] {
            let pair = format!("{}|{}", shown(ours, decimals), shown(ucx, decimals));
            write!(f, " {pair:>12}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(case: &str, ours: f64, ucx: Option<f64>) -> Row {
        Row {
            case: case.into(),
            ours,
            ucx,
            ..Row::default()
        }
    }

    #[test]
    fn a_rise_of_over_three_percent_or_no_record_fails() {
        let recorded = [row("a", 100.0, None)];
        assert!(row("a", 102.9, None).check(&recorded).is_ok());
        assert!(row("a", 103.1, None).check(&recorded).is_err());
        assert!(row("b", 1.0, None).check(&recorded).is_err());
    }

    #[test]
    fn under_another_compiler_only_the_heap_is_compared() {
        let recorded = [row("a", 100.0, None), row(HEAP, 100.0, None)].map(|row| Row {
            compiler: "rustc 1.0.0".into(),
            ..row
        });
        let skipped = row("a", 200.0, None).check(&recorded).unwrap();
        assert_eq!(skipped, Checked::RecordedWith("rustc 1.0.0".into()));
        assert!(row(HEAP, 200.0, None).check(&recorded).is_err());
        assert!(row("b", 1.0, None).check(&recorded).is_err());
    }

    #[test]
    fn recording_keeps_what_was_not_measured() {
        let merged = row("a", 1.0, None).over(&row("a", 2.0, Some(3.0))).unwrap();
        assert_eq!((merged.ours, merged.ucx), (1.0, Some(3.0)));
    }
}
