//! The adapter's list of tagged receives, and the commands that change it.
//!
//! Every command carries the number of unexpected messages seen so far. While that is behind the
//! adapter's own count, new entries match nothing, so one that an unexpected message should have
//! had can be taken back without waiting for the adapter.

use std::collections::VecDeque;

use mlx5_abi::tag::{ListOp, ListSeg, TagHeader};
use mlx5_abi::{DataSeg, Opcode};
use uct_api::transport::{Blocked, Lend, NO_TAGS, Parts};
use uct_api::{Buf, Cause, Error, Gauge, Limit, Receive, ReceiveId, Refused, SetupError, Span};

use super::Ended;
use crate::reliable::Resources;
use crate::reliable::resources::Notice;
use crate::ring::{Doorbell, SendRing};
use crate::{Qp, QpKind, QpSpec, RetryConfig};

/// The adapter's count has 16 bits, so ours must not fall further behind than this.
const MAX_UNREPORTED: u16 = 1 << 14;
/// What the doorbell calls the command queue. No transport's queue has this tag.
const QUEUE_TAG: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Entry {
    /// Until the handler has had it.
    receive: Option<(Receive, Span)>,
    /// Its commands that have not completed.
    commands: u8,
    /// A rendezvous took it, and the adapter will not read the data.
    is_unread: bool,
    generation: u32,
    tag: u64,
    mask: u64,
    /// Of the message that took it.
    pub(super) header: TagHeader,
}

pub(super) struct TagList {
    ring: SendRing,
    _qp: Qp,
    entries: Box<[Entry]>,
    /// An append fills the first, and must name the second.
    free: VecDeque<u16>,
    /// Those that a message could still take, oldest first.
    open: Vec<u16>,
    /// The entry of each command in flight. One without any only reports the count.
    commands: VecDeque<Option<u16>>,
    is_reporting: bool,
    unexpected: u16,
    reported: u16,
    data_in_cqes: bool,
    /// Why the adapter takes no more commands.
    failure: Option<Cause>,
}

impl TagList {
    pub(super) fn new(
        resources: &mut Resources,
        receives: usize,
        data_in_cqes: bool,
    ) -> Result<TagList, SetupError> {
        let max_commands = 2 * receives + 1;
        let qp = resources.queues.create_qp(&QpSpec {
            kind: QpKind::Rc,
            send_cq: &resources.recv_cq,
            recv_cq: &resources.recv_cq,
            srq: Some(&resources.srq),
            send_blocks: max_commands,
            inline_recv: false,
            inline_reply: false,
        })?;
        let to_itself = resources.port.path(resources.port.address(), 0)?;
        qp.connect_rc(
            &to_itself,
            qp.number(),
            crate::Psns::default(),
            &RetryConfig::default(),
        )?;
        let doorbell = &mut resources.doorbell;
        Ok(TagList {
            // SAFETY: `qp` is new, ours, and outlives the ring, which is rung only by `doorbell`.
            ring: unsafe { SendRing::new(&qp.send_memory(), qp.number(), QUEUE_TAG, doorbell) },
            _qp: qp,
            entries: (0..=receives).map(|_| Entry::default()).collect(),
            free: (0..=receives as u16).collect(),
            open: Vec::with_capacity(receives),
            commands: VecDeque::with_capacity(max_commands),
            is_reporting: false,
            unexpected: 0,
            reported: 0,
            data_in_cqes,
            failure: None,
        })
    }

    /// Posts a command. `buffer` must be valid for as long as the entry is in the adapter's list.
    fn post(
        &mut self,
        seg: ListSeg,
        entry: Option<u16>,
        buffer: Option<DataSeg>,
        doorbell: &mut Doorbell,
    ) {
        let seg = ListSeg {
            flags: ListSeg::WANTS_CQE | ListSeg::HAS_COUNT,
            unexpected: self.unexpected.into(),
            ..seg
        };
        self.reported = self.unexpected;
        self.commands.push_back(entry);
        if let Some(index) = entry {
            self.entries[usize::from(index)].commands += 1;
        }
        let mut wqe = self.ring.begin();
        // SAFETY: a command takes one block. The ring has two for each entry, which is not used
        // again before its append and its removal have completed, and one for a report.
        unsafe {
            wqe.push(&seg);
            if let Some(buffer) = &buffer {
                wqe.push(buffer);
            }
            let control = wqe.control(Opcode::TAG_MATCHING, 0);
            wqe.post(control, 1, doorbell);
        }
    }

