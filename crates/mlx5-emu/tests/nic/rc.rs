//! Reliable connections, one rule at a time.

use std::time::Duration;

use mlx5_abi::cqe::op_own;
use mlx5_abi::wqe::{flags, masked_atomic_opmod};
use mlx5_abi::*;
use mlx5_emu::packet::Op;
use mlx5_emu::*;
use zerocopy::IntoBytes;

use crate::rig::*;
use crate::wqe::*;

const FLUSHED: Option<Syndrome> = Some(Syndrome::FLUSHED);

#[test]
fn a_message_is_gathered_cut_at_the_mtu_and_described_by_its_cqe() {
    let mut rig = Rig::new();
    let (mut sq, peer) = rig.rc();
    let data = pattern(1, 700);
    rig.a.store(0, &data);
    rig.b.receive(100, 700);
    let wqe = Wqe::new(Opcode::SEND_IMM)
        .inline(&data[..5])
        .with(rig.a.local(5, 400))
        .with(rig.a.local(405, 295));
    sq.post(Wqe {
        imm: 0xfeed_beef,
        ..wqe
    });
    rig.run();
    let [cqe] = rig.b.receives.drain()[..] else {
        panic!()
    };
    assert_eq!(
        (cqe.opcode(), cqe.qpn()),
        (CqeOpcode::RESP_SEND_IMM, peer.number())
    );
    assert_eq!(
        (cqe.byte_cnt.get(), cqe.imm_inval_pkey.get()),
        (700, 0xfeed_beef)
    );
    assert_eq!(rig.b.load(100, 700), data);
    assert_eq!(rig.a.nic().stats().packets_sent(), 3);
}

#[test]
fn only_signalled_wqes_complete_and_counters_wrap() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    // Three blocks each, so that WQEs straddle the end of the ring.
    let put = Wqe::new(Opcode::RDMA_WRITE)
        .with(rig.b.remote(0))
        .inline(&[9; 130]);
    for _ in 0..300 {
        (0..79).for_each(|_| _ = sq.write(put.clone().flags(0)));
        let index = sq.post(put.clone());
        rig.run();
        let counters: Vec<_> = rig
            .a
            .sends
            .drain()
            .iter()
            .map(|cqe| cqe.wqe_counter.get())
            .collect();
        assert_eq!(counters, [index]);
    }
    assert_eq!(rig.b.load(0, 130), [9; 130]);
}

#[test]
fn up_to_64_bytes_arrive_in_the_cqe_and_not_in_memory() {
    let mut rig = Rig::new();
    let scatter = |options: &mut host::QpOptions<'_>| {
        (options.inline_recv, options.inline_reply) = (true, true)
    };
    let (mut sq, _peer) = rig.rc_with(Terms::default(), scatter);
    for len in 1..=65 {
        let data = pattern(len as u64, len);
        rig.b.store(1024, &data);
        rig.b.receive(0, 128);
        sq.post(Wqe::send(&data).flags(0));
        sq.post(Wqe::read(rig.b.remote(1024), rig.a.local(0, len)));
        rig.run();
        for (memory, cq) in [
            (rig.a.load(0, len), &mut rig.a.sends),
            (rig.b.load(0, len), &mut rig.b.receives),
        ] {
            let (cqe, front) = cq.entry(cq.consumed);
            let (format, place) = match len {
                ..=32 => (op_own::INLINE_SCATTER_32, cqe.as_bytes()),
                33..=64 => (op_own::INLINE_SCATTER_64, &front[..]),
                _ => (0, &memory[..]),
            };
            assert_eq!(
                (cqe.op_own & op_own::FORMAT_MASK, &place[..len]),
                (format, &data[..])
            );
            assert!(format == 0 || memory == vec![0; len]);
            assert_eq!(cq.outcomes(), [None]);
        }
    }
}

#[test]
fn masked_atomics_keep_to_their_fields() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    let masked = |opcode, size| {
        Wqe {
            opmod: masked_atomic_opmod(size),
            ..Wqe::new(opcode)
        }
        .with(rig.b.remote(0))
    };
    let add = MaskedFetchAdd64Seg {
        add: 0x0101.into(),
        field_boundary: 0x80.into(),
    };
    let swap = MaskedCompareSwap32Seg {
        swap: 0xabcd_0000.into(),
        compare: 0x0200.into(),
        swap_mask: 0xff00_0000.into(),
        compare_mask: 0xff00.into(),
    };
    rig.b.store(0, &0x7_0000_01ff_u64.to_ne_bytes());
    sq.post(
        masked(Opcode::ATOMIC_MASKED_FA, 8)
            .with(add)
            .with(rig.a.local(0, 8)),
    );
    sq.post(
        masked(Opcode::ATOMIC_MASKED_CS, 4)
            .with(swap)
            .with(rig.a.local(8, 4)),
    );
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [None, None]);
    assert_eq!(
        (rig.a.word(0), rig.b.word(0)),
        (0x7_0000_01ff, 0x7_ab00_0200)
    );
    assert_eq!(rig.a.load(8, 4), 0x200_u32.to_be_bytes());
}

