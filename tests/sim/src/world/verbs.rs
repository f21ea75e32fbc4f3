//! RDMA. A host's memory stays within its target's reach until the host is told that its pair is
//! closed.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::{mem, ptr, slice};

use farblock_fabric::io::{
    Accepted, ConnId, ConnectionEvent, Event, Incoming, QpEvent, QpId, RemoteBuffer, Verbs,
    WorkRequest,
};
use farblock_fabric::{
    Buf, ConnectOptions, ConnectionError, Endpoint, Purpose, Timestamp, Transport,
};

use super::{Machine, Shared, ThreadId, Wire, World, peer_of};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unborn,
    /// Its request or acceptance is on its way.
    Greeting,
    Open,
    /// Its owner has been told that it has failed.
    Broken,
    Disconnected,
    /// Destroyed, though its peer doesn't know yet.
    Closed,
    Gone,
}

#[derive(Default)]
struct End {
    owner: Option<(ThreadId, ConnId)>,
    state: State,
    /// Writes and sends, and reads.
    lines: [VecDeque<WorkRequest>; 2],
    /// How much of that has been done.
    done: u64,
}

pub(super) struct Pairs {
    pub to: Endpoint,
    private_data: Vec<u8>,
    /// Its pairs are destroyed only once the wire carries again, so that late work may come first.
    lingers: bool,
    ends: [End; 2],
}

impl Pairs {
    pub(super) fn is_in_use(&self) -> bool {
        self.ends.iter().any(|end| !matches!(end.state, State::Unborn | State::Gone))
    }

    /// When this end can next do something, on a wire that is stalled until then.
    pub(super) fn ready_at(&self, side: usize, stalled_until: Timestamp) -> Option<Timestamp> {
        let End { state, lines, .. } = &self.ends[side];
        match state {
            State::Disconnected if !self.lingers => Some(Timestamp::default()),
            State::Greeting | State::Disconnected | State::Closed => Some(stalled_until),
            State::Open => lines.iter().any(|line| !line.is_empty()).then_some(stalled_until),
            State::Unborn | State::Broken | State::Gone => None,
        }
    }

    pub(super) fn abandon(&mut self, thread: ThreadId) {
        for end in &mut self.ends {
            if end.owner.take_if(|owner| owner.0 == thread).is_some() {
                (end.state, end.lines) = (State::Closed, Default::default());
            }
        }
    }
}

/// A request that no worker has answered. Dropping it refuses it.
pub struct Unanswered(Shared, Option<usize>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some(index) = self.1 {
            self.0.borrow_mut().pairs[index].ends[1].state = State::Closed;
            self.0.borrow_mut().revive(index);
        }
    }
}

impl World {
    pub(super) fn carry_work(&mut self, index: usize, side: usize) {
        let pairs = &mut self.pairs[index];
        let [own, other] = pairs.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let (owner, peer) = (own.owner, other.owner);
        match own.state {
            State::Greeting if side == 1 => {
                own.state = State::Open;
                if other.state == State::Open {
                    self.tell(peer, ConnectionEvent::QueuePair(QpEvent::Established));
                }
            }
            State::Greeting if self.listening => {
                own.state = State::Open;
                let request = Unanswered(self.this.upgrade().unwrap(), Some(index));
                let origin = Accepted::Rdma(request, mem::take(&mut pairs.private_data));
                self.accepted.push_back(Incoming {
                    local: pairs.to,
                    peer: peer_of(pairs.to),
                    origin,
                });
            }
            State::Greeting => self.fail_pair(index, side),
            State::Open => self.execute(index, side),
            State::Disconnected => {
                (own.state, own.owner) = (State::Closed, None);
                for work in mem::take(&mut own.lines).into_iter().flatten() {
                    if let WorkRequest::Send { data: Some((tag, buffer)), .. }
                    | WorkRequest::Read { tag, into: buffer, .. } = work
                    {
                        self.tell(
                            owner,
                            ConnectionEvent::QueuePair(QpEvent::Cancelled(tag, buffer)),
                        );
                    }
                }
                self.tell(owner, ConnectionEvent::QueuePair(QpEvent::Closed));
            }
            State::Closed => {
                own.state = State::Gone;
                self.fail_pair(index, 1 - side);
            }
            State::Unborn | State::Broken | State::Gone => unreachable!(),
        }
    }

    pub(super) fn fail_pair(&mut self, index: usize, side: usize) {
        let end = &mut self.pairs[index].ends[side];
        if matches!(end.state, State::Greeting | State::Open) {
            end.state = State::Broken;
            let owner = end.owner;
            self.tell(owner, ConnectionEvent::QueuePair(QpEvent::Failed(ConnectionError::Closed)));
        }
    }

    /// A late answer to a request finds its host gone, and must hear of that.
    fn revive(&mut self, index: usize) {
        let host = &mut self.pairs[index].ends[0];
        if host.state == State::Gone {
            host.state = State::Closed;
        }
        if !self.wires.iter().any(|it| it.0 == Wire::Pairs(index)) {
            self.wires.push((Wire::Pairs(index), Timestamp::default()));
        }
    }

