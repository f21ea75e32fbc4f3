//! The io_uring instance: submitting, waiting and reaping.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use io_uring::{IoUring, cqueue, opcode, squeue, types};
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use super::fork::Uninherited;
use crate::Timestamp;
use crate::memory::buffer::Buf;

/// The submission and completion entries of a ring that has a thread to itself.
const ENTRIES: (u32, u32) = (256, 2048);

/// The same for a ring that only watches a few descriptors, and may be one of thousands. Each
/// queue then takes one page.
const FEW_ENTRIES: (u32, u32) = (32, 64);

const KEPT_FILES: u32 = 512;

/// The kernel's threads for operations that block. Its default, four to a core, would let one
/// stalled drive take them all. They are made only when they are needed.
const HELPER_THREADS: u32 = 16_384;

/// Which part of the reactor an entry belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Ignored,
    Waker,
    Socket,
    ConnectionManager,
    CompletionChannel,
    Foreign,
}

/// An entry's user data: its source, and that source's number for it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UserData(pub Source, pub usize);

impl UserData {
    #[inline]
    fn encode(self) -> u64 {
        (self.1 as u64) << 8 | self.0 as u64
    }

    #[inline]
    fn decode(user_data: u64) -> Self {
        use Source::*;
        let all = [Ignored, Waker, Socket, ConnectionManager, CompletionChannel, Foreign];
        Self(all[usize::from(user_data as u8)], (user_data >> 8) as usize)
    }
}

pub(crate) struct Cqe {
    pub user_data: UserData,
    pub result: i32,
    /// The multishot poll that it came from is still armed.
    pub more: bool,
}

/// The completion of an entry from [`Ring::push_foreign`]. Only a ring makes one, so whoever has it
/// knows that the kernel is done with that entry's memory.
#[derive(Debug)]
pub struct ForeignCqe {
    pub(crate) token: u64,
    pub(crate) result: i32,
}

impl ForeignCqe {
    #[inline]
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Its result, or an error number negated.
    #[inline]
    pub fn result(&self) -> i32 {
        self.result
    }
}

/// A file that a ring keeps open. Dropping this lets the ring's next poll close it.
#[derive(Debug)]
pub struct KeptFile {
    index: usize,
    dropped_files: Rc<RefCell<Vec<usize>>>,
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        self.dropped_files.borrow_mut().push(self.index);
    }
}

/// One thread's io_uring. Others than the reactor can put their own entries on it.
pub struct Ring {
    /// NVMe passthrough needs the large entries.
    ring: Uninherited<IoUring<squeue::Entry128, cqueue::Entry32>>,
    overflow: VecDeque<squeue::Entry128>,
    kept_files: Slab<()>,
    dropped_files: Rc<RefCell<Vec<usize>>>,
    /// Which of the pool's chunks are registered buffers. Empty if none may be.
    registered: Vec<bool>,
    alarm: Option<Box<Alarm>>,
}

/// What wakes a thread that waits outside the ring.
struct Alarm {
    /// The kernel signals it whenever the ring has work.
    event: OwnedFd,
    /// When the latest timeout ends, and the memory that its entry names.
    timeout_at: Timestamp,
    timeout: types::Timespec,
}

impl Ring {
    /// A ring that only the calling thread may use. The kernel does its deferred work only when
    /// asked, and raises a flag when there is some, so an idle poll makes no system call.
    ///
    /// A thread that waits elsewhere would never ask, so there the kernel interrupts its wait.
    pub(crate) fn new(waits_elsewhere: bool) -> io::Result<Self> {
        let (submissions, completions) = if waits_elsewhere { FEW_ENTRIES } else { ENTRIES };
        let mut builder = IoUring::builder();
        if waits_elsewhere { builder.setup_coop_taskrun() } else { builder.setup_defer_taskrun() }
            .setup_cqsize(completions)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_taskrun_flag()
            .dontfork();
        let ring = Uninherited::open(|| builder.build(submissions)).map_err(explain)?;
        ring.submitter().register_iowq_max_workers(&mut [HELPER_THREADS, 0])?;
        Ok(Self {
            ring,
            overflow: VecDeque::new(),
            kept_files: Slab::new(),
            dropped_files: Rc::default(),
            registered: Vec::new(),
            alarm: None,
        })
    }

