//! The endpoint of RC and DC. Each family of operations has a module that builds its WQEs.

use std::ops::Range;

use mlx5_abi::wqe::SEG_SIZE;
use uct_api::transport::{Held, Lend};
use uct_api::{AmId, Atomic, Buf, Ep, Error, Import, Refused, Remote, RendezvousId, Source, Span};

use super::dma::Direction;
use super::ops::{Ending, Op};
use super::{Kind, Route};

/// The endpoint of a transport whose policy is `R`.
pub struct Operations<R>(pub R);

#[inline(always)]
fn raw(posted: Result<(), Refused<()>>) -> Result<(), Error> {
    posted.map_err(|refused| refused.error)
}

impl<R> uct_api::transport::Sealed for Operations<R> {}

impl<R: Route> Ep for Operations<R> {
    #[inline(always)]
    fn am_short(&mut self, id: AmId, payload: &[u8]) -> Result<(), Error> {
        self.send_short(id, [payload])
    }

    #[inline(always)]
    fn am_short_with(&mut self, id: AmId, header: u64, payload: &[u8]) -> Result<(), Error> {
        self.send_short(id, [&header.to_ne_bytes()[..], payload])
    }

    #[inline(always)]
    fn am_short_iov(&mut self, id: AmId, parts: &[&[u8]]) -> Result<(), Error> {
        match *parts {
            // By value, a header's length stays a constant.
            [header, payload] => self.send_short(id, [header, payload]),
            _ => self.send_short(id, parts),
        }
    }

    #[inline(always)]
    fn am_bcopy(
        &mut self,
        id: AmId,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        self.send_packed(id, pack)
    }

    #[inline(always)]
    fn am_zcopy<B: Source>(
        &mut self,
        id: AmId,
        header: &[u8],
        buf: B,
        token: u64,
    ) -> Result<(), Refused<B>> {
        // SAFETY: the operation holds the buffer.
        unsafe { self.send_spans(id, header, [buf.span()], token, buf, B::hold) }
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
        raw(unsafe { self.send_spans(id, header, spans, token, (), |()| Held::Nothing) })
    }

    #[inline(always)]
    fn put_short(&mut self, data: &[u8], to: Remote) -> Result<(), Error> {
        self.write_short(data, to)
    }

    #[inline(always)]
    fn put_bcopy(
        &mut self,
        pack: impl FnOnce(&mut [u8]) -> usize,
        to: Remote,
    ) -> Result<usize, Error> {
        self.write_packed(pack, to)
    }

    #[inline(always)]
    fn put_zcopy<B: Source>(&mut self, buf: B, to: Remote, token: u64) -> Result<(), Refused<B>> {
        // SAFETY: the operation holds the buffer.
        unsafe { self.transfer(Kind::Put, [buf.span()], to, token, buf, B::hold) }
    }

    #[inline]
    unsafe fn put_zcopy_raw(
        &mut self,
        spans: &[Span],
        to: Remote,
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        raw(unsafe { self.transfer(Kind::Put, spans, to, token, (), |()| Held::Nothing) })
    }

    fn put_list<B: Source>(
        &mut self,
        buf: B,
        pieces: &[(Range<usize>, Remote)],
        token: u64,
    ) -> Result<(), Refused<B>> {
        let (whole, mut buf) = (buf.span(), Some(buf));
        let pieces = pieces.iter().map(|(range, to)| {
            let len = range.end.wrapping_sub(range.start);
            Ok((whole.slice(range.start, len)?, *to))
        });
        // SAFETY: the operation holds the buffer.
        let posted =
            unsafe { self.write_list(pieces, token, || buf.take().map_or(Held::Nothing, B::hold)) };
        match (posted, buf) {
            (Err(error), Some(buf)) => Err(Refused { error, buf }),
            _ => Ok(()),
        }
    }

    unsafe fn put_list_raw(&mut self, pieces: &[(Span, Remote)], token: u64) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.write_list(pieces.iter().copied().map(Ok), token, Held::default) }
    }

    fn dma_put<B: Source>(
        &mut self,
        buf: B,
        to: &Import,
        addr: u64,
        token: u64,
    ) -> Result<(), Refused<B>> {
        // SAFETY: it is no get.
        unsafe { self.copy(Direction::Put, buf, (to, addr), token) }
    }

    fn dma_get(
        &mut self,
        buf: Buf,
        from: &Import,
        addr: u64,
        token: u64,
    ) -> Result<(), Refused<Buf>> {
        // SAFETY: a `Buf` has no other user.
        unsafe { self.copy(Direction::Get, buf, (from, addr), token) }
    }

    fn next_psn(&mut self) -> Result<u32, Error> {
        self.0.next_psn()
    }

    #[inline]
    fn get_bcopy(&mut self, len: usize, from: Remote, token: u64) -> Result<(), Error> {
        self.read_to_bounce(len, from, token)
    }

    #[inline(always)]
    fn get_zcopy(&mut self, buf: Buf, from: Remote, token: u64) -> Result<(), Refused<Buf>> {
        // SAFETY: the operation holds the buffer, which is writable and has no other user.
        unsafe { self.transfer(Kind::Read, [buf.span()], from, token, buf, Held::Buf) }
    }

    #[inline]
    unsafe fn get_zcopy_raw(
        &mut self,
        spans: &[Span],
        from: Remote,
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        raw(unsafe { self.transfer(Kind::Read, spans, from, token, (), |()| Held::Nothing) })
    }

    #[inline(always)]
    fn atomic(&mut self, op: Atomic, at: Remote) -> Result<(), Error> {
        self.post_atomic(op, at, None)
    }

    #[inline(always)]
    fn fetch_atomic(&mut self, op: Atomic, at: Remote, token: u64) -> Result<(), Error> {
        self.post_atomic(op, at, Some(token))
    }

    fn tag_eager_short(&mut self, tag: u64, data: &[u8]) -> Result<(), Error> {
        self.send_tag_short(tag, data)
    }

    fn tag_eager_bcopy(
        &mut self,
        tag: u64,
        immediate: u64,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        self.send_tag_packed(tag, immediate, pack)
    }

    fn tag_eager_zcopy<B: Source>(
        &mut self,
        tag: u64,
        immediate: u64,
        buf: B,
        token: u64,
    ) -> Result<(), Refused<B>> {
        // SAFETY: the operation holds the buffer.
        unsafe { self.send_tag_spans((tag, immediate), &[buf.span()], token, buf, B::hold) }
    }

    unsafe fn tag_eager_zcopy_raw(
        &mut self,
        tag: u64,
        immediate: u64,
        spans: &[Span],
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.send_tag_spans((tag, immediate), spans, token, (), |()| Held::Nothing) }
            .map_err(|refused| refused.error)
    }

    fn tag_rendezvous(
        &mut self,
        tag: u64,
        header: &[u8],
        data: Remote,
        len: usize,
        token: u64,
    ) -> Result<RendezvousId, Error> {
        self.offer(tag, header, (data, len), token)
    }

    fn tag_rendezvous_request(&mut self, tag: u64, header: &[u8]) -> Result<(), Error> {
        self.send_tag_request(tag, header)
    }

    fn check(&mut self, token: u64) -> Result<(), Error> {
        let (ep, need) = (self.0.id(), self.need(Kind::Check, SEG_SIZE, true));
        let has_room = self.0.resources().ops.has_room();
        self.admit(need, has_room, |post| {
            let mut post = post?;
            post.send_probe();
            post.track(ep, Op::new(Ending::Probe, token));
            Ok(())
        })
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
