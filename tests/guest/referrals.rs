//! One view of a cluster: hosts that follow referrals and change events.

use std::fs;
use std::os::unix::fs::symlink;

use farblock::Address;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::referrals::{
    NO_POLLING, files, node, refer, set, subsystems, wait_for_files, wait_for_paths,
};
use farblock_tests::{HOST, MIB, Mount, NQN, Scratch, Target, Transport};
use farblock_tests::{farblock, kernel, lab, run, sh};

fn at(transport: Transport, port: u16) -> String {
    format!("{transport}://{}:{port}", lab::IP)
}

/// What the kernel's host is connected to over fabrics, once for each controller.
fn kernel_controllers() -> Vec<String> {
    let folders = fs::read_dir("/sys/class/nvme-fabrics/ctl").unwrap().flatten();
    let nqn = |folder: fs::DirEntry| fs::read_to_string(folder.path().join("subsysnqn")).ok();
    let mut nqns = Vec::from_iter(folders.filter_map(nqn).map(|nqn| nqn.trim().to_owned()));
    nqns.sort();
    nqns
}

fn linux_follows_farblockd(transport: Transport, first: &Target) {
    const ID: &str = "3b1c6e0a-41f7-4d52-8c19-6a5d2e7f9b04";
    let nvme =
        |verb| run(format!("nvme {verb} -t {transport} -a {} -s 4430 -q {HOST} -I {ID}", lab::IP));
    nvme("connect-all").succeeds().says(&["failed to write"]);
    assert_eq!(kernel_controllers(), ["a", "b", "c"]);
    run("nvme disconnect-all").succeeds();

    nvme("discover --persistent").succeeds();
    let mut monitor = run("bash -c").arg("exec udevadm monitor --kernel --property >&2").spawn();
    monitor.wait_for_log(|log| log.contains("KERNEL - ").then_some(()));
    refer(first, &at(transport, 4438));
    monitor.wait_for_log(|log| log.contains("NVME_AEN=0x70f002").then_some(()));
    assert!(nvme("discover").succeeds().text().contains("4438"));
    first.ask(format!("referral remove {}", at(transport, 4438))).succeeds();
    run("nvme disconnect-all").succeeds();
}

/// Has port `port` of the kernel's target refer to `address`, and gives the referral's folder.
fn kernel_referral(port: usize, address: &str) -> String {
    let address: Address = address.parse().unwrap();
    let folder = format!("/sys/kernel/config/nvmet/ports/{port}/referrals/{}", address.port());
    fs::create_dir(&folder).unwrap();
    for (name, value) in [
        ("addr_trtype", &*address.transport().to_string()),
        ("addr_adrfam", "ipv4"),
        ("addr_traddr", address.host()),
        ("addr_trsvcid", &address.port().to_string()),
        ("enable", "1"),
    ] {
        fs::write(format!("{folder}/{name}"), value).unwrap();
    }
    folder
}

fn farblock_follows_linux(port: usize, transport: Transport, nodes: &[Target]) {
    let (address, own) = (lab::address(transport), "nqn.2026-12.org.example_test-n1");
    let mount = Mount::start(&format!("{address} {NO_POLLING}"));
    assert_eq!(files(&mount), set(&[own]));
    let referral = kernel_referral(port, nodes[1].address(transport));
    wait_for_files(&mount, &[own, "a-n1", "b-n1", "c-n1"]);
    wait_for_paths(&mount, "c", &[(nodes[2].address(transport), "live")]);
    assert_same(&fs::read(mount.file("c", 1)).unwrap(), &pattern(b'c'.into(), MIB));

    let found = farblock(format!("discover {address} --json --keep-alive 60")).succeeds();
    assert_eq!(subsystems(&found), set(&[NQN, "a", "b", "c"]));
    assert_eq!(found.json()["unanswered"].as_array().unwrap().len(), 2, "{found}");

    fs::remove_dir(referral).unwrap();
    wait_for_files(&mount, &[own]);
    // To this host the guest's own address is as good as another machine's.
    let referrals = ["0.0.0.0:4431", "127.0.0.1:4439"]
        .map(|place| kernel_referral(port, &format!("{transport}://{place}")));
    wait_for_files(&mount, &[own, "a-n1", "b-n1", "c-n1"]);
    let alone = farblock(format!("discover {address} --no-referrals")).succeeds().text();
    assert!(alone.contains(&at(transport, 4431)) && !alone.contains(":4439"), "{alone}");
    referrals.iter().for_each(|referral| fs::remove_dir(referral).unwrap());
    wait_for_files(&mount, &[own]);
    let link = format!("/sys/kernel/config/nvmet/ports/{port}/subsystems/more");
    symlink("/sys/kernel/config/nvmet/subsystems/more", &link).unwrap();
    wait_for_files(&mount, &[own, "more-n1"]);
    fs::remove_file(link).unwrap();
    wait_for_files(&mount, &[own]);
    mount.stop();
}

#[test]
#[ignore = "make test-guest"]
fn linux_and_farblock_follow_each_others_referrals_and_events() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let nodes = [("a", 4430), ("b", 4431), ("c", 4432)].map(|(name, port)| {
            let [rdma, tcp] = lab::TRANSPORTS.map(|transport| at(transport, port));
            node(&scratch, name).listen(&[&rdma, &tcp]).start()
        });
        // A ring, a short loop, and a dead node that comes before a live one.
        for (from, port) in [(0, 4431), (1, 4429), (1, 4430), (1, 4432), (2, 4430)] {
            lab::TRANSPORTS.iter().for_each(|&transport| refer(&nodes[from], &at(transport, port)));
        }
        lab::TRANSPORTS.iter().for_each(|&transport| linux_follows_farblockd(transport, &nodes[0]));

        let _target = kernel::Target::start(lab::DRIVE);
        sh(format!(
            "cd /sys/kernel/config/nvmet/subsystems; mkdir more more/namespaces/1
             echo 1 > more/attr_allow_any_host; cd more/namespaces/1
             echo -n {} > device_path; echo 1 > buffered_io; echo 1 > enable",
            scratch.file("more", vec![0; MIB])
        ));
        for (port, transport) in lab::TRANSPORTS.into_iter().enumerate() {
            farblock_follows_linux(port, transport, &nodes);
        }
    });
}