    /// Queues an entry.
    ///
    /// # Safety
    /// The memory that it names must stay valid until its CQE has been taken.
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, entry: impl Into<squeue::Entry128>, user_data: UserData) {
        let entry = entry.into().user_data(user_data.encode());
        // SAFETY: the caller vouches for the memory.
        if !self.overflow.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.push_when_full(entry);
        }
    }

    #[cold]
    fn push_when_full(&mut self, entry: squeue::Entry128) {
        if self.is_full() {
            self.enter();
        }
        self.overflow.push_back(entry);
        self.drain_overflow();
    }

    fn drain_overflow(&mut self) {
        let mut queue = self.ring.submission();
        // SAFETY: whoever pushed the entry vouched for its memory.
        while self.overflow.front().is_some_and(|entry| unsafe { queue.push(entry) }.is_ok()) {
            self.overflow.pop_front();
        }
    }

    /// Queues an entry of the caller's own. It ends in a
    /// [foreign completion](crate::io::Io::foreign_completion) with `token`, which must fit in 56
    /// bits.
    ///
    /// # Safety
    /// The memory that it names must stay valid, and otherwise unused, until then, even if the
    /// ring is dropped.
    #[inline(always)]
    pub unsafe fn push_foreign(&mut self, entry: impl Into<squeue::Entry128>, token: u64) {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.push(entry, UserData(Source::Foreign, token as usize)) }
    }

    /// Whether the next entry would first make it submit the others.
    #[inline]
    pub fn is_full(&mut self) -> bool {
        self.ring.submission().is_full()
    }

    /// Arms a multishot poll: a CQE each time that `fd` becomes ready, until one without `more`.
    pub(crate) fn watch(&mut self, fd: RawFd, events: i16, user_data: UserData) {
        let entry = opcode::PollAdd::new(types::Fd(fd), events as u32).multi(true).build();
        // SAFETY: a poll names no memory.
        unsafe { self.push(entry, user_data) }
    }

    /// Cancels a poll, which holds its file open. Its last CQE follows.
    pub(crate) fn unwatch(&mut self, user_data: UserData) {
        let entry = opcode::AsyncCancel::new(user_data.encode()).build();
        // SAFETY: a cancellation names no memory.
        unsafe { self.push(entry, UserData(Source::Ignored, 0)) }
    }

    /// Enters the kernel if there is anything to submit or to collect.
    #[inline]
    pub fn submit(&mut self) {
        let queue = self.ring.submission();
        let wanted = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if wanted || !self.overflow.is_empty() {
            self.enter();
        }
    }

    #[inline(never)]
    fn enter(&mut self) {
        self.drain_overflow();
        ignore_transient(self.ring.submit());
    }

    /// Submits, and sleeps until there is a completion or `limit` has passed.
    pub(crate) fn sleep(&mut self, limit: Duration) {
        if self.overflow.is_empty() {
            let limit = types::Timespec::from(limit.min(Duration::from_secs(3600)));
            let arguments = types::SubmitArgs::new().timespec(&limit);
            ignore_transient(self.ring.submitter().submit_with_args(1, &arguments));
        }
    }

    /// It is readable while a completion is waiting.
    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }

    /// Submits, and says whether no completion is waiting.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.submit();
        let has_deferred_work = self.ring.submission().taskrun();
        !has_deferred_work && self.overflow.is_empty() && self.ring.completion().is_empty()
    }

    /// A descriptor that becomes readable when the ring has work, deferred work too. It stays so
    /// until [`Self::clear_alarm`].
    pub fn alarm(&mut self) -> io::Result<&OwnedFd> {
        let alarm = match self.alarm.take() {
            Some(alarm) => alarm,
            None => {
                let event = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
                self.ring.submitter().register_eventfd(event.as_raw_fd())?;
                let (timeout_at, timeout) = Default::default();
                Box::new(Alarm { event, timeout_at, timeout })
            }
        };
        Ok(&self.alarm.insert(alarm).event)
    }

    pub fn clear_alarm(&mut self) {
        // It fails only if it is clear already.
        self.alarm.iter().for_each(|alarm| _ = rustix::io::read(&alarm.event, &mut [0; 8]));
    }

    /// Makes the alarm readable by `time`, which may be in the past.
    pub fn set_alarm(&mut self, time: Timestamp) {
        let (Some(alarm), now) = (&mut self.alarm, Timestamp::now()) else { return };
        let is_set = now < alarm.timeout_at && alarm.timeout_at <= time;
        if time <= now {
            _ = rustix::io::write(&alarm.event, &1u64.to_ne_bytes());
        } else if time != Timestamp::NEVER && !is_set {
            (alarm.timeout_at, alarm.timeout) = (time, time.since(now).into());
            let entry = opcode::Timeout::new(&alarm.timeout).build();
            // SAFETY: the kernel reads the time when it takes the entry, and the ring keeps the box.
            unsafe { self.push(entry, UserData(Source::Ignored, 0)) };
            self.submit();
        }
    }

    #[inline]
    pub(crate) fn next_cqe(&mut self) -> Option<Cqe> {
        self.ring.completion().next().map(|entry| Cqe {
            user_data: UserData::decode(entry.user_data()),
            result: entry.result(),
            more: cqueue::more(entry.flags()),
        })
    }

    /// Keeps a file open until the ring is closed and all of its operations are over, or until the
    /// result is dropped.
    pub fn keep_open(&mut self, file: BorrowedFd<'_>) -> io::Result<KeptFile> {
        let submitter = self.ring.submitter();
        if self.kept_files.capacity() == 0 {
            submitter.register_files_sparse(KEPT_FILES)?;
            self.kept_files.reserve(1);
        }
        submitter
            .register_files_update(self.kept_files.vacant_key() as u32, &[file.as_raw_fd()])?;
        Ok(KeptFile {
            index: self.kept_files.insert(()),
            dropped_files: self.dropped_files.clone(),
        })
    }

    #[inline]
    pub(crate) fn release_files(&mut self) {
        while let Some(index) = self.dropped_files.borrow_mut().pop() {
            self.kept_files.remove(index);
            _ = self.ring.submitter().register_files_update(index as u32, &[-1]);
        }
    }

    /// Lets the pool's `count` chunks be registered, if the kernel allows that.
    pub(crate) fn enable_registration(&mut self, count: usize) {
        if self.ring.submitter().register_buffers_sparse(count as u32).is_ok() {
            self.registered = vec![false; count];
        }
    }

    pub(crate) fn disable_registration(&mut self) {
        self.registered.clear();
    }

    /// The index of the registered buffer that contains `buffer`, if there is one.
    #[inline]
    pub fn fixed_buffer(&self, buffer: &Buf) -> Option<u16> {
        self.registered.get(buffer.chunk())?.then_some(buffer.chunk() as u16)
    }

    /// Registers `memory` as chunk `index`, or with `None` drops that registration. I/O to a chunk
    /// that could not be registered is only slower.
    pub(crate) fn register(&mut self, index: usize, memory: Option<NonNull<[u8]>>) {
        let Some(is_registered) = self.registered.get_mut(index) else { return };
        let vector = libc::iovec {
            iov_base: memory.map_or(std::ptr::null_mut(), |memory| memory.as_ptr().cast()),
            iov_len: memory.map_or(0, NonNull::len),
        };
        // SAFETY: registering only pins pages. An entry that uses them needs an unsafe `push`.
        let updated =
            unsafe { self.ring.submitter().register_buffers_update(index as u32, &[vector], None) };
        *is_registered = updated.is_ok() && memory.is_some();
    }
}

/// Ignores the errors after which the next poll simply tries again.
fn ignore_transient(result: io::Result<usize>) {
    use libc::{EAGAIN, EBUSY, EINTR, ENOMEM, ETIME};
    if let Err(error) = result {
        let is_transient =
            matches!(error.raw_os_error(), Some(EAGAIN | EBUSY | EINTR | ENOMEM | ETIME));
        assert!(is_transient, "io_uring has stopped working: {error}");
    }
}

fn explain(error: io::Error) -> io::Error {
    let text = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "io_uring is disabled here. Enable it with `sysctl kernel.io_uring_disabled=0`; in a \
             container, use a seccomp profile that allows it"
        }
        Some(libc::ENOSYS | libc::EINVAL) => {
            "this kernel's io_uring is missing or too old. Use Linux 6.1 or later, built with it"
        }
        Some(libc::ENOMEM) => {
            "there is no memory for an io_uring. Raise the memlock limit with `ulimit -l`"
        }
        _ => return io::Error::new(error.kind(), format!("cannot set up io_uring: {error}")),
    };
    io::Error::new(error.kind(), text)
}
