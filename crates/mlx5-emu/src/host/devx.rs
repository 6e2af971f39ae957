//! Firmware commands (`mlx5dv_devx_*`).

use std::ptr::NonNull;
use std::sync::{Arc, PoisonError};

use super::memory::pointer;
use super::{Context, EventQueue, Uar};
use mlx5_abi::cmd::header;

use crate::error::require;
use crate::firmware::{self, Object, Refusal, UserContext};
use crate::{BlueFlame, Error, Nic, Result, UarKind};

/// What a firmware command created (`mlx5dv_devx_obj`). Drop it before what it refers to.
pub struct FirmwareObject {
    object: Object,
    context: Context,
}

/// Memory in which commands may place rings and records (`mlx5dv_devx_umem`).
pub struct Umem {
    id: u32,
    context: Context,
}

/// A doorbell page for the queues that commands create (`mlx5dv_devx_uar`).
pub struct UarPage(Arc<Uar>);

impl Context {
    /// Registers memory for rings and records.
    ///
    /// # Safety
    ///
    /// The adapter may read and write the `len` bytes at `addr` until the result is dropped.
    pub unsafe fn register_umem(&self, addr: *mut u8, len: usize) -> Result<Umem> {
        let id = self.firmware(|user, _| {
            // SAFETY: the caller's promise. If a queue still lies there at the end, the adapter stops.
            Ok(unsafe { user.register_umem(addr.expose_provenance(), len, true) })
        })?;
        Ok(Umem {
            id,
            context: self.clone(),
        })
    }

    /// A page with a BlueFlame register of its own, or the page that everything shares.
    pub fn uar_page(&self, kind: UarKind) -> Result<UarPage> {
        match (kind, self.0.blueflame) {
            (UarKind::DoorbellOnly, _) => Ok(UarPage(Arc::clone(&self.0.uar))),
            (_, BlueFlame::Dedicated) => Uar::new(self.nic(), kind).map(UarPage),
            _ => Err(Error::Unsupported("BlueFlame register to spare")),
        }
    }

    /// The number by which commands name its protection domain.
    pub fn pd_number(&self) -> u32 {
        self.0.pd.number
    }

    /// Runs a command that concerns the adapter as a whole.
    pub fn command(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.firmware(|_, nic| firmware::general(nic, input, output))
    }

    /// Runs a `CREATE_*` command.
    pub fn create_object(&self, input: &[u8], output: &mut [u8]) -> Result<FirmwareObject> {
        Ok(FirmwareObject {
            object: self.firmware(|user, nic| user.create(nic, input, output))?,
            context: self.clone(),
        })
    }

    fn firmware<T>(
        &self,
        command: impl FnOnce(&mut UserContext, &mut Nic) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        let user = self.0.user_context.lock();
        let mut user = user.unwrap_or_else(PoisonError::into_inner);
        self.nic().with(|station| match station.nic.config().devx {
            true => command(&mut user, &mut station.nic).map_err(|refusal| refusal.cause),
            false => Err(Error::Unsupported("DEVX")),
        })
    }
}

impl FirmwareObject {
    /// Runs a command that changes it.
    pub fn modify(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        require(
            header::OBJECT.get(input) == self.object.number().into(),
            || "the command names another object".into(),
        )?;
        self.context
            .firmware(|_, nic| firmware::modify(nic, input, output))
    }

    /// Sends all its events to `queue`.
    pub fn subscribe(&self, queue: &Arc<EventQueue>) {
        self.context
            .nic()
            .with(|station| station.listen(self.object.subject(), queue, Some(queue)));
    }
}

impl Umem {
    /// The number by which commands name it.
    pub fn id(&self) -> u32 {
        self.id
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        _ = self.context.firmware(|user, nic| {
            user.deregister_umem(self.id)
                .inspect_err(|_| nic.fail_fatally())
        });
    }
}

impl UarPage {
    /// The number by which commands name it.
    pub fn id(&self) -> u32 {
        self.0.object.number
    }

    /// Where it starts, for as long as this lives.
    pub fn start(&self) -> NonNull<u8> {
        pointer(self.0.page.addr())
    }
}

impl Drop for FirmwareObject {
    fn drop(&mut self) {
        self.context
            .nic()
            .with(|station| station.forget(self.object.subject()));
        _ = self.context.firmware(|user, nic| {
            // Its memory may be about to go, so the adapter must never look at it again.
            user.destroy(nic, self.object)
                .inspect_err(|_| nic.fail_fatally())
        });
    }
}
