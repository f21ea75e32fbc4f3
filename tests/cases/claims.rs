//! `farblock reservation` and `--claim`, between two hosts over RDMA.

use std::fs::File;
use std::os::unix::fs::FileExt;

use farblock_tests::data::{Direct, pattern};
use farblock_tests::{BlockDevice, KIB, Mount, NQN, OTHER_HOST, Scratch, Serve, Signal, Transport};
use farblock_tests::{farblock, farblock_as, lab};
use rustix::io::Errno;
use serde_json::json;

#[test]
fn a_claim_lasts_until_its_host_lets_go_or_is_preempted() {
    lab::in_guest(|| {
        let (mut target, scratch) = (Serve::path(lab::DRIVE).start(), Scratch::new());
        // So that a busy machine loses no path unless the test says so.
        let namespace = format!("{} --keep-alive 60", target.namespace(Transport::Rdma));
        let other = |line: &str| farblock_as(OTHER_HOST, format!("{line} {namespace}"));
        let state = || other("reservation show --json").succeeds().json();
        let (data, conflict) = (pattern(1, 64 * KIB), Some(Errno::BADE.raw_os_error()));
        let claiming = format!("{namespace} --claim");

        let mut device = BlockDevice::connect(&claiming);
        let claimed = state();
        assert_eq!(
            (&claimed["type"], &claimed["persistent"]),
            (&json!("exclusive-access"), &json!(true))
        );
        let holder = claimed["registrants"][0]["host_id"].as_str().unwrap();
        let mount = other("mount --claim").arg(scratch.folder("refused"));
        mount.fails().says(&[holder, "reservation preempt --abort"]);

        // It outlasts either end, even if the recovery does not ask for it.
        target.kill();
        target.restart();
        device.signal(Signal::KILL);
        device = BlockDevice::connect(&namespace);
        Direct::open(&device.path).write(0, &data);
        other("read --length 1").fails().says(&["reservation conflict"]);
        device.disconnect().succeeds();
        assert_eq!(state()["registrants"], json!([]));

        // A device that was preempted fails its I/O, and is not recovered.
        device = BlockDevice::connect(&claiming);
        let disk = Direct::open(&device.path);
        other("reservation preempt --abort").succeeds();
        assert_eq!(disk.try_write(0, &[0; 4096]).unwrap_err().raw_os_error(), conflict);
        device.wait_for_log("taken away the claim");
        drop(disk);
        device.signal(Signal::KILL);
        farblock(format!("connect {claiming}")).fails().says(&["lost its claim", "--force"]);
        device.disconnect().arg("--force").succeeds();
        farblock(format!("connect {claiming}")).fails().says(&["cannot claim", "preempt"]);

        // A reader under another host's reservation can sync and leave.
        other("reservation release").succeeds();
        other("reservation acquire --type write-exclusive").succeeds();
        device = BlockDevice::connect(&namespace);
        Direct::open(&device.path).assert_holds(0, &data);
        File::open(&device.path).unwrap().sync_all().unwrap();
        device.disconnect().succeeds();
        other("reservation clear").succeeds();

        let mount = Mount::start(&claiming);
        other("reservation acquire").fails().says(&[holder]);
        File::options()
            .write(true)
            .open(mount.file(NQN, 1))
            .unwrap()
            .write_all_at(b"x", 1)
            .unwrap();
        mount.stop();
        assert_eq!(other("read --length 3").succeeds().stdout, [data[0], b'x', data[2]]);
    });
}
