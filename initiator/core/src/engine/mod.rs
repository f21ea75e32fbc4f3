//! The initiator's data path. It takes (operation, buffer, token) and gives back (token, result,
//! buffer), on one thread, with no lock or allocation for an I/O that goes well.
//!
//! A piece of a request is `pending` until a lane has room, then in flight. `recovery` has all that
//! can go wrong: the piece is then `held` until it can be sent again, or its deadline passes.
//! `flush` decides when a write that has succeeded is over, and `claims` which lanes may be used.

mod authenticate;
mod claims;
mod copy;
mod flush;
mod lanes;
mod pair;
mod recovery;
mod request;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::host::HostEvent;
use farblock_fabric::io::{Event, Io};
use farblock_fabric::{Purpose, ReadBuffer, Timestamp};
use slab::Slab;

use self::authenticate::AUTHENTICATE;
use self::lanes::{CONNECT, Choice, Lanes, Need};
use self::request::{Kind, Piece, Request};
use crate::journal::Writer;
use crate::options::WriteCache;
use crate::polled::{Buffer, Completed, Operation, Queue};
use crate::session::{COMMAND_TIMEOUT, Claims, Session, View};
use crate::{Error, orphans};

/// How often deadlines are checked while anything is under way.
const TICK: Duration = Duration::from_millis(50);

/// Mark the tokens of a lane's own commands: a batch's Flush, and the check of a claim.
const BATCH: u64 = 1 << 61;
const CHECK: u64 = 1 << 60;

/// One thread's I/O queues to a subsystem, one on each path.
pub struct Engine<I: Io> {
    pub(crate) io: I,
    session: Arc<Session>,
    /// Its place among the session's queues.
    registration: usize,
    view: Arc<View>,
    claims: Claims,
    /// Some lane has a claim to check.
    has_checks: bool,
    /// Which writes wait for a flush. `None` for none at all.
    confirms: Option<WriteCache>,
    version: u64,
    lanes: Lanes,
    writer: Writer,
    requests: Slab<Request>,
    pieces: Slab<Piece>,
    pending: VecDeque<usize>,
    held: Vec<usize>,
    completed: VecDeque<Completed>,
    /// The tokens and results of a front end's own entries on the ring.
    pub(crate) foreign: VecDeque<(u32, i32)>,
    /// The waker has been used since the last wait.
    woken: bool,
    now: Timestamp,
    tick_at: Timestamp,
    command_timeout: Duration,
    scratch: ReadBuffer,
    reports: VecDeque<HostEvent>,
}

impl<I: Io> Engine<I> {
    /// An engine for the calling thread. It connects to each path as it is polled.
    pub fn new(io: I, session: Arc<Session>) -> Self {
        let options = &session.terms.options;
        let patience =
            options.deadline.map_or(COMMAND_TIMEOUT, |deadline| deadline.max(options.keep_alive));
        let registration = session.queues.lock().unwrap().insert(io.waker());
        let mut engine = Self {
            now: io.now(),
            io,
            registration,
            view: session.view(),
            claims: Claims::default(),
            has_checks: false,
            confirms: None,
            version: 0,
            lanes: Lanes::default(),
            writer: Writer::default(),
            requests: Slab::new(),
            pieces: Slab::new(),
            pending: VecDeque::new(),
            held: Vec::new(),
            completed: VecDeque::new(),
            foreign: VecDeque::new(),
            woken: false,
            tick_at: Timestamp::default(),
            command_timeout: patience.min(COMMAND_TIMEOUT),
            scratch: ReadBuffer::default(),
            reports: VecDeque::new(),
            session,
        };
        engine.turn(Timestamp::default());
        engine
    }

    /// Makes writes complete as [`Options::write_cache`](crate::Options::write_cache) says.
    pub fn confirm_writes(&mut self) {
        self.confirms = Some(self.session.terms.options.write_cache);
    }

    /// A buffer for an operation, unless the pool is used up.
    pub fn buffer(&mut self, bytes: usize) -> Option<Buffer> {
        self.io.allocate(Purpose::Transfer, bytes).map(Buffer)
    }

    /// The next operation that has completed.
    pub fn completion(&mut self) -> Option<Completed> {
        self.completed.pop_front()
    }

    /// Completes an operation with `error`, and sends nothing.
    pub(crate) fn reject(&mut self, operation: Operation, token: u64, error: Error) {
        let (mut request, piece) = request::open(token, 0, operation, 0);
        request.outcome = Err(error);
        self.completed.push_back(request.finish(piece.buffer));
    }

    /// Queues an operation. It ends in one completion with this `token`, even if it is invalid.
    pub fn submit(&mut self, nsid: u32, operation: Operation, token: u64) {
        self.follow_session();
        let (mut request, mut piece) =
            request::open(token, nsid, operation, self.requests.vacant_key());
        let needed = match self.view.namespaces.get(&nsid) {
            _ if self.session.is_closed() => Err(Error::Closed),
            _ if self.requests.len() >= Queue::CAPACITY => Err(Error::QueueFull),
            Some(namespace) => request.check(&mut piece, &namespace.info),
            None => Err(self.session.no_such_namespace(nsid)),
        };
        if let Ok(true) = needed {
            let is_flush = matches!(request.kind, Kind::Flush);
            self.requests.insert(request);
            match is_flush {
                true => self.start_flush(piece),
                false => self.pending.push_back(self.pieces.insert(piece)),
            }
            self.tick_at = self.tick_at.min(self.now + TICK);
        } else {
            request.outcome = needed.map(|_| 0);
            self.completed.push_back(request.finish(piece.buffer));
        }
    }

