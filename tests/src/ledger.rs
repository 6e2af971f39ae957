//! Posts an [`Op`], and checks that it ends once and gives back what it should.

use std::collections::BTreeMap;

use uct::{
    Atomic, Buf, Completion, Domain, Ep, EpId, Error, Output, Refused, Sender, SharedBuf, Span,
    Turn, Window,
};

use crate::{Form, Op};

/// What a get's buffer holds beforehand.
const UNREAD: u8 = 0xee;
/// The header of a zero-copy message is at most this much of its payload.
const HEADER: usize = 5;

/// The end of an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Done {
    /// Its endpoint.
    pub ep: Option<EpId>,
    /// The token that [`Ledger`] gave it.
    pub token: u64,
    /// The operation.
    pub op: Op,
    /// Whether it succeeded.
    pub result: Result<(), Error>,
    /// What a successful get read.
    pub bytes: Vec<u8>,
    /// What a successful atomic found.
    pub value: Option<u64>,
}

/// The memory that stays with the caller while an operation runs.
enum Kept {
    Nothing,
    Shared(SharedBuf),
    Raw(Window),
}

struct Open {
    ep: Option<EpId>,
    op: Op,
    kept: Kept,
}

/// The operations of one interface that have not ended. It must outlive the interface.
#[derive(Default)]
pub struct Ledger {
    last_token: u64,
    running: BTreeMap<u64, Open>,
    waiting: BTreeMap<u64, (EpId, Op)>,
    spare_bufs: Vec<Buf>,
    spare_windows: Vec<Window>,
}

impl Ledger {
    /// Posts `op`, and returns its token.
    pub fn post(&mut self, tx: &mut impl Sender, ep: EpId, op: Op) -> Result<u64, Error> {
        self.last_token += 1;
        self.post_as(tx, ep, op, self.last_token)
    }

    /// Flushes the interface, and returns the token.
    pub fn flush_all(&mut self, tx: &mut impl Sender) -> Result<u64, Error> {
        self.last_token += 1;
        tx.flush_all(self.last_token)?;
        let open = Open {
            ep: None,
            op: Form::FlushAll.into(),
            kept: Kept::Nothing,
        };
        self.running.insert(self.last_token, open);
        Ok(self.last_token)
    }

    /// Puts `op` in the pending queue, to be posted by [`Ledger::take_turn`].
    pub fn queue(&mut self, tx: &mut impl Sender, ep: EpId, op: Op) -> Result<u64, Error> {
        self.last_token += 1;
        tx.ep(ep)?.wait_turn(self.last_token)?;
        self.waiting.insert(self.last_token, (ep, op));
        Ok(self.last_token)
    }

    /// Posts `op`, or queues it if there are no resources.
    pub fn send(&mut self, tx: &mut impl Sender, ep: EpId, op: Op) -> Result<u64, Error> {
        match self.post(tx, ep, op) {
            Err(Error::NoResource) => self.queue(tx, ep, op),
            result => result,
        }
    }

    /// Tries to post a waiter. It returns the operation too, if that was accepted.
    pub fn take_turn(&mut self, tx: &mut impl Sender, ep: EpId, token: u64) -> (Turn, Option<Op>) {
        let op = self.remove_waiter(ep, token);
        match self.post_as(tx, ep, op, token) {
            Ok(_) => (Turn::Done, Some(op)),
            Err(Error::NoResource | Error::Failed(_) | Error::UnknownEndpoint(_)) => {
                self.waiting.insert(token, (ep, op));
                (Turn::Again, None)
            }
            Err(error) => panic!("{op:?} was refused in its turn: {error}"),
        }
    }

    /// Forgets a waiter that was purged or lost.
    pub fn remove_waiter(&mut self, ep: EpId, token: u64) -> Op {
        let (its_ep, op) = (self.waiting.remove(&token))
            .unwrap_or_else(|| panic!("token {token} is not waiting, or has ended already"));
        assert_eq!(ep, its_ep, "the endpoint of waiter {token}");
        op
    }

    /// Has the next zero-copy operation that fits use `buf`.
    pub fn donate(&mut self, buf: Buf) {
        self.spare_bufs.push(buf);
    }

    /// Has the next raw operation that fits use `window`.
    pub fn donate_window(&mut self, window: Window) {
        self.spare_windows.push(window);
    }

