//! A lock that costs its usual holder no atomic read-modify-write and no fence.
//!
//! One thread at a time posts and polls. But when a wire-up message comes over UCX's own UD, UCP
//! creates and connects endpoints on its async thread, while that thread carries on. So the rare
//! visitor pays for both sides, with a `membarrier` that acts as a fence in every other thread.

#![forbid(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

pub struct Gate {
    owner_is_inside: AtomicBool,
    is_visited: AtomicBool,
    visitors: Mutex<()>,
}

impl Gate {
    pub fn new() -> io::Result<Gate> {
        membarrier(MembarrierCommand::RegisterPrivateExpedited)?;
        Ok(Gate {
            owner_is_inside: false.into(),
            is_visited: false.into(),
            visitors: Mutex::new(()),
        })
    }

    /// Lets in the thread that posts and polls, which is not inside already.
    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        self.admit_owner();
        Entered(self)
    }

    /// Lets others in while the owner, who has entered, makes `call`.
    #[inline(always)]
    pub fn outside<T>(&self, call: impl FnOnce() -> T) -> T {
        self.owner_is_inside.store(false, Ordering::Release);
        let result = call();
        self.admit_owner();
        result
    }

    #[inline(always)]
    fn admit_owner(&self) {
        self.owner_is_inside.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        if self.is_visited.load(Ordering::Acquire) {
            self.wait_for_visitor();
        }
    }

    #[cold]
    fn wait_for_visitor(&self) {
        self.owner_is_inside.store(false, Ordering::Release);
        let _no_visitor = self.visitors.lock();
        self.owner_is_inside.store(true, Ordering::Relaxed);
    }

    /// Lets in any thread that is not inside already.
    pub fn visit(&self) -> Visit<'_> {
        let visit = Visit {
            gate: self,
            _turn: self.visitors.lock().unwrap_or_else(PoisonError::into_inner),
        };
        self.is_visited.store(true, Ordering::SeqCst);
        // Now either the owner's store is visible here, or its next load sees ours.
        membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered");
        while self.owner_is_inside.load(Ordering::Acquire) {
            std::thread::yield_now();
        }
        visit
    }
}

pub struct Entered<'a>(&'a Gate);

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.owner_is_inside.store(false, Ordering::Release);
    }
}

pub struct Visit<'a> {
    gate: &'a Gate,
    _turn: MutexGuard<'a, ()>,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.gate.is_visited.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn the_owner_and_a_visitor_are_never_inside_together() {
        const VISITS: u64 = 300;
        let (gate, count) = (Gate::new().unwrap(), AtomicU64::new(0));
        let add_one_slowly = |pause: fn()| {
            let before = count.load(Ordering::Relaxed);
            pause();
            count.store(before + 1, Ordering::Relaxed);
        };
        let entries = std::thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                for _ in 0..VISITS {
                    let _visit = gate.visit();
                    add_one_slowly(std::thread::yield_now);
                }
            });
            let mut entries = 0;
            while !visitor.is_finished() {
                let _entered = gate.enter();
                gate.outside(|| ());
                add_one_slowly(std::hint::spin_loop);
                entries += 1;
            }
            entries
        });
        assert_eq!(count.into_inner(), entries + VISITS);
    }
}
