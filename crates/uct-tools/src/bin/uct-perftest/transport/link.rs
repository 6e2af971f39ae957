//! Driving an interface while waiting.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use uct::{AnyIface, Error, Iface, Sender};

use super::traffic::{FLUSH, Traffic};
use crate::control::Control;

/// Empty polls between checks of the clock and the control connection, which cost a system call.
const SPINS_PER_CHECK: u32 = 1 << 16;
const YIELDS_PER_CHECK: u32 = 1 << 8;

pub struct Link {
    pub iface: AnyIface,
    pub traffic: Traffic,
    /// An emulated adapter is a thread, which may need this core.
    yields: bool,
    timeout: Duration,
}

/// One wait for something that the other end or the adapter owes.
#[derive(Default)]
pub struct Wait {
    empty_polls: u32,
    since: Option<Instant>,
}

impl Link {
    pub fn new(iface: AnyIface, traffic: Traffic, timeout: Duration) -> Link {
        Link {
            yields: iface.capabilities().emulated,
            iface,
            traffic,
            timeout,
        }
    }

    /// Returns whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        let events = self.iface.progress(&mut self.traffic);
        self.traffic.check().map(|()| events > 0)
    }

    /// Polls once, and fails if the other end has left or `wait` has outlasted the timeout.
    #[inline]
    pub fn idle(&mut self, wait: &mut Wait, control: &mut Control) -> Result<()> {
        if self.poll()? {
            return Ok(());
        }
        wait.empty_polls += 1;
        if self.yields {
            std::thread::yield_now();
        }
        if wait.empty_polls
            == if self.yields {
                YIELDS_PER_CHECK
            } else {
                SPINS_PER_CHECK
            }
        {
            wait.empty_polls = 0;
            control.check_peer()?;
            ensure!(
                wait.since.get_or_insert_with(Instant::now).elapsed() < self.timeout,
                "the test has stood still for {:?}; check the other end and the fabric, or raise \
                 --timeout. The interface's state: {:?}",
                self.timeout,
                self.iface.snapshot()
            );
        }
        Ok(())
    }

    #[inline]
    pub fn until(
        &mut self,
        control: &mut Control,
        mut done: impl FnMut(&mut Link) -> Result<bool>,
    ) -> Result<()> {
        let mut wait = Wait::default();
        while !done(self)? {
            self.idle(&mut wait, control)?;
        }
        Ok(())
    }

    /// Posts one operation, waiting for resources if need be.
    #[inline]
    pub fn send(&mut self, control: &mut Control, sequence: u8) -> Result<()> {
        self.until(control, |link| link.traffic.post(&mut link.iface, sequence))
    }

    /// Waits until the other end's adapter has everything that was posted.
    pub fn flush(&mut self, control: &mut Control) -> Result<()> {
        self.until(control, |link| match link.iface.flush_all(FLUSH) {
            Err(Error::NoResource) => Ok(false),
            accepted => Ok(accepted.map(|()| true)?),
        })?;
        self.traffic.count_flush();
        self.until(control, |link| Ok(link.traffic.in_flight() == 0))
    }

    /// Waits for the other end, which may be running a whole test, and serves it meanwhile.
    pub fn barrier(&mut self, control: &mut Control) -> Result<()> {
        control.enter_barrier()?;
        let mut empty_polls = 0_u32;
        while !control.passed_barrier(self.yields && empty_polls > YIELDS_PER_CHECK)? {
            empty_polls = if self.poll()? {
                0
            } else {
                empty_polls.saturating_add(1)
            };
            if self.yields && empty_polls > 0 {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}
