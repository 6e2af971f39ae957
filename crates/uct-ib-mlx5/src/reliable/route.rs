//! The seam between an operation and a transport's policy.

use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{GrhAv, Opcode, RemoteAddrSeg};
use uct_api::transport::{Blocked, NO_PSN};
use uct_api::{AmId, EpId, Error, Remote};

use super::ops::Op;
use super::{AM_HEADER, Permit, Resources, SendQueue};
use crate::PeerKeys;
use crate::ring::Wqe;

/// The kinds of operation that policy tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An active message, which flow control counts.
    Am,
    /// A put.
    Put,
    /// A get or an atomic.
    Read,
    /// A tagged message, which flow control does not count.
    Tag,
    /// A keepalive probe.
    Check,
}

/// What a WQE needs.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// Its kind.
    pub kind: Kind,
    /// Its size in blocks.
    pub blocks: u16,
    /// Whether it must have a completion of its own.
    pub signaled: bool,
}

/// Where a WQE goes, beyond its queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination<'a> {
    /// The [`BaseAv`](mlx5_abi::BaseAv), on a DCI. As aligned words, it stays in registers.
    pub base: Option<[u64; 2]>,
    /// Its second part, if `base` says that it is extended.
    pub grh: Option<&'a GrhAv>,
    /// The DCI stream channel.
    pub stream: u16,
    /// How far the peer's atomic keys shift its memory.
    pub atomic_offset: u16,
}

impl Destination<'_> {
    /// The bytes of address vector in each WQE.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.base.map_or(0, |base| size_of_val(&base)) + self.grh.map_or(0, size_of_val)
    }
}

/// The right to post one WQE, with all that it takes.
pub struct Post<'a> {
    /// The queue that gave `permit`.
    pub queue: &'a mut SendQueue,
    /// Its interface's resources.
    pub resources: &'a mut Resources,
    /// Room in both.
    pub permit: Permit,
    /// Where the WQE goes.
    pub destination: Destination<'a>,
}

impl Post<'_> {
    /// Writes and rings the WQE, whose segments after the address vector come from `body`.
    ///
    /// # Safety
    /// The WQE must take exactly the permit's blocks, and the adapter must be allowed to do what it
    /// says until it completes.
    #[inline(always)]
    pub(super) unsafe fn write(
        &mut self,
        opcode: Opcode,
        flags: u8,
        immediate: u32,
        body: impl FnOnce(&mut Wqe<'_>),
    ) {
        let Permit {
            blocks,
            flags: granted,
            ..
        } = self.permit;
        self.resources.spare_credits -= i32::from(blocks);
        let mut wqe = self.queue.ring.begin();
        // SAFETY: the permit says that the blocks are free and whether they are contiguous, and the
        // caller promises the rest.
        unsafe {
            if self.permit.contiguous {
                wqe.assume_contiguous();
            }
            if let Some(base) = self.destination.base {
                wqe.push_words(base);
            }
            if let Some(grh) = self.destination.grh {
                wqe.push(grh);
            }
            body(&mut wqe);
            let control = wqe
                .control(opcode, flags | granted)
                .with_imm(immediate.into());
            wqe.post(
                control.with_stream(self.destination.stream),
                blocks,
                &mut self.resources.doorbell,
            );
        }
    }

    /// The key and address of an atomic, or of a put that must be strictly ordered.
    #[inline(always)]
    pub(super) fn strict_target(&self, at: Remote) -> RemoteAddrSeg {
        let offset = self.destination.atomic_offset.into();
        match at.key().atomic() {
            Some(key) => RemoteAddrSeg::new(at.addr().wrapping_add(offset), key),
            None => RemoteAddrSeg::new(at.addr(), at.key().direct()),
        }
    }

    #[inline(always)]
    pub(super) fn target(&self, at: Remote) -> RemoteAddrSeg {
        if self.permit.strict_key {
            self.strict_target(at)
        } else {
            RemoteAddrSeg::new(at.addr(), at.key().direct())
        }
    }

    #[inline(always)]
    pub(super) fn am_header(&self, id: AmId) -> [u8; AM_HEADER] {
        [0, id.get() | self.permit.am_bits]
    }

    /// Records an operation that ends with the WQE just written.
    #[inline(always)]
    pub(super) fn track(&mut self, ep: EpId, op: Op) {
        self.queue.track(self.resources, ep, op);
    }

    /// The blocks of a message of `len` bytes after the header, for [`Post::send_control`].
    pub fn control_blocks(address_size: usize, len: usize) -> u16 {
        Wqe::blocks_for(SEG_SIZE + address_size + Wqe::inline_size(AM_HEADER + len))
    }

    /// Sends a message of the transport's own: the flow-control `bits`, then `payload`.
    ///
    /// # Panics
    /// If the permit is not for [`Post::control_blocks`].
    pub fn send_control(
        mut self,
        bits: u8,
        payload: &[u8],
        immediate: Option<u32>,
        solicited: bool,
    ) {
        assert_eq!(
            self.permit.blocks,
            Post::control_blocks(self.destination.size(), payload.len())
        );
        // Any code can make a permit that says otherwise.
        self.permit.contiguous = false;
        let opcode = if immediate.is_some() {
            Opcode::SEND_IMM
        } else {
            Opcode::SEND
        };
        let flags = if solicited { flags::SOLICITED } else { 0 };
        // SAFETY: the size was just checked, and inline data names no memory.
        unsafe {
            self.write(opcode, flags, immediate.unwrap_or(0), |wqe| {
                wqe.push_inline([0, bits], &[payload], payload.len());
            });
        }
    }

    /// The blocks of [`Post::send_probe`].
    pub fn probe_blocks(address_size: usize) -> u16 {
        Wqe::blocks_for(2 * SEG_SIZE + address_size)
    }

    /// Sends an empty write, which any live peer acknowledges.
    ///
    /// # Panics
    /// If the permit is not for [`Post::probe_blocks`].
    pub fn send_probe(&mut self) {
        assert_eq!(
            self.permit.blocks,
            Post::probe_blocks(self.destination.size())
        );
        self.permit.contiguous = false;
        // SAFETY: the size was just checked. An empty write names no memory, here or at the peer.
        unsafe {
            self.write(Opcode::RDMA_WRITE, 0, 0, |wqe| {
                wqe.push(&RemoteAddrSeg::new(0, 0))
            })
        };
    }
}

