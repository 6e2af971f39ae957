//! Futures over a worker. They need no particular executor: a [`Driver`] polls the worker, and
//! wakes them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

use slab::Slab;
use uct::{Armed, Atomic};

use crate::{
    Buffer, Close, Completion, ConnectionRequest, EndpointId, Error, Event, Message, Options,
    Refused, Region, RegionKey, Signal, Worker,
};

/// `progress` calls for each time that the driver takes the lock.
const POLLS: usize = 16;

enum Slot {
    Waiting(Option<Waker>),
    Done(Completion),
    /// Its future is gone.
    Abandoned,
}

struct State {
    worker: Worker,
    /// By token.
    slots: Slab<Slot>,
    /// Events other than completions. They hold their share of the worker's bounds until taken.
    events: VecDeque<Event>,
    /// Tasks that wait for such an event, or for room.
    watchers: Vec<Waker>,
    asleep: bool,
    has_handles: bool,
    has_driver: bool,
}

impl State {
    /// Something has changed that a sleeping driver has not planned for.
    fn rouse(&mut self) {
        if mem::take(&mut self.asleep) {
            self.worker.core.signal.raise();
        }
    }

    fn watch<T>(&mut self, context: &Context<'_>) -> Poll<Result<T, Error>> {
        if !self.has_driver {
            return Poll::Ready(Err(Error::NoDriver));
        }
        if !self
            .watchers
            .iter()
            .any(|known| known.will_wake(context.waker()))
        {
            self.watchers.push(context.waker().clone());
        }
        Poll::Pending
    }
}

#[derive(Clone)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Ends the driver when the last clone of the [`AsyncWorker`] goes.
struct Handle(Shared, Signal);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.lock().has_handles = false;
        self.1.raise();
    }
}

/// An operation that the worker has accepted.
struct Ticket<'a> {
    shared: &'a Shared,
    token: Option<usize>,
    is_receive: bool,
}

impl Ticket<'_> {
    fn poll(&mut self, context: &Context<'_>) -> Poll<Completion> {
        let mut state = self.shared.lock();
        let Some(token) = self.token else {
            return Poll::Pending;
        };
        let waiting = Slot::Waiting(Some(context.waker().clone()));
        match mem::replace(&mut state.slots[token], waiting) {
            Slot::Done(done) => {
                state.slots.remove(token);
                self.token = None;
                Poll::Ready(done)
            }
            _ if state.has_driver => Poll::Pending,
            _ => Poll::Ready(refusal(Error::NoDriver, None)),
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let Some(token) = self.token else {
            return;
        };
        let mut state = self.shared.lock();
        if let Slot::Done(_) = mem::replace(&mut state.slots[token], Slot::Abandoned) {
            state.slots.remove(token);
        } else if self.is_receive && state.worker.cancel_recv(token as u64) {
            state.rouse();
        }
    }
}

fn refusal(error: Error, buffer: Option<Buffer>) -> Completion {
    Completion {
        token: 0,
        result: Err(error),
        buffer,
        endpoint: None,
        value: 0,
    }
}

/// A [`Worker`] whose operations are futures. Clones share it, across tasks and threads.
///
/// An operation begins when its future is first polled, and waits for room rather than being
/// refused as busy. Its future may be dropped or forgotten at any time: the worker keeps the buffer
/// until the operation has ended. Dropping a receive cancels it, unless a message has matched it.
#[derive(Clone)]
pub struct AsyncWorker(Arc<Handle>);

