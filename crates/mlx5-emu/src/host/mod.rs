//! The part of libmlx5 and the kernel, for an adapter of a [`Fabric`](crate::Fabric).
//!
//! A [`Context`] allocates rings, doorbell records and UAR pages, creates queues on them, and
//! tells where they are, as `mlx5dv_init_obj` does. Posting and polling are the caller's part.
//! Every object keeps what it depends on alive, so they may be dropped in any order.
//!
//! Dropping an object destroys it. If that fails, it stays on the adapter with the memory that this
//! layer allocated for it, as in libmlx5. A caller that wants to know calls `destroy` first. It must
//! [`leak`](Key::leak) a [`Key`] or a [`Umem`] that cannot be destroyed, along with its memory.

mod device_memory;
mod devx;
mod events;
mod memory;
mod qp;
mod queues;

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use mlx5_abi::AddressVector;
use mlx5_abi::doorbell::UAR_PAGE_SIZE;

pub use device_memory::DeviceMemory;
pub use devx::{FirmwareObject, UarPage, Umem};
pub use events::EventQueue;
pub use memory::map_dmabuf;
use memory::{Pages, Records};
pub use qp::{Dct, DctOptions, Qp, QpOptions, SendQueue};
pub use queues::{Cq, CqOptions, Queue, Srq, SrqOptions};

use crate::firmware::UserContext;
use crate::{Access, BlueFlame, Error, KeyAttr, Nic, NicHandle, Path, Resource, Result, UarKind};

/// An open adapter, with one protection domain. Clones share it.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    nic: NicHandle,
    pd: Object,
    /// The page of the CQs, and of the QPs outside a thread domain.
    uar: Arc<Uar>,
    blueflame: BlueFlame,
    events: Arc<EventQueue>,
    records: Arc<Records>,
    user_context: Mutex<UserContext>,
}

/// Something on the adapter, which is destroyed when this is dropped. It must be dropped before
/// the objects that it refers to, so it is the first field of its owner.
struct Object {
    nic: NicHandle,
    resource: Resource,
    number: u32,
    destroyed: AtomicBool,
    /// What keeps its memory valid should it outlive this handle; `None` if that is the caller's.
    memory: Option<Box<dyn Send + Sync>>,
}

impl Object {
    fn create(
        nic: &NicHandle,
        resource: Resource,
        memory: Option<Box<dyn Send + Sync>>,
        create: impl FnOnce(&mut Nic) -> Result<u32>,
    ) -> Result<Self> {
        let number =
            nic.with(|station| create(&mut station.nic).inspect(|_| station.handles += 1))?;
        Ok(Self {
            nic: nic.clone(),
            resource,
            number,
            destroyed: AtomicBool::new(false),
            memory,
        })
    }

    /// Runs a call on it, unless it is destroyed and its number may be another's.
    fn call<T>(&self, call: impl FnOnce(&mut Nic, u32) -> Result<T>) -> Result<T> {
        let (resource, number) = (self.resource, self.number);
        self.nic
            .with(|station| match self.destroyed.load(Ordering::Relaxed) {
                true => Err(Error::NotFound { resource, number }),
                false => call(&mut station.nic, number),
            })
    }

