//! UCX's packed DC interface address.

use uct_api::SetupError;
use uct_ib_mlx5::PeerKeys;

const TAG_MATCHING: u8 = 0x01;
/// One bit for each version of the DC protocol, from this one up.
const VERSION_1: u8 = 0x02;
const VERSIONS: u8 = VERSION_1 | VERSION_1 << 1;
const HAS_FLUSH_KEY: u8 = 0x08;
const READS_16: u8 = 0x10;
const NO_ATOMIC_OFFSET: u8 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IfaceAddress {
    pub(crate) dct: u32,
    pub(crate) version: u8,
    /// Reads and atomics that the DCT takes from one DCI at a time. The address tells 16 from 64.
    pub(crate) max_reads: u8,
    pub(crate) keys: PeerKeys,
    pub(crate) matches_tags: bool,
}

impl IfaceAddress {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let [low, middle, high, _] = self.dct.to_le_bytes();
        let version = VERSION_1 << u8::from(self.version >= 2);
        let reads = if self.max_reads < 64 { READS_16 } else { 0 };
        let flush = self.keys.upper().map_or(0, |_| HAS_FLUSH_KEY);
        let tags = if self.matches_tags { TAG_MATCHING } else { 0 };
        let mut bytes = vec![
            low,
            middle,
            high,
            self.keys.id(),
            version | reads | flush | tags,
        ];
        bytes.extend(self.keys.upper().into_iter().flatten());
        bytes
    }

    /// Reads a peer's address, and checks that this interface can talk to it.
    pub(crate) fn unpack_peer(&self, bytes: &[u8]) -> Result<IfaceAddress, SetupError> {
        let malformed = |problem| Err(SetupError::malformed("dc_mlx5 interface address", problem));
        let (id, flags, upper) = match *bytes {
            [_, _, _, id, flags] if flags & HAS_FLUSH_KEY == 0 => (id, flags, None),
            [_, _, _, id, flags, low, high] => (id, flags, Some([low, high])),
            _ => {
                return malformed(format!(
                    "it has {} bytes instead of 5, or 7 with a flush key, so the peer may use \
                     another transport",
                    bytes.len()
                ));
            }
        };
        let upper = upper.filter(|_| flags & HAS_FLUSH_KEY != 0);
        let peer = IfaceAddress {
            dct: u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0]),
            version: (flags & VERSIONS) / VERSION_1,
            max_reads: if flags & READS_16 == 0 { 64 } else { 16 },
            keys: PeerKeys::new(id, upper, flags & NO_ATOMIC_OFFSET == 0),
            matches_tags: flags & TAG_MATCHING != 0,
        };
        if peer.dct <= 1 {
            return malformed(format!("QP {} is reserved for management", peer.dct));
        }
        if peer.version != self.version {
            return Err(SetupError::Unreachable(format!(
                "it speaks version {} of DC and this adapter version {}; use rc_mlx5 or ud_mlx5 \
                 between the two",
                peer.version, self.version
            )));
        }
        if peer.matches_tags != self.matches_tags {
            let reason = "only one of the two interfaces uses hardware tag matching; give \
                          tag_matching (UCX_DC_MLX5_TM_ENABLE) one value at both";
            return Err(SetupError::Unreachable(reason.to_owned()));
        }
        Ok(peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: IfaceAddress = IfaceAddress {
        dct: 0x12_3456,
        version: 2,
        max_reads: 16,
        keys: PeerKeys::new(0, None, true),
        matches_tags: false,
    };

    #[test]
    fn both_forms_of_ucx_are_read() {
        assert_eq!(OURS.pack(), [0x56, 0x34, 0x12, 0, 0x14]);
        assert_eq!(OURS.unpack_peer(&OURS.pack()).unwrap(), OURS);
        let long = OURS.unpack_peer(&[9, 0, 0, 3, 0x0c, 7, 7]).unwrap();
        assert_eq!(
            (long.dct, long.keys.atomic_offset(), long.max_reads),
            (9, 24, 64)
        );
        assert_eq!(long.pack(), [9, 0, 0, 3, 0x0c, 7, 7]);
        let unshifted = OURS.unpack_peer(&[9, 0, 0, 3, 0x24]).unwrap();
        assert_eq!(unshifted.keys.atomic_offset(), 0);
    }

    #[test]
    fn other_addresses_are_refused_with_a_reason() {
        let reason = |bytes: &[u8]| OURS.unpack_peer(bytes).unwrap_err().to_string();
        assert!(reason(&[0]).contains("another transport"));
        assert!(reason(&[9, 0, 0, 0, 0x0c]).contains("5 bytes"));
        assert!(reason(&[1, 0, 0, 0, 0x04]).contains("reserved"));
        assert!(reason(&[9, 0, 0, 0, 0x02]).contains("version 1"));
        assert!(reason(&[9, 0, 0, 0, 0x05]).contains("tag matching"));
    }
}
