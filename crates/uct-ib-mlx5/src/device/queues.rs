//! The queues of one interface, and what they share.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use uct_api::SetupError;

use super::adapter::{Adapter, Subject};
use super::events::Mailbox;
use super::fork::ProcessOwned;
use super::{Events, Port, lock, wake};
use crate::driver::devx::{Devx, Notice, Options, TagRequest};
use crate::driver::{self, CqMemory, Driver, Object, QueueId, SrqMemory};
use crate::reliable::QueueConfig;

/// Creates the queues of one interface, and tells it of their events.
pub struct Queues(pub(super) Arc<Shared>);

pub(super) struct Shared {
    epoll: OwnedFd,
    pub maker: ProcessOwned<Maker>,
    cqs: Mutex<Vec<Weak<CqShared>>>,
    pub mailbox: Arc<Mailbox>,
    // Dropped last, since it holds the adapter.
    pub port: Port,
}

/// What makes the queues, with what they share there.
pub(super) enum Maker {
    Verbs {
        thread_domain: Option<Object>,
        channel: Object,
    },
    Devx(Devx),
}

/// Memory on the adapter.
pub struct DeviceMemory {
    /// Where the host writes it, in whole words, for as long as this lives.
    pub start: NonNull<u64>,
    /// The key in which its first byte has address 0.
    pub key: u32,
    // Dropped before the adapter.
    _memory: ProcessOwned<Object>,
    _port: Port,
}

// SAFETY: it only carries an address; whoever dereferences that answers for it.
unsafe impl Send for DeviceMemory {}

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
pub struct Srq(Arc<(Queue, SrqMemory, Option<Cq>)>);

/// The list of tagged receives in front of an SRQ.
#[derive(Clone, Copy)]
pub struct TagSpec<'a> {
    /// Where everything on the SRQ completes.
    pub cq: &'a Cq,
    /// How many the list holds.
    pub receives: usize,
    /// Whether the SRQ is for a DCT.
    pub is_dc: bool,
    /// Whether each packet takes a buffer of the port's MTU.
    pub multi_packet: bool,
}

impl Queues {
    /// Queues made through verbs. With `thread_domain`, its QPs get a BlueFlame register to
    /// themselves if one is to be had.
    pub fn new(port: &Port, thread_domain: bool) -> Result<Queues, SetupError> {
        Self::open(port, thread_domain, None)
    }

    /// Queues for RC or DC. Firmware commands make them if their settings or the port's need that.
    pub fn reliable(port: &Port, config: &QueueConfig) -> Result<Queues, SetupError> {
        let devx = config.needs_devx(port)?;
        let (mut options, needed) = port.devx_options()?;
        options.dma_engine = config.dma_engine;
        let offloads = port.limits().offloads;
        // As in UCX, a cyclic queue does not leave it to the administrator to keep sends in order.
        if config.cyclic_srq && offloads.out_of_order_sends && offloads.forced_ordering {
            options.out_of_order.get_or_insert(true);
        }
        Self::open(
            port,
            config.thread_domain,
            (devx || needed).then_some(options),
        )
    }

    fn open(port: &Port, thread_domain: bool, devx: Option<Options>) -> Result<Queues, SetupError> {
        let device = port.device();
        device.adapter.call(Subject::Context, |driver| {
            let (maker, channel_fd) = match devx {
                Some(options) => {
                    let devx = Devx::new(driver, options, thread_domain)?;
                    let fd = devx.channel_fd;
                    (Maker::Devx(devx), fd)
                }
                None => {
                    let created = thread_domain.then(|| driver.create_thread_domain());
                    let thread_domain = created.transpose().unwrap_or_else(|refusal| {
                        uct_support::log::debug!(
                            ?refusal,
                            "no thread domain: using plain doorbells"
                        );
                        None
                    });
                    let (channel, fd) = driver.create_channel()?;
                    (
                        Maker::Verbs {
                            thread_domain,
                            channel,
                        },
                        fd,
                    )
                }
            };
            let mailbox = device.adapter.router.mailbox(device.port)?;
            Ok(Queues(Arc::new(Shared {
                epoll: wake::any_of(&[channel_fd, driver.event_fd(), mailbox.flag.fd()])?,
                maker: ProcessOwned::new(maker),
                cqs: Mutex::default(),
                mailbox,
                port: port.clone(),
            })))
        })
    }

