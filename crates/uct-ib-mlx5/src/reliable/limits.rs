//! The size limits that follow from the largest WQE and the segment size.

use mlx5_abi::wqe::SEG_SIZE;
use uct_api::{Capabilities, Features};

use super::atomics::Atomics;
use super::{AM_HEADER, QueueConfig};
use crate::Port;
use crate::ring::{MAX_WQE_SIZE, SLOT_SIZE, Wqe};

const AM_SPANS: usize = 3;

/// What an operation is checked against.
#[derive(Clone, Copy, Debug)]
pub struct SizeLimits {
    pub(super) segment: usize,
    pub(super) max_message: usize,
    /// Bytes in a slot of device memory that a bounce buffer could stand in for; 0 without slots.
    pub(super) longest_short: usize,
    pub(super) max_put_list: usize,
    pub(super) max_dma: usize,
    pub(super) min_device_get: usize,
    pub(super) atomics: Atomics,
}

/// Limits of a WQE with `address` bytes of address vector. DC states those of its longest vector, as
/// UCX does, so that they do not depend on the peer.
#[derive(Clone, Copy, Debug)]
pub(super) struct WqeLimits {
    pub(super) am_short: usize,
    pub(super) am_header: usize,
    pub(super) am_spans: usize,
    pub(super) put_short: usize,
    pub(super) rma_spans: usize,
}

impl WqeLimits {
    pub(super) const fn new(address: usize) -> WqeLimits {
        let body = MAX_WQE_SIZE - SEG_SIZE - address;
        WqeLimits {
            am_short: Wqe::inline_room(body, AM_HEADER),
            am_header: Wqe::inline_room(body, AM_HEADER + AM_SPANS * SEG_SIZE),
            am_spans: AM_SPANS,
            put_short: Wqe::inline_room(body, SEG_SIZE),
            rma_spans: body / SEG_SIZE - 1,
        }
    }
}

impl SizeLimits {
    pub(super) fn new(port: &Port, config: &QueueConfig, has_slots: bool) -> SizeLimits {
        SizeLimits {
            segment: config.segment_size,
            max_message: port.limits().max_message.min(1 << 30),
            longest_short: if has_slots {
                SLOT_SIZE.min(config.segment_size)
            } else {
                0
            },
            // A list must not fill a queue, nor wait for CQ credits before they count as short.
            max_put_list: (config.send_queue_len / 2).min(config.send_cq_len / 8),
            max_dma: port.max_dma() * usize::from(config.dma_engine),
            min_device_get: config.inline_reply + 1,
            atomics: Atomics::new(port.limits()),
        }
    }

    /// All but the transport's name, its way of connecting, and its own costs.
    pub(super) fn capabilities(
        &self,
        port: &Port,
        config: &QueueConfig,
        address: usize,
    ) -> Capabilities {
        let wqe = WqeLimits::new(address);
        let mut all = Capabilities::default();
        all.device = port.device().name().to_owned();
        all.emulated = port.device().is_emulated();
        all.features =
            Features::AM | Features::PUT_SHORT | Features::PUT | Features::GET | Features::CHECK;
        all.features |= self.atomics.features();
        let flush_key = port.keys().flush_key();
        all.features
            .set(Features::REMOTE_FLUSH, flush_key.is_some());
        all.max_am_short = wqe
            .am_short
            .max(self.longest_short.saturating_sub(AM_HEADER));
        all.max_am_bcopy = self.segment - AM_HEADER;
        all.max_am_zcopy = self.segment - AM_HEADER;
        all.max_am_header = wqe.am_header;
        all.max_am_spans = wqe.am_spans;
        all.max_put_short = wqe.put_short.max(self.longest_short);
        if address == 0 {
            all.features |= Features::PUT_LIST;
            all.max_put_list = self.max_put_list;
        }
        all.features.set(Features::DMA, config.dma_engine);
        all.features.set(Features::PSN, config.track_psn);
        all.max_dma = self.max_dma;
        all.max_put_bcopy = self.segment;
        all.max_put_zcopy = self.max_message;
        all.max_get_bcopy = self.segment;
        all.max_get_zcopy = self.max_message;
        all.min_device_get = self.min_device_get;
        all.max_rma_spans = wqe.rma_spans;
        all.max_endpoints = config.max_endpoints;
        all.max_waiters = config.max_waiters;
        all.max_kept = config.max_kept;
        all.paths = port.paths();
        all.performance = port.performance();
        // UCX's figure for posting to an mlx5 queue; ours has not been timed on an adapter.
        all.performance.overhead = 40e-9;
        all
    }
}
