//! The data path: the functions that `verbs.h` calls through the context's table.
//!
//! They fail only where the profile says so. Whatever else a provider would refuse is a breach.

use std::ffi::c_int;
use std::{iter, slice};

use crate::completion_queue::{CompletionQueue, PairHandle};
use crate::profile::Invalidation;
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

/// # Safety
/// The queue pair must be alive.
#[inline]
unsafe fn refuses_posts(qp: *mut sys::ibv_qp) -> bool {
    // SAFETY: the caller vouches for it.
    SETTINGS.profile.is_strict_about_states
        && unsafe { PairHandle::borrow(qp) }.with(|it, _| it.has_failed())
}

unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    first: *mut sys::ibv_send_wr,
    refused: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's queue pair is alive, and its chain is valid during the call.
    unsafe {
        let chain = iter::successors(first.as_ref(), |wr| wr.next.as_ref());
        let invalidates = || chain.clone().any(|wr| wr.opcode == sys::IBV_WR_SEND_WITH_INV);
        let invalidation = SETTINGS.profile.invalidation;
        if invalidation == Invalidation::Refused && invalidates() || refuses_posts(qp) {
            *refused = first;
            return -libc::EINVAL;
        }
        let is_fatal = invalidation == Invalidation::Fatal && invalidates();
        let requests = chain.map(|wr| (wr, segments(wr.sg_list, wr.num_sge)));
        PairHandle::borrow(qp).with(|pair, completions| {
            pair.post_send(requests, completions);
            if is_fatal {
                pair.fail_with(sys::IBV_WC_LOC_QP_OP_ERR, completions);
            }
        });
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
    refused: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's queue pair is alive.
    let Some(queue) = &unsafe { PairHandle::borrow(qp) }.own_receives else {
        breach!("a receive was posted to a queue pair that has a shared receive queue")
    };
    // SAFETY: the caller's chain is valid during the call.
    unsafe {
        if refuses_posts(qp) {
            *refused = first;
            return -libc::EINVAL;
        }
        post_receives(queue, first);
    }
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
