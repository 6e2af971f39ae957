//! Connecting by socket address. The client says who it is; the server, if it accepts, chooses the
//! lanes. The socket carries only those letters, and is closed after them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use slab::Slab;

use crate::endpoint::State;
use crate::wire::{Card, Letter, frame};
use crate::{Cause, EndpointId, Error, Event, Options, Worker};

/// Clients that one look at a listener takes.
const ACCEPTS: usize = 64;
/// The pause after a listener could not take one, as when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A client that asks to connect. Give it to [`Worker::accept`], or reject or drop it.
#[derive(Debug)]
pub struct ConnectionRequest(Box<Caller>);

#[derive(Debug)]
struct Caller {
    stream: TcpStream,
    local: SocketAddr,
    remote: SocketAddr,
    client_id: u64,
    card: Card,
}

impl ConnectionRequest {
    /// The client's [`Options::client_id`]. Like its name, it is what the client claims.
    pub fn client_id(&self) -> u64 {
        self.0.client_id
    }

    /// The [`name`](crate::Config::name) of the client's worker.
    pub fn name(&self) -> &str {
        &self.0.card.name
    }

    /// Where it came from.
    pub fn remote_addr(&self) -> SocketAddr {
        self.0.remote
    }

    /// Where it came to.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// Fails the client's endpoint with [`Cause::Rejected`] and the first 200 bytes of `reason`.
    pub fn reject(self, reason: &str) {
        say_last(&self.0.stream, &Letter::reset(0, reason));
    }
}

/// Sends a letter before the stream is dropped. One that cannot be sent is not missed: the peer
/// sees the stream end.
fn say_last(mut stream: &TcpStream, letter: &Letter) {
    // Unread bytes would turn the close into a reset, which can overtake the letter.
    let _ = stream.read(&mut [0; 4096]);
    let _ = rustix::net::send(stream, &frame::seal(letter), SendFlags::NOSIGNAL);
}

struct Stream {
    stream: TcpStream,
    remote: SocketAddr,
    input: Vec<u8>,
    output: Vec<u8>,
    /// None for a listener's client that has not said who it is.
    endpoint: Option<EndpointId>,
}

impl Stream {
    /// Sends what it can, and returns the peer's letter once that is whole.
    fn advance(&mut self) -> Result<Option<Letter>, (Cause, String)> {
        let remote = self.remote;
        let lost = |error: io::Error| (Cause::Unreachable, format!("socket to {remote}: {error}"));
        let garbled = |problem| {
            (
                Cause::Protocol,
                format!("what {remote} sent is no wire-up message: {problem}"),
            )
        };
        while !self.output.is_empty() {
            match rustix::net::send(&self.stream, &self.output, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.output.drain(..sent)),
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(lost(error.into())),
            }
        }
        loop {
            let mut bytes = [0; 1024];
            let missing = frame::missing(&self.input)
                .map_err(garbled)?
                .min(bytes.len());
            if missing == 0 {
                return Letter::open(&self.input).map(Some).map_err(garbled);
            }
            match self.stream.read(&mut bytes[..missing]) {
                Ok(0) => {
                    return Err((
                        Cause::Rejected,
                        format!("{remote} closed the socket during wire-up"),
                    ));
                }
                Ok(len) => self.input.extend_from_slice(&bytes[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(lost(error)),
            }
        }
    }
}

enum Socket {
    Listener(TcpListener, SocketAddr),
    Stream(Stream),
}

#[derive(Default)]
pub(crate) struct Sockets {
    all: Slab<Socket>,
    listeners: usize,
    /// The clients that have not said who they are, oldest first, with their deadlines.
    silent: VecDeque<(Duration, usize)>,
    /// Requests and refusals among the worker's events.
    pub(crate) requests: usize,
    pub(crate) refusals: usize,
    /// When to look at the listeners again, though they have signalled nothing new.
    look_at: Option<Duration>,
}

impl Sockets {
    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(crate) fn streams(&self) -> usize {
        self.all.len() - self.listeners
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.silent
            .front()
            .map(|&(at, _)| at)
            .into_iter()
            .chain(self.look_at)
            .min()
    }

    fn take(&mut self, key: usize) -> Option<Stream> {
        self.silent.retain(|&(_, each)| each != key);
        match self.all.try_remove(key)? {
            Socket::Stream(stream) => Some(stream),
            Socket::Listener(..) => None,
        }
    }

