//! What a drive is: its identity, size and limits.

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{Access, AtFlags, CWD, OFlags, SeekFrom, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::extent::Extent;
use super::refusal::Refusal;
use super::sysfs::SysfsDevice;
use crate::geometry::Geometry;

pub const BLOCK_BYTES: RangeInclusive<u32> = 512..=65_536;

pub fn is_block_size(bytes: u32) -> bool {
    bytes.is_power_of_two() && BLOCK_BYTES.contains(&bytes)
}

/// All that is known of a drive without writing to it.
#[derive(Clone, Debug)]
pub struct DriveInfo {
    pub is_device: bool,
    /// Which bytes it is, during this boot.
    pub extent: Extent,
    /// Which drive it is, across boots.
    pub fingerprint: Fingerprint,
    pub bytes: u64,
    /// When a file last changed. `None` for a device.
    pub modified: Option<Modified>,
    /// The smallest block that it can do I/O in.
    pub min_block_bytes: u32,
    pub direct: bool,
    /// Whether making a write durable takes a cache flush.
    pub volatile_cache: bool,
    physical_block_bytes: u32,
    optimal_write_bytes: u32,
    discard_bytes: u32,
}

/// What tells a drive from others, across reboots and renames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// State files hold this text, so changing how it is made changes their format.
    pub text: String,
    /// False if another drive could come to have the same text.
    pub unique: bool,
}

/// When a file's contents last changed, in seconds and nanoseconds. A rename leaves that alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Modified(pub i64, pub u64);

impl Modified {
    pub fn of(file: impl AsFd) -> Option<Self> {
        // The nanoseconds are signed on some architectures.
        rustix::fs::fstat(file).ok().map(|it| Self(it.st_mtime, it.st_mtime_nsec as _))
    }
}

impl DriveInfo {
    /// Looks at `path` without locking or changing it.
    pub fn inspect(path: &Path, read_only: bool) -> Result<Self, Refusal> {
        // Opening a pipe would block, and opening a character device could do anything.
        let metadata = fs::metadata(path)?;
        check_kind(&metadata)?;
        if !read_only {
            rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        Self::of(&File::open(path)?, read_only)
    }

    /// Describes `file`, and switches it to direct I/O if it can do that.
    pub fn of(file: &File, read_only: bool) -> Result<Self, Refusal> {
        let metadata = file.metadata()?;
        check_kind(&metadata)?;
        if metadata.is_file() {
            return Self::of_file(file, &metadata);
        }
        let device = SysfsDevice::numbered(metadata.rdev()).ok_or(Refusal::NoSysfs)?;
        let info = Self::of_device(&device, read_only)?;
        Ok(Self { direct: set_direct(file, true).is_ok(), ..info })
    }

    pub(super) fn of_device(device: &SysfsDevice, read_only: bool) -> Result<Self, Refusal> {
        if device.is_zoned() {
            return Err(Refusal::Zoned);
        }
        if device.has_metadata() {
            return Err(Refusal::Metadata);
        }
        if !read_only && device.number("ro") != 0 {
            return Err(Refusal::ReadOnly);
        }
        let disk = device.disk();
        let limit = |name: &str| u32::try_from(disk.number(&format!("queue/{name}"))).unwrap_or(0);
        let discards = disk.number("queue/discard_max_bytes") != 0;
        Ok(Self {
            is_device: true,
            extent: Extent::of_device(device),
            fingerprint: Fingerprint::of_device(device),
            bytes: device.bytes(),
            modified: None,
            min_block_bytes: limit("logical_block_size").max(*BLOCK_BYTES.start()),
            direct: true,
            volatile_cache: device.has_volatile_cache(),
            physical_block_bytes: limit("physical_block_size"),
            optimal_write_bytes: limit("optimal_io_size"),
            discard_bytes: if discards { limit("discard_granularity").max(1) } else { 0 },
        })
    }

    fn of_file(file: &File, metadata: &Metadata) -> Result<Self, Refusal> {
        let alignment = direct_alignment(file);
        set_direct(file, alignment.is_some())?;
        // Network file systems name their transfer size here, which is no reason to pad writes.
        let file_block_bytes = metadata.blksize().min(4096) as u32;
        let volatile_cache = match SysfsDevice::numbered(metadata.dev()) {
            Some(device) => device.has_volatile_cache(),
            None => rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC,
        };
        Ok(Self {
            is_device: false,
            extent: Extent::of(metadata).ok_or(Refusal::Replaced)?,
            fingerprint: Fingerprint::of_file(metadata),
            bytes: metadata.len(),
            modified: Modified::of(file),
            min_block_bytes: alignment.unwrap_or(0).max(*BLOCK_BYTES.start()),
            direct: alignment.is_some(),
            volatile_cache,
            physical_block_bytes: file_block_bytes,
            optimal_write_bytes: 0,
            discard_bytes: file_block_bytes,
        })
    }

    /// The drive as blocks of `block_bytes`. A last partial block is left out.
    pub fn geometry(&self, block_bytes: u32) -> Result<Geometry, Refusal> {
        if block_bytes < self.min_block_bytes {
            let least = self.min_block_bytes;
            return Err(Refusal::BlockTooSmall { wanted: block_bytes, least });
        }
        if self.bytes < block_bytes.into() {
            return Err(Refusal::TooSmall { bytes: self.bytes, block_bytes });
        }
        let whole = |bytes: u32| bytes.checked_next_multiple_of(block_bytes).unwrap_or(0);
        let mut geometry = Geometry::plain(block_bytes, self.bytes);
        geometry.physical_block_bytes = whole(self.physical_block_bytes).max(block_bytes);
        geometry.optimal_write_bytes = whole(self.optimal_write_bytes);
        geometry.discard_bytes = whole(self.discard_bytes);
        Ok(geometry)
    }
}

impl Fingerprint {
    /// A file's inode and birth time. Device numbers change between boots, and an inode is reused,
    /// but not with the same birth time.
    pub fn of_file(metadata: &Metadata) -> Self {
        let inode = metadata.ino();
        let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        match born.filter(|born| !born.is_zero()) {
            Some(born) => {
                let (seconds, nanos) = (born.as_secs(), born.subsec_nanos());
                Self { text: format!("file {inode} born {seconds}.{nanos:09}"), unique: true }
            }
            None => Self { text: format!("file {inode}"), unique: false },
        }
    }

