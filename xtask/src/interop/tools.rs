//! Our own tools and benchmarks on real rdma-core, and beside UCX's tools.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;

use super::check::{Check, Context};
use super::ucx::{PERFTEST_PORT, TRANSPORTS, expect_clean_log, wqes};
use crate::pair::Pair;
use crate::process::{Cmd, Output};

/// A round trip may wait for the scheduler at each hop, so tests that wait for each make few.
const ROUND_TRIPS: u64 = 30;
/// More than a flow-control window, a send queue and a ring of verified puts.
const STREAMED: u64 = 1500;
const BULK: u64 = 40;

/// Arguments that both programs take, the iterations, and the opcode of the WQE that each posts.
type Test = (&'static str, u64, &'static str);

const MESSAGES: &[Test] = &[
    ("-t am_lat -D short -s 8", ROUND_TRIPS, "SEND"),
    ("-t am_bw -D short -s 100", STREAMED, "SEND"),
    ("-t am_bw -D bcopy -s 901", STREAMED, "SEND"),
    ("-t am_bw -D zcopy -s 900 -O 8", BULK, "SEND"),
];
const SHORT_PUTS: &[Test] = &[
    ("-t put_lat -D short -s 13", ROUND_TRIPS, "RDMA_WRITE"),
    ("-t put_bw -D short -s 100", STREAMED, "RDMA_WRITE"),
];
const RMA_AND_ATOMICS: &[Test] = &[
    ("-t put_bw -D bcopy -s 8000", BULK, "RDMA_WRITE"),
    ("-t put_bw -D zcopy -s 300001", BULK, "RDMA_WRITE"),
    ("-t get -D bcopy -s 8", ROUND_TRIPS, "RDMA_READ"),
    ("-t get_bw -D zcopy -s 300001", BULK, "RDMA_READ"),
    ("-t add_lat", ROUND_TRIPS, "ATOMIC_FA"),
    ("-t add_mr", STREAMED, "ATOMIC_FA"),
    ("-t fadd", ROUND_TRIPS, "ATOMIC_FA"),
    ("-t cswap", ROUND_TRIPS, "ATOMIC_CS"),
    ("-t swap", ROUND_TRIPS, "ATOMIC_MASKED_CS"),
    ("-t add_lat -s 4", ROUND_TRIPS, "ATOMIC_MASKED_FA"),
];

const BENCHMARKS: [&str; 4] = ["-p", "uct-benches", "--bench", "transports"];

#[derive(Clone, Copy, PartialEq)]
enum Ends {
    BothOurs,
    UcxServer,
    UcxClient,
}

pub fn checks() -> Vec<Check> {
    let mut checks = vec![Check::new("tools/settings", settings)];
    for (link, ucx_end) in [("ib", Ends::UcxServer), ("roce", Ends::UcxClient)] {
        checks.push(Check::new(format!("tools/info/{link}"), move |cx| {
            info(cx, link)
        }));
        let name = if ucx_end == Ends::UcxServer {
            "ucx-server"
        } else {
            "ucx-client"
        };
        for transport in TRANSPORTS {
            for (name, ends) in [("verify", Ends::BothOurs), (name, ucx_end)] {
                let name = format!("tools/perftest/{name}/{transport}/{link}");
                checks.push(Check::new(name, move |cx| {
                    perftest(cx, link, transport, ends)
                }));
            }
        }
    }
    for transport in TRANSPORTS {
        let name = format!("tools/perftest/lanes/{transport}");
        checks.push(Check::new(name, move |cx| lanes(cx, transport)));
    }
    checks.push(Check::new("tools/perftest/batch", batch));
    checks.push(Check::new("tools/perftest/loss", loss));
    checks.push(Check::new("tools/memlock", memlock));
    let build = |cx: &Context| cx.build.test_executables(&BENCHMARKS).map(drop);
    checks.push(Check::new("tools/bench", benchmarks).prepare(build));
    for transport in TRANSPORTS {
        let name = format!("tools/two-processes/{transport}");
        let check = Check::new(name, move |cx| two_processes(cx, transport));
        checks.push(check.prepare(|cx| cx.build.compile_example("uct", "two_processes")));
    }
    let check = Check::new("tools/tokio-echo", tokio_echo);
    checks.push(check.prepare(|cx| cx.build.compile_example("uct-lanes", "tokio_echo")));
    checks
}

