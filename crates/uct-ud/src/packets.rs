//! Packets in flight, each kept as the data segments of its WQE so that it can be posted again.

use mlx5_abi::wqe::SEG_SIZE;
use mlx5_abi::{AddressVector, DataSeg, InlineSeg};
use uct_api::transport::{Arena, Held};
use uct_api::{Domain, EpId, Gauge, SetupError};
use uct_ib_mlx5::ring::{MAX_WQE_SIZE, Wqe, copy_short};
use zerocopy::{FromBytes, IntoBytes};

use crate::protocol::wire::{AM, CONTROL, HEADER, Header};

/// What a WQE can hold beside its control segment and the longest address vector.
pub(crate) const MAX_SEGMENTS: usize = MAX_WQE_SIZE - SEG_SIZE - size_of::<AddressVector>();
/// The bytes that fit inline after the header.
pub(crate) const MAX_INLINE: usize = MAX_SEGMENTS - PAYLOAD;
/// Where those bytes start.
pub(crate) const PAYLOAD: usize = size_of::<InlineSeg>() + HEADER;

const NONE: u32 = u32::MAX;

/// The data segments of a WQE: an inline one that starts with the header, then any pointers.
#[derive(Clone)]
#[repr(align(16))]
pub(crate) struct Segments(pub(crate) [u8; MAX_SEGMENTS]);

impl Segments {
    pub(crate) const EMPTY: Segments = Segments([0; MAX_SEGMENTS]);

    /// The one segment of a packet that is only a header.
    #[inline]
    pub(crate) fn bare(header: Header) -> [u8; SEG_SIZE] {
        let mut bytes = [0; HEADER];
        header.write(&mut bytes);
        let mut segment = [0; SEG_SIZE];
        segment[..PAYLOAD - HEADER].copy_from_slice(InlineSeg::new(HEADER as u32).as_bytes());
        segment[PAYLOAD - HEADER..PAYLOAD].copy_from_slice(&bytes);
        segment
    }

    /// Writes the inline segment, whose `parts` have `len` bytes, at most [`MAX_INLINE`]. Returns
    /// its size.
    #[inline(always)]
    pub(crate) fn write(&mut self, header: Header, parts: &[&[u8]], len: usize) -> usize {
        let count = InlineSeg::new((HEADER + len) as u32);
        self.0[..size_of::<InlineSeg>()].copy_from_slice(count.as_bytes());
        self.set_header(header);
        let mut rest = &mut self.0[PAYLOAD..];
        for part in parts {
            let to;
            (to, rest) = rest.split_at_mut(part.len());
            match part.len() {
                // SAFETY: `to` is as long as `part`, which is short enough.
                ..=64 => unsafe { copy_short(to.as_mut_ptr(), part) },
                65..=128 => copy_ends::<64>(to, part),
                _ => copy_ends::<96>(to, part),
            }
        }
        Wqe::inline_size(HEADER + len)
    }

    /// Appends a pointer to the `size` bytes so far, and returns the new size. An empty one is left
    /// out, since a count of 0 means 2 GiB.
    #[inline(always)]
    pub(crate) fn point(&mut self, size: usize, start: *const u8, len: usize, key: u32) -> usize {
        if len == 0 {
            return size;
        }
        let segment = DataSeg::new(start.expose_provenance() as u64, len as u32, key);
        self.0[size..size + SEG_SIZE].copy_from_slice(segment.as_bytes());
        size + SEG_SIZE
    }

    pub(crate) fn header(&self) -> Header {
        Header::from_bytes(std::array::from_fn(|n| self.0[PAYLOAD - HEADER + n]))
    }

    #[inline(always)]
    pub(crate) fn set_header(&mut self, header: Header) {
        if let Some(bytes) = self.0[PAYLOAD - HEADER..].first_chunk_mut() {
            header.write(bytes);
        }
    }

    fn inline_size(&self) -> usize {
        let inline = InlineSeg::read_from_prefix(&self.0).ok();
        let len = inline.and_then(|(segment, _)| segment.inline_len());
        Wqe::inline_size(len.unwrap_or(0) as usize)
    }
}

/// Copies from `N` to twice `N` bytes, with no call.
#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..][..N]);
}

/// What a packet has besides its inline bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Nothing. Free records are of this kind.
    Inline,
    /// A bounce buffer with this index, and this many bytes after the header's place in it.
    Bounced(u32, u16),
    /// A completion, and perhaps pointers that make the segments this long.
    Tracked(u8),
    /// It is no packet, but a completion that waits for those before it.
    Marker,
}

