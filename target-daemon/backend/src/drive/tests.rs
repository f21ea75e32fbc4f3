use std::fs::{self, File};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::sysfs::SysfsDevice;
use super::*;
use crate::Geometry;

/// Leaves `file` open in the kernel and in no process, as a dead process's write does, until the
/// result is dropped.
fn orphan(file: File) -> UnixStream {
    let (sender, receiver) = UnixStream::pair().unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [file.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
    rustix::net::sendmsg(sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
    receiver
}

fn create(path: &Path, bytes: u64) -> Result<File, Refusal> {
    super::create(path, &draft_of(path), bytes)
}

/// A folder laid out as sysfs is, for drives that few machines have.
fn described(folder: &Path, attributes: &[(&str, &str)]) -> Result<DriveInfo, Refusal> {
    for (name, value) in attributes {
        fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        fs::write(folder.join(name), format!("{value}\n")).unwrap();
    }
    DriveInfo::of_device(&SysfsDevice::at(folder).unwrap(), false)
}

#[test]
fn a_live_holder_is_refused_without_a_wait() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a");
    let held = create(&path, 4096).unwrap();
    for read_only in [false, true] {
        let refusal = lock(&path, read_only, LOCK_TIMEOUT).unwrap_err();
        assert!(matches!(refusal, Refusal::InUse(User::Locker { .. })), "{refusal}");
    }
    drop(held);
    let foreign = File::open(&path).unwrap();
    foreign.lock_shared().unwrap();
    assert!(matches!(lock(&path, false, LOCK_TIMEOUT), Err(Refusal::InUse(_))));
}

#[test]
fn a_lock_that_outlived_its_process_is_waited_for() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a");
    let in_flight = orphan(create(&path, 4096).unwrap());
    let impatient = lock(&path, false, Duration::from_millis(100));
    assert!(matches!(impatient, Err(Refusal::StillHeld(_))));
    let patient = thread::spawn(move || lock(&path, false, LOCK_TIMEOUT));
    drop(in_flight);
    patient.join().unwrap().unwrap();
}

#[test]
fn creating_never_touches_an_existing_file_or_leaves_a_short_one() {
    let dir = tempfile::tempdir().unwrap();
    let (old, new) = (dir.path().join("old"), dir.path().join("new"));
    fs::write(&old, "data").unwrap();
    assert!(create(&old, 4096).is_err() && create(&new, u64::MAX).is_err());
    assert_eq!(fs::read(old).unwrap(), b"data");
    assert!(!new.exists());
}

#[test]
fn zoned_drives_and_drives_with_metadata_are_refused() {
    for (attribute, value, words) in [
        ("queue/zoned", "host-managed", "zoned"),
        ("queue/zoned", "host-aware", "zoned"),
        ("metadata_bytes", "8", "metadata"),
        ("integrity/format", "T10-DIF-TYPE1-CRC", "metadata"),
        ("ro", "1", "read_only = true"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let plain = [("queue/zoned", "none"), ("integrity/format", "none"), ("ro", "0")];
        described(dir.path(), &plain).unwrap();
        let refusal = described(dir.path(), &[(attribute, value)]).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
}

#[test]
fn a_partition_has_its_own_range_and_the_limits_of_its_disk() {
    let dir = tempfile::tempdir().unwrap();
    let attributes = [
        ("size", "8000"),
        ("wwid", "eui.01"),
        ("queue/logical_block_size", "4096"),
        ("queue/physical_block_size", "16384"),
        ("queue/optimal_io_size", "131072"),
        ("queue/discard_granularity", "512"),
        ("queue/discard_max_bytes", "2199023255040"),
        ("queue/write_cache", "write back"),
    ];
    let disk = described(dir.path(), &attributes).unwrap();
    let [first, second] = ["80", "880"].map(|start| {
        let attributes = [("partition", "1"), ("start", start), ("size", "800")];
        described(&dir.path().join(start), &attributes).unwrap()
    });
    assert!(first.extent.overlaps(&disk.extent) && disk.extent.overlaps(&second.extent));
    assert!(!first.extent.overlaps(&second.extent));
    assert_eq!(disk.fingerprint.text, "wwid eui.01");
    assert_eq!(first.fingerprint.text, "partition at byte 40960 of wwid eui.01");
    assert!(first.fingerprint.unique && first.volatile_cache);
    let mut expected = Geometry::plain(4096, 409_600);
    (expected.physical_block_bytes, expected.optimal_write_bytes) = (16384, 131_072);
    assert_eq!(first.geometry(4096).unwrap(), expected);
    assert!(matches!(first.geometry(512), Err(Refusal::BlockTooSmall { least: 4096, .. })));
}

#[test]
fn a_mount_point_may_hold_spaces_and_backslashes() {
    let line = r"36 35 98:0 / /mnt/a\040b\134040 rw shared:1 - ext4 /dev/sda1 rw";
    let expected = ("98:0".to_owned(), r"/mnt/a b\040".to_owned(), "/dev/sda1".to_owned());
    assert_eq!(users::mount_fields(line), Some(expected));
}

#[test]
fn a_volume_that_this_machine_has_activated_is_to_be_deactivated_and_filtered() {
    let lvm = [("dm/uuid", "LVM-abc"), ("dm/name", "a--b-root")];
    let crypt = [("dm/uuid", "CRYPT-LUKS2-abc"), ("dm/name", "secret")];
    for (attributes, words) in [
        (&lvm[..], ["`vgchange --activate n a-b`", "auto_activation_volume_list"]),
        (&crypt[..], ["`cryptsetup close secret`", "crypttab"]),
        (&[("md/level", "raid1")][..], ["`mdadm --stop /dev/holder`", "AUTO -all"]),
        (&[("size", "8")][..], ["/dev/holder", "deactivate"]),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let folder = dir.path().join("holder");
        described(&folder, attributes).unwrap();
        let advice = users::stacked(&SysfsDevice::at(folder).unwrap()).to_string();
        assert!(
            words.iter().all(|it| advice.contains(it)) && !advice.contains("remove"),
            "{advice}"
        );
    }
}
