//! Packets that no correct peer sends.

use mlx5_emu::{GidEntry, LinkLayer};
use uct::Iface;
use uct_tests::{A, B, Link, Op};

use crate::tap::{ACK_REQUEST, AM, CONTROL, Datagram, NACK, PUT, Tap};
use crate::{UdNet, dial, exchange, net, net_on, ud};

/// A connection from A to B, with its request, and the message that has PSN 2.
fn connected(net: &mut UdNet) -> (Link, Datagram, Datagram) {
    let _ = (net.add(), net.add());
    let tap = Tap::new(net);
    let link = dial(net, A, B);
    net.expect_working(link, B);
    let packets = tap.take();
    let message = packets.iter().find(|packet| packet.is_am()).unwrap();
    (link, packets[0].clone(), message.clone())
}

#[test]
fn truncated_unknown_stale_and_contradictory_packets_are_counted_and_dropped() {
    let mut net = net(ud!());
    let (link, request, message) = connected(&mut net);
    let edited = |at: usize, byte: u8| {
        let mut bytes = request.0.payload.clone();
        bytes[at] = byte;
        request.with_bytes(&bytes)
    };
    let reply_from = |id: u32| [&[2, 0, 0, 0][..], &id.to_le_bytes(), &[0; 32]].concat();
    let mut wrong_key = message.forge(AM, 3, 1, &[0; 8]);
    wrong_key.0.header.imm[1] ^= 1;
    let no_key = request.with_bytes(&wrong_key.0.payload);
    let mut bad = vec![
        wrong_key,
        no_key,
        message.forge(AM | 1, 3, 1, &[0; 8]),
        message.forge(AM | 1 << 20, 3, 1, &[0; 8]),
        message.forge(AM, 3, 2, &[0; 8]),
        message.forge(AM, 20_000, 1, &[0; 8]),
        message.forge(AM, 50_000, 1, &[0; 8]),
        message.forge(0, 3, 1, &[0; 8]),
        message.forge(NACK, 3, 1, &[0]),
        message.forge(1 << 30, 3, 1, &[]),
        message.forge(PUT | CONTROL, 3, 1, &[0; 40]),
        message.forge(PUT, 3, 1, &[0; 7]),
        message.forge(CONTROL, 3, 1, &[2; 39]),
        message.forge(CONTROL, 3, 1, &[7; 40]),
        message.forge(CONTROL, 3, 1, &request.0.payload[8..]),
        message.forge(CONTROL, 3, 1, &reply_from(0x4242)),
        message.forge(CONTROL, 3, 1, &reply_from(0xff_ffff)),
        request.forge(AM, 1, 0, &[0; 8]),
        request.forge(0, 1, 0, &[]),
        edited(8, 2),
        edited(12, request.0.payload[12] ^ 1),
        edited(48, 0xff),
    ];
    bad.extend(
        (0..request.0.payload.len()).map(|len| request.with_bytes(&request.0.payload[..len])),
    );
    for (count, packet) in (1..).zip(&bad) {
        packet.deliver(&mut net);
        let dropped = net[B].iface.snapshot().counters.dropped;
        assert_eq!(dropped, count, "{:02x?}", packet.0.payload);
    }
    assert_eq!(net[B].iface.stats().passive_endpoints, 1);
    net.expect_working(link, B);
    net.audit();
}

#[test]
fn random_packets_from_one_peer_harm_no_other() {
    for seed in 0..8 {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let mut net = net(ud!(max_held = 16, max_passive = 8, put = true));
        let (link, request, message) = connected(&mut net);
        let back = dial(&mut net, B, A);
        let other = net.add();
        let (bystander, _) = net.connect(other, B);
        net.allow_failures = true;
        for _ in 0..1500 {
            let flags = [AM, AM, AM, 0, NACK, PUT, CONTROL][random.usize(..7)];
            let flags = flags | if random.bool() { ACK_REQUEST } else { 0 };
            let body = vec![random.u8(..3); [0, 8, 40][random.usize(..3)]];
            let mut packet = message.forge(flags, random.u16(..60), random.u16(..30), &body);
            if random.u8(..8) == 0 {
                packet = request.clone();
                let at = random.usize(..packet.0.payload.len());
                packet.0.payload[at] = random.u8(..);
            }
            net.bed.fabric().inject(&packet.0);
            let _ = net.try_post([link, back][random.usize(..2)], Op::am(0));
            net.round();
        }
        exchange(&mut net);
        net.run_for(2 * net.settings.patience());
        net[B].log.messages.clear();
        net.expect_working(bystander, B);
        assert_eq!(net.bed.take_violations(), []);
    }
}

#[test]
fn on_roce_a_packet_for_another_address_is_dropped() {
    let mut net = net_on(LinkLayer::Roce, 2, ud!());
    let (link, _, message) = connected(&mut net);
    let mut stray = message.forge(AM, 3, 1, &[0; 8]);
    let route = &mut stray.0.header.route;
    let own = route.dgid;
    route.dgid[15] ^= 0x80;
    let other = route.dgid.into();
    net.bed.nic(B).change_port(|port| {
        let rows = port.gids.iter().flatten();
        let same = Vec::from_iter(rows.filter(|row| row.gid.octets() == own).copied());
        port.gids
            .extend(same.iter().map(|&row| Some(GidEntry { gid: other, ..row })));
    });
    stray.deliver(&mut net);
    assert_eq!(net[B].iface.snapshot().counters.dropped, 1);
    net.expect_working(link, B);
    net.audit();
}
