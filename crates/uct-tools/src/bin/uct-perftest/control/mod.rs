//! The TCP connection on which the two ends agree and wait for each other.
//!
//! After the greeting, which is [`native`] or [`ucx`], it is `ucx_perftest`'s protocol in either case.

mod native;
mod socket;
mod ucx;

use std::net::TcpStream;

use anyhow::{Result, anyhow, bail};

pub use socket::{accept, connect};

use crate::options::Options;
use crate::report::Figures;
use crate::spec::{Role, Spec};
use socket::Socket;

const BARRIER: [u8; 4] = 0xdead_beef_u32.to_le_bytes();
/// Values of `ucs_status_t`.
const OK: u8 = 0;
const IN_PROGRESS: u8 = 1;
const UNSUPPORTED: u8 = (-22_i8).cast_unsigned();

/// Whether to go on with something that both ends must leave together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Done,
    Continue,
}

pub struct Control {
    /// `None` in loopback.
    socket: Option<Socket>,
    role: Role,
    ucx: bool,
    /// Whether the other end still waits to hear that this one can run the test.
    owes_vote: bool,
}

impl Control {
    pub fn loopback() -> Control {
        Control {
            socket: None,
            role: Role::Both,
            ucx: false,
            owes_vote: false,
        }
    }

    pub fn new(stream: TcpStream, role: Role, options: &Options) -> Result<Control> {
        Ok(Control {
            socket: Some(Socket::new(stream, options.timeout)?),
            role,
            ucx: options.ucx,
            owes_vote: true,
        })
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether the other end is `ucx_perftest`.
    pub fn is_ucx(&self) -> bool {
        self.ucx
    }

    /// Runs `session`, and tells the other end if it fails.
    pub fn explaining_failure<T>(
        &mut self,
        session: impl FnOnce(&mut Control) -> Result<T>,
    ) -> Result<T> {
        let result = session(self);
        if let (Err(error), Some(socket)) = (&result, &mut self.socket) {
            // The other end may be gone already, and `error` says more than that would.
            let _ = match (self.ucx, self.owes_vote) {
                (false, _) => socket.send_failure(&uct_tools::describe(error)),
                (true, true) => socket.send_frame(&[UNSUPPORTED]),
                (true, false) => Ok(()),
            };
            socket.linger();
        }
        result
    }

    /// The client's greeting. The server may turn verification on.
    pub fn propose(&mut self, spec: &mut Spec) -> Result<()> {
        match &mut self.socket {
            Some(socket) if self.ucx => ucx::propose(socket, spec),
            Some(socket) => native::propose(socket, spec),
            None => Ok(()),
        }
    }

    /// The server's side of the greeting.
    pub fn take_proposal(&mut self, verify: bool) -> Result<Spec> {
        match &mut self.socket {
            Some(socket) if self.ucx => ucx::take_proposal(socket),
            Some(socket) => native::take_proposal(socket, verify),
            None => bail!("there is no client in loopback"),
        }
    }

    /// Sends `mine`, and returns what the other end sent at the same step.
    pub fn exchange(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let Some(socket) = &mut self.socket else {
            return Ok(mine.to_vec());
        };
        socket.send_frame(mine)?;
        socket.receive_frame()
    }

    /// Continues if either end wants to.
    pub fn vote(&mut self, mine: Verdict) -> Result<Verdict> {
        let first = std::mem::take(&mut self.owes_vote);
        let status = if mine == Verdict::Done {
            OK
        } else {
            IN_PROGRESS
        };
        let theirs = self
            .exchange(&[status])
            .map_err(|error| match first && self.ucx {
                true => anyhow!("{error:#}. {}", ucx::ADVICE),
                false => error,
            })?;
        match theirs[..] {
            [OK] => Ok(mine),
            [IN_PROGRESS] => Ok(Verdict::Continue),
            [UNSUPPORTED] => bail!("the other end does not offer this test; see its output"),
            _ => bail!(
                "the other end cannot run this test; see its output. {}",
                ucx::ADVICE
            ),
        }
    }

    /// Enters a barrier, which [`Control::passed_barrier`] leaves.
    pub fn enter_barrier(&mut self) -> Result<()> {
        self.socket.as_mut().map_or(Ok(()), |s| s.send(&BARRIER))
    }

    /// Whether the other end has entered the barrier too. With `nap`, it waits up to a millisecond.
    pub fn passed_barrier(&mut self, nap: bool) -> Result<bool> {
        match &mut self.socket {
            Some(socket) => socket.take_if_arrived(&BARRIER, nap),
            None => Ok(true),
        }
    }

    /// Fails if the other end has left. Between two barriers it never should.
    pub fn check_peer(&mut self) -> Result<()> {
        self.socket.as_mut().map_or(Ok(()), Socket::check_open)
    }

    /// The client's figures, if it has shared them.
    pub fn share_figures(&mut self, mine: Figures) -> Result<Option<Figures>> {
        if self.ucx {
            return Ok((self.role == Role::Client).then_some(mine));
        }
        let theirs = self.exchange(&serde_json::to_vec(&mine)?)?;
        Ok(Some(match self.role {
            Role::Server => serde_json::from_slice(&theirs)?,
            Role::Client | Role::Both => mine,
        }))
    }
}
