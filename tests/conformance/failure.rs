//! A failed endpoint reports once, ends each operation once, and disturbs no other.

use std::time::Duration;

use uct::{Access, Cause, Ep, EpState, Error, Iface, Remote, Window};
use uct_tests::{A, Act, B, C, Callback, Form, Link, Net, Op};

const REMOTE: [Form; 4] = [
    Form::PutZcopy,
    Form::GetZcopy,
    Form::GetBcopy,
    Form::FetchAdd,
];

uct_tests::cases! {
    a_dead_peer_ends_everything_once[Form::transfers()],
    a_dead_peer_is_found_by_polling_alone,
    a_dead_peer_disturbs_no_other: ISOLATED,
    a_dead_peer_leaves_an_idle_neighbour_working,
    a_peer_that_dies_owing_a_grant_ends_the_waiters,
    the_report_names_the_port_and_the_syndrome: RELIABLE,
    a_handler_closes_what_failed_and_connects_again,
    an_endpoint_closed_first_is_not_reported,
    a_check_of_a_live_peer_succeeds_unseen: CHECK,
    a_check_finds_a_dead_peer: CHECK,
    invalidating_fails_the_endpoint_like_a_fault,
    invalidating_an_idle_endpoint_reports_it_once,
    a_key_without_the_right_is_refused[REMOTE],
    a_range_past_the_key_is_refused[REMOTE],
    a_dropped_window_is_refused[REMOTE],
    a_dropped_local_registration_fails_the_operation: PUT | STEPPED,
    a_receiver_that_never_has_room_is_named: RELIABLE,
    a_message_longer_than_the_peers_buffers_is_rejected: RELIABLE,
}

const UNREACHABLE: Error = Error::Failed(Cause::PeerUnreachable);

/// An endpoint of [`A`] whose peer [`B`] has worked, and is gone.
fn bereaved(net: &mut Net<impl Iface>) -> Link {
    net.settings.impatient();
    let (link, _) = net.pair();
    net.expect_working(link, B);
    drop(net.remove(B));
    net[A].log.done.clear();
    link
}

/// The same, and a connection to [`C`], which is made while it cannot get the dead one's QP number.
fn bereaved_beside_another(net: &mut Net<impl Iface>) -> (Link, (Link, Link)) {
    net.settings.impatient();
    let (dead, _) = net.pair();
    net.add();
    let live = net.connect(A, C);
    drop(net.remove(B));
    (dead, live)
}

fn a_dead_peer_ends_everything_once(net: &mut Net<impl Iface>, form: Form) {
    let link = bereaved(net);
    let op = form.of(64).at(net.window(A, 64).remote());
    let accepted = net.fill(link, op) as usize;
    net.queue(link, op);
    net.queue(link, Form::Flush);
    assert_eq!(net.failure(link).cause, Cause::PeerUnreachable);
    net.until("every end", |net| net[A].log.ledger.is_empty());
    let done = &net[A].log.done;
    assert_eq!(done.len(), if form.completes() { accepted + 2 } else { 2 });
    assert!(
        done.iter().all(|done| done.result == Err(UNREACHABLE)),
        "{done:?}"
    );
    assert_eq!(net.try_post(link, op), Err(UNREACHABLE));
    assert_eq!(net.try_post(link, Form::Flush), Err(UNREACHABLE));
    assert_eq!(net.ep(link).wait_turn(0), Err(UNREACHABLE));
    assert_eq!(
        net.state(link).state,
        EpState::Failed(Cause::PeerUnreachable)
    );
    assert_eq!(net[A].iface.snapshot().counters.failures, 1);
}

fn a_dead_peer_is_found_by_polling_alone(net: &mut Net<impl Iface>) {
    let link = bereaved(net);
    net.busy_polling = true;
    net.post(link, Op::am(0));
    let flush = net.start_flush_all(A);
    assert_eq!(net.failure(link).cause, Cause::PeerUnreachable);
    assert_eq!(net.wait(A, flush).result, Ok(()));
    net.close(link);
}

