//! `cargo xtask api`: the public API as rustdoc shows it, against a committed snapshot.
//!
//! The pages are read, and not rustdoc's JSON, since only they have what other crates re-export.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use scraper::{ElementRef, Html, Selector};

use crate::process::Cmd;
use crate::workspace::{self, Build};

const CRATES: [&str; 2] = ["uct", "uct_lanes"];
/// The traits that the compiler implements unasked, and that programs can depend on.
const AUTO_TRAITS: [&str; 3] = ["Send for", "Sync for", "Unpin for"];

#[derive(clap::Args)]
pub struct Args {
    /// Accept the API as it is now
    #[arg(long)]
    record: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let cargo = Cmd::new(env!("CARGO")).words("doc --workspace --all-features --no-deps --locked");
    let cargo = cargo.env("RUSTDOCFLAGS", "-D warnings");
    let status = cargo.command().current_dir(workspace::root()).status()?;
    ensure!(status.success(), "`{cargo}` failed");
    let docs = Build::locate(false)?.target_dir().join("doc");
    let mut changes = String::new();
    for name in CRATES {
        let api = describe(&docs.join(name))?;
        let path = workspace::root().join(format!("api/{name}.txt"));
        if args.record {
            let text: String = api.iter().map(|line| format!("{line}\n")).collect();
            fs::write(&path, text)?;
        }
        let recorded = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let recorded = recorded.lines().map(String::from).collect();
        for (sign, from, to) in [('-', &recorded, &api), ('+', &api, &recorded)] {
            changes.extend(
                from.difference(to)
                    .map(|line| format!("{sign} {name}::{line}\n")),
            );
        }
    }
    ensure!(
        changes.is_empty(),
        "the public API has changed:\n{changes}A line that goes may break programs. If none \
         does, run `cargo xtask api --record`."
    );
    Ok(())
}

fn select<'a>(page: &'a Html, selector: &str) -> Vec<ElementRef<'a>> {
    let selector = Selector::parse(selector).expect("it is a constant");
    page.select(&selector).collect()
}

fn text(element: ElementRef<'_>) -> String {
    let text = element.text().collect::<String>().replace('ⓘ', "");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    words.replace("( ", "(").replace(", )", ")")
}

/// A line for each item, field, variant, method and implemented trait.
fn describe(dir: &Path) -> Result<BTreeSet<String>> {
    let read = |page: &str| {
        let html = fs::read_to_string(dir.join(page));
        html.map(|html| Html::parse_document(&html.replace("<div", " <div")))
    };
    let mut lines = BTreeSet::new();
    for link in select(&read("all.html")?, ".all-items a") {
        let (item, page) = (text(link), read(link.attr("href").context("no link")?)?);
        let mut add = |line: &str| _ = lines.insert(format!("{item}: {}", line.trim()));
        for declaration in select(&page, "pre.item-decl") {
            let declaration = text(declaration);
            let has_members = !declaration.contains("fn ") || declaration.contains("trait ");
            let head = declaration.split('{').next().filter(|_| has_members);
            add(head.unwrap_or(&declaration));
        }
        let members = "span.structfield, .variant > .code-header, .sub-variant-field > span, \
                       #implementations-list h4.code-header, .methods h4.code-header, \
                       #trait-implementations-list h3.code-header";
        for member in select(&page, members) {
            add(text(member).trim_start_matches('§'));
        }
        let automatic = select(&page, "#synthetic-implementations-list h3.code-header");
        for line in automatic.into_iter().map(text) {
            if AUTO_TRAITS
                .iter()
                .any(|name| line.contains(&format!(" {name}")))
            {
                add(&line);
            }
        }
    }
    ensure!(!lines.is_empty(), "{} shows no item", dir.display());
    Ok(lines)
}
