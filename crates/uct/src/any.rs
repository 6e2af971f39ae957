//! An interface whose transport is chosen at run time.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use uct_engine::Batching as _;

use crate::{
    Address, AmId, Armed, Atomic, Buf, Capabilities, Config, DcIface, Device, Domain, Ep, EpId,
    Error, Handler, Iface, Import, RcIface, ReceiveId, Refused, Remote, RendezvousId, Sender,
    SetupError, Snapshot, Source, Span, Transport, UdIface, View, Wake,
};

/// Any of the transports. Each call costs one branch more than on the transport's own type, and a
/// handler's sends none.
#[derive(Debug)]
#[non_exhaustive]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would add a load to every call"
)]
// A plain tag, which takes fewer instructions to read than one hidden in a field.
#[repr(u8)]
pub enum AnyIface {
    /// `rc_mlx5`.
    Rc(RcIface),
    /// `dc_mlx5`.
    Dc(DcIface),
    /// `ud_mlx5`.
    Ud(UdIface),
}

enum AnyEp<R, D, U> {
    Rc(View<R>),
    Dc(View<D>),
    Ud(View<U>),
}

/// Evaluates `$body` on whichever variant of `$enum` is in `$value`.
macro_rules! each {
    ($enum:ident, $value:expr, $inner:ident => $body:expr) => {
        match $value {
            $enum::Rc($inner) => $body,
            $enum::Dc($inner) => $body,
            $enum::Ud($inner) => $body,
        }
    };
}

