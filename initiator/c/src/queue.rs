//! The polled interface.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use farblock_core::bindings::{self, Code, RegionCache, UserSlice, contain};
use farblock_core::polled::{self, Completed, Operation};
use farblock_core::{Error, frontend};
use libc::iovec;

use crate::arguments::{has_flag, lend, required, vector, vectors};
use crate::disk::{Disk, Shared};
use crate::error::{Failure, Result, call, call_counting};
use crate::{FARBLOCK_DURABLE, FARBLOCK_NO_DEALLOCATE};

/// One thread's way to a disk. Only the thread that opened it may use it, and must close it
/// before it ends.
///
/// Requests are whole blocks, and take effect in any order. A call that queues one returns 0, and
/// then exactly one completion follows, even if the range is invalid or the queue is full. A call
/// that fails queues nothing. Until the completion, the request's memory is the library's. After
/// FARBLOCK_ERROR_PANICKED from any call on the queue, no completion follows and nothing touches
/// any request's memory.
pub struct Queue {
    /// `None` after a panic.
    open: Option<Open>,
    shared: Arc<Shared>,
    thread: ThreadId,
}

struct Open {
    queue: polled::Queue,
    regions: RegionCache,
    descriptor: Option<OwnedFd>,
    /// The requests whose completions have not been taken.
    outstanding: usize,
    /// Those of the request that is being queued.
    slices: Vec<UserSlice>,
    /// Those of the completions that were last taken.
    messages: Vec<CString>,
}

/// A request that has ended. Nothing touches its memory any more.
#[repr(C)]
pub struct Completion {
    /// What it was queued with.
    pub user_data: *mut c_void,
    /// NULL, or why it failed. It is valid until the next farblock_queue_wait.
    pub message: *const c_char,
    /// 0 or a farblock_error.
    pub result: c_int,
}

thread_local! {
    /// Unlike a `pthread_t`, it is never used again.
    static THREAD: ThreadId = thread::current().id();
}

impl Queue {
    #[inline]
    fn check_thread(&self) -> Result<()> {
        if self.thread == THREAD.with(|it| *it) {
            return Ok(());
        }
        Err(Failure::invalid("another thread opened this queue. Open one for each thread"))
    }

    /// Runs `work` on a queue that the caller has passed.
    ///
    /// # Safety
    /// It must be null or a queue.
    #[inline(always)]
    unsafe fn run<T>(
        queue: *mut Self,
        work: impl FnOnce(&mut Open, &Shared) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller vouches for it, and no other thread gets past the check.
        let Self { open, shared, .. } = unsafe {
            required(queue.as_ref(), "queue")?.check_thread()?;
            &mut *queue
        };
        let outcome =
            contain(&shared.subsystem, || Ok(work(open.as_mut().ok_or(Error::Closed)?, shared)));
        outcome.unwrap_or_else(|error| {
            let failure = Failure::on(&shared.subsystem, &error);
            if failure.code == Code::Panicked {
                // This waits until no target can reach the memory of its requests.
                _ = catch_unwind(AssertUnwindSafe(|| *open = None));
            }
            Err(failure)
        })
    }

    /// Queues a read, or with `durable` a write.
    ///
    /// # Safety
    /// The memory must stay valid until the request has ended.
    #[inline(always)]
    unsafe fn transfer(
        queue: *mut Self,
        (offset, vectors): (u64, &[iovec]),
        durable: Option<bool>,
        user_data: *mut c_void,
    ) -> Result<()> {
        let submit = |open: &mut Open, shared: &Shared| {
            let (Open { queue, regions, slices, .. }, token) = (&mut *open, token(user_data));
            let mut regions = shared.has_dma_buf.load(Acquire).then_some(regions);
            slices.clear();
            for vector in vectors {
                // SAFETY: the caller vouches for it.
                slices.push(unsafe { lend(vector, durable.is_none(), regions.as_deref_mut()) }?);
            }
            bindings::submit(queue, (shared.nsid, offset), (slices, durable), token);
            open.outstanding += 1;
            Ok(())
        };
        // SAFETY: the caller passes a queue.
        unsafe { Self::run(queue, submit) }
    }

