//! The queues of one interface, and what they share.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use uct_api::SetupError;

use super::adapter::{Adapter, Subject};
use super::events::Mailbox;
use super::fork::ProcessOwned;
use super::{Events, Port, lock, wake};
use crate::driver::{CqMemory, Object, QueueId, SrqMemory};

/// Creates the queues of one interface, and tells it of their events.
pub struct Queues(pub(super) Arc<Shared>);

pub(super) struct Shared {
    epoll: OwnedFd,
    pub thread_domain: ProcessOwned<Option<Object>>,
    channel: ProcessOwned<Object>,
    cqs: Mutex<Vec<Weak<CqShared>>>,
    pub mailbox: Arc<Mailbox>,
    // Dropped last, since it holds the adapter.
    pub port: Port,
}

/// A driver's queue, subscribed to its events.
pub(super) struct Queue {
    pub object: ProcessOwned<Object>,
    id: QueueId,
    pub owner: Arc<Shared>,
}

/// A completion queue. Clones share it.
#[derive(Clone)]
pub struct Cq(Arc<CqShared>);

struct CqShared {
    queue: Queue,
    memory: CqMemory,
    events: AtomicU32,
}

/// A shared receive queue. Clones share it.
#[derive(Clone)]
pub struct Srq(Arc<(Queue, SrqMemory)>);

impl Queues {
    /// With `thread_domain`, its QPs get a BlueFlame register to themselves if one is to be had.
    pub fn new(port: &Port, thread_domain: bool) -> Result<Queues, SetupError> {
        let device = port.device();
        device.adapter.call(Subject::Context, |driver| {
            let thread_domain = thread_domain
                .then(|| driver.create_thread_domain())
                .and_then(|created| {
                    created
                        .inspect_err(|refusal| {
                            tracing::debug!(?refusal, "no thread domain: using plain doorbells")
                        })
                        .ok()
                });
            let (channel, channel_fd) = driver.create_channel()?;
            let mailbox = device.adapter.router.mailbox(device.port)?;
            Ok(Queues(Arc::new(Shared {
                epoll: wake::any_of(&[channel_fd, driver.event_fd(), mailbox.flag.fd()])?,
                thread_domain: ProcessOwned::new(thread_domain),
                channel: ProcessOwned::new(channel),
                cqs: Mutex::default(),
                mailbox,
                port: port.clone(),
            })))
        })
    }

    /// The port that the queues are on.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// A CQ of at least `entries` CQEs of 64 or 128 bytes. It overruns unless the consumer index
    /// is published.
    pub fn create_cq(&self, entries: usize, cqe_size: usize) -> Result<Cq, SetupError> {
        if !matches!(cqe_size, 64 | 128) {
            return Err(SetupError::invalid_setting(
                "the CQE size",
                cqe_size,
                "64 or 128",
            ));
        }
        let entries = ring_size(
            "the completion queue's length",
            entries,
            2,
            self.port().limits().max_cqe + 1,
        )?;
        let (object, memory) = self.0.adapter().call(Subject::Cq, |driver| {
            driver.create_cq(&self.0.channel, entries, cqe_size as u32)
        })?;
        let queue = Queue::new(&self.0, object, QueueId::Cq(memory.number));
        let cq = Arc::new(CqShared {
            queue,
            memory,
            events: AtomicU32::new(0),
        });
        let mut cqs = lock(&self.0.cqs);
        cqs.retain(|cq| cq.strong_count() > 0);
        cqs.push(Arc::downgrade(&cq));
        Ok(Cq(cq))
    }

    /// A linked-list SRQ of at least `entries` WQEs, one of which is always the unposted tail.
    pub fn create_srq(&self, entries: usize) -> Result<Srq, SetupError> {
        let entries = ring_size(
            "the receive queue's length",
            entries,
            2,
            self.port().limits().max_srq_wr + 1,
        )?;
        let (object, number, memory) = self
            .0
            .adapter()
            .call(Subject::Srq, |driver| driver.create_srq(entries))?;
        Ok(Srq(Arc::new((
            Queue::new(&self.0, object, QueueId::Srq(number)),
            memory,
        ))))
    }

    /// Readable while [`drain_cq_events`](Self::drain_cq_events) or
    /// [`take_events`](Self::take_events) may have something; calling both quiets it.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.epoll.as_fd()
    }

    /// Reads and acknowledges the completion events that have arrived, and counts each in its
    /// CQ's [`events`](Cq::events). It does not block.
    pub fn drain_cq_events(&self) -> Result<(), SetupError> {
        self.0.adapter().call(Subject::Context, |driver| {
            while let Some(number) = driver.next_completion(&self.0.channel)? {
                let cqs = lock(&self.0.cqs);
                if let Some(cq) = cqs
                    .iter()
                    .filter_map(Weak::upgrade)
                    .find(|cq| cq.memory.number == number)
                {
                    cq.events.fetch_add(1, Ordering::Relaxed);
                }
            }
            Ok(())
        })
    }

    /// The asynchronous events since the last call. It does not block, and allocates only for
    /// what it returns.
    pub fn take_events(&self) -> Events {
        let adapter = self.0.adapter();
        let Ok(driver) = adapter.driver() else {
            // A forked child must not read its parent's events.
            return Events {
                fatal: true,
                ..Events::default()
            };
        };
        adapter.router.deliver(driver);
        self.0.mailbox.take()
    }
}

impl Shared {
    pub fn adapter(&self) -> &Adapter {
        &self.port.device().adapter
    }
}

impl Queue {
    pub fn new(owner: &Arc<Shared>, object: Object, id: QueueId) -> Queue {
        owner.adapter().router.subscribe(id, &owner.mailbox);
        Queue {
            object: ProcessOwned::new(object),
            id,
            owner: Arc::clone(owner),
        }
    }

    /// The driver's object, for building another queue of `owner` on it.
    fn object_for(&self, owner: &Arc<Shared>) -> Result<&Object, SetupError> {
        match Arc::ptr_eq(&self.owner, owner) {
            true => Ok(&self.object),
            false => Err(SetupError::invalid_setting(
                "a CQ or SRQ",
                "another interface's",
                "one from the same Queues",
            )),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // In a child, the router's lock may be held by a thread that was not forked.
        if !self.object.is_inherited() {
            self.owner.adapter().router.unsubscribe(self.id);
        }
    }
}

impl Cq {
    /// Where it is, for as long as a clone lives.
    pub fn memory(&self) -> CqMemory {
        self.0.memory
    }

    /// How many completion events have been read for it: the sequence number of the next arm.
    pub fn events(&self) -> u32 {
        self.0.events.load(Ordering::Relaxed)
    }

    pub(super) fn object_for(&self, owner: &Arc<Shared>) -> Result<&Object, SetupError> {
        self.0.queue.object_for(owner)
    }
}

impl Srq {
    /// Where it is, for as long as a clone lives.
    pub fn memory(&self) -> SrqMemory {
        self.0.1
    }

    pub(super) fn object_for(&self, owner: &Arc<Shared>) -> Result<&Object, SetupError> {
        self.0.0.object_for(owner)
    }
}

/// The smallest power of two that holds `wanted` and `least`, if the adapter allows it.
pub(super) fn ring_size(
    name: &'static str,
    wanted: usize,
    least: usize,
    limit: usize,
) -> Result<u32, SetupError> {
    let largest = 1 << limit.clamp(1, 1 << 24).ilog2();
    SetupError::check_setting(name, wanted, 1..=largest)?;
    Ok(wanted.max(least).next_power_of_two() as u32)
}
