//! Building send WQEs, and the software side of each queue.

use std::ptr::NonNull;

use mlx5_abi::cqe::op_own;
use mlx5_abi::doorbell::{CQ_ARM_WORD, UAR_CQ_DOORBELL};
use mlx5_abi::wqe::{BLOCK_SIZE, SEG_SIZE, flags};
use mlx5_abi::*;
use mlx5_emu::host::{self, Queue};
use zerocopy::{Immutable, IntoBytes};

/// Copies `bytes` to `offset` bytes past `base`.
pub fn poke<T>(base: NonNull<T>, offset: usize, bytes: &[u8]) {
    // SAFETY: tests pass only places inside the queues that they hold, on a stepped fabric.
    unsafe {
        base.cast::<u8>()
            .add(offset)
            .as_ptr()
            .copy_from(bytes.as_ptr(), bytes.len())
    }
}

fn peek<const N: usize>(base: NonNull<u8>, offset: usize) -> [u8; N] {
    // SAFETY: as for `poke`.
    unsafe { base.add(offset).cast().read() }
}

pub fn set_record(queue: Queue, value: u32) {
    poke(queue.record, 0, &value.to_be_bytes());
}

fn entry(queue: Queue, index: u32) -> usize {
    (index % queue.entries * queue.stride) as usize
}

/// A signalled WQE without its place in a ring.
#[derive(Clone)]
pub struct Wqe {
    pub opcode: Opcode,
    pub opmod: u8,
    pub flags: u8,
    pub stream: u16,
    pub imm: u32,
    pub body: Vec<u8>,
}

impl Wqe {
    pub fn new(opcode: Opcode) -> Self {
        Self {
            opcode,
            opmod: 0,
            flags: flags::CQ_UPDATE,
            stream: 0,
            imm: 0,
            body: Vec::new(),
        }
    }

    pub fn send(bytes: &[u8]) -> Self {
        Self::new(Opcode::SEND).inline(bytes)
    }

    pub fn write(to: RemoteAddrSeg, from: DataSeg) -> Self {
        Self::new(Opcode::RDMA_WRITE).with(to).with(from)
    }

    pub fn read(from: RemoteAddrSeg, to: DataSeg) -> Self {
        Self::new(Opcode::RDMA_READ).with(from).with(to)
    }

    pub fn add(at: RemoteAddrSeg, value: u64, old: DataSeg) -> Self {
        Self::new(Opcode::ATOMIC_FA)
            .with(at)
            .with(AtomicSeg::new(value, 0))
            .with(old)
    }

    pub fn with(mut self, segment: impl IntoBytes + Immutable) -> Self {
        self.body.extend(segment.as_bytes());
        self
    }

    pub fn inline(mut self, bytes: &[u8]) -> Self {
        self = self.with(InlineSeg::new(bytes.len() as u32));
        self.body.extend(bytes);
        self.body
            .resize(self.body.len().next_multiple_of(SEG_SIZE), 0);
        self
    }

    /// Puts as much of `av` as it says that it has in front of the other segments.
    pub fn to(mut self, av: AddressVector) -> Self {
        self.body
            .splice(..0, av.as_bytes()[..av.base.wqe_size()].iter().copied());
        self
    }

    pub fn flags(self, flags: u8) -> Self {
        Self { flags, ..self }
    }

    pub fn stream(self, stream: u16) -> Self {
        Self { stream, ..self }
    }
}

/// A QP, and how much has been written to its send ring.
pub struct Sq {
    pub qp: host::Qp,
    pub posted: u16,
    /// The blocks of the latest WQE.
    pub last: Vec<u8>,
}

impl Sq {
    pub fn new(qp: host::Qp) -> Self {
        Self {
            qp,
            posted: 0,
            last: Vec::new(),
        }
    }

    pub fn number(&self) -> u32 {
        self.qp.number()
    }

