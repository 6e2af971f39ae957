//! What a worker reports.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use uct::RecvBuf;

use crate::ring::Ring;
use crate::wire::{Offer, WHOLE_HEAD};
use crate::{Buffer, ConnectionRequest, EndpointId, Error, Failure, Signal};

/// Something that has happened on a [`Worker`](crate::Worker).
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// An operation that took a token has ended.
    Done(Completion),
    /// An active message has arrived.
    Message(Message),
    /// A client of a listener asks to connect.
    Request(ConnectionRequest),
    /// A listener has turned a client away by itself.
    #[non_exhaustive]
    Refused {
        /// The client.
        client: SocketAddr,
        /// Why.
        reason: String,
    },
    /// A peer has connected by address, and this is the endpoint to it.
    Accepted(EndpointId),
    /// The peer has closed the endpoint by flush. This ends its id.
    #[non_exhaustive]
    Closed {
        /// The endpoint.
        endpoint: EndpointId,
        /// Its [`user_data`](crate::Options::user_data).
        user_data: u64,
    },
    /// The endpoint has failed, and all its operations have ended. This ends its id.
    #[non_exhaustive]
    Failed {
        /// The endpoint.
        endpoint: EndpointId,
        /// Its [`user_data`](crate::Options::user_data).
        user_data: u64,
        /// Why.
        failure: Arc<Failure>,
    },
}

/// The end of an operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The token that the operation was given.
    pub token: u64,
    /// Whether it succeeded.
    pub result: Result<(), Error>,
    /// The buffer that it was given, whether or not it succeeded. That of a receive has the length
    /// of what it received.
    pub buffer: Option<Buffer>,
    /// Its endpoint; for a receive, the one that the message came by, if one came.
    pub endpoint: Option<EndpointId>,
    /// The tag or header of a received message, or the word that an atomic found.
    pub value: u64,
}

impl Completion {
    /// The buffer of an operation that succeeded; an empty one if it took none.
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer, Error> {
        self.result.map(|()| self.buffer.unwrap_or_default())
    }
}

/// The completion of a receive that succeeded, in less than half the room of an event.
pub(crate) struct Received {
    pub(crate) token: u64,
    pub(crate) buffer: Buffer,
    pub(crate) endpoint: EndpointId,
    pub(crate) tag: u64,
}

impl From<Received> for Event {
    #[inline(always)]
    fn from(received: Received) -> Event {
        Event::Done(Completion {
            token: received.token,
            result: Ok(()),
            buffer: Some(received.buffer),
            endpoint: Some(received.endpoint),
            value: received.tag,
        })
    }
}

/// The events that the user has not taken, in order.
pub(crate) struct Events {
    /// These are older than all of `rest`.
    received: Ring<Received>,
    rest: VecDeque<Event>,
}

impl Events {
    pub(crate) fn new() -> Events {
        Events {
            received: Ring::new(),
            rest: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.received.len() + self.rest.len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.received.is_empty() && self.rest.is_empty()
    }

    pub(crate) fn has_completion(&self) -> bool {
        let is_done = |event| matches!(event, &Event::Done(_));
        !self.received.is_empty() || self.rest.iter().any(is_done)
    }

    pub(crate) fn push_back(&mut self, event: Event) {
        self.rest.push_back(event);
    }

    #[inline(always)]
    pub(crate) fn push_received(&mut self, received: Received) {
        match self.rest.is_empty() {
            true => self.received.push(received),
            false => self.push_back(received.into()),
        }
    }

    /// The oldest event, if it came by `push_received`.
    #[inline(always)]
    pub(crate) fn pop_received(&mut self) -> Option<Received> {
        self.received.pop_if(|_| true)
    }

    pub(crate) fn pop_front(&mut self) -> Option<Event> {
        self.pop_received()
            .map(Event::from)
            .or_else(|| self.rest.pop_front())
    }
}

/// The bytes of a message that came whole.
pub(crate) enum Payload {
    /// The packet, head and all, where the adapter put it.
    Kept(RecvBuf),
    Copied(Vec<u8>),
}

impl Payload {
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Payload::Kept(packet) => &packet[WHOLE_HEAD..],
            Payload::Copied(bytes) => bytes,
        }
    }
}

/// A message's bytes, or the means to fetch them.
pub(crate) enum Body {
    Here(Payload),
    Offered(Offer),
}

impl Body {
    pub(crate) fn len(&self) -> usize {
        match self {
            Body::Here(payload) => payload.bytes().len(),
            Body::Offered(offer) => offer.len,
        }
    }

    /// What it takes of its endpoint's window.
    pub(crate) fn charge(&self) -> usize {
        crate::wire::charge(match self {
            Body::Here(payload) => payload.bytes().len(),
            Body::Offered(_) => 0,
        })
    }
}

/// An active message. A long one is still with its sender: fetch it with
/// [`Worker::receive`](crate::Worker::receive), or drop it to decline.
pub struct Message {
    pub(crate) endpoint: EndpointId,
    pub(crate) header: u64,
    pub(crate) body: Body,
    /// Where to decline an offer that nobody has taken up.
    pub(crate) unclaimed: Option<Signal>,
}

#[allow(clippy::len_without_is_empty)]
impl Message {
    /// The endpoint that it came by, on which to reply.
    pub fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    /// The word that the sender gave it, to say what it is.
    pub fn header(&self) -> u64 {
        self.header
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.body.len()
    }

    /// Its bytes, if they came with it.
    pub fn data(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Here(payload) => Some(payload.bytes()),
            Body::Offered(_) => None,
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let (Some(signal), Body::Offered(offer)) = (&self.unclaimed, &self.body) {
            signal.decline(self.endpoint, offer.request);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("endpoint", &self.endpoint)
            .field("header", &self.header)
            .field("len", &self.len())
            .finish()
    }
}
