//! A scripted peer that keeps to UCX's wire, with no key and no packet for closing.

use std::time::Duration;

use uct::{Address, Cause, Sender};
use uct_tests::{A, B, Link, Op};

use crate::tap::{ACK_REQUEST, AM, CONTROL, Datagram, Tap};
use crate::{SECOND, UdNet, dial, exchange, net, passive, ud};

/// The id of UCX's first endpoint.
const ITS_ID: u32 = 0;

/// It sends from the address of A, which is paused, to B.
struct Ucx {
    /// A request from A, for its route and its device address.
    template: Datagram,
    tap: Tap,
}

impl Ucx {
    fn new(net: &mut UdNet) -> Ucx {
        let _ = (net.add(), net.add());
        let tap = Tap::losing(net, |_| true);
        dial(net, A, B);
        exchange(net);
        net[A].paused = true;
        let template = tap.take().remove(0);
        Ucx { template, tap }
    }

    /// Sends a packet, and returns the answers.
    fn send(
        &self,
        net: &mut UdNet,
        (kind, psn, ack): (u32, u16, u16),
        body: &[u8],
    ) -> Vec<Datagram> {
        let header = [
            &kind.to_le_bytes()[..],
            &psn.to_le_bytes(),
            &ack.to_le_bytes(),
        ]
        .concat();
        self.template
            .with_bytes(&[&header, body].concat())
            .deliver(net);
        let answers = self.tap.take();
        assert!(answers.iter().all(|packet| packet.0.header.imm == [0; 4]));
        answers
    }

    /// Sends the first request of the process `pid`, and returns the id in the reply, if one comes.
    fn request(&self, net: &mut UdNet, pid: u32) -> Option<u32> {
        let mut body = self.template.0.payload[8..].to_vec();
        body[7..16].fill(0);
        body[20..36].copy_from_slice(b"a-long-hostname\0");
        body[36..40].copy_from_slice(&pid.to_le_bytes());
        let answers = self.send(net, (CONTROL | 0xff_ffff, 1, 0), &body);
        let reply = &answers.iter().find(|packet| packet.is_control())?.0.payload;
        assert_eq!(
            (&reply[..9], reply.len()),
            (&[0, 0, 0, 0x22, 1, 0, 1, 0, 2][..], 48)
        );
        Some(u32::from_le_bytes(reply[12..16].try_into().unwrap()))
    }

    fn message(&self, net: &mut UdNet, to: u32, psn: u16, number: u64) {
        self.send(net, (AM | to, psn, 1), &Op::am(number).payload());
    }

    /// Answers `request` from its endpoint `from`, which must be acknowledged. Returns the id that asked.
    fn reply(&self, net: &mut UdNet, request: &Datagram, from: u32) -> u32 {
        let bytes = &request.0.payload;
        let to = u32::from_le_bytes([bytes[15], bytes[16], bytes[17], 0]);
        let reply = [&[2, 0, 0, 0][..], &from.to_le_bytes(), &[0; 32]].concat();
        let answers = self.send(net, (CONTROL | ACK_REQUEST | to, 1, 1), &reply);
        assert!(answers[0].is_bare() && answers[0].ack() == 1);
        to
    }

    /// Has B connect to it, and returns B's request.
    fn be_dialed(&self, net: &mut UdNet) -> (Link, Datagram) {
        let long = net[A].iface.address();
        let short = Address::new(long.device(), &long.iface()[..3]).unwrap();
        let id = net[B].iface.connect(&short).unwrap();
        exchange(net);
        (Link { node: B, id }, self.tap.take().remove(0))
    }
}

#[test]
fn a_new_process_with_the_old_id_gets_a_new_connection() {
    let mut net = net(ud!());
    let ucx = Ucx::new(&mut net);
    let old = ucx.request(&mut net, 7).unwrap();
    assert_eq!(ucx.request(&mut net, 7), Some(old));
    ucx.message(&mut net, old, 2, 0);
    let new = ucx.request(&mut net, 8).unwrap();
    ucx.message(&mut net, new, 2, 1);
    // In a container, even the process id comes again. Then the silence of the old one tells.
    let again = (0..6).find_map(|_| ucx.request(&mut net, 8)).unwrap();
    assert!(old != new && new != again);
    ucx.message(&mut net, new, 3, 0xdead);
    ucx.message(&mut net, again, 2, 2);
    net.expect(B, 0..3);
}

