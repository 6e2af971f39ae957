//! Addresses, and the paths between them.

use std::fmt;
use std::net::Ipv6Addr;

use mlx5_abi::{AddressVector, Be16, Be32, GrhAv};

/// A global identifier. It has the form of an IPv6 address, and on RoCE it is one.
pub type Gid = Ipv6Addr;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkLayer {
    /// InfiniBand: packets go by LID.
    #[default]
    InfiniBand,
    /// RoCE: packets go by GID, and must carry the right MAC.
    Roce,
}

/// The protocol that a GID speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// A GRH directly over Ethernet.
    RoceV1,
    /// UDP over IPv4 or IPv6.
    RoceV2,
}

/// A row of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its protocol.
    pub kind: GidKind,
}

/// The most payload in one packet. The discriminants are those of `enum ibv_mtu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Mtu {
    B256 = 1,
    B512,
    B1024,
    B2048,
    B4096,
}

impl Mtu {
    /// The MTU with this `enum ibv_mtu` value.
    pub fn from_code(code: u8) -> Option<Self> {
        [
            Self::B256,
            Self::B512,
            Self::B1024,
            Self::B2048,
            Self::B4096,
        ]
        .into_iter()
        .find(|&mtu| mtu as u8 == code)
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }
}

/// What a fabric routes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// On InfiniBand. It includes the path bits.
    Lid(u16),
    /// On RoCE.
    Gid(Gid),
}

/// The part of a [`Path`] that goes into a GRH or an IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The destination.
    pub dgid: Gid,
    /// The source's row in the port's GID table.
    pub sgid_index: u8,
    /// Hop limit, or time to live.
    pub hop_limit: u8,
    /// Traffic class.
    pub traffic_class: u8,
    /// Flow label, 20 bits.
    pub flow_label: u32,
}

/// The way to another port: `ibv_ah_attr`, with what the kernel adds to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// The destination LID; on RoCE v2 the UDP source port.
    pub dlid: u16,
    /// The low bits of the source LID.
    pub src_path_bits: u8,
    /// Service level; on RoCE the priority.
    pub sl: u8,
    /// Rate limit, in the adapter's code; zero for none.
    pub static_rate: u8,
    /// Required on RoCE.
    pub global: Option<GlobalRoute>,
    /// The next hop's address on RoCE; see [`Port::resolve`](crate::Port::resolve).
    pub dmac: Mac,
}

impl Path {
    /// The address vector that libmlx5's `ibv_create_ah` builds. Its key and QP number are zero.
    pub fn to_av(&self, link: LinkLayer) -> AddressVector {
        let mut av = AddressVector::default();
        av.base.rlid = Be16::new(self.dlid);
        let (sl, grh) = match link {
            LinkLayer::InfiniBand => {
                av.base.fl_mlid = self.src_path_bits & 0x7f;
                (self.sl & 0xf, GrhAv::GRH_PRESENT)
            }
            LinkLayer::Roce => {
                av.grh.rmac = self.dmac;
                ((self.sl & 7) << 1, 0)
            }
        };
        av.base.stat_rate_sl = self.static_rate << 4 | sl;
        if let Some(global) = self.global {
            av.grh.tclass = global.traffic_class;
            av.grh.hop_limit = global.hop_limit;
            av.grh.grh_gid_fl =
                Be32::new(grh | u32::from(global.sgid_index) << 20 | global.flow_label & 0xf_ffff);
            av.grh.rgid = global.dgid.octets();
        }
        av
    }

    /// The path that the adapter reads from a WQE's address vector.
    pub fn from_av(av: &AddressVector, link: LinkLayer) -> Self {
        let roce = link == LinkLayer::Roce;
        let is_global = av.base.is_extended() && (roce || av.grh.has_grh());
        Self {
            dlid: av.base.rlid.get(),
            src_path_bits: av.base.fl_mlid & 0x7f,
            sl: (av.base.stat_rate_sl & 0xf) >> u8::from(roce),
            static_rate: av.base.stat_rate_sl >> 4,
            global: is_global.then(|| GlobalRoute {
                dgid: av.grh.rgid.into(),
                sgid_index: av.grh.sgid_index(),
                hop_limit: av.grh.hop_limit,
                traffic_class: av.grh.tclass,
                flow_label: av.grh.flow_label(),
            }),
            dmac: if roce { av.grh.rmac } else { Mac::default() },
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            dlid,
            src_path_bits,
            sl,
            static_rate,
            ..
        } = self;
        write!(
            f,
            "dlid:{dlid:#x},path_bits:{src_path_bits},sl:{sl},rate:{static_rate}"
        )?;
        if let Some(GlobalRoute {
            dgid,
            sgid_index,
            hop_limit,
            traffic_class,
            flow_label,
        }) = self.global
        {
            write!(
                f,
                ",dgid:[{dgid}],sgid_index:{sgid_index},hop_limit:{hop_limit}"
            )?;
            write!(
                f,
                ",traffic_class:{traffic_class},flow_label:{flow_label:#x}"
            )?;
        }
        if self.dmac != Mac::default() {
            f.write_str(",dmac:")?;
            self.dmac
                .iter()
                .try_for_each(|byte| write!(f, "{byte:02x}"))?;
        }
        Ok(())
    }
}
