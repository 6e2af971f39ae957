//! Unmodified UCX and Open MPI over the plug-in's transports.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};

use super::check::{Check, Context};
use super::mpi::{mpi_check, mpirun_on};
use super::ucx::{self, expect_clean_log, only};
use crate::plugin;
use crate::process::Cmd;

const TRANSPORTS: [&str; 3] = ["rc_rs", "dc_rs", "ud_rs"];

pub fn checks() -> Vec<Check> {
    let mut checks = vec![
        Check::new("plugin/info/devx", |cx| ucx::info(cx, "", TRANSPORTS, true)),
        Check::new("plugin/info/no-devx", |cx| {
            ucx::info(cx, "--no-devx --link roce", TRANSPORTS, false)
        }),
        Check::new("plugin/other-version", other_version),
        Check::new("plugin/bad-setting", bad_setting),
    ];
    for transport in TRANSPORTS {
        let name = |what: &str| format!("plugin/{what}/{transport}");
        checks.extend([
            Check::new(name("contract"), move |cx| contract(cx, transport)),
            Check::new(name("perftest/uct"), move |cx| {
                ucx::uct(cx, "", transport, true)
            }),
            Check::new(name("mpi/idle-lanes"), move |cx| idle_lanes(cx, transport)),
            Check::new(name("perftest/ucp"), move |cx| ucx::ucp(cx, transport)),
        ]);
        for (ranks, link) in [(2, "roce"), (4, "ib")] {
            checks.push(Check::new(name(&format!("mpi/{ranks}")), move |cx| {
                let options = format!("--link {link}");
                mpi_check(cx, &options, transport, &only(transport), ranks).map(drop)
            }));
        }
    }
    checks.extend([
        Check::new("plugin/mpi/loss/ud_rs", |cx| {
            mpi_check(cx, "--loss 1%", "ud_rs", "ud_rs", 4)?.expect_at_least("faults.lost", 100)
        }),
        // UCP then connects our endpoints from its async thread.
        Check::new("plugin/mpi/beside-ucx/rc_rs", |cx| {
            mpi_check(cx, "", "rc_rs", "rc_rs,ud_mlx5:aux", 4).map(drop)
        }),
    ]);
    let with_plugin = |check: Check| check.prepare(|cx| plugin::rename(&cx.build).map(drop));
    checks.into_iter().map(with_plugin).collect()
}

fn plugin_check(cx: &Context, transport: &str) -> Result<Cmd> {
    let program = cx.peers.compile("plugin_check", &["-luct", "-lucs"])?;
    Ok(cx.offering(transport, Cmd::new(program).arg(transport)))
}

fn contract(cx: &Context, transport: &str) -> Result<()> {
    let program = plugin_check(cx, transport)?
        .env("UCX_RC_TIMEOUT", "20ms")
        .env("UCX_UD_TIMEOUT", "2s");
    let (output, _) = cx.emu().run(&program)?;
    output.expect("plugin_check: ok")?;
    expect_clean_log(&output)?;

    let unhandled = program.arg("unhandled").env("UCX_HANDLE_ERRORS", "none");
    let output = cx.emu().wrap(&unhandled).output()?;
    ensure!(output.status().code() == Some(134), "no abort\n{output}");
    output.expect("the peer did not answer")
}

/// With shared memory and two adapters on offer, UCP leaves some of our lanes unused. The settings
/// are ones that UCX tolerates where it cannot meet them.
fn idle_lanes(cx: &Context, transport: &str) -> Result<()> {
    let allowed = format!("{},sm,self", only(transport));
    let mpirun = mpirun_on(cx, transport, &allowed, "all", 2)?
        .env("UCX_RC_RETRY_COUNT", "100")
        .env("UCX_IB_RX_CQE_ZIP_ENABLE", "y")
        .env("UCX_RC_MLX5_TM_ENABLE", "y");
    let (output, _) = cx.emu().options("--nics 2 --no-devx").run(&mpirun)?;
    output.expect("mpi_check: ok on 2 ranks")
}

fn bad_setting(cx: &Context) -> Result<()> {
    let program = plugin_check(cx, "rc_rs")?.env("UCX_RC_TX_QUEUE_LEN", "many");
    let output = cx.emu().wrap(&program).output()?;
    output.expect("UCX_RC_TX_QUEUE_LEN is \"many\"")?;
    output.expect("Invalid parameter")
}

/// The real libuct, beside a libucp that claims to be of the next release.
fn other_version(cx: &Context) -> Result<()> {
    const SOURCE: &str =
        "void ucp_get_version(int *a, int *b, int *c) { *a = 1, *b = 23, *c = 0; }";
    let lib = tempfile::tempdir()?;
    let file = |name| lib.path().join(name);
    for name in ["libuct.so.0", "libucs.so.0", "libucm.so.0"] {
        symlink(cx.peers.include_dir().join("../lib").join(name), file(name))?;
    }
    fs::write(file("version.c"), SOURCE)?;
    let gcc = Cmd::new("gcc").arg(file("version.c"));
    gcc.words("-shared -o").arg(file("libucp.so.0")).run()?;
    let program = plugin_check(cx, "rc_rs")?.env("LD_LIBRARY_PATH", lib.path());
    let output = cx.emu().wrap(&program).output()?;
    output.expect("it is for UCX 1.22")?;
    output.expect("is of UCX 1.23.0")?;
    output.expect("UCX has no rc_rs")
}
