//! What keeps the kernel's page cache from hiding or undoing other hosts' writes.
//!
//! Even with FOPEN_DIRECT_IO, mappings and `readahead` read through that cache. So do `sendfile`,
//! `splice` and `copy_file_range`, on kernels whose `fuse_splice_read` ignores that flag.
//!
//! Cached pages would hide later writes, so a thread invalidates them soon after they have been
//! filled. It cannot be done before the reader goes on: invalidation needs the lock of each page,
//! which the reply releases, and the reader makes no further request to hold back.
//!
//! The kernel writes a mapped page back whole, with bytes that another host may have changed since.
//! So what each page was filled with is kept, and `writeback` writes only what differs from that.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use farblock_core::Error;
use farblock_core::frontend::{self, lock};
use fuser::INodeNo;
use rustix::param::page_size;

use crate::device::Device;
use crate::inodes::Inode;

/// How long a page stays, on a kernel that has shared mappings. With none of that, a program that
/// walks through a mapping would have to fetch most pages twice.
const PAGE_LIFETIME: Duration = Duration::from_millis(100);

/// A writeback can still be on its way when its page has been invalidated. It was queued before any
/// later readahead, so an original is kept until this much more has been invalidated.
const RETAINED_BYTES: u64 = 32 << 20;

/// One file's pages.
pub struct PageCache {
    inode: Inode,
    /// Started by the first read through the page cache.
    invalidator: Mutex<Option<Sender<Fill>>>,
    originals: Arc<Mutex<Originals>>,
}

/// One read through the page cache.
pub struct Fill {
    bytes: Range<u64>,
    at: Instant,
}

#[derive(Default)]
struct Originals {
    /// Only a handle that is open for writing can have a mapping that writes.
    writable_handles: usize,
    /// By offset, what the kernel last read or wrote, and when it was read.
    pages: HashMap<u64, (Box<[u8]>, Instant)>,
}

impl PageCache {
    pub fn new(inode: Inode) -> Self {
        Self { inode, invalidator: Mutex::default(), originals: Arc::default() }
    }

    /// The thread that drops pages of the file. It blocks on any other read of the same pages, so it
    /// cannot be a worker, or serve a file of another target.
    pub fn invalidator(&self, device: &Device) -> Result<Sender<Fill>, Error> {
        let mut invalidator = lock(&self.invalidator);
        if let Some(sender) = &*invalidator {
            return Ok(sender.clone());
        }
        let ((sender, fills), originals) = (mpsc::channel(), self.originals.clone());
        let (notifier, inode) = (device.notifier.clone(), INodeNo(self.inode.0));
        let lifetime = if device.has_shared_mappings { PAGE_LIFETIME } else { Duration::ZERO };
        // It fails only if the kernel has forgotten the file, and its pages with it.
        let invalidate = move |Range { start, end }: Range<u64>| {
            _ = notifier.inval_inode(inode, start as i64, (end - start) as i64);
        };
        frontend::spawn("farblock-inval", move || {
            expire(&fills, lifetime, invalidate, &originals)
        })?;
        Ok(invalidator.insert(sender).clone())
    }

    /// Notes the answer to a read of `bytes` through the page cache. Call this before the reply.
    pub fn fill(&self, bytes: Range<u64>, data: &[u8]) -> Fill {
        let (mut originals, at) = (lock(&self.originals), Instant::now());
        if originals.writable_handles > 0 {
            let pages = data.chunks(page_size()).map(|page| (page.into(), at));
            originals.pages.extend(bytes.clone().step_by(page_size()).zip(pages));
        }
        Fill { bytes, at }
    }

    /// Takes note of pages that the kernel writes back, and gives what it had in them before. Where
    /// that is unknown, every byte differs.
    pub fn exchange(&self, offset: u64, data: &[u8]) -> Vec<u8> {
        let (mut originals, mut before) = (lock(&self.originals), Vec::with_capacity(data.len()));
        for (offset, page) in (offset..).step_by(page_size()).zip(data.chunks(page_size())) {
            match originals.pages.get_mut(&offset).filter(|it| it.0.len() == page.len()) {
                Some((original, _)) => {
                    before.extend_from_slice(original);
                    *original = page.into();
                }
                None => before.extend(page.iter().map(|byte| !byte)),
            }
        }
        before
    }

    pub fn open_writable(&self) {
        lock(&self.originals).writable_handles += 1;
    }

    /// The kernel releases a handle only after its mappings' last writeback.
    pub fn release_writable(&self) {
        let mut originals = lock(&self.originals);
        originals.writable_handles = originals.writable_handles.saturating_sub(1);
        if originals.writable_handles == 0 {
            originals.pages = HashMap::new();
        }
    }
}

/// Invalidates each fill once it is `lifetime` old, and later forgets its originals.
fn expire(
    fills: &Receiver<Fill>,
    lifetime: Duration,
    invalidate: impl Fn(Range<u64>),
    originals: &Mutex<Originals>,
) {
    let (mut retained, mut retained_bytes) = (VecDeque::new(), 0);
    for fill in fills {
        thread::sleep(lifetime.saturating_sub(fill.at.elapsed()));
        invalidate(fill.bytes.clone());
        retained_bytes += fill.bytes.end - fill.bytes.start;
        retained.push_back(fill);
        while let Some(Fill { bytes, at }) =
            retained.pop_front_if(|_| retained_bytes > RETAINED_BYTES)
        {
            retained_bytes -= bytes.end - bytes.start;
            let pages = &mut lock(originals).pages;
            for offset in bytes.step_by(page_size()) {
                if pages.get(&offset).is_some_and(|page| page.1 <= at) {
                    pages.remove(&offset);
                }
            }
        }
    }
}
