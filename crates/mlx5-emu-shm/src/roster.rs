//! The shared file: who is attached in which slot, how to wake them, and where the rings are.
//!
//! A slot belongs to whoever holds the kernel's lock on its byte of the file. The kernel drops that
//! lock however the holder ends, so a killed process needs no cleaning up.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use crate::ring::RING_BYTES;

/// How many (process, device) pairs can be attached at once.
pub const SLOTS: usize = 256;

const ROSTER_BYTES: usize = 64 << 10;
const _: () = assert!(size_of::<Shared>() <= ROSTER_BYTES);

#[repr(C)]
struct Shared {
    /// Attachments tried so far. Slots go round, so a dead process's numbers are reused last.
    tickets: AtomicU64,
    seats: [Seat; SLOTS],
}

#[repr(C, align(128))]
pub(crate) struct Seat {
    /// One more than the index of the slot's device; 0 until the slot is first taken.
    pub device: AtomicU32,
    /// The futex on which the slot's owner sleeps.
    bell: AtomicU32,
    /// A bit for each slot that has published packets for this one.
    pub senders: [AtomicU64; SLOTS / 64],
}

const QUIET: u32 = 0;
const RUNG: u32 = 1;
const ASLEEP: u32 = 2;

impl Seat {
    pub fn ring(&self) {
        if self.bell.swap(RUNG, Ordering::AcqRel) == ASLEEP {
            self.futex(libc::FUTEX_WAKE, 1, None);
        }
    }

    /// Sleeps for `limit` at most, and not at all if the bell has rung since the last call.
    pub fn wait(&self, limit: Duration) {
        if self
            .bell
            .compare_exchange(QUIET, ASLEEP, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
        {
            let timeout = libc::timespec {
                tv_sec: limit.as_secs().cast_signed(),
                tv_nsec: limit.subsec_nanos().into(),
            };
            self.futex(libc::FUTEX_WAIT, ASLEEP, Some(&timeout));
        }
        self.bell.swap(QUIET, Ordering::AcqRel);
    }

    fn futex(&self, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
        let timeout = timeout.map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word and the timeout outlive the call. Every failure means "look again".
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.bell.as_ptr(),
                operation,
                value,
                timeout,
            )
        };
    }
}

pub(crate) struct Roster {
    pub file: File,
    memory: MmapRaw,
}

impl Roster {
    /// Creates the file. It is sparse: only rings that carry traffic take space.
    pub fn create(path: &Path) -> io::Result<()> {
        File::create_new(path)?.set_len(Roster::ring_offset(SLOTS, 0))
    }

    pub fn open(path: &Path) -> io::Result<Roster> {
        let file = File::options().read(true).write(true).open(path)?;
        if file.metadata()?.len() != Roster::ring_offset(SLOTS, 0) {
            return Err(io::Error::other(
                "another version of mlx5-emu made this fabric",
            ));
        }
        let memory = MmapOptions::new().len(ROSTER_BYTES).map_raw(&file)?;
        Ok(Roster { file, memory })
    }

    pub fn ring_offset(to: usize, from: usize) -> u64 {
        (ROSTER_BYTES + (to * SLOTS + from) * RING_BYTES) as u64
    }

    /// Gives a ring its disk blocks now, so that a full disk is an error and not a `SIGBUS`.
    pub fn reserve_ring(&self, offset: u64) -> io::Result<()> {
        // SAFETY: the call takes no pointers.
        let result = unsafe {
            libc::posix_fallocate(
                self.file.as_raw_fd(),
                offset.cast_signed(),
                RING_BYTES as i64,
            )
        };
        match result {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, large enough and lives as long as `self`. `Shared`
        // holds only atomics, for which any bytes are valid.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn seat(&self, slot: usize) -> &Seat {
        &self.shared().seats[slot]
    }

    /// Takes a free slot for as long as `lease`, a separate opening of the file, stays open.
    /// Returns a ticket, which is unique in the session; the slot is `ticket % SLOTS`.
    pub fn claim(&self, lease: &File) -> io::Result<u64> {
        for _ in 0..4 * SLOTS {
            let ticket = self.shared().tickets.fetch_add(1, Ordering::Relaxed);
            match lock_byte(lease, libc::F_OFD_SETLK, ticket as usize % SLOTS) {
                Ok(_) => return Ok(ticket),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!(
            "the fabric is full: it takes {SLOTS} processes, counted once for each device they open"
        )))
    }

    pub fn is_alive(&self, slot: usize) -> bool {
        lock_byte(&self.file, libc::F_OFD_GETLK, slot)
            .is_ok_and(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
    }
}

fn lock_byte(file: &File, command: i32, byte: usize) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to a `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}
