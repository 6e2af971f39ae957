//! Ports, and the paths between them.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use mlx5_abi::{AddressVector, Be16, Be32, GrhAv};

use crate::{Destination, Error, Result};

/// A global identifier. It has the form of an IPv6 address, and on RoCE it is one.
pub type Gid = Ipv6Addr;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The lowest UDP source port of RoCE v2.
const ROCE_SOURCE_PORT_BASE: u16 = 0xc000;

/// The first 16 bits of a process-local fabric's subnet prefix. The other 48 are drawn.
const PROCESS_LOCAL_SUBNET: u64 = 0xfd65;

/// Whether an InfiniBand subnet prefix is that of some process's
/// [`Fabric::process_local`](crate::Fabric::process_local). No other process can reach its ports.
pub const fn is_process_local_subnet(prefix: u64) -> bool {
    prefix >> 48 == PROCESS_LOCAL_SUBNET
}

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

/// An adapter's only port, number 1.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// InfiniBand or RoCE.
    pub link: LinkLayer,
    /// Whether the link is up. A port that is down sends and receives nothing.
    pub active: bool,
    /// The base LID; zero on RoCE.
    pub lid: u16,
    /// The port answers to `2^lmc` LIDs from `lid`, whose low `lmc` bits must be zero.
    pub lmc: u8,
    /// The Ethernet address, on RoCE.
    pub mac: Mac,
    /// The active MTU.
    pub mtu: Mtu,
    /// The GID table, which may have holes.
    pub gids: Vec<Option<GidEntry>>,
    /// The P_Key table. Bit 15 is full membership; zero is an empty row.
    pub pkeys: Vec<u16>,
}

impl Port {
    /// The port of a fabric's adapter number `index`, with addresses that no other index has.
    ///
    /// On RoCE the GID table is Linux's: link-local v1 and v2, then IPv4 v1 and v2.
    pub fn new(link: LinkLayer, index: u16, lmc: u8) -> Self {
        let host = index.wrapping_add(1);
        let [high, low] = host.to_be_bytes();
        let link_local = Gid::from(0xfe80_u128 << 112 | u128::from(guid(index)));
        let entry = |gid, kind| Some(GidEntry { gid, kind });
        let (lid, lmc, mut gids) = match link {
            LinkLayer::InfiniBand => {
                let lmc = lmc.min(7);
                (
                    host << lmc,
                    lmc,
                    vec![entry(link_local, GidKind::InfiniBand)],
                )
            }
            LinkLayer::Roce => {
                // UCX reaches only a GID that the host has a route to, and every host has this one.
                let ipv4 = Ipv4Addr::new(127, 18, high, low).to_ipv6_mapped();
                let both = |gid| [entry(gid, GidKind::RoceV1), entry(gid, GidKind::RoceV2)];
                (0, 0, [both(link_local), both(ipv4)].concat())
            }
        };
        gids.resize(8, None);
        let mac = [0x02, 0x02, 0xc9, 0, high, low];
        Self {
            link,
            active: true,
            lid,
            lmc,
            mac,
            mtu: Mtu::B4096,
            gids,
            pkeys: vec![0xffff],
        }
    }

    pub(crate) fn join_process_local_subnet(&mut self, identity: u64) {
        let prefix = PROCESS_LOCAL_SUBNET << 48 | identity >> 16;
        for row in self.gids.iter_mut().flatten() {
            row.gid = Gid::from(u128::from(prefix) << 64 | u128::from(row.gid.to_bits() as u64));
        }
    }

    /// The row `index` of the GID table, unless it is empty.
    pub fn gid(&self, index: u8) -> Option<GidEntry> {
        *self.gids.get(usize::from(index))?
    }

    /// Whether the fabric delivers packets for `destination` here.
    pub fn owns(&self, destination: Destination) -> bool {
        match (destination, self.link) {
            (Destination::Lid(lid), LinkLayer::InfiniBand) => self.base_lid(lid) == self.lid,
            (Destination::Gid(gid), LinkLayer::Roce) => {
                self.gids.iter().flatten().any(|entry| entry.gid == gid)
            }
            _ => false,
        }
    }

    /// Completes a path from this port as the kernel does. On RoCE that finds the MAC among
    /// `neighbours` and picks the UDP source port; on InfiniBand there is nothing to add.
    #[doc(hidden)]
    pub fn resolve<'a>(
        &self,
        mut path: Path,
        neighbours: impl IntoIterator<Item = &'a Port>,
    ) -> Result<Path> {
        let source = self.source_gid(&path)?;
        if let (LinkLayer::Roce, Some(global), Some(source)) = (self.link, path.global, source) {
            let destination = Destination::Gid(global.dgid);
            let owner = neighbours.into_iter().find(|port| port.owns(destination));
            path.dmac = owner.ok_or(Error::Unreachable(global.dgid))?.mac;
            // `ibv_flow_label_to_udp_sport`.
            let folded = (global.flow_label & 0x3fff) ^ (global.flow_label >> 14 & 0x3f);
            path.dlid = match source.kind {
                GidKind::RoceV2 => ROCE_SOURCE_PORT_BASE | folded as u16,
                _ => 0,
            };
        }
        Ok(path)
    }

    pub(crate) fn source_gid(&self, path: &Path) -> Result<Option<GidEntry>> {
        match path.global {
            Some(GlobalRoute { sgid_index, .. }) => {
                self.gid(sgid_index).map(Some).ok_or_else(|| {
                    Error::Invalid(format!("row {sgid_index} of the port's GID table is empty"))
                })
            }
            None if self.link == LinkLayer::Roce => {
                Err(Error::Invalid("a path on RoCE needs a global route".into()))
            }
            None => Ok(None),
        }
    }

    pub(crate) fn base_lid(&self, lid: u16) -> u16 {
        lid & u16::MAX << self.lmc.min(7)
    }
}

/// The EUI-64 form of the MAC that [`Port::new`] gives adapter `index`.
pub(crate) fn guid(index: u16) -> u64 {
    0x0002_c9ff_fe00_0000 | u64::from(index.wrapping_add(1))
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
    /// The next hop's address on RoCE; see [`Port::resolve`].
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
            write!(f, ",dmac:{}", crate::trace::hex(&self.dmac))?;
        }
        Ok(())
    }
}
