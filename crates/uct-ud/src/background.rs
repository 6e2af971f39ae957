//! An interface that a thread keeps answering while its application is away: UCX's async progress.
//!
//! The engine is behind a lock. At each interval the thread looks whether `progress` has been called
//! since the last, and if not, does what needs no handler.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use uct_api::{EpId, Error, Handler, SetupError};

use crate::progress::{UdEngine, progress_in_background};
use crate::sender::Identity;

/// How soon the thread looks again when packets are arriving.
const BUSY_PAUSE: Duration = Duration::from_micros(100);

struct Common {
    engine: Mutex<UdEngine>,
    /// The application has called `progress` since the thread last looked.
    has_progressed: AtomicBool,
    stop: AtomicBool,
}

pub(crate) struct Background {
    common: Arc<CachePadded<Common>>,
    thread: Option<JoinHandle<()>>,
    process: u32,
    identity: Arc<Identity>,
    event_fd: OwnedFd,
    /// The endpoint last borrowed, unless it could have been closed since. It saves taking the lock.
    known_open: Option<EpId>,
}

impl Common {
    /// A handler's panic leaves the engine whole.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, UdEngine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, interval: Duration) {
        while !self.stop.load(Ordering::Acquire) {
            let away = !self.has_progressed.swap(false, Ordering::Relaxed);
            let busy = away && progress_in_background(&mut self.lock());
            thread::park_timeout(if busy { BUSY_PAUSE } else { interval });
        }
    }
}

impl Background {
    pub(crate) fn start(engine: UdEngine, interval: Duration) -> Result<Background, SetupError> {
        let identity = Arc::clone(engine.tx().identity());
        let refused = |call, source| SetupError::Driver {
            device: identity.capabilities().device.clone(),
            call,
            source,
            remedy: "raise this process's limits, or turn background_progress off",
        };
        let event_fd = engine.tx().queues().event_fd().try_clone_to_owned();
        let event_fd = event_fd.map_err(|error| refused("dup", error))?;
        let common = Arc::new(CachePadded::new(Common {
            engine: Mutex::new(engine),
            has_progressed: true.into(),
            stop: false.into(),
        }));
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
    pub(crate) fn lock(&self) -> MutexGuard<'_, UdEngine> {
        self.common.lock()
    }

    #[inline(never)]
    pub(crate) fn progress(&mut self, handler: &mut impl Handler) -> usize {
        self.forget_open();
        self.common.has_progressed.store(true, Ordering::Relaxed);
        self.lock().progress(handler)
    }

    #[inline]
    pub(crate) fn identity(&self) -> &Arc<Identity> {
        &self.identity
    }

    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }

    #[inline(always)]
    pub(crate) fn check_open(&mut self, id: EpId) -> Result<(), Error> {
        match self.known_open == Some(id) || self.look_up(id) {
            true => Ok(()),
            false => Err(Error::UnknownEndpoint(id)),
        }
    }

    #[cold]
    fn look_up(&mut self, id: EpId) -> bool {
        let is_open = self.lock().tx_mut().open_ep(id).is_ok();
        self.known_open = is_open.then_some(id);
        is_open
    }

    /// An endpoint may be about to be closed.
    #[inline]
    pub(crate) fn forget_open(&mut self) {
        self.known_open = None;
    }

    /// Ends the thread.
    pub(crate) fn stop(&mut self) {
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

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}
