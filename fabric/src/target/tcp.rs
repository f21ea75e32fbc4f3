//! NVMe/TCP at the target. Data that isn't in its capsule is asked for whole, with one R2T.

use std::collections::VecDeque;
use std::mem::{self, offset_of};
use std::ops::Range;

use farblock_nvme::tcp::{
    CommandPdu, Digests, Fatal, Initialize, PduFlags, PduKind, ResponsePdu, Transfer, Violation,
};
use farblock_nvme::{Command, Completion, SglKind, Status};

use super::{MAX_DEPTH, MAX_TRANSFER_BYTES, PollState, TargetEvent, in_capsule_data};
use crate::io::{Io, SocketId};
use crate::tcp::{Framing, Header, Outbox, Reader, Sink, initialize};
use crate::{Buf, ConnectionError, Purpose, ReadBuffer};

pub(super) const IN_CAPSULE_BYTES: usize = 16 << 10;

/// More headers than one command's answer can have, with digests and the widest alignment.
const ANSWER_TEXT_BYTES: usize = 192;

/// So much of a data PDU counts as progress.
const STEP_BYTES: usize = 64 << 10;

pub(super) struct Connection {
    socket: SocketId,
    reader: Reader,
    state: State,
    is_held: bool,
}

struct State {
    outbox: Outbox<Buf>,
    initialized: bool,
    /// By tag.
    fetches: Vec<Option<Fetch>>,
    current: Current,
    /// How many H2CData PDUs have come.
    data_pdus: u64,
}

struct Fetch {
    command_id: u16,
    buffer: Buf,
    received: usize,
    intact: bool,
}

/// The PDU that is being received.
#[derive(Default)]
enum Current {
    #[default]
    Nothing,
    Command(Command, Option<Buf>),
    /// A command whose data has partly come, and has had to leave the pool until more does.
    Paused(Command, Box<[u8]>),
    Data(u16, Range<usize>),
}

impl Connection {
    pub(super) fn new(socket: SocketId) -> Self {
        let state = State {
            outbox: Outbox::new(),
            initialized: false,
            fetches: Vec::new(),
            current: Current::Nothing,
            data_pdus: 0,
        };
        Self { socket, reader: Reader::new(), state, is_held: false }
    }

    pub(super) fn notify(&mut self, hangup: bool) {
        self.reader.notify(hangup);
        self.state.outbox.notify();
    }

    #[inline]
    pub(super) fn pause_reading(&mut self, is_held: bool) {
        self.is_held =
            is_held && !self.reader.has_hung_up() && self.state.fetches.iter().all(Option::is_none);
    }

    pub(super) fn poll(
        &mut self,
        io: &mut impl Io,
        scratch: &mut ReadBuffer,
        arrivals: &mut VecDeque<TargetEvent>,
    ) -> PollState {
        if self.is_held {
            return PollState::Idle;
        }
        if let Current::Paused(command, data) = &self.state.current {
            if !self.reader.is_ready() {
                return PollState::Idle;
            }
            let Some(mut buffer) = io.allocate(Purpose::Capsule, data.len()) else {
                return PollState::NoBuffer;
            };
            buffer.copy_from_slice(data);
            self.state.current = Current::Command(*command, Some(buffer));
        }
        let mut sink = Receiver { state: &mut self.state, arrivals };
        let pumped = self.reader.pump(io, self.socket, scratch, &mut sink);
        self.state.pause(io, scratch);
        if let Err(error) = pumped {
            if let ConnectionError::Violation(violation) = error {
                let offender = self.reader.last_header();
                self.state.outbox.push_terminate(PduKind::TARGET_TERMINATE, violation, offender);
            }
            arrivals.push_back(TargetEvent::Failed(error));
            PollState::Idle
        } else if self.reader.is_starved() {
            PollState::NoBuffer
        } else if self.reader.is_ready() {
            PollState::Ready
        } else {
            PollState::Idle
        }
    }

    pub(super) fn fetch(&mut self, tag: u16, command: &Command, buffer: Buf) {
        let State { outbox, fetches, .. } = &mut self.state;
        let command_id = command.id.get();
        outbox.push(PduKind::READY_TO_TRANSFER, &Transfer::new(command_id, tag, 0, buffer.len()));
        fetches.resize_with(fetches.len().max(usize::from(tag) + 1), || None);
        fetches[usize::from(tag)] = Some(Fetch { command_id, buffer, received: 0, intact: true });
    }

    pub(super) fn respond(&mut self, completion: Completion, data: Option<Buf>, brief: bool) {
        let outbox = &mut self.state.outbox;
        if let Some(data) = data {
            let brief = brief && completion.result == 0;
            let flags = PduFlags::new().with_last(true).with_success(brief);
            let header = Transfer::new(completion.id.get(), 0, 0, data.len());
            outbox.push_with(PduKind::TARGET_DATA, flags, &header, data, &());
            if brief {
                return;
            }
        }
        outbox.push(PduKind::RESPONSE, &ResponsePdu { completion, ..ResponsePdu::default() });
    }

    pub(super) fn flush(&mut self, io: &mut impl Io) -> Result<(), ConnectionError> {
        self.state.outbox.flush(io, self.socket, &())
    }

    pub(super) fn is_overrun(&self) -> bool {
        self.state.outbox.text_waiting() > usize::from(MAX_DEPTH) * ANSWER_TEXT_BYTES
    }

