//! What an adapter tells software outside its CQs.

/// A completion event or an asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The armed CQ with this number has an entry.
    Completion(u32),
    /// This CQ overran or failed, and takes no more entries.
    CqError(u32),
    /// This QP failed because its CQ or its SRQ is in error.
    QpFatal(u32),
    /// This QP failed on an invalid request from its peer.
    QpRequestError(u32),
    /// This QP failed on a request that broke a key's rules.
    QpAccessError(u32),
    /// This QP received its first packet while only ready to receive.
    CommunicationEstablished(u32),
    /// This QP is in error, and will take no more WQEs from its SRQ.
    LastWqeReached(u32),
    /// This SRQ has fewer WQEs than its armed limit.
    SrqLimitReached(u32),
    /// This SRQ failed, and gives out no more WQEs.
    SrqError(u32),
    /// The link came up.
    PortActive,
    /// The link went down.
    PortError,
    /// The port's LID changed.
    LidChange,
    /// The port's GID table changed.
    GidChange,
    /// The port's P_Key table changed.
    PkeyChange,
    /// The adapter has stopped for good, and writes no more CQEs.
    DeviceFatal,
}

impl Event {
    /// The `enum ibv_event_type` value; `None` for a completion event.
    pub fn verbs_code(self) -> Option<u32> {
        Some(match self {
            Self::Completion(_) => return None,
            Self::CqError(_) => 0,
            Self::QpFatal(_) => 1,
            Self::QpRequestError(_) => 2,
            Self::QpAccessError(_) => 3,
            Self::CommunicationEstablished(_) => 4,
            Self::DeviceFatal => 8,
            Self::PortActive => 9,
            Self::PortError => 10,
            Self::LidChange => 11,
            Self::PkeyChange => 12,
            Self::SrqError(_) => 14,
            Self::SrqLimitReached(_) => 15,
            Self::LastWqeReached(_) => 16,
            Self::GidChange => 18,
        })
    }

    /// The object that the event is about; `None` for the port and the device.
    pub fn subject(self) -> Option<(crate::Resource, u32)> {
        use crate::Resource::{Cq, Qp, Srq};
        match self {
            Self::Completion(cqn) | Self::CqError(cqn) => Some((Cq, cqn)),
            Self::QpFatal(qpn)
            | Self::QpRequestError(qpn)
            | Self::QpAccessError(qpn)
            | Self::CommunicationEstablished(qpn)
            | Self::LastWqeReached(qpn) => Some((Qp, qpn)),
            Self::SrqLimitReached(srqn) | Self::SrqError(srqn) => Some((Srq, srqn)),
            _ => None,
        }
    }
}
