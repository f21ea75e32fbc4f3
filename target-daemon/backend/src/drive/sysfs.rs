//! What the kernel says of a block device.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Dev, FileType, Stat, major, minor};

/// The unit of `size` and `start`, whatever the device's own block.
const SECTOR_BYTES: u64 = 512;

/// How many devices may lie between a namespace and its drive.
pub(crate) const MAX_LAYERS: usize = 16;

/// The folder in sysfs of a disk or a partition.
#[derive(PartialEq)]
pub(crate) struct SysfsDevice(PathBuf);

impl SysfsDevice {
    pub(crate) fn numbered(number: Dev) -> Option<Self> {
        Self::at(format!("/sys/dev/block/{}:{}", major(number), minor(number)))
    }

    /// The device that a node stands for, or that a file lies on.
    pub(crate) fn holding(file: &Stat) -> Option<Self> {
        let is_device = FileType::from_raw_mode(file.st_mode) == FileType::BlockDevice;
        Self::numbered(if is_device { file.st_rdev } else { file.st_dev })
    }

    pub(crate) fn at(folder: impl AsRef<Path>) -> Option<Self> {
        fs::canonicalize(folder).ok().map(Self)
    }

    /// The kernel's name for it, such as `nvme0n1p2`.
    pub(crate) fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// An attribute, unless it is absent or blank.
    pub(crate) fn text(&self, attribute: &str) -> Option<String> {
        let bytes = fs::read(self.0.join(attribute)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// A numeric attribute, or 0 if it is absent.
    pub(crate) fn number(&self, attribute: &str) -> u64 {
        self.text(attribute).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.number("size") * SECTOR_BYTES
    }

    /// For a partition, its disk and the byte at which it starts there.
    pub(crate) fn partition_of(&self) -> Option<(Self, u64)> {
        self.text("partition")?;
        Some((Self(self.0.parent()?.to_owned()), self.number("start") * SECTOR_BYTES))
    }

    /// For a loop device, what backs it and the byte at which it starts there.
    pub(crate) fn loop_over(&self) -> Option<(PathBuf, u64)> {
        Some((self.text("loop/backing_file")?.into(), self.number("loop/offset")))
    }

    /// The whole disk, which has the queue and its limits.
    pub(crate) fn disk(&self) -> Self {
        self.partition_of().map_or_else(|| Self(self.0.clone()), |(disk, _)| disk)
    }

    /// The devices that a device-mapper or RAID device is made of.
    pub(crate) fn members(&self) -> impl Iterator<Item = Self> + use<> {
        let entries = fs::read_dir(self.0.join("slaves")).into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::at(entry.path()))
    }

    /// Its members, or the device beneath a loop device.
    pub(crate) fn lower(&self) -> impl Iterator<Item = Self> + use<> {
        let backing = self.loop_over().and_then(|(path, _)| rustix::fs::stat(path).ok());
        self.members().chain(backing.as_ref().and_then(Self::holding))
    }

    /// For an NVMe namespace, the folder that it shares with the others of its drive.
    pub(crate) fn nvme_drive(&self) -> Option<PathBuf> {
        self.text("nsid").and(self.0.parent().map(Path::to_owned))
    }

    pub(crate) fn has_volatile_cache(&self) -> bool {
        self.disk().text("queue/write_cache").is_some_and(|mode| mode == "write back")
    }

    pub(crate) fn is_zoned(&self) -> bool {
        self.disk().text("queue/zoned").is_some_and(|model| model != "none")
    }

    /// Older kernels lack `metadata_bytes`, and show metadata only as an integrity format.
    pub(crate) fn has_metadata(&self) -> bool {
        let disk = self.disk();
        disk.number("metadata_bytes") != 0
            || disk.text("integrity/format").is_some_and(|format| format != "none")
    }
}
