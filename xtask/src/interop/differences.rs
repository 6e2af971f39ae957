//! Compares what two libraries gave the NIC, against the tables of `docs/ucx-differences.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::workspace;

const LIST: &str = "docs/ucx-differences.md";
/// Fields that only name a library's own objects and buffers.
const NAMES: [&str; 14] = [
    "pid",
    "device",
    "record",
    "qpn",
    "dctn",
    "index",
    "addr",
    "lkey",
    "send_cq",
    "recv_cq",
    "cqn",
    "srqn",
    "from",
    "user_index",
];
/// Fields of commands that name an object, by how they start. Only whether they are set counts.
const OBJECTS: [&str; 8] = [
    "object",
    "PD",
    "CQN",
    "SRQN",
    "REMOTE_QPN",
    "DBR_UMEM_ID",
    "WQ_UMEM_ID",
    "CQ_UMEM_ID",
];
const ABSENT: &str = "-";
/// Of our two DCTs, the one with UCX's access key is compared. The other serves only this library.
const UCX_DC_KEY: &str = "0x1ee7a330";

type Fields = BTreeMap<String, String>;

/// The fields that the library on `mlx5_0` gave in each step.
pub struct Capture(BTreeMap<String, Fields>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difference {
    /// The step, the field, our value and UCX's.
    cells: [String; 4],
}

fn fields(record: &Value) -> Fields {
    let mut fields = Fields::new();
    for (name, value) in record.as_object().into_iter().flatten() {
        let text = value.as_str().map_or_else(|| value.to_string(), From::from);
        if name == "fm_ce_se" {
            let bits = u8::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(u8::MAX);
            let parts = [
                ("fence", bits >> 5),
                ("signal", bits >> 2 & 7),
                ("solicited", bits & 3),
            ];
            fields.extend(parts.map(|(name, value)| (name.into(), value.to_string())));
        } else if name == "path" {
            let parts = text
                .split(',')
                .map(|part| part.split_once(['=', ':']).unwrap_or((part, "")));
            fields
                .extend(parts.map(|(part, value)| (format!("path.{}", part.trim()), value.into())));
        } else if name == "inline" && record["kind"] == "Ud" && text.len() >= 8 {
            // Bit 25 of the packet's little-endian type.
            let digit = u8::from_str_radix(&text[7..8], 16).unwrap_or(0);
            let rest = format!("{}{:x}{}", &text[..7], digit & !2, &text[8..]);
            fields.insert("ack_request".into(), (digit >> 1 & 1).to_string());
            fields.insert(name.clone(), rest);
        } else if name == "imm" && !record["opcode"].to_string().contains("_IMM") {
            // The adapter does not read it, and UCX leaves it unwritten.
        } else if !NAMES.iter().any(|own| name.split('.').next() == Some(own)) {
            fields.insert(name.clone(), text);
        }
    }
    fields
}

impl Capture {
    pub fn parse(trace: &str) -> Result<Capture> {
        let mut steps = BTreeMap::<String, Fields>::new();
        let mut wqes = BTreeMap::<String, Vec<Fields>>::new();
        let mut qps = BTreeMap::<String, Fields>::new();
        let (mut step, mut sender) = (None, None);
        for line in trace.lines() {
            let record: Value = serde_json::from_str(line)?;
            let text = |name: &str| record[name].as_str().unwrap_or_default().to_owned();
            match (text("record").as_str(), &step) {
                _ if text("device") != "mlx5_0" => {}
                ("step", _) => _ = wqes.insert(step.insert(text("name")).clone(), Vec::new()),
                ("wqe", Some(step)) => {
                    sender.get_or_insert(text("qpn"));
                    wqes.entry(step.clone()).or_default().push(fields(&record));
                }
                // Closing is not compared.
                ("modify_qp", _) if ["Error", "Reset"].contains(&text("to").as_str()) => {}
                ("create_qp" | "modify_qp", _) => {
                    qps.entry(text("qpn")).or_default().extend(fields(&record));
                }
                ("create_dct", _) if record["dc_key"] == UCX_DC_KEY => {
                    steps.insert("dct".into(), fields(&record));
                }
                ("limits", _) => _ = steps.insert("limits".into(), fields(&record)),
                _ => {}
            }
        }
        let qp = sender.and_then(|qpn| qps.remove(&qpn));
        steps.insert("qp".into(), qp.context("the trace has no WQE")?);
        let is_ud = steps["qp"].get("kind").is_some_and(|kind| kind == "Ud");
        for (step, mut wqes) in wqes {
            if is_ud {
                // What follows a packet, and whether a flush still has to ask, depends on timers.
                wqes.truncate(1);
                if wqes.is_empty() && step.starts_with("flush_after_") {
                    continue;
                }
            }
            let opcodes = Vec::from_iter(wqes.iter().map(|wqe| wqe["opcode"].as_str())).join("+");
            let mut all = Fields::from_iter((!wqes.is_empty()).then_some(("wqes".into(), opcodes)));
            for (n, wqe) in wqes.into_iter().enumerate() {
                let prefix = "next.".repeat(n);
                all.extend(
                    wqe.into_iter()
                        .map(|(name, value)| (format!("{prefix}{name}"), value)),
                );
            }
            steps.insert(step, all);
        }
        Ok(Capture(steps))
    }

    /// The firmware commands that made the first QP to post, and the queues that it uses.
    pub fn parse_commands(trace: &str) -> Result<Capture> {
        let records: Vec<Value> =
            (trace.lines().map(serde_json::from_str)).collect::<Result<_, _>>()?;
        let is_compared = |record: &&Value| {
            record["name"] != "CREATE_DCT" || record["DC_ACCESS_KEY"] == UCX_DC_KEY
        };
        let on_device = |record: &&Value| record["device"] == "mlx5_0";
        let ours = || records.iter().filter(on_device).filter(is_compared);
        let mut wqes = ours().skip_while(|record| record["record"] != "step");
        let sender =
            wqes.find(|record| record["record"] == "wqe" && record["opcode"] != "TAG_MATCHING");
        let sender = &sender.context("the trace has no WQE")?["qpn"];
        // An object's number is unique only among its kind, and is used again.
        let last = |name: &str, object: Option<&Value>| {
            ours().rfind(|record| {
                record["name"] == name && object.is_none_or(|number| record["object"] == *number)
            })
        };
        let qp = last("CREATE_QP", Some(sender)).context("DEVX did not make the QP")?;
        let cqs = [("send_cq", "CQN_SND"), ("recv_cq", "CQN_RCV")];
        let cqs = cqs.map(|(step, field)| (step, last("CREATE_CQ", Some(&qp[field]))));
        let of_qp = ["CREATE_QP", "RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"];
        let of_qp = of_qp.map(|name| (name, last(name, Some(sender))));
        let shared = [
            "CREATE_RMP",
            "CREATE_XRQ",
            "SET_XRQ_DC_PARAMS_ENTRY",
            "CREATE_DCT",
        ];
        let shared = shared.map(|name| (name, last(name, None)));
        let mut steps = BTreeMap::new();
        for (step, record) in cqs.into_iter().chain(of_qp).chain(shared) {
            let mut given = record.map(fields).unwrap_or_default();
            for (name, value) in &mut given {
                if OBJECTS.iter().any(|own| name.starts_with(own)) {
                    *value = "given".into();
                }
            }
            given.retain(|name, _| !["DBR_ADDR", "UAR_PAGE"].contains(&name.as_str()));
            steps.insert(step.to_owned(), given);
        }
        Ok(Capture(steps))
    }

    /// Where the opcodes of a step differ, that is its only difference.
    pub fn differences(&self, ucx: &Capture) -> Vec<Difference> {
        let untried = Fields::from([("wqes".into(), "unsupported".into())]);
        let mut found = Vec::new();
        for step in BTreeSet::from_iter(self.0.keys().chain(ucx.0.keys())) {
            let sides = [self, ucx].map(|side| side.0.get(step).unwrap_or(&untried));
            let values = |field: &str| sides.map(|side| side.get(field).map_or(ABSENT, |v| v));
            let same_opcodes = values("wqes")[0] == values("wqes")[1];
            let is_offered = sides.iter().all(|side| **side != untried);
            for field in BTreeSet::from_iter(sides.iter().flat_map(|side| side.keys())) {
                let [ours, ucx] = values(field);
                let matters = is_offered || !step.starts_with("flush_after_");
                if ours != ucx && matters && (same_opcodes || field == "wqes") {
                    let cells = [step, field, ours, ucx].map(String::from);
                    found.push(Difference { cells });
                }
            }
        }
        found
    }
}

/// A row of the list: for the transports and each cell of a [`Difference`], the patterns allowed.
struct Entry<'a> {
    line: &'a str,
    patterns: Vec<Vec<WildMatch>>,
}

