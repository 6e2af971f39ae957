//! Sleeping on the event descriptor.

use std::time::Duration;

use uct::{Armed, Cause, Ep, Iface, Wake};
use uct_tests::{A, B, Form, Net, Op, is_readable};

uct_tests::cases! {
    an_idle_descriptor_stays_quiet,
    a_message_wakes_its_receiver_every_time[Form::AMS],
    a_completion_wakes_the_sender,
    a_failure_wakes_the_sender,
    work_that_is_there_already_makes_arm_busy,
    no_wake_up_is_lost_wherever_a_message_falls: STEPPED,
    two_sleepers_stream_through_small_queues,
    solicited_only_sleeps_through_completions: RELIABLE | PUT,
    solicited_only_still_grants: RELIABLE,
    events_on_both_queues_leave_the_descriptor_quiet,
    an_armed_interface_can_be_dropped_with_an_event_unread,
}

/// Calls `progress` until `arm` allows a sleep, and takes the node off the net's hands.
fn fall_asleep(net: &mut Net<impl Iface>, node: usize, wake: Wake) -> Option<Duration> {
    net[node].paused = true;
    for _ in 0..1000 {
        while net[node].progress() > 0 {}
        if let Armed::Sleep { timeout } = net[node].iface.arm(wake).unwrap() {
            return timeout;
        }
    }
    panic!("arm stays busy with nothing to do");
}

fn is_woken(net: &Net<impl Iface>, node: usize) -> bool {
    is_readable(net[node].iface.event_fd())
}

/// Runs until `reached`, with each of `nodes` making progress only when a real sleeper would.
fn sleep_until<I: Iface>(
    net: &mut Net<I>,
    nodes: &[usize],
    wake: Wake,
    reached: impl Fn(&Net<I>) -> bool,
) {
    let alarm = |net: &mut Net<I>, node| Some(fall_asleep(net, node, wake)? + net.bed.now());
    let mut alarms: Vec<_> = nodes.iter().map(|&node| alarm(net, node)).collect();
    net.poll_often("a wake-up", |net| {
        for (&node, at) in nodes.iter().zip(&mut alarms) {
            if is_woken(net, node) || at.is_some_and(|at| at <= net.bed.now()) {
                *at = alarm(net, node);
            }
        }
        reached(net)
    });
    nodes.iter().for_each(|&node| net[node].paused = false);
}

fn expect_quiet(net: &mut Net<impl Iface>, node: usize, wake: Wake) {
    net.run_for(Duration::from_millis(20));
    fall_asleep(net, node, wake);
    net.run_for(Duration::from_millis(20));
    assert!(!is_woken(net, node));
}

fn an_idle_descriptor_stays_quiet(net: &mut Net<impl Iface>) {
    net.pair();
    expect_quiet(net, A, Wake::Any);
    assert_eq!(fall_asleep(net, A, Wake::Any), None);
}

fn a_message_wakes_its_receiver_every_time(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    // The adapter's sequence number for arming has two bits.
    for number in 0..10 {
        fall_asleep(net, B, Wake::Any);
        net.post(link, form.of(100).numbered(number));
        net.until("the descriptor", |net| is_woken(net, B));
        sleep_until(net, &[B], Wake::Any, |net| !net[B].log.messages.is_empty());
        net.expect(B, [number]);
    }
}

fn a_completion_wakes_the_sender(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for form in [Form::AmZcopy, Form::AmShort, Form::Flush].repeat(4) {
        net.post(link, form);
        sleep_until(net, &[A], Wake::Any, |net| net[A].log.ledger.is_empty());
    }
}

fn a_failure_wakes_the_sender(net: &mut Net<impl Iface>) {
    net.settings.impatient();
    let links = [net.pair().0, net.connect(A, B).0];
    drop(net.remove(B));
    for (count, (link, wake)) in (1..).zip(links.into_iter().zip([Wake::Any, Wake::Solicited])) {
        net.post(link, Op::am(0));
        sleep_until(net, &[A], wake, |net| net[A].log.failures.len() == count);
        assert_eq!(net.failure(link).cause, Cause::PeerUnreachable);
    }
}

