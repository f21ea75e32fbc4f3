//! What becomes of a write that the target has answered, and what a flush must reach.
//!
//! Another target may keep any write in a volatile cache, one with FUA too. A queue that confirms
//! its writes holds their answers back until a Flush on the same lane has covered them. One Flush
//! serves all that were answered while the one before it ran. Every other write that is not yet
//! durable is counted among the session's unflushed writes.

use std::mem;
use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::{Command, Status};
use zerocopy::little_endian::U32;

use super::Engine;
use super::lanes::Phase;
use super::pair::did_nothing;
use super::request::{Kind, Piece};
use crate::Error;
use crate::options::WriteCache;
use crate::session::{Cache, View};

/// One lane's answered writes to one namespace, as pieces.
#[derive(Default)]
pub(super) struct Batch {
    nsid: u32,
    /// Those that the Flush in flight covers.
    covered: Vec<usize>,
    /// Those that wait for the next.
    waiting: Vec<usize>,
}

impl<I: Io> Engine<I> {
    /// The target has carried a piece out, and answered with `result`.
    #[inline]
    pub(super) fn succeeded(&mut self, index: usize, owner: usize, result: u64) {
        let request = &self.requests[self.pieces[index].request];
        let (lane, nsid) = (&mut self.lanes.all[owner], request.nsid);
        let association = &lane.route.association;
        let cache = match request.kind.is_durable_write() {
            None if matches!(request.kind, Kind::Flush) => {
                return self.flushed(index, owner, result);
            }
            None => return self.settle(index, Ok(result)),
            Some(_) if association.is_farblock && result != 0 => Cache::Epoch(result),
            Some(_) if association.is_farblock || !association.has_cache => {
                return self.settle(index, Ok(0));
            }
            Some(durable)
                if self.confirms.is_some_and(|it| durable || it == WriteCache::Through) =>
            {
                let position =
                    lane.batches.iter().position(|it| it.nsid == nsid).unwrap_or_else(|| {
                        lane.batches.push(Batch { nsid, ..Batch::default() });
                        lane.batches.len() - 1
                    });
                return lane.batches[position].waiting.push(index);
            }
            Some(_) => Cache::Controller(lane.route.path, association.clone()),
        };
        if lane.unflushed.get(&nsid).is_none_or(|it| it.cache != cache) {
            lane.unflushed.insert(nsid, self.session.unflushed.writes(nsid, cache));
        }
        self.session.unflushed.add(&lane.unflushed[&nsid]);
        self.settle(index, Ok(0));
    }

    /// Sends a Flush for each batch that waits for one.
    pub(super) fn flush_batches(&mut self) {
        for (_, lane) in &mut self.lanes.all {
            for (position, batch) in lane.batches.iter_mut().enumerate() {
                if !batch.waiting.is_empty()
                    && batch.covered.is_empty()
                    && lane.phase == Phase::Live
                    && lane.exchange.is_none()
                    && lane.link.has_room()
                {
                    mem::swap(&mut batch.covered, &mut batch.waiting);
                    let flush = Command::new(IoOpcode::FLUSH.0, batch.nsid, [U32::ZERO; 6]);
                    let (token, deadline) =
                        (super::BATCH | position as u64, self.now + self.command_timeout);
                    lane.link.submit(&mut self.io, token, flush, None, deadline);
                }
            }
        }
    }

    /// If a batch's Flush has failed, it is as if all of its writes had. Those that were waiting
    /// were in the same cache, and a target may report a loss only once.
    pub(super) fn batch_flushed(&mut self, owner: usize, position: usize, status: Status) {
        let batch = &mut self.lanes.all[owner].batches[position];
        let mut ended = mem::take(&mut batch.covered);
        if !status.is_success() {
            ended.append(&mut batch.waiting);
        }
        for index in ended.drain(..) {
            if status.is_success() {
                self.settle(index, Ok(0));
            } else if self.requests[self.pieces[index].request].kind.runs_once() {
                self.settle(index, Err(Error::OutcomeUnknown));
            } else {
                self.refused(index, owner, status, did_nothing(status));
            }
        }
        if !status.is_success() && may_have_lost_writes(status) {
            let lane = &self.lanes.all[owner];
            lane.unflushed.get(&lane.batches[position].nsid).inspect(|it| it.lose_unflushed());
        }
        self.lanes.all[owner].batches[position].covered = ended;
    }

    /// The target has failed a piece. If that was a flush, its success the next time proves nothing.
    pub(super) fn note_failure(&self, index: usize, status: Status) {
        if let Some(due) = self.pieces[index].due.as_ref().filter(|_| may_have_lost_writes(status))
        {
            due.writes.lose_unflushed();
        }
    }

    /// A lane has closed, and its cache may have gone with it.
    pub(super) fn abandon_batches(&mut self, owner: usize) {
        for batch in mem::take(&mut self.lanes.all[owner].batches) {
            batch.covered.into_iter().chain(batch.waiting).for_each(|it| self.abandoned(it, owner));
        }
    }

    /// Makes the pieces of a flush: one for each cache that it must reach, or else one for any path.
    pub(super) fn start_flush(&mut self, whole: Piece) {
        let request = &mut self.requests[whole.request];
        let mut due = self.session.unflushed.due(request.nsid);
        for other in due.drain(due.len().min(1)..) {
            let piece = Piece { due: Some(other), ..Piece::new(whole.request, 0, 0, None) };
            self.pending.push_back(self.pieces.insert(piece));
            request.pieces += 1;
        }
        self.pending.push_back(self.pieces.insert(Piece { due: due.pop(), ..whole }));
    }

    fn flushed(&mut self, index: usize, owner: usize, result: u64) {
        let Some(due) = &self.pieces[index].due else { return self.settle(index, Ok(0)) };
        let is_reached = match due.cache() {
            Cache::Epoch(epoch) => {
                self.lanes.all[owner].route.association.is_farblock && *epoch == result
            }
            // A path has a second controller if the first is out of queues.
            Cache::Controller(path, association) => {
                *path == self.lanes.all[owner].route.path && !association.is_lost()
            }
        };
        if is_reached {
            self.session.unflushed.meet(due);
        }
        let outcome = if due.is_met() { Ok(0) } else { Err(Error::WritesLost) };
        self.settle(index, outcome);
    }
}

/// Whether a Flush that has failed with `status` got as far as the cache.
fn may_have_lost_writes(status: Status) -> bool {
    !did_nothing(status) && !Error::of_io(status).is_fenced_off()
}

impl Piece {
    /// The one path that it may take, if it is the flush of a controller that still serves it.
    #[inline]
    pub(super) fn only_path(&self, nsid: u32, view: &View) -> Option<usize> {
        let Cache::Controller(_, own) = self.due.as_ref()?.cache() else { return None };
        let route = view.routes.iter().find(|it| Arc::ptr_eq(&it.association, own))?;
        (route.serves.contains_key(&nsid) && !own.is_lost()).then_some(route.path)
    }
}
