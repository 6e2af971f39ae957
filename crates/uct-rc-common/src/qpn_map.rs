//! Finding a send queue from the QP number in a CQE.

#![forbid(unsafe_code)]

const LEAF: usize = 1 << 10;
const NONE: u32 = u32::MAX;

/// Maps 24-bit QP numbers to queue indexes in two loads. A process's numbers are close together, so few
/// leaves exist.
#[derive(Default)]
pub struct QpnMap(Vec<Option<Box<[u32; LEAF]>>>);

impl QpnMap {
    /// The queue index of `qpn`. An unknown one may get an index past the end of every table, which
    /// the caller's bounds check then finds.
    #[inline(always)]
    pub fn get(&self, qpn: u32) -> Option<u32> {
        let leaf = self.0.get(qpn as usize / LEAF)?.as_ref()?;
        Some(leaf[qpn as usize % LEAF])
    }

    /// Gives `qpn` a queue index.
    pub fn insert(&mut self, qpn: u32, queue: u32) {
        let index = qpn as usize / LEAF;
        if self.0.len() <= index {
            self.0.resize(index + 1, None);
        }
        self.0[index].get_or_insert_with(|| Box::new([NONE; LEAF]))[qpn as usize % LEAF] = queue;
    }

    /// Forgets `qpn`, and its leaf if that is then empty.
    pub fn remove(&mut self, qpn: u32) {
        self.insert(qpn, NONE);
        self.0[qpn as usize / LEAF].take_if(|leaf| leaf.iter().all(|&queue| queue == NONE));
    }
}
