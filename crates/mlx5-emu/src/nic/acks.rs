//! What a requester does with responses, and without them.
//!
//! Every error returned here is that of the oldest WQE.

#![forbid(unsafe_code)]

use mlx5_abi::{MASK_24, Opcode, Syndrome};

use super::cq::scatter_format;
use super::engine::Engine;
use super::requester::Requester;
use super::wqe::{Layout, Verb};
use crate::packet::{Op, aeth};
use crate::{DropReason, Packet, QpKind};

const RNR_RETRY_FOR_EVER: u8 = 7;

/// InfiniBand's RNR delays in nanoseconds: 10 µs, 20, 30, 40, 60, 80, 120 and so on, with code
/// zero as the longest.
fn rnr_delay(code: u8) -> u64 {
    10_000
        * match code & 0x1f {
            0 => 1 << 16,
            1 => 1,
            code => (2 + u64::from(code % 2)) << (code / 2 - 1),
        }
}

impl Requester {
    /// Completes the WQEs that are acknowledged.
    #[inline]
    pub fn retire(&mut self, engine: &mut Engine) -> Result<(), Syndrome> {
        while let Some(oldest) = self.queue.wqes.front() {
            if let Some(syndrome) = oldest.fault {
                return Err(syndrome);
            }
            if oldest.end_psn > self.acked || oldest.must_run {
                break;
            }
            self.succeed(None, engine);
        }
        Ok(())
    }

    #[inline]
    fn succeed(&mut self, reply: Option<(u8, &[u8])>, engine: &mut Engine) {
        self.queue.succeed(reply, engine);
        self.cursor = self.cursor.saturating_sub(1);
    }

    pub fn on_response(&mut self, packet: Packet<'_>, engine: &mut Engine) -> Result<(), Syndrome> {
        let header = packet.header();
        let psn =
            self.acked + u64::from(header.psn.get().wrapping_sub(self.acked as u32) & MASK_24);
        if psn >= self.sent || header.session != self.template.session {
            engine.report.stats.count_drop(DropReason::Stale);
            return Ok(());
        }
        // Any response acknowledges the requests before it.
        let is_ack = header.op == Op::Ack && header.syndrome < aeth::RNR;
        if !self.acknowledge(psn + u64::from(is_ack), engine)? {
            return self.on_gap();
        }
        match (header.op, header.syndrome) {
            (Op::Ack, ..aeth::RNR) => Ok(()),
            (Op::Ack, code @ ..aeth::NAK_SEQUENCE) => self.on_not_ready(code, engine),
            (Op::Ack, aeth::NAK_SEQUENCE) => self.on_gap(),
            (Op::Ack, aeth::NAK_INVALID_REQUEST) => Err(Syndrome::REMOTE_INVALID_REQUEST),
            (Op::Ack, aeth::NAK_ACCESS) => Err(Syndrome::REMOTE_ACCESS),
            (Op::Ack, _) => Err(Syndrome::REMOTE_OP),
            (Op::AtomicAck, _) => {
                let old = header.addr.get();
                let oldest = self.queue.wqes.front().map(|wqe| wqe.layout);
                let size = oldest.map_or(8, |layout| layout.len);
                // In a CQE the reply is always big-endian (`atomic64_le_handler` in UCX).
                let big_endian = size == 4
                    || engine.config.big_endian_atomic_replies
                    || oldest.is_some_and(|layout| self.reply_format(&layout).is_some());
                let bytes = if big_endian {
                    old.to_be_bytes()
                } else {
                    old.to_ne_bytes()
                };
                self.on_reply(
                    Verb::Atomic,
                    &bytes[if size == 4 { 4 } else { 0 }..],
                    engine,
                )
            }
            _ => self.on_reply(Verb::Read, packet.payload(), engine),
        }
    }

    /// Moves `acked` towards `end`; false if a reply before `end` is missing.
    #[inline]
    fn acknowledge(&mut self, end: u64, engine: &mut Engine) -> Result<bool, Syndrome> {
        while self.acked < end {
            match self.queue.wqes.front() {
                Some(oldest) if !oldest.layout.expects_reply() && !oldest.must_run => {
                    self.advance(oldest.end_psn.min(end), engine)
                }
                _ => return Ok(false),
            }
            self.retire(engine)?;
        }
        Ok(true)
    }

    #[inline]
    fn advance(&mut self, acked: u64, engine: &Engine) {
        (self.acked, self.next) = (acked, self.next.max(acked));
        (self.retries, self.rnr_retries, self.rewound, self.resume_at) = (0, 0, false, None);
        self.ack_deadline = if acked < self.next {
            self.fresh_deadline(engine)
        } else {
            None
        };
        self.reads.pop_front_if(|end| *end <= acked);
    }

