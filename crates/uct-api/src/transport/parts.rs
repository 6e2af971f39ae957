//! Making, and taking apart, the values that applications can only receive.

use crate::{
    Buf, Content, End, Matched, Part, Receive, ReceiveId, RendezvousId, SenderId, Unexpected,
    Unfinished,
};

/// A value as the tuple of its fields, in their order.
pub trait Parts: Sized {
    /// That tuple, or the only field.
    type Parts;
    /// Makes the value.
    fn from_parts(parts: Self::Parts) -> Self;
    /// Takes it apart.
    fn into_parts(self) -> Self::Parts;
}

macro_rules! parts {
    ($($type:ident $(<$life:lifetime>)? { $($field:tt as $name:ident: $part:ty),* })*) => {$(
        #[allow(unused_parens, reason = "some have one field")]
        impl $(<$life>)? Parts for $type $(<$life>)? {
            type Parts = ($($part),*);

            #[inline]
            fn from_parts(($($name),*): Self::Parts) -> Self {
                $type { $($field: $name),* }
            }

            #[inline]
            fn into_parts(self) -> Self::Parts {
                ($(self.$field),*)
            }
        }
    )*};
}

parts! {
    ReceiveId { 0 as a: u64 }
    RendezvousId { 0 as a: u32 }
    SenderId { 0 as a: u64 }
    End { 0 as a: Option<u32> }
    Receive { token as a: u64, buf as b: Option<Buf> }
    Matched { tag as a: u64, immediate as b: u64, len as c: usize, is_request as d: bool }
    Unexpected<'a> { tag as a: u64, content as b: Content<'a>, late as c: Option<Receive> }
    Unfinished { source as a: SenderId, high_half as b: u32 }
    Part<'a> { source as a: SenderId, data as b: &'a [u8], end as c: Option<End> }
}
