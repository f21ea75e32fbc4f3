//! The half of a queue pair that sends its program's requests, and completes them.

use super::payload::Payload;
use super::work_queue::WorkQueue;
use crate::completions::{Completion, Completions, Frees, PairId};
use crate::memory::{self, Protection};
use crate::profile::{Invalidation, Profile};
use crate::report::breach;
use crate::settings::SETTINGS;
use crate::sys::{self, ibv_sge};
use crate::wire::{Header, MAX_PAYLOAD, Opcode, Reader, Writer};

#[derive(Clone, Copy, Default)]
struct Request {
    wr_id: u64,
    /// Its first packet's, but for the payload's size.
    header: Header,
    is_signalled: bool,
    is_inline: bool,
    /// It needs no packet, since it would only move payload.
    is_skipped: bool,
}

impl Request {
    fn awaits_response(&self) -> bool {
        !self.is_skipped && (self.header.wants_ack || self.header.opcode == Opcode::Read)
    }
}

pub struct Requester {
    pair: PairId,
    profile: &'static Profile,
    protection: Protection,
    signals_all: bool,
    queue: WorkQueue<Request>,
    /// The requests before this one are wholly on the wire.
    sent: usize,
    /// How much of the next one is.
    sent_bytes: u32,
    /// The requests before this one have ended.
    completed: usize,
    max_inline: usize,
    /// `max_inline` bytes for each slot.
    inline_data: Box<[u8]>,
    /// For each slot, with checks: its data as it was when it was posted.
    posted_data: Box<[Vec<u8>]>,
    reads_in_flight: u8,
    pub max_reads: u8,
    pub payload: Payload,
}

impl Requester {
    pub fn new(pair: PairId, protection: Protection, wanted: &sys::ibv_qp_init_attr) -> Self {
        let queue = WorkQueue::new("send", wanted.cap.max_send_wr, wanted.cap.max_send_sge);
        let max_inline = wanted.cap.max_inline_data as usize;
        Self {
            pair,
            profile: SETTINGS.profile,
            protection,
            signals_all: wanted.sq_sig_all != 0,
            sent: 0,
            sent_bytes: 0,
            completed: 0,
            max_inline,
            inline_data: vec![0; queue.slot_count() * max_inline].into(),
            posted_data: vec![Vec::new(); queue.slot_count()].into(),
            queue,
            reads_in_flight: 0,
            max_reads: 0,
            payload: Payload::Moved,
        }
    }

    /// Without checks: sends and completes a request in one step, if it need wait for nothing.
    #[inline]
    pub fn post_directly(
        &mut self,
        wr: &sys::ibv_send_wr,
        segments: &[ibv_sge],
        wire: &mut Writer,
        completions: &mut Completions,
    ) -> bool {
        if !self.is_idle() {
            return false;
        }
        let header = self.header(wr, segments);
        if !self.payload.skips(&header) {
            let moved = self.payload.moved_bytes(&header);
            if header.opcode == Opcode::Read || moved as usize > MAX_PAYLOAD {
                return false;
            }
            let Some(payload) = wire.push(Header { payload: moved as u16, ..header }) else {
                return false;
            };
            // SAFETY: the program has lent the card these bytes.
            unsafe { memory::gather(segments, 0, payload) };
        }
        self.queue.take_slot();
        if self.is_signalled(wr) {
            completions.push(self.completion(wr.wr_id, header, sys::IBV_WC_SUCCESS));
        }
        (self.sent, self.completed) = (self.queue.posted, self.queue.posted);
        true
    }

    #[inline]
    fn is_signalled(&self, wr: &sys::ibv_send_wr) -> bool {
        self.signals_all || wr.send_flags & sys::IBV_SEND_SIGNALED != 0
    }

