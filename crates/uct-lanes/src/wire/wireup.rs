//! Wire-up messages. They travel over UD, or over a socket. An endpoint is named by its whole id.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::address::WorkerAddress;
use super::frame;
use crate::config::{MAX_DEVICES, MAX_LANES, MAX_RAILS, MAX_STRIPES};

/// What each side says of its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) endpoint: u64,
    /// Counts the worker's endpoints, so that a repeated request is told from a new one.
    pub(crate) serial: u64,
    /// The credit that the receiver starts with.
    pub(crate) credit: usize,
    /// One more than the longest eager message that the sender will ever give credit for.
    pub(crate) eager_limit: usize,
    pub(crate) keepalive: bool,
}

/// The client asks for an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Request {
    /// The uid of the worker that it is for, or 0 over a socket.
    pub(crate) worker: u64,
    pub(crate) from: WorkerAddress,
    pub(crate) greeting: Greeting,
    pub(crate) client_id: u64,
    /// Whether it is apart from the one endpoint that two workers share.
    pub(crate) separate: bool,
    pub(crate) max_rails: u8,
    /// How long the client goes on waiting.
    pub(crate) timeout: Duration,
    /// How many endpoints the client has, and how many others use each of its devices.
    pub(crate) endpoints: u32,
    pub(crate) load: [u32; MAX_DEVICES],
}

/// One lane, by the indexes of its interfaces in the two workers' addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LaneChoice {
    pub(crate) server: u8,
    pub(crate) client: u8,
    pub(crate) path: u8,
    /// The lanes of one pair of devices have one number. A lane that is only for atomics has none.
    pub(crate) rail: Option<u8>,
}

/// The server has chosen lanes, and made its ends of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) to: u64,
    pub(crate) from: WorkerAddress,
    pub(crate) greeting: Greeting,
    /// Counts the server's offers to this endpoint. A later one replaces an earlier one.
    pub(crate) attempt: u32,
    pub(crate) lanes: Vec<LaneChoice>,
    pub(crate) ends: Vec<LaneEnd>,
}

/// What the other side needs of one end of a lane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LaneEnd {
    /// The address of the transport's endpoint, on RC and UD.
    Paired(Vec<u8>),
    /// Nothing, on DC.
    Unpaired,
    /// On a DC lane 0, the packed place of the endpoint's liveness word.
    Watched([u8; 16]),
}

/// The client's answer to an offer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) to: u64,
    pub(crate) from: u64,
    pub(crate) attempt: u32,
    /// Its end of each lane, all connected; or a lane that it cannot have, and why.
    pub(crate) ends: Result<Vec<LaneEnd>, (u8, String)>,
}

/// A refusal, or the end of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reset {
    pub(crate) to: u64,
    /// The endpoint that has ended, or 0 if there never was one.
    pub(crate) from: u64,
    /// Whether it only answers an offer that nobody was waiting for.
    pub(crate) unasked: bool,
    pub(crate) reason: String,
}

impl Reset {
    pub(crate) fn new(to: u64, from: u64, reason: impl ToString) -> Reset {
        Reset {
            to,
            from,
            unasked: false,
            reason: shorten(reason),
        }
    }
}

/// A reason for the peer, cut so that a message stays short.
pub(crate) fn shorten(reason: impl ToString) -> String {
    let mut reason = reason.to_string();
    reason.truncate(reason.floor_char_boundary(200));
    reason
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum WireupMessage {
    Request(Box<Request>),
    Offer(Box<Offer>),
    Answer(Answer),
    Reset(Reset),
}

impl WireupMessage {
    pub(crate) fn decode(bytes: &[u8]) -> Result<WireupMessage, String> {
        let message = frame::decode(bytes)?;
        let valid = match &message {
            WireupMessage::Request(request) => {
                request.from.is_valid() && (1..=MAX_RAILS).contains(&request.max_rails.into())
            }
            WireupMessage::Offer(offer) => {
                let rails = offer.lanes.iter().filter_map(|lane| lane.rail);
                offer.from.is_valid()
                    && offer.lanes.first().is_some_and(|lane| lane.rail == Some(0))
                    && offer.lanes.len() <= MAX_LANES
                    && offer.lanes.len() == offer.ends.len()
                    && rails.clone().count() <= MAX_STRIPES
                    && rails.map(usize::from).all(|rail| rail < MAX_RAILS)
            }
            WireupMessage::Answer(_) | WireupMessage::Reset(_) => true,
        };
        match valid {
            true => Ok(message),
            false => Err("one of its values is out of range".into()),
        }
    }
}