#[test]
fn a_receiver_that_is_not_ready_gets_the_message_after_its_delay() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    sq.post(Wqe::send(b"late"));
    // Code 12 asks for 640 µs, and seven retries stand for any number.
    rig.fabric.advance(Duration::from_micros(640 * 20 + 10));
    assert_eq!(rig.b.nic().stats().rnr_naks, 21);
    rig.b.receive(0, 4);
    rig.fabric.advance(Duration::from_micros(620));
    assert_eq!(rig.a.sends.outcomes(), []);
    rig.fabric.advance(Duration::from_micros(20));
    assert_eq!(
        (rig.a.sends.outcomes(), rig.b.load(0, 4)),
        (vec![None], b"late".into())
    );
}

#[test]
fn rnr_retries_run_out() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc_with(
        Terms {
            rnr_retries: 2,
            ..Terms::default()
        },
        |_| {},
    );
    sq.post(Wqe::send(b"1"));
    sq.post(Wqe::send(b"2").flags(0));
    rig.fabric.advance(LONG);
    assert_eq!(
        rig.a.sends.outcomes(),
        [Some(Syndrome::RNR_RETRY_EXCEEDED), FLUSHED]
    );
    assert_eq!(rig.b.nic().stats().rnr_naks, 3);
}

#[test]
fn silence_fails_the_oldest_wqe_after_its_retries_and_flushes_the_rest() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc_with(
        Terms {
            retries: 3,
            ..Terms::default()
        },
        |_| {},
    );
    rig.b.nic().kill();
    (0..2).for_each(|_| _ = sq.post(Wqe::send(b"x").flags(0)));
    rig.fabric.advance(4 * TIMEOUT.1 - Fabric::TICK);
    assert_eq!(rig.a.sends.outcomes(), []);
    rig.fabric.advance(Fabric::TICK);
    assert_eq!(
        rig.a.sends.outcomes(),
        [Some(Syndrome::RETRY_EXCEEDED), FLUSHED]
    );
    assert_eq!(rig.a.events(), [Event::LastWqeReached(sq.number())]);
    sq.post(Wqe::send(b"x").flags(0));
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [FLUSHED]);
}

#[test]
fn a_gap_is_repaired_at_once_and_across_the_psn_wrap() {
    let mut rig = Rig::new();
    let (mut sq, peer) = rig.rc_with(
        Terms {
            psn: MASK_24 - 1,
            ..Terms::default()
        },
        |_| {},
    );
    let data = pattern(2, 5 * 256);
    rig.a.store(0, &data);
    rig.once(Op::WriteMiddle, Verdict::Drop);
    sq.post(Wqe::write(rig.b.remote(0), rig.a.local(0, data.len())));
    rig.run();
    assert_eq!(
        (rig.a.sends.outcomes(), rig.b.load(0, data.len())),
        (vec![None], data)
    );
    assert_eq!(
        (
            rig.b.nic().stats().sequence_naks,
            rig.a.nic().stats().retransmits
        ),
        (1, 4)
    );
    assert_eq!(peer.qp.query().unwrap().next_recv_psn, 3);
}

#[test]
fn a_request_whose_answer_is_lost_does_not_run_twice() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    rig.b.store(0, &5u64.to_ne_bytes());
    (0..2).for_each(|_| rig.b.receive(64, 8));
    for (answer, wqe) in [
        (
            Op::AtomicAck,
            Wqe::add(rig.b.remote(0), 1, rig.a.local(0, 8)),
        ),
        (Op::Ack, Wqe::send(b"once")),
    ] {
        rig.once(answer, Verdict::Drop);
        sq.post(wqe);
        rig.fabric.advance(LONG);
        assert_eq!(rig.a.sends.outcomes(), [None]);
    }
    assert_eq!((rig.a.word(0), rig.b.word(0)), (5, 6));
    assert_eq!(
        (rig.b.receives.drain().len(), rig.b.nic().stats().duplicates),
        (1, 2)
    );
}

