//! Connecting to an interface.

use mlx5_emu::{Faults, LinkLayer};
use uct::{Cause, Error, Iface, Sender};
use uct_tests::{A, B, C, Form, Link, Op};

use crate::tap::{ACK_REQUEST, AM, CONTROL, Datagram, Tap};
use crate::{MILLISECOND, SECOND, UdNet, dial, exchange, net, net_on, ud};

const MESSAGES: u64 = 3;

fn passive(net: &UdNet, node: usize) -> usize {
    net[node].iface.stats().passive_endpoints
}

fn dial_and_queue(net: &mut UdNet, from: usize, to: usize) -> Link {
    let link = dial(net, from, to);
    for number in 0..MESSAGES {
        net.queue(link, Op::am(number));
    }
    exchange(net);
    link
}

/// Plays one history of a connection between two interfaces, in which `choose` picks each step
/// among so many. A step is the second side's `connect`, or the arrival of one of the four
/// connection packets, each at most twice. Those that have not arrived by the end are lost.
fn play(mut choose: impl FnMut(usize) -> usize) {
    let variant = ud!(
        recv_queue_len = 8,
        bounce_buffers = 1,
        max_kept = 0,
        send_queue_len = 32
    );
    let mut net = net_on(LinkLayer::InfiniBand, 2, variant);
    assert_eq!([net.add(), net.add()], [A, B]);
    let tap = Tap::losing(&net, Datagram::is_control);
    let mut links = vec![dial_and_queue(&mut net, A, B)];
    let mut packets: Vec<(Datagram, usize)> = Vec::new();
    loop {
        for new in tap.take().into_iter().filter(Datagram::is_control) {
            let kind = |packet: &Datagram| (packet.0.header.route.slid, packet.is_request());
            if packets.iter().all(|(old, _)| kind(old) != kind(&new)) {
                packets.push((new, 0));
            }
        }
        let open = Vec::from_iter((0..packets.len()).filter(|&n| packets[n].1 < 2));
        match choose(1 + open.len() + usize::from(links.len() == 1)).checked_sub(1) {
            None => break,
            Some(step) if step == open.len() => links.push(dial_and_queue(&mut net, B, A)),
            Some(step) => {
                let (packet, arrivals) = &mut packets[open[step]];
                *arrivals += 1;
                packet.deliver(&mut net);
            }
        }
    }
    net.bed.heal();
    net.expect(B, 0..MESSAGES);
    if links.len() == 1 {
        assert_eq!(passive(&net, B), 1);
        dial_and_queue(&mut net, B, A);
    }
    net.expect(A, 0..MESSAGES);
    assert_eq!([passive(&net, A), passive(&net, B)], [0, 0]);
    net.audit();
}

/// Row 19 of the fault list.
#[test]
fn every_loss_duplication_and_order_of_the_connection_packets_makes_one_connection() {
    // Each entry is a choice, and how many there were.
    let (mut history, mut count) = (Vec::<(usize, usize)>::new(), 0);
    loop {
        let mut depth = 0;
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            play(|options| {
                if depth == history.len() {
                    history.push((0, options));
                }
                depth += 1;
                history[depth - 1].0
            })
        }));
        assert!(outcome.is_ok(), "with the choices {history:?}");
        count += 1;
        while history
            .pop_if(|(choice, options)| *choice + 1 == *options)
            .is_some()
        {}
        match history.last_mut() {
            Some((choice, _)) => *choice += 1,
            None => break,
        }
    }
    println!("{count} histories");
    assert!(count > 1000, "only {count} histories");
}

#[test]
fn many_connections_pair_up_on_a_bad_fabric() {
    for (seed, link) in (0..).zip([LinkLayer::InfiniBand, LinkLayer::Roce]) {
        let mut net = net_on(link, 2, ud!());
        net.add();
        net.add();
        net.bed.fabric().set_faults(Faults {
            loss: 0.2,
            duplicate: 0.1,
            reorder: 0.2,
            ..Faults::default()
        });
        for number in 0..300 {
            for (from, to) in [(A, B), (B, A)] {
                let link = dial(&mut net, from, to);
                net.queue(link, Op::am(number));
                for _ in 0..(number + seed) % 4 {
                    net.round();
                }
            }
        }
        net.until("messages", |net| {
            [A, B].iter().all(|&n| net[n].log.messages.len() >= 300)
        });
        net.run_for(SECOND);
        for node in [A, B] {
            let mut numbers = net[node].log.numbers();
            numbers.sort_unstable();
            assert_eq!(numbers, Vec::from_iter(0..300));
            assert_eq!(passive(&net, node), 0);
        }
        net.audit();
    }
}

