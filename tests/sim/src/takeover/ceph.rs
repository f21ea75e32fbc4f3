//! A model of Ceph: the board, the blocklist, and for each group a lock and one block.

use std::collections::{BTreeMap, BTreeSet};

use farblock::Uuid;
use farblock_target_core::cluster::{Board, GroupId, Map};

use super::{Breach, Omission};

#[derive(Default)]
pub struct Image {
    pub lock: Option<String>,
    /// The number of the write that the block holds, and of the last that a host saw complete.
    pub block: u64,
    pub acknowledged: u64,
}

#[derive(Default)]
pub struct Ceph {
    pub board: Board,
    pub blocklist: BTreeSet<String>,
    pub images: BTreeMap<GroupId, Image>,
    pub omission: Option<Omission>,
    pub expulsions: usize,
}

impl Ceph {
    pub fn swap(&mut self, read: &Board, map: Map, silent: &[Uuid]) {
        let is_as_read = |id| self.board.beats.get(id) == read.beats.get(id);
        if self.board.map == read.map && silent.iter().all(is_as_read) {
            self.board.map = Map { epoch: map.epoch + 1, ..map };
            self.expulsions += silent.len();
        }
    }

    /// Changes the map, and gives an epoch in which that holds.
    pub fn update(&mut self, change: impl FnOnce(&mut Map)) -> u64 {
        let (read, mut map) = (self.board.clone(), self.board.map.clone());
        change(&mut map);
        if map != read.map {
            self.swap(&read, map, &[]);
        }
        self.board.map.epoch
    }

    /// Takes a lock that is free or is a blocklisted client's, and gives what the block holds.
    pub fn lock(&mut self, group: GroupId, client: &str) -> Option<u64> {
        let image = self.images.entry(group).or_default();
        let is_free = image.lock.as_ref().is_none_or(|owner| self.blocklist.contains(owner));
        (is_free && !self.blocklist.contains(client)).then(|| {
            image.lock = Some(client.to_owned());
            image.block
        })
    }

    pub fn unlock(&mut self, group: GroupId, client: &str) {
        self.images.entry(group).or_default().lock.take_if(|owner| owner == client);
    }

    /// An OSD looks at the blocklist, and not at the lock. False if it refuses the write.
    pub fn write(&mut self, group: GroupId, client: &str, number: u64) -> Result<bool, Breach> {
        if self.blocklist.contains(client) && self.omission != Some(Omission::Blocklist) {
            return Ok(false);
        }
        let image = self.images.entry(group).or_default();
        if image.lock.as_deref() != Some(client) {
            return Err(Breach::StaleWrite);
        }
        image.block = number;
        Ok(true)
    }
}