fn ours(cx: &Context, transport: &str) -> Cmd {
    Cmd::new(cx.build.product("uct-perftest"))
        .words("--json -w 2 -d mlx5_0:1 -x")
        .arg(transport)
}

fn result(output: &Output) -> Result<Value> {
    serde_json::from_str(&output.stdout).with_context(|| format!("no result\n{output}"))
}

fn perftest(cx: &Context, link: &str, transport: &str, ends: Ends) -> Result<()> {
    let tests = match transport {
        // UCX does not offer its UD put.
        "ud_mlx5" if ends != Ends::BothOurs => MESSAGES.to_vec(),
        "ud_mlx5" => [MESSAGES, SHORT_PUTS].concat(),
        _ => [MESSAGES, SHORT_PUTS, RMA_AND_ATOMICS].concat(),
    };
    let emu = cx.emu().options("--link").arg(link);
    let ucx = cx
        .peers
        .program("ucx_perftest")
        .words("-f -v -w 2 -d mlx5_0:1 -x")
        .arg(transport);
    let ours = ours(cx, transport).arg(if ends == Ends::BothOurs {
        "--verify"
    } else {
        "--ucx"
    });
    for (arguments, iterations, opcode) in tests {
        let pick = |end| {
            if ends == end {
                ucx.clone()
            } else {
                ours.clone()
            }
        };
        let client = pick(Ends::UcxClient).words(&format!("{arguments} -n {iterations} 127.0.0.1"));
        let pair = Pair {
            server: pick(Ends::UcxServer),
            port: PERFTEST_PORT,
            client,
        };
        let (output, stats) = emu.run_pair(&pair)?;
        let opcode = if transport == "ud_mlx5" {
            "SEND"
        } else {
            opcode
        };
        stats.expect_at_least(&wqes(transport, opcode), iterations)?;

        for (end, output) in [
            (Ends::UcxServer, &output.server),
            (Ends::UcxClient, &output.client),
        ] {
            if ends == end {
                expect_clean_log(output)?;
                continue;
            }
            let result = result(output)?;
            let as_asked = result["iterations"] == iterations
                && result["transport"] == transport
                && result["test"].as_str() == arguments.split(' ').nth(1)
                && result["verified"] == (ends == Ends::BothOurs)
                && result["emulated"] == true;
            ensure!(as_asked, "the result is not of `{arguments}`\n{output}");
        }
        if ends == Ends::UcxClient {
            let row = format!("\n{iterations},");
            ensure!(
                output.client.stdout.replace(' ', "").contains(&row),
                "no result\n{output}"
            );
        }
    }
    Ok(())
}

/// The tests of `uct-lanes` between two processes. RC also takes the largest size.
fn lanes(cx: &Context, transport: &str) -> Result<()> {
    let mut sizes = vec![(1, ROUND_TRIPS), (5000, ROUND_TRIPS), (300_001, 3)];
    sizes.extend((transport == "rc_mlx5").then_some((64 << 20, 1)));
    for test in
        "tag_lat tag_bw tag_sync_bw stream_bw ucp_am_lat ucp_am_bw ucp_put_bw ucp_get".split(' ')
    {
        for &(size, iterations) in &sizes {
            let arguments = format!("--verify -w 0 -t {test} -s {size} -n {iterations}");
            let pair = Pair::symmetric(ours(cx, transport).words(&arguments), PERFTEST_PORT);
            let (output, stats) = cx.emu().run_pair(&pair)?;
            stats.expect_at_least("bytes_sent", size * iterations)?;
            for output in [&output.server, &output.client] {
                let result = result(output)?;
                ensure!(
                    result["verified"] == true && result["test"] == test && result["size"] == size,
                    "the result is not of `{arguments}`\n{output}"
                );
            }
        }
    }
    Ok(())
}

