//! Callgrind's counts for each instruction, joined with the disassembly.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result};

use crate::process::Cmd;

/// Makes callgrind write what [`Profile::parse`] reads.
pub const CALLGRIND_OPTIONS: &str = "--tool=callgrind --quiet --instr-atstart=no \
    --toggle-collect=region_* --dump-instr=yes --dump-line=no --compress-pos=no \
    --compress-strings=no --skip-plt=no";

const REGIONS: [&str; 3] = ["region_post", "region_receiver", "region_sender"];
const FENCES: [&str; 4] = ["sfence", "lfence", "mfence", "lock"];

#[derive(Debug, Default, PartialEq)]
pub struct Profile {
    /// Instructions inside each of [`REGIONS`].
    pub regions: [u64; 3],
    /// Executions by object file, function and address.
    executions: BTreeMap<(String, String), BTreeMap<u64, u64>>,
}

impl Profile {
    pub fn parse(text: &str) -> Result<Profile> {
        let mut profile = Profile::default();
        let (mut object, mut function, mut is_call) = ("", "", false);
        for line in text.lines() {
            match line.split_once('=') {
                Some(("ob", name)) => object = name,
                Some(("fn", name)) => function = name,
                Some(("calls", _)) => is_call = true,
                _ => {}
            }
            let Some((address, count)) = line.strip_prefix("0x").and_then(|l| l.split_once(' '))
            else {
                continue;
            };
            let count: u64 = count.parse().with_context(|| format!("in {line:?}"))?;
            if let Some(region) = REGIONS.iter().position(|name| *name == function) {
                profile.regions[region] += count;
            }
            // The line after a call holds the cost of the callee.
            if !std::mem::take(&mut is_call) {
                let place = (object.to_owned(), function.to_owned());
                let counts = profile.executions.entry(place).or_default();
                *counts.entry(u64::from_str_radix(address, 16)?).or_default() += count;
            }
        }
        Ok(profile)
    }

    /// Executions of fences and of locked instructions, which are fences too.
    pub fn fences(&self, code: &mut Disassembler) -> Result<u64> {
        let mut fences = 0;
        for ((object, _), counts) in &self.executions {
            for (&address, count) in counts {
                let text = code.instruction(object, address)?;
                if FENCES.iter().any(|fence| text.starts_with(fence)) {
                    fences += count;
                }
            }
        }
        Ok(fences)
    }

    /// Each instruction that ran, with its executions per operation; the costliest function first.
    pub fn listing(&self, code: &mut Disassembler, operations: f64) -> Result<String> {
        let mut functions = Vec::from_iter(&self.executions);
        functions.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.values().sum::<u64>()));
        let mut listing = String::new();
        for ((object, function), counts) in functions {
            let total = counts.values().sum::<u64>() as f64 / operations;
            writeln!(listing, "== {total:.2} {function}")?;
            for (&address, &count) in counts {
                let text = code.instruction(object, address)?;
                let share = count as f64 / operations;
                writeln!(listing, "{share:7.3} {address:x} {text}")?;
            }
        }
        Ok(listing)
    }
}

/// The instructions of each object file that has been asked about.
#[derive(Default)]
pub struct Disassembler(BTreeMap<String, BTreeMap<u64, String>>);

impl Disassembler {
    fn instruction(&mut self, object: &str, address: u64) -> Result<&str> {
        if !self.0.contains_key(object) {
            self.0.insert(object.to_owned(), disassemble(object)?);
        }
        Ok(self.0[object].get(&address).map_or("?", String::as_str))
    }
}

fn disassemble(object: &str) -> Result<BTreeMap<u64, String>> {
    // Callgrind's name for code in no file, such as the vDSO and the PLT.
    if object == "???" {
        return Ok(BTreeMap::new());
    }
    let objdump = Cmd::new("objdump").words("--disassemble --no-show-raw-insn -M intel");
    let instruction = |line: &str| {
        let (address, text) = line.split_once(":\t")?;
        let text = text.split(['<', '#']).next()?.trim_end();
        Some((u64::from_str_radix(address.trim(), 16).ok()?, text.into()))
    };
    let output = objdump.arg(object).run()?;
    Ok(output.stdout.lines().filter_map(instruction).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_callee_counts_once_in_its_region_and_once_for_itself() {
        let text = "ob=a\nfn=region_sender\n0x10 2\ncob=b\ncfn=f\ncalls=2 0x20\n0x14 30\n0x14 2\n\
                    \nob=b\nfn=f\n0x20 30\ntotals: 34\n";
        let profile = Profile::parse(text).unwrap();
        assert_eq!(profile.regions, [0, 0, 34]);
        let counts = Vec::from_iter(profile.executions.into_values().flatten());
        assert_eq!(counts, [(0x10, 2), (0x14, 2), (0x20, 30)]);
    }
}
