//! What the applications ask for.

use std::collections::VecDeque;
use std::ops::Range;

use farblock::polled::{Buffer, Operation};
use farblock::reservation::{Action, Kind};

use crate::checks::{Judge, Stamp, key_of, stamp_of};
use crate::cluster::{BLOCKS, Cluster, NAMESPACES};
use crate::initiator::Engine;
use crate::scenario::note;
use crate::world::{BLOCK, Machine};

/// What a buffer is filled with once its operation is over. No stamp looks like it.
const POISON: [u8; BLOCK] = [0xee; BLOCK];

/// The token of an operation that the judge does not know of.
const UNJUDGED: u64 = u64::MAX;

/// An operation, in blocks.
#[derive(Clone, Debug)]
pub enum Work {
    Read(Range<usize>),
    Verify(Range<usize>),
    Write { blocks: Range<usize>, durable: bool },
    Zero { blocks: Range<usize>, by_discard: bool },
    CompareAndWrite { start: usize, expected: Vec<Stamp> },
    Copy { sources: Vec<Range<usize>>, start: usize },
    Flush,
    Reserve(Action),
    Report,
}

impl Work {
    pub fn everything() -> Self {
        Self::Read(0..BLOCKS)
    }

    /// The blocks that it changes.
    pub fn written(&self) -> Range<usize> {
        match self {
            Self::Write { blocks, .. } | Self::Zero { blocks, .. } => blocks.clone(),
            Self::CompareAndWrite { start, expected } => *start..start + expected.len(),
            Self::Copy { sources, start } => {
                *start..start + sources.iter().map(Range::len).sum::<usize>()
            }
            _ => 0..0,
        }
    }
}

pub struct Application {
    pub host: usize,
    queue: Engine<Machine>,
    pub has_submitted: bool,
    /// Buffers that have come back, and that nothing may touch any more.
    returned: VecDeque<Buffer>,
}

impl Application {
    pub fn new(host: usize, queue: Engine<Machine>) -> Self {
        Self { host, queue, has_submitted: false, returned: VecDeque::new() }
    }

    fn buffer(&mut self, stamps: impl Iterator<Item = Stamp>) -> Buffer {
        let stamps = Vec::from_iter(stamps);
        let mut buffer = self.queue.buffer(stamps.len() * BLOCK).expect("the pool has leaked");
        for (sector, stamp) in buffer.chunks_mut(BLOCK).zip(stamps) {
            sector.as_chunks_mut().0.fill(stamp.to_le_bytes());
        }
        buffer
    }

    fn operation(&mut self, id: usize, work: &Work) -> Operation {
        let bytes =
            |blocks: &Range<usize>| (blocks.start * BLOCK) as u64..(blocks.end * BLOCK) as u64;
        let extent = |blocks: &Range<usize>| (bytes(blocks).start, (blocks.len() * BLOCK) as u64);
        let (offset, length) = extent(&work.written());
        let own = work.written().map(|block| stamp_of(id, block));
        match work {
            Work::Read(blocks) => Operation::Read {
                offset: bytes(blocks).start,
                buffer: self.buffer(blocks.clone().map(|_| Stamp::MAX)),
            },
            Work::Verify(blocks) => {
                Operation::Verify { offset: extent(blocks).0, length: extent(blocks).1 }
            }
            &Work::Write { durable, .. } => {
                Operation::Write { offset, buffer: self.buffer(own), durable }
            }
            Work::Zero { by_discard: true, .. } => Operation::Discard { offset, length },
            Work::Zero { .. } => Operation::WriteZeroes { offset, length, deallocate: false },
            Work::CompareAndWrite { expected, .. } => Operation::CompareAndWrite {
                offset,
                buffer: self.buffer(expected.iter().copied().chain(own)),
                durable: false,
            },
            Work::Copy { sources, .. } => Operation::Copy {
                sources: sources.iter().map(bytes).collect(),
                offset,
                durable: false,
            },
            Work::Flush => Operation::Flush,
            &Work::Reserve(action) => Operation::Reserve(action),
            Work::Report => Operation::ReportReservations { buffer: self.buffer([0].into_iter()) },
        }
    }

    /// Writes to a namespace that the judge does not know of.
    pub fn write_unjudged(&mut self, nsid: u32) {
        let buffer = self.buffer([1].into_iter());
        self.queue.submit(nsid, Operation::Write { offset: 0, buffer, durable: false }, UNJUDGED);
        self.has_submitted = true;
    }

