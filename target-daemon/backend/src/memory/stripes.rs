//! The sequence locks that keep each block of a memory disk whole.
//!
//! Every disk is divided into units, and each unit maps to one of the process's stripes. A reader
//! writes no shared memory, unless it has met a writer.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, MutexGuard};
use std::{iter, mem};

/// The largest block, and the largest page.
pub(super) const UNIT_BYTES: usize = 64 << 10;

/// The units of this much aligned memory have their stripes in ascending order, so that one thread
/// can lock them all.
pub(super) const RUN_BYTES: usize = 2 << 20;

const STRIPES: usize = 4096;

#[repr(align(128))]
pub(super) struct Stripe {
    writer: Mutex<()>,
    /// Odd during a write.
    sequence: AtomicU64,
}

pub(super) struct Writing(&'static Stripe, #[expect(dead_code)] MutexGuard<'static, ()>);

impl Stripe {
    /// The stripe of the unit at `offset` of the disk that starts at `address`.
    #[inline]
    pub(super) fn of(address: usize, offset: usize) -> &'static Self {
        static ALL: [Stripe; STRIPES] =
            [const { Stripe { writer: Mutex::new(()), sequence: AtomicU64::new(0) } }; _];
        &ALL[(address - address % RUN_BYTES + offset) / UNIT_BYTES % STRIPES]
    }

    /// Runs `copy` until it has run with no write beside it, which takes at most two tries.
    #[inline]
    pub(super) fn read(&self, mut copy: impl FnMut()) {
        let before = self.sequence.load(Acquire);
        if before.is_multiple_of(2) {
            copy();
            fence(Acquire);
            if self.sequence.load(Relaxed) == before {
                return;
            }
        }
        let _no_writer = self.writer.lock().unwrap();
        copy();
    }

    #[inline]
    pub(super) fn write(&'static self) -> Writing {
        let guard = self.writer.lock().unwrap();
        self.sequence.store(self.sequence.load(Relaxed) + 1, Relaxed);
        fence(Release);
        Writing(self, guard)
    }
}

impl Drop for Writing {
    #[inline]
    fn drop(&mut self) {
        self.0.sequence.store(self.0.sequence.load(Relaxed) + 1, Release);
    }
}

/// `range`, cut at each multiple of `bytes`.
#[inline]
pub(super) fn cut(mut range: Range<usize>, bytes: usize) -> impl Iterator<Item = Range<usize>> {
    iter::from_fn(move || {
        let end = range.end.min(range.start - range.start % bytes + bytes);
        (range.start < end).then(|| mem::replace(&mut range.start, end)..end)
    })
}
