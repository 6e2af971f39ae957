//! Watching and disturbing one adapter of a fabric.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::{Runner, Station};
use crate::error::require;
use crate::trace::Record;
use crate::{Limits, Nic, NicConfig, Path, Port, Result, Stats, Usage, Violation};

/// Unread trace records that are kept. Later ones are lost.
const MAX_TRACE: usize = 1 << 16;

/// One adapter of a [`Fabric`](crate::Fabric), which it keeps alive.
///
/// It offers only what can befall real hardware, so none of it can make a correct program unsound.
#[derive(Clone)]
pub struct NicHandle {
    runner: Arc<Runner>,
    index: usize,
}

impl NicHandle {
    pub(super) fn new(runner: Arc<Runner>, index: usize) -> Self {
        Self { runner, index }
    }

    /// Runs `action` while the fabric stands still.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Station) -> T) -> T {
        let station = &mut self.runner.lock().stations[self.index];
        let result = action(station);
        station.pass_on_events();
        result
    }

    /// [`Port::resolve`] among the fabric's ports.
    pub(crate) fn resolve(&self, path: Path) -> Result<Path> {
        let network = self.runner.lock();
        let ports = network.stations.iter().map(|station| station.nic.port());
        network.stations[self.index].nic.port().resolve(path, ports)
    }

    /// Its place in [`Fabric::nics`](crate::Fabric::nics).
    pub fn index(&self) -> usize {
        self.index
    }

    /// The fabric's time.
    pub fn now(&self) -> Duration {
        self.runner.now()
    }

    /// Its configuration, with any changes since.
    pub fn config(&self) -> NicConfig {
        self.with(|station| station.nic.config().clone())
    }

    /// Its counters.
    pub fn stats(&self) -> Stats {
        self.with(|station| station.nic.stats().clone())
    }

    /// What it holds, for finding leaks.
    pub fn usage(&self) -> Usage {
        self.with(|station| station.nic.usage())
    }

    /// The rules that software has broken since the last call, up to 1,024.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.with(|station| station.nic.take_violations())
    }

    /// Starts a trace of its WQEs, CQEs, transitions and events, which ends any earlier one. Read it
    /// with [`Receiver::try_iter`]; it holds up to 65,536 unread records.
    #[doc(hidden)]
    pub fn trace(&self) -> Receiver<Record> {
        let (sender, receiver) = mpsc::sync_channel(MAX_TRACE);
        let tracer = Box::new(move |record| drop(sender.try_send(record)));
        self.with(|station| station.nic.set_tracer(Some(tracer)));
        receiver
    }

    /// Pulls its cable, or plugs it back in.
    pub fn set_port_up(&self, up: bool) {
        self.with(|station| station.nic.change_port(|port| port.active = up));
    }

    /// Changes its port, as a subnet manager or an administrator does, with the events for that.
    pub fn change_port(&self, change: impl FnOnce(&mut Port)) {
        let mut changed = self.config().port;
        change(&mut changed);
        self.with(|station| station.nic.change_port(|port| *port = changed));
    }

    /// Changes its limits. What already exceeds one stays.
    pub fn change_limits(&self, change: impl FnOnce(&mut Limits)) {
        let mut changed = self.config().limits;
        change(&mut changed);
        self.with(|station| *station.nic.limits_mut() = changed);
    }

    /// Stops it for good without telling its software, as when a host loses power.
    pub fn kill(&self) {
        self.with(|station| station.nic.kill());
    }

    /// Stops it for good with a device-fatal event. Nothing is flushed.
    pub fn fail_fatally(&self) {
        self.with(|station| station.nic.fail_fatally());
    }

    /// Puts a new adapter in its place, with the configuration that `change` makes of this one's.
    /// That also revives a dead one. Nothing may be open on it.
    pub fn replace(&self, change: impl FnOnce(&mut NicConfig)) -> Result<()> {
        let mut changed = self.config();
        change(&mut changed);
        self.with(|station| {
            let unused = station.contexts.is_empty() && station.nic.usage() == Usage::default();
            require(unused, || "the adapter is in use; close it first".into())?;
            station.nic = Nic::new(changed);
            Ok(())
        })
    }

    /// Keeps new CQEs out of the CQs that exist now, or writes those kept.
    pub fn hold_cqes(&self, hold: bool) {
        self.with(|station| station.nic.hold_all_cqes(hold));
    }

    /// Keeps back asynchronous events other than a fatal error, or lets them out.
    pub fn hold_events(&self, hold: bool) {
        self.with(|station| station.nic.hold_events(hold));
    }

    /// Lets this many calls that create or modify something pass, and fails the next one as out of
    /// memory. Returns what was left of the last such count: `None` if its failure has happened.
    pub fn fail_call_after(&self, successes: Option<u32>) -> Option<u32> {
        self.with(|station| station.nic.fail_call_after(successes))
    }

    /// Fails every such call, or stops doing so.
    pub fn fail_calls(&self, fail: bool) {
        self.with(|station| station.nic.refuses_calls = fail)
    }
}

impl fmt::Debug for NicHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NicHandle").field(&self.index).finish()
    }
}
