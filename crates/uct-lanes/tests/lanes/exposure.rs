//! What a peer can read, and what becomes of messages and flushes when an endpoint ends.

use std::sync::mpsc;
use std::time::Duration;

use uct::Transport;
use uct::emu::{Fabric, Faults, PacketBuf, Teardown, Verdict};
use uct_lanes::{Buffer, Close, Error};

use crate::net::{ALL, EXACT, Net, bytes, config};

const LONG: usize = 100_000;

/// Two workers with two devices each, which have memory windows or do not.
fn rails(transport: Transport, has_windows: bool) -> Net {
    let fabric = Fabric::builder(4).configure(move |_, nic| nic.memory_windows = has_windows);
    Net::on(fabric, 2, |_, config| config.transports = vec![transport])
}

#[test]
fn a_peer_that_kept_a_key_cannot_read_what_the_buffer_holds_later() {
    for (has_windows, ending) in [true, false]
        .into_iter()
        .flat_map(|it| (0..2).map(move |n| (it, n)))
    {
        let mut net = rails(Transport::Dc, has_windows);
        let (there, _) = net.join();
        let mut buffer = net.workers[0].alloc(LONG).unwrap();
        buffer.fill(1);
        net.workers[0].send_am_buffer(there, 0, buffer, 1).unwrap();
        let message = net.message(1);
        // The peer's requests for the bytes are recorded, to be played again. For the second
        // ending they are held back, and the send is cut short.
        let (record, recorded) = mpsc::channel();
        let mut to_drop = if ending == 0 { 0 } else { 2 };
        net.fabric.set_filter(move |_, packet| {
            _ = record.send(packet.to_buf());
            let is_dropped = to_drop != 0 && packet.payload().is_empty();
            to_drop -= usize::from(is_dropped);
            if is_dropped {
                Verdict::Drop
            } else {
                Verdict::Pass
            }
        });
        let target = net.workers[1].alloc(LONG).unwrap();
        net.workers[1].receive(message, target, 1);
        net.fabric.run_until_idle();
        match ending {
            0 => _ = net.ok(1, 1),
            _ => net.workers[0].close(there, Close::Force, 2).unwrap(),
        }
        let mut buffer = net.done(0, 1).buffer.unwrap();
        buffer.fill(2);
        let has = |packet: &PacketBuf, byte| packet.payload.starts_with(&[byte; 64]);
        let old = Vec::from_iter(recorded.try_iter());
        assert!(ending != 0 || old.iter().any(|packet| has(packet, 1)));
        old.iter()
            .filter(|packet| packet.payload.is_empty())
            .for_each(|packet| net.fabric.inject(packet));
        net.run_for(Duration::from_secs(3));
        assert!(
            !recorded.try_iter().any(|packet| has(&packet, 2)),
            "{has_windows} {ending}"
        );
        net.abandon();
    }
}

#[test]
fn with_windows_a_send_calls_no_driver_and_without_them_leaves_no_key() {
    for (transport, has_windows) in [Transport::Rc, Transport::Dc]
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        let mut net = rails(transport, has_windows);
        let (there, _) = net.join();
        let (mut from, mut to) = (
            net.workers[0].alloc(LONG).unwrap(),
            net.workers[1].alloc(LONG).unwrap(),
        );
        let keys = |net: &Net| [0, 1].map(|nic| net.fabric.nics()[nic].usage().keys);
        let mut idle = None;
        for round in 0..40 {
            from.fill(round);
            net.workers[0].send_tag_buffer(there, 0, from, 1).unwrap();
            net.settle();
            // The sender is paused, so only the peer's gets can move the bytes.
            net.paused = vec![0];
            net.workers[1].recv_tag(0, 0, to, 1).unwrap();
            to = net.ok(1, 1);
            net.paused.clear();
            from = net.ok(0, 1);
            assert!(*to == *from && *idle.get_or_insert(keys(&net)) == keys(&net));
            (0..2).for_each(|nic| net.fabric.nics()[nic].fail_calls(has_windows));
        }
        (0..2).for_each(|nic| net.fabric.nics()[nic].fail_calls(false));
    }
}

