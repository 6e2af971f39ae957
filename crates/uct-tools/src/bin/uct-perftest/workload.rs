//! What a layer of the library gets in order to run a test, and what it provides.

use std::time::Duration;

use anyhow::{Context, Result};
use uct::{Device, Environment};

use crate::control::Control;
use crate::meter::Meter;
use crate::options::Options;

/// The operations of one test, on an open interface.
pub trait Workload {
    /// Exchanges addresses with the other end.
    fn connect(&mut self, control: &mut Control) -> Result<()>;

    /// Runs this side of `iterations` between two barriers, and times them with `meter`.
    fn run(&mut self, control: &mut Control, iterations: u64, meter: &mut Meter) -> Result<()>;

    /// Waits until the other end needs nothing more from this one.
    fn disconnect(&mut self, control: &mut Control) -> Result<()>;
}

/// What this process brings to any test.
pub struct Host {
    pub environment: Environment,
    pub device: Device,
    pub timeout: Duration,
}

impl Host {
    /// Whether the device is the built-in emulator.
    pub fn is_isolated(&self) -> bool {
        self.device.is_emulated() && self.device.name().starts_with("emu_")
    }

    pub fn open(options: &Options) -> Result<Host> {
        let environment = uct_tools::environment()?;
        let device = match &options.device {
            Some(name) => Device::open(name),
            None => environment.open_device(),
        };
        let device = device.map_err(uct_tools::suggest_emulator)?;
        // The device is open already, so that an emulator's thread does not inherit these CPUs. No
        // queue exists yet, so that queues get memory of their NUMA node.
        if let Some(cpus) = &options.cpus {
            rustix::thread::sched_setaffinity(None, cpus)
                .context("-c names no CPU that this process may use; see `taskset -cp $$`")?;
        }
        Ok(Host {
            environment,
            device,
            timeout: options.timeout,
        })
    }
}
