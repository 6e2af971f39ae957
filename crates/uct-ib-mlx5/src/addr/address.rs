//! UCX 1.22's packed device address: a byte of flags, then the fields that they announce.

use std::fmt;

use uct_api::SetupError;

use super::gid::{Gid, LINK_LOCAL, RoceVersion, SITE_LOCAL, is_site_local};
use super::port::{DEFAULT_PKEY, LinkLayer, Mtu};

const HAS_GID_INDEX: u8 = 1 << 0;
const HAS_MTU: u8 = 1 << 1;
const HAS_PKEY: u8 = 1 << 2;
const ROCE: u8 = 1 << 3;
// The upper bits depend on the link layer.
const IB_SUBNET_16: u8 = 1 << 4;
const IB_SUBNET_64: u8 = 1 << 5;
const IB_INTERFACE_ID: u8 = 1 << 6;
const ROCE_IPV6: u8 = 1 << 4;
const ROCE_VERSION_SHIFT: u8 = 5;

/// The length of the packed device address that starts with `first_byte`, for callers to whom UCX
/// passes only a pointer.
pub fn device_address_len(first_byte: u8) -> usize {
    let size = |flag: u8, size: usize| if first_byte & flag != 0 { size } else { 0 };
    let link = match first_byte & ROCE {
        0 => 2 + size(IB_INTERFACE_ID, 8) + size(IB_SUBNET_16, 2) + size(IB_SUBNET_64, 8),
        _ => 16,
    };
    1 + link + size(HAS_MTU, 1) + size(HAS_GID_INDEX, 1) + size(HAS_PKEY, 2)
}

/// Where a port is on its link layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkAddress {
    /// A port on InfiniBand.
    InfiniBand {
        /// Its base LID.
        lid: u16,
        /// The first half of its GID.
        subnet: u64,
        /// The second half, if it wants to be addressed globally.
        interface_id: Option<u64>,
    },
    /// A port on Ethernet.
    Roce {
        /// Its GID.
        gid: Gid,
        /// Its framing.
        version: RoceVersion,
        /// Whether the GID is an IPv6 address rather than an IPv4 one.
        ipv6: bool,
    },
}

/// What a peer must know to reach a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceAddress {
    /// Where the port is.
    pub link: LinkAddress,
    /// The largest packet that it takes.
    pub mtu: Mtu,
    /// Its partition, with the membership bit.
    pub pkey: u16,
    /// The source GID that the *reader* must use. An interface's own address never has one.
    pub gid_index: Option<u8>,
}

impl DeviceAddress {
    /// The most bytes that a packed address takes.
    pub const MAX_LEN: usize = 23;

    /// The kind of network that the port is on.
    pub fn link_layer(&self) -> LinkLayer {
        match self.link {
            LinkAddress::InfiniBand { .. } => LinkLayer::InfiniBand,
            LinkAddress::Roce { .. } => LinkLayer::Roce,
        }
    }

    /// The port's GID, if the address has all of it.
    pub fn gid(&self) -> Option<Gid> {
        match self.link {
            LinkAddress::InfiniBand {
                subnet,
                interface_id,
                ..
            } => interface_id.map(|id| Gid::new(subnet, id)),
            LinkAddress::Roce { gid, .. } => Some(gid),
        }
    }

    /// The bytes that UCX packs for the same port.
    pub fn pack(&self) -> Vec<u8> {
        let mut packed = vec![0];
        let mut put = |flags: u8, field: &[u8]| {
            packed[0] |= flags;
            packed.extend_from_slice(field);
        };
        match self.link {
            LinkAddress::InfiniBand {
                lid,
                subnet,
                interface_id,
            } => {
                put(0, &lid.to_le_bytes());
                if let Some(id) = interface_id {
                    put(IB_INTERFACE_ID, &id.to_be_bytes());
                }
                if is_site_local(subnet) {
                    put(IB_SUBNET_16, &(subnet as u16).to_be_bytes());
                } else if subnet != LINK_LOCAL {
                    put(IB_SUBNET_64, &subnet.to_be_bytes());
                }
            }
            LinkAddress::Roce { gid, version, ipv6 } => {
                let family = if ipv6 { ROCE_IPV6 } else { 0 };
                put(
                    ROCE | family | (version as u8) << ROCE_VERSION_SHIFT,
                    &gid.0,
                );
            }
        }
        if self.mtu != Mtu::B4096 {
            put(HAS_MTU, &[self.mtu as u8]);
        }
        if let Some(index) = self.gid_index {
            put(HAS_GID_INDEX, &[index]);
        }
        if self.pkey != DEFAULT_PKEY {
            put(HAS_PKEY, &self.pkey.to_le_bytes());
        }
        packed
    }

