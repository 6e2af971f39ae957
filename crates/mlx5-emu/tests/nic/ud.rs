//! Datagrams, and the addressing that they show.

use mlx5_abi::cqe::GRH_SIZE;
use mlx5_abi::*;
use mlx5_emu::packet::Op;
use mlx5_emu::*;

use crate::rig::*;
use crate::wqe::*;

const QKEY: u64 = (KEY as u64) << 32;

/// Sends `hi` from `a` to a new QP of `b`, and returns the CQEs of its arrival.
fn greet(rig: &mut Rig, path: Path, adjust: impl FnOnce(&mut AddressVector)) -> Vec<Cqe64> {
    let ((mut sq, _), (peer, mut rq)) = (rig.a.ud(), rig.b.ud());
    rq.post(rig.b.local(0, 64));
    let mut av = rig.a.av(path, peer.number(), QKEY);
    adjust(&mut av);
    sq.post(Wqe::send(b"hi").to(av));
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [None], "the sender cannot tell");
    let cqes = rig.b.receives.drain();
    assert!(cqes.iter().all(|cqe| cqe.source_qpn() == sq.number()));
    cqes
}

#[test]
fn the_payload_follows_the_room_for_a_grh() {
    let mut rig = Rig::new();
    let local = rig.a.path_to(&rig.b);
    let [cqe] = greet(&mut rig, local, |_| {})[..] else {
        panic!()
    };
    assert_eq!((cqe.byte_cnt.get(), cqe.has_grh()), (42, false));
    assert_eq!(rig.b.load(0, 42), [&[0; GRH_SIZE][..], b"hi"].concat());

    let [ours, theirs] = [&rig.a, &rig.b].map(|node| global_route(&node.nic().config().port, 0));
    let cqes = greet(
        &mut rig,
        Path {
            global: Some(theirs),
            ..local
        },
        |_| {},
    );
    assert!(cqes[0].has_grh());
    assert_eq!(
        rig.b.load(8, 32),
        [ours.dgid.octets(), theirs.dgid.octets()].concat()
    );
}

#[test]
fn a_port_answers_to_each_lid_of_its_lmc_and_no_other() {
    let mut rig = Rig::on(Fabric::builder(2).lmc(2));
    let [ours, theirs] = [&rig.a, &rig.b].map(|node| node.nic().config().port.lid);
    for bits in 0..4 {
        let path = Path {
            dlid: theirs + u16::from(bits),
            src_path_bits: 3 - bits,
            ..Path::default()
        };
        let [cqe] = greet(&mut rig, path, |_| {})[..] else {
            panic!()
        };
        assert_eq!(
            (cqe.ml_path, cqe.slid.get()),
            (bits, ours + 3 - u16::from(bits))
        );
    }
    assert_eq!(
        greet(
            &mut rig,
            Path {
                dlid: theirs + 4,
                ..Path::default()
            },
            |_| {}
        ),
        []
    );
}

#[test]
fn a_misaddressed_datagram_is_dropped_in_silence() {
    type Damage = fn(&mut AddressVector);
    let cases: [(Damage, _); 3] = [
        (|av| av.grh.rmac[5] ^= 1, DropReason::WrongMac),
        (|av| av.base.key = (1 << 32).into(), DropReason::Qkey),
        (
            |av| av.base.dqp_dct = (BaseAv::EXTENDED | 0x7777).into(),
            DropReason::NoQp,
        ),
    ];
    for (damage, reason) in cases {
        let mut rig = Rig::on(Fabric::builder(2).link(LinkLayer::Roce));
        let path = rig.a.path_to(&rig.b);
        assert_eq!(greet(&mut rig, path, |_| {}).len(), 1);
        assert_eq!(greet(&mut rig, path, damage), []);
        assert_eq!(rig.b.nic().stats().dropped(reason), 1);
    }
}

#[test]
fn partitions_must_match_and_have_a_full_member() {
    for (ours, theirs, arrivals) in [
        (0x8001, 0x0001, 1),
        (0x0001, 0x0001, 0),
        (0x8001, 0x8002, 0),
    ] {
        let pkeys = move |index: usize, config: &mut NicConfig| {
            config.port.pkeys = vec![[ours, theirs][index]]
        };
        let mut rig = Rig::on(Fabric::builder(2).configure(pkeys));
        let path = rig.a.path_to(&rig.b);
        assert_eq!(
            greet(&mut rig, path, |_| {}).len(),
            arrivals,
            "{ours:#x} {theirs:#x}"
        );
    }
}

#[test]
fn nothing_repairs_a_loss_or_hides_a_duplicate() {
    let mut rig = Rig::new();
    let path = rig.a.path_to(&rig.b);
    rig.once(Op::SendOnly, Verdict::Drop);
    assert_eq!(greet(&mut rig, path, |_| {}), []);
    assert_eq!(rig.fabric.next_timer(), None);
    rig.once(Op::SendOnly, Verdict::Duplicate);
    assert_eq!(greet(&mut rig, path, |_| {}).len(), 1);
    assert_eq!(rig.b.nic().stats().dropped(DropReason::NoReceiveWqe), 1);
}

#[test]
fn a_bad_datagram_stops_only_the_send_queue() {
    let mut rig = Rig::on(Fabric::builder(2).link(LinkLayer::Roce));
    let ((mut sq, mut rq), (mut peer, _)) = (rig.a.ud(), rig.b.ud());
    let av = rig.a.av(rig.a.path_to(&rig.b), peer.number(), QKEY);
    let back = rig.b.av(rig.b.path_to(&rig.a), sq.number(), QKEY);
    let (mut compact, mut no_source) = (av, av);
    compact.base.dqp_dct = peer.number().into();
    no_source.grh.grh_gid_fl = (7 << 20).into();
    for (wqe, expected) in [
        (
            Wqe::new(Opcode::SEND).with(rig.a.local(0, 4097)).to(av),
            "the port's MTU",
        ),
        (
            Wqe::write(rig.b.remote(0), rig.a.local(0, 8)).to(av),
            "only sends",
        ),
        (Wqe::send(b"x").to(compact), "48-byte"),
        (Wqe::send(b"x").to(no_source), "source GID"),
    ] {
        sq.post(wqe);
        sq.post(Wqe::send(b"x").to(av));
        let seen = rig.violations();
        assert!(
            seen.len() == 1 && seen[0].to_string().contains(expected),
            "{seen:?}"
        );
        assert_eq!(rig.a.sends.outcomes()[1], Some(Syndrome::FLUSHED));
        assert_eq!(sq.qp.query().unwrap().state, QpState::SendError);

        rq.post(rig.a.local(0, 64));
        peer.post(Wqe::send(b"x").to(back));
        rig.run();
        assert_eq!(rig.a.receives.outcomes(), [None]);

        sq.qp.modify(QpState::Rts, &QpChange::default()).unwrap();
        sq.post(Wqe::send(b"x").to(av));
        rig.run();
        assert_eq!(rig.a.sends.outcomes(), [None]);
    }
}
