//! Moving a request's bytes in pieces, over one lane or striped over several.

use std::ops::Range;

use uct::{AnyIface, Ep, Remote, Sender};

use crate::Buffer;
use crate::config::MAX_LANES;
use crate::link::{Link, Stop};
use crate::memory::Domains;
use crate::plan::{DATA_HEAD, Plan};
use crate::request::Request;
use crate::wire::{Class, Packet, Source, WHOLE_HEAD};

/// The piece of a zero-copy put or get. Others' packets get between two of them.
const CHUNK: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    /// A message, in order on lane 0.
    Eager {
        class: Class,
        tag: u64,
    },
    /// Bytes that the peer's request asked for.
    Data {
        request: u64,
    },
    /// A put for the peer's CPU.
    CpuPut {
        region: u64,
        offset: usize,
    },
    Put(Source),
    Get(Source),
}

pub(crate) struct Transfer {
    verb: Verb,
    /// What each lane has left.
    stripes: [Range<usize>; MAX_LANES],
    /// Only if the request's buffer is pinned.
    in_place: bool,
}

/// Whether the adapters are to reach `buffer` themselves, for which this registers it.
pub(crate) fn goes_in_place(buffer: &mut Buffer, plan: &Plan, domains: &Domains) -> bool {
    let least = match buffer.is_pinned(domains) || buffer.is_on_device() {
        true => plan.thresholds.zcopy,
        false => plan.thresholds.register,
    };
    buffer.len() >= least && buffer.try_pin(domains)
}

impl Transfer {
    /// Plans to move the first `len` bytes of the request's buffer or region.
    pub(crate) fn new(
        verb: Verb,
        len: usize,
        request: &mut Request,
        plan: &Plan,
        domains: &Domains,
    ) -> Transfer {
        let buffer = request.buffer.as_mut();
        let in_place = buffer.is_some_and(|buffer| {
            // The CPU would have to copy a reply that is short enough to come in its completion.
            let too_short = matches!(verb, Verb::Get(_)) && buffer.is_on_device() && len <= 64;
            !too_short && goes_in_place(buffer, plan, domains)
        });
        let spread = match verb {
            Verb::Eager { .. } | Verb::CpuPut { .. } => false,
            // The answer to a `Sync` must follow the bytes of a get.
            Verb::Data { .. } => request.region.is_none(),
            Verb::Put(_) => true,
            // Copied pieces are placed by the order of their completions.
            Verb::Get(_) => in_place,
        };
        Transfer {
            verb,
            stripes: plan.stripes(len, spread),
            in_place,
        }
    }

    /// Posts a piece on each lane in turn, until all are posted or no lane takes more.
    pub(crate) fn advance(
        &mut self,
        request: &mut Request,
        link: &mut Link,
        ifaces: &mut [AnyIface],
    ) -> Result<(), Stop> {
        let mut full = [false; MAX_LANES];
        loop {
            let mut moved = false;
            for (lane, full) in full.iter_mut().enumerate() {
                if *full || self.stripes[lane].is_empty() {
                    continue;
                }
                match self.post(request, link, ifaces, lane) {
                    Ok(len) => {
                        (self.stripes[lane].start, moved) = (self.stripes[lane].start + len, true)
                    }
                    Err(Stop::Resources) => *full = true,
                    Err(stop) => return Err(stop),
                }
            }
            if !moved {
                return if full.contains(&true) {
                    Err(Stop::Resources)
                } else {
                    Ok(())
                };
            }
        }
    }