fn a_dead_peer_disturbs_no_other(net: &mut Net<impl Iface>) {
    let (dead, (live, back)) = bereaved_beside_another(net);
    net.post(dead, Form::AmZcopy);
    for number in 0..100 {
        net.queue(live, Form::AmZcopy.of(100).numbered(number));
        net.queue(back, Op::am(number));
    }
    net.failure(dead);
    net.expect(C, 0..100);
    net.expect(A, 0..100);
    net.flush(live);
    let mut ends = net[A].log.done.iter();
    assert!(ends.all(|done| done.result.is_ok() == (done.ep == Some(live.id))));
}

fn a_dead_peer_leaves_an_idle_neighbour_working(net: &mut Net<impl Iface>) {
    net.settings.dcis = Some(1);
    let (dead, (live, _)) = bereaved_beside_another(net);
    net.expect_working(live, C);
    net.post(dead, Form::AmZcopy);
    net.failure(dead);
    net.expect_working(live, C);
}

fn a_peer_that_dies_owing_a_grant_ends_the_waiters(net: &mut Net<impl Iface>) {
    net.settings.flow.window = 4;
    net.settings.impatient();
    let (link, _) = net.pair();
    net[B].paused = true;
    net.fill(link, Op::am(0));
    let waiter = net.queue(link, Op::am(0));
    net.run_for(Duration::from_millis(20));
    drop(net.remove(B));
    assert_eq!(net.wait(A, waiter).result, Err(UNREACHABLE));
    net.failure(link);
}

fn the_report_names_the_port_and_the_syndrome(net: &mut Net<impl Iface>) {
    let link = bereaved(net);
    net.post(link, Form::AmZcopy);
    let text = net.failure(link).to_string();
    for part in [net[A].device.name(), "SEND", "0x15", "did not answer"] {
        assert!(text.contains(part), "{text}");
    }
}

fn a_handler_closes_what_failed_and_connects_again(net: &mut Net<impl Iface>) {
    let link = bereaved(net);
    net[A].log.on(Callback::Error, Act::Close(link.id));
    let token = net.post(link, Form::AmZcopy);
    net.failure(link);
    assert_eq!(net.wait(A, token).result, Err(UNREACHABLE));
    let successor = net.add();
    let (link, _) = net.connect(A, successor);
    net.expect_working(link, successor);
}

fn an_endpoint_closed_first_is_not_reported(net: &mut Net<impl Iface>) {
    let link = bereaved(net);
    let token = net.post(link, Form::AmZcopy);
    net.close(link);
    assert_eq!(net.wait(A, token).result, Err(UNREACHABLE));
    net.settle();
    assert_eq!(net[A].log.failures, []);
}

fn a_check_of_a_live_peer_succeeds_unseen(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for _ in 0..600 {
        net.call(link, Form::Check);
    }
    net.expect(B, []);
}

fn a_check_finds_a_dead_peer(net: &mut Net<impl Iface>) {
    let link = bereaved(net);
    let token = net.post(link, Form::Check);
    assert_eq!(net.wait(A, token).result, Err(UNREACHABLE));
    assert_eq!(net.failure(link).cause, Cause::PeerUnreachable);
}

fn invalidating_fails_the_endpoint_like_a_fault(net: &mut Net<impl Iface>) {
    let invalidated = Err(Error::Failed(Cause::Invalidated));
    let (link, back) = net.pair();
    net.may_fail(back);
    net.fill(link, Form::AmZcopy);
    let waiter = net.queue(link, Op::am(0));
    net.ep(link).invalidate();
    assert_eq!(net.try_post(link, Op::am(0)).map(drop), invalidated);
    assert_eq!(net.failure(link).cause, Cause::Invalidated);
    assert_eq!(net.wait(A, waiter).result, invalidated);
    net.until("every end", |net| net[A].log.ledger.is_empty());
    let mut ends = net[A].log.done.iter();
    assert!(ends.all(|done| [Ok(()), invalidated].contains(&done.result)));
}

