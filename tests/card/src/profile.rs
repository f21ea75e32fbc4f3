//! What each kind of card can do, and its quirks. No other file knows one kind from another.

use std::ffi::CStr;
use std::time::Duration;

use crate::sys;

pub struct Profile {
    /// The value of `FARBLOCK_CARD_PROFILE`, and the device's name.
    pub name: &'static CStr,
    pub node_type: sys::ibv_node_type,
    pub transport: sys::ibv_transport_type,
    pub vendor_id: u32,

    pub max_qp_wr: u32,
    pub max_sge: u32,
    /// The most segments of an RDMA READ.
    pub max_sge_rd: u32,
    pub max_inline_data: u32,
    pub max_cqe: u32,
    /// 0 if it has no shared receive queues.
    pub max_srq_wr: u32,
    /// The most RDMA READs that a queue pair issues at once, and the most that it serves.
    pub max_rd_atom: u8,

    /// Whether SEND_WITH_INV can be posted. Every profile advertises that it can.
    pub sends_with_invalidate: bool,
    /// The rights that the destination of an RDMA READ needs.
    pub read_sink_access: sys::ibv_access_flags,
    /// Whether a SEND that finds no receive is retried (RNR). If not, it ends the connection.
    pub retries_rnr: bool,
    /// Whether a queue pair and its connection fail together, as they do over TCP.
    pub fails_with_connection: bool,
    /// Whether destroying a queue pair removes its completions from their queue.
    pub discards_completions: bool,
    /// How long after a queue pair's failure its work requests are flushed.
    pub flush_delay: Duration,
    /// How long a request to a peer that has gone is retried.
    pub retry_timeout: Duration,

    /// The fixed sizes of private data. Without them it arrives as it was sent.
    pub private_data: Option<PrivateDataSizes>,
    /// The status of a rejection by the listener's program.
    pub rejected_status: i32,
    /// The status of a rejection because nothing listens.
    pub no_listener_status: i32,
}

#[derive(Clone, Copy)]
pub struct PrivateDataSizes {
    pub request: u8,
    pub reply: u8,
    pub reject: u8,
}

pub const PROFILES: [&Profile; 2] = [&ROCE, &IWARP];

const ROCE: Profile = Profile {
    name: c"roce",
    node_type: sys::IBV_NODE_CA,
    transport: sys::IBV_TRANSPORT_IB,
    vendor_id: 0,
    max_qp_wr: 1 << 15,
    max_sge: 30,
    max_sge_rd: 30,
    max_inline_data: 256,
    max_cqe: (1 << 22) - 1,
    max_srq_wr: (1 << 15) - 1,
    max_rd_atom: 16,
    sends_with_invalidate: true,
    read_sink_access: sys::IBV_ACCESS_LOCAL_WRITE,
    retries_rnr: true,
    fails_with_connection: false,
    discards_completions: true,
    flush_delay: Duration::from_millis(5),
    retry_timeout: Duration::from_millis(500),
    private_data: Some(PrivateDataSizes { request: 56, reply: 196, reject: 148 }),
    // InfiniBand's reasons "consumer reject" and "invalid service ID".
    rejected_status: 28,
    no_listener_status: 8,
};

const IWARP: Profile = Profile {
    name: c"iwarp",
    node_type: sys::IBV_NODE_RNIC,
    transport: sys::IBV_TRANSPORT_IWARP,
    max_qp_wr: 1 << 13,
    max_sge: 6,
    max_sge_rd: 1,
    max_inline_data: 48,
    max_cqe: (1 << 16) - 1,
    max_srq_wr: 0,
    max_rd_atom: 8,
    sends_with_invalidate: false,
    read_sink_access: sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE,
    retries_rnr: false,
    fails_with_connection: true,
    discards_completions: false,
    private_data: None,
    rejected_status: -libc::ECONNREFUSED,
    no_listener_status: -libc::ECONNREFUSED,
    ..ROCE
};
