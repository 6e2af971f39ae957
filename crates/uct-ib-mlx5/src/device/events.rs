//! Asynchronous events. An adapter has one stream of them, and whichever interface reads it sorts
//! them into the mailboxes of all.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use uct_api::Cause;

use super::lock;
use super::wake::Flag;
use crate::driver::{self, AsyncEvent, Driver, QueueId};

/// What the adapter has reported about one [`Queues`](crate::Queues) since the last look.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Events {
    /// The device, or one of these CQs or SRQs, has failed for good. So it seems in a forked child.
    pub fatal: bool,
    /// QPs in error that will take no more WQEs from their SRQ.
    pub last_wqe: Vec<u32>,
    /// QPs and DCTs that failed, perhaps with no CQE, each with its first cause.
    pub qp_errors: Vec<(u32, Cause)>,
    /// The port's state, LID, GIDs or P_Keys changed.
    pub port_changed: bool,
}

/// Events merge here, so it never holds more than an entry for each live QP.
#[derive(Default)]
struct Unread {
    fatal: bool,
    port_changed: bool,
    qps: BTreeMap<u32, QpEvents>,
    flagged: bool,
}

#[derive(Default)]
struct QpEvents {
    last_wqe: bool,
    error: Option<Cause>,
}

pub struct Mailbox {
    port: u8,
    unread: Mutex<Unread>,
    pub flag: Flag,
}

impl Mailbox {
    fn post(&self, note: impl FnOnce(&mut Unread)) {
        let mut unread = lock(&self.unread);
        note(&mut unread);
        if !std::mem::replace(&mut unread.flagged, true) {
            self.flag.raise();
        }
    }

    pub fn take(&self) -> Events {
        let mut guard = lock(&self.unread);
        let Unread {
            fatal,
            port_changed,
            qps,
            flagged,
        } = std::mem::take(&mut *guard);
        if flagged {
            self.flag.lower();
        }
        Events {
            fatal,
            last_wqe: qps
                .iter()
                .filter(|(_, qp)| qp.last_wqe)
                .map(|(&qpn, _)| qpn)
                .collect(),
            qp_errors: qps
                .iter()
                .filter_map(|(&qpn, qp)| Some((qpn, qp.error?)))
                .collect(),
            port_changed,
        }
    }

    pub fn discard(&self, qpn: u32) {
        lock(&self.unread).qps.remove(&qpn);
    }
}

/// The lock is held from reading an event to posting it, and a queue leaves the table before it is
/// destroyed. So an event never reaches a later queue with the same number.
#[derive(Default)]
pub struct Router(Mutex<Table>);

#[derive(Default)]
struct Table {
    mailboxes: Vec<Weak<Mailbox>>,
    owners: HashMap<QueueId, Arc<Mailbox>>,
    port_changes: u64,
    failed: bool,
}

impl Router {
    pub fn mailbox(&self, port: u8) -> driver::Result<Arc<Mailbox>> {
        let mailbox = Arc::new(Mailbox {
            port,
            unread: Mutex::default(),
            flag: Flag::new()?,
        });
        let mut table = lock(&self.0);
        table.mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        table.mailboxes.push(Arc::downgrade(&mailbox));
        if table.failed {
            mailbox.post(|unread| unread.fatal = true);
        }
        Ok(mailbox)
    }

    pub fn subscribe(&self, queue: QueueId, mailbox: &Arc<Mailbox>) {
        lock(&self.0).owners.insert(queue, Arc::clone(mailbox));
    }

    pub fn unsubscribe(&self, queue: QueueId) {
        let owner = lock(&self.0).owners.remove(&queue);
        if let (Some(mailbox), QueueId::Qp(qpn)) = (owner, queue) {
            mailbox.discard(qpn);
        }
    }

    /// Delivers an event from a channel of `mailbox`'s own, unless its queue's number has gone
    /// to another since.
    pub fn deliver_own(&self, mailbox: &Arc<Mailbox>, event: AsyncEvent) {
        let queue = match event {
            AsyncEvent::Failed(queue, _) => queue,
            AsyncEvent::LastWqe(qpn) => QueueId::Qp(qpn),
            _ => return,
        };
        let mut table = lock(&self.0);
        if table
            .owners
            .get(&queue)
            .is_some_and(|owner| Arc::ptr_eq(owner, mailbox))
        {
            table.route(event);
        }
    }

    /// Delivers every waiting event, and returns how often the adapter's ports have changed.
    pub fn deliver(&self, driver: &dyn Driver) -> u64 {
        let mut table = lock(&self.0);
        loop {
            match driver.next_event() {
                Ok(Some(event)) => table.route(event),
                Ok(None) => break,
                // This is how the file of a removed device answers.
                Err(refusal) => {
                    uct_support::log::debug!(error = %refusal.error, "cannot read device events");
                    table.route(AsyncEvent::DeviceFatal);
                    break;
                }
            }
        }
        table.port_changes
    }
}

impl Table {
    fn route(&mut self, event: AsyncEvent) {
        uct_support::log::debug!(?event, "device event");
        let everyone = self.mailboxes.iter().filter_map(Weak::upgrade);
        match event {
            AsyncEvent::DeviceFatal => {
                if !std::mem::replace(&mut self.failed, true) {
                    everyone.for_each(|mailbox| mailbox.post(|unread| unread.fatal = true));
                }
            }
            AsyncEvent::PortChanged(port) => {
                self.port_changes += 1;
                for mailbox in everyone.filter(|mailbox| mailbox.port == port) {
                    mailbox.post(|unread| unread.port_changed = true);
                }
            }
            AsyncEvent::Failed(queue @ QueueId::Qp(qpn), cause) => self.post(queue, |unread| {
                unread
                    .qps
                    .entry(qpn)
                    .or_default()
                    .error
                    .get_or_insert(cause);
            }),
            AsyncEvent::Failed(queue, _) => self.post(queue, |unread| unread.fatal = true),
            AsyncEvent::LastWqe(qpn) => self.post(QueueId::Qp(qpn), |unread| {
                unread.qps.entry(qpn).or_default().last_wqe = true;
            }),
            AsyncEvent::Other => {}
        }
    }

    fn post(&self, queue: QueueId, note: impl FnOnce(&mut Unread)) {
        if let Some(mailbox) = self.owners.get(&queue) {
            mailbox.post(note);
        }
    }
}
