//! The verbs objects, each destroyed when it is dropped. A child keeps its parent alive.
//!
//! Making or destroying one can block, so a polling thread never has the last handle to any.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::adapter::Adapter;
use super::context::Context;
use super::library::{self, checked, created, library};
use super::sys;
use crate::{Mapping, UserSlice, memlock};

/// Explains ENOMEM and EPERM, whose usual cause is the memlock limit.
pub(super) fn explain(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => {
            io::Error::new(io::ErrorKind::OutOfMemory, memlock::advice())
        }
        _ => error,
    }
}

/// A pointer to one of the library's objects.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs's calls are thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Handle<T> {
    fn new(object: *mut T) -> io::Result<Self> {
        created(object).map(Self).map_err(explain)
    }

    #[inline]
    pub(super) fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> From<NonNull<T>> for Handle<T> {
    fn from(object: NonNull<T>) -> Self {
        Self(object)
    }
}

pub(super) struct ProtectionDomain {
    raw: Handle<sys::ibv_pd>,
    pub adapter: Arc<Adapter>,
}

impl ProtectionDomain {
    pub(super) fn new(adapter: &Arc<Adapter>) -> io::Result<Arc<Self>> {
        // SAFETY: the device is open.
        let raw = Handle::new(unsafe { library().ibv_alloc_pd(adapter.context.raw()) })?;
        Ok(Arc::new(Self { raw, adapter: adapter.clone() }))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_dealloc_pd(self.raw()) };
    }
}

/// What a device may do to a region besides read it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// Write it, for a receive or for our own RDMA READ.
    Local,
    /// Also write it for a peer. iWARP delivers the answer to an RDMA READ that way.
    RemoteWrite,
    /// Also read it for a peer.
    RemoteReadWrite,
    /// Read it for a peer, and never write it.
    RemoteRead,
}

impl Access {
    fn flags(self) -> c_int {
        let remote_write = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE;
        let rights = match self {
            Self::Local => sys::IBV_ACCESS_LOCAL_WRITE,
            Self::RemoteWrite => remote_write,
            Self::RemoteReadWrite => remote_write | sys::IBV_ACCESS_REMOTE_READ,
            Self::RemoteRead => sys::IBV_ACCESS_REMOTE_READ,
        };
        // Only completions order the data here, and some platforms move it faster if PCIe need not.
        // The library drops this flag where the kernel lacks it.
        (rights | sys::IBV_ACCESS_RELAXED_ORDERING) as c_int
    }
}

/// Registered memory. Only the peers of the queue pairs in its domain can use its remote key.
pub(super) struct MemoryRegion {
    raw: Handle<sys::ibv_mr>,
    lkey: u32,
    rkey: u32,
    _domain: Arc<ProtectionDomain>,
    _memory: Option<Arc<Mapping>>,
}

impl MemoryRegion {
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        (memory, range): (&Arc<Mapping>, Range<usize>),
        access: Access,
    ) -> io::Result<Self> {
        let (start, bytes) = (memory.pointer(range.clone()).as_ptr().cast(), range.len());
        // SAFETY: the domain is alive, and the region keeps the memory.
        unsafe {
            let raw = library().ibv_reg_mr(domain.raw(), start, bytes, access.flags());
            Self::from_raw(raw, domain, Some(memory.clone()))
        }
    }

    /// Registers an application's memory, or the part of a dma-buf from an offset that it stands for.
    pub(super) fn of_user(
        domain: &Arc<ProtectionDomain>,
        memory: UserSlice,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
    ) -> io::Result<Self> {
        let access =
            if memory.is_writable() { Access::RemoteReadWrite } else { Access::RemoteRead };
        let (start, bytes, access) =
            (memory.pointer().as_ptr().cast(), memory.len(), access.flags());
        // SAFETY: the domain is alive, and the memory is on loan for as long as it is registered.
        unsafe {
            let raw = match dma_buf {
                None => library().ibv_reg_mr(domain.raw(), start, bytes, access),
                Some((file, offset)) => {
                    let (iova, fd) = (start as u64, file.as_raw_fd());
                    library().ibv_reg_dmabuf_mr(domain.raw(), offset, bytes, iova, fd, access)
                }
            };
            Self::from_raw(raw, domain, None)
        }
    }

    /// # Safety
    /// `raw` must be what a call to register memory in `domain` has just returned.
    unsafe fn from_raw(
        raw: *mut sys::ibv_mr,
        domain: &Arc<ProtectionDomain>,
        memory: Option<Arc<Mapping>>,
    ) -> io::Result<Self> {
        let raw = Handle::new(raw)?;
        // SAFETY: a new region is readable.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { *raw.as_ptr() };
        Ok(Self { raw, lkey, rkey, _domain: domain.clone(), _memory: memory })
    }

    /// The rkey and the lkey, as one word.
    pub(super) fn keys(&self) -> u64 {
        u64::from(self.rkey) << 32 | u64::from(self.lkey)
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_dereg_mr(self.raw.as_ptr()) };
    }
}

