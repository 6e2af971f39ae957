//! Firmware commands, passed to the software ConnectX.

use std::os::fd::RawFd;
use std::sync::Arc;

use mlx5_abi::doorbell::UAR_BLUEFLAME;
use mlx5_emu::host::{EventQueue, FirmwareObject};
use mlx5_emu::{UarKind, firmware};

use super::{Emulator, refusal};
use crate::driver::{Driver, Firmware, Object, Result, Uar};

impl Firmware for Emulator {
    fn domain_number(&self) -> Result<u32> {
        Ok(self.context.pd_number())
    }

    fn create_object(&self, input: &[u8], output: &mut [u8]) -> Result<Object> {
        let object = self.context.create_object(input, output);
        Ok(Object::new(object.map_err(refusal("a firmware command"))?))
    }

    fn modify_object(&self, object: &Object, input: &[u8], output: &mut [u8]) -> Result<()> {
        object
            .downcast::<FirmwareObject>()?
            .modify(input, output)
            .map_err(refusal("a firmware command"))
    }

    fn command(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.context
            .command(input, output)
            .map_err(refusal("a firmware command"))
    }

    unsafe fn register_umem(&self, addr: *mut u8, len: usize) -> Result<(Object, u32)> {
        // SAFETY: the caller promises the same.
        let umem = unsafe { self.context.register_umem(addr, len) }
            .map_err(refusal("registering a ring"))?;
        let id = umem.id();
        Ok((Object::new(umem), id))
    }

    fn create_uar(&self, blueflame: bool) -> Result<Uar> {
        let kind = if blueflame {
            UarKind::BlueFlame
        } else {
            UarKind::DoorbellOnly
        };
        let uar = self
            .context
            .uar_page(kind)
            .map_err(refusal("allocating a doorbell page"))?;
        // SAFETY: the register lies in the page.
        let register = unsafe { uar.start().add(UAR_BLUEFLAME) };
        Ok(Uar {
            id: uar.id(),
            page: uar.start(),
            register,
            blueflame,
            _object: Object::new(uar),
        })
    }

    fn completion_eq(&self) -> Result<u32> {
        Ok(firmware::COMPLETION_EQ)
    }

    fn create_event_channel(&self) -> Result<(Object, RawFd)> {
        self.create_channel()
    }

    fn subscribe(&self, channel: &Object, object: &Object, _: u16, _: u32) -> Result<()> {
        object
            .downcast::<FirmwareObject>()?
            .subscribe(channel.downcast()?);
        Ok(())
    }

    fn next_subscribed(&self, channel: &Object) -> Result<Option<(u16, u32)>> {
        let channel = channel.downcast::<Arc<EventQueue>>()?;
        let mut events = std::iter::from_fn(|| channel.pop());
        Ok(events.find_map(|event| Some((firmware::event_type(event)?, event.subject()?.1))))
    }
}
