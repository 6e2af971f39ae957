//! A device with its addressing chosen, and the paths from it.

use std::fmt;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx5_abi::cmd::port::{vport_in, vport_out};
use mlx5_abi::cmd::{header, opcode};
use mlx5_abi::{AddressVector, BaseAv, Be32};
use uct_api::{Performance, SetupError};

use super::adapter::{Adapter, Subject};
use super::handle::Device;
use super::indirect::PeerKeys;
use super::lock;
use super::retry::RetryConfig;
use crate::addr::{
    AddressChange, DeviceAddress, Gid, GidEntry, LinkLayer, LocalPort, LostAddress, PathAttr,
    PortConfig, PortError, PortInfo, TableRows, check_active,
};
use crate::driver::devx::Options;
use crate::driver::{Limits, Refusal};

/// A device with its GID, partition and path settings chosen. Clones share the choice.
///
/// Its address never changes. If the port's tables are rearranged, as when a link flaps, later
/// paths and queues follow the GID and the P_Key to their new rows. For earlier ones, see
/// [`address_change`](Self::address_change).
#[derive(Clone)]
pub struct Port(Arc<PortInner>);

struct PortInner {
    device: Device,
    name: Arc<str>,
    config: PortConfig,
    address: Vec<u8>,
    opened: Arc<LocalPort>,
    latest: Mutex<PortView>,
}

/// What the last query of the port showed.
#[derive(Clone)]
struct PortView {
    /// The adapter's count of port changes before the query.
    changes: u64,
    /// The port when it last had our address.
    local: Arc<LocalPort>,
    /// Why it does not have that address now.
    problem: Option<PortProblem>,
}

#[derive(Clone)]
enum PortProblem {
    Inactive(PortError),
    GidAbsent,
    Lost(LostAddress),
}

