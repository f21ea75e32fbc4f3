//! NVMe/RDMA at the target. The host's data is pulled by RDMA READ and pushed by RDMA WRITE,
//! straight between its memory and the buffer that the disk uses.

use std::io;

use farblock_nvme::rdma::{Accept, Reject, Request};
use farblock_nvme::{Command, Completion, SglKind, Status};
use zerocopy::{FromBytes, IntoBytes};

use crate::transport::io::{Capsule, ConnId, Io, QpEvent, QpId, RemoteBuffer, WorkRequest};
use crate::transport::target::{MAX_DEPTH, TargetEvent, in_capsule_data};
use crate::{Buf, ConnectionError};

pub(crate) struct Connection {
    pub pair: QpId,
    queue_id: u16,
    depth: u16,
}

impl Connection {
    pub(crate) fn accept<I: Io>(
        io: &mut I,
        request: I::Request,
        private_data: &[u8],
        conn: ConnId,
    ) -> io::Result<Self> {
        let wanted = match Request::decode(private_data, MAX_DEPTH) {
            Ok(wanted) => wanted,
            Err(reason) => {
                io.reject(request, Reject::from(reason).as_bytes());
                return Err(io::Error::other(reason.to_string()));
            }
        };
        let (depth, mut accept) = (wanted.depth(), Accept::default());
        accept.receive_depth = depth.into();
        let pair = io.accept(request, depth, accept.as_bytes(), conn);
        Ok(Self { pair, queue_id: wanted.queue_id.get(), depth })
    }

    pub(crate) fn matches_queue(&self, queue_id: u16, depth: u16) -> bool {
        queue_id == self.queue_id && depth <= self.depth
    }

    pub(crate) fn fetch(&self, io: &mut impl Io, tag: u16, command: &Command, into: Buf) {
        io.post(self.pair, WorkRequest::Read { tag, into, from: remote(command) });
    }

    #[inline(always)]
    pub(crate) fn respond(
        &self,
        io: &mut impl Io,
        command: &Command,
        completion: Completion,
        data: Option<Buf>,
    ) {
        if let Some(from) = data {
            io.post(self.pair, WorkRequest::Write { from, to: remote(command) });
        }
        let invalidate =
            command.sgl.key().filter(|_| command.sgl.kind == SglKind::KEYED_INVALIDATE);
        let capsule = Capsule::new(completion.as_bytes());
        io.post(self.pair, WorkRequest::Send { capsule, data: None, invalidate });
    }

    pub(crate) fn is_overrun(&self, io: &impl Io) -> bool {
        io.backlog(self.pair) > 2 * usize::from(self.depth)
    }
}

#[inline]
fn remote(command: &Command) -> RemoteBuffer {
    RemoteBuffer { address: command.sgl.address.get(), key: command.sgl.key().unwrap_or_default() }
}

/// The command in a message, with its data. `None` if it is cut short.
#[inline(always)]
pub(crate) fn command<'a>(
    capsule: &'a Capsule,
    data: &mut Option<Buf>,
) -> Option<(&'a Command, Result<Option<Buf>, Status>)> {
    let command = Command::ref_from_bytes(capsule.bytes()).ok()?;
    let remote_kinds = [SglKind::KEYED, SglKind::KEYED_INVALIDATE];
    Some((command, in_capsule_data(&command.sgl, data.take(), &remote_kinds)))
}

pub(crate) fn translate(event: QpEvent) -> Option<TargetEvent> {
    Some(match event {
        QpEvent::Received(capsule, mut data) => match command(&capsule, &mut data) {
            Some((command, data)) => TargetEvent::Command(*command, data),
            None => TargetEvent::Failed(ConnectionError::Protocol(
                "it sent a command that is cut short",
            )),
        },
        QpEvent::Done(tag, buffer) => TargetEvent::Data(tag, Ok(buffer)),
        QpEvent::Failed(error) => TargetEvent::Failed(error),
        QpEvent::Established | QpEvent::Cancelled(..) | QpEvent::Closed => return None,
    })
}
