//! Whether an endpoint may post, and on which DCI, when the answer is not plain.

use uct_api::transport::Blocked;
use uct_api::{Cause, EpId, Error};
use uct_ib_mlx5::reliable::{Kind, Need, Permit};

use crate::dci::{Health, KEEPALIVE, Load};
use crate::endpoint::Endpoint;
use crate::flow::request_blocks;
use crate::line::LineId;
use crate::sender::Shared;
use crate::window::Next;

/// Why there is no place for a WQE.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Obstacle {
    Line(LineId),
    Credits,
    Failed(Cause),
}

/// Whether a WQE has to wait behind the endpoints in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precedence {
    InOrder,
    First,
}

impl Shared {
    /// [`admit`](Shared::admit) where nothing but the gate of the endpoint's own DCI is in the way,
    /// as it is whenever a signal is due.
    #[inline(always)]
    pub(crate) fn reopen(&mut self, id: EpId, ep: &mut Endpoint, need: Need) -> Option<Permit> {
        if ep.cause.is_some()
            || !ep.waiters.is_empty()
            || !ep.is_plain(need.kind)
            || self.initiators.is_contended(ep.pool)
        {
            return None;
        }
        let dci = self.initiators.dcis.get_mut(usize::from(ep.dci))?;
        if dci.holder_index != id.index() || dci.health != Health::Ready {
            return None;
        }
        let resources = &mut self.resources;
        let mut permit = dci.queue.reserve(resources, need.blocks, true, true).ok()?;
        dci.note_next(id, Load::Data, need.blocks);
        ep.last = dci.last;
        if need.kind == Kind::Am {
            ep.window.take_plain();
        }
        ep.fence
            .apply(resources.fence_epoch(), need.kind, &mut permit);
        Some(permit)
    }

    /// Reserves room for a WQE on the DCI that [`Endpoint::dci`] then names, or for a probe on
    /// [`KEEPALIVE`].
    #[inline(never)]
    pub(crate) fn admit(
        &mut self,
        id: EpId,
        ep: &mut Endpoint,
        need: Need,
    ) -> Result<Permit, Error> {
        let index = self.plan(id, ep, need)?;
        if need.kind == Kind::Check {
            return self.reserve(id, ep, index, need, Load::Probe);
        }
        if need.kind == Kind::Am
            && let Some(sequence) = ep.window.take(self.window)
        {
            self.post_request(id, ep, index, sequence)?;
        }
        let mut permit = self.reserve(id, ep, index, need, Load::Data)?;
        // An endpoint changes DCI only with nothing in flight, so the fence holds across a change.
        let epoch = self.resources.fence_epoch();
        ep.fence.apply(epoch, need.kind, &mut permit);
        Ok(permit)
    }

    /// The DCI that has room for `need` and any request that must go ahead of it. Nothing is used
    /// up, but an endpoint that is refused in its turn is woken when that is worth it.
    #[inline(never)]
    pub(crate) fn plan(&mut self, id: EpId, ep: &mut Endpoint, need: Need) -> Result<u16, Error> {
        if let Some(cause) = ep.cause {
            return Err(Error::Failed(cause));
        }
        self.resources.check_order(id, &ep.waiters)?;
        let place = match (need.kind, ep.window.next(self.window)) {
            (Kind::Check, _) => self.find_keepalive(id, ep, need.blocks),
            (Kind::Am, Next::Wait) => {
                self.watch(id, ep);
                return Err(self.resources.refuse_on(id, Blocked::Own));
            }
            (Kind::Am, Next::Ask) => {
                let blocks = need.blocks + request_blocks(ep);
                self.find_place(id, ep, blocks, Precedence::InOrder)
            }
            _ => self.find_place(id, ep, need.blocks, Precedence::InOrder),
        };
        place.map_err(|obstacle| match obstacle {
            Obstacle::Failed(cause) => Error::Failed(cause),
            Obstacle::Credits => self.resources.refuse_on(id, Blocked::Shared),
            Obstacle::Line(line) => {
                if self.resources.is_turn_of(id) {
                    self.join_line(id, ep, line);
                }
                self.resources.refuse_on(id, Blocked::Own)
            }
        })
    }

