//! The names and addresses of the emulated devices.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::settings::{LinkLayer, Settings};

const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

/// The protocol of a GID, numbered as in `ib_uverbs_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand = 0,
    /// RoCE v2.
    RoceV2 = 2,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// The GID itself.
    pub address: Ipv6Addr,
    /// Its protocol.
    pub kind: GidKind,
}

/// One device. Every process that opens it has the same addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// N in `mlx5_N`.
    pub index: u8,
    /// The link layer of its port.
    pub link: LinkLayer,
}

impl Identity {
    /// Mellanox's PCI vendor ID.
    pub const PCI_VENDOR: u16 = 0x15b3;
    /// The PCI device ID of a ConnectX-5.
    pub const PCI_DEVICE: u16 = 0x1017;
    /// The firmware's major, minor and patch numbers.
    pub const FIRMWARE: [u16; 3] = [16, 35, 1000];
    /// The network interface that RoCE GIDs are said to belong to. Every namespace has it.
    pub const NETDEV: &str = "lo";
    /// The only P_Key: full membership of the default partition.
    pub const PKEY: u16 = 0xffff;

    /// Every device of a session.
    pub fn all(settings: &Settings) -> impl Iterator<Item = Identity> + use<> {
        let link = settings.link;
        (0..settings.devices).map(move |index| Identity { index, link })
    }

    /// The name under which libibverbs lists it.
    pub fn name(self) -> String {
        format!("mlx5_{}", self.index)
    }

    /// The port's LID; 0 on RoCE.
    pub fn lid(self) -> u16 {
        match self.link {
            LinkLayer::InfiniBand => u16::from(self.index) + 1,
            LinkLayer::Roce => 0,
        }
    }

    /// The port's MAC address, a locally administered one.
    pub fn mac(self) -> [u8; 6] {
        [0x02, 0x02, 0xc9, 0, 0, self.index + 1]
    }

    /// The GUID of the node and of its port: the MAC address as a modified EUI-64.
    pub fn guid(self) -> u64 {
        let [a, b, c, d, e, f] = self.mac();
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }

    /// The port's GID table. On RoCE it has a link-local address, then an IPv4 one.
    pub fn gids(self) -> Vec<Gid> {
        let link_local = Ipv6Addr::from_bits(LINK_LOCAL_PREFIX | u128::from(self.guid()));
        match self.link {
            LinkLayer::InfiniBand => vec![Gid {
                address: link_local,
                kind: GidKind::InfiniBand,
            }],
            LinkLayer::Roce => {
                let ipv4 = Ipv4Addr::new(192, 0, 2, self.index + 1).to_ipv6_mapped();
                [link_local, ipv4]
                    .map(|address| Gid {
                        address,
                        kind: GidKind::RoceV2,
                    })
                    .into()
            }
        }
    }
}
