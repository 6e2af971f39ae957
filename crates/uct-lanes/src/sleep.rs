//! Sleeping until a worker has something to do.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use uct::{Armed, Iface, Wake};

use crate::{EndpointId, Error, Event, Worker};

/// The key of a descriptor that only ends a sleep.
const NO_SOCKET: u64 = u64::MAX;

/// Ends a worker's sleep, from any thread.
#[derive(Clone, Debug)]
pub struct Signal(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    fd: OwnedFd,
    raised: AtomicBool,
    /// The offers of active messages that were dropped.
    declined: Mutex<Vec<(EndpointId, u64)>>,
    /// Whether there may be any, so that polling takes no lock.
    has_declined: AtomicBool,
}

impl Signal {
    pub(crate) fn new() -> io::Result<Signal> {
        let fd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Signal(Arc::new(Shared {
            fd,
            raised: false.into(),
            declined: Mutex::default(),
            has_declined: false.into(),
        })))
    }

    /// Makes the current or the next [`Worker::wait`] return, and the current or the next sleep
    /// after [`Worker::arm`] end.
    pub fn raise(&self) {
        self.0.raised.store(true, Ordering::Release);
        self.ring();
    }

    fn ring(&self) {
        // It fails only if the counter is full, and then the descriptor is readable.
        let _ = rustix::io::write(&self.0.fd, &1u64.to_ne_bytes());
    }

    /// Whether it had rung.
    fn silence(&self) -> bool {
        rustix::io::read(&self.0.fd, &mut [0; 8]).is_ok()
    }

    pub(crate) fn decline(&self, endpoint: EndpointId, request: u64) {
        let declined = self.0.declined.lock();
        declined
            .unwrap_or_else(PoisonError::into_inner)
            .push((endpoint, request));
        self.0.has_declined.store(true, Ordering::Release);
        self.ring();
    }

    pub(crate) fn take_declined(&self) -> Vec<(EndpointId, u64)> {
        let flag = &self.0.has_declined;
        if !flag.load(Ordering::Relaxed) || !flag.swap(false, Ordering::Acquire) {
            return Vec::new();
        }
        std::mem::take(
            &mut self
                .0
                .declined
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        )
    }
}

/// One descriptor for the interfaces, the signal and the sockets.
pub(crate) struct Poller {
    fd: OwnedFd,
}

impl Poller {
    pub(crate) fn new(ifaces: &[impl Iface], signal: &Signal) -> io::Result<Poller> {
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in ifaces
            .iter()
            .map(Iface::event_fd)
            .chain([signal.0.fd.as_fd()])
        {
            epoll::add(&fd, source, EventData::new_u64(NO_SOCKET), EventFlags::IN)?;
        }
        Ok(Poller { fd })
    }

    pub(crate) fn watch_socket(&self, socket: BorrowedFd<'_>, key: usize) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(
            &self.fd,
            socket,
            EventData::new_u64(key as u64),
            flags,
        )?)
    }

    pub(crate) fn forget(&self, socket: BorrowedFd<'_>) {
        // It fails only for a socket that is not watched.
        let _ = epoll::delete(&self.fd, socket);
    }

    pub(crate) fn ready_sockets(&self) -> Vec<usize> {
        let mut room = [const { MaybeUninit::uninit() }; 128];
        // An interrupted look finds nothing, and the next one makes up for it.
        let found = epoll::wait(&self.fd, &mut room, Some(&Timespec::default()));
        let events = found.map(|(events, _)| &*events).unwrap_or_default();
        let keys = events.iter().map(|event| event.data.u64());
        keys.filter(|&key| key != NO_SOCKET)
            .map(|key| key as usize)
            .collect()
    }
}

/// Sleeps until `fd` is readable, `timeout` has passed, or a signal handler has run.
pub(crate) fn sleep(fd: BorrowedFd<'_>, timeout: Option<Duration>) -> Result<(), Error> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(Error::io("wait for the worker's descriptor", error)),
    }
}

impl Worker {
    /// A descriptor that becomes readable, after [`arm`](Worker::arm), when the worker should be
    /// polled. Do not read from it.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.poller.fd.as_fd()
    }

    /// What another thread needs to end this worker's sleep.
    pub fn signal(&self) -> Signal {
        self.core.signal.clone()
    }

    /// Prepares to sleep on [`event_fd`](Worker::event_fd). Call it before each sleep, after the
    /// last operation.
    pub fn arm(&mut self) -> Result<Armed, Error> {
        let rung = self.core.signal.silence();
        let work = self.tick() + self.attend(usize::MAX);
        self.polls_until_tick = 1;
        if rung || work != 0 || !self.core.events.is_empty() || !self.core.mail.is_empty() {
            return Ok(Armed::Busy);
        }
        let mut timeout = self
            .deadline()
            .map(|at| at.saturating_sub(self.core.clock.now()));
        for iface in &mut self.ifaces {
            match iface.arm(Wake::Any)? {
                Armed::Busy => return Ok(Armed::Busy),
                Armed::Sleep { timeout: its } => timeout = timeout.into_iter().chain(its).min(),
            }
        }
        // Arming can free resources, for which no event will come.
        match self.attend(usize::MAX) {
            0 => Ok(Armed::Sleep { timeout }),
            _ => Ok(Armed::Busy),
        }
    }

    /// The next event, after sleeping for it if need be. There is none if `timeout` passes first,
    /// or the [`Signal`] is raised.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let busy = self.core.events.is_empty() && self.progress() != 0;
            if let Some(event) = self.next_event() {
                return Ok(Some(event));
            }
            let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO)
                || self.core.signal.0.raised.swap(false, Ordering::Acquire)
            {
                return Ok(None);
            }
            if !busy && let Armed::Sleep { timeout } = self.arm()? {
                sleep(self.event_fd(), timeout.into_iter().chain(left).min())?;
            }
        }
    }
}
