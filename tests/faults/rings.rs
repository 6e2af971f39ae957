//! Counters that wrap, and wake-ups that fall between the steps of going to sleep.

use uct::{Armed, Ep, Iface, Wake};
use uct_tests::{A, B, Form, Net, Op, is_readable, pattern};

use crate::limits::Counter;

uct_tests::cases! {
    credits_stay_in_bounds_across_the_wraps_of_16_bit_counters: IB | STEPPED,
    a_grant_wakes_a_waiter_wherever_it_falls: STEPPED,
}

fn credits_stay_in_bounds_across_the_wraps_of_16_bit_counters(net: &mut Net<impl Iface>) {
    const MESSAGES: usize = 70_000;
    net.settings.queues.send_cq_len = 300;
    let (link, _) = net.pair();
    let (max, id) = (net.offered().max_am_short, Op::am(0).id());
    let mut data = pattern(0, max);
    let (mut sent, mut counter) = (0, Counter::default());
    net[B].paused = true;
    net.poll_often("the stream", |net| {
        while sent < MESSAGES {
            data[..8].copy_from_slice(&sent.to_ne_bytes());
            // One to four blocks, and nearly three on average: three wraps of the send counter.
            let len = 8 + sent * 67 % (max - 7);
            if net.ep(link).am_short(id, &data[..len]).is_err() {
                break;
            }
            sent += 1;
        }
        while net[B].iface.progress(&mut counter) > 0 {}
        let gauges = net[A].iface.snapshot().gauges;
        assert!(
            gauges.iter().all(|gauge| gauge.used <= gauge.capacity),
            "{gauges:?}"
        );
        counter.messages == MESSAGES
    });
}

fn a_grant_wakes_a_waiter_wherever_it_falls(net: &mut Net<impl Iface>) {
    net.settings.flow.window = 4;
    net.pair();
    for (wake, moment) in [Wake::Any, Wake::Solicited]
        .into_iter()
        .flat_map(|wake| (0..3).map(move |n| (wake, n)))
    {
        let (link, _) = net.connect(A, B);
        net[B].paused = true;
        let sent = net.fill(link, Op::am(0));
        let waiter = net.queue(link, Form::AmShort.of(8).numbered(sent));
        net.settle();
        let grant_at = |net: &mut Net<_>, now| {
            while now == moment && (net[B].progress() > 0) | net.bed.step() {}
        };
        grant_at(net, 0);
        while net[A].progress() > 0 {}
        grant_at(net, 1);
        let armed = net[A].iface.arm(wake).unwrap();
        grant_at(net, 2);
        while net.bed.step() {}
        let is_awake = armed == Armed::Busy || is_readable(net[A].iface.event_fd());
        assert!(
            is_awake || !net[A].log.ledger.is_open(waiter),
            "{wake:?} at {moment}"
        );
        net[B].paused = false;
        net.expect(B, 0..=sent);
    }
}
