//! This library's side of `cargo xtask cost`: a driver that `tests/peers/cost_harness.c` loads.
//!
//! This file is the C interface of `tests/peers/cost_driver.h`. What is measured is in `bench` and
//! `tagged`.

mod bench;
mod tagged;

use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

use anyhow::{Result, bail};
use uct::{Config, DcIface, Device, Iface, RcIface, Transport, UdIface};

use bench::Bench;
use tagged::Tagged;

/// `struct cost_case`.
#[repr(C)]
pub struct Case {
    device: *const c_char,
    transport: *const c_char,
    operation: *const c_char,
    size: usize,
    endpoints: usize,
}

/// `struct cost_driver`.
#[repr(C)]
pub struct Driver {
    state: *mut c_void,
    post: *const (),
    drain_receiver: *const (),
    drain_sender: *const (),
    delivered: *const (),
    connect: *const (),
}

/// Opens and connects two interfaces for `case`, or ends the process with a message.
///
/// # Safety
/// The pointers in `case` must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cost_open(case: &Case) -> Driver {
    let [device, transport, operation] = [case.device, case.transport, case.operation]
        // SAFETY: the caller's promise.
        .map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    open(case, &device, &transport, &operation).unwrap_or_else(|error| {
        eprintln!("{error:#}");
        std::process::exit(1)
    })
}

fn open(case: &Case, device: &str, transport: &str, operation: &str) -> Result<Driver> {
    let (device, mut config) = (Device::open(device)?, Config::default());
    if operation == "tag" {
        let tagged = Tagged::new(device, transport.parse()?, case.size)?;
        return Ok(Driver {
            state: Box::into_raw(Box::new(tagged)).cast(),
            post: Tagged::send as _,
            drain_receiver: Tagged::drain_receiver as _,
            drain_sender: Tagged::drain_sender as _,
            delivered: Tagged::all_seen as _,
            connect: std::ptr::null(),
        });
    }
    // Longer than a run, so that the thread takes none of the work out of the measured regions.
    config.ud.background_progress =
        (operation == "am_short_background").then_some(Duration::from_secs(60));
    match transport.parse()? {
        Transport::Rc => driver(case, operation, || RcIface::open(&device, &config.rc)),
        Transport::Dc => driver(case, operation, || DcIface::open(&device, &config.dc)),
        Transport::Ud => driver(case, operation, || UdIface::open(&device, &config.ud)),
        other => bail!("there is no driver for {other}"),
    }
}

fn driver<I: Iface>(
    case: &Case,
    operation: &str,
    open: impl Fn() -> Result<I, uct::SetupError>,
) -> Result<Driver> {
    type Post<I> = extern "C" fn(&mut Bench<I>, usize) -> usize;
    type Delivered<I> = extern "C" fn(&Bench<I>, u64) -> bool;
    let (post, delivered): (Post<I>, Delivered<I>) = match operation {
        "am_short" | "am_short_background" => (Bench::am_short, Bench::all_seen),
        "am_short_batched" => (Bench::am_short_batched, Bench::all_seen),
        "am_short_fanout" => (Bench::am_short_fanout, Bench::all_seen),
        "am_bcopy" => (Bench::am_bcopy, Bench::all_seen),
        "put_short" => (Bench::put_short, Bench::window_written),
        "put_zcopy" => (Bench::put_zcopy, Bench::all_seen),
        "get_zcopy" => (Bench::get_zcopy, Bench::all_seen),
        "fadd" => (Bench::fadd, Bench::all_seen),
        "progress" => (Bench::progress, Bench::none_seen),
        _ => bail!("no operation is called {operation}"),
    };
    let bench = Bench::new(open()?, open()?, case.size, case.endpoints)?;
    Ok(Driver {
        state: Box::into_raw(Box::new(bench)).cast(),
        post: post as _,
        drain_receiver: Bench::<I>::drain_receiver as _,
        drain_sender: Bench::<I>::drain_sender as _,
        delivered: delivered as _,
        connect: Bench::<I>::connect_another as _,
    })
}
