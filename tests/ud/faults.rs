//! Faults that UCX's users met on UD, and errors of the shared QP.

use mlx5_emu::LinkLayer;
use uct::{Access, AmId, Armed, Cause, Ep, Error, Iface, Sender, Wake};
use uct_tests::{A, B, C, Form, Op, number_of};

use crate::tap::{AM, Datagram, NACK, Tap};
use crate::{MILLISECOND, SECOND, UdNet, dial, exchange, net, net_on, ud};

#[test]
fn an_incast_outlives_a_pause_shorter_than_the_timeout_and_fails_by_endpoint_after_a_longer() {
    const SENDERS: usize = 10;
    let mut net = net_on(LinkLayer::InfiniBand, SENDERS + 1, ud!(recv_queue_len = 64));
    for _ in 0..=SENDERS {
        net.add();
    }
    let links = Vec::from_iter((0..1000).map(|n| dial(&mut net, 1 + n % SENDERS, A)));
    let queue_all = |net: &mut UdNet| {
        for (sender, &link) in (0..).zip(&links) {
            for n in 0..4 {
                net.queue(link, Op::am(4 * sender + n));
            }
        }
    };
    queue_all(&mut net);
    net.until("a start", |net| net[A].log.messages.len() > 100);
    net[A].paused = true;
    net.run_for(net.settings.patience() / 2);
    net[A].paused = false;
    net.until("every message", |net| net[A].log.messages.len() == 4000);
    let mut numbers = net[A].log.numbers();
    numbers.sort_by_key(|number| number / 4);
    assert_eq!(numbers, Vec::from_iter(0..4000));
    assert!(net.bed.stats(A).dropped(mlx5_emu::DropReason::NoReceiveWqe) > 0);

    net[A].paused = true;
    queue_all(&mut net);
    for &link in &links {
        assert_eq!(net.failure(link).cause, Cause::PeerUnreachable);
    }
    net.audit();
}

#[test]
fn an_application_that_was_away_does_not_blame_its_peer() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    Tap::losing(&net, |_| true);
    net.post(there, Op::am(0));
    net.run_for(100 * MILLISECOND);
    net[A].paused = true;
    net.run_for(10 * net.settings.patience());
    net.bed.heal();
    net[A].paused = false;
    net.expect(B, [0]);
    net.audit();
}

#[test]
fn a_silent_peer_is_asked_ever_more_rarely_until_the_timeout() {
    let mut net = net(ud!(peer_timeout = 30 * SECOND));
    let (there, _) = net.pair();
    let tap = Tap::losing(&net, |_| true);
    net.fill(there, Form::AmBcopy.of(1000));
    let failure = net.failure(there);
    assert!(
        (30 * SECOND..32 * SECOND).contains(&net.bed.now()),
        "{:?}",
        net.bed.now()
    );
    assert!(
        failure
            .to_string()
            .contains("packet 1 was not acknowledged"),
        "{failure}"
    );
    let probes = tap.take().iter().filter(|packet| packet.is_bare()).count();
    assert!((25..50).contains(&probes), "{probes} probes");
    assert_eq!(net[A].iface.stats().resent, 0);
    net.audit();
}

#[test]
fn a_path_that_passes_only_probes_times_out() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    Tap::losing(&net, Datagram::is_am);
    net.post(there, Op::am(0));
    assert_eq!(net.failure(there).cause, Cause::PeerUnreachable);
    net.audit();
}

#[test]
fn a_resend_that_waited_for_room_is_dropped_if_acknowledged_and_is_otherwise_up_to_date() {
    for acked in [4, 1] {
        let mut net = net(ud!(send_queue_len = 16));
        let (there, back) = net.pair();
        let tap = Tap::losing(&net, |_| true);
        net.post(back, Op::am(0));
        exchange(&mut net);
        let peer = tap.take().remove(0);
        net[B].paused = true;
        net.bed.nic(A).hold_cqes(true);
        for number in 0..4 {
            net.post(there, Op::am(number));
        }
        // Probes use up the send queue.
        net.run_for(SECOND);
        tap.take();
        net.bed.fabric().inject(&peer.forge(NACK, 1, 0, &[]).0);
        net.bed
            .fabric()
            .inject(&peer.forge(AM, 1, acked, &[0; 8]).0);
        net.bed.nic(A).hold_cqes(false);
        exchange(&mut net);
        let resent = tap.take_messages();
        assert_eq!(resent.is_empty(), acked == 4);
        assert!(
            resent
                .iter()
                .all(|packet| packet.psn() > acked && packet.ack() == 1)
        );
    }
}

