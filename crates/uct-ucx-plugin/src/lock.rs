//! A lock that costs its usual holder no atomic read-modify-write and no fence.
//!
//! One thread at a time, the owner, posts and polls. But when a wire-up message comes over UCX's own
//! UD, UCP creates and connects endpoints on its async thread while the owner carries on. So the
//! lock is biased towards the owner, and the rare async caller pays for both sides.
//!
//! Each side sets its own flag and then reads the other's, as in Dekker's algorithm. That needs a
//! fence between the store and the load on both sides. The owner has only a compiler fence, and
//! the async caller supplies the real one with `membarrier`, which acts in every other thread.

#![forbid(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

pub struct BiasedLock {
    owner_holds: AtomicBool,
    async_wants: AtomicBool,
    async_callers: Mutex<()>,
}

impl BiasedLock {
    pub fn new() -> io::Result<BiasedLock> {
        membarrier(MembarrierCommand::RegisterPrivateExpedited)?;
        Ok(BiasedLock {
            owner_holds: false.into(),
            async_wants: false.into(),
            async_callers: Mutex::new(()),
        })
    }

    /// For the owner, which must not hold the lock already.
    #[inline(always)]
    pub fn lock(&self) -> OwnerGuard<'_> {
        self.acquire();
        OwnerGuard(self)
    }

    /// Releases the lock, which the owner holds, for the time of `call`.
    #[inline(always)]
    pub fn unlocked<T>(&self, call: impl FnOnce() -> T) -> T {
        self.owner_holds.store(false, Ordering::Release);
        let result = call();
        self.acquire();
        result
    }

    #[inline(always)]
    fn acquire(&self) {
        self.owner_holds.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        if self.async_wants.load(Ordering::Acquire) {
            self.wait_for_async();
        }
    }

    #[cold]
    fn wait_for_async(&self) {
        self.owner_holds.store(false, Ordering::Release);
        let _no_async_caller = self.async_callers.lock();
        self.owner_holds.store(true, Ordering::Relaxed);
    }

    /// For any thread that does not hold the lock already.
    pub fn lock_async(&self) -> AsyncGuard<'_> {
        let guard = AsyncGuard {
            lock: self,
            _turn: self
                .async_callers
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        };
        self.async_wants.store(true, Ordering::SeqCst);
        // Now either the owner's store is visible here, or its next load sees ours.
        membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered");
        while self.owner_holds.load(Ordering::Acquire) {
            std::thread::yield_now();
        }
        guard
    }
}

pub struct OwnerGuard<'a>(&'a BiasedLock);

impl Drop for OwnerGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.owner_holds.store(false, Ordering::Release);
    }
}

pub struct AsyncGuard<'a> {
    lock: &'a BiasedLock,
    _turn: MutexGuard<'a, ()>,
}

impl Drop for AsyncGuard<'_> {
    fn drop(&mut self) {
        self.lock.async_wants.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[test]
    fn the_owner_and_another_thread_never_hold_it_together() {
        const ASYNC_LOCKS: u64 = 300;
        let (lock, count) = (BiasedLock::new().unwrap(), AtomicU64::new(0));
        let add_one_slowly = |pause: fn()| {
            let before = count.load(Ordering::Relaxed);
            pause();
            count.store(before + 1, Ordering::Relaxed);
        };
        let owner_locks = std::thread::scope(|scope| {
            let async_thread = scope.spawn(|| {
                for _ in 0..ASYNC_LOCKS {
                    let _locked = lock.lock_async();
                    add_one_slowly(std::thread::yield_now);
                }
            });
            let mut owner_locks = 0;
            while !async_thread.is_finished() {
                let _locked = lock.lock();
                lock.unlocked(|| ());
                add_one_slowly(std::hint::spin_loop);
                owner_locks += 1;
            }
            owner_locks
        });
        assert_eq!(count.into_inner(), owner_locks + ASYNC_LOCKS);
    }
}
