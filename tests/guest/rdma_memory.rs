//! What an RDMA peer can reach, asked of the device itself. Reactors in this process play the peers.

use std::net::SocketAddr;

use farblock_fabric::io::{
    Accepted, Capsule, ConnectionEvent, Event, Io, QpEvent, QpId, RemoteBuffer, Verbs, WorkRequest,
};
use farblock_fabric::{
    Buf, CHUNK_BYTES, Endpoint, Listener, PoolSize, Purpose, Reactor, Role, Timestamp,
};
use farblock_nvme::fabrics::{
    ANY_CONTROLLER, Configuration, Connect, ConnectData, FabricsType, Property,
};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::rdma::Request;
use farblock_nvme::{Command, Completion, Sgl};
use farblock_tests::data::Direct;
use farblock_tests::fixtures::recycling::{self, Owner, SECRET};
use farblock_tests::fixtures::teardown;
use farblock_tests::raw::block_command;
use farblock_tests::{HOST, KIB, MIB, NQN, Transport, lab, sh, wait_for};
use zerocopy::{FromBytes, IntoBytes};

#[test]
#[ignore = "make test-guest"]
fn a_peer_reaches_only_what_is_meant_for_it() {
    lab::in_guest(|| {
        a_targets_buffers_are_closed_even_to_a_peer_that_has_their_key();
        a_target_reaches_one_queues_pool_and_nothing_else_of_a_host();
        on_iwarp_a_sink_is_open_to_its_own_host_alone_and_starts_clean();
        on_iwarp_data_moves_both_ways_and_no_sink_stays_open();

        let mut target = recycling::serve(lab::DRIVE);
        a_write_whose_data_cannot_all_be_fetched_stores_nothing(&target);
        teardown::each_end_outlives_the_other(&mut target, Transport::Rdma);
    });
}

/// A reactor, and what has happened to its queue pairs.
struct End {
    io: Reactor,
    role: Role,
    events: Vec<QpEvent>,
}

impl End {
    fn new(role: Role) -> Self {
        let size = PoolSize { transfer_bytes: CHUNK_BYTES, capsule_bytes: CHUNK_BYTES };
        Self { io: Reactor::new(role, size, size).unwrap(), role, events: Vec::new() }
    }

    fn target_on_iwarp() -> Self {
        let end = Self::new(Role::Target);
        Self { io: end.io.as_if_on_iwarp(), ..end }
    }

    fn buffer(&mut self, bytes: usize, fill: u8) -> Buf {
        let mut buffer = self.io.allocate(Purpose::Transfer, bytes).unwrap();
        buffer.fill(fill);
        buffer
    }

    fn turn(&mut self) {
        self.io.poll(Timestamp::default());
        while let Some(event) = self.io.event() {
            if let Event::Connection(_, ConnectionEvent::QueuePair(event)) = event {
                self.events.push(event);
            }
        }
    }

    fn poll(&mut self) -> Option<QpEvent> {
        self.turn();
        (!self.events.is_empty()).then(|| self.events.remove(0))
    }

    #[track_caller]
    fn next(&mut self) -> QpEvent {
        wait_for("something to happen to a queue pair", || self.poll())
    }

    /// Connects to `other`, which may then issue RDMA READs. Gives each one's pair.
    fn join(&mut self, depth: u16, other: &mut Self) -> (QpId, QpId) {
        let listener =
            Listener::bind(Endpoint { transport: Transport::Rdma, socket: at(0) }).unwrap();
        let own = self.io.connect(listener.endpoint().socket, depth, &[], 0).unwrap();
        let incoming = wait_for("a request to connect", || {
            self.turn();
            listener.accept().unwrap()
        });
        let Accepted::Rdma(request, _) = incoming.origin else { unreachable!() };
        let others = other.io.accept(request, 32, &[], 0).unwrap();
        wait_for("the connection", || {
            let mut ends = [&mut *self, &mut *other];
            ends.iter_mut().for_each(|end| end.turn());
            ends.iter().all(|end| end.role == Role::Target || !end.events.is_empty()).then_some(())
        });
        for event in self.events.drain(..).chain(other.events.drain(..)) {
            assert!(matches!(event, QpEvent::Established), "{event:?}");
        }
        (own, others)
    }

    fn send(&mut self, pair: QpId, capsule: &[u8]) {
        self.io.post(
            pair,
            WorkRequest::Send { capsule: Capsule::new(capsule), data: None, invalidate: None },
        );
    }

    /// Writes 512 ones, and sends a message that arrives only if that was allowed.
    fn write(&mut self, pair: QpId, to: RemoteBuffer) {
        let from = self.buffer(512, 1);
        self.io.post(pair, WorkRequest::Write { from, to });
        self.send(pair, &[0]);
        self.turn();
    }

    #[track_caller]
    fn expect_refusal(&mut self) {
        let event = self.next();
        assert!(
            matches!(&event, QpEvent::Failed(it) if it.to_string().contains("bad key")),
            "{event:?}"
        );
    }
}

