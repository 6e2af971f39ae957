//! Where a context's verbs events go.
//!
//! When an object is destroyed, libibverbs waits until the application has acknowledged as many events
//! as the kernel says that it read. So each listener counts what was posted, less what is withdrawn.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use mlx5_emu::{Event, Resource};
use mlx5_emu_shm::model::PORT;
use zerocopy::IntoBytes;

use crate::descriptors;
use crate::errno::{Errno, Result};
use crate::event_file::EventFile;
use crate::layout::AsyncEvent;

/// The application's side of a verbs object that raises events.
struct Listener {
    /// What identifies the object in its events.
    user_handle: u64,
    channel: Option<Arc<EventFile>>,
    posted: EventCounts,
}

/// The layout is that of `ib_uverbs_destroy_cq_resp`.
#[derive(Clone, Copy, Default, IntoBytes, zerocopy::Immutable)]
#[repr(C)]
pub struct EventCounts {
    pub completions: u32,
    pub asynchronous: u32,
}

pub struct Events {
    /// N in `mlx5_N`.
    device: usize,
    async_events: EventFile,
    /// The application's end of `async_events`, until it asks for it.
    async_fd: Option<OwnedFd>,
    event_files: BTreeMap<RawFd, Arc<EventFile>>,
    listeners: HashMap<(Resource, u32), Listener>,
}

impl Events {
    pub fn new(device: usize) -> Result<Events> {
        let (async_events, async_fd) = EventFile::new()?;
        Ok(Events {
            device,
            async_events,
            async_fd: Some(async_fd),
            event_files: BTreeMap::new(),
            listeners: HashMap::new(),
        })
    }

    /// Gives the application the descriptor of its async events.
    pub fn claim_async_fd(&mut self) -> Result<u32> {
        let fd = self.async_fd.take().ok_or(Errno::UNSUPPORTED)?;
        Ok(fd.into_raw_fd().cast_unsigned())
    }

    /// Creates a channel for events, and returns the application's descriptor of it.
    pub fn open_event_file(&mut self) -> Result<RawFd> {
        let (file, fd) = EventFile::new()?;
        descriptors::watch(fd.as_raw_fd(), self.device)?;
        let fd = fd.into_raw_fd();
        self.event_files.insert(fd, Arc::new(file));
        Ok(fd)
    }

    /// The context's own reference goes when the application closes the descriptor.
    pub fn event_file(&self, fd: RawFd) -> Result<&Arc<EventFile>> {
        self.event_files.get(&fd).ok_or(Errno(libc::EBADF))
    }

    pub fn close_event_file(&mut self, fd: RawFd) {
        self.event_files.remove(&fd);
    }

    /// Has the events of a verbs object reported, and its completion events sent to `channel`.
    pub fn listen(
        &mut self,
        object: (Resource, u32),
        user_handle: u64,
        channel: Option<Arc<EventFile>>,
    ) {
        let posted = EventCounts::default();
        self.listeners.insert(
            object,
            Listener {
                user_handle,
                channel,
                posted,
            },
        );
    }

    /// Withdraws an object's unread events, and counts those that were read. libibverbs waits until
    /// exactly that many have been acknowledged.
    pub fn stop_listening(&mut self, object: (Resource, u32)) -> EventCounts {
        let Some(Listener {
            user_handle,
            channel,
            mut posted,
        }) = self.listeners.remove(&object)
        else {
            return EventCounts::default();
        };
        let is_its = |event: &[u8]| event.starts_with(user_handle.as_bytes());
        if let (Some(channel), 1..) = (channel, posted.completions) {
            let unread = channel.withdraw(size_of::<u64>(), is_its);
            posted.completions = posted.completions.wrapping_sub(unread);
        }
        if posted.asynchronous > 0 {
            let unread = self.async_events.withdraw(size_of::<AsyncEvent>(), is_its);
            posted.asynchronous = posted.asynchronous.wrapping_sub(unread);
        }
        posted
    }

    /// Passes on an event of the NIC, if it concerns this context.
    pub fn deliver(&mut self, event: Event) {
        let post_async = |element, event_type| {
            self.async_events.post(
                AsyncEvent {
                    element,
                    event_type,
                    reserved: 0,
                }
                .as_bytes(),
            )
        };
        let listener = event
            .subject()
            .map(|object| self.listeners.get_mut(&object));
        match (listener, event.verbs_code()) {
            (None, Some(code)) => _ = post_async(PORT.into(), code),
            (
                Some(Some(Listener {
                    user_handle,
                    posted,
                    ..
                })),
                Some(code),
            ) => {
                let count = post_async(*user_handle, code).into();
                posted.asynchronous = posted.asynchronous.wrapping_add(count);
            }
            (
                Some(Some(Listener {
                    user_handle,
                    channel: Some(channel),
                    posted,
                })),
                None,
            ) => {
                let count = channel.post(user_handle.as_bytes()).into();
                posted.completions = posted.completions.wrapping_add(count);
            }
            _ => {}
        }
    }
}
