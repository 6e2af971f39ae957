//! Every operation of RC and DC, as the WQE that it posts.

use mlx5_abi::wqe::{BLOCK_SIZE, SEG_SIZE, flags};
use mlx5_abi::{Opcode, RemoteAddrSeg};
use uct_api::transport::{Blocked, Held, Lend};
use uct_api::{AmId, Atomic, Buf, Ep, Error, Limit, Refused, Remote, Source, Span};

use super::limits::WqeLimits;
use super::ops::{Ending, Op};
use super::{AM_HEADER, Kind, Need, Post, Route};
use crate::ring::Wqe;

/// The endpoint of a transport whose policy is `R`.
pub struct Operations<R>(pub R);

/// The key and address of an atomic, or of a put that must be strictly ordered.
#[inline(always)]
pub(super) fn strict_target(at: Remote, atomic_offset: u16) -> RemoteAddrSeg {
    match at.key().atomic() {
        Some(key) => RemoteAddrSeg::new(at.addr().wrapping_add(atomic_offset.into()), key),
        None => RemoteAddrSeg::new(at.addr(), at.key().direct()),
    }
}

impl Post<'_> {
    #[inline(always)]
    fn target(&self, at: Remote) -> RemoteAddrSeg {
        if self.permit.strict_key {
            strict_target(at, self.destination.atomic_offset)
        } else {
            RemoteAddrSeg::new(at.addr(), at.key().direct())
        }
    }

    #[inline(always)]
    fn am_header(&self, id: AmId) -> [u8; AM_HEADER] {
        [0, id.get() | self.permit.am_bits]
    }
}

/// # Safety
/// As for [`Wqe::push`].
#[inline(always)]
unsafe fn push_spans(wqe: &mut Wqe<'_>, spans: &[Span]) {
    for span in spans {
        // SAFETY: the caller's promise.
        unsafe { wqe.push_data(span.as_ptr(), span.len(), span.local_key()) }
    }
}

/// Moves `buf` into its operation if `post` succeeds, and gives it back otherwise.
#[inline(always)]
fn lend<B: Lend>(
    buf: B,
    post: impl FnOnce(Span, &mut Option<B>) -> Result<(), Error>,
) -> Result<(), Refused<B>> {
    let span = buf.span();
    let mut buf = Some(buf);
    match (post(span, &mut buf), buf) {
        (Err(error), Some(buf)) => Err(Refused { error, buf }),
        _ => Ok(()),
    }
}

#[inline(always)]
fn hold<B: Lend>(buf: &mut Option<B>) -> Held {
    buf.take().map_or(Held::Nothing, Lend::hold)
}

impl<R: Route> Operations<R> {
    const WQE: WqeLimits = WqeLimits::new(R::MAX_ADDRESS);

    /// What a WQE needs that has `body` bytes after its address vector.
    #[inline(always)]
    pub(super) fn need(&self, kind: Kind, body: usize, signaled: bool) -> Need {
        Need {
            kind,
            blocks: Wqe::blocks_for(SEG_SIZE + self.0.address_size() + body),
            signaled,
        }
    }

    /// Refuses unless the interface `has` what `need` takes from it. The endpoint's own reasons,
    /// such as having failed, come first.
    #[inline(always)]
    fn require(&mut self, has: bool, need: Need) -> Result<(), Error> {
        if has {
            return Ok(());
        }
        self.0.probe(need)?;
        self.0.resources().note_shortage();
        Err(self.0.resources().refuse(Blocked::Shared))
    }

