//! Event channels. An event is the 8-byte cookie that was given when subscribing to it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use mlx5_emu::firmware::{self, Object};
use mlx5_emu::{Event, Resource};

use super::attributes;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::events::EventFile;
use crate::ioctl::Ioctl;

/// The kernel's bound on the events in one subscription.
const MAX_TYPES: usize = 16;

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

    /// As in the kernel, events that are already in a channel stay there.
    pub fn cancel(&mut self, object: Object) {
        self.0.remove(&object.subject());
    }
}

pub fn open_channel(context: &mut Context, call: &mut Ioctl) -> Result {
    const OMIT_DATA: u32 = 1;
    let [descriptor, flags] = attributes();
    if call.value::<u32>(flags)? != OMIT_DATA {
        return Err(Errno::UNSUPPORTED);
    }
    call.set_handle(descriptor, context.open_event_file()?.cast_unsigned())
}

pub fn subscribe(context: &mut Context, call: &mut Ioctl) -> Result {
    let [channel, object, types, eventfd, cookie] = attributes();
    if call.has(eventfd) || !call.has(object) {
        return Err(Errno::UNSUPPORTED);
    }
    let channel = Arc::downgrade(context.event_file(call.handle(channel)?.cast_signed())?);
    let object = *context.devx.objects.get(call.handle(object)?)?;
    let cookie = call.value(cookie)?;
    let (types, rest) = call.input(types)?.as_chunks();
    require(rest.is_empty() && (1..=MAX_TYPES).contains(&types.len()))?;
    let subscriptions = context.devx.subscriptions.0.entry(object.subject());
    subscriptions
        .or_default()
        .extend(types.iter().map(|&bytes| Subscription {
            event_type: u16::from_ne_bytes(bytes),
            cookie,
            channel: channel.clone(),
        }));
    Ok(())
}
