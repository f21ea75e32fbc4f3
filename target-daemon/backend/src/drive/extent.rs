//! Which bytes a path leads to, so that two paths to the same bytes can be recognised.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use super::sysfs::SysfsDevice;

/// A range of a disk or file, seen through links, partitions and loop devices. It is valid until
/// the next boot. A [`Fingerprint`](super::Fingerprint) lasts longer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    base: Base,
    bytes: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Base {
    Disk { name: String },
    File { device: u64, inode: u64 },
}

impl Extent {
    /// `None` unless `path` leads to a block device or regular file.
    pub fn at(path: impl AsRef<Path>) -> Option<Self> {
        Self::of(&fs::metadata(path).ok()?)
    }

    pub(crate) fn of(metadata: &fs::Metadata) -> Option<Self> {
        if metadata.file_type().is_block_device() {
            return SysfsDevice::numbered(metadata.rdev()).map(|device| Self::of_device(&device));
        }
        let base = Base::File { device: metadata.dev(), inode: metadata.ino() };
        metadata.is_file().then_some(Self { base, bytes: 0..u64::MAX })
    }

    pub(super) fn of_device(device: &SysfsDevice) -> Self {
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

/// Values that each belong to an extent. A lookup sees only those on the same disk or file.
pub struct ExtentMap<T>(HashMap<Base, Vec<(Extent, T)>>);

impl<T> Default for ExtentMap<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> ExtentMap<T> {
    pub fn insert(&mut self, extent: Extent, value: T) {
        self.0.entry(extent.base.clone()).or_default().push((extent, value));
    }

    /// The values whose extents overlap `extent`, in the order of their insertion.
    pub fn overlapping(&self, extent: &Extent) -> impl Iterator<Item = &T> {
        let same_base = self.0.get(&extent.base).into_iter().flatten();
        same_base.filter(|(own, _)| own.overlaps(extent)).map(|(_, value)| value)
    }
}
