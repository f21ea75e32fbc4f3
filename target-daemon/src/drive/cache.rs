//! The caches between this process and a drive's media: flushing them, and telling whether they are
//! still the same ones.

use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, io, thread};

use farblock_target_core::export::Disk;
use rustix::fs::{FileType, fdatasync, fstat};
use uuid::Uuid;

use super::sysfs::{BlockDevice, MOST_LAYERS};

/// Flushes a drive. `None` if it has not finished in time.
pub fn flush(disk: &Disk, patience: Duration) -> Option<io::Result<()>> {
    let disk = disk.clone();
    within(patience, move || Ok(fdatasync(disk)?))
}

/// Does `work` on a thread that a dead drive may keep. `None` if it has not finished in time. The
/// drives that it owns stay claimed until it has, so nothing of it lands under a later owner.
pub fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Option<io::Result<T>> {
    let (done, outcome) = mpsc::channel();
    match thread::Builder::new().name("flush".into()).spawn(move || _ = done.send(work())) {
        Ok(_) => outcome.recv_timeout(patience).ok(),
        Err(error) => Some(Err(error)),
    }
}

/// A name for an open drive that changes when the machine boots, and when any device beneath the
/// drive is attached anew.
pub fn attachment(disk: impl AsFd) -> io::Result<Uuid> {
    let (mut name, file) = (fs::read_to_string("/proc/sys/kernel/random/boot_id")?, fstat(disk)?);
    if FileType::from_raw_mode(file.st_mode) != FileType::BlockDevice {
        name += &format!("file {} {}", file.st_dev, file.st_ino);
    }
    if let Some(device) = BlockDevice::holding(&file) {
        add_layers(&device, MOST_LAYERS, &mut name);
    }
    Ok(Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()))
}

fn add_layers(device: &BlockDevice, layers: usize, name: &mut String) {
    let (disk, Some(layers)) = (device.disk(), layers.checked_sub(1)) else { return };
    *name += &format!(" {} {}", device.name(), disk.instance());
    disk.lower().for_each(|lower| add_layers(&lower, layers, name));
}
