//! The public interface, with or without background progress.

use std::os::fd::{AsFd, BorrowedFd};

use uct_api::transport::Batching;
use uct_api::{
    Address, AmId, Armed, Capabilities, Domain, Ep, EpId, Error, Handler, Iface, Refused, Remote,
    Sender, SetupError, Snapshot, Source, Span, View, Wake,
};
use uct_ib_mlx5::Device;

use crate::background::Background;
use crate::engine::Engine;
use crate::operations::Operations;
use crate::sender::Identity;
use crate::{UdConfig, UdStats};

/// A `ud_mlx5` interface.
pub struct UdIface(Mode);

#[allow(
    clippy::large_enum_variant,
    reason = "a box would add a load to every call"
)]
// A pair of cache lines, which CPUs fetch together: a neighbour may be another thread's.
#[repr(u8, align(128))]
enum Mode {
    Alone(Engine),
    Attended(Background),
}

/// Evaluates `$body` on the engine, under its lock if it has one.
macro_rules! with_engine {
    ($mode:expr, $engine:ident => $body:expr) => {
        match $mode {
            Mode::Alone($engine) => $body,
            Mode::Attended(background) => {
                let $engine = &mut *background.lock();
                $body
            }
        }
    };
}

impl UdIface {
    /// Opens an interface on `device`.
    pub fn open(device: &Device, config: &UdConfig) -> Result<UdIface, SetupError> {
        let engine = Engine::open(device, config)?;
        Ok(UdIface(match config.background_progress {
            None => Mode::Alone(engine),
            Some(interval) => Mode::Attended(Background::start(engine, interval)?),
        }))
    }

    /// What the reliability protocol has done.
    pub fn stats(&self) -> UdStats {
        with_engine!(&self.0, engine => engine.tx.stats())
    }

    #[inline]
    fn identity(&self) -> &Identity {
        match &self.0 {
            Mode::Alone(engine) => &engine.tx.identity,
            Mode::Attended(background) => &background.identity,
        }
    }
}

impl std::fmt::Debug for UdIface {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("UdIface")
            .field(&self.capabilities().device)
            .finish()
    }
}

impl Batching for UdIface {
    #[inline]
    fn begin_batch(&mut self) -> bool {
        with_engine!(&mut self.0, engine => engine.tx.begin_batch())
    }

    #[inline]
    fn end_batch(&mut self) {
        with_engine!(&mut self.0, engine => engine.tx.end_batch())
    }
}

impl uct_api::transport::Sealed for UdIface {}
impl uct_api::transport::Sealed for UdEp<'_> {}

impl Sender for UdIface {
    #[inline(always)]
    fn ep(&mut self, id: EpId) -> Result<View<impl Ep>, Error> {
        Ok(View::new(match &mut self.0 {
            Mode::Alone(engine) => UdEp::Alone(engine.tx.operations(id)?),
            Mode::Attended(background) => {
                if background.known_open != Some(id) && !is_open(background, id) {
                    return Err(Error::UnknownEndpoint(id));
                }
                UdEp::Attended(background, id)
            }
        }))
    }

    fn create_ep_on(&mut self, path: u8) -> Result<EpId, SetupError> {
        with_engine!(&mut self.0, engine => engine.tx.create_ep_on(path))
    }

    fn ep_address(&self, id: EpId) -> Result<Vec<u8>, SetupError> {
        with_engine!(&self.0, engine => engine.tx.ep_address(id))
    }

    fn connect_ep(&mut self, id: EpId, peer: &Address, peer_ep: &[u8]) -> Result<(), SetupError> {
        with_engine!(&mut self.0, engine => engine.tx.connect_ep(id, peer, peer_ep))
    }

    fn connect_on(&mut self, path: u8, peer: &Address) -> Result<EpId, SetupError> {
        with_engine!(&mut self.0, engine => engine.tx.connect_on(path, peer))
    }

    fn close(&mut self, id: EpId) {
        if let Mode::Attended(background) = &mut self.0 {
            background.known_open = None;
        }
        with_engine!(&mut self.0, engine => engine.tx.close(id))
    }

