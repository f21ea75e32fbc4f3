//! A file or block device of this machine.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroU64;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use farblock_backend::Backend;
use rustix::fs::{Advice, FallocateFlags, FlockOperation};
use rustix::fs::{fadvise, fallocate, flock, ioctl_blksszget, seek};
use rustix::io::Errno;

use crate::verify::SECTOR_BYTES;
use crate::watermark;

const BUSY: &str = "it is mounted or in use, and would be written. Release it first";

pub struct Local {
    pub path: PathBuf,
    writable: bool,
    pub is_device: bool,
    /// Its size before it is laid out. Zero if it does not exist.
    pub bytes: u64,
    pub block_bytes: u64,
    /// The open file, if it exists. For a writable one it holds a lock against mounts and exports.
    pub existing: Option<File>,
}

impl Local {
    /// Inspects `path`, without changing or creating anything.
    pub fn open(path: &Path, writable: bool) -> Result<Self> {
        let (is_device, bytes, block_bytes, existing) = (false, 0, 512, None);
        let mut local =
            Self { path: path.into(), writable, is_device, bytes, block_bytes, existing };
        let kind = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let whole = path::absolute(path)?;
                let is_in_dev = whole.starts_with("/dev") && !whole.starts_with("/dev/shm");
                ensure!(!is_in_dev, "there is no such device. See `lsblk`");
                return Ok(local);
            }
            metadata => metadata?.file_type(),
        };
        local.is_device = kind.is_block_device();
        ensure!(local.is_device || kind.is_file(), "name a file, a block device or a namespace");

        let flags = if local.is_device && writable { libc::O_EXCL } else { 0 };
        let mut file = match OpenOptions::new().read(true).custom_flags(flags).open(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => bail!(BUSY),
            file => file?,
        };
        if local.is_device {
            local.block_bytes = ioctl_blksszget(&file)?.into();
        } else if writable {
            lock_against_exports(&file)?;
        }
        local.bytes = file.seek(SeekFrom::End(0))?;
        local.existing = Some(file);
        Ok(local)
    }

    /// Reads, and drops the pages from the cache, where they would slow the jobs' direct writes.
    pub fn read(&self, offset: u64, bytes: usize) -> Result<Vec<u8>> {
        let mut data = vec![0; bytes];
        if let Some(file) = self.existing.as_ref().filter(|_| bytes > 0) {
            file.read_exact_at(&mut data, offset)?;
            _ = fadvise(file, offset, NonZeroU64::new(bytes as u64), Advice::DontNeed);
        }
        Ok(data)
    }

    /// The first sector from `offset` on that may not be a hole.
    pub fn skip_hole(&self, offset: u64) -> u64 {
        let file = self.existing.as_ref().filter(|_| !self.is_device);
        match file.map(|file| seek(file, rustix::fs::SeekFrom::Data(offset))) {
            Some(Ok(data)) => offset.max(data - data % SECTOR_BYTES as u64),
            Some(Err(Errno::NXIO)) => self.bytes,
            _ => offset,
        }
    }

    /// Lengthens a file to `end`. One that `is_read` is filled, since reading a hole costs no I/O.
    pub fn lay_out(&self, end: u64, is_read: bool) -> Result<()> {
        if end <= self.bytes {
            return Ok(());
        }
        crate::log("note", &format!("laying out {} ({} MiB)", self.path.display(), end >> 20));
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(&self.path)?;
        lock_against_exports(&file)?;
        let start = file.metadata()?.len().min(end);
        let laid_out = extend(&file, start, end, is_read);
        if laid_out.is_err() {
            _ = file.set_len(start);
        }
        Ok(laid_out?)
    }

    /// Opens it for a job.
    pub fn backend(&self) -> Result<Arc<dyn Backend>> {
        let mut options = OpenOptions::new();
        options.read(true).write(self.writable).custom_flags(libc::O_DIRECT);
        let disk = match options.open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                bail!("its file system has no direct I/O. Use a file on another")
            }
            file => file?,
        };
        Ok(farblock_backend::from_file(disk)?)
    }
}

/// The same for any two paths that lead to one file, which need not exist yet.
pub fn identity(path: &Path) -> Result<(u64, u64), Option<PathBuf>> {
    fs::metadata(path).map(|it| (it.dev(), it.ino())).map_err(|_| path::absolute(path).ok())
}

fn lock_against_exports(file: &File) -> Result<()> {
    ensure!(flock(file, FlockOperation::NonBlockingLockShared) != Err(Errno::WOULDBLOCK), BUSY);
    Ok(())
}

fn extend(file: &File, start: u64, end: u64, with_data: bool) -> io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), start, end - start) {
        Err(Errno::OPNOTSUPP | Errno::INVAL) => file.set_len(end.max(file.metadata()?.len()))?,
        allocated => allocated?,
    }
    if with_data {
        // A partial sector cannot be watermarked, so it stays blank.
        let (mut data, sector) = (vec![0; 1 << 20], SECTOR_BYTES as u64);
        let (start, end) = (start.next_multiple_of(sector), end - end % sector);
        for offset in (start..end).step_by(data.len()) {
            fastrand::fill(&mut data);
            watermark::apply(&mut data);
            file.write_all_at(&data[..data.len().min((end - offset) as usize)], offset)?;
        }
    }
    file.sync_all()?;
    // Cached pages would slow every direct write that has to evict them.
    Ok(fadvise(file, 0, None, Advice::DontNeed)?)
}
