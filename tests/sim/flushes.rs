//! What `flush_all` promises.
//!
//! A flush covers what its interface had accepted, and what the waiters of that moment go on to
//! post. It ends after all of those. An operation with a token reports its own loss, and `on_error`
//! or `cancel` reports that of the others. If the endpoint was closed first, the flush has to:
//!
//! ```text
//! Ok   every covered operation without a token has arrived, or its loss is known
//! Err  a closed endpoint may have lost one, and from then on that loss is known
//! ```

use std::collections::{BTreeMap, BTreeSet};

use crate::stream::{Life, Mark, Stream};

/// How far a flush covers one stream.
struct Cover {
    /// All that must have ended.
    ended: Mark,
    /// All that must have arrived, unless an earlier flush has reported a loss there.
    arrived: Option<Mark>,
}

pub struct Flush {
    streams: BTreeMap<usize, Cover>,
    /// The token of the last waiter before it.
    last_waiter: u64,
    /// [`Flushes::losses`] when it was asked for.
    earlier_losses: usize,
}

/// The flushes of one life.
#[derive(Default)]
pub struct Flushes {
    running: BTreeMap<u64, Flush>,
    /// The streams that a failed flush may have meant.
    suspects: BTreeSet<usize>,
    /// The fewest losses that account for the failed flushes so far.
    losses: usize,
}

impl Flushes {
    /// A flush of all that `life` has sent so far.
    pub fn cover(&self, life: Life, streams: &[Stream], last_waiter: u64) -> Flush {
        let own = streams.iter().enumerate().filter(|(_, it)| it.from == life);
        let covers = own.map(|(index, stream)| {
            let (ended, tokenless) = stream.marks();
            let arrived = (!self.suspects.contains(&index)).then_some(tokenless);
            (index, Cover { ended, arrived })
        });
        Flush {
            streams: covers.collect(),
            last_waiter,
            earlier_losses: self.losses,
        }
    }

    pub fn accept(&mut self, token: u64, flush: Flush) {
        self.running.insert(token, flush);
    }

    pub fn is_running(&self, token: u64) -> bool {
        self.running.contains_key(&token)
    }

    /// A waiter has just posted its operation.
    pub fn extend(&mut self, waiter: u64, index: usize, stream: &Stream) {
        let behind_it = |flush: &&mut Flush| flush.last_waiter >= waiter;
        for flush in self.running.values_mut().filter(behind_it) {
            let (ended, tokenless) = stream.marks();
            let arrived = Some(tokenless);
            flush.streams.insert(index, Cover { ended, arrived });
        }
    }

    pub fn end(&mut self, token: u64, streams: &[Stream]) -> Flush {
        let flush = self.running.remove(&token).unwrap();
        for (&index, cover) in &flush.streams {
            let stream = &streams[index];
            let oldest = stream.waiters.front();
            assert!(
                oldest.is_none_or(|(waiter, _)| *waiter > flush.last_waiter),
                "{}: flush {token} of its interface ended before an earlier waiter",
                stream.ep
            );
            assert!(
                !stream.is_running_before(cover.ended),
                "{}: flush {token} of its interface ended before an earlier operation",
                stream.ep
            );
        }
        flush
    }

    /// `flush` has failed, and one of `suspects` must be why.
    pub fn blame(&mut self, flush: &Flush, suspects: impl Iterator<Item = usize>) {
        self.suspects.extend(suspects);
        self.losses = self.losses.max(flush.earlier_losses + 1);
        assert!(
            self.losses <= self.suspects.len(),
            "a flush of the interface failed, with no loss that was still to be reported"
        );
    }
}

impl Flush {
    /// It has succeeded, for all streams but those in `except`.
    pub fn confirm(&self, streams: &mut [Stream], except: &[usize]) {
        for (index, cover) in &self.streams {
            let stream = &mut streams[*index];
            let is_promised = !stream.is_loss_known() && !except.contains(index);
            if let Some(mark) = cover.arrived.filter(|_| is_promised) {
                stream.confirm(mark);
            }
        }
    }
}
