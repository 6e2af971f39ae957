//! Flushing an endpoint or an interface, and canceling.

use std::time::Duration;

use uct::{Cause, EpState, Error, Iface};
use uct_tests::{A, Act, B, C, Callback, Form, Net, Op};

uct_tests::cases! {
    an_idle_flush_completes_in_progress,
    completes_after_what_came_before[Form::transfers()],
    an_interface_flush_covers_every_endpoint,
    waits_for_the_peers_acknowledgement: STEPPED,
    does_not_wait_for_what_comes_after: STEPPED,
    an_endpoint_flush_ignores_another_peer: STEPPED,
    flushes_complete_in_order,
    a_completion_starts_the_next_flush,
    an_interface_flush_covers_a_closed_endpoint,
    an_interface_flush_ends_under_constant_traffic,
    does_not_overtake_waiters,
    cancel_ends_everything_without_a_report[Form::transfers()],
    cancel_does_not_wait_for_a_silent_peer: STEPPED,
    an_idle_endpoint_can_be_canceled_twice,
    cancel_leaves_other_endpoints_working,
}

fn an_idle_flush_completes_in_progress(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let tokens = [net.post(link, Form::Flush), net.start_flush_all(A)];
    assert_eq!(net[A].log.done, []);
    let ends = tokens
        .map(|token| net.wait(A, token))
        .map(|done| (done.ep, done.result));
    assert_eq!(ends, [(Some(link.id), Ok(())), (None, Ok(()))]);
}

fn completes_after_what_came_before(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    let window = net.window(B, 64);
    for whole_interface in [false, true] {
        for _ in 0..5 {
            net.post(link, form.of(64).at(window.remote()));
        }
        match whole_interface {
            true => net.flush_all(A),
            false => net.flush(link),
        }
        let done = std::mem::take(&mut net[A].log.done);
        assert_eq!(done.len(), if form.completes() { 6 } else { 1 });
        assert!(done.is_sorted_by_key(|done| done.token), "{done:?}");
        assert_eq!(net.state(link).in_flight, 0);
    }
}

fn an_interface_flush_covers_every_endpoint(net: &mut Net<impl Iface>) {
    net.add();
    let peers = [(); 5].map(|()| net.add());
    let links = peers.map(|peer| net.connect(A, peer).0);
    for link in links {
        net.post(link, Op::am(1));
    }
    net.flush_all(A);
    // What was flushed needs no sender any more.
    drop(net.remove(A));
    net.allow_failures = true;
    peers.into_iter().for_each(|peer| net.expect(peer, [1]));
}

fn waits_for_the_peers_acknowledgement(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    net.bed.isolate(B);
    net.post(link, Op::am(1));
    let tokens = [net.post(link, Form::Flush), net.start_flush_all(A)];
    net.run_for(Duration::from_secs(2));
    assert!(tokens.iter().all(|&token| net[A].log.ledger.is_open(token)));
    net.bed.heal();
    assert_eq!(tokens.map(|token| net.wait(A, token).result), [Ok(()); 2]);
    net.expect(B, [1]);
}

fn does_not_wait_for_what_comes_after(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    net.post(link, Op::am(1));
    let tokens = [net.post(link, Form::Flush), net.start_flush_all(A)];
    net[A].paused = true;
    net.run_for(Duration::from_millis(100));
    net.bed.isolate(B);
    net.post(link, Op::am(2));
    net[A].paused = false;
    net.run_for(Duration::from_millis(100));
    assert!(!tokens.iter().any(|&token| net[A].log.ledger.is_open(token)));
    net.bed.heal();
    net.expect(B, [1, 2]);
}

fn an_endpoint_flush_ignores_another_peer(net: &mut Net<impl Iface>) {
    let (to_b, _) = net.pair();
    net.add();
    let (to_c, _) = net.connect(A, C);
    net.bed.isolate(C);
    net.post(to_b, Op::am(1));
    net.post(to_c, Op::am(1));
    let start = net.bed.now();
    net.flush(to_b);
    assert!(net.bed.now() - start < Duration::from_millis(500));
}

