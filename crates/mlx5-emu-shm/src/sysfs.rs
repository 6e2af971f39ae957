//! The parts of `/sys` and `/dev` that libibverbs, UCX and Open MPI read.

use std::fmt::Display;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use mlx5_emu::{Gid, GidKind, LinkLayer, NicConfig, Port};
use rustix::fs::{major, minor};

use crate::model;
use crate::settings::Settings;

/// Stands in for each device node, since libibverbs insists on a character device.
const DEVICE_NODE: &str = "/dev/null";
const DRIVER: &str = "sys/bus/pci/drivers/mlx5_core";

struct Directory(PathBuf);

impl Directory {
    fn join(&self, path: impl AsRef<Path>) -> io::Result<Directory> {
        let path = self.0.join(path);
        fs::create_dir_all(&path)?;
        Ok(Directory(path))
    }

    fn file(&self, name: impl Display, line: impl Display) -> io::Result<()> {
        fs::write(self.0.join(name.to_string()), format!("{line}\n"))
    }

    fn link(&self, name: &str, target: impl AsRef<Path>) -> io::Result<()> {
        symlink(target, self.0.join(name))
    }
}

pub fn create(root: &Path, settings: &Settings) -> io::Result<()> {
    let root = Directory(root.into());
    let class = root.join("sys/class/infiniband")?;
    let verbs_class = root.join("sys/class/infiniband_verbs")?;
    verbs_class.file("abi_version", 6)?;
    let nodes = root.join("dev/infiniband")?;
    let number = fs::metadata(DEVICE_NODE)?.rdev();
    for index in 0..settings.devices {
        let name = format!("mlx5_{index}");
        let pci = pci_function(&root, index)?;
        // UCX follows this link to find the PCI IDs, without which it offers no mlx5 transport.
        class.link(
            &name,
            device(&pci, &name, &settings.adapter(index.into()))?.0,
        )?;

        let node = format!("uverbs{index}");
        nodes.link(&node, DEVICE_NODE)?;
        let verbs = verbs_class.join(node)?;
        verbs.file("abi_version", 1)?;
        verbs.file("ibdev", name)?;
        verbs.file("dev", format!("{}:{}", major(number), minor(number)))?;
        verbs.link("device", pci.0)?;
    }
    Ok(())
}

fn pci_function(root: &Directory, index: u8) -> io::Result<Directory> {
    let (vendor, device) = (model::PCI_VENDOR, model::PCI_DEVICE);
    let bus = 0xc0 + index;
    let pci = root.join(format!("sys/devices/pci0000:{bus:02x}/0000:{bus:02x}:00.0"))?;
    pci.file("vendor", format!("{vendor:#06x}"))?;
    pci.file("device", format!("{device:#06x}"))?;
    let ids = format!("v{vendor:08X}d{device:08X}sv{vendor:08X}sd00000001");
    pci.file("modalias", format!("pci:{ids}bc02sc07i00"))?;
    pci.file("numa_node", -1)?;
    pci.file("current_link_speed", "8.0 GT/s PCIe")?;
    pci.file("current_link_width", 16)?;
    pci.link("driver", root.join(DRIVER)?.0)?;
    Ok(pci)
}

fn device(pci: &Directory, name: &str, config: &NicConfig) -> io::Result<Directory> {
    let device = pci.join("infiniband")?.join(name)?;
    let [major, minor, patch] = model::FIRMWARE;
    let guid = in_groups(&config.guid.to_be_bytes());
    device.link("device", &pci.0)?;
    device.file("node_type", "1: CA")?;
    device.file("node_guid", &guid)?;
    device.file("sys_image_guid", &guid)?;
    device.file("node_desc", format!("mlx5-emu {name}"))?;
    device.file("board_id", "mlx5-emu")?;
    device.file("hca_type", format!("MT{}", model::PCI_DEVICE))?;
    device.file("fw_ver", format!("{major}.{minor}.{patch}"))?;
    port(&device.join("ports/1")?, &config.port)?;
    Ok(device)
}

fn port(directory: &Directory, port: &Port) -> io::Result<()> {
    directory.file("state", "4: ACTIVE")?;
    directory.file("phys_state", "5: LinkUp")?;
    directory.file("rate", "100 Gb/sec (4X EDR)")?;
    directory.file("lid", format!("{:#x}", port.lid))?;
    directory.file("lid_mask_count", port.lmc)?;
    let link_layer = match port.link {
        LinkLayer::InfiniBand => "InfiniBand",
        LinkLayer::Roce => "Ethernet",
    };
    directory.file("link_layer", link_layer)?;
    for (index, pkey) in port.pkeys.iter().enumerate() {
        directory
            .join("pkeys")?
            .file(index, format!("{pkey:#06x}"))?;
    }
    let (gids, types) = (directory.join("gids")?, directory.join("gid_attrs/types")?);
    let netdevs = directory.join("gid_attrs/ndevs")?;
    for (index, entry) in port.gids.iter().enumerate() {
        gids.file(
            index,
            in_groups(&entry.map_or(Gid::UNSPECIFIED, |entry| entry.gid).octets()),
        )?;
        let Some(entry) = entry else { continue };
        types.file(
            index,
            if entry.kind == GidKind::RoceV2 {
                "RoCE v2"
            } else {
                "IB/RoCE v1"
            },
        )?;
        if port.link == LinkLayer::Roce {
            netdevs.file(index, model::NETDEV)?;
        }
    }
    Ok(())
}

/// `fe80:0000:…`, with no zeros left out.
fn in_groups(bytes: &[u8]) -> String {
    let group = |pair: &[u8]| format!("{:02x}{:02x}", pair[0], pair[1]);
    bytes
        .chunks_exact(2)
        .map(group)
        .collect::<Vec<_>>()
        .join(":")
}
