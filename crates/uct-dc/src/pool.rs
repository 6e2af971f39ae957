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
    /// The last was used last, so its ring is likeliest to be in the cache.
    idle: Vec<u16>,
    exclusive: usize,
    max_exclusive: usize,
    shared: Vec<Option<u16>>,
    /// The shared seat that is next. Drawn ahead, so that choosing changes nothing.
    drawn: usize,
    draws: fastrand::Rng,
    /// The adapter refused a DCI lately.
    capped: bool,
    /// An endpoint found no DCI since one last came back.
    missed: bool,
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
            idle: Vec::with_capacity(max_exclusive),
            exclusive: 0,
            max_exclusive,
            shared: vec![None; shared],
            drawn: 0,
            draws: fastrand::Rng::with_seed(seed),
            capped: false,
            missed: false,
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.max_exclusive + self.shared.len()
    }

    pub(crate) fn created(&self) -> usize {
        self.exclusive + self.shared.iter().flatten().count()
    }

    pub(crate) fn choose(&self) -> Choice {
        if let Some(dci) = self.next_idle() {
            return Choice::Use(dci);
        }
        let may_create = !self.capped || self.created() == 0;
        if may_create && self.exclusive < self.max_exclusive {
            return Choice::Create(Seat::Exclusive);
        }
        match self.shared.get(self.drawn) {
            Some(&Some(dci)) => Choice::Use(dci),
            Some(None) if may_create => Choice::Create(Seat::Shared(self.drawn as u16)),
            _ => {
                let any = self.shared.iter().flatten().next();
                any.map_or(Choice::Wait, |&dci| Choice::Use(dci))
            }
        }
    }

    #[inline(always)]
    pub(crate) fn next_idle(&self) -> Option<u16> {
        self.idle.last().copied()
    }

    /// Lends [`Pool::next_idle`].
    #[inline(always)]
    pub(crate) fn lend(&mut self) -> Option<u16> {
        self.idle.pop()
    }

    #[inline(always)]
    pub(crate) fn take_back(&mut self, dci: u16) {
        self.missed = false;
        self.idle.push(dci);
    }

    /// An endpoint has started on a shared DCI.
    pub(crate) fn draw(&mut self) {
        self.drawn = self.draws.usize(..self.shared.len().max(1));
    }

    pub(crate) fn add(&mut self, seat: Seat, dci: u16) {
        match seat {
            Seat::Exclusive => {
                self.exclusive += 1;
                self.take_back(dci);
            }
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

    pub(crate) fn note_miss(&mut self) {
        self.missed = true;
    }

    /// Whether endpoints that are over their quota should make way, when `waiting` are in line.
    pub(crate) fn is_contended(&self, waiting: bool) -> bool {
        (waiting || self.missed) && self.choose() == Choice::Wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Chooses, creating DCIs numbered from `next` while the adapter `allows` it.
    fn start(
        pool: &mut Pool,
        next: &mut u16,
        allows: bool,
        seats: &mut Vec<(u16, Seat)>,
    ) -> Choice {
        match pool.choose() {
            Choice::Create(seat) if allows => {
                *next += 1;
                pool.add(seat, *next);
                seats.push((*next, seat));
            }
            Choice::Create(_) => pool.cap(true),
            _ => {}
        }
        pool.choose()
    }

    #[test]
    fn draws_repeat_with_the_seed_and_reach_every_seat() {
        let draws = |seed| {
            let (mut pool, mut next) = (Pool::new(DciPolicy::Rand, 4, seed), 0);
            let mut draw = || {
                pool.draw();
                start(&mut pool, &mut next, true, &mut Vec::new())
            };
            (0..64).map(|_| draw()).collect::<Vec<_>>()
        };
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
        assert!((1..=4).all(|dci| draws(1).contains(&Choice::Use(dci))));
    }

    #[test]
    fn holders_make_way_only_while_somebody_lacks_a_dci() {
        let mut pool = Pool::new(DciPolicy::DcsQuota, 1, 0);
        pool.add(Seat::Exclusive, 5);
        assert!(!pool.is_contended(true));
        assert_eq!(pool.lend(), Some(5));
        assert!(pool.is_contended(true) && !pool.is_contended(false));
        pool.note_miss();
        assert!(pool.is_contended(false));
        pool.take_back(5);
        assert!(pool.lend().is_some() && !pool.is_contended(false));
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
            let (mut seats, mut lent, mut next, mut capped) = (Vec::new(), Vec::new(), 0, false);
            for (step, which) in steps {
                match step {
                    0..4 => {
                        capped |= step == 0 && matches!(pool.choose(), Choice::Create(_));
                        let choice = start(&mut pool, &mut next, step != 0, &mut seats);
                        let exclusive = seats.iter().filter(|(_, seat)| *seat == Seat::Exclusive).count();
                        prop_assert!(exclusive <= max_exclusive && seats.len() - exclusive <= max_shared);
                        let is_full = exclusive == max_exclusive || capped;
                        match choice {
                            Choice::Use(dci) if seats.contains(&(dci, Seat::Exclusive)) => {
                                prop_assert!(!lent.contains(&dci));
                                prop_assert_eq!(pool.lend(), Some(dci));
                                lent.push(dci);
                            }
                            Choice::Use(dci) => {
                                prop_assert!(seats.iter().any(|seat| seat.0 == dci));
                                prop_assert!(is_full && lent.len() == exclusive);
                                pool.draw();
                            }
                            Choice::Create(_) => prop_assert!(step == 0 && seats.is_empty()),
                            Choice::Wait => {
                                prop_assert!(is_full && lent.len() == seats.len() && !seats.is_empty());
                                prop_assert!(capped || max_shared == 0);
                            }
                        }
                    }
                    4 | 5 if !lent.is_empty() => pool.take_back(lent.remove(which.index(lent.len()))),
                    6 if !seats.is_empty() => {
                        let (dci, seat) = *which.get(&seats);
                        if seat != Seat::Exclusive || lent.contains(&dci) {
                            pool.remove(seat);
                            seats.retain(|seat| seat.0 != dci);
                            lent.retain(|&other| other != dci);
                        }
                    }
                    _ => {
                        pool.cap(false);
                        capped = false;
                    }
                }
                prop_assert_eq!((pool.created(), pool.limit()), (seats.len(), max_exclusive + max_shared));
            }
        }
    }
}
