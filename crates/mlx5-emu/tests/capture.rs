//! Wireshark is the judge of the wire encoding.
#![cfg(feature = "pcap")]

use std::process::Command;
use std::time::Duration;

use mlx5_emu::packet::{Header, Network, Op, Route, Transport, aeth};
use mlx5_emu::{Gid, PacketBuf, PacketQueue, pcap_header, pcap_record};

const FIELDS: [&str; 8] = [
    "infiniband.bth.opcode",
    "infiniband.bth.destqp",
    "infiniband.bth.psn",
    "infiniband.reth.dmalen",
    "infiniband.aeth.msn",
    "infiniband.deth.srcqp",
    "_ws.malformed",
    "_ws.expert",
];

fn routes() -> [Route; 5] {
    let route = |network, gid: &str| {
        let (mut route, gid) = (Route::default(), gid.parse::<Gid>().unwrap().octets());
        (route.network, route.sgid, route.dgid) = (network, gid, gid);
        (route.slid, route.dlid, route.hop_limit) = (0xc001.into(), 2.into(), 64);
        route
    };
    [
        route(Network::Local, "::"),
        route(Network::Global, "fe80::1"),
        route(Network::RoceV1, "fe80::1"),
        route(Network::RoceV2, "fe80::1"),
        route(Network::RoceV2, "::ffff:127.18.0.1"),
    ]
}

/// A packet, and the line that tshark should print for it.
fn sample(route: Route, transport: Transport, op: Op, len: usize) -> (PacketBuf, String) {
    use Op::*;
    let mut header = Header::default();
    (header.route, header.transport, header.op) = (route, transport, op);
    (header.dest_qpn, header.src_qpn) = (0x123.into(), 0x456.into());
    (header.psn, header.dma_len, header.sequence) = (0xff_fffe.into(), 77.into(), 9.into());
    (header.syndrome, header.pkey) = (aeth::ACK, 0xffff.into());
    let len = match op {
        Ack | AtomicAck | ReadRequest => 0,
        CompareSwap | FetchAdd => 32,
        _ => len,
    };
    let is_ud = transport == Transport::Ud;
    let when = |condition, text| if condition { text } else { "" };
    let line = format!(
        "{}\t0x000123\t16777214\t{}\t{}\t{}\t\t",
        op as u8 + 0x60 * u8::from(is_ud),
        when(
            matches!(op, WriteFirst | WriteOnly | WriteOnlyImm | ReadRequest),
            "77"
        ),
        when(op.is_response() && op != ReadResponseMiddle, "9"),
        when(is_ud, "0x00000456"),
    );
    (
        PacketBuf {
            header,
            payload: vec![0x55; len],
        },
        line,
    )
}

#[test]
#[ignore = "needs tshark"]
fn tshark_decodes_every_rc_and_ud_packet_on_every_network() {
    let rc = Op::ALL[..=Op::FetchAdd as usize]
        .iter()
        .map(|&op| (Transport::Rc, op));
    let ud = [Op::SendOnly, Op::SendOnlyImm].map(|op| (Transport::Ud, op));
    let (mut queue, mut expected) = (PacketQueue::default(), Vec::new());
    for (transport, op) in rc.chain(ud) {
        for route in routes() {
            for len in [0, 1, 8, 63, 4096] {
                let (packet, line) = sample(route, transport, op, len);
                queue.push_buf(&packet);
                expected.push(line);
            }
        }
    }
    let mut bytes = pcap_header();
    queue
        .iter()
        .for_each(|packet| pcap_record(&mut bytes, Duration::from_secs(1), packet));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();

    let mut tshark = Command::new("tshark");
    // These two guess that a payload is theirs, and then find it too short.
    tshark.args(["--disable-protocol", "rpcordma"]);
    tshark.args(["--disable-heuristic", "mellanox_eoib"]);
    // RoCE v2 has no UDP checksum.
    tshark.args(["-o", "udp.ignore_ipv6_zero_checksum:TRUE"]);
    tshark.args(["-n", "-T", "fields", "-r"]).arg(file.path());
    let output = tshark
        .args(FIELDS.iter().flat_map(|field| ["-e", field]))
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        text.lines().count(),
        expected.len(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let decoded = text.lines().zip(&expected).zip(queue.iter());
    let wrong = decoded.filter(|((line, expected), _)| line != expected);
    let wrong: Vec<_> = wrong
        .map(|((line, _), packet)| format!("{packet}: {line}"))
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