    /// Carries out the first work of one of an end's lines.
    fn execute(&mut self, index: usize, side: usize) {
        let [own, other] = self.pairs[index].ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let (Some((thread, _)), Some((peer_thread, _))) = (own.owner, other.owner) else {
            return self.fail_pair(index, side);
        };
        let (owner, listener) = (own.owner, other.owner.filter(|_| other.state == State::Open));
        let line =
            usize::from(own.lines[0].is_empty() || !own.lines[1].is_empty() && self.rng.bool());
        own.done += 1;
        match own.lines[line].pop_front().unwrap() {
            WorkRequest::Send { capsule, data, .. } => {
                let mut copy = None;
                if let Some((_, data)) = &data {
                    copy = self.threads[peer_thread.0].allocate(Purpose::Capsule, data.len());
                    let copy = copy.as_mut().expect("the target keeps room for its receives");
                    copy.copy_from_slice(data);
                    self.touch("host NIC", data);
                    self.touch("target NIC", copy);
                }
                self.tell(listener, ConnectionEvent::QueuePair(QpEvent::Received(capsule, copy)));
                if let Some((tag, buffer)) = data {
                    self.tell(owner, ConnectionEvent::QueuePair(QpEvent::Done(tag, buffer)));
                }
            }
            WorkRequest::Read { tag, mut into, from } => {
                self.reach(index, from, &mut into, |own, remote| own.copy_from_slice(remote));
                self.tell(owner, ConnectionEvent::QueuePair(QpEvent::Done(tag, into)));
            }
            WorkRequest::Write { mut from, to } => {
                self.reach(index, to, &mut from, |own, remote| remote.copy_from_slice(own));
                self.deliver(thread, Event::Freed);
            }
        }
    }

    #[expect(unsafe_code)]
    fn reach(
        &mut self,
        index: usize,
        at: RemoteBuffer,
        own: &mut Buf,
        copy: fn(&mut [u8], &mut [u8]),
    ) {
        assert_eq!(at.key as usize, index, "a key of another connection");
        let start = ptr::with_exposed_provenance_mut(at.address as usize);
        // SAFETY: the host exposed a buffer of this length here. Its pool lives as long as the
        // world, and no slice of it is in use while the world makes a move.
        let remote = unsafe { slice::from_raw_parts_mut(start, own.len()) };
        copy(own, remote);
        self.touch("host NIC", remote);
        self.touch("target NIC", own);
    }
}

impl Machine {
    fn end<T>(&self, QpId(id): QpId, look: impl FnOnce(&mut End) -> T) -> T {
        look(&mut self.world.borrow_mut().pairs[id / 2].ends[id % 2])
    }
}

impl Verbs for Machine {
    type Request = Unanswered;

    fn accept(&mut self, mut request: Unanswered, _: u16, _: &[u8], owner: ConnId) -> QpId {
        let index = request.1.take().unwrap();
        let pair = QpId(2 * index + 1);
        self.end(pair, |end| (end.owner, end.state) = (Some((self.id, owner)), State::Greeting));
        self.world.borrow_mut().revive(index);
        pair
    }

    fn reject(&mut self, _: Unanswered, _: &[u8]) {}

    fn connect(
        &mut self,
        socket: SocketAddr,
        _: ConnectOptions,
        _: u16,
        data: &[u8],
        owner: ConnId,
    ) -> QpId {
        let world = &mut *self.world.borrow_mut();
        let (index, to) = (world.pairs.len(), Endpoint { transport: Transport::Rdma, socket });
        let host = End { owner: Some((self.id, owner)), state: State::Greeting, ..End::default() };
        let lingers = world.splits && world.rng.bool();
        world.pairs.push(Pairs {
            to,
            private_data: data.into(),
            lingers,
            ends: [host, End::default()],
        });
        world.wires.push((Wire::Pairs(index), Timestamp::default()));
        QpId(2 * index)
    }

    fn post(&mut self, pair: QpId, work: WorkRequest) {
        let line = usize::from(matches!(work, WorkRequest::Read { .. }));
        self.end(pair, |end| end.lines[line].push_back(work));
    }

    fn backlog(&self, _: QpId) -> usize {
        0
    }

    fn progress(&self, pair: QpId) -> Option<u64> {
        self.end(pair, |end| end.lines.iter().any(|line| !line.is_empty()).then_some(end.done))
    }

    fn remote_buffer(&self, QpId(id): QpId, buffer: &Buf) -> RemoteBuffer {
        RemoteBuffer { address: buffer.as_ptr().expose_provenance() as u64, key: (id / 2) as u32 }
    }

    fn disconnect(&mut self, pair: QpId) {
        self.end(pair, |end| end.state = State::Disconnected);
    }
}
