//! Puts, gets, atomics, fences and flushes, by the adapter and by the peer's CPU.

use uct::Transport;
use uct_lanes::{Atomic, Buffer, Cause, Error, RegionKey};

use crate::net::{ALL, Net, bytes};

#[test]
fn puts_and_gets_of_any_size_touch_their_range_alone() {
    for (transport, rails) in ALL.into_iter().flat_map(|each| [(each, 1), (each, 2)]) {
        let mut net = Net::new(2, rails, |_, config| config.transports = vec![transport]);
        let (there, _) = net.join();
        for len in [0, 1, 100, 3000, 20_001, 100_000, (2 << 20) + 1] {
            let region = net.workers[1].region(len + 6).unwrap();
            let key = RegionKey::unpack(&region.key().pack()).unwrap();
            let mut found = vec![0; len + 6];
            for copied in [true, false] {
                let (data, worker) = (bytes(len + usize::from(copied), len), &mut net.workers[0]);
                match copied {
                    true => worker.put(there, &data, &key, 3).unwrap(),
                    false => worker
                        .put_buffer(there, data.clone().into(), &key, 3, 1)
                        .unwrap(),
                }
                worker.flush(there, 2).unwrap();
                net.ok(0, 2);
                region.read(0, &mut found).unwrap();
                assert!(
                    found == [&[0; 3], &data[..], &[0; 3]].concat(),
                    "{transport}, {len} bytes"
                );
            }
            let pinned = net.workers[0].alloc(len).unwrap();
            for buffer in [pinned, Buffer::zeroed(len)] {
                net.workers[0].get(there, buffer, &key, 3, 3).unwrap();
                assert!(
                    *net.ok(0, 3) == found[3..len + 3],
                    "{transport}, {len} bytes"
                );
            }
            net.ok(0, 1);
        }
    }
}

#[test]
fn every_atomic_gives_the_same_result_on_every_transport() {
    let steps = [
        (Atomic::Add64(5), 5),
        (Atomic::Or64(0xf0 << 32), 0xf0 << 32 | 5),
        (Atomic::And64(!1), 0xf0 << 32 | 4),
        (Atomic::Xor64(6), 0xf0 << 32 | 2),
        (
            Atomic::CompareSwap64 {
                compare: 2,
                swap: 9,
            },
            0xf0 << 32 | 2,
        ),
        (Atomic::Add32(u32::MAX), 0xf0 << 32 | 1),
        (
            Atomic::CompareSwap32 {
                compare: 1,
                swap: 3,
            },
            0xf0 << 32 | 3,
        ),
        (Atomic::Swap32(8), 0xf0 << 32 | 8),
        (Atomic::Swap64(77), 77),
    ];
    for transport in ALL {
        let mut net = Net::pair(transport);
        let (there, _) = net.join();
        let (region, mut word) = (net.workers[1].region(16).unwrap(), [0; 8]);
        for (op, after) in steps {
            let before = u64::from_ne_bytes(word) & u64::MAX >> (64 - 8 * op.size());
            net.workers[0]
                .fetch_atomic(there, op, region.key(), 8, 1)
                .unwrap();
            let done = net.done(0, 1);
            region.read(8, &mut word).unwrap();
            assert_eq!(
                (done.value, u64::from_ne_bytes(word)),
                (before, after),
                "{transport} {op:?}"
            );
        }
        net.workers[0]
            .atomic(there, Atomic::Add64(1), region.key(), 8)
            .unwrap();
        net.workers[0].flush(there, 1).unwrap();
        net.ok(0, 1);
        region.read(8, &mut word).unwrap();
        assert_eq!(u64::from_ne_bytes(word), 78);
    }
}

#[test]
fn the_cpu_and_an_adapter_never_share_one_workers_atomics() {
    for cpu_atomics in [false, true] {
        let mut net = Net::new(2, 1, |n, config| match n {
            0 => config.transports = vec![Transport::Ud],
            _ => config.cpu_atomics = cpu_atomics,
        });
        let (region, there) = (net.workers[1].region(8).unwrap(), net.connect(0, 1));
        // Before wire-up it is not known to be impossible, so the flush has to tell.
        net.workers[0]
            .atomic(there, Atomic::Add64(1), region.key(), 0)
            .unwrap();
        net.workers[0].flush(there, 1).unwrap();
        assert_eq!(net.done(0, 1).result.is_ok(), cpu_atomics);
        match net.workers[0].atomic(there, Atomic::Add64(1), region.key(), 0) {
            Ok(()) => assert!(cpu_atomics),
            Err(error) => assert!(!cpu_atomics && error.to_string().contains("cpu_atomics")),
        }
        net.accepted(1);
        net.settle();
    }
}