    /// Reads the address at the start of `bytes`. Like UCX, it ignores what follows.
    pub fn unpack(bytes: &[u8]) -> Result<Self, SetupError> {
        let mut reader = Reader {
            rest: bytes,
            len: bytes.len(),
            flags: 0,
        };
        [reader.flags] = reader.take()?;
        let link = if reader.flags & ROCE == 0 {
            reader.infiniband()?
        } else {
            reader.roce()?
        };
        let mtu = match reader.take_if(HAS_MTU)? {
            Some([code]) => Mtu::from_code(code).ok_or_else(|| invalid("MTU code", code))?,
            None => Mtu::B4096,
        };
        Ok(Self {
            link,
            mtu,
            gid_index: reader.take_if(HAS_GID_INDEX)?.map(u8::from_le_bytes),
            pkey: reader
                .take_if(HAS_PKEY)?
                .map_or(DEFAULT_PKEY, u16::from_le_bytes),
        })
    }
}

impl fmt::Display for DeviceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.link, self.gid()) {
            (LinkAddress::InfiniBand { lid, .. }, None) => write!(f, "LID {lid}"),
            (LinkAddress::InfiniBand { lid, .. }, Some(gid)) => write!(f, "LID {lid}, GID {gid}"),
            (LinkAddress::Roce { gid, version, .. }, _) => write!(f, "GID {gid} ({version})"),
        }
    }
}

fn invalid(field: &str, value: u8) -> SetupError {
    SetupError::malformed(
        "device address",
        format!("it has the invalid {field} {value:#x}"),
    )
}

