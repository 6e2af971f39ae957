//! DEVX: what only the firmware can tell, by the commands that either driver passes on.

use mlx5_abi::cmd::caps::{atomic, atomic_operation, general, page, query_out};
use mlx5_abi::cmd::{header, opcode};

use super::{Limits, Result};

/// The adapter's optional features. Without DEVX the firmware cannot be asked, and most are absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offloads {
    /// Whether the firmware takes commands from this process.
    pub devx: bool,
    /// And, or, xor, swap, and 32-bit atomics.
    pub masked_atomics: bool,
    /// Whether the reply to a 64-bit atomic reaches memory big-endian, not in host order.
    pub big_endian_replies: bool,
}

/// The current values of a capability page, if the firmware gives them.
fn capabilities(page: u16, command: impl Fn(&[u8], &mut [u8]) -> Result<()>) -> Option<Vec<u8>> {
    const CURRENT: u16 = 1;
    let (mut input, mut output) = ([0; header::SIZE], [0; query_out::SIZE]);
    header::OPCODE.set(&mut input, opcode::QUERY_HCA_CAP);
    header::OP_MOD.set(&mut input, page << 1 | CURRENT);
    command(&input, &mut output).ok()?;
    Some(query_out::CAPABILITY.of(&output).to_vec())
}

impl Limits {
    /// Adds what the firmware says to what verbs said. `command` runs a general command.
    pub(super) fn ask_firmware(&mut self, command: impl Fn(&[u8], &mut [u8]) -> Result<()>) {
        let Some(caps) = capabilities(page::GENERAL, &command) else {
            return;
        };
        self.offloads.devx = true;
        self.compact_av = general::COMPACT_ADDRESS_VECTOR.is_set(&caps);
        self.max_rd_atomic_dc = 1 << general::LOG_MAX_RA_REQ_DC.get(&caps).min(7);
        // A QP's context has four bits for it.
        self.max_log_dci_streams = general::LOG_MAX_DCI_STREAM_CHANNELS.get(&caps).min(15) as u8;
        if general::ATOMIC.is_set(&caps)
            && let Some(caps) = capabilities(page::ATOMIC, &command)
        {
            self.read_atomics(&caps);
        }
    }

    fn read_atomics(&mut self, caps: &[u8]) {
        use atomic_operation::{COMPARE_SWAP, FETCH_ADD, MASKED_COMPARE_SWAP, MASKED_FETCH_ADD};
        const SIZES: u64 = 4 | 8;
        let has = |wanted: u16| atomic::OPERATIONS.get(caps) as u16 & wanted == wanted;
        let sizes = atomic::SIZE_QP.get(caps) & atomic::SIZE_DC.get(caps);
        // Verbs hides the atomics of an adapter whose replies are big-endian.
        self.atomics = has(COMPARE_SWAP | FETCH_ADD);
        self.offloads.big_endian_replies = !atomic::REQ_8B_ENDIANNESS_MODE.is_set(caps);
        // The kernel gives a QP that allows atomics the widest mode that the adapter has.
        self.offloads.masked_atomics =
            self.atomics && has(MASKED_COMPARE_SWAP | MASKED_FETCH_ADD) && sizes & SIZES == SIZES;
    }
}
