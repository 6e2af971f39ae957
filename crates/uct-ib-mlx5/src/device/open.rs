//! One port of an open adapter.

use std::fmt;
use std::sync::Arc;

use uct_api::transport::new_domain;
use uct_api::{Domain, SetupError};

use super::adapter::{Adapter, Subject};
use super::keys::Keys;
use super::{DctSpec, PeerKeys, Port, Queues, RetryConfig, discovery};
use crate::addr::{GidEntry, PortConfig, PortInfo};
use crate::driver::{AdapterInfo, Offloads};

/// One port of an open adapter. Clones share its context and its memory domain, across threads.
#[derive(Clone)]
pub struct Device {
    pub(super) adapter: Arc<Adapter>,
    pub(super) port: u8,
    pub(super) name: Arc<str>,
    domain: Domain,
    keys: PeerKeys,
}

/// What there is to know about a device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name for [`Device::open`], such as `mlx5_0:1`.
    pub name: String,
    /// Why it cannot be used with default settings, and what to do about that.
    pub unusable: Option<String>,
    /// The adapter, if it could be opened.
    pub adapter: Option<AdapterInfo>,
    /// The port, if it could be queried.
    pub port: Option<PortInfo>,
    /// The GID that is used by default.
    pub gid: Option<GidEntry>,
    /// Whether a DC target could be created on it.
    pub has_dc: bool,
}

impl Device {
    /// Opens a port by a name such as `mlx5_0:1`, through rdma-core. `mlx5_0` alone means the
    /// adapter's first active port. Case and surrounding spaces do not matter.
    ///
    /// `emu`, or `emu_0` to `emu_3`, is a software adapter that needs no rdma-core. Those of one
    /// process reach each other, and a thread runs them for as long as one is open.
    pub fn open(name: &str) -> Result<Device, SetupError> {
        let (adapter, port) = parse_name(name)?;
        Self::on_active_port(&discovery::open_by_name(adapter)?, port)
    }

    pub(super) fn on_active_port(
        adapter: &Arc<Adapter>,
        wanted: Option<u8>,
    ) -> Result<Device, SetupError> {
        let AdapterInfo { name, ports, .. } = adapter.info();
        let mut first_error = None;
        for port in (1..=*ports).filter(|&port| wanted.is_none_or(|wanted| wanted == port)) {
            let device = Self::new(Arc::clone(adapter), port);
            match device
                .query_port()
                .and_then(|port| port.check_active().map_err(|error| device.unusable(error)))
            {
                Ok(()) => return Ok(device),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| SetupError::NoDevice {
            name: format!("{name}:{}", wanted.unwrap_or(1)),
            available: (1..=*ports).map(|port| format!("{name}:{port}")).collect(),
        }))
    }

    pub(super) fn new(adapter: Arc<Adapter>, port: u8) -> Device {
        let keys = Keys::new(&adapter);
        Device {
            name: format!("{}:{port}", adapter.info().name).into(),
            keys: keys.advertised(),
            domain: new_domain(Arc::new(keys)),
            adapter,
            port,
        }
    }

    /// The adapter's name and the port's number, such as `mlx5_0:1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where to get memory that interfaces on this device can use.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// What the addresses of its interfaces say about its keys. It is for transports.
    #[doc(hidden)]
    pub fn keys(&self) -> PeerKeys {
        self.keys
    }

    /// The adapter's optional features.
    pub fn offloads(&self) -> Offloads {
        self.adapter.info().limits.offloads
    }

    /// Whether this is the software ConnectX, called directly or under `mlx5-emu run`.
    pub fn is_emulated(&self) -> bool {
        self.adapter.info().emulated
    }

    /// The monotonic time that its protocols' timers follow. On an emulator that is called
    /// directly, it is the fabric's clock.
    pub fn now(&self) -> std::time::Duration {
        self.adapter.now()
    }

    /// Queries the device now. This creates and destroys a few queues, to see whether DC works.
    pub fn info(&self) -> DeviceInfo {
        let port = Port::new(self, &PortConfig::default());
        DeviceInfo {
            name: self.name().into(),
            adapter: Some(self.adapter.info().clone()),
            port: self.query_port().ok(),
            gid: port.as_ref().ok().map(Port::gid),
            has_dc: port.as_ref().is_ok_and(|port| try_dct(port).is_ok()),
            unusable: port.err().map(reason),
        }
    }

    pub(super) fn query_port(&self) -> Result<PortInfo, SetupError> {
        self.adapter
            .call(Subject::Context, |driver| driver.query_port(self.port))
    }

    pub(super) fn unusable(&self, reason: impl ToString) -> SetupError {
        SetupError::Unusable {
            device: self.name().into(),
            reason: reason.to_string(),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name).finish()
    }
}

impl DeviceInfo {
    pub(super) fn unopened(name: String, error: SetupError) -> DeviceInfo {
        let unusable = Some(reason(error));
        DeviceInfo {
            name,
            unusable,
            adapter: None,
            port: None,
            gid: None,
            has_dc: false,
        }
    }
}

fn reason(error: SetupError) -> String {
    match error {
        SetupError::Unusable { reason, .. } => reason,
        other => other.to_string(),
    }
}

/// Verbs has no capability bit for DC.
fn try_dct(port: &Port) -> Result<(), SetupError> {
    let queues = Queues::new(port, false)?;
    let (cq, srq) = (queues.create_cq(2, 64)?, queues.create_srq(2, false)?);
    let spec = DctSpec {
        cq: &cq,
        srq: &srq,
        inline_recv: false,
    };
    queues.create_dct(&spec, &RetryConfig::default()).map(drop)
}

fn parse_name(name: &str) -> Result<(&str, Option<u8>), SetupError> {
    let invalid = || {
        SetupError::invalid_setting(
            "the device",
            format!("{name:?}"),
            "one adapter and port, such as mlx5_0:1",
        )
    };
    let (adapter, port) = match name.rsplit_once(':') {
        Some((adapter, port)) => (adapter, Some(port.trim().parse().map_err(|_| invalid())?)),
        None => (name, None),
    };
    match adapter.trim() {
        adapter if adapter.is_empty() || adapter.contains(',') => Err(invalid()),
        adapter => Ok((adapter, port)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_an_adapter_and_perhaps_a_port() {
        assert_eq!(parse_name("mlx5_0:1").unwrap(), ("mlx5_0", Some(1)));
        assert_eq!(parse_name(" MLX5_1 : 2\n").unwrap(), ("MLX5_1", Some(2)));
        assert_eq!(parse_name("rocep1s0 ").unwrap(), ("rocep1s0", None));
    }

    #[test]
    fn anything_else_is_shown_an_example() {
        for name in [
            "",
            ":1",
            "mlx5_0:",
            "mlx5_0:one",
            "mlx5_0:300",
            "mlx5_0:1,mlx5_1:1",
        ] {
            let message = parse_name(name).unwrap_err().to_string();
            assert!(
                message.contains(&format!("{name:?}")) && message.contains("such as"),
                "{message}"
            );
        }
    }
}