fn at(port: u16) -> SocketAddr {
    SocketAddr::new(lab::IP.parse().unwrap(), port)
}

fn holds(bytes: &[u8], value: u8) -> bool {
    bytes.iter().all(|&byte| byte == value)
}

/// Has a new peer of `end` read, and another write, at what `aim` names. Says which was allowed.
fn probe(end: &mut End, aim: impl Fn(&End, QpId) -> RemoteBuffer) -> [bool; 2] {
    [true, false].map(|reads| {
        let mut peer = End::new(Role::Host);
        let (own, pair) = end.join(8, &mut peer);
        let (remote, into) = (aim(end, own), peer.buffer(512, 0));
        match reads {
            true => peer.io.post(pair, WorkRequest::Read { tag: 0, into, from: remote }),
            false => peer.write(pair, remote),
        }
        let allowed = wait_for("the device's verdict", || match peer.poll() {
            Some(QpEvent::Done(_, data)) => Some(holds(&data, SECRET)),
            Some(QpEvent::Failed(error)) if error.to_string().contains("bad key") => Some(false),
            None => matches!(end.poll(), Some(QpEvent::Received(..))).then_some(true),
            Some(other) => panic!("{other:?}"),
        });
        end.io.disconnect(own);
        while !matches!(end.next(), QpEvent::Closed) {}
        allowed
    })
}

fn a_targets_buffers_are_closed_even_to_a_peer_that_has_their_key() {
    let mut target = End::new(Role::Target);
    for purpose in [Purpose::Transfer, Purpose::Capsule] {
        let mut buffer = target.io.allocate(purpose, 512).unwrap();
        buffer.fill(SECRET);
        assert_eq!(probe(&mut target, |end, pair| end.io.remote_buffer(pair, &buffer)), [false; 2]);
        assert!(holds(&buffer, SECRET));
    }
}

fn a_target_reaches_one_queues_pool_and_nothing_else_of_a_host() {
    let (mut host, mut other_queue) = (End::new(Role::Host), End::new(Role::Host));
    let (own, others, heap) =
        (host.buffer(512, SECRET), other_queue.buffer(512, SECRET), vec![SECRET; 512]);
    assert_eq!(probe(&mut host, |end, pair| end.io.remote_buffer(pair, &own)), [true; 2]);
    assert!(holds(&own, 1));

    let address = heap.as_ptr() as u64;
    assert_eq!(
        probe(&mut host, |end, pair| RemoteBuffer { address, ..end.io.remote_buffer(pair, &own) }),
        [false; 2]
    );
    let mut its_target = End::new(Role::Target);
    let (pair, _) = other_queue.join(8, &mut its_target);
    assert_eq!(probe(&mut host, |_, _| other_queue.io.remote_buffer(pair, &others)), [false; 2]);
    assert!(holds(&heap, SECRET) && holds(&others, SECRET));
}

/// A size that no other region has.
const SINK_BYTES: usize = 3 * 4096 - 512;

/// The remote keys of the machine's regions of that size.
fn sink_keys() -> Vec<u32> {
    let key = |line: &str| {
        let key = line.split_whitespace().skip_while(|&word| word != "rkey").nth(1).unwrap();
        u32::from_str_radix(key.trim_start_matches("0x"), 16).unwrap()
    };
    let regions = sh("rdma resource show mr").text();
    regions.lines().filter(|line| line.contains(&format!("mrlen {SINK_BYTES} "))).map(key).collect()
}

fn on_iwarp_a_sink_is_open_to_its_own_host_alone_and_starts_clean() {
    let (mut target, mut host, mut other) =
        (End::target_on_iwarp(), End::new(Role::Host), End::new(Role::Host));
    let (hosts_pair, pair) = host.join(2, &mut target);
    let (others_pair, _) = other.join(2, &mut target);
    let (into, neighbour) = (target.buffer(SINK_BYTES, SECRET), target.buffer(512, SECRET));
    let (source, address) = (host.buffer(SINK_BYTES, 2), into.as_ptr() as u64);

    // The host has too few receives for these, which keeps the RDMA READ behind them waiting.
    (0..30).for_each(|_| target.send(pair, &[0]));
    target.turn();
    target.io.post(
        pair,
        WorkRequest::Read { tag: 7, into, from: host.io.remote_buffer(hosts_pair, &source) },
    );
    target.turn();
    let [key] = sink_keys()[..] else { panic!("the sink has no region of its own") };

    other.write(others_pair, RemoteBuffer { address: address + 512, key });
    other.expect_refusal();
    assert!(matches!(target.next(), QpEvent::Failed(_)));
    host.write(hosts_pair, RemoteBuffer { address, key });
    assert!(matches!(target.next(), QpEvent::Received(..)));
    host.write(hosts_pair, RemoteBuffer { address: neighbour.as_ptr() as u64, key });
    assert!(matches!(target.next(), QpEvent::Failed(_)));

    target.io.disconnect(pair);
    let QpEvent::Cancelled(7, sink) = target.next() else { panic!("the sink did not come back") };
    assert!(holds(&sink[..512], 1) && holds(&sink[512..], 0) && holds(&neighbour, SECRET));
    assert!(sink_keys().is_empty());
}

