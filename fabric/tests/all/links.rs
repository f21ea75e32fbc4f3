//! A host's link and a target's, joined in memory.

use std::collections::{BTreeMap, VecDeque};

use farblock_fabric::host::{self, HostEvent, QueueSpec};
use farblock_fabric::io::{Accepted, ConnectionEvent, Incoming, Io};
use farblock_fabric::target::{self, TargetEvent};
use farblock_fabric::{Buf, Endpoint, Purpose, ReadBuffer, Timestamp, Transport};
use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use farblock_nvme::tcp::Digests;
use farblock_nvme::{Command, Completion, Direction, Status};
use proptest::prelude::*;

use crate::pipes::Pipes;

/// Whether it is a write, and its length.
type Transfer = (bool, usize);

fn pattern(number: u64, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at / 7 + at % 251) as u8 ^ number as u8).collect()
}

fn number(command: &Command) -> u64 {
    command.arguments::<BlockRange>().start.get()
}

/// Answers reads with their pattern, and panics at a write that is let through with another.
struct Server {
    link: target::Connection,
    fetching: BTreeMap<u16, Command>,
    brief: bool,
}

impl Server {
    fn turn(&mut self, io: &mut Pipes, scratch: &mut ReadBuffer) {
        let mut arrivals = VecDeque::new();
        arrivals.extend(self.link.handle(ConnectionEvent::Socket { hangup: false }));
        self.link.poll(io, scratch, &mut arrivals);
        while let Some(arrival) = arrivals.pop_front() {
            match arrival {
                TargetEvent::Command(command, Ok(None)) => {
                    let mut buffer =
                        io.allocate(Purpose::Transfer, command.sgl.length() as usize).unwrap();
                    if command.direction() == Direction::ToHost {
                        let data = pattern(number(&command), buffer.len());
                        buffer.copy_from_slice(&data);
                        let completion = Completion::new(command.id.get(), Status::SUCCESS, 0);
                        self.link.respond(io, &command, completion, Some(buffer), self.brief);
                    } else {
                        let tag = (0..).find(|tag| !self.fetching.contains_key(tag)).unwrap();
                        self.fetching.insert(tag, command);
                        self.link.fetch(io, tag, &command, buffer);
                    }
                }
                TargetEvent::Command(command, data) => {
                    self.written(io, &command, data.map(Option::unwrap))
                }
                TargetEvent::Data(tag, data) => {
                    let command = self.fetching.remove(&tag).unwrap();
                    self.written(io, &command, data);
                }
                TargetEvent::Failed(_) => self.link.close(io, &mut arrivals),
                TargetEvent::Closed => {}
            }
        }
        self.link.flush(io).unwrap();
    }

    fn written(&mut self, io: &mut Pipes, command: &Command, data: Result<Buf, Status>) {
        let status = data.map(|data| assert!(*data == pattern(number(command), data.len()))).err();
        let completion = Completion::new(command.id.get(), status.unwrap_or(Status::SUCCESS), 0);
        self.link.respond(io, command, completion, None, self.brief);
    }
}

/// Runs the transfers until nothing moves any more. Returns how many succeeded.
fn exchange(io: &mut Pipes, transfers: &[Transfer], digests: Digests, brief: bool) -> usize {
    let endpoint = Endpoint { transport: Transport::Tcp, socket: ([127, 0, 0, 1], 1).into() };
    let in_capsule_bytes = target::MAX_IN_CAPSULE_BYTES;
    let spec = QueueSpec {
        queue_id: 1,
        controller_id: 1,
        depth: 8,
        in_capsule_bytes,
        digests,
        options: Default::default(),
    };
    let mut link = host::Connection::connect(io, endpoint, spec, None, 0).unwrap();
    let incoming = Incoming { local: endpoint, peer: endpoint, origin: Accepted::Tcp(()) };
    let accepted = target::Connection::accept(io, incoming, 1).unwrap();
    let mut server = Server { link: accepted, fetching: BTreeMap::new(), brief };
    let (mut scratch, mut reports) = (ReadBuffer::default(), VecDeque::new());
    let (mut unsent, mut succeeded, mut quiet_turns) = ((0..).zip(transfers), 0, 0);
    while quiet_turns < 3 {
        while link.has_room()
            && let Some((number, &(writes, length))) = unsent.next()
        {
            let mut buffer = io.allocate(Purpose::Transfer, length).unwrap();
            buffer.copy_from_slice(&pattern(if writes { number } else { !number }, length));
            let opcode = if writes { IoOpcode::WRITE } else { IoOpcode::READ };
            let command = Command::new(opcode.0, 1, BlockRange::new(number, 1, Control::new()));
            link.submit(io, number, command, Some(buffer), Timestamp::NEVER);
        }
        let sent = io.sent;
        link.handle(io, ConnectionEvent::Socket { hangup: false }, &mut reports);
        link.poll(io, &mut scratch, &mut reports);
        server.turn(io, &mut scratch);
        quiet_turns = if io.sent == sent && io.is_quiet() { quiet_turns + 1 } else { 0 };
        for report in reports.drain(..) {
            if let HostEvent::Completed(number, completion, buffer) = report
                && completion.status().is_success()
            {
                assert!(*buffer.unwrap() == pattern(number, transfers[number as usize].1));
                succeeded += 1;
            }
        }
    }
    succeeded
}

fn transfers() -> impl Strategy<Value = Vec<Transfer>> {
    let length = prop_oneof![4 => 1..600usize, 2 => 16_000..17_000usize, 1 => 1..200_000usize];
    prop::collection::vec((any::<bool>(), length), 1..24)
}

fn amounts() -> impl Strategy<Value = Vec<usize>> {
    let awkward = prop::collection::vec(prop_oneof![1..9usize, 1..200usize, 1..300_000usize], 0..8);
    awkward.prop_map(|awkward| [awkward, vec![3000]].concat())
}

proptest! {
    #[test]
    fn every_transfer_arrives_whole_however_the_stream_is_cut(
        transfers in transfers(), amounts in amounts(), header: bool, data: bool, brief: bool,
    ) {
        let (mut io, digests) = (Pipes::new(amounts), Digests::new().with_header(header).with_data(data));
        prop_assert_eq!(exchange(&mut io, &transfers, digests, brief), transfers.len());
        prop_assert_eq!(io.pool.used_bytes(), 0);
    }

    #[test]
    fn with_digests_a_damaged_byte_fails_something_and_never_passes_as_data(
        transfers in transfers(), amounts in amounts(), brief: bool,
        place: prop::sample::Index, early: bool, flip in 1..=255u8,
    ) {
        let digests = Digests::new().with_header(true).with_data(true);
        let mut clean = Pipes::new(amounts.clone());
        exchange(&mut clean, &transfers, digests, brief);
        // The first PDU of each end has no digest. Headers are dense just after those.
        let guarded = clean.sent - 256;
        let mut io = Pipes::new(amounts);
        io.damage = Some((256 + place.index(if early { guarded.min(200) } else { guarded }), flip));
        prop_assert!(exchange(&mut io, &transfers, digests, brief) < transfers.len());
        prop_assert_eq!(io.pool.used_bytes(), 0);
    }
}