/// UCX aborts on a reply from another endpoint than its peer.
#[test]
fn late_copies_of_a_living_peers_request_get_no_reply() {
    let mut net = net(ud!());
    let ucx = Ucx::new(&mut net);
    let id = ucx.request(&mut net, 7).unwrap();
    ucx.message(&mut net, id, 2, 0);
    for _ in 0..20 {
        assert_eq!(ucx.request(&mut net, 7), None);
        ucx.send(&mut net, (id, 3, 1), &[]);
    }
    ucx.message(&mut net, id, 3, 1);
    net.expect(B, 0..2);
}

#[test]
fn an_endpoint_fails_when_its_peers_id_goes_to_a_new_connection() {
    let mut net = net(ud!());
    let ucx = Ucx::new(&mut net);
    let [old, new] = [(); 2].map(|()| {
        let (link, request) = ucx.be_dialed(&mut net);
        ucx.reply(&mut net, &request, ITS_ID);
        link
    });
    assert_eq!(net.failure(old).cause, Cause::PeerRestarted);
    net.try_post(new, Op::am(0)).unwrap();
    ucx.request(&mut net, 7).unwrap();
    assert_eq!(net.failure(new).cause, Cause::PeerRestarted);
}

/// If the two merged, UCX's reply would follow its first messages, and hide their loss.
#[test]
fn our_connection_never_merges_with_one_of_the_peers() {
    let mut net = net(ud!());
    let ucx = Ucx::new(&mut net);
    let theirs = ucx.request(&mut net, 7).unwrap();
    let [(link, request), (_, second)] = [(); 2].map(|()| ucx.be_dialed(&mut net));
    assert!(request.serial() >= 1 << 31 && request.serial() != second.serial());
    assert_ne!(ucx.reply(&mut net, &request, ITS_ID + 1), theirs);
    net.try_post(link, Op::am(0)).unwrap();
    exchange(&mut net);
    let message = ucx.tap.take_messages().remove(0);
    assert_eq!((message.destination(), message.psn()), (ITS_ID + 1, 2));
    assert_eq!(
        message.0.header.op, request.0.header.op,
        "it has an immediate"
    );
}

#[test]
fn an_idle_peer_stays_for_as_long_as_it_answers_keepalives() {
    let mut net = net(ud!());
    let ucx = Ucx::new(&mut net);
    let id = ucx.request(&mut net, 7).unwrap();
    for _ in 0..30 {
        net.run_for(601 * SECOND);
        let keepalive = ucx.tap.take().pop().unwrap();
        // It must acknowledge nothing of another process that has the QP number now.
        assert!(keepalive.is_bare() && keepalive.ack().cast_signed() < 0);
        ucx.send(&mut net, (id, 2, 1), &[]);
    }
    ucx.message(&mut net, id, 2, 0);
    net.expect(B, [0]);
    net.run_for(Duration::from_secs(3600));
    assert_eq!((passive(&net, B), ucx.tap.take().len()), (0, 8));
}

#[test]
fn addresses_of_ucxs_lengths_connect_two_of_our_interfaces_too() {
    let mut net = net(ud!());
    let nodes = [net.add(), net.add()];
    let short = nodes.map(|node| {
        let long = net[node].iface.address();
        Address::new(long.device(), &long.iface()[..3]).unwrap()
    });
    let ids = nodes.map(|node| net[node].iface.create_ep().unwrap());
    for (node, peer) in [(A, B), (B, A)] {
        let peer_ep = net[peer].iface.ep_address(ids[peer]).unwrap();
        let iface = &mut net[node].iface;
        iface
            .connect_ep(ids[node], &short[peer], &peer_ep[..6])
            .unwrap();
    }
    for (node, peer) in [(A, B), (B, A)] {
        for id in [ids[node], net[node].iface.connect(&short[peer]).unwrap()] {
            net.expect_working(Link { node, id }, peer);
        }
    }
    net.audit();
}
