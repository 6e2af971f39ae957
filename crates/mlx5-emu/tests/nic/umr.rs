//! Memory windows and the other keys that UMR WQEs change, with the WQEs of libmlx5.

use mlx5_abi::umr::*;
use mlx5_abi::*;
use mlx5_emu::host::Key;
use mlx5_emu::*;

use crate::rig::*;
use crate::wqe::*;

const READ_WRITE: u8 = access::REMOTE_READ | access::REMOTE_WRITE;

fn umr(key: u32, ctrl: UmrCtrlSeg, context: MkeyContextSeg) -> Wqe {
    let wqe = Wqe::new(Opcode::UMR).with(ctrl).with(context);
    Wqe { imm: key, ..wqe }
}

fn next(key: u32) -> u32 {
    key & !0xff | (key + 1) & 0xff
}

/// Binds `key` to `to`, and gives it the next low byte. With a QP, it is a bind of type 2.
fn bind(key: u32, to: DataSeg, qp: Option<&Sq>) -> Wqe {
    let type_2 = u8::from(qp.is_some());
    let selected = mask::FREE | mask::MKEY | mask::LEN | mask::START_ADDR | mask::ACCESS;
    let ctrl = UmrCtrlSeg {
        flags: flags::INLINE | flags::TRANSLATION_OFFSET | (type_2 * flags::CHECK_FREE),
        klm_octowords: 4.into(),
        mkey_mask: (selected | (u64::from(type_2) * mask::QPN)).into(),
        ..UmrCtrlSeg::default()
    };
    let context = MkeyContextSeg {
        access_flags: READ_WRITE,
        qpn_mkey: (qp.map_or(MASK_24, Sq::number) << 8 | next(key) & 0xff).into(),
        start_addr: to.addr,
        len: u64::from(to.byte_count.get()).into(),
        ..MkeyContextSeg::default()
    };
    umr(key, ctrl, context).with(to).with([0_u8; 48])
}

fn local_invalidate(key: u32) -> Wqe {
    let ctrl = UmrCtrlSeg {
        flags: flags::INLINE | flags::TRANSLATION_OFFSET | flags::CHECK_QPN,
        mkey_mask: (mask::FREE | mask::MKEY | mask::QPN).into(),
        ..UmrCtrlSeg::default()
    };
    let context = MkeyContextSeg {
        free: MkeyContextSeg::FREE,
        qpn_mkey: (MASK_24 << 8).into(),
        ..MkeyContextSeg::default()
    };
    umr(key, ctrl, context)
}

/// The outcome of a WQE on `b`, which owns the keys.
fn at_owner(rig: &mut Rig, sq: &mut Sq, wqe: Wqe) -> Option<Syndrome> {
    sq.post(wqe);
    rig.run();
    rig.b.sends.outcomes()[0]
}

fn at_peer(rig: &mut Rig, sq: &mut Sq, wqe: Wqe) -> Option<Syndrome> {
    sq.post(wqe);
    rig.run();
    rig.a.sends.outcomes()[0]
}

fn can_write(rig: &mut Rig, sq: &mut Sq, key: u32) -> bool {
    let write = Wqe::write(RemoteAddrSeg::new(rig.b.addr(0), key), rig.a.local(0, 8));
    at_peer(rig, sq, write).is_none()
}

/// A window over `b`'s first 64 bytes, its key, and the connection that bound it.
fn bound(rig: &mut Rig, is_type_2: bool) -> (Key, u32, Sq, Sq) {
    let (peer, mut owner) = rig.rc();
    let window = rig.b.context.alloc_window(is_type_2).unwrap();
    let wqe = bind(
        window.value(),
        rig.b.local(0, 64),
        is_type_2.then_some(&owner),
    );
    assert_eq!(at_owner(rig, &mut owner, wqe), None);
    let key = next(window.value());
    (window, key, peer, owner)
}