/// Registered slots for capsules, which no peer can reach.
#[derive(Clone)]
pub(super) struct CapsuleSlots {
    first: Handle<[u8; Self::BYTES]>,
    count: usize,
    lkey: u32,
    _region: Arc<MemoryRegion>,
}

impl CapsuleSlots {
    pub(super) const BYTES: usize = crate::transport::io::Capsule::MAX_BYTES;

    pub(super) fn new(domain: &Arc<ProtectionDomain>, count: usize) -> io::Result<Self> {
        let memory = Arc::new(Mapping::new(count * Self::BYTES)?);
        let region = MemoryRegion::new(domain, (&memory, 0..memory.bytes()), Access::Local)?;
        let first = memory.pointer(0..0).cast().into();
        Ok(Self { first, count, lkey: region.lkey, _region: region.into() })
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub(super) fn slot(&self, index: usize) -> NonNull<[u8; Self::BYTES]> {
        assert!(index < self.count);
        // SAFETY: just checked to be inside the mapping.
        unsafe { self.first.0.add(index) }
    }

    #[inline]
    pub(super) fn segment(&self, index: usize, bytes: usize) -> sys::ibv_sge {
        let addr = self.slot(index).as_ptr() as u64;
        sys::ibv_sge { addr, length: bytes as u32, lkey: self.lkey }
    }
}

/// The descriptor through which armed completion queues wake their thread.
pub(super) struct CompletionChannel {
    raw: Handle<sys::ibv_comp_channel>,
    adapter: Arc<Adapter>,
}

impl CompletionChannel {
    pub(super) fn new(adapter: &Arc<Adapter>) -> io::Result<Arc<Self>> {
        // SAFETY: the device is open.
        let raw = Handle::new(unsafe { library().ibv_create_comp_channel(adapter.context.raw()) })?;
        let channel = Self { raw, adapter: adapter.clone() };
        library::never_block(channel.fd())?;
        Ok(Arc::new(channel))
    }

    pub(super) fn fd(&self) -> c_int {
        // SAFETY: the channel is alive.
        unsafe { (*self.raw.as_ptr()).fd }
    }

    /// The number of the next queue that has fired, and so is no longer armed.
    pub(super) fn fired(&self) -> Option<usize> {
        let (mut queue, mut number) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and a queue lives until its events are acknowledged.
        unsafe {
            checked(library().ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut number)).ok()?;
            library().ibv_ack_cq_events(queue, 1);
        }
        Some(number.addr())
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

pub(super) struct CompletionQueue {
    raw: Handle<sys::ibv_cq>,
    context: Context,
    /// What [`CompletionChannel::fired`] gives for it.
    pub number: usize,
    /// Entries that no queue pair has reserved.
    pub room: AtomicUsize,
    _channel: Arc<CompletionChannel>,
}

impl CompletionQueue {
    pub(super) fn new(
        channel: &Arc<CompletionChannel>,
        number: usize,
        entries: usize,
    ) -> io::Result<Self> {
        let context = channel.adapter.context;
        // SAFETY: the device and the channel are alive, and the library only stores the number.
        let raw = Handle::new(unsafe {
            let device = context.raw();
            let core = rustix::thread::sched_getcpu() as c_int;
            let vector = core % (*device).num_comp_vectors.max(1);
            let number = ptr::without_provenance_mut(number);
            library().ibv_create_cq(device, entries as c_int, number, channel.raw.as_ptr(), vector)
        })?;
        Ok(Self { raw, context, number, room: entries.into(), _channel: channel.clone() })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    /// Fills the start of `into`, and says how much of it.
    #[inline]
    pub(super) fn poll(&self, into: &mut [sys::ibv_wc]) -> io::Result<usize> {
        let poll = self.context.operations().poll_cq.expect("every provider polls");
        // SAFETY: the queue is alive, and at most that many entries are written.
        let count = unsafe { poll(self.raw(), into.len() as c_int, into.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| io::Error::other("an RDMA completion queue has failed"))
    }

    /// Asks for one event, at the next completion.
    pub(super) fn arm(&self) {
        let notify = self.context.operations().req_notify_cq.expect("every provider notifies");
        // SAFETY: the queue is alive. It fails only when the device has gone, which an
        // event reports.
        unsafe { notify(self.raw(), 0) };
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: this is its last use, and its events are acknowledged when they are taken.
        unsafe { library().ibv_destroy_cq(self.raw()) };
    }
}

pub(super) struct SharedRecvQueue {
    pub raw: Handle<sys::ibv_srq>,
    _domain: Arc<ProtectionDomain>,
}

impl SharedRecvQueue {
    pub(super) fn new(domain: &Arc<ProtectionDomain>, entries: usize) -> io::Result<Self> {
        let attr = sys::ibv_srq_attr { max_wr: entries as u32, max_sge: 2, srq_limit: 0 };
        let mut attributes = sys::ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is alive.
        let raw = Handle::new(unsafe { library().ibv_create_srq(domain.raw(), &mut attributes) })?;
        Ok(Self { raw, _domain: domain.clone() })
    }
}

impl Drop for SharedRecvQueue {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_destroy_srq(self.raw.as_ptr()) };
    }
}
