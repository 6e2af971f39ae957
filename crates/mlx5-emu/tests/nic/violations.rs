//! Each violation, by the mistake that causes it.

use std::time::Duration;

use mlx5_abi::wqe::masked_atomic_opmod;
use mlx5_abi::*;
use mlx5_emu::Violation::*;
use mlx5_emu::host::{CqOptions, ThreadDomain};
use mlx5_emu::*;
use zerocopy::IntoBytes;

use crate::rig::*;
use crate::wqe::*;

fn nop() -> Wqe {
    Wqe::new(Opcode::NOP)
}

fn put(rig: &Rig) -> Wqe {
    Wqe::write(rig.b.remote(0), rig.a.local(0, 8))
}

/// A connected QP on `domain`'s register, and its peer.
fn dedicated(rig: &Rig, domain: &ThreadDomain) -> (Sq, Sq) {
    let mut options = rig.a.options(QpKind::Rc);
    options.thread_domain = Some(domain);
    let (a, b) = (rig.a.qp(&options), rig.b.qp(&rig.b.options(QpKind::Rc)));
    rig.join(&a, &b, Terms::default());
    (a, b)
}

/// A connected QP that completes to a new CQ of four entries, and its peer.
fn on_small_cq(rig: &Rig, ignore_overrun: bool) -> (Poller, Sq, Sq) {
    let options = CqOptions {
        entries: 4,
        ignore_overrun,
        ..CqOptions::default()
    };
    let cq = rig.a.context.create_cq(&options).unwrap();
    let mut options = rig.a.options(QpKind::Rc);
    options.send_cq = &cq;
    let (a, b) = (rig.a.qp(&options), rig.b.qp(&rig.b.options(QpKind::Rc)));
    rig.join(&a, &b, Terms::default());
    (Poller::new(cq), a, b)
}

fn post_nops(sq: &mut Sq, count: usize) {
    for _ in 0..count {
        sq.post(nop());
    }
}

#[test]
fn a_record_without_a_doorbell_sends_nothing() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    sq.write(put(&rig));
    sq.publish();
    assert_eq!(
        rig.violations(),
        [MissingDoorbell {
            qpn: sq.number(),
            record: 1
        }]
    );
    assert_eq!(rig.a.sends.outcomes(), []);
    sq.ring();
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [None]);
}

#[test]
fn a_doorbell_may_follow_its_record_within_the_grace() {
    let grace = Duration::from_micros(100);
    let rig = Rig::on(Fabric::builder(2).configure(move |_, config| config.doorbell_grace = grace));
    let (mut sq, _peer) = rig.rc();
    sq.write(nop());
    sq.publish();
    let after = |steps| {
        (0..steps).for_each(|_| _ = rig.fabric.step());
        rig.fabric.take_violations()
    };
    assert_eq!(after(90), []);
    assert_eq!(
        after(20),
        [MissingDoorbell {
            qpn: sq.number(),
            record: 1
        }]
    );
}

#[test]
fn an_arm_needs_its_record_and_then_its_doorbell() {
    let rig = Rig::new();
    let (cq, arm) = (&rig.a.sends, CqArm::new(0, 0, false));
    let cqn = cq.cq.number();
    cq.ring_arm(arm);
    assert_eq!(rig.violations(), [ArmBeforeRecord { cqn }]);
    cq.write_arm_record(arm);
    assert_eq!(rig.violations(), [MissingArmDoorbell { cqn }]);
}

#[test]
fn a_doorbell_on_another_page_is_stray() {
    let rig = Rig::new();
    let domain = rig.a.context.create_thread_domain().unwrap();
    let ((own, _peer), (mut shared, _other)) = (dedicated(&rig, &domain), rig.rc());
    shared.write(nop());
    poke(own.qp.send_queue().register, 0, &shared.last[..8]);
    let rung = u64::from_be_bytes(shared.last[..8].try_into().unwrap());
    assert!(matches!(rig.violations()[..], [StrayDoorbell { doorbell, .. }] if doorbell == rung));
}

#[test]
fn a_doorbell_must_not_precede_its_record() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    sq.write(nop());
    sq.ring();
    assert_eq!(
        rig.violations(),
        [DoorbellBeforeRecord {
            qpn: sq.number(),
            index: 0,
            record: 0
        }]
    );
}

#[test]
fn a_blueflame_copy_must_equal_the_ring_in_every_block() {
    for offset in [20, 70] {
        let rig = Rig::new();
        let domain = rig.a.context.create_thread_domain().unwrap();
        let (mut sq, _peer) = dedicated(&rig, &domain);
        sq.write(
            Wqe::new(Opcode::RDMA_WRITE)
                .with(rig.b.remote(0))
                .inline(&[7; 60]),
        );
        sq.publish();
        sq.last[offset] ^= 1;
        sq.blueflame(0);
        assert_eq!(
            rig.violations(),
            [BlueFlameMismatch {
                qpn: sq.number(),
                index: 0,
                offset
            }]
        );
    }
}

