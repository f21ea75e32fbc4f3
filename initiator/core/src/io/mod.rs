//! The data path. Each thread that does I/O owns one [`Engine`], which takes no lock and allocates
//! nothing for a read or write that goes well.
//!
//! An operation becomes a `Request` with one `ChildIo`. The child is `pending` until an I/O queue
//! has room for it, and is split then if it exceeds that path's limits. After a failure it is
//! `held` until it can be sent again, or its deadline passes.
//!
//! | File | Has |
//! |---|---|
//! | `operation`, `copy` | What can be asked, and whether a namespace can take it |
//! | `request` | Splitting, and building SQEs |
//! | `queue`, `multipath` | One I/O queue, and the choice among them |
//! | `connect` | A queue's Connect and authentication |
//! | `flush` | When a write that has succeeded is complete |
//! | `fused` | Compare and Write |
//! | `claim_check` | Whether a queue may carry the I/O of a claimed namespace |
//! | `recovery` | Retries, failover and deadlines |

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

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::host::HostEvent;
use farblock_fabric::io::{Event, Io};
use farblock_fabric::{Buf, Purpose, ReadBuffer, Timestamp};
use farblock_nvme::{Completion, Nsid};
use slab::Slab;

use self::multipath::{Choice, IoQueues, Requirements};
pub(crate) use self::operation::{BlockIo, IoKind};
pub use self::operation::{Buffer, Completed, Operation};
use self::queue::Token;
use self::request::{ChildIo, Request};
use crate::fencing::JournalWriter;
use crate::session::{Claims, Session, Snapshot};
use crate::types::{COMMAND_TIMEOUT, Error, Result, WriteCache};

pub(crate) const MAX_REQUESTS: usize = 4096;

