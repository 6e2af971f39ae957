//! Every operation as a value, so that one test can try them all.

use uct::{AmId, Atomic, Capabilities, Limit, Remote};

use crate::Needs;

/// A method of [`Ep`](uct::Ep), or one way to call it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Form {
    AmShort,
    AmShortIov,
    AmBcopy,
    AmZcopy,
    AmShared,
    AmRaw,
    PutShort,
    PutBcopy,
    PutZcopy,
    PutShared,
    PutRaw,
    GetBcopy,
    GetZcopy,
    GetRaw,
    Add,
    FetchAdd,
    CompareSwap,
    Check,
    Flush,
    FlushRemote,
    Cancel,
    /// [`Sender::flush_all`](uct::Sender::flush_all), which has no endpoint.
    FlushAll,
}

use Form::*;

impl Form {
    /// The active messages.
    pub const AMS: [Form; 6] = [AmShort, AmShortIov, AmBcopy, AmZcopy, AmShared, AmRaw];
    /// The puts.
    pub const PUTS: [Form; 5] = [PutShort, PutBcopy, PutZcopy, PutShared, PutRaw];
    /// The gets.
    pub const GETS: [Form; 3] = [GetBcopy, GetZcopy, GetRaw];
    /// The atomics.
    pub const ATOMICS: [Form; 3] = [Add, FetchAdd, CompareSwap];

    /// All that carry data.
    pub fn transfers() -> impl Iterator<Item = Form> {
        let groups = [&Form::AMS[..], &Form::PUTS, &Form::GETS, &Form::ATOMICS];
        groups.concat().into_iter()
    }

    /// An operation on `len` bytes.
    pub fn of(self, len: usize) -> Op {
        Op {
            form: self,
            len,
            number: 0,
            compare: 0,
            atomic: None,
            target: None,
        }
    }

    /// What an interface must offer for it.
    pub fn needs(self) -> Needs {
        match self {
            PutShort => Needs::PUT_SHORT,
            PutBcopy | PutZcopy | PutShared | PutRaw => Needs::PUT,
            GetBcopy | GetZcopy | GetRaw => Needs::GET,
            Add | FetchAdd | CompareSwap => Needs::ATOMICS,
            FlushRemote => Needs::INDIRECT_KEYS,
            Check => Needs::CHECK,
            _ => Needs::empty(),
        }
    }

    /// Whether it takes a token, and so completes.
    pub fn completes(self) -> bool {
        !matches!(
            self,
            AmShort | AmShortIov | AmBcopy | PutShort | PutBcopy | Add
        )
    }

    /// The limit on its length, and that limit's value; `None` if it has no length.
    pub fn limit(self, offered: &Capabilities) -> Option<(Limit, usize)> {
        Some(match self {
            AmShort | AmShortIov => (Limit::AmShort, offered.max_am_short),
            AmBcopy => (Limit::AmBcopy, offered.max_am_bcopy),
            AmZcopy | AmShared | AmRaw => (Limit::AmZcopy, offered.max_am_zcopy),
            PutShort => (Limit::PutShort, offered.max_put_short),
            PutBcopy => (Limit::PutBcopy, offered.max_put_bcopy),
            PutZcopy | PutShared | PutRaw => (Limit::PutZcopy, offered.max_put_zcopy),
            GetBcopy => (Limit::GetBcopy, offered.max_get_bcopy),
            GetZcopy | GetRaw => (Limit::GetZcopy, offered.max_get_zcopy),
            _ => return None,
        })
    }

    /// Its name as part of a test's: `am_short`, for one.
    pub fn name(self) -> String {
        let mut name = String::new();
        for letter in format!("{self:?}").chars() {
            if letter.is_uppercase() && !name.is_empty() {
                name.push('_');
            }
            name.push(letter.to_ascii_lowercase());
        }
        name
    }
}

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    /// Which.
    pub form: Form,
    /// The bytes that it moves.
    pub len: usize,
    /// Decides the bytes and the id of what it sends; the operand of an atomic.
    pub number: u64,
    /// What a compare-swap expects.
    pub compare: u64,
    /// What [`Form::Add`] and [`Form::FetchAdd`] post in place of an add.
    pub atomic: Option<Atomic>,
    /// Where in the peer's memory.
    pub target: Option<Remote>,
}

impl Op {
    /// A short active message that carries `number`.
    pub fn am(number: u64) -> Op {
        AmShort.of(8).numbered(number)
    }

    /// Sets [`Op::number`].
    pub fn numbered(self, number: u64) -> Op {
        Op { number, ..self }
    }

    /// Sets [`Op::compare`].
    pub fn comparing(self, compare: u64) -> Op {
        Op { compare, ..self }
    }

    /// Sets [`Op::atomic`].
    pub fn applying(self, atomic: Atomic) -> Op {
        let atomic = Some(atomic);
        Op { atomic, ..self }
    }

    /// Sets [`Op::target`].
    pub fn at(self, target: Remote) -> Op {
        let target = Some(target);
        Op { target, ..self }
    }

    /// The bytes that it sends.
    pub fn payload(&self) -> Vec<u8> {
        pattern(self.number, self.len)
    }

    /// The id of an active message.
    pub fn id(&self) -> AmId {
        AmId::from_low_bits(self.number as u8)
    }
}

impl From<Form> for Op {
    fn from(form: Form) -> Op {
        form.of(8)
    }
}

/// The first `len` bytes of a string that starts with `number` and then looks random.
pub fn pattern(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.max(8)];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    fastrand::Rng::with_seed(number).fill(&mut bytes[8..]);
    bytes.truncate(len);
    bytes
}

/// The number of a [`pattern`] of eight bytes or more.
///
/// # Panics
/// If `bytes` are no such pattern.
#[track_caller]
pub fn number_of(bytes: &[u8]) -> u64 {
    let number = u64::from_le_bytes(*bytes.first_chunk().expect("too short to have a number"));
    let len = bytes.len();
    assert!(
        bytes == pattern(number, len),
        "the {len} bytes numbered {number:#x} are corrupt"
    );
    number
}
