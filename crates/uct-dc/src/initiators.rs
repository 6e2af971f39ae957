//! The DCIs of an interface and their pools: creating, finding and replacing them.

use std::collections::VecDeque;

use uct_api::{EpId, PoolSnapshot, SetupError};
use uct_ib_mlx5::reliable::{QpnMap, QueueConfig, Resources, SendQueue};
use uct_ib_mlx5::{QpKind, RetryConfig};

use crate::dci::{Dci, GRANTS, Health, KEEPALIVE};
use crate::endpoint::{Endpoint, NO_DCI};
use crate::idle::Idle;
use crate::line::{Line, LineId};
use crate::pool::{Choice, Pool, Seat};
use crate::{DcConfig, DciPolicy};

/// Entries of the send CQ that only a grant may take: as many as one has blocks.
const GRANT_HEADROOM: u16 = 2;

/// The DCIs for peers on one path that take the same number of reads at a time.
pub(crate) struct PathPool {
    pub(crate) pool: Pool,
    pub(crate) line: Line<EpId>,
    path: u8,
    max_reads: u8,
}

pub(crate) struct Initiators {
    pub(crate) dcis: Vec<Dci>,
    pub(crate) pools: Vec<PathPool>,
    pub(crate) idle: Idle,
    pub(crate) by_qpn: QpnMap,
    /// DCIs that need a NOP or a reset.
    pub(crate) chores: VecDeque<u16>,
    /// The lines that may have somebody in them.
    pub(crate) busy_lines: Vec<LineId>,
    pub(crate) quota: Option<u32>,
    pub(crate) log_streams: u8,
    pub(crate) retry: RetryConfig,
    queues: QueueConfig,
    policy: DciPolicy,
    pool_size: usize,
    seed: u64,
}

impl Initiators {
    pub(crate) fn new(config: &DcConfig, resources: &mut Resources) -> Result<Self, SetupError> {
        let quota = (config.policy == DciPolicy::DcsQuota).then_some(config.quota as u32);
        let mut queues = config.queues.clone();
        if quota.is_some() {
            // Policy sees a holder only when a signal is due.
            queues.signal_interval = queues.signal_interval.min(config.quota);
        }
        let log_streams = match config.policy {
            DciPolicy::HwDcs | DciPolicy::DcsHybrid => config.streams.next_power_of_two().ilog2(),
            _ => 0,
        };
        let mut all = Initiators {
            dcis: Vec::new(),
            pools: Vec::new(),
            idle: Idle::new(),
            by_qpn: QpnMap::default(),
            chores: VecDeque::new(),
            busy_lines: Vec::new(),
            quota,
            log_streams: (log_streams as u8).min(resources.port.limits().max_log_dci_streams),
            retry: config.retry,
            queues,
            policy: config.policy,
            pool_size: config.dcis,
            seed: config.seed,
        };
        for index in [GRANTS, KEEPALIVE] {
            all.install(index, 0, None, resources)?;
        }
        Ok(all)
    }

    #[inline(always)]
    pub(crate) fn dci(&mut self, index: u16) -> &mut Dci {
        &mut self.dcis[usize::from(index)]
    }

    #[inline(always)]
    pub(crate) fn pool(&mut self, index: u8) -> &mut PathPool {
        &mut self.pools[usize::from(index)]
    }

    pub(crate) fn line(&mut self, id: LineId) -> &mut Line<EpId> {
        match id {
            LineId::Pool(pool) => &mut self.pool(pool).line,
            LineId::Dci(dci) => &mut self.dci(dci).line,
        }
    }

    /// The DCI on which an endpoint has work in flight.
    #[inline(always)]
    pub(crate) fn carrier(&mut self, id: EpId, ep: &Endpoint) -> Option<&mut Dci> {
        let dci = self.dcis.get_mut(usize::from(ep.dci))?;
        dci.carries(id, ep.last).then_some(dci)
    }

    /// The pool for a new endpoint. It gets a first DCI now, when there is a caller to tell of
    /// a failure.
    pub(crate) fn pool_for(
        &mut self,
        path: u8,
        max_reads: u8,
        resources: &mut Resources,
    ) -> Result<u8, SetupError> {
        let same = |pool: &PathPool| (pool.path, pool.max_reads) == (path, max_reads);
        let index = self.pools.iter().position(same).unwrap_or_else(|| {
            self.pools.push(PathPool {
                pool: Pool::new(self.policy, self.pool_size, self.seed),
                line: Line::default(),
                path,
                max_reads,
            });
            self.pools.len() - 1
        });
        // An endpoint has a byte for it.
        SetupError::check_setting("the number of DCI pools", index + 1, 1..=256)?;
        let index = index as u8;
        if self.pool(index).pool.created() == 0 {
            self.choose(index, 0, resources)?;
        }
        Ok(index)
    }