    pub fn turn(&mut self, judge: &mut Judge) {
        self.has_submitted = false;
        self.queue.wait_once(farblock_fabric::Timestamp::NEVER);
        while let Some(done) = self.queue.completion() {
            if done.token == UNJUDGED {
                continue;
            }
            judge.completed(done.token as usize, done.result.map(drop), done.buffer.as_deref());
            if let Some(mut buffer) = done.buffer {
                buffer.as_chunks_mut().0.fill(POISON);
                self.returned.push_back(buffer);
                self.release_buffers(4);
            }
        }
    }

    pub fn release_buffers(&mut self, keep: usize) {
        for buffer in self.returned.drain(..self.returned.len().saturating_sub(keep)) {
            let is_untouched = buffer.as_chunks().0.iter().all(|sector| *sector == POISON);
            assert!(is_untouched, "a buffer was written to after it had come back");
        }
    }
}

impl Cluster {
    pub fn submit(&mut self, application: usize, namespace: usize, work: Work) {
        let application = &mut self.applications[application];
        let id = self.judge.submitted(application.host, namespace, work.clone());
        note!(self, "host {} submits {id} to namespace {namespace}: {work:?}", application.host);
        let operation = application.operation(id, &work);
        application.queue.submit(namespace as u32 + 1, operation, id as u64);
        application.has_submitted = true;
    }

    /// Mostly among the first few blocks, so that operations meet. Some outgrow a capsule.
    fn blocks(&mut self) -> Range<usize> {
        let (span, most) =
            self.rng.choice([(4, 2), (4, 4), (BLOCKS, 12), (BLOCKS, BLOCKS)]).unwrap();
        let length = self.rng.usize(1..=most);
        let start = self.rng.usize(..=span - length);
        start..start + length
    }

    pub fn submit_anything(&mut self) {
        let application = self.rng.usize(..self.applications.len());
        let (namespace, blocks) = (self.rng.usize(..NAMESPACES), self.blocks());
        let host = self.applications[application].host;
        if self.judge.can_claim(namespace, host) && self.rng.u8(..3) == 0 {
            note!(self, "host {host} takes its reservation of namespace {namespace} for a claim");
            self.hosts[host].claim(namespace as u32 + 1, key_of(host));
            self.judge.claimed(namespace, host);
        }
        // Reservations turn much work away, so only one namespace has them.
        let work = match self.rng.u8(..if namespace == 0 { 20 } else { 32 }) {
            0..4 => Work::Read(blocks),
            4..11 => Work::Write { blocks, durable: self.rng.u8(..4) == 0 },
            11..14 => {
                let start = self.rng.usize(..3);
                let expected = (start..start + self.rng.usize(1..=10).min(8))
                    .map(|block| self.judge.holds(namespace, block));
                Work::CompareAndWrite { start, expected: expected.collect() }
            }
            14 => Work::Zero { blocks, by_discard: self.rng.bool() },
            15 => {
                let mut source = || {
                    let start = self.rng.usize(20..BLOCKS - 5);
                    start..start + self.rng.usize(1..=5)
                };
                Work::Copy {
                    sources: vec![source(), source(), source()],
                    start: self.rng.usize(..5),
                }
            }
            16 => Work::Verify(blocks),
            17..20 => Work::Flush,
            _ if self.judge.is_reserving(namespace) || self.judge.has_claimed(namespace, host) => {
                Work::Write { blocks, durable: false }
            }
            20 => Work::Report,
            _ => Work::Reserve(self.action(host, namespace)),
        };
        self.submit(application, namespace, work);
    }

    fn action(&mut self, host: usize, namespace: usize) -> Action {
        let (key, victim) = (key_of(host), key_of(self.rng.usize(..self.hosts.len())));
        let kind = *self.rng.choice(Kind::ALL).unwrap();
        match self.rng.u8(..12) {
            0 => Action::Unregister { key },
            _ if !self.judge.seems_registered(namespace, host) => Action::Register { key },
            1..5 => Action::Acquire { key, kind },
            5..8 => Action::PreemptAndAbort { key, victim, kind },
            8 => Action::Preempt { key, victim, kind },
            9 | 10 => {
                Action::Release { key, kind: self.judge.seems_held_as(namespace).unwrap_or(kind) }
            }
            _ => Action::Clear { key },
        }
    }
}
