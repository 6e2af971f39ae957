//! The operations of an endpoint.

use mlx5_abi::DataSeg;
use mlx5_abi::wqe::SEG_SIZE;
use uct_api::transport::{Blocked, Held, likely};
use uct_api::{AmId, Cause, Ep, EpId, Error, Limit, Refused, Remote, Source, Span};
use uct_ib_mlx5::ring::Wqe;
use zerocopy::IntoBytes;

use crate::endpoint::{Endpoint, Link};
use crate::events::Event;
use crate::packets::{Kind, MAX_INLINE, Pending};
use crate::protocol::wire::{self, HEADER, PUT_HEADER};
use crate::send_queue::{ONE_BLOCK, Plain};
use crate::shared::{Need, Shared};

pub(crate) const MAX_SPANS: usize = 3;
pub(crate) const MAX_AM_HEADER: usize = MAX_INLINE - MAX_SPANS * SEG_SIZE;
pub(crate) const MAX_PUT: usize = MAX_INLINE - PUT_HEADER;
/// Payloads that two words cover, and whose segments exactly fill a WQE of one block.
const TINY: std::ops::RangeInclusive<usize> = 8..=16;
const _: () = assert!(
    Wqe::inline_size(HEADER + *TINY.start()) == ONE_BLOCK
        && Wqe::inline_size(HEADER + *TINY.end()) == ONE_BLOCK
);
/// Cancels beyond the bound on completions, so that an endpoint can always be given up.
const CANCEL_RESERVE: usize = 1024;

pub(crate) struct Operations<'a> {
    pub(crate) id: EpId,
    pub(crate) ep: &'a mut Endpoint,
    pub(crate) shared: &'a mut Shared,
}

impl Endpoint {
    /// Whether the next packet needs no check and no bookkeeping.
    #[inline(always)]
    fn plain(&self, shared: &Shared) -> Option<Plain> {
        if !likely(self.is_open()) {
            return None;
        }
        shared
            .queue
            .plain()
            .filter(|_| likely(shared.packets.is_ready()))
    }

    /// Admits a packet that is not plain, and returns its flag for an acknowledgement.
    #[inline(never)]
    fn admit_slowly(&mut self, shared: &mut Shared, need: Need) -> Result<u32, Error> {
        self.admit(shared, need)?;
        Ok(self.ask_flag(shared, need))
    }

    #[inline(never)]
    fn send_parts(&mut self, shared: &mut Shared, id: AmId, parts: &[&[u8]]) -> Result<(), Error> {
        self.send_am(shared, id, parts)
    }

    /// The same for one part, which then need not be in memory for the call.
    #[inline(never)]
    fn send_one_part(&mut self, shared: &mut Shared, id: AmId, part: &[u8]) -> Result<(), Error> {
        self.send_am(shared, id, &[part])
    }

    #[inline(always)]
    fn send_am(&mut self, shared: &mut Shared, id: AmId, parts: &[&[u8]]) -> Result<(), Error> {
        let (flags, len) = (wire::am_flags(id), total_len(parts));
        Error::check_limit(Limit::AmShort, len, MAX_INLINE)?;
        if let Some(plain) = self.plain(shared) {
            let header = self.take_header(flags);
            let segments = &mut shared.packets.push(&mut self.packets).segments;
            let size = segments.write(header, parts, len);
            let grh = || shared.routes.grh(self.route);
            shared.queue.post_plain(plain, self.to, grh, segments, size);
        } else if let [part] = *parts {
            self.send_slowly(shared, flags, &[part], len)?;
        } else {
            self.send_slowly(shared, flags, parts, len)?;
        }
        shared.counters.am_sent += 1;
        Ok(())
    }

    /// Sends `parts`, which have `len` bytes and fit inline, with every check.
    #[inline(never)]
    fn send_slowly(
        &mut self,
        shared: &mut Shared,
        flags: u32,
        parts: &[&[u8]],
        len: usize,
    ) -> Result<(), Error> {
        self.admit(shared, Need::Nothing)?;
        let flags = flags | self.ask_flag(shared, Need::Nothing);
        let header = self.take_header(flags);
        let segments = &mut shared.packets.push(&mut self.packets).segments;
        let size = segments.write(header, parts, len);
        let grh = shared.routes.grh(self.route);
        shared.queue.post(self.to, grh, &segments.0[..size], 0);
        self.note_sent(shared, flags);
        Ok(())
    }

    /// Posts an admitted packet that lies in a bounce buffer.
    #[inline(never)]
    fn post_pointer(
        &mut self,
        shared: &mut Shared,
        plain: Option<Plain>,
        segment: DataSeg,
        flags: u32,
    ) {
        let grh = shared.routes.grh(self.route);
        shared.queue.post(self.to, grh, segment.as_bytes(), 0);
        if plain.is_none() {
            self.note_sent(shared, flags);
        }
    }