    /// Whether there is memory at hand for `form`, so that none has to be registered.
    pub fn has_memory_for(&self, form: Form) -> bool {
        use Form::*;
        match form {
            AmZcopy | AmShared | PutZcopy | PutShared | GetZcopy => !self.spare_bufs.is_empty(),
            AmRaw | PutRaw | GetRaw => !self.spare_windows.is_empty(),
            _ => true,
        }
    }

    /// Whether the operation is waiting or running.
    pub fn is_open(&self, token: u64) -> bool {
        self.running.contains_key(&token) || self.waiting.contains_key(&token)
    }

    /// Whether every operation has ended.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The first few open operations, for a failure's message.
    pub fn describe(&self) -> String {
        let running = self.running.iter().take(6);
        let running = running.map(|(token, open)| (token, open.ep, open.op.form));
        let waiting = self.waiting.iter().take(6);
        let waiting = waiting.map(|(token, (ep, op))| (token, ep, op.form));
        format!(
            "{} running {:?}, {} waiting {:?}",
            self.running.len(),
            running.collect::<Vec<_>>(),
            self.waiting.len(),
            waiting.collect::<Vec<_>>()
        )
    }

    /// Ends an operation.
    pub fn complete(&mut self, done: Completion<'_>) -> Done {
        let (token, result) = (done.token, done.result);
        let Open { ep, op, kept } = (self.running.remove(&token))
            .unwrap_or_else(|| panic!("token {token} is not running, or has completed already"));
        assert_eq!(done.ep, ep, "the endpoint of {op:?}");
        let (mut bytes, mut value) = (Vec::new(), None);
        match (op.form, done.output, kept, result.is_ok()) {
            (Form::AmZcopy | Form::PutZcopy, Output::Buf(buf), ..) => {
                assert!(op.payload().ends_with(&buf), "{op:?} changed its source");
                self.spare_bufs.push(buf);
            }
            (Form::GetZcopy, Output::Buf(buf), _, succeeded) => {
                assert_eq!(buf.len(), op.len);
                bytes.extend(if succeeded { &buf[..] } else { &[] });
                self.spare_bufs.push(buf);
            }
            (_, Output::None, Kept::Shared(shared), _) => {
                let buf = shared.try_unshare();
                self.spare_bufs
                    .push(buf.expect("the operation still holds its clone"));
            }
            (form, Output::None, Kept::Raw(window), succeeded) => {
                if form == Form::GetRaw && succeeded {
                    bytes.resize(op.len, 0);
                    window.read(0, &mut bytes).unwrap();
                }
                self.spare_windows.push(window);
            }
            (Form::GetBcopy, Output::Bytes(read), _, true) => bytes.extend(read),
            (Form::FetchAdd | Form::CompareSwap, Output::Value(old), _, true) => value = Some(old),
            (Form::GetBcopy | Form::FetchAdd | Form::CompareSwap, Output::None, _, false)
            | (
                Form::Check | Form::Flush | Form::FlushRemote | Form::Cancel | Form::FlushAll,
                Output::None,
                ..,
            ) => {}
            (_, output, ..) => panic!("{op:?} ended with {result:?} and {output:?}"),
        }
        Done {
            ep,
            token,
            op,
            result,
            bytes,
            value,
        }
    }

