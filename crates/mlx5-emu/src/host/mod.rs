//! The part of libmlx5 and the kernel, for an adapter of a [`Fabric`](crate::Fabric).
//!
//! A [`Context`] allocates rings, doorbell records and UAR pages, creates queues on them, and
//! tells where they are, as `mlx5dv_init_obj` does. Posting and polling are the caller's part.
//! Every object keeps what it depends on alive, so they may be dropped in any order.

mod device_memory;
mod devx;
mod events;
mod memory;
mod qp;
mod queues;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use memmap2::MmapRaw;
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
/// its memory and before the objects that it refers to, so it is the first field of its owner.
struct Object {
    nic: NicHandle,
    resource: Resource,
    number: u32,
}

impl Object {
    fn create(
        nic: &NicHandle,
        resource: Resource,
        create: impl FnOnce(&mut Nic) -> Result<u32>,
    ) -> Result<Self> {
        let number = nic.with(|station| create(&mut station.nic))?;
        Ok(Self {
            nic: nic.clone(),
            resource,
            number,
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let Self {
            resource, number, ..
        } = *self;
        self.nic.with(|station| {
            let destroyed = match resource {
                Resource::Pd => station.nic.free_pd(number),
                Resource::Uar => station.nic.free_uar(number),
                Resource::Key => station.nic.destroy_key(number),
                Resource::Cq => station.nic.destroy_cq(number),
                Resource::Srq => station.nic.destroy_srq(number),
                Resource::Qp => station.nic.destroy_qp(number),
            };
            // Its memory is about to go, so the adapter must never look at it again.
            if destroyed.is_err() {
                station.nic.fail_fatally();
            }
            station.forget((resource, number));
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
        // SAFETY: the page is dropped after the object.
        let object = Object::create(nic, Resource::Uar, |nic| unsafe {
            nic.alloc_uar(page.addr(), kind)
        })?;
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
    _dmabuf: Option<MmapRaw>,
    _context: Context,
}

impl Key {
    /// The local key, which is also the remote key.
    pub fn value(&self) -> u32 {
        self.object.number
    }
}

impl Context {
    /// Opens an adapter.
    pub fn open(nic: &NicHandle) -> Result<Context> {
        let shared = Shared {
            nic: nic.clone(),
            pd: Object::create(nic, Resource::Pd, Nic::alloc_pd)?,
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
    /// Until the key is dropped, the adapter may at any time read the `len` bytes at `addr`, and
    /// with [`Access::LOCAL_WRITE`] write them, as WQEs and peers tell it to.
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
        // SAFETY: the mapping is dropped after the key's object.
        let mut key = unsafe { self.create_key(addr, len, iova, access) }?;
        key._dmabuf = Some(mapping);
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
        let object = Object::create(self.nic(), Resource::Key, |nic| unsafe {
            nic.create_key(&attr)
        })?;
        Ok(Key {
            object,
            _dmabuf: None,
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
        create: impl FnOnce(&mut Nic) -> Result<u32>,
    ) -> Result<Object> {
        let object = Object::create(self.nic(), resource, create)?;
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
