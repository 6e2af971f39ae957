//! Looking a setting up under each of its prefixes, and noting which variables were used.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use super::report::{BadVariable, Setting};
use super::syntax::Syntax;

pub struct Reader {
    vars: BTreeMap<String, String>,
    unused: BTreeSet<String>,
    settings: Vec<Setting>,
    error: Option<BadVariable>,
}

/// A reader with the prefixes of a group of settings, the strongest first.
pub struct Scope<'a> {
    reader: &'a mut Reader,
    prefixes: &'a [&'a str],
}

impl Reader {
    pub fn new(vars: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Reader {
        let text = |os: &OsStr| os.to_string_lossy().trim().to_owned();
        let vars: BTreeMap<_, _> = vars
            .into_iter()
            .map(|(name, value)| (text(name.as_ref()), text(value.as_ref())))
            // A name in the wrong case has no effect, and should be reported.
            .filter(|(name, value)| name.to_uppercase().starts_with("UCX_") && !value.is_empty())
            .collect();
        Reader {
            unused: vars.keys().cloned().collect(),
            vars,
            settings: Vec::new(),
            error: None,
        }
    }

    pub fn under<'a>(&'a mut self, prefixes: &'a [&'a str]) -> Scope<'a> {
        Scope {
            reader: self,
            prefixes,
        }
    }

    /// The settings and the names of the ignored variables.
    pub fn finish(self) -> Result<(Vec<Setting>, Vec<String>), BadVariable> {
        match self.error {
            Some(error) => Err(error),
            None => Ok((self.settings, self.unused.into_iter().collect())),
        }
    }
}

impl Scope<'_> {
    /// Sets `field`, which holds its default, from the strongest variable that ends in `key`.
    pub fn read<T>(
        &mut self,
        key: &str,
        meaning: &'static str,
        field: &mut T,
        syntax: impl Syntax<T>,
    ) {
        let reader = &mut *self.reader;
        let (mut name, mut origin) = (String::new(), None);
        for prefix in self.prefixes.iter().rev() {
            name = format!("UCX_{prefix}{key}");
            let Some(text) = reader.vars.get(&name) else {
                continue;
            };
            reader.unused.remove(&name);
            origin = Some(name.clone());
            match syntax.parse(&text.to_lowercase()) {
                Some(value) => *field = value,
                None => drop(reader.error.get_or_insert_with(|| BadVariable {
                    name: name.clone(),
                    value: text.clone(),
                    accepts: syntax.accepts(),
                })),
            }
        }
        reader.settings.push(Setting {
            name,
            value: syntax.show(field),
            meaning,
            accepts: syntax.accepts(),
            origin,
        });
    }
}
