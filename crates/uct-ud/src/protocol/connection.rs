//! Who an endpoint's peer is, and how far their connection has got.
//!
//! A connection is a [pair](Role::Pair) that was introduced by the application, or runs one way
//! from an [active](Role::Active) endpoint to a [passive](Role::Passive) one. UCX merges two
//! opposite connections that have equal serial numbers. Ours are random, so no connection ever
//! merges with another, and none can inherit the state of a peer's earlier life.
//!
//! ```text
//!            connect_ep                      Close
//! Unconnected ---------------> Connected -------------> PeerClosed
//!                               ^     |
//!                         Reply |     | Expired, Unknown
//!        sent           timeout |     v
//! Queued ----> Requesting --> Retrying <-- Expired
//!                                    next send
//! ```
//!
//! A crashed peer cannot be told from one that is not calling `progress`, so an idle passive
//! endpoint is simply freed, and its active one connects again when it next sends. That must not
//! deliver a packet twice. It is safe if the passive endpoint said how far it had got
//! ([`Kind::Expired`]). If that notice is lost, it is safe by the *linger* time: a passive endpoint
//! stays that long after any packet, so one that is gone received none that is younger.

use uct_api::Cause;

use super::key::Key;
use super::psn::Psn;
use super::receive::ReceiveWindow;
use super::retry::Nanos;
use super::send::SendWindow;
use super::wire::{ACK_REQUEST, Body, CONTROL, Control, EpAddress, Header, Kind, NO_ENDPOINT};

/// Times are kept in units of 17 ms, which wrap after two years.
const TIME_SHIFT: u32 = 24;

const INDEX_BITS: u32 = 20;
pub(crate) const MAX_ENDPOINTS: usize = (1 << INDEX_BITS) - 1;

/// Gives endpoints their ids on the wire, which are all that guards against a late packet from UCX.
///
/// The low bits are the endpoint's index, scrambled by a number that each interface draws. The top
/// four count the uses of that index from 1 to 14, so an id is never [`NO_ENDPOINT`], nor as low as
/// UCX's ids are.
pub(crate) struct EpIds {
    salt: u32,
    uses: Vec<u8>,
}

impl EpIds {
    pub(crate) fn new(salt: u32) -> EpIds {
        let uses = Vec::new();
        EpIds { salt, uses }
    }

    /// The index in the id that is the low 24 bits of `word`.
    #[inline(always)]
    pub(crate) fn index(&self, word: u32) -> u32 {
        (word ^ self.salt) & MAX_ENDPOINTS as u32
    }

    pub(crate) fn next(&mut self, index: u32) -> u32 {
        let (len, low) = (self.uses.len().max(index as usize + 1), self.index(index));
        self.uses.resize(len, (self.salt >> 24) as u8);
        let uses = &mut self.uses[index as usize];
        *uses = *uses % 14 + 1;
        u32::from(*uses) << INDEX_BITS | low
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// From `create_ep`. It sends and receives.
    Pair,
    /// From `connect`. It only sends.
    Active,
    /// From a peer's request. It only receives.
    Passive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// It waits for `connect_ep`.
    Unconnected,
    /// Its request waits to be sent.
    Queued,
    /// Its request has been sent once, and counts against the limit on those.
    Requesting,
    /// Its request has timed out, or is for a successor to a passive endpoint that expired.
    Retrying,
    Connected,
    /// Its passive endpoint is gone, and received nothing that is still unacknowledged.
    Expired,
    PeerClosed,
}

/// What a control packet calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// The peer's id and key are known now.
    Establish,
    /// The peer wants an acknowledgement, if it asked for one.
    Answer,
    /// The peer has closed. The acknowledgement in the header is its last.
    End,
    /// The passive endpoint has gone, and received nothing after this.
    Reconnect { last_ack: Psn },
    /// The connection cannot go on, for this reason.
    Fail(Cause, &'static str),
    /// The packet is not for this connection.
    Refuse,
}

pub(crate) struct Connection {
    id: u32,
    peer_id: u32,
    /// The key of the next packet to receive, and of the next to send. Each may be a step behind.
    rx_key: Key,
    tx_key: Key,
    /// For a pair, the key in its address. For an active endpoint, its peer's incarnation or 0.
    /// For a passive one, the [fingerprint](Control::fingerprint) of its request.
    cookie: u32,
    /// No packet in flight was sent before this time.
    sending_since: u32,
    role: Role,
    state: State,
    path: u8,
    /// Sweeps and keepalives since the last packet from the peer.
    idle: u8,
}

impl Connection {
    pub(crate) fn pair(id: u32, path: u8, key: Key) -> Connection {
        Connection {
            id,
            peer_id: NO_ENDPOINT,
            rx_key: key,
            tx_key: Key::NONE,
            cookie: key.0,
            sending_since: 0,
            role: Role::Pair,
            state: State::Unconnected,
            path,
            idle: 0,
        }
    }

