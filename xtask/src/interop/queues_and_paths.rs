//! The offloads of receive queues, send paths and the fabric. The same settings must move the same
//! counter of the NIC, whichever library runs.

use anyhow::{Result, ensure};

use super::ucx::{PERFTEST_PORT, expect_clean_log};
use super::{Check, Context};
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
}

const fn feature(name: &'static str, switch: [&'static str; 3], counter: &'static str) -> Feature {
    Feature {
        name,
        transports: RELIABLE,
        launcher: "",
        test: STREAM,
        switch,
        counter,
    }
}

const FEATURES: &[Feature] = &[
    Feature {
        test: "-t am_bw -D short -s 2000 -n 100",
        ..feature(
            "device-memory/am",
            ["UCX_IB_DM_COUNT", "1", ""],
            "device_memory_wqes",
        )
    },
    Feature {
        test: "-t put_bw -D short -s 2048 -n 100",
        ..feature(
            "device-memory/put",
            ["UCX_IB_DM_COUNT", "1", ""],
            "device_memory_wqes",
        )
    },
    feature(
        "compression/receive",
        ["UCX_IB_RX_CQE_ZIP_ENABLE", "y", "n"],
        "compressed_cqes",
    ),
    Feature {
        test: "-t put_bw -D zcopy -s 1000 -n 2000 -O 64",
        ..feature(
            "compression/send",
            ["UCX_IB_TX_CQE_ZIP_ENABLE", "y", "n"],
            "compressed_cqes",
        )
    },
    Feature {
        transports: &["rc_mlx5"],
        ..feature(
            "cyclic-srq",
            ["UCX_RC_MLX5_SRQ_TOPO", "cyclic", "list"],
            "cyclic_receives",
        )
    },
    feature("ece", ["UCX_RC_ECE", "inf", "0"], "ece_queues"),
    Feature {
        launcher: "--no-devx",
        ..feature("ece/no-devx", ["UCX_RC_ECE", "inf", "0"], "ece_queues")
    },
    Feature {
        launcher: "--adaptive-routing",
        ..feature(
            "forced-ordering",
            ["UCX_IB_AR_ENABLE", "no", "auto"],
            "forced_ordering_queues",
        )
    },
    Feature {
        transports: &["dc_mlx5"],
        ..feature(
            "full-handshake/dci",
            ["UCX_DC_MLX5_DCI_FULL_HANDSHAKE", "y", "n"],
            "dc_full_handshakes",
        )
    },
    Feature {
        transports: &["dc_mlx5"],
        ..feature(
            "full-handshake/dct",
            ["UCX_DC_MLX5_DCT_FULL_HANDSHAKE", "y", "n"],
            "dc_full_handshakes",
        )
    },
];

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for &feature in FEATURES {
        for &transport in feature.transports {
            let name = format!("offloads/{}/{transport}/ucx", feature.name);
            checks.push(Check::new(name, move |cx| {
                let perftest = cx.peers.program("ucx_perftest");
                switches(cx, feature, transport, &perftest, &perftest)
            }));
        }
    }
    checks
}

fn switches(
    cx: &Context,
    feature: Feature,
    transport: &str,
    server: &Cmd,
    _client: &Cmd,
) -> Result<()> {
    let [variable, on, off] = feature.switch;
    for (value, expected) in [(on, true), (off, false)] {
        if value.is_empty() {
            continue;
        }
        let server = server
            .clone()
            .env(variable, value)
            .words("-d mlx5_0:1 -w 2 -f -x")
            .arg(transport)
            .words(feature.test);
        let emu = cx.emu().options(feature.launcher);
        let (output, stats) = emu.run_pair(&Pair::symmetric(server, PERFTEST_PORT))?;
        expect_clean_log(&output.server)?;
        expect_clean_log(&output.client)?;
        let count = stats.get(feature.counter);
        ensure!(
            (count > 0) == expected,
            "with {variable}={value} the NIC counted {count} of {}\n{output}",
            feature.counter
        );
    }
    Ok(())
}