    /// Sends a packet of `head` and `spans` whose acknowledgement completes `pending`.
    #[inline(always)]
    fn send_tracked(
        &mut self,
        shared: &mut Shared,
        flags: u32,
        head: &[u8],
        spans: &[Span],
        pending: Pending,
    ) {
        let flags = flags | wire::ACK_REQUEST;
        let header = self.take_header(flags);
        let packet = shared.packets.push(&mut self.packets);
        let mut size = packet.segments.write(header, &[head], head.len());
        for span in spans {
            size = packet
                .segments
                .point(size, span.as_ptr(), span.len(), span.local_key());
        }
        (packet.kind, packet.pending) = (Kind::Tracked(size as u8), Some(pending));
        self.special += 1;
        shared
            .borrowers
            .push_back((shared.queue.position(), self.id));
        let grh = shared.routes.grh(self.route);
        shared
            .queue
            .post(self.to, grh, &packet.segments.0[..size], 0);
        self.note_sent(shared, flags);
    }

    /// Checks all that a zero-copy message needs.
    #[inline]
    fn admit_spans(
        &mut self,
        shared: &mut Shared,
        head: &[u8],
        spans: &[Span],
    ) -> Result<(), Error> {
        Error::check_limit(Limit::AmHeader, head.len(), MAX_AM_HEADER)?;
        Error::check_limit(Limit::Spans, spans.len(), MAX_SPANS)?;
        let mut len = head.len();
        for span in spans {
            shared.domain.check(span)?;
            len = len.saturating_add(span.len());
        }
        Error::check_limit(Limit::AmZcopy, len, shared.max_payload)?;
        self.admit_slowly(shared, Need::Completion)?;
        Error::check_limit(Limit::AmZcopy, len, self.max_payload.into())
    }
}

#[inline(always)]
fn total_len(parts: &[&[u8]]) -> usize {
    let add = |len: usize, part: &&[u8]| len.saturating_add(part.len());
    parts.iter().fold(0, add)
}

impl Operations<'_> {
    #[inline(always)]
    fn pending(&self, token: u64, held: Held) -> Pending {
        Pending {
            ep: Some(self.id),
            token,
            held,
        }
    }

    /// Completes `token` when all that the endpoint has accepted is acknowledged.
    fn mark(&mut self, token: u64) -> Result<(), Error> {
        let pending = self.pending(token, Held::Nothing);
        let Operations { ep, shared, .. } = self;
        if !shared.has_event_room(0) {
            return Err(shared.refuse(None, Blocked::Shared));
        }
        if ep.packets.is_empty() && ep.link != Link::Queued {
            shared.push_event(Event::Done(pending, None));
            return Ok(());
        }
        ep.admit_marker(shared)?;
        let marker = shared.packets.push(&mut ep.packets);
        (marker.kind, marker.pending) = (Kind::Marker, Some(pending));
        ep.special += 1;
        shared.queue.close();
        ep.ask(shared);
        // At once, since the caller may do other work before it calls `progress`.
        if ep.owes_probe {
            ep.do_chores(shared, false);
        }
        Ok(())
    }
}

impl uct_api::transport::Sealed for Operations<'_> {}

