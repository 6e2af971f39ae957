//! CQs and SRQs that fail, and adapters that refuse to stop a queue. In none of these has the
//! adapter let go of the posted buffers.

use std::time::Duration;

use mlx5_emu::{NicHandle, Teardown};
use uct::{Buf, Cause, Ep, Error, Handler, Iface, MatchResult, Receive, Sender};
use uct_tests::{A, B, Form, Link, Net, Op};

uct_tests::cases! {
    a_cq_error_fails_every_endpoint_and_does_not_blame_the_device: STEPPED,
    an_srq_error_does_the_same: RELIABLE | STEPPED,
    a_tagged_receive_is_not_given_back_while_a_message_could_fill_it: TAGS | STEPPED,
    a_cancel_posts_nothing_while_only_some_queues_have_stopped: DC | TAGS | STEPPED,
    reposting_from_the_callback_never_overruns_the_receive_cq: TAGS | STEPPED,
    a_canceled_get_keeps_its_buffer_until_its_queue_has_stopped: GET | STEPPED,
    a_halted_queue_gets_no_doorbell_from_a_batch: RC | STEPPED,
    a_failed_interface_posts_nothing_while_it_is_half_stopped: RC | STEPPED,
    dropping_an_interface_that_cannot_be_stopped_leaks_its_buffers: PUT | STEPPED,
}

const QUEUE_ERROR: Error = Error::Failed(Cause::QueueError);

fn refuse_to_stop(nic: &NicHandle, refuse: bool) {
    for &call in Teardown::ALL.iter() {
        nic.fail_teardown(call, if refuse { u32::MAX } else { 0 });
    }
}

fn fail_cqs(nic: &NicHandle) {
    nic.cqs()
        .into_iter()
        .for_each(|cq| nic.fail_cq(cq).unwrap());
}

fn check_queue_error(net: &mut Net<impl Iface>, fail: fn(&NicHandle)) {
    let (busy, _) = net.pair();
    let (idle, _) = net.connect(A, B);
    net.bed.isolate(B);
    let token = net.post(busy, Form::AmZcopy);
    fail(net.bed.nic(A));
    for link in [busy, idle] {
        assert_eq!(net.failure(link).cause, Cause::QueueError);
    }
    assert_eq!(net.wait(A, token).result, Err(QUEUE_ERROR));
    assert!(net.try_connect(A, B, 0).is_err());
    // The device still works.
    net.bed.heal();
    net.restart(A, net[A].device.clone());
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}

fn a_cq_error_fails_every_endpoint_and_does_not_blame_the_device(net: &mut Net<impl Iface>) {
    check_queue_error(net, fail_cqs);
}

fn an_srq_error_does_the_same(net: &mut Net<impl Iface>) {
    check_queue_error(net, |nic| nic.fail_srq(nic.srqs()[0]).unwrap());
}

#[derive(Default)]
struct Returned(Option<(Buf, MatchResult)>);

impl Handler for Returned {
    fn on_tag_recv(&mut self, _: &mut impl Sender, receive: Receive, result: MatchResult) {
        self.0 = Some((receive.buf.unwrap(), result));
    }
}

fn a_tagged_receive_is_not_given_back_while_a_message_could_fill_it(net: &mut Net<impl Iface>) {
    net.settings.queues.tag_matching = true;
    net.allow_failures = true;
    let (link, _) = net.pair();
    let buf = net[B].iface.domain().alloc(100).unwrap();
    net[B].iface.tag_recv(7, !0, buf, 0).unwrap();
    net.settle();

    refuse_to_stop(net.bed.nic(B), true);
    net.bed.nic(B).fail_srq(net.bed.nic(B).srqs()[0]).unwrap();
    let (mut returned, end) = (Returned::default(), net.bed.now() + Duration::from_secs(3));
    net[B].paused = true;
    net.poll_often("three seconds", |net| {
        net[B].iface.progress(&mut returned);
        net.bed.now() > end
    });
    assert!(
        returned.0.is_none(),
        "the receive ended with its queues running"
    );
    let spare = net[B].iface.domain().alloc(1).unwrap();
    let refused = net[B].iface.tag_recv(8, !0, spare, 0).unwrap_err();
    assert_eq!(refused.error, QUEUE_ERROR);

    refuse_to_stop(net.bed.nic(B), false);
    net.drive(B, &mut returned, "the receive", |it| it.0.is_some());
    let (buf, result) = returned.0.unwrap();
    assert_eq!(result, Err(QUEUE_ERROR));
    net.ep(link).tag_eager_short(7, &[0xff; 100]).unwrap();
    net.failure(link);
    assert_eq!(*buf, [0; 100]);
}

