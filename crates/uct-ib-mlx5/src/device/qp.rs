//! Queue pairs and DC targets, taken through their states with the attributes that UCX sets.

use std::time::Duration;

use mlx5_abi::MASK_24;
use uct_api::{Access, SetupError};

use super::adapter::Subject;
use super::queues::{Maker, Queue, ring_size};
use super::{Cq, Path, Queues, Srq};
use crate::addr::{AckTimeout, Gid, LocalPort, PathAttr, RnrDelay, Route, UCX_KEY};
use crate::driver::devx::DcReads;
use crate::driver::{
    self, DctRequest, Driver, QpChange, QpRequest, QpState, QueueId, RqMemory, SqMemory,
};

/// How long the adapter keeps trying before it fails an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryConfig {
    /// The wait for an acknowledgement, rounded to 4.096 µs times a power of two.
    pub timeout: Duration,
    /// Resends after such a wait, up to 7.
    pub retries: u8,
    /// The pause asked of a sender when there is no receive buffer, from 10 µs to 655 ms.
    pub rnr_timeout: Duration,
    /// Resends after such a pause, up to 7, which means for ever.
    pub rnr_retries: u8,
}

impl Default for RetryConfig {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(1),
            retries: 7,
            rnr_timeout: Duration::from_millis(1),
            rnr_retries: 7,
        }
    }
}

impl RetryConfig {
    /// Checks that the counts fit the adapter's three bits.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), SetupError> {
        SetupError::check_setting("retries", self.retries.into(), 0..=7)?;
        SetupError::check_setting("rnr_retries", self.rnr_retries.into(), 0..=7)
    }

    fn sender(&self, max_rd_atomic: u8) -> QpChange {
        QpChange {
            sq_psn: Some(0),
            timeout: Some(AckTimeout::nearest(self.timeout).code()),
            retry_count: Some(self.retries),
            rnr_retry: Some(self.rnr_retries),
            max_rd_atomic: Some(max_rd_atomic),
            ..QpChange::default()
        }
    }
}

/// A QP's transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpKind {
    /// A reliable connection. It receives through an SRQ.
    Rc,
    /// Unreliable datagrams, with [`UCX_KEY`] as the Q_Key.
    Ud {
        /// The least number of WQEs in its own receive ring.
        recv_entries: usize,
    },
    /// A DC initiator.
    Dci {
        /// Log2 of its stream channels, up to
        /// [`max_log_dci_streams`](crate::Limits::max_log_dci_streams); zero for none. A failure in
        /// one channel fails the whole DCI.
        log_streams: u8,
    },
}

/// What [`Queues::create_qp`] makes.
#[derive(Clone, Copy)]
pub struct QpSpec<'a> {
    /// The transport.
    pub kind: QpKind,
    /// Where sends complete.
    pub send_cq: &'a Cq,
    /// Where receives complete.
    pub recv_cq: &'a Cq,
    /// Where receive WQEs come from; `None` on UD.
    pub srq: Option<&'a Srq>,
    /// The least number of 64-byte blocks in the send ring. A WQE may take up to four. With none,
    /// on an SRQ that matches tags, the adapter uses the QP for rendezvous.
    pub send_blocks: usize,
    /// Whether, on RC, a short message may arrive in its CQE. Turning this off turns
    /// `inline_reply` off too.
    pub inline_recv: bool,
    /// Whether the reply to a short read or an atomic may arrive in its CQE.
    pub inline_reply: bool,
}

/// What [`Queues::create_dct`] makes.
#[derive(Clone, Copy)]
pub struct DctSpec<'a> {
    /// Where receives complete.
    pub cq: &'a Cq,
    /// Where receive WQEs come from.
    pub srq: &'a Srq,
    /// Whether a short message may arrive in its CQE.
    pub inline_recv: bool,
}

/// The packet sequence numbers at which an RC connection starts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Psns {
    /// Of the first request that it sends.
    pub send: u32,
    /// Of the first that it receives.
    pub receive: u32,
}

/// A queue pair. Dropping it leaves its CQEs in the CQs, and its number free for the next QP.
pub struct Qp {
    // Dropped before the queues that it refers to.
    queue: Queue,
    _uses: (Cq, Cq, Option<Srq>),
    kind: QpKind,
    number: u32,
    send: SqMemory,
    recv: Option<RqMemory>,
}

/// A DC target, with [`UCX_KEY`] as its access key.
pub struct Dct {
    // Dropped before the queues that it refers to.
    _queue: Queue,
    _uses: (Cq, Srq),
    number: u32,
}

