//! What a pool has room for, and what its tenants and its node can see of each other.

use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::fixtures::volumes::*;
use farblock_tests::kernel::status_of;
use farblock_tests::{HOST, KIB, MIB, OTHER_HOST, run, sh, wait_until};

use super::attach;
use super::pools::Kind;

const CAPACITY_EXCEEDED: u16 = 0x81;

pub fn a_full_pool_loses_nothing_and_shows_no_earlier_tenant(kind: Kind) {
    let mut target = kind.make(24).start();
    create(&target, &format!("spare --size 1M --allow-reader {OTHER_HOST}"));
    let (host, path) = attach(&create(&target, "db --size 64M"));
    let (disk, data) = (Direct::open(&path), pattern(1, MIB));
    let uses = |bytes: usize| {
        let is_near = |found: u64| found.abs_diff(bytes as u64) < 256 << 10;
        wait_until("the space to show", || {
            is_near(show(&target, "db")["used_bytes"].as_u64().unwrap())
        });
        assert!(is_near(host.report("id-ns -n 1")["nuse"].as_u64().unwrap() * 512));
    };
    (0..4).for_each(|at| disk.write(at * MIB, &data));
    uses(4 * MIB);
    run(format!("blkdiscard -f -o 1M -l 3M {path}")).succeeds();
    uses(MIB);

    let written = (1..64).take_while(|at| disk.try_write(at * MIB, &data).is_ok()).count() + 1;
    assert!((8..=24).contains(&written), "{written} MiB fitted");
    let far_write =
        "write -n 1 --start-block 120000 --block-count 2047 --data-size 1048576 --data /dev/zero";
    assert_eq!(status_of(&host.nvme(far_write).output()), CAPACITY_EXCEEDED);
    disk.assert_holds(0, &data.repeat(written));
    wait_until("the warning", || {
        pool(&target)["warnings"].to_string().contains("running out of space")
    });
    target.process.logs(&["pool fast: it is running out of space"]);
    target.ask(format!("volume revoke spare {OTHER_HOST}")).succeeds();
    target.ask("volume delete spare").succeeds();
    host.assert_undisturbed();

    target.kill();
    target.restart();
    host.wait_until_live();
    disk.assert_holds(0, &data.repeat(written));
    kind.grow();
    wait_until("room", || disk.try_write(written * MIB, &data).is_ok());
    disk.assert_holds(0, &data.repeat(written + 1));

    // A small write makes the pool give out one of the chunks that `db` had.
    drop((disk, host));
    target.ask("volume delete db --force").succeeds();
    create(&target, "next --size 2M");
    write(&target, "next", 4 * KIB, &data[..512]);
    target.ask("volume grow next 9M").succeeds();
    assert_same(
        &read(&target, "next"),
        &[&[0; 4 * KIB], &data[..512], &vec![0; 9 * MIB - 4608]].concat(),
    );
}

pub fn the_nodes_lvm_never_activates_a_tenants_group(kind: Kind) {
    let mut target = kind.make(64).start();
    let volume = create(&target, "db --size 32M");
    let (host, disk) = attach(&volume);
    sh(format!("vgcreate tenant {disk}; lvcreate -n secret -L 4m -an -Zn tenant"));
    drop(host);
    target.stop();
    let boot = "vgchange -an my-vg; pvscan --cache; vgchange -ay";
    for script in ["vgchange -ay", boot] {
        assert!(!sh(format!("{script}; vgs; dmsetup ls")).text().contains("tenant"));
    }
    assert!(!sh("dmsetup ls").text().contains("farblock"), "a boot has activated a volume");

    sh("echo 'devices { scan_lvs = 1 }' >>/etc/lvm/lvmlocal.conf");
    target.restart();
    assert!(pool(&target)["offline"].to_string().contains("scan_lvs"));
    sh("lvchange --zero n my-vg/my-thin; sed -i /scan_lvs/d /etc/lvm/lvmlocal.conf");
    wait_until("the next refusal", || pool(&target)["offline"].to_string().contains("--zero y"));
    sh("lvchange --zero y my-vg/my-thin");
    wait_until("the pool", || pool(&target)["offline"].is_null());
    assert!(show(&target, "db")["hosts"][HOST].is_object());
    assert!(read(&target, "db")[..64 * KIB].windows(6).any(|it| it == b"secret"));
}
