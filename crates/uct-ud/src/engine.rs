//! The progress loop.

use std::time::Duration;

use uct_api::transport::Finally;
use uct_api::transport::Turns;
use uct_api::{Armed, Error, Handler, SetupError, Snapshot, Wake};
use uct_ib_mlx5::ring::CompletionRing;
use uct_ib_mlx5::{Device, Port, QpKind, QpSpec, Queues};

use crate::UdConfig;
use crate::inbound::Taker;
use crate::receiver::{BURST, Receiver};
use crate::send_queue::SendQueue;
use crate::sender::UdSender;
use crate::shared::Shared;
use crate::timers::IDLE_POLLS;

const CQE_SIZE: usize = 64;

/// An interface: its send half, and the queues that it is driven by.
pub(crate) struct Engine {
    /// First, so that the QP is destroyed before the buffers that it receives into.
    pub(crate) tx: UdSender,
    rx: Receiver,
    send_cq: CompletionRing,
    /// `progress` calls since a packet arrived, and how many packets had by then.
    idle_polls: i32,
    received: u32,
    pub(crate) queues: Queues,
}

impl Engine {
    pub(crate) fn open(device: &Device, config: &UdConfig) -> Result<Engine, SetupError> {
        let port = Port::new(device, &config.port)?;
        config.validate(port.limits())?;
        let queues = Queues::new(&port, config.thread_domain)?;
        // After an error every WQE has a CQE, signalled or not.
        // Verbs promises one entry fewer than a CQ's ring has.
        let send_cq = queues.create_cq(config.send_queue_len + 1, CQE_SIZE)?;
        let recv_entries = config.recv_queue_len.max(4);
        let recv_cq = queues.create_cq(recv_entries, CQE_SIZE)?;
        let qp = queues.create_qp(&QpSpec {
            kind: QpKind::Ud { recv_entries },
            send_cq: &send_cq,
            recv_cq: &recv_cq,
            srq: None,
            send_blocks: config.send_queue_len,
            inline_recv: false,
            inline_reply: false,
        })?;
        let fits = |memory: &uct_ib_mlx5::RqMemory| memory.entries == recv_cq.memory().entries;
        let memory = qp.recv_memory().filter(fits);
        let memory = memory.ok_or(Error::Unsupported("a UD receive queue of this length"))?;
        // SAFETY: the queues are new, and only this engine uses them. The QP receives nothing until
        // it is started, and by then the engine holds it ahead of the receiver.
        let (rx, send_cq, queue) = unsafe {
            (
                Receiver::new(&port, memory, recv_cq, config.max_kept)?,
                CompletionRing::new(send_cq),
                SendQueue::new(qp, config),
            )
        };
        let engine = Engine {
            tx: UdSender::new(Shared::new(port, queue, config)?, config)?,
            rx,
            send_cq,
            idle_polls: 0,
            received: 0,
            queues,
        };
        engine.tx.shared.queue.qp().start_ud()?;
        Ok(engine)
    }

    #[inline(always)]
    pub(crate) fn progress(&mut self, handler: &mut impl Handler) -> usize {
        let shared = &mut self.tx.shared;
        if shared.timers.poll()
            || self.rx.cq.is_ready()
            || self.send_cq.is_ready()
            || shared.wants_attention()
        {
            return self.work(handler);
        }
        0
    }

    #[inline(never)]
    fn work(&mut self, handler: &mut impl Handler) -> usize {
        let mut count = 0;
        if self.send_cq.is_ready() {
            count += self.poll_sends();
        }
        if self.rx.cq.is_ready() && !self.tx.shared.held.has_backlog() {
            count += self.rx.poll(&mut self.tx, handler, Taker::Handler);
        }
        // After the packets, which may be the answers that the timers wait for.
        if self.tx.shared.timers.is_due() {
            self.tick();
        }
        if self.tx.shared.wants_attention() {
            count += self.attend(handler);
        }
        count
    }

