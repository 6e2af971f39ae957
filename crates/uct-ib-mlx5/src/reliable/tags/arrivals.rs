//! The receive loop of an interface that matches tags.

use mlx5_abi::tag::{
    ListCqe, MAX_RENDEZVOUS_REQUEST, Outcome, Protocol, RendezvousHeader, ReturnHeader, TagHeader,
};
use mlx5_abi::{Cqe64, CqeOpcode};
use uct_api::transport::{Finally, Parts};
use uct_api::{
    Content, Error, Handler, Matched, Remote, RemoteKey, RendezvousId, Unexpected, Unfinished,
};
use zerocopy::{FromBytes, IntoBytes};

use super::packets::{self, Piece};
use super::{Ended, SPARE, offers};
use crate::reliable::engine::BURST;
use crate::reliable::receiver::{Data, Receiver, drop_packet};
use crate::reliable::{AM_HEADER, Resources, Transport};
use crate::ring::Cqe;

impl Receiver {
    #[inline(never)]
    pub(in crate::reliable) fn poll_tagged<T: Transport>(
        &mut self,
        tx: &mut T,
        handler: &mut impl Handler,
    ) -> usize {
        let mut state = (self, tx, 0);
        let guard = Finally(
            &mut state,
            |(rx, tx, recycled): &mut (&mut Receiver, &mut T, u16)| {
                // In this order, or a message could find the CQ full.
                rx.cq.publish();
                rx.srq.publish(*recycled);
                let Resources { tags, doorbell, .. } = tx.resources();
                tags.iter_mut().for_each(|tags| tags.list.report(doorbell));
            },
        );
        let (rx, tx, recycled) = &mut *guard.0;
        let mut count = 0;
        while count < BURST
            && let Some(cqe) = rx.cq.pop()
        {
            count += 1;
            let outcome = Outcome(cqe.app_op);
            let piece = rx
                .packets
                .as_ref()
                .map_or(Piece::Whole, |_| Piece::of(&cqe));
            let took_wqe = match cqe.opcode() {
                CqeOpcode::RESP_ERR => true,
                CqeOpcode::REQ_ERR => false,
                _ if piece == Piece::Filler => true,
                _ => matches!(outcome, Outcome::NO_TAG | Outcome::UNEXPECTED),
            };
            if !took_wqe {
                on_entry(*tx, handler, cqe);
                continue;
            }
            // SAFETY: such a CQE names a buffer of this SRQ.
            let data = unsafe {
                if let Some(used) = &mut rx.packets {
                    packets::take(
                        cqe,
                        (&mut rx.srq, AM_HEADER + rx.max_payload),
                        used,
                        recycled,
                    )
                } else {
                    *recycled += 1;
                    Data::of_any(cqe, rx.srq.recycle(cqe.wqe_counter), rx.max_payload)
                }
            };
            // SAFETY: they are ours until the guard publishes.
            let bytes = data
                .as_ref()
                .map_or(&[][..], |data| unsafe { &*data.bytes() });
            if piece == Piece::Filler {
                continue;
            }
            if outcome == Outcome::UNEXPECTED && !cqe.is_error() {
                on_unexpected(*tx, handler, &cqe, bytes, piece);
            } else if piece != Piece::Whole {
                uct_support::log::warn!(
                    "dropped a packet of a longer message: does the peer set multi_packet?"
                );
                drop_packet(tx.resources(), &cqe);
            } else if let Ok((header, _)) = TagHeader::read_from_prefix(bytes)
                && header.protocol == Protocol::FINISHED
            {
                let id = RendezvousId::from_parts(u32::from_ne_bytes(header.context));
                let tags = tx.resources().tags.as_mut();
                if let Some(index) = tags.and_then(|tags| tags.offers.stop(id)) {
                    offers::complete(*tx, handler, index, Ok(()));
                }
            } else {
                rx.taken += 1;
                // SAFETY: the data is of this pool, and ours until the guard publishes.
                unsafe {
                    Data::deliver(data, &cqe, (&mut rx.pool, &mut rx.withheld), *tx, handler)
                };
            }
        }
        count
    }
}

/// `None` for a request, which is the only message whose packet has an immediate of zero.
fn immediate(cqe: &Cqe64, header: &TagHeader) -> Option<u64> {
    if cqe.opcode() != CqeOpcode::RESP_SEND_IMM {
        return Some(0);
    }
    let [high, low] = [header.context, cqe.imm_inval_pkey.to_bytes()].map(u32::from_ne_bytes);
    Some(u64::from(high) << 32 | u64::from(low)).filter(|&value| value != 0)
}

fn on_unexpected<T: Transport>(
    tx: &mut T,
    handler: &mut impl Handler,
    cqe: &Cqe64,
    bytes: &[u8],
    piece: Piece,
) {
    let Resources {
        tags: Some(tags),
        doorbell,
        ..
    } = tx.resources()
    else {
        return;
    };
    let is_dc = tags.back.is_some();
    if let Piece::Later { is_last } = piece {
        return handler.on_unexpected_part(tx, packets::part(cqe, bytes, is_dc, is_last));
    }
    let mut joined = [0; MAX_RENDEZVOUS_REQUEST];
    let message = TagHeader::read_from_prefix(bytes)
        .ok()
        .and_then(|(header, data)| {
            let content = match (header.protocol, immediate(cqe, &header)) {
                (Protocol::RENDEZVOUS, _) => rendezvous(&header, data, is_dc, &mut joined)?,
                _ if piece == Piece::First => {
                    let high_half = u32::from_ne_bytes(header.context);
                    let message = Unfinished::from_parts((packets::source(cqe, is_dc), high_half));
                    Content::Start { data, message }
                }
                (_, Some(immediate)) => Content::Eager { data, immediate },
                (_, None) => Content::Request { header: data },
            };
            Some((u64::from_ne_bytes(header.tag), content))
        });
    let late = tags
        .list
        .on_unexpected(message.map(|(tag, _)| tag), doorbell);
    match message {
        Some((tag, content)) => {
            handler.on_unexpected(tx, Unexpected::from_parts((tag, content, late)))
        }
        None => drop_packet(tx.resources(), cqe),
    }
}

