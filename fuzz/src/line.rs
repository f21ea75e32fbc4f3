//! One connection of a host that can send anything, and that checks all that the target sends.

use farblock_fabric::io::SocketId;
use farblock_nvme::tcp::{CommandPdu, Initialize, PduKind, ResponsePdu, Transfer};
use farblock_nvme::{Command, Completion, Direction, Sgl, Status};
use farblock_sim::world::Machine;
use zerocopy::IntoBytes;

use crate::pipe::{Pdu, Pipe};
use crate::script::Step;

/// A command that has been answered, with its data in either direction.
pub struct Exchange {
    pub command: Command,
    pub completion: Completion,
    pub data: Vec<u8>,
}

pub struct Line {
    pub pipe: Pipe,
    /// Those of its first ICReq, which is the only one that counts.
    digests: Option<u8>,
    /// The commands that have no answer yet, and their data.
    pub open: Vec<(Command, Vec<u8>)>,
    pub answered: Vec<Exchange>,
    /// The R2Ts that have not been met.
    pub asked: Vec<Transfer>,
    /// It meets them at once.
    pub is_prompt: bool,
    /// What to do to the next PDU.
    pub damage: Option<Step>,
    /// It knows which commands the target has been sent, and each has an ID of its own.
    pub is_orderly: bool,
    /// All data that the target has sent.
    pub heard: Vec<Vec<u8>>,
    next_id: u16,
}

impl Line {
    pub fn new(socket: SocketId) -> Self {
        Self {
            pipe: Pipe::new(socket),
            digests: None,
            open: Vec::new(),
            answered: Vec::new(),
            asked: Vec::new(),
            is_prompt: true,
            damage: None,
            is_orderly: true,
            heard: Vec::new(),
            next_id: 0,
        }
    }

    fn digests(&self) -> u8 {
        self.digests.unwrap_or_default()
    }

    fn send(&mut self, pdu: Pdu) {
        self.is_orderly &= self.damage.is_none();
        self.pipe.send(&match self.damage.take() {
            Some(step) => step.damage(pdu),
            None => pdu.encode(),
        });
    }

    /// Sends ICReq.
    pub fn greet(&mut self, digests: u8, alignment_less_one: u8) {
        let mut request = Initialize::default();
        (request.alignment_less_one, request.digests) = (alignment_less_one, digests.into());
        self.digests.get_or_insert(digests);
        self.send(Pdu::new(PduKind::INITIALIZE_REQUEST, request.as_bytes(), Vec::new(), 0));
    }

    /// Sends a command that moves `bytes` bytes. If they go to the target, they are `data` over and
    /// over. An ID of 0 is replaced by a new one.
    pub fn submit(&mut self, mut command: Command, bytes: u32, data: &[u8], in_capsule: bool) {
        let mut data = data.to_vec();
        if command.direction() == Direction::ToTarget || in_capsule {
            let bytes = bytes.min(256 << 10) as usize;
            data = data.repeat(bytes.div_ceil(data.len().max(1)));
            data.resize(bytes, 0);
        }
        if command.id == 0 {
            self.next_id += 1;
            command.id = self.next_id.into();
        }
        command.sgl = if in_capsule { Sgl::in_capsule(bytes) } else { Sgl::transport(bytes) };
        self.is_orderly &= self.open.iter().all(|open| open.0.id != command.id);
        let carried = if in_capsule { data.clone() } else { Vec::new() };
        let header = CommandPdu { command, ..CommandPdu::default() };
        self.send(Pdu::new(PduKind::COMMAND, header.as_bytes(), carried, self.digests()));
        self.open.push((command, data));
    }

    /// Sends up to `most` bytes for one of the R2Ts.
    pub fn deliver(&mut self, index: usize, most: usize) {
        let asked = &mut self.asked[index];
        let (id, offset) = (asked.command_id, asked.offset.get() as usize);
        let length = most.min(asked.length.get() as usize);
        let mut header = Transfer::new(id.get(), asked.tag.get(), offset, length);
        asked.offset += length as u32;
        asked.length -= length as u32;
        if asked.length == 0 {
            header.common.flags.set_last(true);
            self.asked.remove(index);
        }
        let own = self.open.iter().find(|open| open.0.id == id);
        let data = own.and_then(|open| open.1.get(offset..offset + length));
        let data = data.map_or_else(|| vec![0; length], Vec::from);
        self.send(Pdu::new(PduKind::HOST_DATA, header.as_bytes(), data, self.digests()));
    }

    /// Takes what has arrived, and sends what is waiting.
    pub fn pump(&mut self, machine: &mut Machine) {
        self.pipe.receive(machine).into_iter().for_each(|pdu| self.take(pdu));
        while self.is_prompt && !self.asked.is_empty() {
            self.deliver(0, usize::MAX);
        }
        self.pipe.flush(machine);
    }

    fn take(&mut self, pdu: Pdu) {
        if self.is_orderly && pdu.kind().takes_digests() {
            let expected = self.digests() & if pdu.data.is_empty() { 1 } else { 3 };
            assert_eq!(pdu.digests, expected, "these are not the digests that were asked for");
        }
        match pdu.kind() {
            PduKind::INITIALIZE_RESPONSE | PduKind::TARGET_TERMINATE => {}
            PduKind::RESPONSE => self.complete(pdu.read::<ResponsePdu>().completion),
            PduKind::READY_TO_TRANSFER => {
                self.locate(&pdu.read(), Direction::ToTarget);
                self.asked.push(pdu.read());
            }
            PduKind::TARGET_DATA => {
                let transfer: Transfer = pdu.read();
                assert_eq!(transfer.length.get() as usize, pdu.data.len());
                if let Some(index) = self.locate(&transfer, Direction::ToHost) {
                    self.open[index].1.clone_from(&pdu.data);
                }
                if transfer.common.flags.success() {
                    self.complete(Completion::new(transfer.command_id.get(), Status::SUCCESS, 0));
                }
                self.heard.push(pdu.data);
            }
            other => panic!("the target sent a PDU of type {other:?}"),
        }
    }

    fn find(&self, id: u16) -> Option<usize> {
        let index = self.open.iter().position(|open| open.0.id == id);
        assert!(index.is_some() || !self.is_orderly, "no command with ID {id} is open");
        index
    }

    /// The command of a transfer, which must lie within what that command has described.
    fn locate(&self, transfer: &Transfer, direction: Direction) -> Option<usize> {
        let index = self.find(transfer.command_id.get())?;
        let (command, end) = (&self.open[index].0, transfer.offset.get() + transfer.length.get());
        let fits = command.direction() == direction && end <= command.sgl.length();
        assert!(fits || !self.is_orderly, "{transfer:?} does not fit {command:?}");
        Some(index)
    }

    fn complete(&mut self, completion: Completion) {
        if let Some(index) = self.find(completion.id.get()) {
            let (command, data) = self.open.remove(index);
            self.answered.push(Exchange { command, completion, data });
        }
    }
}
