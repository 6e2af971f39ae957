//! Ownership of one object on the adapter.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Nic, NicHandle, Resource, Result};

/// Something on the adapter, which is destroyed when this is dropped. It must be dropped before
/// the objects that it refers to, so it is the first field of its owner.
pub(super) struct Handle {
    nic: NicHandle,
    resource: Resource,
    number: u32,
    destroyed: AtomicBool,
    /// Whether dropping the handle leaves the object on the adapter.
    leaked: bool,
    /// What keeps its memory valid should it outlive this handle; `None` if that is the caller's.
    memory: Option<Box<dyn Send + Sync>>,
}

impl Handle {
    pub fn create(
        nic: &NicHandle,
        resource: Resource,
        memory: Option<Box<dyn Send + Sync>>,
        create: impl FnOnce(&mut Nic) -> Result<u32>,
    ) -> Result<Self> {
        let number = nic.with(|node| create(&mut node.nic).inspect(|_| node.open_handle()))?;
        Ok(Self {
            nic: nic.clone(),
            resource,
            number,
            destroyed: AtomicBool::new(false),
            leaked: false,
            memory,
        })
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Gives it what keeps its memory valid, unless it has that already.
    pub fn own(&mut self, memory: impl Send + Sync + 'static) {
        self.memory.get_or_insert_with(|| Box::new(memory));
    }

    /// Leaves the object on the adapter. The caller never frees memory of its own that it covers.
    pub fn leak(mut self) {
        self.own(());
        self.leaked = !*self.destroyed.get_mut();
    }

    /// Runs a call on it, unless it is destroyed and its number may be another's.
    pub fn call<T>(&self, call: impl FnOnce(&mut Nic, u32) -> Result<T>) -> Result<T> {
        let (resource, number) = (self.resource, self.number);
        self.nic
            .with(|node| match self.destroyed.load(Ordering::Relaxed) {
                true => Err(Error::NotFound { resource, number }),
                false => call(&mut node.nic, number),
            })
    }

    pub fn destroy(&self) -> Result<()> {
        let (resource, number) = (self.resource, self.number);
        self.nic.with(|node| {
            if self.destroyed.load(Ordering::Relaxed) {
                return Ok(());
            }
            match resource {
                Resource::Pd => node.nic.free_pd(number),
                Resource::Uar => node.nic.free_uar(number),
                Resource::Key => node.nic.destroy_key(number),
                Resource::Cq => node.nic.destroy_cq(number),
                Resource::Srq => node.nic.destroy_srq(number),
                Resource::Qp => node.nic.destroy_qp(number),
                Resource::Umem => Err(Error::NotFound { resource, number }),
            }?;
            node.forget((resource, number));
            self.destroyed.store(true, Ordering::Relaxed);
            Ok(())
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let survives = self.leaked || self.destroy().is_err();
        let leaked = self.memory.take_if(|_| survives);
        self.nic.with(|node| {
            if survives {
                node.forget((self.resource, self.number));
                if leaked.is_none() {
                    node.nic.lose_memory(self.resource, self.number);
                }
            }
            node.close_handle(leaked);
        });
    }
}
