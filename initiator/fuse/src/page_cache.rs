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
//! Invalidation writes changed pages back one at a time, which is far slower than a program can
//! change them. So further fills wait while it is behind.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex};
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

/// How much may be waiting for invalidation while the file can be changed through a mapping.
const MAX_BACKLOG_BYTES: u64 = 4 << 20;

/// The invalidation that a fill waits for may itself need a page which that fill has locked.
const MAX_FILL_DELAY: Duration = Duration::from_secs(1);

/// One file's pages.
pub struct PageCache {
    inode: Inode,
    /// Started by the first read through the page cache.
    invalidator: Mutex<Option<Sender<Fill>>>,
    shared: Arc<Shared>,
}

/// One read through the page cache.
pub struct Fill {
    bytes: Range<u64>,
    at: Instant,
    /// What it has added to the backlog.
    kept_bytes: u64,
}

#[derive(Default)]
struct Shared {
    originals: Mutex<Originals>,
    /// Signalled when the backlog has changed.
    backlog: Condvar,
}

#[derive(Default)]
struct Originals {
    /// Only a handle that is open for writing can have a mapping that writes.
    writable_handles: usize,
    /// By offset.
    pages: HashMap<u64, Original>,
    backlog_bytes: u64,
}

/// What the kernel last read or wrote in one page.
struct Original {
    bytes: Box<[u8]>,
    filled_at: Instant,
    /// The positions whose last writeback failed, so that the disk may have either value.
    uncertain: Vec<u32>,
}

impl Originals {
    fn is_behind(&self) -> bool {
        self.backlog_bytes > MAX_BACKLOG_BYTES
    }
}

impl PageCache {
    pub fn new(inode: Inode) -> Self {
        Self { inode, invalidator: Mutex::default(), shared: Arc::default() }
    }

    /// The thread that drops pages of the file. It blocks on any other read of the same pages, so it
    /// cannot be a worker, or serve a file of another target.
    pub fn invalidator(&self, device: &Device) -> Result<Sender<Fill>, Error> {
        let mut invalidator = lock(&self.invalidator);
        if let Some(sender) = &*invalidator {
            return Ok(sender.clone());
        }
        let ((sender, fills), shared) = (mpsc::channel(), self.shared.clone());
        let (notifier, inode) = (device.notifier.clone(), INodeNo(self.inode.0));
        let lifetime = if device.has_shared_mappings { PAGE_LIFETIME } else { Duration::ZERO };
        // It fails only if the kernel has forgotten the file, and its pages with it.
        let invalidate = move |Range { start, end }: Range<u64>| {
            _ = notifier.inval_inode(inode, start as i64, (end - start) as i64);
        };
        frontend::spawn("farblock-inval", move || expire(&fills, lifetime, invalidate, &shared))?;
        Ok(invalidator.insert(sender).clone())
    }

    /// Whether a read through the page cache should [wait](Self::wait_for_invalidation).
    pub fn is_behind(&self) -> bool {
        lock(&self.shared.originals).is_behind()
    }

    pub fn wait_for_invalidation(&self) {
        let Shared { originals, backlog } = &*self.shared;
        drop(backlog.wait_timeout_while(lock(originals), MAX_FILL_DELAY, |it| it.is_behind()));
    }

    /// Notes the answer to a read of `bytes` through the page cache. Call this before the reply.
    pub fn fill(&self, bytes: Range<u64>, data: &[u8]) -> Fill {
        let (mut originals, at) = (lock(&self.shared.originals), Instant::now());
        let kept = if originals.writable_handles > 0 { data } else { &[] };
        let original =
            |page: &[u8]| Original { bytes: page.into(), filled_at: at, uncertain: Vec::new() };
        let pages = kept.chunks(page_size()).map(original);
        originals.pages.extend(bytes.clone().step_by(page_size()).zip(pages));
        originals.backlog_bytes += kept.len() as u64;
        self.shared.backlog.notify_all();
        Fill { bytes, at, kept_bytes: kept.len() as u64 }
    }