fn a_cancel_posts_nothing_while_only_some_queues_have_stopped(net: &mut Net<impl Iface>) {
    net.settings.queues.tag_matching = true;
    net.allow_failures = true;
    let (_, back) = net.pair();
    let buf = net[B].iface.domain().alloc(100).unwrap();
    let receive = net[B].iface.tag_recv(7, !0, buf, 0).unwrap();
    net.settle();

    net.bed.nic(B).fail_teardown(Teardown::DestroyDct, u32::MAX);
    net.bed.nic(B).fail_srq(net.bed.nic(B).srqs()[0]).unwrap();
    net.failure(back);
    net[B].iface.cancel_tag_recv(receive);
    net.settle();
    assert_eq!(net.bed.take_violations(), []);

    refuse_to_stop(net.bed.nic(B), false);
    let mut returned = Returned::default();
    net.drive(B, &mut returned, "the receive", |it| it.0.is_some());
    assert_eq!(returned.0.unwrap().1, Err(QUEUE_ERROR));
}

/// Posts each receive again, and lets the adapter and the peer run meanwhile, as they do on hardware.
struct Reposter<'a, I> {
    net: &'a mut Net<I>,
    link: Link,
    matched: usize,
}

impl<I: Iface> Handler for Reposter<'_, I> {
    fn on_tag_recv(&mut self, tx: &mut impl Sender, receive: Receive, result: MatchResult) {
        result.unwrap();
        self.matched += 1;
        tx.tag_recv(7, !0, receive.buf.unwrap(), 0).unwrap();
        self.net.bed.fabric().run_until_idle();
        if self.matched < 20 {
            self.net.ep(self.link).tag_eager_short(7, b"next").unwrap();
            self.net.bed.fabric().run_until_idle();
        }
    }
}

fn reposting_from_the_callback_never_overruns_the_receive_cq(net: &mut Net<impl Iface>) {
    // With these sizes a CQ that has no room for reposts is a power of two, and so has no slack.
    let queues = &mut net.settings.queues;
    (
        queues.tag_matching,
        queues.tag_list_len,
        queues.recv_queue_len,
    ) = (true, 1, 58);
    net.settings.flow.enabled = false;
    let (link, _) = net.pair();
    let mut b = net.remove(B);
    let buf = b.iface.domain().alloc(8000).unwrap();
    b.iface.tag_recv(7, !0, buf, 0).unwrap();
    net.bed.fabric().run_until_idle();
    net.ep(link).tag_eager_bcopy(7, 0, |_| 8000).unwrap();
    (0..58).for_each(|number| _ = net.post(link, Op::am(number)));
    net.bed.fabric().run_until_idle();
    let mut reposter = Reposter {
        net,
        link,
        matched: 0,
    };
    for _ in 0..1000 {
        b.iface.progress(&mut reposter);
        reposter.net.round();
    }
    assert_eq!(reposter.matched, 20);
}

fn a_canceled_get_keeps_its_buffer_until_its_queue_has_stopped(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 4096);
    net.bed.isolate(B);
    let get = net.post(link, Form::GetZcopy.of(4096).at(window.remote()));
    refuse_to_stop(net.bed.nic(A), true);
    let cancel = net.post(link, Form::Cancel);
    net.run_for(Duration::from_secs(3));
    assert_eq!(net[A].log.done.len(), 0);
    refuse_to_stop(net.bed.nic(A), false);
    let start = net.bed.now();
    assert_eq!(net.wait(A, get).result, Err(Error::Failed(Cause::Canceled)));
    assert_eq!(net.wait(A, cancel).result, Ok(()));
    assert!(net.bed.now() - start < Duration::from_millis(1100));
}

fn a_halted_queue_gets_no_doorbell_from_a_batch(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.bed.nic(A).fail_teardown(Teardown::QpToError, 1);
    let node = &mut net[A];
    node.iface.batch(|tx| {
        for op in [Op::am(0), Form::Cancel.into()] {
            node.log.ledger.post(tx, link.id, op).unwrap();
        }
    });
    net.settle();
    assert_eq!(net.bed.take_violations(), []);
}

fn a_failed_interface_posts_nothing_while_it_is_half_stopped(net: &mut Net<impl Iface>) {
    let links = [net.pair().0, net.connect(A, B).0];
    net.bed.isolate(B);
    links.iter().for_each(|&link| _ = net.post(link, Op::am(0)));
    let nic = net.bed.nic(A);
    nic.fail_teardown(Teardown::QpToReset, 1);
    nic.fail_teardown(Teardown::DestroyQp, 1);
    nic.fail_srq(nic.srqs()[0]).unwrap();
    for link in links {
        assert_eq!(net.failure(link).cause, Cause::QueueError);
    }
    net.run_for(Duration::from_secs(2));
    assert_eq!(net.bed.take_violations(), []);
}

fn dropping_an_interface_that_cannot_be_stopped_leaks_its_buffers(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 64);
    net.bed.isolate(B);
    let shared = net[A].iface.domain().alloc(64).unwrap().share();
    net.ep(link)
        .put_zcopy(shared.clone(), window.remote(), 0)
        .unwrap();
    refuse_to_stop(net.bed.nic(A), true);
    drop(net.remove(A));
    assert!(
        shared.try_unshare().is_err(),
        "a buffer that the adapter still reads is writable"
    );
    refuse_to_stop(net.bed.nic(A), false);
    net.allow_leaks = true;
}
