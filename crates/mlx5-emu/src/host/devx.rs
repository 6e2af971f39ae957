//! Firmware commands (`mlx5dv_devx_*`).

use super::Context;
use crate::firmware::{self, Refusal};
use crate::{Error, Nic, Result};

impl Context {
    /// Runs a command that concerns the adapter as a whole.
    pub fn command(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.firmware(|nic| firmware::general(nic, input, output))
    }

    fn firmware<T>(
        &self,
        command: impl FnOnce(&mut Nic) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        self.nic().with(|station| match station.nic.config().devx {
            true => command(&mut station.nic).map_err(|refusal| refusal.cause),
            false => Err(Error::Unsupported("DEVX")),
        })
    }
}
