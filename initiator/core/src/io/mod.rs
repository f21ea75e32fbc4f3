//! The data path. Each thread that does I/O owns one [`Engine`], which takes no lock and allocates
//! nothing for a read or write that goes well.
//!
//! An operation becomes a `Request`, which stays in one table and is known by its index there. It
//! is `pending` until an I/O queue has room for it, and is split then if it exceeds that path's
//! limits. After a failure it is `held` until it can be sent again, or its deadline passes.
//!
//! | File | Has |
//! |---|---|
//! | `operation`, `copy` | What can be asked, and whether a namespace can take it |
//! | `request`, `table` | Keeping and splitting requests, and building SQEs |
//! | `queue`, `multipath` | One I/O queue, and the choice among them |
//! | `user_memory` | Reading and writing the application's own memory |
//! | `connect` | A queue's Connect and authentication |
//! | `flush` | When a write that has succeeded is complete |
//! | `fused` | Compare and Write |
//! | `claim_check` | Whether a queue may carry the I/O of a claimed namespace |
//! | `recovery` | Retries, failover, deadlines and cancellation |

mod claim_check;
mod connect;
mod copy;
mod flush;
mod fused;
mod multipath;
mod operation;
mod queue;
mod recovery;
mod request;
mod table;
mod user_memory;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use farblock_fabric::host::{Answer, HostEvent};
use farblock_fabric::io::{Event, Io, MESSAGE_BATCH};
use farblock_fabric::{Account, Buf, Purpose, ReadBuffer, RegionCache, Timestamp};
use farblock_nvme::{Completion, Nsid};
use slab::Slab;

use self::multipath::{Choice, IoQueues, Requirements};
pub(crate) use self::operation::{BlockIo, IoKind};
pub use self::operation::{Buffer, Completed, Operation};
use self::queue::Token;
use self::request::{Parent, Request};
use self::table::RequestTable;
pub(crate) use self::user_memory::{MAX_PIECES, unreachable_dma_buf};
use crate::fencing::JournalWriter;
use crate::session::{Claims, Session, Snapshot};
use crate::types::thread::{lock, read_buffer};
use crate::types::{COMMAND_TIMEOUT, Error, Memory, Result, WriteCache};

pub(crate) const MAX_OPERATIONS: usize = 4096;

/// How often deadlines are checked while anything is under way.
const TICK: Duration = Duration::from_millis(50);

/// A [`Completed`] that waits to be taken. An error is boxed, since it is large and rare.
struct Outcome {
    token: u64,
    result: std::result::Result<u64, Box<Error>>,
    buffer: Option<Buf>,
    /// The next of `returned_memory` is its own.
    has_memory: bool,
}

/// One thread's I/O to a subsystem, with an I/O queue on each path.
pub struct Engine<I: Io> {
    pub(crate) io: I,
    session: Arc<Session>,
    /// This engine's key in the session's list of wakers.
    waker_key: usize,
    /// The session's version when `snapshot` and `claims` were taken from it.
    version: u64,
    snapshot: Arc<Snapshot>,
    claims: Claims,
    has_claim_checks: bool,
    /// Which writes wait for a Flush before they complete. With `None`, none does.
    confirms: Option<WriteCache>,
    queues: IoQueues,
    journal: JournalWriter,
    requests: RequestTable,
    parents: Slab<Parent>,
    /// How many operations are under way.
    operations: usize,
    /// The requests that wait for room on a queue, in order.
    pending: VecDeque<usize>,
    /// The requests that wait for a path, a fence or a retry.
    held: Vec<usize>,
    completed: VecDeque<Outcome>,
    returned_memory: VecDeque<Vec<Memory>>,
    pub(crate) regions: RegionCache,
    /// The buffers through which unregistered memory is passing.
    bounced: Rc<Account>,
    /// Some operation may have an `abort_at`.
    has_aborts: bool,
    /// The tokens and results of a front end's own entries on the ring.
    pub(crate) foreign: VecDeque<(u32, i32)>,
    /// The waker has been used since the last wait.
    is_woken: bool,
    now: Timestamp,
    next_tick: Timestamp,
    command_timeout: Duration,
    read_buffer: Rc<RefCell<ReadBuffer>>,
    events: VecDeque<HostEvent>,
}

