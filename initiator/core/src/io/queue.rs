//! One I/O queue: its connection, and what the engine knows about it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use farblock_fabric::host::{Connection, HostEvent, QueueSpec};
use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose, Timestamp};
use farblock_nvme::{Command, Nsid, Qid};
use zerocopy::IntoBytes;

use crate::auth::Handshake;
use crate::session::{CacheWrites, ClaimState, Preference, Route};
use crate::types::{CONNECT_TIMEOUT, ConnectParams, PathCounters};

/// How long a queue is avoided for a namespace after a path error.
const AVOID_TIME: Duration = Duration::from_millis(500);

/// What a command in flight is for. The connection keeps it as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token {
    /// The request with this index.
    Request(usize),
    /// One command of the request with this index, which is a fused pair.
    Fused(usize, Half),
    BatchFlush(usize),
    ClaimCheck(Nsid),
    Connect,
    Authentication,
    /// Its completion does not matter.
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Half {
    Compare,
    Write,
}

impl From<Token> for u64 {
    #[inline]
    fn from(token: Token) -> Self {
        let (tag, value): (u64, usize) = match token {
            Token::Request(index) => (0, index),
            Token::Fused(index, Half::Compare) => (1, index),
            Token::Fused(index, Half::Write) => (2, index),
            Token::BatchFlush(index) => (3, index),
            Token::ClaimCheck(nsid) => (4, nsid.0 as usize),
            Token::Connect => (5, 0),
            Token::Authentication => (6, 0),
            Token::Ignored => (7, 0),
        };
        tag << 32 | value as u64
    }
}

