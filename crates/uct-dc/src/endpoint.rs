//! All that an interface keeps for one peer.

use uct_api::transport::Waiters;
use uct_api::{Cause, EpState};
use uct_ib_mlx5::PeerKeys;
use uct_ib_mlx5::reliable::{Destination, Fence, Kind};

use crate::line::LineId;
use crate::vectors::{Vector, Vectors};
use crate::window::Window;

/// Past the end of any list of DCIs.
pub(crate) const NO_DCI: u16 = u16::MAX;

/// Its operations name it only by id, so closing it frees it at once.
pub(crate) struct Endpoint {
    pub(crate) vector: Vector,
    pub(crate) window: Window,
    pub(crate) fence: Fence,
    pub(crate) waiters: Waiters,
    /// The DCI that it used last, which knows whether it still does.
    pub(crate) dci: u16,
    /// On a shared DCI, the position of its last WQE.
    pub(crate) last: u16,
    pub(crate) stream: u8,
    pub(crate) pool: u8,
    /// The line that it is in, or was called from.
    pub(crate) line: Option<LineId>,
    pub(crate) keys: PeerKeys,
    pub(crate) cause: Option<Cause>,
    /// Whether its open request is being timed.
    pub(crate) watched: bool,
}

// With its generation and the table's slack, an endpoint stays within 48 bytes.
const _: () = assert!(size_of::<Endpoint>() <= 40 && align_of::<Endpoint>() <= 4);

impl Endpoint {
    pub(crate) fn state(&self) -> EpState {
        self.cause.map_or(EpState::Connected, EpState::Failed)
    }

    /// `extended` is [`Vector::is_extended`], as a value that the caller has branched on.
    #[inline(always)]
    pub(crate) fn destination<'a>(
        &self,
        vectors: &'a Vectors,
        extended: bool,
        stream: u8,
    ) -> Destination<'a> {
        Destination {
            base: Some(self.vector.words()),
            grh: extended.then(|| vectors.route(&self.vector)),
            stream: stream.into(),
            atomic_offset: self.keys.atomic_offset(),
        }
    }

    /// All that the gate of its DCI does not stand for. That gate is closed unless the endpoint
    /// works, and has no waiter and no fence for its next WQE.
    #[inline(always)]
    pub(crate) fn is_plain(&self, kind: Kind) -> bool {
        match kind {
            Kind::Am => self.window.is_plain(),
            Kind::Put => !self.fence.binds_put(),
            Kind::Read | Kind::Tag => true,
            Kind::Check => false,
        }
    }
}
