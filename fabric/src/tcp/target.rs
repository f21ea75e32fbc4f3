//! NVMe/TCP at the target. Data that isn't in its capsule is asked for whole, with one R2T.

use std::collections::VecDeque;
use std::mem::{self, offset_of};
use std::ops::Range;

use farblock_nvme::tcp::{
    CommandPdu, Digests, Fatal, Initialize, PduFlags, PduKind, ResponsePdu, Transfer, Violation,
};
use farblock_nvme::{Command, Completion, SglKind, Status};

use super::pdu::{Framing, Header, initialize};
use super::reader::{ReadBuffer, Reader, Sink};
use super::tls::{HANDSHAKE_RECORD, TlsError};
use super::writer::Writer;
use crate::transport::io::{Io, SocketId};
use crate::transport::target::{
    MAX_DEPTH, MAX_TRANSFER_BYTES, PollState, TargetEvent, in_capsule_data,
};
use crate::{Buf, ConnectionError, Purpose};

pub(crate) const IN_CAPSULE_BYTES: usize = 16 << 10;

/// A bound on the headers of one response, with digests and the widest alignment.
const RESPONSE_HEADER_BYTES: usize = 192;

/// Each time that this much more of one H2CData PDU has come, the host has made progress.
const PROGRESS_BYTES: usize = 64 << 10;

pub(crate) struct Connection {
    socket: SocketId,
    reader: Reader,
    state: State,
    is_paused: bool,
}

#[derive(Default)]
struct State {
    writer: Writer<Buf>,
    initialized: bool,
    /// The outstanding R2Ts, by TTAG.
    fetches: Vec<Option<Fetch>>,
    current: CurrentPdu,
    /// How many H2CData PDUs have come.
    data_pdus: u64,
}

struct Fetch {
    command_id: u16,
    buffer: Buf,
    received: usize,
    intact: bool,
}

#[derive(Default)]
enum CurrentPdu {
    #[default]
    Nothing,
    Command(Command, Option<Buf>),
    /// A command whose in-capsule data has partly come, and waits on the heap for the rest.
    Spilled(Command, Box<[u8]>),
    Data(u16, Range<usize>),
}

impl Connection {
    pub(crate) fn new(socket: SocketId) -> Self {
        Self { socket, reader: Reader::new(), state: State::default(), is_paused: false }
    }

    pub(crate) fn notify(&mut self, hangup: bool) {
        self.reader.notify(hangup);
        self.state.writer.notify();
    }

    #[inline]
    pub(crate) fn pause_reading(&mut self, is_paused: bool) {
        self.is_paused = is_paused
            && !self.reader.has_hangup()
            && self.state.fetches.iter().all(Option::is_none);
    }

    #[inline(never)]
    pub(crate) fn poll(
        &mut self,
        io: &mut impl Io,
        read_buffer: &mut ReadBuffer,
        events: &mut VecDeque<TargetEvent>,
    ) -> PollState {
        if self.is_paused {
            return PollState::Idle;
        }
        if let CurrentPdu::Spilled(command, data) = &self.state.current {
            if !self.reader.is_ready() {
                return PollState::Idle;
            }
            let Some(mut buffer) = io.allocate(Purpose::Capsule, data.len()) else {
                return PollState::NoBuffer;
            };
            buffer.copy_from_slice(data);
            self.state.current = CurrentPdu::Command(*command, Some(buffer));
        }
        let mut sink = Receiver { state: &mut self.state, events };
        let pumped = self.reader.read(io, self.socket, read_buffer, &mut sink);
        self.state.spill(io, read_buffer);
        if let Err(mut error) = pumped {
            if let ConnectionError::Violation(violation) = error {
                let offender = self.reader.last_header();
                self.state.writer.push_terminate(PduKind::TARGET_TERMINATE, violation, offender);
                if !self.state.initialized && offender.starts_with(&[HANDSHAKE_RECORD, 3]) {
                    error = TlsError::Unexpected.into();
                }
            }
            events.push_back(TargetEvent::Failed(error));
            PollState::Idle
        } else if self.reader.lacks_buffer() {
            PollState::NoBuffer
        } else if self.reader.is_ready() {
            PollState::Ready
        } else {
            PollState::Idle
        }
    }

    pub(crate) fn fetch(&mut self, tag: u16, command: &Command, buffer: Buf) {
        let State { writer, fetches, .. } = &mut self.state;
        let command_id = command.id.get();
        writer.push(PduKind::READY_TO_TRANSFER, &Transfer::new(command_id, tag, 0, buffer.len()));
        fetches.resize_with(fetches.len().max(usize::from(tag) + 1), || None);
        fetches[usize::from(tag)] = Some(Fetch { command_id, buffer, received: 0, intact: true });
    }

    #[inline(never)]
    pub(crate) fn respond(
        &mut self,
        completion: Completion,
        data: Option<Buf>,
        success_flag: bool,
    ) {
        let writer = &mut self.state.writer;
        if let Some(data) = data {
            let success_flag = success_flag && completion.result == 0;
            let flags = PduFlags::new().with_last(true).with_success(success_flag);
            let header = Transfer::new(completion.id.get(), 0, 0, data.len());
            writer.push_with(PduKind::TARGET_DATA, flags, &header, data, &());
            if success_flag {
                return;
            }
        }
        writer.push(PduKind::RESPONSE, &ResponsePdu { completion, ..ResponsePdu::default() });
    }