#[test]
fn a_fence_orders_striped_puts_gets_and_messages() {
    const LEN: usize = 1 << 20;
    for (transport, rails) in [
        (Transport::Rc, 1),
        (Transport::Rc, 2),
        (Transport::Dc, 2),
        (Transport::Ud, 1),
    ] {
        let mut net = Net::new(2, rails, |_, config| config.transports = vec![transport]);
        let (there, _) = net.join();
        let region = net.workers[1].region(LEN).unwrap();
        let (worker, key) = (&mut net.workers[0], region.key());
        worker.put(there, &bytes(1, LEN), key, 0).unwrap();
        worker.fence(there).unwrap();
        worker.get(there, Buffer::zeroed(LEN), key, 0, 1).unwrap();
        worker.fence(there).unwrap();
        worker.put(there, &[0xff; 8], key, LEN - 8).unwrap();
        worker.fence(there).unwrap();
        worker.send_am(there, 0, &[]).unwrap();
        net.message(1);
        let mut found = vec![0; LEN];
        region.read(0, &mut found).unwrap();
        assert!(
            found == [&bytes(1, LEN)[..LEN - 8], &[0xff; 8]].concat(),
            "{transport}"
        );
        assert!(*net.ok(0, 1) == bytes(1, LEN), "{transport}");
    }
}

#[test]
fn a_bad_range_alignment_or_key_is_refused_at_once() {
    let mut net = Net::pair(Transport::Rc);
    let (there, _) = net.join();
    let (theirs, ours) = (
        net.workers[1].region(16).unwrap(),
        net.workers[0].region(16).unwrap(),
    );
    let worker = &mut net.workers[0];
    for offset in [9, usize::MAX] {
        let error = worker
            .put(there, &[0; 8], theirs.key(), offset)
            .unwrap_err();
        assert!(error.to_string().contains("do not fit in 16"), "{error}");
    }
    let error = worker
        .atomic(there, Atomic::Add64(1), theirs.key(), 4)
        .unwrap_err();
    assert!(error.to_string().contains("multiple of 8"), "{error}");
    assert!(matches!(
        worker.put(there, &[0], ours.key(), 0),
        Err(Error::ForeignKey)
    ));
    let packed = theirs.key().pack();
    assert!((0..packed.len()).all(|len| RegionKey::unpack(&packed[..len]).is_err()));
}

#[test]
fn the_key_of_a_dropped_region_fails_both_ends() {
    for transport in ALL {
        let mut net = Net::pair(transport);
        let (there, _) = net.join();
        let key = net.workers[1].region(8).unwrap().key().clone();
        net.workers[0]
            .get(there, Buffer::zeroed(8), &key, 0, 1)
            .unwrap();
        assert!(matches!(net.done(0, 1).result, Err(Error::Failed(_))));
        let failure = net.failure(0);
        let told = failure.detail.contains("remote key");
        assert!(
            told || failure.cause == Cause::Lane(uct::Cause::RemoteAccess),
            "{failure}"
        );
        net.failure(1);
    }
}

#[test]
fn a_peers_gets_leave_room_for_the_targets_own_operations() {
    let mut net = Net::new(2, 1, |n, config| {
        config.transports = vec![Transport::Ud];
        config.max_requests = [64, 2][n];
    });
    let (there, back) = net.join();
    let region = net.workers[1].region(1 << 20).unwrap();
    for token in 0..8 {
        let to = Buffer::zeroed(1 << 20);
        net.workers[0]
            .get(there, to, region.key(), 0, token)
            .unwrap();
    }
    net.until(|net| net.workers[1].usage().requests > 2);
    net.workers[1].flush(back, 0).unwrap();
    net.done(1, 0).result.unwrap();
    (0..8).for_each(|token| _ = net.ok(0, token));
}
