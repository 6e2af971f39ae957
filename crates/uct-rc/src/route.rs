//! Whether an RC endpoint may post.

use uct_api::transport::{Blocked, NO_PSN};
use uct_api::{Cause, EpId, EpState, Error};
use uct_ib_mlx5::PeerKeys;
use uct_ib_mlx5::reliable::{Destination, GRANT, Kind, Need, Permit, Post, Resources, Route};

use crate::endpoint::Endpoint;
use crate::sender::Shared;

pub(crate) struct RcRoute<'a> {
    pub(crate) ep: &'a mut Endpoint,
    pub(crate) shared: &'a mut Shared,
}

impl Endpoint {
    /// All that the queue's gate does not stand for. The gate is closed unless the endpoint is
    /// connected, and has no waiter, no grant to send and no fence for its next WQE.
    #[inline(always)]
    fn is_plain(&self, kind: Kind) -> bool {
        match kind {
            Kind::Am => self.window.is_plain(),
            Kind::Put => !self.fence.binds_put(),
            Kind::Read | Kind::Tag | Kind::Check => true,
        }
    }

    fn check_connected(&self) -> Result<(), Error> {
        match self.state {
            EpState::Connected => Ok(()),
            EpState::Failed(cause) => Err(Error::Failed(cause)),
            _ => Err(Error::NotConnected),
        }
    }

    #[cold]
    fn probe_slowly(&mut self, shared: &mut Shared, need: Need) -> Result<(), Error> {
        self.check_connected()?;
        shared.resources.check_order(self.id, &self.waiters)?;
        self.check_credits(shared, need)
            .map_err(|blocked| shared.resources.refuse_on(self.id, blocked))
    }

    fn check_credits(&mut self, shared: &mut Shared, need: Need) -> Result<(), Blocked> {
        // Grants go ahead of data, or two full queues could wait for each other.
        self.send_pure_grant(&mut shared.resources)?;
        if need.kind == Kind::Am && self.window.credits() == 0 {
            if !std::mem::replace(&mut self.in_starving, true) {
                shared.starving.push(self.id.index());
            }
            return Err(Blocked::Own);
        }
        self.queue.check_room(&shared.resources, need.blocks)
    }

    #[inline(always)]
    fn admit(&mut self, shared: &mut Shared, need: Need) -> Result<Permit, Error> {
        // With many busy endpoints this is no rare path, and usually none of these holds.
        if self.state != EpState::Connected
            || !self.waiters.is_empty()
            || self.owes_pure_grant
            || (need.kind == Kind::Am && !self.window.is_plain())
        {
            self.probe_slowly(shared, need)?;
        }
        let resources = &mut shared.resources;
        let open = self.waiters.is_empty() && !resources.is_turn_of(self.id);
        let reserved = self
            .queue
            .reserve(resources, need.blocks, need.signaled, open);
        let mut permit = reserved.map_err(|blocked| resources.refuse_on(self.id, blocked))?;
        self.fence
            .apply(resources.fence_epoch(), need.kind, &mut permit);
        if need.kind == Kind::Am && self.window.is_plain() {
            self.window.take_plain();
        } else if need.kind == Kind::Am {
            permit.am_bits = self.window.take();
            resources.counters.grants_sent += u64::from(permit.am_bits & GRANT != 0);
        }
        if !std::mem::replace(&mut self.in_open_gates, true) {
            shared.open_gates.push(self.id.index());
        }
        Ok(permit)
    }
}

impl RcRoute<'_> {
    #[inline(always)]
    fn post(&mut self, permit: Permit) -> Post<'_> {
        Post {
            destination: Destination {
                atomic_offset: self.ep.keys.atomic_offset(),
                ..Destination::default()
            },
            queue: &mut self.ep.queue,
            resources: &mut self.shared.resources,
            permit,
        }
    }
}

impl Route for RcRoute<'_> {
    const MAX_ADDRESS: usize = 0;

    #[inline(always)]
    fn id(&self) -> EpId {
        self.ep.id
    }

    #[inline(always)]
    fn address_size(&self) -> usize {
        0
    }

    fn peer_keys(&self) -> PeerKeys {
        self.ep.keys
    }

    #[inline(always)]
    fn resources(&mut self) -> &mut Resources {
        &mut self.shared.resources
    }

    #[inline(always)]
    fn probe(&mut self, need: Need) -> Result<(), Error> {
        if self.ep.is_plain(need.kind) && self.ep.queue.is_clear(&self.shared.resources, need) {
            return Ok(());
        }
        self.ep.probe_slowly(self.shared, need)
    }

    #[inline(always)]
    fn reborrow(&mut self) -> impl Route {
        RcRoute {
            ep: self.ep,
            shared: self.shared,
        }
    }

    #[inline(always)]
    fn admit_plainly(&mut self, need: Need) -> Option<Post<'_>> {
        let RcRoute { ep, shared } = self;
        if !(ep.is_plain(need.kind) && ep.queue.is_clear(&shared.resources, need)) {
            return None;
        }
        if need.kind == Kind::Am {
            ep.window.take_plain();
        }
        let permit = ep.queue.reserve_clear(need);
        Some(self.post(permit))
    }

    #[inline(always)]
    fn admit(&mut self, need: Need) -> Result<Post<'_>, Error> {
        let permit = self.ep.admit(self.shared, need)?;
        Ok(self.post(permit))
    }

    fn waits_for_bounces(&mut self) -> Option<Blocked> {
        self.ep.queue.holds_bounces().then_some(Blocked::Own)
    }

    #[inline]
    fn fence(&mut self) {
        self.ep.fence.raise();
        self.ep.queue.close_gate();
    }

    fn flush(&mut self, token: u64) -> Result<(), Error> {
        let RcRoute { ep, shared } = self;
        if let Some(cause) = ep.cause() {
            return Err(Error::Failed(cause));
        }
        shared.resources.check_order(ep.id, &ep.waiters)?;
        shared.resources.admit_flush()?;
        ep.queue.flush(&mut shared.resources, ep.id, token, false);
        ep.signal_tail(shared);
        Ok(())
    }

    fn cancel(&mut self, token: u64) -> Result<(), Error> {
        let RcRoute { ep, shared } = self;
        shared.resources.admit_cancel()?;
        ep.signal_tail(shared);
        ep.stop(shared, Cause::Canceled);
        ep.queue.flush(&mut shared.resources, ep.id, token, true);
        Ok(())
    }

    fn next_psn(&mut self) -> Result<u32, Error> {
        self.ep.check_connected()?;
        self.ep.queue.next_psn().ok_or(NO_PSN)
    }

    fn invalidate(&mut self) {
        let detail = format!("QP {:#x}", self.ep.queue.qp().number());
        self.ep.fail(self.shared, Cause::Invalidated, detail);
    }

    fn wait_turn(&mut self, token: u64) -> Result<(), Error> {
        self.ep.check_connected()?;
        self.ep.queue.close_gate();
        self.shared
            .resources
            .wait_turn(self.ep.id, &mut self.ep.waiters, token)
    }

    fn pop_waiter(&mut self) -> Option<u64> {
        self.shared.resources.arbiter.pop(&mut self.ep.waiters)
    }
}
