//! How a peer finds an interface.

use crate::SetupError;

/// The address of an interface. Its two parts are UCX's packed device and interface addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    device: Box<[u8]>,
    iface: Box<[u8]>,
}

const PACKED_VERSION: u8 = 1;
const WHAT: &str = "interface address";

impl Address {
    /// An address from its parts, as a UCX peer gives them. Their content is checked on use.
    pub fn new(device: &[u8], iface: &[u8]) -> Result<Address, SetupError> {
        let longest = device.len().max(iface.len());
        if longest > usize::from(u8::MAX) {
            let problem = format!("a part has {longest} bytes, and none has more than 255");
            return Err(SetupError::malformed(WHAT, problem));
        }
        Ok(Address {
            device: device.into(),
            iface: iface.into(),
        })
    }

    /// The packed device address.
    pub fn device(&self) -> &[u8] {
        &self.device
    }

    /// The packed interface address.
    pub fn iface(&self) -> &[u8] {
        &self.iface
    }

    /// Both parts in one string: the version (1), their two lengths in a byte each, and the parts.
    pub fn pack(&self) -> Vec<u8> {
        let header = [
            PACKED_VERSION,
            self.device.len() as u8,
            self.iface.len() as u8,
        ];
        [&header[..], &self.device, &self.iface].concat()
    }

    /// Reads what [`Address::pack`] wrote.
    pub fn unpack(bytes: &[u8]) -> Result<Address, SetupError> {
        let problem = match *bytes {
            [PACKED_VERSION, device_len, iface_len, ref parts @ ..] => {
                let expected = usize::from(device_len) + usize::from(iface_len);
                if parts.len() == expected {
                    let (device, iface) = parts.split_at(device_len.into());
                    return Address::new(device, iface);
                }
                format!(
                    "its header announces {expected} bytes, and {} follow",
                    parts.len()
                )
            }
            [version, _, _, ..] => format!("its version is {version}, not {PACKED_VERSION}"),
            _ => format!("it has {} bytes, fewer than its 3-byte header", bytes.len()),
        };
        Err(SetupError::malformed(WHAT, problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packed_form_is_fixed() {
        let address = Address::new(&[0, 0x34, 0x12], &[0]).unwrap();
        assert_eq!(address.pack(), [1, 3, 1, 0, 0x34, 0x12, 0]);
        assert_eq!(Address::unpack(&address.pack()).unwrap(), address);
    }

    #[test]
    fn truncated_extended_and_newer_addresses_are_refused() {
        let packed = Address::new(&[0, 0x34, 0x12], &[0]).unwrap().pack();
        for len in 0..packed.len() {
            assert!(Address::unpack(&packed[..len]).is_err(), "{len} bytes");
        }
        assert!(Address::unpack(&[&packed[..], &[0]].concat()).is_err());
        assert!(
            Address::unpack(&[2, 0, 0])
                .unwrap_err()
                .to_string()
                .contains("version is 2")
        );
        assert!(Address::new(&[0; 256], &[]).is_err());
    }
}
