//! `cargo xtask plugin`: the UCX plug-in, under the name that UCX looks for.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::process::Cmd;
use crate::workspace::Build;

pub const PACKAGE: &str = "uct-ucx-plugin";
const NAME: &str = "libuct_rs.so.0";

pub fn run() -> Result<()> {
    let build = Build::locate(false)?;
    build.compile_packages(&[PACKAGE])?;
    println!("{}", rename(&build)?.display());
    Ok(())
}

/// Copies what cargo has built. A new file replaces the old, which a running job may have mapped.
pub fn rename(build: &Build) -> Result<PathBuf> {
    let (built, named) = (build.product("libuct_rs.so"), build.product(NAME));
    let draft = named.with_extension("new");
    fs::copy(&built, &draft).with_context(|| format!("cannot copy {}", built.display()))?;
    fs::rename(draft, &named)?;
    Ok(named)
}

/// Has the UCX of `cmd` load the plug-in.
pub fn loaded(cmd: Cmd, build: &Build) -> Cmd {
    cmd.env("UCX_PLUGIN_PATH", build.product(""))
}