impl AsyncWorker {
    /// Takes over a worker that has no operation under way, and no error handler. No future ends
    /// unless the driver is run.
    pub fn new(worker: Worker) -> Result<(AsyncWorker, Driver), Error> {
        let core = &worker.core;
        let has_token = core
            .requests
            .iter()
            .any(|(_, request)| request.token.is_some());
        let is_claimed =
            |ep: &crate::endpoint::Endpoint| !ep.about.closes.is_empty() || ep.assembly.is_some();
        if has_token
            || core.posted.len() != 0
            || !core.offload.is_empty()
            || core.events.has_completion()
            || core.endpoints.all.iter().any(|(_, ep)| is_claimed(ep))
        {
            let allowed = "0, by waiting for their completions first";
            return Err(uct::SetupError::invalid_setting(
                "the number of operations under way",
                "not 0",
                allowed,
            )
            .into());
        }
        // A handler could begin an operation with a token that is not a future's.
        if (core.endpoints.all.iter()).any(|(_, ep)| ep.about.handler.is_some()) {
            let allowed = "none: remove it, and take `Event::Failed` from `next_event`";
            let error = uct::SetupError::invalid_setting("an error handler", "set", allowed);
            return Err(error.into());
        }
        let fd = worker.event_fd().try_clone_to_owned();
        let fd = fd.map_err(|error| Error::io("copy the worker's descriptor", error))?;
        let signal = worker.signal();
        let shared = Shared(Arc::new(Mutex::new(State {
            worker,
            slots: Slab::new(),
            events: VecDeque::new(),
            watchers: Vec::new(),
            asleep: false,
            has_handles: true,
            has_driver: true,
        })));
        Ok((
            AsyncWorker(Arc::new(Handle(shared.clone(), signal))),
            Driver { shared, fd },
        ))
    }