fn on_iwarp_data_moves_both_ways_and_no_sink_stays_open() {
    let (mut target, mut host) = (End::target_on_iwarp(), End::new(Role::Host));
    let (hosts_pair, pair) = host.join(8, &mut target);
    let (into, theirs) = (target.buffer(SINK_BYTES, SECRET), host.buffer(SINK_BYTES, 2));
    let remote = host.io.remote_buffer(hosts_pair, &theirs);
    target.io.post(pair, WorkRequest::Read { tag: 7, into, from: remote });
    let QpEvent::Done(7, data) = target.next() else { panic!("the RDMA READ failed") };
    assert!(holds(&data, 2));
    assert!(sink_keys().is_empty());

    target.write(pair, remote);
    assert!(matches!(host.next(), QpEvent::Received(..)));
    assert!(holds(&theirs[..512], 1) && holds(&theirs[512..], 2));

    // More than there are receives, so each must have been posted again.
    for mark in 0..40 {
        let data = Some((0, host.buffer(1024, mark)));
        host.io.post(
            hosts_pair,
            WorkRequest::Send { capsule: Capsule::new(&[0; 64]), data, invalidate: None },
        );
        assert!(matches!(host.next(), QpEvent::Done(..)));
        let QpEvent::Received(_, Some(data)) = target.next() else { panic!("no data came") };
        assert!(*data == [mark; 1024]);
    }
}

/// One queue of a host that makes its own descriptors.
struct Queue(End, QpId);

impl Queue {
    /// Also gives the ID of its controller.
    fn connect(queue_id: u16, controller_id: u16) -> (Self, u16) {
        let (mut end, request) = (End::new(Role::Host), Request::new(queue_id, 32, controller_id));
        let pair = end.io.connect(at(4420), 32, request.as_bytes(), 0).unwrap();
        assert!(matches!(end.next(), QpEvent::Established));
        let mut connect = Connect::default();
        (connect.queue_id, connect.depth_less_one) = (queue_id.into(), 31.into());
        connect.keep_alive_ms = if queue_id == 0 { 600_000 } else { 0 }.into();
        let mut data =
            ConnectData::new(&NQN.parse().unwrap(), [1; 16], &NQN.parse().unwrap(), controller_id);
        data.host = farblock_nvme::Text::terminated(HOST);
        let mut buffer = end.buffer(size_of_val(&data), 0);
        buffer.copy_from_slice(data.as_bytes());
        let RemoteBuffer { address, key } = end.io.remote_buffer(pair, &buffer);
        let (mut queue, sgl) = (Self(end, pair), Sgl::keyed(address, buffer.len() as u32, key));
        let answer = queue.execute(FabricsType::CONNECT.command(connect), sgl).unwrap();
        (queue, answer as u16)
    }

    /// `None` unless it succeeds.
    fn execute(&mut self, mut command: Command, sgl: Sgl) -> Option<u64> {
        command.sgl = sgl;
        self.0.send(self.1, command.as_bytes());
        let QpEvent::Received(capsule, _) = self.0.next() else { return None };
        let completion = Completion::read_from_bytes(capsule.bytes()).unwrap();
        completion.status().is_success().then_some(completion.result.get())
    }
}

fn a_write_whose_data_cannot_all_be_fetched_stores_nothing(target: &farblock_tests::Target) {
    let (mut owner, drive) = (Owner::connect(target), Direct::open(lab::DRIVE));
    let enable = Property::new(
        Property::CONFIGURATION,
        Configuration::STANDARD.with_enable(true).value().into(),
    );
    // The data runs past the end of the host's region, has a wrong key, and last is as it should be.
    for (offset, wrong_bits, stored) in [(MIB - 4 * KIB, 0, 0), (0, 1, 0), (0, 0, 3)] {
        let (mut admin, controller) = Queue::connect(0, ANY_CONTROLLER);
        admin.execute(FabricsType::PROPERTY_SET.command(enable), Sgl::keyed(0, 0, 0)).unwrap();
        let (mut queue, _) = Queue::connect(1, controller);
        let data = queue.0.buffer(MIB, 3);
        let RemoteBuffer { address, key } = queue.0.io.remote_buffer(queue.1, &data);
        owner.stain();
        let sgl = Sgl::keyed(address + offset as u64, 64 * KIB as u32, key ^ wrong_bits);
        let outcome = queue.execute(block_command(IoOpcode::WRITE, 0, 128), sgl);
        assert_eq!(outcome.is_some(), stored != 0);
        drive.assert_holds(0, &[stored; 64 * KIB]);
    }
}
