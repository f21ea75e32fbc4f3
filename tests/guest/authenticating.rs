//! `farblock` authenticates to the kernel's target.

use std::fs;

use farblock::blocking::Namespace;
use farblock_tests::Transport::{Rdma, Tcp};
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::fixtures::authenticating::mutual;
use farblock_tests::{BlockDevice, HOST, KIB, NQN, Run, Scratch, Signal};
use farblock_tests::{binaries, farblock, kernel, lab, run, wait_until};

/// The kernel's target and its keys, with their files.
struct KeyedTarget {
    target: kernel::Target,
    scratch: Scratch,
}

impl KeyedTarget {
    fn start() -> Self {
        let target = kernel::Target::start(lab::DRIVE);
        target.allow_only_the_host();
        // The kernel then logs each exchange.
        fs::write("/proc/dynamic_debug/control", "file fabrics-cmd-auth.c +p").unwrap();
        Self { target, scratch: Scratch::new() }
    }

    /// Puts a key in the file of this name, in one step.
    fn save(&self, name: &str, key: &str) {
        fs::rename(self.scratch.private_file("draft", key), self.scratch.path(name)).unwrap();
    }

    /// Gives both ends a key. `name` is the kernel's: `dhchap_key` or `dhchap_ctrl_key`.
    fn share(&self, name: &str, key: &str) {
        self.save(name, key);
        self.target.set_for_host(name, key);
    }

    /// The flags for the files of these names.
    fn flags(&self, host: &str, controller: Option<&str>) -> String {
        let controller =
            controller.map(|it| format!("--dhchap-controller-key-file {}", self.scratch.path(it)));
        let (host, controller) = (self.scratch.path(host), controller.unwrap_or_default());
        format!("--queues 1 --keep-alive 60 --dhchap-key-file {host} {controller}")
    }
}

/// A key from `farblock`, which nvme-cli has checked.
fn our_key(transformation: usize) -> String {
    let hash = ["none", "sha256", "sha384", "sha512"][transformation];
    let generate = Run::new(binaries().join("farblock")).args(["key", "generate", "--transform"]);
    let key = generate.arg(hash).succeeds().text();
    assert!(key.starts_with(&format!("DHHC-1:0{transformation}:")));
    let checked = run(format!("nvme check-dhchap-key --key={key}")).succeeds().text();
    assert!(checked.contains(&format!("Key is valid (HMAC {transformation}")), "{checked}");
    key
}

fn nvme_cli_key(transformation: usize) -> String {
    run(format!("nvme gen-dhchap-key --hmac={transformation} --nqn={HOST}")).succeeds().text()
}

/// What the kernel has logged since the last call.
fn kernel_log() -> String {
    run("dmesg --read-clear").succeeds().text()
}

fn refusals_name_their_cause(keyed: &KeyedTarget) {
    let info = |transport, flags: String| {
        farblock(format!("info {} {flags}", keyed.target.namespace(transport)))
    };
    keyed.save("dhchap_key", &our_key(0));
    keyed.save("other", &our_key(0));
    let mutual = keyed.flags("dhchap_key", Some("other"));
    info(Tcp, mutual.clone()).fails().says(&["did not ask for authentication", "both keys"]);

    keyed.share("dhchap_key", &our_key(0));
    info(Tcp, mutual.clone()).fails().says(&["this host's key", "both ends the same"]);
    keyed.share("dhchap_ctrl_key", &our_key(0));
    for transport in lab::TRANSPORTS {
        info(transport, String::new()).fails().says(&["demands a key", "--dhchap-key-file"]);
        kernel_log();
        info(transport, keyed.flags("other", None)).fails().says(&["this host's key", HOST, NQN]);
        assert!(kernel_log().contains("host response mismatch"));
        info(transport, mutual.clone()).fails().says(&["failed to prove the controller key"]);
    }
}

