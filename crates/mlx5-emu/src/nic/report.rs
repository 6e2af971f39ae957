//! Where an adapter's counters, events, violations and trace go.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::trace::{Record, Tracer};
use crate::{Event, Stats, Violation};

/// Violations kept until they are taken. Later ones are only counted.
const MAX_VIOLATIONS: usize = 1024;
/// Events kept until they are taken, as in a full event queue.
const MAX_EVENTS: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Report {
    pub stats: Stats,
    pub events: VecDeque<Event>,
    pub violations: Vec<Violation>,
    /// The QPs whose CQE a failed CQ has refused, and which have yet to fail for it.
    pub lost_cqes: Vec<u32>,
    pub tracer: Option<Tracer>,
}

impl Report {
    #[inline]
    pub fn trace(&mut self, record: impl FnOnce() -> Record) {
        if let Some(tracer) = &mut self.tracer {
            tracer(record());
        }
    }

    pub fn raise(&mut self, event: Event) {
        self.trace(|| Record::Event(event));
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(event);
        }
    }

    #[cold]
    pub fn violation(&mut self, violation: Violation) {
        self.stats.violations += 1;
        self.trace(|| Record::Violation(violation.clone()));
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(violation);
        }
    }
}
