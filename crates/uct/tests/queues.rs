//! The device layer as a transport sees it: proofs that queues have stopped, failures of shared
//! queues, and changes of the port's address.

#![cfg(feature = "emu")]

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tracing::span;
use uct::emu::{self, Fabric, LinkLayer, NicHandle, Teardown, Usage};
use uct::{Cause, Device, PortConfig, RetryConfig};
use uct_ib_mlx5::{
    AddressChange, Cq, Dct, DctSpec, LostAddress, Port, Psns, Qp, QpKind, QpSpec, QueueFailure,
    QueueOptions, Queues, Srq, TableRows,
};

const FOR_EVER: u32 = u32::MAX;

struct Rig {
    queues: Queues,
    cq: Cq,
    srq: Srq,
}

impl Rig {
    fn new(device: &Device, devx: bool) -> Rig {
        let port = Port::new(device, &PortConfig::default()).unwrap();
        let options = QueueOptions {
            devx,
            ..QueueOptions::default()
        };
        let queues = Queues::with_options(&port, options).unwrap();
        let cq = queues.create_cq(16, 64).unwrap();
        let srq = queues.create_srq_with(16, false, None).unwrap();
        Rig { queues, cq, srq }
    }

    fn try_qp(&self) -> Result<Qp, uct::SetupError> {
        self.queues.create_qp(&QpSpec {
            kind: QpKind::Rc,
            send_cq: &self.cq,
            recv_cq: &self.cq,
            srq: Some(&self.srq),
            send_blocks: 16,
            inline_recv: false,
            inline_reply: false,
        })
    }

    /// A QP that is connected to itself.
    fn qp(&self) -> Qp {
        let (qp, port) = (self.try_qp().unwrap(), self.queues.port());
        let path = port.path(port.address(), 0).unwrap();
        qp.connect_rc(&path, qp.number(), Psns::default(), &RetryConfig::default())
            .unwrap();
        qp
    }

    fn dct(&self) -> Dct {
        let spec = DctSpec {
            cq: &self.cq,
            srq: &self.srq,
            inline_recv: false,
            key: 1,
        };
        self.queues
            .create_dct(&spec, &RetryConfig::default())
            .unwrap()
    }

    fn change(&self, rows: TableRows) -> Option<AddressChange> {
        self.queues.take_events();
        self.queues.port().address_change(rows)
    }
}

/// Runs `test` on queues made by verbs, and on queues made by firmware commands.
fn on(link: LinkLayer, test: impl Fn(&NicHandle, Rig)) {
    for devx in [false, true] {
        println!("devx: {devx}");
        let fabric = Fabric::builder(1).link(link).build().unwrap();
        let nic = &fabric.nics()[0];
        test(nic, Rig::new(&Device::emulated(nic).unwrap(), devx));
        assert_eq!(fabric.take_violations(), []);
    }
}

fn on_both_back_ends(test: impl Fn(&NicHandle, Rig)) {
    on(LinkLayer::InfiniBand, test);
}

/// Whether dropping a `DmaOwned` of these queues frees its value.
fn frees(queues: &Queues) -> bool {
    let memory = Rc::new(());
    drop(queues.dma_owned(Rc::clone(&memory)));
    Rc::strong_count(&memory) == 1
}

#[test]
fn a_proof_covers_only_its_own_queue_until_that_restarts() {
    on_both_back_ends(|_, rig| {
        let (qp, neighbour) = (rig.qp(), rig.qp());
        let stopped = qp.halt().unwrap();
        assert!(stopped.covers(&qp) && qp.halt().unwrap().covers(&qp));
        assert!(!stopped.covers(&neighbour) && !stopped.covers_all(&rig.queues));
        qp.restart().unwrap();
        assert!(!stopped.covers(&qp));

        let (stopped, number) = (qp.halt().unwrap(), qp.number());
        drop(qp);
        let successor = rig.qp();
        assert_eq!(successor.number(), number);
        assert!(!stopped.covers(&successor));
    });
}

