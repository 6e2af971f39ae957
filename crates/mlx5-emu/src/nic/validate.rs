//! What a new object must satisfy, what it pins, and which other objects it keeps alive.

#![forbid(unsafe_code)]

use mlx5_abi::wqe::BLOCK_SIZE;

use crate::error::require;
use crate::{DctAttr, Limits, QpAttr, QpKind, Receives, Result, Ring, Scatter};

const PAGE_SIZE: u64 = 4096;

/// What pinning these bytes counts against the memlock limit: whole pages.
pub(super) fn pinned_size(addr: usize, len: usize) -> u64 {
    let pages = (addr as u64 % PAGE_SIZE)
        .saturating_add(len as u64)
        .div_ceil(PAGE_SIZE);
    if len == 0 {
        0
    } else {
        pages.saturating_mul(PAGE_SIZE)
    }
}

/// The adapter's memory comes in pieces of 64 bytes.
pub(super) fn device_memory_size(len: u64) -> u64 {
    len.div_ceil(64).saturating_mul(64)
}

pub(super) fn ring_size(ring: Ring) -> u64 {
    pinned_size(ring.addr, ring.bytes())
}

pub(super) fn check_ring(
    name: &str,
    ring: Ring,
    max_entries: u32,
    strides: [u32; 2],
) -> Result<()> {
    let Ring {
        addr,
        entries,
        stride,
    } = ring;
    require(entries.is_power_of_two() && entries <= max_entries, || {
        format!("a {name} has a power of two of entries up to {max_entries}, not {entries}")
    })?;
    require(
        stride.is_power_of_two() && (strides[0]..=strides[1]).contains(&stride),
        || format!("a {name} cannot have entries of {stride} bytes"),
    )?;
    check_address(name, addr, stride.min(64) as usize)
}

pub(super) fn check_address(name: &str, addr: usize, alignment: usize) -> Result<()> {
    require(addr != 0 && addr.is_multiple_of(alignment), || {
        format!("a {name} cannot be at {addr:#x}: it must be aligned to {alignment} bytes")
    })
}

pub(super) fn check_qp(attr: &QpAttr, limits: &Limits) -> Result<()> {
    // Counters of 16 bits cannot tell a larger ring that is full from an empty one.
    let max_entries = limits.queue_entries.min(1 << 15);
    if let Some(ring) = attr.send_ring {
        check_ring("send ring", ring, max_entries, [BLOCK_SIZE as u32; 2])?;
    }
    if let Receives::Own(ring) = attr.receives {
        check_ring("receive ring", ring, max_entries, [16, limits.wqe_size])?;
    }
    if attr.send_ring.is_some() || matches!(attr.receives, Receives::Own(_)) {
        check_address("doorbell record", attr.record, 4)?;
    }
    let most = if attr.kind == QpKind::Dci {
        limits.log_dci_streams.min(16)
    } else {
        0
    };
    let asked = attr.streams.log_concurrent.max(attr.streams.log_errored);
    require(asked <= most, || {
        format!("this QP can have 2^{most} stream channels, not 2^{asked}")
    })
}

/// The objects that a QP or DCT keeps alive.
pub(super) struct Parents {
    pub pd: u32,
    /// The send CQ and the receive CQ.
    pub cqs: [Option<(u32, Scatter)>; 2],
    pub srq: Option<u32>,
    pub uar: Option<u32>,
    pub pinned: u64,
}

impl Parents {
    pub fn of_qp(attr: &QpAttr) -> Self {
        let (recv_ring, srq) = match attr.receives {
            Receives::None => (None, None),
            Receives::Own(ring) => (Some(ring), None),
            Receives::Shared(srqn) => (None, Some(srqn)),
        };
        let send_cq = attr.send_ring.map(|_| (attr.send_cq, attr.send_scatter));
        let recv_cq =
            (attr.receives != Receives::None).then_some((attr.recv_cq, attr.recv_scatter));
        let pinned = attr
            .send_ring
            .into_iter()
            .chain(recv_ring)
            .map(ring_size)
            .sum();
        Self {
            pd: attr.pd,
            cqs: [send_cq, recv_cq],
            srq,
            uar: attr.uar,
            pinned,
        }
    }

    pub fn of_dct(attr: &DctAttr) -> Self {
        Self {
            pd: attr.pd,
            cqs: [None, Some((attr.cq, attr.scatter))],
            srq: Some(attr.srq),
            uar: None,
            pinned: 0,
        }
    }

    pub fn cqs(&self) -> impl Iterator<Item = u32> {
        self.cqs.into_iter().flatten().map(|(cqn, _)| cqn)
    }
}
