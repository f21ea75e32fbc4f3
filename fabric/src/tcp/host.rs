//! NVMe/TCP at the host. A command succeeds only if every byte of its data has been seen to move.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::ops::Range;

use farblock_nvme::tcp::{
    ADMIN_IN_CAPSULE_BYTES, CommandPdu, Digests, Fatal, Initialize, PduFlags, PduKind, ResponsePdu,
    Transfer, Violation,
};
use farblock_nvme::{Command, Completion, Direction, Sgl, Status};

use super::pdu::{Framing, Header, initialize};
use super::reader::{ReadBuffer, Reader, Sink};
use super::writer::{Payload, Writer};
use crate::ConnectionError;
use crate::transport::host::{HostEvent, QueueSpec};
use crate::transport::io::{Io, SocketId};
use crate::transport::slots::Slots;

/// Part of the buffer of a command in flight.
struct Span(u16, Range<usize>);

impl Payload for Span {
    type Store = Slots;

    fn bytes<'a>(&'a self, slots: &'a Slots) -> &'a [u8] {
        &slots[self.0].buffer.as_deref().unwrap_or_default()[self.1.clone()]
    }
}

pub(crate) struct Connection {
    pub socket: SocketId,
    reader: Reader,
    state: State,
}

struct State {
    spec: QueueSpec,
    writer: Writer<Span>,
    /// MAXH2CDATA: the most data in one PDU to the target. `None` until its ICResp has come.
    pdu_bytes: Option<usize>,
    /// The slots whose data is queued in the writer, and where in the stream it ends.
    sending: VecDeque<(u64, u16)>,
    /// The C2HData PDU that is being received.
    current: Option<DataPdu>,
}

struct DataPdu {
    span: Span,
    id: u16,
    success: bool,
}

impl Connection {
    pub(crate) fn new(socket: SocketId, spec: QueueSpec) -> Self {
        let mut writer = Writer::default();
        writer.push(PduKind::INITIALIZE_REQUEST, &initialize(spec.digests, 0));
        let (sending, current) = (VecDeque::new(), None);
        let state = State { spec, writer, pdu_bytes: None, sending, current };
        Self { socket, reader: Reader::new(), state }
    }

    pub(crate) fn is_initialized(&self) -> bool {
        self.state.pdu_bytes.is_some()
    }

    pub(crate) fn notify(&mut self, hangup: bool) {
        self.reader.notify(hangup);
        self.state.writer.notify();
    }

    #[inline(never)]
    pub(crate) fn submit(&mut self, command: Command, index: u16, slots: &mut Slots) {
        let state = &mut self.state;
        let is_admin = state.spec.queue_id == 0 || command.fabrics_type().is_some();
        let room = if is_admin { ADMIN_IN_CAPSULE_BYTES } else { state.spec.in_capsule_bytes };
        let (length, mut pdu) =
            (slots[index].length(), CommandPdu { command, ..CommandPdu::default() });
        if slots[index].direction == Direction::ToTarget && length <= room {
            pdu.command.sgl = Sgl::in_capsule(length as u32);
            let span = Span(index, 0..length);
            state.writer.push_with(PduKind::COMMAND, PduFlags::new(), &pdu, span, slots);
            state.note_sending(index, length, slots);
        } else {
            pdu.command.sgl = Sgl::transport(length as u32);
            state.writer.push(PduKind::COMMAND, &pdu);
        }
    }

    /// True if there is more to read.
    #[inline(never)]
    pub(crate) fn poll(
        &mut self,
        io: &mut impl Io,
        read_buffer: &mut ReadBuffer,
        slots: &mut Slots,
        events: &mut VecDeque<HostEvent>,
    ) -> Result<bool, ConnectionError> {
        self.flush(io, slots, events)?;
        if self.reader.is_ready() {
            let mut sink = Receiver { state: &mut self.state, slots, events };
            self.reader.read(io, self.socket, read_buffer, &mut sink)?;
            self.flush(io, slots, events)?;
        }
        Ok(self.reader.is_ready())
    }

    fn flush(
        &mut self,
        io: &mut impl Io,
        slots: &mut Slots,
        events: &mut VecDeque<HostEvent>,
    ) -> Result<(), ConnectionError> {
        let State { writer, sending, .. } = &mut self.state;
        writer.flush(io, self.socket, slots)?;
        while let Some((_, index)) = sending.pop_front_if(|(end, _)| *end <= writer.sent()) {
            events.extend(slots.sent(index).map(HostEvent::from));
        }
        Ok(())
    }
}

impl State {
    fn note_sending(&mut self, index: u16, up_to: usize, slots: &mut Slots) {
        (slots[index].sending, slots[index].moved) = (true, up_to);
        self.sending.push_back((self.writer.queued(), index));
    }