    pub(crate) fn find_place(
        &mut self,
        id: EpId,
        ep: &mut Endpoint,
        blocks: u16,
        precedence: Precedence,
    ) -> Result<u16, Obstacle> {
        let in_order = precedence == Precedence::InOrder;
        let pool_line = Obstacle::Line(LineId::Pool(ep.pool));
        let quota = self.initiators.quota.filter(|_| in_order);
        let index = if let Some(dci) = self.initiators.carrier(id, ep) {
            let is_spent = quota.is_some_and(|quota| dci.usage() >= quota);
            if is_spent && self.initiators.is_contended(ep.pool) {
                return Err(pool_line);
            }
            ep.dci
        } else if in_order && !self.initiators.pool(ep.pool).line.admits(id) {
            return Err(pool_line);
        } else {
            match self
                .initiators
                .choose(ep.pool, id.index(), &mut self.resources)
            {
                Ok(Some(index)) => index,
                Ok(None) => {
                    self.initiators.idle.note_miss(ep.pool);
                    return Err(pool_line);
                }
                Err(error) => return Err(self.fail_for_want_of_dci(id, ep, &error)),
            }
        };
        self.check_room(id, index, blocks, precedence)
    }

    fn find_keepalive(
        &mut self,
        id: EpId,
        ep: &mut Endpoint,
        blocks: u16,
    ) -> Result<u16, Obstacle> {
        match self.revive(KEEPALIVE) {
            Ok(()) => self.check_room(id, KEEPALIVE, blocks, Precedence::InOrder),
            Err(error) => Err(self.fail_for_want_of_dci(id, ep, &error)),
        }
    }

    fn check_room(
        &mut self,
        id: EpId,
        index: u16,
        blocks: u16,
        precedence: Precedence,
    ) -> Result<u16, Obstacle> {
        let dci = self.initiators.dci(index);
        let is_next = dci.is_exclusive() || precedence == Precedence::First || dci.line.admits(id);
        match dci.queue.check_room(&self.resources, blocks) {
            Ok(()) if is_next && dci.health == Health::Ready => Ok(index),
            Err(Blocked::Shared) => Err(Obstacle::Credits),
            _ => Err(Obstacle::Line(LineId::Dci(index))),
        }
    }

    /// Takes the room that was found on the DCI at `index`, and starts the endpoint on it if need be.
    pub(crate) fn reserve(
        &mut self,
        id: EpId,
        ep: &mut Endpoint,
        index: u16,
        need: Need,
        load: Load,
    ) -> Result<Permit, Error> {
        let starts = load != Load::Probe && self.initiators.carrier(id, ep).is_none();
        if starts {
            self.start(id, ep, index);
        }
        let dci = self.initiators.dci(index);
        dci.note_next(id, load, need.blocks);
        if load != Load::Probe {
            ep.last = dci.last;
        }
        // Data comes this way when a signal is due, or after a NOP, which it would otherwise need again.
        let signaled = starts || load != Load::Request || !dci.is_exclusive();
        let open = dci.is_exclusive() && load == Load::Data && ep.waiters.is_empty();
        let resources = &mut self.resources;
        let reserved = dci.queue.reserve(resources, need.blocks, signaled, open);
        reserved.map_err(|blocked| resources.refuse_on(id, blocked))
    }

    fn start(&mut self, id: EpId, ep: &mut Endpoint, index: u16) {
        let stream_mask = ((1u16 << self.initiators.log_streams) - 1) as u8;
        let dci = self.initiators.dci(index);
        if dci.is_exclusive() {
            (ep.dci, ep.stream) = (index, 0);
            dci.lend_to(id);
            self.initiators.idle.lend(ep.pool, index);
        } else {
            (ep.dci, ep.stream) = (index, dci.next_stream & stream_mask);
            dci.next_stream = dci.next_stream.wrapping_add(1);
        }
    }

    /// An endpoint is in one line at most. If that is another, it finds this one when called.
    fn join_line(&mut self, id: EpId, ep: &mut Endpoint, line: LineId) {
        if let Some(old) = ep.line {
            let old = self.initiators.line(old);
            if old.called() != Some(id) {
                return;
            }
            old.end_call();
        }
        ep.line = Some(line);
        self.initiators.line(line).join(id);
        if !self.initiators.busy_lines.contains(&line) {
            self.initiators.busy_lines.push(line);
        }
        self.resources.attend();
    }
}