    pub(crate) fn hang_up(&mut self, key: usize, last: Option<&Letter>) {
        if let (Some(stream), Some(letter)) = (self.take(key), last) {
            say_last(&stream.stream, letter);
        }
    }
}

impl Worker {
    /// Listens for clients, which come as [`Event::Request`]. Returns the address in use, which
    /// tells the port if that was 0. Nothing is authenticated: listen only where peers are trusted.
    pub fn listen(&mut self, at: SocketAddr) -> Result<SocketAddr, Error> {
        let listen = || {
            let listener = TcpListener::bind(at)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, 4096)?;
            self.poller
                .watch_socket(listener.as_fd(), self.sockets.all.vacant_key())?;
            io::Result::Ok((listener.local_addr()?, listener))
        };
        let (bound, listener) =
            listen().map_err(|error| Error::io(format_args!("listen on {at}"), error))?;
        self.sockets.all.insert(Socket::Listener(listener, bound));
        self.sockets.listeners += 1;
        Ok(bound)
    }

    /// Closes the listener that [`listen`](Worker::listen) gave this address for, if there is one.
    pub fn stop_listening(&mut self, at: SocketAddr) -> bool {
        let (before, sockets) = (self.sockets.all.len(), &mut self.sockets);
        sockets
            .all
            .retain(|_, socket| !matches!(socket, Socket::Listener(_, bound) if *bound == at));
        sockets.listeners -= before - sockets.all.len();
        sockets.all.len() != before
    }

