//! WQEs with any bytes changed. A fuzz target runs the same code.

use mlx5_emu::DciStreams;

use crate::rig::{KEY, LONG, MEMORY, Rig, Terms};
use crate::wqe::{Wqe, poke};

/// Posts a good WQE with edits of two bytes each, a place and a value. Whatever it then means, the
/// adapter must keep to the memory that its keys cover. Returns whether it ran without an error.
pub fn post_corrupted(input: &[u8]) -> bool {
    let [choice, edits @ ..] = input else {
        return false;
    };
    let mut rig = Rig::new();
    let (a, b) = (&rig.a, &rig.b);
    let wqe = match choice % 5 {
        0 => Wqe::send(&[7; 40]),
        1 => Wqe::send(&[7; 4]).with(a.local(0, 100)),
        2 => Wqe::write(b.remote(MEMORY - 600), a.local(MEMORY - 600, 600)),
        3 => Wqe::read(b.remote(0), a.local(0, 600)),
        _ => Wqe::add(b.remote(MEMORY - 8), 1, a.local(0, 8)),
    };
    let (rc, dct, (ud, mut ud_receives)) = (rig.rc(), b.dct(), b.ud());
    let (mut sq, wqe) = match choice / 5 % 3 {
        0 => (rc.0, wqe),
        1 => {
            let av = a.av(a.path_to(b), dct.number(), KEY.into());
            (a.dci(DciStreams::default(), Terms::default()), wqe.to(av))
        }
        _ => {
            let av = a.av(a.path_to(b), ud.number(), u64::from(KEY) << 32);
            (a.ud().0, wqe.to(av))
        }
    };
    ud_receives.post(b.local(0, 512));
    rig.b.receive(MEMORY - 128, 128);
    sq.write(wqe);
    for &[place, value] in edits.as_chunks().0 {
        let len = sq.last.len();
        sq.last[usize::from(place) % len] = value;
    }
    poke(sq.qp.send_queue().queue.ring, 0, &sq.last);
    sq.publish();
    sq.ring();
    rig.fabric.advance(LONG);
    rig.fabric.take_violations();
    rig.a.sends.outcomes() == [None]
}

#[test]
fn no_corruption_of_a_wqe_panics() {
    let runs = |&seed: &u64| {
        println!("seed {seed}");
        post_corrupted(&crate::rig::pattern(seed, 3 + 2 * (seed as usize % 3)))
    };
    let ran = (0..1500).filter(runs).count();
    assert!((100..1400).contains(&ran), "{ran} WQEs ran");
}
