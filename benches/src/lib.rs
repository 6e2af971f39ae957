//! Two connected interfaces that one thread drives, for the benchmarks.
//!
//! They are on two software NICs, or on the devices that `UCT_DEVICE` names: `mlx5_0:1` for both, or
//! `mlx5_0:1,mlx5_1:1`. UCX's variables apply, so a site's GID index and service level do.

mod events;
mod operation;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use uct::emu::Fabric;
use uct::{
    AnyIface, Capabilities, Device, Environment, Ep, EpId, Error, Iface, Sender, Transport, Window,
};

use events::Events;
pub use operation::Operation;

/// Zero-copy operations in flight in a stream, as in `ucx_perftest`.
const DEPTH: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(30);
const POLLS_PER_CLOCK_READ: u32 = 1 << 10;

/// Where the benchmarks run.
pub struct Site {
    devices: [Device; 2],
    /// The thread that measures also steps this fabric.
    fabric: Option<Fabric>,
    environment: Environment,
}

impl Site {
    /// Opens what `UCT_DEVICE` names, or else the emulator.
    pub fn from_env() -> Result<Site> {
        let environment = Environment::read()?;
        let names = std::env::var("UCT_DEVICE").unwrap_or_default();
        let (devices, fabric) = if names.trim().is_empty() {
            let fabric = Fabric::builder(2).build()?;
            let open = |index: usize| Device::emulated(&fabric.nics()[index]);
            ([open(0)?, open(1)?], Some(fabric))
        } else {
            let (first, second) = names.split_once(',').unwrap_or((&names, &names));
            let open = |name| Device::open(name).context("cannot use UCT_DEVICE");
            ([open(first)?, open(second)?], None)
        };
        Ok(Site {
            devices,
            fabric,
            environment,
        })
    }

    /// `emulated`, or the adapter's name, to keep their results apart.
    pub fn label(&self) -> &str {
        let device = &self.devices[0];
        if device.is_emulated() {
            "emulated"
        } else {
            device.name()
        }
    }

    /// The transports that `UCX_TLS` allows, less DC on an adapter without it.
    pub fn transports(&self) -> Vec<Transport> {
        let has_dc = self.devices.iter().all(|device| device.info().has_dc);
        let mut transports = self.environment.transports().to_vec();
        transports.retain(|transport| has_dc || *transport != Transport::Dc);
        transports
    }
}

/// A sender and its peer.
pub struct Pair<'a> {
    site: &'a Site,
    sender: AnyIface,
    ep: EpId,
    sending: Events,
    peer: AnyIface,
    receiving: Events,
    window: Window,
    message: Vec<u8>,
}

impl<'a> Pair<'a> {
    /// Connects two interfaces, with memory for messages of up to `largest` bytes.
    pub fn connect(site: &'a Site, transport: Transport, largest: usize) -> Result<Pair<'a>> {
        let mut config = site.environment.config().clone();
        config.ud.put = true;
        let open = |device| AnyIface::open(device, transport, &config);
        let (mut sender, mut peer) = (open(&site.devices[0])?, open(&site.devices[1])?);
        let (ep, _) = uct::pair(&mut sender, &mut peer)?;
        let sending = Events {
            buffers: sender.domain().alloc_many(DEPTH, largest)?,
            ..Events::default()
        };
        let window = peer.domain().window(largest)?;
        let (receiving, message) = (Events::default(), vec![0x5a; largest]);
        Ok(Pair {
            site,
            sender,
            ep,
            sending,
            peer,
            receiving,
            window,
            message,
        })
    }

    /// What the transport offers.
    pub fn capabilities(&self) -> &Capabilities {
        self.sender.capabilities()
    }

    /// Times `count` operations, each from its post to its arrival or its result.
    pub fn one_by_one(
        &mut self,
        operation: Operation,
        size: usize,
        count: u64,
    ) -> Result<Duration> {
        self.timed(operation, count, |pair| {
            for sent in 1..=count {
                pair.until(|pair| pair.post(operation, size, 1).map(|posted| posted == 1))?;
                if operation.is_message() {
                    pair.until(|pair| Ok(pair.receiving.messages == sent))?;
                } else if pair.sending.in_flight > 0 {
                    pair.until(|pair| Ok(pair.sending.in_flight == 0))?;
                } else {
                    pair.flush()?;
                }
            }
            Ok(())
        })
    }

    /// Times a stream of `count` operations, with one doorbell for up to `batch` of them.
    pub fn stream(
        &mut self,
        operation: Operation,
        size: usize,
        count: u64,
        batch: u64,
    ) -> Result<Duration> {
        self.timed(operation, count, |pair| {
            let mut left = count;
            while left > 0 {
                pair.until(|pair| {
                    let posted = pair.post(operation, size, left.min(batch))?;
                    left -= posted;
                    Ok(posted > 0)
                })?;
            }
            Ok(())
        })
    }

    /// The time includes the arrival of everything that `run` posts.
    fn timed(
        &mut self,
        operation: Operation,
        count: u64,
        run: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Duration> {
        let messages = if operation.is_message() { count } else { 0 };
        self.receiving.messages = 0;
        let started = Instant::now();
        run(self)?;
        self.flush()?;
        self.until(|pair| Ok(pair.receiving.messages == messages))?;
        let elapsed = started.elapsed();
        let violations = self.site.fabric.as_ref().map(Fabric::take_violations);
        ensure!(
            violations.iter().all(Vec::is_empty),
            "the NIC saw {violations:?}"
        );
        Ok(elapsed)
    }

    /// Returns how many of `most` operations were accepted.
    #[inline]
    fn post(&mut self, operation: Operation, size: usize, most: u64) -> Result<u64> {
        let (message, to) = (&self.message[..size], self.window.remote());
        let mut post = |sender: &mut AnyIface| {
            let mut ep = sender.ep(self.ep)?;
            for posted in 0..most {
                match operation.post(&mut *ep, message, to, &mut self.sending) {
                    Err(Error::NoResource) => return Ok(posted),
                    accepted => accepted?,
                }
            }
            Ok(most)
        };
        if most > 1 {
            self.sender.batch(post)
        } else {
            post(&mut self.sender)
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.until(|pair| match pair.sender.ep(pair.ep)?.flush(0) {
            Err(Error::NoResource) => Ok(false),
            accepted => Ok(accepted.map(|()| true)?),
        })?;
        self.sending.in_flight += 1;
        self.until(|pair| Ok(pair.sending.in_flight == 0))
    }

    #[inline]
    fn until(&mut self, mut done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let (mut polls, mut since) = (0_u32, None);
        while !done(self)? {
            self.poll()?;
            polls = polls.wrapping_add(1);
            if polls % POLLS_PER_CLOCK_READ == 0
                && since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT
            {
                bail!(
                    "nothing happened for {TIMEOUT:?}: {:?}",
                    self.sender.snapshot()
                );
            }
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self) -> Result<()> {
        let events =
            self.peer.progress(&mut self.receiving) + self.sender.progress(&mut self.sending);
        match &self.site.fabric {
            Some(fabric) => drop(fabric.step()),
            // The NIC is a thread, which may need this core.
            None if events == 0 && self.capabilities().emulated => std::thread::yield_now(),
            None => {}
        }
        (self
            .sending
            .failure
            .take()
            .or(self.receiving.failure.take()))
        .map_or(Ok(()), Err)
    }
}
