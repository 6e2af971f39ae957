//! Carrying wire-up messages over sockets, and listening for clients.
//!
//! A listener's client first sends its request. That becomes a [`ConnectionRequest`], which owns the
//! socket until the user accepts. The socket then carries the rest of the wire-up, and is closed.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType};
use slab::Slab;

use crate::config::Config;
use crate::error::{Cause, Error};
use crate::id::EndpointId;
use crate::poller::Poller;
use crate::wire::frame;
use crate::wire::wireup::{Request, Reset, WireupMessage};

/// Clients that one look at a listener takes.
const ACCEPTS: usize = 64;
/// The pause after a listener could not take one, as when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// More messages at once than a peer has reason to send.
const MAX_BURST: usize = 4;

/// A client that asks to connect. Give it to [`Worker::accept`](crate::Worker::accept), or reject or
/// drop it.
#[derive(Debug)]
pub struct ConnectionRequest(Box<Caller>);

#[derive(Debug)]
struct Caller {
    stream: TcpStream,
    local: SocketAddr,
    remote: SocketAddr,
    request: Request,
}

impl ConnectionRequest {
    /// The client's [`Options::client_id`](crate::Options::client_id). Like its name, it is what the
    /// client claims.
    pub fn client_id(&self) -> u64 {
        self.0.request.client_id
    }

    /// The [`name`](crate::Config::name) of the client's worker.
    pub fn name(&self) -> &str {
        &self.0.request.from.name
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
        hang_up(&self.0.stream, Some(Reset::new(0, 0, reason)));
    }

    pub(crate) fn request(&self) -> &Request {
        &self.0.request
    }

    pub(crate) fn into_stream(self) -> TcpStream {
        self.0.stream
    }
}

/// Ends a stream, even if a forked child has a copy of it. A reset that cannot be sent is not missed:
/// the peer sees the stream end.
fn hang_up(mut stream: &TcpStream, reset: Option<Reset>) {
    // Unread bytes would turn the close into TCP's own reset, which can overtake ours.
    let _ = stream.read(&mut [0; 4096]);
    if let Some(reset) = reset {
        let _ = rustix::net::send(
            stream,
            &frame::encode(&WireupMessage::Reset(reset)),
            SendFlags::NOSIGNAL,
        );
    }
    let _ = rustix::net::shutdown(stream, Shutdown::Write);
}

