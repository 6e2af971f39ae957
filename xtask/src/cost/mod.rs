//! `cargo xtask cost`: host cost per operation beside UCX's, by the method of `docs/performance.md`.

mod cases;
mod harness;
pub mod loss;
mod profile;
mod publish;
mod row;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::cases::{Case, HEAP, TRANSPORTS};
use self::harness::{Harness, Library};
use self::profile::Disassembler;
use self::row::{Checked, Row};
use crate::workspace;

#[derive(clap::Args)]
pub struct Args {
    /// Transports (`rc`, `dc_mlx5`) and cases (`am_short_8`, or a part such as `zcopy`) to measure
    filters: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Count only this library's instructions, which is much quicker
    #[arg(long)]
    ours: bool,
    /// Like --ours, and fail if a figure is more than 3% over its recorded value
    #[arg(long, conflicts_with_all = ["record", "endpoints"])]
    check: bool,
    /// Make the figures the recorded ones
    #[arg(long, conflicts_with = "endpoints")]
    record: bool,
    /// Measure nothing; write the recorded figures into docs/performance.md and its chart
    #[arg(long, exclusive = true)]
    publish: bool,
    /// Leave callgrind's output in DIR, and a listing of how often each instruction ran
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Make N connections. The fan-out case sends on all of them, and the others on one
    #[arg(long, value_name = "N")]
    endpoints: Option<std::num::NonZeroUsize>,
    /// Use the programs as they were last built
    #[arg(long)]
    no_build: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if args.publish {
        return publish::run();
    }
    let selected = select(&args.filters)?;
    if let Some(dir) = &args.keep {
        fs::create_dir_all(dir)?;
    }
    let mut meter = Meter {
        args,
        compiler: workspace::compiler()?,
        harness: Harness::build(!args.no_build)?,
        code: Disassembler::default(),
    };
    if !args.json {
        println!("On the emulator. Pairs are ours|UCX.\n{}", row::HEADING);
    }
    let (mut rises, mut not_compared) = (String::new(), Vec::new());
    for (transport, mut case) in selected {
        case.endpoints = args.endpoints.map_or(case.endpoints, usize::from);
        let row = meter.measure(transport, &case)?;
        match args.json {
            true => println!("{}", serde_json::to_string(&row)?),
            false => println!("{row}"),
        }
        if args.record {
            row.record()?;
        }
        if args.check {
            match row.check(&row::recorded(transport)?) {
                Ok(Checked::WithinTolerance) => {}
                Ok(Checked::RecordedWith(compiler)) => not_compared.push(compiler),
                Err(rise) => rises += &format!("{rise}\n"),
            }
        }
    }
    if let Some(recorded) = not_compared.first() {
        eprintln!(
            "warning: {} instruction counts were NOT COMPARED: they were recorded with {recorded}, \
             and this is {}. The heap per endpoint was, and each operation took effect without \
             allocating. To compare counts, run `cargo xtask cost --ours --record` before your change.",
            not_compared.len(),
            meter.compiler
        );
    }
    ensure!(
        rises.is_empty(),
        "{rises}find the cause with --keep, or accept the figures with --record"
    );
    Ok(())
}

/// Filters of one kind add up. A case's whole name means that case alone.
fn select(filters: &[String]) -> Result<Vec<(&'static str, Case)>> {
    let names = || cases::CASES.iter().map(|case| case.name).chain([HEAP]);
    let (mut transports, mut wanted) = (Vec::new(), Vec::new());
    for filter in filters {
        let word = filter.trim().to_lowercase().replace('-', "_");
        let is_transport = |name: &&str| *name == word || *name == format!("{word}_mlx5");
        if let Some(transport) = TRANSPORTS.into_iter().find(is_transport) {
            transports.push(transport);
        } else if let Some(name) = names().find(|name| *name == word) {
            wanted.push(name);
        } else {
            ensure!(
                names().any(|name| name.contains(&word)),
                "{filter:?} is no transport ({}) and in no case ({})",
                TRANSPORTS.join(", "),
                Vec::from_iter(names()).join(", ")
            );
            wanted.extend(names().filter(|name| name.contains(&word)));
        }
    }
    let selected: Vec<_> = TRANSPORTS
        .into_iter()
        .filter(|transport| transports.is_empty() || transports.contains(transport))
        .flat_map(|transport| cases::offered_by(transport).map(move |case| (transport, case)))
        .filter(|(_, case)| wanted.is_empty() || wanted.contains(&case.name))
        .collect();
    ensure!(
        !selected.is_empty(),
        "UD has no RMA and no atomics, and only UD has background progress"
    );
    Ok(selected)
}

