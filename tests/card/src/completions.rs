//! The entries of a completion queue, and the event that a new one raises.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::events::{Events, Subject};
use crate::object::Object;
use crate::report::breach;
use crate::sys;

/// A completion channel. Each event is the address of the queue that has fired.
pub type CompletionChannel = Object<sys::ibv_comp_channel, Events<Subject>>;

/// The value of each field that `ibv_poll_cq(3)` leaves undefined.
const POISON: u32 = 0xdbdb_dbdb;

/// What the card adds to the status of each request that fails.
const VENDOR_ERROR: u32 = 0x81;

/// What polling a completion gives back to its queue pair.
#[derive(Clone, Copy)]
pub enum Frees {
    Nothing,
    Receive,
    /// The send queue's slots, up to this count of requests.
    Sends(usize),
}

/// Which queue pair a completion is of.
#[derive(Clone, Copy, PartialEq)]
pub struct PairId {
    pub number: u32,
    /// Its index among those of its completion queue.
    pub index: u32,
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub wr_id: u64,
    pub pair: PairId,
    pub status: sys::ibv_wc_status,
    pub opcode: sys::ibv_wc_opcode,
    pub length: u32,
    pub invalidated_key: Option<u32>,
    pub frees: Frees,
}

impl Completion {
    #[inline]
    pub fn to_wc(self) -> sys::ibv_wc {
        let succeeded = self.status == sys::IBV_WC_SUCCESS;
        let has_length = matches!(self.opcode, sys::IBV_WC_RECV | sys::IBV_WC_RDMA_READ);
        let flags = if self.invalidated_key.is_some() { IBV_WC_WITH_INV } else { 0 };
        let defined_if = |is_defined, value| if is_defined { value } else { POISON };
        sys::ibv_wc {
            wr_id: self.wr_id,
            status: self.status,
            qp_num: self.pair.number,
            vendor_err: if succeeded { 0 } else { VENDOR_ERROR },
            opcode: defined_if(succeeded, self.opcode),
            wc_flags: defined_if(succeeded, flags),
            byte_len: defined_if(succeeded && has_length, self.length),
            __bindgen_anon_1: sys::ibv_wc__bindgen_ty_1 {
                invalidated_rkey: self.invalidated_key.unwrap_or(POISON),
            },
            src_qp: POISON,
            pkey_index: POISON as u16,
            slid: POISON as u16,
            sl: POISON as u8,
            dlid_path_bits: POISON as u8,
        }
    }
}

/// A flag of `verbs.h` that the product's bindings have no need of.
const IBV_WC_WITH_INV: u32 = 1 << 3;

pub struct Completions {
    pub entries: VecDeque<Completion>,
    pub capacity: usize,
    /// While the queue is armed: its channel, and its own address.
    pub armed: Option<(Arc<CompletionChannel>, Subject)>,
}

impl Completions {
    #[inline]
    pub fn push(&mut self, completion: Completion) {
        if self.entries.len() >= self.capacity {
            breach!("a completion queue of {} entries has overflowed", self.capacity);
        }
        self.entries.push_back(completion);
        if self.armed.is_some() {
            self.fire();
        }
    }

    #[cold]
    fn fire(&mut self) {
        if let Some((channel, queue)) = self.armed.take() {
            channel.push(queue, queue);
        }
    }
}
