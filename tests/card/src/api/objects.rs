//! Making and destroying protection domains, regions and queues.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;

use rustix::io::{self, Errno};

use super::{created, status};
use crate::completion_queue::{CompletionQueue, PairHandle};
use crate::completions::CompletionChannel;
use crate::dma_buf::DmaBuf;
use crate::events::Events;
use crate::memory::{self, Domain, Protection};
use crate::queue_pair::{ReceiveQueue, Receives};
use crate::report::{breach, journal, may_block};
use crate::settings::SETTINGS;
use crate::{cm, commands, device, sys};

fn require(is_valid: bool) -> io::Result<()> {
    if is_valid { Ok(()) } else { Err(Errno::INVAL) }
}

/// # Safety
/// The domain must be alive.
unsafe fn protection(pd: *mut sys::ibv_pd) -> Protection {
    // SAFETY: the caller vouches for it.
    Protection { domain: unsafe { Domain::share(pd) }, checks: SETTINGS.checks }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: *mut sys::ibv_context) -> *mut sys::ibv_pd {
    may_block("ibv_alloc_pd");
    Domain::new(sys::ibv_pd { context, handle: 0 }, ()).into_raw()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut sys::ibv_pd) -> c_int {
    may_block("ibv_dealloc_pd");
    // SAFETY: the caller gives the domain up.
    unsafe { Domain::destroy(pd, "protection domain") };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr(
    pd: *mut sys::ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut sys::ibv_mr {
    may_block("ibv_reg_mr");
    journal(format_args!("registered {length}"));
    // SAFETY: the caller's domain is alive.
    let (domain, context) = unsafe { (Domain::share(pd), (*pd).context) };
    created(memory::register(domain, addr as usize, length, access as _).map(|(lkey, rkey)| {
        Box::into_raw(sys::ibv_mr { context, pd, addr, length, handle: 0, lkey, rkey }.into())
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut sys::ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut sys::ibv_mr {
    if iova != addr as u64 {
        breach!("the stand-in registers memory only at its own address");
    }
    // SAFETY: the caller's domain is alive.
    unsafe { ibv_reg_mr(pd, addr, length, access as c_int) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut sys::ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut sys::ibv_mr {
    may_block("ibv_reg_dmabuf_mr");
    // SAFETY: the caller's domain and descriptor are alive.
    let (domain, context, file) =
        unsafe { (Domain::share(pd), (*pd).context, BorrowedFd::borrow_raw(fd)) };
    created(io::fcntl_dupfd_cloexec(file, 0).and_then(|file| {
        let buffer = DmaBuf { file: file.into(), offset, iova: iova as usize, length };
        buffer.check()?;
        let (lkey, rkey) = memory::add_region(domain, buffer.iova, length, access as _);
        buffer.add(lkey);
        let addr = offset as *mut c_void;
        Ok(Box::into_raw(sys::ibv_mr { context, pd, addr, length, handle: 0, lkey, rkey }.into()))
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dereg_mr(mr: *mut sys::ibv_mr) -> c_int {
    may_block("ibv_dereg_mr");
    // SAFETY: the caller gives the region up.
    memory::deregister(unsafe { Box::from_raw(mr) }.lkey);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(
    context: *mut sys::ibv_context,
) -> *mut sys::ibv_comp_channel {
    created(Events::new().map(|events| {
        let raw = sys::ibv_comp_channel { context, fd: events.fd(), refcnt: 0 };
        CompletionChannel::new(raw, events).into_raw()
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut sys::ibv_comp_channel) -> c_int {
    // SAFETY: the caller gives the channel up.
    unsafe { CompletionChannel::destroy(channel, "completion channel") };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut sys::ibv_comp_channel,
    cq: *mut *mut sys::ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers are valid, and a queue lives until its events are acknowledged.
    unsafe {
        status(CompletionChannel::borrow(channel).take().map(|fired| {
            *cq = fired as *mut sys::ibv_cq;
            *cq_context = (**cq).cq_context;
        }))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_cq_events(cq: *mut sys::ibv_cq, count: c_uint) {
    // SAFETY: the caller's queue is alive.
    if let Some(channel) = &unsafe { CompletionQueue::borrow(cq) }.channel {
        (0..count).for_each(|_| channel.acknowledge(cq as usize));
    }
}

fn is_valid_cq_size(cqe: c_int) -> bool {
    (1..=SETTINGS.profile.max_cqe as c_int).contains(&cqe)
}

/// The queue has exactly the entries that were asked for, as has every other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut sys::ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut sys::ibv_comp_channel,
    vector: c_int,
) -> *mut sys::ibv_cq {
    may_block("ibv_create_cq");
    created(require(is_valid_cq_size(cqe) && vector == 0).map(|()| {
        let raw = sys::ibv_cq { context, channel, cq_context, cqe, ..Default::default() };
        // SAFETY: the caller's channel is alive.
        let channel = (!channel.is_null()).then(|| unsafe { CompletionChannel::share(channel) });
        CompletionQueue::create(raw, channel).into_raw()
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_resize_cq(cq: *mut sys::ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: the caller's queue is alive.
    unsafe {
        if !is_valid_cq_size(cqe) || !CompletionQueue::borrow(cq).resize(cqe as usize) {
            return libc::EINVAL;
        }
        (*cq).cqe = cqe;
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut sys::ibv_cq) -> c_int {
    may_block("ibv_destroy_cq");
    // SAFETY: the caller gives the queue up.
    unsafe {
        CompletionQueue::borrow(cq).retire();
        CompletionQueue::destroy(cq, "completion queue");
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(
    pd: *mut sys::ibv_pd,
    wanted: *mut sys::ibv_srq_init_attr,
) -> *mut sys::ibv_srq {
    may_block("ibv_create_srq");
    // SAFETY: the caller's pointers are valid.
    let (wanted, context, protection) = unsafe { (&*wanted, (*pd).context, protection(pd)) };
    let (sys::ibv_srq_attr { max_wr, max_sge, .. }, profile) = (wanted.attr, SETTINGS.profile);
    let is_valid = (1..=profile.max_srq_wr).contains(&max_wr) && max_sge <= profile.max_sge;
    created(require(is_valid).map(|()| {
        journal(format_args!("shares {max_wr} receives on {}", device::of(context).number));
        let raw =
            sys::ibv_srq { context, pd, srq_context: wanted.srq_context, ..Default::default() };
        ReceiveQueue::new(raw, Receives::new(protection, max_wr, max_sge)).into_raw()
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut sys::ibv_srq) -> c_int {
    may_block("ibv_destroy_srq");
    // SAFETY: the caller gives the queue up.
    unsafe { ReceiveQueue::destroy(srq, "shared receive queue") };
    0
}

fn is_within_limits(cap: &sys::ibv_qp_cap) -> bool {
    let profile = SETTINGS.profile;
    cap.max_send_wr.max(cap.max_recv_wr) <= profile.max_qp_wr
        && cap.max_send_sge.max(cap.max_recv_sge) <= profile.max_sge
        && cap.max_inline_data <= profile.max_inline_data
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp(
    id: *mut sys::rdma_cm_id,
    pd: *mut sys::ibv_pd,
    wanted: *mut sys::ibv_qp_init_attr,
) -> c_int {
    may_block("rdma_create_qp");
    commands::wait_while_held();
    // SAFETY: the caller's pointer is valid.
    let wanted = unsafe { &*wanted };
    let sys::ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, cap, .. } = *wanted;
    if qp_type != sys::IBV_QPT_RC || pd.is_null() || send_cq.is_null() || send_cq != recv_cq {
        breach!(
            "the stand-in's queue pairs are of type RC, with a domain and one completion queue"
        );
    }
    // SAFETY: the ID is in the table, and the caller's domain and queues are alive.
    status(cm::with(id as usize, |owner| unsafe {
        let context = (*id).verbs;
        require(!context.is_null() && owner.pair.is_none() && is_within_limits(&cap))?;
        if (*pd).context != context || (*send_cq).context != context {
            breach!("a queue pair was given a domain or a queue of another device");
        }
        let receives = if srq.is_null() {
            let receives = Receives::new(protection(pd), cap.max_recv_wr, cap.max_recv_sge);
            ReceiveQueue::new(Default::default(), receives)
        } else {
            ReceiveQueue::share(srq)
        };
        let initial = sys::ibv_qp { state: sys::IBV_QPS_INIT, ..Default::default() };
        let raw =
            sys::ibv_qp { context, qp_context, pd, send_cq, recv_cq, srq, qp_type, ..initial };
        let queue = CompletionQueue::share(send_cq);
        let pair = PairHandle::create(raw, queue, protection(pd), receives, wanted);
        ((*id).qp, (*id).pd) = (pair.raw(), pd);
        owner.pair = Some(pair);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_qp(id: *mut sys::rdma_cm_id) {
    // SAFETY: the caller's ID is alive.
    unsafe {
        ibv_destroy_qp((*id).qp);
        (*id).qp = std::ptr::null_mut();
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_qp(qp: *mut sys::ibv_qp) -> c_int {
    may_block("ibv_destroy_qp");
    let Some(id) = cm::owner_of(qp) else { breach!("a queue pair was destroyed twice") };
    cm::wait_until_settled(id, |id| id.is_connecting_gracefully() || id.is_closing());
    cm::with(id, |owner| owner.pair.take()).expect("the ID has just had it").retire();
    0
}

/// The connection manager makes every transition but the one to the error state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(
    qp: *mut sys::ibv_qp,
    wanted: *mut sys::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    may_block("ibv_modify_qp");
    // SAFETY: the caller's pointers are valid.
    unsafe {
        match mask as sys::ibv_qp_attr_mask {
            sys::IBV_QP_STATE if (*wanted).qp_state == sys::IBV_QPS_ERR => {
                if !PairHandle::borrow(qp).with(|pair, _| pair.stop()) {
                    return libc::EINVAL;
                }
                (*qp).state = sys::IBV_QPS_ERR;
                0
            }
            sys::IBV_QP_MIN_RNR_TIMER if SETTINGS.profile.retries_rnr => 0,
            _ => libc::EINVAL,
        }
    }
}
