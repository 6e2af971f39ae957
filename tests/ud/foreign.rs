//! Code of the application's that panics inside the library.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use mlx5_emu::Faults;
use tracing::span::{Attributes, Id, Record};
use uct::{AmId, Ep};
use uct_tests::{A, B, Op};

use crate::tap::{AM, Tap};
use crate::{dial, net, ud};

struct Panicking;

impl tracing::Subscriber for Panicking {
    fn event(&self, _: &tracing::Event<'_>) {
        resume_unwind(Box::new(()))
    }
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        metadata.target().starts_with("uct")
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_that_always_panics_loses_nothing() {
    let mut net = net(ud!());
    let _ = (net.add(), net.add());
    let _guard = tracing::subscriber::set_default(Panicking);
    let (tap, link) = (Tap::new(&net), dial(&mut net, A, B));
    net.expect_working(link, B);
    tap.take_messages()[0]
        .forge(AM, 20_000, 1, &[])
        .deliver(&mut net);
    net.bed.fabric().set_faults(Faults {
        loss: 0.1,
        ..Faults::default()
    });
    (0..500).for_each(|number| _ = net.post(link, Op::am(number)));
    net.close(link);
    net.expect(B, 0..500);
    net.audit();
}

#[test]
fn a_pack_that_panics_sends_and_takes_nothing() {
    let mut net = net(ud!());
    let (there, _) = net.pair();
    for number in 0..100 {
        let pack = |_: &mut [u8]| resume_unwind(Box::new(()));
        let send = || net.ep(there).am_bcopy(AmId::from_low_bits(0), pack);
        assert!(catch_unwind(AssertUnwindSafe(send)).is_err());
        net.post(there, Op::am(number));
        if number % 3 == 0 {
            net.flush(there);
        }
    }
    net.expect(B, 0..100);
    net.audit();
}
