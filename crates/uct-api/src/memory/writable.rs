//! The host memory that peers may write, for a transport whose puts are carried out by the CPU.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// For each start and end: how many registrations there are, and the end of the words that are
/// reached only as atomics.
type Ranges = BTreeMap<(usize, usize), (usize, usize)>;

#[derive(Default)]
pub(super) struct Writable(Mutex<Ranges>);

/// Keeps a range writable until it is dropped.
pub(super) struct Grant {
    writable: Arc<Writable>,
    range: (usize, usize),
}

impl Writable {
    fn lock(&self) -> MutexGuard<'_, Ranges> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// Until the result is dropped, the range must be host memory that may be written at any time.
    /// With `whole_words`, so must the rest of its last word.
    pub(super) unsafe fn grant(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        whole_words: bool,
    ) -> Grant {
        let start = start.expose_provenance();
        let range = (start, start.saturating_add(len));
        let mut ranges = self.lock();
        let (count, words_end) = ranges.entry(range).or_insert((0, range.1));
        *count += 1;
        if whole_words {
            *words_end = range.1.next_multiple_of(8);
        }
        Grant {
            writable: Arc::clone(self),
            range,
        }
    }

    /// Copies `data` to `address`, if one registration lets peers write all of it. As with
    /// an adapter, each aligned word is written whole.
    pub(super) fn write(&self, address: u64, mut data: &[u8]) -> bool {
        let mut at = address as usize;
        let Some(end) = at.checked_add(data.len()) else {
            return false;
        };
        // Held to the end, so that the registration stays.
        let ranges = self.lock();
        let mut before = ranges.range(..=(at, usize::MAX)).rev();
        let Some((&(first, _), &(_, last))) = before.find(|&(&(_, range_end), _)| end <= range_end)
        else {
            return false;
        };
        while let Some((&byte, rest)) = data.split_first() {
            let to: *mut u8 = std::ptr::with_exposed_provenance_mut(at);
            if let Some((word, rest)) = data.split_first_chunk()
                && to.cast::<u64>().is_aligned()
            {
                // SAFETY: the word is aligned, and inside a granted range.
                let target = unsafe { AtomicU64::from_ptr(to.cast()) };
                target.store(u64::from_ne_bytes(*word), Ordering::Release);
                (at, data) = (at + word.len(), rest);
            } else if let start = at & !7
                && first <= start
                && start + 8 <= last
            {
                // Other threads use the word as a whole, and atomics of two sizes must not meet.
                // SAFETY: the word is aligned, and inside a granted range.
                let target = unsafe { AtomicU64::from_ptr(to.with_addr(start).cast()) };
                let _ = target.fetch_update(Ordering::Release, Ordering::Relaxed, |old| {
                    let mut bytes = old.to_ne_bytes();
                    bytes[at - start] = byte;
                    Some(u64::from_ne_bytes(bytes))
                });
                (at, data) = (at + 1, rest);
            } else {
                // SAFETY: the byte is inside a granted range.
                unsafe { AtomicU8::from_ptr(to) }.store(byte, Ordering::Release);
                (at, data) = (at + 1, rest);
            }
        }
        true
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut ranges = self.writable.lock();
        match ranges.get_mut(&self.range) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => drop(ranges.remove(&self.range)),
        }
    }
}
