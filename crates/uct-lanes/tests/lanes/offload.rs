//! Tag lanes, whose adapters match.

use uct::Transport;
use uct_lanes::{Close, Config, Error};

use crate::net::{EXACT, Net, bytes};

const RELIABLE: [Transport; 2] = [Transport::Rc, Transport::Dc];
const LARGE: usize = 100_000;

fn matching(config: &mut Config, transport: Transport) {
    config.transports = vec![transport, Transport::Ud];
    config.interfaces.rc.queues.tag_matching = true;
    config.interfaces.dc.queues.tag_matching = true;
}

fn pair(transport: Transport) -> Net {
    Net::new(2, 1, |_, config| matching(config, transport))
}

/// Posts a registered buffer at worker 1.
fn post(net: &mut Net, tag: u64, mask: u64, capacity: usize, token: u64) {
    let buffer = net.workers[1].alloc(capacity).unwrap();
    net.workers[1].recv_tag(tag, mask, buffer, token).unwrap();
}

#[test]
fn the_adapter_matches_a_message_of_any_size_and_names_its_sender() {
    for transport in RELIABLE {
        let mut net = Net::new(2, 2, |_, config| matching(config, transport));
        let (there, back) = net.join();
        let info = net.workers[0].query(there).unwrap();
        assert!(info.lanes[0].roles.contains(&"tag_offload"), "{info}");
        let edge = info.thresholds.rendezvous;
        let sizes = [0, 1, 33, 2000, edge - 1, edge, LARGE, LARGE + 1];
        for (len, lent) in sizes
            .into_iter()
            .flat_map(|len| [(len, false), (len, true)])
        {
            post(&mut net, 5, EXACT, LARGE, 1);
            net.settle();
            let data = bytes(len, len);
            if lent {
                let mut buffer = net.workers[0].alloc(len).unwrap();
                buffer.copy_from_slice(&data);
                net.workers[0].send_tag_buffer(there, 5, buffer, 2).unwrap();
                net.ok(0, 2);
            } else {
                net.workers[0].send_tag(there, 5, &data).unwrap();
            }
            let done = net.done(1, 1);
            assert_eq!((done.endpoint, done.value), (Some(back), 5));
            assert_eq!(done.result.is_ok(), len <= LARGE, "{:?}", done.result);
            assert!(
                *done.buffer.unwrap() == data[..len.min(LARGE)],
                "{len} bytes"
            );
        }
        assert_eq!(
            net.workers[1].usage().offloaded_matches,
            2 * sizes.len() as u64
        );
    }
}

#[test]
fn receives_in_the_adapter_and_in_software_keep_one_order() {
    for (transport, steps) in RELIABLE
        .into_iter()
        .flat_map(|it| (0..4).map(move |n| (it, n)))
    {
        let mut net = pair(transport);
        let (there, _) = net.join();
        for n in 0..5 {
            net.workers[0].send_tag(there, 0, &[n]).unwrap();
        }
        // The messages may reach the adapter before the receives do.
        (0..steps).for_each(|_| _ = net.fabric.step());
        for (token, capacity) in (0..).zip([LARGE, LARGE, 8, LARGE, 8]) {
            post(&mut net, 0, [EXACT, 0][token as usize % 2], capacity, token);
        }
        assert_eq!(net.workers[1].usage().offloaded_receives, 2);
        for n in 0..5 {
            assert_eq!(*net.ok(1, n), [n as u8]);
        }
    }
}

#[test]
fn a_message_from_a_peer_without_a_tag_lane_recalls_the_receives() {
    for transport in RELIABLE {
        let mut net = Net::new(3, 1, |n, config| {
            if n < 2 {
                matching(config, transport)
            }
        });
        let (there, _) = net.join();
        let plain = net.connect(2, 1);
        net.accepted(1);
        (0..4).for_each(|token| post(&mut net, 0, 0, LARGE, token));
        assert_eq!(net.workers[1].usage().offloaded_receives, 4);
        let sizes = [8, 6000, LARGE];
        for len in sizes {
            net.workers[2].send_tag(plain, 0, &bytes(len, len)).unwrap();
        }
        for (token, len) in (0..).zip(sizes) {
            assert!(*net.ok(1, token) == bytes(len, len));
        }
        let usage = net.workers[1].usage();
        assert_eq!((usage.posted_receives, usage.offloaded_receives), (1, 0));
        net.workers[0].send_tag(there, 0, b"last").unwrap();
        assert_eq!(*net.ok(1, 3), *b"last");
    }
}

#[test]
fn a_receive_in_the_adapter_is_canceled_or_lost_once() {
    for transport in RELIABLE {
        let mut net = pair(transport);
        let (there, back) = net.join();
        (0..2).for_each(|token| post(&mut net, 0, 0, LARGE, token));
        assert!(net.workers[1].cancel_recv(0) && !net.workers[1].cancel_recv(0));
        assert!(matches!(net.done(1, 0).result, Err(Error::Canceled)));
        net.workers[0].send_tag(there, 0, b"stale").unwrap();
        net.fabric.run_until_idle();
        net.workers[1].close(back, Close::Force, 2).unwrap();
        assert!(matches!(net.done(1, 1).result, Err(Error::Lost)));
        net.ok(1, 2);
        net.failure(0);
    }
}