impl Queues {
    /// A QP in the INIT state: it can be given receive WQEs, and is ready to be connected.
    pub fn create_qp(&self, spec: &QpSpec<'_>) -> Result<Qp, SetupError> {
        let limit = self.port().limits().max_qp_wr;
        let kind = match spec.kind {
            QpKind::Ud { recv_entries } => QpKind::Ud {
                recv_entries: ring_size("the receive queue's length", recv_entries, 4, limit)?
                    as usize,
            },
            QpKind::Dci { log_streams } => {
                let most = self.port().limits().max_log_dci_streams.into();
                SetupError::check_setting("log2 of a DCI's streams", log_streams.into(), 0..=most)?;
                spec.kind
            }
            QpKind::Rc => spec.kind,
        };
        let request = QpRequest {
            kind,
            thread_domain: match &*self.0.maker {
                Maker::Verbs { thread_domain, .. } => thread_domain.as_ref(),
                Maker::Devx(_) => None,
            },
            send_cq: spec.send_cq.object_for(&self.0)?,
            recv_cq: spec.recv_cq.object_for(&self.0)?,
            // A DCI never receives. Verbs gives it no SRQ, and UCX's command names one.
            srq: (spec.srq)
                .filter(|_| {
                    !matches!(
                        (kind, &*self.0.maker),
                        (QpKind::Dci { .. }, Maker::Verbs { .. })
                    )
                })
                .map(|srq| srq.object_for(&self.0))
                .transpose()?,
            send_blocks: match spec.send_blocks {
                0 if spec.srq.is_some_and(Srq::matches_tags) => 0,
                blocks => ring_size("the send queue's length", blocks, 4, limit)?,
            },
            inline_recv: spec.inline_recv,
            inline_reply: spec.inline_reply,
        };
        let new = self
            .0
            .adapter()
            .call(Subject::Qp, |driver| match &*self.0.maker {
                Maker::Verbs { .. } => driver.create_qp(&request),
                Maker::Devx(devx) => devx.create_qp(driver, &request),
            })?;
        let qp = Qp {
            queue: Queue::new(&self.0, new.object, QueueId::Qp(new.number)),
            _uses: (
                spec.send_cq.clone(),
                spec.recv_cq.clone(),
                spec.srq.cloned(),
            ),
            kind,
            number: new.number,
            send: new.send,
            recv: new.recv,
        };
        qp.initialize()?;
        Ok(qp)
    }

    /// Lets the DCT on a tag-matching SRQ read the data of a rendezvous.
    pub fn allow_dc_reads(&self, srq: &Srq, retry: &RetryConfig) -> Result<(), SetupError> {
        let (local, srq) = (self.port().local()?, srq.object_for(&self.0)?);
        let reads = DcReads {
            path: local.loopback_path(),
            pkey_index: local.pkey_index(),
            timeout: AckTimeout::nearest(retry.timeout).code(),
            key: UCX_KEY.into(),
        };
        self.0
            .adapter()
            .call(Subject::Srq, |driver| match &*self.0.maker {
                Maker::Verbs { .. } => Ok(()),
                Maker::Devx(devx) => devx.allow_dc_reads(driver, srq, &reads),
            })
    }

    /// A DC target that is ready to receive. It fails where the adapter has no DC.
    pub fn create_dct(&self, spec: &DctSpec<'_>, retry: &RetryConfig) -> Result<Dct, SetupError> {
        let local = self.port().local()?;
        let request = DctRequest {
            cq: spec.cq.object_for(&self.0)?,
            srq: spec.srq.object_for(&self.0)?,
            key: UCX_KEY.into(),
            pkey_index: local.pkey_index(),
            path: PathAttr {
                service_level: 0,
                ..path_to_nobody(&local)
            },
            min_rnr_timer: RnrDelay::nearest(retry.rnr_timeout).code(),
            inline_recv: spec.inline_recv,
        };
        let (object, number) =
            self.0
                .adapter()
                .call(Subject::Qp, |driver| match &*self.0.maker {
                    Maker::Verbs { .. } => driver.create_dct(&request),
                    Maker::Devx(devx) => devx.create_dct(driver, &request),
                })?;
        Ok(Dct {
            _queue: Queue::new(&self.0, object, QueueId::Qp(number)),
            _uses: (spec.cq.clone(), spec.srq.clone()),
            number,
        })
    }
}

/// Our end of every DC path. The other end comes with each WQE or request.
fn path_to_nobody(local: &LocalPort) -> PathAttr {
    let path = local.loopback_path();
    let route = path.route.map(|route| Route {
        dgid: Gid::default(),
        flow_label: 0,
        ..route
    });
    PathAttr {
        dlid: 0,
        src_path_bits: 0,
        route,
        ..path
    }
}

impl Qp {
    /// Its 24-bit number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Where its send queue is, for as long as it lives.
    pub fn send_memory(&self) -> SqMemory {
        self.send
    }

    /// Where its own receive queue is, for as long as it lives. Only a UD QP has one.
    pub fn recv_memory(&self) -> Option<RqMemory> {
        self.recv
    }