    fn of_device(device: &SysfsDevice) -> Self {
        if let Some((disk, start)) = device.partition_of() {
            return Self::of_device(&disk).part(start, "partition");
        }
        if let Some((path, start)) = device.loop_over()
            && let Ok(metadata) = fs::metadata(path)
        {
            let backing = match SysfsDevice::numbered(metadata.rdev()) {
                Some(backing) => Self::of_device(&backing),
                None => Self::of_file(&metadata),
            };
            return backing.part(start, "loop");
        }
        let named = |attribute| Some(format!("{attribute} {}", device.text(attribute)?));
        let unique = ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "device/serial"];
        match unique.into_iter().find_map(named) {
            Some(text) => Self { text, unique: true },
            None => {
                let text = named("dm/name").unwrap_or_else(|| format!("device {}", device.name()));
                Self { text, unique: false }
            }
        }
    }

    fn part(self, start: u64, kind: &str) -> Self {
        Self { text: format!("{kind} at byte {start} of {}", self.text), ..self }
    }
}

/// Refuses anything but a regular file or a block device.
pub fn check_kind(metadata: &Metadata) -> Result<(), Refusal> {
    match metadata.file_type() {
        kind if kind.is_file() || kind.is_block_device() => Ok(()),
        kind if kind.is_dir() => Err(Refusal::WrongKind("a folder")),
        kind if kind.is_char_device() => Err(Refusal::WrongKind("a character device")),
        _ => Err(Refusal::WrongKind("a pipe or socket")),
    }
}

/// Whether a file is known to hold no data from `offset` on.
pub fn is_hole_from(file: &File, offset: u64) -> bool {
    rustix::fs::seek(file, SeekFrom::Data(offset)) == Err(Errno::NXIO)
}

fn set_direct(file: &File, direct: bool) -> rustix::io::Result<()> {
    let mut flags = rustix::fs::fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, direct);
    rustix::fs::fcntl_setfl(file, flags)
}

/// The unit of direct I/O on `file`, or `None` if it has none that a block could be.
fn direct_alignment(file: &File) -> Option<u32> {
    set_direct(file, true).ok()?;
    let for_reads = StatxFlags::from_bits_retain(libc::STATX_DIO_READ_ALIGN);
    if let Ok(statx) =
        rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN | for_reads)
        && statx.stx_mask & StatxFlags::DIOALIGN.bits() != 0
    {
        // Once a file has shared blocks, XFS on newer kernels asks for larger writes, and tells the
        // unit for reads apart. It still takes writes of that unit, through the page cache.
        let has_both =
            statx.stx_mask & for_reads.bits() != 0 && statx.stx_dio_read_offset_align != 0;
        return Some(if has_both {
            statx.stx_dio_read_offset_align
        } else {
            statx.stx_dio_offset_align
        })
        .filter(|unit| unit.is_power_of_two() && unit <= BLOCK_BYTES.end());
    }
    // This file system doesn't say, so find the smallest read that it accepts.
    let largest = *BLOCK_BYTES.end() as usize;
    let mut memory = vec![0; 2 * largest];
    let start = memory.as_ptr().align_offset(largest);
    BLOCK_BYTES.filter(|unit| unit.is_power_of_two()).find(|&unit| {
        let read = file.read_at(&mut memory[start..][..unit as usize], 0);
        !read.is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
    })
}
