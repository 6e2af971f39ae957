//! Making the values of tag matching, which applications can only receive.

#![allow(missing_docs, reason = "each is named for its type")]

use crate::{
    Buf, Content, End, Matched, Part, Receive, ReceiveId, RendezvousId, SenderId, Unexpected,
    Unfinished,
};

pub fn receive_id(bits: u64) -> ReceiveId {
    ReceiveId(bits)
}

pub fn receive_bits(id: ReceiveId) -> u64 {
    id.0
}

pub fn rendezvous_id(bits: u32) -> RendezvousId {
    RendezvousId(bits)
}

pub fn rendezvous_bits(id: RendezvousId) -> u32 {
    id.0
}

pub fn sender_id(bits: u64) -> SenderId {
    SenderId(bits)
}

pub fn receive(token: u64, buf: Option<Buf>) -> Receive {
    Receive { token, buf }
}

pub fn matched(tag: u64, immediate: u64, len: usize, is_request: bool) -> Matched {
    Matched {
        tag,
        immediate,
        len,
        is_request,
    }
}

pub fn unexpected(tag: u64, content: Content<'_>, late: Option<Receive>) -> Unexpected<'_> {
    Unexpected { tag, content, late }
}

pub fn unfinished(source: SenderId, high_half: u32) -> Unfinished {
    Unfinished { source, high_half }
}

/// The last part has an `end`, which holds the low half of the immediate if there is one.
pub fn part(source: SenderId, data: &[u8], end: Option<Option<u32>>) -> Part<'_> {
    let end = end.map(End);
    Part { source, data, end }
}
