//! What a target's connection allows and reports, on either transport.

use farblock_nvme::{Command, Sgl, SglKind, Status};

use super::error::ConnectionError;
use crate::Buf;

/// MDTS: the most data that one command moves.
pub const MAX_TRANSFER_BYTES: usize = crate::CHUNK_BYTES;

pub const MAX_DEPTH: u16 = 256;

#[derive(Debug)]
pub enum TargetEvent {
    /// A command, with its in-capsule data, or with the reason why its SGL or its data
    /// is unusable.
    Command(Command, Result<Option<Buf>, Status>),
    /// The data that was fetched under this tag, or the reason why it is unusable.
    Data(u16, Result<Buf, Status>),
    /// The connection is broken, and should be closed.
    Failed(ConnectionError),
    /// It is closed, and holds no buffer. This is the last event.
    Closed,
}

/// When a connection must be polled again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollState {
    /// After its next event.
    Idle,
    /// At once.
    Ready,
    /// When a buffer has been freed.
    NoBuffer,
}

/// Checks an SGL against the data in its capsule. `remote_kinds` are the SGL types with which this
/// transport names data that is not in the capsule.
#[inline]
pub(crate) fn in_capsule_data(
    sgl: &Sgl,
    data: Option<Buf>,
    remote_kinds: &[SglKind],
) -> Result<Option<Buf>, Status> {
    let (length, carried) = (sgl.length() as usize, data.as_ref().map_or(0, |data| data.len()));
    let fault = match sgl.kind {
        _ if length == 0 && carried == 0 => return Ok(None),
        SglKind::IN_CAPSULE if sgl.address != 0 => Status::SGL_OFFSET_INVALID,
        SglKind::IN_CAPSULE if length == carried => return Ok(data),
        SglKind::IN_CAPSULE => Status::SGL_LENGTH_INVALID,
        kind if remote_kinds.contains(&kind) && carried == 0 => return Ok(None),
        _ => Status::SGL_TYPE_INVALID,
    };
    Err(fault.permanent())
}
