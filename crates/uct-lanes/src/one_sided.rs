//! Puts, gets and atomics, and what orders them.

use uct::{Atomic, Ep, Sender};

use crate::endpoint::State;
use crate::request::Work;
use crate::{Buffer, EndpointId, Error, Refused, RegionKey, Worker};

impl Worker {
    /// A zeroed buffer that is registered already, so that its first operation is as fast as the rest.
    pub fn alloc(&self, len: usize) -> Result<Buffer, Error> {
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(len);
        reserved.map_err(|error| Error::io(format_args!("allocate {len} bytes"), error))?;
        bytes.resize(len, 0);
        let mut buffer = Buffer::from(bytes);
        buffer.pin(&self.core.domains)?;
        Ok(buffer)
    }

    /// Writes a copy of `data` at `offset` of the peer's region. A [`flush`](Worker::flush) tells
    /// when it is there.
    pub fn put(
        &mut self,
        to: EndpointId,
        data: &[u8],
        region: &RegionKey,
        offset: usize,
    ) -> Result<(), Error> {
        self.admit_access(to, region, offset, data.len())?;
        if !self.put_at_once(to, data, region, offset) {
            let copy = self.core.copy(data)?;
            self.submit(to, Work::Put(region.clone(), offset), Some(copy), None);
        }
        Ok(())
    }

    /// [`put`](Worker::put) without the copy. The completion gives `buffer` back, and does not say
    /// that the bytes have arrived.
    pub fn put_buffer(
        &mut self,
        to: EndpointId,
        buffer: Buffer,
        region: &RegionKey,
        offset: usize,
        token: u64,
    ) -> Result<(), Refused> {
        self.access(Work::Put, to, buffer, region, offset, token)
    }

    /// Fills `buffer`, to its length, from `offset` of the peer's region.
    pub fn get(
        &mut self,
        from: EndpointId,
        buffer: Buffer,
        region: &RegionKey,
        offset: usize,
        token: u64,
    ) -> Result<(), Refused> {
        self.access(Work::Get, from, buffer, region, offset, token)
    }

    fn access(
        &mut self,
        work: impl FnOnce(RegionKey, usize) -> Work,
        peer: EndpointId,
        buffer: Buffer,
        region: &RegionKey,
        offset: usize,
        token: u64,
    ) -> Result<(), Refused> {
        if let Err(error) = self.admit_access(peer, region, offset, buffer.len()) {
            return Err(Refused { error, buffer });
        }
        let work = work(region.clone(), offset);
        self.submit(peer, work, Some(buffer), Some(token));
        Ok(())
    }

    /// Applies `op` to the aligned word at `offset` of the peer's region.
    pub fn atomic(
        &mut self,
        at: EndpointId,
        op: Atomic,
        region: &RegionKey,
        offset: usize,
    ) -> Result<(), Error> {
        self.submit_atomic(at, op, region, offset, None)
    }

    /// [`atomic`](Worker::atomic), with a completion whose `value` is the word as it was.
    pub fn fetch_atomic(
        &mut self,
        at: EndpointId,
        op: Atomic,
        region: &RegionKey,
        offset: usize,
        token: u64,
    ) -> Result<(), Error> {
        self.submit_atomic(at, op, region, offset, Some(token))
    }

    /// Makes the endpoint's later operations, messages included, take effect after its earlier
    /// puts, gets and atomics. It does not block.
    pub fn fence(&mut self, endpoint: EndpointId) -> Result<(), Error> {
        self.core.admit(endpoint)?;
        self.submit(endpoint, Work::Fence, None, None);
        Ok(())
    }

    /// Completes once wire-up is over, the endpoint's earlier puts, gets and atomics have taken
    /// effect, and its messages have reached the peer. It does not wait for the peer to fetch long
    /// messages. It ends with the error of an earlier operation that had no token, if there is one.
    pub fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<(), Error> {
        self.core.admit(endpoint)?;
        self.submit(endpoint, Work::Flush(0), None, Some(token));
        Ok(())
    }

    fn admit_access(
        &self,
        id: EndpointId,
        region: &RegionKey,
        offset: usize,
        len: usize,
    ) -> Result<(), Error> {
        self.core.admit(id)?;
        let ep = self.core.endpoints.get(id)?;
        if ep.state != State::Dialing && ep.about.peer.uid != region.worker() {
            return Err(Error::ForeignKey);
        }
        Error::check_range(offset, len, region.len())
    }

    fn submit_atomic(
        &mut self,
        id: EndpointId,
        op: Atomic,
        region: &RegionKey,
        offset: usize,
        token: Option<u64>,
    ) -> Result<(), Error> {
        let (addr, size) = (region.addr(offset), op.size());
        self.admit_access(id, region, offset, size)?;
        if !addr.is_multiple_of(size as u64) {
            return Err(uct::Error::Misaligned { addr, size }.into());
        }
        let ep = self.core.endpoints.get(id)?;
        if ep.state == State::Open && !ep.link.plan.has_atomic(op) {
            return Err(Error::NoAtomics);
        }
        self.submit(id, Work::Atomic(region.clone(), offset, op), None, token);
        Ok(())
    }

    /// Posts a put that is one operation of lane 0, if nothing stands in its way.
    fn put_at_once(
        &mut self,
        to: EndpointId,
        data: &[u8],
        region: &RegionKey,
        offset: usize,
    ) -> bool {
        let ep = &mut self.core.endpoints.all[to.index()];
        let plan = &ep.link.plan;
        let Some(gate) = ep.gate.filter(|_| plan.rma) else {
            return false;
        };
        let source = region.source(offset, &plan.lanes[..1]);
        let Some(remote) = source.and_then(|source| source.remote(0)) else {
            return false;
        };
        let iface = &mut self.ifaces[gate.iface];
        let short = iface
            .capabilities()
            .max_put_short
            .min(plan.thresholds.short);
        if data.len() > iface.capabilities().max_put_bcopy {
            return false;
        }
        let fill = |to: &mut [u8]| {
            to[..data.len()].copy_from_slice(data);
            data.len()
        };
        ep.link.unflushed_puts |= 1;
        iface
            .ep(gate.ep)
            .is_ok_and(|mut lane| match data.len() <= short {
                true => lane.put_short(data, remote).is_ok(),
                false => lane.put_bcopy(fill, remote).is_ok(),
            })
    }
}