    pub(crate) fn flush(&mut self, io: &mut impl Io) -> Result<(), ConnectionError> {
        self.state.writer.flush(io, self.socket, &())
    }

    pub(crate) fn is_overrun(&self) -> bool {
        self.state.writer.header_bytes_waiting() > usize::from(MAX_DEPTH) * RESPONSE_HEADER_BYTES
    }

    pub(crate) fn progress(&self) -> Option<u64> {
        let State { writer, fetches, data_pdus, .. } = &self.state;
        if writer.sent() < writer.queued() {
            Some(writer.sent())
        } else if fetches.iter().any(Option::is_some) {
            // One PDU can hold a whole transfer. A few bytes at a time must not count as progress.
            let within = matches!(self.state.current, CurrentPdu::Data(..))
                .then(|| self.reader.filled() / PROGRESS_BYTES);
            Some(!(data_pdus << 8 | within.unwrap_or(0) as u64))
        } else {
            (self.reader.is_in_data() && !self.is_paused).then_some(writer.sent())
        }
    }

    pub(crate) fn close(mut self, io: &mut impl Io) {
        // What the socket won't take now is lost with the connection.
        _ = self.flush(io);
        io.close_socket(self.socket, self.state.writer.sent() < self.state.writer.queued());
    }
}

impl State {
    /// Moves a partial capsule to the heap if too many are in the pool. Hosts that stop in the
    /// middle of one must not use up the memory that all capsules need.
    fn spill(&mut self, io: &impl Io, ReadBuffer { unfinished, .. }: &ReadBuffer) {
        if let CurrentPdu::Command(command, data) = &mut self.current
            && let Some(buffer) = data.take().map(|buffer| buffer.charged_to(unfinished))
        {
            match unfinished.bytes() <= io.capacity(Purpose::Capsule) / 32 {
                true => *data = Some(buffer),
                false => self.current = CurrentPdu::Spilled(*command, (*buffer).into()),
            }
        }
    }

    fn initialize(&mut self, request: Initialize) -> Result<(), Violation> {
        let alignment = request.alignment()?;
        let asked = request.digests;
        let digests = Digests::new().with_header(asked.header()).with_data(asked.data());
        let response = initialize(digests, MAX_TRANSFER_BYTES as u32);
        self.writer.push(PduKind::INITIALIZE_RESPONSE, &response);
        (self.writer.framing, self.initialized) = (Framing { digests, alignment }, true);
        Ok(())
    }

    /// Checks that a data PDU goes on exactly where its transfer left off.
    fn expect_data(&self, header: Header<'_>) -> Result<CurrentPdu, Violation> {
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
            Ok(CurrentPdu::Data(transfer.tag.get(), fetch.received..fetch.received + length))
        }
    }
}

struct Receiver<'a> {
    state: &'a mut State,
    events: &'a mut VecDeque<TargetEvent>,
}

impl Sink for Receiver<'_> {
    fn digests(&self) -> Digests {
        self.state.writer.framing.digests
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
                state.current = CurrentPdu::Command(header.read::<CommandPdu>().command, data);
            }
            (PduKind::HOST_DATA, true) => state.current = state.expect_data(header)?,
            _ => return Err(Fatal::SEQUENCE.into()),
        }
        Ok(true)
    }

    fn data(&mut self) -> &mut [u8] {
        match &mut self.state.current {
            CurrentPdu::Command(_, Some(buffer)) => buffer,
            CurrentPdu::Data(tag, range) => {
                let fetch = self.state.fetches[usize::from(*tag)].as_mut();
                fetch.map_or(&mut [], |fetch| &mut fetch.buffer[range.clone()])
            }
            _ => &mut [],
        }
    }

    fn end(&mut self, intact: bool) -> Result<(), ConnectionError> {
        let checked = |intact| if intact { Ok(()) } else { Err(Status::TRANSIENT_TRANSPORT_ERROR) };
        match mem::take(&mut self.state.current) {
            CurrentPdu::Nothing => {}
            CurrentPdu::Spilled(..) => {
                unreachable!("it has a buffer again before any more is read")
            }
            CurrentPdu::Command(command, data) => {
                let data =
                    checked(intact).and(in_capsule_data(&command.sgl, data, &[SglKind::TRANSPORT]));
                self.events.push_back(TargetEvent::Command(command, data));
            }
            CurrentPdu::Data(tag, range) => {
                self.state.data_pdus += 1;
                let whole = self.state.fetches[usize::from(tag)].take_if(|fetch| {
                    (fetch.received, fetch.intact) = (range.end, fetch.intact && intact);
                    fetch.received == fetch.buffer.len()
                });
                if let Some(Fetch { buffer, intact, .. }) = whole {
                    self.events.push_back(TargetEvent::Data(tag, checked(intact).map(|()| buffer)));
                }
            }
        }
        Ok(())
    }
}
