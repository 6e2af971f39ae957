//! Tagged messages, as the WQEs that they post. Flow control does not count them, as in UCX.

use mlx5_abi::Opcode;
use mlx5_abi::tag::{Protocol, RendezvousHeader, TagHeader};
use mlx5_abi::wqe::{SEG_SIZE, flags};
use uct_api::transport::{Held, NO_TAGS, Parts};
use uct_api::{Error, Limit, Refused, Remote, RendezvousId, Span};
use zerocopy::IntoBytes;

use super::{HEADER, SPARE, Tags, header_room};
use crate::reliable::ops::{Ending, Op};
use crate::reliable::{AM_HEADER, Kind, Operations, Post, Route};
use crate::ring::Wqe;

/// What a message has besides its data.
#[derive(Clone, Copy)]
struct Envelope {
    header: TagHeader,
    immediate: Option<[u8; 4]>,
}

impl Envelope {
    /// An immediate's low half is the packet's, and its high half is the header's context.
    fn eager(tag: u64, immediate: u64) -> Envelope {
        Envelope {
            header: TagHeader {
                protocol: Protocol::EAGER,
                spare: [0; 3],
                context: ((immediate >> 32) as u32).to_ne_bytes(),
                tag: tag.to_ne_bytes(),
            },
            immediate: (immediate != 0).then_some((immediate as u32).to_ne_bytes()),
        }
    }

    /// # Safety
    /// As for [`Post::write`].
    #[inline(always)]
    unsafe fn send(&self, post: &mut Post<'_>, body: impl FnOnce(&mut Wqe<'_>)) {
        let opcode = self.immediate.map_or(Opcode::SEND, |_| Opcode::SEND_IMM);
        let immediate = self.immediate.map_or(0, u32::from_be_bytes);
        // SAFETY: the caller's promise.
        unsafe { post.write(opcode, flags::SOLICITED, immediate, body) }
    }
}

impl<R: Route> Operations<R> {
    const MAX_TAG_SHORT: usize = Self::WQE.am_short + AM_HEADER - HEADER;

    fn tags(&mut self) -> Result<&mut Tags, Error> {
        self.0.resources().tags.as_deref_mut().ok_or(NO_TAGS)
    }

    /// Sends the header and then `parts`, which must fit a WQE.
    fn send_tagged(
        &mut self,
        envelope: Envelope,
        parts: [&[u8]; 3],
        has_shared: bool,
    ) -> Result<(), Error> {
        let parts = [envelope.header.as_bytes(), parts[0], parts[1], parts[2]];
        let len = parts.iter().map(|part| part.len()).sum();
        let need = self.need(Kind::Tag, Wqe::inline_size(len), false);
        self.admit(need, has_shared, |post| {
            // SAFETY: the blocks were counted above, and inline data names no memory.
            unsafe { envelope.send(&mut post?, |wqe| wqe.push_inline([], &parts, len)) };
            Ok(())
        })
    }

    pub(in crate::reliable) fn send_tag_short(
        &mut self,
        tag: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        self.tags()?;
        Error::check_limit(Limit::TagShort, data.len(), Self::MAX_TAG_SHORT)?;
        self.send_tagged(Envelope::eager(tag, 0), [data, &[], &[]], true)
    }

    /// A request is an eager message with an immediate of zero, which no other has.
    pub(in crate::reliable) fn send_tag_request(
        &mut self,
        tag: u64,
        header: &[u8],
    ) -> Result<(), Error> {
        self.tags()?;
        Error::check_limit(Limit::RendezvousHeader, header.len(), Self::MAX_TAG_SHORT)?;
        let envelope = Envelope {
            immediate: Some([0; 4]),
            ..Envelope::eager(tag, 0)
        };
        self.send_tagged(envelope, [header, &[], &[]], true)
    }

