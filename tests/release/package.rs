//! The Debian package's life under systemd, from installing to purging.

use std::fs;

use farblock_tests::lab::{self, DRIVE};
use farblock_tests::{Ceph, NQN, Run, Systemd, Transport, binaries, repository, sh, wait_until};

/// Where the package is built. The guest sees it at the same path.
const OUTPUT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/debian");

/// The guest's dpkg gets a database of its own, since this machine's takes it long to read.
const DPKG: &str = "dpkg --admindir=/var/lib/lab-dpkg";

const CONFIG: &str = "/etc/farblock/farblockd.toml";

const NEEDRESTART: &str = "/etc/needrestart/conf.d/farblock.conf";

const ATTACH: &str = "farblock-attach@db.service";

const BOTH: &str = "farblockd.service farblock-attach@db.service";

/// As in `configs/attach.conf`.
const DB: &str = "nqn.2026-12.org.example:db";

const NODE: &str = "nqn.2026-12.org.example:host1";

#[test]
#[ignore = "make test-install"]
fn the_package_serves_and_attaches_a_drive_under_systemd() {
    if !lab::is_guest() {
        if !fs::exists("/usr/bin/dpkg-deb").unwrap() {
            return lab::cannot_run("there is no dpkg-deb");
        }
        _ = fs::remove_dir_all(OUTPUT);
        let build = Run::new(repository().join("packaging/deb")).arg(binaries()).arg(OUTPUT);
        let build = build.arg(binaries().join("libfarblock_c.so"));
        build.env("DPKG_DEB_COMPRESSOR_TYPE", "none").succeeds();
        Ceph::unpack();
        sh(format!("dpkg-query --status libc6 libgcc-s1 >{OUTPUT}/status"));
    }
    lab::in_guest(|| {
        sh(format!(
            "mkdir -p /var/lib/lab-dpkg/{{info,updates}}; cp {OUTPUT}/status /var/lib/lab-dpkg"
        ));
        let system = Systemd::boot();
        installing_starts_and_exports_nothing(&system);
        let watchdog = || system.show("farblockd", "WatchdogTimestampMonotonic");
        let fed_at = watchdog();
        the_drive_is_exported_live(&system);
        the_sandbox_allows_srv_and_says_what_it_refuses(&system);
        both_kinds_of_pool_work_in_the_sandbox(&system);
        a_pool_in_ceph_works_in_the_sandbox(&system);
        the_attach_unit_gives_a_file_system_a_name(&system);
        wait_until("a sign of life for the watchdog", || watchdog() != fed_at);
        a_reload_changes_the_paths_under_the_mount(&system);
        the_units_use_tls_and_rotate_its_key(&system);
        an_upgrade_restarts_nothing(&system);
        killed_services_come_back_under_the_mount(&system);
        shutdown_unmounts_then_detaches_then_stops_the_rest(system);

        let system = Systemd::boot();
        booting_mounts_the_file_system(&system);
        purging_keeps_the_state_and_the_configuration(&system);
    });
}

fn install(system: &Systemd) -> String {
    system.sh(format!("{DPKG} --install {OUTPUT}/*.deb")).text()
}