/// An operation that the handler will hear of.
pub(crate) struct Pending {
    pub(crate) ep: Option<EpId>,
    pub(crate) token: u64,
    pub(crate) held: Held,
}

#[repr(C, align(64))]
pub(crate) struct Packet {
    next: u32,
    pub(crate) kind: Kind,
    pub(crate) segments: Segments,
    pub(crate) pending: Option<Pending>,
}

const _: () = assert!(size_of::<Packet>() == 256);

/// An endpoint's packets, oldest first.
#[derive(Debug)]
pub(crate) struct PacketList {
    first: u32,
    last: u32,
}

impl Default for PacketList {
    fn default() -> PacketList {
        PacketList {
            first: NONE,
            last: NONE,
        }
    }
}

impl PacketList {
    pub(crate) fn is_empty(&self) -> bool {
        self.last == NONE
    }

    pub(crate) fn first(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.first)
    }

    pub(crate) fn last(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.last)
    }
}

/// The records and bounce buffers that all endpoints share.
pub(crate) struct Packets {
    records: Vec<Packet>,
    free: u32,
    used: usize,
    limit: usize,
    free_buffers: Vec<u32>,
    buffer_count: usize,
    few_buffers: usize,
    buffer_size: usize,
    buffers: Arena,
}

impl Packets {
    pub(crate) fn new(
        domain: &Domain,
        limit: usize,
        buffer_count: usize,
        buffer_size: usize,
    ) -> Result<Packets, SetupError> {
        Ok(Packets {
            records: Vec::new(),
            free: NONE,
            used: 0,
            limit,
            free_buffers: (0..buffer_count as u32).rev().collect(),
            buffer_count,
            few_buffers: buffer_count / 4 + 1,
            buffer_size,
            // One more cache line, so that buffers do not all start in the same cache set.
            buffers: Arena::new(domain, buffer_count as u32, buffer_size + 64)?,
        })
    }

    pub(crate) fn gauges(&self) -> [Gauge; 2] {
        let buffers = self.buffer_count - self.free_buffers.len();
        [
            Gauge::new("packets", self.used, self.limit),
            Gauge::new("bounce_buffers", buffers, self.buffer_count),
        ]
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// How many records are free.
    #[inline]
    pub(crate) fn spare(&self) -> usize {
        self.limit - self.used
    }

    /// How many records can be taken before only a quarter is left.
    #[inline]
    pub(crate) fn plenty(&self) -> usize {
        self.spare().saturating_sub(self.limit / 4)
    }

    #[inline(always)]
    pub(crate) fn spare_buffers(&self) -> usize {
        self.free_buffers.len()
    }

    #[inline(always)]
    pub(crate) fn has_plenty_of_buffers(&self) -> bool {
        self.free_buffers.len() > self.few_buffers
    }

    /// Whether [`Packets::push`] will succeed.
    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        (self.free as usize) < self.records.len()
    }

    /// Makes a record ready, unless all are in use. Records are allocated as they are needed.
    #[inline]
    pub(crate) fn prepare(&mut self) -> bool {
        if !self.is_ready() {
            self.grow();
        }
        self.is_ready()
    }

    #[cold]
    fn grow(&mut self) {
        let start = self.records.len();
        let end = (2 * start).max(256).min(self.limit);
        self.records.reserve_exact(end - start);
        for index in start..end {
            self.records.push(Packet {
                next: std::mem::replace(&mut self.free, index as u32),
                kind: Kind::Inline,
                segments: Segments::EMPTY,
                pending: None,
            });
        }
    }

    /// Adds a record to the end of `list`. One must be ready.
    #[inline(always)]
    pub(crate) fn push(&mut self, list: &mut PacketList) -> &mut Packet {
        let (index, records) = (self.free, &mut self.records[..]);
        self.free = records[index as usize].next;
        self.used += 1;
        match records.get_mut(list.last as usize) {
            Some(last) => last.next = index,
            None => list.first = index,
        }
        list.last = index;
        &mut records[index as usize]
    }

    /// Adds a record to the front of `list`. One must be ready.
    pub(crate) fn push_front(&mut self, list: &mut PacketList) -> &mut Packet {
        let rest = std::mem::take(list);
        self.push(list).next = rest.first;
        list.last = rest.last().unwrap_or(list.last);
        &mut self.records[list.first as usize]
    }

