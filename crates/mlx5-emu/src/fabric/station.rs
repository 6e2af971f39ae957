//! An adapter on a fabric, and the kernel's routing of its events.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use crate::host::EventQueue;
use crate::{Event, Nic, NicConfig, Resource};

/// Where the events about one object go.
struct Listener {
    asynchronous: Arc<EventQueue>,
    completions: Option<Arc<EventQueue>>,
}

pub(crate) struct Station {
    pub nic: Nic,
    pub cut_off: bool,
    /// Each open context's queue, for events about the port and the device.
    pub contexts: Vec<Arc<EventQueue>>,
    /// How many of the adapter's objects the host layer has a handle to.
    pub handles: usize,
    /// The rings and records of objects that outlived their handles.
    pub leaked: Vec<Box<dyn Send + Sync>>,
    listeners: HashMap<(Resource, u32), Listener>,
}

impl Station {
    pub fn new(config: NicConfig) -> Self {
        Self {
            nic: Nic::new(config),
            cut_off: false,
            contexts: Vec::new(),
            handles: 0,
            leaked: Vec::new(),
            listeners: HashMap::new(),
        }
    }

    pub fn listen(
        &mut self,
        subject: (Resource, u32),
        asynchronous: &Arc<EventQueue>,
        completions: Option<&Arc<EventQueue>>,
    ) {
        let listener = Listener {
            asynchronous: Arc::clone(asynchronous),
            completions: completions.cloned(),
        };
        self.listeners.insert(subject, listener);
    }

    /// Stops listening, and withdraws the unread events.
    pub fn forget(&mut self, subject: (Resource, u32)) {
        if let Some(listener) = self.listeners.remove(&subject) {
            listener.asynchronous.withdraw(subject);
            listener
                .completions
                .inspect(|queue| queue.withdraw(subject));
        }
    }

    #[inline]
    pub fn pass_on_events(&mut self) {
        while let Some(event) = self.nic.next_event() {
            self.route(event);
        }
    }

    fn route(&self, event: Event) {
        let Some(subject) = event.subject() else {
            return self.contexts.iter().for_each(|queue| queue.push(event));
        };
        let queue = self
            .listeners
            .get(&subject)
            .and_then(|listener| match event {
                Event::Completion(_) => listener.completions.as_ref(),
                _ => Some(&listener.asynchronous),
            });
        queue.inspect(|queue| queue.push(event));
    }
}
