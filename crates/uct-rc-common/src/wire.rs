//! UCX's header of an active message on RC and DC.

/// The bytes in front of an active message: the "no tag" opcode, then its id and flow-control bits.
pub(crate) const AM_HEADER: usize = 2;
/// In the second header byte: the sender would like a grant with the next message.
pub const SOFT_REQUEST: u8 = 0x20;
/// In the second header byte: the sender needs a grant now.
pub const HARD_REQUEST: u8 = 0x40;
/// In the second header byte: the sender's peer may send a whole window again.
pub const GRANT: u8 = 0x80;
/// All three bits: a grant that is no active message.
pub const PURE_GRANT: u8 = SOFT_REQUEST | HARD_REQUEST | GRANT;
