//! Unmodified UCX on the emulator: `ucx_info` and `ucx_perftest`.

use std::fs;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use super::check::{Check, Context};
use crate::pair::Pair;
use crate::process::{Cmd, Output};

/// The mlx5 transports of UCX.
pub const TRANSPORTS: [&str; 3] = ["rc_mlx5", "dc_mlx5", "ud_mlx5"];
/// Where `ucx_perftest` listens.
pub const PERFTEST_PORT: u16 = 13337;

/// A round trip may wait for the scheduler at each hop, so tests that wait for each make few.
const ROUND_TRIPS: u64 = 20;
/// More than a flow-control window and a send queue.
const STREAMED: u64 = 1500;
const BULK: u64 = 40;

/// A test's arguments, its iterations, and the opcode of the WQE that each must post.
type Test = (&'static str, u64, &'static str);

const UCT_AM: &[Test] = &[
    ("-t am_lat -D short -s 8", ROUND_TRIPS, "SEND"),
    ("-t am_bw -D short -s 8", STREAMED, "SEND"),
    ("-t am_bw -D shortiov -s 8,60,60", BULK, "SEND"),
    ("-t am_bw -D bcopy -s 4000", STREAMED, "SEND"),
    ("-t am_bw -D zcopy -s 4000", BULK, "SEND"),
];
const UCT_RMA: &[Test] = &[
    ("-t put_lat -D short -s 8", ROUND_TRIPS, "RDMA_WRITE"),
    ("-t put_bw -D short -s 100", STREAMED, "RDMA_WRITE"),
    ("-t put_bw -D bcopy -s 8000", BULK, "RDMA_WRITE"),
    ("-t put_bw -D zcopy -s 300000", BULK, "RDMA_WRITE"),
    ("-t get -D bcopy -s 8", ROUND_TRIPS, "RDMA_READ"),
    ("-t get_bw -D zcopy -s 300000", BULK, "RDMA_READ"),
];
const UCT_ATOMICS: &[Test] = &[
    ("-t add_lat -s 8", ROUND_TRIPS, "ATOMIC_FA"),
    ("-t add_mr -s 8", STREAMED, "ATOMIC_FA"),
    ("-t fadd -s 8", ROUND_TRIPS, "ATOMIC_FA"),
    ("-t cswap -s 8", ROUND_TRIPS, "ATOMIC_CS"),
    ("-t swap -s 8", ROUND_TRIPS, "ATOMIC_MASKED_CS"),
    ("-t add_lat -s 4", ROUND_TRIPS, "ATOMIC_MASKED_FA"),
    ("-t cswap -s 4", ROUND_TRIPS, "ATOMIC_MASKED_CS"),
];
const UCP: &[Test] = &[
    ("-t tag_lat -s 8", ROUND_TRIPS, "SEND"),
    ("-t tag_lat -s 8 -I -E sleep", ROUND_TRIPS, "SEND"),
    ("-t tag_bw -s 1000", STREAMED, "SEND"),
    ("-t tag_bw -s 500000", BULK, "RDMA_READ"),
    ("-t tag_bw -s 500000 -e", BULK, "RDMA_READ"),
    ("-t ucp_am_bw -s 100", BULK, "SEND"),
    ("-t stream_bw -s 100", BULK, "SEND"),
    ("-t ucp_put_bw -s 100000", BULK, "RDMA_WRITE"),
    ("-t ucp_get -s 100000", ROUND_TRIPS, "RDMA_READ"),
    ("-t ucp_fadd -s 8", ROUND_TRIPS, "ATOMIC_FA"),
    ("-t ucp_swap -s 4", ROUND_TRIPS, "ATOMIC_MASKED_CS"),
];

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for link in ["ib", "roce"] {
        for (mode, devx) in [("devx", true), ("no-devx", false)] {
            let options = format!("--link {link} {}", if devx { "" } else { "--no-devx" });
            for transport in TRANSPORTS {
                let options = options.clone();
                let name = format!("ucx/perftest/uct/{transport}/{link}/{mode}");
                checks.push(Check::new(name, move |cx| {
                    uct(cx, &options, transport, devx)
                }));
            }
            checks.push(Check::new(format!("ucx/info/{link}/{mode}"), move |cx| {
                info(cx, &options, TRANSPORTS, devx)
            }));
        }
    }
    for transport in TRANSPORTS {
        let name = format!("ucx/perftest/ucp/{transport}");
        checks.push(Check::new(name, move |cx| ucp(cx, transport)));
    }
    checks.sort_by(|a, b| a.name.cmp(&b.name));
    checks
}