#[test]
fn a_shared_or_absent_register_takes_no_copy() {
    for mode in [BlueFlame::Dedicated, BlueFlame::Shared, BlueFlame::Absent] {
        let rig = Rig::on(Fabric::builder(2).blueflame(mode));
        let (mut sq, _peer) = rig.rc();
        sq.write(put(&rig));
        sq.publish();
        sq.blueflame(0);
        assert_eq!(
            rig.violations(),
            [BlueFlameForbidden {
                qpn: sq.number(),
                index: 0
            }]
        );
    }
}

#[test]
fn the_toggle_belongs_to_the_register_and_not_the_qp() {
    let rig = Rig::new();
    let domain = rig.a.context.create_thread_domain().unwrap();
    let ((mut first, _peer), (mut second, _other)) =
        (dedicated(&rig, &domain), dedicated(&rig, &domain));
    let copy = |sq: &mut Sq, buffer| {
        sq.write(put(&rig));
        sq.publish();
        sq.blueflame(buffer);
        rig.violations()
    };
    assert_eq!(copy(&mut first, 0), []);
    assert_eq!(copy(&mut second, 1), []);
    assert_eq!(
        copy(&mut first, 1),
        [BlueFlameNotToggled {
            qpn: first.number(),
            index: 1
        }]
    );
}

#[test]
fn nothing_may_be_posted_before_rts() {
    let rig = Rig::new();
    let mut sq = rig.a.qp(&rig.a.options(QpKind::Rc));
    sq.post(nop());
    assert_eq!(rig.violations(), [PostedTooEarly { qpn: sq.number() }]);
}

#[test]
fn a_send_ring_holds_its_capacity_and_no_more() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc_with(Terms::default(), |options| options.send_blocks = 4);
    post_nops(&mut sq, 4);
    assert_eq!(rig.violations(), []);
    post_nops(&mut sq, 5);
    assert_eq!(
        rig.violations(),
        [SendQueueOverrun {
            qpn: sq.number(),
            posted: 5,
            capacity: 4
        }]
    );
}

#[test]
fn a_receive_record_must_not_run_ahead_of_its_ring() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    set_record(rig.b.rq.queue, 257);
    sq.post(Wqe::send(b"x"));
    let number = rig.b.srq.number();
    assert_eq!(
        rig.violations(),
        [ReceiveQueueOverrun {
            number,
            posted: 257,
            capacity: 256
        }]
    );
}

#[test]
fn an_srq_link_must_stay_in_the_ring() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    for _ in 0..2 {
        rig.b.receive(0, 8);
        sq.post(Wqe::send(b"x"));
    }
    poke(rig.b.rq.queue.ring, 0, SrqNextSeg::new(256).as_bytes());
    assert_eq!(
        rig.violations(),
        [BrokenSrqList {
            srqn: rig.b.srq.number(),
            index: 256
        }]
    );
}

#[test]
fn an_srq_link_must_not_lead_to_a_wqe_that_is_being_filled() {
    let mut rig = Rig::new();
    let ((mut long, _peer), (mut short, _other)) = (rig.rc(), rig.rc());
    (0..2).for_each(|_| rig.b.receive(0, 1024));
    poke(rig.b.rq.queue.ring, 0, SrqNextSeg::new(0).as_bytes());
    rig.once(packet::Op::SendLast, Verdict::Drop);
    long.post(Wqe::new(Opcode::SEND).with(rig.a.local(0, 300)));
    rig.run();
    short.post(Wqe::send(b"x"));
    assert_eq!(
        rig.violations(),
        [BrokenSrqList {
            srqn: rig.b.srq.number(),
            index: 0
        }]
    );
}

#[test]
fn a_wqe_in_flight_must_not_change() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    sq.post(put(&rig));
    rig.fabric.step();
    poke(sq.qp.send_queue().queue.ring, 40, &[0xff; 8]);
    assert_eq!(
        rig.violations(),
        [WqeOverwritten {
            qpn: sq.number(),
            index: 0
        }]
    );
}

#[test]
fn a_malformed_wqe_fails_and_says_why() {
    let mut rig = Rig::new();
    let (remote, local, short) = (rig.b.remote(0), rig.a.local(0, 8), rig.a.local(0, 4));
    let huge = DataSeg::new(rig.a.addr(0), (1 << 30) + 1, rig.a.key.value());
    let masked = Wqe {
        opcode: Opcode::ATOMIC_MASKED_FA,
        opmod: masked_atomic_opmod(16),
        ..Wqe::add(remote, 1, local)
    };
    let (op, length) = (Syndrome::LOCAL_QP_OP, Syndrome::LOCAL_LENGTH);
    // A WQE, a byte of its control segment to damage, and what comes of it.
    let cases = [
        (nop(), Some(6), "another QP's number", op),
        (nop(), Some(1), "its place in the ring", op),
        (nop(), Some(7), "more than the doorbell record covers", op),
        (Wqe::new(Opcode(0x3f)), None, "lacks its opcode", op),
        (Wqe::new(Opcode::RDMA_WRITE), None, "do not fit", op),
        (
            Wqe::new(Opcode::SEND)
                .with(InlineSeg::new(13))
                .with([0u8; 12]),
            None,
            "do not fit",
            op,
        ),
        (
            Wqe::new(Opcode::RDMA_READ).with(remote).inline(b"x"),
            None,
            "inline segment",
            op,
        ),
        (masked, None, "4 or 8 bytes", op),
        (
            Wqe::add(remote, 1, short),
            None,
            "size of its operand",
            length,
        ),
        (Wqe::write(remote, huge), None, "largest message", length),
    ];
    for (wqe, damage, expected, syndrome) in cases {
        let (mut sq, _peer) = rig.rc();
        sq.write(wqe);
        if let Some(byte) = damage {
            let damaged = sq.last[byte] ^ 0x10;
            poke(sq.qp.send_queue().queue.ring, byte, &[damaged]);
        }
        sq.post(nop());
        let seen = rig.violations();
        assert!(
            matches!(seen[..], [MalformedWqe { problem, index: 0, .. }] if problem.contains(expected)),
            "{expected}: {seen:?}"
        );
        assert!(seen[0].is_reported_by_hardware());
        assert_eq!(rig.a.sends.outcomes()[0], Some(syndrome), "{expected}");
    }
}