impl Ep for Operations<'_> {
    #[inline(always)]
    fn am_short_iov(&mut self, id: AmId, parts: &[&[u8]]) -> Result<(), Error> {
        let Operations { ep, shared, .. } = self;
        let len = total_len(parts);
        if likely(TINY.contains(&len))
            && likely(!ep.to.is_extended())
            && let Some(plain) = ep.plain(shared)
        {
            let header = ep.take_header(wire::am_flags(id));
            let segments = &mut shared.packets.push(&mut ep.packets).segments;
            segments.write(header, parts, len);
            shared.counters.am_sent += 1;
            shared
                .queue
                .post_block(plain, ep.to, &segments.0[..ONE_BLOCK], ONE_BLOCK);
            return Ok(());
        }
        match *parts {
            [part] => ep.send_one_part(shared, id, part),
            // Inlined, so that a header's length stays a constant.
            [first, second] => ep.send_am(shared, id, &[first, second]),
            _ => ep.send_parts(shared, id, parts),
        }
    }

    #[inline]
    fn am_bcopy(
        &mut self,
        id: AmId,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        let Operations { ep, shared, .. } = self;
        let mut flags = wire::am_flags(id);
        let plain = ep
            .plain(shared)
            .filter(|_| shared.packets.has_plenty_of_buffers());
        if plain.is_none() {
            flags |= ep.admit_slowly(shared, Need::Buffer)?;
        }
        // Nothing is taken before `pack` returns, so its panic leaves nothing behind.
        let (index, buffer) = shared.packets.next_buffer().ok_or(Error::NoResource)?;
        let (front, payload) = buffer.split_first_chunk_mut().ok_or(Error::NoResource)?;
        let len = pack(payload);
        Error::check_limit(Limit::AmBcopy, len, ep.max_payload.into())?;
        let header = ep.take_header(flags);
        header.write(front);
        let start = buffer.as_ptr();
        let segment = shared.packets.take_buffer(start, HEADER + len);
        let packet = shared.packets.push(&mut ep.packets);
        packet.kind = Kind::Bounced(index, len as u16);
        packet.segments.set_header(header);
        ep.special += 1;
        shared.counters.am_sent += 1;
        match plain {
            Some(plain) if !ep.to.is_extended() => {
                shared
                    .queue
                    .post_block(plain, ep.to, segment.as_bytes(), SEG_SIZE);
            }
            plain => ep.post_pointer(shared, plain, segment, flags),
        }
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
        let spans = [buf.span()];
        if let Err(error) = self.ep.admit_spans(self.shared, header, &spans) {
            return Err(Refused { error, buf });
        }
        let pending = self.pending(token, buf.hold());
        self.ep
            .send_tracked(self.shared, wire::am_flags(id), header, &spans, pending);
        self.shared.counters.am_sent += 1;
        Ok(())
    }

    unsafe fn am_zcopy_raw(
        &mut self,
        id: AmId,
        header: &[u8],
        spans: &[Span],
        token: u64,
    ) -> Result<(), Error> {
        self.ep.admit_spans(self.shared, header, spans)?;
        let pending = self.pending(token, Held::Nothing);
        self.ep
            .send_tracked(self.shared, wire::am_flags(id), header, spans, pending);
        self.shared.counters.am_sent += 1;
        Ok(())
    }

    fn put_short(&mut self, data: &[u8], to: Remote) -> Result<(), Error> {
        if !self.shared.put {
            return Err(Error::Unsupported(
                "put_short unless its `put` setting is on",
            ));
        }
        Error::check_limit(Limit::PutShort, data.len(), MAX_PUT)?;
        let parts = [&to.addr().to_le_bytes(), data];
        self.ep
            .send_slowly(self.shared, wire::PUT, &parts, PUT_HEADER + data.len())?;
        self.shared.counters.puts += 1;
        Ok(())
    }

    /// The peer acts on packets in order anyway.
    #[inline]
    fn fence(&mut self) {}

    fn flush(&mut self, token: u64) -> Result<(), Error> {
        self.ep.check_usable(self.shared)?;
        self.mark(token)?;
        self.shared.counters.flushes += 1;
        Ok(())
    }

    fn cancel(&mut self, token: u64) -> Result<(), Error> {
        if !self
            .shared
            .has_event_room(self.shared.packets.limit() + CANCEL_RESERVE)
        {
            return Err(self.shared.refuse(None, Blocked::Shared));
        }
        self.ep.stop(self.shared, Some(self.id), Cause::Canceled);
        let done = Event::Done(self.pending(token, Held::Nothing), None);
        self.shared.push_event(done);
        Ok(())
    }

    fn check(&mut self, token: u64) -> Result<(), Error> {
        self.ep.check_usable(self.shared)?;
        // What is in flight already will show whether the peer answers.
        if !self.ep.packets.is_empty() || self.ep.link == Link::Queued {
            return self.mark(token);
        }
        self.ep.admit_slowly(self.shared, Need::Completion)?;
        let pending = self.pending(token, Held::Nothing);
        self.ep
            .send_tracked(self.shared, wire::PUT, &[0; PUT_HEADER], &[], pending);
        Ok(())
    }

    fn invalidate(&mut self) {
        let detail = format!("UD endpoint {:#x}", self.ep.id);
        self.ep
            .fail(self.shared, Some(self.id), Cause::Invalidated, detail);
    }

    fn wait_turn(&mut self, token: u64) -> Result<(), Error> {
        let Operations { ep, shared, .. } = self;
        match (ep.failure, ep.link) {
            (Some(cause), _) => return Err(Error::Failed(cause)),
            (None, Link::Unconnected) => return Err(Error::NotConnected),
            (None, _) => {}
        }
        // Lost waiters that the handler has not heard of yet count too, so that they stay bounded.
        let max = shared.arbiter.gauge().capacity;
        if !shared.has_event_room(max) {
            return Err(Error::TooManyWaiters { max });
        }
        shared.arbiter.push(ep.index(), &mut ep.waiters, token)?;
        shared.attention = true;
        ep.close_gate();
        Ok(())
    }

    fn purge_waiters(&mut self, each: impl FnMut(u64)) {
        std::iter::from_fn(|| self.shared.arbiter.pop(&mut self.ep.waiters)).for_each(each);
    }
}
