//! Finding and opening the device, and its asynchronous events.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::{Arc, LazyLock};

use super::{operations, status};
use crate::device::{self, ASYNC_EVENTS};
use crate::object::Object;
use crate::{sys, thread};

/// The device's one context, which is open from its first use on.
pub(super) fn context() -> *mut sys::ibv_context {
    static CONTEXT: LazyLock<Arc<Object<sys::ibv_context, ()>>> = LazyLock::new(|| {
        thread::start();
        let raw = sys::ibv_context {
            device: Box::leak(device::describe().into()),
            ops: operations::table(),
            cmd_fd: -1,
            async_fd: ASYNC_EVENTS.fd(),
            num_comp_vectors: 1,
            ..Default::default()
        };
        Object::new(raw, ())
    });
    CONTEXT.raw()
}

/// A list of one item that ends in null.
unsafe fn list_of<T>(item: *mut T, count: *mut c_int) -> *mut *mut T {
    // SAFETY: the caller's pointer is null or valid.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = 1;
    }
    Box::into_raw(Box::new([item, ptr::null_mut()])).cast()
}

unsafe fn free_list<T>(list: *mut *mut T) {
    // SAFETY: it came from `list_of`.
    drop(unsafe { Box::from_raw(list.cast::<[*mut T; 2]>()) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut sys::ibv_context {
    // SAFETY: the caller's pointer is null or valid.
    unsafe { list_of(context(), count) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_free_devices(list: *mut *mut sys::ibv_context) {
    // SAFETY: the caller gives the list back.
    unsafe { free_list(list) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut sys::ibv_device {
    // SAFETY: the context lives for ever, and the caller's pointer is null or valid.
    unsafe { list_of((*context()).device, count) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut sys::ibv_device) {
    // SAFETY: the caller gives the list back.
    unsafe { free_list(list) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_name(device: *mut sys::ibv_device) -> *const c_char {
    // SAFETY: the device lives for ever.
    unsafe { (*device).name.as_ptr() }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(_: *mut sys::ibv_device) -> *mut sys::ibv_context {
    context()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_close_device(_: *mut sys::ibv_context) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    _: *mut sys::ibv_context,
    limits: *mut sys::ibv_device_attr,
) -> c_int {
    // SAFETY: the caller's pointer is valid.
    unsafe { limits.write(device::limits()) };
    0
}

/// `struct ibv_async_event`, whose first field is a union of pointers.
#[repr(C)]
pub struct AsyncEvent {
    pub qp: *mut sys::ibv_qp,
    pub event_type: sys::ibv_event_type,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_async_event(
    _: *mut sys::ibv_context,
    event: *mut AsyncEvent,
) -> c_int {
    status(ASYNC_EVENTS.take().map(|(qp, event_type)| {
        // SAFETY: the caller's pointer is valid.
        unsafe { event.write(AsyncEvent { qp: qp as _, event_type }) }
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: *mut AsyncEvent) {
    // SAFETY: the caller's pointer is valid.
    ASYNC_EVENTS.acknowledge(unsafe { (*event).qp } as usize);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_event_type_str(event: sys::ibv_event_type) -> *const c_char {
    let name = match event {
        sys::IBV_EVENT_QP_FATAL => c"QP_FATAL",
        sys::IBV_EVENT_QP_ACCESS_ERR => c"QP_ACCESS_ERR",
        sys::IBV_EVENT_QP_LAST_WQE_REACHED => c"QP_LAST_WQE_REACHED",
        _ => c"unknown",
    };
    name.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wc_status_str(status: sys::ibv_wc_status) -> *const c_char {
    let name = match status {
        sys::IBV_WC_SUCCESS => c"SUCCESS",
        sys::IBV_WC_LOC_LEN_ERR => c"LOC_LEN_ERR",
        sys::IBV_WC_WR_FLUSH_ERR => c"WR_FLUSH_ERR",
        sys::IBV_WC_REM_INV_REQ_ERR => c"REM_INV_REQ_ERR",
        sys::IBV_WC_REM_ACCESS_ERR => c"REM_ACCESS_ERR",
        sys::IBV_WC_RETRY_EXC_ERR => c"RETRY_EXC_ERR",
        sys::IBV_WC_RNR_RETRY_EXC_ERR => c"RNR_RETRY_EXC_ERR",
        _ => c"unknown",
    };
    name.as_ptr()
}
