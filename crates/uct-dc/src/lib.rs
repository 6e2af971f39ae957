//! `dc_mlx5`: reliable delivery to any number of peers through a few shared queues.
//!
//! An interface receives on one DC target (DCT). An endpoint is little more than a peer's address,
//! and borrows a DC initiator (DCI) from a pool while it has work in flight. On the wire it is
//! UCX 1.22's.

#![forbid(unsafe_code)]

mod address;
mod admission;
mod config;
mod dci;
mod endpoint;
mod flow;
mod grants;
mod idle;
mod initiators;
mod line;
mod pool;
mod recovery;
mod route;
mod sender;
mod upkeep;
mod vectors;
mod window;
mod wire;

use std::os::fd::BorrowedFd;

use mlx5_abi::AddressVector;
use uct_api::{Armed, Handler, Iface, Sender, SetupError, Snapshot, Wake};
use uct_ib_mlx5::reliable::Engine;
use uct_ib_mlx5::{Device, Port};

pub use config::{DcConfig, DciPolicy};
use sender::DcSender;

/// A `dc_mlx5` interface.
pub struct DcIface(Engine<DcSender>);

impl DcIface {
    /// Opens an interface on `device`.
    pub fn open(device: &Device, config: &DcConfig) -> Result<DcIface, SetupError> {
        config.validate()?;
        let port = Port::new(device, &config.port)?;
        let make = |resources, capabilities| DcSender::new(resources, capabilities, config);
        Engine::new(port, &config.queues, size_of::<AddressVector>(), make).map(DcIface)
    }
}

uct_api::transport::forward_sender!(DcIface, 0.tx);

impl Iface for DcIface {
    #[inline(always)]
    fn progress(&mut self, handler: &mut impl Handler) -> usize {
        self.0.progress(handler)
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.tx.shared.resources.queues.event_fd()
    }

    fn arm(&mut self, wake: Wake) -> Result<Armed, SetupError> {
        self.0.arm(wake)
    }

    fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.0.snapshot(&self.0.tx.shared.resources);
        self.0.tx.describe(&mut snapshot);
        snapshot
    }
}

impl std::fmt::Debug for DcIface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("DcIface")
            .field(&self.capabilities().device)
            .finish()
    }
}