#[test]
fn a_read_resumes_at_its_missing_packet_and_sees_memory_anew() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    rig.b.store(0, &[1; 768]);
    rig.once(Op::ReadResponseMiddle, Verdict::Drop);
    sq.post(Wqe::read(rig.b.remote(0), rig.a.local(0, 768)));
    rig.fabric.step();
    rig.b.store(0, &[2; 768]);
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [None]);
    assert_eq!(rig.a.load(0, 768), [[1; 256], [2; 256], [2; 256]].concat());
}

#[test]
fn only_a_fence_holds_a_write_back_until_the_read_before_it_is_answered() {
    for (fence, sent_data) in [(0, 0), (flags::FENCE, 7)] {
        let rig = Rig::new();
        let (mut sq, _peer) = rig.rc();
        rig.b.store(0, &7u64.to_ne_bytes());
        sq.write(Wqe::read(rig.b.remote(0), rig.a.local(0, 8)));
        sq.post(Wqe::write(rig.b.remote(8), rig.a.local(0, 8)).flags(fence));
        rig.run();
        assert_eq!(rig.b.word(8), sent_data);
    }
}

#[test]
fn reads_in_flight_keep_to_both_ends_limits() {
    for (dest_reads, last) in [(2, None), (1, FLUSHED)] {
        let mut rig = Rig::new();
        let (mut sq, _peer) = rig.rc_with(
            Terms {
                reads: 2,
                dest_reads,
                ..Terms::default()
            },
            |_| {},
        );
        (0..5).for_each(|_| _ = sq.post(Wqe::read(rig.b.remote(0), rig.a.local(0, 8))));
        rig.fabric.step();
        assert_eq!(rig.a.nic().stats().packets(Op::ReadRequest), 2);
        rig.run();
        assert_eq!(rig.a.sends.outcomes()[4], last);
    }
}

#[test]
fn a_refused_request_touches_nothing_and_fails_both_ends() {
    let mut rig = Rig::new();
    rig.a.store(0, &[1; 1024]);
    let narrow = rig
        .b
        .register(1000, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
    let in_narrow = RemoteAddrSeg::new(rig.b.addr(0), narrow.value());
    let (local, long) = (rig.a.local(0, 8), rig.a.local(0, 1001));
    let access = (Syndrome::REMOTE_ACCESS, Event::QpAccessError as fn(_) -> _);
    let invalid = (
        Syndrome::REMOTE_INVALID_REQUEST,
        Event::QpRequestError as fn(_) -> _,
    );
    let cases = [
        (Access::FULL, Wqe::write(in_narrow, long), access),
        (Access::FULL, Wqe::read(in_narrow, local), access),
        (
            Access::FULL,
            Wqe::write(RemoteAddrSeg::new(rig.b.addr(0), 0xbad00), local),
            access,
        ),
        (
            Access::REMOTE_READ,
            Wqe::write(rig.b.remote(0), local),
            access,
        ),
        (Access::FULL, Wqe::add(rig.b.remote(4), 1, local), invalid),
    ];
    for (access, wqe, (syndrome, event)) in cases {
        let (mut sq, peer) = rig.rc_with(
            Terms {
                access,
                ..Terms::default()
            },
            |_| {},
        );
        sq.post(wqe);
        rig.run();
        assert_eq!(rig.a.sends.outcomes(), [Some(syndrome)]);
        assert_eq!(
            rig.b.events(),
            [event(peer.number()), Event::LastWqeReached(peer.number())]
        );
        assert_eq!(rig.b.load(0, 1024), [0; 1024]);
    }
}

#[test]
fn a_message_longer_than_its_buffer_fails_both_ends() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    rig.b.receive(0, 4);
    sq.post(Wqe::send(b"12345"));
    rig.run();
    assert_eq!(rig.b.receives.outcomes(), [Some(Syndrome::LOCAL_LENGTH)]);
    assert_eq!(
        rig.a.sends.outcomes(),
        [Some(Syndrome::REMOTE_INVALID_REQUEST)]
    );
    assert_eq!(rig.b.load(4, 1), [0]);
}

#[test]
fn a_flushed_wqe_may_have_run() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    sq.post(Wqe::add(rig.b.remote(0), 1, rig.a.local(0, 8)));
    rig.fabric.step();
    sq.qp.modify(QpState::Error, &QpChange::default()).unwrap();
    rig.run();
    assert_eq!((rig.a.sends.outcomes(), rig.b.word(0)), (vec![FLUSHED], 1));
}

#[test]
fn a_destroyed_qp_leaves_its_cqes_and_its_number_to_the_next() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    let number = sq.number();
    sq.post(Wqe::new(Opcode::NOP));
    rig.run();
    drop(sq);
    assert_eq!(rig.a.qp(&rig.a.options(QpKind::Rc)).number(), number);
    assert_eq!(rig.a.sends.drain()[0].qpn(), number);
}
