//! Judging a run from outside: from what the applications see, and from what reaches the drives.
//!
//! None of this shares code with the target or the initiator. A broken promise is a panic.

mod history;
mod reservations;

use farblock::reservation::{Kind, Report};
use farblock::{Error, Status};

use self::history::History;
pub use self::history::{Stamp, stamp_of};
use self::reservations::Possibilities;
pub use self::reservations::key_of;
use crate::cluster::{LISTENERS, NAMESPACES};
use crate::scenario::TRACING;
use crate::workload::Work;
use crate::world::{BLOCK, Drive, Landing};

/// Counts the things that the judge has been told of, and so orders them.
type Tick = u64;

#[derive(Debug)]
pub struct Operation {
    pub id: usize,
    host: usize,
    namespace: usize,
    work: Work,
    submitted: Tick,
    ended: Option<(Tick, Result<(), Error>)>,
    /// Each block that it may have written, which version of that it was, and whether no other
    /// operation can have written it.
    landings: Vec<(usize, usize, bool)>,
}

struct Host {
    paths: Vec<usize>,
    has_deadline: bool,
    /// Its writes wait for a flush, on a target that does not name its cache.
    confirms: bool,
    /// Since when it has taken its reservation of each namespace for a claim.
    claims: [Option<Tick>; NAMESPACES],
}

pub struct Judge {
    pub write_back: [bool; NAMESPACES],
    /// The target names its caches, and has Hold. Otherwise it passes for another maker's.
    pub is_farblock: bool,
    /// The listeners that are inaccessible, and have drained.
    pub closed: [bool; LISTENERS.len()],
    pub has_faulty_drive: bool,
    /// Everything has had time to recover.
    pub is_calm: bool,
    now: Tick,
    crashed_at: Tick,
    /// The target has restarted, and could not know that its caches were whole.
    may_have_lost_writes: bool,
    hosts: Vec<Host>,
    operations: Vec<Operation>,
    histories: [History; NAMESPACES],
    reservations: [Possibilities; NAMESPACES],
}

impl Judge {
    pub fn new(write_back: [bool; NAMESPACES], is_farblock: bool) -> Self {
        Self {
            write_back,
            is_farblock,
            may_have_lost_writes: false,
            closed: Default::default(),
            has_faulty_drive: false,
            is_calm: false,
            now: 0,
            crashed_at: 0,
            hosts: Vec::new(),
            operations: Vec::new(),
            histories: Default::default(),
            reservations: Default::default(),
        }
    }

    pub fn add_host(&mut self, paths: Vec<usize>, has_deadline: bool, confirms: bool) {
        self.hosts.push(Host { paths, has_deadline, confirms, claims: Default::default() });
    }

    pub fn confirms(&self, host: usize) -> bool {
        self.hosts[host].confirms
    }

    pub fn can_claim(&self, namespace: usize, host: usize) -> bool {
        !self.has_claimed(namespace, host) && self.reservations[namespace].is_held_by(host)
    }

    pub fn has_claimed(&self, namespace: usize, host: usize) -> bool {
        self.hosts[host].claims[namespace].is_some()
    }

    pub fn claimed(&mut self, namespace: usize, host: usize) {
        self.hosts[host].claims[namespace] = Some(self.now);
    }

    pub fn outstanding(&self) -> impl Iterator<Item = &Operation> {
        self.operations.iter().filter(|it| it.ended.is_none())
    }

    /// How many operations have succeeded, and how many have failed.
    pub fn outcomes(&self) -> (u64, u64) {
        let count = |ok| {
            self.operations.iter().flat_map(|it| &it.ended).filter(|it| it.1.is_ok() == ok).count()
        };
        (count(true) as u64, count(false) as u64)
    }

    pub fn holds(&self, namespace: usize, block: usize) -> Stamp {
        self.histories[namespace].current(block).stamp
    }

    pub fn is_reserving(&self, namespace: usize) -> bool {
        self.outstanding().any(|it| {
            it.namespace == namespace && matches!(it.work, Work::Reserve(_) | Work::Report)
        })
    }

    pub fn seems_registered(&self, namespace: usize, host: usize) -> bool {
        self.reservations[namespace].likeliest().registered[host]
    }

    pub fn seems_held_as(&self, namespace: usize) -> Option<Kind> {
        self.reservations[namespace].likeliest().held.map(|held| Kind::ALL[usize::from(held.0) - 1])
    }