/// The `UCX_TLS` that confines UCP to `transport`. RC needs another to set up its connections.
pub fn only(transport: &str) -> String {
    match transport.strip_prefix("rc_") {
        Some(family) => format!("{transport},ud_{family}:aux"),
        None => transport.to_owned(),
    }
}

/// UCP emulates UD's one-sided operations with messages.
pub fn is_ud(transport: &str) -> bool {
    transport.starts_with("ud_")
}

/// The name of the NIC's counter for the WQEs of one opcode that `transport` posts.
pub fn wqes(transport: &str, opcode: &str) -> String {
    format!("wqes.{}.{opcode}", &transport[..2])
}

/// Fails if UCX logged a warning or an error, which seldom changes its exit status.
pub fn expect_clean_log(output: &Output) -> Result<()> {
    output.reject("UCX  WARN")?;
    output.reject("UCX  ERROR")
}

pub fn info(cx: &Context, options: &str, transports: [&str; 3], devx: bool) -> Result<()> {
    let ucx_info = cx.offering(transports[0], cx.peers.program("ucx_info").arg("-d"));
    let (output, _) = cx.emu().options(options).run(&ucx_info)?;
    for transport in transports {
        let section = output
            .stdout
            .split("Transport: ")
            .find(|section| section.starts_with(transport))
            .unwrap_or_default();
        ensure!(
            section.contains("am_short"),
            "{transport} did not open\n{output}"
        );
        // UCX learns of masked atomics only through DEVX.
        ensure!(
            section.contains("atomic_fxor: 32, 64 bit") == (devx && !is_ud(transport)),
            "{transport} has the wrong atomics\n{output}"
        );
    }
    expect_clean_log(&output)
}

pub fn uct(cx: &Context, options: &str, transport: &str, devx: bool) -> Result<()> {
    let tests = match (is_ud(transport), devx) {
        (true, _) => UCT_AM.to_vec(),
        // Without DEVX, UCX 1.22 adds the atomic key's offset to an address but uses the plain key.
        (_, false) => [UCT_AM, UCT_RMA].concat(),
        (_, true) => [UCT_AM, UCT_RMA, UCT_ATOMICS].concat(),
    };
    let perftest = cx.peers.program("ucx_perftest");
    let perftest = perftest.args(["-d", "mlx5_0:1", "-x", transport]);
    run_batch(cx, options, transport, perftest, &tests)
}

pub fn ucp(cx: &Context, transport: &str) -> Result<()> {
    let mut tests = UCP.to_vec();
    if is_ud(transport) {
        tests.iter_mut().for_each(|test| test.2 = "SEND");
    }
    let perftest = cx.peers.program("ucx_perftest");
    let perftest = perftest.env("UCX_TLS", only(transport));
    run_batch(cx, "", transport, perftest, &tests)
}

fn run_batch(
    cx: &Context,
    options: &str,
    transport: &str,
    perftest: Cmd,
    tests: &[Test],
) -> Result<()> {
    let name = |arguments: &str| arguments.replace([' ', ','], "_").replacen("-t_", "", 1);
    let line = |(arguments, n, _): &Test| format!("{} {arguments} -n {n}\n", name(arguments));
    let batch = NamedTempFile::new()?;
    fs::write(&batch, tests.iter().map(line).collect::<String>())?;

    let perftest = cx.offering(transport, perftest);
    let server = perftest.words("-w 2 -f -v -b").arg(batch.path());
    let pair = Pair::symmetric(server, PERFTEST_PORT);
    let (output, stats) = cx.emu().options(options).run_pair(&pair)?;
    expect_clean_log(&output.server)?;
    expect_clean_log(&output.client)?;

    // A batch exits with 0 even if one of its tests fails, so look for each one's result.
    let results = output.client.stdout.replace(' ', "");
    for (arguments, iterations, opcode) in tests {
        let row = format!("\n{},{iterations},", name(arguments));
        ensure!(results.contains(&row), "`{arguments}` failed\n{output}");
        let alike = tests.iter().filter(|test| test.2 == *opcode);
        stats.expect_at_least(&wqes(transport, opcode), alike.map(|test| test.1).sum())?;
    }
    Ok(())
}
