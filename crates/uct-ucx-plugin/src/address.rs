//! Addresses as UCX passes them: pointers, mostly without lengths.
//!
//! A device address is UCX's own, because its connection manager makes them too. The others reach
//! only this plug-in, and each of their parts starts with its length. An endpoint's address starts
//! with its interface's, which `uct_ep_connect_to_ep` does not pass.

use std::slice;

use uct::{Address, SetupError};

/// The room for the part that names an endpoint, with its length. UD's is the longest, at 11 bytes.
pub const EP_PART_SIZE: usize = 16;

pub fn with_length(part: &[u8]) -> Vec<u8> {
    [&[part.len() as u8], part].concat()
}

/// # Safety
/// `start` points to what [`with_length`] made.
unsafe fn part<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start.add(1), (*start).into()) }
}

/// # Safety
/// `device` points to a device address, and `iface` to an interface's or an endpoint's address.
pub unsafe fn peer(device: *const u8, iface: *const u8) -> Result<Address, SetupError> {
    if device.is_null() || iface.is_null() {
        let reason = "its device address or its interface address is missing";
        return Err(SetupError::Unreachable(reason.into()));
    }
    // SAFETY: the caller's promise.
    unsafe {
        let device = slice::from_raw_parts(device, uct::device_address_len(*device));
        Address::new(device, part(iface))
    }
}

/// # Safety
/// `address` points to an endpoint's address.
pub unsafe fn ep_part<'a>(address: *const u8) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { part(part(address).as_ptr_range().end) }
}

/// Copies an address to the caller's buffer.
///
/// # Safety
/// `to` has room for `bytes`.
pub unsafe fn write(bytes: &[u8], to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}