#[test]
fn halting_all_ends_these_queues_for_good_and_no_others() {
    on_both_back_ends(|nic, rig| {
        let other = Rig::new(rig.queues.port().device(), false);
        let (qp, dct, foreign) = (rig.qp(), rig.dct(), other.qp());
        let stopped = rig.queues.halt_all().unwrap();
        assert!(stopped.covers_all(&rig.queues) && stopped.covers(&qp));
        assert!(!stopped.covers_all(&other.queues) && !stopped.covers(&foreign));
        assert_eq!(nic.usage().qps, 2, "the DCT is destroyed");
        assert!(qp.restart().is_err() && rig.try_qp().is_err());

        // The DCT's handle must not take the events of the queue that has its number now.
        let successor = other.qp();
        assert_eq!(successor.number(), dct.number());
        drop(dct);
        successor.to_error().unwrap();
        assert_eq!(other.queues.take_events().last_wqe, [successor.number()]);
    });
}

#[test]
fn a_queue_that_cannot_be_stopped_gives_no_proof_and_keeps_the_memory() {
    for call in [Teardown::QpToReset, Teardown::DestroyDct] {
        on_both_back_ends(|nic, rig| {
            let (qp, _dct) = (rig.qp(), rig.dct());
            nic.fail_teardown(call, FOR_EVER);
            assert_eq!(qp.halt().is_err(), call == Teardown::QpToReset);
            let error = rig.queues.halt_all().unwrap_err().to_string();
            assert!(error.contains("may still use the memory"), "{error}");
            assert!(!frees(&rig.queues));
            nic.fail_teardown(call, 0);
            assert!(frees(&rig.queues));
        });
    }
}

#[test]
fn a_dropped_queue_that_still_runs_is_not_forgotten() {
    on_both_back_ends(|nic, rig| {
        let calls = [
            Teardown::DestroyQp,
            Teardown::QpToReset,
            Teardown::DestroyDct,
        ];
        for call in calls {
            nic.fail_teardown(call, FOR_EVER);
        }
        drop((rig.qp(), rig.dct()));
        assert!(!frees(&rig.queues));
        nic.fail_teardown(Teardown::DestroyDct, 0);
        assert!(!frees(&rig.queues));
        nic.fail_teardown(Teardown::QpToReset, 0);
        assert!(frees(&rig.queues), "a QP in RESET touches nothing");
        nic.fail_teardown(Teardown::DestroyQp, 0);
        drop(rig);
        let Usage { qps, cqs, srqs, .. } = nic.usage();
        assert_eq!((qps, cqs, srqs), (0, 0, 0));
    });
}

#[test]
fn no_ring_is_freed_under_a_queue_that_survives() {
    for &call in Teardown::ALL.iter() {
        on_both_back_ends(|nic, rig| {
            let queues = (rig.qp(), rig.dct());
            nic.fail_teardown(call, FOR_EVER);
            drop((queues, rig));
            // The emulator reads the doorbell record of each queue that is left.
            nic.wait(std::time::Duration::from_millis(1));
        });
    }
}

#[test]
fn a_dead_device_is_proof() {
    on_both_back_ends(|nic, rig| {
        let (qp, _dct) = (rig.qp(), rig.dct());
        nic.fail_fatally();
        assert!(qp.halt().unwrap().covers(&qp));
        assert!(frees(&rig.queues));
        let failure = rig.queues.take_events().failure.unwrap();
        assert_eq!(failure.cause(), Cause::DeviceLost);
    });
}

#[test]
fn a_queue_error_names_its_queue_stays_and_spares_the_device() {
    for is_cq in [true, false] {
        on_both_back_ends(|nic, rig| {
            let (cqn, srqn) = (nic.cqs()[0], nic.srqs()[0]);
            let other = Rig::new(rig.queues.port().device(), false);
            let _dct = rig.dct();
            let expected = match is_cq {
                true => nic.fail_cq(cqn).map(|()| QueueFailure::Cq(cqn)),
                false => nic.fail_srq(srqn).map(|()| QueueFailure::Srq(srqn)),
            };
            let expected = expected.unwrap();
            assert_eq!(other.queues.take_events().failure, None);
            for _ in 0..2 {
                assert_eq!(rig.queues.take_events().failure, Some(expected));
            }
            assert_eq!(expected.cause(), Cause::QueueError);
            nic.fail_teardown(Teardown::DestroyDct, FOR_EVER);
            assert!(!frees(&rig.queues), "the DCT still runs");

            nic.fail_fatally();
            let failure = rig.queues.take_events().failure;
            assert_eq!(failure, Some(QueueFailure::DeviceFatal));
        });
    }
}

