//! The bytes of an image, as exports, imports and comparisons use them.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use farblock_backend::drive;
use rustix::fs::{Advice, fadvise};

pub trait ImageFile: Send {
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()>;

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    fn zero(&self, range: Range<u64>) -> io::Result<()>;

    /// Makes the writes durable, and fails if what was read may not have been the image's.
    fn sync(&self) -> Result<()>;
}

/// A device's cache knows nothing of the hosts' direct writes, and nothing here is read twice.
pub(super) fn open(path: &Path, writable: bool) -> io::Result<File> {
    let file = File::options().read(true).write(writable).open(path)?;
    fadvise(&file, 0, None, Advice::DontNeed)?;
    Ok(file)
}

impl ImageFile for File {
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(into, offset)?;
        _ = fadvise(self, offset, NonZeroU64::new(into.len() as u64), Advice::DontNeed);
        Ok(())
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn zero(&self, range: Range<u64>) -> io::Result<()> {
        drive::zero(self, range)
    }

    fn sync(&self) -> Result<()> {
        self.sync_data()?;
        Ok(fadvise(self, 0, None, Advice::DontNeed)?)
    }
}
