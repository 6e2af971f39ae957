//! DEVX: firmware commands from user space.

use mlx5_emu::{Event, Nic};

use crate::context::Context;
use crate::errno::{Errno, Result};
use crate::ioctl::Ioctl;

/// A context's DEVX objects.
#[derive(Default)]
pub struct State {}

impl State {
    /// Sees every event of the NIC, including those of other contexts.
    pub fn deliver(&mut self, _event: Event) {}

    /// Destroys the objects that are left. Verbs QPs are gone by now; other verbs objects are not.
    pub fn close(&mut self, _nic: &mut Nic) {}
}

/// Handles the driver's objects other than UAR pages, for a context that was opened for DEVX.
pub fn ioctl(_context: &mut Context, _nic: &mut Nic, _call: &mut Ioctl) -> Result {
    Err(Errno::UNKNOWN_METHOD)
}
