//! NVMe/RDMA at the target. The host's data is pulled by RDMA READ and pushed by RDMA WRITE,
//! straight between its memory and the buffer that the disk uses.

use std::io;

use farblock_nvme::rdma::{Accept, Reject, Request};
use farblock_nvme::{Command, Completion, SglKind};
use zerocopy::{FromBytes, IntoBytes};

use super::{Arrival, MAX_DEPTH, in_capsule_data};
use crate::io::{Capsule, Io, Owner, PairEvent, PairId, Remote, Work};
use crate::{Buf, LinkError};

pub(super) struct Link {
    pair: PairId,
    queue_id: u16,
    depth: u16,
}

impl Link {
    pub(super) fn accept<I: Io>(
        io: &mut I,
        request: I::Request,
        private_data: &[u8],
        owner: Owner,
    ) -> io::Result<Self> {
        let asked = match Request::decode(private_data, MAX_DEPTH) {
            Ok(asked) => asked,
            Err(reason) => {
                io.reject(request, Reject::from(reason).as_bytes());
                return Err(io::Error::other(reason.to_string()));
            }
        };
        let (depth, mut accept) = (asked.depth(), Accept::default());
        accept.receive_depth = depth.into();
        let pair = io.accept(request, depth, accept.as_bytes(), owner)?;
        Ok(Self { pair, queue_id: asked.queue_id.get(), depth })
    }

    pub(super) fn suits(&self, queue_id: u16, depth: u16) -> bool {
        queue_id == self.queue_id && depth <= self.depth
    }

    pub(super) fn fetch(&self, io: &mut impl Io, tag: u16, command: &Command, into: Buf) {
        io.post(self.pair, Work::Read { tag, into, from: remote(command) });
    }

    pub(super) fn respond(
        &self,
        io: &mut impl Io,
        command: &Command,
        completion: Completion,
        data: Option<Buf>,
    ) {
        if let Some(from) = data {
            io.post(self.pair, Work::Write { from, to: remote(command) });
        }
        let invalidate =
            command.sgl.key().filter(|_| command.sgl.kind == SglKind::KEYED_INVALIDATE);
        let capsule = Capsule::new(completion.as_bytes());
        io.post(self.pair, Work::Send { capsule, data: None, invalidate });
    }

    pub(super) fn is_overrun(&self, io: &impl Io) -> bool {
        io.backlog(self.pair) > 2 * usize::from(self.depth)
    }

    pub(super) fn progress(&self, io: &impl Io) -> Option<u64> {
        io.progress(self.pair)
    }

    pub(super) fn close(self, io: &mut impl Io) {
        io.disconnect(self.pair);
    }
}

fn remote(command: &Command) -> Remote {
    Remote { address: command.sgl.address.get(), key: command.sgl.key().unwrap_or_default() }
}

pub(super) fn translate(event: PairEvent) -> Option<Arrival> {
    Some(match event {
        PairEvent::Received(capsule, data) => match Command::read_from_bytes(capsule.bytes()) {
            Ok(command) => {
                let apart = [SglKind::KEYED, SglKind::KEYED_INVALIDATE];
                Arrival::Command(command, in_capsule_data(&command.sgl, data, &apart))
            }
            Err(_) => Arrival::Failed(LinkError::Misbehaved("it sent a command that is cut short")),
        },
        PairEvent::Done(tag, buffer) => Arrival::Data(tag, Ok(buffer)),
        PairEvent::Failed(error) => Arrival::Failed(error),
        PairEvent::Established | PairEvent::Cancelled(..) | PairEvent::Closed => return None,
    })
}
