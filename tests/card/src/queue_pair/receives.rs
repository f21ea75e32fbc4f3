//! A receive queue, whether one queue pair has it or many share it.

use std::sync::Mutex;

use super::work_queue::WorkQueue;
use crate::completions::{Completion, Frees, PairId};
use crate::memory::{self, Protection};
use crate::object::Object;
use crate::sys::{self, ibv_sge};

pub type ReceiveQueue = Object<sys::ibv_srq, Mutex<Receives>>;

pub struct Receives {
    /// Each request is its `wr_id`.
    queue: WorkQueue<u64>,
    /// The number of the next receive to be used.
    used: usize,
    protection: Protection,
}

impl Receives {
    pub fn new(protection: Protection, capacity: u32, max_segments: u32) -> Mutex<Self> {
        let queue = WorkQueue::new("receive", capacity, max_segments);
        Mutex::new(Self { queue, used: 0, protection })
    }

    #[inline]
    pub fn post(&mut self, wr_id: u64, segments: &[ibv_sge]) {
        self.protection.local("a receive", segments, sys::IBV_ACCESS_LOCAL_WRITE);
        self.queue.push(wr_id, segments);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.used == self.queue.posted
    }

    /// Copies a message into the oldest receive. False if its `length` is too great for that.
    #[inline]
    pub(super) fn fill(&self, length: u32, payload: &[u8]) -> bool {
        let (_, segments) = self.queue.get(self.used);
        let _pinned = self.protection.local("a receive", segments, sys::IBV_ACCESS_LOCAL_WRITE);
        let fits = length as usize <= memory::total_length(segments);
        if fits {
            // SAFETY: the program has lent the card these bytes.
            unsafe { memory::scatter(segments, 0, payload) };
        }
        fits
    }

    /// Uses up the oldest receive.
    #[inline]
    pub(super) fn complete(&mut self, pair: PairId, status: sys::ibv_wc_status) -> Completion {
        let (&wr_id, _) = self.queue.get(self.used);
        self.used += 1;
        // Freeing the slot now spares the poll a lock.
        let frees = if self.protection.checks { Frees::Receive } else { Frees::Nothing };
        self.queue.freed += usize::from(!self.protection.checks);
        let opcode = sys::IBV_WC_RECV;
        Completion { wr_id, pair, status, opcode, length: 0, invalidated_key: None, frees }
    }

    pub(super) fn free_slot(&mut self) {
        self.queue.freed += 1;
    }
}