#[test]
fn requests_and_replies_have_the_layout_of_ucx() {
    let mut net = net(ud!());
    let _ = (net.add(), net.add());
    let tap = Tap::new(&net);
    dial(&mut net, A, B);
    let link = dial(&mut net, A, B);
    exchange(&mut net);
    let packets = Vec::from_iter(tap.take().into_iter().filter(Datagram::is_control));
    let (request, reply) = (&packets[1].0.payload, &packets[3].0.payload);
    let own = net[A].iface.ep_address(link.id).unwrap();
    assert_eq!(request[..9], [0xff, 0xff, 0xff, 0x20, 1, 0, 0, 0, 1]);
    assert_eq!(request[12..18], own);
    assert_eq!(request[20..25], [1, 0, 0, 0, 0]);
    assert_eq!(&request[48..], net[A].iface.address().device());
    assert_eq!(reply[..9], [own[3], own[4], own[5], 0x22, 1, 0, 1, 0, 2]);
    assert_eq!(reply.len(), 48);
    net.audit();
}

#[test]
fn a_request_to_nobody_fails_with_its_waiters_and_flushes() {
    let mut net = net(ud!());
    let _ = (net.add(), net.add());
    net[B].paused = true;
    let link = dial(&mut net, A, B);
    let flush = net.post(link, Form::Flush);
    let waiter = net.queue(link, Op::am(0));
    let failure = net.failure(link);
    assert!(failure.detail.contains("connection request"), "{failure}");
    assert!(net.bed.now() >= net.settings.patience());
    for token in [flush, waiter] {
        assert_eq!(
            net.wait(A, token).result,
            Err(Error::Failed(Cause::PeerUnreachable))
        );
    }
    // The peer wakes up, gives up on its replies in turn, and can be connected to afresh.
    net[B].paused = false;
    net.run_for(2 * net.settings.patience());
    let again = dial(&mut net, A, B);
    net.expect_working(again, B);
    net.audit();
}

#[test]
fn a_passive_endpoint_outlasts_a_peer_that_is_slow_to_acknowledge_its_reply() {
    for reply_lost in [false, true] {
        let mut net = net(ud!());
        let _ = (net.add(), net.add());
        Tap::losing(&net, move |packet| reply_lost && !packet.is_request());
        let link = dial(&mut net, A, B);
        net[A].paused = true;
        net.run_for(3 * net.settings.patience());
        assert_eq!(net[B].used("packets"), 0);
        net.bed.heal();
        net[A].paused = false;
        net.expect_working(link, B);
        net.audit();
    }
}

#[test]
fn a_peer_that_restarts_on_its_qp_number_gets_a_new_connection_whatever_is_replayed() {
    let mut net = net(ud!());
    let _ = (net.add(), net.add());
    let tap = Tap::new(&net);
    let first = dial(&mut net, A, B);
    net.expect_working(first, B);
    let mut replays = tap.take();
    let (address, device) = (net[A].iface.address().clone(), net[A].device.clone());
    net.restart(A, device);
    assert_eq!(net[A].iface.address(), &address);
    let second = dial(&mut net, A, B);
    net.expect_working(second, B);
    replays.extend(tap.take());
    for packet in replays.iter().chain(&replays) {
        packet.deliver(&mut net);
    }
    net.expect_working(second, B);
    assert_eq!(passive(&net, B), 2);
    let back = dial(&mut net, B, A);
    net.expect_working(back, A);
    net.audit();
}

