//! Packet sequence numbers.

/// A packet's number on one connection. Not `Ord`: order on a circle is not transitive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Psn(pub(crate) u16);

impl Psn {
    pub(crate) const FIRST: Psn = Psn(1);

    #[inline(always)]
    pub(crate) fn plus(self, count: u16) -> Psn {
        Psn(self.0.wrapping_add(count))
    }

    #[inline(always)]
    pub(crate) fn previous(self) -> Psn {
        Psn(self.0.wrapping_sub(1))
    }

    /// The steps forward from `earlier` to this.
    #[inline(always)]
    pub(crate) fn since(self, earlier: Psn) -> u16 {
        self.0.wrapping_sub(earlier.0)
    }

    /// Meaningful while the two are less than 2^15 apart, which the windows ensure.
    #[inline(always)]
    pub(crate) fn is_after(self, other: Psn) -> bool {
        self.since(other).cast_signed() > 0
    }
}
