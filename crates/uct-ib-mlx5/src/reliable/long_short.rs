//! Short operations that are too long for a WQE. They go through a slot of device memory, or
//! while none is free through a bounce buffer.

use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{DataSeg, Opcode};
use uct_api::{AmId, EpId, Error, Limit, Remote};

use super::ops::{Ending, Op};
use super::{AM_HEADER, Kind, Operations, Post, Resources, Route};
use crate::ring::{DeviceSlots, SLOT_SIZE};

fn gather(parts: &[&[u8]], into: &mut [u8]) -> usize {
    parts.iter().fold(0, |at, part| {
        into[at..][..part.len()].copy_from_slice(part);
        at + part.len()
    })
}

impl Resources {
    /// Without BlueFlame the mapping may not combine writes; and a batch is about throughput.
    fn should_use_slot(&self) -> bool {
        self.slots.as_ref().is_some_and(DeviceSlots::has_free)
            && self.ops.has_room()
            && self.doorbell.is_blueflame_now()
    }
}

/// A message of `len` bytes in `parts`, more than a WQE of `R` holds.
#[cold]
#[inline(never)]
pub(super) fn send<R: Route>(route: R, id: AmId, parts: &[&[u8]], len: usize) -> Result<(), Error> {
    let mut ep = Operations(route);
    let max =
        ep.0.resources()
            .sizes
            .longest_short
            .saturating_sub(AM_HEADER);
    Error::check_limit(Limit::AmShort, len, max.max(Operations::<R>::WQE.am_short))?;
    if !ep.0.resources().should_use_slot() {
        return ep.send_packed(id, |buffer| gather(parts, buffer)).map(drop);
    }
    let need = ep.need(Kind::Am, SEG_SIZE, true);
    let (from, post) = (ep.0.id(), ep.0.admit(need)?);
    post.resources.counters.am_sent += 1;
    let mut data = [0; SLOT_SIZE];
    data[..AM_HEADER].copy_from_slice(&post.am_header(id));
    gather(parts, &mut data[AM_HEADER..]);
    post.write_from_slot(from, &data, AM_HEADER + len, None);
    Ok(())
}

/// A put of more than a WQE of `R` holds.
#[cold]
#[inline(never)]
pub(super) fn put<R: Route>(route: R, bytes: &[u8], to: Remote) -> Result<(), Error> {
    let mut ep = Operations(route);
    let max = ep.0.resources().sizes.longest_short;
    Error::check_limit(
        Limit::PutShort,
        bytes.len(),
        max.max(Operations::<R>::WQE.put_short),
    )?;
    if !ep.0.resources().should_use_slot() {
        return ep
            .write_packed(|buffer| gather(&[bytes], buffer), to)
            .map(drop);
    }
    let need = ep.need(Kind::Put, 2 * SEG_SIZE, true);
    let (from, post) = (ep.0.id(), ep.0.admit(need)?);
    post.resources.counters.puts += 1;
    let mut data = [0; SLOT_SIZE];
    gather(&[bytes], &mut data);
    post.write_from_slot(from, &data, bytes.len(), Some(to));
    Ok(())
}

impl Post<'_> {
    /// The permit is for a put `to` a peer, or else a send, of one data segment.
    fn write_from_slot(mut self, ep: EpId, data: &[u8; SLOT_SIZE], len: usize, to: Option<Remote>) {
        let filled = self
            .resources
            .slots
            .as_mut()
            .and_then(|slots| Some((slots.fill(data, len)?, slots.key())));
        let (address, key) = filled.expect("the caller checked for a slot");
        let target = to.map(|to| self.target(to));
        let (opcode, flags) = match target {
            Some(_) => (Opcode::RDMA_WRITE, 0),
            None => (Opcode::SEND, flags::SOLICITED),
        };
        // SAFETY: the caller counted the blocks, and the record keeps the slot until they complete.
        unsafe {
            self.write(opcode, flags, 0, |wqe| {
                if let Some(target) = &target {
                    wqe.push(target);
                }
                wqe.push(&DataSeg::new(address.into(), len as u32, key));
            });
        }
        let mut op = Op::new(Ending::FreeSlot, 0);
        op.bounce = address;
        self.track(ep, op);
    }
}
