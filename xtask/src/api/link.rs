//! Joins the rustdoc JSON of several crates into that of one.
//!
//! Rustdoc describes a re-export from another crate by its name alone, so a checker would see none
//! of the fields and methods of what `uct` re-exports. Each crate's JSON numbers its items on its
//! own, but gives the defining path of every type that it mentions. Items with one path get one new
//! number here. A re-export then leads to the item itself, which is listed under its public name
//! whichever crate defines it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

/// Stands for the module of a type of ours that no public path leads to, such as a sealing trait.
pub const UNNAMEABLE: &str = "unnameable";

pub struct Linked {
    /// Rustdoc's `Crate`, but for its root.
    document: Value,
    /// The number of each crate's root module.
    roots: HashMap<String, usize>,
}

impl Linked {
    pub fn new(crates: Vec<Value>) -> Result<Linked> {
        let name = |json: &Value| json["index"][json["root"].to_string()]["name"].clone();
        let names: Vec<_> = crates.iter().map(name).collect();
        let mut numbers = HashMap::new();
        let (mut index, mut paths, mut roots) = (Map::new(), Map::new(), HashMap::new());
        let mut document = Value::Null;
        for (mut json, name) in crates.into_iter().zip(&names) {
            let (own_index, own_paths) = (json["index"].take(), json["paths"].take());
            let mut renumber = |id: &str| {
                let key = match own_paths.get(id) {
                    Some(summary) => format!("{} {}", summary["kind"], summary["path"]),
                    None => format!("{name} {id}"),
                };
                let next = numbers.len();
                *numbers.entry(key).or_insert(next)
            };
            for (id, item) in own_index.as_object().context("no index")? {
                // Rustdoc also copies in traits of other crates, which must not replace them.
                if item["crate_id"] == 0 {
                    let (id, mut item) = (renumber(id), item.clone());
                    item["id"] = json!(id);
                    renumber_all(&mut item["inner"], &mut renumber);
                    index.insert(id.to_string(), item);
                }
            }
            for (id, summary) in own_paths.as_object().context("no paths")? {
                let mut summary = summary.clone();
                let path = summary["path"].as_array().context("no path")?;
                if names.contains(&path[0]) {
                    summary["path"] = json!([UNNAMEABLE, path.last()]);
                }
                paths.insert(renumber(id).to_string(), summary);
            }
            let root = renumber(&json["root"].to_string());
            roots.insert(name.as_str().context("no name")?.to_owned(), root);
            document = json;
        }
        document["index"] = index.into();
        document["paths"] = paths.into();
        Ok(Linked { document, roots })
    }

    /// The JSON of the crate `name`, with all the others inside it.
    pub fn with_root(&self, name: &str) -> Result<Value> {
        let mut document = self.document.clone();
        document["root"] = json!(self.root(name)?);
        Ok(document)
    }

    /// Has other crates' signatures call what `facade` re-exports by the facade's names.
    pub fn name_exports(&mut self, facade: &str) -> Result<()> {
        let items = self.inner(self.root(facade)?)["module"]["items"].clone();
        for item in items.as_array().context("the root is no module")? {
            let export = self.inner(item)["use"].clone();
            if let Some(summary) = self.document["paths"].get_mut(export["id"].to_string()) {
                summary["path"] = json!([facade, export["name"]]);
            }
        }
        Ok(())
    }

    pub fn is_trait_impl(&self, id: u32) -> bool {
        self.inner(id)["impl"]["trait"].is_object()
    }

    pub fn is_function(&self, id: u32) -> bool {
        self.inner(id)["function"].is_object()
    }

    fn root(&self, name: &str) -> Result<usize> {
        self.roots.get(name).copied().context("no such crate")
    }

    fn inner(&self, id: impl ToString) -> &Value {
        &self.document["index"][id.to_string()]["inner"]
    }
}

/// Every number in an item's `inner` is the id of an item.
fn renumber_all(value: &mut Value, renumber: &mut impl FnMut(&str) -> usize) {
    match value {
        Value::Number(id) => *id = renumber(&id.to_string()).into(),
        Value::Array(values) => values.iter_mut().for_each(|v| renumber_all(v, renumber)),
        Value::Object(map) => map.values_mut().for_each(|v| renumber_all(v, renumber)),
        _ => {}
    }
}
