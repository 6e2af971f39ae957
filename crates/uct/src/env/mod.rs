//! Settings from UCX's environment variables.
//!
//! A variable is `UCX_`, a prefix and a key, and one setting can be reached under several prefixes.
//! `variables` lists each field with its key and its `syntax`. The `reader` looks that key up from
//! the most specific prefix to the least, and notes which variables it used. Whatever is left over is
//! reported as ignored, so that a misspelt name does not go unseen.

mod protocols;
mod reader;
mod report;
mod selection;
mod syntax;
mod variables;

use std::ffi::OsStr;

use crate::{Config, Device, SetupError, Transport, devices};
pub use protocols::ProtocolSettings;
use reader::Reader;
pub use report::{BadVariable, Setting};
use selection::{Names, Selection};

/// The settings that a site has made for UCX: `UCX_NET_DEVICES`, `UCX_TLS`, and `UCX_IB_*`,
/// `UCX_RC_*`, `UCX_DC_*` and `UCX_UD_*` with their `_MLX5_` forms, and the
/// [`ProtocolSettings`]. Nothing else in the library looks at them.
///
/// As in UCX, the longest prefix wins:
///
/// ```
/// let environment = uct::Environment::from_vars([
///     ("UCX_IB_SEG_SIZE", "4k"),
///     ("UCX_RC_MLX5_SEG_SIZE", "16k"),
///     ("UCX_RNDV_SCHEME", "put_zcopy"),
/// ])?;
/// assert_eq!(environment.config().rc.queues.segment_size, 16384);
/// assert_eq!(environment.ignored(), ["UCX_RNDV_SCHEME"]);
/// # Ok::<(), uct::BadVariable>(())
/// ```
#[derive(Clone, Debug)]
pub struct Environment {
    config: Config,
    protocols: ProtocolSettings,
    devices: Selection,
    transports: Vec<Transport>,
    settings: Vec<Setting>,
    ignored: Vec<String>,
}

impl Environment {
    /// Reads this process's variables.
    pub fn read() -> Result<Environment, BadVariable> {
        Environment::from_vars(std::env::vars_os())
    }

    /// Reads pairs of a name and a value. An empty value counts as not set.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Environment, BadVariable> {
        let mut reader = Reader::new(vars);
        let (mut devices, mut transports) = (Selection::ALL, Selection::ALL);
        let mut top = reader.under(&[""]);
        let meaning = "Devices that may be used";
        top.read(
            "NET_DEVICES",
            meaning,
            &mut devices,
            Names("mlx5_0:1,mlx5_[2-3]"),
        );
        top.read(
            "TLS",
            "Transports that may be used",
            &mut transports,
            Names("rc,ud_mlx5"),
        );
        let mut config = Config::default();
        variables::read_all(&mut reader, &mut config);
        let protocols = ProtocolSettings::read(&mut reader);
        let (settings, ignored) = reader.finish()?;
        let allowed = |transport: &Transport| transports.allows_transport(*transport);
        Ok(Environment {
            config,
            protocols,
            devices,
            transports: Transport::ALL.iter().copied().filter(allowed).collect(),
            settings,
            ignored,
        })
    }

    /// The settings of every transport, for [`AnyIface::open`](crate::AnyIface::open).
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The settings for a layer that chooses protocols, such as `uct-lanes`.
    pub fn protocols(&self) -> &ProtocolSettings {
        &self.protocols
    }

    /// The transports that `UCX_TLS` allows, in the order of [`Transport::ALL`].
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// Whether `UCX_NET_DEVICES` allows a device such as `mlx5_0:1`.
    pub fn allows_device(&self, name: &str) -> bool {
        self.devices.allows_device(name)
    }

    /// Opens the first device with an active port that `UCX_NET_DEVICES` allows. That is the
    /// emulator only if the variable names `emu`.
    pub fn open_device(&self) -> Result<Device, SetupError> {
        let names = match self.devices.listed() {
            Some(listed) => listed.to_vec(),
            None => devices()?.into_iter().map(|device| device.name).collect(),
        };
        let mut first_error = None;
        for name in names.iter().filter(|name| self.allows_device(name)) {
            match Device::open(name) {
                Ok(device) => return Ok(device),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| SetupError::NoDevice {
            name: format!("UCX_NET_DEVICES={}", self.devices),
            available: names,
        }))
    }

    /// Every setting that a variable can change.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }

    /// The `UCX_*` variables that are set and have no effect here, in order. Show them to the user.
    pub fn ignored(&self) -> &[String] {
        &self.ignored
    }
}
