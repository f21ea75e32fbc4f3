//! The FUSE mount, as programs see it.

mod mappings;
mod writers;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::{env, io, thread};

use fastrand::Rng;
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{failed, farblock, succeeded};
use crate::model::range;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, assert_same, connect, noise, options, wait_until};

pub const FILE: &str = "nqn.2026-12.org.example_test-n1";

/// Whether these tests can run. Where they can't they say so, and in CI they fail.
pub fn has_fuse() -> bool {
    let Err(error) = File::options().read(true).write(true).open("/dev/fuse") else { return true };
    assert!(env::var_os("CI").is_none(), "CI needs /dev/fuse: {error}");
    // Straight to the stream, since the test harness hides what a passing test prints.
    _ = writeln!(io::stderr(), "NOT RUN: {:?} needs /dev/fuse: {error}", thread::current().name());
    false
}

/// A folder to mount on, with its own runtime folder and log. It is unmounted on drop.
pub struct Site {
    root: TempDir,
    pub folder: PathBuf,
    server: Option<Child>,
}

impl Site {
    pub fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().canonicalize().unwrap().join("a folder");
        fs::create_dir(&folder).unwrap();
        Self { root, folder, server: None }
    }

    pub fn mounted(arguments: &[&str]) -> Self {
        let mut site = Self::new();
        let mut command = site.command(&[&["mount"], arguments].concat());
        command.arg(&site.folder).stderr(File::create(site.root.path().join("log")).unwrap());
        site.server = Some(command.spawn().unwrap());
        wait_until("it is mounted", || {
            let ended = site.server.as_mut().unwrap().try_wait().unwrap();
            assert_eq!(ended, None, "{}", site.log());
            site.log().contains("mounted")
        });
        site
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = farblock(arguments);
        command.env("FARBLOCK_RUNTIME_DIR", self.root.path().join("run"));
        command
    }

    pub fn run_on_folder(&self, arguments: &[&str]) -> Output {
        self.command(arguments).arg(&self.folder).output().unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.root.path().join("log")).unwrap()
    }

    pub fn file(&self) -> PathBuf {
        self.folder.join(FILE)
    }

    pub fn open(&self) -> File {
        File::options().read(true).write(true).open(self.file()).unwrap()
    }

    pub fn files(&self) -> Vec<(String, u64)> {
        let entries = fs::read_dir(&self.folder).unwrap().flatten();
        let describe = |entry: fs::DirEntry| {
            Some((entry.file_name().into_string().unwrap(), entry.metadata().ok()?.len()))
        };
        let mut files = Vec::from_iter(entries.filter_map(describe));
        files.sort();
        files
    }

    /// What `list` says of this folder, or null.
    pub fn listed(&self) -> Value {
        let list = succeeded(self.command(&["list", "--json"]).output().unwrap());
        let list: Value = serde_json::from_slice(&list).unwrap();
        let mut all = list["attachments"].as_array().unwrap().iter();
        all.find(|it| it["path"] == self.folder.to_str().unwrap()).cloned().unwrap_or_default()
    }

    pub fn pid(&self) -> u32 {
        self.server.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.server.as_ref().unwrap()), signal).unwrap();
    }

    pub fn exit_status(&mut self) -> Option<i32> {
        ended(self.server.as_mut().unwrap()).code()
    }

    /// Starts a process that reads the file, and waits until the target has kept it waiting.
    fn stuck_reader(&self) -> Child {
        let mut command = Command::new("dd");
        command.arg("bs=1M").stdin(self.open()).stdout(Stdio::null()).stderr(Stdio::null());
        let reader = command.spawn().unwrap();
        wait_until("the reader sleeps", || {
            let stat = fs::read_to_string(format!("/proc/{}/stat", reader.id())).unwrap();
            stat.contains("(dd) S") || stat.contains("(dd) D")
        });
        reader
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.run_on_folder(&["disconnect", "--force"]);
        if let Some(server) = &mut self.server {
            _ = server.kill();
            _ = server.wait();
        }
    }
}

pub fn ended(child: &mut Child) -> ExitStatus {
    wait_until("the process ends", || child.try_wait().unwrap().is_some());
    child.wait().unwrap()
}

