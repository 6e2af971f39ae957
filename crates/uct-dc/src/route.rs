//! A borrowed DC endpoint: the fast path, and the calls that post no data.

use mlx5_abi::{AddressVector, BaseAv};
use uct_api::{Cause, EpId, Error};
use uct_ib_mlx5::PeerKeys;
use uct_ib_mlx5::reliable::{Destination, Kind, Need, Permit, Post, Resources, Route};

use crate::dci::KEEPALIVE;
use crate::endpoint::Endpoint;
use crate::sender::Shared;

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

    /// Whether the endpoint holds a DCI on which it may plainly post.
    #[inline(always)]
    fn is_clear(&self, need: Need) -> bool {
        let dci = self.shared.initiators.dcis.get(usize::from(self.ep.dci));
        self.ep.is_plain(need.kind)
            && dci.is_some_and(|dci| {
                dci.holder_index == self.id.index()
                    && dci.queue.is_clear(&self.shared.resources, need)
            })
    }

    #[inline(always)]
    fn post(&mut self, dci: u16, stream: u8, permit: Permit) -> Post<'_> {
        let DcRoute { ep, shared, .. } = self;
        Post {
            queue: &mut shared.initiators.dci(dci).queue,
            resources: &mut shared.resources,
            permit,
            destination: Destination {
                stream: stream.into(),
                atomic_offset: ep.keys.atomic_offset(),
                ..shared.vectors.destination(&ep.vector, self.extended)
            },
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
        if self.is_clear(need) {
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
        if !self.is_clear(need) {
            return None;
        }
        if need.kind == Kind::Am {
            self.ep.window.take_plain();
        }
        let dci = self.ep.dci;
        let permit = self.shared.initiators.dci(dci).queue.reserve_clear(need);
        Some(self.post(dci, 0, permit))
    }

    #[inline(always)]
    fn admit(&mut self, need: Need) -> Result<Post<'_>, Error> {
        let permit = self.shared.admit(self.id, self.ep, need)?;
        Ok(match need.kind {
            Kind::Check => self.post(KEEPALIVE, 0, permit),
            _ => self.post(self.ep.dci, self.ep.stream, permit),
        })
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
