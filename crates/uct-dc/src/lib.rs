//! `dc_mlx5`: reliable delivery to any number of peers through a few shared queues.
//!
//! An interface receives on one DC target (DCT). An endpoint is little more than a peer's address,
//! and borrows a DC initiator (DCI) from a pool while it has work in flight. On the wire it is
//! UCX 1.22's.

#![deny(unsafe_code)]

#[forbid(unsafe_code)]
mod address;
#[forbid(unsafe_code)]
mod admission;
#[forbid(unsafe_code)]
mod config;
#[forbid(unsafe_code)]
mod dci;
#[forbid(unsafe_code)]
mod endpoint;
#[forbid(unsafe_code)]
mod flow;
#[forbid(unsafe_code)]
mod grants;
#[forbid(unsafe_code)]
mod idle;
#[forbid(unsafe_code)]
mod initiators;
#[forbid(unsafe_code)]
mod line;
#[forbid(unsafe_code)]
mod pool;
#[forbid(unsafe_code)]
mod recovery;
#[forbid(unsafe_code)]
mod route;
#[forbid(unsafe_code)]
mod sender;
#[forbid(unsafe_code)]
mod upkeep;
#[forbid(unsafe_code)]
mod vectors;
#[forbid(unsafe_code)]
mod window;
#[forbid(unsafe_code)]
mod wire;

use mlx5_abi::AddressVector;
use uct_api::SetupError;
use uct_ib_mlx5::reliable::Engine;
use uct_ib_mlx5::{Device, Port};

pub use config::{DcConfig, DciPolicy};
use sender::DcSender;

/// A `dc_mlx5` interface.
pub struct DcIface(Engine<DcSender>);

impl DcIface {
    /// Opens an interface on `device`.
    #[allow(unsafe_code, reason = "the crate's one promise to the layer below")]
    pub fn open(device: &Device, config: &DcConfig) -> Result<DcIface, SetupError> {
        config.validate()?;
        let port = Port::new(device, &config.port)?;
        port.check_retry(&config.retry)?;
        let make = |resources, capabilities| DcSender::new(resources, capabilities, config);
        // SAFETY: each queue is found by its own QP number, and each permit is posted at once.
        unsafe { Engine::new(port, &config.queues, size_of::<AddressVector>(), make) }.map(DcIface)
    }
}

uct_ib_mlx5::reliable::reliable_iface!(DcIface, shared.resources);
