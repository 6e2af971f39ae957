//! An interface's part of flow control: the grants that it owes, and the requests that it times.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use mlx5_abi::AddressVector;
use uct_api::{EpId, Gauge, SetupError};
use uct_engine::{Deadlines, EpTable};
use uct_ib_mlx5::{Port, UCX_KEY};
use uct_rc_common::StallTimer;

use super::grants::{Grant, Grants, MAX_GRANTS, Requester};
use super::window::{Next, WindowSize};
use crate::address::Target;
use crate::av;
use crate::endpoint::Endpoint;

/// How long an unacknowledged grant may hold up those that have not been tried yet.
const GRANT_STALL_TIME: Duration = Duration::from_millis(10);

/// An endpoint with an empty window.
struct TimedRequest {
    ep: EpId,
    /// The request's number, and when it is overdue.
    timer: Option<(u64, Duration)>,
}

pub(crate) struct FlowControl {
    window: WindowSize,
    timeout: Duration,
    /// The DCT that grants come to, whose key is UCX's since a request cannot name another.
    own_dct: u32,
    /// Mixed into cookies, so that a grant for a predecessor on that DCT number counts for nothing.
    cookie_mask: u64,
    timed: Vec<TimedRequest>,
    overdue: VecDeque<EpId>,
    grants: Grants,
    grant_timer: StallTimer,
    /// Resolving a path takes system calls, which a grant to a known peer must not.
    requesters: HashMap<Requester, AddressVector>,
}

impl FlowControl {
    pub(crate) fn new(
        window: WindowSize,
        timeout: Duration,
        own_dct: u32,
        cookie_mask: u64,
    ) -> FlowControl {
        FlowControl {
            window,
            timeout,
            own_dct,
            cookie_mask,
            timed: Vec::new(),
            overdue: VecDeque::new(),
            grants: Grants::default(),
            grant_timer: StallTimer::default(),
            requesters: HashMap::new(),
        }
    }

    pub(crate) fn window(&self) -> WindowSize {
        self.window
    }

    pub(super) fn own_dct(&self) -> u32 {
        self.own_dct
    }

    /// Turns the bits of an endpoint's id into its cookie, and back.
    pub(super) fn mask(&self, bits: u64) -> u64 {
        bits ^ self.cookie_mask
    }

    pub(crate) fn grants(&mut self) -> &mut Grants {
        &mut self.grants
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge::new("grants_owed", self.grants.len(), MAX_GRANTS)
    }

    /// Whether a request or a grant waits for room.
    #[inline]
    pub(crate) fn awaits_sends(&self) -> bool {
        !self.overdue.is_empty() || self.grants.next_unsent().is_some()
    }

    /// The way back to the DCT that is owed `grant`.
    pub(super) fn av_for(
        &mut self,
        port: &Port,
        grant: &Grant,
    ) -> Result<AddressVector, SetupError> {
        let (requester, key) = (grant.requester, UCX_KEY);
        let av = match self.requesters.get(&requester) {
            Some(&av) => av,
            None => {
                let av =
                    port.address_vector(&port.path_to_sender(requester.lid, requester.gid, 0)?)?;
                if self.requesters.len() >= MAX_GRANTS {
                    self.forget_requesters();
                }
                *self.requesters.entry(requester).or_insert(av)
            }
        };
        Ok(av::aim(
            av,
            port,
            Target {
                dct: grant.dct,
                key,
            },
        ))
    }

    pub(crate) fn forget_requesters(&mut self) {
        self.requesters.clear();
    }

    /// Whether the first grant in flight, at `position`, has held up others for too long.
    pub(super) fn is_grant_overdue(
        &mut self,
        position: Option<u16>,
        deadlines: &mut Deadlines,
    ) -> bool {
        let timeout = match self.grants.has_first_tries_waiting() {
            true => self.timeout.min(GRANT_STALL_TIME),
            false => self.timeout,
        };
        match position.filter(|_| self.grants.len() > 1) {
            Some(position) => self.grant_timer.is_due(position, timeout, deadlines),
            None => {
                self.grant_timer.stop();
                false
            }
        }
    }

    /// The DCI of grants has failed, or `was_stopped` because its first grant was overdue.
    pub(crate) fn note_grant_failed(&mut self, was_stopped: bool) {
        // The next hop may have moved.
        self.forget_requesters();
        self.grant_timer.stop();
        self.grants.note_failed(was_stopped);
    }

    /// Makes an endpoint's request overdue later, unless a grant comes. That also finds a peer that
    /// died owing one.
    pub(crate) fn time_request(&mut self, ep: EpId) {
        self.timed.push(TimedRequest { ep, timer: None });
    }

    pub(super) fn run_request_timers(
        &mut self,
        endpoints: &mut EpTable<Endpoint>,
        deadlines: &mut Deadlines,
    ) {
        self.timed.retain_mut(|timed| {
            let Ok(ep) = endpoints.get_mut(timed.ep) else {
                return false;
            };
            let waits = ep.check_working().is_ok() && ep.window().next(self.window) == Next::Wait;
            ep.window_mut().set_timed(waits);
            let Some(request) = ep.window().request().filter(|_| waits) else {
                return false;
            };
            timed.timer.take_if(|(number, _)| *number != request);
            let started = (request, deadlines.after(self.timeout));
            let is_overdue = deadlines.is_due(timed.timer.get_or_insert(started).1);
            self.overdue.extend(is_overdue.then_some(timed.ep));
            !is_overdue
        });
    }

    /// The endpoints whose requests are to be sent again.
    pub(super) fn overdue(&mut self) -> &mut VecDeque<EpId> {
        &mut self.overdue
    }
}