#[track_caller]
fn expect_bad_umr(rig: &Rig, text: &str) {
    let violations = rig.violations();
    let is_it =
        matches!(&violations[..], [Violation::BadUmr { problem, .. }] if problem.contains(text));
    assert!(is_it, "{violations:?}");
}

#[test]
fn only_a_window_of_type_1_serves_other_qps() {
    for is_type_2 in [false, true] {
        let mut rig = Rig::new();
        let (window, key, mut peer, _owner) = bound(&mut rig, is_type_2);
        assert!(can_write(&mut rig, &mut peer, key));
        let (mut other, _its_end) = rig.rc();
        assert_eq!(can_write(&mut rig, &mut other, key), !is_type_2);
        assert!(!can_write(&mut rig, &mut peer, window.value()));
    }
}

#[test]
fn a_window_that_was_never_bound_allows_nothing() {
    let mut rig = Rig::new();
    let (mut peer, _owner) = rig.rc();
    let window = rig.a.context.alloc_window(false).unwrap();
    let send = Wqe::new(Opcode::SEND).with(DataSeg::new(0, 1, window.value()));
    assert_eq!(
        at_peer(&mut rig, &mut peer, send),
        Some(Syndrome::LOCAL_PROTECTION)
    );
    let fault = KeyFault::Free;
    assert!(
        matches!(rig.violations()[..], [Violation::DmaOutsideKey { fault: it, .. }] if it == fault)
    );
}

#[test]
fn a_window_of_type_2_is_bound_again_only_after_its_invalidation() {
    let mut rig = Rig::new();
    let (_window, key, mut peer, mut owner) = bound(&mut rig, true);
    assert_eq!(at_owner(&mut rig, &mut owner, local_invalidate(key)), None);
    let again = bind(key, rig.b.local(0, 64), Some(&owner));
    assert_eq!(at_owner(&mut rig, &mut owner, again.clone()), None);
    assert!(can_write(&mut rig, &mut peer, next(key)));
    assert_eq!(
        at_owner(&mut rig, &mut owner, again),
        Some(Syndrome::MW_BIND)
    );
    expect_bad_umr(&rig, "bound already");
}

#[test]
fn a_refused_umr_changes_nothing() {
    let mut rig = Rig::new();
    let (_window, key, mut peer, _owner) = bound(&mut rig, true);
    let (_type_1, loose_key, _its_peer, _its_owner) = bound(&mut rig, false);
    let foreign = host::Context::open(rig.b.nic())
        .unwrap()
        .alloc_window(false)
        .unwrap();
    let to = rig.b.local(0, 64);
    let mut long = bind(loose_key, to, None).with([0_u8; 64]);
    long.body[5] = 8;
    for (wqe, problem) in [
        (local_invalidate(key), "another QP"),
        (local_invalidate(next(loose_key)), "another low byte"),
        (bind(rig.b.key.value(), to, None), "neither"),
        (bind(foreign.value(), to, None), "protection domain"),
        (bind(0xff_ff00, to, None), "no such key"),
        (long, "no room"),
    ] {
        let (_its_end, mut other) = rig.rc();
        assert_eq!(at_owner(&mut rig, &mut other, wqe), Some(Syndrome::MW_BIND));
        expect_bad_umr(&rig, problem);
    }
    assert!(can_write(&mut rig, &mut peer, key) && can_write(&mut rig, &mut peer, loose_key));
}

#[test]
fn a_malformed_umr_fails_its_qp() {
    let mut rig = Rig::new();
    let window = rig.b.context.alloc_window(false).unwrap();
    let flaws: [fn(&mut Vec<u8>); 4] = [
        |body| body.truncate(64),
        |body| body.truncate(body.len() - 16),
        |body| body[0] &= !flags::INLINE,
        |body| body[8] = 0x80,
    ];
    for flaw in flaws {
        let mut wqe = bind(window.value(), rig.b.local(0, 64), None);
        flaw(&mut wqe.body);
        let (_peer, mut owner) = rig.rc();
        assert_eq!(
            at_owner(&mut rig, &mut owner, wqe),
            Some(Syndrome::LOCAL_QP_OP)
        );
        assert!(matches!(
            rig.violations()[..],
            [Violation::MalformedWqe { .. }]
        ));
    }
}

