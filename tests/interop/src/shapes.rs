//! Each operation in each size class.

#![forbid(unsafe_code)]

use crate::side::{AtomicOp, LONGEST, Limits, Operation, Request};

/// Either side of the ends of a block, of a CQE's room for data, and of a packet.
const SIZES: [usize; 26] = [
    0, 1, 2, 7, 8, 9, 10, 11, 12, 13, 26, 27, 28, 29, 30, 31, 32, 33, 42, 43, 62, 63, 64, 65, 128,
    4097,
];

/// A request, and its name in `docs/ucx-differences.md`.
pub type Shape = (String, Request);

/// Everything that `limits` allow.
pub fn all(limits: &Limits) -> Vec<Shape> {
    use Operation::*;
    let mut shapes = Vec::new();
    let mut sized = |name: &str, base: Request, max: usize| {
        let shortest = base.len;
        for len in SIZES.into_iter().filter(|&len| len < max).chain([max]) {
            if max != 0 && len >= shortest {
                shapes.push((format!("{name}/{len}"), Request { len, ..base }));
            }
        }
    };
    let cut = |operation, header_len, spans| Request {
        header_len,
        spans,
        ..Request::new(operation, header_len + if spans > 1 { spans } else { 0 })
    };
    let plain = |operation| Request::new(operation, 0);
    sized("am_short", Request::new(AmShort, 8), limits.am_short);
    sized("am_short_iov", plain(AmShortIov), limits.am_short);
    sized("am_short_iov_3", cut(AmShortIov, 0, 3), limits.am_short);
    sized("am_bcopy", plain(AmBcopy), limits.am_bcopy);
    sized("am_zcopy", plain(AmZcopy), limits.am_zcopy);
    sized("am_zcopy_header", cut(AmZcopy, 11, 1), limits.am_zcopy);
    let fullest = cut(AmZcopy, limits.am_header, limits.am_spans);
    sized("am_zcopy_fullest", fullest, limits.am_zcopy);
    let has_rma = limits.put_bcopy != 0;
    if has_rma {
        sized("put_short", plain(PutShort), limits.put_short);
        sized("put_bcopy", plain(PutBcopy), limits.put_bcopy);
        sized("put_zcopy", plain(PutZcopy), LONGEST);
        sized(
            "put_zcopy_spans",
            cut(PutZcopy, 0, limits.rma_spans),
            LONGEST,
        );
        sized("get_bcopy", plain(GetBcopy), limits.get_bcopy);
        sized("get_zcopy", plain(GetZcopy), LONGEST);
        sized(
            "get_zcopy_spans",
            cut(GetZcopy, 0, limits.rma_spans),
            LONGEST,
        );
        shapes.extend([4, 8].into_iter().flat_map(atomics));
        shapes.push(("flush_remote".into(), plain(FlushRemote)));
    }
    shapes.retain(|(_, r)| r.operation != GetZcopy || r.len >= limits.shortest_get_zcopy);
    shapes.push(("check".into(), plain(Check)));
    shapes
}

fn atomics(width: usize) -> impl Iterator<Item = Shape> {
    use AtomicOp::*;
    let posted = [Add, And, Or, Xor].map(|atomic| ("atomic", Operation::Atomic, atomic));
    let fetched = [Add, And, Or, Xor, Swap, CompareSwap]
        .map(|atomic| ("fetch_atomic", Operation::FetchAtomic, atomic));
    let shape = move |(name, operation, atomic): (_, _, AtomicOp)| {
        let request = Request {
            atomic,
            ..Request::new(operation, width)
        };
        let name = format!("{name}/{atomic:?}{}", width * 8).to_lowercase();
        (name, request)
    };
    posted.into_iter().chain(fetched).map(shape)
}