/// Starts to connect, without waiting.
pub(crate) fn dial(server: SocketAddr) -> Result<TcpStream, Error> {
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
    dial().map_err(|error| Error::io(format_args!("connect to {server}"), error))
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
    /// Sends what it can, and returns the peer's next message once that is whole.
    fn advance(&mut self) -> Result<Option<WireupMessage>, (Cause, String)> {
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
                // The peer's reason may still be there to read.
                Err(Errno::PIPE) => self.output.clear(),
                Err(error) => return Err(lost(error.into())),
            }
        }
        loop {
            let mut bytes = [0; 1024];
            let missing = frame::missing(&self.input)
                .map_err(garbled)?
                .min(bytes.len());
            if missing == 0 {
                return WireupMessage::decode(&std::mem::take(&mut self.input))
                    .map(Some)
                    .map_err(garbled);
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

/// What has happened on a socket.
pub(crate) enum SocketEvent {
    Request(ConnectionRequest),
    Refused(SocketAddr, String),
    Message(EndpointId, WireupMessage),
    /// An endpoint's socket has ended, or has brought garbage.
    Lost(EndpointId, Cause, String),
}

pub(crate) struct Sockets {
    poller: Arc<Poller>,
    all: Slab<Socket>,
    by_endpoint: HashMap<EndpointId, usize>,
    /// The clients that have not said who they are, oldest first, with their deadlines.
    silent: VecDeque<(Duration, usize)>,
    /// When to look at the listeners again, though they have signalled nothing new.
    look_at: Option<Duration>,
    events: VecDeque<SocketEvent>,
    /// Requests and refusals that the user has not taken.
    requests: usize,
    refusals: usize,
    max_callers: usize,
    caller_timeout: Duration,
}

impl Sockets {
    pub(crate) fn new(poller: Arc<Poller>, config: &Config) -> Sockets {
        Sockets {
            poller,
            all: Slab::new(),
            by_endpoint: HashMap::default(),
            silent: VecDeque::new(),
            look_at: None,
            events: VecDeque::new(),
            requests: 0,
            refusals: 0,
            max_callers: config.max_callers,
            caller_timeout: config.caller_timeout,
        }
    }

    /// Sockets in mid-conversation.
    pub(crate) fn streams(&self) -> usize {
        self.by_endpoint.len() + self.silent.len()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        let look_at = self.look_at.filter(|_| !self.all.is_empty());
        self.silent
            .front()
            .map(|&(at, _)| at)
            .into_iter()
            .chain(look_at)
            .min()
    }

    pub(crate) fn next_event(&mut self) -> Option<SocketEvent> {
        self.events.pop_front()
    }

    pub(crate) fn request_taken(&mut self) {
        self.requests -= 1;
    }

    pub(crate) fn refusal_taken(&mut self) {
        self.refusals -= 1;
    }

    pub(crate) fn listen(&mut self, at: SocketAddr) -> Result<SocketAddr, Error> {
        let listen = || {
            let listener = TcpListener::bind(at)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, 4096)?;
            self.poller
                .watch_socket(listener.as_fd(), self.all.vacant_key())?;
            io::Result::Ok((listener.local_addr()?, listener))
        };
        let (bound, listener) =
            listen().map_err(|error| Error::io(format_args!("listen on {at}"), error))?;
        self.all.insert(Socket::Listener(listener, bound));
        Ok(bound)
    }

    pub(crate) fn stop_listening(&mut self, at: SocketAddr) -> bool {
        let is_it = |(_, socket): &(_, &Socket)| matches!(socket, Socket::Listener(_, bound) if *bound == at);
        let key = self.all.iter().find(is_it).map(|(key, _)| key);
        let Some(Socket::Listener(listener, _)) = key.map(|key| self.all.remove(key)) else {
            return false;
        };
        self.poller.forget(listener.as_fd());
        // Otherwise it would go on listening while a forked child has a copy.
        let _ = rustix::net::shutdown(&listener, Shutdown::Read);
        true
    }

    /// Gives an endpoint a socket, and returns this end's address.
    pub(crate) fn attach(
        &mut self,
        id: EndpointId,
        stream: TcpStream,
        remote: SocketAddr,
    ) -> Result<SocketAddr, Error> {
        let added = stream
            .local_addr()
            .and_then(|local| Ok((local, self.add_stream(stream, remote, Some(id))?)));
        let (local, key) = added
            .map_err(|error| Error::io(format_args!("watch the socket to {remote}"), error))?;
        self.by_endpoint.insert(id, key);
        Ok(local)
    }

    /// Returns false if the endpoint has no socket.
    pub(crate) fn send(&mut self, id: EndpointId, message: &WireupMessage) -> bool {
        let Some(&key) = self.by_endpoint.get(&id) else {
            return false;
        };
        if let Socket::Stream(stream) = &mut self.all[key] {
            stream.output.extend(frame::encode(message));
        }
        self.serve_stream(key);
        true
    }

    /// Closes an endpoint's socket. Returns false if it has none.
    pub(crate) fn close(&mut self, id: EndpointId, reset: Option<Reset>) -> bool {
        let key = self.by_endpoint.get(&id).copied();
        key.and_then(|key| self.take(key))
            .map(|it| hang_up(&it.stream, reset))
            .is_some()
    }

    fn add_stream(
        &mut self,
        stream: TcpStream,
        remote: SocketAddr,
        endpoint: Option<EndpointId>,
    ) -> io::Result<usize> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        self.poller
            .watch_socket(stream.as_fd(), self.all.vacant_key())?;
        let stream = Stream {
            stream,
            remote,
            input: Vec::new(),
            output: Vec::new(),
            endpoint,
        };
        Ok(self.all.insert(Socket::Stream(stream)))
    }

    fn take(&mut self, key: usize) -> Option<Stream> {
        let Socket::Stream(stream) = self.all.try_remove(key)? else {
            return None;
        };
        match stream.endpoint {
            Some(id) => drop(self.by_endpoint.remove(&id)),
            None => self.silent.retain(|&(_, each)| each != key),
        }
        self.poller.forget(stream.stream.as_fd());
        Some(stream)
    }

    /// Serves the sockets that are ready or overdue, and returns how many those were.
    pub(crate) fn serve(&mut self, now: Duration) -> usize {
        if self.all.is_empty() {
            return 0;
        }
        let mut keys = self.poller.ready_sockets();
        if self.look_at.take_if(|at| *at <= now).is_some() {
            let listeners = self
                .all
                .iter()
                .filter(|(_, socket)| matches!(socket, Socket::Listener(..)));
            keys.extend(listeners.map(|(key, _)| key));
        }
        let mut count = keys.len();
        for key in keys {
            match self.all.get(key) {
                Some(Socket::Listener(..)) => self.take_callers(key, now),
                _ => self.serve_stream(key),
            }
        }
        while let Some(&(_, key)) = self.silent.front().filter(|(at, _)| *at <= now) {
            // Its request may have waited unread while the worker was not polled.
            self.serve_stream(key);
            let timeout = self.caller_timeout;
            self.turn_away(
                key,
                format!("it did not say who it is within caller_timeout, {timeout:?}"),
            );
            count += 1;
        }
        count
    }

    fn serve_stream(&mut self, key: usize) {
        for burst in 0.. {
            let Some(Socket::Stream(stream)) = self.all.get_mut(key) else {
                return;
            };
            let outcome = match burst {
                MAX_BURST => Err((
                    Cause::Protocol,
                    "it sent wire-up messages out of turn".into(),
                )),
                _ => stream.advance(),
            };
            match (stream.endpoint, outcome) {
                (_, Ok(None)) => return,
                (Some(id), Ok(Some(message))) => {
                    self.events.push_back(SocketEvent::Message(id, message))
                }
                (Some(id), Err((cause, detail))) => {
                    self.close(
                        id,
                        Some(Reset::new(0, 0, &detail)).filter(|_| cause == Cause::Protocol),
                    );
                    self.events.push_back(SocketEvent::Lost(id, cause, detail));
                }
                (None, Ok(Some(WireupMessage::Request(request)))) => self.on_request(key, *request),
                (None, Ok(Some(_))) => {
                    self.turn_away(key, "it did not begin by saying who it is".into())
                }
                (None, Err((_, problem))) => self.turn_away(key, problem),
            }
        }
    }

    fn take_callers(&mut self, key: usize, now: Duration) {
        for _ in 0..ACCEPTS {
            let Some(Socket::Listener(listener, _)) = self.all.get(key) else {
                return;
            };
            match listener
                .accept()
                .and_then(|(stream, remote)| self.add_stream(stream, remote, None))
            {
                Ok(caller) => {
                    self.silent.push_back((now + self.caller_timeout, caller));
                    self.serve_stream(caller);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    uct_support::log::warn!(%error, "a listener cannot take a client");
                    self.look_at = Some(now + ACCEPT_PAUSE);
                    return;
                }
            }
            let max = self.max_callers;
            if let Some(&(_, oldest)) = self.silent.front().filter(|_| self.silent.len() > max) {
                self.turn_away(
                    oldest,
                    format!("it was the slowest of more than max_callers, {max}, to say who it is"),
                );
            }
        }
        self.look_at = Some(now);
    }

    fn on_request(&mut self, key: usize, request: Request) {
        let max = self.max_callers;
        if self.requests >= max {
            return self.turn_away(
                key,
                format!("max_callers, {max}, already wait for the server; try again"),
            );
        }
        if let Some(Stream { stream, remote, .. }) = self.take(key)
            && let Ok(local) = stream.local_addr()
        {
            self.requests += 1;
            let caller = Box::new(Caller {
                stream,
                local,
                remote,
                request,
            });
            self.events
                .push_back(SocketEvent::Request(ConnectionRequest(caller)));
        }
    }

    fn turn_away(&mut self, key: usize, cause: String) {
        let Some(Stream {
            stream,
            remote: client,
            ..
        }) = self.take(key)
        else {
            return;
        };
        uct_support::log::debug!(%client, cause, "a client was refused");
        hang_up(&stream, Some(Reset::new(0, 0, &cause)));
        if self.refusals < self.max_callers {
            self.refusals += 1;
            self.events.push_back(SocketEvent::Refused(client, cause));
        }
    }
}