    #[inline(never)]
    pub fn post(&mut self, wr: &sys::ibv_send_wr, segments: &[ibv_sge]) {
        let header = self.header(wr, segments);
        let request = Request {
            wr_id: wr.wr_id,
            header,
            is_signalled: self.is_signalled(wr),
            is_inline: wr.send_flags & sys::IBV_SEND_INLINE != 0 && header.opcode != Opcode::Read,
            is_skipped: self.payload.skips(&header),
        };
        let (slot, length) = (self.queue.slot_of(self.queue.posted), header.length as usize);
        if request.is_inline {
            if length > self.max_inline {
                breach!("{length} bytes are inline, but the queue takes {}", self.max_inline);
            }
            let copy = &mut self.inline_data[slot * self.max_inline..][..length];
            // SAFETY: the program vouches for inline data during the call.
            unsafe { memory::gather(segments, 0, copy) };
            let copy = ibv_sge { addr: copy.as_ptr() as u64, length: header.length, lkey: 0 };
            self.queue.push(request, &[copy]);
        } else {
            self.queue.push(request, segments);
            if self.protection.checks {
                self.posted_data[slot] = self.checked_data(&request, segments);
            }
        }
    }

    #[inline(always)]
    fn header(&self, wr: &sys::ibv_send_wr, segments: &[ibv_sge]) -> Header {
        let length = memory::total_length(segments);
        // SAFETY: these are plain numbers, and only those that the opcode defines are used.
        let (remote, invalidate) = unsafe { (wr.wr.rdma, wr.__bindgen_anon_1.invalidate_rkey) };
        let (opcode, key) = match wr.opcode {
            sys::IBV_WR_SEND | sys::IBV_WR_SEND_WITH_INV if length > MAX_PAYLOAD => {
                breach!("a SEND has {length} bytes, but the stand-in takes {MAX_PAYLOAD}")
            }
            sys::IBV_WR_SEND => (Opcode::Send, 0),
            sys::IBV_WR_SEND_WITH_INV if self.profile.invalidation != Invalidation::Missing => {
                (Opcode::SendWithInvalidate, invalidate)
            }
            sys::IBV_WR_RDMA_WRITE => (Opcode::Write, remote.rkey),
            sys::IBV_WR_RDMA_READ if self.max_reads == 0 => {
                breach!("an RDMA READ was posted on a connection whose initiator depth is 0")
            }
            sys::IBV_WR_RDMA_READ if segments.len() > self.profile.max_sge_rd as usize => {
                breach!("an RDMA READ has {} segments, more than max_sge_rd", segments.len())
            }
            sys::IBV_WR_RDMA_READ => (Opcode::Read, remote.rkey),
            other => breach!("this card cannot post opcode {other}"),
        };
        let (address, wants_ack) = (remote.remote_addr, self.protection.checks);
        Header { opcode, wants_ack, payload: 0, key, address, length: length as u32, offset: 0 }
    }

    #[inline]
    fn pin(&self, request: &Request, segments: &[ibv_sge]) -> memory::Pinned {
        let (what, access) = match request.header.opcode {
            Opcode::Read => ("an RDMA READ", self.profile.read_sink_access),
            Opcode::Write => ("an RDMA WRITE", 0),
            _ => ("a SEND", 0),
        };
        self.protection.local(what, if request.is_inline { &[] } else { segments }, access)
    }

    /// Checks a request's keys, and copies the data that it sends.
    fn checked_data(&self, request: &Request, segments: &[ibv_sge]) -> Vec<u8> {
        let _pinned = self.pin(request, segments);
        let sends_data = request.header.opcode != Opcode::Read;
        let mut data = vec![0; if sends_data { request.header.length as usize } else { 0 }];
        // SAFETY: the program has lent the card these bytes.
        unsafe { memory::gather(segments, 0, &mut data) };
        data
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.sent != self.queue.posted
    }

    pub fn is_idle(&self) -> bool {
        self.completed == self.queue.posted
    }

    /// Puts as many requests on the wire as it, and the limit on RDMA READs, allow.
    #[inline]
    pub fn transmit(&mut self, wire: &mut Writer, completions: &mut Completions) {
        while self.has_unsent() && self.transmit_next(wire) {
            self.sent += 1;
        }
        self.complete_unanswered(completions);
    }