    /// The format in which a WQE's reply arrives in its CQE, if it does.
    fn reply_format(&self, layout: &Layout) -> Option<u8> {
        scatter_format(self.attr.send_scatter, layout.len as usize)
            .filter(|_| layout.ctrl.is_signaled() && layout.ctrl.opcode() != Opcode::MMO)
    }

    /// Takes the reply with the PSN `acked`.
    fn on_reply(&mut self, verb: Verb, data: &[u8], engine: &mut Engine) -> Result<(), Syndrome> {
        let Some(&wqe) = self.queue.wqes.front() else {
            return Ok(());
        };
        let (layout, mtu) = (wqe.layout, u64::from(self.tuning.mtu));
        let offset = (self.acked - wqe.first_psn) * mtu;
        if layout.verb != verb || data.len() as u64 != mtu.min(u64::from(layout.len) - offset) {
            return Err(Syndrome::BAD_RESPONSE);
        }
        let format = self.reply_format(&layout);
        if format.is_none() {
            let list = layout.scatter_list(self.queue.bytes(&wqe));
            engine.scatter(self.queue.owner.qpn, self.attr.pd, list, offset, data)?;
        }
        self.advance(self.acked + 1, engine);
        if let Some(format) = format {
            self.succeed(Some((format, data)), engine);
        }
        self.retire(engine)
    }

    fn on_gap(&mut self) -> Result<(), Syndrome> {
        if self.rewound { Ok(()) } else { self.retry() }
    }

    fn retry(&mut self) -> Result<(), Syndrome> {
        if self.retries >= self.tuning.retry_count {
            return Err(Syndrome::RETRY_EXCEEDED);
        }
        self.retries += 1;
        self.rewind();
        Ok(())
    }

    fn on_not_ready(&mut self, code: u8, engine: &Engine) -> Result<(), Syndrome> {
        if self.resume_at.is_some() {
            return Ok(());
        }
        if self.tuning.rnr_retry != RNR_RETRY_FOR_EVER {
            if self.rnr_retries >= self.tuning.rnr_retry {
                return Err(Syndrome::RNR_RETRY_EXCEEDED);
            }
            self.rnr_retries += 1;
        }
        // The peer is alive, so earlier silences no longer count.
        self.retries = 0;
        self.resume_at = Some(engine.now.saturating_add(rnr_delay(code)));
        self.rewind();
        Ok(())
    }

    fn rewind(&mut self) {
        (self.next, self.cursor, self.rewound, self.ack_deadline) = (self.acked, 0, true, None);
        self.reads.clear();
    }

    pub fn deadline(&self) -> Option<u64> {
        self.resume_at.or(self.ack_deadline)
    }

    /// Acts on the deadline, which has passed.
    pub fn on_deadline(&mut self, engine: &mut Engine) -> Result<(), Syndrome> {
        if self.resume_at.take().is_some() {
            return Ok(());
        }
        engine.report.stats.timeouts += 1;
        self.retry()
    }

    /// Fails the oldest WQE. Returns whether the QP goes on, as a DCI may without that stream.
    pub fn fail(&mut self, syndrome: Syndrome, engine: &mut Engine) -> bool {
        let Some(wqe) = self.queue.fail(syndrome, engine) else {
            return false;
        };
        let (stream, streams) = (self.stream(&wqe), self.attr.streams);
        if self.attr.kind == QpKind::Dci && self.attr.send_ring.is_none() {
            // A DCT's own initiator outlives any one sender.
            self.restart(wqe.end_psn);
            return true;
        }
        if self.attr.kind != QpKind::Dci || streams.log_concurrent == 0 {
            return false;
        }
        if !self.errored_streams.contains(&stream) {
            self.errored_streams.push(stream);
            let same_stream = |later: &&mut super::send_queue::Wqe| {
                later.layout.ctrl.dci_stream_channel_id == stream
            };
            self.queue
                .wqes
                .iter_mut()
                .filter(same_stream)
                .for_each(|later| later.fault = Some(Syndrome::FLUSHED));
        }
        // Nothing after a WQE that was never sent is in flight, and a connection has one stream.
        self.restart(wqe.end_psn);
        self.errored_streams.len() >> streams.log_errored == 0
    }

    pub fn flush(&mut self, engine: &mut Engine) {
        while self.queue.fail(Syndrome::FLUSHED, engine).is_some() {}
        self.restart(self.assigned);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_follow_the_table_of_ibv_modify_qp() {
        let microseconds = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|code| super::rnr_delay(code) / 1000);
        assert_eq!(
            microseconds,
            [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]
        );
    }
}
