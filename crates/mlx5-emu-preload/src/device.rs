//! The thread that runs an adapter, and the lock that it shares with control calls.
//!
//! It looks for doorbells at its [`Pace`]. Packets from other processes wake it at once.

use std::io;
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use mlx5_emu::thread::{ControlLock, Pace, SHORTEST_NAP, spawn};
use mlx5_emu_shm::{Session, Waker};

use crate::adapter::Adapter;
use crate::errno::Result;
use crate::reentry::ReentryGuard;

/// How long after its last work the thread yields in place of napping.
const YIELDING: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// With no context open there are no doorbells, and opening one wakes the thread.
const UNUSED_NAP: Duration = Duration::from_secs(3600);

pub struct Device {
    adapter: ControlLock<Adapter>,
    needs_thread: AtomicBool,
    waker: Waker,
    lock_file: RawFd,
}

impl Device {
    pub fn attach(session: &'static Session, index: usize) -> io::Result<Device> {
        let link = session.attach(index)?;
        let (waker, lock_file) = (link.waker(), link.lock_file().as_raw_fd());
        Ok(Device {
            adapter: ControlLock::new(Adapter::new(session, index, link)?),
            needs_thread: AtomicBool::new(!session.settings().manual_step),
            waker,
            lock_file,
        })
    }

    /// The descriptor that shows peers that this process is alive.
    pub fn lock_file(&self) -> RawFd {
        self.lock_file
    }

    /// Starts the thread, unless it is running or the application steps the NIC.
    pub fn start(&'static self) -> Result {
        if self.needs_thread.swap(false, Ordering::AcqRel) {
            spawn(|| self.run())
                .inspect_err(|_| self.needs_thread.store(true, Ordering::Release))?;
        }
        Ok(())
    }

    /// Runs a control call. As on hardware, it comes after the doorbells that were rung before it.
    pub fn control<T>(&self, call: impl FnOnce(&mut Adapter) -> T) -> T {
        let mut adapter = self.adapter.lock_for_call();
        adapter.step();
        let result = call(&mut adapter);
        adapter.step();
        drop(adapter);
        self.waker.wake();
        result
    }

    /// Runs one step on the caller's thread, and says whether there was anything to do.
    pub fn step(&self) -> bool {
        self.adapter.lock().step()
    }

    pub fn finish(&self) {
        self.control(|_| {});
        self.adapter.lock().publish_counters();
    }

    fn run(&self) {
        let _guard = ReentryGuard::enter();
        ask_for_prompt_wakeups();
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            let _ = catch_unwind(AssertUnwindSafe(|| {
                self.adapter.lock().fail("its thread panicked")
            }));
        }
    }

    fn serve(&self) {
        let mut pace = Pace::new(Instant::now(), YIELDING, LONGEST_NAP);
        loop {
            let mut adapter = self.adapter.lock();
            let worked = adapter.step();
            let now = Instant::now();
            if worked {
                pace.worked(now);
            }
            let nap = match adapter.is_in_use() {
                true => pace.nap(now),
                false => UNUSED_NAP,
            };
            let nap = adapter
                .time_to_deadline()
                .map_or(nap, |left| left.clamp(SHORTEST_NAP, nap));
            drop(adapter);
            if self.adapter.has_waiting_call() {
                thread::sleep(SHORTEST_NAP);
            } else if !worked && pace.should_yield(now) {
                thread::yield_now();
                pace.yielded(now, Instant::now());
            } else if !worked {
                self.waker.wait(nap);
            }
        }
    }
}

/// Applications poll without yielding, so the thread often shares a CPU with one. A short time slice
/// lets it preempt on waking (Linux 6.12), and short naps need a small timer slack. Neither takes
/// privileges, and without them it is only slower.
fn ask_for_prompt_wakeups() {
    const SLICE_NS: u64 = 100_000;
    const SIZE: u32 = size_of::<libc::sched_attr>() as u32;
    _ = rustix::thread::set_current_timer_slack(NonZero::new(1));
    // SAFETY: zeros are a valid `sched_attr`, which has the size given and outlives the calls.
    unsafe {
        let mut attributes: libc::sched_attr = MaybeUninit::zeroed().assume_init();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0 {
            attributes.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
