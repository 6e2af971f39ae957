//! The memory windows of a binder, and which key value comes next.
//!
//! A window has 256 values, and a peer may keep an old one. Destroying a spent window would not
//! help, since the adapter gives its index to the next key that anybody makes. So it stays, unbound,
//! in a quarantine that lasts for a number of binds, and is then used again. The pool grows by one
//! window for each 255 binds until the first quarantine ends, and never afterwards unless more keys
//! are bound at once.

use std::collections::VecDeque;

use slab::Slab;
use uct_api::SetupError;

use crate::Device;
use crate::device::MemoryWindow;

/// No key value comes again within this many binds.
const QUARANTINE: u64 = 1_000_000;
const INITIAL_WINDOWS: usize = 16;

/// A place in the pool.
#[derive(Clone, Copy, Debug)]
pub struct WindowIndex(u32);

struct Entry {
    window: MemoryWindow,
    /// The value that it had last.
    key: u32,
    binds_left: u8,
    is_taken: bool,
}

pub struct WindowPool {
    entries: Slab<Entry>,
    free: VecDeque<WindowIndex>,
    /// Spent windows, each with the count of binds at which it may be used again.
    quarantined: VecDeque<(WindowIndex, u64)>,
    binds: u64,
    device: Device,
}

impl WindowPool {
    pub fn new(device: &Device) -> Result<Self, SetupError> {
        let mut pool = Self {
            entries: Slab::new(),
            free: VecDeque::new(),
            quarantined: VecDeque::new(),
            binds: 0,
            device: device.clone(),
        };
        for _ in 0..INITIAL_WINDOWS {
            let index = pool.grow()?;
            pool.free.push_back(index);
        }
        Ok(pool)
    }

    /// How many windows may be bound.
    pub fn taken(&self) -> usize {
        self.entries.len() - self.free.len() - self.quarantined.len()
    }

    /// A window to bind, with its old key and its new one.
    pub fn take(&mut self) -> Result<(WindowIndex, u32, u32), SetupError> {
        let is_due = |&mut (_, due): &mut (WindowIndex, u64)| due <= self.binds;
        let released = self.quarantined.pop_front_if(is_due);
        let index = match released
            .map(|(index, _)| index)
            .or_else(|| self.free.pop_front())
        {
            Some(index) => index,
            None => self.grow()?,
        };
        let entry = &mut self.entries[index.0 as usize];
        let old = entry.key;
        entry.key = old & !0xff | old.wrapping_add(1) & 0xff;
        entry.binds_left -= 1;
        entry.is_taken = true;
        self.binds += 1;
        Ok((index, old, entry.key))
    }

    /// Takes back a window that the adapter has invalidated.
    pub fn give_back(&mut self, index: WindowIndex) {
        let entry = &mut self.entries[index.0 as usize];
        entry.is_taken = false;
        if entry.binds_left == 0 {
            entry.binds_left = u8::MAX;
            self.quarantined.push_back((index, self.binds + QUARANTINE));
        } else {
            self.free.push_back(index);
        }
    }

    /// Destroys a taken window. After an error it stays taken.
    pub fn destroy(&mut self, index: WindowIndex) -> Result<(), SetupError> {
        self.entries[index.0 as usize].window.destroy()?;
        self.entries.remove(index.0 as usize);
        Ok(())
    }

    /// Destroys every window. It is an error only if one that may be bound remains.
    pub fn destroy_all(&mut self) -> Result<(), SetupError> {
        let destroy = |mut entry: Entry| match entry.is_taken {
            true => entry.window.destroy(),
            false => Ok(()),
        };
        self.drain().map(destroy).fold(Ok(()), Result::and)
    }

    /// Leaves the taken windows on the adapter, and destroys the others.
    pub fn leak_taken(&mut self) {
        let taken = self.drain().filter(|entry| entry.is_taken);
        taken.for_each(|entry| entry.window.leak());
    }

    fn drain(&mut self) -> impl Iterator<Item = Entry> {
        self.free.clear();
        self.quarantined.clear();
        self.entries.drain()
    }

    #[cold]
    fn grow(&mut self) -> Result<WindowIndex, SetupError> {
        let (window, key) = MemoryWindow::new(&self.device)?;
        let index = self.entries.insert(Entry {
            window,
            key,
            binds_left: u8::MAX,
            is_taken: false,
        });
        // Giving a window back must not allocate.
        let windows = self.entries.len();
        self.free.reserve(windows - self.free.len());
        self.quarantined.reserve(windows - self.quarantined.len());
        Ok(WindowIndex(index as u32))
    }
}
