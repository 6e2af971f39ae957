//! One opening of a device: its objects, and where their events go.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use mlx5_emu::{Event, Nic, Resource};
use zerocopy::IntoBytes;

use crate::errno::{Errno, Result};
use crate::events::EventFile;
use crate::handles::Handles;
use crate::ioctl::{DRIVER_NS, Ioctl};
use crate::uar::{self, Uars};
use crate::uverbs::layout::AsyncEvent;
use crate::uverbs::{self, Ah, Cq, DeviceMemory, Mr, Qp, Srq};
use crate::{devx, process};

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

pub struct Context {
    /// N in `mlx5_N`.
    pub device: usize,
    pub uars: Uars,
    /// The NIC's number for each protection domain.
    pub pds: Handles<u32>,
    pub mrs: Handles<Mr>,
    pub device_memory: Handles<DeviceMemory>,
    pub ahs: Handles<Ah>,
    pub cqs: Handles<Cq>,
    pub srqs: Handles<Srq>,
    pub qps: Handles<Qp>,
    pub devx: devx::State,
    has_devx: bool,
    async_events: EventFile,
    /// The application's end of that, until it asks for it.
    async_fd: Option<OwnedFd>,
    event_files: BTreeMap<RawFd, Arc<EventFile>>,
    listeners: HashMap<(Resource, u32), Listener>,
}

impl Context {
    /// Makes `fd` a context's descriptor.
    pub fn new(fd: RawFd, device: usize, has_devx: bool) -> Result<Context> {
        let uars = Uars::behind(fd)?;
        let (async_events, async_fd) = EventFile::new()?;
        Ok(Context {
            device,
            uars,
            pds: Handles::default(),
            mrs: Handles::default(),
            device_memory: Handles::default(),
            ahs: Handles::default(),
            cqs: Handles::default(),
            srqs: Handles::default(),
            qps: Handles::default(),
            devx: devx::State::default(),
            has_devx,
            async_events,
            // SAFETY: `EventFile::new` hands the descriptor over.
            async_fd: Some(unsafe { OwnedFd::from_raw_fd(async_fd) }),
            event_files: BTreeMap::new(),
            listeners: HashMap::new(),
        })
    }

    /// Gives the application the descriptor of its async events.
    pub fn claim_async_fd(&mut self) -> Result<u32> {
        let fd = self.async_fd.take().ok_or(Errno::UNSUPPORTED)?;
        Ok(fd.into_raw_fd().cast_unsigned())
    }

    pub fn ioctl(&mut self, nic: &mut Nic, call: &mut Ioctl) -> Result {
        match call.object {
            ..DRIVER_NS => uverbs::ioctl(self, nic, call),
            uar::OBJECT => self.uars.ioctl(nic, call),
            _ if self.has_devx => devx::ioctl(self, nic, call),
            _ => Err(Errno::INVALID),
        }
    }

    /// Creates a channel for events, and returns the application's descriptor of it.
    pub fn open_event_file(&mut self) -> Result<RawFd> {
        let (file, fd) = EventFile::new()?;
        process::watch(fd, self.device)?;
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
        self.devx.deliver(event);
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
            (None, Some(code)) => _ = post_async(uverbs::PORT.into(), code),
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

    /// Destroys what the application left, each object before those that it refers to.
    pub fn close(mut self, nic: &mut Nic) {
        self.qps.drain().for_each(|qp| _ = qp.destroy(nic));
        self.devx.close(nic);
        self.srqs
            .drain()
            .for_each(|srq| _ = nic.destroy_srq(srq.number));
        self.cqs
            .drain()
            .for_each(|cq| _ = nic.destroy_cq(cq.number));
        self.mrs.drain().for_each(|mr| _ = nic.destroy_key(mr.key));
        self.device_memory
            .drain()
            .for_each(|memory| memory.free(nic));
        self.pds.drain().for_each(|pd| _ = nic.free_pd(pd));
        self.uars.close(nic);
    }
}
