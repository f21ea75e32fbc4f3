//! Which cores are near a NIC.
//!
//! A thread's buffers are on its own node, since that thread is the first to touch them. So
//! choosing the core places the memory too.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;

/// The cores on the NUMA node of the NIC that has this address of this machine. `None` if the
/// kernel names no one node, as for loopback or a bond across nodes.
pub fn cores_near(local: IpAddr) -> Option<BTreeSet<usize>> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let interface = interfaces.iter().find(|it| it.ip() == local.to_canonical())?;
    // An address can have a label of its own, as in eth0:1.
    cores_of(Path::new("/sys"), interface.name.split(':').next()?)
}

/// The cores near the NIC through which this machine reaches `peer`. No packet is sent.
pub fn cores_towards(peer: SocketAddr) -> Option<BTreeSet<usize>> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    cores_near(socket.local_addr().ok()?.ip())
}

fn cores_of(sysfs: &Path, interface: &str) -> Option<BTreeSet<usize>> {
    let node = node_of(&sysfs.join("class/net").join(interface))?;
    let list = fs::read_to_string(sysfs.join(format!("devices/system/node/node{node}/cpulist")));
    super::cores::listed(&list.ok()?)
}

/// The node of the interface with this folder in sysfs. A VLAN, bond or bridge is where all of the
/// interfaces beneath it are.
pub fn node_of(interface: &Path) -> Option<u32> {
    // A virtio NIC's device sits on the PCI device that has the node.
    let mut files = ["device/numa_node", "device/../numa_node"].into_iter();
    if let Some(node) = files.find_map(|file| fs::read_to_string(interface.join(file)).ok()) {
        return node.trim().parse().ok();
    }
    let entries = fs::read_dir(interface).ok()?.flatten();
    let beneath = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"lower_"));
    let nodes: BTreeSet<u32> = beneath.filter_map(|it| node_of(&it.path())).collect();
    nodes.first().copied().filter(|_| nodes.len() == 1)
}

#[test]
fn an_interface_is_where_its_card_is() {
    let sysfs = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("devices/system/node/node0/cpulist", "0-1\n"),
        ("devices/system/node/node8/cpulist", "2,4-5\n"),
        ("class/net/ib0/device/numa_node", "8\n"),
        ("class/net/nowhere/device/numa_node", "-1\n"),
        ("class/net/vlan/lower_bond/lower_a/device/numa_node", "0\n"),
        ("class/net/vlan/lower_bond/lower_b/device/numa_node", "0\n"),
        ("class/net/across/lower_a/device/numa_node", "0\n"),
        ("class/net/across/lower_b/device/numa_node", "8\n"),
        ("class/net/lo/mtu", "65536\n"),
    ] {
        let path = sysfs.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let cores = |interface| cores_of(sysfs.path(), interface).map(Vec::from_iter);
    assert_eq!(cores("ib0"), Some(vec![2, 4, 5]));
    assert_eq!(cores("vlan"), Some(vec![0, 1]));
    assert_eq!(["nowhere", "across", "lo", "absent"].map(cores), [None, None, None, None]);
}