/// A batch rings a plain doorbell, so it shows at the adapter as an end to BlueFlame copies.
fn batch(cx: &Context) -> Result<()> {
    let copied = |batch: &str| -> Result<u64> {
        let test = ours(cx, "rc_mlx5")
            .words("-l -t am_bw -W 8 -w 0 -n 800 --verify --batch")
            .arg(batch);
        Ok(cx.emu().run(&test)?.1.get("blueflame_bytes"))
    };
    let (single, batched) = (copied("1")?, copied("8")?);
    ensure!(
        batched * 4 < single,
        "{batched} bytes of BlueFlame in batches, and {single} without"
    );
    Ok(())
}

fn loss(cx: &Context) -> Result<()> {
    for transport in TRANSPORTS {
        let test = ours(cx, transport).words("-t am_bw -s 2000 -n 1000 --verify");
        let pair = Pair::symmetric(test.env("UCX_RC_TIMEOUT", "50ms"), PERFTEST_PORT);
        let (output, _) = cx.emu().options("--loss 1%").run_pair(&pair)?;
        ensure!(result(&output.server)?["verified"] == true, "{output}");
    }
    Ok(())
}

fn info(cx: &Context, link: &str) -> Result<()> {
    let emu = cx.emu().options("--nics 2 --link").arg(link);
    let (output, _) = emu.run(&Cmd::new(cx.build.product("uct-info")).arg("--json"))?;
    let survey = result(&output)?;
    for (index, name) in ["mlx5_0:1", "mlx5_1:1"].into_iter().enumerate() {
        let device = &survey["devices"][index];
        let kind = if link == "ib" { "InfiniBand" } else { "RoCE" };
        let opens = |name: &&str| {
            let mut transports = device["transports"].as_array().into_iter().flatten();
            transports.any(|each| each["name"] == *name && each["unusable"].is_null())
        };
        ensure!(
            device["name"] == name
                && device["port"]["link"] == kind
                && TRANSPORTS.iter().all(opens),
            "{name} is not as it should be\n{output}"
        );
    }
    Ok(())
}

fn memlock(cx: &Context) -> Result<()> {
    let info = Cmd::new(cx.build.product("uct-info"));
    for tool in [info, ours(cx, "rc_mlx5").words("-l -t am_lat")] {
        let output = cx.emu().options("--memlock 64k").wrap(&tool).output()?;
        ensure!(
            output.status().code() == Some(1),
            "no orderly failure\n{output}"
        );
        output.expect("ulimit -l")?;
    }
    Ok(())
}

/// The example of that name, whose client compares every reply.
fn two_processes(cx: &Context, transport: &str) -> Result<()> {
    const PORT: u16 = 7471;
    let side = |role| {
        let example = Cmd::new(cx.build.product("examples/two_processes")).arg(role);
        let example = example.arg(format!("127.0.0.1:{PORT}")).arg(transport);
        example.env("UCT_DEVICE", "mlx5_0:1")
    };
    let (output, stats) = cx.emu().run_pair(&Pair {
        server: side("server"),
        port: PORT,
        client: side("client"),
    })?;
    output.server.expect("served 1000 requests")?;
    output.client.expect("1000 replies")?;
    stats.expect_at_least(&wqes(transport, "SEND"), 2000)
}

/// The example of that name, whose client compares every echo.
fn tokio_echo(cx: &Context) -> Result<()> {
    const PORT: u16 = 7472;
    let side = |role| {
        let example = Cmd::new(cx.build.product("examples/tokio_echo")).arg(role);
        example
            .arg(format!("127.0.0.1:{PORT}"))
            .env("UCT_DEVICE", "mlx5_0:1")
    };
    let (output, stats) = cx.emu().run_pair(&Pair {
        server: side("server"),
        port: PORT,
        client: side("client"),
    })?;
    output.client.expect("1 rendezvous")?;
    stats.expect_at_least(&wqes("rc_mlx5", "RDMA_READ"), 2)
}

