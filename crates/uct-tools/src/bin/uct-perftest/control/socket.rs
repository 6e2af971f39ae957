//! Bytes to and from the other end, with no wait that could last for ever.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::options::Options;

/// The size of the buffer that `ucx_perftest` receives into.
const LONGEST_FRAME: usize = 4096;
/// An honest peer is never more than a few frames ahead.
const LONGEST_BACKLOG: usize = 16 * LONGEST_FRAME;
/// How long to wait for a greeting. It needs no work, so silence means another program.
const GREETING_TIME: Duration = Duration::from_secs(5);
/// How long a client keeps trying, since its server may have been started at the same moment.
const START_TIME: Duration = Duration::from_secs(3);
const LAST_WORDS_TIME: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_millis(1);
/// Precedes the reason that a failing end sends before it leaves.
const FAILURE: &str = "\nuct-perftest failed: ";

/// Waits for one client.
pub fn accept(options: &Options) -> Result<TcpStream> {
    let (ip, port) = (options.listen, options.port);
    let listener = TcpListener::bind((ip, port)).map_err(|error| {
        anyhow!("cannot listen on port {port} of {ip}: {error}; choose another with -p or --listen")
    })?;
    let address = listener.local_addr()?;
    uct_tools::say(format_args!("waiting for a client on {address}"));
    Ok(listener.accept().context("cannot accept a client")?.0)
}

pub fn connect(host: &str, options: &Options) -> Result<TcpStream> {
    let (name, port) = (host.trim().trim_matches(['[', ']']), options.port);
    let addresses = (name, port).to_socket_addrs().map_err(|error| {
        anyhow!("cannot find the host {host:?}: {error}; give a name or an IP address, and the port with -p")
    })?;
    let started = Instant::now();
    loop {
        let mut last = ErrorKind::NotFound.into();
        for address in addresses.clone() {
            match TcpStream::connect_timeout(&address, options.timeout) {
                Ok(stream) => return Ok(stream),
                Err(error) => last = error,
            }
        }
        if started.elapsed() > START_TIME.min(options.timeout) {
            bail!(
                "cannot connect to port {port} of {name}: {last}; start the server there first, with the same -p"
            );
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub struct Socket {
    stream: TcpStream,
    inbox: Vec<u8>,
    closed: bool,
    timeout: Duration,
}

impl Socket {
    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Socket> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Socket {
            stream,
            inbox: Vec::new(),
            closed: false,
            timeout,
        })
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let sent = self.stream.write_all(bytes);
        sent.map_err(|_| self.departure())
    }

    /// Sends a 64-bit length and then `bytes`.
    pub fn send_frame(&mut self, bytes: &[u8]) -> Result<()> {
        self.send(&[&(bytes.len() as u64).to_le_bytes(), bytes].concat())
    }

    pub fn send_failure(&mut self, reason: &str) -> Result<()> {
        self.send(format!("{FAILURE}{reason}").as_bytes())
    }

    /// Lets the other end read what was sent: closing with unread input would reset the connection.
    pub fn linger(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        let _ = self.wait_for(usize::MAX, LAST_WORDS_TIME);
    }

    pub fn receive_greeting(&mut self, len: usize) -> Result<Vec<u8>> {
        self.wait_for(len, GREETING_TIME.min(self.timeout))?;
        Ok(self.inbox.drain(..len).collect())
    }

    pub fn receive_frame(&mut self) -> Result<Vec<u8>> {
        const HEADER: usize = size_of::<u64>();
        self.wait_for(HEADER, self.timeout)?;
        let len = usize::from_le_bytes(self.inbox[..HEADER].try_into()?);
        if len > LONGEST_FRAME {
            return Err(self.surprise());
        }
        self.wait_for(HEADER + len, self.timeout)?;
        Ok(self.inbox.drain(..HEADER + len).skip(HEADER).collect())
    }

    /// Takes `expected` if it is here. With `nap`, it waits a moment for it.
    pub fn take_if_arrived(&mut self, expected: &[u8], nap: bool) -> Result<bool> {
        if self.inbox.len() < expected.len() {
            self.collect(if nap { NAP } else { Duration::ZERO })?;
        }
        match self.inbox.get(..expected.len()) {
            Some(arrived) if arrived == expected => {
                self.inbox.drain(..expected.len());
                Ok(true)
            }
            Some(_) => Err(self.surprise()),
            None if self.closed => Err(self.departure()),
            None => Ok(false),
        }
    }

    pub fn check_open(&mut self) -> Result<()> {
        self.collect(Duration::ZERO)?;
        if self.closed {
            return Err(self.departure());
        }
        Ok(())
    }

    fn wait_for(&mut self, len: usize, limit: Duration) -> Result<()> {
        let started = Instant::now();
        while self.inbox.len() < len {
            if self.closed {
                return Err(self.last_words().unwrap_or_else(left));
            }
            let Some(rest) = limit.checked_sub(started.elapsed()) else {
                bail!("the other end did not answer within {limit:?}");
            };
            self.collect(rest)?;
        }
        Ok(())
    }

    /// Reads what arrives within `timeout`.
    fn collect(&mut self, timeout: Duration) -> Result<()> {
        let mut watched = [PollFd::new(&self.stream, PollFlags::IN)];
        let timeout = Timespec::try_from(timeout).ok();
        if poll(&mut watched, timeout.as_ref()).unwrap_or(0) == 0 {
            return Ok(());
        }
        let mut chunk = [0; LONGEST_FRAME];
        match self.stream.read(&mut chunk) {
            Ok(0) | Err(_) => self.closed = true,
            Ok(len) => self.inbox.extend(&chunk[..len]),
        }
        if self.inbox.len() > LONGEST_BACKLOG {
            bail!("the other end sends far more than the protocol has; check the port");
        }
        Ok(())
    }

    fn departure(&mut self) -> Error {
        let _ = self.wait_for(usize::MAX, LAST_WORDS_TIME);
        self.last_words().unwrap_or_else(left)
    }

    fn surprise(&mut self) -> Error {
        let _ = self.wait_for(usize::MAX, LAST_WORDS_TIME);
        let out_of_step = || anyhow!("the other end sent something out of turn");
        self.last_words().unwrap_or_else(out_of_step)
    }

    fn last_words(&self) -> Option<Error> {
        let text = String::from_utf8_lossy(&self.inbox);
        let reason = text.split_once(FAILURE)?.1.replace(char::is_control, " ");
        Some(anyhow!("the other end failed: {reason}"))
    }
}

fn left() -> Error {
    anyhow!("the other end closed the connection before the test was over")
}
