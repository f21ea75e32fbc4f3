//! The character devices of NVMe namespaces, such as `/dev/ng0n1`.
//!
//! One of these opens even while its namespace is mounted, and says little of itself. So its block
//! device is what gets inspected, locked and recorded.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Dev, major, minor};

use super::refusal::Refusal;
use super::sysfs::SysfsDevice;

/// The block device of the same namespace, if `path` is such a character device.
pub fn block_device_of(path: &Path) -> Result<Option<PathBuf>, Refusal> {
    let metadata = fs::metadata(path).ok().filter(|it| it.file_type().is_char_device());
    let Some(folder) = metadata.and_then(|metadata| block_folder(metadata.rdev())) else {
        return Ok(None);
    };
    let node = Path::new("/dev").join(folder.file_name().unwrap_or_default());
    if node.exists() { Ok(Some(node)) } else { Err(Refusal::NoBlockDevice) }
}

/// What NVMe commands to a namespace must keep to.
pub(crate) struct Limits {
    pub nsid: u32,
    pub block_bytes: u32,
    pub transfer_bytes: u32,
}

/// The limits of the namespace that has these two device numbers.
pub(crate) fn limits(character: Dev, block: Dev) -> Result<Limits, Refusal> {
    let device = SysfsDevice::numbered(block).ok_or(Refusal::NoSysfs)?;
    if block_folder(character).and_then(SysfsDevice::at).as_ref() != Some(&device) {
        return Err(Refusal::Replaced);
    }
    let limit = |name| device.number(&format!("queue/{name}"));
    // At worst each page of a buffer is a segment of its own.
    let bytes = (limit("max_hw_sectors_kb") << 10).min(limit("max_segments") * 4096);
    Ok(Limits {
        nsid: device.number("nsid") as u32,
        block_bytes: limit("logical_block_size") as u32,
        transfer_bytes: u32::try_from(bytes).unwrap_or(u32::MAX),
    })
}

/// Where the block device belongs in sysfs: `nvmeXnY` beside `ngXnY`.
fn block_folder(number: Dev) -> Option<PathBuf> {
    let folder =
        fs::canonicalize(format!("/sys/dev/char/{}:{}", major(number), minor(number))).ok()?;
    fs::canonicalize(folder.join("subsystem")).ok().filter(|it| it.ends_with("nvme-generic"))?;
    let numbers = folder.file_name()?.to_str()?.strip_prefix("ng")?;
    Some(folder.with_file_name(format!("nvme{numbers}")))
}