    pub(super) fn progress(&self) -> Option<u64> {
        let State { outbox, fetches, data_pdus, .. } = &self.state;
        if outbox.sent() < outbox.queued() {
            Some(outbox.sent())
        } else if fetches.iter().any(Option::is_some) {
            // One PDU can have a whole transfer. A trickle within it does not count.
            let within = matches!(self.state.current, Current::Data(..))
                .then(|| self.reader.filled() / STEP_BYTES);
            Some(!(data_pdus << 8 | within.unwrap_or(0) as u64))
        } else {
            (self.reader.is_in_data() && !self.is_held).then_some(outbox.sent())
        }
    }

    pub(super) fn close(mut self, io: &mut impl Io) {
        // What the socket won't take now is lost with the connection.
        _ = self.flush(io);
        io.close_socket(self.socket, self.state.outbox.sent() < self.state.outbox.queued());
    }
}

impl State {
    /// Hosts that stop in the middle of a capsule must not use up the memory that all capsules need.
    fn pause(&mut self, io: &impl Io, ReadBuffer { unfinished, .. }: &ReadBuffer) {
        if let Current::Command(command, data) = &mut self.current
            && let Some(buffer) = data.take().map(|buffer| buffer.charged_to(unfinished))
        {
            match unfinished.bytes() <= io.capacity(Purpose::Capsule) / 32 {
                true => *data = Some(buffer),
                false => self.current = Current::Paused(*command, (*buffer).into()),
            }
        }
    }

    fn initialize(&mut self, request: Initialize) -> Result<(), Violation> {
        let alignment = request.alignment()?;
        let asked = request.digests;
        let digests = Digests::new().with_header(asked.header()).with_data(asked.data());
        let response = initialize(digests, MAX_TRANSFER_BYTES as u32);
        self.outbox.push(PduKind::INITIALIZE_RESPONSE, &response);
        (self.outbox.framing, self.initialized) = (Framing { digests, alignment }, true);
        Ok(())
    }

    /// Checks that a data PDU goes on exactly where its transfer left off.
    fn expect_data(&self, header: Header<'_>) -> Result<Current, Violation> {
        let transfer: Transfer = header.read();
        let fetch = self.fetches.get(usize::from(transfer.tag.get())).and_then(Option::as_ref);
        let fetch = fetch.ok_or(Violation::field(offset_of!(Transfer, tag)))?;
        let length = header.layout.data;
        if transfer.command_id != fetch.command_id {
            Err(Violation::field(offset_of!(Transfer, command_id)))
        } else if transfer.length.get() as usize != length || length == 0 {
            Err(Violation::field(offset_of!(Transfer, length)))
        } else if transfer.offset.get() as usize != fetch.received
            || length > fetch.buffer.len() - fetch.received
        {
            Err(Fatal::OUT_OF_RANGE.into())
        } else {
            Ok(Current::Data(transfer.tag.get(), fetch.received..fetch.received + length))
        }
    }
}

struct Receiver<'a> {
    state: &'a mut State,
    arrivals: &'a mut VecDeque<TargetEvent>,
}

impl Sink for Receiver<'_> {
    fn digests(&self) -> Digests {
        self.state.outbox.framing.digests
    }

    fn begin(&mut self, io: &mut impl Io, header: Header<'_>) -> Result<bool, ConnectionError> {
        let state = &mut *self.state;
        match (header.common.kind, state.initialized) {
            (PduKind::INITIALIZE_REQUEST, false) => state.initialize(header.read())?,
            (PduKind::COMMAND, true) => {
                let data = match header.layout.data {
                    0 => None,
                    bytes @ ..=IN_CAPSULE_BYTES => match io.allocate(Purpose::Capsule, bytes) {
                        None => return Ok(false),
                        buffer => buffer,
                    },
                    _ => return Err(Fatal::LIMIT_EXCEEDED.into()),
                };
                state.current = Current::Command(header.read::<CommandPdu>().command, data);
            }
            (PduKind::HOST_DATA, true) => state.current = state.expect_data(header)?,
            _ => return Err(Fatal::SEQUENCE.into()),
        }
        Ok(true)
    }

    fn data(&mut self) -> &mut [u8] {
        match &mut self.state.current {
            Current::Command(_, Some(buffer)) => buffer,
            Current::Data(tag, range) => {
                let fetch = self.state.fetches[usize::from(*tag)].as_mut();
                fetch.map_or(&mut [], |fetch| &mut fetch.buffer[range.clone()])
            }
            _ => &mut [],
        }
    }

    fn end(&mut self, intact: bool) -> Result<(), ConnectionError> {
        let checked = |intact| if intact { Ok(()) } else { Err(Status::TRANSIENT_TRANSPORT_ERROR) };
        match mem::take(&mut self.state.current) {
            Current::Nothing => {}
            Current::Paused(..) => unreachable!("it has a buffer again before any more is read"),
            Current::Command(command, data) => {
                let data =
                    checked(intact).and(in_capsule_data(&command.sgl, data, &[SglKind::TRANSPORT]));
                self.arrivals.push_back(TargetEvent::Command(command, data));
            }
            Current::Data(tag, range) => {
                self.state.data_pdus += 1;
                let whole = self.state.fetches[usize::from(tag)].take_if(|fetch| {
                    (fetch.received, fetch.intact) = (range.end, fetch.intact && intact);
                    fetch.received == fetch.buffer.len()
                });
                if let Some(Fetch { buffer, intact, .. }) = whole {
                    self.arrivals
                        .push_back(TargetEvent::Data(tag, checked(intact).map(|()| buffer)));
                }
            }
        }
        Ok(())
    }
}
