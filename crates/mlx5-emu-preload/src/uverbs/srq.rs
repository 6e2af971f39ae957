//! Shared receive queues.

use mlx5_emu::{Nic, Resource, Ring, SrqAttr, SrqKind, TagListAttr};

use super::command::Command;
use super::memory::pin_queue;
use super::query::MAX_SRQ_SGE;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::layout::{CreateSrq, CreateXsrq, Mlx5CreateSrq, ModifySrq};
use crate::objects::Srq;

/// The size of a scatter entry, and of the link that starts each WQE.
const SEGMENT: u32 = 16;
const SET_LIMIT: u32 = 1 << 1;
const TAG_MATCHING: u32 = 2;

pub fn create(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    make(command.request()?, None, context, nic, command)
}

pub fn create_extended(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let request: CreateXsrq = command.request()?;
    if request.srq_type != TAG_MATCHING {
        return Err(Errno::UNSUPPORTED);
    }
    let tags = TagListAttr {
        log_size: (u32::BITS - request.max_num_tags.leading_zeros()) as u8,
        cq: context.cqs.get(request.cq_handle)?.number,
    };
    let plain = CreateSrq {
        user_handle: request.user_handle,
        pd_handle: request.pd_handle,
        max_wr: request.max_wr,
        max_sge: request.max_sge,
        srq_limit: request.srq_limit,
    };
    make(plain, Some(tags), context, nic, command)
}

fn make(
    request: CreateSrq,
    tags: Option<TagListAttr>,
    context: &mut Context,
    nic: &mut Nic,
    command: &mut Command,
) -> Result {
    let driver: Mlx5CreateSrq = command.driver_request()?;
    let max_sge = request.max_sge;
    require(request.max_wr < nic.config().limits.queue_entries && max_sge <= MAX_SRQ_SGE)?;
    let ring = Ring {
        addr: driver.buf_addr as usize,
        entries: (request.max_wr + 1).next_power_of_two(),
        // Not passed: the kernel repeats libmlx5's calculation.
        stride: (SEGMENT * (1 + max_sge.max(1))).next_power_of_two(),
    };
    let pd = *context.pds.get(request.pd_handle)?;
    let memory = pin_queue(driver.buf_addr, ring.bytes(), driver.db_addr)?;
    let attr = SrqAttr {
        pd,
        ring,
        record: driver.db_addr as usize,
        kind: SrqKind::LinkedList,
    };
    // SAFETY: the ring and the record are accessible, and libmlx5 keeps them until it destroys the SRQ.
    let number = unsafe { nic.create_srq(&attr) }?;
    if let Some(tags) = tags {
        nic.add_tag_list(number, tags)?;
    }
    context
        .events
        .listen((Resource::Srq, number), request.user_handle, None);
    let max_wr = ring.entries - 1;
    let handle = context.srqs.insert(Srq {
        number,
        max_wr,
        max_sge,
        _memory: memory,
    });
    command.respond(&[handle, max_wr, max_sge, number])?;
    command.respond_as_driver(&number)
}

pub fn modify(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let request: ModifySrq = command.request()?;
    let srq = context.srqs.get(request.srq_handle)?;
    // The only other request is to resize, which mlx5 cannot.
    require(request.attr_mask & !SET_LIMIT == 0)?;
    if request.attr_mask & SET_LIMIT != 0 {
        require(request.srq_limit <= srq.max_wr)?;
        nic.arm_srq(srq.number, request.srq_limit)?;
    }
    Ok(())
}

pub fn query(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let srq = context.srqs.get(command.request()?)?;
    command.respond(&[srq.max_wr, srq.max_sge, nic.srq_limit(srq.number)?])
}

pub fn destroy(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let handle = command.request()?;
    let number = context.srqs.get(handle)?.number;
    if context
        .qps
        .values()
        .any(|qp| qp.dct().is_some_and(|dct| dct.srq == number))
    {
        return Err(Errno::BUSY);
    }
    nic.destroy_srq(number)?;
    context.srqs.remove(handle)?;
    command.respond(
        &context
            .events
            .stop_listening((Resource::Srq, number))
            .asynchronous,
    )
}
