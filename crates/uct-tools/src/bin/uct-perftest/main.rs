//! `uct-perftest`: latency, bandwidth and message rate between two processes, or within one.
//!
//! [`session`] agrees on a [`spec::Spec`] over the [`control`] connection and times a
//! [`workload::Workload`]. Each layer of the library that has tests provides one: see [`transport`]
//! and [`lanes`].

#![forbid(unsafe_code)]

mod catalog;
mod control;
mod lanes;
mod meter;
mod options;
mod pattern;
mod report;
mod session;
mod spec;
mod transport;
mod workload;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::options::Options;
use crate::workload::Host;

fn main() -> ExitCode {
    uct_tools::finish(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let host = Host::open(options)?;
    let report = match &options.host {
        _ if options.loopback => session::loopback(options, &host)?,
        Some(server) => session::client(options, &host, server)?,
        None => {
            if host.is_isolated() {
                uct_tools::say(format_args!("warning: {}", session::ISOLATED));
            }
            session::server(options, &host, control::accept(options)?)?
        }
    };
    match options.json {
        true => uct_tools::print(serde_json::to_string(&report)?),
        false => uct_tools::print(report),
    }
}
