//! Events that wait to be read, behind a descriptor.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Event, Resource, Result};

/// Unread events that are kept, as in a full event queue.
const MAX_EVENTS: usize = 1 << 20;

/// A context's asynchronous events, or a completion channel. Its descriptor is readable while it
/// holds an event. Destroying a queue withdraws the events about it.
#[derive(Debug)]
pub struct EventQueue {
    events: Mutex<VecDeque<Event>>,
    readable: File,
}

impl EventQueue {
    /// A completion channel, for [`CqOptions::channel`](crate::host::CqOptions::channel).
    pub fn new() -> Result<Arc<Self>> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::os("eventfd", &error.into()))?;
        Ok(Arc::new(Self {
            events: Mutex::default(),
            readable: fd.into(),
        }))
    }

    /// Takes the oldest event.
    pub fn pop(&self) -> Option<Event> {
        self.change(VecDeque::pop_front)
    }

    pub(crate) fn push(&self, event: Event) {
        self.change(|events| {
            if events.len() < MAX_EVENTS {
                events.push_back(event);
            }
        });
    }

    pub(crate) fn withdraw(&self, subject: (Resource, u32)) {
        self.change(|events| events.retain(|event| event.subject() != Some(subject)));
    }

    fn change<T>(&self, change: impl FnOnce(&mut VecDeque<Event>) -> T) -> T {
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        let was_empty = events.is_empty();
        let result = change(&mut events);
        // The counter is only ever 0 or 1, so neither call can fail.
        let _ = match (was_empty, events.is_empty()) {
            (true, false) => (&self.readable).write(&1u64.to_ne_bytes()),
            (false, true) => (&self.readable).read(&mut [0; 8]),
            _ => Ok(0),
        };
        result
    }
}

impl AsFd for EventQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }
}
