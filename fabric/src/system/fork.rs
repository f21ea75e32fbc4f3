//! Keeping a forked child away from what is its parent's.
//!
//! A child has copies of its parent's memory and descriptors, and none of its threads. A lock may
//! stay held for ever, a destructor may end the parent's connection, and a descriptor may keep that
//! connection alive after the parent has died. Each of those has a type here.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use rustix::event::{EventfdFlags, eventfd};

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

static FORKS: AtomicU32 = AtomicU32::new(0);

static UNINHERITED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The thread that forks holds the lock across the fork.
    static FORKING: Cell<Option<ManuallyDrop<Descriptors>>> = const { Cell::new(None) };
}

fn uninherited() -> Descriptors {
    UNINHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    extern "C" fn before() {
        FORKING.set(Some(ManuallyDrop::new(uninherited())));
    }
    extern "C" fn in_parent() {
        drop(FORKING.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        let Some(mut descriptors) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
        // Their numbers stay taken, in case an owner is dropped after all.
        let Ok(inert) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
        for descriptor in mem::take(&mut *descriptors) {
            // SAFETY: its owner has asked for this.
            unsafe { libc::dup3(inert.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
        }
    }
    extern "C" fn install() {
        // SAFETY: the handlers take one lock, whose holders never fork.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
    static ONCE: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    // SAFETY: nothing else uses the word. Unlike `Once`, this outlasts a fork in its midst.
    unsafe { libc::pthread_once(ONCE.as_ptr(), install) };
}

/// Tells a process from its ancestors, without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A value that only the process which made it drops.
#[derive(Debug)]
pub struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    owner: Process,
}

impl<T> ProcessBound<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), owner: Process::current() }
    }

    /// Whether this is a forked child's copy, which must take no lock and wait for no thread.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessBound<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A static that each process makes for itself, at its first use there.
pub struct ProcessLocal<T> {
    latest: AtomicPtr<(Process, T)>,
    make: fn() -> T,
}

impl<T> ProcessLocal<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), make }
    }
}

impl<T: Send + Sync> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            let latest = self.latest.load(Acquire);
            // SAFETY: a value that has been stored is never freed.
            match unsafe { latest.as_ref() } {
                Some((owner, value)) if owner.is_current() => return value,
                _ => {}
            }
            let new = Box::into_raw(Box::new((Process::current(), (self.make)())));
            if self.latest.compare_exchange(latest, new, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// A descriptor that no forked child keeps open, so that it closes when this process ends.
#[derive(Debug, derive_more::Deref, derive_more::DerefMut)]
pub struct Uninherited<T: AsRawFd>(T);

impl<T: AsRawFd> Uninherited<T> {
    /// No thread forks while `open` runs. It must be brief.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        watch_forks();
        let mut descriptors = uninherited();
        let opened = open()?;
        descriptors.insert(opened.as_raw_fd());
        Ok(Self(opened))
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        uninherited().remove(&self.0.as_raw_fd());
    }
}
