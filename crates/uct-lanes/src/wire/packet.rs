//! The active messages of a connected endpoint. The id gives the kind; the head is little-endian
//! words, the first of which is the receiver's endpoint id; any payload follows.
//!
//! On a tag lane, a tagged message is its bytes with that id as the immediate, or a rendezvous
//! request whose header is the head of an offer.

use uct::{AmId, Remote, RemoteKey};
use zerocopy::{FromBytes, IntoBytes};

use super::Amo;
use crate::config::MAX_LANES;

const TAG: u8 = 0;
const AM: u8 = 1;
const FIRST: u8 = 2;
const MORE: u8 = 3;
const OFFER: u8 = 4;
const PULL: u8 = 5;
const DATA: u8 = 6;
const DONE: u8 = 7;
const DECLINE: u8 = 8;
const CREDIT: u8 = 9;
const PUT: u8 = 10;
const GET: u8 = 11;
const ATOMIC: u8 = 12;
const SYNC: u8 = 13;
const READY: u8 = 14;
const CLOSING: u8 = 15;
const BYE: u8 = 16;
const PING: u8 = 17;
const BACKLOG: u8 = 18;
/// A wire-up letter, which has no head.
pub(crate) const LETTER: AmId = AmId::from_low_bits(31);

const MAX_WORDS: usize = 6 + MAX_LANES;
pub(crate) const MAX_HEAD: usize = 8 * MAX_WORDS;
/// The head of a message that is one packet.
pub(crate) const WHOLE_HEAD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Class {
    Tag = TAG,
    Am = AM,
}

impl Class {
    /// The kind of a message that is one packet.
    #[inline(always)]
    pub(crate) const fn id(self) -> AmId {
        AmId::from_low_bits(self as u8)
    }

    fn parse(word: u64) -> Option<Class> {
        [Class::Tag, Class::Am]
            .into_iter()
            .find(|&class| class as u64 == word)
    }
}

/// Memory that each lane's adapter may reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub(crate) addr: u64,
    /// Packed, by lane.
    pub(crate) keys: [u64; MAX_LANES],
}

impl Source {
    pub(crate) fn remote(&self, lane: usize) -> Option<Remote> {
        let key = RemoteKey::unpack(&self.keys[lane].to_le_bytes()).ok()?;
        Some(Remote::new(self.addr, key))
    }
}

/// A message that waits with its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) len: usize,
    pub(crate) request: u64,
    /// Its address is 0 if the receiver has to ask for the bytes.
    pub(crate) source: Source,
}

/// A `request` is the id of a request at the side that began the exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packet {
    Whole {
        class: Class,
        tag: u64,
    },
    /// The start of a message, whose other bytes follow in `More`.
    First {
        class: Class,
        tag: u64,
        len: usize,
    },
    More,
    Offer {
        class: Class,
        tag: u64,
        offer: Offer,
    },
    /// Asks for the first `len` bytes of an offer, as `Data` for `reply_to`.
    Pull {
        request: u64,
        reply_to: u64,
        len: usize,
    },
    Data {
        request: u64,
        offset: usize,
    },
    /// Answers an offer that was received, a `Sync`, or an atomic with the word that it found.
    Done {
        request: u64,
        value: u64,
    },
    Decline {
        request: u64,
    },
    Credit(usize),
    Put {
        region: u64,
        offset: usize,
    },
    Get {
        request: u64,
        region: u64,
        offset: usize,
        len: usize,
    },
    /// With `request` 0 it has no answer.
    Atomic {
        request: u64,
        region: u64,
        offset: usize,
        op: Amo,
    },
    /// Asks for `Done` after the answers to all before it.
    Sync {
        request: u64,
    },
    /// The side that chose the lanes has connected them.
    Ready,
    /// The sender's user has closed the endpoint.
    Closing,
    /// It has done so with messages left unreceived, so credit may never come.
    Backlog,
    /// All of the sender's operations have ended, and it will begin no more.
    Bye,
    /// A probe, whose payload is the address to answer to if the receiver's endpoint is gone.
    Ping {
        from: u64,
    },
}

pub(crate) struct Head {
    pub(crate) id: AmId,
    words: [u64; MAX_WORDS],
    count: usize,
}

