//! The offloads of receive queues, send paths and the fabric. The same settings must move the same
//! counter of the NIC, whichever library runs.

use anyhow::{Result, ensure};

use super::check::{Check, Context};
use super::ucx::{PERFTEST_PORT, expect_clean_log};
use crate::pair::Pair;
use crate::process::Cmd;

const RELIABLE: &[&str] = &["rc_mlx5", "dc_mlx5"];
const STREAM: &str = "-t am_bw -D bcopy -s 1000 -n 600";

#[derive(Clone, Copy)]
struct Feature {
    name: &'static str,
    transports: &'static [&'static str],
    launcher: &'static str,
    test: &'static str,
    /// The variable that decides, a value that turns the feature on, and one that turns it off.
    switch: [&'static str; 3],
    counter: &'static str,
    /// Whether it is the receiver that uses the feature.
    at_server: bool,
}

const fn feature(name: &'static str, switch: [&'static str; 3], counter: &'static str) -> Feature {
    Feature {
        name,
        transports: RELIABLE,
        launcher: "",
        test: STREAM,
        switch,
        counter,
        at_server: false,
    }
}

#[rustfmt::skip]
const FEATURES: &[Feature] = &[
    Feature {
        test: "-t am_bw -D short -s 2000 -n 100",
        ..feature("device-memory/am", ["UCX_IB_DM_COUNT", "1", ""], "device_memory_wqes")
    },
    Feature {
        test: "-t put_bw -D short -s 2048 -n 100",
        ..feature("device-memory/put", ["UCX_IB_DM_COUNT", "1", ""], "device_memory_wqes")
    },
    Feature {
        at_server: true,
        ..feature("compression/receive", ["UCX_IB_RX_CQE_ZIP_ENABLE", "y", "n"], "compressed_cqes")
    },
    Feature {
        test: "-t put_bw -D zcopy -s 1000 -n 2000 -O 64",
        ..feature("compression/send", ["UCX_IB_TX_CQE_ZIP_ENABLE", "y", "n"], "compressed_cqes")
    },
    Feature {
        transports: &["rc_mlx5"],
        at_server: true,
        ..feature("cyclic-srq", ["UCX_RC_MLX5_SRQ_TOPO", "cyclic", "list"], "cyclic_receives")
    },
    feature("ece", ["UCX_RC_ECE", "inf", "0"], "ece_queues"),
    Feature {
        launcher: "--adaptive-routing",
        ..feature("ordering", ["UCX_IB_AR_ENABLE", "no", "auto"], "forced_ordering_queues")
    },
    Feature {
        launcher: "--adaptive-routing --out-of-order-sends --reorder 2%",
        at_server: true,
        ..feature("ddp", ["UCX_RC_DDP_ENABLE", "y", "n"], "out_of_order_sends")
    },
    Feature {
        transports: &["dc_mlx5"],
        ..feature("handshake/dci", ["UCX_DC_DCI_FULL_HANDSHAKE", "y", "n"], "dc_full_handshakes")
    },
    Feature {
        transports: &["dc_mlx5"],
        launcher: "--link roce",
        at_server: true,
        ..feature("handshake/dct", ["UCX_DC_DCT_FULL_HANDSHAKE", "y", "n"], "dc_full_handshakes")
    },
];

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for &feature in FEATURES {
        for &transport in feature.transports {
            let name = format!("offloads/{}/{transport}", feature.name);
            checks.push(Check::new(name, move |cx| both_use(cx, feature, transport)));
        }
    }
    checks
}

/// Runs each library as the client of the other, with the feature on at only one end.
fn both_use(cx: &Context, feature: Feature, transport: &str) -> Result<()> {
    let [variable, on, off] = feature.switch;
    let perftest = |cmd: Cmd, value: &str| {
        cmd.env(variable, value)
            .words("-d mlx5_0:1 -w 2 -x")
            .arg(transport)
    };
    let ucx = |value| perftest(cx.peers.program("ucx_perftest").arg("-f"), value);
    let ours = |value| {
        perftest(
            Cmd::new(cx.build.product("uct-perftest")).arg("--ucx"),
            value,
        )
    };
    // Where it cannot be off, only the client, which sends, moves the counter.
    let idle = if off.is_empty() { on } else { off };
    let mut runs = vec![(ucx(on), ours(idle), true), (ours(on), ucx(idle), true)];
    if !off.is_empty() {
        runs.push((ours(off), ucx(off), false));
    }
    for (user, other, expected) in runs {
        let (server, client) = if feature.at_server {
            (user, other)
        } else {
            (other, user)
        };
        let pair = Pair {
            server,
            port: PERFTEST_PORT,
            client: client.words(feature.test).arg("127.0.0.1"),
        };
        let (output, stats) = cx.emu().options(feature.launcher).run_pair(&pair)?;
        expect_clean_log(&output.server)?;
        expect_clean_log(&output.client)?;
        let (counter, count) = (feature.counter, stats.get(feature.counter));
        ensure!(
            (count > 0) == expected,
            "the NIC counted {count} of {counter}\n{output}"
        );
    }
    Ok(())
}
