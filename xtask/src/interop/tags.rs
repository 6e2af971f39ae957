//! Hardware tag matching, as UCP uses it under Open MPI.

use anyhow::Result;

use super::mpi::mpirun;
use super::ucx::{expect_clean_log, only};
use super::{Check, Context};

pub fn checks() -> Vec<Check> {
    let cases = [
        ("rc_mlx5", "ib"),
        ("rc_mlx5", "roce"),
        ("dc_mlx5", "ib"),
        ("dc_mlx5", "roce"),
    ];
    let check = |(transport, link)| {
        Check::new(format!("offloads/tags/mpi/{transport}/{link}"), move |cx| {
            mpi(cx, transport, link)
        })
    };
    cases.map(check).into()
}

fn setting(transport: &str, name: &str) -> String {
    format!("UCX_{}_{name}", transport.to_uppercase())
}

fn mpi(cx: &Context, transport: &str, link: &str) -> Result<()> {
    let mpirun = mpirun(cx, transport, &only(transport), 4)?
        .env(&setting(transport, "TM_ENABLE"), "y")
        .env("UCX_TM_SW_RNDV", "no");
    let (output, stats) = cx.emu().options("--link").arg(link).run(&mpirun)?;
    output.expect("mpi_check: ok on 4 ranks")?;
    expect_clean_log(&output)?;
    ["tags_matched", "tags_unexpected", "rendezvous_reads"]
        .iter()
        .try_for_each(|counter| stats.expect_at_least(counter, 1))
}