/// Defines methods that pass their arguments on to the variant in `self`.
macro_rules! forward {
    ($enum:ident: $(fn $name:ident $(<$generic:ident: $bound:path>)? (&mut self $(, $arg:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        #[inline(always)]
        fn $name $(<$generic: $bound>)? (&mut self $(, $arg: $type)*) $(-> $result)? {
            each!($enum, self, inner => inner.$name($($arg),*))
        }
    )*};
    ($enum:ident: $(fn $name:ident(&self $(, $arg:ident: $type:ty)*) -> $result:ty;)*) => {$(
        #[inline]
        fn $name(&self $(, $arg: $type)*) -> $result {
            each!($enum, self, inner => inner.$name($($arg),*))
        }
    )*};
    ($enum:ident: $(unsafe fn $name:ident(&mut self $(, $arg:ident: $type:ty)*) -> $result:ty;)*) => {$(
        #[inline]
        unsafe fn $name(&mut self $(, $arg: $type)*) -> $result {
            // SAFETY: the caller makes the same promise.
            unsafe { each!($enum, self, inner => inner.$name($($arg),*)) }
        }
    )*};
}

impl AnyIface {
    /// Opens an interface of `transport` on `device`.
    pub fn open(
        device: &Device,
        transport: Transport,
        config: &Config,
    ) -> Result<AnyIface, SetupError> {
        match transport {
            Transport::Rc => RcIface::open(device, &config.rc).map(AnyIface::Rc),
            Transport::Dc => DcIface::open(device, &config.dc).map(AnyIface::Dc),
            Transport::Ud => UdIface::open(device, &config.ud).map(AnyIface::Ud),
        }
    }
}

impl uct_api::transport::Sealed for AnyIface {}
impl<R, D, U> uct_api::transport::Sealed for AnyEp<R, D, U> {}

impl Sender for AnyIface {
    #[inline(always)]
    fn ep(&mut self, id: EpId) -> Result<View<impl Ep>, Error> {
        Ok(View::new(match self {
            AnyIface::Rc(iface) => AnyEp::Rc(iface.ep(id)?),
            AnyIface::Dc(iface) => AnyEp::Dc(iface.ep(id)?),
            AnyIface::Ud(iface) => AnyEp::Ud(iface.ep(id)?),
        }))
    }

    #[inline]
    fn batch<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
        uct_api::transport::batch(self, post)
    }

    forward! { AnyIface:
        fn create_ep_on(&mut self, path: u8) -> Result<EpId, SetupError>;
        fn connect_ep(&mut self, id: EpId, peer: &Address, peer_ep: &[u8]) -> Result<(), SetupError>;
        fn connect_on(&mut self, path: u8, peer: &Address) -> Result<EpId, SetupError>;
        fn close(&mut self, id: EpId);
        fn fence_all(&mut self);
        fn flush_all(&mut self, token: u64) -> Result<(), Error>;
        fn tag_recv(&mut self, tag: u64, mask: u64, buf: Buf, token: u64) -> Result<ReceiveId, Refused>;
        fn cancel_tag_recv(&mut self, id: ReceiveId);
        fn cancel_rendezvous(&mut self, id: RendezvousId);
    }

    forward! { AnyIface:
        unsafe fn tag_recv_raw(&mut self, tag: u64, mask: u64, span: Span, token: u64) -> Result<ReceiveId, Error>;
    }

    forward! { AnyIface:
        fn ep_address(&self, id: EpId) -> Result<Vec<u8>, SetupError>;
        fn capabilities(&self) -> &Capabilities;
        fn domain(&self) -> &Domain;
        fn address(&self) -> &Address;
        fn check_reachable(&self, peer: &Address) -> Result<(), SetupError>;
    }
}

impl uct_api::transport::Batching for AnyIface {
    forward! { AnyIface:
        fn begin_batch(&mut self) -> bool;
        fn end_batch(&mut self);
    }
}

impl Iface for AnyIface {
    forward! { AnyIface:
        fn progress(&mut self, handler: &mut impl Handler) -> usize;
        fn arm(&mut self, wake: Wake) -> Result<Armed, SetupError>;
    }

    forward! { AnyIface:
        fn event_fd(&self) -> BorrowedFd<'_>;
        fn snapshot(&self) -> Snapshot;
    }
}

impl<R: Ep, D: Ep, U: Ep> Ep for AnyEp<R, D, U> {
    forward! { AnyEp:
        fn am_short(&mut self, id: AmId, payload: &[u8]) -> Result<(), Error>;
        fn am_short_with(&mut self, id: AmId, header: u64, payload: &[u8]) -> Result<(), Error>;
        fn am_short_iov(&mut self, id: AmId, parts: &[&[u8]]) -> Result<(), Error>;
        fn am_bcopy(&mut self, id: AmId, pack: impl FnOnce(&mut [u8]) -> usize) -> Result<usize, Error>;
        fn am_zcopy<B: Source>(&mut self, id: AmId, header: &[u8], buf: B, token: u64) -> Result<(), Refused<B>>;
        fn put_short(&mut self, data: &[u8], to: Remote) -> Result<(), Error>;
        fn put_bcopy(&mut self, pack: impl FnOnce(&mut [u8]) -> usize, to: Remote) -> Result<usize, Error>;
        fn put_zcopy<B: Source>(&mut self, buf: B, to: Remote, token: u64) -> Result<(), Refused<B>>;
        fn put_list<B: Source>(&mut self, buf: B, pieces: &[(Range<usize>, Remote)], token: u64) -> Result<(), Refused<B>>;
        fn get_bcopy(&mut self, len: usize, from: Remote, token: u64) -> Result<(), Error>;
        fn get_zcopy(&mut self, buf: Buf, from: Remote, token: u64) -> Result<(), Refused<Buf>>;
        fn dma_put<B: Source>(&mut self, buf: B, to: &Import, addr: u64, token: u64) -> Result<(), Refused<B>>;
        fn dma_get(&mut self, buf: Buf, from: &Import, addr: u64, token: u64) -> Result<(), Refused<Buf>>;
        fn next_psn(&mut self) -> Result<u32, Error>;
        fn atomic(&mut self, op: Atomic, at: Remote) -> Result<(), Error>;
        fn fetch_atomic(&mut self, op: Atomic, at: Remote, token: u64) -> Result<(), Error>;
        fn tag_eager_short(&mut self, tag: u64, data: &[u8]) -> Result<(), Error>;
        fn tag_eager_bcopy(&mut self, tag: u64, immediate: u64, pack: impl FnOnce(&mut [u8]) -> usize) -> Result<usize, Error>;
        fn tag_eager_zcopy<B: Source>(&mut self, tag: u64, immediate: u64, buf: B, token: u64) -> Result<(), Refused<B>>;
        fn tag_rendezvous(&mut self, tag: u64, header: &[u8], data: Remote, len: usize, token: u64) -> Result<RendezvousId, Error>;
        fn tag_rendezvous_request(&mut self, tag: u64, header: &[u8]) -> Result<(), Error>;
        fn fence(&mut self);
        fn flush(&mut self, token: u64) -> Result<(), Error>;
        fn flush_remote(&mut self, token: u64) -> Result<(), Error>;
        fn cancel(&mut self, token: u64) -> Result<(), Error>;
        fn check(&mut self, token: u64) -> Result<(), Error>;
        fn invalidate(&mut self);
        fn wait_turn(&mut self, token: u64) -> Result<(), Error>;
        fn purge_waiters(&mut self, each: impl FnMut(u64));
    }

    forward! { AnyEp:
        unsafe fn am_zcopy_raw(&mut self, id: AmId, header: &[u8], spans: &[Span], token: u64) -> Result<(), Error>;
        unsafe fn put_zcopy_raw(&mut self, spans: &[Span], to: Remote, token: u64) -> Result<(), Error>;
        unsafe fn put_list_raw(&mut self, pieces: &[(Span, Remote)], token: u64) -> Result<(), Error>;
        unsafe fn tag_eager_zcopy_raw(&mut self, tag: u64, immediate: u64, spans: &[Span], token: u64) -> Result<(), Error>;
        unsafe fn get_zcopy_raw(&mut self, spans: &[Span], from: Remote, token: u64) -> Result<(), Error>;
    }
}