fn flushes_complete_in_order(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for number in 0..200 {
        net.post(link, Op::am(number));
        net.post(link, Form::Flush);
        net.post(link, Form::Flush);
    }
    net.flush(link);
    assert_eq!(net[A].log.done.len(), 401);
    assert!(net[A].log.done.is_sorted_by_key(|done| done.token));
    net.expect(B, 0..200);
}

fn a_completion_starts_the_next_flush(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for _ in 0..1000 {
        let flush = Act::Send(link.id, Form::Flush.into());
        net[A].log.on(Callback::Complete, flush);
    }
    net.flush(link);
    assert!(net[A].log.done.len() < 1000, "one call ran the whole chain");
    net.until("the chain", |net| net[A].log.done.len() == 1001);
}

fn an_interface_flush_covers_a_closed_endpoint(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let token = net.post(link, Form::AmZcopy.of(1000).numbered(1));
    net.post(link, Op::am(2));
    net.close(link);
    net.flush_all(A);
    assert!(!net[A].log.ledger.is_open(token));
    drop(net.remove(A));
    net.allow_failures = true;
    net.expect(B, [1, 2]);
}

fn an_interface_flush_ends_under_constant_traffic(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let mut sent = net.fill(link, Op::am(0));
    let token = net.start_flush_all(A);
    net.until("the flush", |net| {
        sent += net.fill(link, Op::am(0));
        assert!(sent < 20_000, "the flush waits for later messages");
        !net[A].log.ledger.is_open(token)
    });
}

fn does_not_overtake_waiters(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.queue(link, Op::am(1));
    assert_eq!(net.try_post(link, Form::Flush), Err(Error::NoResource));
    let token = net.queue(link, Form::Flush);
    assert_eq!(net.wait(A, token).result, Ok(()));
    drop(net.remove(A));
    net.allow_failures = true;
    net.expect(B, [1]);
}

const CANCELED: Error = Error::Failed(Cause::Canceled);

fn cancel_ends_everything_without_a_report(net: &mut Net<impl Iface>, form: Form) {
    let (link, back) = net.pair();
    net.may_fail(back);
    let window = net.window(B, 64);
    let op = form.of(64).at(window.remote());
    let accepted = net.fill(link, op) as usize;
    let waiter = net.queue(link, op);
    let cancel = net.call(link, Form::Cancel).token;
    let before = net[A]
        .log
        .done
        .iter()
        .take_while(|done| done.token != cancel);
    let operations: Vec<_> = before.filter(|done| done.token != waiter).collect();
    assert_eq!(
        operations.len(),
        if form.completes() { accepted } else { 0 }
    );
    assert!(
        operations
            .iter()
            .all(|done| [Ok(()), Err(CANCELED)].contains(&done.result))
    );
    assert_eq!(net.wait(A, waiter).result, Err(CANCELED));
    assert_eq!(net.try_post(link, op), Err(CANCELED));
    assert_eq!(net.state(link).state, EpState::Failed(Cause::Canceled));
    net.settle();
}

fn cancel_does_not_wait_for_a_silent_peer(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    net.bed.isolate(B);
    let tokens = [Form::AmZcopy, Form::Flush].map(|form| net.post(link, form));
    net.fill(link, Op::am(0));
    net.settle();
    let start = net.bed.now();
    net.call(link, Form::Cancel);
    net.flush_all(A);
    assert!(net.bed.now() - start < Duration::from_millis(100));
    assert_eq!(
        tokens.map(|token| net.wait(A, token).result),
        [Err(CANCELED); 2]
    );
    assert_eq!(net.try_post(link, Form::Flush), Err(CANCELED));
}

fn an_idle_endpoint_can_be_canceled_twice(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.call(link, Form::Cancel);
    net.call(link, Form::Cancel);
    assert_eq!(net.try_post(link, Op::am(0)), Err(CANCELED));
    net.close(link);
}

fn cancel_leaves_other_endpoints_working(net: &mut Net<impl Iface>) {
    let (canceled, _) = net.pair();
    net.add();
    let (other, _) = net.connect(A, C);
    net.post(canceled, Form::AmZcopy);
    net.call(canceled, Form::Cancel);
    net.expect_working(other, C);
}