#[test]
fn a_flap_changes_nothing_until_the_gid_is_back_in_another_row() {
    on(LinkLayer::Roce, |nic, rig| {
        let (port, dct, qp) = (rig.queues.port(), rig.dct(), rig.qp());
        let path = port.path(port.address(), 0).unwrap();
        let vector = port.address_vector(&path).unwrap();
        let table = nic.config().port.gids;
        nic.set_port_up(false);
        assert_eq!(rig.change(dct.rows()), None);
        nic.change_port(|port| port.gids[2..].fill(None));
        nic.set_port_up(true);
        assert_eq!(rig.change(dct.rows()), None);
        let error = port.path(port.address(), 0).unwrap_err().to_string();
        assert!(error.contains("try again"), "{error}");
        nic.change_port(|port| port.gids.clone_from(&table));
        assert_eq!(rig.change(dct.rows()), None);

        nic.change_port(|port| port.gids.swap(3, 1));
        for rows in [dct.rows(), qp.rows(), path.rows()] {
            assert_eq!(
                rig.change(rows),
                Some(AddressChange::GidMoved { from: 3, to: 1 })
            );
        }
        assert_ne!(
            port.address_vector(&path).unwrap().grh.grh_gid_fl,
            vector.grh.grh_gid_fl
        );
        let late = rig.try_qp().unwrap();
        late.connect_rc(
            &path,
            late.number(),
            Psns::default(),
            &RetryConfig::default(),
        )
        .unwrap();
        for rows in [late.rows(), rig.dct().rows(), port.rows()] {
            assert_eq!((rows.gid, rig.change(rows)), (Some(1), None));
        }
    });
}

#[test]
fn a_replaced_gid_is_a_lost_address() {
    on(LinkLayer::Roce, |nic, rig| {
        nic.change_port(|port| port.gids[3] = port.gids[1]);
        let change = rig.change(TableRows::default()).unwrap();
        assert!(
            matches!(change, AddressChange::Lost(LostAddress::Gid { .. })),
            "{change}"
        );
    });
}

#[test]
fn a_moved_pkey_is_followed_by_a_restart() {
    on_both_back_ends(|nic, rig| {
        let qp = rig.qp();
        nic.change_port(|port| port.pkeys = vec![0x8001, 0xffff]);
        assert_eq!(
            rig.change(qp.rows()),
            Some(AddressChange::PkeyMoved { from: 0, to: 1 })
        );
        qp.halt().unwrap();
        qp.restart().unwrap();
        assert_eq!(rig.change(qp.rows()), None);
    });
}

#[test]
fn a_new_lid_partition_or_lower_mtu_is_a_lost_address() {
    type Change = fn(&mut emu::Port);
    let changes: [(Change, &str); 3] = [
        (|port| port.lid = 77, "LID 1 has become 77"),
        (|port| port.pkeys = vec![0x7fff], "P_Key 0xffff"),
        (|port| port.mtu = emu::Mtu::B1024, "from 4096 to 1024"),
    ];
    for (change, phrase) in changes {
        on_both_back_ends(|nic, rig| {
            nic.set_port_up(false);
            nic.change_port(change);
            nic.set_port_up(true);
            let lost = rig.change(TableRows::default()).unwrap().to_string();
            assert!(
                lost.contains(phrase) && lost.contains("new interface"),
                "{lost}"
            );
            assert!(
                rig.try_qp()
                    .is_err_and(|error| error.to_string().contains(phrase))
            );
        });
    }
}

/// A subscriber that opens a port, which reads the adapter's events, for each event that it gets.
struct OpensPort(Device, Arc<AtomicUsize>);

impl tracing::Subscriber for OpensPort {
    fn event(&self, _: &tracing::Event<'_>) {
        Port::new(&self.0, &PortConfig::default()).unwrap();
        self.1.fetch_add(1, Ordering::Relaxed);
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_subscriber_may_call_back_into_the_device() {
    // Of a single subscriber, `tracing` asks only on the thread that first reaches a call site.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    on_both_back_ends(|_, rig| {
        let (qp, calls) = (rig.qp(), Arc::new(AtomicUsize::new(0)));
        qp.to_error().unwrap();
        let subscriber = OpensPort(rig.queues.port().device().clone(), Arc::clone(&calls));
        let events = tracing::subscriber::with_default(subscriber, || rig.queues.take_events());
        assert_eq!(events.last_wqe, [qp.number()]);
        assert_ne!(calls.load(Ordering::Relaxed), 0);
    });
}