    /// Frees the first record of `list`, and returns what it held.
    #[inline]
    pub(crate) fn pop(&mut self, list: &mut PacketList) -> Option<(Kind, Option<Pending>)> {
        let index = list.first()?;
        let packet = &mut self.records[index as usize];
        list.first = std::mem::replace(&mut packet.next, self.free);
        if index == list.last {
            list.last = NONE;
        }
        self.free = index;
        self.used -= 1;
        let kind = std::mem::replace(&mut packet.kind, Kind::Inline);
        Some((kind, packet.pending.take()))
    }

    /// Frees the first `count` records of `list`, which are all of the kind [`Kind::Inline`]. With
    /// `all`, they are the whole list.
    #[inline]
    pub(crate) fn pop_inline(&mut self, list: &mut PacketList, count: u16, all: bool) {
        let first = list.first;
        let last = match all {
            true => std::mem::replace(&mut list.last, NONE),
            false => (1..count).fold(first, |index, _| self.records[index as usize].next),
        };
        list.first = std::mem::replace(&mut self.records[last as usize].next, self.free);
        self.free = first;
        self.used -= usize::from(count);
    }

    /// Frees records from the front of `list` that have no completion, up to `count`, and their
    /// bounce buffers, which the adapter must have finished with. Returns how many of each.
    #[inline]
    pub(crate) fn pop_untracked(&mut self, list: &mut PacketList, count: u16) -> (u16, u32) {
        let (mut index, mut last, mut popped) = (list.first, NONE, 0);
        let buffers = self.free_buffers.len();
        while popped < count {
            let packet = &mut self.records[index as usize];
            match packet.kind {
                Kind::Bounced(buffer, _) => self.free_buffers.push(buffer),
                Kind::Inline => {}
                Kind::Tracked(_) | Kind::Marker => break,
            }
            packet.kind = Kind::Inline;
            (last, index, popped) = (index, packet.next, popped + 1);
        }
        if let Some(packet) = self.records.get_mut(last as usize) {
            packet.next = std::mem::replace(&mut self.free, list.first);
            list.first = index;
            if last == list.last {
                list.last = NONE;
            }
            self.used -= usize::from(popped);
        }
        (popped, (self.free_buffers.len() - buffers) as u32)
    }

    #[inline]
    pub(crate) fn kind(&self, index: u32) -> Kind {
        self.records[index as usize].kind
    }

    /// Whether a packet is a connection request or reply.
    pub(crate) fn is_control(&self, index: u32) -> bool {
        self.records[index as usize].segments.header().kind & (AM | CONTROL) == CONTROL
    }

    /// The records of `list` that are packets.
    pub(crate) fn iter(&self, list: &PacketList) -> impl Iterator<Item = u32> + use<'_> {
        let last = list.last;
        let follow = move |&index: &u32| (index != last).then(|| self.records[index as usize].next);
        std::iter::successors(list.first(), follow)
            .filter(|&index| self.kind(index) != Kind::Marker)
    }

    /// The segments that send a packet again, and their size. A bounce buffer's own header is left
    /// out, since the adapter may be reading it.
    pub(crate) fn segments_for_resend(&self, index: u32) -> (Segments, usize) {
        let packet = &self.records[index as usize];
        let mut segments = packet.segments.clone();
        let size = match packet.kind {
            Kind::Inline | Kind::Marker => segments.inline_size(),
            Kind::Tracked(size) => size.into(),
            Kind::Bounced(buffer, len) => {
                let size = segments.write(segments.header(), &[], 0);
                let payload = self.buffers.buffer(buffer).wrapping_add(HEADER);
                segments.point(size, payload, len.into(), self.buffers.local_key())
            }
        };
        (segments, size)
    }

    /// The bounce buffer that [`Packets::take_buffer`] would take, and its index.
    #[inline(always)]
    pub(crate) fn next_buffer(&mut self) -> Option<(u32, &mut [u8])> {
        let index = *self.free_buffers.last()?;
        let start = self.buffers.buffer(index);
        // SAFETY: the buffer is in the arena, and no WQE that has yet to run points at a free one.
        Some((index, unsafe {
            std::slice::from_raw_parts_mut(start, self.buffer_size)
        }))
    }

    /// Takes the next bounce buffer, and returns the segment for the `len` bytes at `start` in it.
    #[inline(always)]
    pub(crate) fn take_buffer(&mut self, start: *const u8, len: usize) -> DataSeg {
        self.free_buffers.pop();
        DataSeg::new(
            start.expose_provenance() as u64,
            len as u32,
            self.buffers.local_key(),
        )
    }

    /// Frees a bounce buffer that the adapter has finished with.
    #[inline]
    pub(crate) fn free_buffer(&mut self, index: u32) {
        self.free_buffers.push(index);
    }
}
