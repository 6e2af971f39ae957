//! Sending and receiving the letters of wire-up, which travel outside any endpoint.

use uct::{Ep, EpId, Sender, SetupError};

use crate::endpoint::State;
use crate::link::discard;
use crate::wire::{LETTER, Letter, frame};
use crate::wireup::own;
use crate::{Cause, EndpointId, Worker};

/// Letters under way, past which those that no endpoint waits for are dropped.
const MAX_ANSWERS: usize = 1024;

/// Work that came up where the interfaces were not at hand.
pub(crate) enum Mail {
    /// By the interface with this index.
    Received(usize, Letter),
    /// To send from that interface to a packed address, with nobody waiting for the outcome.
    Answer(usize, Vec<u8>, Letter),
    /// A message needs the receives that the adapter holds.
    Recall,
}

/// A letter that its interface has not taken yet. Each has a connection of its own.
pub(crate) struct Outgoing {
    iface: usize,
    ep: EpId,
    bytes: Vec<u8>,
    sender: Option<EndpointId>,
}

impl Worker {
    fn on_letter(&mut self, iface: usize, letter: Letter) {
        let endpoints = &mut self.core.endpoints;
        match letter {
            Letter::Request(request) => self.on_request(iface, request),
            Letter::Reply(reply) => match endpoints.find(reply.to) {
                Some(ep) if ep.state == State::Requesting && ep.about.socket.is_none() => {
                    let id = ep.id;
                    self.on_reply(id, &reply);
                }
                _ => {
                    let letter =
                        Letter::reset(reply.greeting.endpoint, "it gave up during wire-up");
                    self.core
                        .mail
                        .push_back(Mail::Answer(iface, reply.letterbox, letter));
                }
            },
            Letter::Reset { to, reason } => {
                if let Some(ep) = endpoints.find(to) {
                    let cause = if ep.state == State::Requesting {
                        Cause::Rejected
                    } else {
                        Cause::Reset
                    };
                    let id = ep.id;
                    self.fail_after_arrivals(id, cause, &format!("it says {reason:?}"));
                }
            }
            Letter::Hello { .. } => {}
        }
    }

    pub(crate) fn write_to_peer(
        &mut self,
        id: EndpointId,
        letter: &Letter,
    ) -> Result<(), SetupError> {
        let letterbox = self.core.endpoints.all[id.index()]
            .about
            .peer
            .letterbox
            .clone();
        let (iface, address) = letterbox.unwrap_or_default();
        self.write(iface, &address, letter, Some(id))
    }

    pub(crate) fn write(
        &mut self,
        iface: usize,
        to: &[u8],
        letter: &Letter,
        sender: Option<EndpointId>,
    ) -> Result<(), SetupError> {
        let bytes = frame::seal(letter);
        let (len, max) = (bytes.len(), self.ifaces[iface].capabilities().max_am_bcopy);
        if len > max {
            return Err(SetupError::Unreachable(format!(
                "wire-up needs a datagram of {len} bytes, and the port carries {max}; lower \
                 max_rails, shorten the worker's name, or connect by socket"
            )));
        }
        let ep = self.ifaces[iface].connect(&uct::Address::unpack(to)?)?;
        own(&mut self.core.owners[iface], ep, sender);
        self.outbox.push_back(Outgoing {
            iface,
            ep,
            bytes,
            sender,
        });
        Ok(())
    }

    /// Acts on the letters that have come, and offers up to `most` of ours to their interfaces.
    #[cold]
    pub(crate) fn handle_mail(&mut self, most: usize) -> usize {
        let mut count = 0;
        while let Some(mail) = self.core.mail.pop_front() {
            count += 1;
            match mail {
                Mail::Received(iface, letter) => self.on_letter(iface, letter),
                Mail::Recall => self.recall(),
                Mail::Answer(..) if self.outbox.len() >= MAX_ANSWERS => {}
                Mail::Answer(iface, to, letter) => {
                    if let Err(error) = self.write(iface, &to, &letter, None) {
                        uct_support::log::debug!(%error, "a peer cannot be told of a reset");
                    }
                }
            }
        }
        for _ in 0..most.min(self.outbox.len()) {
            let Some(letter) = self.outbox.pop_front() else {
                break;
            };
            if letter.sender.is_some_and(|id| self.core.would_overtake(id)) {
                self.outbox.push_back(letter);
                continue;
            }
            let iface = &mut self.ifaces[letter.iface];
            let sender = letter
                .sender
                .map(|id| self.core.endpoints.get(id).ok().filter(|ep| !ep.is_over()));
            let pack = |to: &mut [u8]| {
                to[..letter.bytes.len()].copy_from_slice(&letter.bytes);
                letter.bytes.len()
            };
            let sent = match sender {
                Some(None) => Ok(0),
                _ => iface
                    .ep(letter.ep)
                    .and_then(|mut ep| ep.am_bcopy(LETTER, pack)),
            };
            match (sent, sender.flatten().map(|ep| ep.id)) {
                (Err(uct::Error::NoResource), _) => {
                    self.outbox.push_back(letter);
                    continue;
                }
                (Err(uct::Error::Failed(cause)), id) => {
                    discard(iface, letter.ep);
                    id.inspect(|id| {
                        self.core
                            .fail(id.index(), Cause::Lane(cause), "during wire-up")
                    });
                }
                _ => iface.close(letter.ep),
            }
            count += 1;
        }
        count
    }
}
