//! All of one worker's channels.

use std::mem;
use std::sync::mpsc::{self, Receiver};
use std::task::Waker;

use farblock_fabric::io::Io;
use farblock_fabric::{ForeignCqe, Ring, Timestamp};
use slab::Slab;

use crate::backend::Backend;
use crate::channel::{
    Channel, CompletionPort, Completions, DiskCompletion, DiskRequest, Posted, split_token,
};

/// An open channel of one worker.
#[derive(Clone, Copy, Debug)]
pub struct ChannelId(usize);

/// One worker's channels. The worker polls through [`Channels::poll`], passes on each
/// [`Event::Foreign`](farblock_fabric::io::Event::Foreign), and takes the completions.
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
        let port = CompletionPort { channel: 0, max_transfers, sender, waker };
        Self {
            slots: Slab::new(),
            touched: Vec::new(),
            completions: Completions::new(),
            port,
            posted,
        }
    }

    /// Makes a backend usable from this worker.
    pub fn open(&mut self, backend: &dyn Backend) -> ChannelId {
        let port = CompletionPort { channel: self.slots.vacant_key() as u32, ..self.port.clone() };
        let channel = backend.open_channel(port);
        ChannelId(self.slots.insert(Slot { channel, is_touched: false, is_closed: false }))
    }

    /// Drops a channel, in the first poll after its operations have ended.
    pub fn close(&mut self, ChannelId(index): ChannelId) {
        self.slots[index].is_closed = true;
        self.touch(index);
    }

    /// Submits an operation, which starts in the next poll at the latest.
    #[inline]
    pub fn submit(&mut self, ChannelId(index): ChannelId, request: DiskRequest) {
        let (channel, completions) = self.touch(index);
        channel.submit(request, completions);
    }

    /// Starts the submitted operations, and polls `io` as [`Io::poll`] does.
    pub fn poll(&mut self, io: &mut impl Io, deadline: Timestamp) {
        let deadline = if self.completions.is_empty() { deadline } else { Timestamp::default() };
        io.poll_with(deadline, |ring| self.start(ring));
        while let Ok((token, result)) = self.posted.try_recv() {
            let (index, tag) = split_token(token);
            let (channel, completions) = self.touch(index);
            channel.thread_completed(tag, result, completions);
        }
    }

    /// Takes the completion of a channel's ring entry.
    #[inline]
    pub fn ring_completed(&mut self, cqe: ForeignCqe) {
        let (channel, completions) = self.touch(split_token(cqe.token()).0);
        channel.ring_completed(cqe, completions);
    }

    /// The next operation that has ended.
    #[inline]
    pub fn completion(&mut self) -> Option<DiskCompletion> {
        self.completions.pop_front()
    }

    #[inline]
    fn touch(&mut self, index: usize) -> (&mut dyn Channel, &mut Completions) {
        let slot = &mut self.slots[index];
        if !mem::replace(&mut slot.is_touched, true) {
            self.touched.push(index);
        }
        (&mut *slot.channel, &mut self.completions)
    }

    /// True if an operation has ended without the kernel.
    fn start(&mut self, ring: &mut Ring) -> bool {
        for index in self.touched.drain(..) {
            let slot = &mut self.slots[index];
            slot.is_touched = false;
            slot.channel.start(ring, &mut self.completions);
            if slot.is_closed && slot.channel.is_idle() {
                // Closing can block, and other channels' deadlines have been checked already.
                ring.submit();
                self.slots.remove(index).channel.close(ring);
            }
        }
        !self.completions.is_empty()
    }
}
