//! A `tracing` subscriber that panics, as `println!` does on a closed pipe.
//!
//! The process has one subscriber, but what it does is set for each thread, so a seed does not
//! depend on those that run beside it.

use std::cell::Cell;
use std::fmt;
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};

/// The payload of the subscriber's panics. None may come out of the library.
pub struct SubscriberPanic;

thread_local! {
    static PANIC_INTERVAL: Cell<Option<u64>> = const { Cell::new(None) };
    static VERBOSE: Cell<bool> = const { Cell::new(false) };
    static EVENTS: Cell<u64> = const { Cell::new(0) };
}

/// While this lives, the subscriber acts on its thread.
pub struct Subscription(());

impl Subscription {
    /// Panics in one event of each `panic_interval`, and prints all if `verbose`.
    pub fn start(panic_interval: Option<u64>, verbose: bool) -> Subscription {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| tracing::subscriber::set_global_default(Subscriber).unwrap());
        PANIC_INTERVAL.set(panic_interval);
        VERBOSE.set(verbose);
        EVENTS.set(0);
        Subscription(())
    }

    pub fn panics(&self) -> u64 {
        PANIC_INTERVAL.get().map_or(0, |each| EVENTS.get() / each)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        PANIC_INTERVAL.set(None);
        VERBOSE.set(false);
    }
}

struct Subscriber;

impl tracing::Subscriber for Subscriber {
    fn event(&self, event: &tracing::Event<'_>) {
        if VERBOSE.get() {
            print!("    {}:", event.metadata().target());
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| print!(" {field}={value:?}"));
            println!();
        }
        EVENTS.set(EVENTS.get() + 1);
        let is_due = |each| EVENTS.get().is_multiple_of(each);
        // A second panic during a failed check would abort the whole run.
        if PANIC_INTERVAL.get().is_some_and(is_due) && !std::thread::panicking() {
            std::panic::resume_unwind(Box::new(SubscriberPanic));
        }
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
