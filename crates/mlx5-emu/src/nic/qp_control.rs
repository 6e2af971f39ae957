//! Creating, modifying and destroying QPs and DCTs.

use mlx5_abi::wqe::BLOCK_SIZE;

use super::control::{check_address, check_ring, ring_size};
use super::dct::Dct;
use super::qp::Qp;
use super::queues::Queue;
use super::recv::{RecvQueue, Source};
use super::transition::{check_values, firmware_objection, verbs_objection};
use super::{Health, Nic, Teardown};
use crate::dma::Region;
use crate::error::require;
use crate::trace::Record;
use crate::{
    DctAttr, Error, QpAttr, QpChange, QpInfo, QpKind, QpState, Receives, Resource, Result, Ring,
    Scatter, Violation,
};

/// The objects that a QP or DCT keeps alive.
struct Parents {
    pd: u32,
    cqs: [Option<(u32, Scatter)>; 2],
    srq: Option<u32>,
    uar: Option<u32>,
    pinned: u64,
}

impl Parents {
    fn of_qp(attr: &QpAttr) -> Self {
        let (recv_ring, srq) = match attr.receives {
            Receives::None => (None, None),
            Receives::Own(ring) => (Some(ring), None),
            Receives::Shared(srqn) => (None, Some(srqn)),
        };
        let send_cq = attr.send_ring.map(|_| (attr.send_cq, attr.send_scatter));
        let recv_cq =
            (attr.receives != Receives::None).then_some((attr.recv_cq, attr.recv_scatter));
        let pinned = attr
            .send_ring
            .into_iter()
            .chain(recv_ring)
            .map(ring_size)
            .sum();
        Self {
            pd: attr.pd,
            cqs: [send_cq, recv_cq],
            srq,
            uar: attr.uar,
            pinned,
        }
    }

    fn of_dct(attr: &DctAttr) -> Self {
        Self {
            pd: attr.pd,
            cqs: [None, Some((attr.cq, attr.scatter))],
            srq: Some(attr.srq),
            uar: None,
            pinned: 0,
        }
    }

    fn cqs(&self) -> impl Iterator<Item = u32> {
        self.cqs.into_iter().flatten().map(|(cqn, _)| cqn)
    }
}

type Objection = fn(QpKind, QpState, QpState, &QpChange) -> Option<String>;

impl Nic {
    /// Checks and holds the parents of a new QP or DCT, and returns its number.
    fn adopt(&mut self, parents: &Parents) -> Result<u32> {
        self.pds.find(parents.pd)?;
        self.page(parents.uar)?;
        if let Some(srqn) = parents.srq
            && let Some(list) = &self.engine.srqs.find(srqn)?.tags
        {
            let cqn = list.attr.cq;
            require(parents.cqs[1].is_some_and(|(own, _)| own == cqn), || {
                format!("what is on SRQ {srqn:#x} must receive on its CQ, {cqn:#x}")
            })?;
        }
        for (cqn, scatter) in parents.cqs.into_iter().flatten() {
            let fits = self.query_cq(cqn)?.ring.stride == 128 || scatter != Scatter::UpTo64;
            require(fits, || {
                format!("64 bytes cannot be scattered to the 64-byte entries of CQ {cqn:#x}")
            })?;
        }
        let number = self.queues.table.vacancy(self.config().limits.qps)?;
        self.pin(parents.pinned)?;
        self.pds.hold(parents.pd);
        parents.cqs().for_each(|cqn| self.engine.cqs.hold(cqn));
        parents.srq.inspect(|&srqn| self.engine.srqs.hold(srqn));
        parents.uar.inspect(|&uar| self.uars.hold(uar));
        Ok(number)
    }

    fn release_held_cqes(&mut self, qpn: u32, parents: &Parents) {
        for cqn in parents.cqs() {
            if let Some(cq) = self.engine.cqs.get_mut(cqn) {
                cq.release_through(qpn, &mut self.engine.report);
            }
        }
    }

