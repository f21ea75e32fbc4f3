//! The character devices of NVMe namespaces, such as `/dev/ng0n1`.
//!
//! One of these opens even while its namespace is mounted, and says little of itself. So its block
//! device is what gets inspected, claimed and recorded.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use farblock_target_core::export::Passthrough;
use rustix::fs::{Dev, major, minor};

use super::Refusal;
use super::sysfs::BlockDevice;

/// The block device of the same namespace, if `path` is such a character device.
pub fn block_device_of(path: &Path) -> Result<Option<PathBuf>, Refusal> {
    let metadata = fs::metadata(path).ok().filter(|it| it.file_type().is_char_device());
    let Some(twin) = metadata.and_then(|metadata| twin(metadata.rdev())) else { return Ok(None) };
    let node = Path::new("/dev").join(twin.file_name().unwrap_or_default());
    if node.exists() { Ok(Some(node)) } else { Err(Refusal::NoBlockDevice) }
}

/// Opens `path` beside its block device, which has been claimed.
pub fn open(path: &Path, claimed: &File, read_only: bool) -> Result<Passthrough, Refusal> {
    let file = File::options().read(true).write(!read_only).open(path)?;
    let device = BlockDevice::numbered(claimed.metadata()?.rdev()).ok_or(Refusal::NoSysfs)?;
    if twin(file.metadata()?.rdev()).and_then(BlockDevice::at).as_ref() != Some(&device) {
        return Err(Refusal::Replaced);
    }
    let limit = |name| device.number(&format!("queue/{name}"));
    // At worst each page of a buffer is a segment of its own.
    let bytes = (limit("max_hw_sectors_kb") << 10).min(limit("max_segments") * 4096);
    let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
    let passthrough = Passthrough::new(file.into(), limit("logical_block_size") as u32, bytes)?;
    let is_same = u64::from(passthrough.nsid()) == device.number("nsid");
    if is_same { Ok(passthrough) } else { Err(Refusal::Replaced) }
}

/// Where the block device belongs in sysfs: `nvmeXnY` beside `ngXnY`.
fn twin(number: Dev) -> Option<PathBuf> {
    let folder =
        fs::canonicalize(format!("/sys/dev/char/{}:{}", major(number), minor(number))).ok()?;
    fs::canonicalize(folder.join("subsystem")).ok().filter(|it| it.ends_with("nvme-generic"))?;
    let numbers = folder.file_name()?.to_str()?.strip_prefix("ng")?;
    Some(folder.with_file_name(format!("nvme{numbers}")))
}
