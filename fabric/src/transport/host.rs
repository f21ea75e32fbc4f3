//! What a host's connection is set up with and reports, on either transport.

use farblock_nvme::Completion;
use farblock_nvme::tcp::Digests;

use super::error::ConnectionError;
use crate::{Buf, ConnectOptions};

pub const MAX_DEPTH: u16 = 1024;

#[derive(Clone, Copy, Debug)]
pub struct QueueSpec {
    /// QID: 0 for the admin queue.
    pub queue_id: u16,
    /// CNTLID: the controller of an I/O queue.
    pub controller_id: u16,
    /// Its entries, from 2 to [`MAX_DEPTH`]. One fewer commands can be in flight.
    pub depth: u16,
    /// How much data the target takes in an I/O command's capsule.
    pub in_capsule_bytes: usize,
    pub digests: Digests,
    pub options: ConnectOptions,
}

/// A command that the target has answered, and whose buffer nothing uses any more.
#[derive(Debug)]
pub struct Answer {
    pub token: u64,
    /// The CQE as words, which stay in registers.
    pub(crate) cqe: [u64; 2],
    pub buffer: Option<Buf>,
}

impl Answer {
    #[inline]
    pub fn completion(&self) -> Completion {
        zerocopy::transmute!(self.cqe)
    }
}

impl From<Answer> for HostEvent {
    #[inline]
    fn from(answer: Answer) -> Self {
        Self::Completed(answer.token, answer.completion(), answer.buffer)
    }
}

#[derive(Debug)]
pub enum HostEvent {
    /// The transport is up, and the Connect command can be sent.
    Ready,
    /// The target has answered the command that was submitted with this token.
    Completed(u64, Completion, Option<Buf>),
    /// The connection is broken, and has been closed.
    Failed(ConnectionError),
    /// The connection closed without an answer to this command. It may yet take effect.
    Abandoned(u64, Option<Buf>),
    /// Every buffer is back. This is the last event.
    Closed,
}