#[test]
fn a_buffer_comes_back_only_when_the_adapter_has_finished_with_it() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    net.bed.isolate(B);
    net.bed.nic(A).hold_cqes(true);
    let send = net.post(there, Form::AmZcopy.of(1000));
    net.fill(there, Form::AmBcopy.of(1000));
    let cancel = net.post(there, Form::Cancel);
    let flush = net.start_flush_all(A);
    net.run_for(SECOND);
    assert!(net[A].log.done.is_empty() && net[A].used("bounce_buffers") == 15);
    net.bed.nic(A).hold_cqes(false);
    net.wait(A, flush);
    let done = Vec::from_iter(net[A].log.done.iter().map(|done| (done.token, done.result)));
    let canceled = Err(Error::Failed(Cause::Canceled));
    assert_eq!(done, [(send, canceled), (cancel, Ok(())), (flush, Ok(()))]);
    net.audit();
}

#[test]
fn a_buffer_outlasts_its_resend_though_the_first_copy_is_acknowledged() {
    let mut net = net(ud!());
    let (there, back) = net.pair();
    let tap = Tap::losing(&net, |_| true);
    net.post(back, Op::am(0));
    exchange(&mut net);
    let peer = tap.take().remove(0);
    let send = net.post(there, Form::AmZcopy.of(1000));
    exchange(&mut net);
    // The adapter is not stepped, so the resend stays in its queue.
    for (flags, ack) in [(NACK, 0), (0, 1)] {
        net.bed.fabric().inject(&peer.forge(flags, 1, ack, &[]).0);
        while net[A].progress() > 0 {}
    }
    assert_eq!(
        (net[A].iface.stats().resent, net.state(there).in_flight),
        (1, 0)
    );
    assert!(net[A].log.ledger.is_open(send));
    net.bed.heal();
    assert_eq!(net.wait(A, send).result, Ok(()));
}

#[test]
fn a_send_error_fails_only_the_endpoint_that_caused_it() {
    let mut net = net(ud!());
    let (guilty, _) = net.pair();
    net.add();
    let (innocent, _) = net.connect(A, C);
    let mut memory = [0u8; 64];
    let domain = net[A].iface.domain();
    // SAFETY: the memory outlives the registration, and no peer may write it.
    let registration = unsafe { domain.register(memory.as_mut_ptr(), 64, Access::empty()) };
    let span = registration.unwrap().span(0, 64).unwrap();
    for number in 0..3 {
        net.post(innocent, Op::am(number));
    }
    // SAFETY: the emulator refuses the key that has just been dropped, and touches nothing.
    unsafe {
        net.ep(guilty)
            .am_zcopy_raw(AmId::from_low_bits(0), &[], &[span], 0)
    }
    .unwrap();
    for number in 3..10 {
        net.post(innocent, Op::am(number));
    }

    #[derive(Default)]
    struct Outcome(Vec<Result<(), Error>>, Vec<uct::EpId>);
    impl uct::Handler for Outcome {
        fn on_complete(&mut self, _: &mut impl Sender, done: uct::Completion<'_>) {
            self.0.push(done.result);
        }
        fn on_error(&mut self, _: &mut impl Sender, ep: uct::EpId, _: uct::Failure) {
            self.1.push(ep);
        }
    }
    let mut outcome = Outcome::default();
    net.drive(A, &mut outcome, "the failure", |outcome| {
        !outcome.1.is_empty()
    });
    assert_eq!(outcome.0, [Err(Error::Failed(Cause::LocalAccess))]);
    assert_eq!(outcome.1, [guilty.id]);
    net.expect(C, 0..10);
    assert_eq!(net[A].iface.stats().recoveries, 1);
    assert_eq!(net.bed.take_violations().len(), 1);
    net.audit();
}

#[test]
fn a_sleeper_is_told_when_to_resend_and_then_sleeps_for_good() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    let asleep = Armed::Sleep { timeout: None };
    assert_eq!(net[A].iface.arm(Wake::Any).unwrap(), asleep);
    Tap::losing_messages(&net, [1]);
    net.post(there, Op::am(5));
    exchange(&mut net);
    let Armed::Sleep { timeout } = net[A].iface.arm(Wake::Solicited).unwrap() else {
        panic!("there is nothing to do yet");
    };
    net.bed.fabric().advance(timeout.unwrap());
    let _ = net[A].iface.arm(Wake::Solicited).unwrap();
    exchange(&mut net);
    assert_eq!(number_of(&net[B].log.messages[0].data), 5);
    assert_eq!(net[A].iface.arm(Wake::Any).unwrap(), asleep);
    net.audit();
}
