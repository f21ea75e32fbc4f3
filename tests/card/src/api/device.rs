//! Finding and opening the device, and its asynchronous events.

use std::ffi::{c_char, c_int};
use std::ptr;

use rustix::io::Errno;

use super::status;
use crate::device::{self, DEVICES, Device, PORT};
use crate::report::may_block;
use crate::{sys, thread};

/// A list that ends in null, with an item for each device that has not been removed.
unsafe fn list_of<T>(item: impl Fn(&Device) -> *mut T, count: *mut c_int) -> *mut *mut T {
    may_block("listing the devices");
    thread::start();
    let mut list = Vec::from_iter(DEVICES.iter().filter(|it| !it.is_removed()).map(|it| item(it)));
    // SAFETY: the caller's pointer is null or valid.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = list.len() as c_int;
    }
    list.resize(DEVICES.len() + 1, ptr::null_mut());
    Box::into_raw(list.into_boxed_slice()).cast()
}

unsafe fn free_list<T>(list: *mut *mut T) {
    // SAFETY: it came from `list_of`.
    drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(list, DEVICES.len() + 1)) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut sys::ibv_context {
    // SAFETY: the caller's pointer is null or valid.
    unsafe { list_of(Device::raw, count) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_free_devices(list: *mut *mut sys::ibv_context) {
    // SAFETY: the caller gives the list back.
    unsafe { free_list(list) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut sys::ibv_device {
    // SAFETY: the context lives for ever, and the caller's pointer is null or valid.
    unsafe { list_of(|it| (*it.raw()).device, count) }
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
pub extern "C" fn ibv_open_device(device: *mut sys::ibv_device) -> *mut sys::ibv_context {
    thread::start();
    // SAFETY: the contexts live for ever.
    DEVICES.iter().find(|it| unsafe { (*it.raw()).device } == device).unwrap_or(&DEVICES[0]).raw()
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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_async_event(
    context: *mut sys::ibv_context,
    out: *mut sys::ibv_async_event,
) -> c_int {
    let device = device::of(context);
    let taken =
        device.events.take().map_err(|error| if device.is_removed() { Errno::IO } else { error });
    status(taken.map(|(subject, event_type)| {
        let mut event = sys::ibv_async_event { event_type, ..Default::default() };
        if is_about_queue_pair(event_type) {
            event.element.qp = subject as _;
        } else {
            device.events.acknowledge(subject);
            event.element.port_num = PORT.into();
        }
        // SAFETY: the caller's pointer is valid.
        unsafe { out.write(event) }
    }))
}

fn is_about_queue_pair(event: sys::ibv_event_type) -> bool {
    !matches!(
        event,
        sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_PORT_ACTIVE | sys::IBV_EVENT_PORT_ERR
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: *mut sys::ibv_async_event) {
    // SAFETY: the caller's pointer is valid, and a pair lives until its events are acknowledged.
    unsafe {
        if is_about_queue_pair((*event).event_type) {
            let qp = (*event).element.qp;
            device::of((*qp).context).events.acknowledge(qp as usize);
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_event_type_str(event: sys::ibv_event_type) -> *const c_char {
    let name = match event {
        sys::IBV_EVENT_DEVICE_FATAL => c"DEVICE_FATAL",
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
        sys::IBV_WC_LOC_QP_OP_ERR => c"LOC_QP_OP_ERR",
        sys::IBV_WC_WR_FLUSH_ERR => c"WR_FLUSH_ERR",
        sys::IBV_WC_REM_INV_REQ_ERR => c"REM_INV_REQ_ERR",
        sys::IBV_WC_REM_ACCESS_ERR => c"REM_ACCESS_ERR",
        sys::IBV_WC_RETRY_EXC_ERR => c"RETRY_EXC_ERR",
        sys::IBV_WC_RNR_RETRY_EXC_ERR => c"RNR_RETRY_EXC_ERR",
        _ => c"unknown",
    };
    name.as_ptr()
}