    fn initialize(&mut self, response: Initialize) -> Result<(), ConnectionError> {
        let (alignment, limit) = (response.alignment()?, response.limit.get() as usize);
        if response.digests != self.spec.digests {
            let fault = "it does not use the digests that were asked for";
            return Err(ConnectionError::Protocol(fault));
        }
        if limit < 4096 || limit % 4 != 0 {
            return Err(Violation::field(offset_of!(Initialize, limit)).into());
        }
        self.writer.framing = Framing { digests: response.digests, alignment };
        self.pdu_bytes = Some(limit);
        Ok(())
    }
}

struct Receiver<'a> {
    state: &'a mut State,
    slots: &'a mut Slots,
    events: &'a mut VecDeque<HostEvent>,
}

impl Receiver<'_> {
    /// Checks that an R2T or C2HData has the command's direction, and starts where the last ended.
    fn span(&self, transfer: &Transfer, direction: Direction) -> Result<Span, ConnectionError> {
        let index = self.slots.find(transfer.command_id.get())?;
        let (slot, length) = (&self.slots[index], transfer.length.get() as usize);
        if slot.direction != direction || slot.sending {
            return Err(Fatal::SEQUENCE.into());
        }
        if transfer.offset.get() as usize != slot.moved
            || !(1..=slot.length() - slot.moved).contains(&length)
        {
            return Err(Fatal::OUT_OF_RANGE.into());
        }
        Ok(Span(index, slot.moved..slot.moved + length))
    }

    /// Answers an R2T with H2CData PDUs.
    fn send_data(&mut self, request: Transfer, pdu_bytes: usize) -> Result<(), ConnectionError> {
        let Span(index, range) = self.span(&request, Direction::ToTarget)?;
        for start in range.clone().step_by(pdu_bytes) {
            let end = range.end.min(start + pdu_bytes);
            let header =
                Transfer::new(request.command_id.get(), request.tag.get(), start, end - start);
            let (flags, span) =
                (PduFlags::new().with_last(end == range.end), Span(index, start..end));
            self.state.writer.push_with(PduKind::HOST_DATA, flags, &header, span, self.slots);
        }
        self.state.note_sending(index, range.end, self.slots);
        Ok(())
    }

    fn answer(&mut self, mut completion: Completion) -> Result<(), ConnectionError> {
        let index = self.slots.find(completion.id.get())?;
        let slot = &self.slots[index];
        if completion.status().is_success() {
            if slot.moved != slot.length() && !slot.may_be_short || slot.sending {
                let fault = "it reported success before all data had moved";
                return Err(ConnectionError::Protocol(fault));
            }
            if slot.damaged {
                completion =
                    Completion::new(completion.id.get(), Status::TRANSIENT_TRANSPORT_ERROR, 0);
            }
        }
        self.events.extend(self.slots.answer(index, completion).map(HostEvent::from));
        Ok(())
    }
}

impl Sink for Receiver<'_> {
    fn digests(&self) -> Digests {
        self.state.writer.framing.digests
    }

    fn begin(&mut self, _: &mut impl Io, header: Header<'_>) -> Result<bool, ConnectionError> {
        match (header.common.kind, self.state.pdu_bytes) {
            (PduKind::INITIALIZE_RESPONSE, None) => {
                self.state.initialize(header.read())?;
                self.events.push_back(HostEvent::Ready);
            }
            (PduKind::RESPONSE, Some(_)) => self.answer(header.read::<ResponsePdu>().completion)?,
            (PduKind::READY_TO_TRANSFER, Some(limit)) => self.send_data(header.read(), limit)?,
            (PduKind::TARGET_DATA, Some(_)) => {
                let transfer: Transfer = header.read();
                let span = self.span(&transfer, Direction::ToHost)?;
                if span.1.len() != header.layout.data {
                    return Err(Violation::field(offset_of!(Transfer, length)).into());
                }
                let (id, success) = (transfer.command_id.get(), header.common.flags.success());
                self.state.current = Some(DataPdu { span, id, success });
            }
            _ => return Err(Fatal::SEQUENCE.into()),
        }
        Ok(true)
    }

    fn data(&mut self) -> &mut [u8] {
        let Some(DataPdu { span, .. }) = &self.state.current else { return &mut [] };
        &mut self.slots[span.0].buffer.as_deref_mut().unwrap_or_default()[span.1.clone()]
    }

    fn end(&mut self, intact: bool) -> Result<(), ConnectionError> {
        let Some(DataPdu { span, id, success }) = self.state.current.take() else { return Ok(()) };
        let slot = &mut self.slots[span.0];
        (slot.moved, slot.damaged) = (span.1.end, slot.damaged || !intact);
        if success {
            self.answer(Completion::new(id, Status::SUCCESS, 0))?;
        }
        Ok(())
    }
}
