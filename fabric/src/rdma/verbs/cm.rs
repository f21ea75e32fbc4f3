//! The connection manager: event channels, and the IDs that stand for connections.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, slice};

use rustix::net::SocketAddrAny;

use super::context::Context;
use super::library::{self, checked, created, library};
use super::objects::ProtectionDomain;
use super::sys;
use crate::fork::{ProcessLocal, Uninherited};
use crate::{BlockingPool, NetworkOptions};

const RESOLVE_MS: c_int = 3000;

/// Retry for as long as the device will, when a packet is lost or the peer has no receive.
const RETRIES: u8 = 7;

/// The RNR timer's code for 0.32 ms: how long a peer that found no receive waits to try again.
const MIN_RNR_TIMER: u8 = 10;

pub(super) fn no_device(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::AddrNotAvailable,
        format!(
            "no RDMA device {what}. Check `rdma link` and the addresses of its interfaces, or use \
             a tcp:// address"
        ),
    )
}

/// The kernel ends a process's connections when the last copy of its descriptor is closed.
pub(super) struct EventChannel(NonNull<sys::rdma_event_channel>, Option<Uninherited<RawFd>>);

// SAFETY: librdmacm's calls are thread-safe.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

/// What an event said, copied out so that it could be acknowledged at once.
pub(super) struct CmEvent {
    pub kind: sys::rdma_cm_event_type,
    pub status: c_int,
    /// The context of the ID that it is about: the index of its queue pair.
    pub context_id: usize,
    pub private_data: Vec<u8>,
    /// With a request to connect: its new ID, and how many reads at once the host will serve.
    pub request: Option<(CmId, u8)>,
}

