//! What reading the variables reports: the settings in effect, or a bad value.

/// One setting, and where its value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The variable that sets it and nothing else, as `ucx_info -c` names it.
    pub name: String,
    /// Its value, in a form that the variable accepts.
    pub value: String,
    /// What it does.
    pub meaning: &'static str,
    /// What it accepts.
    pub accepts: String,
    /// The variable that gave the value, or `None` for the default.
    pub origin: Option<String>,
}

/// A variable with a value that it does not accept.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} is {value:?}; set it to {accepts}")]
#[non_exhaustive]
pub struct BadVariable {
    /// The variable.
    pub name: String,
    /// Its value.
    pub value: String,
    /// What it accepts.
    pub accepts: String,
}
