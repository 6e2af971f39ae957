//! Enhanced CQE compression, as UCX's `uct_ib_mlx5_iface_cqe_unzip` reads it.
//!
//! A run of like completions follows one full CQE, its title. Each block of up to seven is written
//! to the first of the entries that it stands for, and the others stay as they were.

#![forbid(unsafe_code)]

use mlx5_abi::cqe::op_own;
use mlx5_abi::{Cqe64, CqeOpcode, MiniCqe, MiniCqeBlock};

#[derive(Default)]
pub(super) struct Compressor {
    /// The title, with the counter of the latest completion of its run.
    title: Option<Cqe64>,
    block: MiniCqeBlock,
    len: u8,
}

impl Compressor {
    /// Completions that wait in the block.
    pub fn len(&self) -> u8 {
        self.len
    }

    pub fn is_full(&self) -> bool {
        usize::from(self.len) == self.block.minis.len()
    }

    /// The `op_own` of every completion in the run.
    pub fn op_own(&self) -> u8 {
        self.title.map_or(0, |title| title.op_own)
    }

    /// Notes a CQE that was written in full.
    pub fn start_run(&mut self, cqe: &Cqe64) {
        let is_plain = cqe.op_own & (op_own::FORMAT_MASK | op_own::ERROR) == 0;
        self.title = is_plain.then_some(*cqe);
    }

    /// Adds `cqe` to the block, if the title and a mini CQE can say all that it does.
    pub fn add(&mut self, cqe: &Cqe64) -> bool {
        let Some(title) = &mut self.title else {
            return false;
        };
        let mini = MiniCqe::of(cqe);
        let restored = Cqe64 {
            timestamp: cqe.timestamp,
            ..mini.restore(title)
        };
        // The other opcodes have fields that a mini CQE has no room for.
        let fits =
            matches!(cqe.opcode(), CqeOpcode::REQ | CqeOpcode::RESP_SEND) && restored == *cqe;
        if fits {
            (*title, self.block.minis[usize::from(self.len)]) = (restored, mini);
            self.len += 1;
        }
        fits
    }

    /// Takes the block, without its owner bit and its lap.
    pub fn take(&mut self) -> Option<Cqe64> {
        let last = std::mem::take(&mut self.len).checked_sub(1)?;
        let op_own = last << 4 | op_own::FORMAT_MASK;
        Some(zerocopy::transmute!(MiniCqeBlock {
            op_own,
            ..std::mem::take(&mut self.block)
        }))
    }
}
