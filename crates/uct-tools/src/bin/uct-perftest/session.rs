//! The course of a test: agree, connect, warm up, measure.
//!
//! The client proposes the test, and each end opens it and votes on whether it can run it. From
//! then on both take the same steps, and meet at barriers on the control connection. An end that
//! fails sends its reason there, so that the other does not wait for a timeout.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::catalog::Pace;
use crate::control::{self, Control, Verdict};
use crate::meter::Meter;
use crate::options::Options;
use crate::report::Report;
use crate::spec::{Role, Spec};
use crate::workload::{Host, Workload};
use crate::{lanes, transport};

const WARMUP_TIME: Duration = Duration::from_millis(100);
pub const ISOLATED: &str = "the built-in emulator reaches only its own process; add -l, or start \
                            both ends with -d mlx5_0:1 under one `mlx5-emu run`";

/// Opens the layer that runs `spec`, which settles what the client left open.
fn open(host: &Host, spec: &mut Spec, role: Role) -> Result<Box<dyn Workload>> {
    Ok(match spec.test.is_on_lanes() {
        true => Box::new(lanes::open(host, spec, role)?),
        false => Box::new(transport::open(host, spec, role)?),
    })
}

pub fn loopback(options: &Options, host: &Host) -> Result<Report> {
    let mut spec = choose(options, host)?;
    let workload = open(host, &mut spec, Role::Both)?;
    measure(options, host, &spec, workload, &mut Control::loopback())
}

pub fn client(options: &Options, host: &Host, server: &str) -> Result<Report> {
    let mut spec = choose(options, host)?;
    let mut workload = open(host, &mut spec, Role::Client)?;
    let mut control = Control::new(control::connect(server, options)?, Role::Client, options)?;
    control.explaining_failure(|control| {
        let asked = spec.clone();
        control.propose(&mut spec)?;
        if spec != asked {
            workload = open(host, &mut spec, Role::Client)?;
        }
        measure(options, host, &spec, workload, control)
    })
}

pub fn server(options: &Options, host: &Host, client: TcpStream) -> Result<Report> {
    Control::new(client, Role::Server, options)?.explaining_failure(|control| {
        let mut spec = control.take_proposal(options.verify)?;
        spec.check()?;
        let other_test = options.test.is_some_and(|test| test != spec.test);
        if other_test
            || options
                .transport
                .is_some_and(|x| x.name() != spec.transport)
        {
            let (test, transport) = (spec.test, spec.transport.escape_debug());
            uct_tools::say(format_args!("the client chose {test} on {transport}"));
        }
        let workload = open(host, &mut spec, Role::Server)?;
        measure(options, host, &spec, workload, control)
    })
}

fn choose(options: &Options, host: &Host) -> Result<Spec> {
    let test = options.test.context("name a test with -t")?;
    ensure!(
        options.batch == 1 || test.pace() != Pace::PingPong,
        "{test} posts one operation at a time, so --batch has no effect; leave it out"
    );
    let allowed = host.environment.transports().first();
    let transport = options.transport.or(allowed.copied());
    let transport = transport.context("UCX_TLS allows no mlx5 transport; name one with -x")?;
    let (most_iterations, most_bytes) = match host.device.is_emulated() {
        true => (100_000, 1 << 30),
        false => (1_000_000, 64 << 30),
    };
    let usual_iterations = (most_bytes / options.size as u64).clamp(10, most_iterations);
    Ok(Spec {
        test,
        transport: transport.name().into(),
        layout: options.layout,
        size: options.size,
        iterations: options.iterations.unwrap_or(usual_iterations),
        warmup: options.warmup,
        outstanding: options.outstanding.unwrap_or(test.default_outstanding()),
        window: options.window,
        batch: options.batch,
        verify: options.verify,
        seed: fastrand::u64(..),
    })
}

fn measure(
    options: &Options,
    host: &Host,
    spec: &Spec,
    mut workload: Box<dyn Workload>,
    control: &mut Control,
) -> Result<Report> {
    let emulated = host.device.is_emulated();
    let mut meter = Meter::new(spec, control.role())?;
    control.vote(Verdict::Done)?;
    ensure!(
        control.role() == Role::Both || !host.is_isolated(),
        ISOLATED
    );
    workload.connect(control)?;

    // As in `ucx_perftest`: runs of doubling length, until both ends have had enough.
    let started = Instant::now();
    let mut warmed = 0;
    while warmed < spec.warmup {
        workload.run(control, warmed + 1, &mut meter)?;
        warmed = 2 * warmed + 1;
        let mine = match started.elapsed() > WARMUP_TIME {
            true => Verdict::Done,
            false => Verdict::Continue,
        };
        if control.vote(mine)? == Verdict::Done {
            break;
        }
    }

    if control.role() != Role::Server && !options.final_only {
        meter.show_progress(spec, emulated)?;
    }
    workload.run(control, spec.iterations, &mut meter)?;
    workload.disconnect(control)?;
    Ok(Report {
        transport: spec.transport.clone(),
        device: host.device.name().into(),
        test: spec.test,
        layout: spec.layout,
        size: spec.size,
        iterations: spec.iterations,
        outstanding: spec.outstanding,
        batch: spec.batch,
        verified: spec.verify,
        emulated,
        figures: control.share_figures(meter.figures(spec))?,
    })
}
