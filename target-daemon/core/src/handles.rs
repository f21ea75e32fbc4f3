//! The names by which the rest of the target refers to a queue or a request.

use farblock_fabric::io::ConnId;

/// Names a queue among those of all workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueHandle {
    pub worker: usize,
    pub conn_id: ConnId,
    /// Distinguishes the queue from earlier ones that had the same `conn_id` on this worker.
    pub serial: u64,
}

/// Names a request among those of one worker. The tag is its slot in its queue, and not its CID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    pub conn_id: ConnId,
    pub tag: u16,
}

impl RequestId {
    pub(crate) fn token(self) -> u64 {
        u64::from(self.conn_id) << 16 | u64::from(self.tag)
    }

    pub(crate) fn from_token(token: u64) -> Self {
        Self { conn_id: (token >> 16) as ConnId, tag: token as u16 }
    }
}
