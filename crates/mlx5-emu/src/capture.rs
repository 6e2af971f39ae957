//! Packets in the pcap format.
//!
//! The link type is Endace's ERF, which is how Wireshark takes InfiniBand, and which lets one file
//! hold Ethernet as well. Records stand alone, so several processes can append to one file.

use std::time::Duration;

use byteorder_slice::LittleEndian;
use pcap_file::pcap::{PcapHeader, PcapPacket};
use pcap_file::{DataLink, Endianness, TsResolution};

use crate::Packet;

const SNAP_LEN: u32 = u16::MAX as u32;
const ERF_HEADER_SIZE: usize = 16;
const ERF_ETHERNET: u8 = 2;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 1 << 2;

/// The start of a capture file.
pub fn pcap_header() -> Vec<u8> {
    let header = PcapHeader {
        snaplen: SNAP_LEN,
        datalink: DataLink::ERF,
        ts_resolution: TsResolution::NanoSecond,
        endianness: Endianness::Little,
        ..PcapHeader::default()
    };
    let mut bytes = Vec::new();
    header
        .write_to(&mut bytes)
        .expect("a vector takes any write");
    bytes
}

/// Appends to `file` the record of a packet seen `time` after the Unix epoch; see
/// [`Packet::to_wire`].
pub fn pcap_record(file: &mut Vec<u8>, time: Duration, packet: Packet<'_>) {
    // Both formats count seconds in 32 bits.
    let time = time.min(Duration::from_secs(u32::MAX.into()));
    let (kind, padding): (_, &[u8]) = match packet.header().route.is_roce() {
        true => (ERF_ETHERNET, &[0; 2]),
        false => (ERF_INFINIBAND, &[]),
    };
    let wire = packet.to_wire();
    let len = ERF_HEADER_SIZE + padding.len() + wire.len();
    let fixed_point_time = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
    let lengths = [len as u16, 0, wire.len() as u16].map(u16::to_be_bytes);
    let head = [
        &fixed_point_time.to_le_bytes()[..],
        &[kind, ERF_VARYING_LENGTH],
        lengths.as_flattened(),
    ];
    PcapPacket::new_owned(time, len as u32, [&head.concat(), padding, &wire].concat())
        .write_to::<_, LittleEndian>(file, TsResolution::NanoSecond, SNAP_LEN)
        .expect("the time and the length are in range");
}