impl From<u64> for Token {
    #[inline]
    fn from(number: u64) -> Self {
        let value = number as u32;
        match number >> 32 {
            0 => Self::Request(value as usize),
            1 => Self::Fused(value as usize, Half::Compare),
            2 => Self::Fused(value as usize, Half::Write),
            3 => Self::BatchFlush(value as usize),
            4 => Self::ClaimCheck(Nsid(value)),
            5 => Self::Connect,
            6 => Self::Authentication,
            _ => Self::Ignored,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QueueState {
    /// The transport is coming up.
    Opening,
    /// The Connect command is under way, or the authentication that follows it.
    Connecting,
    Live,
    Closing,
}

#[derive(derive_more::Display)]
#[display("queue {} of controller {}", self.qid(), route.association.lease.cntlid)]
pub(super) struct IoQueue {
    pub connection: Connection,
    pub route: Route,
    pub spec: QueueSpec,
    pub state: QueueState,
    opened_at: Timestamp,
    /// How the target broke the protocol, if that is why the queue has failed.
    pub protocol_error: Option<String>,
    /// The authentication that is under way, and its deadline.
    pub handshake: Option<(Box<Handshake>, Timestamp)>,
    /// When the last authentication ended.
    pub authenticated_at: Option<Timestamp>,
    /// Its association's count of reauthentications, when it last authenticated.
    pub reauthentications: u64,
    /// What it has carried since it last reported to its path.
    pub counters: PathCounters,
    pub batches: Vec<FlushBatch>,
    /// For each namespace, the cache that its last volatile write went to.
    pub unflushed: BTreeMap<Nsid, Arc<CacheWrites>>,
    /// One for each namespace that is claimed.
    pub claim_checks: BTreeMap<Nsid, ClaimCheck>,
    /// The namespaces that have had a path error here, and until when that counts.
    avoided: Vec<(Nsid, Timestamp)>,
}

/// The writes to one namespace that have succeeded on one queue, and wait for a Flush.
pub(super) struct FlushBatch {
    pub nsid: Nsid,
    /// The requests that the Flush in flight covers.
    pub covered: Vec<usize>,
    /// The requests that wait for the next Flush.
    pub waiting: Vec<usize>,
}

/// How far one queue has got with checking one claim.
pub(super) struct ClaimCheck {
    pub claim: Arc<ClaimState>,
    /// The claim's count of reservation notices, when the check last started.
    pub notices: Option<u64>,
    /// The commands that have yet to be sent, the last one first.
    pub unsent: Vec<CheckCommand>,
    pub in_flight: Option<CheckCommand>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CheckCommand {
    Hold,
    Report,
    /// A second Reservation Report, if the registrants did not fit in one page.
    LongReport,
}

impl ClaimCheck {
    pub fn is_unfinished(&self) -> bool {
        (self.in_flight.is_some() || !self.unsent.is_empty()) && self.claim.loss().is_none()
    }

    pub fn restart(&mut self, has_hold: bool) {
        self.unsent = vec![CheckCommand::Report];
        self.unsent.extend(has_hold.then_some(CheckCommand::Hold));
    }
}

impl IoQueue {
    pub fn new(connection: Connection, route: Route, spec: QueueSpec, now: Timestamp) -> Self {
        Self {
            connection,
            spec,
            state: QueueState::Opening,
            opened_at: now,
            protocol_error: None,
            handshake: None,
            authenticated_at: None,
            reauthentications: route.association.reauthentications.load(Acquire),
            counters: PathCounters::default(),
            batches: Vec::new(),
            unflushed: BTreeMap::new(),
            claim_checks: BTreeMap::new(),
            avoided: Vec::new(),
            route,
        }
    }

    pub fn qid(&self) -> Qid {
        Qid(self.spec.queue_id)
    }

    #[inline(never)]
    pub fn submit(
        &mut self,
        io: &mut impl Io,
        token: Token,
        sqe: Command,
        buffer: Option<Buf>,
        deadline: Timestamp,
    ) {
        self.connection.submit(io, token.into(), sqe, buffer, deadline);
    }

    /// Has the write with this index wait for the namespace's next Flush.
    #[inline(never)]
    pub fn await_flush(&mut self, nsid: Nsid, index: usize) {
        match self.batches.iter_mut().find(|batch| batch.nsid == nsid) {
            Some(batch) => batch.waiting.push(index),
            None => self.batches.push(FlushBatch { nsid, covered: vec![], waiting: vec![index] }),
        }
    }

    /// Sends the Connect command, once the transport is up and there is memory for its data.
    pub fn send_connect(&mut self, io: &mut impl Io, params: &ConnectParams) {
        if self.is_ready_for_connect() {
            let (sqe, data) = params.connect(&self.spec, self.route.association.lease.cntlid);
            if let Some(mut buffer) = io.allocate(Purpose::Capsule, size_of_val(&data)) {
                buffer.copy_from_slice(data.as_bytes());
                self.submit(io, Token::Connect, sqe, Some(buffer), Timestamp::NEVER);
                self.state = QueueState::Connecting;
            }
        }
    }

    /// Whether nothing but a lack of memory can keep the queue from sending its Connect.
    #[inline]
    pub fn is_ready_for_connect(&self) -> bool {
        self.state == QueueState::Opening && self.connection.has_room()
    }

    /// False for a live RDMA queue, which needs only its events.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.connection.needs_polling()
            || self.state != QueueState::Live
            || self.handshake.is_some()
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.state, QueueState::Opening | QueueState::Connecting)
    }

    /// Whether the engine can send one of its own commands now.
    pub fn can_send(&self) -> bool {
        self.state == QueueState::Live && self.handshake.is_none() && self.connection.has_room()
    }

    pub fn has_timed_out(&self, now: Timestamp) -> bool {
        now > match &self.handshake {
            Some((_, deadline)) => self.connection.deadline().min(*deadline),
            None if self.is_connecting() => self.opened_at + CONNECT_TIMEOUT,
            None => self.connection.deadline(),
        }
    }

    /// How well the queue serves a namespace, if it may carry that namespace's I/O now.
    #[inline]
    pub fn preference(&self, nsid: Nsid, now: Timestamp) -> Option<Preference> {
        self.reaches(nsid, now).filter(|_| !self.is_checking_claim(nsid))
    }

    /// The same, whether or not a claim has been checked.
    #[inline]
    pub fn reaches(&self, nsid: Nsid, now: Timestamp) -> Option<Preference> {
        let is_avoided = self.avoided.iter().any(|&(id, until)| id == nsid && now < until);
        self.route.serves.get(&nsid).copied().filter(|_| !is_avoided)
    }

    #[inline]
    pub fn is_checking_claim(&self, nsid: Nsid) -> bool {
        !self.claim_checks.is_empty()
            && self.claim_checks.get(&nsid).is_some_and(ClaimCheck::is_unfinished)
    }

    /// Keeps a namespace's I/O off this queue for a while. Its claim is then checked again.
    pub fn avoid_for_namespace(&mut self, nsid: Nsid, now: Timestamp) {
        self.avoided.retain(|&(id, until)| id != nsid && now < until);
        self.avoided.push((nsid, now + AVOID_TIME));
        if let Some(check) = self.claim_checks.get_mut(&nsid) {
            check.restart(self.route.association.has_extensions);
        }
    }

    /// The indices of the requests that wait for the target to answer on this queue.
    pub fn requests(&self) -> impl Iterator<Item = usize> {
        let sent = self.connection.tokens().filter_map(|token| match token.into() {
            Token::Request(index) | Token::Fused(index, _) => Some(index),
            _ => None,
        });
        sent.chain(self.batches.iter().flat_map(|it| it.covered.iter().chain(&it.waiting)).copied())
    }

    pub fn report_counters(&mut self) {
        if self.counters != PathCounters::default() {
            self.route.counters.lock().unwrap().add(mem::take(&mut self.counters));
        }
    }

    pub fn close(&mut self, io: &mut impl Io, events: &mut VecDeque<HostEvent>) {
        self.state = QueueState::Closing;
        self.handshake = None;
        self.connection.close(io, events);
    }
}

impl Drop for IoQueue {
    fn drop(&mut self) {
        self.report_counters();
        self.route.association.free_qids.lock().unwrap().push_back(self.qid());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_token_reads_back(value: u32) {
            let index = value as usize;
            for token in [
                Token::Request(index),
                Token::Fused(index, Half::Compare),
                Token::Fused(index, Half::Write),
                Token::BatchFlush(index),
                Token::ClaimCheck(Nsid(value)),
                Token::Connect,
                Token::Authentication,
                Token::Ignored,
            ] {
                prop_assert_eq!(Token::from(u64::from(token)), token);
            }
        }
    }
}
