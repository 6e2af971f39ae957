//! Operations on memory that the adapter uses in place.

use mlx5_abi::Opcode;
use mlx5_abi::wqe::{BLOCK_SIZE, SEG_SIZE, flags};
use uct_api::transport::{Held, passes};
use uct_api::{AmId, Error, Limit, Refused, Remote, Span};

use super::ops::{Ending, Op};
use super::{AM_HEADER, Kind, Need, Operations, Route};
use crate::ring::Wqe;

/// # Safety
/// As for [`Wqe::push`].
#[inline(always)]
unsafe fn push_spans(wqe: &mut Wqe<'_>, spans: &[Span]) {
    for span in spans {
        // SAFETY: the caller's promise.
        unsafe { wqe.push_data(span.as_ptr(), span.len(), span.local_key()) }
    }
}

impl<R: Route> Operations<R> {
    /// The bytes and the data segments of `spans`.
    #[inline(always)]
    pub(super) fn measure(
        &mut self,
        spans: &[Span],
        max_spans: usize,
    ) -> Result<(usize, usize), Error> {
        Error::check_limit(Limit::Spans, spans.len(), max_spans)?;
        let (mut len, mut size) = (0usize, 0);
        for span in spans {
            self.0.resources().domain.check(span)?;
            len = len.saturating_add(span.len());
            size += if span.is_empty() { 0 } else { SEG_SIZE };
        }
        Ok((len, size))
    }

    /// The bytes of segments in a message's WQE.
    #[inline(always)]
    fn measure_message(&mut self, header: &[u8], spans: &[Span]) -> Result<usize, Error> {
        Error::check_limit(Limit::AmHeader, header.len(), Self::WQE.am_header)?;
        let (len, size) = self.measure(spans, Self::WQE.am_spans)?;
        let max = self.0.resources().sizes.segment - AM_HEADER;
        Error::check_limit(Limit::AmZcopy, len.saturating_add(header.len()), max)?;
        Ok(Wqe::inline_size(AM_HEADER + header.len()) + size)
    }

    /// [`measure`](Self::measure) for a put or a get.
    #[inline(always)]
    fn measure_transfer(&mut self, kind: Kind, spans: &[Span]) -> Result<(usize, usize), Error> {
        let (len, size) = self.measure(spans, Self::WQE.rma_spans)?;
        let sizes = &self.0.resources().sizes;
        let (min, max) = (sizes.min_device_get, sizes.max_message);
        if kind == Kind::Put {
            return Error::check_limit(Limit::PutZcopy, len, max).map(|()| (len, size));
        }
        Error::check_limit(Limit::GetZcopy, len, max)?;
        let is_on_device = |span: &Span| span.is_device_memory() && !span.is_empty();
        if len < min && spans.iter().any(is_on_device) {
            return Err(Error::TooShort { len, min });
        }
        Ok((len, size))
    }

    /// # Safety
    /// As for [`Ep::am_zcopy_raw`](uct_api::Ep::am_zcopy_raw), unless what `hold` makes of `buf`
    /// keeps the spans alive.
    #[inline(always)]
    pub(super) unsafe fn send_spans<B>(
        &mut self,
        id: AmId,
        header: &[u8],
        spans: impl AsRef<[Span]>,
        token: u64,
        buf: B,
        hold: impl FnOnce(B) -> Held,
    ) -> Result<(), Refused<B>> {
        let size = match self.measure_message(header, spans.as_ref()) {
            Ok(it) => it,
            Err(error) => return Err(Refused { error, buf }),
        };
        let (ep, has_room) = (self.0.id(), self.0.resources().ops.has_room());
        self.admit(
            self.need(Kind::Am, size, true),
            has_room,
            #[inline(always)]
            move |post| {
                let mut post = match post {
                    Ok(it) => it,
                    Err(error) => return Err(Refused { error, buf }),
                };
                let am_header = post.am_header(id);
                // SAFETY: the blocks were counted above, and the caller answers for the spans.
                unsafe {
                    post.write(
                        Opcode::SEND,
                        flags::SOLICITED,
                        0,
                        #[inline(always)]
                        |wqe| {
                            wqe.push_inline(am_header, &[header], header.len());
                            push_spans(wqe, spans.as_ref());
                        },
                    );
                }
                post.resources.counters.am_sent += 1;
                post.track(ep, Op::holding(Ending::Notify, token, hold(buf)));
                Ok(())
            },
        )
    }

    /// A put or a get.
    ///
    /// # Safety
    /// As for the raw form of that operation, unless what `hold` makes of `buf` keeps the spans alive.
    #[inline(always)]
    pub(super) unsafe fn transfer<B>(
        &mut self,
        kind: Kind,
        spans: impl AsRef<[Span]>,
        at: Remote,
        token: u64,
        buf: B,
        hold: impl FnOnce(B) -> Held,
    ) -> Result<(), Refused<B>> {
        let (len, size) = match self.measure_transfer(kind, spans.as_ref()) {
            Ok(it) => it,
            Err(error) => return Err(Refused { error, buf }),
        };
        let room = BLOCK_SIZE - 2 * SEG_SIZE;
        let address = self.0.address_size();
        let need = self.need(kind, SEG_SIZE + size, true);
        // SAFETY: either need counts the blocks, and the caller answers for the spans.
        unsafe {
            // A leaf of its own, where the size is a constant.
            if passes(address <= room) && size <= room - address {
                let need = Need { blocks: 1, ..need };
                return self.post_transfer(need, (spans, len), at, token, buf, hold);
            }
            self.post_transfer(need, (spans, len), at, token, buf, hold)
        }
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer), and `need` must have the blocks of these spans.
    #[inline(always)]
    unsafe fn post_transfer<B>(
        &mut self,
        need: Need,
        (spans, len): (impl AsRef<[Span]>, usize),
        at: Remote,
        token: u64,
        buf: B,
        hold: impl FnOnce(B) -> Held,
    ) -> Result<(), Refused<B>> {
        let (ep, resources) = (self.0.id(), self.0.resources());
        let is_get = need.kind == Kind::Read;
        let has_shared =
            resources.ops.has_room() && (!is_get || resources.reading < resources.max_reading);
        self.admit(
            need,
            has_shared,
            #[inline(always)]
            move |post| {
                let mut post = match post {
                    Ok(it) => it,
                    Err(error) => return Err(Refused { error, buf }),
                };
                let target = post.target(at);
                let opcode = if is_get {
                    post.resources.counters.gets += 1;
                    post.resources.reading += len;
                    Opcode::RDMA_READ
                } else {
                    post.resources.counters.puts += 1;
                    Opcode::RDMA_WRITE
                };
                // SAFETY: the caller answers for the blocks and the spans.
                unsafe {
                    post.write(
                        opcode,
                        0,
                        0,
                        #[inline(always)]
                        |wqe| {
                            wqe.push_target(target);
                            push_spans(wqe, spans.as_ref());
                        },
                    );
                }
                let mut op = Op::holding(Ending::Notify, token, hold(buf));
                op.read_len = if is_get { len as u32 } else { 0 };
                post.track(ep, op);
                Ok(())
            },
        )
    }
}