#[test]
fn a_file_takes_any_range_and_holes_from_many_threads() {
    if !has_fuse() {
        return;
    }
    // Not a whole number of blocks, so that neighbouring threads share one.
    const SHARE: usize = 4 * MIB - 1000;
    let drive = Drive::new(1, 16 * MIB, 4096);
    let target = Target::serving(&[(NQN, &[&drive])]);
    let site = Site::mounted(&[&target.url(1)]);
    let file = site.open();
    let mut model = drive.contents();
    thread::scope(|scope| {
        for (index, share) in model.chunks_exact_mut(SHARE).enumerate() {
            let (file, mut rng) = (&file, Rng::with_seed(index as u64));
            scope.spawn(move || {
                for _ in 0..150 {
                    let (offset, length) = range(&mut rng, SHARE);
                    let (bytes, at) =
                        (&mut share[offset..][..length], (index * SHARE + offset) as u64);
                    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    match rng.usize(..8) {
                        kind @ 0..2 if length > 0 => {
                            let mode = [punch, FallocateFlags::ZERO_RANGE][kind];
                            fallocate(file, mode, at, length as u64).unwrap();
                            bytes.fill(0);
                        }
                        2..5 => {
                            rng.fill(bytes);
                            file.write_all_at(bytes, at).unwrap();
                        }
                        _ => {
                            let mut read = vec![0; length];
                            file.read_exact_at(&mut read, at).unwrap();
                            assert_same(&read, bytes);
                        }
                    }
                }
            });
        }
    });
    file.sync_all().unwrap();
    assert_same(&drive.contents(), &model);
    assert_same(&fs::read(site.folder.join(FILE)).unwrap(), &model);
}

#[test]
fn another_hosts_write_is_seen_at_once() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let site = Site::mounted(&[&target.url(1)]);
    let (file, other) = (site.open(), connect(&target.url(1), &options()));
    for value in [[1], [2]] {
        futures_lite::future::block_on(other.write_at(5, value.to_vec())).unwrap();
        let mut seen = [0];
        file.read_exact_at(&mut seen, 5).unwrap();
        assert_eq!(seen, value);
    }
}

#[test]
fn the_size_cannot_change_and_the_log_gives_the_remedy() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let site = Site::mounted(&[&target.url(1)]);
    let (file, path, size) = (site.open(), site.folder.join(FILE), 8 * MIB as u64);
    let mut expected = noise(1, 8 * MIB);
    file.write_all_at(&expected, 0).unwrap();

    for refused in [
        File::create(&path).map(drop),
        file.set_len(1),
        file.set_len(size + 1),
        fs::remove_file(&path),
    ] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
    assert!(site.log().contains("dd conv=notrunc"), "{}", site.log());
    file.set_len(size).unwrap();
    fallocate(&file, FallocateFlags::empty(), 0, size).unwrap();
    let grow = fallocate(&file, FallocateFlags::ZERO_RANGE, 0, size + 1);
    assert_eq!(grow, Err(rustix::io::Errno::NOSPC));

    assert_eq!(file.write_at(b"abc", size - 2).unwrap(), 2);
    assert_eq!(file.write_at(b"abc", size).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(file.read_at(&mut [0; 3], size - 2).unwrap(), 2);
    assert_eq!(file.read_at(&mut [0; 3], size + 2).unwrap(), 0);
    expected[8 * MIB - 2..].copy_from_slice(b"ab");
    assert_same(&target.drive().contents(), &expected);
    assert_eq!(site.files(), [(FILE.into(), size)]);
}

#[test]
fn ownership_and_read_only_are_as_asked() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let site =
        Site::mounted(&[&target.url(1), "--read-only", "--uid=12", "--gid=34", "--mode=664"]);
    let path = site.folder.join(FILE);
    let metadata = path.metadata().unwrap();
    assert_eq!((metadata.uid(), metadata.gid(), metadata.mode() & 0o777), (12, 34, 0o444));
    assert!(File::options().write(true).open(&path).is_err());
    assert_eq!(fs::read(&path).unwrap().len(), 8 * MIB);
}

#[test]
fn every_match_is_mounted_and_changes_are_followed() {
    if !has_fuse() {
        return;
    }
    let [kept, removed, added, other] = [1, 2, 3, 1].map(|id| Drive::new(id, MIB, 512));
    let target = Target::serving(&[("a:b", &[&kept, &removed]), ("c", &[&other])]);
    let relay = Relay::to(&target);
    let site = Site::mounted(&[&relay.address()]);
    let one = Site::mounted(&[&format!("{}/a:b/1", relay.address())]);
    let files = |files: &[(&str, u64)]| {
        Vec::from_iter(files.iter().map(|&(name, mib)| (name.into(), mib << 20)))
    };
    assert_eq!(site.files(), files(&[("a_b-n1", 1), ("a_b-n2", 1), ("c-n1", 1)]));
    let gone = File::open(site.folder.join("a_b-n2")).unwrap();

    let grown = Drive { uuid: kept.uuid, ..Drive::new(1, 2 * MIB, 512) };
    let changed = Target::serving(&[("a:b", &[&grown, &added]), ("c", &[&other])]);
    relay.lead_to(&changed);
    let expected = files(&[("a_b-n1", 2), ("a_b-n3", 1), ("c-n1", 1)]);
    wait_until("the files follow", || site.files() == expected);
    wait_until("the one file follows", || one.files() == files(&[("a_b-n1", 2)]));
    assert_eq!(fs::read(site.folder.join("a_b-n1")).unwrap().len(), 2 * MIB);
    assert!(gone.read_at(&mut [0], 0).is_err());
}

