//! Peers, paths and devices that fail.

use std::time::Duration;

use mlx5_emu::{Faults, LinkLayer, Verdict};
use uct::{Cause, Error, Iface};
use uct_tests::{A, B, C, Form, Net, Op};

uct_tests::cases! {
    killing_one_peer_in_mid_stream_leaves_the_other_served: ISOLATED | STEPPED,
    a_black_hole_just_within_the_retry_budget_loses_and_repeats_nothing: STEPPED,
    a_black_hole_just_past_the_retry_budget_is_a_typed_error: STEPPED,
    an_incast_with_drops_outlasts_a_pause_of_its_receiver: IB | STEPPED,
    half_a_message_from_a_dead_peer_does_not_stall_receiving: RELIABLE | STEPPED,
    a_fatal_device_ends_everything_once: STEPPED,
    a_fatal_device_is_found_by_polling_alone: STEPPED,
    a_hundred_port_events_between_two_calls_merge: STEPPED,
    endpoints_fail_once_in_a_port_flap_and_new_ones_work: STEPPED,
}

fn killing_one_peer_in_mid_stream_leaves_the_other_served(net: &mut Net<impl Iface>) {
    let (to_b, _) = net.pair();
    net.add();
    let (to_c, _) = net.connect(A, C);
    for number in 0..1500 {
        for link in [to_b, to_c] {
            net.queue(link, Form::AmZcopy.of(100).numbered(number));
        }
    }
    net.until("the streams", |net| net[B].log.messages.len() > 50);
    net.bed.nic(B).kill();
    let arrived = net.remove(B).log.messages.len();
    assert_eq!(net.failure(to_b).cause, Cause::PeerUnreachable);
    net.expect(C, 0..1500);
    net.until("every end", |net| net[A].log.ledger.is_empty());
    let failed = net[A].log.done.iter().filter(|done| done.result.is_err());
    assert!(failed.clone().all(|done| done.ep == Some(to_b.id)));
    assert!(arrived < 1000 && failed.count() > 500, "{arrived}");
}

fn a_black_hole_just_within_the_retry_budget_loses_and_repeats_nothing(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    // Requests arrive all along, so that each retry is a duplicate.
    let sender = net.bed.nic(A).config().port;
    net.bed
        .set_filter(move |packet| match sender.owns(packet.destination()) {
            true => Verdict::Drop,
            false => Verdict::Pass,
        });
    for number in 0..10 {
        net.queue(link, Form::AmZcopy.of(3000).numbered(number));
    }
    net.run_for(net.settings.patience() - net.settings.retry.timeout);
    assert_eq!(net[A].log.done.len(), 1, "only the first flush is over");
    net.bed.heal();
    net.flush(link);
    net.expect(B, 0..10);
}

fn a_black_hole_just_past_the_retry_budget_is_a_typed_error(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    net.bed.isolate(B);
    net.post(link, Form::AmZcopy);
    net.run_for(net.settings.patience() + net.settings.retry.timeout);
    assert_eq!(net[A].log.failures.len(), 1);
    let failure = net.failure(link);
    let peer = net.bed.nic(B).config().port;
    let peer = match peer.link {
        LinkLayer::InfiniBand => format!("LID {}", peer.lid),
        _ => peer.gid(3).unwrap().gid.to_string(),
    };
    assert_eq!(failure.cause, Cause::PeerUnreachable);
    assert!(
        failure.path.contains("emu_0:1") && failure.path.contains(&peer),
        "{failure}"
    );
}

fn an_incast_with_drops_outlasts_a_pause_of_its_receiver(net: &mut Net<impl Iface>) {
    net.settings.queues.recv_queue_len = 15;
    net.settings.queues.send_queue_len = 16;
    net.settings.retry.rnr_timeout = Duration::from_millis(20);
    net.add();
    let senders = [(); 10].map(|()| net.add());
    let links: Vec<_> = (0..1000)
        .map(|n| net.connect(senders[n % 10], A).0)
        .collect();
    net.bed.fabric().set_faults(Faults {
        loss: 0.01,
        ..Faults::default()
    });
    net[A].paused = true;
    for sequence in 0..3 {
        for (index, &link) in (0..).zip(&links) {
            net.queue(link, Op::am(index * 3 + sequence));
        }
    }
    net.run_for(Duration::from_millis(200));
    net[A].paused = false;
    net.until("messages", |net| net[A].log.messages.len() >= 3000);
    let mut numbers = net[A].log.numbers();
    numbers.sort_by_key(|number| number / 3);
    assert!(numbers.into_iter().eq(0..3000));
}

fn half_a_message_from_a_dead_peer_does_not_stall_receiving(net: &mut Net<impl Iface>) {
    net.settings.queues.recv_queue_len = 7;
    let (_, from_b) = net.pair();
    net.add();
    let (from_c, _) = net.connect(C, A);
    net.bed
        .set_filter(|packet| match packet.header().op.is_first() {
            true => Verdict::Pass,
            false => Verdict::Drop,
        });
    net.post(from_b, Form::AmBcopy.of(8000));
    net.settle();
    net.bed.nic(B).kill();
    drop(net.remove(B));
    net.bed.heal();
    let start = net.bed.now();
    for number in 0..21 {
        net.post(from_c, Form::AmBcopy.of(5000).numbered(number));
    }
    net.expect(A, 0..21);
    assert!(net.bed.now() - start < Duration::from_secs(1));
}

const LOST: Error = Error::Failed(Cause::DeviceLost);

fn a_fatal_device_ends_everything_once(net: &mut Net<impl Iface>) {
    let (busy, _) = net.pair();
    let [idle, closed] = [(); 2].map(|()| net.connect(A, B).0);
    net.post(closed, Form::AmZcopy);
    net.close(closed);
    net.fill(busy, Form::AmZcopy);
    net.queue(busy, Op::am(0));
    let flush = net.start_flush_all(A);
    net.bed.nic(A).fail_fatally();
    for link in [busy, idle] {
        assert_eq!(net.failure(link).cause, Cause::DeviceLost);
        assert_eq!(net.try_post(link, Op::am(0)), Err(LOST));
    }
    net.until("every end", |net| net[A].log.ledger.is_empty());
    let mut ends = net[A].log.done.iter().filter(|done| done.token != flush);
    assert!(ends.all(|done| done.result == Err(LOST)));
    let error = net.try_connect(A, B, 0).unwrap_err().to_string();
    assert!(error.contains("open it again"), "{error}");
    net.close(busy);
}

fn a_fatal_device_is_found_by_polling_alone(net: &mut Net<impl Iface>) {
    net.busy_polling = true;
    a_fatal_device_ends_everything_once(net);
}

fn a_hundred_port_events_between_two_calls_merge(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for up in [false, true].repeat(50) {
        net.bed.nic(A).set_port_up(up);
    }
    net.expect_working(link, B);
    assert!(!uct_tests::is_readable(net[A].iface.event_fd()));
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}

fn endpoints_fail_once_in_a_port_flap_and_new_ones_work(net: &mut Net<impl Iface>) {
    let (there, back) = net.pair();
    net.expect_working(there, B);
    net.bed.nic(A).set_port_up(false);
    net.post(there, Op::am(0));
    net.post(back, Op::am(0));
    for link in [there, back] {
        assert_eq!(net.failure(link).cause, Cause::PeerUnreachable);
        net.close(link);
    }
    let error = net.try_connect(A, B, 0).unwrap_err().to_string();
    assert!(error.contains("down"), "{error}");
    net.bed.nic(A).set_port_up(true);
    let (there, back) = net.connect(A, B);
    net.expect_working(there, B);
    net.expect_working(back, A);
}
