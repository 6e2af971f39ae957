//! The command line.

use std::ffi::OsString;
use std::path::{PathBuf, absolute};

use anyhow::{Result, ensure};
use clap::{Args, Parser, ValueEnum, value_parser};
use mlx5_emu_shm::{MAX_DEVICES, Settings};

const UNLIMITED: u64 = u64::MAX;

/// Software ConnectX adapters for unmodified RDMA programs
#[derive(Parser)]
#[command(name = "mlx5-emu", version)]
pub enum Cli {
    /// Run a command that sees mlx5_0; all of its processes share one fabric
    #[command(
        after_help = "The exit status is the command's, or 99 if the command succeeded but \
                            a NIC saw a violation."
    )]
    Run(Run),
}

#[derive(Args)]
pub struct Run {
    /// Number of devices, named from mlx5_0 up
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(MAX_DEVICES)))]
    nics: u8,
    /// Link layer of every port
    #[arg(long, value_enum, ignore_case = true, default_value = "ib")]
    link: LinkWord,
    /// Give each InfiniBand port 2^N LIDs
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u8).range(0..=7))]
    lmc: u8,
    /// Bond this many Ethernet ports under each RoCE port
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=8))]
    bond: u8,
    /// Place writes that arrive early at once, and route the odd service levels adaptively
    #[arg(long)]
    adaptive_routing: bool,
    /// Let queues place sends that arrive early too (DDP), as a ConnectX-8 does
    #[arg(long, requires = "adaptive_routing")]
    out_of_order_sends: bool,
    /// Let keys be exported to other processes, for the DMA engine, as a BlueField does
    #[arg(long)]
    exported_keys: bool,
    /// Refuse DEVX, as an old kernel or firmware does
    #[arg(long)]
    no_devx: bool,
    /// Limit the memory that each process pins, as `ulimit -l` does on hardware: 64k, 8MiB
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "unlimited")]
    memlock: u64,
    /// Probability that a packet is lost, as 0.01 or 1%
    #[arg(long, value_name = "P", value_parser = probability, default_value = "0")]
    #[arg(allow_negative_numbers = true)]
    loss: f64,
    /// Probability that a packet is overtaken by later ones
    #[arg(long, value_name = "P", value_parser = probability, default_value = "0")]
    #[arg(allow_negative_numbers = true)]
    reorder: f64,
    /// Probability that a packet arrives twice
    #[arg(long, value_name = "P", value_parser = probability, default_value = "0")]
    #[arg(allow_negative_numbers = true)]
    duplicate: f64,
    /// Seed of the faults, in decimal or as 0x...
    #[arg(long, value_name = "N", value_parser = seed, default_value = "0")]
    seed: u64,
    /// Let pass the violations that hardware reports too, such as a bad key or a CQ overrun
    #[arg(long)]
    expect_errors: bool,
    /// Start no NIC thread: the program calls mlx5_emu_step(), which it finds with dlsym
    #[arg(long)]
    manual_step: bool,
    /// At exit, print the counts of packets and WQEs by opcode on standard error
    #[arg(long)]
    pub stats: bool,
    /// At exit, write the same counts as one JSON object
    #[arg(long, value_name = "FILE")]
    pub stats_json: Option<PathBuf>,
    /// Print each WQE and CQE, decoded, on standard error
    #[arg(long)]
    trace: bool,
    /// Write each WQE and CQE as one JSON object a line
    #[arg(long, value_name = "FILE")]
    pub trace_json: Option<PathBuf>,
    /// Capture every packet, for Wireshark or tshark
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LinkWord {
    /// InfiniBand
    #[value(alias = "infiniband")]
    Ib,
    /// RoCE v2
    #[value(aliases = ["rocev2", "roce v2", "roce-v2", "roce2", "eth", "ethernet"])]
    Roce,
}

impl Run {
    pub fn settings(&self) -> Result<Settings> {
        let roce = matches!(self.link, LinkWord::Roce);
        ensure!(
            roce || self.bond == 1,
            "only RoCE ports are bonded; add --link roce"
        );
        ensure!(
            !roce || self.lmc == 0,
            "only InfiniBand ports have an LMC; drop --link roce"
        );
        Ok(Settings {
            devices: self.nics,
            roce,
            lmc: self.lmc,
            bond: self.bond,
            adaptive_routing: self.adaptive_routing,
            out_of_order_sends: self.out_of_order_sends,
            exported_keys: self.exported_keys,
            devx: !self.no_devx,
            memlock: Some(self.memlock).filter(|bytes| *bytes != UNLIMITED),
            loss: self.loss,
            reorder: self.reorder,
            duplicate: self.duplicate,
            seed: self.seed,
            expect_errors: self.expect_errors,
            manual_step: self.manual_step,
            stats: self.stats || self.stats_json.is_some(),
            trace: self.trace,
            // The command may change its directory.
            trace_json: self.trace_json.as_ref().map(absolute).transpose()?,
            pcap: self.pcap.as_ref().map(absolute).transpose()?,
        })
    }
}

fn probability(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    let value = match text.strip_suffix('%') {
        Some(percent) => percent
            .trim_end()
            .parse()
            .map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let value = value.ok().filter(|value| (0.0..=1.0).contains(value));
    value.ok_or("a probability is a number from 0 to 1, such as 0.01, or a percentage, such as 1%")
}

fn size(text: &str) -> Result<u64, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "unlimited" | "inf" => Ok(UNLIMITED),
        text => parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .map_err(|_| "a size is a number of bytes, such as 65536, 64k or 8MiB, or `unlimited`"),
    }
}

fn seed(text: &str) -> Result<u64, std::num::ParseIntError> {
    let text = text.trim().to_ascii_lowercase();
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Run, clap::Error> {
        Cli::try_parse_from(format!("mlx5-emu run {line}").split(' ')).map(|Cli::Run(run)| run)
    }

    #[test]
    fn probabilities_are_fractions_or_percentages() {
        for text in ["0.01", ".01", "1e-2", "1%", " 1 % "] {
            assert_eq!(probability(text), Ok(0.01), "{text:?}");
        }
        for text in ["", "%", "5", "101%", "-0.1", "nan", "1,5%"] {
            assert!(probability(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn words_and_numbers_take_any_case() {
        let run = parse("--link RoCEv2 --memlock 64KB --seed 0XfF -- true").unwrap();
        let settings = run.settings().unwrap();
        assert!(settings.roce);
        assert_eq!((settings.memlock, settings.seed), (Some(65536), 255));
    }

    #[test]
    fn what_follows_the_program_is_its_own() {
        let run = parse("--nics 2 ls --stats").unwrap();
        assert_eq!(
            (run.command, run.stats),
            (vec!["ls".into(), "--stats".into()], false)
        );
    }

    #[test]
    fn a_bad_value_names_what_is_accepted() {
        let message = |line| parse(line).err().unwrap().to_string();
        assert!(message("--nics 0 true").contains("1..=32"));
        assert!(message("--link iwarp true").contains("ib, roce"));
        assert!(message("--loss -1 true").contains("from 0 to 1"));
        assert!(message("--memlock lots true").contains("64k"));
        assert!(message("--los 1% true").contains("--loss"));
    }
}
