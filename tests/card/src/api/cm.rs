//! The calls of the connection manager.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::{ptr, slice};

use rustix::io::{self, Errno};
use rustix::net::SocketAddrAny;

use super::{created, status};
use crate::cm::{self, Event, EventChannel, Id, Parameters};
use crate::events::{Events, Subject};
use crate::report::{breach, may_block};
use crate::sys::{self, rdma_cm_id};
use crate::thread;

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_event_channel() -> *mut sys::rdma_event_channel {
    thread::start();
    created(Events::new().map(|events| {
        EventChannel::new(sys::rdma_event_channel { fd: events.fd() }, events).into_raw()
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut sys::rdma_event_channel) {
    // SAFETY: the caller gives the channel up.
    unsafe { EventChannel::destroy(channel, "channel of the connection manager") }
}

/// An event that the program has taken.
#[repr(C)]
struct TakenEvent {
    raw: sys::rdma_cm_event,
    event: Event,
    channel: *mut sys::rdma_event_channel,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_cm_event(
    channel: *mut sys::rdma_event_channel,
    out: *mut *mut sys::rdma_cm_event,
) -> c_int {
    may_block("rdma_get_cm_event");
    // SAFETY: the caller's channel is alive.
    status(unsafe { EventChannel::borrow(channel) }.take().map(|event| {
        let taken = Box::leak(Box::new(TakenEvent { raw: Default::default(), event, channel }));
        let Event { kind, status, id, listener, parameters: peer } = &taken.event;
        let has_data = peer.private_data_len > 0;
        let conn = sys::rdma_conn_param {
            private_data: if has_data { peer.private_data.as_ptr().cast() } else { ptr::null() },
            private_data_len: peer.private_data_len,
            // These two are reported as the receiver should set them.
            responder_resources: peer.initiator_depth,
            initiator_depth: peer.responder_resources,
            rnr_retry_count: peer.rnr_retry_count,
            ..Default::default()
        };
        (taken.raw.event, taken.raw.status, taken.raw.param.conn) = (*kind, *status, conn);
        (taken.raw.id, taken.raw.listen_id) = (*id as _, listener.unwrap_or(0) as _);
        // SAFETY: the caller's pointer is valid.
        unsafe { *out = ptr::from_mut(taken).cast() };
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_ack_cm_event(event: *mut sys::rdma_cm_event) -> c_int {
    // SAFETY: the caller gives the event back, and its channel is alive until then.
    unsafe {
        let TakenEvent { event, channel, .. } = *Box::from_raw(event.cast::<TakenEvent>());
        EventChannel::borrow(channel).acknowledge(event.listener.unwrap_or(event.id));
    }
    0
}

fn call(id: *mut rdma_cm_id, act: impl FnOnce(&mut Id) -> io::Result<()>) -> c_int {
    status(cm::with(id as Subject, act))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_id(
    channel: *mut sys::rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: sys::rdma_port_space,
) -> c_int {
    may_block("rdma_create_id");
    if channel.is_null() || ps != sys::RDMA_PS_TCP {
        breach!("the stand-in's IDs have a channel, and are in the port space RDMA_PS_TCP");
    }
    let raw = rdma_cm_id { context, ps, qp_type: sys::IBV_QPT_RC, ..Default::default() };
    // SAFETY: the caller's pointers are valid.
    unsafe {
        let id = Id::new(EventChannel::share(channel), raw);
        *out = id.raw();
        cm::insert(id);
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    may_block("rdma_destroy_id");
    cm::destroy(id as Subject);
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut sys::rdma_event_channel,
) -> c_int {
    may_block("rdma_migrate_id");
    // SAFETY: the caller's channel and ID are alive.
    unsafe {
        cm::migrate(id as Subject, EventChannel::share(channel));
        (*id).channel = channel;
    }
    0
}

/// No option has any effect, but the journal shows the traffic class and the ACK timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    _level: c_int,
    name: c_int,
    value: *mut c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller's value has that many bytes.
    let byte = || (bytes == 1).then(|| unsafe { *value.cast::<u8>() }).ok_or(Errno::INVAL);
    call(id, |id| match name as u32 {
        sys::RDMA_OPTION_ID_TOS => id.set_tos(byte()?),
        sys::RDMA_OPTION_ID_ACK_TIMEOUT => byte().map(|it| id.ack_timeout = Some(it)),
        _ => Ok(()),
    })
}

/// # Safety
/// It must be null, or point to a whole address.
unsafe fn read_address(address: *mut libc::sockaddr) -> io::Result<SocketAddr> {
    // SAFETY: the caller vouches for it, and the family gives its size.
    unsafe {
        let bytes = match address.as_ref().map(|address| c_int::from(address.sa_family)) {
            Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
            Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        SocketAddrAny::read(address.cast(), bytes as _).try_into()
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    address: *mut libc::sockaddr,
) -> c_int {
    may_block("rdma_bind_addr");
    // SAFETY: the caller's address is valid, and its ID is in the table.
    call(id, |id| unsafe {
        let address = read_address(address)?;
        id.bind(address)?;
        if !address.ip().is_unspecified() {
            id.bind_to_device();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    call(id, Id::listen)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    from: *mut libc::sockaddr,
    to: *mut libc::sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    may_block("rdma_resolve_addr");
    // SAFETY: the caller's addresses are null or valid.
    let (from, to) = unsafe { (read_address(from).ok(), read_address(to)) };
    call(id, |id| id.resolve_address(from.map(|from| from.ip()), to?))
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout_ms: c_int) -> c_int {
    may_block("rdma_resolve_route");
    call(id, Id::resolve_route)
}

/// # Safety
/// It must be null or valid, and so must its private data.
unsafe fn read_parameters(given: *const sys::rdma_conn_param) -> io::Result<Parameters> {
    // SAFETY: the caller vouches for it.
    let given = unsafe { given.as_ref() }.ok_or(Errno::INVAL)?;
    let mut parameters = Parameters {
        responder_resources: given.responder_resources,
        initiator_depth: given.initiator_depth,
        rnr_retry_count: given.rnr_retry_count,
        ..Parameters::NONE
    };
    if !given.private_data.is_null() {
        let length = given.private_data_len;
        // SAFETY: as above.
        let data = unsafe { slice::from_raw_parts(given.private_data.cast(), length.into()) };
        parameters.private_data[..data.len()].copy_from_slice(data);
        parameters.private_data_len = length;
    }
    Ok(parameters)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_connect(
    id: *mut rdma_cm_id,
    with: *mut sys::rdma_conn_param,
) -> c_int {
    may_block("rdma_connect");
    // SAFETY: the caller's parameters are valid.
    call(id, |id| id.connect(unsafe { read_parameters(with) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_accept(
    id: *mut rdma_cm_id,
    with: *mut sys::rdma_conn_param,
) -> c_int {
    may_block("rdma_accept");
    // SAFETY: the caller's parameters are valid.
    call(id, |id| id.accept(unsafe { read_parameters(with) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    private_data: *const c_void,
    private_data_len: u8,
) -> c_int {
    may_block("rdma_reject");
    let with = sys::rdma_conn_param { private_data, private_data_len, ..Default::default() };
    // SAFETY: the caller's private data is valid.
    call(id, |id| id.reject(unsafe { read_parameters(&with) }?))
}

/// The card loses no message, so it has no need to be told that one has come.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_notify(id: *mut rdma_cm_id, _event: sys::ibv_event_type) -> c_int {
    may_block("rdma_notify");
    call(id, |_| Ok(()))
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    may_block("rdma_disconnect");
    cm::wait_until_settled(id as Subject, Id::is_connecting_gracefully);
    call(id, Id::disconnect)
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    cm::with(id as Subject, |id| id.addresses().0.port().to_be())
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    cm::with(id as Subject, |id| id.addresses().1.port().to_be())
}
