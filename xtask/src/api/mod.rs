//! `cargo xtask api`: the public API, as the `public-api` library lists it, against the snapshots
//! in `api/`.

mod link;

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use public_api::PublicItem;
use serde_json::Value;
use tempfile::NamedTempFile;

use self::link::{Linked, UNNAMEABLE};
use crate::process::Cmd;
use crate::workspace::{self, Build};

/// The packages whose API is promised.
const PACKAGES: [&str; 2] = ["uct", "uct-lanes"];
/// Traits whose impls follow from private fields, and which the library does not promise.
const UNPROMISED: [&str; 4] = [
    "Freeze for",
    "UnsafeUnpin for",
    "UnwindSafe for",
    " zerocopy::",
];

#[derive(clap::Args)]
pub struct Args {
    /// Accept the API as it is now
    #[arg(long)]
    record: bool,
    /// Leave out the build of the HTML documentation, in which warnings are errors
    #[arg(long)]
    no_html: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if !args.no_html {
        run_in_workspace(
            cargo_doc()
                .arg("--workspace")
                .env("RUSTDOCFLAGS", "-D warnings"),
        )?;
    }
    let mut linked = Linked::new(rustdoc_json()?)?;
    linked.name_exports("uct")?;
    let mut changes = String::new();
    for package in PACKAGES {
        let name = package.replace('-', "_");
        let api = list(&linked, &name)?;
        let path = workspace::root().join(format!("api/{name}.txt"));
        if args.record {
            let text: String = api.iter().map(|line| format!("{line}\n")).collect();
            fs::write(&path, text)?;
        }
        let recorded = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let recorded: BTreeSet<_> = recorded.lines().map(String::from).collect();
        let api = BTreeSet::from_iter(api);
        changes.extend(recorded.difference(&api).map(|line| format!("- {line}\n")));
        changes.extend(api.difference(&recorded).map(|line| format!("+ {line}\n")));
    }
    ensure!(
        changes.is_empty(),
        "the public API has changed:\n{changes}A line that goes may break programs. If none \
         does, run `cargo xtask api --record`."
    );
    Ok(())
}

fn cargo_doc() -> Cmd {
    Cmd::new(env!("CARGO")).words("doc --all-features --no-deps --locked")
}

fn run_in_workspace(cmd: Cmd) -> Result<()> {
    let status = cmd.command().current_dir(workspace::root()).status()?;
    ensure!(status.success(), "`{cmd}` failed");
    Ok(())
}

/// Rustdoc's JSON for [`PACKAGES`] and for every package of the workspace beneath them.
fn rustdoc_json() -> Result<Vec<Value>> {
    let tree = Cmd::new(env!("CARGO"))
        .words("tree --all-features --edges normal --prefix none --manifest-path")
        .arg(workspace::root().join("Cargo.toml"))
        .args(PACKAGES.map(|package| format!("--package={package}")))
        .run()?;
    let root = workspace::root().display().to_string();
    let ours = tree.stdout.lines().filter(|line| line.contains(&root));
    let packages: BTreeSet<_> = ours.filter_map(|line| line.split(' ').next()).collect();

    // The JSON is unstable, so a stable compiler needs RUSTC_BOOTSTRAP for it. Build scripts watch
    // that variable, and in the usual target directory it would rebuild everything.
    let target = Build::locate(false)?.target_dir().join("api");
    run_in_workspace(
        cargo_doc()
            .args(packages.iter().map(|name| format!("--package={name}")))
            .env("CARGO_TARGET_DIR", &target)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json"),
    )?;
    let path = |name: &str| target.join(format!("doc/{}.json", name.replace('-', "_")));
    packages.iter().map(|name| read_json(&path(name))).collect()
}

fn read_json(path: &Path) -> Result<Value> {
    let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    Ok(serde_json::from_str(&text)?)
}

/// A line for each item, field, variant, method and implemented trait of the crate `name`.
fn list(linked: &Linked, name: &str) -> Result<Vec<String>> {
    let file = NamedTempFile::new()?;
    fs::write(&file, linked.with_root(name)?.to_string())?;
    let api = public_api::Builder::from_rustdoc_json(file.path())
        .omit_blanket_impls(true)
        .build()
        .context("public-api cannot read this compiler's JSON; update it in xtask/Cargo.toml")?;

    let unusable = |item: &&PublicItem| {
        let line = item.to_string();
        let unpromised = UNPROMISED.iter().any(|name| line.contains(name));
        linked.is_trait_impl(item.id().0) && (unpromised || line.contains(UNNAMEABLE))
    };
    let unusable: HashSet<_> = api.items().filter(unusable).map(PublicItem::id).collect();
    let shown = |item: &&PublicItem| {
        // The trait's own lines already give the methods of each of its impls.
        let repeats = |parent| linked.is_trait_impl(parent) && linked.is_function(item.id().0);
        let parent = item.parent_id();
        !unusable.contains(&item.id())
            && !parent.is_some_and(|parent| unusable.contains(&parent) || repeats(parent.0))
    };
    let mut seen = HashSet::new();
    let lines = api.items().filter(shown).map(PublicItem::to_string);
    let lines: Vec<_> = lines.filter(|line| seen.insert(line.clone())).collect();

    let opaque = lines.iter().find(|line| line.starts_with("pub use "));
    ensure!(opaque.is_none(), "cannot see the item behind {opaque:?}");
    Ok(lines)
}