impl EventChannel {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        // SAFETY: it has no arguments.
        let channel = created(unsafe { library::open()?.rdma_create_event_channel() });
        let raw = channel.map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS) => no_device("is on this machine"),
            _ => error,
        })?;
        let mut channel = Self(raw, None);
        channel.1 = Some(Uninherited::open(|| Ok(channel.fd()))?);
        library::never_block(channel.fd())?;
        Ok(Arc::new(channel))
    }

    pub(super) fn fd(&self) -> c_int {
        // SAFETY: the channel is alive, and this field never changes.
        unsafe { self.0.as_ref().fd }
    }

    pub(super) fn next(self: &Arc<Self>) -> io::Result<CmEvent> {
        let mut event = ptr::null_mut();
        // SAFETY: an event, its ID and its private data are valid until it is acknowledged. The
        // new ID of a request belongs to whoever takes the event.
        unsafe {
            checked(library().rdma_get_cm_event(self.0.as_ptr(), &mut event))?;
            let (kind, id, peer) = ((*event).event, (*event).id, (*event).param.conn);
            let private_data = match NonNull::new(peer.private_data.cast_mut()) {
                Some(data) => {
                    slice::from_raw_parts(data.as_ptr().cast(), peer.private_data_len.into()).into()
                }
                None => Vec::new(),
            };
            let context_id = (*id).context.addr();
            let request = (kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST).then(|| {
                (*id).context = ptr::without_provenance_mut(CmId::NO_CONTEXT);
                let (raw, channel) = (NonNull::new_unchecked(id), self.clone());
                (CmId { raw, channel, is_listener: false }, peer.initiator_depth)
            });
            let copy = CmEvent { kind, status: (*event).status, context_id, private_data, request };
            library().rdma_ack_cm_event(event);
            Ok(copy)
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel lives.
        unsafe { BorrowedFd::borrow_raw(self.fd()) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        self.1 = None;
        // SAFETY: every ID holds its channel, so none is left.
        unsafe { library().rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

/// A listener, or one end of a connection.
pub(crate) struct CmId {
    raw: NonNull<sys::rdma_cm_id>,
    channel: Arc<EventChannel>,
    /// A listener is destroyed at once and not by the reaper, so that its address is free again.
    is_listener: bool,
}

/// An ID on its way to the reaper.
struct DetachedId {
    raw: NonNull<sys::rdma_cm_id>,
    _channel: Arc<EventChannel>,
}

// SAFETY: librdmacm's calls are thread-safe, and nothing else uses the ID.
unsafe impl Send for DetachedId {}

/// Destroys queue pairs and IDs. The kernel does not do that until a connection's last message is
/// settled. With a silent peer that can take minutes, and no other connection may wait for it.
static REAPER: ProcessLocal<BlockingPool> =
    ProcessLocal::new(|| BlockingPool::new("rdma-reaper", 128));

/// Runs `job` on the reaper, or here if that has no room.
pub(super) fn reap(job: impl FnOnce() + Send + 'static) {
    REAPER.run(Box::new(job)).unwrap_or_else(|job| job());
}

// SAFETY: librdmacm's calls are thread-safe, and an ID has one owner.
unsafe impl Send for CmId {}

impl CmId {
    /// The context of an ID that no worker has: a listener has just made it, or it has been
    /// detached.
    pub(super) const NO_CONTEXT: usize = usize::MAX;

    /// An ID whose events carry `context_id`.
    pub(super) fn new(channel: &Arc<EventChannel>, context_id: usize) -> io::Result<Self> {
        let (mut raw, context_id) = (ptr::null_mut(), ptr::without_provenance_mut(context_id));
        // SAFETY: the channel is alive, and the library only stores the context.
        checked(unsafe {
            library().rdma_create_id(channel.0.as_ptr(), &mut raw, context_id, sys::RDMA_PS_TCP)
        })?;
        Ok(Self { raw: created(raw)?, channel: channel.clone(), is_listener: false })
    }

    /// Sends its events to `channel` from now on, with `context_id`.
    pub(super) fn migrate(
        &mut self,
        channel: &Arc<EventChannel>,
        context_id: usize,
    ) -> io::Result<()> {
        // SAFETY: both are alive. Once the call has returned, no other thread has an event of
        // this ID, so none reads the context.
        unsafe {
            checked(library().rdma_migrate_id(self.raw(), channel.0.as_ptr()))?;
            (*self.raw()).context = ptr::without_provenance_mut(context_id);
        }
        self.channel = channel.clone();
        Ok(())
    }

    fn raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.as_ptr()
    }

    pub(super) fn context(&self) -> Option<Context> {
        // SAFETY: the ID is alive, and holds its device open.
        unsafe { Context::of_id((*self.raw()).verbs) }
    }

    /// The number of the device's port that it is bound to.
    pub(super) fn device_port(&self) -> u8 {
        // SAFETY: the ID is alive.
        unsafe { (*self.raw()).port_num }
    }

    /// # Safety
    /// The option must be of type `T`.
    unsafe fn set_option<T>(&self, name: u32, mut value: T) -> io::Result<()> {
        let (level, value) = (sys::RDMA_OPTION_ID as _, ptr::from_mut(&mut value).cast());
        // SAFETY: the ID is alive, and the value is copied during the call.
        checked(unsafe {
            library().rdma_set_option(self.raw(), level, name as _, value, size_of::<T>())
        })
    }

    /// This must come before the route is resolved, or before it listens or accepts.
    pub(super) fn configure(&self, options: NetworkOptions) -> io::Result<()> {
        let exponent = options.ack_timeout.map(|timeout| timeout.exponent());
        let all =
            [(sys::RDMA_OPTION_ID_TOS, options.tos), (sys::RDMA_OPTION_ID_ACK_TIMEOUT, exponent)];
        // SAFETY: each of these is one byte.
        all.into_iter().try_for_each(|(name, value)| unsafe {
            value.map_or(Ok(()), |value: u8| self.set_option(name, value))
        })
    }

    pub(crate) fn addresses(&self) -> (SocketAddr, SocketAddr) {
        let read = |storage: *const libc::sockaddr_storage| {
            // SAFETY: it points to a whole, initialised storage.
            let any = unsafe {
                SocketAddrAny::read(storage.cast(), size_of::<libc::sockaddr_in6>() as _)
            };
            SocketAddr::try_from(any).unwrap_or(([0; 4], 0).into())
        };
        // SAFETY: the ID is alive, and only its fields' places are taken.
        let route = unsafe { &raw const (*self.raw()).route.addr };
        // SAFETY: as above.
        let (own, peer) =
            unsafe { (&raw const (*route).__bindgen_anon_1, &raw const (*route).__bindgen_anon_2) };
        (read(own.cast()), read(peer.cast()))
    }

    pub(super) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        if address.is_ipv6() {
            // SAFETY: this option is one integer.
            unsafe { self.set_option::<c_int>(sys::RDMA_OPTION_ID_AFONLY, 1) }?;
        }
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the ID is alive, and the address is copied during the call.
        checked(unsafe { library().rdma_bind_addr(self.raw(), address.as_mut_ptr().cast()) })
    }

    pub(super) fn listen(&mut self, backlog: c_int) -> io::Result<()> {
        self.is_listener = true;
        // SAFETY: the ID is alive.
        checked(unsafe { library().rdma_listen(self.raw(), backlog) })
    }

    pub(super) fn port(&self) -> u16 {
        // SAFETY: the ID is alive.
        u16::from_be(unsafe { library().rdma_get_src_port(self.raw()) })
    }

    pub(super) fn resolve_address(
        &self,
        from: Option<SocketAddr>,
        to: SocketAddr,
    ) -> io::Result<()> {
        let (mut from, mut to) = (from.map(SocketAddrAny::from), SocketAddrAny::from(to));
        let from = from.as_mut().map_or(ptr::null_mut(), |from| from.as_mut_ptr().cast());
        let to = to.as_mut_ptr().cast();
        // SAFETY: the ID is alive, and the addresses are copied during the call.
        checked(unsafe { library().rdma_resolve_addr(self.raw(), from, to, RESOLVE_MS) })
    }

    pub(super) fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the ID is alive.
        checked(unsafe { library().rdma_resolve_route(self.raw(), RESOLVE_MS) })
    }

    /// Gives it a queue pair, and updates `attributes` to what the device granted.
    ///
    /// # Safety
    /// `domain` and the queues in `attributes` must outlive the queue pair, which the caller
    /// destroys after [`Self::detach`].
    pub(super) unsafe fn create_qp(
        &self,
        domain: &ProtectionDomain,
        attributes: &mut sys::ibv_qp_init_attr,
    ) -> io::Result<NonNull<sys::ibv_qp>> {
        // SAFETY: the ID is alive, and the caller vouches for the rest.
        unsafe {
            checked(library().rdma_create_qp(self.raw(), domain.raw(), attributes))?;
            created((*self.raw()).qp)
        }
    }

    /// Asks to connect, offering to serve `reads` RDMA READs at once.
    pub(super) fn connect(&self, private_data: &[u8], reads: u8) -> io::Result<()> {
        let mut offer =
            sys::rdma_conn_param { responder_resources: reads, ..conn_param(private_data) };
        // SAFETY: the ID is alive, and the private data is copied during the call.
        checked(unsafe { library().rdma_connect(self.raw(), &mut offer) })
    }

    /// Accepts, and will issue `reads` RDMA READs at once.
    pub(super) fn accept(&self, private_data: &[u8], reads: u8) -> io::Result<()> {
        let mut answer =
            sys::rdma_conn_param { initiator_depth: reads, ..conn_param(private_data) };
        // SAFETY: the ID is alive, and the private data is copied during the call.
        checked(unsafe { library().rdma_accept(self.raw(), &mut answer) })?;
        // InfiniBand's default is 655 ms. iWARP has no such pause, and refuses this.
        let mut pause = sys::ibv_qp_attr { min_rnr_timer: MIN_RNR_TIMER, ..Default::default() };
        _ = self.modify_qp(&mut pause, sys::IBV_QP_MIN_RNR_TIMER);
        Ok(())
    }

    pub(crate) fn reject(&self, private_data: &[u8]) {
        let (data, length) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: the ID is alive, and the private data is copied during the call. It fails only
        // if the host has given up already.
        unsafe { library().rdma_reject(self.raw(), data, length) };
    }

    /// Tells the connection manager that a message has come, in case the host's RTU is lost.
    pub(super) fn notify_established(&self) {
        // SAFETY: the ID is alive. It fails harmlessly if the RTU has come meanwhile.
        unsafe { library().rdma_notify(self.raw(), sys::IBV_EVENT_COMM_EST) };
    }

    /// Puts its queue pair in the error state, in which the device flushes its requests and touches
    /// no more memory for it.
    ///
    /// On iWARP that also resets the connection. `rdma_disconnect` would close it gracefully there:
    /// a card then waits for the peer, and may refuse the error state meanwhile.
    pub(super) fn stop(&self, is_iwarp: bool) -> io::Result<()> {
        if !is_iwarp {
            // SAFETY: the ID is alive. It fails harmlessly if there is no peer yet.
            unsafe { library().rdma_disconnect(self.raw()) };
        }
        let mut stop = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify_qp(&mut stop, sys::IBV_QP_STATE)
    }

    /// Makes the library forget its queue pair and its context. Events may still come, and taking
    /// one would touch a pair that another thread is destroying.
    pub(super) fn detach(&mut self) {
        // SAFETY: the ID is alive, and the thread that has it is the one that takes its events.
        unsafe {
            (*self.raw()).qp = ptr::null_mut();
            (*self.raw()).context = ptr::without_provenance_mut(Self::NO_CONTEXT);
        }
    }

    fn modify_qp(
        &self,
        attributes: &mut sys::ibv_qp_attr,
        mask: sys::ibv_qp_attr_mask,
    ) -> io::Result<()> {
        // SAFETY: the ID is alive, and so is its queue pair if it has one.
        unsafe {
            let Some(pair) = NonNull::new((*self.raw()).qp) else { return Ok(()) };
            checked(library().ibv_modify_qp(pair.as_ptr(), attributes, mask as c_int))
        }
    }
}

fn conn_param(private_data: &[u8]) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        flow_control: 1,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        ..Default::default()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        let detached = DetachedId { raw: self.raw, _channel: self.channel.clone() };
        if !self.is_listener {
            reap(move || drop(detached));
        }
    }
}

impl Drop for DetachedId {
    fn drop(&mut self) {
        // SAFETY: this is its last use. The call waits for an event that another thread has taken
        // until that is acknowledged, which is at once.
        unsafe { library().rdma_destroy_id(self.raw.as_ptr()) };
    }
}