    /// Returns how many bytes it posted.
    fn post(
        &self,
        request: &mut Request,
        link: &mut Link,
        ifaces: &mut [AnyIface],
        lane: usize,
    ) -> Result<usize, Stop> {
        let Range { start, end } = self.stripes[lane];
        let room = link.plan.lanes[lane].max_am;
        let packet = match self.verb {
            Verb::Eager { class, tag } if link.plan.is_on_tag_lane(class) => {
                return self.post_tagged(request, link, ifaces, tag);
            }
            Verb::Eager { .. } if start != 0 => Packet::More,
            Verb::Eager { class, tag } if WHOLE_HEAD + end <= room => Packet::Whole { class, tag },
            Verb::Eager { class, tag } => Packet::First {
                class,
                tag,
                len: end,
            },
            Verb::Data { request } => Packet::Data {
                request,
                offset: start,
            },
            Verb::CpuPut { region, offset } => Packet::Put {
                region,
                offset: offset + start,
            },
            Verb::Put(source) | Verb::Get(source) => {
                let remote = source.remote(lane).ok_or(Stop::RegionGone)?.offset(start);
                return self.post_rma(request, link, ifaces, lane, remote);
            }
        };
        let head = packet.head(link.peer_id);
        let len = (end - start).min(room - head.bytes().len());
        let key = request.key();
        let (iface, ep) = link.lane(ifaces, lane);
        match (&request.buffer, &request.region) {
            (Some(buffer), _)
                if self.in_place && iface.capabilities().max_am_header >= DATA_HEAD =>
            {
                let span = buffer
                    .registration(link.plan.lanes[lane].device)
                    .span(start, len)?;
                // SAFETY: the request keeps its buffer, pinned and unwritten, until `in_flight` is
                // 0, and the worker drops its interfaces before its requests.
                unsafe {
                    iface
                        .ep(ep)?
                        .am_zcopy_raw(head.id, head.bytes(), &[span], key)
                }?;
                request.in_flight += 1;
                link.posts += 1;
            }
            (Some(buffer), _) if buffer.is_on_device() => {
                link.pack(ifaces, lane, &head, len, |to| buffer.read(start, to))?;
            }
            (Some(buffer), _) => link.send(ifaces, lane, &head, &buffer[start..start + len])?,
            (None, Some((region, offset))) => {
                let mut read = None;
                // If the region has gone, the packet is empty, and completes nothing.
                link.pack_up_to(ifaces, lane, &head, |to| {
                    read = region.read(offset + start, &mut to[..len]);
                    read.map_or(0, |()| len)
                })?;
                read.ok_or(Stop::RegionGone)?;
            }
            (None, None) => return Err(Stop::RegionGone),
        }
        Ok(len)
    }

    /// Posts a whole message on a tag lane.
    fn post_tagged(
        &self,
        request: &mut Request,
        link: &mut Link,
        ifaces: &mut [AnyIface],
        tag: u64,
    ) -> Result<usize, Stop> {
        let buffer = request.buffer.as_ref().ok_or(Stop::RegionGone)?;
        let len = buffer.len();
        if !self.in_place {
            link.pack_tagged(ifaces, tag, len, |to| buffer.read(0, to))?;
            return Ok(len);
        }
        let span = buffer
            .registration(link.plan.lanes[0].device)
            .span(0, len)?;
        let (iface, ep) = link.lane(ifaces, 0);
        let mut ep = iface.ep(ep)?;
        // SAFETY: the request keeps its buffer, pinned and unwritten, until `in_flight` is 0, and
        // the worker drops its interfaces before its requests.
        unsafe { ep.tag_eager_zcopy_raw(tag, link.peer_id, &[span], request.key()) }?;
        request.in_flight += 1;
        link.posts += 1;
        Ok(len)
    }

    fn post_rma(
        &self,
        request: &mut Request,
        link: &mut Link,
        ifaces: &mut [AnyIface],
        lane: usize,
        remote: Remote,
    ) -> Result<usize, Stop> {
        let (start, left) = (self.stripes[lane].start, self.stripes[lane].len());
        let (key, is_put) = (request.key(), matches!(self.verb, Verb::Put(_)));
        let buffer = request.buffer.as_ref().ok_or(Stop::RegionGone)?;
        let (iface, ep) = link.lane(ifaces, lane);
        let offer = iface.capabilities();
        let len = if self.in_place {
            // The last piece is never tiny, which a get into device memory could not be.
            let chunk = CHUNK.min(offer.max_get_zcopy.min(offer.max_put_zcopy) / 2);
            let len = if left <= 2 * chunk { left } else { chunk };
            let span = [buffer
                .registration(link.plan.lanes[lane].device)
                .span(start, len)?];
            let mut ep = iface.ep(ep)?;
            // SAFETY: the request keeps its buffer, pinned and untouched, until `in_flight` is 0,
            // and the worker drops its interfaces before its requests.
            unsafe {
                match is_put {
                    true => ep.put_zcopy_raw(&span, remote, key),
                    false => ep.get_zcopy_raw(&span, remote, key),
                }
            }?;
            len
        } else if is_put {
            let len = left.min(offer.max_put_bcopy);
            let fill = |to: &mut [u8]| {
                buffer.read(start, &mut to[..len]);
                len
            };
            iface.ep(ep)?.put_bcopy(fill, remote)?
        } else {
            let len = left.min(offer.max_get_bcopy);
            iface.ep(ep)?.get_bcopy(len, remote, key)?;
            len
        };
        request.in_flight += usize::from(self.in_place || !is_put);
        link.unflushed_puts |= u8::from(is_put) << lane;
        link.posts += 1;
        Ok(len)
    }
}