/// UCX answers from an endpoint that it had for an earlier interface, at that one's PSN.
#[test]
fn a_reply_sets_the_first_psn() {
    let mut net = net(ud!());
    let _ = (net.add(), net.add());
    let tap = Tap::losing(&net, |packet| !packet.is_request());
    dial(&mut net, A, B);
    exchange(&mut net);
    net[B].paused = true;
    let reply = tap.take().pop().unwrap();
    let body = &reply.0.payload[8..];
    reply
        .forge(CONTROL | ACK_REQUEST, 40_000, 1, body)
        .deliver(&mut net);
    assert_eq!(tap.take().pop().unwrap().ack(), 40_000);
    reply
        .forge(AM, 40_001, 1, &Op::am(7).payload())
        .deliver(&mut net);
    net.expect(A, [7]);
}

#[test]
fn closing_or_canceling_one_direction_leaves_the_other_working() {
    for cancel in [false, true] {
        let mut net = net(ud!(linger = SECOND));
        let _ = (net.add(), net.add());
        let (there, back) = (dial(&mut net, A, B), dial(&mut net, B, A));
        net.expect_working(there, B);
        if cancel {
            Tap::losing_messages(&net, [4]);
            net.post(there, Op::am(1));
            net.call(there, Form::Cancel);
        }
        net.close(there);
        net.run_for(10 * SECOND);
        net.expect_working(back, A);
        net.audit();
    }
}

#[test]
fn a_cancel_at_any_point_of_the_handshake_leaves_the_peers_direction_working() {
    for (rounds, lost, peer_first) in (0..5 * 4 * 2).map(|n| (n % 5, n / 5 % 4, n >= 20)) {
        let mut net = net(ud!());
        let _ = (net.add(), net.add());
        let mut count = 0;
        Tap::losing(&net, move |_| {
            count += 1;
            count == lost
        });
        let early = peer_first.then(|| dial(&mut net, B, A));
        let there = dial(&mut net, A, B);
        for _ in 0..rounds {
            net.round();
        }
        let _ = net.try_post(there, Op::am(1));
        net.call(there, Form::Cancel);
        net.flush_all(A);
        net.close(there);
        exchange(&mut net);
        let back = early.unwrap_or_else(|| dial(&mut net, B, A));
        net.expect_working(back, A);
        net.audit();
    }
}

#[test]
fn passive_endpoints_are_bounded_and_only_idle_ones_give_way() {
    let mut net = net(ud!(max_passive = 2, linger = 2 * SECOND));
    let _ = (net.add(), net.add(), net.add());
    let [busy, idle] = [(); 2].map(|()| dial(&mut net, A, B));
    net.expect_working(idle, B);
    let late = dial(&mut net, C, B);
    net.run_for(500 * MILLISECOND);
    assert_eq!(net.try_post(late, Op::am(0)), Err(Error::NoResource));
    assert!(net[B].iface.snapshot().counters.dropped > 0);
    for _ in 0..10 {
        net.expect_working(busy, B);
        net.run_for(500 * MILLISECOND);
        assert_eq!(passive(&net, B), 2);
    }
    net.expect_working(late, B);
    net.post(idle, Op::am(0));
    assert_eq!(net.failure(idle).cause, Cause::PeerUnreachable);
    net.audit();
}

/// UCX would take a second request with serial 0 for a restart of the first connection.
#[test]
fn paths_with_one_address_vector_share_their_serials() {
    let mut net = net(ud!());
    net.settings.port.paths = Some(2);
    let _ = (net.add(), net.add());
    let tap = Tap::new(&net);
    let address = net[B].iface.address().clone();
    for path in 0..2 {
        let id = net[A].iface.connect_on(path, &address).unwrap();
        net.expect_working(Link { node: A, id }, B);
    }
    let requests = tap.take().into_iter().filter(Datagram::is_request);
    let serials: Vec<_> = requests.map(|request| request.serial()).collect();
    assert_eq!(serials, [0, 1]);
    net.audit();
}

#[test]
fn an_endpoint_that_went_quiet_before_the_table_filled_gives_way_at_once() {
    let mut net = net(ud!(max_passive = 3, linger = 100 * SECOND));
    let _ = (net.add(), net.add(), net.add());
    for _ in 0..3 {
        let link = dial(&mut net, A, B);
        net.expect_working(link, B);
    }
    net.run_for(200 * SECOND);
    let late = dial(&mut net, C, B);
    net.expect_working(late, B);
    net.audit();
}
