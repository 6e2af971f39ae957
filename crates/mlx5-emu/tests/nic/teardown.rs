//! Queues in error, and calls that fail to stop a queue or to take memory back.

use mlx5_abi::{Opcode, RemoteAddrSeg, Syndrome};
use mlx5_emu::*;

use crate::rig::*;
use crate::wqe::*;

fn add(rig: &Rig) -> Wqe {
    Wqe::add(rig.b.remote(0), 1, rig.a.local(0, 8))
}

#[test]
fn a_qp_works_until_it_loses_a_cqe_to_a_failed_cq() {
    let mut rig = Rig::new();
    let (mut sq, peer) = rig.rc();
    let cqn = rig.b.receives.cq.number();
    assert!(rig.b.nic().cqs().contains(&cqn));
    rig.b.nic().fail_cq(cqn).unwrap();
    sq.post(add(&rig));
    rig.run();
    assert_eq!(
        (rig.b.word(0), rig.b.events()),
        (1, vec![Event::CqError(cqn)])
    );

    rig.b.receive(8, 8);
    sq.post(Wqe::send(b"x"));
    rig.run();
    let qpn = peer.number();
    assert_eq!(
        rig.b.events(),
        [Event::QpFatal(qpn), Event::LastWqeReached(qpn)]
    );
    assert_eq!(rig.b.receives.drain(), []);
}

#[test]
fn a_failed_srq_fails_sends_and_their_qp_but_no_dct() {
    let mut rig = Rig::new();
    let ((mut sq, peer), dct) = (rig.rc(), rig.b.dct());
    let av = rig.a.av(rig.a.path_to(&rig.b), dct.number(), KEY.into());
    let [mut first, mut second] =
        [(); 2].map(|()| rig.a.dci(DciStreams::default(), Terms::default()));
    rig.b.receive(8, 8);
    let srqn = rig.b.nic().srqs()[0];
    rig.b.nic().fail_srq(srqn).unwrap();
    sq.post(Wqe::send(b"x"));
    first.post(Wqe::send(b"x").to(av));
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [Some(Syndrome::REMOTE_OP); 2]);
    assert_eq!(
        rig.b.events(),
        [Event::SrqError(srqn), Event::QpFatal(peer.number())]
    );

    second.post(add(&rig).to(av));
    rig.run();
    assert_eq!((rig.a.sends.outcomes(), rig.b.word(0)), (vec![None], 1));
}

#[test]
fn what_cannot_be_stopped_goes_on_working() {
    let mut rig = Rig::new();
    let (mut sq, peer) = rig.rc();
    for &call in Teardown::ALL {
        rig.b.nic().fail_teardown(call, 1);
    }
    rig.b.nic().fail_teardown(Teardown::DestroyQp, u32::MAX);
    let refusals = [
        peer.qp.modify(QpState::Error, &QpChange::default()),
        peer.qp.modify(QpState::Reset, &QpChange::default()),
        peer.qp.destroy(),
        rig.b.key.destroy(),
        rig.b.dct().destroy(),
    ];
    assert_eq!(refusals, [const { Err(Error::Injected) }; 5]);
    drop(peer);
    sq.post(add(&rig));
    rig.run();
    assert_eq!((rig.a.sends.outcomes(), rig.b.word(0)), (vec![None], 1));
    assert_eq!(rig.b.key.destroy(), Ok(()));

    let (fabric, nic) = (rig.fabric.clone(), rig.b.nic().clone());
    assert!(nic.replace(|_| {}).is_err());
    drop(rig);
    sq.post(Wqe::new(Opcode::NOP));
    fabric.run_until_idle();
    assert_eq!(nic.usage().qps, 1);
    nic.replace(|_| {}).unwrap();
}

#[test]
fn memory_under_a_key_that_survives_must_be_leaked() {
    let rig = Rig::new();
    let [leaked, freed] = [(); 2].map(|()| rig.b.register(8, Access::FULL));
    let keys = rig.b.nic().usage().keys;
    leaked.leak();
    assert_eq!((rig.violations(), rig.b.nic().usage().keys), (vec![], keys));
    rig.b.nic().fail_teardown(Teardown::DestroyKey, 1);
    let (resource, number) = (Resource::Key, freed.value());
    drop(freed);
    assert_eq!(
        rig.violations(),
        [Violation::FreedInUse { resource, number }]
    );
}

#[test]
fn no_write_lands_after_a_fatal_event_or_in_freed_memory() {
    for is_freed in [false, true] {
        let delay = |_, config: &mut NicConfig| config.relaxed_write_delay = LONG;
        let rig = Rig::on(Fabric::builder(2).configure(delay));
        let (mut sq, _peer) = rig.rc();
        let key = rig.b.register(8, Access::FULL | Access::RELAXED_ORDERING);
        rig.a.store(0, &[1; 8]);
        let remote = RemoteAddrSeg::new(rig.b.addr(0), key.value());
        sq.post(Wqe::write(remote, rig.a.local(0, 8)));
        rig.run();
        assert_eq!(rig.b.word(0), 0, "the write is still on its way");
        if is_freed {
            rig.b.nic().fail_teardown(Teardown::DestroyKey, 1);
            drop(key);
            assert_eq!((rig.violations().len(), rig.b.word(0)), (1, 0));
        } else {
            rig.b.nic().fail_fatally();
            rig.b.store(0, &[0; 8]);
        }
        rig.b.key.destroy().unwrap();
        assert_eq!(rig.b.word(0), 0);
    }
}