    pub fn submitted(&mut self, host: usize, namespace: usize, work: Work) -> usize {
        self.now += 1;
        if let Work::Reserve(action) = work {
            self.reservations[namespace].begin(host, action);
        }
        let (id, landings) = (self.operations.len(), Vec::new());
        self.operations.push(Operation {
            id,
            host,
            namespace,
            work,
            submitted: self.now,
            ended: None,
            landings,
        });
        id
    }

    /// With the drives if they have lost their power.
    pub fn crashed(&mut self, drives: Option<&Vec<Drive>>) {
        self.now += 1;
        (self.crashed_at, self.closed) = (self.now, Default::default());
        self.may_have_lost_writes |= drives.is_some();
        for (history, drive) in self.histories.iter_mut().zip(drives.into_iter().flatten()) {
            history.lost_power(drive.versions(), self.now);
        }
    }

    /// Whether `it` could put `stamp` in `block`, if it were allowed to.
    fn writes(&self, it: &Operation, block: usize, stamp: Stamp) -> bool {
        it.work.written().contains(&block)
            && match &it.work {
                Work::Zero { .. } => stamp == 0,
                Work::Copy { sources, start } => {
                    let source = sources.iter().cloned().flatten().nth(block - start).unwrap();
                    self.histories[it.namespace]
                        .since(source, it.submitted)
                        .any(|held| held == stamp)
                }
                _ => stamp == stamp_of(it.id, block),
            }
    }

