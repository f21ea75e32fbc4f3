//! What each command (SQE) means. The queue moves its data and sends its completion (CQE). All of
//! this runs on the queue's worker.

pub(crate) mod admin;
pub(crate) mod fabrics;
pub(crate) mod nvm;
mod queue_context;

use farblock_fabric::Buf;
use farblock_nvme::Status;

pub(crate) use self::queue_context::{QueueContext, QueueParams};

/// The status and result for a command's CQE, and any data for the host.
#[derive(Debug)]
pub(crate) struct Response {
    pub status: Status,
    pub result: u64,
    pub data: Option<Buf>,
}

impl Response {
    #[inline]
    pub(crate) fn success(result: u64, data: Option<Buf>) -> Self {
        Self { status: Status::SUCCESS, result, data }
    }

    /// A failure with DNR set, because the same command would fail again.
    #[inline]
    pub(crate) fn refusal(status: Status) -> Self {
        status.permanent().into()
    }
}

impl From<Status> for Response {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status, result: 0, data: None }
    }
}