/// The way from a [`Port`] to one peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    attr: PathAttr,
    index: u8,
    /// Whether the route starts at the port's own GID, and not at a row that the peer chose.
    uses_own_gid: bool,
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
        let events = device.adapter().events();
        events.poll(device.adapter().driver()?);
        let changes = events.port_changes();
        let info = device.query_port()?;
        let config = &resolve_config(device, &info, config)?;
        let opened = Arc::new(choose(device, info, config)?);
        uct_support::log::debug!(device = device.name(), address = %opened.address(), gid = %opened.gid(), "port opened");
        Ok(Port(Arc::new(PortInner {
            device: device.clone(),
            name: device.name().into(),
            config: config.clone(),
            address: opened.address().pack(),
            latest: Mutex::new(PortView {
                changes,
                local: Arc::clone(&opened),
                problem: None,
            }),
            opened,
        })))
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn adapter(&self) -> &Adapter {
        self.device().adapter()
    }

    pub(super) fn number(&self) -> u8 {
        self.device().port_number()
    }

    /// Its settings, with those that were left to the fabric decided.
    pub fn config(&self) -> &PortConfig {
        &self.0.config
    }

    /// What the addresses of interfaces on it say about the device's keys.
    pub fn keys(&self) -> PeerKeys {
        self.device().keys()
    }

    /// The bytes in one copy by the DMA engine.
    pub fn max_dma(&self) -> usize {
        self.limits().offloads.max_dma
    }

    /// Checks that the retry counts fit the adapter.
    pub fn check_retry(&self, retry: &RetryConfig) -> Result<(), SetupError> {
        retry.validate()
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
        &self.adapter().info().limits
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
        self.adapter().now()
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
        let attr = local.path_to(&peer, path_index).map_err(unreachable)?;
        Ok(self.named(attr, path_index, peer.gid_index.is_none()))
    }

    /// The path back to the sender of a packet, known by its LID and perhaps its GID.
    pub fn path_to_sender(
        &self,
        lid: u16,
        gid: Option<Gid>,
        path_index: u8,
    ) -> Result<Path, SetupError> {
        self.check_index(path_index)?;
        let attr = self.local()?.path_to_lid(lid, gid, path_index);
        Ok(self.named(attr, path_index, true))
    }

    /// The destination of a UD or DC WQE on `path`, without its key and QP number.
    /// [`BaseAv::EXTENDED`] is set unless the first 16 bytes are enough. It names the row that
    /// the source GID has now, even if `path` is older.
    pub fn address_vector(&self, path: &Path) -> Result<AddressVector, SetupError> {
        let path = &self.refresh(path)?;
        let resolved = self.adapter().driver()?.address_vector(&path.attr);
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
            _ => self.adapter().explain(subject, refusal),
        }
    }

    /// The rows that new paths and queues get, as far as the events taken so far tell.
    pub fn rows(&self) -> TableRows {
        self.view()
            .map_or(self.0.opened.rows(), |view| view.local.rows())
    }

    /// Why a queue or an address vector that was made with `rows` no longer works, if the port has
    /// changed under it. Ask after [`Events::port_changed`](crate::Events::port_changed); the port
    /// is queried once for each change. With the default rows, only a lost address is reported.
    ///
    /// It is `None` while the port is down or the GID absent, since a flap may yet restore both.
    pub fn address_change(&self, rows: TableRows) -> Option<AddressChange> {
        let view = self.view().ok()?;
        match view.problem {
            None => view.local.moved_from(rows),
            Some(PortProblem::Lost(lost)) => Some(lost.into()),
            Some(PortProblem::Inactive(_) | PortProblem::GidAbsent) => None,
        }
    }

    /// Whether the port is down, or its GID is missing from the table for now.
    pub fn is_away(&self) -> bool {
        let problem = self.view().ok().and_then(|view| view.problem);
        matches!(
            problem,
            Some(PortProblem::Inactive(_) | PortProblem::GidAbsent)
        )
    }

    /// `path`, from the row that the source GID has now.
    pub(super) fn refresh(&self, path: &Path) -> Result<Path, SetupError> {
        let mut path = path.clone();
        if let Some(route) = path.attr.route.as_mut().filter(|_| path.uses_own_gid) {
            route.sgid_index = self.local()?.gid().index;
        }
        Ok(path)
    }

    /// The port as it is now, if it is up and has our address.
    pub(super) fn local(&self) -> Result<Arc<LocalPort>, SetupError> {
        self.adapter().events().poll(self.adapter().driver()?);
        let PortView { local, problem, .. } = self.view()?;
        let reason = match problem {
            None => return Ok(local),
            Some(PortProblem::Inactive(error)) => error.to_string(),
            Some(PortProblem::Lost(lost)) => AddressChange::Lost(lost).to_string(),
            Some(PortProblem::GidAbsent) => format!(
                "{} is gone from the port's table; try again once the address is back, or open a \
                 new interface",
                local.gid()
            ),
        };
        Err(self.device().unusable(reason))
    }

    /// Queries the port again if a change has been dispatched since the last query.
    fn view(&self) -> Result<PortView, SetupError> {
        // A forked child must not wait for its parent's locks.
        self.adapter().driver()?;
        let changes = self.adapter().events().port_changes();
        let mut view = lock(&self.0.latest).clone();
        if view.changes >= changes {
            return Ok(view);
        }
        let info = self.device().query_port()?;
        view.changes = changes;
        view.problem = match view.local.follow(&info) {
            Ok(Some(local)) => {
                view.local = Arc::new(local);
                None
            }
            Ok(None) => {
                let inactive = check_active(&info).err();
                Some(inactive.map_or(PortProblem::GidAbsent, PortProblem::Inactive))
            }
            Err(lost) => Some(PortProblem::Lost(lost)),
        };
        *lock(&self.0.latest) = view.clone();
        Ok(view)
    }

    /// Whether any of these settings, which need DEVX queues, is on. Each is its name, whether it
    /// is on, whether the adapter has its feature, and that feature's name.
    pub fn needs_devx(
        &self,
        settings: &[(&'static str, bool, bool, &str)],
    ) -> Result<bool, SetupError> {
        let (offloads, name) = (self.limits().offloads, self.device().name());
        let mut on = settings.iter().filter(|setting| setting.1).peekable();
        let any = on.peek().is_some();
        let Some(&(setting, _, _, feature)) =
            on.find(|setting| !(setting.2 && offloads.devx_queues))
        else {
            return Ok(any);
        };
        let remedy = match offloads.devx_queues {
            true => format!("its default, since {name} has no {feature}"),
            false => format!("its default, since it needs DEVX, which {name} does not offer"),
        };
        Err(SetupError::invalid_setting(setting, "set", remedy))
    }

    /// The options of DEVX queues on this port, and whether they hold any that verbs cannot give.
    pub(super) fn devx_options(&self) -> Result<(Options, bool), SetupError> {
        let (config, offloads) = (self.config(), self.limits().offloads);
        // An adapter that cannot reorder need not be told not to.
        let out_of_order = config
            .adaptive_routing
            .filter(|&on| on || offloads.out_of_order);
        let out_of_order_sends = config.out_of_order_sends;
        if out_of_order_sends && config.adaptive_routing == Some(false) {
            let remedy = "true or its default, where out_of_order_sends is set";
            return Err(SetupError::invalid_setting(
                "adaptive_routing",
                false,
                remedy,
            ));
        }
        let spreads =
            self.is_roce() && offloads.port_affinity && offloads.devx_queues && self.paths() > 1;
        let settings = [
            (
                "adaptive_routing",
                out_of_order.is_some(),
                offloads.forced_ordering,
                "choice of ordering",
            ),
            (
                "out_of_order_sends",
                out_of_order_sends,
                offloads.out_of_order_sends && offloads.forced_ordering,
                "out-of-order placement of sends",
            ),
            (
                "ece",
                config.ece.is_some(),
                offloads.ece,
                "enhanced connection establishment",
            ),
            (
                "initiator_handshake",
                config.initiator_handshake,
                true,
                "DEVX queues",
            ),
            (
                "target_handshake",
                config.target_handshake,
                true,
                "DEVX queues",
            ),
        ];
        let needed = self.needs_devx(&settings)?;
        let options = Options {
            roce: self.is_roce(),
            masked_atomics: offloads.masked_atomics,
            out_of_order: out_of_order.or(out_of_order_sends.then_some(true)),
            out_of_order_sends,
            dma_engine: false,
            ece: config.ece.unwrap_or(0),
            bonded_ports: if spreads { offloads.bonded_ports } else { 0 },
            initiator_handshake: config.initiator_handshake,
            target_handshake: config.target_handshake,
        };
        Ok((options, spreads || needed))
    }

    fn check_index(&self, index: u8) -> Result<(), SetupError> {
        SetupError::check_setting(
            "the path index",
            index.into(),
            0..=usize::from(self.paths()) - 1,
        )
    }

    fn named(&self, attr: PathAttr, index: u8, uses_own_gid: bool) -> Path {
        Path {
            attr,
            index,
            uses_own_gid,
            device: Arc::clone(&self.0.name),
            source_lid: self.0.opened.info().lid | u16::from(attr.src_path_bits),
            source_gid: self.gid().gid,
        }
    }
}

/// `config`, with what it leaves to the fabric decided.
fn resolve_config(
    device: &Device,
    port: &PortInfo,
    config: &PortConfig,
) -> Result<PortConfig, SetupError> {
    let (mut config, offloads) = (config.clone(), device.offloads());
    match (port.link, config.adaptive_routing) {
        (LinkLayer::Roce, _) if offloads.bonded_ports > 1 => {
            config.paths = config.paths.or(Some(offloads.bonded_ports));
        }
        (LinkLayer::InfiniBand, Some(wanted)) => {
            config.service_level =
                service_level(config.service_level, wanted, adaptive_levels(device)?)?;
        }
        _ => {}
    }
    Ok(config)
}

/// A bit for each service level on which the switches route adaptively.
fn adaptive_levels(device: &Device) -> Result<u16, SetupError> {
    if !device.offloads().tells_adaptive_levels {
        return Ok(0);
    }
    let (mut input, mut output) = ([0; vport_in::SIZE], [0; vport_out::SIZE]);
    header::OPCODE.set(&mut input, opcode::QUERY_HCA_VPORT_CONTEXT);
    vport_in::PORT_NUM.set(&mut input, device.port_number());
    device.adapter().call(Subject::Context, |driver| {
        driver.command(&input, &mut output)
    })?;
    Ok(vport_out::OOO_SL_MASK.get(&output) as u16)
}

/// `asked` if it routes as `wanted`. In place of 0 any level will do.
fn service_level(asked: u8, wanted: bool, adaptive: u16) -> Result<u8, SetupError> {
    let fitting: Vec<u8> = (0..16)
        .filter(|level| (adaptive >> level & 1 != 0) == wanted)
        .collect();
    let found = fitting.iter().find(|&&level| asked == 0 || level == asked);
    found.copied().ok_or_else(|| match fitting.is_empty() {
        true => SetupError::invalid_setting(
            "adaptive_routing",
            wanted,
            "its default, or have the subnet manager change a service level: none routes that way",
        ),
        false => SetupError::invalid_setting(
            "service_level",
            asked,
            format!("one of {fitting:?}, where adaptive_routing is {wanted}"),
        ),
    })
}

fn choose(device: &Device, info: PortInfo, config: &PortConfig) -> Result<LocalPort, SetupError> {
    let driver = device.adapter().driver()?;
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
    pub(super) fn attr(&self) -> PathAttr {
        self.attr
    }

    pub(super) fn index(&self) -> u8 {
        self.index
    }

    /// The row of the port's GID when the path was made, if its packets carry that GID.
    pub fn rows(&self) -> TableRows {
        let route = self.attr.route.filter(|_| self.uses_own_gid);
        TableRows {
            gid: route.map(|route| route.sgid_index),
            pkey: None,
        }
    }

    /// The path MTU in bytes: the lower of the two ports'.
    pub fn mtu(&self) -> usize {
        self.attr.mtu.bytes()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_level_is_chosen_or_checked_by_how_it_routes() {
        assert_eq!(service_level(0, true, 0b1100).unwrap(), 2);
        assert_eq!(service_level(0, false, 0b0011).unwrap(), 2);
        assert_eq!(service_level(3, true, 0b1100).unwrap(), 3);
        let wrong = service_level(1, true, 0b1100).unwrap_err().to_string();
        assert!(
            wrong.contains("service_level is 1") && wrong.contains("[2, 3]"),
            "{wrong}"
        );
        let none = service_level(0, true, 0).unwrap_err().to_string();
        assert!(none.contains("subnet manager"), "{none}");
    }
}