    /// Writes a WQE into the ring, tells nobody, and returns its index.
    pub fn write(&mut self, wqe: Wqe) -> u16 {
        let (index, queue) = (self.posted, self.qp.send_queue().queue);
        let ds = (1 + wqe.body.len() / SEG_SIZE) as u8;
        let ctrl = CtrlSeg::new(wqe.opcode, index, self.number(), ds, wqe.flags);
        let ctrl = ctrl
            .with_opmod(wqe.opmod)
            .with_stream(wqe.stream)
            .with_imm(wqe.imm.into());
        self.last = [ctrl.as_bytes(), &wqe.body].concat();
        self.last
            .resize(self.last.len().next_multiple_of(BLOCK_SIZE), 0);
        for block in self.last.chunks(BLOCK_SIZE) {
            poke(queue.ring, entry(queue, self.posted.into()), block);
            self.posted = self.posted.wrapping_add(1);
        }
        index
    }

    pub fn publish(&self) {
        set_record(self.qp.send_queue().queue, self.posted.into());
    }

    pub fn ring(&self) {
        poke(self.qp.send_queue().register, 0, &self.last[..8]);
    }

    /// Copies the latest WQE to BlueFlame buffer 0 or 1.
    pub fn blueflame(&self, buffer: usize) {
        poke(self.qp.send_queue().register, 256 * buffer, &self.last);
    }

    pub fn post(&mut self, wqe: Wqe) -> u16 {
        let index = self.write(wqe);
        self.publish();
        self.ring();
        index
    }
}

/// A receive ring that is filled in order.
pub struct Rq {
    pub queue: Queue,
    pub posted: u32,
}

impl Rq {
    pub fn new(queue: Queue) -> Self {
        Self { queue, posted: 0 }
    }

    pub fn post(&mut self, buffer: DataSeg) {
        let (queue, at) = (self.queue, entry(self.queue, self.posted));
        self.posted += 1;
        if queue.stride as usize > SEG_SIZE {
            let next = SrqNextSeg::new((self.posted % queue.entries) as u16);
            poke(queue.ring, at, next.as_bytes());
        }
        poke(
            queue.ring,
            at + queue.stride as usize - SEG_SIZE,
            buffer.as_bytes(),
        );
        set_record(queue, self.posted & 0xffff);
    }
}

/// A CQ, and how much of it has been read.
pub struct Poller {
    pub cq: host::Cq,
    pub consumed: u32,
}

impl Poller {
    pub fn new(cq: host::Cq) -> Self {
        Self { cq, consumed: 0 }
    }

    /// The last 64 bytes of entry `index`, and the 64 that it starts with.
    pub fn entry(&self, index: u32) -> (Cqe64, [u8; 64]) {
        let queue = self.cq.queue();
        let at = entry(queue, index);
        let fields: [u8; 64] = peek(queue.ring, at + queue.stride as usize - 64);
        (zerocopy::transmute!(fields), peek(queue.ring, at))
    }

    /// Takes every new CQE, and publishes the consumer index.
    pub fn drain(&mut self) -> Vec<Cqe64> {
        let queue = self.cq.queue();
        let mut cqes = Vec::new();
        loop {
            let (cqe, _) = self.entry(self.consumed);
            let phase = u8::from(self.consumed & queue.entries != 0);
            if cqe.opcode() == CqeOpcode::INVALID || cqe.op_own & op_own::OWNER != phase {
                set_record(queue, self.consumed & MASK_24);
                return cqes;
            }
            cqes.push(cqe);
            self.consumed += 1;
        }
    }

    /// The syndrome of every new CQE; `None` for a success.
    pub fn outcomes(&mut self) -> Vec<Option<Syndrome>> {
        let outcome = |cqe: &Cqe64| cqe.is_error().then(|| cqe.as_error().syndrome);
        self.drain().iter().map(outcome).collect()
    }

    pub fn write_arm_record(&self, arm: CqArm) {
        poke(
            self.cq.queue().record,
            4 * CQ_ARM_WORD,
            &arm.0.to_be_bytes(),
        );
    }

    pub fn ring_arm(&self, arm: CqArm) {
        poke(
            self.cq.uar(),
            UAR_CQ_DOORBELL,
            &arm.doorbell(self.cq.number()).to_be_bytes(),
        );
    }

    pub fn arm(&self, sequence: u32, solicited_only: bool) {
        let arm = CqArm::new(sequence, self.consumed, solicited_only);
        self.write_arm_record(arm);
        self.ring_arm(arm);
    }
}