impl Head {
    fn new(kind: u8, to: u64, fields: &[u64]) -> Head {
        let mut words = [to; MAX_WORDS];
        words[1..=fields.len()].copy_from_slice(fields);
        Head {
            id: AmId::from_low_bits(kind),
            words,
            count: 1 + fields.len(),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.words[..self.count].as_bytes()
    }
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let (words, rest) = <[u64; N]>::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(words)
}

impl Packet {
    pub(crate) fn head(&self, to: u64) -> Head {
        let head = |kind, fields: &[u64]| Head::new(kind, to, fields);
        match *self {
            Packet::Whole { class, tag } => head(class as u8, &[tag]),
            Packet::First { class, tag, len } => head(FIRST, &[class as u64, tag, len as u64]),
            Packet::More => head(MORE, &[]),
            Packet::Offer { class, tag, offer } => {
                let Source {
                    addr,
                    keys: [a, b, c, d],
                } = offer.source;
                let len = offer.len as u64;
                head(
                    OFFER,
                    &[class as u64, tag, len, offer.request, addr, a, b, c, d],
                )
            }
            Packet::Pull {
                request,
                reply_to,
                len,
            } => head(PULL, &[request, reply_to, len as u64]),
            Packet::Data { request, offset } => head(DATA, &[request, offset as u64]),
            Packet::Done { request, value } => head(DONE, &[request, value]),
            Packet::Decline { request } => head(DECLINE, &[request]),
            Packet::Credit(bytes) => head(CREDIT, &[bytes as u64]),
            Packet::Put { region, offset } => head(PUT, &[region, offset as u64]),
            Packet::Get {
                request,
                region,
                offset,
                len,
            } => head(GET, &[request, region, offset as u64, len as u64]),
            Packet::Atomic {
                request,
                region,
                offset,
                op,
            } => {
                let [code, operand, compare] = op.words();
                head(
                    ATOMIC,
                    &[request, region, offset as u64, code, operand, compare],
                )
            }
            Packet::Sync { request } => head(SYNC, &[request]),
            Packet::Ready => head(READY, &[]),
            Packet::Closing => head(CLOSING, &[]),
            Packet::Backlog => head(BACKLOG, &[]),
            Packet::Bye => head(BYE, &[]),
            Packet::Ping { from } => head(PING, &[from]),
        }
    }

    /// The receiver's endpoint id, the tag and the payload of a `Whole`.
    #[inline(always)]
    pub(crate) fn parse_whole(mut bytes: &[u8]) -> Option<(u64, u64, &[u8])> {
        take(&mut bytes).map(|[to, tag]| (to, tag, bytes))
    }

    /// The receiver's endpoint id, and the rest.
    pub(crate) fn addressee(mut bytes: &[u8]) -> Option<(u64, &[u8])> {
        take(&mut bytes).map(|[to]| (to, bytes))
    }

    /// The receiver's endpoint id and the offer, from the whole head of one.
    pub(crate) fn parse_offer(bytes: &[u8]) -> Option<(u64, Offer)> {
        let (to, rest) = Packet::addressee(bytes)?;
        match Packet::parse(AmId::from_low_bits(OFFER), rest)? {
            (Packet::Offer { offer, .. }, _) => Some((to, offer)),
            _ => None,
        }
    }

    /// Reads what follows the addressee, and returns the payload too.
    pub(crate) fn parse(id: AmId, mut bytes: &[u8]) -> Option<(Packet, &[u8])> {
        let rest = &mut bytes;
        let packet = match id.get() {
            kind @ (TAG | AM) => {
                let [tag] = take(rest)?;
                Packet::Whole {
                    class: Class::parse(kind.into())?,
                    tag,
                }
            }
            FIRST => {
                let [class, tag, len] = take(rest)?;
                Packet::First {
                    class: Class::parse(class)?,
                    tag,
                    len: len as usize,
                }
            }
            MORE => Packet::More,
            OFFER => {
                let [class, tag, len, request, addr] = take(rest)?;
                let source = Source {
                    addr,
                    keys: take(rest)?,
                };
                let offer = Offer {
                    len: len as usize,
                    request,
                    source,
                };
                Packet::Offer {
                    class: Class::parse(class)?,
                    tag,
                    offer,
                }
            }
            PULL => {
                let [request, reply_to, len] = take(rest)?;
                Packet::Pull {
                    request,
                    reply_to,
                    len: len as usize,
                }
            }
            DATA => {
                let [request, offset] = take(rest)?;
                Packet::Data {
                    request,
                    offset: offset as usize,
                }
            }
            DONE => take(rest).map(|[request, value]| Packet::Done { request, value })?,
            DECLINE => take(rest).map(|[request]| Packet::Decline { request })?,
            CREDIT => take(rest).map(|[bytes]| Packet::Credit(bytes as usize))?,
            PUT => {
                let [region, offset] = take(rest)?;
                Packet::Put {
                    region,
                    offset: offset as usize,
                }
            }
            GET => {
                let [request, region, offset, len] = take(rest)?;
                Packet::Get {
                    request,
                    region,
                    offset: offset as usize,
                    len: len as usize,
                }
            }
            ATOMIC => {
                let [request, region, offset] = take(rest)?;
                let op = Amo::from_words(take(rest)?)?;
                Packet::Atomic {
                    request,
                    region,
                    offset: offset as usize,
                    op,
                }
            }
            SYNC => take(rest).map(|[request]| Packet::Sync { request })?,
            READY => Packet::Ready,
            CLOSING => Packet::Closing,
            BACKLOG => Packet::Backlog,
            BYE => Packet::Bye,
            PING => take(rest).map(|[from]| Packet::Ping { from })?,
            _ => return None,
        };
        Some((packet, bytes))
    }
}