    /// `len` bytes on the adapter. It has little, which all processes share.
    pub fn alloc_device_memory(&self, len: usize) -> Result<DeviceMemory, SetupError> {
        let memory = self
            .0
            .adapter()
            .call(Subject::Key, |driver| driver.alloc_device_memory(len))?;
        Ok(DeviceMemory {
            start: memory.start,
            key: memory.key,
            _memory: ProcessOwned::new(memory.object),
            _port: self.port().clone(),
        })
    }

    /// The port that the queues are on.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// A CQ of at least `entries` CQEs of 64 or 128 bytes. It overruns unless the consumer index
    /// is published.
    pub fn create_cq(&self, entries: usize, cqe_size: usize) -> Result<Cq, SetupError> {
        self.create_cq_with(entries, cqe_size, false)
    }

    /// The same, which compresses if `compress` is set and the queues are DEVX ones.
    pub fn create_cq_with(
        &self,
        entries: usize,
        cqe_size: usize,
        compress: bool,
    ) -> Result<Cq, SetupError> {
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
        let (object, memory) =
            self.0
                .adapter()
                .call(Subject::Cq, |driver| match &*self.0.maker {
                    Maker::Verbs { channel, .. } => {
                        driver.create_cq(channel, entries, cqe_size as u32)
                    }
                    Maker::Devx(devx) => devx.create_cq(driver, entries, cqe_size as u32, compress),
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

    /// An SRQ of at least `entries` WQEs, one of which is always unposted. It is a linked list,
    /// unless `cyclic` is set and the queues are DEVX ones.
    pub fn create_srq(&self, entries: usize, cyclic: bool) -> Result<Srq, SetupError> {
        self.create_srq_with(entries, cyclic, None)
    }

    /// The same, which matches `tags` if the queues are DEVX ones.
    pub fn create_srq_with(
        &self,
        entries: usize,
        cyclic: bool,
        tags: Option<TagSpec<'_>>,
    ) -> Result<Srq, SetupError> {
        let cq = tags.map(|tags| tags.cq.clone());
        let tags = tags.map(|tags| TagRequest {
            receives: tags.receives as u32,
            cq: tags.cq.memory().number,
            is_dc: tags.is_dc,
            packet_size: tags.multi_packet.then(|| self.port().mtu() as u32),
        });
        let entries = ring_size(
            "the receive queue's length",
            entries,
            2,
            self.port().limits().max_srq_wr + 1,
        )?;
        let (object, number, memory) =
            self.0
                .adapter()
                .call(Subject::Srq, |driver| match &*self.0.maker {
                    Maker::Verbs { .. } => driver.create_srq(entries),
                    Maker::Devx(devx) => devx.create_srq(driver, entries, cyclic, tags),
                })?;
        Ok(Srq(Arc::new((
            Queue::new(&self.0, object, QueueId::Srq(number)),
            memory,
            cq,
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
            if let Maker::Verbs { channel, .. } = &*self.0.maker {
                while let Some(number) = driver.next_completion(channel)? {
                    self.0.count_event(number);
                }
            }
            self.0.read_notices(driver)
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
        self.0.deliver_events(driver);
        self.0.mailbox.take()
    }
}

impl Shared {
    pub fn adapter(&self) -> &Adapter {
        &self.port.device().adapter
    }

    /// Moves the waiting asynchronous events to their mailboxes.
    pub fn deliver_events(&self, driver: &dyn Driver) {
        self.adapter().router.deliver(driver);
        // A channel that cannot be read is of a failed device, which the router has just heard of.
        drop(self.read_notices(driver));
    }

    fn read_notices(&self, driver: &dyn Driver) -> driver::Result<()> {
        let Maker::Devx(devx) = &*self.maker else {
            return Ok(());
        };
        while let Some(notice) = devx.next_notice(driver)? {
            match notice {
                Notice::Completion(number) => self.count_event(number),
                Notice::Async(event) => self.adapter().router.deliver_own(&self.mailbox, event),
            }
        }
        Ok(())
    }

    fn count_event(&self, number: u32) {
        let cqs = lock(&self.cqs);
        if let Some(cq) = cqs
            .iter()
            .filter_map(Weak::upgrade)
            .find(|cq| cq.memory.number == number)
        {
            cq.events.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Queue {
    pub fn new(owner: &Arc<Shared>, object: Object, id: QueueId) -> Queue {
        // A DEVX channel may still hold events about an earlier queue with this number.
        if let Ok(driver) = owner.adapter().driver() {
            drop(owner.read_notices(driver));
        }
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

    pub(super) fn matches_tags(&self) -> bool {
        self.0.2.is_some()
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