    pub(in crate::reliable) fn send_tag_packed(
        &mut self,
        tag: u64,
        immediate: u64,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        self.tags()?;
        let (need, envelope) = (
            self.need(Kind::Tag, SEG_SIZE, false),
            Envelope::eager(tag, immediate),
        );
        let (buffer, len) = self.pack(need, Limit::TagEager, HEADER, pack)?;
        self.admit_packed(need, |post| {
            let key = post.resources.bounce.local_key();
            // SAFETY: the buffer is free and longer than the header, and is held next.
            unsafe {
                buffer.cast::<TagHeader>().write(envelope.header);
                envelope.send(post, |wqe| wqe.push_data(buffer, HEADER + len, key));
            }
        })?;
        Ok(len)
    }

    /// # Safety
    /// As for [`Ep::tag_eager_zcopy_raw`](uct_api::Ep::tag_eager_zcopy_raw), unless what `hold`
    /// makes of `buf` keeps the spans alive.
    pub(in crate::reliable) unsafe fn send_tag_spans<B>(
        &mut self,
        (tag, immediate): (u64, u64),
        spans: &[Span],
        token: u64,
        buf: B,
        hold: impl FnOnce(B) -> Held,
    ) -> Result<(), Refused<B>> {
        let size = match self.measure_tagged(spans) {
            Ok(size) => size,
            Err(error) => return Err(Refused { error, buf }),
        };
        let (ep, envelope) = (self.0.id(), Envelope::eager(tag, immediate));
        let need = self.need(Kind::Tag, Wqe::inline_size(HEADER) + size, true);
        let has_room = self.0.resources().ops.has_room();
        self.admit(need, has_room, |post| {
            let mut post = match post {
                Ok(post) => post,
                Err(error) => return Err(Refused { error, buf }),
            };
            // SAFETY: the blocks were counted above, and the caller answers for the spans.
            unsafe {
                envelope.send(&mut post, |wqe| {
                    wqe.push_inline([], &[envelope.header.as_bytes()], HEADER);
                    for span in spans {
                        wqe.push_data(span.as_ptr(), span.len(), span.local_key());
                    }
                });
            }
            post.track(ep, Op::holding(Ending::Notify, token, hold(buf)));
            Ok(())
        })
    }

    fn measure_tagged(&mut self, spans: &[Span]) -> Result<usize, Error> {
        let max = self.tags()?.max_zcopy;
        let (len, size) = self.measure(spans, Self::WQE.am_spans)?;
        Error::check_limit(Limit::TagEager, len, max).map(|()| size)
    }

    pub(in crate::reliable) fn offer(
        &mut self,
        tag: u64,
        header: &[u8],
        (data, len): (Remote, usize),
        token: u64,
    ) -> Result<RendezvousId, Error> {
        let tags = self.tags()?;
        let (back, next) = (tags.back, tags.offers.next_id());
        let room = header_room(back.is_some());
        Error::check_limit(Limit::RendezvousHeader, header.len(), room + SPARE)?;
        Error::check_limit(Limit::Rendezvous, len, self.0.resources().sizes.max_message)?;
        let id = next.unwrap_or(RendezvousId::from_parts(0));
        let (first, rest) = header.split_at(header.len().saturating_sub(room));
        let mut envelope = Envelope::eager(tag, 0);
        envelope.header.protocol = Protocol::RENDEZVOUS;
        envelope.header.context = id.into_parts().to_ne_bytes();
        envelope.header.spare[0] = first.len() as u8;
        envelope.header.spare[1..][..first.len()].copy_from_slice(first);
        let place = RendezvousHeader {
            addr: data.addr().into(),
            rkey: data.key().direct().into(),
            len: (len as u32).into(),
        };
        let parts = [place.as_bytes(), back.as_slice().as_bytes(), rest];
        self.send_tagged(envelope, parts, next.is_some())?;
        let ep = self.0.id();
        self.tags()?.offers.add(ep, token);
        Ok(id)
    }
}