fn invalidating_an_idle_endpoint_reports_it_once(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for _ in 0..2 {
        net.ep(link).invalidate();
        net.ep(link).invalidate();
        assert_eq!(net.failure(link).cause, Cause::Invalidated);
        net.settle();
    }
    net.call(link, Form::Cancel);
}

/// Expects `form` at `target` to fail for want of access, and to leave `window` as it was.
fn expect_denied(net: &mut Net<impl Iface>, form: Form, target: Remote, window: &Window) {
    let (link, back) = net.connect(A, B);
    net.may_fail(back);
    let tokens = [form.of(8).numbered(1).at(target), Form::AmZcopy.into()];
    let tokens = tokens.map(|op| net.post(link, op));
    assert_eq!(net.failure(link).cause, Cause::RemoteAccess);
    let denied = Err(Error::Failed(Cause::RemoteAccess));
    assert_eq!(tokens.map(|token| net.wait(A, token).result), [denied; 2]);
    net.expect_bytes(window, 0, &vec![0; window.len()]);
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}

fn a_key_without_the_right_is_refused(net: &mut Net<impl Iface>, form: Form) {
    net.pair();
    let right = match form {
        Form::PutZcopy => Access::REMOTE_WRITE,
        Form::FetchAdd => Access::REMOTE_ATOMIC,
        _ => Access::REMOTE_READ,
    };
    let window = net[B].iface.domain().window_with(8, Access::REMOTE - right);
    let window = window.unwrap();
    expect_denied(net, form, window.remote(), &window);
}

fn a_range_past_the_key_is_refused(net: &mut Net<impl Iface>, form: Form) {
    net.pair();
    let window = net.window(B, 15);
    expect_denied(net, form, window.remote().offset(8), &window);
}

fn a_dropped_window_is_refused(net: &mut Net<impl Iface>, form: Form) {
    net.pair();
    let [dropped, window] = [(); 2].map(|()| net.window(B, 8));
    let target = dropped.remote();
    drop(dropped);
    expect_denied(net, form, target, &window);
}

fn a_dropped_local_registration_fails_the_operation(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let (source, window) = (net.window(A, 100), net.window(B, 100));
    let span = source.registration().span(0, 100).unwrap();
    drop(source);
    // SAFETY: this breaks the contract on purpose, where the emulator stops it at the key.
    unsafe { net.ep(link).put_zcopy_raw(&[span], window.remote(), 0) }.unwrap();
    net[A].paused = true;
    net.until("the error", |net| {
        net[A].iface.progress(&mut ());
        net.state(link).state == EpState::Failed(Cause::LocalAccess)
    });
    let violations = net.bed.take_violations();
    assert!(matches!(
        violations[..],
        [mlx5_emu::Violation::DmaOutsideKey { .. }]
    ));
}

fn a_receiver_that_never_has_room_is_named(net: &mut Net<impl Iface>) {
    net.settings.flow.enabled = false;
    net.settings.queues.recv_queue_len = 7;
    net.settings.retry.rnr_retries = 2;
    let (link, _) = net.pair();
    net[B].paused = true;
    net.fill(link, Op::am(0));
    assert_eq!(net.failure(link).cause, Cause::ReceiverNotReady);
    net[B].paused = false;
    net.expect(B, 0..7);
}

fn a_message_longer_than_the_peers_buffers_is_rejected(net: &mut Net<impl Iface>) {
    net.add();
    net.settings.queues.segment_size = 1024;
    net.settings.queues.recv_queue_len = 3;
    net.add();
    // More often than there are receive buffers, each of which must come back.
    for _ in 0..5 {
        let (link, back) = net.connect(A, B);
        net.may_fail(back);
        net.post(link, Form::AmBcopy.of(2000));
        assert_eq!(net.failure(link).cause, Cause::RemoteRejected);
    }
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}
