//! A context's umems, firmware objects and subscriptions.

use mlx5_abi::cmd::Status;
use mlx5_emu::firmware::{Object, Refusal, UserContext};
use mlx5_emu::{Access, Event, Nic};

use super::subscriptions::Subscriptions;
use crate::errno::{Errno, Result, require};
use crate::events::Events;
use crate::handles::Handles;
use crate::ioctl::{Ioctl, driver_attributes};
use crate::pin::Pinned;

/// The kernel's bound on the events in one subscription.
const MAX_TYPES: usize = 16;

struct Umem {
    id: u32,
    _memory: Pinned,
}

/// A context's DEVX objects.
#[derive(Default)]
pub struct DevxObjects {
    firmware: UserContext,
    objects: Handles<Object>,
    umems: Handles<Umem>,
    subscriptions: Subscriptions,
}

impl DevxObjects {
    /// Sees every event of the NIC, including those of other contexts.
    pub fn deliver(&self, event: Event) {
        self.subscriptions.deliver(event);
    }

    /// Destroys the objects that are left. Verbs QPs are gone by now; other verbs objects are not.
    pub fn close(&mut self, nic: &mut Nic) {
        for object in self.objects.drain() {
            let _ = self.firmware.destroy(nic, object);
        }
    }

    pub fn register_umem(&mut self, call: &mut Ioctl) -> Result {
        let [handle, address, len, access, id_out, _page_sizes, dmabuf] = driver_attributes();
        if call.has(dmabuf) {
            return Err(Errno::UNSUPPORTED);
        }
        let (address, len): (u64, u64) = (call.value(address)?, call.value(len)?);
        let access = Access::from_bits(call.value(access)?).ok_or(Errno::INVALID)?;
        let writable = access.contains(Access::LOCAL_WRITE);
        require(writable || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC))?;
        // The NIC writes to doorbell records, whatever the access flags say.
        let _memory = Pinned::new(address, len, true)?;
        // SAFETY: the memory is accessible now, and the application keeps it so while registered.
        let id = unsafe {
            self.firmware
                .register_umem(address as usize, len as usize, writable)
        };
        call.set_handle(handle, self.umems.insert(Umem { id, _memory }))?;
        call.output(id_out, &id)
    }

    pub fn deregister_umem(&mut self, handle: u32) -> Result {
        let id = self.umems.get(handle)?.id;
        self.firmware.deregister_umem(id).map_err(undestroyable)?;
        self.umems.remove(handle).map(drop)
    }

    /// Runs a `CREATE_*` command, and returns the new object's handle.
    pub fn create(
        &mut self,
        nic: &mut Nic,
        input: &[u8],
        output: &mut [u8],
    ) -> std::result::Result<u32, Refusal> {
        let object = self.firmware.create(nic, input, output)?;
        Ok(self.objects.insert(object))
    }

    pub fn get(&self, handle: u32) -> Result<Object> {
        self.objects.get(handle).copied()
    }

    pub fn subscribe(&mut self, events: &Events, call: &Ioctl) -> Result {
        let [channel, object, types, eventfd, cookie] = driver_attributes();
        if call.has(eventfd) || !call.has(object) {
            return Err(Errno::UNSUPPORTED);
        }
        let channel = events.event_file(call.handle(channel)?.cast_signed())?;
        let object = self.get(call.handle(object)?)?;
        let cookie = call.value(cookie)?;
        let (types, rest) = call.input(types)?.as_chunks();
        require(rest.is_empty() && (1..=MAX_TYPES).contains(&types.len()))?;
        for &bytes in types {
            self.subscriptions
                .add(object, u16::from_ne_bytes(bytes), cookie, channel);
        }
        Ok(())
    }

    pub fn destroy(&mut self, nic: &mut Nic, handle: u32) -> Result {
        let object = *self.objects.get(handle)?;
        self.firmware.destroy(nic, object).map_err(undestroyable)?;
        self.subscriptions.cancel(object);
        self.objects.remove(handle).map(drop)
    }
}

fn undestroyable(refusal: Refusal) -> Errno {
    match refusal.status {
        Status::RESOURCE_BUSY => Errno::BUSY,
        _ => Errno::INVALID,
    }
}
