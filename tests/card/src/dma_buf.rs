//! Regions of a dma-buf. Any file stands in for one, and the card never maps it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::RwLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{self, Errno};

pub struct DmaBuf {
    pub file: File,
    pub offset: u64,
    pub iova: usize,
    pub length: usize,
}

/// By their local keys.
static ALL: RwLock<BTreeMap<u32, DmaBuf>> = RwLock::new(BTreeMap::new());

/// Spares every other program the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

impl DmaBuf {
    /// Refuses what the kernel does.
    pub fn check(&self) -> io::Result<()> {
        let page = rustix::param::page_size();
        let size = self.file.metadata().map_or(0, |metadata| metadata.len());
        let fits = self.offset.checked_add(self.length as u64).is_some_and(|end| end <= size);
        let is_valid = fits && self.iova % page == self.offset as usize % page;
        if is_valid { Ok(()) } else { Err(Errno::INVAL) }
    }

    pub fn add(self, key: u32) {
        IS_USED.store(true, Relaxed);
        ALL.write().unwrap().insert(key, self);
    }
}

pub fn remove(key: u32) {
    ALL.write().unwrap().remove(&key);
}

/// Calls `visit` with the file and the offset that `address` stands for. False if it is memory.
#[inline]
fn at(address: *mut u8, visit: impl FnOnce(&File, u64)) -> bool {
    IS_USED.load(Relaxed) && {
        let (all, address) = (ALL.read().unwrap(), address as usize);
        let found = all.values().find(|it| (it.iova..it.iova + it.length).contains(&address));
        found.map(|it| visit(&it.file, it.offset + (address - it.iova) as u64)).is_some()
    }
}

pub fn contains(address: *mut u8) -> bool {
    at(address, |_, _| ())
}

#[inline]
pub fn read(address: *mut u8, into: &mut [u8]) -> bool {
    at(address, |file, offset| file.read_exact_at(into, offset).unwrap())
}

#[inline]
pub fn write(address: *mut u8, from: &[u8]) -> bool {
    at(address, |file, offset| file.write_all_at(from, offset).unwrap())
}
