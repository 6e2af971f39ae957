//! `rc_mlx5`: a reliable connection, with a QP of its own, for each pair of endpoints.
//!
//! It is the fastest transport, and the one whose memory grows most with the number of peers. On the
//! wire it is UCX 1.22's.

#![deny(unsafe_code)]

#[forbid(unsafe_code)]
mod address;
#[forbid(unsafe_code)]
mod endpoint;
#[forbid(unsafe_code)]
mod route;
#[forbid(unsafe_code)]
mod sender;
#[forbid(unsafe_code)]
mod upkeep;
#[forbid(unsafe_code)]
mod window;

use uct_api::SetupError;
use uct_ib_mlx5::reliable::{Engine, FlowConfig, QueueConfig};
use uct_ib_mlx5::{Device, Port, PortConfig, RetryConfig};

use sender::RcSender;

/// The settings of an [`RcIface`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RcConfig {
    /// Addressing.
    pub port: PortConfig,
    /// Queue and pool sizes.
    pub queues: QueueConfig,
    /// How long the adapter tries to reach a peer.
    pub retry: RetryConfig,
    /// Flow control of active messages.
    pub flow_control: FlowConfig,
}

/// An `rc_mlx5` interface.
pub struct RcIface(Engine<RcSender>);

impl RcIface {
    /// Opens an interface on `device`.
    #[allow(unsafe_code, reason = "the crate's one promise to the layer below")]
    pub fn open(device: &Device, config: &RcConfig) -> Result<RcIface, SetupError> {
        let port = Port::new(device, &config.port)?;
        port.check_retry(&config.retry)?;
        let make = |resources, capabilities| RcSender::new(resources, capabilities, config);
        // SAFETY: each queue is found by its own QP number, and each permit is posted at once.
        unsafe { Engine::new(port, &config.queues, 0, make) }.map(RcIface)
    }
}

uct_ib_mlx5::reliable::reliable_iface!(RcIface, shared.resources);
