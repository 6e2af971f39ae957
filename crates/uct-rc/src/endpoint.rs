//! One connection, from its creation to the destruction of its QP.

use std::time::Duration;

use uct_api::transport::{Blocked, Waiters};
use uct_api::{Cause, EpId, EpState, Failure, SetupError};
use uct_ib_mlx5::reliable::{Destination, Fence, PURE_GRANT, Post, Resources, SendQueue};
use uct_ib_mlx5::ring::CqeRun;
use uct_ib_mlx5::{Path, PeerKeys, Psns, Qp, RetryConfig};

use crate::address::EpAddress;
use crate::sender::Shared;
use crate::window::Window;

/// How far a closed endpoint is from being freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    Open,
    /// Its last operations are still in flight.
    Draining,
    /// Its QP is in the error state, and may still hold an entry of the SRQ.
    Stopping {
        deadline: Duration,
    },
    /// It can receive no more, but its last CQEs are unread. They come before this position.
    Cooling {
        until: u32,
    },
}

pub(crate) struct Endpoint {
    pub(crate) queue: SendQueue,
    pub(crate) window: Window,
    pub(crate) fence: Fence,
    pub(crate) keys: PeerKeys,
    pub(crate) id: EpId,
    pub(crate) state: EpState,
    pub(crate) waiters: Waiters,
    pub(crate) life: Life,
    pub(crate) owes_pure_grant: bool,
    pub(crate) wants_signal: bool,
    pub(crate) saw_last_wqe: bool,
    /// Whether it is in the list of the same name in [`Shared`].
    pub(crate) in_chores: bool,
    pub(crate) in_short_of_credits: bool,
    pub(crate) in_open_gates: bool,
    pub(crate) in_starving: bool,
    /// When to probe the peer, if the window stays empty.
    pub(crate) probe_at: Option<Duration>,
    /// The first PSN that it expects of a peer that can be told.
    pub(crate) psn: u32,
    pub(crate) path_index: u8,
    pub(crate) path: Option<Box<Path>>,
    /// With tag matching, the QP that the peer sends to. That of `queue` then gets only the reads
    /// and the answers of rendezvous.
    pub(crate) target: Option<Box<Qp>>,
}

impl Endpoint {
    pub(crate) fn new(id: EpId, queue: SendQueue, path_index: u8, shared: &Shared) -> Endpoint {
        Endpoint {
            queue,
            window: Window::new(shared.window),
            fence: Fence::new(shared.resources.fence_epoch()),
            keys: PeerKeys::default(),
            id,
            state: EpState::Unconnected,
            waiters: Waiters::default(),
            life: Life::Open,
            owes_pure_grant: false,
            wants_signal: false,
            saw_last_wqe: false,
            in_chores: false,
            in_short_of_credits: false,
            in_open_gates: false,
            in_starving: false,
            psn: 0,
            probe_at: None,
            path_index,
            path: None,
            target: None,
        }
    }

    #[inline(always)]
    pub(crate) fn cause(&self) -> Option<Cause> {
        match self.state {
            EpState::Failed(cause) => Some(cause),
            _ => None,
        }
    }

    /// The QP whose last-WQE event ends the endpoint's use of the SRQ.
    pub(crate) fn receiver(&self) -> &Qp {
        self.target.as_deref().unwrap_or(self.queue.qp())
    }

    pub(crate) fn connect(
        &self,
        path: &Path,
        peer: &EpAddress,
        retry: &RetryConfig,
    ) -> Result<(), SetupError> {
        let psns = peer.psn.map_or(Psns::default(), |send| Psns {
            send,
            receive: self.psn,
        });
        let Some(target) = &self.target else {
            return self.queue.qp().connect_rc(path, peer.qpn, psns, retry);
        };
        target.connect_rc(path, peer.qpn, psns, retry)?;
        let connected = self
            .queue
            .qp()
            .connect_rc(path, peer.target_qpn, psns, retry);
        connected.inspect_err(|_| drop(target.halt().and_then(|_| target.restart())))
    }

