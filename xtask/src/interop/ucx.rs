//! Unmodified UCX on the emulator.

use anyhow::Result;

use super::{Check, Context};

const TRANSPORTS: [&str; 3] = ["rc_mlx5", "dc_mlx5", "ud_mlx5"];

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for link in ["ib", "roce"] {
        for (mode, option) in [("devx", ""), ("no-devx", "--no-devx")] {
            checks.push(Check::new(format!("ucx/info/{link}/{mode}"), move |cx| {
                info(cx, &format!("--link {link} {option}"))
            }));
        }
    }
    checks
}

fn info(cx: &Context, options: &str) -> Result<()> {
    let ucx_info = cx.peers.program("ucx_info").arg("-d");
    let (output, _) = cx.emu().options(options).run(&ucx_info)?;
    for transport in TRANSPORTS {
        output.expect(&format!("Transport: {transport}"))?;
    }
    output.reject("ERROR")
}
