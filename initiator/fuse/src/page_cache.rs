//! Keeps a file out of the kernel's page cache.
//!
//! Even with FOPEN_DIRECT_IO, `readahead` and private mappings read through that cache. So do
//! `sendfile`, `splice` and `copy_file_range`, on kernels whose `fuse_splice_read` ignores that
//! flag. Cached pages would hide later writes, so they are invalidated as soon as they have been
//! filled. It cannot be done before the reader goes on: invalidation needs the lock of each page,
//! which the reply releases, and the reader makes no further request that could be held back.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};

use fuser::{INodeNo, Notifier};

use farblock_core::{Error, frontend};

/// A thread that invalidates one file's pages, until the last clone is dropped. It blocks on any
/// other read of the same pages, so it cannot be a worker, or serve a file of another target.
#[derive(Clone)]
pub struct Invalidator(Sender<Range<u64>>);

impl Invalidator {
    pub fn start(notifier: Notifier, inode: INodeNo) -> Result<Self, Error> {
        let (sender, ranges) = mpsc::channel::<Range<u64>>();
        frontend::spawn("farblock-inval", move || {
            for bytes in ranges {
                // It fails only if the kernel has forgotten the file, and its pages with it.
                _ = notifier.inval_inode(
                    inode,
                    bytes.start as i64,
                    (bytes.end - bytes.start) as i64,
                );
            }
        })?;
        Ok(Self(sender))
    }

    /// Call this just before replying to the read of `bytes`. The pages are locked until then, so
    /// the reply wakes this thread together with the reader.
    pub fn invalidate(&self, bytes: Range<u64>) {
        _ = self.0.send(bytes);
    }
}
