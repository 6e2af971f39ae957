//! Wire-up messages. They travel over UD, or over a socket.

use serde::{Deserialize, Serialize};
use uct::{Capabilities, Features, SetupError, Transport};

use super::{MAX_HEAD, MAX_WINDOW, MIN_WINDOW, frame};
use crate::config::{MAX_DEVICES, MAX_LANES, MAX_NAME};

/// A transport's number on the wire is its place here.
const TRANSPORTS: [Transport; 3] = [Transport::Rc, Transport::Dc, Transport::Ud];

/// One interface of a worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Port {
    transport: u8,
    pub(crate) device: u8,
    /// Whether it is for more than wire-up.
    pub(crate) carries_data: bool,
    features: u64,
    /// Bytes a second.
    pub(crate) bandwidth: u64,
    /// The longest active message that it receives.
    pub(crate) max_am: u32,
    /// The longest eager message that its adapter matches, or 0 if that matches none.
    pub(crate) max_tag: u32,
    address: Vec<u8>,
}

impl Port {
    pub(crate) fn all_transports() -> [Transport; 3] {
        TRANSPORTS
    }

    pub(crate) fn new(
        transport: Transport,
        device: usize,
        carries_data: bool,
        offer: &Capabilities,
        address: &uct::Address,
    ) -> Port {
        let number = TRANSPORTS.iter().position(|&known| known == transport);
        Port {
            transport: number.unwrap_or(usize::MAX) as u8,
            device: device as u8,
            carries_data,
            features: offer.features.bits(),
            bandwidth: (offer.performance.bandwidth as u64).max(1),
            max_am: offer.max_am_bcopy as u32,
            max_tag: match offer.max_tag_short.min(offer.max_tag_bcopy) >= MAX_HEAD {
                true => offer.max_tag_bcopy as u32,
                false => 0,
            },
            address: address.pack(),
        }
    }

    pub(crate) fn transport(&self) -> Transport {
        TRANSPORTS[usize::from(self.transport)]
    }

    pub(crate) fn features(&self) -> Features {
        Features::from_bits_truncate(self.features)
    }

    pub(crate) fn address(&self) -> Result<uct::Address, SetupError> {
        uct::Address::unpack(&self.address)
    }

    pub(crate) fn packed_address(&self) -> &[u8] {
        &self.address
    }

    fn is_valid(&self) -> bool {
        usize::from(self.transport) < TRANSPORTS.len()
            && usize::from(self.device) < MAX_DEVICES
            && self.bandwidth != 0
            && self.max_am as usize >= 2 * MAX_HEAD
            && self.address().is_ok()
    }
}

/// Who a worker is, and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) uid: u64,
    pub(crate) name: String,
    pub(crate) expected_peers: u32,
    pub(crate) cpu_atomics: bool,
    pub(crate) ports: Vec<Port>,
}

impl Card {
    pub(crate) fn is_valid(&self) -> bool {
        self.name.len() <= MAX_NAME
            && self.ports.len() <= MAX_DEVICES * TRANSPORTS.len()
            && self.ports.iter().all(Port::is_valid)
    }

    /// The index of the interface that takes letters on `device`.
    pub(crate) fn letterbox(&self, device: u8) -> Option<usize> {
        let is_it = |port: &Port| port.device == device && port.transport() == Transport::Ud;
        self.ports.iter().position(is_it)
    }
}

/// What each side says of its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) endpoint: u64,
    /// Counts the worker's endpoints, so that a late request is told from a new one.
    pub(crate) serial: u64,
    pub(crate) window: usize,
    pub(crate) keepalive: bool,
}

impl Greeting {
    fn is_valid(&self) -> bool {
        (MIN_WINDOW..=MAX_WINDOW).contains(&self.window)
    }
}

/// A lane, as the side that chose it sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The index of the receiver's interface.
    pub(crate) yours: usize,
    /// The sender's transport endpoint, if the transport pairs them.
    pub(crate) endpoint: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) worker: u64,
    /// It has a port for each lane, in order, and then the one for letters.
    pub(crate) from: Card,
    pub(crate) greeting: Greeting,
    /// Whether it is apart from the one endpoint that two workers share.
    pub(crate) separate: bool,
    /// Whether the sender is still closing an earlier endpoint to this worker, which is to finish.
    pub(crate) succeeds: bool,
    pub(crate) lanes: Vec<Proposal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub(crate) to: u64,
    pub(crate) greeting: Greeting,
    /// The sender's transport endpoint for each lane.
    pub(crate) endpoints: Vec<Vec<u8>>,
    /// Where to say so, if `to` is gone.
    pub(crate) letterbox: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Letter {
    /// A client's first word to a listener.
    Hello {
        client_id: u64,
        from: Card,
    },
    Request(Request),
    Reply(Reply),
    /// A refusal, or the end of an endpoint.
    Reset {
        to: u64,
        reason: String,
    },
}

impl Letter {
    /// The reason is cut so that the letter fits the smallest datagram.
    pub(crate) fn reset(to: u64, reason: impl ToString) -> Letter {
        let mut reason = reason.to_string();
        reason.truncate(reason.floor_char_boundary(200));
        Letter::Reset { to, reason }
    }

    pub(crate) fn open(bytes: &[u8]) -> Result<Letter, String> {
        let letter = frame::open(bytes)?;
        let valid = match &letter {
            Letter::Hello { from, .. } => from.is_valid(),
            Letter::Request(request) => {
                let lanes = request.lanes.len();
                request.from.is_valid()
                    && request.greeting.is_valid()
                    && (1..=MAX_LANES).contains(&lanes)
                    && request.from.ports.len() == lanes + 1
            }
            Letter::Reply(reply) => reply.greeting.is_valid(),
            Letter::Reset { .. } => true,
        };
        match valid {
            true => Ok(letter),
            false => Err("one of its values is out of range".into()),
        }
    }
}