#[test]
fn a_byte_count_of_zero_is_not_an_empty_segment() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    sq.post(Wqe::write(rig.b.remote(0), rig.a.local(0, 0)));
    assert_eq!(
        rig.violations(),
        [ZeroByteCount {
            qpn: sq.number(),
            index: 0
        }]
    );
    assert_eq!(rig.a.sends.outcomes(), [Some(Syndrome::LOCAL_LENGTH)]);
}

#[test]
fn dma_stays_inside_its_key() {
    let mut rig = Rig::new();
    let addr = rig.a.addr(0);
    let read_only = rig.a.register(8, Access::empty());
    let stranger = Node::new(rig.a.nic());
    let stale = rig.a.register(8, Access::FULL).value();
    let _reuses_the_index = rig.a.register(8, Access::FULL);
    let cases = [
        (stale, 8, KeyFault::Unknown),
        (stranger.key.value(), 8, KeyFault::WrongPd),
        (read_only.value(), 8, KeyFault::Denied(Access::LOCAL_WRITE)),
        (
            rig.a.key.value(),
            9,
            KeyFault::OutOfRange {
                iova: addr,
                len: MEMORY as u64,
            },
        ),
    ];
    for (key, len, fault) in cases {
        let (mut sq, _peer) = rig.rc();
        let addr = addr + MEMORY as u64 - 8;
        sq.post(Wqe::read(rig.b.remote(0), DataSeg::new(addr, len, key)));
        let (qpn, len) = (sq.number(), len.into());
        assert_eq!(
            rig.violations(),
            [DmaOutsideKey {
                qpn,
                key,
                addr,
                len,
                fault
            }]
        );
        assert_eq!(rig.a.sends.outcomes(), [Some(Syndrome::LOCAL_PROTECTION)]);
    }
}

#[test]
fn a_cq_whose_index_is_not_published_overruns() {
    let rig = Rig::new();
    let (mut cq, mut sq, _peer) = on_small_cq(&rig, false);
    post_nops(&mut sq, 3);
    assert_eq!(rig.violations(), []);
    assert_eq!(cq.drain().len(), 3);
    post_nops(&mut sq, 4);
    let cqn = cq.cq.number();
    assert_eq!(rig.violations(), [CqOverrun { cqn, entries: 4 }]);
    assert_eq!(
        rig.a.events(),
        [
            Event::CqError(cqn),
            Event::QpFatal(sq.number()),
            Event::LastWqeReached(sq.number())
        ]
    );
}

#[test]
fn a_cq_that_ignores_overruns_still_must_not_lose_an_entry() {
    let rig = Rig::new();
    let (cq, mut sq, _peer) = on_small_cq(&rig, true);
    // Software may have read these without saying so.
    for _ in 0..3 {
        post_nops(&mut sq, 4);
        assert_eq!(rig.violations(), []);
    }
    post_nops(&mut sq, 5);
    assert_eq!(
        rig.violations(),
        [CqeOverwritten {
            cqn: cq.cq.number(),
            entries: 4
        }]
    );
    assert_eq!(rig.a.events(), []);
}

#[test]
fn a_transition_needs_its_order_and_exactly_its_attributes() {
    let rig = Rig::new();
    let sq = rig.a.qp(&rig.a.options(QpKind::Rc));
    let port = QpChange {
        port: Some(1),
        pkey_index: Some(0),
        ..QpChange::default()
    };
    let extra = QpChange {
        access: Some(Access::FULL),
        qkey: Some(1),
        ..port
    };
    for (to, change, ending) in [
        (QpState::Rts, port, "from Reset to Rts"),
        (QpState::Init, port, "without access"),
        (QpState::Init, extra, "with qkey"),
    ] {
        let error = sq.qp.modify(to, &change).unwrap_err();
        assert!(error.to_string().ends_with(ending), "{error}");
        assert_eq!(rig.violations(), [IllegalTransition(error)]);
        assert_eq!(sq.qp.query().unwrap().state, QpState::Reset);
    }
}
