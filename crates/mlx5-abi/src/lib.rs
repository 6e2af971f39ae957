//! Memory layouts of ConnectX (mlx5) adapters. This crate holds no state.
//!
//! Every layout is a plain-bytes [`zerocopy`] type with alignment 1, whose size and offsets are
//! checked at compile time against `mlx5dv.h` (rdma-core) and `ib_mlx5.h` (UCX).

#![no_std]
#![forbid(unsafe_code)]

/// Fails the build unless a type has the given size and its fields the given offsets.
macro_rules! assert_layout {
    ($type:ty, $size:expr $(, $field:ident @ $offset:expr)* $(,)?) => {
        static_assertions::const_assert_eq!(size_of::<$type>(), $size);
        $(static_assertions::const_assert_eq!(core::mem::offset_of!($type, $field), $offset);)*
    };
}

/// Defines a one-byte hardware code: any value is representable, and known ones have a name.
macro_rules! byte_code {
    ($(#[$doc:meta])* $type:ident { $($(#[$item_doc:meta])* $item:ident = $value:expr, $name:expr;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(transparent)]
        pub struct $type(pub u8);

        impl $type {
            $($(#[$item_doc])* pub const $item: Self = Self($value);)*

            /// The name of a known value.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$item => Some($name),)*
                    _ => None,
                }
            }
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "{:#04x}", self.0),
                }
            }
        }

        impl core::fmt::Debug for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Gives each struct the C representation and the traits of plain bytes.
macro_rules! layouts {
    ($($item:item)*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
            #[repr(C)]
            $item
        )*
    };
}

pub mod av;
pub mod cmd;
pub mod cqe;
pub mod doorbell;
pub mod tag;
pub mod umr;
pub mod wqe;

pub use av::{AddressVector, BaseAv, GrhAv};
pub use cqe::{Cqe64, CqeOpcode, ErrorCqe, MiniCqe, MiniCqeBlock, Syndrome};
pub use doorbell::CqArm;
pub use wqe::{
    AtomicSeg, CtrlSeg, DataSeg, InlineSeg, MaskedCompareSwap32Seg, MaskedCompareSwap64Seg,
    MaskedFetchAdd32Seg, MaskedFetchAdd64Seg, Opcode, RemoteAddrSeg, SrqNextSeg,
};
pub use zerocopy::big_endian::{U16 as Be16, U32 as Be32, U64 as Be64};

/// Queue numbers, user indices, packet sequence numbers and CQ indices are 24 bits wide.
pub const MASK_24: u32 = 0x00ff_ffff;
