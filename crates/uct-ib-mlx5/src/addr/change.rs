//! What a change of a port's tables means for the queues on it.
//!
//! Peers know a port by its LID, GID and P_Key. The adapter's queues know the last two only by
//! their rows in the port's tables, and those are rearranged when a link flaps or a subnet manager
//! restarts. A queue that keeps its old row then sends from another address, or from none.

use super::gid::Gid;
use super::port::Mtu;

/// The rows of a port's tables that a queue or an address vector was made with. `None` means that
/// it does not depend on that table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableRows {
    /// The row of the source GID.
    pub gid: Option<u8>,
    /// The row of the P_Key.
    pub pkey: Option<u16>,
}

/// Why something that was made with certain [`TableRows`] no longer works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressChange {
    /// Our GID is in another row. New paths, address vectors and connections use that one.
    #[error(
        "the port's GID moved from index {from} to {to}, and the adapter keeps a queue on its old \
         index; connect a new endpoint, on a new interface if this one is DC"
    )]
    GidMoved {
        /// The row in use.
        from: u8,
        /// The row that has the GID now.
        to: u8,
    },
    /// Our P_Key is in another row. New and restarted QPs use that one.
    #[error(
        "the port's P_Key moved from index {from} to {to}, and the adapter keeps a queue on its \
         old index; connect a new endpoint, on a new interface unless this one is RC"
    )]
    PkeyMoved {
        /// The row in use.
        from: u16,
        /// The row that has the P_Key now.
        to: u16,
    },
    /// The address that peers were given is no longer this port's.
    #[error(
        "the port's address has changed: {0}; open a new interface, and give peers its address"
    )]
    Lost(#[from] LostAddress),
}

/// The part of a packed address that no longer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LostAddress {
    /// The subnet manager gave the port another LID.
    #[error("LID {old} has become {new}")]
    Lid {
        /// The LID in the address.
        old: u16,
        /// The port's LID now.
        new: u16,
    },
    /// Our GID is in no row, and another has taken its place.
    #[error("GID {old} has been replaced by {new}")]
    Gid {
        /// The GID in the address.
        old: Gid,
        /// The GID in its row now.
        new: Gid,
    },
    /// The port has left the partition, or its membership has changed.
    #[error("P_Key {0:#06x} is no longer in its table")]
    Pkey(u16),
    /// The port no longer takes packets of the size that peers may send.
    #[error("its MTU has fallen from {old} to {new}")]
    Mtu {
        /// The MTU in the address.
        old: Mtu,
        /// The port's MTU now.
        new: Mtu,
    },
}