struct Reader<'a> {
    rest: &'a [u8],
    len: usize,
    flags: u8,
}

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], SetupError> {
        let (field, rest) = self.rest.split_first_chunk().ok_or_else(|| {
            SetupError::malformed(
                "device address",
                format!("it ends early, after {} bytes", self.len),
            )
        })?;
        self.rest = rest;
        Ok(*field)
    }

    fn take_if<const N: usize>(&mut self, flag: u8) -> Result<Option<[u8; N]>, SetupError> {
        (self.flags & flag != 0).then(|| self.take()).transpose()
    }

    fn infiniband(&mut self) -> Result<LinkAddress, SetupError> {
        let lid = u16::from_le_bytes(self.take()?);
        let interface_id = self.take_if(IB_INTERFACE_ID)?.map(u64::from_be_bytes);
        let subnet = match self.flags & (IB_SUBNET_16 | IB_SUBNET_64) {
            0 => LINK_LOCAL,
            IB_SUBNET_16 => SITE_LOCAL | u64::from(u16::from_be_bytes(self.take()?)),
            IB_SUBNET_64 => u64::from_be_bytes(self.take()?),
            _ => return Err(invalid("flags", self.flags)),
        };
        Ok(LinkAddress::InfiniBand {
            lid,
            subnet,
            interface_id,
        })
    }

    fn roce(&mut self) -> Result<LinkAddress, SetupError> {
        let version = match self.flags >> ROCE_VERSION_SHIFT {
            0 => RoceVersion::V1,
            1 => RoceVersion::V1_5,
            2 => RoceVersion::V2,
            3 => RoceVersion::Any,
            other => return Err(invalid("RoCE version", other)),
        };
        Ok(LinkAddress::Roce {
            gid: Gid(self.take()?),
            version,
            ipv6: self.flags & ROCE_IPV6 != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;

    use super::*;

    /// Addresses, with what `uct_ib_address_pack` of UCX 1.22.0 makes of them.
    fn packed_by_ucx() -> [(DeviceAddress, Vec<u8>); 6] {
        let ib = |subnet, interface_id| LinkAddress::InfiniBand {
            lid: 0x1234,
            subnet,
            interface_id,
        };
        let roce = |ip: &str| {
            let ip: IpAddr = ip.parse().unwrap();
            LinkAddress::Roce {
                gid: ip.into(),
                version: RoceVersion::V2,
                ipv6: ip.is_ipv6(),
            }
        };
        let id = Some(0x0002_c903_0001_0002);
        [
            (ib(LINK_LOCAL, None), Mtu::B4096, 0xffff, "00 34 12"),
            (
                ib(LINK_LOCAL, None),
                Mtu::B2048,
                0x8001,
                "06 34 12 04 01 80",
            ),
            (
                ib(SITE_LOCAL | 0xabcd, id),
                Mtu::B4096,
                0xffff,
                "50 34 12 00 02 c9 03 00 01 00 02 ab cd",
            ),
            (
                ib(0x2001_0db8_0001_0002, id),
                Mtu::B4096,
                0xffff,
                "60 34 12 00 02 c9 03 00 01 00 02 20 01 0d b8 00 01 00 02",
            ),
            (
                roce("192.0.2.1"),
                Mtu::B1024,
                0xffff,
                "4a 00 00 00 00 00 00 00 00 00 00 ff ff c0 00 02 01 03",
            ),
            (
                roce("2001:db8::1"),
                Mtu::B4096,
                0xffff,
                "58 20 01 0d b8 00 00 00 00 00 00 00 00 00 00 00 01",
            ),
        ]
        .map(|(link, mtu, pkey, hex)| {
            let bytes = hex
                .split(' ')
                .map(|byte| u8::from_str_radix(byte, 16).unwrap());
            (
                DeviceAddress {
                    link,
                    mtu,
                    pkey,
                    gid_index: None,
                },
                bytes.collect(),
            )
        })
    }

    #[test]
    fn the_bytes_are_those_of_ucx() {
        for (address, bytes) in packed_by_ucx() {
            assert_eq!(address.pack(), bytes, "{address}");
            assert_eq!(device_address_len(bytes[0]), bytes.len(), "{address}");
            assert_eq!(DeviceAddress::unpack(&bytes).unwrap(), address);
        }
    }

    #[test]
    fn every_shortened_address_is_refused() {
        for (_, bytes) in packed_by_ucx() {
            for len in 0..bytes.len() {
                let message = DeviceAddress::unpack(&bytes[..len])
                    .unwrap_err()
                    .to_string();
                assert!(message.contains(&format!("after {len} bytes")), "{message}");
            }
        }
    }

    #[test]
    fn the_gid_index_lies_between_the_mtu_and_the_pkey() {
        let address = DeviceAddress::unpack(&[7, 1, 0, 3, 9, 2, 0x80]).unwrap();
        assert_eq!(
            (address.mtu, address.gid_index, address.pkey),
            (Mtu::B1024, Some(9), 0x8002)
        );
    }

    #[test]
    fn an_invalid_field_is_named() {
        let cases: [(&[u8], _); 3] = [
            (&[0x30, 1, 0], "flags 0x30"),
            (&[0x02, 1, 0, 6], "MTU code 0x6"),
            (&[0x88], "RoCE version 0x4"),
        ];
        for (start, expected) in cases {
            let message = DeviceAddress::unpack(&[start, &[0; 30]].concat())
                .unwrap_err()
                .to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4096))]

        #[test]
        fn any_bytes_are_refused_or_survive_a_round_trip(
            bytes in prop::collection::vec(prop_oneof![0..6u8, any::<u8>()], 0..32),
        ) {
            if let Ok(address) = DeviceAddress::unpack(&bytes) {
                let packed = address.pack();
                prop_assert!(packed.len() <= bytes.len().min(DeviceAddress::MAX_LEN));
                prop_assert_eq!(DeviceAddress::unpack(&packed).unwrap(), address);
            }
        }
    }
}