impl<I: Io> Engine<I> {
    /// An engine for the calling thread. It connects to each path as it is polled.
    pub fn new(io: I, session: Arc<Session>) -> Self {
        let options = &session.params.options;
        let command_timeout = options.deadline.map_or(COMMAND_TIMEOUT, |deadline| {
            deadline.max(options.keep_alive).min(COMMAND_TIMEOUT)
        });
        let waker_key = session.io_wakers.lock().unwrap().insert(io.waker());
        let mut engine = Self {
            now: io.now(),
            io,
            waker_key,
            version: 0,
            snapshot: session.snapshot(),
            claims: Claims::default(),
            has_claim_checks: false,
            confirms: None,
            queues: IoQueues::for_paths(session.addresses.len()),
            journal: JournalWriter::default(),
            requests: RequestTable::default(),
            parents: Slab::new(),
            operations: 0,
            pending: VecDeque::new(),
            held: Vec::new(),
            completed: VecDeque::new(),
            returned_memory: VecDeque::new(),
            regions: RegionCache::new(session.regions.clone()),
            bounced: Account::new(&[]),
            has_aborts: false,
            foreign: VecDeque::new(),
            is_woken: false,
            next_tick: Timestamp::default(),
            command_timeout,
            read_buffer: read_buffer(),
            events: VecDeque::new(),
            session,
        };
        engine.poll(Timestamp::default());
        engine
    }

    /// Makes writes complete as [`Options::write_cache`](crate::Options::write_cache) says.
    pub fn confirm_writes(&mut self) {
        self.confirms = Some(self.session.params.options.write_cache);
    }