    /// Calls `look` on the worker, for its address, a query or a buffer. It must not use this handle.
    pub fn with<T>(&self, look: impl FnOnce(&Worker) -> T) -> T {
        look(&self.0.0.lock().worker)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Worker) -> T) -> T {
        let mut state = self.0.0.lock();
        state.rouse();
        change(&mut state.worker)
    }

    /// See [`Worker::connect`].
    pub fn connect(&self, peer: &crate::Address, options: &Options) -> Result<EndpointId, Error> {
        self.change(|worker| worker.connect(peer, options))
    }

    /// See [`Worker::connect_socket`].
    pub fn connect_socket(
        &self,
        server: SocketAddr,
        options: &Options,
    ) -> Result<EndpointId, Error> {
        self.change(|worker| worker.connect_socket(server, options))
    }

    /// See [`Worker::listen`].
    pub fn listen(&self, at: SocketAddr) -> Result<SocketAddr, Error> {
        self.change(|worker| worker.listen(at))
    }

    /// See [`Worker::stop_listening`].
    pub fn stop_listening(&self, at: SocketAddr) -> bool {
        self.change(|worker| worker.stop_listening(at))
    }

    /// See [`Worker::accept`].
    pub fn accept(
        &self,
        request: ConnectionRequest,
        options: &Options,
    ) -> Result<EndpointId, Error> {
        self.change(|worker| worker.accept(request, options))
    }

    /// See [`Worker::region`].
    pub fn region(&self, size: usize) -> Result<Region, Error> {
        self.change(|worker| worker.region(size))
    }

    /// The next event that is no completion. Each goes to one task.
    pub async fn next_event(&self) -> Result<Event, Error> {
        poll_fn(|context| {
            let mut state = self.0.0.lock();
            while let Some(event) = state.events.pop_front() {
                state.rouse();
                if let Some(event) = state.worker.hand_over(event) {
                    return Poll::Ready(Ok(event));
                }
            }
            state.watch(context)
        })
        .await
    }

    /// Begins an operation once there is room for it, and waits for its end.
    async fn run(
        &self,
        mut buffer: Option<Buffer>,
        is_receive: bool,
        mut begin: impl FnMut(&mut Worker, &mut Option<Buffer>, u64) -> Result<(), Error>,
    ) -> Completion {
        let shared = &self.0.0;
        let begun = poll_fn(|context| {
            let mut state = shared.lock();
            let token = state.slots.vacant_key();
            match begin(&mut state.worker, &mut buffer, token as u64) {
                Ok(()) => {
                    state.rouse();
                    Poll::Ready(Ok(state.slots.insert(Slot::Waiting(None))))
                }
                Err(Error::NoResource(_)) => state.watch(context),
                Err(error) => Poll::Ready(Err(error)),
            }
        });
        match begun.await {
            Ok(token) => {
                let mut ticket = Ticket {
                    shared,
                    token: Some(token),
                    is_receive,
                };
                poll_fn(|context| ticket.poll(context)).await
            }
            Err(error) => refusal(error, buffer),
        }
    }

    async fn lend(
        &self,
        buffer: Buffer,
        is_receive: bool,
        begin: impl Fn(&mut Worker, Buffer, u64) -> Result<(), Refused>,
    ) -> Completion {
        self.run(Some(buffer), is_receive, move |worker, slot, token| {
            begin(worker, slot.take().unwrap_or_default(), token).map_err(|refused| {
                *slot = Some(refused.buffer);
                refused.error
            })
        })
        .await
    }

    /// See [`Worker::send_tag_buffer`].
    pub async fn send_tag(&self, to: EndpointId, tag: u64, buffer: Buffer) -> Completion {
        self.lend(buffer, false, |worker, buffer, token| {
            worker.send_tag_buffer(to, tag, buffer, token)
        })
        .await
    }

    /// See [`Worker::recv_tag`].
    pub async fn recv_tag(&self, tag: u64, mask: u64, buffer: Buffer) -> Completion {
        self.lend(buffer, true, |worker, buffer, token| {
            worker.recv_tag(tag, mask, buffer, token)
        })
        .await
    }

    /// See [`Worker::send_am_buffer`].
    pub async fn send_am(&self, to: EndpointId, header: u64, buffer: Buffer) -> Completion {
        self.lend(buffer, false, |worker, buffer, token| {
            worker.send_am_buffer(to, header, buffer, token)
        })
        .await
    }

    /// See [`Worker::receive`].
    pub async fn receive(&self, message: Message, buffer: Buffer) -> Completion {
        let mut parts = Some((message, buffer));
        self.run(None, false, move |worker, _, token| {
            let (message, buffer) = parts.take().ok_or(Error::Canceled)?;
            worker.receive(message, buffer, token);
            Ok(())
        })
        .await
    }

    /// See [`Worker::put_buffer`].
    pub async fn put(
        &self,
        to: EndpointId,
        buffer: Buffer,
        region: &RegionKey,
        offset: usize,
    ) -> Completion {
        self.lend(buffer, false, |worker, buffer, token| {
            worker.put_buffer(to, buffer, region, offset, token)
        })
        .await
    }

    /// See [`Worker::get`].
    pub async fn get(
        &self,
        from: EndpointId,
        buffer: Buffer,
        region: &RegionKey,
        offset: usize,
    ) -> Completion {
        self.lend(buffer, false, |worker, buffer, token| {
            worker.get(from, buffer, region, offset, token)
        })
        .await
    }

    /// See [`Worker::fetch_atomic`]. It returns the word as it was.
    pub async fn fetch_atomic(
        &self,
        at: EndpointId,
        op: Atomic,
        region: &RegionKey,
        offset: usize,
    ) -> Result<u64, Error> {
        let done = self
            .run(None, false, |worker, _, token| {
                worker.fetch_atomic(at, op, region, offset, token)
            })
            .await;
        done.result.map(|()| done.value)
    }

    /// See [`Worker::fence`].
    pub async fn fence(&self, endpoint: EndpointId) -> Result<(), Error> {
        poll_fn(|context| {
            let mut state = self.0.0.lock();
            match state.worker.fence(endpoint) {
                Err(Error::NoResource(_)) => state.watch(context),
                result => {
                    state.rouse();
                    Poll::Ready(result)
                }
            }
        })
        .await
    }

    /// See [`Worker::flush`].
    pub async fn flush(&self, endpoint: EndpointId) -> Result<(), Error> {
        self.run(None, false, |worker, _, token| {
            worker.flush(endpoint, token)
        })
        .await
        .result
    }

    /// See [`Worker::close`].
    pub async fn close(&self, endpoint: EndpointId, how: Close) -> Result<(), Error> {
        self.run(None, false, |worker, _, token| {
            worker.close(endpoint, how, token)?;
            // Nobody may take the events that wait, while this is awaited.
            if worker
                .core
                .endpoints
                .get(endpoint)
                .is_ok_and(|ep| ep.window.held != 0)
            {
                worker.core.report_backlog(endpoint);
            }
            Ok(())
        })
        .await
        .result
    }
}