#[test]
fn a_background_mount_is_listed_and_disconnect_spares_it_while_in_use() {
    if !has_fuse() {
        return;
    }
    let (target, site) = (Target::new(), Site::new());
    failed(site.run_on_folder(&["mount", "--background", &target.url(2)]), 1, "no namespace 2");
    succeeded(site.run_on_folder(&["mount", "--background", &target.url(1)]));
    failed(site.run_on_folder(&["mount", &target.url(1)]), 1, "holds a mount already");
    let listed = site.listed();
    let path = json!({
        "address": target.address(), "source": "127.0.0.1", "state": "live", "error": null,
        "reads": 0, "writes": 0, "bytes_read": 0, "bytes_written": 0, "errors": 0,
        "mean_latency_us": null, "reconnections": 0, "encrypted": false,
    });
    assert_eq!((&listed["kind"], &listed["state"]), (&json!("mount"), &json!("live")));
    assert_eq!(listed["subsystems"], json!([{"nqn": NQN, "namespaces": [1], "paths": [path]}]));

    let file = site.open();
    failed(site.run_on_folder(&["disconnect"]), 1, "in use");
    file.write_all_at(b"still served", 0).unwrap();
    drop(file);
    // A process that another test is starting may hold a copy of the descriptor for a moment.
    wait_until("it is disconnected", || site.run_on_folder(&["disconnect"]).status.success());
    assert_eq!((site.listed(), site.files()), (Value::Null, vec![]));
    assert_eq!(fs::read_dir(site.root.path().join("run")).unwrap().count(), 0);
    failed(site.run_on_folder(&["disconnect"]), 1, "not a Farblock mount");
}

#[test]
fn with_the_target_dead_every_way_out_works_and_frees_a_stuck_reader() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    for signal in [Some(Signal::INT), Some(Signal::TERM), None] {
        let relay = Relay::to(&target);
        let mut site = Site::mounted(&[&relay.url(1), "--deadline", "never"]);
        relay.cut();
        let mut reader = site.stuck_reader();
        wait_until("the list shows the outage", || site.listed()["state"] == "connecting");
        match signal {
            Some(signal) => site.signal(signal),
            None => drop(succeeded(site.run_on_folder(&["disconnect", "--force"]))),
        }
        assert_eq!(site.exit_status(), Some(0), "{}", site.log());
        assert_eq!(ended(&mut reader).code(), Some(1));
        assert_eq!((site.listed(), site.files()), (Value::Null, vec![]));
    }
}

#[test]
fn a_reader_that_waits_for_a_dead_target_can_be_killed_and_the_others_go_on() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let relay = Relay::to(&target);
    let site = Site::mounted(&[&relay.url(1), "--deadline", "never"]);
    relay.cut();
    let (mut killed, mut patient) = (site.stuck_reader(), site.stuck_reader());
    killed.kill().unwrap();
    assert_eq!(ended(&mut killed).code(), None);
    relay.lead_to(&target);
    assert!(ended(&mut patient).success());
}

#[test]
fn a_write_that_waits_for_a_dead_target_keeps_nobody_from_closing_the_file() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let relay = Relay::to(&target);
    let site =
        Site::mounted(&[&relay.url(1), "--deadline=never", "--keep-alive=600", "--queues=1"]);
    let (file, other, data) = (site.open(), site.open(), noise(1, 4096));
    file.write_all_at(&[0; 4096], 0).unwrap();
    relay.hold();
    let sent = data[..64].to_vec();
    let writer = thread::spawn(move || file.write_all_at(&data, 0));
    wait_until("the write is on its way", || relay.holds(&sent));
    let closer = thread::spawn(|| drop(other));
    wait_until("the file is closed", || closer.is_finished());
    relay.lead_to(&target);
    writer.join().unwrap().unwrap();
}

