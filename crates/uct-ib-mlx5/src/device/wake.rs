//! File descriptors that a sleeping caller waits on.

use std::ffi::c_int;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use crate::driver::{Refusal, Result};

/// A descriptor that is readable from [`Flag::raise`] until [`Flag::lower`].
pub struct Flag(File);

impl Flag {
    pub fn new() -> Result<Self> {
        // SAFETY: the call touches no memory, and its descriptor is new.
        let fd = unsafe {
            adopt(
                "eventfd",
                libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK),
            )
        }?;
        Ok(Self(fd.into()))
    }

    pub fn raise(&self) {
        // It fails only if the counter is full, and then the flag is up.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    pub fn lower(&self) {
        // It fails only if the flag is down.
        let _ = (&self.0).read(&mut [0; 8]);
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A descriptor that is readable while any of `sources` is.
pub fn any_of(sources: &[RawFd]) -> Result<OwnedFd> {
    // SAFETY: the call touches no memory, and its descriptor is new.
    let epoll = unsafe { adopt("epoll_create1", libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?;
    for &source in sources {
        let mut event = libc::epoll_event {
            events: libc::EPOLLIN as u32,
            u64: 0,
        };
        // SAFETY: `event` is valid for the call.
        if unsafe { libc::epoll_ctl(epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, source, &mut event) }
            != 0
        {
            return Err(Refusal::last("epoll_ctl"));
        }
    }
    Ok(epoll)
}

/// # Safety
/// `fd` is negative, or open and owned by nobody.
unsafe fn adopt(call: &'static str, fd: c_int) -> Result<OwnedFd> {
    if fd < 0 {
        return Err(Refusal::last(call));
    }
    // SAFETY: the caller promises it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
