//! Testing your own code against a bad network and a dead peer.
//!
//! The fabric moves only when it is stepped, on a virtual clock: timeouts take no real time, and a
//! seed gives the same faults on every run. Put the like of `scenario` in a `#[test]`.

use std::time::Duration;

use uct::emu::{Fabric, Faults};
use uct::{
    AmId, Cause, Device, Ep, EpId, Error, Failure, Handler, Iface, Message, RcConfig, RcIface,
    Sender,
};

const ID: AmId = AmId::new(0).unwrap();
const TICK: Duration = Duration::from_millis(10);
const MOST_TICKS: usize = 100_000;

/// Stands for the code under test.
#[derive(Default)]
struct Application {
    received: Vec<u8>,
    failure: Option<Failure>,
}

impl Handler for Application {
    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.received.extend(message.data());
    }

    fn on_error(&mut self, _: &mut impl Sender, _: EpId, failure: Failure) {
        self.failure = Some(failure);
    }
}

fn scenario(seed: u64) -> Result<(), Box<dyn std::error::Error>> {
    let faults = Faults {
        loss: 0.05,
        duplicate: 0.05,
        reorder: 0.05,
        ..Faults::default()
    };
    let fabric = Fabric::builder(2).faults(faults).seed(seed).build()?;
    let open = |nic| RcIface::open(&Device::emulated(nic)?, &RcConfig::default());
    let (mut a, mut b) = (open(&fabric.nics()[0])?, open(&fabric.nics()[1])?);
    let (ep, _) = uct::pair(&mut a, &mut b)?;
    let (mut at_a, mut at_b) = (Application::default(), Application::default());

    // Every message arrives once and in order, whatever happens to its packets.
    let mut next = 0;
    for _ in 0..MOST_TICKS {
        while next < 200 {
            match a.ep(ep)?.am_short(ID, &[next]) {
                Err(Error::NoResource) => break,
                accepted => accepted?,
            }
            next += 1;
        }
        fabric.advance(TICK);
        a.progress(&mut at_a);
        b.progress(&mut at_b);
        if at_b.received.len() >= 200 {
            break;
        }
    }
    assert_eq!(at_b.received, Vec::from_iter(0..200), "seed {seed}");

    // The peer's adapter dies, and the sender learns of it once its retries run out.
    fabric.nics()[1].kill();
    a.ep(ep)?.check(0)?;
    fabric.advance(Duration::from_secs(60));
    while a.progress(&mut at_a) > 0 {}
    let failure = at_a.failure.expect("a report of the failure");
    assert_eq!(failure.cause, Cause::PeerUnreachable, "seed {seed}");

    // The emulator also reports what an adapter would punish silently.
    assert_eq!(fabric.take_violations(), [], "seed {seed}");
    println!("seed {seed}: {:?}", fabric.fault_stats());
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    (0..5).try_for_each(scenario)
}