impl fmt::Debug for AsyncWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncWorker").finish_non_exhaustive()
    }
}

/// Polls an [`AsyncWorker`]'s worker. When it is dropped, the futures end with [`Error::NoDriver`].
#[must_use = "no future ends unless the driver is run"]
pub struct Driver {
    shared: Shared,
    fd: OwnedFd,
}

impl Driver {
    /// Does some work, and says whether to call again at once or when this descriptor is readable.
    /// It returns `None` once every clone of the [`AsyncWorker`] is gone.
    pub fn turn(&mut self) -> Result<Option<Armed>, Error> {
        let mut guard = self.shared.lock();
        let state = &mut *guard;
        let busy = (0..POLLS)
            .take_while(|_| state.worker.progress() != 0)
            .count()
            != 0;
        let mut wakers = Vec::new();
        let news = !state.worker.core.events.is_empty();
        while let Some(event) = state.worker.core.events.pop_front() {
            let Event::Done(done) = event else {
                if let Event::Message(message) = &event {
                    state.worker.core.report_backlog(message.endpoint);
                }
                state.events.push_back(event);
                continue;
            };
            let token = done.token as usize;
            match mem::replace(&mut state.slots[token], Slot::Done(done)) {
                Slot::Waiting(waker) => wakers.extend(waker),
                _ => drop(state.slots.remove(token)),
            }
        }
        let armed = if busy || news {
            Armed::Busy
        } else {
            state.worker.arm()?
        };
        state.asleep = armed != Armed::Busy;
        if !state.asleep {
            wakers.append(&mut state.watchers);
        }
        let wanted = state.has_handles;
        // A waker may poll its future at once, which takes the lock.
        drop(guard);
        wakers.into_iter().for_each(Waker::wake);
        Ok(wanted.then_some(armed))
    }

    /// Drives the worker on this thread, until every clone of the [`AsyncWorker`] is gone.
    pub fn run(mut self) -> Result<(), Error> {
        while let Some(armed) = self.turn()? {
            if let Armed::Sleep { timeout } = armed {
                crate::sleep::sleep(self.fd.as_fd(), timeout)?;
            }
        }
        Ok(())
    }

    /// [`run`](Driver::run) as a task of a tokio runtime that has I/O and time enabled.
    #[cfg(feature = "tokio")]
    pub async fn run_on_tokio(mut self) -> Result<(), Error> {
        use tokio::io::{Interest, unix::AsyncFd};

        let failed = |error| Error::io("watch the worker's descriptor with tokio", error);
        let fd = self.fd.try_clone().map_err(failed)?;
        #[allow(unsafe_code)]
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let fd = fd.map_err(|error| failed(error.into()))?;
        while let Some(armed) = self.turn()? {
            let Armed::Sleep { timeout } = armed else {
                tokio::task::yield_now().await;
                continue;
            };
            let timeout = timeout.unwrap_or(std::time::Duration::MAX);
            if let Ok(ready) = tokio::time::timeout(timeout, fd.readable()).await {
                ready.map_err(failed)?.clear_ready();
            }
        }
        Ok(())
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.has_driver = false;
        let mut wakers = mem::take(&mut state.watchers);
        for (_, slot) in &mut state.slots {
            if let Slot::Waiting(waker) = slot {
                wakers.extend(waker.take());
            }
        }
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
