//! Tests on fake sysfs trees, for hardware that the guest lacks. Their files are written as the
//! kernel's `drivers/infiniband/core/sysfs.c` writes them.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::process::Command;

use farblock::Transport;
use if_addrs::{IfAddr, IfOperStatus, Ifv4Addr};
use tempfile::TempDir;

use super::hardware::Hardware;
use super::report::{Finding, Level};
use super::system::{self, DeviceFile, Distribution, System};
use super::{machine, rdma, remedy};

const PORT: &str = "class/infiniband/mlx5_0/ports/1";

struct Machine {
    sysfs: TempDir,
    addresses: Vec<if_addrs::Interface>,
}

impl Machine {
    fn new() -> Self {
        Self { sysfs: tempfile::tempdir().unwrap(), addresses: Vec::new() }
    }

    fn set(&self, folder: &str, files: &[(&str, &str)]) {
        for (name, text) in files {
            let path = self.sysfs.path().join(folder).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
    }

    fn interface(&self, name: &str, more: &[(&str, &str)]) {
        let folder = format!("class/net/{name}");
        self.set(&folder, &[("ifindex", "2"), ("flags", "0x1003"), ("carrier", "1")]);
        self.set(&folder, &[("type", "1"), ("mtu", "9000")]);
        self.set(&folder, more);
    }

    fn address(&mut self, interface: &str, last: u8) {
        let (ip, netmask) = (Ipv4Addr::new(192, 0, 2, last), Ipv4Addr::new(255, 255, 255, 0));
        self.addresses.push(if_addrs::Interface {
            name: interface.into(),
            addr: IfAddr::V4(Ifv4Addr { ip, netmask, prefixlen: 24, broadcast: None }),
            index: None,
            oper_status: IfOperStatus::Up,
            is_p2p: false,
        });
    }

    fn port(&self, folder: &str, link_layer: &str) {
        self.set(folder, &[("state", "4: ACTIVE"), ("phys_state", "5: LinkUp")]);
        self.set(folder, &[("link_layer", link_layer), ("rate", "100 Gb/sec (4X EDR)")]);
        self.set(folder, &[("gids/9", "0000:0000:0000:0000:0000:0000:0000:0000")]);
    }

    /// An active port with no IPoIB interface.
    fn infiniband() -> Self {
        let machine = Self::new();
        machine.port(PORT, "InfiniBand");
        machine.set(PORT, &[("gids/0", "fe80:0000:0000:0000:0002:c903:00a1:b2c1")]);
        machine
    }

    /// The GUID of its port ends in `last`.
    fn ipoib(&self, name: &str, last: &str) {
        let address = format!("00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:a1:b2:{last}");
        self.interface(name, &[("type", "32"), ("mtu", "2044"), ("address", &address)]);
    }

    fn gid(&self, index: u8, last: u8, kind: &str, interface: &str) {
        let value = format!("0000:0000:0000:0000:0000:ffff:c000:02{last:02x}");
        self.set(PORT, &[(&format!("gids/{index}"), &value)]);
        self.set(PORT, &[(&format!("gid_attrs/types/{index}"), kind)]);
        self.set(PORT, &[(&format!("gid_attrs/ndevs/{index}"), interface)]);
    }

    /// As root, with all software in place.
    fn system(&self) -> System {
        System {
            release: "6.12.0-1-amd64".into(),
            is_root: true,
            is_admin: true,
            cores: (0..8).collect(),
            verbs: Some([("mlx5_0".into(), Ok(()))].into()),
            hardware: Hardware::read(self.sysfs.path(), &self.addresses),
            ..System::default()
        }
    }

    #[track_caller]
    fn expect(&self, check: &str, level: Level, words: &str, fix: Option<&str>) {
        expect(&self.system(), check, level, words, fix);
    }
}

/// Expects a finding of `check` that has `words` in its message or advice.
#[track_caller]
fn expect(system: &System, check: &str, level: Level, words: &str, fix: Option<&str>) {
    let findings = machine::check(system, None);
    let text = |it: &Finding| format!("{:?} {} {:?}", it.subject, it.message, it.remedy.advice);
    let found = findings.iter().find(|it| it.check == check && text(it).contains(words));
    let found = found.unwrap_or_else(|| panic!("no {check} with {words:?} in {findings:#?}"));
    assert_eq!((found.level, found.remedy.fix.as_deref()), (level, fix), "{found:?}");
}

#[test]
fn an_infiniband_port_is_led_from_disabled_to_ready() {
    let mut machine = Machine::infiniband();
    let expect_warning = |machine: &Machine, words, fix| {
        machine.expect("port", Level::Warn, words, fix);
        assert!(!rdma::is_ready(&machine.system()));
    };
    machine.set(PORT, &[("state", "1: DOWN"), ("phys_state", "3: Disabled")]);
    expect_warning(&machine, "disabled", Some("ibportstate -C mlx5_0 -P 1 -D 0 1 enable"));
    machine.set(PORT, &[("phys_state", "2: Polling")]);
    expect_warning(&machine, "cable", None);
    machine.set(PORT, &[("state", "2: INIT"), ("phys_state", "5: LinkUp")]);
    expect_warning(&machine, "no subnet manager", Some("systemctl start opensm"));
    machine.set(PORT, &[("state", "4: ACTIVE")]);
    machine.ipoib("another_ports", "c2");
    expect_warning(&machine, "no IPoIB", Some("modprobe ib_ipoib"));
    machine.ipoib("ib0", "c1");
    machine.set("class/net/ib0", &[("flags", "0x1002")]);
    expect_warning(&machine, "ib0 is down", Some("ip link set dev ib0 up"));
    machine.set("class/net/ib0", &[("flags", "0x1003")]);
    expect_warning(&machine, "no IP address", Some("ip address add ADDRESS/PREFIX dev ib0"));

    // An address on a partition's interface is enough, and IPoIB's MTU does not affect RDMA.
    machine.ipoib("ib0.8001", "c1");
    machine.address("ib0.8001", 1);
    machine.expect(
        "port",
        Level::Ok,
        "InfiniBand, active, 100 Gb/sec, 192.0.2.1 on ib0.8001",
        None,
    );
    assert!(machine::check(&machine.system(), None).iter().all(|it| it.level == Level::Ok));
    assert!(rdma::is_ready(&machine.system()));

    let spare = "class/infiniband/mlx5_0/ports/2";
    machine.port(spare, "InfiniBand");
    machine.set(spare, &[("state", "1: DOWN"), ("phys_state", "2: Polling")]);
    machine.expect("port", Level::Note, "mlx5_0/2", None);
}

#[test]
fn a_roce_address_needs_a_v2_gid_and_room_for_packets() {
    let mut machine = Machine::new();
    machine.port(PORT, "Ethernet");
    machine.expect("port", Level::Warn, "network namespace", None);
    machine.set(
        "class/infiniband/mlx5_0/device/net",
        &[("eth0/dev_port", "0"), ("eth1/dev_port", "1")],
    );
    machine.interface("eth0", &[]);
    machine.interface("eth1", &[]);
    machine.address("eth0:label", 1);
    machine.address("eth1", 2);
    machine.expect("port", Level::Warn, "no address of eth0 has a GID", None);
    machine.gid(2, 1, "IB/RoCE v1", "eth0");
    machine.expect("gid", Level::Warn, "192.0.2.1 has only a RoCE v1 GID", None);
    machine.gid(3, 1, "RoCE v2", "eth0");
    assert!(machine::check(&machine.system(), None).iter().all(|it| it.level == Level::Ok));

    machine.set("class/net/eth0", &[("mtu", "4192")]);
    machine.expect("mtu", Level::Ok, "packets of 4096", None);
    machine.set("class/net/eth0", &[("mtu", "4191")]);
    machine.expect("mtu", Level::Note, "packets of 2048", Some("ip link set dev eth0 mtu 9000"));
    machine.set("class/net/eth0", &[("mtu", "300")]);
    machine.expect("port", Level::Warn, "too small", Some("ip link set dev eth0 mtu 1500"));
}

#[test]
fn iwarp_needs_no_gid_and_serves_its_vlans() {
    let mut machine = Machine::new();
    machine.port(PORT, "Ethernet");
    machine.set(
        "class/infiniband/mlx5_0",
        &[("node_type", "4: RNIC"), ("device/net/eth0/dev_port", "0")],
    );
    machine.interface("eth0", &[("upper_eth0.7", "")]);
    machine.interface("eth0.7", &[]);
    machine.address("eth0.7", 1);
    machine.expect("port", Level::Ok, "iWARP, active, 100 Gb/sec, 192.0.2.1 on eth0.7", None);
    machine.set("class/net", &[("eth0/flags", "0x1002"), ("eth0.7/flags", "0x1002")]);
    machine.expect("port", Level::Warn, "eth0 is down", Some("ip link set dev eth0 up"));
}

#[test]
fn having_no_rdma_is_no_fault_and_a_card_gets_its_driver() {
    let machine = Machine::new();
    machine.set("bus/pci/drivers/mlx5_core", &[("bind", "")]);
    let bare = System { verbs: None, memlock_bytes: Some(65536), ..machine.system() };
    expect(&bare, "rdma", Level::Note, "only tcp://", None);
    assert!(machine::check(&bare, None).iter().all(|it| it.level <= Level::Note));
    machine.set("bus/pci/drivers/mlx5_core", &[("0000:3b:00.0", "")]);
    machine.expect("rdma", Level::Note, "driver", Some("modprobe mlx5_ib"));
}

#[test]
fn missing_libraries_fail_only_an_rdma_address_and_name_the_distributions_packages() {
    for (os_release, fix) in [
        ("ID=ubuntu\nID_LIKE=debian", Some("sudo apt-get install librdmacm1 ibverbs-providers")),
        ("ID=\"rocky\"\nID_LIKE=\"rhel centos\"", Some("sudo dnf install librdmacm libibverbs")),
        ("ID=arch\nBUILD_ID=debian", None),
    ] {
        let distribution = Distribution::of(os_release);
        let system =
            System { verbs: None, is_root: false, distribution, ..Machine::infiniband().system() };
        expect(&system, "verbs", Level::Warn, "cannot be loaded", fix);
        let worst =
            |transport| machine::check(&system, Some(transport)).iter().map(|it| it.level).max();
        assert_eq!(
            [Transport::Rdma, Transport::Tcp].map(worst),
            [Level::Fail, Level::Ok].map(Some)
        );
    }
}

#[test]
fn drives_and_cores_are_placed_against_the_rdma_nic() {
    let mut machine = Machine::infiniband();
    let nodes = [("node0/cpulist", "0-1,4"), ("node8/cpulist", "2-3,5"), ("node252/cpulist", "")];
    machine.set("devices/system/node", &nodes);
    machine.expect("numa", Level::Note, "2 nodes", None);
    machine.ipoib("ib0", "c1");
    machine.set("class/net/ib0", &[("device/numa_node", "8")]);
    machine.interface("management", &[("device/numa_node", "0")]);
    machine.address("ib0", 1);
    machine.address("management", 2);
    for (name, transport, node) in
        [("nvme0", "pcie", "0"), ("nvme1", "pcie", "8"), ("nvme2", "rdma", "8")]
    {
        machine
            .set(&format!("class/nvme/{name}"), &[("transport", transport), ("numa_node", node)]);
    }
    machine.expect("numa", Level::Ok, "ib0, nvme1, near cores 2-3,5", None);
    machine.expect("numa", Level::Note, "nvme0, with no NIC", None);
    let confined =
        |cores: &[usize]| System { cores: cores.iter().copied().collect(), ..machine.system() };
    expect(&confined(&[0, 1, 4]), "numa", Level::Warn, "may not run", Some("taskset -pc 2-3,5 $$"));
    expect(&confined(&[0, 3]), "numa", Level::Ok, "near cores", None);
}

#[test]
fn each_cause_of_a_missing_ring_is_told_apart() {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    let sysctl = Some("sysctl kernel.io_uring_disabled=0");
    for (release, kind, ring_disabled, is_admin, has_seccomp_filter, words, fix) in [
        ("5.15.0-91-generic", InvalidInput, 0, true, false, "too old", None),
        ("6.0.19", InvalidInput, 0, true, true, "too old", None),
        ("6.12.1", PermissionDenied, 2, true, true, "is 2", sysctl),
        ("6.12.1", PermissionDenied, 1, false, false, "is 1", sysctl),
        ("6.12.1", PermissionDenied, 1, true, true, "seccomp", None),
        ("6.12.1", PermissionDenied, 0, true, false, "security module", None),
        ("10.0", Unsupported, 0, true, false, "built without", None),
    ] {
        let system = System {
            release: release.into(),
            ring_error: Some(io::Error::from(kind)),
            ring_disabled,
            is_admin,
            has_seccomp_filter,
            ..Machine::new().system()
        };
        expect(&system, "io_uring", Level::Fail, words, fix);
    }
}

#[test]
fn a_module_that_the_kernel_lacks_is_not_offered() {
    let machine = Machine::new();
    let folder = machine.sysfs.path().join("modules");
    assert_eq!(system::modules(&folder), None);
    machine.set("modules", &[("modules.dep", "kernel/fs/fuse/fuse.ko.xz: kernel/ublk_drv.ko.xz")]);
    let modules = system::modules(&folder);
    let system = System {
        modules,
        fuse: DeviceFile::NoDriver,
        ublk: DeviceFile::NoDriver,
        ..machine.system()
    };
    expect(&system, "fuse", Level::Warn, "not loaded", Some("modprobe fuse"));
    expect(&system, "ublk", Level::Warn, "no ublk_drv module", None);
}

#[test]
fn a_shell_takes_any_name_in_a_fix_as_one_word() {
    for name in ["eth0", "", "a b", "it's", "$(echo x)", "a;b", "*", "tcp://[::1]:4420", "~", "\\"]
    {
        let script = format!("printf '<%s>' {}", remedy::quoted(name));
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("<{name}>"));
    }
}
