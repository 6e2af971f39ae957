//! A borrowed DC endpoint: the fast path, and the calls that post no data.

use mlx5_abi::{AddressVector, BaseAv};
use uct_api::transport::{Blocked, likely, passes};
use uct_api::{Cause, EpId, Error};
use uct_ib_mlx5::PeerKeys;
use uct_ib_mlx5::reliable::{Kind, Need, Post, Resources, Route};

use crate::dci::{Dci, KEEPALIVE};
use crate::endpoint::Endpoint;
use crate::idle::Idle;
use crate::line::LineId;
use crate::sender::Shared;

#[derive(Clone, Copy)]
enum Way {
    /// The endpoint holds this DCI.
    Held(usize),
    /// It takes this idle one, as is usual among many peers.
    Idle(usize),
}

/// How a WQE could go without a look at policy.
#[inline(always)]
fn plain_way(
    (id, ep): (EpId, &Endpoint),
    dcis: &[Dci],
    (idle, busy_lines): (&Idle, &[LineId]),
    resources: &Resources,
    need: Need,
) -> Option<Way> {
    let last = usize::from(ep.dci);
    if !passes(ep.is_plain(need.kind)) {
        return None;
    }
    match dcis.get(last) {
        Some(dci) if dci.holder_index == id.index() => {
            return dci
                .queue
                .is_clear(resources, need)
                .then_some(Way::Held(last));
        }
        Some(dci) if !likely(dci.is_exclusive()) => return None,
        _ => {}
    }
    let top = usize::from(idle.top(ep.pool));
    let may_start = passes(ep.cause.is_none())
        && passes(ep.waiters.is_empty())
        && passes(ep.fence.is_clear(resources.fence_epoch(), need.kind))
        && passes(busy_lines.is_empty())
        && dcis
            .get(top)
            .is_some_and(|dci| dci.queue.can_start(resources, need));
    may_start.then_some(Way::Idle(top))
}

pub(crate) struct DcRoute<'a> {
    id: EpId,
    /// Read once, so that the compiler knows the layout of a WQE from its size.
    extended: bool,
    ep: &'a mut Endpoint,
    shared: &'a mut Shared,
}

impl<'a> DcRoute<'a> {
    #[inline(always)]
    pub(crate) fn new(id: EpId, ep: &'a mut Endpoint, shared: &'a mut Shared) -> DcRoute<'a> {
        DcRoute {
            id,
            extended: ep.vector.is_extended(),
            ep,
            shared,
        }
    }

    fn close_gate(&mut self) {
        if let Some(dci) = self.shared.initiators.carrier(self.id, self.ep) {
            dci.queue.close_gate();
        }
    }

    /// Completes `token` after the endpoint's last WQE.
    fn follow(&mut self, token: u64, canceled: bool) {
        let DcRoute { id, ep, shared, .. } = self;
        let resources = &mut shared.resources;
        match shared.initiators.carrier(*id, ep) {
            None => resources.complete_idle(*id, token),
            Some(dci) if dci.is_exclusive() => {
                dci.queue.flush(resources, *id, token, canceled);
                shared.signal_tail(ep.dci);
            }
            Some(dci) => dci
                .queue
                .flush_through(ep.last, resources, *id, token, canceled),
        }
    }

    fn check_working(&self) -> Result<(), Error> {
        self.ep
            .cause
            .map_or(Ok(()), |cause| Err(Error::Failed(cause)))
    }
}

impl Route for DcRoute<'_> {
    const MAX_ADDRESS: usize = size_of::<AddressVector>();

    #[inline(always)]
    fn id(&self) -> EpId {
        self.id
    }

    #[inline(always)]
    fn address_size(&self) -> usize {
        if self.extended {
            size_of::<AddressVector>()
        } else {
            size_of::<BaseAv>()
        }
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
        let (all, resources) = (&self.shared.initiators, &self.shared.resources);
        let pools = (&all.idle, &all.busy_lines[..]);
        if plain_way((self.id, self.ep), &all.dcis, pools, resources, need).is_some() {
            return Ok(());
        }
        self.shared.plan(self.id, self.ep, need).map(drop)
    }

    #[inline(always)]
    fn reborrow(&mut self) -> impl Route {
        DcRoute {
            id: self.id,
            extended: self.extended,
            ep: self.ep,
            shared: self.shared,
        }
    }

    #[inline(always)]
    fn admit_plainly(&mut self, need: Need) -> Option<Post<'_>> {
        let DcRoute { ep, shared, .. } = self;
        // As a slice, so that its bounds are read and checked once.
        let all = &mut shared.initiators;
        let (dcis, pools) = (&mut all.dcis[..], (&all.idle, &all.busy_lines[..]));
        let (dci, permit) = match plain_way((self.id, ep), dcis, pools, &shared.resources, need)? {
            Way::Held(index) => {
                let permit = dcis[index].queue.reserve_clear(need);
                (&mut dcis[index], permit)
            }
            Way::Idle(index) => {
                all.idle.lend(ep.pool, index as u16);
                (ep.dci, ep.stream) = (index as u16, 0);
                dcis[index].lend_to(self.id);
                let permit = dcis[index].queue.reserve_first(need);
                (&mut dcis[index], permit)
            }
        };
        if need.kind == Kind::Am {
            ep.window.take_plain();
        }
        Some(Post {
            queue: &mut dci.queue,
            resources: &mut shared.resources,
            permit,
            destination: ep.destination(&shared.vectors, self.extended, 0),
        })
    }

    #[inline(always)]
    fn admit(&mut self, need: Need) -> Result<Post<'_>, Error> {
        let DcRoute { ep, shared, .. } = self;
        let permit = match shared.reopen(self.id, ep, need) {
            Some(permit) => permit,
            None => shared.admit(self.id, ep, need)?,
        };
        let (dci, stream) = match need.kind {
            Kind::Check => (KEEPALIVE, 0),
            _ => (ep.dci, ep.stream),
        };
        Ok(Post {
            queue: &mut shared.initiators.dci(dci).queue,
            resources: &mut shared.resources,
            permit,
            destination: ep.destination(&shared.vectors, self.extended, stream),
        })
    }

    fn waits_for_bounces(&mut self) -> Option<Blocked> {
        let dci = self.shared.initiators.carrier(self.id, self.ep)?;
        dci.queue.holds_bounces().then_some(Blocked::Unknown)
    }

    fn fence(&mut self) {
        self.ep.fence.raise();
        self.close_gate();
    }

    fn flush(&mut self, token: u64) -> Result<(), Error> {
        self.check_working()?;
        let resources = &mut self.shared.resources;
        resources.check_order(self.id, &self.ep.waiters)?;
        resources.admit_flush()?;
        self.follow(token, false);
        Ok(())
    }

    fn cancel(&mut self, token: u64) -> Result<(), Error> {
        self.shared.resources.admit_cancel()?;
        self.shared.stop(self.id, self.ep, Cause::Canceled);
        self.follow(token, true);
        Ok(())
    }

    fn invalidate(&mut self) {
        let detail = "on request".to_owned();
        self.shared
            .fail(self.id, self.ep, Cause::Invalidated, detail);
    }

    fn wait_turn(&mut self, token: u64) -> Result<(), Error> {
        self.check_working()?;
        self.close_gate();
        let resources = &mut self.shared.resources;
        resources.wait_turn(self.id, &mut self.ep.waiters, token)
    }

    fn pop_waiter(&mut self) -> Option<u64> {
        self.shared.resources.arbiter.pop(&mut self.ep.waiters)
    }
}
