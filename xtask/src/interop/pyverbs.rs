//! rdma-core's own test suite, which Debian ships with `python3-pyverbs`, on the emulator.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::check::{Check, Context};
use crate::process::Cmd;

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// Of the device's tests, two are left out: they use one context in several processes or twice in one.
const DEVICE_TESTS: &str = "DeviceTest DMTest.test_create_dm DMTest.test_destroy_dm \
                            DMTest.test_create_dm_bad_flow DMTest.test_destroy_dm_bad_flow \
                            DMTest.test_dm_write DMTest.test_dm_write_bad_flow DMTest.test_dm_read";
const FILES: &str = "test_pd test_mr test_cq test_cqex test_cq_events test_qp \
                     test_qpex test_addr test_atomic test_mlx5_dc test_mlx5_cq test_mlx5_raw_wqe \
                     test_mlx5_dma_memcpy test_mlx5_lag_affinity test_mlx5_mkey test_odp \
                     test_relaxed_ordering";
/// The suite skips a test whose feature the device refuses, so only names can show a regression.
const MUST_PASS: &str = include_str!("pyverbs-passing.txt");

pub fn checks() -> Vec<Check> {
    let check = |link| Check::new(format!("pyverbs/{link}"), move |cx| suite(cx, link));
    ["ib", "roce"].map(check).into()
}

fn suite(cx: &Context, link: &str) -> Result<()> {
    let copy = tempfile::tempdir()?;
    let tests = copy.path().join("tests");
    Cmd::new("cp").args(["-r", SUITE]).arg(&tests).run()?;
    Cmd::new("gunzip").arg("-r").arg(&tests).run()?;
    let runner = Cmd::new("/usr/bin/python3").arg(tests.join("run_tests.py"));
    let runner = runner.words("--dev mlx5_0 -v").words(FILES);
    // libmlx5 connects a tag list's command QP by LID, which RoCE refuses.
    let runner = runner.args((link == "ib").then_some("test_tag_matching"));
    let runner = runner.args(
        DEVICE_TESTS
            .split_whitespace()
            .map(|name| format!("test_device.{name}")),
    );
    // Some tests use a wrong key on purpose.
    let emu = cx.emu().options("--expect-errors --link").arg(link);
    let emu = emu.options(if link == "roce" { "--bond 2" } else { "" });
    let (output, _) = emu.run(&runner)?;

    let passed = passed(&output.stderr);
    let applies = |line: &'static str| match line.split_once(' ') {
        Some((name, only)) => (only == link).then_some(name),
        None => Some(line),
    };
    let pinned: BTreeSet<_> = MUST_PASS.lines().filter_map(applies).collect();
    let missing: Vec<_> = pinned.difference(&passed).collect();
    ensure!(
        missing.is_empty(),
        "these tests did not pass: {missing:#?}\n{output}"
    );
    Ok(())
}

/// `unittest -v` prints `name (tests.file.Class.name)`, perhaps a description, then `... ok`.
fn passed(log: &str) -> BTreeSet<&str> {
    let mut passed = BTreeSet::new();
    let mut current = None;
    for line in log.lines() {
        if let Some((_, rest)) = line.split_once(" (tests.") {
            current = rest.split(')').next();
        }
        if line.ends_with(" ... ok") || line == "ok" {
            passed.extend(current.take());
        }
    }
    passed
}
