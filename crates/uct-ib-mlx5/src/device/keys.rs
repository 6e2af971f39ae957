//! The memory domain of a device: which keys a registration gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use uct_api::transport::{DmaBuf, ExportedKey, Guard, Pinned, Registrar, new_domain};
use uct_api::{Access, MemoryFeatures, SetupError, Window};

use super::adapter::{Adapter, Subject};
use super::alias;
use super::fork::ProcessOwned;
use super::indirect::{ENTRY_SIZE, PeerKeys, View};
use crate::driver::{ForkState, Object};

/// The tags of leases go round, so that a revoked key does not come back with its index.
const TAGS: u32 = 251;

#[derive(Clone)]
pub struct Keys(Arc<Shared>);

struct Shared {
    /// The flush key, and then its memory.
    _flush: Option<(ProcessOwned<Object>, Window)>,
    /// Fixed for the domain's life, since peers keep it.
    advertised: PeerKeys,
    exports: bool,
    leases: AtomicU32,
    adapter: Arc<Adapter>,
}

impl Keys {
    /// Where the flush key cannot be made, the domain has no indirect keys at all.
    pub fn new(adapter: &Arc<Adapter>) -> Keys {
        let with = |flush, advertised, exports| {
            Keys(Arc::new(Shared {
                _flush: flush,
                advertised,
                exports,
                leases: AtomicU32::new(0),
                adapter: Arc::clone(adapter),
            }))
        };
        let plain = with(None, PeerKeys::default(), false);
        if !adapter.info().limits.offloads.indirect_keys {
            return plain;
        }
        match plain.flush_key() {
            Ok((object, key, word)) => with(
                Some((ProcessOwned::new(object), word)),
                PeerKeys::of_flush_key(key),
                // UCX has found that only a try tells whether an indirect key can be exported.
                adapter.info().limits.offloads.exported_keys && alias::export(adapter, key).is_ok(),
            ),
            Err(error) => {
                uct_support::log::warn!(%error, "no relaxed ordering, leases or remote flush");
                plain
            }
        }
    }

    fn flush_key(&self) -> Result<(Object, u32, Window), SetupError> {
        let word = new_domain(Arc::new(self.clone())).window_with(8, Access::REMOTE_READ)?;
        let span = word.registration().span(0, word.len())?;
        let addr = span.as_ptr().addr() as u64;
        let view = View {
            inner: span.local_key(),
            range: addr..addr + span.len() as u64,
            start: 0,
            access: Access::REMOTE_READ | Access::LOCAL_WRITE,
            tag: 0,
        };
        let (object, key) = view.create(&self.0.adapter)?;
        Ok((object, key, word))
    }

    pub fn advertised(&self) -> PeerKeys {
        self.0.advertised
    }

    fn require(&self, feature: MemoryFeatures) -> Result<(), SetupError> {
        let reason = match feature {
            _ if self.features().contains(feature) => return Ok(()),
            MemoryFeatures::ON_DEMAND => {
                "the adapter or the kernel has no on-demand paging; register without it"
            }
            MemoryFeatures::DMABUF => {
                "dma-bufs need Linux 5.12 and rdma-core 34; upgrade, or register the device pointer with a peer-memory module loaded"
            }
            MemoryFeatures::EXPORTS => {
                "exported keys need DEVX and an adapter with several functions, such as a BlueField; use a remote key"
            }
            _ => {
                "relaxed ordering and leases need DEVX and an adapter with indirect keys; see domain().features(), and register without them"
            }
        };
        Err(SetupError::Unusable {
            device: self.0.adapter.info().name.clone(),
            reason: reason.into(),
        })
    }
}

/// Registered memory, by the local keys that indirect ones are made of.
#[derive(Clone)]
struct Memory {
    keys: Keys,
    addr: u64,
    len: u64,
    access: Access,
    main: u32,
    /// The strictly ordered twin of a relaxed `main`.
    strict: Option<u32>,
}

/// The objects behind a [`Pinned`], each before those that it refers to.
struct Held(ProcessOwned<(Vec<Object>, Memory)>);

impl Memory {
    /// Shows the memory through `inner`, `shift` bytes further on. `objects` gets the new key.
    fn show(&self, inner: u32, shift: u16, objects: &mut Vec<Object>) -> Result<u32, SetupError> {
        let Shared {
            adapter, leases, ..
        } = &*self.keys.0;
        // A key for atomics must start and end on a multiple of the widest one.
        let alignment = adapter.info().limits.offloads.atomic_alignment.max(8);
        let first = self.addr - self.addr % ENTRY_SIZE;
        let end = self.addr.saturating_add(self.len);
        let view = View {
            inner,
            range: first..end.checked_next_multiple_of(alignment).unwrap_or(end),
            start: first + u64::from(shift),
            access: self.access,
            tag: (leases.fetch_add(1, Ordering::Relaxed) % TAGS) as u8,
        };
        let (object, key) = view.create(adapter)?;
        objects.insert(0, object);
        Ok(key)
    }