    /// Creates a QP in the reset state, and returns its number: the one freed last, if any.
    ///
    /// # Safety
    ///
    /// The rings and the record must stay readable and writable until [`Nic::destroy_qp`]
    /// succeeds or the adapter is dropped.
    pub unsafe fn create_qp(&mut self, attr: &QpAttr) -> Result<u32> {
        self.begin_call()?;
        self.check_qp(attr)?;
        // Earlier writes to the page say nothing about this QP.
        self.take_doorbells();
        let qpn = self.adopt(&Parents::of_qp(attr))?;
        // SAFETY: the caller's promise; the regions go when the QP is destroyed.
        let region = |addr, len| unsafe { Region::new(addr, len) };
        let ring = |ring: Ring| region(ring.addr, ring.bytes());
        let record = region(attr.record, 8);
        let source = match attr.receives {
            Receives::None => Source::None,
            Receives::Own(own) => Source::Own(Box::new(RecvQueue::new(
                qpn,
                attr.pd,
                None,
                own,
                ring(own),
                record,
            ))),
            Receives::Shared(srqn) => Source::Shared(srqn),
        };
        let mut qp = Qp::new(
            qpn,
            *attr,
            ring(attr.send_ring.unwrap_or_default()),
            source,
            record,
        );
        qp.target.matches_tags = self.engine.tag_list(&qp.target.source).is_some();
        if attr.send_ring.is_some() {
            qp.clear_record();
            self.page(attr.uar)?.watch(qpn, record);
        }
        self.queues.insert(Queue::Qp(Box::new(qp)));
        self.engine
            .report
            .trace(|| Record::QpCreated { qpn, attr: *attr });
        Ok(qpn)
    }

    fn check_qp(&self, attr: &QpAttr) -> Result<()> {
        let limits = &self.config().limits;
        // Counters of 16 bits cannot tell a larger ring that is full from an empty one.
        let max_entries = limits.queue_entries.min(1 << 15);
        if let Some(ring) = attr.send_ring {
            check_ring("send ring", ring, max_entries, [BLOCK_SIZE as u32; 2])?;
        }
        if let Receives::Own(ring) = attr.receives {
            check_ring("receive ring", ring, max_entries, [16, limits.wqe_size])?;
        }
        if attr.send_ring.is_some() || matches!(attr.receives, Receives::Own(_)) {
            check_address("doorbell record", attr.record, 4)?;
        }
        let most = if attr.kind == QpKind::Dci {
            limits.log_dci_streams.min(16)
        } else {
            0
        };
        let asked = attr.streams.log_concurrent.max(attr.streams.log_errored);
        require(asked <= most, || {
            format!("this QP can have 2^{most} stream channels, not 2^{asked}")
        })
    }

    /// Moves a QP to the state `to`, which may be its present one, by the kernel's rules: `change`
    /// must have all attributes that the transition requires, and none that it does not take.
    pub fn modify_qp(&mut self, qpn: u32, to: QpState, change: &QpChange) -> Result<()> {
        self.transition(qpn, to, change, verbs_objection)?;
        // The kernel deals its QPs out among the ports of a bond.
        let (ports, mut options) = (self.config().bonded_ports, self.path_options(qpn)?);
        if to == QpState::Init && ports > 1 {
            options.lag_port = 1 + (qpn % u32::from(ports)) as u8;
        }
        self.set_path_options(qpn, options)
    }

    /// As [`Nic::modify_qp`], by the firmware's rules: any attributes may be given, and those
    /// never given are zero.
    pub fn modify_qp_raw(&mut self, qpn: u32, to: QpState, change: &QpChange) -> Result<()> {
        self.transition(qpn, to, change, firmware_objection)
    }

    fn transition(
        &mut self,
        qpn: u32,
        to: QpState,
        change: &QpChange,
        objection: Objection,
    ) -> Result<()> {
        self.begin_call()?;
        match to {
            QpState::Error => self.begin_teardown(Teardown::QpToError)?,
            QpState::Reset => self.begin_teardown(Teardown::QpToReset)?,
            _ => {}
        }
        self.take_doorbells();
        let QpInfo {
            state: from, attr, ..
        } = self.query_qp(qpn)?;
        if let Some(detail) = objection(attr.kind, from, to, change) {
            let error = Error::Transition {
                qpn,
                kind: attr.kind,
                from,
                to,
                detail,
            };
            self.engine
                .report
                .violation(Violation::IllegalTransition(error.clone()));
            return Err(error);
        }
        check_values(attr.kind, change, self.config())?;
        self.queues
            .with_qp(qpn, |qp| qp.modify(to, change, &mut self.engine));
        if to == QpState::Reset {
            self.release_held_cqes(qpn, &Parents::of_qp(&attr));
            if let Some(record) = self.unwatch(qpn, attr.uar) {
                self.queues.with_qp(qpn, |qp| qp.clear_record());
                self.page(attr.uar)?.watch(qpn, record);
            }
        }
        Ok(())
    }

