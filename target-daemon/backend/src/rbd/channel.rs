//! A worker's I/O to an RBD image.
//!
//! Ceph's blocklist stops the writes of a gateway that has been replaced. But librbd answers from
//! its own object map where that says that an object does not exist, so a read, a discard or a
//! zeroing can succeed without Ceph. Their results count only while the [`Lease`] lasts.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{io, mem, ptr};

use farblock_fabric::{Buf, Timestamp};
use rustix::io::Errno;
use slab::Slab;

use super::image::Image;
use super::library::{Handle, Library};
use crate::backend::{Abilities, Backend};
use crate::channel::{
    Channel, CompletionPort, Completions, DiskCompletion, DiskOperation, DiskRequest, DiskResult,
    LEASE_LAPSED, LEASE_LOST, TOO_LATE,
};

const ZERO_AND_ALLOCATE: c_int = 1;

/// The time until which no other gateway takes this one's images.
#[derive(Debug, Default)]
pub struct Lease(AtomicU64);

impl Lease {
    /// True if the lease may have lapsed before this.
    pub fn set_end(&self, end: Timestamp) -> bool {
        self.0.swap(end.0, SeqCst) <= Timestamp::now().0
    }

    pub fn lasts(&self) -> bool {
        Timestamp::now().0 < self.0.load(SeqCst)
    }
}

/// The right to answer for one image.
#[derive(Debug)]
struct Ownership {
    lease: Arc<Lease>,
    is_lost: AtomicBool,
}

impl Ownership {
    fn lasts(&self) -> bool {
        !self.is_lost.load(SeqCst) && self.lease.lasts()
    }

    /// What librbd's result of an operation means, now that it has come.
    fn outcome(&self, kind: Kind, result: isize) -> DiskResult {
        match ((result < 0).then(|| Errno::from_raw_os_error(-result as i32)), kind) {
            // The client is blocklisted, or has lost its lock.
            (Some(Errno::SHUTDOWN | Errno::ROFS), _) => {
                self.is_lost.store(true, SeqCst);
                Err(LEASE_LOST)
            }
            // Ceph itself has taken it, and so before any operation of a successor on that object.
            (None, Kind::Write) => Ok(()),
            _ if !self.lasts() => Err(LEASE_LOST),
            (Some(error), _) => Err(error),
            // Somebody has shrunk the image.
            (None, Kind::Read(bytes)) if bytes != result as usize => Err(Errno::IO),
            (None, _) => Ok(()),
        }
    }
}

/// An image that this process has locked, or a snapshot.
#[derive(Clone, Debug)]
pub struct RbdBackend {
    image: Arc<Image>,
    ownership: Arc<Ownership>,
}

impl RbdBackend {
    /// The owner of `image` should keep the last reference to it, since closing it blocks.
    pub fn new(image: Arc<Image>, lease: Arc<Lease>) -> Self {
        Self { image, ownership: Arc::new(Ownership { lease, is_lost: false.into() }) }
    }

    /// Whether Ceph has said that the client is blocklisted, or that the lock is gone.
    pub fn is_lost(&self) -> bool {
        self.ownership.is_lost.load(SeqCst)
    }

    /// Ends every later answer, whatever becomes of the lease.
    pub fn give_up(&self) {
        self.ownership.is_lost.store(true, SeqCst);
    }
}

impl Backend for RbdBackend {
    fn abilities(&self) -> Abilities {
        Abilities { discards_to_zeroes: false, is_persistent: true, max_bytes: None }
    }

    fn is_leased(&self) -> bool {
        self.ownership.lasts()
    }

    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel> {
        let (library, ownership) = (self.image.client.library, self.ownership.clone());
        let completer = Arc::new(Completer { library, ownership, port });
        Box::new(RbdChannel { image: self.image.clone(), completer, running: Slab::new() })
    }

    fn bytes(&self) -> io::Result<u64> {
        self.image.bytes()
    }