#[test]
fn a_window_reaches_no_further_than_its_region() {
    let mut rig = Rig::new();
    let window = rig.b.context.alloc_window(false).unwrap();
    for (len, rights, problem) in [
        (4, Access::LOCAL_WRITE, Some("outside")),
        (64, Access::empty(), Some("allows writes")),
        (64, Access::LOCAL_WRITE, None),
    ] {
        let (mut peer, mut owner) = rig.rc();
        let region = rig.b.register(len, rights);
        let wqe = bind(
            window.value(),
            DataSeg::new(rig.b.addr(0), 64, region.value()),
            None,
        );
        assert_eq!(at_owner(&mut rig, &mut owner, wqe), None);
        match problem {
            Some(problem) => expect_bad_umr(&rig, problem),
            None => {
                assert!(can_write(&mut rig, &mut peer, next(window.value())));
                region.destroy().unwrap();
            }
        }
        assert!(!can_write(&mut rig, &mut peer, next(window.value())));
    }
}

#[test]
fn a_send_invalidates_only_a_window_of_type_2() {
    for is_type_2 in [false, true] {
        let mut rig = Rig::new();
        let (_window, key, mut peer, _owner) = bound(&mut rig, is_type_2);
        rig.b.receive(4096, 1000);
        let mut send = Wqe::new(Opcode::SEND_INVAL).with(rig.a.local(0, 1000));
        send.imm = key;
        let refusal = (!is_type_2).then_some(Syndrome::REMOTE_ACCESS);
        assert_eq!(at_peer(&mut rig, &mut peer, send), refusal);
        let cqe = rig.b.receives.drain()[0];
        if is_type_2 {
            assert_eq!(cqe.opcode(), CqeOpcode::RESP_SEND_INV);
            assert_eq!((cqe.imm_inval_pkey.get(), cqe.byte_cnt.get()), (key, 1000));
            assert!(!can_write(&mut rig, &mut peer, key));
        } else {
            let (mut other, _its_end) = rig.rc();
            assert!(cqe.is_error() && can_write(&mut rig, &mut other, key));
        }
    }
}

#[test]
fn a_repeat_block_interleaves_its_entries() {
    let mut rig = Rig::new();
    let (mut peer, mut owner) = rig.rc();
    let window = rig.b.context.alloc_window(false).unwrap();
    rig.b.store(0, b"ab.cd.ef.");
    rig.b.store(64, b"1..2..3..");
    let entry = |offset, len: u16| RepeatEntrySeg {
        stride: 3.into(),
        byte_count: len.into(),
        memkey: rig.b.key.value().into(),
        va: rig.b.addr(offset).into(),
    };
    let block = RepeatBlockSeg {
        byte_count: 3.into(),
        op: RepeatBlockSeg::OP.into(),
        repeat_count: 3.into(),
        reserved: [0; 2],
        num_ent: 2.into(),
    };
    let mut wqe = bind(window.value(), DataSeg::new(0, 9, 0), None);
    wqe.body.truncate(wqe.body.len() - 64);
    let wqe = wqe
        .with(block)
        .with([entry(0, 2), entry(64, 1)])
        .with([0_u8; 16]);
    assert_eq!(at_owner(&mut rig, &mut owner, wqe), None);
    let read = Wqe::read(
        RemoteAddrSeg::new(1, next(window.value())),
        rig.a.local(0, 200),
    );
    let mut short = read.clone();
    short.body[19] = 8;
    assert_eq!(at_peer(&mut rig, &mut peer, short), None);
    assert_eq!(rig.a.load(0, 8), b"b1cd2ef3");
    assert_eq!(
        at_peer(&mut rig, &mut peer, read),
        Some(Syndrome::REMOTE_ACCESS)
    );
}
