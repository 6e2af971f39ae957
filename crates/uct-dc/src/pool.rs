//! Which DCI an endpoint with nothing in flight gets. DCIs are known by their index.

use crate::DciPolicy;

/// The place of a DCI in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Seat {
    /// It is lent to one endpoint at a time.
    Exclusive,
    /// It is this one of those that endpoints share.
    Shared(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Use(u16),
    /// Create a DCI, [`add`](Pool::add) it or [`cap`](Pool::cap) the pool, and choose again.
    Create(Seat),
    Wait,
}

#[derive(Debug)]
pub(crate) struct Pool {
    exclusive: usize,
    max_exclusive: usize,
    shared: Vec<Option<u16>>,
    seed: u64,
    /// The adapter refused a DCI lately.
    capped: bool,
}

impl Pool {
    pub(crate) fn new(policy: DciPolicy, dcis: usize, seed: u64) -> Pool {
        let (max_exclusive, shared) = match policy {
            DciPolicy::Dcs | DciPolicy::DcsQuota => (dcis, 0),
            DciPolicy::Rand => (0, dcis),
            DciPolicy::HwDcs => (0, 1),
            DciPolicy::DcsHybrid => (dcis, 1),
        };
        Pool {
            exclusive: 0,
            max_exclusive,
            shared: vec![None; shared],
            seed,
            capped: false,
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.max_exclusive + self.shared.len()
    }

    pub(crate) fn created(&self) -> usize {
        self.exclusive + self.shared.iter().flatten().count()
    }

    /// `idle` is an exclusive DCI of the pool that nobody holds. An endpoint, which `ep` stands for,
    /// always draws the same shared seat, so that a dead peer reaches only those who sit with it.
    pub(crate) fn choose(&self, idle: Option<u16>, ep: u32) -> Choice {
        if let Some(dci) = idle {
            return Choice::Use(dci);
        }
        let may_create = !self.capped || self.created() == 0;
        if may_create && self.exclusive < self.max_exclusive {
            return Choice::Create(Seat::Exclusive);
        }
        let mut draws = fastrand::Rng::with_seed(self.seed.rotate_left(32) ^ u64::from(ep));
        let drawn = draws.usize(..self.shared.len().max(1));
        match self.shared.get(drawn) {
            Some(&Some(dci)) => Choice::Use(dci),
            Some(None) if may_create => Choice::Create(Seat::Shared(drawn as u16)),
            _ => {
                let any = self.shared.iter().flatten().next();
                any.map_or(Choice::Wait, |&dci| Choice::Use(dci))
            }
        }
    }

    pub(crate) fn add(&mut self, seat: Seat, dci: u16) {
        match seat {
            Seat::Exclusive => self.exclusive += 1,
            Seat::Shared(seat) => self.shared[usize::from(seat)] = Some(dci),
        }
    }

    /// Forgets a DCI that is not idle.
    pub(crate) fn remove(&mut self, seat: Seat) {
        match seat {
            Seat::Exclusive => self.exclusive -= 1,
            Seat::Shared(seat) => self.shared[usize::from(seat)] = None,
        }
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
        seats: Vec<(u16, Seat)>,
        idle: Vec<u16>,
    }

    /// Chooses, and creates a DCI for that if the adapter `allows` it.
    fn start(pool: &mut Pool, dcis: &mut Dcis, ep: u32, allows: bool) -> Choice {
        match pool.choose(dcis.idle.last().copied(), ep) {
            Choice::Create(seat) if allows => {
                dcis.created += 1;
                pool.add(seat, dcis.created);
                dcis.seats.push((dcis.created, seat));
                dcis.idle
                    .extend((seat == Seat::Exclusive).then_some(dcis.created));
            }
            Choice::Create(_) => pool.cap(true),
            _ => {}
        }
        pool.choose(dcis.idle.last().copied(), ep)
    }

    #[test]
    fn draws_repeat_with_the_seed_and_reach_every_seat() {
        let draws = |seed| {
            let (mut pool, mut dcis) = (Pool::new(DciPolicy::Rand, 4, seed), Dcis::default());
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
            let mut pool = Pool::new(policy, limit, 7);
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
                        let seats = &dcis.seats;
                        let exclusive = seats.iter().filter(|(_, seat)| *seat == Seat::Exclusive).count();
                        prop_assert!(exclusive <= max_exclusive && seats.len() - exclusive <= max_shared);
                        let is_full = exclusive == max_exclusive || capped;
                        match choice {
                            Choice::Use(dci) if seats.contains(&(dci, Seat::Exclusive)) => {
                                prop_assert!(!lent.contains(&dci));
                                prop_assert_eq!(dcis.idle.pop(), Some(dci));
                                lent.push(dci);
                            }
                            Choice::Use(dci) => {
                                prop_assert!(seats.iter().any(|seat| seat.0 == dci));
                                prop_assert!(is_full && lent.len() == exclusive);
                            }
                            Choice::Create(_) => prop_assert!(step == 0 && seats.is_empty()),
                            Choice::Wait => {
                                prop_assert!(is_full && lent.len() == seats.len() && !seats.is_empty());
                                prop_assert!(capped || max_shared == 0);
                            }
                        }
                    }
                    4 | 5 if !lent.is_empty() => dcis.idle.push(lent.remove(which.index(lent.len()))),
                    6 if !dcis.seats.is_empty() => {
                        let (dci, seat) = *which.get(&dcis.seats);
                        if seat != Seat::Exclusive || lent.contains(&dci) {
                            pool.remove(seat);
                            dcis.seats.retain(|seat| seat.0 != dci);
                            lent.retain(|&other| other != dci);
                        }
                    }
                    _ => {
                        pool.cap(false);
                        capped = false;
                    }
                }
                prop_assert_eq!((pool.created(), pool.limit()), (dcis.seats.len(), max_exclusive + max_shared));
            }
        }
    }
}
