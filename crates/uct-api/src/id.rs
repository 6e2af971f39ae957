//! Names of endpoints and of active-message kinds.

use std::fmt;
use std::num::NonZeroU32;

/// Names an endpoint of one interface.
///
/// An id stops working when its endpoint is closed, and never works on another interface.
/// Dropping it closes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EpId {
    pub(crate) index: u32,
    pub(crate) generation: NonZeroU32,
}

impl EpId {
    /// A small number that no other open endpoint of the interface has, to index a table of your
    /// own. It is reused after the endpoint is closed.
    #[inline]
    pub fn index(self) -> u32 {
        self.index
    }

    /// The id as a number, equal for equal ids and different otherwise.
    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation.get()) << 32 | u64::from(self.index)
    }
}

/// The id of the endpoint in slot `index` of a table.
#[inline(always)]
pub fn ep_id(index: u32, generation: NonZeroU32) -> EpId {
    EpId { index, generation }
}

/// What tells `id` from the earlier and later ids of its slot.
#[inline(always)]
pub fn ep_generation(id: EpId) -> u32 {
    id.generation.get()
}

impl fmt::Display for EpId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.index, self.generation)
    }
}

/// The kind of an active message, from 0 to 31. The receiver reads it from
/// [`Message::id`](crate::Message::id).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AmId(u8);

impl AmId {
    /// How many ids there are.
    pub const COUNT: u8 = 32;

    /// `None` unless `id` is below [`AmId::COUNT`].
    #[inline]
    pub const fn new(id: u8) -> Option<AmId> {
        if id < Self::COUNT {
            Some(AmId(id))
        } else {
            None
        }
    }

    /// The id in the low five bits of `bits`.
    #[inline]
    pub const fn from_low_bits(bits: u8) -> AmId {
        AmId(bits % Self::COUNT)
    }

    /// The id as a number.
    #[inline]
    pub const fn get(self) -> u8 {
        self.0
    }
}
