//! What a worker reports.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::error::{Error, Failure};
use crate::id::EndpointId;
use crate::memory::buffer::Buffer;
use crate::message::Message;
use crate::ring::Ring;
use crate::wireup::tcp::ConnectionRequest;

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
    pub(crate) fn new(
        token: u64,
        result: Result<(), Error>,
        buffer: Option<Buffer>,
        endpoint: Option<EndpointId>,
    ) -> Completion {
        Completion {
            token,
            result,
            buffer,
            endpoint,
            value: 0,
        }
    }

    /// The buffer of an operation that succeeded; an empty one if it took none.
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer, Error> {
        self.result.map(|()| self.buffer.unwrap_or_default())
    }
}

/// A receive that has no message yet.
pub(crate) struct Receive {
    pub(crate) token: u64,
    pub(crate) buffer: Buffer,
}

impl Receive {
    /// Its completion, for a message of `len` bytes of which the buffer has as many as fit.
    pub(crate) fn finish(mut self, from: EndpointId, tag: u64, len: usize) -> Completion {
        let result = self.buffer.fit(len);
        Completion {
            value: tag,
            ..Completion::new(self.token, result, Some(self.buffer), Some(from))
        }
    }

    /// Its completion without data, perhaps for a message that is lost.
    pub(crate) fn fail(mut self, error: Error, message: Option<(EndpointId, u64)>) -> Completion {
        let (result, (from, tag)) = (self.buffer.fit(0).and(Err(error)), message.unzip());
        Completion {
            value: tag.unwrap_or(0),
            ..Completion::new(self.token, result, Some(self.buffer), from)
        }
    }
}

/// The completion of an operation with a buffer that succeeded, in less than half the room of an event.
pub(crate) struct Success {
    pub(crate) token: u64,
    pub(crate) buffer: Buffer,
    pub(crate) endpoint: EndpointId,
    pub(crate) value: u64,
}

impl From<Success> for Event {
    #[inline(always)]
    fn from(success: Success) -> Event {
        Event::Done(Completion {
            token: success.token,
            result: Ok(()),
            buffer: Some(success.buffer),
            endpoint: Some(success.endpoint),
            value: success.value,
        })
    }
}

/// The events that the user has not taken, in order.
#[derive(Default)]
pub(crate) struct Events {
    /// These are older than all of `rest`.
    successes: Ring<Success>,
    rest: VecDeque<Event>,
    /// How many of `rest` are completions, and how many are active messages.
    completions: usize,
    messages: usize,
}

impl Events {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.successes.is_empty() && self.rest.is_empty()
    }

    #[inline]
    pub(crate) fn completions(&self) -> usize {
        self.successes.len() + self.completions
    }

    pub(crate) fn has_messages(&self) -> bool {
        self.messages != 0
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.completions += usize::from(matches!(event, Event::Done(_)));
        self.messages += usize::from(matches!(event, Event::Message(_)));
        self.rest.push_back(event);
    }

    pub(crate) fn complete(&mut self, done: Completion) {
        self.push(Event::Done(done));
    }

    #[inline(always)]
    pub(crate) fn succeed(&mut self, success: Success) {
        match self.rest.is_empty() {
            true => self.successes.push(success),
            false => self.push(success.into()),
        }
    }

    /// Completes a receive with a message whose bytes are here.
    #[inline(always)]
    pub(crate) fn fill(&mut self, mut receive: Receive, from: EndpointId, tag: u64, data: &[u8]) {
        if !receive.buffer.assign(data) {
            return self.fill_slowly(receive, from, tag, data);
        }
        let Receive { token, buffer } = receive;
        self.succeed(Success {
            token,
            buffer,
            endpoint: from,
            value: tag,
        });
    }

    #[cold]
    fn fill_slowly(&mut self, mut receive: Receive, from: EndpointId, tag: u64, data: &[u8]) {
        receive.buffer.write(0, data);
        self.complete(receive.finish(from, tag, data.len()));
    }

    /// The oldest event, if it came by `succeed`.
    #[inline(always)]
    pub(crate) fn pop_success(&mut self) -> Option<Success> {
        self.successes.pop()
    }

    pub(crate) fn pop(&mut self) -> Option<Event> {
        if let Some(success) = self.pop_success() {
            return Some(success.into());
        }
        let event = self.rest.pop_front()?;
        self.completions -= usize::from(matches!(event, Event::Done(_)));
        self.messages -= usize::from(matches!(event, Event::Message(_)));
        Some(event)
    }
}
