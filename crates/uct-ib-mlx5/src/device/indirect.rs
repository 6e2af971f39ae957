//! Indirect (KSM) keys, which refer to another key in place of pages. One can give registered
//! memory other addresses, or a second name that can be revoked by itself.

use std::ops::Range;

use mlx5_abi::MASK_24;
use mlx5_abi::cmd::mkey::{access_mode, create_in, klm, mkc};
use mlx5_abi::cmd::{header, opcode, reply};
use uct_api::{Access, SetupError};

use super::adapter::{Adapter, Subject};
use crate::driver::Object;

/// Each entry of a key covers 2 GiB, the most that it can.
const LOG_ENTRY_SIZE: u8 = 31;
pub(super) const ENTRY_SIZE: u64 = 1 << LOG_ENTRY_SIZE;
/// Firmware counts a key's entries as if it were a page longer; UCX allows for that too.
const SLACK: u64 = 4096;
/// A command has at most 65,535 bytes.
const MAX_ENTRIES: u64 = (u16::MAX as usize - create_in::SIZE) as u64 / klm::SIZE as u64;

/// The settings of an indirect key.
pub(super) struct IndirectKey {
    /// The key of the memory, which checks the bounds.
    pub inner: u32,
    /// The addresses in that key.
    pub range: Range<u64>,
    /// The address that the first of them has in the new key.
    pub start: u64,
    pub access: Access,
    /// The new key's low byte.
    pub tag: u8,
}

impl IndirectKey {
    /// Returns the key's object and its value.
    pub fn create(&self, adapter: &Adapter) -> Result<(Object, u32), SetupError> {
        let len = self.range.end - self.range.start;
        let entries = len.saturating_add(SLACK).div_ceil(ENTRY_SIZE);
        if entries > MAX_ENTRIES {
            let most = format!("at most {} GiB", 2 * (MAX_ENTRIES - 2));
            let name = "the length of relaxed or leased memory";
            return Err(SetupError::invalid_setting(name, len, most));
        }
        let mut input = vec![0; create_in::SIZE + entries as usize * klm::SIZE];
        header::OPCODE.set(&mut input, opcode::CREATE_MKEY);
        create_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE.set(&mut input, entries);
        for (n, entry) in (0..).zip(input[create_in::SIZE..].chunks_mut(klm::SIZE)) {
            klm::BYTE_COUNT.set(entry, ENTRY_SIZE);
            klm::MKEY.set(entry, self.inner);
            klm::ADDRESS.set(entry, self.range.start.wrapping_add(n * ENTRY_SIZE));
        }
        let allows = |right| u64::from(self.access.contains(right));
        adapter.call(Subject::Key, |driver| {
            for (field, value) in [
                (mkc::ACCESS_MODE_1_0, access_mode::KSM.into()),
                (mkc::A, allows(Access::REMOTE_ATOMIC)),
                (mkc::RW, allows(Access::REMOTE_WRITE)),
                (mkc::RR, allows(Access::REMOTE_READ)),
                (mkc::LW, allows(Access::LOCAL_WRITE)),
                (mkc::LR, 1),
                (mkc::QPN, MASK_24.into()),
                (mkc::MKEY_7_0, self.tag.into()),
                (mkc::PD, driver.domain_number()?.into()),
                (mkc::START_ADDR, self.start),
                (mkc::LEN, len),
                (mkc::TRANSLATIONS_OCTWORD_SIZE, entries),
                (mkc::LOG_ENTITY_SIZE, LOG_ENTRY_SIZE.into()),
            ] {
                field.within(create_in::MKC).set(&mut input, value);
            }
            let mut output = [0; reply::SIZE];
            let object = driver.create_object(&input, &mut output)?;
            let index = reply::OBJECT.get(&output) as u32;
            Ok((object, index << 8 | u32::from(self.tag)))
        })
    }
}

/// What an interface's address says about its indirect keys.
///
/// Its flush key ends in a zero byte. The byte before that, the *id*, also says by how many words
/// its atomic keys shift memory, which spreads the atomics of many processes over the adapter's
/// locks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerKeys {
    /// The upper half of the flush key, little-endian.
    upper: [u8; 2],
    id: u8,
    /// [`PeerKeys::FLUSHES`], and in the low bits the bytes of offset for each unit of the id.
    flags: u8,
}

impl PeerKeys {
    const FLUSHES: u8 = 0x80;

    /// From the fields of an address: the id, the upper half of the flush key if there is one, and
    /// whether atomic keys are shifted.
    pub const fn new(id: u8, upper: Option<[u8; 2]>, shifted: bool) -> PeerKeys {
        let (upper, flushes) = match upper {
            Some(upper) => (upper, Self::FLUSHES),
            None => ([0; 2], 0),
        };
        let flags = flushes | if shifted { 8 } else { 0 };
        PeerKeys { upper, id, flags }
    }

    pub(super) fn of_flush_key(key: u32) -> PeerKeys {
        let [_, id, upper @ ..] = key.to_le_bytes();
        PeerKeys::new(id, Some(upper), true)
    }

    /// The id.
    pub fn id(self) -> u8 {
        self.id
    }

    /// The upper half of the flush key, as an address carries it.
    pub fn upper(self) -> Option<[u8; 2]> {
        (self.flags & Self::FLUSHES != 0).then_some(self.upper)
    }

    /// The key with eight readable bytes at address 0.
    pub fn flush_key(self) -> Option<u32> {
        self.upper()
            .map(|[low, high]| u32::from_le_bytes([0, self.id, low, high]))
    }

    /// How far its atomic keys shift its memory.
    #[inline(always)]
    pub fn atomic_offset(self) -> u16 {
        u16::from(self.id) * u16::from(self.flags & !Self::FLUSHES)
    }
}