fn benchmarks(cx: &Context) -> Result<()> {
    // As `cargo bench -- --test` calls it.
    let program = Cmd::new(&cx.build.test_executables(&BENCHMARKS)?[0]).words("--test --bench");
    let (on_rdma_core, stats) = cx
        .emu()
        .run(&program.clone().env("UCT_DEVICE", "mlx5_0:1"))?;
    for output in [on_rdma_core, program.run()?] {
        for transport in TRANSPORTS {
            output.expect(&format!("emulated/{transport}/bandwidth/am_bcopy/1024"))?;
            stats.expect_at_least(&wqes(transport, "SEND"), 1)?;
        }
    }
    Ok(())
}

/// UCX is the judge of which variable reaches which setting, and of the defaults.
fn settings(cx: &Context) -> Result<()> {
    // UCX signals every WQE of a DCI.
    const OURS_ALONE: &str = "UCX_DC_MLX5_TX_CQ_MODERATION";
    let ours = Cmd::new(cx.build.product("uct-info")).arg("--config");
    let theirs = cx.peers.program("ucx_info").arg("-c");
    let with = |cmd: &Cmd, vars: &BTreeMap<String, String>| {
        let cmd = vars
            .iter()
            .fold(cmd.clone(), |cmd, (name, value)| cmd.env(name, value));
        cmd.run().map(|output| assignments(&output.stdout))
    };
    let defaults = with(&ours, &BTreeMap::new())?;
    let compare = |vars: &BTreeMap<String, String>| {
        // UCX prints each setting under its longest name, so this leaves only the spelling to us.
        let resolved = with(&theirs, vars)?;
        let (expected, found) = (with(&ours, &resolved)?, with(&ours, vars)?);
        for (name, value) in found.iter().filter(|(name, _)| *name != OURS_ALONE) {
            ensure!(resolved.contains_key(name), "UCX has no {name}");
            let wanted = &expected[name];
            ensure!(
                value == wanted,
                "with {vars:?}, {name} is {value} here and {wanted} in UCX"
            );
        }
        Ok(())
    };
    compare(&BTreeMap::new())?;

    // Each round sets every variable of one more prefix, and to another value than the round before.
    const PREFIXES: [&str; 8] = [
        "", "IB_", "RC_", "UD_", "DC_", "RC_MLX5_", "UD_MLX5_", "DC_MLX5_",
    ];
    let mut vars = BTreeMap::new();
    for (round, prefix) in PREFIXES.iter().enumerate() {
        for (name, default) in &defaults {
            let bare = name.split_once("_MLX5_").map(|(_, key)| key);
            let key = bare.or(name.strip_prefix("UCX_IB_"));
            vars.extend(key.map(|key| (format!("UCX_{prefix}{key}"), sample(key, default, round))));
        }
        compare(&vars)?;
    }
    Ok(())
}

/// A value that both programs accept for `key`.
fn sample(key: &str, default: &str, round: usize) -> String {
    let one_of = |words: &[&str]| words[round % words.len()].to_owned();
    match key {
        "PKEY" => format!("0x{}", round + 1),
        "PATH_MTU" => one_of(&["512", "1024", "2048", "4096"]),
        "TX_POLICY" => one_of(&["dcs", "rand", "hw_dcs"]),
        "MMIO_MODE" => one_of(&["auto", "db", "db"]),
        "AR_ENABLE" => one_of(&["auto", "y", "n"]),
        "SRQ_TOPO" => one_of(&["list", "cyclic", "cyclic"]),
        "RX_INLINE" | "TX_INLINE_RESP" => one_of(&["0", "32", "64"]),
        "RETRY_COUNT" | "RNR_RETRY_COUNT" => round.to_string(),
        _ if ["y", "n"].contains(&default) => one_of(&["n", "y", "n"]),
        _ if default.ends_with('s') => format!("{}ms", round + 2),
        _ if default.parse().is_ok_and(|n: u32| n > 255) => (256 + 64 * round).to_string(),
        _ => (round + 8).to_string(),
    }
}

fn assignments(text: &str) -> BTreeMap<String, String> {
    let pairs = text
        .lines()
        .filter(|line| line.starts_with("UCX_"))
        .filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}