    fn choice(&self, pool: u8, ep: u32) -> Choice {
        let idle = self.idle.next(pool);
        self.pools[usize::from(pool)].pool.choose(idle, ep)
    }

    /// Whether an endpoint with nothing in flight has to wait, which is the same for all.
    pub(crate) fn is_exhausted(&self, pool: u8) -> bool {
        self.choice(pool, 0) == Choice::Wait
    }

    /// Whether holders that are over their quota should make way.
    pub(crate) fn is_contended(&mut self, pool: u8) -> bool {
        let is_wanted = self.idle.is_missed(pool) || !self.pool(pool).line.is_empty();
        is_wanted && self.is_exhausted(pool)
    }

    /// The DCI that an endpoint of `pool` would start on, or `None` if it has to wait. It fails
    /// only if the pool has no DCI and can get none.
    pub(crate) fn choose(
        &mut self,
        pool: u8,
        ep: u32,
        resources: &mut Resources,
    ) -> Result<Option<u16>, SetupError> {
        loop {
            let seat = match self.choice(pool, ep) {
                Choice::Use(dci) => return Ok(Some(dci)),
                Choice::Wait => return Ok(None),
                Choice::Create(seat) => seat,
            };
            let is_vacant = |dci: &Dci| dci.health == Health::Broken && dci.seat.is_some();
            let vacant = self.dcis.iter().position(is_vacant);
            let index = vacant.unwrap_or(self.dcis.len()) as u16;
            match self.install(index, pool, Some(seat), resources) {
                Ok(()) => {
                    self.pool(pool).pool.add(seat, index);
                    if seat == Seat::Exclusive {
                        self.idle.take_back(pool, index);
                    }
                }
                Err(error) if self.pool(pool).pool.created() == 0 => return Err(error),
                Err(error) => {
                    uct_support::log::debug!(%error, "making do with fewer DCIs");
                    self.pool(pool).pool.cap(true);
                }
            }
        }
    }

    /// Creates the DCI at `index`, which is new or has one with nothing in flight.
    pub(crate) fn install(
        &mut self,
        index: u16,
        pool: u8,
        seat: Option<Seat>,
        resources: &mut Resources,
    ) -> Result<(), SetupError> {
        SetupError::check_setting("all DCIs", index.into(), 0..=usize::from(NO_DCI) - 1)?;
        let log_streams = match seat {
            Some(Seat::Shared(_)) => self.log_streams,
            _ => 0,
        };
        let kind = QpKind::Dci { log_streams };
        let mut queue = SendQueue::create(kind, index.into(), &self.queues, resources)?;
        if index != GRANTS {
            queue.leave_credits(GRANT_HEADROOM);
        }
        let mut dci = Dci::new(queue, pool, seat);
        self.connect(&dci)?;
        self.by_qpn.insert(dci.queue.qp().number(), index.into());
        match self.dcis.get_mut(usize::from(index)) {
            Some(old) => {
                self.by_qpn.remove(old.queue.qp().number());
                (dci.line, dci.in_chores) = (std::mem::take(&mut old.line), old.in_chores);
                *old = dci;
            }
            None => self.dcis.push(dci),
        }
        self.chores.reserve(self.dcis.len());
        Ok(())
    }

    pub(crate) fn connect(&self, dci: &Dci) -> Result<(), SetupError> {
        let pool = dci.seat.map(|_| &self.pools[usize::from(dci.pool)]);
        let (path, max_reads) = pool.map_or((0, 1), |pool| (pool.path, pool.max_reads));
        dci.queue.qp().connect_dci(&self.retry, path, max_reads)
    }

    #[inline]
    pub(crate) fn schedule_chores(&mut self, index: u16, resources: &mut Resources) {
        if !std::mem::replace(&mut self.dci(index).in_chores, true) {
            self.chores.push_back(index);
        }
        resources.attend();
    }

    pub(crate) fn snapshot(&self) -> Vec<PoolSnapshot> {
        let describe = |pool: &PathPool| {
            let mut state = PoolSnapshot::default();
            (state.path, state.waiting) = (pool.path, pool.line.len());
            (state.limit, state.created) = (pool.pool.limit(), pool.pool.created());
            state
        };
        let mut pools: Vec<_> = self.pools.iter().map(describe).collect();
        for dci in self.dcis.iter().filter(|dci| dci.seat.is_some()) {
            let state = &mut pools[usize::from(dci.pool)];
            let recovering = !matches!(dci.health, Health::Ready | Health::Broken);
            state.busy += usize::from(recovering || dci.queue.in_flight() != 0);
            state.recovering += usize::from(recovering);
            state.waiting += dci.line.len();
        }
        pools
    }
}
