//! UCX's flow-control messages. Their fields are in host order, which is little-endian here.

use uct_ib_mlx5::Gid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a grant hands back: all of its payload. Only the requester gives it a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SenderData {
    pub(crate) cookie: U64,
    pub(crate) sequence: U64,
}

/// The payload of a request. The requester's DCT number is its immediate data.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Request {
    pub(crate) sender: SenderData,
    /// Not zero if the grant needs a GRH.
    pub(crate) is_global: U32,
    pub(crate) gid: [u8; 16],
}

impl Request {
    pub(crate) fn reply_gid(&self) -> Option<Gid> {
        (self.is_global != 0).then_some(Gid(self.gid))
    }
}

const _: () = assert!(size_of::<SenderData>() == 16 && size_of::<Request>() == 36);
