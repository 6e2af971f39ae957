//! Connections find a way: past restarts, absent peers, dead ports and unequal settings.

use std::time::Duration;

use uct::Transport;
use uct::emu::{Fabric, LinkLayer, Verdict};
use uct_lanes::{Atomic, Cause, Close, EndpointId, Event};

use crate::net::{ALL, Net, config};

fn link(net: &mut Net, by_socket: bool) -> EndpointId {
    let (there, _) = if by_socket {
        net.dial(0, 1)
    } else {
        net.join()
    };
    net.flush(0, there).unwrap();
    there
}

#[test]
fn every_first_connect_of_a_restarted_client_works() {
    for transport in ALL {
        let mut net = Net::pair(transport);
        for life in 0..24 {
            let there = link(&mut net, false);
            net.deliver(0, there, 1, 100);
            if let Some(how) = [None, Some(Close::Flush), Some(Close::Force)][life % 3] {
                net.workers[0].close(there, how, 1).unwrap();
                net.ok(0, 1);
            }
            let mut config = config(10 + life as u64);
            config.transports = vec![transport];
            net.restart(0, &config);
        }
        net.until(|net| net.workers[1].usage().endpoints == 0);
        net.events[1].clear();
    }
}

#[test]
fn wire_up_waits_as_long_as_connect_timeout_says_whoever_is_away_and_whenever() {
    for (away, turns) in [0, 1]
        .into_iter()
        .flat_map(|away| (0..16).map(move |turns| (away, turns)))
    {
        // The caller's setting counts, though the peer's is shorter.
        let mut net = Net::new(2, 1, |n, config| {
            config.connect_timeout = Duration::from_secs([150, 10][n])
        });
        let there = net.connect(0, 1);
        (0..turns).for_each(|_| _ = net.turn());
        net.paused = vec![away];
        net.run_for(Duration::from_secs(120));
        net.paused.clear();
        net.flush(0, there)
            .unwrap_or_else(|error| panic!("{away} after {turns}: {error}"));
        net.accepted(1);
    }
    let mut net = Net::pair(Transport::Rc);
    net.paused = vec![1];
    net.connect(0, 1);
    assert_eq!(net.failure(0).cause, Cause::TimedOut);
    assert!((60..61).contains(&net.fabric.now().as_secs()));
}

#[test]
fn a_new_connection_uses_whichever_ports_are_up_and_one_that_is_back() {
    for (by_socket, link_layer) in [
        (false, LinkLayer::InfiniBand),
        (true, LinkLayer::InfiniBand),
        (false, LinkLayer::Roce),
    ] {
        for down in [&[0][..], &[1], &[2], &[3], &[0, 3], &[1, 2]] {
            let mut net = Net::on(Fabric::builder(4).link(link_layer), 2, |_, _| {});
            for (is_up, rails) in [(false, 1), (true, 2)] {
                down.iter()
                    .for_each(|&nic| net.fabric.nics()[nic].set_port_up(is_up));
                let start = net.fabric.now();
                let there = link(&mut net, by_socket);
                net.deliver(0, there, 1, 1 << 20);
                assert!(
                    net.fabric.now() - start < Duration::from_secs(2),
                    "{down:?}"
                );
                let lanes = net.workers[0].query(there).unwrap().lanes;
                assert_eq!(
                    lanes.iter().filter(|lane| lane.share > 0.0).count(),
                    rails,
                    "{down:?}"
                );
                net.workers[0].close(there, Close::Flush, 1).unwrap();
                net.ok(0, 1);
                net.take(1, |event| matches!(event, Event::Closed { .. }));
            }
        }
    }
}

#[test]
fn wire_up_moves_on_from_a_port_that_is_up_and_carries_nothing() {
    for (transport, by_socket) in ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut net = Net::new(2, 2, |_, config| config.transports = vec![transport]);
        net.fabric.partition(&[2]);
        let there = link(&mut net, by_socket);
        net.deliver(0, there, 1, 1 << 20);
        assert_eq!(
            net.workers[0].query(there).unwrap().lanes[0].remote_device,
            1
        );
    }
}

#[test]
fn after_the_loss_of_an_adapter_connections_regions_and_buffers_use_the_rest() {
    for (lost, by_socket) in (0..4).flat_map(|nic| [(nic, false), (nic, true)]) {
        let mut net = Net::new(2, 2, |_, _| {});
        net.fabric.nics()[lost].fail_fatally();
        let there = link(&mut net, by_socket);
        let (region, mut buffer) = (
            net.workers[1].region(1 << 20).unwrap(),
            net.workers[0].alloc(1 << 20).unwrap(),
        );
        buffer.fill(5);
        net.workers[0]
            .put_buffer(there, buffer, region.key(), 0, 1)
            .unwrap();
        net.flush(0, there).unwrap();
        let (buffer, mut last) = (net.ok(0, 1), [0]);
        region.read((1 << 20) - 1, &mut last).unwrap();
        assert_eq!(last, [5]);
        net.workers[0]
            .fetch_atomic(there, Atomic::Add32(1), region.key(), 0, 1)
            .unwrap();
        assert_eq!(net.done(0, 1).value, 0x0505_0505);
        net.workers[0].send_tag_buffer(there, 0, buffer, 1).unwrap();
        net.expect(1, 0, &[5; 1 << 20]);
        net.ok(0, 1);
    }
}

#[test]
fn a_transport_that_only_one_side_can_set_up_gives_way_to_the_next() {
    for (limited, by_socket) in [(0, false), (1, false), (0, true), (1, true)] {
        // Unequal MTUs rule out DC one way.
        let fabric = Fabric::builder(2).configure(move |n, nic| {
            if n == limited {
                nic.port.mtu = uct::emu::Mtu::B1024;
            }
        });
        let mut net = Net::on(fabric, 1, |_, config| config.expected_peers = 10_000);
        let there = link(&mut net, by_socket);
        net.deliver(0, there, 1, 100_000);
        assert_eq!(
            net.workers[0].query(there).unwrap().lanes[0].transport,
            Transport::Rc
        );

        let mut net = Net::new(2, 1, |n, config| {
            if n == limited {
                config.interfaces.rc.queues.max_endpoints = 1;
            }
        });
        net.dial(0, 1);
        net.settle();
        let there = link(&mut net, by_socket);
        assert_eq!(
            net.workers[0].query(there).unwrap().lanes[0].transport,
            Transport::Dc
        );
    }
}

#[test]
fn late_repeats_of_wire_up_packets_disturb_no_later_connection() {
    let mut net = Net::new(2, 2, |_, _| {});
    for round in 0..30_u32 {
        // Delays past the time after which another route is tried make messages come twice.
        let mut random = fastrand::Rng::with_seed(round.into());
        net.fabric.set_filter(move |_, _| {
            if random.u8(..3) == 0 {
                Verdict::Drop
            } else {
                Verdict::Pass
            }
        });
        let side = round as usize % 2;
        net.paused = vec![1 - side];
        let ep = net.connect(side, 1 - side);
        net.run_for(Duration::from_secs(1));
        net.paused.clear();
        net.accepted(1 - side);
        net.fabric.clear_filter();
        net.workers[side].close(ep, Close::Flush, 1).unwrap();
        net.ok(side, 1);
        net.take(1 - side, |event| matches!(event, Event::Closed { .. }));
    }
    net.run_for(Duration::from_secs(100));
    assert!(
        net.workers
            .iter()
            .all(|worker| worker.usage().endpoints == 0)
    );
}
