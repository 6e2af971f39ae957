//! The command line.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Parser, ValueEnum};
use rustix::thread::CpuSet;
use uct::Transport;

use crate::catalog::{Layout, Test};
use crate::spec::{MAX_BATCH, MAX_OUTSTANDING, MAX_WINDOW};

/// Measures latency, bandwidth and message rate
///
/// Start the server without HOST, then the client with the server's name. The client chooses the
/// test; the server accepts the same flags.
#[derive(Debug, Parser)]
#[command(name = "uct-perftest", version, allow_negative_numbers = true)]
#[command(args_override_self = true, after_help = EXAMPLES)]
pub struct Options {
    /// The server's name or IP address
    #[arg(requires = "test")]
    pub host: Option<String>,
    /// Device and port, such as mlx5_0:1, or emu [default: the first that UCX_NET_DEVICES allows]
    #[arg(short, long)]
    pub device: Option<String>,
    /// Transport, such as rc_mlx5 [default: the first that UCX_TLS allows]
    #[arg(short = 'x', long)]
    pub transport: Option<Transport>,
    /// What to measure
    #[arg(short, long, value_parser = Word::<Test>(PhantomData))]
    pub test: Option<Test>,
    /// How the data reaches the adapter [default: the first that holds the size]
    #[arg(short = 'D', long, value_parser = Word::<Layout>(PhantomData))]
    pub layout: Option<Layout>,
    /// Bytes in a message, such as 8, 4k or 1MiB
    #[arg(short, long, value_parser = size, default_value = "8")]
    pub size: usize,
    /// Iterations to time [default: 1000000; fewer for large sizes and on the emulator]
    #[arg(short = 'n', long, value_name = "N", value_parser = count::<u64>(1..=1 << 60))]
    pub iterations: Option<u64>,
    /// Iterations to warm up with, for 0.1 s at most
    #[arg(short, long, value_name = "N", value_parser = count::<u64>(0..=1 << 60))]
    #[arg(default_value = "10000")]
    pub warmup: u64,
    /// Zero-copy sends, gets and fetches in flight [default: 32 for the *_bw tests but am_bw, else 1]
    #[arg(short = 'O', long, value_name = "N")]
    #[arg(value_parser = count::<u32>(1..=MAX_OUTSTANDING.into()))]
    pub outstanding: Option<u32>,
    /// Messages that am_bw sends ahead of the server's answers
    #[arg(short = 'W', long, value_name = "N", default_value_t = MAX_WINDOW)]
    #[arg(value_parser = count::<u8>(1..=MAX_WINDOW.into()))]
    pub window: u8,
    /// Ring one doorbell for up to N operations, in the bandwidth and rate tests
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = count::<u32>(1..=MAX_BATCH.into()))]
    pub batch: u32,
    /// Check every byte and every atomic result, and fail on a mismatch
    #[arg(long, conflicts_with = "ucx")]
    pub verify: bool,
    /// Talk to this process itself, with no server
    #[arg(short, long, requires = "test", conflicts_with_all = ["host", "ucx"])]
    pub loopback: bool,
    /// The other end is ucx_perftest of UCX 1.22
    #[arg(long)]
    pub ucx: bool,
    /// The server's TCP port; with 0 the server picks one
    #[arg(short, long, default_value_t = 13337)]
    pub port: u16,
    /// The server's local address; use :: for IPv6
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    pub listen: IpAddr,
    /// Run on these CPUs, such as 3 or 0,2,4-7
    #[arg(short, long, value_name = "LIST", value_parser = cpus)]
    pub cpus: Option<CpuSet>,
    /// Give up when the other end owes an answer for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "30")]
    pub timeout: Duration,
    /// Show no progress bar
    #[arg(short, long)]
    pub final_only: bool,
    /// Print the result as one line of JSON
    #[arg(long)]
    pub json: bool,
}

const EXAMPLES: &str = "Examples:
  uct-perftest -d emu -l -t am_bw --verify                  on the built-in emulator
  uct-perftest -d mlx5_0:1                                  on the server
  uct-perftest -d mlx5_0:1 -x rc_mlx5 -t put_bw -s 64k node1    on the client";

/// One of an enum's names, in any case, with spaces around it or `-` for `_`.
#[derive(Clone)]
struct Word<E>(PhantomData<E>);

impl<E: ValueEnum + Send + Sync + 'static> TypedValueParser for Word<E> {
    type Value = E;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<E, clap::Error> {
        let word = value.to_string_lossy().trim().to_lowercase();
        EnumValueParser::new().parse_ref(command, arg, word.replace('-', "_").as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let values = E::value_variants().iter();
        Some(Box::new(values.filter_map(E::to_possible_value)))
    }
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    match bytes.map(usize::try_from) {
        Ok(Ok(0)) => Err("a message needs 1 byte at least, for its sequence number"),
        Ok(Ok(bytes)) => Ok(bytes),
        _ if text.contains([',', ':']) => Err("give one size, with no separators: 8, 4k or 1MiB"),
        _ => Err("give a number of bytes, such as 8, 4k or 1MiB"),
    }
}

fn count<T: TryFrom<u64>>(
    allowed: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| {
        let number = parse_size::parse_size(text.trim()).ok();
        let number = number.filter(|number| allowed.contains(number));
        number.and_then(|n| n.try_into().ok()).ok_or_else(|| {
            let (least, most) = (allowed.start(), allowed.end());
            format!("give a count from {least} to {most}; 1000, 1k and 1e3 are the same")
        })
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches(['s', 'S']).trim().parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .filter(|time| !time.is_zero())
        .ok_or("give a number of seconds above 0")
}

fn cpus(text: &str) -> Result<CpuSet, String> {
    let last = CpuSet::MAX_CPU - 1;
    let mut set = CpuSet::new();
    for item in text.split(',') {
        let (from, to) = item.split_once('-').unwrap_or((item, item));
        match (from.trim().parse(), to.trim().parse::<usize>()) {
            (Ok(from), Ok(to)) if from <= to && to <= last => (from..=to).for_each(|n| set.set(n)),
            _ => return Err(format!("give CPUs from 0 to {last}, such as 3 or 0,2,4-7")),
        }
    }
    Ok(set)
}
