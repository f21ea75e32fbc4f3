//! The commands in flight on one queue of a host.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use farblock_nvme::fabrics::FabricsType;
use farblock_nvme::{Command, Completion, Direction};
use slab::Slab;

use super::error::ConnectionError;
use super::host::{Answer, HostEvent, MAX_DEPTH};
use crate::{Buf, Timestamp};

/// The high bits of a CID count its slot's uses, so that a CQE that comes twice is not taken for
/// the next command's. The count stops short of the reserved CID 0xffff.
const GENERATIONS: u16 = u16::MAX / MAX_DEPTH;

pub(crate) struct Slot {
    token: u64,
    id: u16,
    deadline: Timestamp,
    pub direction: Direction,
    pub buffer: Option<Buf>,
    /// The transport is still reading the buffer.
    pub sending: bool,
    answer: Option<[u64; 2]>,
    /// TCP: how much data has come, or has been asked for.
    pub moved: usize,
    /// TCP: some data came with the wrong digest.
    pub damaged: bool,
    /// TCP: the target may fill only the start of the buffer, as SPDK does with an authentication
    /// message. The rest keeps what it held.
    pub may_be_short: bool,
}

impl Slot {
    #[inline]
    pub(crate) fn length(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| buffer.len())
    }
}

pub(crate) struct Slots {
    /// It grows to the most that were in flight at once.
    slots: Slab<Slot>,
    generations: Box<[u8]>,
}

impl Slots {
    pub(crate) fn new(count: u16) -> Self {
        Self { slots: Slab::new(), generations: vec![0; count.into()].into() }
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        self.generations.len() - self.slots.len()
    }

    #[inline]
    pub(crate) fn in_use(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn deadline(&self) -> Timestamp {
        self.slots.iter().map(|(_, slot)| slot.deadline).min().unwrap_or(Timestamp::NEVER)
    }

    pub(crate) fn tokens(&self) -> impl Iterator<Item = u64> {
        self.slots.iter().map(|(_, slot)| slot.token)
    }

    /// Gives `command` a slot and an ID.
    #[inline(always)]
    pub(crate) fn open(
        &mut self,
        token: u64,
        command: &mut Command,
        buffer: Option<Buf>,
        deadline: Timestamp,
    ) -> u16 {
        let index = self.slots.vacant_key() as u16;
        let generation = &mut self.generations[usize::from(index)];
        *generation = if u16::from(*generation) + 1 < GENERATIONS { *generation + 1 } else { 0 };
        let id = u16::from(*generation) * MAX_DEPTH + index;
        command.id = id.into();
        self.slots.insert(Slot {
            token,
            id,
            deadline,
            direction: if buffer.is_some() { command.direction() } else { Direction::None },
            buffer,
            sending: false,
            answer: None,
            moved: 0,
            damaged: false,
            may_be_short: command.fabrics_type() == Some(FabricsType::AUTH_RECEIVE),
        });
        index
    }

    /// The slot of the unanswered command that the target names.
    #[inline]
    pub(crate) fn find(&self, id: u16) -> Result<u16, ConnectionError> {
        let index = id % MAX_DEPTH;
        match self.slots.get(index.into()) {
            Some(slot) if slot.id == id && slot.answer.is_none() => Ok(index),
            _ => Err(ConnectionError::UnknownCid(id.into())),
        }
    }

    /// Takes a command's CQE. Gives the answer, unless the transport is still reading its buffer.
    #[inline(always)]
    pub(crate) fn answer(&mut self, index: u16, completion: Completion) -> Option<Answer> {
        let (slot, cqe) = (&mut self[index], zerocopy::transmute!(completion));
        if slot.sending {
            slot.answer = Some(cqe);
            return None;
        }
        Some(self.close(index, cqe))
    }

    /// The transport has finished with the buffer. Gives the answer, if that has come.
    #[inline(always)]
    pub(crate) fn sent(&mut self, index: u16) -> Option<Answer> {
        let slot = &mut self[index];
        slot.sending = false;
        slot.answer.map(|cqe| self.close(index, cqe))
    }

    #[inline(always)]
    fn close(&mut self, index: u16, cqe: [u64; 2]) -> Answer {
        let Slot { token, buffer, .. } = self.slots.remove(index.into());
        Answer { token, cqe, buffer }
    }

    /// The connection is gone.
    pub(crate) fn abandon_all(&mut self, events: &mut VecDeque<HostEvent>) {
        events.extend(self.slots.drain().map(|slot| HostEvent::Abandoned(slot.token, slot.buffer)));
        events.push_back(HostEvent::Closed);
    }
}

impl Index<u16> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, index: u16) -> &Slot {
        &self.slots[index.into()]
    }
}

impl IndexMut<u16> for Slots {
    #[inline]
    fn index_mut(&mut self, index: u16) -> &mut Slot {
        &mut self.slots[index.into()]
    }
}
