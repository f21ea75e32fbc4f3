//! Capsules on queue pairs, with whatever keys a test likes.

use std::collections::{HashMap, VecDeque};

use farblock_fabric::io::{
    Capsule, ConnId, ConnectionEvent, Event, Io, QpEvent, QpId, Verbs, WorkRequest,
};
use farblock_fabric::{Address, Buf, ConnectionError, PoolSize, Purpose, Reactor, Role, Timestamp};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, Configuration, Connect};
use farblock_nvme::fabrics::{ConnectData, FabricsType, Property};
use farblock_nvme::rdma::Request;
use farblock_nvme::{Command, Completion, Sgl};
use zerocopy::{FromBytes, IntoBytes};

use super::Host;
use crate::{DEADLINE, MIB};

/// One connection of an [`RdmaHost`].
pub struct Pair {
    id: QpId,
    owner: ConnId,
}

/// A blocking NVMe/RDMA host. All of its commands use one buffer.
pub struct RdmaHost {
    /// What the target reads and writes: 1 MiB.
    pub buffer: Buf,
    host: Host,
    events: HashMap<ConnId, VecDeque<QpEvent>>,
    opened: ConnId,
    io: Reactor,
}

impl RdmaHost {
    /// `host`, whose address is `rdma://IP:PORT`.
    pub fn new(host: Host) -> Self {
        let size = PoolSize { transfer_bytes: MIB, capsule_bytes: 0 };
        let mut io = Reactor::new(Role::Host, size, size).unwrap().without_spinning();
        let buffer = io.allocate(Purpose::Transfer, MIB).unwrap();
        Self { buffer, host, events: HashMap::new(), opened: 0, io }
    }

    /// Sets up a queue pair, and sends nothing.
    #[track_caller]
    pub fn open(&mut self, queue_id: u16, depth: u16) -> Result<Pair, ConnectionError> {
        let to = self.host.address.parse::<Address>().unwrap().resolve().unwrap()[0].socket;
        let (request, owner) = (Request::new(queue_id, depth, 0), self.opened);
        self.opened += 1;
        let id = self.io.connect(to, Default::default(), depth, request.as_bytes(), owner);
        let pair = Pair { id, owner };
        match self.next_event(&pair) {
            QpEvent::Established => Ok(pair),
            QpEvent::Failed(error) => {
                self.close(pair);
                Err(error)
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Makes a controller, and gives its admin queue and one I/O queue.
    #[track_caller]
    pub fn connect(&mut self, depth: u16) -> [Pair; 2] {
        let (admin, id) = self.connect_queue(ANY_CONTROLLER, 0, ADMIN_QUEUE_DEPTH);
        let enabled = Configuration::STANDARD.with_enable(true).value().into();
        let enable = Property::new(Property::CONFIGURATION, enabled);
        self.execute(&admin, FabricsType::PROPERTY_SET.command(enable), 0);
        [admin, self.connect_queue(id, 1, depth).0]
    }

    #[track_caller]
    fn connect_queue(&mut self, controller_id: u16, queue_id: u16, depth: u16) -> (Pair, u16) {
        let (pair, mut connect) = (self.open(queue_id, depth).unwrap(), Connect::default());
        (connect.queue_id, connect.depth_less_one) = (queue_id.into(), (depth - 1).into());
        let [name, subsystem] =
            [&self.host.name, &self.host.subsystem].map(|it| it.parse().unwrap());
        let data = ConnectData::new(&name, self.host.id(), &subsystem, controller_id);
        data.write_to_prefix(&mut self.buffer).unwrap();
        let id = self.execute(&pair, FabricsType::CONNECT.command(connect), size_of_val(&data));
        (pair, id as u16)
    }

    /// The descriptor for the first `length` bytes of the buffer.
    pub fn sgl(&self, pair: &Pair, length: usize) -> Sgl {
        let remote = self.io.remote_buffer(pair.id, &self.buffer);
        Sgl::keyed(remote.address, length as u32, remote.key)
    }

    /// Sends a command with this descriptor.
    pub fn submit(&mut self, pair: &Pair, mut command: Command, sgl: Sgl) {
        command.sgl = sgl;
        let capsule = Capsule::new(command.as_bytes());
        self.io.post(pair.id, WorkRequest::Send { capsule, data: None, invalidate: None });
        self.io.poll(Timestamp::default());
    }

    /// Runs a command that moves `length` bytes and must succeed, and gives its result.
    #[track_caller]
    pub fn execute(&mut self, pair: &Pair, command: Command, length: usize) -> u64 {
        self.submit(pair, command, self.sgl(pair, length));
        let completion = self.next_reply(pair).expect("the target closed the connection");
        assert!(completion.status().is_success(), "{completion:?}");
        completion.result.get()
    }

    /// The next completion, or `None` once the connection is broken.
    #[track_caller]
    pub fn next_reply(&mut self, pair: &Pair) -> Option<Completion> {
        match self.next_event(pair) {
            QpEvent::Received(capsule, _) => {
                Some(Completion::read_from_bytes(capsule.bytes()).unwrap())
            }
            QpEvent::Failed(_) => None,
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Destroys a queue pair, whatever it is doing.
    #[track_caller]
    pub fn close(&mut self, pair: Pair) {
        self.io.disconnect(pair.id);
        while !matches!(self.next_event(&pair), QpEvent::Closed) {}
        self.events.remove(&pair.owner);
    }

    #[track_caller]
    fn next_event(&mut self, pair: &Pair) -> QpEvent {
        let deadline = self.io.now() + DEADLINE;
        loop {
            while let Some(event) = self.io.event() {
                if let Event::Connection(owner, ConnectionEvent::QueuePair(event)) = event {
                    self.events.entry(owner).or_default().push_back(event);
                }
            }
            if let Some(event) = self.events.get_mut(&pair.owner).and_then(VecDeque::pop_front) {
                return event;
            }
            assert!(self.io.now() < deadline, "the target neither answered nor closed");
            self.io.poll(deadline);
        }
    }
}