struct Meter<'a> {
    args: &'a Args,
    compiler: String,
    harness: Harness,
    code: Disassembler,
}

/// Per operation.
struct Instructions {
    total: f64,
    parts: [f64; 3],
    fences: f64,
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

impl Meter<'_> {
    fn measure(&mut self, transport: &str, case: &Case) -> Result<Row> {
        let with_ucx = !(self.args.ours || self.args.check);
        let mut row = Row {
            transport: transport.into(),
            case: case.name.into(),
            compiler: self.compiler.clone(),
            ..Row::default()
        };
        if case.name == HEAP {
            let weigh = |library| self.harness.weigh(library, transport, case).map(rounded);
            row.ours = weigh(Library::Ours)?;
            row.ucx = with_ucx.then(|| weigh(Library::Ucx)).transpose()?;
            return Ok(row);
        }
        let ours = self.count(Library::Ours, transport, case)?;
        row.ours = ours.total;
        (row.ours_parts, row.ours_fences) = (Some(ours.parts), Some(ours.fences));
        if with_ucx {
            let ucx = self.count(Library::Ucx, transport, case)?;
            row.ucx = Some(ucx.total);
            (row.ucx_parts, row.ucx_fences) = (Some(ucx.parts), Some(ucx.fences));
            row.ucx_movable_fences = Some(self.count(Library::UcxMovable, transport, case)?.fences);
            let libraries = [Library::Ours, Library::Ucx];
            let timings = self.harness.time(&libraries, transport, case)?;
            let both = |figure: fn(&harness::Timing) -> f64| {
                [0, 1].map(|n| timings.get(n).map(figure).map(rounded))
            };
            [row.ours_ns, row.ucx_ns] = both(|timing| timing.ns);
            [row.ours_doorbells, row.ucx_doorbells] = both(|timing| timing.doorbells);
            [row.ours_mmio_bytes, row.ucx_mmio_bytes] = both(|timing| timing.mmio_bytes);
        }
        Ok(row)
    }

    fn count(&mut self, library: Library, transport: &str, case: &Case) -> Result<Instructions> {
        let side = match library {
            Library::Ours => Some("ours"),
            Library::Ucx => Some("ucx"),
            Library::UcxMovable | Library::UcxQuickTick => None,
        };
        let kept = (self.args.keep.as_ref().zip(side))
            .map(|(dir, side)| dir.join(format!("{transport}.{}.{side}.callgrind", case.name)));
        let harness::Count {
            profile,
            operations,
            allocations,
        } = self
            .harness
            .count(library, transport, case, kept.as_deref())?;
        if let Some(kept) = kept {
            let listing = profile.listing(&mut self.code, operations)?;
            fs::write(kept.with_extension("asm"), listing)?;
        }
        ensure!(
            library != Library::Ours || allocations == 0,
            "{transport} {} allocated {allocations} times after warming up",
            case.name
        );
        let each = |count: u64| rounded(count as f64 / operations);
        Ok(Instructions {
            total: each(profile.regions.iter().sum()),
            parts: profile.regions.map(each),
            fences: each(profile.fences(&mut self.code)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(filters: &[&str]) -> Result<Vec<String>> {
        let filters = Vec::from_iter(filters.iter().map(|&filter| filter.to_owned()));
        let name = |(transport, case): (&str, Case)| format!("{transport} {}", case.name);
        Ok(select(&filters)?.into_iter().map(name).collect())
    }

    #[test]
    fn filters_name_transports_cases_or_parts_of_cases() {
        assert_eq!(
            selected(&[" RC", "am-short-8"]).unwrap(),
            ["rc_mlx5 am_short_8"]
        );
        assert_eq!(selected(&["zcopy"]).unwrap().len(), 4);
        assert!(selected(&["ud", "fadd"]).is_err() && selected(&["tcp"]).is_err());
    }
}
