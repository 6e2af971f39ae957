//! A packet in the form of a WQE's data segments, so that a resend is a plain copy.

use mlx5_abi::wqe::SEG_SIZE;
use mlx5_abi::{AddressVector, DataSeg, InlineSeg};
use uct_ib_mlx5::ring::{MAX_WQE_SIZE, Wqe, copy_short};
use zerocopy::{FromBytes, IntoBytes};

use crate::protocol::wire::{HEADER, Header};

/// What a WQE can hold beside its control segment and the longest address vector.
pub(crate) const MAX_SEGMENTS: usize = MAX_WQE_SIZE - SEG_SIZE - size_of::<AddressVector>();
/// The bytes that fit inline after the header.
pub(crate) const MAX_INLINE: usize = MAX_SEGMENTS - PAYLOAD;
/// Where those bytes start.
const PAYLOAD: usize = size_of::<InlineSeg>() + HEADER;

/// The data segments of a WQE: an inline one that starts with the header, then any pointers.
#[derive(Clone)]
#[repr(align(16))]
pub(crate) struct Segments(pub(crate) [u8; MAX_SEGMENTS]);

impl Default for Segments {
    fn default() -> Segments {
        Segments([0; MAX_SEGMENTS])
    }
}

impl Segments {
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

    pub(crate) fn inline_size(&self) -> usize {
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
