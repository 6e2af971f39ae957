//! The lock around a subnet, and the thread that may step it.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::subnet::Subnet;
use crate::thread::{ControlLock, Pace, spawn};
use crate::{Error, Result};

/// How long after its last work the thread keeps looking without a pause.
const YIELDING: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Linux's default timer slack, by which any sleep may run over.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);

/// What the thread shares with its runner.
struct ThreadState {
    /// The only foreign code under this lock is a filter, whose panic loses packets and no more.
    subnet: ControlLock<Subnet>,
    stop: AtomicBool,
}

pub(super) struct Runner {
    state: Arc<ThreadState>,
    thread: Option<(JoinHandle<()>, Instant)>,
    process: u32,
}

impl Runner {
    pub fn new(mut subnet: Subnet, threaded: bool) -> Result<Self> {
        let started = threaded.then(Instant::now);
        subnet.started = started;
        let state = Arc::new(ThreadState {
            subnet: ControlLock::new(subnet),
            stop: AtomicBool::new(false),
        });
        let thread = started.map(|started| {
            let state = Arc::clone(&state);
            Ok((spawn(move || FailOnPanic(state).0.run(started))?, started))
        });
        let thread = thread
            .transpose()
            .map_err(|error| Error::os("starting a thread", &error))?;
        Ok(Self {
            state,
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
    pub fn lock(&self) -> MutexGuard<'_, Subnet> {
        match self.is_threaded() {
            true => self.state.subnet.lock_for_call(),
            false => self.state.subnet.lock(),
        }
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
        self.state.stop.store(true, Ordering::Relaxed);
        thread.thread().unpark();
        // The thread itself gets here if a filter held the last reference, and cannot join itself.
        if thread.thread().id() != thread::current().id() {
            drop(thread.join());
        }
    }
}

impl ThreadState {
    fn run(&self, started: Instant) {
        let mut pace = Pace::new(started, YIELDING, LONGEST_NAP);
        while !self.stop.load(Ordering::Relaxed) {
            if self.subnet.has_waiting_call() {
                thread::yield_now();
                continue;
            }
            let mut subnet = self.subnet.lock();
            subnet.pass_time(Duration::ZERO);
            let now = started + subnet.now;
            if subnet.round() {
                pace.worked(now);
            } else if pace.should_yield(now) {
                drop(subnet);
                thread::yield_now();
            } else {
                let deadline = subnet.time_to_deadline().unwrap_or(LONGEST_NAP);
                drop(subnet);
                thread::park_timeout(pace.nap(now).min(deadline));
            }
        }
    }
}

/// Tells software if the thread dies, so that it does not wait for ever.
struct FailOnPanic(Arc<ThreadState>);

impl Drop for FailOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            for node in &mut self.0.subnet.lock().nodes {
                node.nic.fail_fatally();
                node.pass_on_events();
            }
        }
    }
}
