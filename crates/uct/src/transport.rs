//! The transports by name, and their settings.

use std::fmt;
use std::str::FromStr;

use crate::{DcConfig, RcConfig, SetupError, UdConfig};

/// A transport. It parses from UCX's names, in any case: `rc_mlx5`, `rc_x` or `rc`, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// `rc_mlx5`: see [`RcIface`](crate::RcIface).
    Rc,
    /// `dc_mlx5`: see [`DcIface`](crate::DcIface).
    Dc,
    /// `ud_mlx5`: see [`UdIface`](crate::UdIface).
    Ud,
}

impl Transport {
    /// Every transport.
    pub const ALL: &[Transport] = &[Transport::Rc, Transport::Dc, Transport::Ud];

    /// Its name in UCX.
    pub const fn name(self) -> &'static str {
        match self {
            Transport::Rc => "rc_mlx5",
            Transport::Dc => "dc_mlx5",
            Transport::Ud => "ud_mlx5",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = SetupError;

    fn from_str(text: &str) -> Result<Transport, SetupError> {
        let name = text.trim().to_ascii_lowercase().replace('-', "_");
        let stem = name
            .strip_suffix("_mlx5")
            .or(name.strip_suffix("_x"))
            .unwrap_or(&name);
        let found = Transport::ALL
            .iter()
            .find(|known| known.name().strip_suffix("_mlx5") == Some(stem));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Transport::ALL.iter().map(|known| known.name()).collect();
            SetupError::invalid_setting("the transport", format!("{text:?}"), names.join(" or "))
        })
    }
}

/// The settings of every transport, for [`AnyIface::open`](crate::AnyIface::open).
/// [`Environment`](crate::Environment) makes one from UCX's variables.
///
/// ```
/// let mut config = uct::Config::default();
/// config.rc.port.service_level = 3;
/// config.dc.policy = "rand".parse()?;
/// # Ok::<(), uct::SetupError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// Those of `rc_mlx5`.
    pub rc: RcConfig,
    /// Those of `dc_mlx5`.
    pub dc: DcConfig,
    /// Those of `ud_mlx5`.
    pub ud: UdConfig,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_as_people_type_them() {
        for name in ["rc_mlx5", " RC_MLX5 ", "rc-mlx5", "rc_x", "Rc"] {
            assert_eq!(name.parse::<Transport>().unwrap(), Transport::Rc, "{name}");
        }
        let message = "rc_verbs".parse::<Transport>().unwrap_err().to_string();
        assert!(
            message.contains("\"rc_verbs\"") && message.contains("rc_mlx5"),
            "{message}"
        );
    }
}