    /// # Safety
    /// It must be null or a queue.
    unsafe fn submit(queue: *mut Self, operation: Operation, user_data: *mut c_void) -> Result<()> {
        let submit = |open: &mut Open, shared: &Shared| {
            open.queue.submit(shared.nsid, operation, token(user_data));
            open.outstanding += 1;
            Ok(())
        };
        // SAFETY: the caller vouches for it.
        unsafe { Self::run(queue, submit) }
    }
}

#[inline]
fn token(user_data: *mut c_void) -> u64 {
    user_data.expose_provenance() as u64
}

impl Open {
    #[inline]
    fn completion(&mut self, shared: &Shared) -> Option<Completion> {
        let Completed { token, result, .. } = self.queue.completion()?;
        let user_data = ptr::with_exposed_provenance_mut(token as usize);
        self.outstanding -= 1;
        let Err(error) = result else {
            return Some(Completion { user_data, message: ptr::null(), result: 0 });
        };
        let Failure { code, message } = Failure::on(&shared.subsystem, &error);
        self.messages.push(message);
        Some(Completion {
            user_data,
            message: self.messages.last()?.as_ptr(),
            result: code as c_int,
        })
    }
}

/// Opens a queue for the calling thread. It holds 4096 requests, and any more complete with
/// FARBLOCK_ERROR_QUEUE_FULL. On failure, `*queue` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_open(disk: Option<&Disk>, queue: *mut *mut Queue) -> c_int {
    call(|| {
        let into = required(NonNull::new(queue), "queue")?;
        // SAFETY: the caller passes room for a pointer.
        unsafe { into.write(ptr::null_mut()) };
        let disk = required(disk, "disk")?;
        let (shared, subsystem) = (disk.shared.clone(), &disk.shared.subsystem);
        let queue = disk.run(|| frontend::confirming_queue(subsystem))?;
        let (descriptor, outstanding, slices, messages) = Default::default();
        let regions = bindings::regions(subsystem);
        let open = Some(Open { queue, regions, descriptor, outstanding, slices, messages });
        let thread = thread::current().id();
        // SAFETY: as above.
        unsafe { into.write(Box::into_raw(Queue { open, shared, thread }.into())) };
        Ok(())
    })
}

/// Frees a queue, once nothing can touch the memory of its requests. NULL is ignored.
///
/// A write that has not ended may or may not land, but never on top of a later one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_close(queue: *mut Queue) -> c_int {
    call(|| {
        // SAFETY: the caller passes a queue or null, and gives it up.
        unsafe {
            if let Some(checked) = queue.as_ref().map(Queue::check_thread) {
                checked.map(|()| drop(Box::from_raw(queue)))?;
            }
        }
        Ok(())
    })
}

/// Queues a read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_read(
    queue: *mut Queue,
    offset: u64,
    buffer: *mut c_void,
    bytes: usize,
    user_data: *mut c_void,
) -> c_int {
    // SAFETY: the caller lends the buffer.
    call(|| unsafe { Queue::transfer(queue, (offset, &[vector(buffer, bytes)]), None, user_data) })
}

/// Queues a read into up to 1024 buffers, each of whole blocks. The list itself is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_readv(
    queue: *mut Queue,
    offset: u64,
    iov: *const iovec,
    count: c_int,
    user_data: *mut c_void,
) -> c_int {
    // SAFETY: the caller lends the buffers.
    call(|| unsafe { Queue::transfer(queue, (offset, vectors(iov, count)?), None, user_data) })
}

/// Queues a write. `flags` is 0 or FARBLOCK_DURABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_write(
    queue: *mut Queue,
    offset: u64,
    buffer: *const c_void,
    bytes: usize,
    flags: u32,
    user_data: *mut c_void,
) -> c_int {
    call(|| {
        let durable = Some(has_flag(flags, FARBLOCK_DURABLE)?);
        // SAFETY: the caller lends the buffer.
        unsafe { Queue::transfer(queue, (offset, &[vector(buffer, bytes)]), durable, user_data) }
    })
}