    /// False if some of the request is left to send.
    #[inline]
    fn transmit_next(&mut self, wire: &mut Writer) -> bool {
        let (request, segments) = self.queue.get(self.sent);
        let mut header = request.header;
        if request.is_skipped {
            return true;
        }
        if header.opcode == Opcode::Read {
            let is_sent = self.reads_in_flight < self.max_reads && wire.push(header).is_some();
            self.reads_in_flight += u8::from(is_sent);
            return is_sent;
        }
        let (_pinned, moved) = (self.pin(request, segments), self.payload.moved_bytes(&header));
        loop {
            header.offset = self.sent_bytes;
            header.payload = (moved - header.offset).min(MAX_PAYLOAD as u32) as u16;
            let Some(payload) = wire.push(header) else { return false };
            // SAFETY: the program has lent the card these bytes.
            unsafe { memory::gather(segments, header.offset as usize, payload) };
            self.sent_bytes += u32::from(header.payload);
            if self.sent_bytes == moved {
                self.sent_bytes = 0;
                return true;
            }
        }
    }

    /// Takes the peer's responses. False if it has refused a request.
    pub fn take_responses(&mut self, wire: &mut Reader, completions: &mut Completions) -> bool {
        while let Some((header, payload)) = wire.peek() {
            if header.opcode == Opcode::Nak {
                self.fail_oldest(header.key, completions);
                return false;
            }
            if header.opcode == Opcode::ReadResponse {
                let (request, segments) = self.queue.get(self.completed);
                let _pinned = self.pin(request, segments);
                // SAFETY: the program has lent the card these bytes.
                unsafe { memory::scatter(segments, header.offset as usize, payload) };
                self.reads_in_flight -= u8::from(header.ends_message());
            }
            if header.ends_message() {
                self.succeed(completions);
                self.complete_unanswered(completions);
            }
            wire.pop(header);
        }
        true
    }

    /// Completes the oldest requests, for as long as they are sent and await no response.
    #[inline]
    fn complete_unanswered(&mut self, completions: &mut Completions) {
        while self.completed != self.sent && !self.queue.get(self.completed).0.awaits_response() {
            self.succeed(completions);
        }
    }

    #[inline]
    fn succeed(&mut self, completions: &mut Completions) {
        let (request, _) = self.queue.get(self.completed);
        if self.protection.checks && !request.is_inline {
            self.check_unchanged();
        }
        if request.is_signalled {
            completions.push(self.completion(request.wr_id, request.header, sys::IBV_WC_SUCCESS));
        }
        self.completed += 1;
    }

    /// A real card may read a request's data at any time until it completes, and more than once.
    #[inline(never)]
    fn check_unchanged(&self) {
        let (request, segments) = self.queue.get(self.completed);
        let posted = &self.posted_data[self.queue.slot_of(self.completed)];
        if self.checked_data(request, segments) != *posted {
            breach!("the data of request {:#x} was changed before it completed", request.wr_id);
        }
    }

    /// Ends the oldest request, if there is one. A failure is reported even if it is unsignalled.
    pub fn fail_oldest(&mut self, status: sys::ibv_wc_status, completions: &mut Completions) {
        if !self.is_idle() {
            let (request, _) = self.queue.get(self.completed);
            completions.push(self.completion(request.wr_id, request.header, status));
            self.completed += 1;
        }
    }

    /// The completion of the oldest request.
    #[inline]
    fn completion(&self, wr_id: u64, header: Header, status: sys::ibv_wc_status) -> Completion {
        let opcode = match header.opcode {
            Opcode::Read => sys::IBV_WC_RDMA_READ,
            Opcode::Write => sys::IBV_WC_RDMA_WRITE,
            _ => sys::IBV_WC_SEND,
        };
        let (pair, length, frees) = (self.pair, header.length, Frees::Sends(self.completed + 1));
        Completion { wr_id, pair, status, opcode, length, invalidated_key: None, frees }
    }

    #[inline]
    pub fn free_slots(&mut self, count: usize) {
        self.queue.freed = count;
    }
}
