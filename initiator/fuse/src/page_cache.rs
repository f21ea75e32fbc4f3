//! Keeps a file out of the kernel's page cache.
//!
//! Even a file that is opened for direct I/O is read through that cache by `sendfile`, `splice`,
//! `copy_file_range`, `readahead` and a private mapping. What those leave there would hide later
//! writes, so it is invalidated as soon as it has been delivered.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};

use fuser::{INodeNo, Notifier};

use farblock_core::{Error, frontend};

/// One file's thread. The kernel makes it wait for any other read of the same pages, so it cannot
/// be a worker, or serve a file of another target. It ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Invalidator(Sender<Range<u64>>);

impl Invalidator {
    pub fn start(kernel: Notifier, inode: INodeNo) -> Result<Self, Error> {
        let (sender, ranges) = mpsc::channel::<Range<u64>>();
        frontend::spawn("farblock-inval", move || {
            for bytes in ranges {
                // It fails only if the kernel has forgotten the file, and its pages with it.
                _ = kernel.inval_inode(inode, bytes.start as i64, (bytes.end - bytes.start) as i64);
            }
        })?;
        Ok(Self(sender))
    }

    /// Call this just before the read of `bytes` is answered. Its pages are locked until then, so the
    /// answer wakes this thread together with the reader.
    pub fn invalidate(&self, bytes: Range<u64>) {
        _ = self.0.send(bytes);
    }
}