/// Reads a rendezvous request, with the two parts of the sender's header put together in `joined`.
fn rendezvous<'a>(
    header: &TagHeader,
    body: &[u8],
    is_dc: bool,
    joined: &'a mut [u8],
) -> Option<Content<'a>> {
    let (place, rest) = RendezvousHeader::read_from_prefix(body).ok()?;
    let rest = rest.get(usize::from(is_dc) * size_of::<ReturnHeader>()..)?;
    let first = header.spare[1..=SPARE].get(..header.spare[0].into())?;
    let joined = joined.get_mut(..first.len() + rest.len())?;
    joined[..first.len()].copy_from_slice(first);
    joined[first.len()..].copy_from_slice(rest);
    Some(Content::Rendezvous {
        header: joined,
        from: Remote::new(place.addr.get(), RemoteKey::from_direct(place.rkey.get())),
        len: place.len.get() as usize,
    })
}

/// Takes a CQE about the list: a command's, or that of a message that matched.
fn on_entry<T: Transport>(tx: &mut T, handler: &mut impl Handler, cqe: Cqe<'_>) {
    let Some(tags) = &mut tx.resources().tags else {
        return;
    };
    let (index, outcome) = (cqe.app_info.get(), Outcome(cqe.app_op));
    if outcome == Outcome::CONSUMED_NOT_READ && !cqe.is_error() {
        tags.list.mark_unread(index);
    }
    // Whether the data came, if the receive ends here.
    let complete = match outcome {
        _ if cqe.is_error() => {
            tags.list.end_failed_command();
            return drop_packet(tx.resources(), &cqe);
        }
        Outcome::APPEND | Outcome::REMOVE | Outcome::SYNC => {
            let (result, _) = ListCqe::read_from_prefix(cqe.as_bytes()).unwrap_or_default();
            let removed =
                outcome == Outcome::REMOVE && result.success.get() & ListCqe::SUCCESS != 0;
            if let Some(index) = tags.list.end_command().filter(|_| removed) {
                fail(tx, handler, index, Error::Canceled);
            }
            return;
        }
        Outcome::CONSUMED | Outcome::CONSUMED_NOT_READ => None,
        Outcome::CONSUMED_WHOLE => Some(true),
        Outcome::EXPECTED => Some(!tags.list.is_unread(index)),
        Outcome::CONSUMED_WHOLE_NOT_READ | Outcome::CANCELED => Some(false),
        _ => return drop_packet(tx.resources(), &cqe),
    };
    if !matches!(outcome, Outcome::EXPECTED | Outcome::CANCELED) {
        let (header, _) = TagHeader::read_from_prefix(cqe.as_bytes()).unwrap_or_default();
        if let Some(token) = tags.list.consume(index, header) {
            // After a panic there, the receive must still end.
            let unwinding = Finally(&mut *tx, |tx: &mut T| {
                if complete.is_some() {
                    tx.resources()
                        .notify_tag(Ended::Receive(index, Error::Incomplete));
                }
            });
            handler.on_tag_consumed(unwinding.0, token);
            std::mem::forget(unwinding);
        }
    }
    match complete {
        Some(true) => succeed(tx, handler, index, cqe),
        Some(false) => fail(tx, handler, index, Error::Incomplete),
        None => {}
    }
}

fn succeed<T: Transport>(tx: &mut T, handler: &mut impl Handler, index: u16, cqe: Cqe<'_>) {
    let tags = tx.resources().tags.as_mut();
    let Some((receive, span, header)) = tags.and_then(|tags| tags.list.finish(index)) else {
        return;
    };
    let len = cqe.byte_cnt.get() as usize;
    if len > span.len() {
        return handler.on_tag_recv(tx, receive, Err(Error::Incomplete));
    }
    if let Some(data) = cqe.scattered().and_then(|bytes| bytes.get(..len)) {
        // SAFETY: the span is long enough, and the receive's until the handler has it. It is host
        // memory, or it would not have been admitted on a queue that scatters.
        unsafe { span.as_ptr().copy_from_nonoverlapping(data.as_ptr(), len) };
    }
    let immediate = immediate(&cqe, &header);
    let (tag, is_request) = (u64::from_ne_bytes(header.tag), immediate.is_none());
    let matched = Matched::from_parts((tag, immediate.unwrap_or(0), len, is_request));
    handler.on_tag_recv(tx, receive, Ok(matched));
}

pub(super) fn fail<T: Transport>(tx: &mut T, handler: &mut impl Handler, index: u16, error: Error) {
    let tags = tx.resources().tags.as_mut();
    if let Some((receive, ..)) = tags.and_then(|tags| tags.list.finish(index)) {
        handler.on_tag_recv(tx, receive, Err(error));
    }
}
