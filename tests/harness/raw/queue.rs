//! Commands on a connection.

use std::collections::HashMap;

use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use farblock_nvme::tcp::{CommandPdu, PduKind, ResponsePdu, Transfer};
use farblock_nvme::{Command, Completion, Sgl, Status};

use super::Connection;

/// The block size of the namespaces that [`Queue::read`] and [`Queue::write`] are for.
const BLOCK_BYTES: usize = 512;

/// A command for some blocks of namespace 1.
pub fn block_command(opcode: IoOpcode, start: u64, blocks: u32) -> Command {
    Command::new(opcode.0, 1, BlockRange::new(start, blocks, Control::new()))
}

/// A command from the standard's numbers: its opcode, and its dwords from 10 on.
pub fn command(opcode: u8, nsid: u32, dwords: &[u32]) -> Command {
    let all = std::array::from_fn(|index| dwords.get(index).copied().unwrap_or(0).into());
    Command::new(opcode, nsid, all as [zerocopy::little_endian::U32; 6])
}

/// Marks `command` as the first (1) or second (2) of a fused pair.
pub fn fused(half: u8, mut command: Command) -> Command {
    command.flags.set_fuse(half);
    command
}

/// The data of a Copy, given the first block and the count of each source.
pub fn copy_sources(sources: &[(u64, u32)]) -> Vec<u8> {
    let entry = |&(start, blocks): &(u64, u32)| [0, start, u64::from(blocks - 1), 0];
    sources.iter().flat_map(entry).flat_map(u64::to_le_bytes).collect()
}

