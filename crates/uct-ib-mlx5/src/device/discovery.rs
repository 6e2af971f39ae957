//! Finding, opening and describing devices: the host's through rdma-core, and emulated ones.

use std::sync::Arc;

#[cfg(feature = "emu")]
use mlx5_emu::{Fabric, NicHandle};
use mlx5dv_sys::Library;
use uct_api::SetupError;

use super::adapter::{Adapter, explain};
use super::dct::DctSpec;
use super::handle::Device;
use super::port::Port;
use super::queues::Queues;
use super::retry::RetryConfig;
use crate::addr::{GidEntry, PortConfig, PortInfo, UCX_KEY};
use crate::driver::AdapterInfo;
#[cfg(feature = "emu")]
use crate::driver::emu::{self, Emulator};
use crate::driver::verbs::{self, AdapterList, Listed, Verbs};

/// What there is to know about a device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name for [`Device::open`], such as `mlx5_0:1`.
    pub name: String,
    /// Why it cannot be used with default settings, and what to do about that.
    pub unusable: Option<String>,
    /// The adapter, if it could be opened.
    pub adapter: Option<AdapterInfo>,
    /// The port, if it could be queried.
    pub port: Option<PortInfo>,
    /// The GID that is used by default.
    pub gid: Option<GidEntry>,
    /// Whether a DC target could be created on it.
    pub has_dc: bool,
}

impl Device {
    /// Opens a port by a name such as `mlx5_0:1`, through rdma-core. `mlx5_0` alone means the
    /// adapter's first active port. Case and surrounding spaces do not matter.
    ///
    /// `emu`, or `emu_0` to `emu_3`, is a software adapter that needs no rdma-core. Those of one
    /// process reach each other, and a thread runs them for as long as one is open.
    pub fn open(name: &str) -> Result<Device, SetupError> {
        let (adapter, port) = parse_name(name)?;
        Self::on_active_port(&open_by_name(adapter)?, port)
    }

    /// Opens an adapter of a software fabric, whose clock then drives the library's timers. Its
    /// name is `emu_0:1` for the fabric's first adapter, and so on.
    #[cfg(feature = "emu")]
    pub fn emulated(nic: &NicHandle) -> Result<Device, SetupError> {
        Self::on_active_port(&open_emulator(nic)?, None)
    }

    /// Queries the device now. This creates and destroys a few queues, to see whether DC works.
    pub fn info(&self) -> DeviceInfo {
        let port = Port::new(self, &PortConfig::default());
        DeviceInfo {
            name: self.name().into(),
            adapter: Some(self.adapter().info().clone()),
            port: self.query_port().ok(),
            gid: port.as_ref().ok().map(Port::gid),
            has_dc: port.as_ref().is_ok_and(|port| try_dct(port).is_ok()),
            unusable: port.err().map(reason),
        }
    }
}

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

fn open_by_name(name: &str) -> Result<Arc<Adapter>, SetupError> {
    if names_the_emulator(name) {
        #[cfg(feature = "emu")]
        return open_process_local(name);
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

/// An adapter of the process's own fabric: `emu_0`, which `emu` is short for, `emu_1`, and so on.
#[cfg(feature = "emu")]
fn open_process_local(name: &str) -> Result<Arc<Adapter>, SetupError> {
    let fabric = Fabric::process_local()
        .map_err(emu::refusal("starting the emulator"))
        .map_err(|refusal| explain(name, "thread", None, refusal))?;
    let wanted = if name.eq_ignore_ascii_case("emu") {
        "emu_0"
    } else {
        name
    };
    let nics = fabric.nics();
    match nics
        .iter()
        .find(|nic| emu::name(nic).eq_ignore_ascii_case(wanted))
    {
        Some(nic) => open_emulator(nic),
        None => Err(SetupError::NoDevice {
            name: name.into(),
            available: nics.iter().map(emu::name).collect(),
        }),
    }
}

#[cfg(feature = "emu")]
fn open_emulator(nic: &NicHandle) -> Result<Arc<Adapter>, SetupError> {
    let driver =
        Emulator::open(nic).map_err(|refusal| explain(&emu::name(nic), "user", None, refusal))?;
    Ok(Adapter::new(driver))
}

impl DeviceInfo {
    fn unopened(name: String, error: SetupError) -> DeviceInfo {
        let unusable = Some(reason(error));
        DeviceInfo {
            name,
            unusable,
            adapter: None,
            port: None,
            gid: None,
            has_dc: false,
        }
    }
}

fn reason(error: SetupError) -> String {
    match error {
        SetupError::Unusable { reason, .. } => reason,
        other => other.to_string(),
    }
}

/// Verbs has no capability bit for DC.
fn try_dct(port: &Port) -> Result<(), SetupError> {
    let queues = Queues::new(port, false)?;
    let (cq, srq) = (
        queues.create_cq(2, 64)?,
        queues.create_srq_with(2, false, None)?,
    );
    let spec = DctSpec {
        cq: &cq,
        srq: &srq,
        inline_recv: false,
        key: UCX_KEY.into(),
    };
    queues.create_dct(&spec, &RetryConfig::default()).map(drop)
}

fn parse_name(name: &str) -> Result<(&str, Option<u8>), SetupError> {
    let invalid = || {
        SetupError::invalid_setting(
            "the device",
            format!("{name:?}"),
            "one adapter and port, such as mlx5_0:1",
        )
    };
    let (adapter, port) = match name.rsplit_once(':') {
        Some((adapter, port)) => (adapter, Some(port.trim().parse().map_err(|_| invalid())?)),
        None => (name, None),
    };
    match adapter.trim() {
        adapter if adapter.is_empty() || adapter.contains(',') => Err(invalid()),
        adapter => Ok((adapter, port)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_an_adapter_and_perhaps_a_port() {
        assert_eq!(parse_name("mlx5_0:1").unwrap(), ("mlx5_0", Some(1)));
        assert_eq!(parse_name(" MLX5_1 : 2\n").unwrap(), ("MLX5_1", Some(2)));
        assert_eq!(parse_name("rocep1s0 ").unwrap(), ("rocep1s0", None));
    }

    #[test]
    fn anything_else_is_shown_an_example() {
        for name in [
            "",
            ":1",
            "mlx5_0:",
            "mlx5_0:one",
            "mlx5_0:300",
            "mlx5_0:1,mlx5_1:1",
        ] {
            let message = parse_name(name).unwrap_err().to_string();
            assert!(
                message.contains(&format!("{name:?}")) && message.contains("such as"),
                "{message}"
            );
        }
    }
}
