//! The result, for people and as JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::catalog::{Layout, Pace, Test};

#[derive(Debug, Serialize)]
pub struct Report {
    pub transport: String,
    pub device: String,
    pub test: Test,
    pub layout: Option<Layout>,
    pub size: usize,
    pub iterations: u64,
    pub outstanding: u32,
    pub batch: u32,
    pub verified: bool,
    pub emulated: bool,
    /// The client's. `ucx_perftest` does not share its own.
    #[serde(flatten)]
    pub figures: Option<Figures>,
}

/// Times are for one operation, and so for half a round trip in a ping-pong.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    pub seconds: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}/{}: ", self.test, self.transport, self.device)?;
        write!(f, "{} x {} B", self.iterations, self.size)?;
        if let Some(layout) = self.layout {
            write!(f, ", {layout}")?;
        }
        if self.batch > 1 {
            write!(f, ", up to {} a doorbell", self.batch)?;
        }
        if self.verified {
            write!(f, ", every byte verified")?;
        }
        let Some(figures) = self.figures else {
            return write!(f, "\n  done; ucx_perftest prints the figures");
        };
        let time = match self.test.pace() {
            Pace::Stream => "interval",
            Pace::PingPong | Pace::RoundTrip => "latency",
        };
        let mark = if self.emulated { "  [emulated]" } else { "" };
        write!(
            f,
            "\n  {time:<9}  {:.3} us mean; p50 {:.3}, p99 {:.3}, max {:.3}{mark}\
             \n  bandwidth  {:.2} MiB/s{mark}\
             \n  rate       {:.0} messages/s{mark}",
            figures.mean_us,
            figures.p50_us,
            figures.p99_us,
            figures.max_us,
            figures.bytes_per_second / f64::from(1 << 20),
            figures.messages_per_second,
        )?;
        if self.emulated {
            write!(
                f,
                "\nThese figures time a software NIC, and say nothing of an adapter."
            )?;
        }
        Ok(())
    }
}
