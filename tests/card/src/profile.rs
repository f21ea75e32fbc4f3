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

    /// What becomes of a SEND_WITH_INV. Every profile advertises that it works.
    pub invalidation: Invalidation,
    /// The rights that the destination of an RDMA READ needs.
    pub read_sink_access: sys::ibv_access_flags,
    /// Whether a SEND that finds no receive is retried (RNR). If not, it ends the connection.
    pub retries_rnr: bool,
    /// Whether a queue pair and its connection fail together, as they do over TCP.
    pub fails_with_connection: bool,
    /// Whether `rdma_disconnect` leaves a queue pair running until the peer has answered. Destroying
    /// the pair waits for that, and both calls wait for a connect that is under way.
    pub closes_gracefully: bool,
    /// Whether the error state is refused while a connection closes, and posting while it holds.
    pub is_strict_about_states: bool,
    /// What becomes of the completions of a queue pair that is destroyed.
    pub leftovers: Leftovers,
    /// Whether a queue pair that fails has a shared receive in hand, which it flushes with the rest.
    pub holds_shared_receive: bool,
    /// Whether it says when a failed queue pair is done with its shared receive queue.
    pub reports_last_wqe: bool,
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

#[derive(Clone, Copy, PartialEq)]
pub enum Invalidation {
    Works,
    /// Posting one is a breach.
    Missing,
    /// The post fails with EINVAL.
    Refused,
    /// The post succeeds, and the queue pair fails with LOC_QP_OP_ERR.
    Fatal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Leftovers {
    Discarded,
    Kept,
    /// They point to the pair that is gone, so the next poll crashes.
    Dangling,
}

#[derive(Clone, Copy)]
pub struct PrivateDataSizes {
    pub request: u8,
    pub reply: u8,
    pub reject: u8,
}

/// The first two are plain cards of no make. The others follow their providers in rdma-core, and
/// their drivers in Linux. Where firmware sets a limit, the value is a usual one.
pub const PROFILES: [&Profile; 11] = [
    &ROCE,
    &IWARP,
    &CONNECTX_IB,
    &CONNECTX_ROCE,
    &BROADCOM,
    &REBRANDED,
    &E810_ROCE,
    &E810_IWARP,
    &CHELSIO,
    &MARVELL_ROCE,
    &MARVELL_IWARP,
];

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
    invalidation: Invalidation::Works,
    read_sink_access: sys::IBV_ACCESS_LOCAL_WRITE,
    retries_rnr: true,
    fails_with_connection: false,
    closes_gracefully: false,
    is_strict_about_states: false,
    leftovers: Leftovers::Discarded,
    holds_shared_receive: false,
    reports_last_wqe: true,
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
    invalidation: Invalidation::Missing,
    read_sink_access: sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_WRITE,
    retries_rnr: false,
    fails_with_connection: true,
    leftovers: Leftovers::Kept,
    private_data: None,
    rejected_status: -libc::ECONNREFUSED,
    no_listener_status: -libc::ECONNREFUSED,
    ..ROCE
};

/// mlx5. A pair that is destroyed before it has been flushed takes a shared receive with it.
const CONNECTX_IB: Profile = Profile {
    name: c"connectx-ib",
    holds_shared_receive: true,
    flush_delay: Duration::from_millis(50),
    ..CONNECTX_ROCE
};

const CONNECTX_ROCE: Profile = Profile { name: c"connectx-roce", vendor_id: 0x02c9, ..ROCE };

/// bnxt_re, from rdma-core 47 on.
const BROADCOM: Profile = Profile {
    name: c"broadcom",
    vendor_id: 0x14e4,
    max_sge: 6,
    max_sge_rd: 6,
    max_inline_data: 96,
    max_rd_atom: 126,
    invalidation: Invalidation::Fatal,
    ..ROCE
};

/// bnxt_re before that, under a vendor ID that gives no warning.
const REBRANDED: Profile =
    Profile { name: c"rebranded", vendor_id: 0, invalidation: Invalidation::Refused, ..BROADCOM };

/// irdma, which has no shared receive queue in either mode.
const E810_ROCE: Profile = Profile {
    name: c"e810-roce",
    vendor_id: 0x8086,
    max_qp_wr: 4063,
    max_sge: 13,
    max_sge_rd: 13,
    max_inline_data: 101,
    max_cqe: 1_048_574,
    max_srq_wr: 0,
    max_rd_atom: 127,
    ..ROCE
};

const E810_IWARP: Profile = on_iwarp(c"e810-iwarp", E810_ROCE);

/// cxgb4.
const CHELSIO: Profile = Profile {
    vendor_id: 0x1425,
    max_qp_wr: 8189,
    max_sge: 4,
    max_sge_rd: 1,
    max_inline_data: 280,
    max_cqe: 65_518,
    max_srq_wr: 8190,
    max_rd_atom: 32,
    is_strict_about_states: true,
    reports_last_wqe: false,
    ..on_iwarp(c"chelsio", ROCE)
};

/// qedr.
const MARVELL_ROCE: Profile = Profile {
    name: c"marvell-roce",
    vendor_id: 0x1077,
    max_qp_wr: 32_767,
    max_sge: 4,
    max_sge_rd: 4,
    max_rd_atom: 32,
    leftovers: Leftovers::Dangling,
    reports_last_wqe: false,
    flush_delay: Duration::from_millis(30),
    ..ROCE
};

const MARVELL_IWARP: Profile =
    Profile { max_inline_data: 128, ..on_iwarp(c"marvell-iwarp", MARVELL_ROCE) };

/// A card in its iWARP mode.
const fn on_iwarp(name: &'static CStr, card: Profile) -> Profile {
    Profile {
        name,
        node_type: IWARP.node_type,
        transport: IWARP.transport,
        read_sink_access: IWARP.read_sink_access,
        retries_rnr: false,
        fails_with_connection: true,
        closes_gracefully: true,
        private_data: None,
        rejected_status: IWARP.rejected_status,
        no_listener_status: IWARP.no_listener_status,
        ..card
    }
}
