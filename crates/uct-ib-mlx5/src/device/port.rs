//! A device with its addressing chosen, and the paths from it.

use std::fmt;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx5_abi::{AddressVector, BaseAv, Be32};
use uct_api::{Performance, SetupError};

use super::adapter::Subject;
use super::{Device, lock};
use crate::addr::{
    DeviceAddress, Gid, GidEntry, LinkLayer, LocalPort, PathAttr, PortConfig, PortError, PortInfo,
};
use crate::driver::{Limits, Refusal};

/// A device with its GID, partition and path settings chosen. Clones share the choice.
///
/// Its address never changes. If the port's tables are rearranged, as when a link flaps, later
/// paths follow the GID and the P_Key to their new rows.
#[derive(Clone)]
pub struct Port(Arc<Shared>);

struct Shared {
    device: Device,
    config: PortConfig,
    address: Vec<u8>,
    opened: Arc<LocalPort>,
    /// The latest view, and the adapter's count of port changes when it was taken.
    latest: Mutex<(Arc<LocalPort>, u64)>,
}

/// The way from a [`Port`] to one peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub(super) attr: PathAttr,
    pub(super) index: u8,
    device: Arc<str>,
    source_lid: u16,
    source_gid: Gid,
}

impl Port {
    /// Applies `config` to `device` as it is now.
    pub fn new(device: &Device, config: &PortConfig) -> Result<Port, SetupError> {
        SetupError::check_setting(
            "paths",
            config.paths.unwrap_or(1).into(),
            1..=u8::MAX.into(),
        )?;
        let changes = device.adapter.router.deliver(device.adapter.driver()?);
        let info = device.query_port()?;
        let config = &device.settle(&info, config)?;
        let opened = Arc::new(choose(device, info, config)?);
        uct_support::log::debug!(device = device.name(), address = %opened.address(), gid = %opened.gid(), "port opened");
        Ok(Port(Arc::new(Shared {
            device: device.clone(),
            config: config.clone(),
            address: opened.address().pack(),
            latest: Mutex::new((Arc::clone(&opened), changes)),
            opened,
        })))
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn config(&self) -> &PortConfig {
        &self.0.config
    }

    /// The device address, packed as UCX packs it.
    pub fn address(&self) -> &[u8] {
        &self.0.address
    }

    /// The source GID, with the row that it had when the port was opened.
    pub fn gid(&self) -> GidEntry {
        self.0.opened.gid()
    }

    /// The path MTU in bytes. A path to a peer with a lower one has that.
    pub fn mtu(&self) -> usize {
        self.0.opened.address().mtu.bytes()
    }

    /// How many paths there are to each peer.
    pub fn paths(&self) -> u8 {
        self.0.opened.paths()
    }

    /// Whether the port is on Ethernet.
    pub fn is_roce(&self) -> bool {
        self.0.opened.info().link == LinkLayer::Roce
    }

    /// Whether the address has a whole GID, so that peers can send a GRH. Always so on RoCE.
    pub fn is_global(&self) -> bool {
        self.0.opened.is_global()
    }

    /// What the adapter can hold and do.
    pub fn limits(&self) -> &Limits {
        &self.device().adapter.info().limits
    }

    /// The link's nominal latency and bandwidth. The transport adds its own costs.
    pub fn performance(&self) -> Performance {
        let info = self.0.opened.info();
        let mut performance = Performance::default();
        (performance.latency, performance.bandwidth) = (info.latency(), info.bandwidth());
        performance
    }

    /// Monotonic time. On an emulator that is called directly, it is the fabric's clock.
    pub fn now(&self) -> Duration {
        self.device().adapter.now()
    }

    /// Checks that packets can get to the port with this packed address. On RoCE the kernel is
    /// asked for the next hop, which can take a second if there is none.
    pub fn check_reachable(&self, device_address: &[u8]) -> Result<(), SetupError> {
        let path = self.path(device_address, 0)?;
        if self.is_roce() {
            self.address_vector(&path)?;
        }
        Ok(())
    }

    /// Path number `path_index` to the port with this packed address. It checks what the two
    /// addresses can tell; a missing route shows when the path is used.
    pub fn path(&self, device_address: &[u8], path_index: u8) -> Result<Path, SetupError> {
        self.check_index(path_index)?;
        let peer = DeviceAddress::unpack(device_address)?;
        let local = self.local()?;
        let unreachable =
            |why| SetupError::Unreachable(format!("{peer} from {}: {why}", self.device().name()));
        Ok(self.named(
            local.path_to(&peer, path_index).map_err(unreachable)?,
            path_index,
        ))
    }

    /// The path back to the sender of a packet, known by its LID and perhaps its GID.
    pub fn path_to_sender(
        &self,
        lid: u16,
        gid: Option<Gid>,
        path_index: u8,
    ) -> Result<Path, SetupError> {
        self.check_index(path_index)?;
        Ok(self.named(self.local()?.path_to_lid(lid, gid, path_index), path_index))
    }

    /// The destination of a UD or DC WQE on `path`, without its key and QP number.
    /// [`BaseAv::EXTENDED`] is set unless the first 16 bytes are enough.
    pub fn address_vector(&self, path: &Path) -> Result<AddressVector, SetupError> {
        let resolved = self.device().adapter.driver()?.address_vector(&path.attr);
        let mut av = resolved.map_err(|refusal| self.explain(Subject::Context, path, refusal))?;
        if path.has_grh() || !self.limits().compact_av {
            av.base.dqp_dct |= Be32::new(BaseAv::EXTENDED);
        }
        Ok(av)
    }

    /// Explains the refusal of a call that had the kernel resolve `path`.
    pub(super) fn explain(&self, subject: Subject, path: &Path, refusal: Refusal) -> SetupError {
        use ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkUnreachable, TimedOut};
        match refusal.error.kind() {
            TimedOut | HostUnreachable | NetworkUnreachable | AddrNotAvailable => {
                SetupError::Unreachable(format!(
                    "no next hop from {path} ({}); check that `ping` works between the two addresses, or \
                 set another GID index",
                    refusal.error
                ))
            }
            _ => self.device().adapter.explain(subject, refusal),
        }
    }

