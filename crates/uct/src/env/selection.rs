//! The lists of `UCX_NET_DEVICES` and `UCX_TLS`.

use std::fmt;

use super::syntax::Syntax;
use crate::Transport;

const LONGEST_RANGE: u32 = 1024;

/// The names in a list, or all but those.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    names: Vec<String>,
    except: bool,
}

impl Selection {
    pub const ALL: Selection = Selection {
        names: Vec::new(),
        except: true,
    };

    /// The names, unless the list is of exceptions.
    pub fn listed(&self) -> Option<&[String]> {
        (!self.except).then_some(&self.names)
    }

    /// An adapter's name stands for all of its ports.
    pub fn allows_device(&self, device: &str) -> bool {
        let device = device.trim().to_lowercase();
        let adapter = device.rsplit_once(':').map_or("", |(adapter, _)| adapter);
        self.allows(|name| name == device || name == adapter)
    }

    /// A name with `:aux` is only for setting up connections, which UCT leaves to its user.
    pub fn allows_transport(&self, transport: Transport) -> bool {
        self.allows(|name| match name.strip_prefix('\\') {
            Some(exact) => exact == transport.name(),
            None => {
                name == "ib"
                    || name
                        .parse()
                        .is_ok_and(|named: Transport| named == transport)
            }
        })
    }

    fn allows(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.names.iter().any(|name| matches(name)) != self.except
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.except, self.names.join(",")) {
            (true, names) if names.is_empty() => write!(f, "all"),
            (true, names) => write!(f, "^{names}"),
            (false, names) => write!(f, "{names}"),
        }
    }
}

/// The syntax of a [`Selection`], with an example.
pub struct Names(pub &'static str);

impl Syntax<Selection> for Names {
    fn parse(&self, text: &str) -> Option<Selection> {
        if text == "all" {
            return Some(Selection::ALL);
        }
        let list = text.strip_prefix('^');
        let mut names = Vec::new();
        for item in list.unwrap_or(text).split(',').map(str::trim) {
            let fits = |c: char| c.is_alphanumeric() || "_-.:/[]\\".contains(c);
            if item == "all" || !item.chars().all(fits) {
                return None;
            }
            names.extend(expand(item)?.into_iter().filter(|name| !name.is_empty()));
        }
        let except = list.is_some();
        (!names.is_empty()).then_some(Selection { names, except })
    }

    fn show(&self, value: &Selection) -> String {
        value.to_string()
    }

    fn accepts(&self) -> String {
        format!(
            "all, a list such as {}, or ^ and a list to leave out",
            self.0
        )
    }
}

/// Spells out a name such as `mlx5_[0-3]:1`.
fn expand(item: &str) -> Option<Vec<String>> {
    let Some((before, rest)) = item.split_once('[') else {
        return Some(vec![item.into()]);
    };
    let (range, after) = rest.split_once(']')?;
    let (from, to) = range.split_once('-')?;
    let (from, to): (u32, u32) = (from.parse().ok()?, to.parse().ok()?);
    let names = (from..=to).map(|number| format!("{before}{number}{after}"));
    (to.checked_sub(from)? < LONGEST_RANGE).then(|| names.collect())
}
