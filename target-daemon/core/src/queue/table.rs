//! A queue's requests. Each stays at one address from its SQE to its CQE, and is then used again.
//!
//! A step that works on a request owns it. It hands the request to the next step, completes it, or
//! parks it in the table, where it is found by its tag once what it waits for has come.
//!
//! The table grows to the most requests that the queue has had at once, so a shallow or idle queue
//! costs little, and steady I/O allocates nothing.

use std::ops::Range;

use farblock_fabric::Timestamp;
use farblock_nvme::Command;

use super::request::{Request, Stage, Task};

#[derive(Default)]
pub(super) struct RequestTable {
    /// The requests that wait, by tag.
    parked: Vec<Option<Box<Request>>>,
    /// The last one is the most recently used, and so the warmest.
    #[expect(clippy::vec_box, reason = "a request moves between the two lists as a pointer")]
    free: Vec<Box<Request>>,
}

impl RequestTable {
    /// A request for a command that has just arrived.
    #[inline(always)]
    pub(super) fn open(&mut self, command: &Command, now: Timestamp) -> Box<Request> {
        let mut request = self.free.pop().unwrap_or_else(|| self.add_request());
        (request.command, request.arrived, request.since) = (*command, now, now);
        request
    }

    #[cold]
    fn add_request(&mut self) -> Box<Request> {
        self.parked.push(None);
        Box::new(Request { tag: self.parked.len() as u16 - 1, ..Request::default() })
    }

    #[inline(always)]
    pub(super) fn park(&mut self, mut request: Box<Request>, stage: Stage) {
        request.stage = stage;
        let place = &mut self.parked[usize::from(request.tag)];
        assert!(place.is_none(), "two requests have one tag");
        *place = Some(request);
    }

    #[inline(always)]
    pub(super) fn take(&mut self, tag: u16) -> Box<Request> {
        self.parked[usize::from(tag)].take().expect("a request is parked while it waits")
    }

    /// Drops all that a request holds, and keeps it for another command.
    #[inline(always)]
    pub(super) fn release(&mut self, mut request: Box<Request>) {
        request.task = Task::None;
        request.buffers.input = None;
        request.buffers.output = None;
        request.slots = None;
        if request.spilled.is_some() || request.coordination.is_some() {
            (request.spilled, request.coordination) = (None, None);
        }
        self.free.push(request);
    }

    /// Releases the parked requests that `keeps` does not pick.
    pub(super) fn retain(&mut self, keeps: impl Fn(&Request) -> bool) {
        for tag in self.tags() {
            if let Some(request) = self.parked[usize::from(tag)].take_if(|it| !keeps(it)) {
                self.release(request);
            }
        }
    }

    /// How many requests are in progress, parked or not.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.parked.len() - self.free.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn get(&self, tag: u16) -> Option<&Request> {
        self.parked.get(usize::from(tag))?.as_deref()
    }

    pub(super) fn get_mut(&mut self, tag: u16) -> Option<&mut Request> {
        self.parked.get_mut(usize::from(tag))?.as_deref_mut()
    }

    /// Every tag, in use or not.
    pub(super) fn tags(&self) -> Range<u16> {
        0..self.parked.len() as u16
    }

    /// The parked requests.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Request> {
        self.parked.iter().flatten().map(Box::as_ref)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        self.parked.iter_mut().flatten().map(Box::as_mut)
    }
}
