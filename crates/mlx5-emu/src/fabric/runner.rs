//! Sharing a network, and the thread that may step it.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, ptr};

use super::network::Network;
use crate::{Error, Result};

/// How long after its last work the thread keeps looking without a pause.
const EAGER: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Linux's default timer slack, by which any sleep may run over.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);

struct Shared {
    network: Mutex<Network>,
    /// Callers that want the lock, which a busy thread would otherwise never leave to them.
    waiting: AtomicUsize,
    stop: AtomicBool,
}

pub(super) struct Runner {
    shared: Arc<Shared>,
    thread: Option<(JoinHandle<()>, Instant)>,
    process: u32,
}

impl Runner {
    pub fn new(mut network: Network, threaded: bool) -> Result<Self> {
        let started = threaded.then(Instant::now);
        network.started = started;
        let shared = Arc::new(Shared {
            network: Mutex::new(network),
            waiting: AtomicUsize::new(0),
            stop: AtomicBool::new(false),
        });
        let thread = started.map(|started| Ok((spawn(Arc::clone(&shared))?, started)));
        let thread = thread
            .transpose()
            .map_err(|error| Error::os("starting a thread", &error))?;
        Ok(Self {
            shared,
            thread,
            process: std::process::id(),
        })
    }

    pub fn is_threaded(&self) -> bool {
        self.thread.is_some()
    }

    /// Whether this is a forked child's copy, which has no thread.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn now(&self) -> Duration {
        match &self.thread {
            Some((_, started)) => started.elapsed(),
            None => self.lock().now,
        }
    }

    /// Lets `duration` of the fabric's time pass.
    pub fn wait(&self, duration: Duration) {
        if !self.is_threaded() {
            return self.lock().advance(duration);
        }
        if duration >= SHORTEST_SLEEP {
            return thread::sleep(duration);
        }
        let start = Instant::now();
        thread::yield_now();
        while start.elapsed() < duration {
            thread::yield_now();
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Network> {
        if !self.is_threaded() {
            return self.shared.lock();
        }
        self.shared.waiting.fetch_add(1, Ordering::Relaxed);
        let network = self.shared.lock();
        self.shared.waiting.fetch_sub(1, Ordering::Relaxed);
        network
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let Some((thread, _)) = self.thread.take() else {
            return;
        };
        if self.is_inherited() {
            return std::mem::forget(thread);
        }
        self.shared.stop.store(true, Ordering::Relaxed);
        thread.thread().unpark();
        // A filter may have held the last reference.
        if thread.thread().id() != thread::current().id() {
            drop(thread.join());
        }
    }
}

impl Shared {
    /// The only foreign code under the lock is a filter, whose panic loses packets and no more.
    fn lock(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let mut last_work = Duration::ZERO;
        while !self.stop.load(Ordering::Relaxed) {
            if self.waiting.load(Ordering::Relaxed) > 0 {
                thread::yield_now();
                continue;
            }
            let mut network = self.lock();
            network.pass_time(Duration::ZERO);
            if network.round() {
                last_work = network.now;
                continue;
            }
            let idle = network.now - last_work;
            if idle < EAGER {
                drop(network);
                thread::yield_now();
            } else {
                let nap = network.time_to_deadline().unwrap_or(LONGEST_NAP);
                drop(network);
                thread::park_timeout(nap.min(idle / 4).min(LONGEST_NAP));
            }
        }
    }
}

/// Tells software if the thread dies, so that it does not wait for ever.
struct FailOnPanic(Arc<Shared>);

impl Drop for FailOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            for station in &mut self.0.lock().stations {
                station.nic.fail_fatally();
                station.pass_on_events();
            }
        }
    }
}

/// The thread blocks every signal, so that the program's own threads still get them all.
fn spawn(shared: Arc<Shared>) -> io::Result<JoinHandle<()>> {
    let (mut all, mut old) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are writable, and `all` is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
    }
    let builder = thread::Builder::new().name("mlx5-emu".into());
    let thread = builder.spawn(move || FailOnPanic(shared).0.run());
    // SAFETY: the first call cannot fail with these arguments, so it filled `old`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut()) };
    thread
}
