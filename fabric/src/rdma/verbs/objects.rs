//! The verbs objects, each destroyed when it is dropped. A child keeps its parent alive.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::library::{self, checked, created, library};
use super::sys;
use crate::memlock;
use crate::memory::mapping::Mapping;

/// Explains ENOMEM and EPERM, whose usual cause is the memlock limit.
pub(super) fn explain(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => {
            io::Error::new(io::ErrorKind::OutOfMemory, memlock::advice())
        }
        _ => error,
    }
}

/// An open device. The connection manager keeps it open while any ID is bound to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context(NonNull<sys::ibv_context>);

impl Context {
    /// # Safety
    /// `raw` must be null, or stay open while the result and what is made from it are in use.
    pub(super) unsafe fn new(raw: *mut sys::ibv_context) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    pub(super) fn limits(self) -> io::Result<sys::ibv_device_attr> {
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the device is open.
        checked(unsafe { library().ibv_query_device(self.0.as_ptr(), &mut limits) })?;
        Ok(limits)
    }

    pub(super) fn is_iwarp(self) -> bool {
        // SAFETY: the device is open.
        unsafe { (*(*self.0.as_ptr()).device).transport_type == sys::IBV_TRANSPORT_IWARP }
    }

    /// The provider's data-path functions, which the library's header calls inline.
    #[inline]
    pub(super) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the device is open, and this table never changes.
        unsafe { &(*self.0.as_ptr()).ops }
    }
}

pub(super) struct ProtectionDomain {
    raw: NonNull<sys::ibv_pd>,
    pub context: Context,
}

impl ProtectionDomain {
    pub(super) fn new(context: Context) -> io::Result<Rc<Self>> {
        // SAFETY: the device is open.
        let raw = created(unsafe { library().ibv_alloc_pd(context.0.as_ptr()) })?;
        Ok(Rc::new(Self { raw, context }))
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
    LocalRead,
    /// Write it, for a receive or for our own RDMA READ.
    LocalWrite,
    /// Also write it for a peer. iWARP delivers the answer to an RDMA READ that way.
    RemoteWrite,
    /// Also read it for a peer.
    RemoteReadWrite,
}

/// Registered memory. Only the peers of the queue pairs in its domain can use its remote key.
pub(super) struct MemoryRegion {
    raw: NonNull<sys::ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    _domain: Rc<ProtectionDomain>,
}

impl MemoryRegion {
    /// Registering pins the pages, so it is harmless if they are unmapped first.
    pub(super) fn new(
        domain: &Rc<ProtectionDomain>,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<Self> {
        let remote_write = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE;
        let access = match access {
            Access::LocalRead => 0,
            Access::LocalWrite => sys::IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteWrite => remote_write,
            Access::RemoteReadWrite => remote_write | sys::IBV_ACCESS_REMOTE_READ,
        };
        // Only completions order the data here, and some platforms move it faster if PCIe need not.
        // The library drops this flag where the kernel lacks it.
        let access = access | sys::IBV_ACCESS_RELAXED_ORDERING;
        let (start, bytes) = (memory.as_ptr().cast(), memory.len());
        // SAFETY: the domain is alive, and a new region is readable.
        unsafe {
            let raw = library().ibv_reg_mr(domain.raw(), start, bytes, access as c_int);
            let raw = created(raw).map_err(explain)?;
            let sys::ibv_mr { lkey, rkey, .. } = *raw.as_ptr();
            Ok(Self { raw, lkey, rkey, _domain: domain.clone() })
        }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_dereg_mr(self.raw.as_ptr()) };
    }
}

/// Registered slots for capsules, which no peer can reach.
pub(super) struct CapsuleSlots {
    region: MemoryRegion,
    memory: Mapping,
}

impl CapsuleSlots {
    pub(super) const BYTES: usize = crate::transport::io::Capsule::MAX_BYTES;

