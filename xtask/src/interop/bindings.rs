//! The bindings and `mlx5-abi` against each release of rdma-core: its headers and its symbols.

use std::path::PathBuf;

use anyhow::Result;

use super::check::{Check, Context};
use crate::peers::RdmaCore;

pub fn checks() -> Vec<Check> {
    [("44", RdmaCore::V44), ("65", RdmaCore::V65)]
        .map(|(name, release)| {
            Check::new(format!("bindings/rdma-core-{name}"), move |cx| {
                run(cx, release)
            })
            .prepare(|cx| tests(cx).map(drop))
        })
        .into()
}

fn tests(cx: &Context) -> Result<Vec<PathBuf>> {
    cx.build.test_executables(&["-p", "mlx5dv-sys", "--tests"])
}

fn run(cx: &Context, release: RdmaCore) -> Result<()> {
    for test in tests(cx)? {
        let mut cmd = cx.peers.on_rdma_core(release, test).arg("--ignored");
        if let RdmaCore::V65 = release {
            cmd = cmd.env("CPATH", cx.peers.include_dir());
        }
        cmd.run()?.reject(" 0 passed")?;
    }
    Ok(())
}
