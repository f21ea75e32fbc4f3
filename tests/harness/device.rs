//! Block devices to test on, in the guest. They are removed when the case ends.

use crate::kernel::disk_attribute;
use crate::{Run, lab, run, sh, wait_until};

/// Makes a device-mapper device from a table, and gives its path. A failing range, for example, is
/// `0 2048 linear /dev/nvme0n1 0\n2048 8 error`.
#[track_caller]
pub fn mapped(name: &str, table: &str) -> String {
    let dmsetup = |line| dmsetup(&format!("{line} {name}"));
    assert!(lab::is_guest());
    run("modprobe dm-mod").succeeds();
    dmsetup("create").input(table.as_bytes()).succeeds();
    format!("/dev/dm-{}", dmsetup("info --columns --noheadings -o minor").succeeds().text())
}

/// Gives a device from [`mapped`] another table, while it is in use.
#[track_caller]
pub fn remap(name: &str, table: &str) {
    dmsetup(&format!("load {name}")).input(table.as_bytes()).succeeds();
    dmsetup(&format!("resume --nolockfs {name}")).succeeds();
}

/// `dmsetup` with the words of `line` as its arguments.
pub fn dmsetup(line: &str) -> Run {
    run(format!("dmsetup {line}")).env("DM_DISABLE_UDEV", "1")
}

/// The first 64 MiB of [`lab::DRIVE`], where every write is held for this long before it lands.
#[track_caller]
pub fn slow_to_write(seconds: u32) -> String {
    let drive = lab::DRIVE;
    mapped("slow", &format!("0 131072 delay {drive} 0 0 {drive} 0 {seconds}000 {drive} 0 0"))
}

/// How many writes the device from [`slow_to_write`] is holding.
pub fn held_writes() -> u64 {
    let status = run("dmsetup status slow").succeeds().text();
    status.split_whitespace().nth(4).unwrap().parse().unwrap()
}

/// Formats [`lab::DRIVE`]. Format 0 has blocks of 512 bytes, 4 has 4096, and the rest add metadata.
#[track_caller]
pub fn format_drive(format: u8) {
    assert!(lab::is_guest());
    run(format!("nvme format {} --force --lbaf={format}", lab::DRIVE)).succeeds();
    let block = if format < 4 { "512" } else { "4096" };
    wait_until("the new format", || {
        disk_attribute(lab::DRIVE, "queue/logical_block_size") == block
    });
}

/// Makes a `null_blk` device in memory, with settings such as `zoned=1`, and gives its path.
#[track_caller]
pub fn null_block(name: &str, settings: &str) -> String {
    assert!(lab::is_guest());
    sh(format!(
        "modprobe null_blk nr_devices=0; cd /sys/kernel/config/nullb; mkdir {name}; cd {name}
         for it in memory_backed=1 {settings} power=1; do echo ${{it#*=}} >${{it%=*}}; done"
    ));
    format!("/dev/{name}")
}

/// What a block device has done so far.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    /// Bytes read and written, other than by passthrough.
    pub moved_bytes: usize,
    /// Bytes discarded.
    pub discarded_bytes: usize,
    /// Times that its cache was flushed.
    pub flushes: usize,
}

/// The kernel's counts for a block device.
pub fn counters(disk: &str) -> Counters {
    let fields = disk_attribute(disk, "stat");
    let field = |index| fields.split_whitespace().nth(index).unwrap().parse::<usize>().unwrap();
    Counters {
        moved_bytes: (field(2) + field(6)) * 512,
        discarded_bytes: field(13) * 512,
        flushes: field(15),
    }
}