    fn remove(&mut self, index: u16, doorbell: &mut Doorbell) {
        if self.close(index) {
            let seg = ListSeg {
                op: ListOp::REMOVE,
                index: index.into(),
                ..ListSeg::default()
            };
            self.post(seg, Some(index), None, doorbell);
        }
    }

    /// Returns whether the entry was open.
    fn close(&mut self, index: u16) -> bool {
        let position = self.open.iter().position(|&open| open == index);
        position.map(|at| self.open.remove(at)).is_some()
    }

    /// Notes that a message has taken an entry, and returns its token.
    pub(super) fn consume(&mut self, index: u16, header: TagHeader) -> Option<u64> {
        self.close(index);
        let entry = self.entries.get_mut(usize::from(index))?;
        entry.header = header;
        entry.receive.as_ref().map(|(receive, _)| receive.token)
    }

    /// Ends the receive of an entry that the adapter will not write to.
    pub(super) fn finish(&mut self, index: u16) -> Option<(Receive, Span, TagHeader)> {
        let entry = self.entries.get_mut(usize::from(index))?;
        let (receive, span) = entry.receive.take()?;
        entry.generation = entry.generation.wrapping_add(1);
        if entry.commands == 0 {
            self.free.push_back(index);
        }
        Some((receive, span, entry.header))
    }

    /// The oldest command has completed. Returns its entry.
    pub(super) fn end_command(&mut self) -> Option<u16> {
        let Some(index) = self.commands.pop_front()? else {
            self.is_reporting = false;
            return None;
        };
        let entry = &mut self.entries[usize::from(index)];
        entry.commands -= 1;
        if entry.commands == 0 && entry.receive.is_none() {
            self.free.push_back(index);
        }
        Some(index)
    }

    /// The command queue has stopped. Entries stay, since the adapter may still fill them.
    pub(super) fn end_failed_command(&mut self) {
        self.failure.get_or_insert(Cause::Adapter);
        self.end_command();
    }

    pub(super) fn mark_unread(&mut self, index: u16) {
        if let Some(entry) = self.entries.get_mut(usize::from(index)) {
            entry.is_unread = true;
        }
    }

    pub(super) fn is_unread(&self, index: u16) -> bool {
        let entry = self.entries.get(usize::from(index));
        entry.is_some_and(|entry| entry.is_unread)
    }

    /// Counts an unexpected message, and takes back the oldest receive that `tag` matches.
    pub(super) fn on_unexpected(
        &mut self,
        tag: Option<u64>,
        doorbell: &mut Doorbell,
    ) -> Option<Receive> {
        let matches = |&index: &u16| {
            let entry = &self.entries[usize::from(index)];
            tag.is_some_and(|tag| (tag ^ entry.tag) & entry.mask == 0)
        };
        let late = self.open.iter().copied().find(matches).and_then(|index| {
            // With the old count, so that the entry is gone before it could match.
            self.remove(index, doorbell);
            self.finish(index)
        });
        self.unexpected = self.unexpected.wrapping_add(1);
        late.map(|(receive, ..)| receive)
    }

    /// Tells the adapter the count, if receives may be waiting for that.
    pub(super) fn report(&mut self, doorbell: &mut Doorbell) {
        let behind = self.unexpected.wrapping_sub(self.reported);
        let is_due = behind >= MAX_UNREPORTED || behind != 0 && !self.open.is_empty();
        if is_due && !std::mem::replace(&mut self.is_reporting, true) {
            self.post(ListSeg::default(), None, None, doorbell);
        }
    }

    fn gauge(&self) -> Gauge {
        let count = self.entries.len();
        Gauge::new("tag_receives", count - self.free.len(), count - 1)
    }
}

impl Resources {
    /// [`Sender::tag_recv`](uct_api::Sender::tag_recv).
    pub fn tag_recv(
        &mut self,
        tag: u64,
        mask: u64,
        buf: Buf,
        token: u64,
    ) -> Result<ReceiveId, Refused> {
        let span = buf.span();
        match self.admit_receive(&span) {
            // The entry holds the buffer, which is writable and has no other user.
            Ok(()) => Ok(self.append(tag, mask, span, Receive::from_parts((token, Some(buf))))),
            Err(error) => Err(Refused { error, buf }),
        }
    }

