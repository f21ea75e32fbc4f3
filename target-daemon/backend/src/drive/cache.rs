//! Telling whether the caches between this process and a drive's media are still the same ones.

use std::os::fd::AsFd;
use std::{fs, io};

use rustix::fs::{FileType, fstat};
use uuid::Uuid;

use super::sysfs::{MAX_LAYERS, SysfsDevice};

/// An ID for an open drive that changes when the machine boots, and when any device beneath the
/// drive is attached anew.
pub(crate) fn attachment_id(disk: impl AsFd) -> io::Result<Uuid> {
    let (mut name, file) = (fs::read_to_string("/proc/sys/kernel/random/boot_id")?, fstat(disk)?);
    if FileType::from_raw_mode(file.st_mode) != FileType::BlockDevice {
        name += &format!("file {} {}", file.st_dev, file.st_ino);
    }
    if let Some(device) = SysfsDevice::holding(&file) {
        add_layers(&device, MAX_LAYERS, &mut name);
    }
    Ok(Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()))
}

fn add_layers(device: &SysfsDevice, layers: usize, name: &mut String) {
    let (disk, Some(layers)) = (device.disk(), layers.checked_sub(1)) else { return };
    // A disk does not get the same sequence number again during one boot.
    *name += &format!(" {} {}", device.name(), disk.number("diskseq"));
    disk.lower().for_each(|lower| add_layers(&lower, layers, name));
}
