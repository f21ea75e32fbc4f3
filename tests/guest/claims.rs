//! Claims and `farblock reservation`, between hosts over RDMA.

use std::fs::File;
use std::os::unix::fs::FileExt;

use farblock_tests::data::{Direct, pattern};
use farblock_tests::{BlockDevice, KIB, Mount, NQN, OTHER_HOST, Scratch, Serve, Signal, Transport};
use farblock_tests::{Run, binaries, farblock, farblock_as, kernel, lab, run, sh, wait_until};
use rustix::io::Errno;
use serde_json::{Value, json};

#[test]
#[ignore = "make test-guest"]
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
        device.wait_for_log("has lost its claim");
        drop(disk);
        device.signal(Signal::KILL);
        farblock(format!("connect {claiming}")).fails().says(&["lost its claim", "--force"]);
        device.disconnect().arg("--force").succeeds();
        farblock(format!("connect {claiming}")).fails().says(&["cannot claim", "preempt"]);

        // A reader under another host's reservation can sync and leave.
        other("reservation release").succeeds();
        other("reservation acquire --type write-exclusive").succeeds();
        farblock(format!("connect {namespace} --shared"))
            .fails()
            .says(&["cannot write", "--read-only"]);
        device = BlockDevice::connect(&format!("{namespace} --read-only"));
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

#[test]
#[ignore = "make test-guest"]
fn a_device_has_one_writer_unless_it_is_told_otherwise() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let mut target = Serve::path(lab::DRIVE).start();
        let namespace = format!("{} --keep-alive 60", target.namespace(Transport::Rdma));
        // The other host is another machine, so it has a runtime folder of its own.
        let elsewhere = |run: Run| run.env("FARBLOCK_RUNTIME_DIR", scratch.path("other"));
        let other = |line: &str| elsewhere(farblock_as(OTHER_HOST, format!("{line} {namespace}")));
        let disconnect = |path: &str| {
            elsewhere(Run::new(binaries().join("farblock")).args(["disconnect", path]))
        };
        let kind = || other("reservation show --json").succeeds().json()["type"].clone();
        let [first, second, third] = [1, 2, 3].map(|seed| pattern(seed, 4 * KIB));

        // Linux's host takes no reservation, and a newcomer must not break it all the same.
        let linux =
            kernel::Host::connect_with(target.address(Transport::Rdma), NQN, OTHER_HOST, "");
        let disk = Direct::open(&linux.disk(1));
        disk.write(0, &first);
        farblock(format!("connect {namespace}")).fails().says(&[
            OTHER_HOST,
            "has written",
            "--shared",
        ]);
        let mut device = BlockDevice::connect(&format!("{namespace} --shared"));
        device.signal(Signal::KILL);
        device = BlockDevice::connect(&namespace);
        Direct::open(&device.path).write(0, &second);
        disk.assert_holds(0, &second);
        disk.write(0, &first);
        device.disconnect().succeeds();
        drop((disk, linux));

        let mut device = BlockDevice::connect(&namespace);
        assert_eq!(kind(), "write-exclusive");
        other("connect").fails().says(&["cannot claim", "--take-over"]);
        farblock(format!("connect {namespace} --shared")).fails().says(&["is claimed"]);
        let reader = other("connect --read-only").succeeds().text();
        Direct::open(&reader).assert_holds(0, &first);
        disconnect(&reader).succeeds();

        // The holder seems dead, with a write waiting. It wakes once its successor has left.
        device.signal(Signal::STOP);
        let source = scratch.file("late", &third);
        let mut late = run(format!("dd if={source} of={} oflag=direct bs=4k", device.path)).spawn();
        device.wait_for_writes_in_flight(1);
        let successor = other("connect --take-over").succeeds().text();
        Direct::open(&successor).write(0, &second);
        disconnect(&successor).succeeds();
        target.stop();
        target.restart();
        device.signal(Signal::CONT);
        late.wait().exited(1);
        assert_eq!(other("read --length 4K").succeeds().stdout, second);
        wait_until("the list to show it", || device.listed()["state"] == "claim-lost");
        farblock(format!("connect {namespace}")).fails().says(&["has lost its claim"]);
        device.disconnect().fails().says(&["has lost its claim"]);
        device.assert_gone();

        // A machine that loses its power leaves its claim. A clone's looks the same, but is in use.
        let boot = |name: &str| {
            let id = scratch.file(name, name);
            sh(format!("mount --bind {id} /proc/sys/kernel/random/boot_id"));
        };
        device = BlockDevice::connect(&namespace);
        boot("clone");
        let rebooted = || elsewhere(farblock(format!("connect {namespace}")));
        rebooted().fails().says(&["clone", "/etc/nvme/hostid"]);
        Direct::open(&device.path).write(0, &third);
        device.signal(Signal::KILL);
        disconnect(&rebooted().succeeds().text()).succeeds();
        assert_eq!(kind(), Value::Null);
    });
}
