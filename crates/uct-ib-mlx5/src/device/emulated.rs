//! Devices on the software ConnectX.

use std::sync::Arc;

use mlx5_emu::{Fabric, NicHandle};
use uct_api::SetupError;

use super::Device;
use super::adapter::{Adapter, explain};
use crate::driver::emu::{self, Emulator};

impl Device {
    /// Opens an adapter of a software fabric, whose clock then drives the library's timers. Its
    /// name is `emu_0:1` for the fabric's first adapter, and so on.
    pub fn emulated(nic: &NicHandle) -> Result<Device, SetupError> {
        Self::on_active_port(&open(nic)?, None)
    }
}

/// An adapter of the process's own fabric: `emu_0`, which `emu` is short for, `emu_1`, and so on.
pub(super) fn open_by_name(name: &str) -> Result<Arc<Adapter>, SetupError> {
    let fabric = Fabric::process_local()
        .map_err(emu::refusal("starting the emulator"))
        .map_err(|refusal| explain(name, "thread", None, refusal))?;
    let wanted = if name.eq_ignore_ascii_case("emu") {
        "emu_0"
    } else {
        name
    };
    let nics = fabric.nics();
    match nics
        .iter()
        .find(|nic| emu::name(nic).eq_ignore_ascii_case(wanted))
    {
        Some(nic) => open(nic),
        None => Err(SetupError::NoDevice {
            name: name.into(),
            available: nics.iter().map(emu::name).collect(),
        }),
    }
}

fn open(nic: &NicHandle) -> Result<Arc<Adapter>, SetupError> {
    let driver =
        Emulator::open(nic).map_err(|refusal| explain(&emu::name(nic), "user", None, refusal))?;
    Ok(Adapter::new(driver))
}
