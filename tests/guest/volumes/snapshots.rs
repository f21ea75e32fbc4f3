//! Snapshots, clones and rollbacks.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::fixtures::volumes::*;
use farblock_tests::kernel::disk_attribute;
use farblock_tests::{BlockDevice, HOST, KIB, MIB, Run, Signal, Target, Transport};
use farblock_tests::{binaries, farblock, lab, sh, wait_until};

use super::attach;
use super::pools::Kind;

const BLOCKS: u64 = 512;

/// The highest count among the blocks of a volume, each of which must have the last one meant for it.
fn last_count(bytes: &[u8]) -> u64 {
    let count = |block: &[u8]| u64::from_le_bytes(block[..8].try_into().unwrap());
    let counts = Vec::from_iter(bytes.chunks(4 * KIB).map(count));
    let last = *counts.iter().max().unwrap();
    for count in last.saturating_sub(BLOCKS - 1).max(1)..=last {
        assert_eq!(counts[place(count) / (4 * KIB)], count, "a write before {last} is missing");
    }
    last
}

fn place(count: u64) -> usize {
    (count * 37 % BLOCKS) as usize * 4 * KIB
}

pub fn snapshots_under_load_are_of_one_instant(kind: Kind) {
    let target = kind.make(128).start();
    let [db, log] = ["db", "log"].map(|name| create(&target, &format!("{name} --size 2M")));
    let ((host, disk), (log_host, log_disk)) = (attach(&db), attach(&log));
    host.nvme("resv-register -n 1 --nrkey 7 --rrega 0").succeeds();

    // Each count goes to `log`, and only then to `db`.
    let (acknowledged, end) = (AtomicU64::new(0), AtomicU64::new(u64::MAX));
    let window = thread::scope(|scope| {
        scope.spawn(|| {
            let disks = [&log_disk, &disk].map(|it| Direct::open(it));
            for count in (1..).take_while(|&count| count < end.load(SeqCst)) {
                disks
                    .iter()
                    .for_each(|it| it.write(place(count), &count.to_le_bytes().repeat(512)));
                acknowledged.store(count, SeqCst);
            }
        });
        wait_until("the load", || acknowledged.load(SeqCst) > 50);
        let (before, taken) =
            (acknowledged.load(SeqCst), target.ask("snapshot create db log monday").output());
        let after = acknowledged.load(SeqCst);
        end.store(after + 50, SeqCst);
        taken.exited(0);
        before..=after + 1
    });
    [&host, &log_host].iter().for_each(|it| it.assert_undisturbed());
    assert!(!changes(&target, "snapshot create db@monday log@monday"));

    target.ask(format!("volume allow log@monday {HOST}")).succeeds();
    let clone = create(&target, "test --from db@monday --size 6M");
    let cloned = read(&target, "test");
    let (in_db, in_log) =
        (last_count(&cloned[..2 * MIB]), last_count(&read(&target, "log@monday")));
    assert!(
        window.contains(&in_db) && (in_db..=in_db + 1).contains(&in_log),
        "{in_db} and {in_log} in {window:?}"
    );
    assert_same(&cloned[2 * MIB..], &vec![0; 4 * MIB]);
    assert!(clone["uuid"] != db["uuid"] && clone["nqn"] != db["nqn"]);
    let (clone_host, clone_disk) = attach(&clone);
    assert_eq!(
        [&host, &clone_host].map(|it| it.report("resv-report -n 1 --eds")["regctl"].clone()),
        [1, 0]
    );
    Direct::open(&clone_disk).write(0, &pattern(1, 2 * MIB));
    let (_snapshot_host, snapshot_disk) = attach(&show(&target, "log@monday"));
    assert_eq!(disk_attribute(&snapshot_disk, "ro"), "1");
    assert!(!try_write(&target, "log@monday", 0, &[1; 512]).status.success());

    let stale = Direct::open(&disk);
    target.ask("volume rollback db monday").fails().says(&["in use", "--force"]);
    assert!(changes(&target, "volume rollback db monday --force"));
    let rolled = show(&target, "db");
    assert!(rolled["nqn"] == db["nqn"] && rolled["uuid"] != db["uuid"] && rolled["nsid"] == 2);
    assert!(stale.try_write(0, &[1; 512]).is_err(), "the old view still takes writes");
    drop(stale);
    Direct::open(&host.disk(2)).assert_holds(0, &cloned[..2 * MIB]);
    assert!(!changes(&target, "volume rollback db@monday"));

    target.ask("volume delete db --force").fails().says(&["db@monday", "--with-snapshots"]);
    target.ask("volume delete db --force --with-snapshots").succeeds();
    Direct::open(&clone_disk).assert_holds(0, &pattern(1, 2 * MIB));
    assert_eq!(kind.stored(), 3);
}

pub fn a_kill_at_any_step_leaves_no_part_of_a_change(kind: Kind) {
    let mut target = kind.make(128).start();
    let data = pattern(1, 64 * KIB);
    create(&target, "a --size 64K");
    create(&target, "b --size 64K");
    write(&target, "a", 0, &data);
    target.ask("snapshot create a first").succeeds();
    target.ask("volume export a@first /run/backup").succeeds();
    let snapshots = |_: &Target, step| format!("snapshot create a b s{step}");
    let rollback = |target: &Target, _| {
        write(target, "a", 0, &[0xff; 512]);
        "volume rollback a first --force".to_owned()
    };
    let import = |_: &Target, step| format!("volume import c{step} /run/backup");
    for change in [(&snapshots as StepCommand<'_>, 2), (&rollback, 0), (&import, 2)] {
        survives_each_kill(
            &mut target,
            |target, step| kind.kill_at(target, step),
            change,
            || kind.stored(),
        );
    }
    assert_same(&read(&target, "a"), &data);
}

pub fn a_snapshot_that_is_truncated_or_old_never_passes_for_a_good_one(kind: Kind) {
    let (target, data) = (kind.make(128).start(), pattern(1, MIB));
    create(&target, "db --size 1M");
    write(&target, "db", 0, &data);
    target.ask("snapshot create db monday").succeeds();
    sh(format!("truncate -s 512K {}", show(&target, "db@monday")["path"].as_str().unwrap()));
    for line in [
        "export db@monday /run/backup",
        "create test --from db@monday",
        "rollback db monday --force",
    ] {
        target.ask(format!("volume {line}")).fails().says(&["db@monday has been truncated"]);
    }
    assert_same(&read(&target, "db"), &data);
    sh("date -s '+11 minutes'");
    let late = target.ask("snapshot create db monday").output();
    sh("date -s '-11 minutes'");
    late.exited(1).says(&["exists already"]);
}

pub fn a_block_device_is_made_recovered_and_removed_by_a_volumes_name(kind: Kind) {
    let (mut target, data) = (kind.make(128).start(), pattern(1, 64 * KIB));
    let (volume, name) =
        (create(&target, "db --size 1M"), format!("{}/db", lab::address(Transport::Rdma)));
    let mut device = BlockDevice::connect(&format!("{name} --keep-alive 60"));
    assert!(device.listed().to_string().contains(volume["nqn"].as_str().unwrap()));
    Direct::open(&device.path).write(512, &data);
    target.ask("snapshot create db monday").succeeds();
    target.kill();
    target.restart();
    device.signal(Signal::KILL);
    device.connect_again();
    farblock(format!("connect {name} --update")).succeeds();
    Direct::open(&device.path).assert_holds(512, &data);
    Run::new(binaries().join("farblock")).args(["disconnect", &name]).succeeds();
    device.assert_gone();
}
