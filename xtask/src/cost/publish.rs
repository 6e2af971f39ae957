//! The tables of `docs/performance.md` and its chart, from the recorded figures.

use std::fmt::Write;
use std::fs;

use anyhow::{Context, Result};

use super::cases::{HEAP, TRANSPORTS};
use super::row::{self, Row, shown};
use crate::workspace;

const BEGIN: &str = "<!-- cargo xtask cost --publish -->\n";
const END: &str = "<!-- end -->";

const OURS: &str = "#0072b2";
const UCX: &str = "#b0b0b0";
const LABELS: f64 = 150.0;
const PANEL: f64 = 250.0;
const LONGEST_BAR: f64 = 200.0;
const TOP: f64 = 62.0;
const ROW: f64 = 32.0;

pub fn run() -> Result<()> {
    let recorded: Vec<_> = TRANSPORTS
        .map(row::recorded)
        .into_iter()
        .collect::<Result<_>>()?;
    let docs = workspace::root().join("docs");
    let page = fs::read_to_string(docs.join("performance.md"))?;
    let (head, rest) = page
        .split_once(BEGIN)
        .context("the page has no place for tables")?;
    let (_, tail) = rest.split_once(END).context("the tables have no end")?;
    let tables = tables(&recorded)?;
    fs::write(
        docs.join("performance.md"),
        [head, BEGIN, &tables, END, tail].concat(),
    )?;
    Ok(fs::write(docs.join("cost.svg"), chart(&recorded)?)?)
}

fn tables(recorded: &[Vec<Row>]) -> Result<String> {
    let mut text = String::new();
    for (transport, rows) in TRANSPORTS.iter().zip(recorded) {
        writeln!(text, "\n### `{transport}`\n")?;
        text += "| Case | Instructions | Share | Target | ns | Doorbells | Fences | MMIO bytes |\n";
        text += "|---|--:|--:|--:|--:|--:|--:|--:|\n";
        for row in rows.iter().filter(|row| row.case != HEAP) {
            let pair = |ours, ucx, decimals| {
                format!("{} / {}", shown(ours, decimals), shown(ucx, decimals))
            };
            let verdict = if row.share() > row.target() {
                ", missed"
            } else {
                ""
            };
            let cells = [
                pair(Some(row.ours), row.ucx, 0),
                shown(row.share(), 2),
                shown(row.target(), 2) + verdict,
                pair(row.ours_ns, row.ucx_ns, 0),
                pair(row.ours_doorbells, row.ucx_doorbells, 2),
                pair(row.ours_fences, row.ucx_movable_fences, 2),
                pair(row.ours_mmio_bytes, row.ucx_mmio_bytes, 0),
            ];
            writeln!(text, "| `{}` | {} |", row.case, cells.join(" | "))?;
        }
        if let Some(heap) = rows.iter().find(|row| row.case == HEAP) {
            let (ours, ucx) = (heap.ours, shown(heap.ucx, 0));
            writeln!(
                text,
                "\nHeap per endpoint, rings included: {ours:.0} / {ucx} bytes."
            )?;
        }
    }
    Ok(text + "\n")
}

/// A panel for each transport. Each has its own scale, and each bar says its value.
fn chart(recorded: &[Vec<Row>]) -> Result<String> {
    let cases = super::cases::CASES.map(|case| case.name);
    let (width, height) = (LABELS + PANEL * 3.0, TOP + ROW * cases.len() as f64);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='11'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n\
         <text x='8' y='22' font-size='14'>Host instructions per operation on the emulator: \
         <tspan fill='{OURS}' font-weight='bold'>this library</tspan> and \
         <tspan fill='#707070' font-weight='bold'>UCX 1.22</tspan>. Shorter is better.</text>\n"
    );
    let top_of = |line: usize| TOP + ROW * line as f64;
    for (line, case) in cases.iter().enumerate() {
        let (x, y) = (LABELS - 10.0, top_of(line) + 16.0);
        writeln!(svg, "<text x='{x}' y='{y}' text-anchor='end'>{case}</text>")?;
    }
    for (panel, (transport, rows)) in TRANSPORTS.iter().zip(recorded).enumerate() {
        let (x, y) = (LABELS + PANEL * panel as f64, TOP - 10.0);
        writeln!(
            svg,
            "<text x='{x}' y='{y}' font-size='13' font-weight='bold'>{transport}</text>"
        )?;
        let mut bars = Vec::new();
        for row in rows {
            if let Some(line) = cases.iter().position(|case| *case == row.case) {
                bars.push((top_of(line), row.ours, OURS));
                bars.extend(row.ucx.map(|ucx| (top_of(line) + 12.0, ucx, UCX)));
            }
        }
        let most = bars.iter().map(|bar| bar.1).fold(1.0, f64::max);
        for (y, value, colour) in bars {
            let len = value / most * LONGEST_BAR;
            writeln!(
                svg,
                "<rect x='{x}' y='{y}' width='{len:.1}' height='11' fill='{colour}'/>\
                 <text x='{:.1}' y='{}'>{value:.0}</text>",
                x + len + 4.0,
                y + 10.0
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}
