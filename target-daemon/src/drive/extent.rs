//! Which bytes a name stands for, so that two names for the same ones can be recognised.

use std::fs;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use farblock_target_core::export::Medium;

use super::sysfs::BlockDevice;

/// A range of a disk or file, seen through links, partitions and loop devices. It is good for one
/// boot only: a fingerprint is what lasts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    base: Base,
    bytes: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Base {
    Disk { name: String },
    File { device: u64, inode: u64 },
}

impl Extent {
    /// `None` unless `path` leads to a block device or regular file.
    pub fn at(path: impl AsRef<Path>) -> Option<Self> {
        Self::of(&fs::metadata(path).ok()?)
    }

    /// That of a drive or file that is open.
    pub fn of_medium(medium: &Medium) -> Option<Self> {
        let (Medium::Device(disk) | Medium::File(disk)) = medium else { return None };
        Self::of(&fs::File::from(disk.as_fd().try_clone_to_owned().ok()?).metadata().ok()?)
    }

    pub(super) fn of(metadata: &fs::Metadata) -> Option<Self> {
        if metadata.file_type().is_block_device() {
            return BlockDevice::numbered(metadata.rdev()).map(|device| Self::of_device(&device));
        }
        let base = Base::File { device: metadata.dev(), inode: metadata.ino() };
        metadata.is_file().then_some(Self { base, bytes: 0..u64::MAX })
    }

    pub(super) fn of_device(device: &BlockDevice) -> Self {
        let outer = match device.partition_of() {
            Some((disk, start)) => Some((Self::of_device(&disk), start)),
            None => device.loop_over().and_then(|(path, start)| Some((Self::at(path)?, start))),
        };
        match outer {
            Some((Self { base, bytes }, start)) => {
                let start = bytes.start + start;
                Self { base, bytes: start..start + device.bytes() }
            }
            None => Self { base: Base::Disk { name: device.name() }, bytes: 0..u64::MAX },
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.base == other.base
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}
