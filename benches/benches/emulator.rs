//! How many 8-byte messages a second one thread moves through two emulated adapters, counting the
//! library's part at both ends. The time is the thread's CPU time, so other programs matter little.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use uct::emu::Fabric;
use uct::{AmId, Device, Ep, Handler, Iface, Message, RcConfig, RcIface, Sender};

#[derive(Default)]
struct Arrivals(u64);

impl Handler for Arrivals {
    fn on_am(&mut self, _: &mut impl Sender, _: Message<'_>) {
        self.0 += 1;
    }
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn message_rate(criterion: &mut Criterion) {
    let fabric = Fabric::builder(2).build().unwrap();
    let open = |nic| RcIface::open(&Device::emulated(nic).unwrap(), &RcConfig::default()).unwrap();
    let (mut a, mut b) = (open(&fabric.nics()[0]), open(&fabric.nics()[1]));
    let (to_b, to_a) = (a.create_ep().unwrap(), b.create_ep().unwrap());
    a.connect_ep(to_b, b.address(), &b.ep_address(to_a).unwrap())
        .unwrap();
    b.connect_ep(to_a, a.address(), &a.ep_address(to_b).unwrap())
        .unwrap();
    let id = AmId::new(0).unwrap();

    let mut group = criterion.benchmark_group("emulator");
    group.throughput(Throughput::Elements(1));
    for burst in [1, 64] {
        group.bench_function(format!("am_short_8/{burst}_per_step"), |bencher| {
            bencher.iter_custom(|messages| {
                let (mut sent, mut arrivals, start) = (0, Arrivals::default(), cpu_time());
                while arrivals.0 < messages {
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
                    while a.progress(&mut ()) + b.progress(&mut arrivals) > 0 {}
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