    #[inline(never)]
    fn poll_sends(&mut self) -> usize {
        let mut count = 0;
        while count < BURST
            && let Some(cqe) = self.send_cq.pop()
        {
            count += 1;
            self.tx.on_send_completion(&cqe);
        }
        self.send_cq.publish();
        self.tx.shared.release();
        count
    }

    #[inline(never)]
    fn tick(&mut self) {
        let now = self.tx.shared.now();
        let polls = self.tx.shared.timers.begin_tick(now);
        let silence = self.tx.run_timers(now);
        self.tx.shared.timers.end_tick();
        let received = self.rx.cq.consumed();
        self.idle_polls += polls;
        if std::mem::replace(&mut self.received, received) != received {
            self.idle_polls = 0;
        }
        // That takes a system call, but nothing else tells of a fatal error.
        if silence || self.idle_polls >= IDLE_POLLS {
            self.idle_polls = 0;
            self.tx.on_device_events(&self.queues.take_events());
        }
    }

    #[inline(never)]
    fn attend(&mut self, handler: &mut impl Handler) -> usize {
        let tx = Finally(&mut self.tx, |tx: &mut UdSender| {
            let shared = &tx.shared;
            tx.shared.attention = shared.events.len() != 0
                || shared.arbiter.runnable() != 0
                || shared.held.has_backlog()
                || shared.shortage
                || shared.marked == 0 && !tx.flushing.is_empty()
                || tx.is_behind();
        });
        let mut count = tx.0.maintain(Taker::Handler);
        if tx.0.shared.held.has_backlog() {
            count += self.rx.deliver_backlog(tx.0, handler);
        }
        if tx.0.shared.has_event() {
            count += tx.0.deliver_events(handler);
        }
        if tx.0.shared.arbiter.runnable() != 0 {
            count += UdSender::give_turns(tx.0, handler);
        }
        count
    }

    /// Does all that needs no handler, and keeps messages for later. Returns whether any packet came.
    pub(crate) fn progress_in_background(&mut self) -> bool {
        let mut count = 0;
        for _ in 0..=self.rx.cq.entries() as usize / BURST {
            self.poll_sends();
            let packets = self.rx.poll(&mut self.tx, &mut (), Taker::Backlog);
            self.tx.maintain(Taker::Backlog);
            count += packets;
            if packets == 0 {
                break;
            }
        }
        self.tx.run_timers(self.tx.shared.now());
        self.tx.maintain(Taker::Backlog);
        count != 0
    }

    pub(crate) fn arm(&mut self, wake: Wake) -> Result<Armed, SetupError> {
        self.queues.drain_cq_events()?;
        self.tx.on_device_events(&self.queues.take_events());
        // Before the timers, which could be waiting for one of these packets.
        if self.rx.cq.is_ready() || self.send_cq.is_ready() {
            return Ok(Armed::Busy);
        }
        let now = self.tx.shared.now();
        self.tx.run_timers(now);
        self.tx.maintain(Taker::Handler);
        self.tx.start_timers(now);
        let deadline = self.tx.next_deadline(now);
        let shared = &self.tx.shared;
        if shared.has_event() || shared.arbiter.runnable() != 0 || shared.held.has_backlog() {
            return Ok(Armed::Busy);
        }
        // Acknowledgements are not solicited, and waiters must not wait for a timer instead.
        let waits = shared.arbiter.gauge().used != 0 || self.tx.is_behind();
        let solicited_only = wake == Wake::Solicited && !waits;
        self.rx.cq.arm(solicited_only);
        self.send_cq.arm(solicited_only);
        Ok(Armed::Sleep {
            timeout: deadline.map(|deadline| Duration::from_nanos(deadline.saturating_sub(now))),
        })
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.tx.snapshot();
        snapshot.gauges.push(self.rx.pool.gauge());
        snapshot
    }
}
