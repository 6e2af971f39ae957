//! The counters that the software NIC leaves at exit.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::Value;

/// Counters by dotted name, summed over the processes of one run.
#[derive(Debug, Default)]
pub struct Stats(BTreeMap<String, u64>);

impl Stats {
    pub fn from_json(json: &str) -> Result<Self> {
        let mut stats = Self::default();
        stats.flatten("", &serde_json::from_str(json)?);
        Ok(stats)
    }

    fn flatten(&mut self, name: &str, value: &Value) {
        if let Some(count) = value.as_u64() {
            self.0.insert(name.trim_start_matches('.').into(), count);
        }
        for (key, value) in value.as_object().into_iter().flatten() {
            self.flatten(&format!("{name}.{key}"), value);
        }
    }

    /// A counter's value. The NIC omits an opcode that it never saw, which reads as 0.
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// Fails, listing every counter, unless `name` reached `minimum`. An opcode counts with and
    /// without an immediate, which UD adds between two of this library's interfaces.
    pub fn expect_at_least(&self, name: &str, minimum: u64) -> Result<()> {
        let count = self.get(name) + self.get(&format!("{name}_IMM"));
        ensure!(
            count >= minimum,
            "the NIC counted {count} of {name}, not the {minimum} or more expected: {:#?}",
            self.0
        );
        Ok(())
    }
}
