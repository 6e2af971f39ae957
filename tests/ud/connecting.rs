//! Connecting to an interface.

use mlx5_emu::{Faults, LinkLayer};
use uct::{Cause, Error, Iface, Sender};
use uct_tests::{A, B, C, Form, Link, Op};

use crate::tap::{Datagram, Tap};
use crate::{MILLISECOND, SECOND, UdNet, dial, exchange, net, net_on, passive, ud};

const MESSAGES: u64 = 3;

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
    assert_eq!([passive(&net, A), passive(&net, B)], [1, 1]);
    net.audit();
}

#[test]
fn every_loss_duplication_and_order_of_the_connection_packets_makes_one_connection_each_way() {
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
fn many_connections_are_made_once_on_a_bad_fabric() {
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
            assert_eq!(passive(&net, node), 300);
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
    assert_eq!(request[12..18], own[..6]);
    assert!(
        request[28..44].contains(&0),
        "UCX may print it as a host name"
    );
    assert_eq!(&request[48..], net[A].iface.address().device());
    assert_eq!(reply[..9], [own[3], own[4], own[5], 0x20, 2, 0, 1, 0, 2]);
    assert_eq!(&reply[48..], net[B].iface.address().device());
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
    // The peer wakes up, and can be connected to afresh.
    net[B].paused = false;
    net.run_for(2 * net.settings.patience());
    let again = dial(&mut net, A, B);
    net.expect_working(again, B);
    net.audit();
}

#[test]
fn a_passive_endpoint_outlasts_a_peer_that_is_slow_to_read_its_reply() {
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
fn passive_endpoints_are_bounded_and_a_request_waits_for_an_idle_one_to_expire() {
    let mut net = net(ud!(
        max_passive = 2,
        linger = 2 * SECOND,
        peer_timeout = 2 * SECOND
    ));
    let _ = (net.add(), net.add());
    net.variant = ud!();
    net.add();
    let [busy, idle] = [(); 2].map(|()| dial(&mut net, A, B));
    net.expect_working(idle, B);
    let late = dial(&mut net, C, B);
    net.run_for(500 * MILLISECOND);
    assert_eq!(net.try_post(late, Op::am(0)), Err(Error::NoResource));
    assert!(net[B].iface.snapshot().counters.dropped > 0);
    for _ in 0..12 {
        net.expect_working(busy, B);
        net.run_for(500 * MILLISECOND);
        assert!(passive(&net, B) <= 2);
    }
    net.expect_working(late, B);
    net.close(late);
    net.expect_working(idle, B);
    net.audit();
}
