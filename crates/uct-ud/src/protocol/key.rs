//! The mark that ties a packet to one connection.
//!
//! UCX's header names an endpoint by a 24-bit id and numbers packets with 16 bits. Both come round
//! again, so a late packet can pass for a new one. Between two of our interfaces each packet
//! therefore also carries a key, which its destination drew at random for this connection. The key
//! travels as the immediate data, which takes no room in the WQE or from the message.
//!
//! The key goes up by one whenever the top bit of the PSN changes, so a packet from the same
//! connection's previous lap of PSNs is refused too. The key's lowest bit equals that top bit:
//!
//! ```text
//! PSN   1 ..= 0x7fff | 0x8000 ..= 0xffff | 0 ..= 0x7fff | ...
//! key        k       |       k + 1       |     k + 2    |
//! ```
//!
//! UCX sends no key. The sender's QP number stands in for one, and never changes.

use super::psn::Psn;

/// Set in every drawn key, and in no QP number.
const DRAWN: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub(crate) u32);

impl Key {
    /// What is sent to UCX.
    pub(crate) const NONE: Key = Key(0);

    /// The first key of a connection.
    pub(crate) fn draw(random: u32) -> Key {
        Key(random & !1 | DRAWN)
    }

    /// The key of packets to the endpoint whose address has this key, from the one whose address
    /// has `sender`. It depends on both, so each side must have been given the other's address.
    pub(crate) fn paired_with(self, sender: Key) -> Key {
        Key::draw(self.0.wrapping_add(sender.0.wrapping_mul(3)))
    }

    #[inline(always)]
    pub(crate) fn is_drawn(self) -> bool {
        self.0 & DRAWN != 0
    }

    /// How many packets from `next` on have the key of the packet before it.
    #[inline]
    pub(crate) fn lasts(next: Psn) -> u16 {
        next.0.wrapping_neg() & 0x7fff
    }

    /// The key of `psn`, which is this key or the next.
    #[inline]
    pub(crate) fn follow(self, psn: Psn) -> Key {
        self.step((self.0 ^ u32::from(psn.0 >> 15)) & 1)
    }

    /// The key of any `psn` near `anchor`, whose key is this one or the next.
    #[inline]
    pub(crate) fn near(self, anchor: Psn, psn: Psn) -> Key {
        let key = self.follow(anchor);
        match (anchor.0 ^ psn.0) >> 15 {
            0 => key,
            _ if psn.is_after(anchor) => key.step(1),
            _ => key.step(u32::MAX),
        }
    }

    #[inline]
    fn step(self, by: u32) -> Key {
        match self.is_drawn() {
            true => Key(self.0.wrapping_add(by) | DRAWN),
            false => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_steps_at_each_half_lap_and_a_qp_number_never() {
        // The key itself wraps on the way.
        let first = Key::draw(u32::MAX);
        let of = |count: u32| Key(first.0.wrapping_add(count >> 15) | DRAWN);
        let mut key = first;
        for count in 2000..300_000 {
            let psn = Psn(count as u16);
            for other in [count - 2000, count, count + 2000] {
                assert_eq!(key.near(psn, Psn(other as u16)), of(other));
            }
            key = key.follow(psn);
            let last = count + u32::from(Key::lasts(psn.plus(1)));
            assert!(of(last) == key && of(last + 1) != key);
            assert_eq!(Key(0x49).near(psn, psn.plus(2000)), Key(0x49));
        }
    }
}
