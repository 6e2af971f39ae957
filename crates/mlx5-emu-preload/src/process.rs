//! What this process has open, across `fork` and `exit`.
//!
//! The tables are plain atomics, so that a forked child can clear them whatever the parent's other
//! threads were doing.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt;
use std::io::Write;
use std::os::fd::RawFd;
use std::panic::catch_unwind;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Once, OnceLock};

use mlx5_emu_shm::{MAX_DEVICES, Session};

use crate::device::Device;
use crate::errno::{Errno, Result};
use crate::ioctl::Ioctl;
use crate::{paths, pin};

/// The kernel's default ceiling on `RLIMIT_NOFILE`.
const MAX_DESCRIPTORS: usize = 1 << 20;

/// Each device that has been opened. It stays attached until the process ends.
static DEVICES: [AtomicPtr<Device>; MAX_DEVICES as usize] =
    [const { AtomicPtr::new(null_mut()) }; _];
/// For each descriptor, one more than the index of the device that it belongs to, or 0.
static OWNERS: [AtomicU8; MAX_DESCRIPTORS] = [const { AtomicU8::new(0) }; _];
static HIGHEST_OWNED: AtomicUsize = AtomicUsize::new(0);
/// The process that the tables describe. A `vfork` child shares them, and must leave them alone.
static PID: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, the thread's libc calls are our own, and never come back to a device's lock.
pub struct Inside(bool);

impl Inside {
    pub fn enter() -> Inside {
        Inside(INSIDE.replace(true))
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

/// Prints a line on standard error, in one write so that processes do not interleave.
pub fn say(message: fmt::Arguments) {
    let line = format!("mlx5-emu[{}]: {message}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn session() -> Option<&'static Session> {
    static SESSION: OnceLock<Option<Session>> = OnceLock::new();
    let open = || {
        let root = paths::root()?;
        let complain = |error: &_| say(format_args!("cannot open {}: {error}", root.display()));
        Session::open(root).inspect_err(complain).ok()
    };
    SESSION.get_or_init(open).as_ref()
}

fn attached(index: usize) -> Option<&'static Device> {
    // SAFETY: the table holds only null, or pointers to devices that are never freed.
    unsafe { DEVICES.get(index)?.load(Ordering::Acquire).as_ref() }
}

fn attach(index: usize) -> Result<&'static Device> {
    static HOOKS: Once = Once::new();
    // SAFETY: both hooks are functions of this library, which is never unloaded.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_forked_child));
        libc::atexit(at_exit);
    });
    PID.store(std::process::id(), Ordering::Relaxed);
    let entry = DEVICES.get(index).ok_or(Errno(libc::ENODEV))?;
    let device = Device::attach(session().ok_or(Errno(libc::ENODEV))?, index).map_err(|error| {
        say(format_args!("cannot attach to mlx5_{index}: {error}"));
        Errno::from(error)
    })?;
    let new = Box::into_raw(Box::new(device));
    if entry
        .compare_exchange(null_mut(), new, Ordering::AcqRel, Ordering::Acquire)
        .is_err()
    {
        // SAFETY: another thread attached first, so nobody else has seen this pointer.
        drop(unsafe { Box::from_raw(new) });
    }
    attached(index).ok_or(Errno(libc::ENODEV))
}

fn owner_entry(fd: RawFd) -> Option<&'static AtomicU8> {
    OWNERS.get(usize::try_from(fd).ok()?)
}

fn owner(fd: RawFd) -> Option<&'static Device> {
    attached(usize::from(
        owner_entry(fd)?.load(Ordering::Acquire).checked_sub(1)?,
    ))
}

/// Has the application's calls on `fd` come to a device.
pub fn watch(fd: RawFd, device: usize) -> Result {
    let entry = owner_entry(fd).ok_or(Errno(libc::EMFILE))?;
    HIGHEST_OWNED.fetch_max(fd as usize, Ordering::Relaxed);
    entry.store(device as u8 + 1, Ordering::Release);
    Ok(())
}

fn is_called_by_owner() -> bool {
    !INSIDE.get() && PID.load(Ordering::Relaxed) == std::process::id()
}

pub fn is_ours(fd: RawFd) -> bool {
    owner(fd).is_some() && is_called_by_owner()
}

/// Takes over a descriptor that was just opened on a device's node, or closes it.
pub fn adopt(fd: RawFd, index: usize) -> Result<c_int> {
    // The number's last use may have ended out of our sight, by `dup2` or `close_range`.
    closing(fd);
    let _inside = Inside::enter();
    let adopted = attached(index)
        .map_or_else(|| attach(index), Ok)
        .and_then(Device::start);
    adopted
        .and_then(|()| watch(fd, index))
        .map(|()| fd)
        .inspect_err(|_| {
            // SAFETY: the descriptor is new, and the application will never hear of it.
            unsafe { libc::close(fd) };
        })
}

pub fn ioctl(fd: RawFd, call: &mut Ioctl) -> Result {
    let _inside = Inside::enter();
    owner(fd)
        .ok_or(Errno(libc::EBADF))?
        .control(|adapter| adapter.ioctl(fd, call))
}

/// Runs every open device until none has anything to do, and says whether any had.
pub fn step() -> bool {
    let _inside = Inside::enter();
    let turn = || {
        let devices = (0..DEVICES.len()).filter_map(attached);
        devices.fold(false, |worked, device| device.step() | worked)
    };
    let worked = turn();
    while worked && turn() {}
    worked
}

/// Releases whatever `fd` stands for.
pub fn closing(fd: RawFd) {
    let _inside = Inside::enter();
    if let (Some(device), Some(entry)) = (owner(fd), owner_entry(fd)) {
        entry.store(0, Ordering::Release);
        device.control(|adapter| adapter.close(fd));
    }
}

/// The child has none of the NIC threads, so the parent's objects are not its to use. It may open
/// the devices afresh.
extern "C" fn in_forked_child() {
    for (index, entry) in DEVICES.iter().enumerate() {
        let lease = attached(index).map(Device::lease);
        entry.store(null_mut(), Ordering::Relaxed);
        if let Some(lease) = lease {
            // SAFETY: the device that owns the descriptor is now unreachable, and never dropped.
            unsafe { libc::close(lease) };
        }
    }
    for owner in &OWNERS[..=HIGHEST_OWNED.swap(0, Ordering::Relaxed)] {
        owner.store(0, Ordering::Relaxed);
    }
    pin::forget_parent();
}

/// Hardware would have sent what was rung just before the exit.
extern "C" fn at_exit() {
    if is_called_by_owner() {
        let _inside = Inside::enter();
        let _ = catch_unwind(|| {
            (0..DEVICES.len())
                .filter_map(attached)
                .for_each(Device::finish)
        });
    }
}