    pub(super) fn new(domain: &Rc<ProtectionDomain>, count: usize) -> io::Result<Self> {
        let memory = Mapping::new(count * Self::BYTES)?;
        let whole = NonNull::slice_from_raw_parts(memory.pointer(0..0), memory.bytes());
        Ok(Self { region: MemoryRegion::new(domain, whole, Access::LocalWrite)?, memory })
    }

    #[inline]
    pub(super) fn slot(&self, index: usize) -> NonNull<[u8; Self::BYTES]> {
        self.memory.pointer(index * Self::BYTES..(index + 1) * Self::BYTES).cast()
    }

    #[inline]
    pub(super) fn segment(&self, index: usize, bytes: usize) -> sys::ibv_sge {
        let addr = self.slot(index).as_ptr() as u64;
        sys::ibv_sge { addr, length: bytes as u32, lkey: self.region.lkey }
    }
}

/// The descriptor through which armed completion queues wake their thread.
pub(super) struct CompletionChannel(NonNull<sys::ibv_comp_channel>);

impl CompletionChannel {
    pub(super) fn new(context: Context) -> io::Result<Rc<Self>> {
        // SAFETY: the device is open.
        let raw = created(unsafe { library().ibv_create_comp_channel(context.0.as_ptr()) })?;
        let channel = Self(raw);
        library::never_block(channel.fd())?;
        Ok(Rc::new(channel))
    }

    pub(super) fn fd(&self) -> c_int {
        // SAFETY: the channel is alive.
        unsafe { self.0.as_ref().fd }
    }

    /// The number of the next queue that has fired, and so is no longer armed.
    pub(super) fn fired(&self) -> Option<usize> {
        let (mut queue, mut number) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and a queue lives until its events are acknowledged.
        unsafe {
            checked(library().ibv_get_cq_event(self.0.as_ptr(), &mut queue, &mut number)).ok()?;
            library().ibv_ack_cq_events(queue, 1);
        }
        Some(number.addr())
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

pub(super) struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    context: Context,
    /// Entries that no queue pair has reserved.
    pub room: usize,
    pub armed: bool,
    _channel: Rc<CompletionChannel>,
}

impl CompletionQueue {
    pub(super) fn new(
        context: Context,
        channel: &Rc<CompletionChannel>,
        number: usize,
        entries: usize,
    ) -> io::Result<Self> {
        // SAFETY: the device and the channel are alive, and the library only stores the number.
        let raw = created(unsafe {
            let device = context.0.as_ptr();
            let core = rustix::thread::sched_getcpu() as c_int;
            let vector = core % (*device).num_comp_vectors.max(1);
            let number = ptr::without_provenance_mut(number);
            library().ibv_create_cq(device, entries as c_int, number, channel.0.as_ptr(), vector)
        });
        let raw = raw.map_err(explain)?;
        Ok(Self { raw, context, room: entries, armed: false, _channel: channel.clone() })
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
    pub(super) fn arm(&mut self) {
        let notify = self.context.operations().req_notify_cq.expect("every provider notifies");
        // SAFETY: the queue is alive. It fails only when the device has gone, which the
        // connection manager reports.
        unsafe { notify(self.raw(), 0) };
        self.armed = true;
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: this is its last use, and its events are acknowledged when they are taken.
        unsafe { library().ibv_destroy_cq(self.raw()) };
    }
}

pub(super) struct SharedRecvQueue {
    pub raw: NonNull<sys::ibv_srq>,
    _domain: Rc<ProtectionDomain>,
}

impl SharedRecvQueue {
    pub(super) fn new(domain: &Rc<ProtectionDomain>, entries: usize) -> io::Result<Self> {
        let attr = sys::ibv_srq_attr { max_wr: entries as u32, max_sge: 2, srq_limit: 0 };
        let mut attributes = sys::ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is alive.
        let raw = created(unsafe { library().ibv_create_srq(domain.raw(), &mut attributes) });
        Ok(Self { raw: raw.map_err(explain)?, _domain: domain.clone() })
    }
}

impl Drop for SharedRecvQueue {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_destroy_srq(self.raw.as_ptr()) };
    }
}
