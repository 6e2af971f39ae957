//! Operations that could not end at once, from their acceptance to their one completion.

use uct::Atomic;

use crate::endpoint::{Farewell, State};
use crate::memory::Exposed;
use crate::transfer::Transfer;
use crate::wire::{Class, Offer, Packet};
use crate::worker::Core;
use crate::{Buffer, Completion, EndpointId, Error, Event, RegionKey};

/// Copies up to this long have buffers that are used again.
const SPARE_SIZE: usize = 16 << 10;
const SPARES: usize = 256;

/// What a request has yet to post.
pub(crate) enum Work {
    Send {
        class: Class,
        tag: u64,
    },
    /// Gets an offered message, or asks for it.
    Fetch(Offer),
    Put(RegionKey, usize),
    Get(RegionKey, usize),
    Atomic(RegionKey, usize, Atomic),
    /// Flushes the lanes from this one on.
    Flush(usize),
    Fence,
    /// Answers the peer's `Sync`.
    Acknowledge(u64),
    Transfer(Transfer),
}

/// What a request waits for, besides its lane operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    /// `Done`, `Decline` or `Pull`.
    Verdict,
    Done,
    /// The rest of its buffer, as `Data`.
    Data,
}

pub(crate) struct Request {
    /// What the peer knows it by: its key, and a count of requests above that. Never 0.
    pub(crate) id: u64,
    pub(crate) endpoint: EndpointId,
    /// Its index in the endpoint's list.
    place: usize,
    /// Without one, nobody is told of its end, and any buffer is the worker's copy.
    pub(crate) token: Option<u64>,
    pub(crate) work: Work,
    pub(crate) buffer: Option<Buffer>,
    /// Where the bytes are, if a peer's get asked for them.
    pub(crate) region: Option<(Exposed, usize)>,
    pub(crate) queued: bool,
    /// Lane operations that have not completed. The buffer must stay until they have.
    pub(crate) in_flight: usize,
    pub(crate) awaits: Awaits,
    /// Whether a lane operation has failed, so that it waits for the end of its endpoint.
    pub(crate) broken: bool,
    /// Bytes that the CPU has copied into the buffer.
    pub(crate) filled: usize,
    /// Whether the peer has a key to the buffer.
    pub(crate) offered: bool,
    /// Whether the endpoint's queue waits for it.
    pub(crate) is_fence: bool,
    /// Whether the peer asked for it.
    is_service: bool,
    /// The peer's request to answer when this one ends.
    pub(crate) answers: Option<u64>,
    pub(crate) value: u64,
    pub(crate) result: Result<(), Error>,
}

impl Request {
    /// The token of its lane operations.
    pub(crate) fn key(&self) -> u64 {
        self.id & u64::from(u32::MAX)
    }

    pub(crate) fn len(&self) -> usize {
        self.buffer.as_ref().map_or(0, Buffer::len)
    }
}

/// Which of an endpoint's two queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Line {
    User,
    Service,
}

impl Core {
    /// Checks that the user may begin an operation on the endpoint.
    pub(crate) fn admit(&self, id: EndpointId) -> Result<(), Error> {
        let ep = self.endpoints.get(id)?;
        if ep.is_over() || ep.farewell != Farewell::NotBegun {
            return Err(ep.error());
        }
        self.check_room()
    }

    #[inline(always)]
    pub(crate) fn check_room(&self) -> Result<(), Error> {
        match self.requests.len() + self.events.len() < self.max_requests {
            true => Ok(()),
            false => Err(Error::NoResource("max_requests")),
        }
    }

    /// The worker's own copy of `data`, for a request without a token.
    pub(crate) fn copy(&mut self, data: &[u8]) -> Result<Buffer, Error> {
        if self.copied != 0 && self.copied + data.len() > self.config.max_copied {
            return Err(Error::NoResource("max_copied"));
        }
        let mut buffer = match self.spares.pop_if(|_| data.len() <= SPARE_SIZE) {
            Some(spare) if (data.len()..=4 * data.len() + 64).contains(&spare.capacity()) => spare,
            _ => {
                let mut bytes = Vec::new();
                let reserved = bytes.try_reserve_exact(data.len());
                reserved
                    .map_err(|error| Error::io(format_args!("copy {} bytes", data.len()), error))?;
                bytes.extend_from_slice(data);
                self.copied += data.len();
                return Ok(bytes.into());
            }
        };
        buffer.fit(data.len())?;
        buffer.write(0, data);
        self.copied += data.len();
        Ok(buffer)
    }

    /// Queues a request on an endpoint that is not over. The caller sees to its being pumped.
    pub(crate) fn enqueue(
        &mut self,
        endpoint: EndpointId,
        line: Line,
        work: Work,
        buffer: Option<Buffer>,
        token: Option<u64>,
    ) -> &mut Request {
        let (ep, slot) = (
            &mut self.endpoints.all[endpoint.index()],
            self.requests.vacant_entry(),
        );
        let key = slot.key();
        match line {
            Line::User => {
                ep.queue.push_back(key);
                ep.gate = None;
            }
            Line::Service => ep.service.push_back(key),
        }
        ep.requests.push(key);
        let is_service = matches!(line, Line::Service);
        self.max_requests += usize::from(is_service);
        self.request_count = self.request_count.checked_add(1).unwrap_or(1);
        slot.insert(Request {
            id: u64::from(self.request_count) << 32 | key as u64,
            endpoint,
            place: ep.requests.len() - 1,
            token,
            work,
            buffer,
            region: None,
            queued: true,
            in_flight: 0,
            awaits: Awaits::Nothing,
            broken: false,
            filled: 0,
            offered: false,
            is_fence: false,
            is_service,
            answers: None,
            value: 0,
            result: Ok(()),
        })
    }

    /// Ends the request, if it has nothing left to post or to wait for.
    pub(crate) fn settle(&mut self, key: usize) {
        let request = &self.requests[key];
        if request.queued
            || request.broken
            || request.in_flight != 0
            || request.awaits != Awaits::Nothing
        {
            return;
        }
        let Request {
            endpoint,
            place,
            token,
            mut buffer,
            offered,
            is_fence,
            is_service,
            answers,
            value,
            result,
            ..
        } = self.requests.remove(key);
        let ep = &mut self.endpoints.all[endpoint.index()];
        ep.requests.swap_remove(place);
        if let Some(&moved) = ep.requests.get(place) {
            self.requests[moved].place = place;
        }
        ep.fenced &= !is_fence;
        self.max_requests -= usize::from(is_service);
        let leaving = ep.farewell != Farewell::NotBegun || ep.state == State::Discarded;
        if is_fence || leaving && ep.requests.is_empty() {
            self.endpoints.schedule(endpoint.index());
        }
        if let Some(request) = answers {
            self.endpoints
                .note(endpoint, Packet::Done { request, value: 0 });
        }
        // The peer may still be reading, and must not take what the user writes next for the message.
        if let Some(buffer) = buffer.as_mut().filter(|_| offered && result.is_err()) {
            buffer.unpin();
        }
        match (token, buffer) {
            (Some(token), buffer) => {
                let endpoint = Some(endpoint);
                let done = Completion {
                    token,
                    result,
                    buffer,
                    endpoint,
                    value,
                };
                self.events.push_back(Event::Done(done));
            }
            (None, Some(copy)) => {
                self.copied -= copy.len();
                // One that a peer has a key to must not hold another peer's message.
                if copy.capacity() <= SPARE_SIZE && self.spares.len() < SPARES && !offered {
                    self.spares.push(copy);
                }
            }
            (None, None) => {}
        }
    }
}