    /// Connects an RC QP to `remote_qpn` at the end of `path`. After a failure it can be connected
    /// again.
    pub fn connect_rc(
        &self,
        path: &Path,
        remote_qpn: u32,
        psns: Psns,
        retry: &RetryConfig,
    ) -> Result<(), SetupError> {
        retry.validate()?;
        // QPs 0 and 1 are the subnet's management QPs.
        if !(2..=MASK_24).contains(&remote_qpn) {
            return Err(SetupError::malformed(
                "endpoint address",
                format!("no RC QP has the number {remote_qpn:#x}"),
            ));
        }
        let port = &self.queue.owner.port;
        let max_rd_atomic = port.limits().max_rd_atomic;
        let receiver = QpChange {
            path: Some(path.attr),
            path_index: path.index,
            dest_qpn: Some(remote_qpn),
            rq_psn: Some(psns.receive),
            max_dest_rd_atomic: Some(max_rd_atomic),
            min_rnr_timer: Some(RnrDelay::nearest(retry.rnr_timeout).code()),
            ..QpChange::default()
        };
        let driver = self.queue.owner.adapter().driver()?;
        let resolved = self.transition(driver, QpState::ReadyToReceive, &receiver);
        resolved.map_err(|refusal| port.explain(Subject::Qp, path, refusal))?;
        self.start_sending(QpChange {
            sq_psn: Some(psns.send),
            ..retry.sender(max_rd_atomic)
        })
    }

    /// Makes a DCI ready to send on each peer's path number `path_index`, with at most
    /// `max_rd_atomic` reads and atomics in flight.
    pub fn connect_dci(
        &self,
        retry: &RetryConfig,
        path_index: u8,
        max_rd_atomic: u8,
    ) -> Result<(), SetupError> {
        retry.validate()?;
        let port = &self.queue.owner.port;
        let path = Some(path_to_nobody(&*port.local()?));
        self.modify(
            QpState::ReadyToReceive,
            QpChange {
                path,
                path_index,
                ..QpChange::default()
            },
        )?;
        self.start_sending(retry.sender(max_rd_atomic.min(port.limits().max_rd_atomic_dc)))
    }

    /// Makes a UD QP ready to receive and send.
    pub fn start_ud(&self) -> Result<(), SetupError> {
        self.modify(QpState::ReadyToReceive, QpChange::default())?;
        self.start_sending(QpChange {
            sq_psn: Some(0),
            ..QpChange::default()
        })
    }

    /// Lets a UD QP send again after a send error, once its flush CQEs have been polled.
    pub fn resume_ud(&self) -> Result<(), SetupError> {
        let change = QpChange {
            after_send_error: true,
            ..QpChange::default()
        };
        self.modify(QpState::ReadyToSend, change)
    }

    /// Stops the QP: everything posted is flushed. With an SRQ, a last-WQE event follows.
    pub fn to_error(&self) -> Result<(), SetupError> {
        self.modify(QpState::Error, QpChange::default())
    }

    /// Stops the QP without a flush: the adapter lets go of all that is posted.
    pub fn halt(&self) -> Result<(), SetupError> {
        self.modify(QpState::Reset, QpChange::default())
    }

    /// Makes the QP as it was when created, with its doorbell record zeroed and its unread events
    /// dropped. Its CQEs stay in the CQs, and WQEs that have none yet get none.
    pub fn reset(&self) -> Result<(), SetupError> {
        self.halt()?;
        let owner = &self.queue.owner;
        owner.deliver_events(owner.adapter().driver()?);
        owner.mailbox.discard(self.number);
        self.initialize()
    }

    fn initialize(&self) -> Result<(), SetupError> {
        let local = self.queue.owner.port.local()?;
        let change = QpChange {
            port: Some(local.info().number),
            pkey_index: Some(local.pkey_index()),
            access: (self.kind == QpKind::Rc).then_some(Access::REMOTE | Access::LOCAL_WRITE),
            qkey: matches!(self.kind, QpKind::Ud { .. }).then_some(UCX_KEY),
            ..QpChange::default()
        };
        self.modify(QpState::Init, change)
    }

    fn start_sending(&self, change: QpChange) -> Result<(), SetupError> {
        // The first error says more than one from undoing the step before it.
        self.modify(QpState::ReadyToSend, change)
            .inspect_err(|_| drop(self.reset()))
    }

    fn modify(&self, state: QpState, change: QpChange) -> Result<(), SetupError> {
        uct_support::log::debug!(qpn = self.number, ?state, "QP transition");
        self.queue.owner.adapter().call(Subject::Qp, |driver| {
            self.transition(driver, state, &change)
        })
    }

    fn transition(
        &self,
        driver: &dyn Driver,
        state: QpState,
        change: &QpChange,
    ) -> driver::Result<()> {
        match &*self.queue.owner.maker {
            Maker::Verbs { .. } => driver.modify_qp(&self.queue.object, state, change),
            Maker::Devx(devx) => devx.modify_qp(driver, &self.queue.object, state, change),
        }
    }
}

impl Dct {
    /// Its 24-bit number.
    pub fn number(&self) -> u32 {
        self.number
    }
}