    /// A new endpoint to the worker that listens at `server`. It does not block: operations are
    /// queued until the server has accepted, and the endpoint fails if it does not.
    pub fn connect_socket(
        &mut self,
        server: SocketAddr,
        options: &Options,
    ) -> Result<EndpointId, Error> {
        let dial = || {
            let family = if server.is_ipv4() {
                AddressFamily::INET
            } else {
                AddressFamily::INET6
            };
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
            match rustix::net::connect(&socket, &server) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(TcpStream::from(socket)),
                Err(error) => Err(error),
            }
        };
        let stream =
            dial().map_err(|error| Error::io(format_args!("connect to {server}"), error))?;
        let id = self.core.add_endpoint(State::Dialing, Some(options))?;
        self.core.endpoints.all[id.index()].about.peer.name = server.to_string();
        let hello = Letter::Hello {
            client_id: options.client_id,
            from: self.core.card.clone(),
        };
        self.converse(id, stream, server, &hello)
    }

    /// A new endpoint to a listener's client. If that fails, the client is told why.
    pub fn accept(
        &mut self,
        request: ConnectionRequest,
        options: &Options,
    ) -> Result<EndpointId, Error> {
        let proposed = self
            .core
            .add_endpoint(State::Requesting, Some(options))
            .and_then(|id| {
                let proposal = self.propose(id, &request.0.card, true);
                Ok((id, proposal.inspect_err(|_| self.abandon(id))?))
            });
        match proposed {
            Ok((id, proposal)) => self.converse(
                id,
                request.0.stream,
                request.0.remote,
                &Letter::Request(proposal),
            ),
            Err(error) => {
                request.reject(&error.to_string());
                Err(error)
            }
        }
    }

    /// Sends a new endpoint's first letter, and waits for the answer.
    fn converse(
        &mut self,
        id: EndpointId,
        stream: TcpStream,
        remote: SocketAddr,
        letter: &Letter,
    ) -> Result<EndpointId, Error> {
        let added = stream.local_addr().and_then(|local| {
            Ok((
                local,
                self.add_stream(stream, remote, Some(id), frame::seal(letter))?,
            ))
        });
        let (local, key) = added.map_err(|error| {
            self.abandon(id);
            Error::io(format_args!("watch the socket to {remote}"), error)
        })?;
        let about = &mut self.core.endpoints.all[id.index()].about;
        (about.socket, about.socket_addresses) = (Some(key), Some((local, remote)));
        self.polls_until_tick = 1;
        self.on_socket(key);
        Ok(id)
    }

    fn add_stream(
        &mut self,
        stream: TcpStream,
        remote: SocketAddr,
        endpoint: Option<EndpointId>,
        output: Vec<u8>,
    ) -> io::Result<usize> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        self.poller
            .watch_socket(stream.as_fd(), self.sockets.all.vacant_key())?;
        let stream = Stream {
            stream,
            remote,
            input: Vec::new(),
            output,
            endpoint,
        };
        Ok(self.sockets.all.insert(Socket::Stream(stream)))
    }

    /// Serves the sockets that are ready or overdue, and returns how many those were.
    pub(crate) fn serve_sockets(&mut self, now: Duration) -> usize {
        let mut keys = self.poller.ready_sockets();
        if self.sockets.look_at.take_if(|at| *at <= now).is_some() {
            let all = self.sockets.all.iter();
            keys.extend(
                all.filter(|(_, socket)| matches!(socket, Socket::Listener(..)))
                    .map(|(key, _)| key),
            );
        }
        let mut count = keys.len();
        for key in keys {
            self.on_socket(key);
        }
        while let Some(&(_, key)) = self.sockets.silent.front().filter(|(at, _)| *at <= now) {
            let timeout = self.core.config.caller_timeout;
            self.turn_away(
                key,
                format!("it did not say who it is within caller_timeout, {timeout:?}"),
            );
            count += 1;
        }
        count
    }

    fn on_socket(&mut self, key: usize) {
        let stream = match self.sockets.all.get_mut(key) {
            None => return,
            Some(Socket::Listener(..)) => return self.take_callers(key),
            Some(Socket::Stream(stream)) => stream,
        };
        let Some(outcome) = stream.advance().transpose() else {
            return;
        };
        match (stream.endpoint, outcome) {
            (Some(id), outcome) => self.on_answer(key, id, outcome),
            (None, Ok(Letter::Hello { client_id, from })) => self.on_hello(key, client_id, from),
            (None, Ok(_)) => self.turn_away(key, "it did not begin by saying who it is".into()),
            (None, Err((_, problem))) => self.turn_away(key, problem),
        }
    }

    fn take_callers(&mut self, key: usize) {
        let now = self.core.clock.now();
        for _ in 0..ACCEPTS {
            let Some(Socket::Listener(listener, _)) = self.sockets.all.get(key) else {
                return;
            };
            let added = listener
                .accept()
                .and_then(|(stream, remote)| self.add_stream(stream, remote, None, Vec::new()));
            match added {
                Ok(caller) => {
                    self.sockets
                        .silent
                        .push_back((now + self.core.config.caller_timeout, caller));
                    self.on_socket(caller);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    uct_support::log::warn!(%error, "a listener cannot take a client");
                    self.sockets.look_at = Some(now + ACCEPT_PAUSE);
                    return;
                }
            }
            let max = self.core.config.max_callers;
            if let Some(&(_, oldest)) = self
                .sockets
                .silent
                .front()
                .filter(|_| self.sockets.silent.len() > max)
            {
                self.turn_away(
                    oldest,
                    format!("it was the slowest of more than max_callers, {max}, to say who it is"),
                );
            }
        }
        self.sockets.look_at = Some(now);
    }

    fn on_hello(&mut self, key: usize, client_id: u64, card: Card) {
        let max = self.core.config.max_callers;
        if self.sockets.requests >= max {
            return self.turn_away(
                key,
                format!("max_callers, {max}, already wait for the server; try again"),
            );
        }
        let Some(Stream { stream, remote, .. }) = self.sockets.take(key) else {
            return;
        };
        self.poller.forget(stream.as_fd());
        if let Ok(local) = stream.local_addr() {
            self.sockets.requests += 1;
            let caller = Box::new(Caller {
                stream,
                local,
                remote,
                client_id,
                card,
            });
            self.core
                .events
                .push_back(Event::Request(ConnectionRequest(caller)));
        }
    }

    fn turn_away(&mut self, key: usize, cause: String) {
        let Some(Stream {
            stream,
            remote: client,
            ..
        }) = self.sockets.take(key)
        else {
            return;
        };
        uct_support::log::debug!(%client, cause, "a client was refused");
        say_last(&stream, &Letter::reset(0, &cause));
        if self.sockets.refusals < self.core.config.max_callers {
            self.sockets.refusals += 1;
            self.core.events.push_back(Event::Refused {
                client,
                reason: cause,
            });
        }
    }

    fn on_answer(&mut self, key: usize, id: EndpointId, outcome: Result<Letter, (Cause, String)>) {
        let state = self.core.endpoints.all[id.index()].state;
        let last = match (state, outcome) {
            (State::Dialing, Ok(Letter::Request(request))) => match self.answer(id, &request) {
                Ok(reply) => Ok(Some(Letter::Reply(reply))),
                Err(error) => Err((Cause::Unreachable, error.to_string())),
            },
            (State::Requesting, Ok(Letter::Reply(reply))) => {
                self.on_reply(id, &reply);
                Ok(None)
            }
            (_, Ok(Letter::Reset { reason, .. })) => {
                Err((Cause::Rejected, format!("it says {reason:?}")))
            }
            (_, Ok(_)) => Err((
                Cause::Protocol,
                "it sent a wire-up message out of turn".into(),
            )),
            (_, Err(failure)) => Err(failure),
        };
        let last = last.unwrap_or_else(|(cause, detail)| {
            self.core.fail(id.index(), cause, &detail);
            Some(Letter::reset(0, detail))
        });
        self.core.endpoints.all[id.index()].about.socket = None;
        self.sockets.hang_up(key, last.as_ref());
    }
}