impl Entry<'_> {
    fn parse(line: &str) -> Option<Entry<'_>> {
        let cells = Vec::from_iter(line.strip_prefix("| `").map(|_| line)?.split('|'));
        let patterns = |cell: &&str| {
            cell.split('`')
                .skip(1)
                .step_by(2)
                .map(WildMatch::new)
                .collect()
        };
        let has_reason = !cells.get(6)?.trim().is_empty();
        has_reason.then(|| Entry {
            line,
            patterns: cells[1..6].iter().map(patterns).collect(),
        })
    }

    fn allows(&self, column: usize, text: &str) -> bool {
        self.patterns[column]
            .iter()
            .any(|pattern| pattern.matches(text))
    }

    fn covers(&self, difference: &Difference) -> bool {
        (1..)
            .zip(&difference.cells)
            .all(|(column, cell)| self.allows(column, cell))
    }
}

/// Fails if a difference is not listed, or if one that is listed was not found.
pub fn check(transport: &str, found: &[Difference]) -> Result<()> {
    check_against(
        &fs::read_to_string(workspace::root().join(LIST))?,
        transport,
        found,
    )
}

fn check_against(list: &str, transport: &str, found: &[Difference]) -> Result<()> {
    let entries = list.lines().filter_map(Entry::parse);
    let short_name = transport.trim_end_matches("_mlx5");
    let entries = Vec::from_iter(entries.filter(|entry| entry.allows(0, short_name)));
    let mut unlisted = BTreeMap::<_, BTreeSet<&str>>::new();
    for difference in found {
        if !entries.iter().any(|entry| entry.covers(difference)) {
            let [step, rest @ ..] = &difference.cells;
            unlisted.entry(rest).or_default().insert(step);
        }
    }
    let mut problems = String::new();
    for ([field, ours, ucx], steps) in unlisted {
        let steps = Vec::from_iter(steps).join(" ");
        problems += &format!("{field} is {ours:.80}, and {ucx:.80} in UCX: {steps}\n");
    }
    for entry in entries {
        if !found.iter().any(|difference| entry.covers(difference)) {
            problems += &format!("not found any more: {}\n", entry.line);
        }
    }
    ensure!(problems.is_empty(), "{problems}fix each, or correct {LIST}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capture(qpn: u32, flags: &str) -> Capture {
        let on = format!(r#""device":"mlx5_0","qpn":"{qpn}""#);
        Capture::parse(&format!(
            r#"{{"record":"create_qp",{on}}}
               {{"record":"step",{on},"name":"put/8"}}
               {{"record":"wqe",{on},"opcode":"RDMA_WRITE","fm_ce_se":"{flags}"}}"#
        ))
        .unwrap()
    }

    #[test]
    fn each_difference_must_be_listed_and_each_entry_found() {
        let found = capture(1, "0x0").differences(&capture(2, "0x8"));
        let list = "| `rc`, `dc` | `put/*` | `signal` | `0` | `2` | A reason. |";
        assert!(check_against(list, "rc_mlx5", &found).is_ok());
        assert!(check_against(list, "ud_mlx5", &found).is_err());
        assert!(check_against(&list.replace("A reason.", ""), "rc_mlx5", &found).is_err());
        assert!(check_against(&list.replace('2', "3"), "rc_mlx5", &found).is_err());
        assert!(check_against(list, "rc_mlx5", &[]).is_err());
    }
}
