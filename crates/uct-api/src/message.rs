//! Received messages, and the pool of buffers that they arrive in.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use crate::memory::arena::Arena;
use crate::{AmId, Domain, Gauge, SetupError};

/// An active message, lent to [`Handler::on_am`](crate::Handler::on_am).
pub struct Message<'a> {
    // Not a reference: after `keep`, the bytes may be rewritten while the callback still runs.
    data: NonNull<[u8]>,
    id: AmId,
    pool: &'a mut RecvPool,
    origin: Origin<'a>,
}

/// Where the bytes of a [`Message`] lie.
pub enum Origin<'a> {
    /// Outside the pool, in a completion for one. Keeping the message copies it.
    Elsewhere,
    /// In the pool buffer whose big-endian address a receive descriptor holds here. Keeping the
    /// message puts a spare's address in its place.
    Posted(&'a mut [u8; 8]),
    /// In a buffer that the transport kept earlier. Keeping the message takes that buffer.
    Kept(&'a mut Option<RecvBuf>),
}

impl<'a> Message<'a> {
    /// The kind that the sender gave it.
    #[inline(always)]
    pub fn id(&self) -> AmId {
        self.id
    }

    /// Its bytes, any header first. They have no particular alignment.
    #[inline(always)]
    pub fn data(&self) -> &[u8] {
        // SAFETY: `RecvPool::message` requires the bytes to be valid and unchanged for `'a`, and
        // `keep`, which ends that, consumes `self`.
        unsafe { self.data.as_ref() }
    }

    /// Whether [`keep`](Message::keep) would succeed.
    pub fn can_keep(&self) -> bool {
        matches!(self.origin, Origin::Kept(Some(_))) || self.pool.kept() < self.pool.spares
    }

    /// Takes the message out of the callback, without a copy unless it is tiny. It is given back
    /// if [`max_kept`](crate::Capabilities::max_kept) buffers are kept already.
    #[inline]
    pub fn keep(mut self) -> Result<RecvBuf, Message<'a>> {
        if let Origin::Kept(held) = &mut self.origin
            && let Some(mut buf) = held.take()
        {
            buf.data = self.data;
            return Ok(buf);
        }
        let Some(spare) = self.pool.take_spare() else {
            return Err(self);
        };
        let arena = &self.pool.shared.arena;
        // SAFETY: a spare is one of the arena's buffers, which lie inside its mapping.
        let spare_start = unsafe { NonNull::new_unchecked(arena.buffer(spare)) };
        let (index, data) = if let Origin::Posted(address) = self.origin {
            *address = (spare_start.as_ptr().expose_provenance() as u64).to_be_bytes();
            (arena.index_of(self.data.cast()), self.data)
        } else {
            // SAFETY: the spare is ours alone, and `RecvPool::message` requires the data to fit it.
            unsafe { spare_start.copy_from_nonoverlapping(self.data.cast(), self.data.len()) };
            (
                spare,
                NonNull::slice_from_raw_parts(spare_start, self.data.len()),
            )
        };
        Ok(RecvBuf {
            data,
            index,
            shared: Arc::clone(&self.pool.shared),
        })
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id)
            .field("len", &self.data.len())
            .finish()
    }
}

/// The bytes of a kept message. It can move to another thread and outlive its interface; dropping
/// it returns the buffer.
pub struct RecvBuf {
    data: NonNull<[u8]>,
    index: u32,
    shared: Arc<Shared>,
}

// SAFETY: it owns its buffer alone, like a `Box<[u8]>`, and returns it through atomics.
unsafe impl Send for RecvBuf {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for RecvBuf {}

impl Deref for RecvBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer is neither posted nor spare while `self` lives, and `shared` keeps it
        // mapped.
        unsafe { self.data.as_ref() }
    }
}

impl DerefMut for RecvBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` is unique.
        unsafe { self.data.as_mut() }
    }
}

impl fmt::Debug for RecvBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvBuf")
            .field("len", &self.data.len())
            .finish()
    }
}

impl Drop for RecvBuf {
    #[inline]
    fn drop(&mut self) {
        let Shared {
            returned,
            next,
            returns,
            ..
        } = &*self.shared;
        let mut head = returned.load(Ordering::Relaxed);
        loop {
            next[self.index as usize].store(head, Ordering::Relaxed);
            match returned.compare_exchange_weak(
                head,
                self.index,
                Ordering::Release,
                Ordering::Relaxed,
            ) {
                Ok(_) => break,
                Err(newer) => head = newer,
            }
        }
        // After the push, so that `can_keep` never promises a spare that is not there yet.
        returns.fetch_add(1, Ordering::Release);
    }
}

const NONE: u32 = u32::MAX;

struct Shared {
    arena: Arena,
    /// A stack of dropped buffers. Any thread pushes; the pool takes it whole, so there is no ABA.
    returned: AtomicU32,
    next: Box<[AtomicU32]>,
    returns: AtomicUsize,
}

/// The receive buffers of an interface: one for each receive descriptor, and spares to put in
/// place of those that are kept.
pub struct RecvPool {
    shared: Arc<Shared>,
    spare: u32,
    spares: usize,
    takes: usize,
}

impl RecvPool {
    /// Buffers `0..posted` of the [`arena`](RecvPool::arena) are the transport's to post.
    pub fn new(
        domain: &Domain,
        posted: u32,
        spares: u32,
        size: usize,
    ) -> Result<RecvPool, SetupError> {
        let count = posted.saturating_add(spares);
        let arena = Arena::new(domain, count, size)?;
        let link = |index| if index < count { index } else { NONE };
        let next = (1..=count)
            .map(|index| AtomicU32::new(link(index)))
            .collect();
        let shared = Shared {
            arena,
            returned: NONE.into(),
            next,
            returns: 0.into(),
        };
        Ok(RecvPool {
            shared: Arc::new(shared),
            spare: link(posted),
            spares: spares as usize,
            takes: 0,
        })
    }

    /// The memory of the buffers.
    pub fn arena(&self) -> &Arena {
        &self.shared.arena
    }

    /// How many buffers are kept.
    pub fn gauge(&self) -> Gauge {
        Gauge::new("kept_buffers", self.kept(), self.spares)
    }

    /// Lends `data` as a message.
    ///
    /// # Safety
    /// `data` must be no longer than a buffer, and nothing may write it during `'a`. With
    /// [`Origin::Posted`] it must start inside the buffer of this pool that the descriptor names,
    /// which the device must not own during `'a`; with [`Origin::Kept`], it must lie in that buffer.
    #[inline(always)]
    pub unsafe fn message<'a>(
        &'a mut self,
        id: AmId,
        data: NonNull<[u8]>,
        origin: Origin<'a>,
    ) -> Message<'a> {
        Message {
            data,
            id,
            pool: self,
            origin,
        }
    }

    fn kept(&self) -> usize {
        self.takes
            .saturating_sub(self.shared.returns.load(Ordering::Acquire))
    }

    #[inline]
    fn take_spare(&mut self) -> Option<u32> {
        if self.spare == NONE {
            self.spare = self.shared.returned.swap(NONE, Ordering::Acquire);
        }
        let next = self
            .shared
            .next
            .get(self.spare as usize)?
            .load(Ordering::Relaxed);
        self.takes += 1;
        Some(std::mem::replace(&mut self.spare, next))
    }
}
