//! Random traffic under seeded faults.

use mlx5_abi::*;
use mlx5_emu::*;

use crate::rig::*;
use crate::wqe::*;

const OPERATIONS: usize = 120;
const SLOT: usize = 4096;
const FAULTS: Faults = Faults {
    loss: 0.03,
    duplicate: 0.05,
    reorder: 0.05,
    delay: 0.02,
};

/// Runs sends, writes, reads and atomics across the PSN wrap, to a receiver that is often not
/// ready, checks that each happened once and in order, and returns the sender's counters.
fn storm(kind: QpKind, link: LinkLayer, seed: u64) -> Stats {
    println!("{kind:?} on {link:?}, seed {seed}");
    let mut rig = Rig::on(Fabric::builder(2).link(link).faults(FAULTS).seed(seed));
    let mut random = fastrand::Rng::with_seed(seed);
    let terms = Terms {
        psn: MASK_24 - random.u32(..200),
        ..Terms::default()
    };
    let (mut sq, _peer) = rig.rc_with(terms, |_| {});
    let dcts = [rig.b.dct(), rig.b.dct()];
    if kind == QpKind::Dci {
        sq = rig.a.dci(
            DciStreams {
                log_concurrent: 1,
                log_errored: 0,
            },
            terms,
        );
    }

    // Each operation has a slot at the same place on both nodes. Slot 0 has the counter.
    let (mut copies, mut messages, mut adds) = (Vec::new(), Vec::new(), Vec::new());
    for at in (1..=OPERATIONS).map(|slot| slot * SLOT) {
        let data = pattern(seed ^ at as u64, random.usize(1..=1500));
        let (local, remote) = (rig.a.local(at, data.len()), rig.b.remote(at));
        let (source, wqe) = match random.u8(..4) {
            0 => {
                messages.push((at, data.len()));
                (&rig.a, Wqe::new(Opcode::SEND).with(local))
            }
            1 => (&rig.a, Wqe::write(remote, local)),
            2 => (&rig.b, Wqe::read(remote, local)),
            _ => {
                adds.push(at);
                (&rig.a, Wqe::add(rig.b.remote(0), 1, rig.a.local(at, 8)))
            }
        };
        if adds.last() != Some(&at) {
            source.store(at, &data);
            copies.push((at, data));
        }
        let av = rig.a.av(
            rig.a.path_to(&rig.b),
            dcts[at / SLOT / 7 % 2].number(),
            KEY.into(),
        );
        sq.post(if kind == QpKind::Dci {
            wqe.to(av).stream(random.u16(..2))
        } else {
            wqe
        });
    }
    for &(at, len) in &messages {
        rig.fabric.advance(TIMEOUT.1 * random.u32(..3));
        rig.b.receive(at, len);
    }
    rig.fabric.advance(10 * LONG);

    assert_eq!(rig.a.sends.outcomes(), [None; OPERATIONS]);
    assert_eq!(rig.b.receives.outcomes(), vec![None; messages.len()]);
    for (at, data) in copies {
        assert!(
            rig.a.load(at, data.len()) == data && rig.b.load(at, data.len()) == data,
            "{at:#x}"
        );
    }
    assert!(adds.iter().map(|&at| rig.a.word(at)).eq(0..rig.b.word(0)));
    let FaultStats {
        lost,
        duplicated,
        reordered,
        delayed,
        ..
    } = rig.fabric.fault_stats();
    assert!(lost * duplicated * reordered * delayed > 0);
    rig.a.nic().stats()
}

#[test]
fn every_operation_runs_once_and_in_order() {
    for seed in 0..24 {
        for kind in [QpKind::Rc, QpKind::Dci] {
            storm(
                kind,
                [LinkLayer::InfiniBand, LinkLayer::Roce][seed as usize % 2],
                seed,
            );
        }
    }
}

#[test]
fn a_seed_decides_the_whole_run() {
    let run = |seed| storm(QpKind::Rc, LinkLayer::InfiniBand, seed);
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}