    /// Why `it` must not write to `block` now.
    fn objection(&self, it: &Operation, block: usize) -> Option<&'static str> {
        let overtaken = |ended| {
            let later = self.operations.iter().filter(|later| later.submitted > ended);
            let mut own =
                later.filter(|later| (later.host, later.namespace) == (it.host, it.namespace));
            own.any(|later| later.landings.iter().any(|&(at, _, is_sure)| at == block && is_sure))
        };
        Some(match (&it.ended, &it.work) {
            (Some((_, Ok(()))), _) => "it has succeeded already",
            (Some((_, Err(Error::Miscompare))), _) => "it was said to have written nothing",
            (Some((ended, Err(_))), _) if overtaken(*ended) => {
                "it has failed, and its host has written there since"
            }
            _ if !self.reservations[it.namespace].may_land(it.host) => {
                "a reservation has fenced its host off"
            }
            // Another target lets a write land that was in the network while the claim was lost.
            _ if self.is_farblock
                && self.hosts[it.host].claims[it.namespace]
                    .is_some_and(|since| since < it.submitted)
                && self.reservations[it.namespace].is_lost_to(it.host) =>
            {
                "its host has lost its claim"
            }
            _ if self.hosts[it.host].paths.iter().all(|&path| self.closed[path]) => {
                "its paths have been closed"
            }
            (_, Work::CompareAndWrite { .. })
                if it.landings.iter().any(|landing| landing.0 == block && landing.2) =>
            {
                "it has been carried out before"
            }
            (_, Work::CompareAndWrite { start, expected })
                if expected[block - start] != self.holds(it.namespace, block) =>
            {
                "the block no longer holds what it compared"
            }
            _ => return None,
        })
    }

    pub fn landed(&mut self, namespace: usize, Landing { block, data }: &Landing) {
        self.now += 1;
        let (block, stamp) = (*block, history::read_stamp(data));
        let own = self.operations.iter().filter(|it| it.namespace == namespace);
        let suspects = Vec::from_iter(
            own.filter(|it| self.writes(it, block, stamp))
                .map(|it| (it, self.objection(it, block))),
        );
        let writers = Vec::from_iter(suspects.iter().filter(|it| it.1.is_none()).map(|it| it.0.id));
        assert!(
            !writers.is_empty(),
            "{stamp:#x} has landed in block {block} of namespace {namespace}, from {suspects:?}"
        );
        if *TRACING {
            eprintln!("{:10} block {block} of namespace {namespace} is written by {writers:?}", "");
        }
        let version = self.histories[namespace].land(block, stamp, self.now);
        writers.iter().for_each(|&id| {
            self.operations[id].landings.push((block, version, writers.len() == 1))
        });
    }

    /// Its process has ended without an answer.
    pub fn abandoned(&mut self, id: usize, error: Error) {
        self.now += 1;
        self.operations[id].ended = Some((self.now, Err(error)));
    }

    pub fn completed(&mut self, id: usize, result: Result<(), Error>, data: Option<&[u8]>) {
        self.now += 1;
        if *TRACING {
            eprintln!("{:10} {id} ends: {result:?}", "");
        }
        let earlier = self.operations[id].ended.replace((self.now, result.clone()));
        let it = &self.operations[id];
        assert!(earlier.is_none(), "this has ended twice: {it:?}");
        let (reservations, host) = (&mut self.reservations[it.namespace], &self.hosts[it.host]);
        let writes = !matches!(it.work, Work::Read(_) | Work::Verify(_));
        let is_justified = match (&it.work, &result) {
            (Work::Reserve(_), _) => reservations.end(&result, host.has_deadline, self.now),
            (Work::Report, Ok(())) => {
                reservations.allows_report(&Report::decode(data.unwrap()).unwrap().unwrap())
            }
            (_, Ok(())) => reservations.was_possible(it.host, writes, true, it.submitted),
            (_, Err(Error::ReservationConflict)) => {
                reservations.was_possible(it.host, writes, false, it.submitted)
            }
            _ => true,
        };
        assert!(is_justified, "the reservations cannot have led to {it:?}: {reservations:?}");
        match result {
            Ok(()) => self.succeeded(id, data.unwrap_or_default()),
            Err(error) => {
                assert!(self.explains(it, &error), "nothing explains the failure of {it:?}")
            }
        }
    }

    fn explains(&self, it: &Operation, error: &Error) -> bool {
        let runs_once = matches!(it.work, Work::CompareAndWrite { .. } | Work::Reserve(_));
        match (error, &it.work) {
            (Error::ReservationConflict, _) => true,
            (Error::ClaimLost(_), _) => self.hosts[it.host].claims[it.namespace]
                .is_some_and(|since| self.reservations[it.namespace].may_have_lost(it.host, since)),
            (Error::WritesLost, Work::Flush) if self.is_farblock => {
                let after_a_fault = self.crashed_at > 0 && self.has_faulty_drive;
                self.write_back[it.namespace] && (self.may_have_lost_writes || after_a_fault)
            }
            (Error::WritesLost, Work::Flush) => !self.confirms(it.host),
            (Error::Miscompare, Work::CompareAndWrite { start, expected }) => {
                let history = &self.histories[it.namespace];
                let differed = (*start..).zip(expected).any(|(block, expected)| {
                    history.since(block, it.submitted).any(|held| held != *expected)
                });
                differed && !it.landings.iter().any(|landing| landing.2)
            }
            // A flush that has failed once fails until the target is restarted.
            (Error::Status(status), Work::Flush) if status.kind() == Status::WRITE_FAULT => {
                self.has_faulty_drive
            }
            _ if self.is_calm => false,
            (Error::Deadline { .. }, _) => self.hosts[it.host].has_deadline,
            (Error::OutcomeUnknown, _) => runs_once,
            (Error::Status(status), _) => match status.kind() {
                Status::PREEMPTED => it.namespace > 0,
                Status::INTERRUPTED => runs_once,
                Status::INVALID_FIELD => matches!(it.work, Work::Reserve(_)),
                Status::WRITE_FAULT | Status::UNRECOVERED_READ_ERROR | Status::INTERNAL_ERROR => {
                    self.has_faulty_drive
                }
                _ => false,
            },
            _ => false,
        }
    }

    fn succeeded(&mut self, id: usize, data: &[u8]) {
        let it = &self.operations[id];
        let history = &mut self.histories[it.namespace];
        for block in it.work.written() {
            assert!(
                it.landings.iter().any(|landing| landing.0 == block),
                "block {block} was never written by {it:?}"
            );
        }
        match &it.work {
            Work::Read(blocks) => {
                for (block, sector) in blocks.clone().zip(data.as_chunks::<BLOCK>().0) {
                    let stamp = history::read_stamp(sector);
                    let was_there = history.since(block, it.submitted).any(|held| held == stamp);
                    assert!(was_there, "block {block} never held {stamp:#x} during {it:?}");
                }
            }
            // Only its own host knows of writes from before a restart.
            Work::Flush => {
                let covered = self.operations.iter().filter(|write| {
                    write.namespace == it.namespace
                        && (write.host == it.host || write.submitted > self.crashed_at)
                        && matches!(write.ended, Some((ended, Ok(()))) if ended < it.submitted)
                });
                covered.for_each(|write| promise(history, write));
            }
            Work::Write { durable: true, .. } => promise(history, it),
            _ if !self.write_back[it.namespace] => promise(history, it),
            _ if !self.is_farblock && self.hosts[it.host].confirms => promise(history, it),
            _ => {}
        }
    }
}

/// The last copy of `write` to land is the one that was acknowledged.
fn promise(history: &mut History, write: &Operation) {
    for block in write.work.written() {
        if let Some(&(_, version, true)) = write.landings.iter().rfind(|landing| landing.0 == block)
        {
            history.promise(block, version, write.id);
        }
    }
}