    #[inline]
    fn batch<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
        uct_api::transport::batch(self, post)
    }

    fn fence_all(&mut self) {
        with_engine!(&mut self.0, engine => engine.tx.fence_all())
    }

    fn flush_all(&mut self, token: u64) -> Result<(), Error> {
        with_engine!(&mut self.0, engine => engine.tx.flush_all(token))
    }

    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &self.identity().capabilities
    }

    fn domain(&self) -> &Domain {
        self.identity().port.device().domain()
    }

    fn address(&self) -> &Address {
        &self.identity().address
    }

    fn check_reachable(&self, peer: &Address) -> Result<(), SetupError> {
        self.identity().check_reachable(peer)
    }
}

impl Iface for UdIface {
    #[inline(always)]
    fn progress(&mut self, handler: &mut impl Handler) -> usize {
        match &mut self.0 {
            Mode::Alone(engine) => engine.progress(handler),
            Mode::Attended(background) => background.progress(handler),
        }
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Mode::Alone(engine) => engine.queues.event_fd(),
            Mode::Attended(background) => background.event_fd.as_fd(),
        }
    }

    fn arm(&mut self, wake: Wake) -> Result<Armed, SetupError> {
        with_engine!(&mut self.0, engine => engine.arm(wake))
    }

    fn snapshot(&self) -> Snapshot {
        with_engine!(&self.0, engine => engine.snapshot())
    }
}

/// A view has no destructor to release a lock with, so each operation takes its own.
enum UdEp<'a> {
    Alone(Operations<'a>),
    Attended(&'a Background, EpId),
}

#[cold]
fn is_open(background: &mut Background, id: EpId) -> bool {
    let is_open = background.lock().tx.endpoints.get(id).is_ok();
    background.known_open = is_open.then_some(id);
    is_open
}

#[cold]
#[inline(never)]
fn locked<R>(background: &Background, id: EpId, run: impl FnOnce(&mut Operations<'_>) -> R) -> R {
    let mut engine = background.lock();
    let operations = engine.tx.operations(id);
    run(&mut operations.expect("only `close` ends an id, and the view borrows its interface"))
}

/// Defines methods of [`UdEp`] that pass their arguments on to the endpoint.
macro_rules! forward {
    ($(fn $name:ident $(<$generic:ident: $bound:path>)? ($($arg:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline(always)]
        fn $name $(<$generic: $bound>)? (&mut self $(, $arg: $type)*) $(-> $result)? {
            match self {
                UdEp::Alone(ep) => ep.$name($($arg),*),
                UdEp::Attended(background, id) => locked(background, *id, move |ep| ep.$name($($arg),*)),
            }
        }
    )*};
}

impl Ep for UdEp<'_> {
    forward! {
        fn am_short(id: AmId, payload: &[u8]) -> Result<(), Error>;
        fn am_short_with(id: AmId, header: u64, payload: &[u8]) -> Result<(), Error>;
        fn am_short_iov(id: AmId, parts: &[&[u8]]) -> Result<(), Error>;
        fn am_bcopy(id: AmId, pack: impl FnOnce(&mut [u8]) -> usize) -> Result<usize, Error>;
        fn am_zcopy<B: Source>(id: AmId, header: &[u8], buf: B, token: u64) -> Result<(), Refused<B>>;
        fn put_short(data: &[u8], to: Remote) -> Result<(), Error>;
        fn fence();
        fn flush(token: u64) -> Result<(), Error>;
        fn cancel(token: u64) -> Result<(), Error>;
        fn check(token: u64) -> Result<(), Error>;
        fn invalidate();
        fn wait_turn(token: u64) -> Result<(), Error>;
        fn purge_waiters(each: impl FnMut(u64));
    }

    #[inline]
    unsafe fn am_zcopy_raw(
        &mut self,
        id: AmId,
        header: &[u8],
        spans: &[Span],
        token: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller makes the same promise.
        let send = |ep: &mut Operations<'_>| unsafe { ep.am_zcopy_raw(id, header, spans, token) };
        match self {
            UdEp::Alone(ep) => send(ep),
            UdEp::Attended(background, id) => locked(background, *id, send),
        }
    }
}