    pub(crate) fn active(id: u32, path: u8, key: Key, incarnation: u32) -> Connection {
        Connection {
            cookie: incarnation,
            role: Role::Active,
            state: State::Queued,
            ..Connection::pair(id, path, key)
        }
    }

    pub(crate) fn passive(id: u32, path: u8, key: Key, request: &Control<'_>) -> Connection {
        let mut connection = Connection::pair(id, path, key);
        connection.bind(request.from, key, request.from.key);
        (connection.role, connection.cookie) = (Role::Passive, request.fingerprint());
        connection
    }

    pub(crate) fn connect_pair(&mut self, peer: EpAddress) {
        let own = self.rx_key;
        self.bind(peer, own.paired_with(peer.key), peer.key.paired_with(own));
    }

    fn bind(&mut self, peer: EpAddress, rx_key: Key, tx_key: Key) {
        (self.peer_id, self.state) = (peer.id, State::Connected);
        (self.rx_key, self.tx_key) = match peer.key.is_drawn() {
            true => (rx_key, tx_key),
            false => (Key(peer.qpn), Key::NONE),
        };
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> u32 {
        self.id
    }

    #[inline(always)]
    pub(crate) fn peer_id(&self) -> u32 {
        self.peer_id
    }

    pub(crate) fn cookie(&self) -> u32 {
        self.cookie
    }

    #[inline]
    pub(crate) fn role(&self) -> Role {
        self.role
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        self.state
    }

    pub(crate) fn path(&self) -> u8 {
        self.path
    }

    /// Whether packets can be sent. While it reconnects they go nowhere, and are resent afterwards.
    #[inline]
    pub(crate) fn knows_peer(&self) -> bool {
        self.peer_id != NO_ENDPOINT
    }

    /// Whether the peer is known to be this library.
    #[inline]
    pub(crate) fn is_keyed(&self) -> bool {
        self.tx_key.is_drawn()
    }

    /// Whether its peer may free its end without being asked to.
    #[inline]
    pub(crate) fn can_expire(&self) -> bool {
        self.role == Role::Active && self.is_keyed()
    }

    #[inline(always)]
    pub(crate) fn rx_key(&self) -> Key {
        self.rx_key
    }

    #[inline(always)]
    pub(crate) fn tx_key(&self) -> &Key {
        &self.tx_key
    }

    /// What its control packets say of their sender, which is on the QP `qpn`.
    pub(crate) fn sender(&self, qpn: u32) -> EpAddress {
        let (id, key) = (self.id, self.rx_key);
        EpAddress { qpn, id, key }
    }

    /// The address by which a peer pairs with it.
    pub(crate) fn address(&self, qpn: u32) -> EpAddress {
        let (id, key) = (self.id, Key::draw(self.cookie));
        EpAddress { qpn, id, key }
    }

    /// Makes the changes that the kind of a control packet calls for.
    pub(crate) fn adapt(
        &self,
        header: &mut Header,
        key: &mut Key,
        control: &mut Control<'_>,
        window: &SendWindow,
    ) {
        match control.kind {
            Kind::Request => {
                (header.kind, header.ack, *key) = (NO_ENDPOINT | CONTROL, Psn(0), Key::NONE);
                // Its PSN is the one before the first message for the new passive endpoint.
                header.psn = if self.knows_peer() {
                    window.acked()
                } else {
                    Psn::FIRST
                };
                control.incarnation = self.cookie;
            }
            Kind::Query => {
                (header.kind, control.incarnation) = (header.kind | ACK_REQUEST, self.cookie)
            }
            Kind::Reply if !self.is_keyed() => {
                (header.kind, header.psn) = (header.kind | ACK_REQUEST, Psn::FIRST);
                control.from.key = Key::NONE;
            }
            _ => {}
        }
    }

    /// Whether a packet from its peer's QP, with `key`, is of this connection.
    #[inline]
    pub(crate) fn recognizes(
        &mut self,
        header: Header,
        body: &Body<'_>,
        key: Key,
        window: &ReceiveWindow,
    ) -> bool {
        if key != self.rx_key {
            self.rx_key = self.rx_key.follow(window.expected());
        }
        let has_key = self.state != State::Unconnected
            && (key == self.rx_key || key == self.rx_key.near(window.expected(), header.psn));
        // Only the reply tells whether a peer with a short address is UCX.
        let is_ucx_reply = || {
            let may_be_ucx = self.cookie == 0 && !self.knows_peer() && !key.is_drawn();
            may_be_ucx
                && matches!(body, Body::Control(_))
                && (header.psn, header.ack) == (Psn::FIRST, Psn::FIRST)
        };
        let is_own = header.destination() == self.id && (has_key || is_ucx_reply());
        if is_own {
            self.note_alive();
        }
        is_own
    }

    #[inline]
    pub(crate) fn note_alive(&mut self) {
        self.idle = 0;
    }

    #[inline]
    pub(crate) fn follow_tx_key(&mut self, next: Psn) {
        self.tx_key = self.tx_key.follow(next);
    }

    /// The next packet to send has gone back from `old` to `next`.
    pub(crate) fn rewind_tx_key(&mut self, old: Psn, next: Psn) {
        self.tx_key = self.tx_key.near(old, next);
    }

    /// A packet is about to be sent, with none in flight.
    pub(crate) fn start_sending(&mut self, now: Nanos) {
        self.sending_since = (now >> TIME_SHIFT) as u32;
    }

    pub(crate) fn on_request_sent(&mut self) {
        self.state = State::Requesting;
    }

    pub(crate) fn on_request_timeout(&mut self) {
        if self.state == State::Requesting {
            self.state = State::Retrying;
        }
    }

    /// Asks for a new passive endpoint. With the new `key`, nothing from the old one is recognised.
    pub(crate) fn reconnect(&mut self, key: Key) {
        (self.state, self.rx_key) = (State::Retrying, key);
    }

    /// Counts a sweep or a keepalive, and returns how many there were before it since a packet.
    pub(crate) fn count_idle(&mut self) -> u8 {
        let idle = self.idle;
        self.idle = idle.saturating_add(1);
        idle
    }

    /// Takes in a control packet that it [recognises](Connection::recognizes).
    pub(crate) fn on_control(
        &mut self,
        header: Header,
        control: &Control<'_>,
        window: &SendWindow,
        now: Nanos,
    ) -> Action {
        let (from, next) = (control.from, window.next());
        let (is_from_peer, awaited) = (from.id == self.peer_id, header.ack.plus(1));
        match (control.kind, self.role, self.state) {
            (Kind::Reply, Role::Active, State::Requesting | State::Retrying) => {
                let tx_key = from.key.follow(awaited).follow(next);
                self.bind(from, self.rx_key, tx_key);
                self.cookie = control.incarnation;
                self.start_sending(now);
                Action::Establish
            }
            (Kind::Reply, Role::Active, _) | (Kind::Query, Role::Passive, _) if is_from_peer => {
                Action::Answer
            }
            (Kind::Close | Kind::CloseAck, Role::Pair | Role::Passive, _) => {
                self.state = State::PeerClosed;
                Action::End
            }
            // A late copy of the request can have made another passive endpoint, which expires too.
            (Kind::Expired, Role::Active, State::Connected)
                if is_from_peer && from.key.follow(awaited) == self.tx_key.near(next, awaited) =>
            {
                self.state = State::Expired;
                Action::Reconnect {
                    last_ack: header.ack,
                }
            }
            (Kind::Unknown, Role::Active, State::Connected) => {
                let age = ((now >> TIME_SHIFT) as u32).wrapping_sub(self.sending_since);
                if window.in_flight() != 0 && (Nanos::from(age) + 1) << TIME_SHIFT > control.linger
                {
                    return Action::Fail(
                        Cause::PeerUnreachable,
                        "the peer has freed its idle end, and messages sent before that may or \
                         may not have arrived; flush before a long time without progress",
                    );
                }
                self.state = State::Expired;
                let last_ack = window.acked();
                Action::Reconnect { last_ack }
            }
            (Kind::Restarted, Role::Active, _) => Action::Fail(
                Cause::PeerRestarted,
                "another interface has the peer's QP number now; connect to its new address",
            ),
            _ => Action::Refuse,
        }
    }
}