    /// A buffer for an operation, unless the pool is used up.
    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        self.io.allocate(Purpose::Transfer, bytes).map(Buffer)
    }

    /// Queues an operation. It ends in one completion with this `token`, even if it is invalid.
    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        self.start_with_memory(Nsid(nsid), operation.into_parts(), token);
    }

    /// Checks an operation, and makes a request of it.
    #[inline(always)]
    pub(crate) fn start(&mut self, nsid: Nsid, mut operation: BlockIo, token: u64) {
        match self.check(nsid, &mut operation) {
            Ok(block_size) if !operation.is_empty() => {
                self.enqueue((nsid, block_size), operation, token);
            }
            checked => self.complete_unsent(operation.buffer, token, checked.map(|_| 0)),
        }
    }

    /// Gives the size of the namespace's blocks, unless the operation cannot start.
    #[inline(always)]
    fn check(&mut self, nsid: Nsid, operation: &mut BlockIo) -> Result<u32> {
        self.refresh();
        match self.snapshot.namespaces.get(&nsid) {
            _ if self.session.is_closed() => Err(self.session.closed_error()),
            _ if self.operations >= MAX_OPERATIONS => Err(Error::QueueFull),
            Some(namespace) => operation.check(&namespace.info).map(|()| namespace.info.block_size),
            None => Err(self.session.no_such_namespace(nsid)),
        }
    }

    /// Makes the request for an operation that has been checked, and gives its index.
    #[inline(always)]
    fn enqueue(
        &mut self,
        (nsid, block_size): (Nsid, u32),
        operation: BlockIo,
        token: u64,
    ) -> usize {
        let (index, request) = self.requests.open();
        request.fill(token, nsid, block_size, operation);
        match request.kind {
            IoKind::Flush => self.start_flush(index),
            IoKind::CompareAndWrite { .. } => request.prepare_fused(&mut self.parents),
            _ => {}
        }
        self.pending.push_back(index);
        self.operations += 1;
        self.next_tick = self.next_tick.min(self.now + TICK);
        index
    }

    /// Completes an operation that is invalid or empty.
    #[cold]
    pub(crate) fn complete_unsent(
        &mut self,
        buffer: Option<Buffer>,
        token: u64,
        result: Result<u64>,
    ) {
        self.report(token, (result, buffer.map(|buffer| buffer.0), Vec::new()));
    }

    /// Queues an operation's completion.
    pub(crate) fn report(
        &mut self,
        token: u64,
        (result, buffer, memory): (Result<u64>, Option<Buf>, Vec<Memory>),
    ) {
        let (result, has_memory) = (result.map_err(Box::new), !memory.is_empty());
        self.returned_memory.extend(has_memory.then_some(memory));
        self.completed.push_back(Outcome { token, result, buffer, has_memory });
    }

    /// Completes every operation with [`Error::Forked`], and touches nothing that a forked child
    /// shares with its parent.
    #[cold]
    pub(crate) fn fail_inherited(&mut self) {
        let (requests, mut parents) = (mem::take(&mut self.requests), mem::take(&mut self.parents));
        for request in requests.iter() {
            let memory = match request.parent.map(|key| parents.try_remove(key as usize)) {
                None => Vec::new(),
                Some(Some(parent)) => parent.memory,
                Some(None) => continue,
            };
            self.report(request.token, (Err(Error::Forked), None, memory));
        }
    }

    /// The next operation that has completed.
    #[inline(always)]
    pub fn completion(&mut self) -> Option<Completed> {
        let Outcome { token, result, buffer, has_memory } = self.completed.pop_front()?;
        let memory = if has_memory { self.returned_memory.pop_front() } else { None };
        Some(Completed {
            token,
            result: result.map_err(|error| *error),
            buffer: buffer.map(Buffer),
            memory: memory.unwrap_or_default(),
        })
    }

    /// Polls once. True if there is a completion, the waker was used, or `deadline` has passed.
    pub fn wait_once(&mut self, deadline: Timestamp) -> bool {
        self.poll(deadline);
        mem::take(&mut self.is_woken) || self.has_completions() || self.now >= deadline
    }

    fn has_completions(&self) -> bool {
        !self.completed.is_empty() || !self.foreign.is_empty()
    }

    /// Sends, waits until `deadline` at most if there is nothing else to do, and receives.
    pub(crate) fn poll(&mut self, deadline: Timestamp) {
        self.now = self.io.now();
        self.refresh();
        if self.confirms.is_some() {
            self.send_batch_flushes();
        }
        if self.has_claim_checks {
            self.send_claim_checks();
        }
        self.dispatch();
        let is_busy = self.poll_queues() || self.is_woken || self.has_completions();
        let deadline = if is_busy { Timestamp::default() } else { deadline.min(self.next_tick) };
        self.io.poll(deadline);
        if deadline > Timestamp::default() {
            self.now = self.now.max(self.io.waited_until());
        }
        // A tick must not take an answer that has arrived for late, so all of them come before one.
        let mut answers_left = if self.now >= self.next_tick { usize::MAX } else { MESSAGE_BATCH };
        while answers_left > 0
            && let Some(event) = &mut self.io.event()
        {
            match event {
                &mut Event::Connection(id, ref mut event) => {
                    if let Some(queue) = self.queues.all.get_mut(id as usize) {
                        let answer = queue.connection.answer(&mut self.io, event, &mut self.events);
                        if let Some(answer) = answer {
                            self.answered(id as usize, answer);
                            answers_left -= 1;
                        }
                        self.handle_events(id as usize);
                    }
                }
                Event::Woken => self.is_woken = true,
                Event::Freed => {}
            }
        }
        while let Some(cqe) = self.io.foreign_completion() {
            self.foreign.push_back((cqe.token() as u32, cqe.result()));
        }
        self.poll_queues();
        if self.now >= self.next_tick && answers_left > 0 {
            self.tick();
        }
        self.journal.end_poll(self.requests.is_empty());
    }

    /// Takes up what the admin thread has published since the last call.
    #[inline]
    fn refresh(&mut self) {
        if self.session.version() != self.version {
            self.take_snapshot();
        }
    }

    #[cold]
    fn take_snapshot(&mut self) {
        self.version = self.session.version();
        self.snapshot = self.session.snapshot();
        self.claims = self.session.claims();
        self.now = self.io.now();
        self.tick();
    }

    /// True if any queue has made progress, or would at once.
    #[inline]
    fn poll_queues(&mut self) -> bool {
        self.queues.all.iter().any(|(_, queue)| queue.needs_polling()) && self.poll_each_queue()
    }

    fn poll_each_queue(&mut self) -> bool {
        let mut is_busy = false;
        for slot in 0..self.queues.all.capacity() {
            if let Some(queue) = self.queues.all.get(slot) {
                is_busy |= queue.handshake.is_some() && self.poll_handshake(slot);
                let queue = &mut self.queues.all[slot];
                queue.send_connect(&mut self.io, &self.session.params);
                is_busy |= queue.connection.poll(
                    &mut self.io,
                    &mut self.read_buffer.borrow_mut(),
                    &mut self.events,
                );
                is_busy |= !self.events.is_empty();
                self.handle_events(slot);
            }
        }
        is_busy
    }

    /// Sends pending requests, in order, for as long as there is room.
    fn dispatch(&mut self) {
        let deadline = self.now + self.command_timeout;
        while let Some(&next) = self.pending.front() {
            let request = &self.requests[next];
            let (needs_fence, is_fused) = (request.kind.needs_fence(), request.fused.is_some());
            let is_barred = needs_fence && self.session.fencing.barrier.is_up();
            let choice = if is_barred || self.lost_claim(request).is_some() {
                Choice::NoPath
            } else {
                let policy = self.session.params.options.policy;
                self.queues.choose(self.requirements(request), policy, request.lost_on(), self.now)
            };
            match choice {
                // The rest of an operation that has failed is not worth sending.
                _ if self.failure_of(request).is_some() => self.complete(next, Ok(0)),
                Choice::NoPath => self.hold(next),
                Choice::Full => return,
                Choice::Queue(slot) if needs_fence && !self.record_write(next, slot) => {
                    self.hold(next);
                }
                Choice::Queue(slot) if is_fused => self.send_fused(next, slot),
                Choice::Queue(slot) => match self.send(next, slot, deadline) {
                    Some(sent) if sent == next => {}
                    Some(_) => continue,
                    None => return,
                },
            }
            self.pending.pop_front();
        }
    }

    /// Why a request's operation has failed already, if it has.
    #[inline]
    fn failure_of(&self, request: &Request) -> Option<&Error> {
        self.parents[request.parent? as usize].outcome.as_ref().err()
    }

    #[inline]
    fn requirements(&self, request: &Request) -> Requirements {
        Requirements {
            nsid: request.nsid,
            commands: if request.fused.is_some() { 2 } else { 1 },
            depth: self.session.params.options.depth,
            path: request.flush.as_ref().and_then(|flush| self.flush_path(flush, request.nsid)),
        }
    }

    /// Notes in the journal that the queue's controller is about to write. False if it may not yet.
    fn record_write(&mut self, index: usize, slot: usize) -> bool {
        let nsid = self.requests[index].nsid;
        let lease = &self.queues.all[slot].route.association.lease;
        let session = &self.session;
        self.journal.may_send(&session.fencing, lease, nsid, || session.namespace(nsid).ok())
    }

    /// Sends a request, or as much of its front as one command takes, and gives the index of what
    /// was sent. `None` if there is no memory for the command's data yet.
    #[inline(always)]
    fn send(&mut self, index: usize, slot: usize, deadline: Timestamp) -> Option<usize> {
        let (queue, request) = (&mut self.queues.all[slot], &mut self.requests[index]);
        if request.user.is_some() {
            return self.send_user_memory(index, slot, deadline);
        } else if let Some(sqe) = request.transfer_sqe()
            && request.split_point(&queue.route.association.limits).is_none()
        {
            request.sent_at = self.now;
            let (token, buffer) = (Token::Request(index).into(), request.buffer.take());
            queue.connection.submit(&mut self.io, token, sqe, buffer, deadline);
            return Some(index);
        }
        self.split_and_send(index, slot, deadline)
    }

    /// The same for a request that may need a list, or may not fit one command.
    #[inline(never)]
    fn split_and_send(
        &mut self,
        mut index: usize,
        slot: usize,
        deadline: Timestamp,
    ) -> Option<usize> {
        let (queue, mut request) = (&mut self.queues.all[slot], &mut self.requests[index]);
        let mut list = None;
        if request.kind.has_list() {
            list = Some(self.io.allocate(Purpose::Capsule, request.with_list(<[u8]>::len))?);
        }
        if let Some(length) = request.split_point(&queue.route.association.limits) {
            let front = request.split_off(length, &mut self.parents);
            index = self.requests.insert(front);
            request = &mut self.requests[index];
        }
        if let Some(list) = &mut list {
            request.with_list(|bytes| list.copy_from_slice(bytes));
        }
        request.sent_at = self.now;
        let sqe = request.sqe();
        let buffer = list.or_else(|| request.buffer.take());
        queue.submit(&mut self.io, Token::Request(index), sqe, buffer, deadline);
        Some(index)
    }

    /// Handles what a queue's connection has left in `events`.
    #[inline]
    fn handle_events(&mut self, slot: usize) {
        if !self.events.is_empty() {
            self.handle_each_event(slot);
        }
    }

    fn handle_each_event(&mut self, slot: usize) {
        while let Some(event) = self.events.pop_front() {
            match event {
                HostEvent::Ready => {}
                HostEvent::Completed(token, cqe, buffer) => {
                    self.command_completed(slot, token.into(), cqe, buffer);
                }
                HostEvent::Abandoned(token, buffer) => match token.into() {
                    Token::Request(index) => {
                        self.return_buffer(index, buffer, false);
                        self.request_abandoned(index, slot);
                    }
                    Token::Fused(index, half) => {
                        self.half_returned(index, half, slot, None, buffer)
                    }
                    _ => {}
                },
                HostEvent::Failed(error) => self.connection_failed(slot, &error),
                HostEvent::Closed => {
                    self.abandon_batches(slot);
                    self.queues.all.remove(slot);
                    self.next_tick = self.now;
                }
            }
        }
    }

    #[inline(always)]
    fn answered(&mut self, slot: usize, answer: Answer) {
        let (status, result) = (answer.completion().status(), answer.completion().result.get());
        match Token::from(answer.token) {
            Token::Request(index) if status.is_success() => {
                self.return_buffer(index, answer.buffer, true);
                self.requests[index].count(&mut self.queues.all[slot].counters, self.now);
                self.request_succeeded(index, slot, result);
            }
            _ => self.events.push_back(answer.into()),
        }
    }

    fn command_completed(
        &mut self,
        slot: usize,
        token: Token,
        cqe: Completion,
        buffer: Option<Buf>,
    ) {
        let status = cqe.status();
        match token {
            Token::Request(index) => {
                self.return_buffer(index, buffer, status.is_success());
                let counters = &mut self.queues.all[slot].counters;
                if status.is_success() {
                    self.requests[index].count(counters, self.now);
                    self.request_succeeded(index, slot, cqe.result.get());
                } else {
                    counters.errors += 1;
                    self.note_failed_flush(index, status);
                    self.request_failed(index, slot, status, request::did_nothing(status));
                }
            }
            Token::Fused(index, half) => self.half_returned(index, half, slot, Some(cqe), buffer),
            Token::BatchFlush(batch) => self.batch_flushed(slot, batch, status),
            Token::ClaimCheck(nsid) => self.claim_checked(slot, nsid, status, buffer),
            Token::Connect => self.connect_completed(slot, cqe),
            Token::Authentication => {
                if let Some((handshake, _)) = &mut self.queues.all[slot].handshake {
                    handshake.complete(status, buffer);
                }
            }
            Token::Ignored => {}
        }
    }

    /// Gives a request its buffer back from the connection. A list that the engine made is dropped.
    #[inline(always)]
    fn return_buffer(&mut self, index: usize, buffer: Option<Buf>, has_succeeded: bool) {
        let request = &mut self.requests[index];
        if request.user.is_some() {
            user_memory::take_data(request, buffer.filter(|_| has_succeeded));
        } else if !request.kind.has_list() {
            request.buffer = buffer;
        }
    }

    /// Completes a request, and with the last request its operation.
    fn complete(&mut self, index: usize, outcome: Result<u64>) {
        let mut request = self.requests.remove(index);
        if let Some(lease) = request.recovery.as_ref().and_then(|it| it.in_doubt.as_ref()) {
            self.session.fencing.orphan(lease, self.now);
        }
        let ending = match request.parent.map(|key| key as usize) {
            None => (outcome, request.buffer, Vec::new()),
            Some(key) if self.parents[key].child_completed(&mut request, outcome) => {
                self.parents.remove(key).finish(request.buffer)
            }
            Some(_) => return,
        };
        self.operations -= 1;
        self.report(request.token, ending);
    }

    /// Completes a request that has succeeded.
    #[inline(never)]
    fn succeed(&mut self, index: usize, result: u64) {
        let request = &mut self.requests[index];
        if !request.is_plain() {
            return self.complete(index, Ok(result));
        }
        let (token, buffer) = (request.token, request.buffer.take());
        self.requests.close(index);
        self.operations -= 1;
        self.completed.push_back(Outcome { token, result: Ok(result), buffer, has_memory: false });
    }
}

impl<I: Io> Drop for Engine<I> {
    fn drop(&mut self) {
        lock(&self.session.io_wakers).remove(self.waker_key);
        let now = self.io.now();
        let is_writing = self.requests.iter().any(|request| request.kind.needs_fence());
        for lease in self.requests.iter().filter_map(|it| it.recovery.as_ref()?.in_doubt.as_ref()) {
            self.session.fencing.orphan(lease, now);
        }
        for (_, queue) in &mut self.queues.all {
            if is_writing && queue.connection.in_flight() > 0 && !queue.is_connecting() {
                let association = &queue.route.association;
                let reason = "a queue was dropped with writes in flight";
                self.session.fencing.orphan(&association.lease, now);
                self.session.mark_lost(association, reason.into(), now);
            }
            queue.close(&mut self.io, &mut self.events);
        }
        // A second panic would end the process. Dropping a reactor stops its queue pairs too.
        if !thread::panicking() {
            self.io.poll(Timestamp::default());
            self.wait_for_user_memory();
        }
    }
}
