//! The real encodings of network headers, for UD receive buffers and packet captures.

use std::net::Ipv4Addr;

use mlx5_abi::cqe::GRH_SIZE;

use crate::Gid;
use crate::packet::{Network, Route};

pub(crate) const IPV4_HEADER_SIZE: usize = 20;
pub(crate) const UDP_HEADER_SIZE: usize = 8;
const PROTOCOL_UDP: u8 = 17;
const NEXT_HEADER_BTH: u8 = 0x1b;

/// The source and destination, if the packet travels as IPv4.
pub(crate) fn ipv4_addresses(route: &Route) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let ipv4 = |gid| {
        Gid::from(gid)
            .to_ipv4_mapped()
            .filter(|_| route.network == Network::RoceV2)
    };
    ipv4(route.sgid).zip(ipv4(route.dgid))
}

/// The GRH or IPv6 header of a packet with `transport_len` bytes from its BTH to its ICRC; or
/// zeros and then the IPv4 header, which is how a UD receiver sees it.
pub(crate) fn network_header(route: &Route, transport_len: usize) -> [u8; GRH_SIZE] {
    let (next_header, len) = match route.network {
        Network::RoceV2 => (PROTOCOL_UDP, UDP_HEADER_SIZE + transport_len),
        _ => (NEXT_HEADER_BTH, transport_len),
    };
    let mut header = [0; GRH_SIZE];
    if let Some((source, destination)) = ipv4_addresses(route) {
        let ip = &mut header[GRH_SIZE - IPV4_HEADER_SIZE..];
        let [len_high, len_low] = ((IPV4_HEADER_SIZE + len) as u16).to_be_bytes();
        let dont_fragment = 0x40;
        ip[..4].copy_from_slice(&[0x45, route.traffic_class, len_high, len_low]);
        ip[6..10].copy_from_slice(&[dont_fragment, 0, route.hop_limit, next_header]);
        ip[12..16].copy_from_slice(&source.octets());
        ip[16..].copy_from_slice(&destination.octets());
        let checksum = ip_checksum(ip);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    } else {
        let first =
            6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label.get() & 0xf_ffff;
        header[..4].copy_from_slice(&first.to_be_bytes());
        header[4..6].copy_from_slice(&(len as u16).to_be_bytes());
        header[6..8].copy_from_slice(&[next_header, route.hop_limit]);
        header[8..24].copy_from_slice(&route.sgid);
        header[24..].copy_from_slice(&route.dgid);
    }
    header
}

fn ip_checksum(header: &[u8]) -> u16 {
    let sum: u32 = header
        .as_chunks()
        .0
        .iter()
        .map(|&word| u32::from(u16::from_be_bytes(word)))
        .sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}
