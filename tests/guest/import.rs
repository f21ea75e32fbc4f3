//! `farblockd import`, from the kernel's target to ours under a connected host.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use farblock_tests::data::{Direct, pattern};
use farblock_tests::kernel::{self, disk_attribute};
use farblock_tests::{MIB, OTHER_HOST, Transport, farblockd, lab, repository, run, sh};
use farblock_tests::{wait_for, wait_until};
use serde_json::Value;

const ROOT: &str = "/sys/kernel/config/nvmet";

const NQN: &str = "nqn.2026-12.org.example:db";

const HOST: &str = "nqn.2026-12.org.example:node1";

/// Does as `nvmetcli restore`, which Debian 12 lacks.
fn restore(saved: &Value) {
    let list = |value: &Value| value.as_array().unwrap().clone();
    let make = |folder: String, saved: &Value, groups: &[&str]| {
        let folder = Path::new(ROOT).join(folder);
        fs::create_dir_all(&folder).unwrap();
        for group in groups {
            // The kernel takes `tsas` only once it knows `trtype`.
            let mut values = Vec::from_iter(saved[group].as_object().unwrap());
            values.sort_by_key(|(name, _)| *name == "tsas");
            for (name, value) in values {
                fs::write(folder.join(format!("{group}_{name}")), value.as_str().unwrap()).unwrap();
            }
        }
        folder
    };
    let host = make(format!("hosts/{HOST}"), saved, &[]);
    let subsystem = make(format!("subsystems/{NQN}"), &saved["subsystems"][0], &["attr"]);
    symlink(host, subsystem.join("allowed_hosts").join(HOST)).unwrap();
    for namespace in list(&saved["subsystems"][0]["namespaces"]) {
        let folder = format!("subsystems/{NQN}/namespaces/{}", namespace["nsid"]);
        let folder = make(folder, &namespace, &["device", "ana"]);
        fs::write(folder.join("enable"), namespace["enable"].to_string()).unwrap();
    }
    for port in list(&saved["ports"]) {
        let folder = make(format!("ports/{}", port["portid"]), &port, &["addr", "param"]);
        for group in list(&port["ana_groups"]) {
            make(
                format!("ports/{}/ana_groups/{}", port["portid"], group["grpid"]),
                &group,
                &["ana"],
            );
        }
        symlink(&subsystem, folder.join("subsystems").join(NQN)).unwrap();
    }
}

/// Every identifier of the subsystem and its namespaces, as the target reports them now.
fn identity(host: &kernel::Host) -> Vec<Value> {
    let controller = host.report("id-ctrl");
    let mut all = Vec::from(["subnqn", "sn", "mn"].map(|key| controller[key].clone()));
    all.push(host.report("list-ns"));
    for id in [1, 2] {
        let namespace = host.report(&format!("id-ns -n {id}"));
        all.extend(["nsze", "nguid", "eui64", "anagrpid"].map(|key| namespace[key].clone()));
        all.push(namespace["lbafs"][0]["ds"].clone());
        let descriptors = host.nvme(&format!("ns-descs -n {id}")).succeeds().text();
        let mut descriptors = Vec::from_iter(descriptors.lines().filter(|it| it.contains("uid")));
        descriptors.sort();
        all.push(descriptors.into());
    }
    assert!(!all.contains(&Value::Null), "{all:?}");
    all
}

/// The ANA states of a host's paths to namespaces 1 and 2, which the kernel finds and names in any order.
fn ana_states(host: &kernel::Host) -> [String; 2] {
    let folder = host.device().replace("/dev", "/sys/class/nvme");
    ["1", "2"].map(|id| {
        wait_for("a path to the namespace", || {
            fs::read_dir(&folder).unwrap().find_map(|path| {
                let path = path.unwrap().path();
                let read = |name| Some(fs::read_to_string(path.join(name)).ok()?.trim().to_owned());
                read("nsid").filter(|own| own == id).and_then(|_| read("ana_state"))
            })
        })
    })
}

#[test]
#[ignore = "make test-guest"]
fn a_host_keeps_its_open_disks_when_farblock_takes_the_kernels_place() {
    lab::in_guest(|| {
        let file = repository().join("target-daemon/tests/nvmetcli.json");
        sh("modprobe -a nvmet nvmet-rdma nvmet-tcp; truncate -s 16M /run/scratch/file.img");
        restore(&serde_json::from_slice(&fs::read(&file).unwrap()).unwrap());
        let hosts =
            lab::TRANSPORTS.map(|it| kernel::Host::connect_with(&lab::address(it), NQN, HOST, ""));
        let paths = [1, 2].map(|id| hosts[1].disk(id));
        let disks = paths.each_ref().map(|path| Direct::open(path));
        for (seed, disk) in (1..).zip(&disks) {
            disk.write(MIB, &pattern(seed, MIB));
        }
        let seen = || {
            let numbers = paths.each_ref().map(|path| disk_attribute(path, "diskseq"));
            (identity(&hosts[1]), hosts.each_ref().map(ana_states), numbers)
        };
        let before = seen();
        assert_eq!(before.1, [["optimized", "inaccessible"], ["optimized", "non-optimized"]]);

        let imported = farblockd("import").arg(&file).succeeds().says(&["namespace 3", "disabled"]);
        assert!(!imported.stderr.contains("buffered_io"), "the running kernel knows: {imported}");
        fs::write("/run/scratch/farblock.toml", imported.stdout).unwrap();
        let clear = "rm ports/*/subsystems/*; rmdir subsystems/*/namespaces/*";
        run("bash -ec").arg(clear).within(ROOT).succeeds();
        wait_until("the host to notice", || hosts.iter().all(|it| it.attribute("state") != "live"));
        let mut target = farblockd("serve --config /run/scratch/farblock.toml").spawn();
        target.wait_for_log(|log| (log.matches("connected to").count() >= 2).then_some(()));
        for host in &hosts {
            host.wait_until_live();
            assert!((100..200).contains(&host.attribute("cntlid").parse().unwrap()));
        }
        for (seed, disk) in (1..).zip(&disks) {
            disk.assert_holds(MIB, &pattern(seed, MIB));
            disk.write(0, &pattern(seed + 2, MIB));
        }
        assert_eq!(seen(), before);
        assert!(!run("dmesg").succeeds().text().contains("identifiers changed"));
        kernel::connect_command(&lab::address(Transport::Tcp), NQN, OTHER_HOST).fails();

        drop((disks, hosts));
        target.stop();
        Direct::open(lab::DRIVE).assert_holds(0, &pattern(3, MIB));
        Direct::open("/run/scratch/file.img").assert_holds(0, &pattern(4, MIB));
    });
}
