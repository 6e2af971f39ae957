//! Every tagged message, expected and unexpected, in each direction.

#![forbid(unsafe_code)]

use anyhow::{Context, Result};

use crate::link::Link;
use crate::side::{LONGEST, Operation, Request};

/// Returns how many messages were checked.
pub fn exchange(link: &mut Link, is_dc: bool, multi_packet: bool) -> Result<usize> {
    let (short, header) = if is_dc { (172, 18) } else { (220, 34) };
    let mut requests = Vec::new();
    for len in [0, 8, 64, 65, short] {
        requests
            .extend([Operation::TagShort, Operation::TagRequest].map(|op| Request::new(op, len)));
    }
    for operation in [Operation::TagBcopy, Operation::TagZcopy] {
        let longest = match (multi_packet, operation) {
            (false, _) => 8240,
            (true, Operation::TagBcopy) => 1000,
            // Its last packet is short enough to arrive inside a CQE.
            (true, _) => 20 * 4096,
        };
        for (len, compare) in [
            (0, 0),
            (64, 1),
            (100, 1 << 40),
            (longest, 0),
            (longest, 0x0102_0304_0506_0708),
        ] {
            requests.push(Request {
                compare,
                ..Request::new(operation, len)
            });
        }
    }
    for (header_len, len) in [
        (0, 1),
        (header - 2, 64),
        (header - 1, 5000),
        (header, LONGEST - header),
    ] {
        requests.push(Request {
            header_len,
            ..Request::new(Operation::TagRendezvous, header_len + len)
        });
    }
    for request in &mut requests {
        request.operand = link.rng.u64(..);
        for (from, expected) in [(0, true), (0, false), (1, true), (1, false)] {
            link.post_tagged(from, *request, expected)
                .with_context(|| format!("{request:?} from side {from}, expected: {expected}"))?;
        }
    }
    Ok(4 * requests.len())
}