fn every_hash_and_group_carries_data(keyed: &KeyedTarget) {
    let cases = [
        ("null", 32, Rdma, false),
        ("null", 48, Tcp, true),
        ("ffdhe2048", 64, Rdma, true),
        ("ffdhe3072", 32, Tcp, true),
        ("ffdhe4096", 48, Rdma, false),
        ("ffdhe6144", 64, Tcp, false),
        ("ffdhe8192", 48, Rdma, true),
    ];
    for (index, (group, hash_bytes, transport, is_mutual)) in cases.into_iter().enumerate() {
        keyed.share("dhchap_key", &nvme_cli_key(index % 4));
        keyed.share("dhchap_ctrl_key", &our_key(index % 4));
        keyed.target.set_for_host("dhchap_hash", &format!("hmac(sha{})", 8 * hash_bytes));
        keyed.target.set_for_host("dhchap_dhgroup", group);
        let data = pattern(index as u64, 64 * KIB);
        let flags = keyed.flags("dhchap_key", is_mutual.then_some("dhchap_ctrl_key"));
        kernel_log();
        // Without an NQN it goes through discovery, which asks for no key.
        farblock(format!("write {} {flags}", lab::address(transport))).input(&data).succeeds();
        Direct::open(lab::DRIVE).assert_holds(0, &data);

        let log = kernel_log();
        for queue in 0..2 {
            let logged = |words: &str| log.contains(&format!("qid {queue}{words}"));
            assert!(logged(&format!(": selected DH group {group}")), "{log}");
            assert!(logged(&format!(": data hl {hash_bytes} ")), "{log}");
            assert!(logged(" host authenticated"), "{log}");
            assert_eq!(logged(" ctrl authenticated"), is_mutual, "{log}");
        }
    }
    keyed.target.set_for_host("dhchap_dhgroup", "ffdhe2048");
}

fn live_queues_take_up_new_keys(keyed: &KeyedTarget) {
    let file = |name| keyed.scratch.path(name);
    let options = mutual(&file("dhchap_key"), &file("dhchap_ctrl_key"));
    for (seed, transport) in (10..).zip(lab::TRANSPORTS) {
        let paths = [keyed.target.namespace(transport).parse().unwrap()];
        let disk = Namespace::connect_with(&paths, &options).unwrap();
        let (data, mut read) = (pattern(seed, 4 * KIB), [0; 4 * KIB]);
        disk.write_at(0, &data).unwrap();
        let before = disk.paths();
        keyed.share("dhchap_key", &our_key(1));
        keyed.share("dhchap_ctrl_key", &our_key(2));
        kernel_log();
        // Clearing while the kernel logs would lose the lines between the read and the clear.
        let log = || run("dmesg").succeeds().text();
        disk.reauthenticate();
        wait_until("both queues to authenticate again", || {
            disk.read_at(0, &mut read).unwrap();
            let log = log();
            (0..2).all(|queue| log.contains(&format!("qid {queue} ctrl authenticated")))
        });
        disk.read_at(0, &mut read).unwrap();
        assert_same(&read, &data);
        let log = log();
        assert!(disk.paths() == before && !log.contains("Created"), "{log}");
    }
}

fn attachments_outlast_a_change_of_key(keyed: &KeyedTarget) {
    let (target, flags) = (&keyed.target, keyed.flags("dhchap_key", Some("dhchap_ctrl_key")));
    let mut device =
        BlockDevice::connect(&format!("{} {flags} --only-writer", target.namespace(Tcp)));
    let model = pattern(20, 64 * KIB);
    Direct::open(lab::DRIVE).write(0, &model);
    Direct::open(&device.path).assert_holds(0, &model);

    // The process that stays changes its folder.
    let (folder, paths) = (keyed.scratch.folder("mount"), target.namespace(Rdma));
    let relative = flags.replace(&keyed.scratch.path(""), "");
    farblock(format!("mount --background {paths} {folder} {relative}"))
        .within(keyed.scratch.path(""))
        .succeeds();

    let key = our_key(3);
    target.set_for_host("dhchap_key", &key);
    for port in 0..2 {
        target.close_port(port);
        target.open_port(port);
    }
    wait_until("the path to name the cause", || {
        device.listed()["subsystems"][0]["paths"][0]["error"].to_string().contains("host's key")
    });
    keyed.save("dhchap_key", &key);
    Direct::open(&device.path).assert_holds(0, &model);

    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    Direct::open(file.to_str().unwrap()).assert_holds(0, &model);
    Run::new(binaries().join("farblock")).args(["disconnect", &folder]).succeeds();

    device.signal(Signal::KILL);
    device.connect_again();
    Direct::open(&device.path).assert_holds(0, &model);
    // Its records and its process hold no key.
    let places = format!("/run/farblock-initiator /proc/{}/cmdline", device.pid());
    run(format!("grep -r -D skip -e DHHC -e {} {places}", &key[10..30])).fails();
}

#[test]
#[ignore = "make test-guest"]
fn to_the_kernels_target_with_every_hash_and_group() {
    lab::in_guest(|| {
        let keyed = KeyedTarget::start();
        refusals_name_their_cause(&keyed);
        every_hash_and_group_carries_data(&keyed);
        live_queues_take_up_new_keys(&keyed);
        attachments_outlast_a_change_of_key(&keyed);
    });
}
