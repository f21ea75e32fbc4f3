//! The data path: the functions that `verbs.h` calls through the context's table.
//!
//! None of them fails. Whatever a real provider would refuse is a breach.

use std::ffi::c_int;
use std::{iter, slice};

use crate::completion_queue::{CompletionQueue, PairHandle};
use crate::queue_pair::ReceiveQueue;
use crate::report::breach;
use crate::settings::SETTINGS;
use crate::{sys, waker};

pub fn table() -> sys::ibv_context_ops {
    sys::ibv_context_ops {
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        post_srq_recv: Some(post_srq_recv),
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        ..Default::default()
    }
}

/// # Safety
/// Unless `count` is 0, `list` must point to that many.
unsafe fn segments<'a>(list: *const sys::ibv_sge, count: c_int) -> &'a [sys::ibv_sge] {
    // SAFETY: the caller vouches for it.
    if count > 0 { unsafe { slice::from_raw_parts(list, count as usize) } } else { &[] }
}

unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    first: *mut sys::ibv_send_wr,
    _refused: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's queue pair is alive, and its chain is valid during the call.
    unsafe {
        let chain = iter::successors(first.as_ref(), |wr| wr.next.as_ref());
        let requests = chain.map(|wr| (wr, segments(wr.sg_list, wr.num_sge)));
        PairHandle::borrow(qp).with(|pair, completions| pair.post_send(requests, completions));
    }
    0
}

/// # Safety
/// The chain must be valid.
unsafe fn post_receives(queue: &ReceiveQueue, first: *mut sys::ibv_recv_wr) {
    let mut receives = queue.lock().unwrap();
    // SAFETY: the caller vouches for the chain.
    unsafe {
        for wr in iter::successors(first.as_ref(), |wr| wr.next.as_ref()) {
            receives.post(wr.wr_id, segments(wr.sg_list, wr.num_sge));
        }
    }
}

unsafe extern "C" fn post_recv(
    qp: *mut sys::ibv_qp,
    first: *mut sys::ibv_recv_wr,
    _refused: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's queue pair is alive.
    let Some(queue) = &unsafe { PairHandle::borrow(qp) }.own_receives else {
        breach!("a receive was posted to a queue pair that has a shared receive queue")
    };
    // SAFETY: the caller's chain is valid during the call.
    unsafe { post_receives(queue, first) };
    // The queue pair may have failed. Without checks, the next poll flushes the receives.
    if SETTINGS.checks {
        waker::wake();
    }
    0
}

unsafe extern "C" fn post_srq_recv(
    srq: *mut sys::ibv_srq,
    first: *mut sys::ibv_recv_wr,
    _refused: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's queue is alive, and its chain is valid during the call.
    unsafe { post_receives(ReceiveQueue::borrow(srq), first) };
    0
}

unsafe extern "C" fn poll_cq(cq: *mut sys::ibv_cq, most: c_int, into: *mut sys::ibv_wc) -> c_int {
    // SAFETY: the caller's queue is alive, and it has room for that many.
    unsafe {
        let into = slice::from_raw_parts_mut(into.cast(), most as usize);
        CompletionQueue::borrow(cq).poll(into) as c_int
    }
}

unsafe extern "C" fn req_notify_cq(cq: *mut sys::ibv_cq, solicited_only: c_int) -> c_int {
    if solicited_only != 0 {
        breach!("the stand-in has no solicited events");
    }
    // SAFETY: the caller's queue is alive.
    unsafe { CompletionQueue::borrow(cq) }.arm();
    0
}
