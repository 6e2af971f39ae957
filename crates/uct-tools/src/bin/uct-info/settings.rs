//! `--config`.

use serde_json::{Value, json};
use uct::{Environment, Setting};

/// Every line is an assignment or a comment, so that the whole can be loaded again.
pub fn text(environment: &Environment) -> String {
    let paragraph = |setting: &Setting| {
        let Setting {
            name,
            value,
            meaning,
            accepts,
            ..
        } = setting;
        let origin = setting.origin.as_deref().unwrap_or("default");
        format!("# {meaning}\n# accepts: {accepts}\n# origin:  {origin}\n{name}={value}")
    };
    let mut paragraphs: Vec<_> = environment.settings().iter().map(paragraph).collect();
    let line = |name: &String| format!("# ignored: {}", name.escape_debug());
    let ignored: Vec<_> = environment.ignored().iter().map(line).collect();
    if !ignored.is_empty() {
        paragraphs.push(ignored.join("\n"));
    }
    paragraphs.join("\n\n")
}

pub fn json(environment: &Environment) -> Value {
    let object = |setting: &Setting| {
        let Setting {
            name,
            value,
            meaning,
            accepts,
            origin,
            ..
        } = setting;
        json!({ "name": name, "value": value, "meaning": meaning, "accepts": accepts, "origin": origin })
    };
    let settings: Vec<_> = environment.settings().iter().map(object).collect();
    json!({ "settings": settings, "ignored": environment.ignored() })
}
