//! TLS between Farblock and Linux, in both directions. Linux 6.12 has SHA-256 and nvme-cli's older
//! derivation. Debian's newest kernel adds SHA-384, the RFC's derivation and secure concatenation.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use farblock::blocking::Namespace;
use farblock::{DhchapKey, Options, TlsKey};
use farblock_tests::Transport::Tcp;
use farblock_tests::data::{Direct, pattern};
use farblock_tests::fixtures::tls::{key, options, serve};
use farblock_tests::{HOST, KIB, Load, NQN, Process, Run, Scratch, Target};
use farblock_tests::{farblock, kernel, lab, repository, run, sh, wait_until};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, eth, sockopt};

const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// The kernel's helper for handshakes, and an nvme-cli that knows TLS.
struct Linux {
    tools: String,
    scratch: Scratch,
    _tlshd: Process,
}

fn with_linux(release: &str, case: impl FnOnce(&Linux)) {
    let tools = || {
        let script = Run::new(repository().join("tests/lab/tls-tools")).arg(release);
        script.deadline(Duration::from_secs(900)).succeeds().text()
    };
    if !lab::is_guest() && lab::is_available() {
        tools();
    }
    lab::in_guest_with_linux(release, || {
        let (tools, scratch) = (tools(), Scratch::new());
        sh("modprobe tls");
        let settings = "[debug]\nloglevel=1\n[authenticate]\nkeyrings=.nvme\n\
                        [authenticate.client]\n[authenticate.server]\n";
        let file = scratch.file("tlshd.conf", settings);
        let mut tlshd = run(format!("{tools}/tlshd --stderr --config {file}")).spawn();
        tlshd.wait_for_log(|log| log.contains("Built from").then_some(()));
        let found = env::split_paths(&env::var_os("PATH").unwrap())
            .map(|it| it.join("nvme"))
            .find(|it| it.exists());
        let nvme = found.unwrap().display().to_string();
        sh(format!("mount --bind {tools}/nvme {nvme}"));
        case(&Linux { tools, scratch, _tlshd: tlshd });
        sh(format!("umount {nvme}"));
    });
}

impl Linux {
    /// Makes a key with `farblock`, and gives its file.
    fn new_key(&self, name: &str, flags: &str) -> String {
        key(format!("generate {} {flags}", self.scratch.path(name)));
        self.scratch.path(name)
    }

    /// Makes the first key of a file the only one that the kernel has. `flags` are nvme-cli's.
    fn use_key(&self, file: &str, flags: &str) {
        let old = fs::read_to_string("/proc/keys").unwrap();
        for subsystem in [NQN, DISCOVERY] {
            let (key, names) =
                (first_key(file), format!("--hostnqn {HOST} --subsysnqn {subsystem}"));
            run(format!("nvme check-tls-key --insert --keydata {key} {names} {flags}")).succeeds();
        }
        for serial in old.lines().filter(|it| it.contains(" psk ")).map(|it| &it[..8]) {
            // One that an earlier call has unlinked may still be listed.
            run(format!("{}/keyctl unlink 0x{serial} %:.nvme", self.tools)).output();
        }
    }
}

fn first_key(file: &str) -> String {
    fs::read_to_string(file).unwrap().lines().next().unwrap().into()
}

/// Every packet in the guest.
struct Capture(OwnedFd);

impl Capture {
    /// Whether any packet shows the data that `transfer` writes and reads.
    fn shows_data(transfer: impl FnOnce(&[u8])) -> bool {
        let capture =
            Self(net::socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL)).unwrap());
        sockopt::set_socket_recv_buffer_size_force(&capture.0, 64 << 20).unwrap();
        let marker = &pattern(7, 512)[..32];
        transfer(&marker.repeat(2 * KIB));
        let (mut packet, mut bytes, mut is_shown) = (vec![0; 1 << 17], 0, false);
        while let Ok((count, _)) = net::recv(&capture.0, &mut packet, RecvFlags::DONTWAIT) {
            bytes += count;
            is_shown |= packet[..count].windows(marker.len()).any(|it| it == marker);
        }
        assert!(bytes > 128 * KIB, "the capture has missed the transfer");
        is_shown
    }
}

fn is_seen_on(disk: &str) -> bool {
    Capture::shows_data(|data| {
        Direct::open(disk).write(0, data);
        Direct::open(disk).assert_holds(0, data);
    })
}

/// Ends the host's connections, and waits until it is back with its key of this `age`.
fn reconnects_with(target: &Target, age: &str) {
    target.ask(format!("host disconnect {NQN} {HOST}")).succeeds();
    wait_until("Linux to reconnect", || {
        target.controllers().iter().any(|it| it["key"] == age && it["encrypted"] == true)
    });
}

fn tls_target(keys: &str) -> Target {
    serve(lab::DRIVE, keys).listen(&[&lab::address(Tcp)]).listener_keys("tls = true").start()
}

/// Linux's host writes and checks data across a restart of `farblockd`, and after `meanwhile`.
fn load_farblockd(
    target: &mut Target,
    flags: &str,
    meanwhile: impl FnOnce(&mut Target, &kernel::Host),
) {
    let host = kernel::Host::connect_with(target.tcp(), NQN, HOST, &format!("-i 2 {flags}"));
    assert!(!is_seen_on(&host.disk(1)));
    let load = Load::start(&host.disk(1));
    host.assert_undisturbed();
    meanwhile(target, &host);
    load.wait_for_progress();
    target.kill();
    target.restart();
    host.wait_until_live();
    load.wait_for_progress();
    Direct::open(lab::DRIVE).assert_holds(0, &load.finish());
    assert!(target.process.log().contains("over TLS"));
}

