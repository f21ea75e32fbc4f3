//! The interfaces, RDMA ports, drives and NUMA nodes, as sysfs describes them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use farblock_fabric::numa;
use if_addrs::IfAddr;

use crate::sysfs::{children, text};

/// The drivers of cards that can do RDMA, each with the module that adds it.
const RDMA_MODULES: [(&str, &str); 6] = [
    ("mlx5_core", "mlx5_ib"),
    ("mlx4_core", "mlx4_ib"),
    ("ice", "irdma"),
    ("bnxt_en", "bnxt_re"),
    ("cxgb4", "iw_cxgb4"),
    ("qede", "qedr"),
];

/// The `type` of an IPoIB interface.
const ARPHRD_INFINIBAND: &str = "32";

#[derive(Debug, Default)]
pub struct Hardware {
    pub interfaces: Vec<Interface>,
    pub ports: Vec<Port>,
    /// The RDMA modules for installed cards that are not loaded.
    pub unloaded: Vec<&'static str>,
    /// The NVMe controllers on PCIe, and the node of each.
    pub drives: Vec<(String, Option<u32>)>,
    /// The nodes that have cores, and those cores as the kernel lists them: `0-3,8-11`.
    pub nodes: BTreeMap<u32, String>,
}

#[derive(Debug)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub is_up: bool,
    pub has_carrier: bool,
    pub mtu: u32,
    pub node: Option<u32>,
    /// Each with the length of its prefix.
    pub addresses: Vec<(IpAddr, u8)>,
    /// For IPoIB, the GUID of its port.
    port_guid: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Roce,
    Iwarp,
    Other,
}

#[derive(Debug)]
pub struct Port {
    pub device: String,
    pub number: u32,
    pub layer: LinkLayer,
    /// Such as `ACTIVE`.
    pub state: String,
    /// Such as `LinkUp`.
    pub physical_state: String,
    /// Such as `100 Gb/sec`.
    pub rate: String,
    /// Its GIDs, which on RoCE are IP addresses, and for each whether it has a RoCE v2 entry.
    pub gids: BTreeMap<IpAddr, bool>,
    /// The interface that a software device was created on.
    pub parent: Option<String>,
    /// The interfaces whose addresses it serves.
    pub interfaces: BTreeSet<String>,
}

impl Hardware {
    pub fn read(sysfs: &Path, addresses: &[if_addrs::Interface]) -> Self {
        let class = |name| children(sysfs.join("class").join(name)).into_iter();
        let read_interface = |(name, at): (_, PathBuf)| Interface::read(name, &at, addresses);
        let interfaces = Vec::from_iter(class("net").filter_map(read_interface));
        let mut ports = Vec::new();
        for (device, at) in class("infiniband") {
            let numbers = children(at.join("ports")).into_keys().flat_map(|it| it.parse());
            ports.extend(numbers.map(|number| Port::read(sysfs, &device, number, &interfaces)));
        }
        let unloaded = RDMA_MODULES.into_iter().filter(|(driver, module)| {
            let bound = children(sysfs.join("bus/pci/drivers").join(driver));
            bound.keys().any(|it| it.contains(':')) && !sysfs.join("module").join(module).exists()
        });
        let unloaded = unloaded.map(|(_, module)| module).collect();
        let drives = class("nvme").filter(|(_, at)| text(at.join("transport")) == "pcie");
        let drives = drives.map(|(name, at)| (name, text(at.join("numa_node")).parse().ok()));
        let nodes = children(sysfs.join("devices/system/node")).into_iter();
        let nodes = nodes.filter_map(|(name, at)| {
            let cores = Some(text(at.join("cpulist"))).filter(|cores| !cores.is_empty())?;
            Some((name.strip_prefix("node")?.parse().ok()?, cores))
        });
        Self { interfaces, ports, unloaded, drives: drives.collect(), nodes: nodes.collect() }
    }

    pub fn interfaces_of<'a>(&'a self, port: &'a Port) -> impl Iterator<Item = &'a Interface> {
        self.interfaces.iter().filter(|interface| port.interfaces.contains(&interface.name))
    }

    /// The port that serves an interface. A bond has several, and an active one is preferred.
    pub fn port_of(&self, interface: &Interface) -> Option<&Port> {
        let serving = self.ports.iter().filter(|port| port.interfaces.contains(&interface.name));
        serving.min_by_key(|port| !port.is_active())
    }
}

