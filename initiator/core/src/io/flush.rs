//! When a write that has succeeded is complete, and which caches a flush must reach.
//!
//! A target other than `farblockd` may keep any write in a volatile cache, one with FUA too. An
//! engine that confirms its writes completes them only once a Flush on the same queue has covered
//! them. One Flush serves all the writes that succeeded while the Flush before it ran. Every other
//! write that is not yet durable is counted among the session's unflushed writes.

use std::mem;
use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::{Command, Nsid, Status};
use zerocopy::little_endian::U32;

use super::Engine;
use super::operation::IoKind;
use super::queue::Token;
use super::request::did_nothing;
use crate::session::{Cache, FlushGoal};
use crate::types::{Error, WriteCache, is_fenced_off};

impl<I: Io> Engine<I> {
    /// The target has carried a request out, and its CQE has `result`.
    #[inline(always)]
    pub(super) fn request_succeeded(&mut self, index: usize, slot: usize, result: u64) {
        let result = match self.requests[index].kind.durability() {
            Some(durable) if self.awaits_flush(index, slot, durable, result) => return,
            Some(_) => 0,
            None if matches!(self.requests[index].kind, IoKind::Flush) => {
                return self.flush_succeeded(index, slot, result);
            }
            None => result,
        };
        self.succeed(index, result);
    }

    /// Notes where a write that has succeeded is. True if it is complete only after a Flush.
    #[inline(always)]
    fn awaits_flush(&mut self, index: usize, slot: usize, durable: bool, result: u64) -> bool {
        let (queue, nsid) = (&mut self.queues.all[slot], self.requests[index].nsid);
        let association = &queue.route.association;
        let cache = if association.has_extensions && result != 0 {
            Cache::Epoch(result)
        } else if association.has_extensions || !association.has_volatile_cache {
            return false;
        } else if self.confirms.is_some_and(|mode| durable || mode == WriteCache::Through) {
            queue.await_flush(nsid, index);
            return true;
        } else {
            Cache::Controller(queue.route.path, association.clone())
        };
        match queue.unflushed.get(&nsid).filter(|writes| writes.cache == cache) {
            Some(writes) => self.session.unflushed.add(writes),
            None => {
                let writes = self.session.unflushed.writes(nsid, cache);
                self.session.unflushed.add(&writes);
                queue.unflushed.insert(nsid, writes);
            }
        }
        false
    }

    /// Sends a Flush for each batch that waits for one.
    pub(super) fn send_batch_flushes(&mut self) {
        for (_, queue) in &mut self.queues.all {
            for position in 0..queue.batches.len() {
                let batch = &queue.batches[position];
                if !batch.waiting.is_empty() && batch.covered.is_empty() && queue.can_send() {
                    let batch = &mut queue.batches[position];
                    mem::swap(&mut batch.covered, &mut batch.waiting);
                    let sqe = Command::new(IoOpcode::FLUSH.0, batch.nsid.0, [U32::ZERO; 6]);
                    let deadline = self.now + self.command_timeout;
                    queue.submit(&mut self.io, Token::BatchFlush(position), sqe, None, deadline);
                }
            }
        }
    }

    /// Completes the writes that a batch's Flush has covered. If it has failed, they fail, and so
    /// do those that were waiting: they were in the same cache, and a target may report a loss
    /// only once.
    pub(super) fn batch_flushed(&mut self, slot: usize, position: usize, status: Status) {
        let batch = &mut self.queues.all[slot].batches[position];
        let (nsid, mut writes) = (batch.nsid, mem::take(&mut batch.covered));
        if !status.is_success() {
            writes.append(&mut batch.waiting);
        }
        for index in writes.drain(..) {
            if status.is_success() {
                self.complete(index, Ok(0));
            } else if self.requests[index].kind.must_not_repeat() {
                self.complete(index, Err(Error::OutcomeUnknown));
            } else {
                self.request_failed(index, slot, status, did_nothing(status));
            }
        }
        let queue = &mut self.queues.all[slot];
        if !status.is_success()
            && may_have_lost_writes(status)
            && let Some(unflushed) = queue.unflushed.get(&nsid)
        {
            unflushed.mark_lost();
        }
        // The empty list keeps its memory for the next Flush.
        queue.batches[position].covered = writes;
    }

    /// A queue has closed, and its controller's cache may have gone with it.
    pub(super) fn abandon_batches(&mut self, slot: usize) {
        for batch in mem::take(&mut self.queues.all[slot].batches) {
            for index in batch.covered.into_iter().chain(batch.waiting) {
                self.request_abandoned(index, slot);
            }
        }
    }

    /// Gives a flush one request for each cache that it must reach, or else leaves it any path.
    #[inline(never)]
    pub(super) fn start_flush(&mut self, first: usize) {
        let nsid = self.requests[first].nsid;
        let mut goals = self.session.unflushed.start_flush(nsid).into_iter().map(Box::new);
        self.requests[first].flush = goals.next();
        for goal in goals {
            let mut request = self.requests[first].split_off(0, &mut self.parents);
            request.flush = Some(goal);
            self.pending.push_back(self.requests.insert(request));
        }
    }

    /// The one path that a flush may take, if it is for a controller that still serves `nsid`.
    pub(super) fn flush_path(&self, goal: &FlushGoal, nsid: Nsid) -> Option<usize> {
        let Cache::Controller(_, own) = goal.cache() else { return None };
        let route = self.snapshot.routes.iter().find(|it| Arc::ptr_eq(&it.association, own))?;
        (route.serves.contains_key(&nsid) && !own.is_lost()).then_some(route.path)
    }

    #[inline(never)]
    fn flush_succeeded(&mut self, index: usize, slot: usize, result: u64) {
        let Some(goal) = &self.requests[index].flush else { return self.complete(index, Ok(0)) };
        let route = &self.queues.all[slot].route;
        let has_reached_cache = match goal.cache() {
            Cache::Epoch(epoch) => route.association.has_extensions && *epoch == result,
            // A path has a second controller if the first is out of queues.
            Cache::Controller(path, association) => *path == route.path && !association.is_lost(),
        };
        if has_reached_cache {
            self.session.unflushed.mark_flushed(goal);
        }
        let outcome = if goal.is_met() { Ok(0) } else { Err(Error::WritesLost) };
        self.complete(index, outcome);
    }

    /// If the request that has failed is a flush, its success the next time proves nothing.
    pub(super) fn note_failed_flush(&self, index: usize, status: Status) {
        if let Some(goal) = &self.requests[index].flush
            && may_have_lost_writes(status)
        {
            goal.writes.mark_lost();
        }
    }
}

/// Whether a Flush that has failed with `status` got as far as the cache.
fn may_have_lost_writes(status: Status) -> bool {
    !did_nothing(status) && !is_fenced_off(&Error::from_io_status(status))
}