    /// The port as it is now.
    pub(super) fn local(&self) -> Result<Arc<LocalPort>, SetupError> {
        let Shared { device, opened, .. } = &*self.0;
        let changes = device.adapter.router.deliver(device.adapter.driver()?);
        let mut latest = lock(&self.0.latest);
        if latest.1 != changes {
            let info = device.query_port()?;
            let same = |entry: &&GidEntry| {
                (entry.gid, entry.roce) == (opened.gid().gid, opened.gid().roce)
            };
            let mut config = self.0.config.clone();
            config.gid_index = info.gids.iter().find(same).map(|entry| entry.index);
            config.pkey = Some(opened.address().pkey);
            let local = choose(device, info, &config)?;
            let (old, new) = (opened.address(), local.address());
            if new != old {
                return Err(device.unusable(format!(
                    "its address has changed from {old}, MTU {}, to {new}, MTU {}; open a new interface",
                    old.mtu, new.mtu
                )));
            }
            *latest = (Arc::new(local), changes);
        }
        Ok(Arc::clone(&latest.0))
    }

    fn check_index(&self, index: u8) -> Result<(), SetupError> {
        SetupError::check_setting(
            "the path index",
            index.into(),
            0..=usize::from(self.paths()) - 1,
        )
    }

    fn named(&self, attr: PathAttr, index: u8) -> Path {
        Path {
            attr,
            index,
            device: Arc::clone(&self.device().name),
            source_lid: self.0.opened.info().lid | u16::from(attr.src_path_bits),
            source_gid: self.gid().gid,
        }
    }
}

fn choose(device: &Device, info: PortInfo, config: &PortConfig) -> Result<LocalPort, SetupError> {
    let driver = device.adapter.driver()?;
    LocalPort::new(info, config, |path| driver.address_vector(path).is_ok()).map_err(|error| {
        match error {
            PortError::TooLarge {
                setting,
                value,
                max,
            } => SetupError::invalid_setting(
                setting,
                value,
                format!("at most {max} on {}", device.name()),
            ),
            other => device.unusable(other),
        }
    })
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Port({}, {})",
            self.device().name(),
            self.0.opened.address()
        )
    }
}

impl Path {
    /// The path MTU in bytes: the lower of the two ports'.
    pub fn mtu(&self) -> usize {
        self.attr.mtu.bytes()
    }

    /// The same, equal for all paths that have one address vector.
    pub fn unnumbered(&self) -> Path {
        Path {
            index: 0,
            ..self.clone()
        }
    }

    /// Whether packets carry a GRH or an IP header.
    pub fn has_grh(&self) -> bool {
        self.attr.route.is_some()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            attr,
            device,
            source_lid,
            source_gid,
            ..
        } = self;
        match attr.route {
            Some(route) => write!(
                f,
                "{device} GID {source_gid} (index {}) to GID {}",
                route.sgid_index, route.dgid
            ),
            None => write!(f, "{device} LID {source_lid} to LID {}", attr.dlid),
        }
    }
}