    fn has_news(&self) -> bool {
        !self.completed.is_empty() || !self.foreign.is_empty()
    }

    /// Turns until there is a completion, the waker is used, or `deadline` has passed.
    pub(crate) fn wait(&mut self, deadline: Timestamp) {
        while !self.wait_once(deadline) {}
    }

    /// Polls once. True if there is a completion, the waker was used, or `deadline` has passed.
    pub fn wait_once(&mut self, deadline: Timestamp) -> bool {
        self.turn(deadline);
        mem::take(&mut self.woken) || self.has_news() || self.now >= deadline
    }

    /// Sends, waits until `deadline` at most if there is nothing else to do, and receives.
    pub(crate) fn turn(&mut self, deadline: Timestamp) {
        self.now = self.io.now();
        self.follow_session();
        if self.confirms.is_some() {
            self.flush_batches();
        }
        if self.has_checks {
            self.send_checks();
        }
        self.dispatch();
        let busy = self.poll_lanes() || self.woken || self.has_news();
        let deadline = if busy { Timestamp::default() } else { deadline.min(self.tick_at) };
        self.io.poll(deadline);
        if deadline > Timestamp::default() {
            self.now = self.io.now();
        }
        while let Some(event) = self.io.event() {
            match event {
                Event::Connection(owner, event) => {
                    if let Some(lane) = self.lanes.all.get_mut(owner as usize) {
                        lane.link.handle(&mut self.io, event, &mut self.reports);
                        self.take_reports(owner as usize);
                    }
                }
                Event::Woken => self.woken = true,
                Event::Foreign { token, result } => self.foreign.push_back((token, result)),
                Event::Freed | Event::Disk { .. } => {}
            }
        }
        self.poll_lanes();
        if self.now >= self.tick_at {
            self.review();
        }
        self.writer.end_turn(self.requests.is_empty());
    }

    /// Sends no more of the request with this token. It ends in `error` once no command of it is
    /// in flight.
    pub(crate) fn cancel(&mut self, token: u64, error: &Error) {
        for (_, request) in self.requests.iter_mut().filter(|(_, it)| it.token == token) {
            request.outcome = request.outcome.clone().and(Err(error.clone()));
        }
        self.tick_at = self.now;
    }

    fn follow_session(&mut self) {
        let version = self.session.version();
        if version != self.version {
            (self.version, self.view, self.now) = (version, self.session.view(), self.io.now());
            self.claims = self.session.claims();
            self.review();
        }
    }

    /// True if anything came of it, or would at once.
    fn poll_lanes(&mut self) -> bool {
        let mut busy = false;
        for owner in 0..self.lanes.all.capacity() {
            if let Some(lane) = self.lanes.all.get(owner) {
                busy |= lane.exchange.is_some() && self.carry_exchange(owner);
                let lane = &mut self.lanes.all[owner];
                lane.bind(&mut self.io, &self.session);
                busy |= lane.link.poll(&mut self.io, &mut self.scratch, &mut self.reports);
                busy |= !self.reports.is_empty();
                self.take_reports(owner);
            }
        }
        busy
    }

    /// Sends pending pieces, in order, for as long as there is room.
    fn dispatch(&mut self) {
        while let Some(&next) = self.pending.front() {
            let request = &self.requests[self.pieces[next].request];
            let is_barred = request.kind.changes_blocks() && self.session.writes_are_barred();
            let choice = match is_barred || self.has_claim(request).is_err() {
                true => Choice::Nowhere,
                false => {
                    let (options, piece) = (&self.session.terms.options, &self.pieces[next]);
                    let need = Need {
                        commands: request.kind.commands(),
                        depth: options.depth,
                        path: piece.only_path(request.nsid, &self.view),
                    };
                    self.lanes.choose(request.nsid, need, options.policy, piece.lost_on, self.now)
                }
            };
            match choice {
                // The rest of a request that has failed is not worth sending.
                _ if request.outcome.is_err() => self.settle(next, Ok(0)),
                Choice::Nowhere => self.hold(next),
                Choice::Busy => return,
                Choice::Lane(owner)
                    if request.kind.changes_blocks()
                        && !self.writer.may_send(
                            &self.session,
                            &self.lanes.all[owner].route.association.lease,
                            request.nsid,
                        ) =>
                {
                    self.hold(next)
                }
                Choice::Lane(owner) if request.kind.commands() == 2 => self.send_pair(next, owner),
                Choice::Lane(owner) => match self.send(next, owner) {
                    Some(sent) if sent == next => {}
                    Some(_) => continue,
                    None => return,
                },
            }
            self.pending.pop_front();
        }
    }

