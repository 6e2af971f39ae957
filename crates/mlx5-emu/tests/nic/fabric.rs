//! What can be done to a fabric and its adapters.

use std::sync::mpsc;

use mlx5_abi::*;
use mlx5_emu::host::{Context, CqOptions};
use mlx5_emu::trace::Record;
use mlx5_emu::*;

use crate::rig::*;
use crate::wqe::*;

fn add(rig: &Rig) -> Wqe {
    Wqe::add(rig.b.remote(0), 1, rig.a.local(0, 8))
}

#[test]
fn a_connection_outlives_a_short_outage_and_not_a_long_one() {
    type Outage = fn(&Fabric, bool);
    let outages: [Outage; 3] = [
        |fabric, out| {
            if out {
                fabric.partition(&[1])
            } else {
                fabric.heal()
            }
        },
        |fabric, out| fabric.nics()[0].set_port_up(!out),
        |fabric, out| fabric.nics()[1].set_port_up(!out),
    ];
    for outage in outages {
        let mut rig = Rig::new();
        let (mut sq, _peer) = rig.rc();
        for (timeouts, outcome) in [(6, None), (9, Some(Syndrome::RETRY_EXCEEDED))] {
            outage(&rig.fabric, true);
            sq.post(add(&rig));
            rig.fabric.advance(timeouts * TIMEOUT.1);
            outage(&rig.fabric, false);
            rig.fabric.advance(LONG);
            assert_eq!((rig.a.sends.outcomes(), rig.b.word(0)), (vec![outcome], 1));
        }
    }
}

#[test]
fn a_partition_spares_those_on_one_side() {
    let mut rig = Rig::on(Fabric::builder(3));
    let (mut sq, _peer) = rig.rc();
    rig.fabric.partition(&[0, 1]);
    sq.post(add(&rig));
    rig.run();
    assert_eq!(rig.a.sends.outcomes(), [None]);
}

#[test]
fn a_fatal_error_flushes_nothing_and_leaves_only_destroying() {
    let mut rig = Rig::new();
    let (mut sq, peer) = rig.rc();
    sq.post(add(&rig));
    rig.fabric.step();
    rig.a.nic().fail_fatally();
    rig.fabric.advance(LONG);
    assert_eq!(
        (rig.a.events(), rig.a.sends.drain()),
        (vec![Event::DeviceFatal], vec![])
    );
    assert_eq!(
        rig.a.context.create_cq(&CqOptions::default()).err(),
        Some(Error::Fatal)
    );
    let nic = rig.a.nic().clone();
    drop((rig, sq, peer));
    assert_eq!(nic.usage(), Usage::default());
}

#[test]
fn a_replayed_packet_is_a_duplicate() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    let (tap, packets) = mpsc::channel();
    rig.fabric.set_filter(move |_, packet| {
        tap.send(packet.to_buf()).unwrap();
        Verdict::Pass
    });
    sq.post(add(&rig));
    rig.run();
    rig.fabric.clear_filter();
    packets.iter().for_each(|packet| rig.fabric.inject(&packet));
    assert_eq!((rig.b.word(0), rig.b.nic().stats().duplicates), (1, 1));
    assert_eq!(rig.a.nic().stats().dropped(DropReason::Stale), 1);
}

#[test]
fn a_trace_has_each_wqe_and_then_its_cqe() {
    let rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    let trace = rig.a.nic().trace();
    sq.post(add(&rig));
    rig.run();
    let records: Vec<_> = trace.try_iter().collect();
    let [Record::Wqe(wqe), Record::Cqe { cqe, .. }] = &records[..] else {
        panic!("{records:?}")
    };
    assert_eq!((&wqe.bytes, cqe.qpn()), (&sq.last, sq.number()));
}

#[test]
fn queues_of_two_contexts_do_not_mix() {
    let rig = Rig::new();
    let stranger = Context::open(rig.b.nic()).unwrap();
    let refusal = stranger
        .create_qp(&rig.a.options(QpKind::Rc))
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("another context"), "{refusal}");
}

#[test]
fn impossible_settings_are_refused_with_their_numbers() {
    let lossy = Faults {
        loss: 5.0,
        ..Faults::default()
    };
    for (builder, expected) in [
        (Fabric::builder(0), "1 to 49151 adapters, not 0"),
        (Fabric::builder(384).lmc(7), "1 to 383 adapters, not 384"),
        (Fabric::builder(2).lmc(8), "at most 7, not 8"),
        (Fabric::builder(2).faults(lossy), "loss: 5.0"),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn nonces_follow_the_seed_and_outlast_a_restart() {
    let draw = |seed| {
        let fabric = Fabric::builder(1).seed(seed).build().unwrap();
        let nic = &fabric.nics()[0];
        let first = nic.nonce();
        nic.replace(|_| {}).unwrap();
        nic.wait(LONG);
        assert_eq!(nic.now(), LONG);
        [first, nic.nonce()]
    };
    assert_eq!(draw(1), draw(1));
    assert_ne!(draw(1), draw(2));
    assert_ne!(draw(1)[0], draw(1)[1]);
}

#[test]
fn only_a_process_local_fabric_has_such_a_subnet() {
    let is_marked = |fabric: Fabric| {
        let gid = fabric.nics()[0].config().port.gid(0).unwrap().gid;
        is_process_local_subnet((gid.to_bits() >> 64) as u64)
    };
    assert!(is_marked(Fabric::process_local().unwrap()));
    assert!(!is_marked(Fabric::builder(1).build().unwrap()));
}
