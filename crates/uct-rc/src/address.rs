//! UCX's packed RC addresses.

use uct_api::SetupError;
use uct_ib_mlx5::PeerKeys;

/// The interface address of a peer without hardware tag matching.
pub(crate) const PLAIN_IFACE: [u8; 1] = [0];
const TAG_MATCHING_IFACE: [u8; 1] = [1];

const HAS_FLUSH_KEY: u8 = 0x01;
const NO_ATOMIC_OFFSET: u8 = 0x02;

pub(crate) fn check_iface(address: &[u8]) -> Result<(), SetupError> {
    if address == PLAIN_IFACE {
        Ok(())
    } else if address == TAG_MATCHING_IFACE {
        let reason = "it uses hardware tag matching and this interface does not; set \
                      UCX_RC_MLX5_TM_ENABLE=n at the peer";
        Err(SetupError::Unreachable(reason.to_owned()))
    } else {
        let problem = format!(
            "{address:02x?} is not one byte of 0 or 1, so the peer may use another transport"
        );
        Err(SetupError::malformed("rc_mlx5 interface address", problem))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct EpAddress {
    pub(crate) qpn: u32,
    pub(crate) keys: PeerKeys,
}

impl EpAddress {
    /// The long form if there is a flush key, and otherwise the short one.
    pub(crate) fn pack(&self) -> Vec<u8> {
        let [low, middle, high, _] = self.qpn.to_le_bytes();
        let mut bytes = vec![low, middle, high, 0, 0, 0, self.keys.id()];
        if let Some([low, high]) = self.keys.upper() {
            bytes.extend([HAS_FLUSH_KEY, low, high]);
        }
        bytes
    }

    pub(crate) fn unpack(bytes: &[u8]) -> Result<EpAddress, SetupError> {
        let malformed = |problem| Err(SetupError::malformed("rc_mlx5 endpoint address", problem));
        let (id, flags, upper) = match *bytes {
            [_, _, _, _, _, _, id] => (id, 0, None),
            [_, _, _, _, _, _, id, flags] if flags & HAS_FLUSH_KEY == 0 => (id, flags, None),
            [_, _, _, _, _, _, id, flags, low, high] => (id, flags, Some([low, high])),
            _ => return malformed(format!("it has {} bytes instead of 7 or 10", bytes.len())),
        };
        let qpn = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0]);
        if qpn <= 1 {
            return malformed(format!("QP {qpn} is reserved for management"));
        }
        let upper = upper.filter(|_| flags & HAS_FLUSH_KEY != 0);
        let keys = PeerKeys::new(id, upper, flags & NO_ATOMIC_OFFSET == 0);
        Ok(EpAddress { qpn, keys })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_ucx_are_read() {
        let read = |bytes: &[u8]| {
            EpAddress::unpack(bytes)
                .map(|ep| (ep.qpn, ep.keys.atomic_offset()))
                .ok()
        };
        for bytes in [
            &[0x56, 0x34, 0x12, 0, 0, 0, 0][..],
            &[2, 0, 0, 0, 0, 0, 3, 0x01, 4, 5],
        ] {
            let address = EpAddress::unpack(bytes).unwrap();
            assert_eq!(address.pack(), bytes);
            assert_eq!(
                address.keys.flush_key(),
                (bytes.len() == 10).then_some(0x0504_0300)
            );
        }
        assert_eq!(read(&[0x56, 0x34, 0x12, 9, 9, 9, 3]), Some((0x12_3456, 24)));
        assert_eq!(read(&[2, 0, 0, 9, 9, 9, 3, 0x01, 7, 7]), Some((2, 24)));
        assert_eq!(read(&[2, 0, 0, 9, 9, 9, 3, 0x03, 7, 7]), Some((2, 0)));
        for bad in [&[][..], &[2; 6], &[3; 8], &[2; 9], &[2; 11], &[0; 7]] {
            assert_eq!(read(bad), None, "{bad:?}");
        }
    }

    #[test]
    fn a_peer_with_tag_matching_is_unreachable() {
        assert!(check_iface(&[0]).is_ok());
        assert!(matches!(check_iface(&[1]), Err(SetupError::Unreachable(_))));
        assert!(matches!(
            check_iface(&[0, 0, 0]),
            Err(SetupError::Malformed { .. })
        ));
    }
}
