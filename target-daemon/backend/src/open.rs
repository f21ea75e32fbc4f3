//! Choosing the backend for a path or an open file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::Backend;
use crate::block_device::BlockDevice;
use crate::drive::{self, DriveInfo, Refusal, generic};
use crate::file::RegularFile;
use crate::passthrough::Passthrough;

/// Locks the drive or file at `path`, as [`drive::lock`] does, and opens its backend.
pub fn open(
    path: &Path,
    read_only: bool,
    timeout: Duration,
) -> Result<(Arc<dyn Backend>, DriveInfo), Refusal> {
    let block_device = generic::block_device_of(path)?;
    let file = drive::lock(block_device.as_deref().unwrap_or(path), read_only, timeout)?;
    // The path may lead elsewhere by now, but the descriptor cannot.
    let info = DriveInfo::of(&file, read_only)?;
    if block_device.is_none() {
        return Ok((from_file(file)?, info));
    }
    let character = File::options().read(true).write(!read_only).open(path)?;
    let limits = generic::limits(character.metadata()?.rdev(), file.metadata()?.rdev())?;
    let passthrough = Passthrough::new(character, limits.block_bytes, limits.transfer_bytes)?;
    if passthrough.nsid != limits.nsid {
        return Err(Refusal::Replaced);
    }
    Ok((passthrough.backend(BlockDevice::new(file)), info))
}

/// The backend of an open block device or file. It keeps whatever locks `file` has.
pub fn from_file(file: File) -> io::Result<Arc<dyn Backend>> {
    if file.metadata()?.file_type().is_block_device() {
        Ok(Arc::new(BlockDevice::new(file)))
    } else {
        Ok(Arc::new(RegularFile(file.into())))
    }
}