    /// Takes note of pages that the kernel writes back, and gives what it had in them before. A byte
    /// differs if that is unknown.
    pub fn exchange(&self, offset: u64, data: &[u8]) -> Vec<u8> {
        let mut before = Vec::with_capacity(data.len());
        let pages = &mut lock(&self.shared.originals).pages;
        for (offset, page) in (offset..).step_by(page_size()).zip(data.chunks(page_size())) {
            match pages.get_mut(&offset).filter(|it| it.bytes.len() == page.len()) {
                Some(Original { bytes, uncertain, .. }) => {
                    for at in mem::take(uncertain) {
                        bytes[at as usize] = !page[at as usize];
                    }
                    before.extend_from_slice(&mem::replace(bytes, page.into()));
                }
                None => before.extend(page.iter().map(|byte| !byte)),
            }
        }
        before
    }

    /// Has the next writeback of these pages include the changes that this one failed to write.
    pub fn fail_writeback(&self, offset: u64, before: &[u8], after: &[u8]) {
        let pages = &mut lock(&self.shared.originals).pages;
        let changes = before.chunks(page_size()).zip(after.chunks(page_size()));
        for (offset, (before, after)) in (offset..).step_by(page_size()).zip(changes) {
            if let Some(page) = pages.get_mut(&offset).filter(|it| it.bytes.len() == after.len()) {
                let changed = (0..after.len()).filter(|&at| before[at] != after[at]);
                page.uncertain = changed.map(|at| at as u32).collect();
            }
        }
    }

    pub fn open_writable(&self) {
        lock(&self.shared.originals).writable_handles += 1;
    }

    /// The kernel releases a handle only after its mappings' last writeback.
    pub fn release_writable(&self) {
        let mut originals = lock(&self.shared.originals);
        originals.writable_handles = originals.writable_handles.saturating_sub(1);
        if originals.writable_handles == 0 {
            originals.pages = HashMap::new();
        }
    }
}

/// Invalidates each fill once it is `lifetime` old, or sooner if others wait, and later forgets its originals.
fn expire(
    fills: &Receiver<Fill>,
    lifetime: Duration,
    invalidate: impl Fn(Range<u64>),
    Shared { originals, backlog }: &Shared,
) {
    let (mut retained, mut retained_bytes) = (VecDeque::new(), 0);
    for fill in fills {
        let left = lifetime.saturating_sub(fill.at.elapsed());
        drop(backlog.wait_timeout_while(lock(originals), left, |it| !it.is_behind()));
        invalidate(fill.bytes.clone());
        lock(originals).backlog_bytes -= fill.kept_bytes;
        backlog.notify_all();
        retained_bytes += fill.bytes.end - fill.bytes.start;
        retained.push_back(fill);
        while let Some(Fill { bytes, at, .. }) =
            retained.pop_front_if(|_| retained_bytes > RETAINED_BYTES)
        {
            retained_bytes -= bytes.end - bytes.start;
            let pages = &mut lock(originals).pages;
            for offset in bytes.step_by(page_size()) {
                if pages.get(&offset).is_some_and(|page| page.filled_at <= at) {
                    pages.remove(&offset);
                }
            }
        }
    }
}

#[test]
fn a_change_whose_writeback_failed_is_written_with_the_next() {
    let (cache, mut page) = (PageCache::new(Inode(0)), vec![0; page_size()]);
    let changed = |before: &[u8], after: &[u8]| {
        Vec::from_iter((0..after.len()).filter(|&at| before[at] != after[at]))
    };
    cache.open_writable();
    cache.fill(0..page.len() as u64, &page);
    page[..2].copy_from_slice(b"ab");
    cache.fail_writeback(0, &cache.exchange(0, &page), &page);
    // One byte stays, one goes back to what the disk may still have, and one is new.
    page[..3].copy_from_slice(b"a\0c");
    assert_eq!(changed(&cache.exchange(0, &page), &page), [0, 1, 2]);
    assert_eq!(changed(&cache.exchange(0, &page), &page), [0; 0]);
}