/// How a command's data travels.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    /// It has none.
    None,
    /// These bytes go in its capsule.
    InCapsule(&'a [u8]),
    /// These bytes go when the target asks for them.
    OnRequest(&'a [u8]),
    /// This many bytes come back.
    Expect(usize),
}

/// How a command ended.
#[derive(Debug, Default)]
pub struct Reply {
    /// The completion.
    pub completion: Completion,
    /// The data that came back.
    pub data: Vec<u8>,
    /// How many bytes the target asked for by R2T.
    pub requested_bytes: usize,
}

impl Reply {
    /// The status, without its flags.
    pub fn status(&self) -> Status {
        self.completion.status().kind()
    }

    /// The status as the standard's number: SCT and SC.
    pub fn code(&self) -> u16 {
        self.status().into_bits()
    }

    /// The result of a command that must have succeeded.
    #[track_caller]
    pub fn result(&self) -> u64 {
        assert_eq!(self.status(), Status::SUCCESS);
        self.completion.result.get()
    }

    /// The data of a command that must have succeeded.
    #[track_caller]
    pub fn into_data(self) -> Vec<u8> {
        assert_eq!(self.status(), Status::SUCCESS);
        self.data
    }
}

#[derive(Default)]
struct Pending {
    outgoing: Vec<u8>,
    expected_bytes: usize,
    saw_last: bool,
    reply: Reply,
}

/// A queue, which may have many commands under way.
pub struct Queue {
    /// The connection, for a test that leaves the rules.
    pub connection: Connection,
    /// The most data to put in one H2CData PDU.
    pub pdu_bytes: usize,
    next_id: u16,
    pending: HashMap<u16, Pending>,
}

impl Queue {
    /// A queue that has sent no Connect yet.
    pub fn new(connection: Connection) -> Self {
        // Command IDs are opaque, so start with one that would be a bad index.
        let (pdu_bytes, next_id) = (connection.max_data_bytes, 0xf000);
        Self { connection, pdu_bytes, next_id, pending: HashMap::new() }
    }

    /// Gives a command its ID and descriptor, and expects its reply, but leaves the sending of its
    /// PDU to the caller.
    pub fn prepare(&mut self, mut command: Command, data: Data) -> (u16, Vec<u8>) {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1) % u16::MAX;
        let pending = self.pending.entry(id).or_default();
        let mut in_capsule: &[u8] = &[];
        command.id = id.into();
        command.sgl = match data {
            Data::None => Sgl::transport(0),
            Data::InCapsule(bytes) => {
                in_capsule = bytes;
                Sgl::in_capsule(bytes.len() as u32)
            }
            Data::OnRequest(bytes) => {
                pending.outgoing = bytes.to_vec();
                Sgl::transport(bytes.len() as u32)
            }
            Data::Expect(length) => {
                pending.expected_bytes = length;
                Sgl::transport(length as u32)
            }
        };
        let header = CommandPdu { command, ..CommandPdu::default() };
        (id, self.connection.encode(PduKind::COMMAND, false, &header, in_capsule))
    }

    /// Sends a command, and gives its ID.
    pub fn submit(&mut self, command: Command, data: Data) -> u16 {
        let (id, pdu) = self.prepare(command, data);
        self.connection.send(&pdu);
        id
    }

    /// Starts a write at block 0, and gives the PDU with the data that the target has asked for.
    #[track_caller]
    pub fn begin_write(&mut self, data: &[u8]) -> Vec<u8> {
        let write = block_command(IoOpcode::WRITE, 0, data.len() as u32 / 512);
        let id = self.submit(write, Data::OnRequest(data));
        let request: Transfer = self.connection.receive().unwrap().header();
        assert_eq!(request.length.get() as usize, data.len());
        let header = Transfer::new(id, request.tag.get(), 0, data.len());
        self.connection.encode(PduKind::HOST_DATA, true, &header, data)
    }

    /// Moves data until some command completes. `None` if the target closes the connection first.
    #[track_caller]
    pub fn next_reply(&mut self) -> Option<Reply> {
        loop {
            let pdu = self.connection.receive()?;
            match pdu.common.kind {
                PduKind::READY_TO_TRANSFER => self.answer(pdu.header()),
                PduKind::TARGET_DATA => {
                    let part: Transfer = pdu.header();
                    let pending = self.pending.get_mut(&part.command_id.get()).expect("a known ID");
                    assert!(!pdu.common.flags.success(), "flow control needs a response");
                    assert!(!pending.saw_last, "data after the last");
                    assert_eq!(part.offset.get() as usize, pending.reply.data.len());
                    assert_eq!(part.length.get() as usize, pdu.data.len());
                    pending.saw_last = pdu.common.flags.last();
                    pending.reply.data.extend(pdu.data);
                }
                PduKind::RESPONSE => {
                    let completion = pdu.header::<ResponsePdu>().completion;
                    let pending = self.pending.remove(&completion.id.get()).expect("a known ID");
                    if completion.status().is_success() {
                        assert_eq!(pending.reply.data.len(), pending.expected_bytes);
                        assert_eq!(pending.saw_last, pending.expected_bytes > 0);
                    }
                    return Some(Reply { completion, ..pending.reply });
                }
                _ => panic!("unexpected {pdu:?}"),
            }
        }
    }

    fn answer(&mut self, request: Transfer) {
        let (id, tag) = (request.command_id.get(), request.tag.get());
        let Pending { outgoing, reply, .. } = self.pending.get_mut(&id).expect("a known ID");
        assert_eq!(request.offset.get() as usize, reply.requested_bytes, "an R2T out of order");
        let end = reply.requested_bytes + request.length.get() as usize;
        assert!(request.length != 0 && end <= outgoing.len(), "{request:?}");
        for part in outgoing[reply.requested_bytes..end].chunks(self.pdu_bytes) {
            let header = Transfer::new(id, tag, reply.requested_bytes, part.len());
            reply.requested_bytes += part.len();
            let last = reply.requested_bytes == end;
            self.connection.send(&self.connection.encode(PduKind::HOST_DATA, last, &header, part));
        }
    }

    /// Runs a command, which must be the next to complete.
    #[track_caller]
    pub fn execute(&mut self, command: Command, data: Data) -> Reply {
        let id = self.submit(command, data);
        let reply = self.next_reply().expect("the target closed the connection");
        assert_eq!(reply.completion.id, id, "another command completed: {reply:?}");
        reply
    }

    /// Sends commands one after the other, and gives their status codes in the same order.
    #[track_caller]
    pub fn statuses<const N: usize>(&mut self, commands: [(Command, Data); N]) -> [u16; N] {
        let ids = commands.map(|(command, data)| self.submit(command, data));
        let replies = ids.map(|_| self.next_reply().expect("the target closed the connection"));
        ids.map(|id| replies.iter().find(|it| it.completion.id == id).expect("an answer").code())
    }

    /// Reads from namespace 1, in blocks of 512 bytes.
    #[track_caller]
    pub fn read(&mut self, start: u64, length: usize) -> Reply {
        let command = block_command(IoOpcode::READ, start, (length / BLOCK_BYTES) as u32);
        self.execute(command, Data::Expect(length))
    }

    /// Writes to namespace 1, in blocks of 512 bytes.
    #[track_caller]
    pub fn write(&mut self, start: u64, bytes: &[u8]) -> Reply {
        let command = block_command(IoOpcode::WRITE, start, (bytes.len() / BLOCK_BYTES) as u32);
        self.execute(command, Data::OnRequest(bytes))
    }
}
