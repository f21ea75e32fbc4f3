//! Block devices that misbehave, in the guest. They last as long as it does.

use crate::kernel::disk_attribute;
use crate::{lab, run, wait_until};

/// Makes a device-mapper device from a table, and gives its path. A failing range, for example, is
/// `0 2048 linear /dev/nvme0n1 0\n2048 8 error`.
#[track_caller]
pub fn mapped(name: &str, table: &str) -> String {
    let dmsetup = |line| run(format!("dmsetup {line} {name}")).env("DM_DISABLE_UDEV", "1");
    assert!(lab::is_guest());
    run("modprobe dm-mod").succeeds();
    dmsetup("create").input(table.as_bytes()).succeeds();
    format!("/dev/dm-{}", dmsetup("info --columns --noheadings -o minor").succeeds().text())
}

/// The first 64 MiB of [`lab::DRIVE`], where every write is held for this long before it lands.
#[track_caller]
pub fn slow_to_write(seconds: u32) -> String {
    let drive = lab::DRIVE;
    mapped("slow", &format!("0 131072 delay {drive} 0 0 {drive} 0 {seconds}000 {drive} 0 0"))
}

/// How many writes a block device has been given and has not finished.
pub fn writes_in_flight(disk: &str) -> u64 {
    disk_attribute(disk, "inflight").split_whitespace().nth(1).unwrap().parse().unwrap()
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