    /// Admits a WQE that comes with an operation record.
    #[inline(always)]
    pub(super) fn admit_tracked(&mut self, need: Need) -> Result<Post<'_>, Error> {
        let resources = self.0.resources();
        let has_room = resources.ops.has_room();
        self.require(has_room, need)?;
        self.0.admit(need)
    }

    /// The bytes and the data segments of `spans`.
    #[inline(always)]
    fn measure(&mut self, spans: &[Span], max_spans: usize) -> Result<(usize, usize), Error> {
        Error::check_limit(Limit::Spans, spans.len(), max_spans)?;
        let (mut len, mut size) = (0usize, 0);
        for span in spans {
            self.0.resources().domain.check(span)?;
            len = len.saturating_add(span.len());
            size += if span.is_empty() { 0 } else { SEG_SIZE };
        }
        Ok((len, size))
    }

    #[inline(always)]
    fn send_inline(
        &mut self,
        id: AmId,
        parts: &[&[u8]],
        len: usize,
        blocks: u16,
    ) -> Result<(), Error> {
        let mut post = self.0.admit(Need {
            kind: Kind::Am,
            blocks,
            signaled: false,
        })?;
        let header = post.am_header(id);
        post.resources.counters.am_sent += 1;
        // SAFETY: the caller counted `len` and `blocks`, and inline data names no memory.
        unsafe {
            post.write(Opcode::SEND, flags::SOLICITED, 0, |wqe| {
                wqe.push_inline(header, parts, len)
            })
        };
        Ok(())
    }

    #[inline(always)]
    fn write_inline(&mut self, data: &[u8], to: Remote, blocks: u16) -> Result<(), Error> {
        let mut post = self.0.admit(Need {
            kind: Kind::Put,
            blocks,
            signaled: false,
        })?;
        let target = post.target(to);
        post.resources.counters.puts += 1;
        // SAFETY: the caller counted `blocks`, and inline data names no memory.
        unsafe {
            post.write(Opcode::RDMA_WRITE, 0, 0, |wqe| {
                wqe.push(&target);
                if !data.is_empty() {
                    wqe.push_inline([], &[data], data.len());
                }
            });
        }
        Ok(())
    }

    /// Lends `pack` the next bounce buffer, less `skip` bytes, if `need` could be met.
    /// Returns the packed length, and whether that WQE must be signalled.
    #[inline(always)]
    fn pack(
        &mut self,
        mut need: Need,
        limit: Limit,
        skip: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(usize, bool), Error> {
        let resources = self.0.resources();
        let next = resources
            .free_bounce
            .last()
            .copied()
            .filter(|_| resources.ops.has_room());
        if resources.is_bounce_low() {
            need.signaled = true;
            resources.note_shortage();
        }
        self.0.probe(need)?;
        let resources = self.0.resources();
        let Some(bounce) = next else {
            return Err(resources.refuse(Blocked::Shared));
        };
        let room = resources.sizes.segment - skip;
        // SAFETY: the buffer is free, initialised, and a segment long.
        let len = pack(unsafe {
            std::slice::from_raw_parts_mut(resources.bounce.buffer(bounce).as_ptr().add(skip), room)
        });
        Error::check_limit(limit, len, room)?;
        Ok((len, need.signaled))
    }

    /// Posts a WQE whose data is the first `len` bytes of the next bounce buffer, which must exist.
    #[inline(always)]
    fn post_bounce(
        &mut self,
        need: Need,
        work: Bounced,
        len: usize,
        mut op: Op,
    ) -> Result<(), Error> {
        let ep = self.0.id();
        let mut post = self.0.admit(need)?;
        op.bounce = post
            .resources
            .free_bounce
            .pop()
            .expect("the caller checked for a buffer");
        let (buffer, key) = (
            post.resources.bounce.buffer(op.bounce),
            post.resources.bounce.local_key(),
        );
        let (opcode, flags, target) = match work {
            Bounced::Am(id) => {
                // SAFETY: the buffer was free until now, and is longer than the header.
                unsafe { buffer.cast().write(post.am_header(id)) };
                (Opcode::SEND, flags::SOLICITED, None)
            }
            Bounced::Rma(opcode, at) => (opcode, 0, Some(post.target(at))),
        };
        // SAFETY: the caller counted the blocks, and the record keeps the buffer until they complete.
        unsafe {
            post.write(opcode, flags, 0, |wqe| {
                if let Some(target) = &target {
                    wqe.push(target);
                }
                wqe.push_data(buffer.as_ptr(), len, key);
            });
        }
        post.queue.track(post.resources, ep, op);
        Ok(())
    }

    /// # Safety
    /// As for [`Ep::am_zcopy_raw`], unless what `held` returns keeps the spans alive.
    #[inline(always)]
    unsafe fn send_spans(
        &mut self,
        id: AmId,
        header: &[u8],
        spans: &[Span],
        token: u64,
        held: impl FnOnce() -> Held,
    ) -> Result<(), Error> {
        Error::check_limit(Limit::AmHeader, header.len(), Self::WQE.am_header)?;
        let (len, size) = self.measure(spans, Self::WQE.am_spans)?;
        let max = self.0.resources().sizes.segment - AM_HEADER;
        Error::check_limit(Limit::AmZcopy, len.saturating_add(header.len()), max)?;
        let ep = self.0.id();
        let need = self.need(
            Kind::Am,
            Wqe::inline_size(AM_HEADER + header.len()) + size,
            true,
        );
        let mut post = self.admit_tracked(need)?;
        let am_header = post.am_header(id);
        // SAFETY: the blocks were counted above, and the caller answers for the spans.
        unsafe {
            post.write(Opcode::SEND, flags::SOLICITED, 0, |wqe| {
                wqe.push_inline(am_header, &[header], header.len());
                push_spans(wqe, spans);
            });
        }
        post.resources.counters.am_sent += 1;
        let mut op = Op::new(Ending::Notify, token);
        op.held = held();
        post.queue.track(post.resources, ep, op);
        Ok(())
    }

    /// A zero-copy put or get.
    ///
    /// # Safety
    /// As for the raw form of that operation, unless what `held` returns keeps the spans alive.
    #[inline(always)]
    unsafe fn transfer(
        &mut self,
        kind: Kind,
        spans: &[Span],
        at: Remote,
        token: u64,
        held: impl FnOnce() -> Held,
    ) -> Result<(), Error> {
        let (len, size) = self.measure(spans, Self::WQE.rma_spans)?;
        let (ep, need) = (self.0.id(), self.need(kind, SEG_SIZE + size, true));
        let resources = self.0.resources();
        let (sizes, may_read) = (resources.sizes, resources.reading < resources.max_reading);
        let mut op = Op::new(Ending::Notify, token);
        let opcode = if kind == Kind::Read {
            Error::check_limit(Limit::GetZcopy, len, sizes.max_message)?;
            if len < sizes.min_device_get
                && spans
                    .iter()
                    .any(|span| span.is_device_memory() && !span.is_empty())
            {
                return Err(Error::TooShort {
                    len,
                    min: sizes.min_device_get,
                });
            }
            self.require(may_read, need)?;
            op.read_len = len as u32;
            Opcode::RDMA_READ
        } else {
            Error::check_limit(Limit::PutZcopy, len, sizes.max_message)?;
            Opcode::RDMA_WRITE
        };
        let mut post = self.admit_tracked(need)?;
        let target = post.target(at);
        // SAFETY: the blocks were counted above, and the caller answers for the spans.
        unsafe {
            post.write(opcode, 0, 0, |wqe| {
                wqe.push(&target);
                push_spans(wqe, spans);
            });
        }
        if kind == Kind::Read {
            post.resources.counters.gets += 1;
            post.resources.reading += len;
        } else {
            post.resources.counters.puts += 1;
        }
        op.held = held();
        post.queue.track(post.resources, ep, op);
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Bounced {
    Am(AmId),
    Rma(Opcode, Remote),
}

/// The size of the data segment for `len` bytes.
#[inline(always)]
fn data_size(len: usize) -> usize {
    if len == 0 { 0 } else { SEG_SIZE }
}

impl<R: Route> Ep for Operations<R> {
    #[inline(always)]
    fn am_short_iov(&mut self, id: AmId, parts: &[&[u8]]) -> Result<(), Error> {
        let len = parts
            .iter()
            .fold(0usize, |len, part| len.saturating_add(part.len()));
        // A leaf of its own for one block, which cannot wrap.
        if len.saturating_add(self.0.address_size())
            <= Wqe::inline_room(BLOCK_SIZE, SEG_SIZE + AM_HEADER)
        {
            return self.send_inline(id, parts, len, 1);
        }
        Error::check_limit(Limit::AmShort, len, Self::WQE.am_short)?;
        let need = self.need(Kind::Am, Wqe::inline_size(AM_HEADER + len), false);
        self.send_inline(id, parts, len, need.blocks)
    }

    #[inline]
    fn am_bcopy(
        &mut self,
        id: AmId,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        let need = self.need(Kind::Am, SEG_SIZE, false);
        let (len, signaled) = self.pack(need, Limit::AmBcopy, AM_HEADER, pack)?;
        let op = Op::new(Ending::FreeBounce, 0);
        self.post_bounce(
            Need { signaled, ..need },
            Bounced::Am(id),
            AM_HEADER + len,
            op,
        )?;
        self.0.resources().counters.am_sent += 1;
        Ok(len)
    }

    #[inline]
    fn am_zcopy<B: Source>(
        &mut self,
        id: AmId,
        header: &[u8],
        buf: B,
        token: u64,
    ) -> Result<(), Refused<B>> {
        // SAFETY: the operation holds the buffer.
        lend(buf, |span, buf| unsafe {
            self.send_spans(id, header, &[span], token, || hold(buf))
        })
    }

    #[inline]
    unsafe fn am_zcopy_raw(
        &mut self,
        id: AmId,
        header: &[u8],
        spans: &[Span],
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.send_spans(id, header, spans, token, Held::default) }
    }

    #[inline(always)]
    fn put_short(&mut self, data: &[u8], to: Remote) -> Result<(), Error> {
        if data.len() + self.0.address_size() <= Wqe::inline_room(BLOCK_SIZE, 2 * SEG_SIZE) {
            return self.write_inline(data, to, 1);
        }
        Error::check_limit(Limit::PutShort, data.len(), Self::WQE.put_short)?;
        let inline = if data.is_empty() {
            0
        } else {
            Wqe::inline_size(data.len())
        };
        self.write_inline(
            data,
            to,
            self.need(Kind::Put, SEG_SIZE + inline, false).blocks,
        )
    }

    #[inline]
    fn put_bcopy(
        &mut self,
        pack: impl FnOnce(&mut [u8]) -> usize,
        to: Remote,
    ) -> Result<usize, Error> {
        let (len, signaled) = self.pack(
            self.need(Kind::Put, 2 * SEG_SIZE, false),
            Limit::PutBcopy,
            0,
            pack,
        )?;
        let need = self.need(Kind::Put, SEG_SIZE + data_size(len), signaled);
        self.post_bounce(
            need,
            Bounced::Rma(Opcode::RDMA_WRITE, to),
            len,
            Op::new(Ending::FreeBounce, 0),
        )?;
        self.0.resources().counters.puts += 1;
        Ok(len)
    }

    #[inline]
    fn put_zcopy<B: Source>(&mut self, buf: B, to: Remote, token: u64) -> Result<(), Refused<B>> {
        // SAFETY: the operation holds the buffer.
        lend(buf, |span, buf| unsafe {
            self.transfer(Kind::Put, &[span], to, token, || hold(buf))
        })
    }

    #[inline]
    unsafe fn put_zcopy_raw(
        &mut self,
        spans: &[Span],
        to: Remote,
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Kind::Put, spans, to, token, Held::default) }
    }

    #[inline]
    fn get_bcopy(&mut self, len: usize, from: Remote, token: u64) -> Result<(), Error> {
        let need = self.need(Kind::Read, SEG_SIZE + data_size(len), true);
        let resources = self.0.resources();
        Error::check_limit(Limit::GetBcopy, len, resources.sizes.segment)?;
        let has_buffer = !resources.free_bounce.is_empty() && resources.ops.has_room();
        let may_read = resources.reading < resources.max_reading;
        self.require(has_buffer && may_read, need)?;
        let mut op = Op::new(Ending::LendBounce, token);
        op.read_len = len as u32;
        self.post_bounce(need, Bounced::Rma(Opcode::RDMA_READ, from), len, op)?;
        let resources = self.0.resources();
        resources.counters.gets += 1;
        resources.reading += len;
        Ok(())
    }

    #[inline]
    fn get_zcopy(&mut self, buf: Buf, from: Remote, token: u64) -> Result<(), Refused<Buf>> {
        // SAFETY: the operation holds the buffer, which is writable and has no other user.
        lend(buf, |span, buf| unsafe {
            self.transfer(Kind::Read, &[span], from, token, || hold(buf))
        })
    }

    #[inline]
    unsafe fn get_zcopy_raw(
        &mut self,
        spans: &[Span],
        from: Remote,
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Kind::Read, spans, from, token, Held::default) }
    }

    #[inline]
    fn atomic(&mut self, op: Atomic, at: Remote) -> Result<(), Error> {
        self.post_atomic(op, at, None)
    }

    #[inline]
    fn fetch_atomic(&mut self, op: Atomic, at: Remote, token: u64) -> Result<(), Error> {
        self.post_atomic(op, at, Some(token))
    }

    fn check(&mut self, token: u64) -> Result<(), Error> {
        let (ep, need) = (self.0.id(), self.need(Kind::Check, SEG_SIZE, true));
        let mut post = self.admit_tracked(need)?;
        post.send_probe();
        post.queue
            .track(post.resources, ep, Op::new(Ending::Probe, token));
        Ok(())
    }

    #[inline]
    fn fence(&mut self) {
        self.0.fence();
    }

    fn flush(&mut self, token: u64) -> Result<(), Error> {
        self.0.flush(token)
    }

    fn flush_remote(&mut self, token: u64) -> Result<(), Error> {
        self.read_flush_key(token)
    }

    fn cancel(&mut self, token: u64) -> Result<(), Error> {
        self.0.cancel(token)
    }

    fn invalidate(&mut self) {
        self.0.invalidate();
    }

    fn wait_turn(&mut self, token: u64) -> Result<(), Error> {
        self.0.wait_turn(token)
    }

    fn purge_waiters(&mut self, each: impl FnMut(u64)) {
        std::iter::from_fn(|| self.0.pop_waiter()).for_each(each);
    }
}