#[test]
fn unmounting_reports_only_the_cached_writes_that_it_could_not_flush() {
    if !has_fuse() {
        return;
    }
    let drive = Drive { write_back: true, ..Drive::new(1, MIB, 512) };
    let target = Target::serving(&[(NQN, &[&drive])]);
    let (sync, plain) = (OFlags::SYNC, OFlags::empty());
    // Each case gives the file back if it is to stay open.
    let kept: fn(File) -> _ = Some;
    let closed: fn(File) -> _ = |_| None;
    let synced: fn(File) -> _ = |file| file.sync_data().map(|()| Some(file)).unwrap();
    for (flags, then, target_lives, status) in [
        (plain, kept, true, 0),
        (plain, synced, false, 0),
        (plain, closed, false, 0),
        (sync, kept, false, 0),
        (plain, kept, false, 1),
    ] {
        let relay = Relay::to(&target);
        let mut site = Site::mounted(&[&relay.url(1)]);
        let file = File::options()
            .write(true)
            .custom_flags(flags.bits().cast_signed())
            .open(site.folder.join(FILE));
        let file = file.unwrap();
        file.write_all_at(b"data", 0).unwrap();
        let _open = then(file);
        if !target_lives {
            relay.cut();
        }
        let disconnect = site.run_on_folder(&["disconnect", "--force"]);
        assert_eq!((disconnect.status.code(), site.exit_status()), (Some(status), Some(status)));
        assert_eq!(site.log().contains("could not be flushed"), status == 1);
        assert_eq!(site.listed(), Value::Null);
    }
}

#[test]
fn a_cache_that_the_target_gains_under_a_mount_counts_too() {
    if !has_fuse() {
        return;
    }
    let through = Drive::new(1, MIB, 512);
    let back = Drive { write_back: true, ..through.clone() };
    let targets = [&through, &back].map(|drive| Target::serving(&[(NQN, &[drive])]));
    let relay = Relay::to(&targets[0]);
    let mut site = Site::mounted(&[&relay.url(1), "--keep-alive", "1"]);
    site.open().write_all(b"first").unwrap();
    relay.cut();
    relay.lead_to(&targets[1]);
    let mut file = site.open();
    file.write_all(b"second").unwrap();
    relay.cut();
    site.run_on_folder(&["disconnect", "--force"]);
    assert_eq!(site.exit_status(), Some(1));
    assert!(site.log().contains("could not be flushed"));
}

#[test]
fn the_mount_of_a_killed_process_is_listed_and_can_be_disconnected() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let mut site = Site::mounted(&[&target.url(1)]);
    site.signal(Signal::KILL);
    assert_eq!(site.exit_status(), None);
    assert_eq!(site.listed()["state"], "no-answer");
    succeeded(site.run_on_folder(&["disconnect"]));
    assert_eq!((site.listed(), site.files()), (Value::Null, vec![]));
}

const HOST_IDS: [&str; 2] =
    ["01010101-0101-0101-0101-010101010101", "02020202-0202-0202-0202-020202020202"];

#[test]
fn two_hosts_that_change_different_bytes_of_one_block_lose_nothing() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let sites = HOST_IDS.map(|id| Site::mounted(&[&target.url(1), "--host-id", id]));
    thread::scope(|scope| {
        for (number, site) in (1..).zip(&sites) {
            let (file, offsets) = (site.open(), (u64::from(number) - 1..4096).step_by(2));
            scope.spawn(move || offsets.for_each(|at| file.write_all_at(&[number], at).unwrap()));
        }
    });
    assert_same(&target.drive().contents()[..4096], &[1, 2].repeat(2048));
}

#[test]
fn a_claim_keeps_other_hosts_out_through_a_reconnection_until_the_last_unmount() {
    if !has_fuse() {
        return;
    }
    let (target, [first, second]) = (Target::new(), HOST_IDS);
    let (url, relay) = (target.url(1), Relay::to(&target));
    let outsider = Site::mounted(&[&url, "--host-id", second]);
    let site = Site::mounted(&[&relay.url(1), "--claim", "--host-id", first]);
    let is_kept_out = || match outsider.open().read_at(&mut [0], 0) {
        Err(error) if error.raw_os_error() == Some(libc::EBADE) => true,
        read => read.map(|_| false).unwrap(),
    };
    let claim = |id| ["mount", &url, "--claim", "--background", "--host-id", id];
    let again = Site::new();
    failed(again.run_on_folder(&claim(second)), 1, &format!("the host {first}"));
    relay.lead_to(&target);
    site.open().write_all_at(b"mine", 0).unwrap();
    assert!(is_kept_out());
    outsider.open().sync_all().unwrap();

    let on_again =
        |arguments: &[&str]| site.command(arguments).arg(&again.folder).output().unwrap();
    succeeded(on_again(&claim(first)));
    succeeded(site.run_on_folder(&["disconnect"]));
    assert!(is_kept_out());
    succeeded(on_again(&["disconnect"]));
    assert!(!is_kept_out());
    assert_eq!(crate::finish(connect(&url, &options()).reservations()).unwrap().registrants, []);
}
