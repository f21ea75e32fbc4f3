//! The private data of RDMA connections, from the request to the Connect that must agree with it.
//!
//! Each step is one connection. Its body has the arguments of its Connect, and then the private
//! data, which is `count` bytes long. It then sends `who` commands at once.

use std::time::Duration;

use farblock_fabric::io::{Capsule, ConnectionEvent, Event, Io, QpEvent, QpId, Verbs, WorkRequest};
use farblock_fabric::{Purpose, Timestamp, Transport};
use farblock_nvme::fabrics::{ANY_CONTROLLER, Connect, FabricsType};
use farblock_nvme::rdma::{Reject, Request};
use farblock_nvme::{Command, Completion, Sgl};
use farblock_sim::world::{Drive, Machine};
use farblock_sim::{NQN, namespace, pool, subsystem};
use zerocopy::{FromBytes, IntoBytes};

use crate::script::{self, Step};
use crate::stage::{HOST, Stage, caller, enable, listener, queue};

/// Plays one input, and says how many queues it has connected.
pub fn run(input: &[u8]) -> usize {
    let (setting, steps) = script::read(input);
    let exports = vec![subsystem(vec![namespace(1, 0, 1)])];
    let stage = Stage::new(setting, vec![Drive::new(1)], exports);
    let mut host = Host { machine: Machine::new(&stage.world, pool(1)), stage, pairs: Vec::new() };
    let (mut controller, mut connected) = (ANY_CONTROLLER, 0);
    for step in steps.iter().take(6) {
        let (arguments, rest) = Connect::read_from_prefix(&step.body).unwrap();
        let mut private_data = rest.to_vec();
        private_data.resize(step.count.into(), step.how);
        // A host reads the same bytes so, if they come with a rejection.
        if let Ok((reject, _)) = Reject::read_from_prefix(&private_data) {
            assert!(!reject.reason.to_string().is_empty());
        }
        let expected = judge(&private_data);
        let decoded = Request::decode(&private_data, 256).map(|it| (it.queue_id.get(), it.depth()));
        assert_eq!(decoded.map_err(|reason| reason.0), expected);
        assert_eq!(host.open(&private_data), expected.is_ok(), "{private_data:x?}");
        let Ok((queue_id, depth)) = expected else { continue };

        let wanted = if arguments.queue_id == 0 { ANY_CONTROLLER } else { controller };
        let data = caller(HOST, 1, NQN, wanted);
        host.send(FabricsType::CONNECT.command(arguments), data.as_bytes());
        let answers = host.answers();
        let [answer] = answers[..] else { panic!("Connect has the answers {answers:?}") };
        if answer.status().is_success() {
            assert!(arguments.queue_id == queue_id && arguments.depth_less_one < depth);
            (controller, connected) = (answer.result.get() as u16, connected + 1);
        }
        (0..step.who).for_each(|_| host.send(enable(), &[]));
        assert!(host.answers().len() <= step.who.into());
    }
    host.pairs.iter().for_each(|&pair| host.machine.disconnect(pair));
    host.stage.finish();
    connected
}

/// The queue's ID and depth, or the transport specification's code for what is wrong.
fn judge(bytes: &[u8]) -> Result<(u16, u16), u8> {
    let word = |index: usize| u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]]);
    match () {
        _ if bytes.len() < 32 => Err(1),
        _ if word(0) != 0 => Err(2),
        _ if word(3) == 0 || word(3) > 255 => Err(4),
        _ if word(2) < word(3) => Err(5),
        _ => Ok((word(1), word(3) + 1)),
    }
}

/// A host that uses the last of its pairs.
struct Host {
    stage: Stage,
    machine: Machine,
    pairs: Vec<QpId>,
}

impl Host {
    fn events(&mut self) -> Vec<QpEvent> {
        self.stage.run(Duration::ZERO);
        self.machine.poll(Timestamp::NEVER);
        let own = |event| match event {
            Event::Connection(owner, ConnectionEvent::QueuePair(it))
                if owner == self.pairs.len() as u32 =>
            {
                Some(it)
            }
            _ => None,
        };
        std::iter::from_fn(|| self.machine.event()).filter_map(own).collect()
    }

    /// Whether the target accepts.
    fn open(&mut self, private_data: &[u8]) -> bool {
        let (to, owner) = (listener(Transport::Rdma).socket, self.pairs.len() as u32 + 1);
        self.pairs.push(self.machine.connect(to, Default::default(), 256, private_data, owner));
        match &self.events()[..] {
            [QpEvent::Established] => true,
            [QpEvent::Failed(_)] => false,
            other => panic!("a request has the answer {other:?}"),
        }
    }

    /// Data goes in the capsule, since the simulator would trust any address that it was given.
    fn send(&mut self, mut command: Command, data: &[u8]) {
        command.sgl = Sgl::in_capsule(data.len() as u32);
        let data = (!data.is_empty()).then(|| {
            let mut buffer = self.machine.allocate(Purpose::Capsule, data.len()).unwrap();
            buffer.copy_from_slice(data);
            (0, buffer)
        });
        let work =
            WorkRequest::Send { capsule: Capsule::new(command.as_bytes()), data, invalidate: None };
        self.machine.post(*self.pairs.last().unwrap(), work);
    }

    fn answers(&mut self) -> Vec<Completion> {
        let answer = |event| match event {
            QpEvent::Received(it, _) => Some(Completion::read_from_bytes(it.bytes()).unwrap()),
            _ => None,
        };
        self.events().into_iter().filter_map(answer).collect()
    }
}

/// An admin queue and an I/O queue, with private data as long as each kind of network makes it.
pub fn seeds() -> Vec<Vec<u8>> {
    let connection = |id, depth, length| {
        let body = [queue(id, depth).as_bytes(), Request::new(id, depth, id).as_bytes()].concat();
        Step::new(0, 1, 0).count(length).body(&body)
    };
    let both = |length| [connection(0, 32, length), connection(1, 256, length)];
    [32, 56, 196].map(|length| script::write(length / 8, &both(length))).into()
}