    fn destroy(&self) -> Result<()> {
        let (resource, number) = (self.resource, self.number);
        self.nic.with(|station| {
            if self.destroyed.load(Ordering::Relaxed) {
                return Ok(());
            }
            match resource {
                Resource::Pd => station.nic.free_pd(number),
                Resource::Uar => station.nic.free_uar(number),
                Resource::Key => station.nic.destroy_key(number),
                Resource::Cq => station.nic.destroy_cq(number),
                Resource::Srq => station.nic.destroy_srq(number),
                Resource::Qp => station.nic.destroy_qp(number),
                Resource::Umem => Err(Error::NotFound { resource, number }),
            }?;
            station.forget((resource, number));
            self.destroyed.store(true, Ordering::Relaxed);
            Ok(())
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let survives = self.destroy().is_err();
        let memory = self.memory.take();
        self.nic.with(|station| {
            station.handles -= 1;
            if survives {
                station.forget((self.resource, self.number));
                match memory {
                    Some(memory) => station.leaked.push(memory),
                    None => station.nic.lose_memory(self.resource, self.number),
                }
            }
        });
    }
}

struct Uar {
    object: Object,
    page: Pages,
}

impl Uar {
    fn new(nic: &NicHandle, kind: UarKind) -> Result<Arc<Self>> {
        let page = Pages::new(UAR_PAGE_SIZE)?;
        // SAFETY: the page lives as long as the object.
        let object = Object::create(
            nic,
            Resource::Uar,
            Some(Box::new(page.clone())),
            |nic| unsafe { nic.alloc_uar(page.addr(), kind) },
        )?;
        Ok(Arc::new(Self { object, page }))
    }
}

/// A doorbell register that only the QPs created with it use (`ibv_td`).
pub struct ThreadDomain {
    uar: Arc<Uar>,
    context: Context,
}

/// Registered memory (`ibv_mr`). The adapter does not touch it after this is dropped.
pub struct Key {
    object: Object,
    _context: Context,
}

impl Key {
    /// The local key, which is also the remote key.
    pub fn value(&self) -> u32 {
        self.object.number
    }

    /// `ibv_dereg_mr`. If it fails, the key still works.
    pub fn destroy(&self) -> Result<()> {
        self.object.destroy()
    }

    /// Drops the key with the promise that its memory is never freed, so that it may stay on the
    /// adapter.
    pub fn leak(mut self) {
        self.object.memory.get_or_insert_with(|| Box::new(()));
    }
}

impl Context {
    /// Opens an adapter.
    pub fn open(nic: &NicHandle) -> Result<Context> {
        let shared = Shared {
            nic: nic.clone(),
            pd: Object::create(nic, Resource::Pd, Some(Box::new(())), Nic::alloc_pd)?,
            uar: Uar::new(nic, UarKind::DoorbellOnly)?,
            blueflame: nic.config().blueflame,
            events: EventQueue::new()?,
            records: Arc::default(),
            user_context: Mutex::default(),
        };
        nic.with(|station| station.contexts.push(Arc::clone(&shared.events)));
        Ok(Context(Arc::new(shared)))
    }

    /// The adapter.
    pub fn nic(&self) -> &NicHandle {
        &self.0.nic
    }

    /// The asynchronous events of the port, the device and this context's queues.
    pub fn events(&self) -> &EventQueue {
        &self.0.events
    }

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// Until the key is destroyed or dropped, or for ever if it is leaked, the adapter may at any
    /// time read the `len` bytes at `addr`, and with [`Access::LOCAL_WRITE`] write them.
    pub unsafe fn register(&self, addr: *mut u8, len: usize, access: Access) -> Result<Key> {
        let addr = addr.expose_provenance();
        // SAFETY: the caller's promise.
        unsafe { self.create_key(addr, len, addr as u64, access) }
    }

    /// Registers `len` bytes at `offset` of a file that stands for a dma-buf, under the address
    /// `iova`.
    ///
    /// # Safety
    ///
    /// As for [`Context::register`], for every mapping of those bytes. The file must not shrink.
    pub unsafe fn register_dmabuf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Key> {
        let mapping = map_dmabuf(fd, offset, len, iova)?;
        let addr = mapping.as_mut_ptr().expose_provenance();
        // SAFETY: the key's object keeps the mapping.
        let mut key = unsafe { self.create_key(addr, len, iova, access) }?;
        key.object.memory = Some(Box::new(mapping));
        Ok(key)
    }

    unsafe fn create_key(&self, addr: usize, len: usize, iova: u64, access: Access) -> Result<Key> {
        let attr = KeyAttr {
            pd: self.0.pd.number,
            addr,
            len,
            iova,
            access,
            tag: None,
        };
        // SAFETY: the caller's promise.
        let object = Object::create(self.nic(), Resource::Key, None, |nic| unsafe {
            nic.create_key(&attr)
        })?;
        Ok(Key {
            object,
            _context: self.clone(),
        })
    }

    /// The address vector of `ibv_create_ah`. On RoCE it fails unless a port has the GID.
    pub fn address_vector(&self, path: Path) -> Result<AddressVector> {
        let link = self.nic().with(|station| station.nic.port().link);
        Ok(self.nic().resolve(path)?.to_av(link))
    }

    /// A thread domain. Without BlueFlame it has the register that everything shares.
    pub fn create_thread_domain(&self) -> Result<ThreadDomain> {
        let uar = match self.0.blueflame {
            BlueFlame::Dedicated => Uar::new(self.nic(), UarKind::BlueFlame)?,
            BlueFlame::Shared => return Err(Error::Unsupported("thread domains")),
            BlueFlame::Absent => Arc::clone(&self.0.uar),
        };
        Ok(ThreadDomain {
            uar,
            context: self.clone(),
        })
    }

    /// Creates a queue whose events come here, and whose completion events go to `channel`.
    fn create_queue(
        &self,
        resource: Resource,
        channel: Option<&Arc<EventQueue>>,
        memory: impl Send + Sync + 'static,
        create: impl FnOnce(&mut Nic) -> Result<u32>,
    ) -> Result<Object> {
        let object = Object::create(self.nic(), resource, Some(Box::new(memory)), create)?;
        let subject = (resource, object.number);
        self.nic()
            .with(|station| station.listen(subject, &self.0.events, channel));
        Ok(object)
    }

    /// Numbers mean nothing on another adapter, so queues must not be mixed.
    fn check_own(&self, other: &Context) -> Result<()> {
        crate::error::require(Arc::ptr_eq(&self.0, &other.0), || {
            "a CQ, an SRQ or a thread domain belongs to another context".into()
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let is_other = |queue: &Arc<EventQueue>| !Arc::ptr_eq(queue, &self.events);
        self.nic.with(|station| station.contexts.retain(is_other));
    }
}
