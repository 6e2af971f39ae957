//! Memory windows of type 1: remote keys that a WQE points at registered memory.

use uct_api::SetupError;

use super::adapter::Subject;
use super::fork::ProcessOwned;
use super::handle::Device;
use crate::driver::Object;

/// Dropping it destroys it, and logs a failure.
pub struct MemoryWindow {
    object: ProcessOwned<Object>,
    // Dropped last, since it holds the protection domain.
    device: Device,
}

impl MemoryWindow {
    /// A window that is bound to nothing, and its key.
    pub fn new(device: &Device) -> Result<(MemoryWindow, u32), SetupError> {
        if !device.offloads().memory_windows {
            return Err(device.unusable(
                "the adapter has no memory windows; register the memory for each transfer instead",
            ));
        }
        let (object, key) =
            (device.adapter()).call(Subject::Key, |driver| driver.alloc_window())?;
        let (object, device) = (ProcessOwned::new(object), device.clone());
        Ok((MemoryWindow { object, device }, key))
    }

    /// Success proves that no access lands through it. After an error it works as before.
    pub fn destroy(&mut self) -> Result<(), SetupError> {
        let adapter = self.device.adapter();
        if self.object.is_inherited() {
            return Ok(());
        }
        match self.object.destroy() {
            Err(refusal) if !adapter.is_detached() => Err(adapter.explain_destroy(refusal)),
            _ => Ok(()),
        }
    }

    /// Leaves it on the adapter until the device closes, so that no other key gets its index.
    pub fn leak(mut self) {
        if !self.object.is_inherited() {
            self.object.leak();
        }
    }
}
