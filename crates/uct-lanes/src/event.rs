//! What a worker reports.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use uct::RecvBuf;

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
    Refused {
        /// The client.
        client: SocketAddr,
        /// Why.
        cause: String,
    },
    /// A peer has connected by address, and this is the endpoint to it.
    Accepted(EndpointId),
    /// The peer has closed the endpoint by flush. This ends its id.
    Closed {
        /// The endpoint.
        endpoint: EndpointId,
        /// Its [`user_data`](crate::Options::user_data).
        user_data: u64,
    },
    /// The endpoint has failed, and all its operations have ended. This ends its id.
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
    pub fn into_buffer(self) -> Result<Buffer, Error> {
        self.result.map(|()| self.buffer.unwrap_or_default())
    }
}

/// The bytes of a message that came whole.
pub(crate) enum Payload {
    /// The packet, head and all, where the adapter put it.
    Kept(RecvBuf),
    Copied(Vec<u8>),
}

impl Payload {
    pub(crate) fn take(packet: uct::Message<'_>) -> Payload {
        match packet.keep() {
            Ok(kept) => Payload::Kept(kept),
            Err(packet) => Payload::Copied(packet.data()[WHOLE_HEAD..].to_vec()),
        }
    }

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