/// Queues a write of up to 1024 buffers, each of whole blocks. The list itself is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_writev(
    queue: *mut Queue,
    offset: u64,
    iov: *const iovec,
    count: c_int,
    flags: u32,
    user_data: *mut c_void,
) -> c_int {
    call(|| {
        let durable = Some(has_flag(flags, FARBLOCK_DURABLE)?);
        // SAFETY: the caller lends the buffers.
        unsafe { Queue::transfer(queue, (offset, vectors(iov, count)?), durable, user_data) }
    })
}

/// Queues a flush of every write that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_flush(queue: *mut Queue, user_data: *mut c_void) -> c_int {
    // SAFETY: the caller passes a queue.
    call(|| unsafe { Queue::submit(queue, Operation::Flush, user_data) })
}

/// Queues a discard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_discard(
    queue: *mut Queue,
    offset: u64,
    bytes: u64,
    user_data: *mut c_void,
) -> c_int {
    // SAFETY: the caller passes a queue.
    call(|| unsafe {
        Queue::submit(queue, Operation::Discard { offset, length: bytes }, user_data)
    })
}

/// Queues a write of zeroes. `flags` is 0 or FARBLOCK_NO_DEALLOCATE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_write_zeroes(
    queue: *mut Queue,
    offset: u64,
    bytes: u64,
    flags: u32,
    user_data: *mut c_void,
) -> c_int {
    call(|| {
        let deallocate = !has_flag(flags, FARBLOCK_NO_DEALLOCATE)?;
        let operation = Operation::WriteZeroes { offset, length: bytes, deallocate };
        // SAFETY: the caller passes a queue.
        unsafe { Queue::submit(queue, operation, user_data) }
    })
}

/// Sends what has been queued, and takes up to `max` completions. It returns how many.
///
/// It waits until it has `min`, or until `timeout_ns` has passed unless that is negative. It never
/// waits for more requests than are outstanding, and with a `min` of 0 it never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_wait(
    queue: *mut Queue,
    completions: *mut Completion,
    min: c_int,
    max: c_int,
    timeout_ns: i64,
) -> c_int {
    let wait = |open: &mut Open, shared: &Shared| {
        if !(0..=max).contains(&min) || max > 0 && completions.is_null() {
            return Err(Failure::invalid("give room for max completions, and a min from 0 to max"));
        }
        let (min, max, mut taken) = ((min as usize).min(open.outstanding), max as usize, 0);
        let deadline = u64::try_from(timeout_ns).ok().map(Duration::from_nanos);
        let deadline = deadline.and_then(|timeout| Instant::now().checked_add(timeout));
        open.messages.clear();
        loop {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if min == 0 {
                open.queue.poll()
            } else {
                open.queue.wait(left)
            }
            while taken < max
                && let Some(completion) = open.completion(shared)
            {
                // SAFETY: the caller passes room for `max`.
                unsafe { completions.add(taken).write(completion) };
                taken += 1;
            }
            if taken >= min || left == Some(Duration::ZERO) {
                return Ok(taken as c_int);
            }
        }
    };
    // SAFETY: the caller passes a queue.
    call_counting(|| unsafe { Queue::run(queue, wait) })
}

/// Returns a descriptor for epoll, poll or another ring. The queue owns it. Never read from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_fd(queue: *mut Queue) -> c_int {
    let descriptor = |open: &mut Open, shared: &Shared| {
        let own = open.descriptor.take().map_or_else(|| open.queue.descriptor(), Ok);
        let own = own.map_err(|error| Failure::on(&shared.subsystem, &error))?;
        Ok(open.descriptor.insert(own).as_raw_fd())
    };
    // SAFETY: the caller passes a queue.
    call_counting(|| unsafe { Queue::run(queue, descriptor) })
}

/// Sends what has been queued, and has the descriptor become readable when the queue next needs a
/// farblock_queue_wait. Call it last before each wait for the descriptor, which needs no timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farblock_queue_arm(queue: *mut Queue) -> c_int {
    let arm = |open: &mut Open, _: &Shared| {
        open.queue.arm();
        Ok(())
    };
    // SAFETY: the caller passes a queue.
    call(|| unsafe { Queue::run(queue, arm) })
}
