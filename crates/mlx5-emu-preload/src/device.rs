//! The thread that runs an adapter, and the lock that it shares with control calls.
//!
//! It looks for doorbells at its [`Pace`]. Packets from other processes wake it at once.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use mlx5_emu_shm::{Bell, Session};

use crate::adapter::Adapter;
use crate::errno::Result;
use crate::pace::{Pace, SHORTEST_NAP};
use crate::process::Inside;

/// With no context open there are no doorbells, and opening one rings the bell.
const UNUSED_NAP: Duration = Duration::from_secs(3600);

pub struct Device {
    adapter: Mutex<Adapter>,
    /// Control calls that want the lock, which a busy thread would otherwise always win.
    waiting: AtomicUsize,
    needs_thread: AtomicBool,
    bell: Bell,
    lease: RawFd,
}

impl Device {
    pub fn attach(session: &'static Session, index: usize) -> io::Result<Device> {
        let link = session.attach(index)?;
        let (bell, lease) = (link.bell(), link.lease().as_raw_fd());
        Ok(Device {
            adapter: Mutex::new(Adapter::new(session, index, link)?),
            waiting: AtomicUsize::new(0),
            needs_thread: AtomicBool::new(!session.settings().manual_step),
            bell,
            lease,
        })
    }

    /// The descriptor that shows peers that this process is alive.
    pub fn lease(&self) -> RawFd {
        self.lease
    }

    /// Starts the thread, unless it is running or the application steps the NIC.
    pub fn start(&'static self) -> Result {
        if self.needs_thread.swap(false, Ordering::AcqRel) {
            let spawn = || {
                thread::Builder::new()
                    .name("mlx5-emu".into())
                    .spawn(|| self.run())
            };
            with_signals_blocked(spawn)
                .inspect_err(|_| self.needs_thread.store(true, Ordering::Release))?;
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Adapter> {
        self.adapter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a control call. As on hardware, it comes after the doorbells that were rung before it.
    pub fn control<T>(&self, call: impl FnOnce(&mut Adapter) -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let mut adapter = self.lock();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        adapter.turn();
        let result = call(&mut adapter);
        adapter.turn();
        drop(adapter);
        self.bell.ring();
        result
    }

    /// Runs one turn on the caller's thread, and says whether there was anything to do.
    pub fn step(&self) -> bool {
        self.lock().turn()
    }

    pub fn finish(&self) {
        self.control(|_| {});
        self.lock().publish_counters();
    }

    fn run(&self) {
        let _inside = Inside::enter();
        ask_for_prompt_wakeups();
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            let _ = catch_unwind(AssertUnwindSafe(|| self.lock().fail("its thread panicked")));
        }
    }

    fn serve(&self) {
        let mut pace = Pace::new(Instant::now());
        loop {
            let mut adapter = self.lock();
            let worked = adapter.turn();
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
            if self.waiting.load(Ordering::Relaxed) > 0 {
                thread::sleep(SHORTEST_NAP);
            } else if !worked && pace.should_yield(now) {
                thread::yield_now();
                pace.yielded(now, Instant::now());
            } else if !worked {
                self.bell.wait(nap);
            }
        }
    }
}

/// The application's signals must not land on our thread, which inherits the mask.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut blocked, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and outlives the calls.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // A fault in DMA belongs to the application: let its handler print the backtrace.
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGSEGV);
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), previous.as_mut_ptr());
    }
    let result = spawn();
    // SAFETY: the call above filled `previous`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), std::ptr::null_mut()) };
    result
}

/// Applications poll without yielding, so the thread often shares a CPU with one. A short time slice
/// lets it preempt on waking (Linux 6.12), and short naps need a small timer slack. Neither takes
/// privileges, and without them it is only slower.
fn ask_for_prompt_wakeups() {
    const SLICE_NS: u64 = 100_000;
    const SIZE: u32 = size_of::<libc::sched_attr>() as u32;
    // SAFETY: zeros are a valid `sched_attr`, which has the size given and outlives the calls.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1_u64);
        let mut attributes: libc::sched_attr = MaybeUninit::zeroed().assume_init();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0 {
            attributes.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
