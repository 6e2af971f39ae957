//! Finding the host's devices through rdma-core.

use std::sync::Arc;

use mlx5dv_sys::Library;
use uct_api::SetupError;

use super::adapter::{Adapter, explain};
use super::{Device, DeviceInfo};
use crate::driver::verbs::{self, AdapterList, Listed, Verbs};

/// Every port of every RDMA adapter on the host, with the reason for each that cannot be used.
///
/// It fails without rdma-core, and is empty on a host with no adapter.
pub fn devices() -> Result<Vec<DeviceInfo>, SetupError> {
    let mut found = Vec::new();
    for listed in adapters()?.iter() {
        match open(listed) {
            Ok(adapter) => {
                let ports = 1..=adapter.info().ports;
                found.extend(ports.map(|port| Device::new(Arc::clone(&adapter), port).info()));
            }
            Err(error) => found.push(DeviceInfo::unopened(listed.name(), error)),
        }
    }
    Ok(found)
}

/// Has libibverbs keep all rings and registered memory out of forked children, as a kernel that
/// reports [`ForkState::Unprotected`](crate::ForkState::Unprotected) needs in a program that forks.
///
/// This affects every user of libibverbs in the process, so it is never done unasked. Call it
/// before opening any device.
pub fn protect_from_fork() -> Result<(), SetupError> {
    verbs::fork_init(library()?).map_err(|refusal| SetupError::Driver {
        device: "this host".into(),
        call: refusal.call,
        source: refusal.error,
        remedy: "call it before anything in the process registers memory, or set RDMAV_FORK_SAFE=1",
    })
}

pub(super) fn open_by_name(name: &str) -> Result<Arc<Adapter>, SetupError> {
    if names_the_emulator(name) {
        #[cfg(feature = "emu")]
        return super::emulated::open_by_name(name);
        #[cfg(not(feature = "emu"))]
        return Err(SetupError::Unusable {
            device: name.into(),
            reason: "this program was built without the emulator; turn on uct's feature `emu`"
                .into(),
        });
    }
    let adapters = adapters()?;
    // A name can be chosen freely, so an exact match comes first.
    let exact = adapters.iter().find(|listed| listed.name() == name);
    match exact.or_else(|| {
        adapters
            .iter()
            .find(|listed| listed.name().eq_ignore_ascii_case(name))
    }) {
        Some(listed) => open(listed),
        None => Err(SetupError::NoDevice {
            name: name.into(),
            available: adapters.iter().map(Listed::name).collect(),
        }),
    }
}

fn names_the_emulator(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    stem.eq_ignore_ascii_case("emu")
}

fn library() -> Result<&'static Library, SetupError> {
    Library::get().map_err(|error| SetupError::NoRdmaCore(error.to_string()))
}

fn adapters() -> Result<AdapterList, SetupError> {
    AdapterList::new(library()?).map_err(|refusal| explain("this host", "user", None, refusal))
}

fn open(listed: Listed<'_>) -> Result<Arc<Adapter>, SetupError> {
    if !listed.is_mlx5() {
        return Err(SetupError::Unusable {
            device: listed.name(),
            reason: "its driver is not mlx5; use a Connect-IB, or a ConnectX-4 or later".into(),
        });
    }
    let driver =
        Verbs::open(listed).map_err(|refusal| explain(&listed.name(), "user", None, refusal))?;
    Ok(Adapter::new(driver))
}