    /// Ceph has made each write durable before it completed.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}

struct RbdChannel {
    image: Arc<Image>,
    completer: Arc<Completer>,
    /// The token and the buffer of each operation that librbd has, by tag.
    running: Slab<(u64, Option<Buf>)>,
}

/// What librbd's threads need to end a channel's operations.
struct Completer {
    library: &'static Library,
    ownership: Arc<Ownership>,
    port: CompletionPort,
}

/// The argument of one operation's callback.
struct Pending {
    completer: Arc<Completer>,
    tag: u32,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    /// Of so many bytes.
    Read(usize),
    Write,
    Other,
}

/// # Safety
///
/// `pending` must be a boxed [`Pending`], and `completion` its operation's. Both are freed.
unsafe extern "C" fn completed(completion: Handle, pending: *mut c_void) {
    // SAFETY: the caller promises it, and librbd lets a callback release its completion.
    let (pending, result) = unsafe {
        let pending = Box::from_raw(pending.cast::<Pending>());
        let result = (pending.completer.library.rbd_aio_get_return_value)(completion);
        (pending.completer.library.rbd_aio_release)(completion);
        (pending, result)
    };
    pending
        .completer
        .port
        .post(pending.tag, pending.completer.ownership.outcome(pending.kind, result));
    pending.completer.port.wake();
}

impl RbdChannel {
    /// Gives librbd an operation. Each of these calls only queues it, and reports any error through
    /// the callback.
    fn send(&self, operation: &DiskOperation, tag: u32) {
        let (library, image) = (self.completer.library, self.image.handle);
        let kind = match operation {
            DiskOperation::Read { buffer, .. } => Kind::Read(buffer.len()),
            DiskOperation::Write { .. } => Kind::Write,
            _ => Kind::Other,
        };
        let pending = Pending { completer: self.completer.clone(), tag, kind };
        let (pending, mut done) = (Box::into_raw(Box::new(pending)), ptr::null_mut());
        // SAFETY: `self.running` keeps the buffer until the callback has run, and it and the image
        // are leaked if this channel is dropped before then.
        unsafe {
            (library.rbd_aio_create_completion)(pending.cast(), completed, &mut done);
            match *operation {
                DiskOperation::Read { offset, ref buffer } => {
                    let memory = buffer.pointer().as_ptr();
                    (library.rbd_aio_read)(image, offset, buffer.len(), memory, done)
                }
                DiskOperation::Write { offset, ref buffer, .. } => {
                    (library.rbd_aio_write)(image, offset, buffer.len(), buffer.as_ptr(), done)
                }
                DiskOperation::Zero { offset, length, deallocate } => {
                    let flags = if deallocate { 0 } else { ZERO_AND_ALLOCATE };
                    (library.rbd_aio_write_zeroes)(image, offset, length as usize, done, flags, 0)
                }
                DiskOperation::Discard { offset, length } => {
                    (library.rbd_aio_discard)(image, offset, length, done)
                }
                DiskOperation::Flush => unreachable!("it ends at once"),
            };
        }
    }
}

impl Channel for RbdChannel {
    fn submit(&mut self, request: DiskRequest, completions: &mut Completions) {
        let DiskRequest { operation, token, deadline } = request;
        let result = match operation {
            _ if !self.completer.ownership.lasts() => Some(Err(LEASE_LAPSED)),
            DiskOperation::Flush => Some(Ok(())),
            DiskOperation::Read { .. } => None,
            _ => (Timestamp::now() >= deadline).then_some(Err(TOO_LATE)),
        };
        if result.is_none() {
            self.send(&operation, self.running.vacant_key() as u32);
        }
        let buffer = match operation {
            DiskOperation::Read { buffer, .. } | DiskOperation::Write { buffer, .. } => {
                Some(buffer)
            }
            _ => None,
        };
        match result {
            Some(result) => completions.push_back(DiskCompletion { token, result, buffer }),
            None => _ = self.running.insert((token, buffer)),
        }
    }

    fn thread_completed(&mut self, tag: u32, result: DiskResult, completions: &mut Completions) {
        let (token, buffer) = self.running.remove(tag as usize);
        completions.push_back(DiskCompletion { token, result, buffer });
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty()
    }
}

impl Drop for RbdChannel {
    fn drop(&mut self) {
        if !self.is_idle() {
            mem::forget((mem::take(&mut self.running), self.image.clone()));
        }
    }
}

#[test]
fn once_the_lease_has_lapsed_only_a_write_that_ceph_has_taken_succeeds() {
    let ownership = Ownership { lease: Arc::default(), is_lost: false.into() };
    let outcomes = || {
        [(Kind::Read(512), 512), (Kind::Other, 0), (Kind::Write, 0)]
            .map(|it| ownership.outcome(it.0, it.1))
    };
    assert_eq!(outcomes(), [Err(LEASE_LOST), Err(LEASE_LOST), Ok(())]);
    ownership.lease.set_end(Timestamp::NEVER);
    assert_eq!((outcomes(), ownership.outcome(Kind::Read(512), 0)), ([Ok(()); 3], Err(Errno::IO)));
    assert_eq!(ownership.outcome(Kind::Write, -108), Err(LEASE_LOST));
    assert_eq!(outcomes()[0], Err(LEASE_LOST));
}
