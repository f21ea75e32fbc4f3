//! NVMe/RDMA at the host. Small writes go in their capsules; for all other data the target is
//! given the buffer's address and key, and moves it itself.

use std::net::SocketAddr;

use farblock_nvme::rdma::Request;
use farblock_nvme::{Command, Completion, Direction, Sgl};
use zerocopy::{FromBytes, IntoBytes};

use crate::transport::host::{Answer, QueueSpec};
use crate::transport::io::{Capsule, ConnId, Io, QpId, RemoteBuffer, WorkRequest};
use crate::transport::slots::Slots;
use crate::{Buf, ConnectionError};

pub(crate) struct Connection {
    pub pair: QpId,
    in_capsule_bytes: usize,
}

impl Connection {
    pub(crate) fn connect(io: &mut impl Io, to: SocketAddr, spec: QueueSpec, conn: ConnId) -> Self {
        let request = Request::new(spec.queue_id, spec.depth, spec.controller_id);
        let pair = io.connect(to, spec.options, spec.depth, request.as_bytes(), conn);
        // The admin queue of Linux's target has no room for data.
        let in_capsule_bytes = if spec.queue_id == 0 { 0 } else { spec.in_capsule_bytes };
        Self { pair, in_capsule_bytes }
    }

    #[inline(always)]
    pub(crate) fn submit(
        &self,
        io: &mut impl Io,
        mut command: Command,
        index: u16,
        slots: &mut Slots,
    ) {
        let slot = &mut slots[index];
        let length = slot.length();
        // A provider may copy a capsule's data with the processor.
        slot.sending = slot.direction == Direction::ToTarget
            && length <= self.in_capsule_bytes
            && !slot.buffer.as_ref().is_some_and(Buf::is_dma_buf);
        command.sgl = match &slot.buffer {
            None => Sgl::keyed(0, 0, 0),
            Some(_) if slot.sending => Sgl::in_capsule(length as u32),
            Some(buffer) => {
                let RemoteBuffer { address, key } = io.remote_buffer(self.pair, buffer);
                Sgl::keyed(address, length as u32, key)
            }
        };
        let data = slot.buffer.take_if(|_| slot.sending).map(|buffer| (index, buffer));
        let capsule = Capsule::new(command.as_bytes());
        io.post(self.pair, WorkRequest::Send { capsule, data, invalidate: None });
    }
}

#[inline(always)]
pub(crate) fn received(
    capsule: &Capsule,
    slots: &mut Slots,
) -> Result<Option<Answer>, ConnectionError> {
    let Ok(completion) = Completion::ref_from_bytes(capsule.bytes()) else {
        return Err(ConnectionError::Protocol("it sent a response of the wrong size"));
    };
    Ok(slots.answer(slots.find(completion.id.get())?, *completion))
}
