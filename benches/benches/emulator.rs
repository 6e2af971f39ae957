//! How many 8-byte messages a second one thread moves through two emulated adapters, counting the
//! library's part at both ends. The time is the thread's CPU time, so other programs matter little.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use rustix::time::{ClockId, clock_gettime};
use uct::emu::Fabric;
use uct::{AmId, Device, Ep, FnHandler, Iface, RcConfig, RcIface, Sender};

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

fn message_rate(criterion: &mut Criterion) {
    let fabric = Fabric::builder(2).build().unwrap();
    let open = |nic| RcIface::open(&Device::emulated(nic).unwrap(), &RcConfig::default()).unwrap();
    let (mut a, mut b) = (open(&fabric.nics()[0]), open(&fabric.nics()[1]));
    let (to_b, _) = uct::pair(&mut a, &mut b).unwrap();
    let id = AmId::new(0).unwrap();

    let mut group = criterion.benchmark_group("emulator");
    group.throughput(Throughput::Elements(1));
    for burst in [1, 64] {
        group.bench_function(format!("am_short_8/{burst}_per_step"), |bencher| {
            bencher.iter_custom(|messages| {
                let (mut sent, mut arrivals, start) = (0, 0, cpu_time());
                while arrivals < messages {
                    let end = messages.min(sent + burst);
                    while sent < end
                        && a.ep(to_b)
                            .unwrap()
                            .am_short(id, &sent.to_ne_bytes())
                            .is_ok()
                    {
                        sent += 1;
                    }
                    fabric.step();
                    let mut count = FnHandler::new().on_am(|_| arrivals += 1);
                    while a.progress(&mut ()) + count.progress(&mut b).unwrap() > 0 {}
                }
                cpu_time() - start
            });
        });
    }
    group.finish();
    assert_eq!(fabric.take_violations(), []);
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    message_rate(&mut criterion);
    criterion.final_summary();
}
