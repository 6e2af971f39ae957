//! Reading and writing the bit fields of a mailbox.

use core::ops::Range;

/// A big-endian field of 1 to 64 bits.
///
/// Access never panics. Where a mailbox ends before the field does, the field reads as 0 and a
/// write does nothing, so check the mailbox's length once beforehand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    name: &'static str,
    offset: usize,
    width: usize,
}

impl Field {
    pub(super) const fn new(name: &'static str, offset: usize, width: usize) -> Self {
        assert!(width >= 1 && offset % 8 + width <= 64);
        Self {
            name,
            offset,
            width,
        }
    }

    /// The field's name in its table.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// The same field, in a structure that embeds its table as `part`.
    pub const fn within(self, part: Part) -> Self {
        Self {
            offset: self.offset + part.start * 8,
            ..self
        }
    }

    /// The field's value.
    pub fn get(self, mailbox: &[u8]) -> u64 {
        let bytes = mailbox.get(self.bytes()).unwrap_or_default();
        (load(bytes) & self.mask()) >> self.shift()
    }

    /// Whether any bit of the field is set.
    pub fn is_set(self, mailbox: &[u8]) -> bool {
        self.get(mailbox) != 0
    }

    /// Stores as many low bits of `value` as the field holds.
    pub fn set(self, mailbox: &mut [u8], value: impl Into<u64>) {
        let bytes = mailbox.get_mut(self.bytes()).unwrap_or_default();
        let word = (load(bytes) & !self.mask()) | ((value.into() << self.shift()) & self.mask());
        bytes.copy_from_slice(&word.to_be_bytes()[8 - bytes.len()..]);
    }

    fn bytes(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.width).div_ceil(8)
    }

    fn shift(self) -> usize {
        self.bytes().end * 8 - self.offset - self.width
    }

    fn mask(self) -> u64 {
        (u64::MAX >> (64 - self.width)) << self.shift()
    }
}

fn load(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// A run of whole bytes in a mailbox: an embedded structure, or an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    start: usize,
    end: usize,
}

impl Part {
    pub(super) const fn new(offset: usize, width: usize) -> Self {
        assert!(offset.is_multiple_of(8) && width.is_multiple_of(8));
        Self {
            start: offset / 8,
            end: (offset + width) / 8,
        }
    }

    /// The part's bytes, or none if the mailbox is too short.
    pub fn of(self, mailbox: &[u8]) -> &[u8] {
        mailbox.get(self.start..self.end).unwrap_or_default()
    }

    /// The part's bytes for writing, or none if the mailbox is too short.
    pub fn of_mut(self, mailbox: &mut [u8]) -> &mut [u8] {
        mailbox.get_mut(self.start..self.end).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_owns_exactly_its_bits() {
        for offset in 0..64 {
            for width in 1..=64 - offset % 8 {
                let field = Field::new("", offset, width);
                let shift = 128 - offset - width;
                let ones = u64::MAX >> (64 - width);
                let value = 0x9e37_79b9_7f4a_7c15;

                let mut mailbox = [0xff; 16];
                field.set(&mut mailbox, value);
                let cleared = u128::from(ones & !value) << shift;
                assert_eq!(u128::from_be_bytes(mailbox), !cleared, "{field:?}");
                assert_eq!(field.get(&mailbox), value & ones, "{field:?}");
            }
        }
    }

    #[test]
    fn a_short_mailbox_reads_as_zero_and_is_left_alone() {
        let field = Field::new("", 8, 24);
        let mut mailbox = [0xff; 3];
        field.set(&mut mailbox, 0u8);
        assert_eq!((field.get(&mailbox), mailbox), (0, [0xff; 3]));
        assert!(Part::new(8, 24).of(&mailbox).is_empty());
    }
}
