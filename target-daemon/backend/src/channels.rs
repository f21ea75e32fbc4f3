//! All of one worker's channels.

use std::mem;
use std::sync::mpsc::{self, Receiver};
use std::task::Waker;

use farblock_fabric::io::Io;
use farblock_fabric::{BlockingPool, Ring, Timestamp};
use slab::Slab;

use crate::backend::Backend;
use crate::channel::{
    Channel, CompletionPort, Completions, DiskCompletion, DiskRequest, Posted, split_token,
};

#[derive(Clone, Copy, Debug)]
pub struct ChannelId(usize);

/// One worker's channels. The worker polls through [`Channels::poll`], and takes the completions.
pub struct Channels {
    slots: Slab<Slot>,
    /// The channels that have been used since the last poll.
    touched: Vec<usize>,
    completions: Completions,
    /// The pattern for each channel's port.
    port: CompletionPort,
    posted: Receiver<Posted>,
}

struct Slot {
    channel: Box<dyn Channel>,
    is_touched: bool,
    is_closed: bool,
}

impl Channels {
    /// `waker` wakes the worker. Each channel gives the kernel at most `max_transfers` reads and
    /// writes at once, so that a stalled drive cannot hold a kernel thread for every request.
    pub fn new(waker: Waker, max_transfers: usize) -> Self {
        let (sender, posted) = mpsc::channel();
        let threads = BlockingPool::new("discard", 16);
        let port = CompletionPort { channel: 0, max_transfers, threads, sender, waker };
        Self {
            slots: Slab::new(),
            touched: Vec::new(),
            completions: Completions::new(),
            port,
            posted,
        }
    }

    pub fn open(&mut self, backend: &dyn Backend) -> ChannelId {
        let port = CompletionPort { channel: self.slots.vacant_key() as u32, ..self.port.clone() };
        let channel = backend.open_channel(port);
        ChannelId(self.slots.insert(Slot { channel, is_touched: false, is_closed: false }))
    }

    /// Drops a channel as soon as its operations have ended, before the last of them is reported.
    /// So a worker never holds the last reference to a backend, whose end can block.
    pub fn close(&mut self, ChannelId(index): ChannelId) {
        self.slots[index].is_closed = true;
        self.drop_if_done(index);
    }

    /// Submits an operation, which starts in the next poll at the latest.
    #[inline(always)]
    pub fn submit(&mut self, ChannelId(index): ChannelId, request: DiskRequest) {
        let (channel, completions) = self.touch(index);
        channel.submit(request, completions);
    }

    /// Starts the submitted operations, and polls `io` as [`Io::poll`] does.
    pub fn poll(&mut self, io: &mut impl Io, deadline: Timestamp) {
        let deadline = if self.completions.is_empty() { deadline } else { Timestamp::default() };
        io.poll_with(deadline, |ring| self.start(ring));
        while let Some(cqe) = io.foreign_completion() {
            let (index, _) = split_token(cqe.token());
            let (channel, completions) = self.touch(index);
            channel.ring_completed(cqe, completions);
            self.drop_if_done(index);
        }
        while let Ok((token, result)) = self.posted.try_recv() {
            let (index, tag) = split_token(token);
            let (channel, completions) = self.touch(index);
            channel.thread_completed(tag, result, completions);
            self.drop_if_done(index);
        }
    }

    #[inline]
    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    #[inline]
    pub fn completion(&mut self) -> Option<DiskCompletion> {
        self.completions.pop_front()
    }

    #[inline(always)]
    fn touch(&mut self, index: usize) -> (&mut dyn Channel, &mut Completions) {
        let slot = &mut self.slots[index];
        if !mem::replace(&mut slot.is_touched, true) {
            self.touched.push(index);
        }
        (&mut *slot.channel, &mut self.completions)
    }

    #[inline]
    fn drop_if_done(&mut self, index: usize) {
        let slot = &self.slots[index];
        if slot.is_closed && slot.channel.is_idle() {
            self.slots.remove(index);
        }
    }

    /// True if an operation has ended without the kernel.
    fn start(&mut self, ring: &mut Ring) -> bool {
        while let Some(index) = self.touched.pop() {
            let Some(slot) = self.slots.get_mut(index) else { continue };
            slot.is_touched = false;
            slot.channel.start(ring, &mut self.completions);
            self.drop_if_done(index);
        }
        !self.completions.is_empty()
    }
}
