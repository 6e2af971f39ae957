//! Firmware commands (`mlx5dv_devx_*`).

use std::sync::PoisonError;

use super::Context;
use crate::firmware::{self, Object, Refusal, UserContext};
use crate::{Error, Nic, Result};

/// What a firmware command created (`mlx5dv_devx_obj`). Drop it before what it refers to.
pub struct FirmwareObject {
    object: Object,
    context: Context,
}

impl Context {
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

impl Drop for FirmwareObject {
    fn drop(&mut self) {
        _ = self.context.firmware(|user, nic| {
            // Its memory may be about to go, so the adapter must never look at it again.
            user.destroy(nic, self.object)
                .inspect_err(|_| nic.fail_fatally())
        });
    }
}
