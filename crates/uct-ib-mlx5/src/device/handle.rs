//! One port of an open adapter.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use uct_api::transport::new_domain;
use uct_api::{Domain, SetupError};

use super::adapter::{Adapter, Subject};
use super::indirect::PeerKeys;
use super::keys::DomainKeys;
use crate::addr::{PortInfo, check_active};
use crate::driver::{AdapterInfo, Offloads};

/// One port of an open adapter. Clones share its context and its memory domain, across threads.
#[derive(Clone)]
pub struct Device {
    adapter: Arc<Adapter>,
    port: u8,
    name: Arc<str>,
    domain: Domain,
    keys: PeerKeys,
}

impl Device {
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
                .and_then(|port| check_active(&port).map_err(|error| device.unusable(error)))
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
        let keys = DomainKeys::new(&adapter);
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

    pub(super) fn keys(&self) -> PeerKeys {
        self.keys
    }

    pub(super) fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    pub(super) fn port_number(&self) -> u8 {
        self.port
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
    pub fn now(&self) -> Duration {
        self.adapter.now()
    }

    /// Blocks while about `duration` of [that time](Self::now) passes. An emulated fabric that is
    /// stepped by hand is advanced instead.
    pub fn wait(&self, duration: Duration) {
        self.adapter.wait(duration);
    }

    /// A random number, by which an interface tells itself from its predecessors. On an emulator
    /// that is called directly, the fabric's seed decides it.
    pub fn nonce(&self) -> u64 {
        self.adapter.nonce()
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