    fn post_as(
        &mut self,
        tx: &mut impl Sender,
        id: EpId,
        op: Op,
        token: u64,
    ) -> Result<u64, Error> {
        let domain = tx.domain().clone();
        let offered = tx.capabilities();
        let (am_spans, rma_spans) = (offered.max_am_spans, offered.max_rma_spans);
        let ep = &mut *tx.ep(id)?;
        let reads = Form::GETS.contains(&op.form);
        let data = if reads {
            vec![UNREAD; op.len]
        } else {
            op.payload()
        };
        let (header, body) = data.split_at(HEADER.min(data.len() / 2));
        let target = || op.target.expect("the operation has no target");
        let pack = |into: &mut [u8]| {
            let fits = data.len().min(into.len());
            into[..fits].copy_from_slice(&data[..fits]);
            data.len()
        };
        let packed = |len: usize| assert_eq!(len, op.len);
        let atomic = op.atomic.unwrap_or(Atomic::Add64(op.number));
        let mut kept = Kept::Nothing;
        let mut share = |buf: Buf| {
            let shared = buf.share();
            kept = Kept::Shared(shared.clone());
            shared
        };
        let result = match op.form {
            Form::AmShort => ep.am_short(op.id(), &data),
            Form::AmShortIov => {
                let (middle, last) = body.split_at(body.len() / 3);
                ep.am_short_iov(op.id(), &[header, &[], middle, last])
            }
            Form::AmBcopy => ep.am_bcopy(op.id(), pack).map(packed),
            Form::AmZcopy => {
                let sent = ep.am_zcopy(op.id(), header, self.buf(&domain, body), token);
                sent.map_err(|refused| self.take_back(refused, body))
            }
            Form::AmShared => {
                let sent = ep.am_zcopy(op.id(), header, share(self.buf(&domain, body)), token);
                sent.map_err(|refused| refused.error)
            }
            Form::PutShort => ep.put_short(&data, target()),
            Form::PutBcopy => ep.put_bcopy(pack, target()).map(packed),
            Form::PutZcopy => {
                let sent = ep.put_zcopy(self.buf(&domain, &data), target(), token);
                sent.map_err(|refused| self.take_back(refused, &data))
            }
            Form::PutShared => {
                let sent = ep.put_zcopy(share(self.buf(&domain, &data)), target(), token);
                sent.map_err(|refused| refused.error)
            }
            Form::GetBcopy => ep.get_bcopy(op.len, target(), token),
            Form::GetZcopy => {
                let sent = ep.get_zcopy(self.buf(&domain, &data), target(), token);
                sent.map_err(|refused| self.take_back(refused, &data))
            }
            Form::AmRaw | Form::PutRaw | Form::GetRaw => {
                let (bytes, most) = match op.form {
                    Form::AmRaw => (body, am_spans),
                    _ => (&data[..], rma_spans),
                };
                let window = self.window(&domain, bytes);
                let spans = split(&window, bytes.len(), most.max(1) - op.len % most.max(1));
                kept = Kept::Raw(window);
                // SAFETY: the ledger keeps the window, untouched, until the operation completes.
                unsafe {
                    match op.form {
                        Form::AmRaw => ep.am_zcopy_raw(op.id(), header, &spans, token),
                        Form::PutRaw => ep.put_zcopy_raw(&spans, target(), token),
                        _ => ep.get_zcopy_raw(&spans, target(), token),
                    }
                }
            }
            Form::Add => ep.atomic(atomic, target()),
            Form::FetchAdd => ep.fetch_atomic(atomic, target(), token),
            Form::CompareSwap => {
                let (compare, swap) = (op.compare, op.number);
                ep.fetch_atomic(Atomic::CompareSwap64 { compare, swap }, target(), token)
            }
            Form::Check => ep.check(token),
            Form::Flush => ep.flush(token),
            Form::FlushRemote => ep.flush_remote(token),
            Form::Cancel => ep.cancel(token),
            Form::FlushAll => panic!("use Ledger::flush_all"),
        };
        match (result, kept) {
            (Ok(()), kept) if op.form.completes() => {
                let ep = Some(id);
                self.running.insert(token, Open { ep, op, kept });
            }
            (_, Kept::Shared(shared)) => self.spare_bufs.push(shared.try_unshare().unwrap()),
            (_, Kept::Raw(window)) => self.spare_windows.push(window),
            (_, Kept::Nothing) => {}
        }
        result.map(|()| token)
    }

    fn buf(&mut self, domain: &Domain, content: &[u8]) -> Buf {
        let fits = |buf: &Buf| buf.capacity() >= content.len();
        let mut buf = match self.spare_bufs.iter().rposition(fits) {
            Some(index) => self.spare_bufs.swap_remove(index),
            None => domain.alloc(room_for(content)).unwrap(),
        };
        buf.set_len(content.len()).unwrap();
        buf.copy_from_slice(content);
        buf
    }

    fn window(&mut self, domain: &Domain, content: &[u8]) -> Window {
        let fits = |window: &Window| window.len() >= content.len();
        let window = match self.spare_windows.iter().rposition(fits) {
            Some(index) => self.spare_windows.swap_remove(index),
            None => domain.window(room_for(content)).unwrap(),
        };
        window.write(0, content).unwrap();
        window
    }

    fn take_back(&mut self, refused: Refused, content: &[u8]) -> Error {
        assert!(*refused.buf == *content, "a refused buffer has changed");
        self.spare_bufs.push(refused.buf);
        refused.error
    }
}

fn room_for(content: &[u8]) -> usize {
    content.len().max(1).next_multiple_of(4096)
}

/// The first `len` bytes of `window` as `count` spans, some empty if they are few.
fn split(window: &Window, len: usize, count: usize) -> Vec<Span> {
    let edge = |n: usize| len * n / count;
    let span = |n| window.registration().span(edge(n), edge(n + 1) - edge(n));
    (0..count).map(|n| span(n).unwrap()).collect()
}
