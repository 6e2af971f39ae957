//! Flushes, and the end of an interface: nothing is lost in silence, and peers get what they are owed.

use std::time::Duration;

use uct::emu::Teardown;
use uct::{Cause, Error, Iface};
use uct_tests::{A, B, Form, Log, Op};

use crate::{SECOND, dial, exchange, net, ud};

#[test]
fn owed_acknowledgements_go_out_on_each_kind_of_flush_and_exit() {
    for (way, is_pair) in (0..10).map(|n| (n / 2, n % 2 == 0)) {
        let mut net = net(ud!());
        let _ = (net.add(), net.add());
        let (there, back) = match is_pair {
            true => net.connect(A, B),
            false => (dial(&mut net, A, B), dial(&mut net, B, A)),
        };
        // The second round has to notice messages that came after a flush.
        for round in 0..2 {
            net[A].paused = false;
            net.flush(there);
            net.flush_all(B);
            (0..3).for_each(|number| _ = net.post(there, Op::am(number)));
            net[A].paused = true;
            exchange(&mut net);
            assert_eq!(
                (net[B].log.messages.len(), net.state(there).in_flight),
                (3 + 3 * round, 3)
            );
        }
        match way {
            0 => net.flush(back),
            1 => net.flush_all(B),
            2 => drop(net.remove(B)),
            3 => net.remove(B).iface.shutdown(&mut (), SECOND).unwrap(),
            _ => (net.remove(B).iface.shutdown(&mut (), Duration::ZERO)).unwrap(),
        }
        net.bed.step();
        net.bed.isolate(B);
        net[A].paused = false;
        net.flush(there);
    }
}

#[test]
fn a_dropped_interface_acknowledges_no_message_that_no_handler_saw() {
    let mut net = net(ud!());
    let (there, back) = net.pair();
    net[B].paused = true;
    // This keeps B waiting for its whole grace.
    net.post(back, Op::am(0));
    let send = net.post(there, Form::AmZcopy.of(8));
    drop(net.remove(B));
    assert_eq!(
        net.wait(A, send).result,
        Err(Error::Failed(Cause::PeerUnreachable))
    );
    net.expect(A, [0]);
}

#[test]
fn a_shutdown_reports_what_a_closed_endpoint_lost() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    net.post(there, Op::am(0));
    net.close(there);
    let lost = net.remove(A).iface.shutdown(&mut (), SECOND).unwrap_err();
    assert_eq!(
        Vec::from_iter(lost.endpoints.iter().map(|lost| lost.0)),
        [there.id]
    );
}

#[test]
fn a_shutdown_stays_for_a_message_that_is_on_its_way() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    net.bed
        .set_filter(|_| mlx5_emu::Verdict::Delay(SECOND / 50));
    net.post(there, Op::am(7));
    let mut log = Log::default();
    net.remove(B).iface.shutdown(&mut log, SECOND).unwrap();
    assert_eq!(log.numbers(), [7]);
    net.flush(there);
}

#[test]
fn flush_all_fails_once_for_a_message_that_a_closed_endpoint_lost() {
    for flushes_late in [false, true] {
        let mut net = net(ud!());
        let _ = (net.add(), net.add());
        let link = dial(&mut net, A, B);
        exchange(&mut net);
        net.bed.isolate(B);
        net.post(link, Op::am(0));
        net.close(link);
        if flushes_late {
            net.run_for(2 * net.settings.patience());
        }
        let flush = net.start_flush_all(A);
        assert_eq!(
            net.wait(A, flush).result,
            Err(Error::Failed(Cause::PeerUnreachable))
        );
        net.audit();
    }
}

#[test]
fn flush_all_waits_for_the_waiters_before_it() {
    let mut net = net(ud!(window = 2));
    let _ = (net.add(), net.add());
    let link = dial(&mut net, A, B);
    (0..20).for_each(|number| _ = net.queue(link, Op::am(number)));
    net.flush_all(A);
    assert_eq!(net[B].log.numbers(), Vec::from_iter(0..20));
    net.audit();
}

#[test]
fn an_error_of_either_cq_does_not_blame_the_device() {
    for cq in 0..2 {
        let mut net = net(ud!());
        let (there, _) = net.pair();
        net.bed.nic(A).fail_cq(net.bed.nic(A).cqs()[cq]).unwrap();
        net[B].paused = true;
        let send = net.post(there, Form::AmZcopy.of(100));
        assert_eq!(net.failure(there).cause, Cause::QueueError);
        assert_eq!(
            net.wait(A, send).result,
            Err(Error::Failed(Cause::QueueError))
        );
    }
}

#[test]
fn a_buffer_stays_with_a_qp_that_cannot_be_halted_until_it_can() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    let nic = net.bed.nic(A).clone();
    let refuse = |times| {
        [Teardown::QpToReset, Teardown::QpToError].map(|call| nic.fail_teardown(call, times))
    };
    refuse(u32::MAX);
    net[B].paused = true;
    let send = net.post(there, Form::AmZcopy.of(100));
    nic.fail_cq(nic.cqs()[1]).unwrap();
    net.failure(there);
    net.run_for(SECOND);
    assert!(net[A].log.ledger.is_open(send));
    refuse(0);
    assert_eq!(
        net.wait(A, send).result,
        Err(Error::Failed(Cause::QueueError))
    );
}

#[test]
fn an_interface_whose_qp_goes_on_receiving_leaks_its_buffers() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    let pinned = net.bed.nic(B).usage().pinned;
    for call in [
        Teardown::QpToReset,
        Teardown::QpToError,
        Teardown::DestroyQp,
    ] {
        net.bed.nic(B).fail_teardown(call, u32::MAX);
    }
    let device = net.remove(B).device;
    net.post(there, Op::am(0));
    net.settle();
    assert!(net.bed.nic(B).usage().pinned > pinned / 2);
    assert_eq!(net.bed.take_violations(), []);
    drop(device);
}
