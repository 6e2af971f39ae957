//! An interface that a thread keeps answering while its application is away.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use uct_api::{EpId, Handler, SetupError};

use crate::engine::Engine;
use crate::sender::Identity;

/// How soon the thread looks again when packets are arriving.
const BUSY_PAUSE: Duration = Duration::from_micros(100);

// On cache lines of its own, as the interface is.
#[repr(align(128))]
struct Common {
    engine: Mutex<Engine>,
    /// The application has called `progress` since the thread last looked.
    attended: AtomicBool,
    stop: AtomicBool,
}

pub(crate) struct Background {
    common: Arc<Common>,
    thread: Option<JoinHandle<()>>,
    process: u32,
    pub(crate) identity: Arc<Identity>,
    pub(crate) event_fd: OwnedFd,
    /// The endpoint last borrowed, unless it could have been closed since. It saves taking the lock.
    pub(crate) known_open: Option<EpId>,
}

impl Common {
    /// A handler's panic leaves the engine whole.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, interval: Duration) {
        while !self.stop.load(Ordering::Acquire) {
            let away = !self.attended.swap(false, Ordering::Relaxed);
            let busy = away && self.lock().progress_in_background();
            thread::park_timeout(if busy { BUSY_PAUSE } else { interval });
        }
    }
}

impl Background {
    pub(crate) fn start(engine: Engine, interval: Duration) -> Result<Background, SetupError> {
        let identity = Arc::clone(&engine.tx.identity);
        let refused = |call, source| SetupError::Driver {
            device: identity.capabilities.device.clone(),
            call,
            source,
            remedy: "raise this process's limits, or turn background_progress off",
        };
        let event_fd = engine.queues.event_fd().try_clone_to_owned();
        let event_fd = event_fd.map_err(|error| refused("dup", error))?;
        let common = Arc::new(Common {
            engine: Mutex::new(engine),
            attended: true.into(),
            stop: false.into(),
        });
        let theirs = Arc::clone(&common);
        let thread = thread::Builder::new()
            .name("uct-ud".into())
            .spawn(move || theirs.run(interval))
            .map_err(|error| refused("pthread_create", error))?;
        Ok(Background {
            common,
            thread: Some(thread),
            process: std::process::id(),
            identity,
            event_fd,
            known_open: None,
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.common.lock()
    }

    #[inline(never)]
    pub(crate) fn progress(&mut self, handler: &mut impl Handler) -> usize {
        self.known_open = None;
        self.common.attended.store(true, Ordering::Relaxed);
        self.lock().progress(handler)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if self.process != std::process::id() {
            // A forked child has no such thread to wait for.
            return std::mem::forget(thread);
        }
        self.common.stop.store(true, Ordering::Release);
        thread.thread().unpark();
        if thread.join().is_err() {
            uct_support::log::error!("the background progress thread panicked");
        }
    }
}
