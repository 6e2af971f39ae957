//! `cargo xtask soundness`: checks of what ordinary tests on one x86-64 machine cannot see.

mod barriers;
mod listing;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::peers;
use crate::process::Cmd;
use crate::workspace::{self, Build};
use listing::Arch;

const X86_64: &str = "x86_64-unknown-linux-gnu";
const AARCH64: &str = "aarch64-unknown-linux-gnu";
/// rustup may have no AArch64 target, and this is also the oldest Rust that the crates claim.
const CROSS_RUST: [&str; 2] = ["rust=1.94.0", "rust-std-aarch64-unknown-linux-gnu=1.94.0"];
const CONFORMANCE: &str = "test --package=uct-tests --test=conformance";
/// In the name of each test that leaks on purpose.
const FORGETS: &str = "a_forgotten_";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// Doorbell stores and barriers in the release assembly of x86-64
    AssemblyX86,
    /// The same for AArch64
    AssemblyArm,
    /// The conformance suite under AddressSanitizer, with the nightly toolchain
    Sanitizer,
    /// The conformance suite on AArch64, under qemu
    Qemu,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to check; everything by default
    parts: Vec<Part>,
}

pub fn run(args: &Args) -> Result<()> {
    let all = <Part as clap::ValueEnum>::value_variants();
    let dir = Build::locate(false)?.target_dir().join("soundness");
    let parts = if args.parts.is_empty() {
        all
    } else {
        &args.parts
    };
    for part in parts {
        match part {
            Part::AssemblyX86 => check_assembly(Cmd::new(env!("CARGO")), Arch::X86, &dir)?,
            Part::AssemblyArm => check_assembly(cross_cargo(&dir)?, Arch::Arm, &dir)?,
            Part::Sanitizer => sanitize(&dir)?,
            Part::Qemu => {
                peers::install_debian(&["qemu-user"])?;
                let runner = "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER";
                let cargo =
                    cross_cargo(&dir)?.env(runner, "qemu-aarch64 -L /usr/aarch64-linux-gnu");
                let cargo = cargo.words(CONFORMANCE).arg("--release");
                // qemu ignores `madvise`, by which the emulator finds the holes in a range.
                let skipped = ["--", "--skip", "may_have_holes"];
                build(cargo, AARCH64, dir.join("qemu"), &skipped)?;
            }
        }
    }
    Ok(())
}

fn sanitize(dir: &std::path::Path) -> Result<()> {
    for (leaks, filter) in [(0, &["--", FORGETS][..]), (1, &["--", "--skip", FORGETS])] {
        let cargo = Cmd::new("rustup")
            .words("run nightly cargo")
            .env("RUSTFLAGS", "-Zsanitizer=address")
            .env("ASAN_OPTIONS", format!("detect_leaks={leaks}"));
        build(
            cargo.words(CONFORMANCE),
            X86_64,
            dir.join("sanitizer"),
            filter,
        )?;
    }
    Ok(())
}

/// The cargo in `CROSS_RUST_PREFIX`, or else in an installation of its own.
fn cross_cargo(dir: &std::path::Path) -> Result<Cmd> {
    peers::install_debian(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    let prefix = match std::env::var_os("CROSS_RUST_PREFIX") {
        Some(prefix) => prefix.into(),
        None => peers::install_conda(dir, &CROSS_RUST, "CROSS_RUST_PREFIX")?,
    };
    Ok(Cmd::new(prefix.join("bin/cargo"))
        .env("RUSTC", prefix.join("bin/rustc"))
        .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "gcc")
        .env(
            "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER",
            "aarch64-linux-gnu-gcc",
        ))
}

fn build(cargo: Cmd, target: &str, dir: PathBuf, last: &[&str]) -> Result<()> {
    let cargo = cargo
        .args(["--target", target, "--target-dir"])
        .arg(dir)
        .args(last);
    let status = cargo.command().current_dir(workspace::root()).status()?;
    ensure!(status.success(), "`{cargo}` failed");
    Ok(())
}

/// `uct-cost` instantiates every operation of every transport, as an application would.
fn check_assembly(cargo: Cmd, arch: Arch, dir: &std::path::Path) -> Result<()> {
    let target = if arch == Arch::X86 { X86_64 } else { AARCH64 };
    let dir = dir.join(format!("assembly-{target}"));
    let deps = dir.join(target).join("release/deps");
    let cargo = cargo.env("RUSTFLAGS", "--emit=asm");
    build(
        cargo.words("build --release --package=uct-cost"),
        target,
        dir,
        &[],
    )?;
    let mut tally = barriers::Tally::default();
    for entry in fs::read_dir(deps)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("uct") && name.ends_with(".s") {
            for function in listing::parse(&fs::read_to_string(&path)?, arch) {
                barriers::check(&function, &mut tally)
                    .with_context(|| format!("in {} of {}", function.name, path.display()))?;
            }
        }
    }
    tally.check_coverage(arch)?;
    println!("{target}: {tally}");
    Ok(())
}