/// `farblock` writes and checks data across a restart of the port of Linux's target.
fn load_linux(target: &kernel::Target, options: Options) {
    let paths = [target.namespace(Tcp).parse().unwrap()];
    let options = options.keep_alive(Duration::from_secs(10));
    let disk = Arc::new(Namespace::connect_with(&paths, &options).unwrap());
    assert!(!Capture::shows_data(|data| {
        let mut read = vec![0; data.len()];
        disk.write_at(0, data).unwrap();
        disk.read_at(0, &mut read).unwrap();
        assert!(read == data);
    }));
    let load = Load::on(&disk);
    target.close_port(0);
    target.open_port(0);
    load.wait_for_progress();
    Direct::open(lab::DRIVE).assert_holds(0, &load.finish());
    assert!(disk.paths()[0].is_encrypted);
}

fn linux_target(treq: &str) -> kernel::Target {
    let target = kernel::Target::start_at(lab::DRIVE, &[lab::address(Tcp)]);
    target.allow_only_the_host();
    target.set_tls(0, treq);
    target
}

#[test]
#[ignore = "make test-guest"]
fn linux_6_12_and_farblock_connect_to_each_other_and_a_key_rotates() {
    with_linux("6.12", |linux| {
        let file = linux.new_key("key", "--tls");
        let plain = serve(lab::DRIVE, "").start();
        assert!(is_seen_on(&kernel::Host::connect(plain.tcp()).disk(1)));
        drop(plain);

        let mut target = tls_target(&format!("tls_key_file = '{file}'"));
        kernel::connect_command(target.tcp(), NQN, HOST).fails();
        linux.use_key(&file, "--identity 1");
        let log =
            run(format!("nvme discover -t tcp -a {} -s 4420 -q {HOST} --tls -o json", lab::IP));
        let entry = &log.succeeds().json()["records"][0];
        assert!(entry["treq"].as_str().unwrap().starts_with("required"), "{entry}");
        assert_eq!(entry["sectype"], "tls13");
        load_farblockd(&mut target, "--tls", |target, _| {
            key(format!("rotate {file}"));
            target.ask("reload").succeeds();
            reconnects_with(target, "old");
            linux.use_key(&file, "--identity 1");
            reconnects_with(target, "current");
            key(format!("retire {file}"));
        });
        linux.use_key(&file, "--identity 0");
        kernel::Host::connect_with(target.tcp(), NQN, HOST, "-i 1 --tls").disk(1);
        drop(target);

        let target = linux_target("required");
        let info =
            |file| farblock(format!("info {} --queues 1 --tls-key-file {file}", lab::address(Tcp)));
        info(&file).succeeds();
        let other = linux.new_key("other", "--tls");
        info(&other).fails().says(&["TLS"]);
        linux.use_key(&file, "--identity 1");
        load_linux(&target, options().tls_key(TlsKey::from_file(&file).unwrap()));
    });
}

#[test]
#[ignore = "make test-guest"]
fn the_newest_linux_and_farblock_connect_to_each_other_with_sha_384() {
    with_linux("newest", |linux| {
        let made = run("nvme gen-tls-key --hmac 2").succeeds().text();
        let file = linux.scratch.private_file("key", made);
        let mut target = tls_target(&format!("tls_key_file = '{file}'"));
        linux.use_key(&file, "--identity 1");
        load_farblockd(&mut target, "--tls", |_, _| ());
        drop(target);

        load_linux(&linux_target("required"), options().tls_key(TlsKey::from_file(&file).unwrap()));
    });
}

#[test]
#[ignore = "make test-guest"]
fn the_newest_linux_and_farblock_connect_to_each_other_by_secure_concatenation() {
    with_linux("newest", |linux| {
        let file = linux.new_key("key", "--hash sha256");
        let mut target = tls_target(&format!("dhchap_key_file = '{file}'"));
        let secret = format!("--dhchap-secret {}", first_key(&file));
        kernel::connect_command(target.tcp(), NQN, HOST).args(secret.split(' ')).fails();
        load_farblockd(&mut target, &format!("--concat {secret}"), |target, host| {
            key(format!("rotate {file}"));
            target.ask("reload").succeeds();
            let key_age = || target.controllers().pop().map(|it| it["key"].clone());
            assert_eq!(key_age().unwrap(), "old");
            let folder = host.device().replace("/dev", "/sys/class/nvme");
            fs::write(folder + "/dhchap_secret", first_key(&file)).unwrap();
            wait_until("Linux to prove the new key", || {
                key_age().is_some_and(|it| it == "current")
            });
            key(format!("retire {file}"));
        });
        drop(target);

        let target = linux_target("not required");
        target.set_for_host("dhchap_key", &first_key(&file));
        target.set_for_host("dhchap_dhgroup", "ffdhe2048");
        let options = options().dhchap_key(DhchapKey::from_file(&file).unwrap());
        load_linux(&target, options.secure_concatenation(true));
        target.set_for_host("dhchap_hash", "hmac(sha384)");
        let flags = format!("--concat --dhchap-key-file {file}");
        let shown =
            farblock(format!("info {} --queues 1 {flags}", target.namespace(Tcp))).succeeds();
        assert!(shown.text().contains("with TLS"));
    });
}
