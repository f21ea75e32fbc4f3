//! The process's one device: its limits, and its asynchronous events.

use std::ffi::c_int;
use std::sync::LazyLock;

use crate::events::{Events, Subject};
use crate::settings::SETTINGS;
use crate::sys;

/// The asynchronous events, all of which are about queue pairs.
pub static ASYNC_EVENTS: LazyLock<Events<(Subject, sys::ibv_event_type)>> =
    LazyLock::new(|| Events::new().expect("the card needs a descriptor for its events"));

pub fn raise(queue_pair: Subject, event: sys::ibv_event_type) {
    ASYNC_EVENTS.push(queue_pair, (queue_pair, event));
}

pub fn describe() -> sys::ibv_device {
    let profile = SETTINGS.profile;
    let mut device = sys::ibv_device {
        node_type: profile.node_type,
        transport_type: profile.transport,
        ..Default::default()
    };
    for (to, &from) in device.name.iter_mut().zip(profile.name.to_bytes()) {
        *to = from as _;
    }
    device
}

pub fn limits() -> sys::ibv_device_attr {
    const PLENTY: c_int = 1 << 17;
    let profile = SETTINGS.profile;
    let if_shared = |limit| if profile.max_srq_wr > 0 { limit } else { 0 };
    sys::ibv_device_attr {
        vendor_id: profile.vendor_id,
        device_cap_flags: sys::IBV_DEVICE_MEM_MGT_EXTENSIONS,
        phys_port_cnt: 1,
        max_mr_size: u64::MAX,
        max_pd: PLENTY,
        max_mr: PLENTY,
        max_cq: PLENTY,
        max_qp: PLENTY,
        max_cqe: profile.max_cqe as c_int,
        max_qp_wr: profile.max_qp_wr as c_int,
        max_sge: profile.max_sge as c_int,
        max_sge_rd: profile.max_sge_rd as c_int,
        max_qp_rd_atom: profile.max_rd_atom.into(),
        max_qp_init_rd_atom: profile.max_rd_atom.into(),
        max_srq: if_shared(PLENTY),
        max_srq_wr: profile.max_srq_wr as c_int,
        max_srq_sge: if_shared(profile.max_sge as c_int),
        ..Default::default()
    }
}
