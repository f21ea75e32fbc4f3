//! Real block devices and mounts, which take root.

use std::env;
use std::fs::{self, File};
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::{TempDir, tempdir};

use crate::daemon::{Daemon, subsystem};

/// A loop device over the file `disk`, in a folder that also has the mount point `mnt`.
struct Loop {
    dir: TempDir,
    node: String,
}

impl Loop {
    /// `None`, loudly, on a machine that can't make one. With `CI` set, that is a failure.
    fn new(sector_bytes: u32) -> Option<Self> {
        if File::options().write(true).open("/dev/loop-control").is_err() {
            let name = std::thread::current().name().unwrap_or_default().to_owned();
            let notice = format!("NOT RUN: {name}: it needs root and loop devices");
            assert!(env::var_os("CI").is_none(), "{notice}");
            // The test runner hides what `eprintln!` prints, but not this.
            io::stderr().write_all(format!("\n*** {notice}\n").as_bytes()).unwrap();
            return None;
        }
        let dir = tempdir().unwrap();
        let script =
            format!("mkdir mnt; truncate -s 32M disk; losetup -Pfb {sector_bytes} --show disk");
        Some(Self { node: shell(dir.path(), &script), dir })
    }

    fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Adds partition `number`, of 8 MiB, and gives its node.
    fn partition(&self, number: u32) -> String {
        shell(self.dir(), &format!("addpart {} {number} {} 16384", self.node, number * 16384));
        format!("{}p{number}", self.node)
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("-l").arg(self.dir().join("mnt")).output();
        _ = Command::new("losetup").args(["-d", &self.node]).output();
    }
}

fn shell(dir: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn open_exclusively(node: &str) -> File {
    File::options().read(true).write(true).custom_flags(libc::O_EXCL).open(node).unwrap()
}

#[test]
fn a_4_kib_device_and_a_file_on_it_get_4_kib_blocks() {
    let Some(device) = Loop::new(4096) else { return };
    let (dir, node) = (device.dir(), &device.node);
    let config = format!(
        "state_dir = 'state'\n[[subsystem]]\nnqn = 'a'\n\
         namespace = [{{ id = 1, path = '{node}', block_size = 512 }}]"
    );
    fs::write(dir.join("f.toml"), config).unwrap();
    Daemon::run(dir, "check --config f.toml").exits(1, "Set block_size to 4096");

    shell(dir, &format!("mkfs.ext4 -q {node}; mount {node} mnt"));
    let daemon = Daemon::serve(dir, "mnt/a --size 1025K").ready();
    assert_eq!(fs::metadata(dir.join("mnt/a")).unwrap().len(), 1 << 20);
    assert_eq!(subsystem(dir)["namespaces"][0]["block_size"], 4096);
    drop(daemon);
    shell(dir, "umount -l mnt");

    let _daemon = Daemon::serve(dir, node).logs("volatile write cache").ready();
    let namespace = &subsystem(dir)["namespaces"][0];
    assert!(namespace["block_size"] == 4096 && namespace["size_bytes"] == 32 << 20, "{namespace}");
}

#[test]
fn a_mount_rules_out_whatever_overlaps_it_and_nothing_else() {
    let Some(device) = Loop::new(512) else { return };
    let (dir, first, second) = (device.dir(), device.partition(1), device.partition(2));
    shell(dir, &format!("mkfs.ext4 -q {first}; mount {first} mnt"));
    for path in [&first, &device.node, "disk"] {
        Daemon::serve(dir, path).exits(1, &format!("mounted at {}/mnt", dir.display()));
    }
    Daemon::serve(dir, &second).ready();
}

#[test]
fn an_export_rules_out_whatever_overlaps_it() {
    let Some(device) = Loop::new(512) else { return };
    let (dir, first, second) = (device.dir(), device.partition(1), device.partition(2));
    Daemon::serve(dir, &format!("{first} {}", device.node)).exits(1, "already exported as");
    let _daemon = Daemon::serve(dir, &format!("{first} {second}")).ready();
    for path in [&first, &device.node, "disk"] {
        Daemon::serve(dir, path).exits(1, "already exported by process");
    }
}

#[test]
fn a_device_that_a_live_process_holds_is_refused_at_once() {
    let Some(device) = Loop::new(512) else { return };
    let _held = open_exclusively(&device.node);
    Daemon::serve(device.dir(), &device.node).exits(1, "in use by process");
}

#[test]
fn a_claim_that_outlived_its_process_is_waited_for_despite_a_bystander() {
    let Some(device) = Loop::new(512) else { return };
    let claim = open_exclusively(&device.node);
    let whole =
        libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    nix::fcntl::fcntl(&claim, nix::fcntl::FcntlArg::F_OFD_SETLK(&whole)).unwrap();

    // A descriptor in an unread message is open in no process, like that of a write in flight.
    let (sender, in_flight) = UnixStream::pair().unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [claim.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
    rustix::net::sendmsg(sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
    drop(claim);

    let _bystander = File::open(&device.node).unwrap();
    let daemon = Daemon::serve(device.dir(), &device.node).logs("waiting up to");
    drop(in_flight);
    daemon.ready();
}

#[test]
fn a_link_that_now_leads_to_another_device_is_refused() {
    let (Some(first), Some(second)) = (Loop::new(512), Loop::new(512)) else { return };
    shell(first.dir(), &format!("ln -s {} link", first.node));
    Daemon::serve(first.dir(), "link").ready();
    shell(first.dir(), &format!("ln -sf {} link", second.node));
    Daemon::serve(first.dir(), "link").exits(1, "different drive");
}

#[test]
fn a_file_system_that_refuses_direct_io_works_with_a_notice() {
    let Some(device) = Loop::new(512) else { return };
    shell(device.dir(), "mount -t ramfs ramfs mnt");
    Daemon::serve(device.dir(), "mnt/a --size 1M").logs("refuses O_DIRECT").ready();
}