fn installing_starts_and_exports_nothing(system: &Systemd) {
    install(system);
    let state = system.run("systemctl is-active farblockd || systemctl is-enabled farblockd");
    assert_eq!(state.fails().text(), "inactive\ndisabled");
    // It passes over an unknown key with a warning.
    let verdict = system.sh(format!("systemd-analyze verify --man=no {BOTH}"));
    assert!(!verdict.stderr.contains("farblock"), "{verdict}");
    let example = repository().join("initiator/c/examples/copy.c");
    system.sh(format!(
        "ls /usr/lib/*/pkgconfig/farblock.pc; cc {} -lfarblock -o /run/copy",
        example.display()
    ));
    system.run("/run/copy").output().exited(2).says(&["usage"]);
    let agent = system.sh("test -f /usr/share/doc/farblock/configs/cluster/pacemaker.xml
         crm_resource --show-metadata ocf:farblock:Target");
    assert!(agent.text().contains(r#"<action name="promote""#), "{agent}");

    system.sh("systemctl enable --now farblockd");
    let status = system.sh("farblockd status --json").json();
    assert_eq!(status["subsystems"].as_array().unwrap().len(), 0, "{status}");
    let [listener] = &status["listeners"].as_array().unwrap()[..] else { panic!("{status}") };
    assert_eq!(listener["address"], "tcp://127.0.0.1:4420");
}

fn the_drive_is_exported_live(system: &Systemd) {
    let (pid, address) = (system.show("farblockd", "MainPID"), lab::address(Transport::Rdma));
    system.sh(format!(
        "chown daemon:adm {CONFIG}; chmod 640 {CONFIG}
         farblockd subsystem add {DB}
         farblockd host add {DB} {NODE}
         farblockd namespace add {DB} /dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_lab0
         farblockd listener add {address}"
    ));
    assert_eq!(sh(format!("stat -c '%U:%G %a' {CONFIG}")).text(), "daemon:adm 640");
    let good = fs::read_to_string(CONFIG).unwrap();
    assert!(good.contains("# Edit this file") && good.contains(NODE), "{good}");

    let more = format!("{good}\n[[subsystem]]\nnqn = \"{NQN}\"\nallow_any_host = true\n");
    let refused = format!("{more}[[subsystem.namespace]]\nid = 1\npath = \"{DRIVE}\"\n");
    fs::write(CONFIG, refused).unwrap();
    system.run("systemctl reload farblockd").fails();
    assert!(!system.sh("farblockd status").text().contains(NQN));
    fs::write(CONFIG, more).unwrap();
    assert!(system.sh("systemctl reload farblockd; farblockd status").text().contains(NQN));
    assert_eq!(system.show("farblockd", "MainPID"), pid);
}

fn the_sandbox_allows_srv_and_says_what_it_refuses(system: &Systemd) {
    let add = |path| system.run(format!("farblockd namespace add {NQN} {path} --size 8M"));
    add("/srv/scratch.img").succeeds();
    for path in ["/opt/scratch.img", "/tmp/scratch.img"] {
        add(path).fails().says(&[path, "read-only"]);
    }
    let held = format!(
        "truncate -s 8M /srv/held; flock /srv/held farblockd namespace add {NQN} /srv/held"
    );
    system.run(held).fails().says(&["in use by process"]);
}

fn both_kinds_of_pool_work_in_the_sandbox(system: &Systemd) {
    system.sh("modprobe -a loop dm-thin-pool; truncate -s 128M /run/pv; mkdir /srv/volumes
         echo 'activation { monitoring = 0 }' >/etc/lvm/lvmlocal.conf
         vgcreate vg $(losetup --find --show /run/pv)
         lvcreate --type thin-pool -n thin -L 64m vg
         farblockd pool add files --directory /srv/volumes
         farblockd pool add fast --lvm vg/thin");
    system.sh(format!(
        "farblockd volume create small --size 1M --pool files
         farblockd volume create web --size 16M --pool fast --allow-host {NODE}
         mkfs.ext4 -q -L tenant /run/tenant 8M
         farblock write {}/web --host-nqn {NODE} </run/tenant
         farblockd snapshot create web monday",
        lab::address(Transport::Rdma)
    ));
    system.sh("farblockd volume export web@monday | farblockd volume import copy --pool fast
         cmp -n 8M /run/tenant $(farblockd volume show copy | sed -n 's/^path *//p')
         udevadm trigger --settle --subsystem-match block
         test ! -e /dev/disk/by-label/tenant");
    system.sh("farblockd pool remove fast --force; farblockd pool remove files; vgchange -an vg; losetup -D");
}

/// Ceph's files are where the manual puts them.
fn a_pool_in_ceph_works_in_the_sandbox(system: &Systemd) {
    let ceph = Ceph::start();
    let (conf, keyring) =
        (fs::read(ceph.conf()).unwrap(), ceph.run("ceph auth get client.farblock").succeeds());
    system.run("mkdir -p /etc/ceph; grep -v keyring >/etc/ceph/ceph.conf").input(&conf).succeeds();
    system.run("cat >/etc/ceph/ceph.client.farblock.keyring").input(&keyring.stdout).succeeds();
    system.sh(format!(
        "systemctl set-environment LD_LIBRARY_PATH={}; systemctl restart farblockd
         systemctl unset-environment LD_LIBRARY_PATH
         farblockd pool add cluster --rbd rbd --ceph-user farblock --lease 30s
         farblockd volume create shared --size 8M --allow-host {NODE}
         farblock write {1}/shared --host-nqn {NODE} </run/tenant
         farblock read {1}/shared --host-nqn {NODE} | cmp - /run/tenant
         farblockd pool remove cluster --force",
        ceph.library_path(),
        lab::address(Transport::Rdma)
    ));
}

fn the_attach_unit_gives_a_file_system_a_name(system: &Systemd) {
    system.sh(format!(
        "cp /usr/share/doc/farblock/configs/attach.conf /etc/farblock/attach/db.conf
         echo '/dev/farblock/db /data ext4 _netdev,nofail 0 2' >/etc/fstab
         systemctl enable --now {ATTACH}
         udevadm wait /dev/farblock/db
         mkfs.ext4 -q -L far -E nodiscard,lazy_journal_init /dev/farblock/db 64M
         systemctl start data.mount
         addpart /dev/farblock/db 1 1048576 2048
         udevadm wait /dev/disk/by-label/far /dev/farblock/db-part1
         head -c 2M /dev/urandom | tee /opt/first >/data/first"
    ));
    let status = system.sh("farblockd status --json").json();
    let db = &status["subsystems"][0];
    assert_eq!(db["controllers"][0]["transport"], "rdma", "{status}");
    let uuid = db["namespaces"][0]["uuid"].as_str().unwrap();
    sh(format!("test /dev/disk/by-id/farblock-{uuid} -ef /dev/farblock/db"));

    let address = lab::address(Transport::Rdma);
    let connect = |rest| system.run(format!("farblock connect --host-nqn {NODE} {address}/{rest}"));
    connect(format!("{NQN} --name db")).fails().says(&["db is the name of /dev/ublkb0", "another"]);
    connect(format!("{DB} --name other")).fails().says(&["not named other", "disconnect it"]);
}

fn a_reload_changes_the_paths_under_the_mount(system: &Systemd) {
    let (pid, file) = (system.show(ATTACH, "MainPID"), "/etc/farblock/attach/db.conf");
    let paths = || {
        let list = system.sh("farblock list --json").json();
        list["attachments"][0]["subsystems"][0]["paths"].as_array().unwrap().clone()
    };
    let (text, before) = (fs::read_to_string(file).unwrap(), paths().len());
    let address = format!("rdma://eth0@{}:4420", lab::IP);
    fs::write(file, format!("{text}\nNAMESPACE=\"{address}/{DB}/1\"\n")).unwrap();
    system.sh(format!("systemctl reload {ATTACH}"));
    assert!(matches!(&paths()[..], [it] if it["address"] == *address && it["state"] == "live"));
    fs::write(file, text).unwrap();
    system.sh(format!("systemctl reload {ATTACH}"));
    assert_eq!((paths().len(), system.show(ATTACH, "MainPID")), (before, pid));
}

fn the_units_use_tls_and_rotate_its_key(system: &Systemd) {
    let (address, unit) = (format!("tcp://{}:4421", lab::IP), "farblock-attach@tls.service");
    let (host, key) = ("nqn.2026-12.org.example:host2", "/etc/farblock/host.tls");
    let uses = |age: &str| {
        let status = system.sh("farblockd status --json").json();
        let mut all = status["subsystems"][1]["controllers"].as_array().unwrap().iter();
        all.any(|it| it["encrypted"] == true && it["key"] == age)
    };
    system.sh(format!(
        "farblock key generate --tls {key}
         farblockd listener add {address} --tls
         farblockd host define {host} --tls-key-file {key}
         printf '%s\\n' NAMESPACE={address}/{NQN}/1 \\
             'OPTIONS=\"--host-nqn {host} --tls-key-file {key}\"' >/etc/farblock/attach/tls.conf
         systemctl start {unit}
         farblock key rotate {key}
         systemctl reload farblockd"
    ));
    assert!(uses("old"));
    system.sh(format!("systemctl reload {unit}"));
    wait_until("the unit to use the new key", || uses("current"));
    system.sh(format!(
        "systemctl stop {unit}; rm /etc/farblock/attach/tls.conf
         farblockd host delete {host}; farblockd listener remove {address}; rm {key}"
    ));
}

fn an_upgrade_restarts_nothing(system: &Systemd) {
    let look = || (system.show(BOTH, "MainPID"), fs::read_to_string(CONFIG).unwrap());
    let (before, said) = (look(), install(system));
    assert!(said.contains("old version until you restart"), "{said}");
    assert_eq!(look(), before);

    // needrestart evaluates each such file as Perl, and skips a unit whose pattern has the value 0.
    let skipped = system.sh(format!(
        r#"perl -we 'use strict; my %nrconf = (override_rc => {{ qr(^dbus) => 0 }});
             eval `cat {NEEDRESTART}`; die $@ if $@; my $rules = $nrconf{{override_rc}};
             for my $unit (@ARGV) {{
                 print "$unit " if grep {{ $unit =~ /$_/ && !$rules->{{$_}} }} keys %$rules;
             }}' {BOTH} ssh.service dbus.service"#
    ));
    assert_eq!(skipped.text(), format!("{BOTH} dbus.service"));
}

fn killed_services_come_back_under_the_mount(system: &Systemd) {
    let mount = system.show("data.mount", "InvocationID");
    assert_eq!(system.show(BOTH, "NRestarts"), "0 0");
    system.sh(format!(
        "systemctl kill --signal=KILL {BOTH}
         dd if=/opt/first of=/data/first bs=64k count=1 oflag=direct conv=notrunc,fsync"
    ));
    wait_until("the restarts", || system.show(BOTH, "ActiveState") == "active active");
    assert!(system.show(BOTH, "NRestarts").split(' ').all(|count| count != "0"));
    assert_eq!(system.show("data.mount", "InvocationID"), mount);
}

fn shutdown_unmounts_then_detaches_then_stops_the_rest(system: Systemd) {
    // systemd takes the second mount for a local one, and would leave it until the end.
    system.sh("mkdir /by-hand; mount /dev/farblock/db /by-hand
         head -c 2M /dev/urandom | tee /opt/last >/data/last");
    let log = system.power_off();
    let at = |words| log.rfind(words).unwrap_or_else(|| panic!("no {words:?} in\n{log}"));
    for (first, then) in [
        ("Unmounted data.mount", "Stopping farblock-attach@db"),
        ("Stopped farblock-attach@db", "Stopping farblockd"),
        ("stopped, with every write flushed", "Stopped farblockd"),
        ("Stopped farblockd", "Stopping lab-network"),
    ] {
        assert!(at(first) < at(then), "{then:?} is before {first:?} in\n{log}");
    }
    assert!(!log.contains("ordering cycle"), "{log}");
    assert!(!fs::exists("/dev/ublkb0").unwrap(), "{log}");
    let header = sh(format!("dumpe2fs -h {DRIVE}")).text();
    assert!(
        header.contains("has_journal") && !header.contains("needs_recovery"),
        "{header}\n{log}"
    );
    sh(format!("debugfs -R 'cat last' {DRIVE} | cmp - /opt/last"));
}

fn booting_mounts_the_file_system(system: &Systemd) {
    wait_until("the mount", || system.has("/data/first"));
    system.sh("cmp /opt/first /data/first; cmp /opt/last /data/last");
    // The order was right if the first try worked.
    assert_eq!(system.show(BOTH, "NRestarts"), "0 0");
}

fn purging_keeps_the_state_and_the_configuration(system: &Systemd) {
    let purge = || system.run(format!("{DPKG} --purge farblock"));
    purge().fails().says(&["may be in use", &format!("systemctl stop {ATTACH}")]);
    let detach = "farblock disconnect --unmount /dev/farblock/db";
    system.run(format!("cd /data; {detach}")).fails().says(&["/data", "busy", "release it"]);
    system
        .run(format!("mount -t tmpfs over /data; trap 'umount /data' EXIT; {detach}"))
        .fails()
        .says(&["/data", "mounted over it"]);
    system.sh(format!("test -e /data/first; systemctl stop {ATTACH}; test ! -e /data/first"));
    assert_eq!(system.show(ATTACH, "Result"), "success");

    let kept =
        || sh("find /etc/farblock /var/lib/farblock -type f -exec md5sum {} + | sort").text();
    // The daemon notes its clean stop in the state folder, so only names are compared across it.
    let names = || sh("find /etc/farblock /var/lib/farblock -type f | sort").text();
    let while_running = names();
    system.sh(format!("{DPKG} --remove farblock"));
    assert_eq!(names(), while_running);
    let before = kept();
    assert!(before.contains("/drives/") && before.contains("db.conf"), "{before}");
    purge().succeeds();
    assert_eq!(kept(), before);
    assert!(!system.has(NEEDRESTART));
    assert_eq!(system.show("farblockd", "ActiveState"), "inactive");
    assert_eq!(sh("find /etc/systemd /usr/bin/ -name 'farblock*'").text(), "");
}