impl Interface {
    fn read(name: String, at: &Path, addresses: &[if_addrs::Interface]) -> Option<Self> {
        let index = text(at.join("ifindex")).parse().ok()?;
        let flags =
            u32::from_str_radix(text(at.join("flags")).trim_start_matches("0x"), 16).ok()?;
        // An address can have a label of its own, as in eth0:1.
        let own = addresses.iter().filter(|it| it.name.split(':').next() == Some(&name));
        let addresses = own.filter(|it| !it.is_link_local()).map(|it| match &it.addr {
            IfAddr::V4(v4) => (v4.ip.into(), v4.prefixlen),
            IfAddr::V6(v6) => (v6.ip.into(), v6.prefixlen),
        });
        // IPoIB's hardware address is 4 bytes for the queue pair, and then the port's first GID.
        let port_guid = Some(text(at.join("address")).replace(':', ""))
            .filter(|_| text(at.join("type")) == ARPHRD_INFINIBAND)
            .and_then(|digits| u64::from_str_radix(digits.get(24..)?, 16).ok());
        Some(Self {
            index,
            is_up: flags & libc::IFF_UP as u32 != 0,
            has_carrier: text(at.join("carrier")) == "1",
            mtu: text(at.join("mtu")).parse().ok()?,
            node: numa::node_of(at),
            addresses: addresses.collect(),
            port_guid,
            name,
        })
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|&(own, _)| own == ip)
    }

    pub fn has_in_subnet(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|&(own, prefix)| {
            let same_bits = match (own, ip) {
                (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                _ => return false,
            };
            same_bits >= prefix.into()
        })
    }
}

impl Port {
    fn read(sysfs: &Path, device: &str, number: u32, all: &[Interface]) -> Self {
        let card = sysfs.join("class/infiniband").join(device);
        let at = card.join(format!("ports/{number}"));
        // Such as "4: ACTIVE".
        let named = |path| text(path).split_once(": ").map_or("", |(_, name)| name).to_owned();
        let layer = match &*text(at.join("link_layer")) {
            "InfiniBand" => LinkLayer::InfiniBand,
            "Ethernet" if named(card.join("node_type")) == "RNIC" => LinkLayer::Iwarp,
            "Ethernet" => LinkLayer::Roce,
            _ => LinkLayer::Other,
        };
        let (mut gids, mut interfaces) = (BTreeMap::new(), BTreeSet::new());
        for (index, path) in children(at.join("gids")) {
            let attribute = |name| text(at.join("gid_attrs").join(name).join(&index));
            // The unused entries of the table read as zero.
            let gid = text(path).parse().unwrap_or(Ipv6Addr::UNSPECIFIED);
            if gid.is_unspecified() {
                continue;
            }
            *gids.entry(gid.to_canonical()).or_default() |= attribute("types") == "RoCE v2";
            if layer == LinkLayer::InfiniBand {
                let ipoib = all.iter().filter(|it| it.port_guid == Some(gid.to_bits() as u64));
                interfaces.extend(ipoib.map(|it| it.name.clone()));
            } else {
                interfaces.insert(attribute("ndevs"));
            }
        }
        let parent = Some(text(card.join("parent"))).filter(|name| !name.is_empty());
        if layer != LinkLayer::InfiniBand {
            interfaces.extend(parent.clone());
            interfaces.remove("");
            if interfaces.is_empty() {
                // `dev_port` counts from 0, and RDMA ports from 1.
                let own = children(card.join("device/net")).into_iter();
                let is_ours = |at: &Path| text(at.join("dev_port")).parse() == Ok(number - 1);
                interfaces.extend(own.filter(|(_, at)| is_ours(at)).map(|(name, _)| name));
            }
        }
        if layer == LinkLayer::Iwarp {
            // iWARP has no GIDs that name the VLANs above its interface.
            let links = interfaces.iter().flat_map(|it| children(sysfs.join("class/net").join(it)));
            let above = links.filter_map(|(link, _)| Some(link.strip_prefix("upper_")?.to_owned()));
            interfaces.extend(Vec::from_iter(above));
        }
        Self {
            device: device.to_owned(),
            number,
            layer,
            state: named(at.join("state")),
            physical_state: named(at.join("phys_state")),
            rate: text(at.join("rate")).split(" (").next().unwrap_or_default().to_owned(),
            gids,
            parent,
            interfaces,
        }
    }

    /// As `rdma link` writes it.
    pub fn name(&self) -> String {
        format!("{}/{}", self.device, self.number)
    }

    pub fn is_active(&self) -> bool {
        self.state.starts_with("ACTIVE")
    }
}
