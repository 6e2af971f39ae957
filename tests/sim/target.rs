//! The memory that a stream's puts, gets and atomics go to, and the bytes that it should have.

use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use uct::{Access, Domain, Registration, Remote, SetupError};
use uct_tests::{Form, Op};

/// A target has slots for puts, gets and atomics, and then a word that only counts adds.
pub const SLOT: usize = 2040;
pub const SLOTS: usize = 2;
pub const COUNTER: usize = SLOT * SLOTS;
const LEN: usize = COUNTER + 8;

type Words = Rc<[AtomicU64]>;

/// The memory of a host. Each process there uses it in the same order, so after a reboot the
/// address and the key that an old endpoint has are valid again, for another stream's target.
#[derive(Default)]
pub struct HostMemory {
    blocks: Vec<Words>,
    used: usize,
    /// Registered for streams to come. If a connection fails, its targets stay here, since the
    /// adapter may be refusing to deregister.
    prepared: Vec<Target>,
}

impl HostMemory {
    /// Registers another target.
    pub fn prepare(&mut self, domain: &Domain) -> Result<(), SetupError> {
        if self.used == self.blocks.len() {
            self.blocks
                .push((0..LEN / 8).map(|_| AtomicU64::new(0)).collect());
        }
        let words = self.blocks[self.used].clone();
        words.iter().for_each(|word| word.store(0, Relaxed));
        // SAFETY: the words are atomics on the heap, and are dropped after the registration.
        let registration =
            unsafe { domain.register(words.as_ptr().cast_mut().cast(), LEN, Access::REMOTE) }?;
        self.used += 1;
        self.prepared.push(Target {
            remote: registration.remote(),
            read_unfenced: [false; SLOTS],
            memory: Some((registration, words)),
            expected: vec![0; LEN],
        });
        Ok(())
    }

    pub fn take(&mut self) -> Target {
        self.prepared.pop().unwrap()
    }

    /// Starts over for the next process. Every target that was taken must have been released.
    pub fn reuse(&mut self) {
        self.prepared.clear();
        self.used = 0;
    }
}

/// Memory of a stream's receiver that no other stream may touch.
pub struct Target {
    pub remote: Remote,
    /// Slots that a get has read since the last fence.
    pub read_unfenced: [bool; SLOTS],
    /// `None` once the receiver has exited.
    memory: Option<(Registration, Words)>,
    /// What it holds when all that was accepted has run.
    expected: Vec<u8>,
}

impl Target {
    /// Where `op` goes, unless that is outside.
    pub fn offset(&self, op: &Op) -> Option<usize> {
        let offset = op.target?.addr().wrapping_sub(self.remote.addr()) as usize;
        (offset <= COUNTER).then_some(offset)
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(*self.expected[offset..].first_chunk().unwrap())
    }

    /// Applies `op` to the expected bytes. Returns what it finds there, and whether it writes.
    pub fn apply(&mut self, op: &Op, offset: usize) -> (Vec<u8>, bool) {
        let range = offset..offset + op.len;
        let finds = self.expected[range.clone()].to_vec();
        let new = match op.form {
            Form::Add | Form::FetchAdd => self
                .word(offset)
                .wrapping_add(op.number)
                .to_ne_bytes()
                .into(),
            Form::CompareSwap if self.word(offset) == op.compare => op.number.to_ne_bytes().into(),
            Form::CompareSwap => return (finds, false),
            form if Form::PUTS.contains(&form) => op.payload(),
            _ => {
                self.read_unfenced[offset / SLOT] = true;
                return (finds, false);
            }
        };
        self.expected[range].copy_from_slice(&new);
        (finds, true)
    }

    /// The adds that have run, unless the receiver has exited.
    pub fn adds(&self) -> Option<u64> {
        let (_, words) = self.memory.as_ref()?;
        Some(words[COUNTER / 8].load(Relaxed))
    }

    /// Whether the receiver is there, and has other bytes in `slot` than it should.
    pub fn differs(&self, slot: usize) -> bool {
        self.memory.as_ref().is_some_and(|(_, words)| {
            let (expected, _) = self.expected[slot * SLOT..][..SLOT].as_chunks();
            let mut pairs = words[slot * SLOT / 8..].iter().zip(expected);
            pairs.any(|(word, expected)| word.load(Relaxed).to_ne_bytes() != *expected)
        })
    }

    pub fn release(&mut self) {
        self.memory = None;
    }
}
