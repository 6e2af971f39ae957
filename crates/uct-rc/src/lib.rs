//! `rc_mlx5`: a reliable connection, with a QP of its own, for each pair of endpoints.
//!
//! It is the fastest transport, and the one whose memory grows most with the number of peers. On the
//! wire it is UCX 1.22's.

#![forbid(unsafe_code)]

mod address;
mod endpoint;
mod route;
mod sender;
mod upkeep;
mod window;

use std::os::fd::BorrowedFd;

use uct_api::{Armed, Handler, Iface, Sender, SetupError, Snapshot, Wake};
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
    pub fn open(device: &Device, config: &RcConfig) -> Result<RcIface, SetupError> {
        config.retry.validate()?;
        let port = Port::new(device, &config.port)?;
        let make = |resources, capabilities| RcSender::new(resources, capabilities, config);
        Engine::new(port, &config.queues, 0, make).map(RcIface)
    }
}

uct_api::transport::forward_sender!(RcIface, 0.tx);

impl Iface for RcIface {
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

impl std::fmt::Debug for RcIface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RcIface")
            .field(&self.capabilities().device)
            .finish()
    }
}
