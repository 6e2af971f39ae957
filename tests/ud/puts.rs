//! Puts, which the receiver's CPU carries out.

use uct::{Access, Cause, Ep, Error, Iface, Remote, Sender};
use uct_tests::{A, B, Form, Op};

use crate::tap::Tap;
use crate::{net, ud};

#[test]
fn puts_are_off_by_default_and_the_keepalive_is_not() {
    let mut net = net(ud!());
    net.add();
    net.variant = ud!(put = true);
    net.add();
    let (there, back) = net.connect(A, B);
    let window = net.window(A, 8);
    let refusal = net.ep(there).put_short(&[1], window.remote());
    assert!(matches!(refusal, Err(Error::Unsupported(_))));
    net.call(back, Form::Check);

    net.ep(back).put_short(&[1], window.remote()).unwrap();
    let failure = net.failure(there);
    assert!(failure.cause == Cause::PeerAccess && failure.detail.contains("`put` setting"));
    net.failure(back);
    assert_eq!(
        window.words()[0].load(std::sync::atomic::Ordering::Relaxed),
        0
    );
    drop(window);
    net.audit();
}

#[test]
fn a_put_outside_writable_memory_changes_nothing_and_is_never_acknowledged() {
    let mut net = net(ud!(put = true));
    let _ = (net.add(), net.add());
    let domain = net[B].iface.domain().clone();
    let (window, gone) = (net.window(B, 100), net.window(B, 100).remote());
    let readable = domain.window_with(100, Access::REMOTE_READ).unwrap();
    let buf = domain.alloc(100).unwrap();
    let at = |address: u64| Remote::new(address, gone.key());
    let (inside, local) = (window.remote(), at(buf.as_ptr() as u64));
    let targets = [
        inside.offset(93),
        at(inside.addr() - 1),
        readable.remote(),
        local,
        at(0),
        at(!3),
    ];
    for (early, target) in [false, true]
        .into_iter()
        .flat_map(|early| targets.map(|t| (early, t)))
    {
        let (there, back) = net.connect(A, B);
        Tap::losing_messages(&net, early.then_some(1));
        net.post(there, Op::am(0));
        net.ep(there).put_short(&[1; 8], target).unwrap();
        net.post(there, Op::am(1));
        let flush = net.post(there, Form::Flush);
        assert_eq!(net.failure(back).cause, Cause::PeerAccess);
        assert!(net.wait(A, flush).result.is_err());
        net.failure(there);
        net.expect(B, [0]);
    }
    net.expect_bytes(&window, 0, &[0; 100]);
    net.expect_bytes(&readable, 0, &[0; 100]);
    assert!(buf.iter().all(|&byte| byte == 0));

    let (there, back) = net.connect(A, B);
    net.ep(there)
        .put_short(&[1; 19], inside.offset(81))
        .unwrap();
    net.expect_bytes(&window, 80, &[&[0][..], &[1; 19]].concat());
    drop(window);
    net.ep(there).put_short(&[1], inside).unwrap();
    assert_eq!(net.failure(back).cause, Cause::PeerAccess);
    net.failure(there);
    drop((readable, buf, domain));
    net.audit();
}

#[test]
fn puts_take_effect_in_order_whatever_order_they_arrive_in() {
    let mut net = net(ud!(put = true));
    let (there, _) = net.pair();
    let window = net.window(B, 8);
    let mut first = true;
    Tap::losing(&net, move |_| std::mem::take(&mut first));
    for value in 1..=3 {
        net.ep(there)
            .put_short(&[value; 8], window.remote())
            .unwrap();
    }
    net.flush(there);
    let mut found = [0; 8];
    window.read(0, &mut found).unwrap();
    assert_eq!((found, net[A].iface.stats().resent), ([3; 8], 1));
    assert_eq!(net[A].iface.snapshot().counters.resent, 1);
    drop(window);
    net.audit();
}
