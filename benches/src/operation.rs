//! The operations that are measured.

use uct::{AmId, Atomic, Buf, Capabilities, Ep, Error, Features, Refused, Remote};

use crate::events::Events;

const ID: AmId = AmId::from_low_bits(0);

/// An operation of [`Ep`], by the name of its method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`Ep` documents each")]
pub enum Operation {
    AmShort,
    AmBcopy,
    AmZcopy,
    PutShort,
    PutBcopy,
    PutZcopy,
    GetBcopy,
    GetZcopy,
    Add,
    FetchAdd,
    CompareSwap,
}

impl Operation {
    /// Each operation with its name and the sizes to try.
    pub const ALL: &[(Operation, &str, &[usize])] = &[
        (Operation::AmShort, "am_short", &[8, 128]),
        (Operation::AmBcopy, "am_bcopy", &[1024, 8192]),
        (Operation::AmZcopy, "am_zcopy", &[2048, 8192]),
        (Operation::PutShort, "put_short", &[8, 128]),
        (Operation::PutBcopy, "put_bcopy", &[1024, 8192]),
        (Operation::PutZcopy, "put_zcopy", &[4096, 65536, 1 << 20]),
        (Operation::GetBcopy, "get_bcopy", &[8, 8192]),
        (Operation::GetZcopy, "get_zcopy", &[4096, 65536, 1 << 20]),
        (Operation::Add, "add", &[8]),
        (Operation::FetchAdd, "fadd", &[8]),
        (Operation::CompareSwap, "cswap", &[8]),
    ];

    /// The most bytes that it carries on an interface: 0 if it is not offered.
    pub fn limit(self, offer: &Capabilities) -> usize {
        match self {
            Operation::AmShort => offer.max_am_short,
            Operation::AmBcopy => offer.max_am_bcopy,
            Operation::AmZcopy => offer.max_am_zcopy,
            Operation::PutShort => offer.max_put_short,
            Operation::PutBcopy => offer.max_put_bcopy,
            Operation::PutZcopy => offer.max_put_zcopy,
            Operation::GetBcopy => offer.max_get_bcopy,
            Operation::GetZcopy => offer.max_get_zcopy,
            Operation::Add | Operation::FetchAdd | Operation::CompareSwap => {
                8 * usize::from(offer.features.contains(Features::ATOMIC_64))
            }
        }
    }

    pub(crate) fn is_message(self) -> bool {
        matches!(
            self,
            Operation::AmShort | Operation::AmBcopy | Operation::AmZcopy
        )
    }

    #[inline]
    pub(crate) fn post(
        self,
        ep: &mut impl Ep,
        message: &[u8],
        to: Remote,
        events: &mut Events,
    ) -> Result<(), Error> {
        let len = message.len();
        let pack = |into: &mut [u8]| {
            into[..len].copy_from_slice(message);
            len
        };
        let swap = Atomic::CompareSwap64 {
            compare: 0,
            swap: 0,
        };
        let will_complete = match self {
            Operation::AmShort => return ep.am_short(ID, message),
            Operation::AmBcopy => return ep.am_bcopy(ID, pack).map(drop),
            Operation::PutShort => return ep.put_short(message, to),
            Operation::PutBcopy => return ep.put_bcopy(pack, to).map(drop),
            Operation::Add => return ep.atomic(Atomic::Add64(1), to),
            Operation::AmZcopy => lend(events, len, |buf| ep.am_zcopy(ID, &[], buf, 0)),
            Operation::PutZcopy => lend(events, len, |buf| ep.put_zcopy(buf, to, 0)),
            Operation::GetZcopy => lend(events, len, |buf| ep.get_zcopy(buf, to, 0)),
            Operation::GetBcopy => ep.get_bcopy(len, to, 0),
            Operation::FetchAdd => ep.fetch_atomic(Atomic::Add64(1), to, 0),
            Operation::CompareSwap => ep.fetch_atomic(swap, to, 0),
        };
        will_complete.map(|()| events.in_flight += 1)
    }
}

#[inline]
fn lend(
    events: &mut Events,
    len: usize,
    post: impl FnOnce(Buf) -> Result<(), Refused>,
) -> Result<(), Error> {
    let mut buf = events.buffers.pop().ok_or(Error::NoResource)?;
    buf.set_len(len)?;
    post(buf).map_err(|refused| {
        events.buffers.push(refused.buf);
        refused.error
    })
}
