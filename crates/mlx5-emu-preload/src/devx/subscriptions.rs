//! Event channels. An event is the 8-byte cookie that was given when subscribing to it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use mlx5_emu::firmware::{self, Object};
use mlx5_emu::{Event, Resource};

use crate::event_file::EventFile;

struct Subscription {
    event_type: u16,
    cookie: u64,
    /// The subscription ends when the application closes the channel.
    channel: Weak<EventFile>,
}

#[derive(Default)]
pub struct Subscriptions(HashMap<(Resource, u32), Vec<Subscription>>);

impl Subscriptions {
    pub fn deliver(&self, event: Event) {
        let subscriptions = event.subject().and_then(|object| self.0.get(&object));
        for subscription in subscriptions.into_iter().flatten() {
            if firmware::event_type(event) == Some(subscription.event_type)
                && let Some(channel) = subscription.channel.upgrade()
            {
                channel.post(&subscription.cookie.to_ne_bytes());
            }
        }
    }

    pub fn add(&mut self, object: Object, event_type: u16, cookie: u64, channel: &Arc<EventFile>) {
        let channel = Arc::downgrade(channel);
        let subscriptions = self.0.entry(object.subject()).or_default();
        subscriptions.push(Subscription {
            event_type,
            cookie,
            channel,
        });
    }

    /// As in the kernel, events that are already in a channel stay there.
    pub fn cancel(&mut self, object: Object) {
        self.0.remove(&object.subject());
    }
}