    fn unwatch(&mut self, qpn: u32, uar: Option<u32>) -> Option<Region> {
        let page = uar.map_or(Some(&mut self.pageless), |uar| self.uars.get_mut(uar))?;
        page.unwatch(qpn, self.health == Health::Running, &mut self.engine)
    }

    /// A QP's state, attributes and counters.
    pub fn query_qp(&self, qpn: u32) -> Result<QpInfo> {
        self.queues
            .qp(qpn)
            .map(Qp::info)
            .ok_or_else(|| self.queues.table.missing(qpn))
    }

    /// Lets a DCI's failed stream channel run WQEs again (`mlx5dv_dci_stream_id_reset`).
    pub fn reset_stream(&mut self, qpn: u32, stream: u16) -> Result<()> {
        self.begin_call()?;
        self.take_doorbells();
        let info = self.query_qp(qpn)?;
        require(
            info.state == QpState::Rts && info.attr.streams.log_concurrent > 0,
            || format!("QP {qpn:#x} is not a DCI with stream channels that is ready to send"),
        )?;
        let mut had_failed = false;
        self.queues.with_qp(qpn, |qp| {
            let errored = &mut qp.requester.errored_streams;
            had_failed = errored.contains(&stream);
            errored.retain(|&errored| errored != stream);
        });
        require(had_failed, || {
            format!("stream channel {stream} of QP {qpn:#x} has not failed")
        })
    }

    /// Creates a DCT, and returns its number, which is also a QP number.
    pub fn create_dct(&mut self, attr: &DctAttr) -> Result<u32> {
        self.begin_call()?;
        let values = QpChange {
            pkey_index: Some(attr.pkey_index),
            min_rnr_timer: Some(attr.min_rnr_timer),
            ..QpChange::default()
        };
        check_values(QpKind::Dci, &values, self.config())?;
        let dctn = self.adopt(&Parents::of_dct(attr))?;
        let mut dct = Dct::new(dctn, *attr, self.config().limits.rd_atomic);
        dct.target.matches_tags = self.engine.tag_list(&dct.target.source).is_some();
        self.queues.insert(Queue::Dct(Box::new(dct)));
        self.engine
            .report
            .trace(|| Record::DctCreated { dctn, attr: *attr });
        Ok(dctn)
    }

    /// What a DCT was created with.
    pub fn query_dct(&self, dctn: u32) -> Result<DctAttr> {
        match self.queues.table.get(dctn).map(|entry| &entry.queue) {
            Some(Queue::Dct(dct)) => Ok(dct.attr),
            _ => Err(self.queues.table.missing(dctn)),
        }
    }

    /// Destroys a QP or a DCT. Its CQEs stay in their CQs; a QP's unfinished WQEs get none.
    pub fn destroy_qp(&mut self, qpn: u32) -> Result<()> {
        self.begin_teardown(match self.queues.qp(qpn) {
            Some(_) => Teardown::DestroyQp,
            None => Teardown::DestroyDct,
        })?;
        self.take_doorbells();
        let parents = match self.queues.remove(qpn)? {
            Queue::Qp(mut qp) => {
                self.unwatch(qpn, qp.attr.uar);
                qp.reset(&mut self.engine);
                Parents::of_qp(&qp.attr)
            }
            Queue::Dct(mut dct) => {
                dct.expire(u64::MAX, &mut self.engine);
                Parents::of_dct(&dct.attr)
            }
        };
        self.release_held_cqes(qpn, &parents);
        self.pds.release(parents.pd);
        parents.cqs().for_each(|cqn| self.engine.cqs.release(cqn));
        parents.srq.inspect(|&srqn| self.engine.srqs.release(srqn));
        parents.uar.inspect(|&uar| self.uars.release(uar));
        self.pinned -= parents.pinned;
        self.withdraw_events(Resource::Qp, qpn);
        self.engine.report.trace(|| Record::Destroyed { qpn });
        Ok(())
    }
}
