//! `cargo xtask loss`: UD's message rate on a faulty fabric beside UCX's, by the method of
//! `docs/ud.md`.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::harness::{Harness, Library, Stream};

/// Each fault's name, and the launcher's options for it.
const FAULTS: [(&str, &str); 5] = [
    ("none", ""),
    ("loss_0.1", "--loss 0.001"),
    ("loss_1", "--loss 0.01"),
    ("loss_5", "--loss 0.05"),
    ("reorder_1", "--reorder 0.01"),
];
const LIBRARIES: [Library; 3] = [Library::Ours, Library::Ucx, Library::UcxQuickTick];

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Fail if a target at 1% loss is missed. That needs a core to itself
    #[arg(long)]
    check: bool,
    /// Runs of each library under each fault, of which the median counts
    #[arg(long, value_name = "N", default_value = "3")]
    seeds: std::num::NonZeroUsize,
    /// Use the programs as they were last built
    #[arg(long)]
    no_build: bool,
}

/// Rates are in messages a second. Packets are those of both directions.
#[derive(Serialize)]
struct Row {
    fault: &'static str,
    ours: u64,
    ucx: u64,
    ucx_tuned: u64,
    packets_per_message: f64,
    ucx_packets_per_message: f64,
}

pub fn run(args: &Args) -> Result<()> {
    let harness = Harness::build(!args.no_build)?;
    if !args.json {
        println!("On the emulator: messages of 1 KiB a second, and packets for each (ours|UCX).");
        println!("fault           ours        ucx  ucx_tuned      packets");
    }
    let mut rows = Vec::new();
    for (fault, options) in FAULTS {
        let mut runs = LIBRARIES.map(|_| Vec::new());
        for seed in 1..=args.seeds.get() {
            for (library, runs) in LIBRARIES.into_iter().zip(&mut runs) {
                runs.push(harness.stream(library, &format!("{options} --seed {seed}"))?);
            }
        }
        let [ours, ucx, tuned] = runs.map(median);
        let row = Row {
            fault,
            ours: ours.rate as u64,
            ucx: ucx.rate as u64,
            ucx_tuned: tuned.rate as u64,
            packets_per_message: super::rounded(ours.packets_per_message),
            ucx_packets_per_message: super::rounded(ucx.packets_per_message),
        };
        match args.json {
            true => println!("{}", serde_json::to_string(&row)?),
            false => println!(
                "{fault:9} {:10} {:10} {:10}  {:.3}|{:.3}",
                row.ours,
                row.ucx,
                row.ucx_tuned,
                row.packets_per_message,
                row.ucx_packets_per_message
            ),
        }
        rows.push(row);
    }
    match args.check {
        true => check(rows[0].ours, &rows[2]),
        false => Ok(()),
    }
}

fn median(mut runs: Vec<Stream>) -> Stream {
    runs.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    runs.swap_remove(runs.len() / 2)
}

fn check(lossless: u64, lossy: &Row) -> Result<()> {
    ensure!(
        lossy.ucx != 0 && lossy.ucx_tuned != 0,
        "UCX delivered nothing to compare with"
    );
    for (least, what) in [
        (lossless / 2, "half of our lossless rate"),
        (100 * lossy.ucx, "100 times UCX's rate"),
        (3 * lossy.ucx_tuned, "3 times UCX's tuned rate"),
    ] {
        let ours = lossy.ours;
        ensure!(
            ours >= least,
            "at 1% loss we reach {ours}, and {what} is {least}"
        );
    }
    let packets = lossy.packets_per_message;
    ensure!(
        packets <= 1.1,
        "at 1% loss we send {packets} packets a message, over 1.1"
    );
    Ok(())
}
