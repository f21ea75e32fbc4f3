//! What each command means. A queue moves its data and sends its answer.

pub(crate) mod admin;
pub(crate) mod connect;
mod discovery;
mod features;
mod identify;
mod logs;
pub(crate) mod media;
mod properties;
pub(crate) mod reserve;

use farblock_fabric::Buf;
use farblock_nvme::Status;

/// How a command ends.
#[derive(Debug)]
pub(crate) struct Answer {
    pub status: Status,
    pub result: u64,
    pub data: Option<Buf>,
}

impl Answer {
    pub(crate) fn success(result: u64, data: Option<Buf>) -> Self {
        Self { status: Status::SUCCESS, result, data }
    }

    /// The same command would fail again.
    pub(crate) fn refusal(status: Status) -> Self {
        status.permanent().into()
    }
}

impl From<Status> for Answer {
    fn from(status: Status) -> Self {
        Self { status, result: 0, data: None }
    }
}
