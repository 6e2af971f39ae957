//! Which DCI an endpoint with nothing in flight gets. DCIs are known by their index.

use crate::config::DciPolicy;

/// The place of a DCI in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    /// It is lent to one endpoint at a time.
    Exclusive,
    /// It is this one of those that endpoints share.
    Shared(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Use(u16),
    /// Create a DCI, [`add`](DciPool::add) it or [`cap`](DciPool::cap) the pool, and choose again.
    Create(Slot),
    Wait,
}

#[derive(Debug)]
pub(crate) struct DciPool {
    exclusive: usize,
    max_exclusive: usize,
    /// How many more it may have for now, since some are stalled.
    spares: usize,
    shared: Vec<Option<u16>>,
    seed: u64,
    /// The adapter refused a DCI lately.
    capped: bool,
}

impl DciPool {
    pub(crate) fn new(policy: DciPolicy, dcis: usize, seed: u64) -> DciPool {
        let (max_exclusive, shared) = match policy {
            DciPolicy::Dcs | DciPolicy::DcsQuota => (dcis, 0),
            DciPolicy::Rand => (0, dcis),
            DciPolicy::HwDcs => (0, 1),
            DciPolicy::DcsHybrid => (dcis, 1),
        };
        DciPool {
            exclusive: 0,
            max_exclusive,
            spares: 0,
            shared: vec![None; shared],
            seed,
            capped: false,
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.max_exclusive.max(self.exclusive) + self.shared.len()
    }

    pub(crate) fn created(&self) -> usize {
        self.exclusive + self.shared.iter().flatten().count()
    }

    /// `idle` is an exclusive DCI of the pool that nobody holds. An endpoint, which `ep` stands for,
    /// always draws the same shared slot, so that a dead peer reaches only those who share its DCI.
    pub(crate) fn choose(&self, idle: Option<u16>, ep: u32) -> Choice {
        if let Some(dci) = idle {
            return Choice::Use(dci);
        }
        let may_create = !self.capped || self.created() == 0;
        if may_create && self.exclusive < self.max_exclusive + self.spares {
            return Choice::Create(Slot::Exclusive);
        }
        let mut draws = fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ u64::from(ep));
        let drawn = draws.usize(..self.shared.len().max(1));
        match self.shared.get(drawn) {
            Some(&Some(dci)) => Choice::Use(dci),
            Some(None) if may_create => Choice::Create(Slot::Shared(drawn as u16)),
            _ => {
                let any = self.shared.iter().flatten().next();
                any.map_or(Choice::Wait, |&dci| Choice::Use(dci))
            }
        }
    }

    pub(crate) fn add(&mut self, slot: Slot, dci: u16) {
        match slot {
            Slot::Exclusive => self.exclusive += 1,
            Slot::Shared(slot) => self.shared[usize::from(slot)] = Some(dci),
        }
    }

    /// Forgets a DCI that is not idle.
    pub(crate) fn remove(&mut self, slot: Slot) {
        match slot {
            Slot::Exclusive => self.exclusive -= 1,
            Slot::Shared(slot) => self.shared[usize::from(slot)] = None,
        }
    }

    pub(crate) fn allow_spares(&mut self, spares: usize) {
        self.spares = spares;
    }

    /// Whether to make do with the DCIs that exist, if any do.
    pub(crate) fn cap(&mut self, capped: bool) {
        self.capped = capped;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[derive(Default)]
    struct Dcis {
        created: u16,
        slots: Vec<(u16, Slot)>,
        idle: Vec<u16>,
    }

    /// Chooses, and creates a DCI for that if the adapter `allows` it.
    fn start(pool: &mut DciPool, dcis: &mut Dcis, ep: u32, allows: bool) -> Choice {
        match pool.choose(dcis.idle.last().copied(), ep) {
            Choice::Create(slot) if allows => {
                dcis.created += 1;
                pool.add(slot, dcis.created);
                dcis.slots.push((dcis.created, slot));
                dcis.idle
                    .extend((slot == Slot::Exclusive).then_some(dcis.created));
            }
            Choice::Create(_) => pool.cap(true),
            _ => {}
        }
        pool.choose(dcis.idle.last().copied(), ep)
    }

    #[test]
    fn draws_repeat_with_the_seed_and_reach_every_slot() {
        let draws = |seed| {
            let (mut pool, mut dcis) = (DciPool::new(DciPolicy::Rand, 4, seed), Dcis::default());
            let mut draw = |ep| start(&mut pool, &mut dcis, ep, true);
            let first: Vec<_> = (0..64).map(&mut draw).collect();
            assert!((0..64).map(draw).eq(first.iter().copied()));
            first
        };
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
        assert!((1..=4).all(|dci| draws(1).contains(&Choice::Use(dci))));
    }

    proptest! {
        #[test]
        fn it_matches_a_list_of_dcis(
            policy in prop::sample::select(DciPolicy::ALL),
            limit in 1..5usize,
            steps in prop::collection::vec((0..8u8, any::<prop::sample::Index>()), 0..200),
        ) {
            let mut pool = DciPool::new(policy, limit, 7);
            let (max_exclusive, max_shared) = match policy.name() {
                "rand" => (0, limit),
                "hw_dcs" => (0, 1),
                name => (limit, usize::from(name == "dcs_hybrid")),
            };
            let (mut dcis, mut lent, mut capped) = (Dcis::default(), Vec::new(), false);
            for (step, which) in steps {
                match step {
                    0..4 => {
                        let ep = which.index(64) as u32;
                        capped |= step == 0 && matches!(pool.choose(dcis.idle.last().copied(), ep), Choice::Create(_));
                        let choice = start(&mut pool, &mut dcis, ep, step != 0);
                        let slots = &dcis.slots;
                        let exclusive = slots.iter().filter(|(_, slot)| *slot == Slot::Exclusive).count();
                        prop_assert!(exclusive <= max_exclusive && slots.len() - exclusive <= max_shared);
                        let is_full = exclusive == max_exclusive || capped;
                        match choice {
                            Choice::Use(dci) if slots.contains(&(dci, Slot::Exclusive)) => {
                                prop_assert!(!lent.contains(&dci));
                                prop_assert_eq!(dcis.idle.pop(), Some(dci));
                                lent.push(dci);
                            }
                            Choice::Use(dci) => {
                                prop_assert!(slots.iter().any(|slot| slot.0 == dci));
                                prop_assert!(is_full && lent.len() == exclusive);
                            }
                            Choice::Create(_) => prop_assert!(step == 0 && slots.is_empty()),
                            Choice::Wait => {
                                prop_assert!(is_full && lent.len() == slots.len() && !slots.is_empty());
                                prop_assert!(capped || max_shared == 0);
                            }
                        }
                    }
                    4 | 5 if !lent.is_empty() => dcis.idle.push(lent.remove(which.index(lent.len()))),
                    6 if !dcis.slots.is_empty() => {
                        let (dci, slot) = *which.get(&dcis.slots);
                        if slot != Slot::Exclusive || lent.contains(&dci) {
                            pool.remove(slot);
                            dcis.slots.retain(|slot| slot.0 != dci);
                            lent.retain(|&other| other != dci);
                        }
                    }
                    _ => {
                        pool.cap(false);
                        capped = false;
                    }
                }
                prop_assert_eq!((pool.created(), pool.limit()), (dcis.slots.len(), max_exclusive + max_shared));
            }
        }
    }
}
