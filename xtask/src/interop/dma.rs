//! Exported keys and the DMA engine, as UCX's `gga_mlx5` uses them.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::check::{Check, Context};
use super::transports::program;
use super::ucx::{PERFTEST_PORT, expect_clean_log};
use crate::pair::Pair;
use crate::process::Cmd;

pub fn checks() -> Vec<Check> {
    vec![
        Check::new("offloads/dma/uct", exchange),
        Check::new("offloads/dma/perftest", between_processes),
    ]
}

/// By default UCX exports a UMR key, which the emulator refuses.
fn without_umr(program: Cmd) -> Cmd {
    program.env("UCX_GGA_XGVMI_UMR_ENABLE", "n")
}

/// Each library imports the other's key. Ours copies first, and then UCX does the same.
fn exchange(cx: &Context) -> Result<()> {
    let trace = NamedTempFile::new()?;
    let program = without_umr(program(cx, "gga_mlx5", "exports")?.arg("copies"));
    let emu = cx.emu().options("--manual-step --exported-keys");
    let (output, stats) = emu.arg("--trace-json").arg(trace.path()).run(&program)?;
    output.expect("16 copies checked")?;
    expect_clean_log(&output)?;
    stats.expect_at_least("imported_copies", 16)?;

    let trace = fs::read_to_string(&trace)?;
    let records: Vec<Value> =
        (trace.lines().map(serde_json::from_str)).collect::<Result<_, _>>()?;
    let halves_agree = |(key, value): (&str, &str), count: usize, ignored: &str| {
        let mut found = Vec::from_iter(records.iter().filter(|it| it[key] == value).cloned());
        for fields in found.iter_mut().filter_map(Value::as_object_mut) {
            fields.remove(ignored);
        }
        ensure!(found.len() == 2 * count, "{} of {value}", found.len());
        let (ours, ucx) = found.split_at(count);
        ensure!(ours == ucx, "{value} differs:\n{ours:?}\n{ucx:?}");
        Ok(())
    };
    halves_agree(("opcode", "MMO"), 8, "qpn")?;
    halves_agree(("name", "INIT2INIT_QP"), 1, "object")
}

fn between_processes(cx: &Context) -> Result<()> {
    for test in ["put_bw", "get"] {
        let perftest = || {
            let program = without_umr(cx.peers.program("ucx_perftest"));
            program.words("-f -d mlx5_0:1 -x gga_mlx5 -D zcopy -s 10000 -w 0 -n 100")
        };
        let pair = Pair {
            server: perftest(),
            port: PERFTEST_PORT,
            client: perftest().args(["-t", test, "127.0.0.1"]),
        };
        let (output, stats) = cx.emu().options("--exported-keys").run_pair(&pair)?;
        expect_clean_log(&output.client)?;
        stats.expect_at_least("imported_copies", 100)?;
    }
    Ok(())
}