/// How often deadlines are checked while anything is under way.
const TICK: Duration = Duration::from_millis(50);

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
    requests: Slab<Request>,
    children: Slab<ChildIo>,
    /// The children that wait for room on a queue, in order.
    pending: VecDeque<usize>,
    /// The children that wait for a path, a fence or a retry.
    held: Vec<usize>,
    completed: VecDeque<Completed>,
    /// The tokens and results of a front end's own entries on the ring.
    pub(crate) foreign: VecDeque<(u32, i32)>,
    /// The waker has been used since the last wait.
    is_woken: bool,
    now: Timestamp,
    next_tick: Timestamp,
    command_timeout: Duration,
    read_buffer: ReadBuffer,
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
            queues: IoQueues::default(),
            journal: JournalWriter::default(),
            requests: Slab::new(),
            children: Slab::new(),
            pending: VecDeque::new(),
            held: Vec::new(),
            completed: VecDeque::new(),
            foreign: VecDeque::new(),
            is_woken: false,
            next_tick: Timestamp::default(),
            command_timeout,
            read_buffer: ReadBuffer::default(),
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
        self.start(Nsid(nsid), operation.into(), token);
    }

    /// Checks an operation, and makes a request of it.
    pub(crate) fn start(&mut self, nsid: Nsid, mut operation: BlockIo, token: u64) {
        self.refresh();
        let checked = match self.snapshot.namespaces.get(&nsid) {
            _ if self.session.is_closed() => Err(Error::Closed),
            _ if self.requests.len() >= MAX_REQUESTS => Err(Error::QueueFull),
            Some(namespace) => operation.check(&namespace.info).map(|()| namespace.info.block_size),
            None => Err(self.session.no_such_namespace(nsid)),
        };
        match checked {
            Ok(block_size) if !operation.is_empty() => {
                let is_flush = matches!(operation.kind, IoKind::Flush);
                let key = self.requests.vacant_key();
                let (request, child) = Request::new(key, token, nsid, block_size, operation);
                self.requests.insert(request);
                if is_flush {
                    self.start_flush(child);
                } else {
                    self.pending.push_back(self.children.insert(child));
                }
                self.next_tick = self.next_tick.min(self.now + TICK);
            }
            checked => self.complete_unsent(operation, token, checked.map(|_| 0)),
        }
    }

    /// Completes an operation that is invalid or empty.
    pub(crate) fn complete_unsent(&mut self, io: BlockIo, token: u64, result: Result<u64>) {
        self.completed.push_back(Completed { token, result, buffer: io.buffer });
    }

    /// Sends no more of the request with this token. It ends in `error` once none of its commands
    /// is in flight.
    pub(crate) fn cancel(&mut self, token: u64, error: &Error) {
        for (_, request) in self.requests.iter_mut().filter(|(_, it)| it.token == token) {
            request.outcome = request.outcome.clone().and(Err(error.clone()));
        }
        self.next_tick = self.now;
    }

    /// The next operation that has completed.
    pub fn completion(&mut self) -> Option<Completed> {
        self.completed.pop_front()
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
            self.now = self.io.now();
        }
        while let Some(event) = self.io.event() {
            match event {
                Event::Connection(id, event) => {
                    if let Some(queue) = self.queues.all.get_mut(id as usize) {
                        queue.connection.handle(&mut self.io, event, &mut self.events);
                        self.handle_events(id as usize);
                    }
                }
                Event::Woken => self.is_woken = true,
                Event::Foreign(cqe) => self.foreign.push_back((cqe.token() as u32, cqe.result())),
                _ => {}
            }
        }
        self.poll_queues();
        if self.now >= self.next_tick {
            self.tick();
        }
        self.journal.end_poll(self.requests.is_empty());
    }

    /// Takes up what the admin thread has published since the last call.
    fn refresh(&mut self) {
        let version = self.session.version();
        if version != self.version {
            self.version = version;
            self.snapshot = self.session.snapshot();
            self.claims = self.session.claims();
            self.now = self.io.now();
            self.tick();
        }
    }

    /// True if any queue has made progress, or would at once.
    fn poll_queues(&mut self) -> bool {
        let mut is_busy = false;
        for slot in 0..self.queues.all.capacity() {
            if let Some(queue) = self.queues.all.get(slot) {
                is_busy |= queue.handshake.is_some() && self.poll_handshake(slot);
                let queue = &mut self.queues.all[slot];
                queue.send_connect(&mut self.io, &self.session.params);
                is_busy |=
                    queue.connection.poll(&mut self.io, &mut self.read_buffer, &mut self.events);
                is_busy |= !self.events.is_empty();
                self.handle_events(slot);
            }
        }
        is_busy
    }

    /// Sends pending children, in order, for as long as there is room.
    fn dispatch(&mut self) {
        while let Some(&next) = self.pending.front() {
            let child = &self.children[next];
            let request = &self.requests[child.request];
            let (needs_fence, is_fused) = (request.kind.needs_fence(), request.fused.is_some());
            let is_barred = needs_fence && self.session.fencing.barrier.is_up();
            let choice = if is_barred || self.lost_claim(request).is_some() {
                Choice::NoPath
            } else {
                let policy = self.session.params.options.policy;
                self.queues.choose(self.requirements(child), policy, child.lost_on, self.now)
            };
            match choice {
                // The rest of a request that has failed is not worth sending.
                _ if request.outcome.is_err() => self.complete(next, Ok(0)),
                Choice::NoPath => self.hold(next),
                Choice::Full => return,
                Choice::Queue(slot) if needs_fence && !self.record_write(next, slot) => {
                    self.hold(next);
                }
                Choice::Queue(slot) if is_fused => self.send_fused(next, slot),
                Choice::Queue(slot) => match self.send(next, slot) {
                    Some(sent) if sent == next => {}
                    Some(_) => continue,
                    None => return,
                },
            }
            self.pending.pop_front();
        }
    }

    #[inline]
    fn requirements(&self, child: &ChildIo) -> Requirements {
        let request = &self.requests[child.request];
        Requirements {
            nsid: request.nsid,
            commands: if request.fused.is_some() { 2 } else { 1 },
            depth: self.session.params.options.depth,
            path: child.flush.as_ref().and_then(|flush| self.flush_path(flush, request.nsid)),
        }
    }

    /// Notes in the journal that the queue's controller is about to write. False if it may not yet.
    fn record_write(&mut self, index: usize, slot: usize) -> bool {
        let nsid = self.requests[self.children[index].request].nsid;
        let lease = &self.queues.all[slot].route.association.lease;
        let session = &self.session;
        self.journal.may_send(&session.fencing, lease, nsid, || session.namespace(nsid).ok())
    }

    /// Sends a child, or as much of its front as one command takes, and gives the index of what was
    /// sent. `None` if there is no memory for the command's data yet.
    fn send(&mut self, whole: usize, slot: usize) -> Option<usize> {
        let (queue, child) = (&mut self.queues.all[slot], &mut self.children[whole]);
        let request = &mut self.requests[child.request];
        let mut list = None;
        if request.kind.has_list() {
            let bytes = request.with_list(child, <[u8]>::len);
            list = Some(self.io.allocate(Purpose::Capsule, bytes)?);
        }
        let front = request.split(child, &queue.route.association.limits);
        let index = front.map_or(whole, |front| self.children.insert(front));
        let child = &mut self.children[index];
        if let Some(list) = &mut list {
            request.with_list(child, |bytes| list.copy_from_slice(bytes));
        }
        child.sent_at = self.now;
        let sqe = request.sqe(child);
        let buffer = list.or_else(|| child.buffer.take());
        let deadline = self.now + self.command_timeout;
        queue.submit(&mut self.io, Token::Child(index), sqe, buffer, deadline);
        Some(index)
    }

    fn handle_events(&mut self, slot: usize) {
        while let Some(event) = self.events.pop_front() {
            match event {
                HostEvent::Ready => {}
                HostEvent::Completed(token, cqe, buffer) => {
                    self.command_completed(slot, token.into(), cqe, buffer);
                }
                HostEvent::Abandoned(token, buffer) => match token.into() {
                    Token::Child(index) => {
                        self.return_buffer(index, buffer);
                        self.child_abandoned(index, slot);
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

    #[inline]
    fn command_completed(
        &mut self,
        slot: usize,
        token: Token,
        cqe: Completion,
        buffer: Option<Buf>,
    ) {
        let status = cqe.status();
        match token {
            Token::Child(index) => {
                self.return_buffer(index, buffer);
                if status.is_success() {
                    self.child_succeeded(index, slot, cqe.result.get());
                } else {
                    self.note_failed_flush(index, status);
                    self.child_failed(index, slot, status, request::did_nothing(status));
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

    /// Gives a child its buffer back from the connection. A list that the engine made is dropped.
    fn return_buffer(&mut self, index: usize, buffer: Option<Buf>) {
        let child = &mut self.children[index];
        if !self.requests[child.request].kind.has_list() {
            child.buffer = buffer;
        }
    }

    /// Completes a child, and with the last child its request.
    fn complete(&mut self, index: usize, outcome: Result<u64>) {
        let ChildIo { request, buffer, in_doubt, .. } = self.children.remove(index);
        if let Some(lease) = in_doubt {
            self.session.fencing.orphan(&lease, self.now);
        }
        if let Some(buffer) = self.requests[request].child_completed(buffer, outcome) {
            self.completed.push_back(self.requests.remove(request).finish(buffer));
        }
    }
}

impl<I: Io> Drop for Engine<I> {
    fn drop(&mut self) {
        self.session.io_wakers.lock().unwrap().remove(self.waker_key);
        let now = self.io.now();
        let is_writing = self.requests.iter().any(|(_, request)| request.kind.needs_fence());
        for lease in self.children.iter().flat_map(|(_, child)| &child.in_doubt) {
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
        self.io.poll(Timestamp::default());
    }
}