    /// Sends a piece or its front, and says which. `None` if there is no memory for it yet.
    fn send(&mut self, whole: usize, owner: usize) -> Option<usize> {
        let (lane, piece) = (&mut self.lanes.all[owner], &mut self.pieces[whole]);
        let request = &mut self.requests[piece.request];
        let mut list = match request.kind.has_list() {
            true => {
                Some(self.io.allocate(Purpose::Capsule, request.with_list(piece, <[u8]>::len))?)
            }
            false => None,
        };
        let index = request
            .cut(piece, &lane.route.association.limits)
            .map_or(whole, |front| self.pieces.insert(front));
        let piece = &mut self.pieces[index];
        list.iter_mut().for_each(|list| request.with_list(piece, |it| list.copy_from_slice(it)));
        piece.sent_at = self.now;
        let (command, buffer) = (request.command(piece), list.or_else(|| piece.buffer.take()));
        lane.link.submit(
            &mut self.io,
            index as u64,
            command,
            buffer,
            self.now + self.command_timeout,
        );
        Some(index)
    }

    fn take_reports(&mut self, owner: usize) {
        while let Some(report) = self.reports.pop_front() {
            match report {
                HostEvent::Ready | HostEvent::Abandoned(CONNECT | AUTHENTICATE, _) => {}
                HostEvent::Completed(pair::NUDGE, ..) | HostEvent::Abandoned(pair::NUDGE, _) => {}
                HostEvent::Completed(CONNECT, answer, _) => self.bound(owner, answer),
                HostEvent::Completed(AUTHENTICATE, answer, buffer) => {
                    self.exchange_answered(owner, answer.status(), buffer)
                }
                HostEvent::Abandoned(token, _) if token & (BATCH | CHECK) != 0 => {}
                HostEvent::Completed(token, answer, _) if token & BATCH != 0 => {
                    self.batch_flushed(owner, token as u32 as usize, answer.status())
                }
                HostEvent::Completed(token, answer, buffer) if token & CHECK != 0 => {
                    self.checked(owner, token as u32, answer.status(), buffer)
                }
                HostEvent::Completed(token, answer, buffer) if self.is_half(token) => {
                    self.half_returned(token, owner, Some(answer), buffer)
                }
                HostEvent::Abandoned(token, buffer) if self.is_half(token) => {
                    self.half_returned(token, owner, None, buffer)
                }
                HostEvent::Completed(token, answer, buffer) => {
                    let index = self.take_back(token, buffer);
                    match answer.status() {
                        status if status.is_success() => {
                            self.succeeded(index, owner, answer.result.get())
                        }
                        status => {
                            self.note_failure(index, status);
                            self.refused(index, owner, status, pair::did_nothing(status))
                        }
                    }
                }
                HostEvent::Abandoned(token, buffer) => {
                    let index = self.take_back(token, buffer);
                    self.abandoned(index, owner);
                }
                HostEvent::Failed(error) => self.link_failed(owner, &error),
                HostEvent::Closed => {
                    self.abandon_batches(owner);
                    self.lanes.all.remove(owner);
                    self.tick_at = self.now;
                }
            }
        }
    }

    /// Whether the token is that of one half of a fused pair.
    fn is_half(&self, token: u64) -> bool {
        let piece = &self.pieces[(token & !pair::SECOND) as usize];
        matches!(self.requests[piece.request].kind, Kind::CompareAndWrite(_))
    }

    /// Reunites a piece with its buffer.
    fn take_back(&mut self, token: u64, buffer: Option<farblock_fabric::Buf>) -> usize {
        let piece = &mut self.pieces[token as usize];
        if !self.requests[piece.request].kind.has_list() {
            piece.buffer = buffer;
        }
        token as usize
    }

    /// A piece is over, and with the last one its request.
    fn settle(&mut self, index: usize, outcome: Result<u64, Error>) {
        let Piece { request, buffer, in_doubt, .. } = self.pieces.remove(index);
        if let Some(lease) = in_doubt {
            orphans::leave(&self.session, &lease, self.now);
        }
        if let Some(buffer) = self.requests[request].settle(buffer, outcome) {
            self.completed.push_back(self.requests.remove(request).finish(buffer));
        }
    }
}

impl<I: Io> Drop for Engine<I> {
    fn drop(&mut self) {
        self.session.queues.lock().unwrap().remove(self.registration);
        let now = self.io.now();
        let writing = self.requests.iter().any(|(_, request)| request.kind.changes_blocks());
        for (_, piece) in &self.pieces {
            piece.in_doubt.iter().for_each(|lease| orphans::leave(&self.session, lease, now));
        }
        for (_, lane) in &mut self.lanes.all {
            if writing && lane.link.in_flight() > 0 && !lane.is_connecting() {
                let (association, reason) =
                    (&lane.route.association, "a queue was dropped with writes in flight");
                orphans::leave(&self.session, &association.lease, now);
                self.session.lose(association, reason.into(), now);
            }
            lane.close(&mut self.io, &mut self.reports);
        }
        self.io.poll(Timestamp::default());
    }
}