#[test]
fn memory_whose_key_cannot_be_destroyed_is_never_freed_or_used_again() {
    let mut net = rails(Transport::Rc, false);
    let (there, _) = net.join();
    let [mut sent, kept, unused] = [(); 3].map(|()| net.workers[0].alloc(LONG).unwrap());
    let region = net.workers[0].region(LONG).unwrap();
    sent.fill(1);
    let addresses = [sent.as_ptr(), kept.as_ptr()];
    net.fabric.nics()[1].fail_teardown(Teardown::DestroyKey, u32::MAX);
    net.workers[0].send_tag_buffer(there, 0, sent, 1).unwrap();
    net.expect(1, 0, &[1; LONG]);
    let (sent, kept) = (net.ok(0, 1), kept.into_vec());
    assert!(*sent == [1; LONG] && sent.as_ptr() != addresses[0] && kept.as_ptr() != addresses[1]);
    // Dropping the net checks that the adapter saw no memory freed under a key.
    drop((unused, region));
    net.fabric.nics()[1].fail_teardown(Teardown::DestroyKey, 0);
}

#[test]
fn a_long_message_that_is_lost_fails_its_receive_in_its_place() {
    for (transport, ending) in ALL.into_iter().flat_map(|it| (0..4).map(move |n| (it, n))) {
        let mut net = Net::pair(transport);
        let (there, back) = net.join();
        for (n, len) in [100, 3 << 20, 100, 3 << 20].into_iter().enumerate() {
            net.workers[0].send_tag(there, 7, &bytes(n, len)).unwrap();
        }
        net.flush(0, there).unwrap();
        net.settle();
        match ending {
            0 => net.restart(0, &config(9)),
            1 => net.workers[0].close(there, Close::Force, 1).unwrap(),
            _ => net.workers[1]
                .close(back, [Close::Flush, Close::Force][ending - 2], 1)
                .unwrap(),
        }
        net.until(|net| net.workers[1].usage().endpoints == 0);
        // A user who closes has declined the last message, which leaves no gap.
        for n in 0..if ending < 2 { 4 } else { 3 } {
            net.workers[1]
                .recv_tag(7, EXACT, Buffer::zeroed(100), 5)
                .unwrap();
            match net.done(1, 5).into_buffer() {
                Ok(data) => assert!(
                    n % 2 == 0 && *data == bytes(n, 100),
                    "{transport} {ending} {n}"
                ),
                Err(error) => assert!(n % 2 == 1 && matches!(error, Error::Lost), "{error}"),
            }
        }
        assert_eq!(net.workers[1].usage().unexpected_bytes, 0);
        net.abandon();
    }
}

#[test]
fn a_flush_fails_if_a_successor_has_the_peers_numbers() {
    for transport in ALL {
        let mut net = Net::pair(transport);
        let (there, _) = net.join();
        net.settle();
        let mut config = config(9);
        config.transports = vec![transport];
        net.restart(1, &config);
        net.workers[0].send_am(there, 7, b"commit").unwrap();
        assert!(
            matches!(net.flush(0, there), Err(Error::Failed(_))),
            "{transport}"
        );
        net.failure(0);
    }
}

#[test]
fn a_flush_fails_if_the_peers_endpoint_has_ended_and_the_reset_is_late() {
    for transport in ALL {
        let mut net = Net::pair(transport);
        let (there, back) = net.join();
        net.settle();
        net.fabric.set_faults(Faults {
            loss: 1.0,
            ..Faults::default()
        });
        net.workers[1].close(back, Close::Force, 1).unwrap();
        net.ok(1, 1);
        net.run_for(Duration::from_millis(1));
        net.paused = vec![1];
        net.fabric.set_faults(Faults::default());
        net.workers[0].send_am(there, 7, b"commit").unwrap();
        assert!(
            matches!(net.flush(0, there), Err(Error::Failed(_))),
            "{transport}"
        );
        net.failure(0);
    }
}

#[test]
fn flushed_messages_survive_though_the_peer_has_not_even_opened_its_endpoint() {
    for transport in [Transport::Rc, Transport::Dc] {
        let mut net = Net::pair(transport);
        let there = net.connect(0, 1);
        // The server is paused from the moment that it has sent `Ready`.
        while !net.workers[0].query(there).unwrap().connected {
            net.workers[1].progress();
            net.fabric.run_until_idle();
            net.workers[0].progress();
            net.fabric.run_until_idle();
        }
        net.paused = vec![1];
        (0..100).for_each(|n| net.workers[0].send_tag(there, n, b"kept").unwrap());
        net.flush(0, there).unwrap();
        net.workers[0].close(there, Close::Force, 1).unwrap();
        net.ok(0, 1);
        net.run_for(Duration::from_secs(100));
        _ = net.workers[1].arm();
        net.paused.clear();
        (0..100).for_each(|n| _ = net.expect(1, n, b"kept"));
        net.accepted(1);
        net.failure(1);
    }
}
