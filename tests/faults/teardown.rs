//! Flushes and closes that meet late completions, late grants and missing events.

use std::time::Duration;

use uct::{Ep, Error, Iface};
use uct_tests::{A, B, Form, Link, Net, Op};

uct_tests::cases! {
    a_late_grant_does_not_reach_the_next_endpoint_in_the_slot: RELIABLE,
    completions_may_come_after_the_close: STEPPED,
    the_last_event_may_come_after_the_completions: RC | STEPPED,
    a_close_ends_though_its_event_never_comes: RC | STEPPED,
    a_close_ends_when_the_device_fails_instead: STEPPED,
    a_queue_that_cannot_be_stopped_keeps_its_buffers: GET | STEPPED,
    a_hundred_thousand_flushes_are_each_accepted_or_refused: IB | STEPPED,
    an_interface_flush_covers_checks_of_endpoints_that_are_still_connecting: TO_IFACE,
    every_call_is_safe_on_an_endpoint_with_nothing_in_flight,
}

fn a_late_grant_does_not_reach_the_next_endpoint_in_the_slot(net: &mut Net<impl Iface>) {
    net.settings.flow.window = 4;
    net.settings.impatient();
    let (old, old_back) = net.pair();
    net.may_fail(old_back);
    net[B].paused = true;
    net.fill(old, Op::am(0));
    net.flush(old);
    net.close(old);
    net.run_for(Duration::from_millis(20));
    // To itself, so that its QP does not take the packets of the old peer.
    let (new, _) = net.connect(A, A);
    net.post(new, Op::am(0));
    net[B].paused = false;
    net.expect(B, 0..4);
    net.expect(A, [0]);
    assert_eq!(net.state(new).window, 3);
}

fn a_queue_that_cannot_be_stopped_keeps_its_buffers(net: &mut Net<impl Iface>) {
    net.settings.retry.timeout = Duration::from_secs(10);
    let (link, _) = net.pair();
    let window = net.window(B, 100);
    net.bed.isolate(B);
    let get = net.post(link, Form::GetZcopy.of(100).at(window.remote()));
    net.bed.nic(A).fail_calls(true);
    net.post(link, Form::Cancel);
    net.run_for(Duration::from_secs(2));
    assert!(net[A].log.ledger.is_open(get));
    net.bed.nic(A).fail_calls(false);
    let ended = net.run(Duration::from_secs(20), |net| {
        !net[A].log.ledger.is_open(get)
    });
    assert!(ended && net.wait(A, get).result.is_err());
}

/// Fills an endpoint to a silent peer, cancels and closes it.
fn abandon_a_full_endpoint(net: &mut Net<impl Iface>, link: Link) -> u64 {
    let sent = net.fill(link, Form::AmZcopy);
    net.try_post(link, Form::Cancel).unwrap();
    net.close(link);
    sent
}

fn completions_may_come_after_the_close(net: &mut Net<impl Iface>) {
    net.settings.queues.send_cq_len = 32;
    let (link, _) = net.pair();
    let (other, _) = net.connect(A, A);
    net.bed.isolate(B);
    net.bed.nic(A).hold_cqes(true);
    let sent = abandon_a_full_endpoint(net, link);
    for number in 0..100 {
        net.queue(other, Form::AmZcopy.of(8).numbered(number));
    }
    net.settle();
    assert_eq!(
        net[A].log.done,
        [],
        "buffers came back before the adapter let go"
    );
    net.bed.nic(A).hold_cqes(false);
    net.expect(A, 0..100);
    net.flush(other);
    let ends = net[A]
        .log
        .done
        .iter()
        .filter(|done| done.ep == Some(link.id));
    assert_eq!(ends.count() as u64, sent + 1);
}

fn close_without_its_event(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.bed.isolate(B);
    net.bed.nic(A).hold_events(true);
    abandon_a_full_endpoint(net, link);
    net.until("every end", |net| net[A].log.ledger.is_empty());
    net.settle();
}

fn the_last_event_may_come_after_the_completions(net: &mut Net<impl Iface>) {
    close_without_its_event(net);
    assert_eq!(
        (net[A].used("cq_credits"), net.bed.nic(A).usage().qps),
        (0, 1)
    );
    net.bed.nic(A).hold_events(false);
    net.settle();
    assert_eq!(net.bed.nic(A).usage().qps, 0);
}

fn a_close_ends_though_its_event_never_comes(net: &mut Net<impl Iface>) {
    net.busy_polling = true;
    close_without_its_event(net);
    net.until("the QP to go", |net| net.bed.nic(A).usage().qps == 0);
}

fn a_close_ends_when_the_device_fails_instead(net: &mut Net<impl Iface>) {
    close_without_its_event(net);
    net.bed.nic(A).fail_fatally();
    net.settle();
    let gauges = net[A].iface.snapshot().gauges;
    assert!(gauges.iter().all(|gauge| gauge.used == 0), "{gauges:?}");
}

fn a_hundred_thousand_flushes_are_each_accepted_or_refused(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.bed.nic(A).hold_cqes(true);
    net.post(link, Form::AmZcopy);
    let mut accepted = 0;
    for count in 0..100_000 {
        let node = &mut net[A];
        let result = match count % 2 {
            0 => node
                .log
                .ledger
                .post(&mut node.iface, link.id, Form::Flush.into()),
            _ => node.log.ledger.flush_all(&mut node.iface),
        };
        assert!(
            matches!(result, Ok(_) | Err(Error::NoResource)),
            "{result:?}"
        );
        accepted += usize::from(result.is_ok());
    }
    assert!((100..100_000).contains(&accepted), "{accepted}");
    net.bed.heal();
    net.until("every flush", |net| net[A].log.ledger.is_empty());
    assert_eq!(net[A].log.done.len(), accepted + 1);
    net.flush(link);
}

fn an_interface_flush_covers_checks_of_endpoints_that_are_still_connecting(
    net: &mut Net<impl Iface>,
) {
    net.settings.queues.send_queue_len = 16;
    net.pair();
    let peer = net[B].iface.address().clone();
    let mut accepted = 0;
    for _ in 0..100 {
        let id = net[A].iface.connect(&peer).unwrap();
        accepted += usize::from(net.try_post(Link { node: A, id }, Form::Check).is_ok());
    }
    let flush = net.start_flush_all(A);
    net.wait(A, flush);
    let before = net[A].log.done.iter().position(|done| done.token == flush);
    assert_eq!(before, Some(accepted));
}

fn every_call_is_safe_on_an_endpoint_with_nothing_in_flight(net: &mut Net<impl Iface>) {
    let (new, _) = net.pair();
    let (used, _) = net.connect(A, B);
    net.expect_working(used, B);
    for link in [new, used] {
        net.ep(link).fence();
        net.ep(link)
            .purge_waiters(|token| panic!("{token} was not waiting"));
        net.flush(link);
        net.call(link, Form::Cancel);
        net.ep(link).fence();
        net.close(link);
    }
}