fn work_that_is_there_already_makes_arm_busy(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let expect_busy = |net: &mut Net<_>| {
        assert_eq!(
            Iface::arm(&mut net[A].iface, Wake::Any).unwrap(),
            Armed::Busy
        );
        net.settle();
    };
    net.post(link, Form::Flush);
    expect_busy(net);
    net.start_flush_all(A);
    expect_busy(net);
    net.queue(link, Form::Flush);
    expect_busy(net);
    net.ep(link).invalidate();
    expect_busy(net);
    net.failure(link);
}

fn no_wake_up_is_lost_wherever_a_message_falls(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    // The message lands before `progress`, between that and `arm`, or after, in every sequence.
    for (number, moment) in (0..81u64).map(|n| (n, n / 3u64.pow(n as u32 % 4) % 3)) {
        net[B].paused = true;
        let deliver_at = |net: &mut Net<_>, now| {
            if now == moment {
                net.try_post(link, Op::am(number)).unwrap();
                while net.bed.step() {}
            }
        };
        deliver_at(net, 0);
        while net[B].progress() > 0 {}
        deliver_at(net, 1);
        let armed = net[B].iface.arm(Wake::Any).unwrap();
        deliver_at(net, 2);
        while net.bed.step() {}
        let seen = !net[B].log.messages.is_empty();
        assert!(seen || armed == Armed::Busy || is_woken(net, B), "{number}");
        net[B].paused = false;
        net.expect(B, [number]);
    }
}

fn stream_asleep(net: &mut Net<impl Iface>, wake: Wake) {
    net.settings.flow.window = 4;
    net.settings.queues.send_queue_len = 16;
    let (there, back) = net.pair();
    for number in 0..100 {
        net.queue(there, Op::am(number));
        net.queue(back, Form::AmBcopy.of(100).numbered(number));
    }
    let start = net.bed.now();
    sleep_until(net, &[A, B], wake, |net| {
        [A, B].map(|node| net[node].log.messages.len()) == [100; 2]
    });
    let took = net.bed.now() - start;
    let by_timers = net.bed.is_stepped() && took > Duration::from_millis(500);
    assert!(!by_timers, "it took {took:?}");
    net.expect(A, 0..100);
    net.expect(B, 0..100);
}

fn two_sleepers_stream_through_small_queues(net: &mut Net<impl Iface>) {
    stream_asleep(net, Wake::Any);
}

fn solicited_only_still_grants(net: &mut Net<impl Iface>) {
    stream_asleep(net, Wake::Solicited);
}

fn solicited_only_sleeps_through_completions(net: &mut Net<impl Iface>) {
    let (there, back) = net.pair();
    let window = net.window(B, 8);
    fall_asleep(net, A, Wake::Solicited);
    let put = Form::PutZcopy.of(8).numbered(1).at(window.remote());
    net.try_post(there, put).unwrap();
    net.expect_bytes(&window, 0, &put.payload());
    net.run_for(Duration::from_millis(20));
    assert!(!is_woken(net, A));
    net.post(back, Op::am(1));
    net.until("the descriptor", |net| is_woken(net, A));
}

fn events_on_both_queues_leave_the_descriptor_quiet(net: &mut Net<impl Iface>) {
    let (there, back) = net.pair();
    for number in 0..5 {
        fall_asleep(net, A, Wake::Any);
        let token = net.post(there, Form::AmZcopy);
        net.post(back, Op::am(number));
        net.until("the descriptor", |net| is_woken(net, A));
        net[A].paused = false;
        net.wait(A, token);
        net.expect(A, [number]);
        expect_quiet(net, A, Wake::Any);
    }
}

fn an_armed_interface_can_be_dropped_with_an_event_unread(net: &mut Net<impl Iface>) {
    net.settings.impatient();
    let (link, _) = net.pair();
    net.may_fail(link);
    fall_asleep(net, B, Wake::Any);
    net.post(link, Op::am(0));
    net.until("the descriptor", |net| is_woken(net, B));
    drop(net.remove(B));
}