    /// [`Sender::tag_recv_raw`](uct_api::Sender::tag_recv_raw).
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn tag_recv_raw(
        &mut self,
        tag: u64,
        mask: u64,
        span: Span,
        token: u64,
    ) -> Result<ReceiveId, Error> {
        self.admit_receive(&span)?;
        Ok(self.append(tag, mask, span, Receive::from_parts((token, None))))
    }

    fn admit_receive(&mut self, span: &Span) -> Result<(), Error> {
        let list = &self.tags.as_ref().ok_or(NO_TAGS)?.list;
        self.domain.check(span)?;
        Error::check_limit(Limit::Rendezvous, span.len(), self.sizes.max_message)?;
        if let Some(cause) = list.failure {
            Err(Error::Failed(cause))
        } else if span.is_device_memory() && list.data_in_cqes {
            Err(Error::Unsupported(
                "tagged receives into device memory while inline_recv is 64, since the CPU would copy",
            ))
        } else if list.free.len() < 2 {
            Err(self.refuse(Blocked::Unknown))
        } else {
            Ok(())
        }
    }

    fn append(&mut self, tag: u64, mask: u64, span: Span, receive: Receive) -> ReceiveId {
        let list = &mut self.tags.as_mut().expect("it was admitted").list;
        let index = list.free.pop_front().expect("it was admitted");
        let entry = &mut list.entries[usize::from(index)];
        (entry.receive, entry.tag, entry.mask) = (Some((receive, span)), tag, mask);
        entry.is_unread = false;
        let id = ReceiveId::from_parts(u64::from(entry.generation) << 16 | u64::from(index));
        let seg = ListSeg {
            op: ListOp::APPEND,
            index: list.free[0].into(),
            tag: tag.to_ne_bytes(),
            mask: mask.to_ne_bytes(),
            ..ListSeg::default()
        };
        let buffer = match span.len() {
            0 => DataSeg::TERMINATOR,
            len => DataSeg::new(
                span.as_ptr().expose_provenance() as u64,
                len as u32,
                span.local_key(),
            ),
        };
        list.open.push(index);
        list.post(seg, Some(index), Some(buffer), &mut self.doorbell);
        id
    }

    /// [`Sender::cancel_tag_recv`](uct_api::Sender::cancel_tag_recv).
    pub fn cancel_tag_recv(&mut self, id: ReceiveId) {
        let id = id.into_parts();
        if let Some(tags) = &mut self.tags
            && let Some(entry) = tags.list.entries.get(usize::from(id as u16))
            && u64::from(entry.generation) == id >> 16
        {
            tags.list.remove(id as u16, &mut self.doorbell);
        }
    }

    /// Rings for the commands that a batch left.
    #[cold]
    pub(in crate::reliable) fn ring_tag_commands(&mut self, queue_tag: u32) {
        if let Some(tags) = self.tags.as_mut().filter(|_| queue_tag == QUEUE_TAG) {
            self.doorbell.ring_deferred(&mut tags.list.ring);
        }
    }

    /// Ends every receive, since the device is gone.
    #[cold]
    pub(in crate::reliable) fn lose_tag_receives(&mut self) {
        if let Some(tags) = &mut self.tags
            && tags.list.failure.replace(Cause::DeviceLost) != Some(Cause::DeviceLost)
        {
            tags.list.open.clear();
            let lost = Error::Failed(Cause::DeviceLost);
            let posted = (0..)
                .zip(&tags.list.entries)
                .filter(|(_, entry)| entry.receive.is_some());
            self.notices
                .extend(posted.map(|(index, _)| Notice::Tag(Ended::Receive(index, lost))));
            while !tags.list.commands.is_empty() {
                tags.list.end_command();
            }
            self.attend();
        }
    }

    pub(in crate::reliable) fn tag_gauges(&self) -> impl Iterator<Item = Gauge> {
        self.tags
            .iter()
            .flat_map(|tags| [tags.list.gauge(), tags.offers.gauge()])
    }
}
