//! Finding out what the host has. The field names are those of `--json`.

use std::collections::BTreeMap;

use serde::Serialize;
use uct::{
    AdapterInfo, AnyIface, Capabilities, Device, DeviceInfo, Environment, PortInfo, Sender,
    SetupError, Transport,
};

#[derive(Serialize)]
pub struct Survey {
    pub version: &'static str,
    pub devices: Vec<DeviceReport>,
    /// Why nothing can be used.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct DeviceReport {
    pub name: String,
    pub emulated: bool,
    /// By `UCX_NET_DEVICES`.
    pub allowed: bool,
    pub unusable: Option<String>,
    pub adapter: Option<Adapter>,
    pub port: Option<Port>,
    pub transports: Vec<TransportReport>,
}

#[derive(Serialize)]
pub struct Adapter {
    pub firmware: String,
    pub guid: String,
    pub part_id: u32,
    pub fork: String,
    pub offloads: Vec<&'static str>,
    pub limits: Limits,
}

#[derive(Serialize)]
pub struct Port {
    pub state: String,
    pub link: String,
    pub lid: u16,
    pub mtu: usize,
    pub bytes_per_second: f64,
    pub gids: Vec<Gid>,
    pub pkeys: Vec<u16>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u8,
    pub address: String,
    pub roce: Option<String>,
    pub default: bool,
}

#[derive(Serialize)]
pub struct TransportReport {
    pub name: &'static str,
    /// By `UCX_TLS`.
    pub allowed: bool,
    pub unusable: Option<String>,
    pub features: Vec<String>,
    pub limits: Limits,
    pub estimate: Option<Estimate>,
}

#[derive(Serialize)]
pub struct Estimate {
    pub latency_us: f64,
    pub overhead_us: f64,
    pub bytes_per_second: f64,
}

pub type Limits = BTreeMap<&'static str, usize>;

/// The named fields of `$from`, by their names in the library.
macro_rules! limits {
    ($from:expr; $($field:ident),*) => {
        Limits::from([$((stringify!($field), usize::from($from.$field))),*])
    };
}

/// The names of those flags of `$from` that are set.
macro_rules! present {
    ($from:expr; $($field:ident),*) => {
        [$($from.$field.then_some(stringify!($field))),*].into_iter().flatten().collect()
    };
}

impl Survey {
    pub fn take(environment: &Environment, only: Option<&str>) -> Survey {
        let (devices, error) = match list(only) {
            Ok(found) => (found, None),
            Err(error) => (
                Vec::new(),
                Some(uct_tools::suggest_emulator(error).to_string()),
            ),
        };
        let report = |(info, device)| DeviceReport::new(environment, info, device);
        let devices: Vec<_> = devices.into_iter().map(report).collect();
        let none_usable = devices.iter().all(|device| device.unusable.is_some());
        Survey {
            version: env!("CARGO_PKG_VERSION"),
            devices,
            error: error
                .or(none_usable.then(|| "no device can be used, each for the reason given".into())),
        }
    }
}

fn list(only: Option<&str>) -> Result<Vec<(DeviceInfo, Option<Device>)>, SetupError> {
    if let Some(name) = only {
        let device = Device::open(name)?;
        return Ok(vec![(device.info(), Some(device))]);
    }
    let found = uct::devices()?;
    if found.is_empty() {
        return Err(SetupError::NoDevice {
            name: "mlx5_*".into(),
            available: Vec::new(),
        });
    }
    let open = |info: DeviceInfo| {
        let device = Device::open(&info.name).ok();
        (info, device)
    };
    Ok(found.into_iter().map(open).collect())
}

impl DeviceReport {
    fn new(environment: &Environment, info: DeviceInfo, device: Option<Device>) -> DeviceReport {
        let each = device.iter().flat_map(|device| {
            let report = move |&transport| TransportReport::new(environment, device, transport);
            Transport::ALL.iter().map(report)
        });
        let transports: Vec<_> = each.collect();
        // The user's settings can cure what stops the defaults, and the reverse.
        let unusable = match transports.first() {
            _ if transports.iter().any(|t| t.unusable.is_none()) => None,
            Some(first) => first.unusable.clone(),
            None => info.unusable.clone().or(Some("it cannot be opened".into())),
        };
        DeviceReport {
            emulated: info
                .adapter
                .as_ref()
                .is_some_and(|adapter| adapter.emulated),
            allowed: environment.allows_device(&info.name),
            unusable,
            adapter: info.adapter.as_ref().map(Adapter::new),
            port: info.port.as_ref().map(|port| Port::new(port, &info)),
            name: info.name,
            transports,
        }
    }
}

impl Adapter {
    fn new(adapter: &AdapterInfo) -> Adapter {
        Adapter {
            firmware: adapter.firmware.clone(),
            guid: format!("{:016x}", adapter.guid),
            part_id: adapter.part_id,
            fork: adapter.fork.to_string(),
            offloads: present!(adapter.limits.offloads; devx, masked_atomics, indirect_keys,
                out_of_order, on_demand, dmabuf, device_memory, devx_queues, cqe_compression, ece,
                forced_ordering, port_affinity, tag_matching, multi_packet, out_of_order_sends,
                exported_keys, dma_engine, memory_windows),
            limits: limits!(adapter.limits; max_qp, max_qp_wr, max_cq, max_cqe, max_srq, max_srq_wr,
                max_keys, max_rd_atomic, max_message),
        }
    }
}

impl Port {
    fn new(port: &PortInfo, device: &DeviceInfo) -> Port {
        let gids = port.gids.iter().map(|entry| Gid {
            index: entry.index,
            address: entry.gid.to_string(),
            roce: entry.roce.map(|version| version.to_string()),
            default: device.gid == Some(*entry),
        });
        Port {
            state: port.state.to_string(),
            link: port.link.to_string(),
            lid: port.lid,
            mtu: port.mtu.bytes(),
            bytes_per_second: port.bandwidth(),
            gids: gids.collect(),
            pkeys: port
                .pkeys
                .iter()
                .copied()
                .filter(|key| key & 0x7fff != 0)
                .collect(),
        }
    }
}

impl TransportReport {
    fn new(environment: &Environment, device: &Device, transport: Transport) -> TransportReport {
        let iface = AnyIface::open(device, transport, environment.config());
        let offer = iface.as_ref().ok().map(Sender::capabilities);
        let features = offer.iter().flat_map(|offer| offer.features.iter_names());
        TransportReport {
            name: transport.name(),
            allowed: environment.transports().contains(&transport),
            unusable: iface.as_ref().err().map(ToString::to_string),
            features: features.map(|(name, _)| name.to_lowercase()).collect(),
            limits: offer.map(transport_limits).unwrap_or_default(),
            estimate: offer.map(|offer| Estimate {
                latency_us: offer.performance.latency * 1e6,
                overhead_us: offer.performance.overhead * 1e6,
                bytes_per_second: offer.performance.bandwidth,
            }),
        }
    }
}

fn transport_limits(offer: &Capabilities) -> Limits {
    limits!(offer; max_am_short, max_am_bcopy, max_am_zcopy, max_am_header, max_am_spans,
        max_put_short, max_put_bcopy, max_put_zcopy, max_put_list, max_get_bcopy, max_get_zcopy, min_device_get,
        max_rma_spans, max_tag_short, max_tag_bcopy, max_tag_zcopy, max_rendezvous_header, max_tag_receives,
        max_endpoints, max_waiters, max_kept, paths)
}