    /// Adds the atomic key that relaxed memory needs.
    fn pinned(self, remote_key: u32, mut objects: Vec<Object>) -> Result<Pinned, SetupError> {
        let shift = self.keys.advertised().atomic_offset();
        let atomic_key = self
            .strict
            .map(|strict| self.show(strict, shift, &mut objects));
        Ok(Pinned {
            local_key: self.main,
            remote_key,
            atomic_key: atomic_key.transpose()?,
            guard: Box::new(Held(ProcessOwned::new((objects, self)))),
        })
    }
}

impl Guard for Held {
    fn lease(&self) -> Result<Pinned, SetupError> {
        let (memory, mut objects) = (self.0.1.clone(), Vec::new());
        memory.keys.require(MemoryFeatures::LEASES)?;
        let key = memory.show(memory.main, 0, &mut objects)?;
        memory.pinned(key, objects)
    }

    fn export(&self) -> Result<(Pinned, u16), SetupError> {
        let (mut memory, mut objects) = (self.0.1.clone(), Vec::new());
        memory.keys.require(MemoryFeatures::EXPORTS)?;
        // An alias is a local key, and every local key can read.
        if !memory.access.contains(Access::REMOTE_READ) {
            let (name, access) = ("the access of exported memory", memory.access);
            return Err(SetupError::invalid_setting(
                name,
                format!("{access:?}"),
                "one with REMOTE_READ",
            ));
        }
        memory.access &= match memory.access.contains(Access::REMOTE_WRITE) {
            true => Access::REMOTE_READ | Access::REMOTE_WRITE | Access::LOCAL_WRITE,
            false => Access::REMOTE_READ,
        };
        memory.strict = None;
        let key = memory.show(memory.main, 0, &mut objects)?;
        let adapter = &memory.keys.0.adapter;
        alias::export(adapter, key)?;
        let function = adapter.info().limits.offloads.function;
        Ok((memory.pinned(key, objects)?, function))
    }
}

impl Registrar for Keys {
    unsafe fn register(
        &self,
        addr: *mut u8,
        len: usize,
        access: Access,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Pinned, SetupError> {
        let is_relaxed = access.contains(Access::RELAXED_ORDERING);
        for (wanted, feature) in [
            (is_relaxed, MemoryFeatures::RELAXED_ORDERING),
            (
                access.contains(Access::ON_DEMAND),
                MemoryFeatures::ON_DEMAND,
            ),
            (dmabuf.is_some(), MemoryFeatures::DMABUF),
        ] {
            if wanted {
                self.require(feature)?;
            }
        }
        let register = |access| {
            // SAFETY: the caller promises the same.
            self.0.adapter.call(Subject::Key, |driver| unsafe {
                driver.register(addr, len, access, dmabuf)
            })
        };
        let main = register(access)?;
        let strict = (is_relaxed && access.intersects(Access::REMOTE))
            .then(|| register(access - Access::RELAXED_ORDERING))
            .transpose()?;
        let memory = Memory {
            keys: self.clone(),
            addr: addr.addr() as u64,
            len: len as u64,
            access,
            main: main.local,
            strict: strict.as_ref().map(|key| key.local),
        };
        let objects = strict
            .map(|key| key.object)
            .into_iter()
            .chain([main.object]);
        memory.pinned(main.remote, objects.collect())
    }

    fn import(&self, key: ExportedKey) -> Result<(u32, Arc<dyn Send + Sync>), SetupError> {
        self.require(MemoryFeatures::EXPORTS)?;
        let (alias, key) = alias::import(&self.0.adapter, key)?;
        Ok((key, Arc::new(ProcessOwned::new((alias, self.clone())))))
    }

    fn features(&self) -> MemoryFeatures {
        let offloads = self.0.adapter.info().limits.offloads;
        let mut features = MemoryFeatures::empty();
        let indirect = MemoryFeatures::RELAXED_ORDERING | MemoryFeatures::LEASES;
        features.set(indirect, self.advertised().flush_key().is_some());
        features.set(MemoryFeatures::EXPORTS, self.0.exports);
        features.set(MemoryFeatures::ON_DEMAND, offloads.on_demand);
        features.set(MemoryFeatures::DMABUF, offloads.dmabuf);
        features
    }

    fn fork_moves_pages(&self) -> bool {
        self.0.adapter.info().fork != ForkState::Safe
    }
}