/// One endpoint's policy. [`Operations`](super::Operations) makes an [`Ep`](uct_api::Ep) of it, and
/// passes on the calls that post no data.
pub trait Route {
    /// The longest address vector of the transport, in bytes.
    const MAX_ADDRESS: usize;

    /// The endpoint.
    fn id(&self) -> EpId;

    /// The bytes of address vector in this endpoint's WQEs.
    fn address_size(&self) -> usize;

    /// What the peer's address says about its keys.
    fn peer_keys(&self) -> PeerKeys;

    /// Its interface's resources.
    fn resources(&mut self) -> &mut Resources;

    /// A copy of this borrow. A slow path takes one, so that the original can stay in registers.
    fn reborrow(&mut self) -> impl Route;

    /// [`admit`](Route::admit) where that is quick. This is inlined into every operation, and the
    /// more of the permit is constant, the less of that operation is left.
    fn admit_plainly(&mut self, need: Need) -> Option<Post<'_>>;

    /// Whether [`admit`](Route::admit) would succeed. Nothing is used up.
    fn probe(&mut self, need: Need) -> Result<(), Error>;

    /// Uses up the credits for a WQE, which the caller then posts.
    fn admit(&mut self, need: Need) -> Result<Post<'_>, Error>;

    /// If its queue holds bounce buffers: how a waiter learns that they are back.
    fn waits_for_bounces(&mut self) -> Option<Blocked>;

    /// See [`Ep::fence`](uct_api::Ep::fence).
    fn fence(&mut self);

    /// See [`Ep::flush`](uct_api::Ep::flush).
    fn flush(&mut self, token: u64) -> Result<(), Error>;

    /// See [`Ep::cancel`](uct_api::Ep::cancel).
    fn cancel(&mut self, token: u64) -> Result<(), Error>;

    /// See [`Ep::next_psn`](uct_api::Ep::next_psn).
    fn next_psn(&mut self) -> Result<u32, Error> {
        Err(NO_PSN)
    }

    /// See [`Ep::invalidate`](uct_api::Ep::invalidate).
    fn invalidate(&mut self);

    /// See [`Ep::wait_turn`](uct_api::Ep::wait_turn).
    fn wait_turn(&mut self, token: u64) -> Result<(), Error>;

    /// Removes the endpoint's first waiter.
    fn pop_waiter(&mut self) -> Option<u64>;
}