    /// Room for a WQE of the transport's own, which waits for neither waiters nor credits.
    pub(crate) fn control<'a>(
        &'a mut self,
        resources: &'a mut Resources,
        signaled: bool,
    ) -> Result<Post<'a>, Blocked> {
        let permit = self.queue.reserve(resources, 1, signaled, false)?;
        Ok(Post {
            queue: &mut self.queue,
            resources,
            permit,
            destination: Destination::default(),
        })
    }

    /// Answers a hard request, if one is open.
    pub(crate) fn send_pure_grant(&mut self, resources: &mut Resources) -> Result<(), Blocked> {
        if self.owes_pure_grant {
            self.control(resources, false)?
                .send_control(PURE_GRANT, &[], None, false);
            self.owes_pure_grant = false;
            resources.counters.grants_sent += 1;
        }
        Ok(())
    }

    /// Posts the grant and the NOP that are due. Returns whether there was room for them.
    pub(crate) fn post_control(&mut self, resources: &mut Resources) -> bool {
        let granted = self.send_pure_grant(resources).is_ok();
        self.wants_signal = self.wants_signal && !self.queue.signal_tail(resources, 0);
        granted && !self.wants_signal
    }

    /// Ends the WQEs up to those of `run`, with a `failure` or without.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        shared: &mut Shared,
        run: CqeRun<'_>,
        failure: Option<Cause>,
    ) {
        self.queue.complete(&mut shared.resources, run, |_| failure);
        shared.resources.wake(self.id.index(), &mut self.waiters);
        if matches!(self.life, Life::Draining) {
            self.schedule_chores(shared);
        }
    }

    /// Gets the tail of the queue signalled, now or as soon as there is room.
    pub(crate) fn signal_tail(&mut self, shared: &mut Shared) {
        self.wants_signal = true;
        if !self.post_control(&mut shared.resources) {
            self.schedule_chores(shared);
        }
    }

    pub(crate) fn schedule_chores(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.in_chores, true) {
            shared.chores.push_back(self.id.index());
        }
        shared.resources.attend();
    }

    /// Refuses operations from now on. Those in flight end as the adapter flushes them. Returns
    /// false if the endpoint had stopped already.
    pub(crate) fn stop(&mut self, shared: &mut Shared, cause: Cause) -> bool {
        if self.cause().is_some() {
            return false;
        }
        self.state = EpState::Failed(cause);
        self.owes_pure_grant = false;
        self.queue.close_gate();
        shared
            .resources
            .lose_waiters(self.id, &mut self.waiters, cause);
        self.stop_qp(shared);
        true
    }

    /// Moves the QP to the error state, which an error CQE or event means that it is in already.
    pub(crate) fn stop_qp(&mut self, shared: &mut Shared) {
        let stopped = self.queue.qp().to_error();
        if stopped
            .and(self.target.as_ref().map_or(Ok(()), |qp| qp.to_error()))
            .is_ok()
        {
            return;
        }
        // No flush can be counted on. While the QP runs, its operations keep their buffers.
        if self.queue.in_flight() != 0 && self.queue.qp().halt().is_err() {
            return shared.doomed.push(self.id.index());
        }
        let cause = self.cause();
        self.queue.abandon(&mut shared.resources, |_| cause);
        self.saw_last_wqe = true;
    }

    /// Stops the endpoint and tells the handler, once.
    #[cold]
    pub(crate) fn fail(&mut self, shared: &mut Shared, cause: Cause, detail: String) {
        if self.stop(shared, cause) {
            let path = match &self.path {
                Some(path) => path.to_string(),
                None => shared.resources.port.device().name().to_owned(),
            };
            shared
                .resources
                .report(self.id, Failure::new(cause, path, detail));
            self.wants_signal = true;
            self.schedule_chores(shared);
        }
    }
}
