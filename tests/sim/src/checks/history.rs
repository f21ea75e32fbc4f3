//! What each block of a namespace has held and when, and which of that was said to be safe.

use super::Tick;
use crate::cluster::BLOCKS;
use crate::world::Sector;

/// Names the contents of a block, which are this number over and over.
pub type Stamp = u64;

pub fn stamp_of(operation: usize, block: usize) -> Stamp {
    (operation as u64 + 1) << 8 | block as u64
}

pub fn read_stamp(sector: &Sector) -> Stamp {
    assert!(sector[8..] == sector[..sector.len() - 8], "a block is a mixture: {sector:02x?}");
    Stamp::from_le_bytes(*sector.first_chunk().unwrap())
}

#[derive(Clone, Copy, Default)]
pub struct Version {
    pub stamp: Stamp,
    /// The operation whose durability has been promised.
    promised_for: Option<usize>,
    is_lost: bool,
}

#[derive(Clone)]
struct Block {
    versions: Vec<Version>,
    /// From when it held which of them.
    held: Vec<(Tick, usize)>,
}

pub struct History(Vec<Block>);

impl Default for History {
    fn default() -> Self {
        Self(vec![Block { versions: vec![Version::default()], held: vec![(0, 0)] }; BLOCKS])
    }
}

impl History {
    pub fn current(&self, block: usize) -> &Version {
        let Block { versions, held } = &self.0[block];
        &versions[held[held.len() - 1].1]
    }

    /// All that a block has held from `start` until now.
    pub fn since(&self, block: usize, start: Tick) -> impl Iterator<Item = Stamp> {
        let Block { versions, held } = &self.0[block];
        held[held.partition_point(|it| it.0 <= start) - 1..].iter().map(|it| versions[it.1].stamp)
    }

    /// Gives the number of the new version.
    pub fn land(&mut self, block: usize, stamp: Stamp, now: Tick) -> usize {
        let Block { versions, held } = &mut self.0[block];
        held.push((now, versions.len()));
        versions.push(Version { stamp, ..Version::default() });
        versions.len() - 1
    }

    pub fn promise(&mut self, block: usize, version: usize, operation: usize) {
        let version = &mut self.0[block].versions[version];
        version.promised_for = Some(operation);
        version.check(block);
    }

    /// Each block is back at the version that `survivors` gives.
    pub fn lost_power(&mut self, survivors: impl Iterator<Item = usize>, now: Tick) {
        for (index, (block, survivor)) in self.0.iter_mut().zip(survivors).enumerate() {
            block.held.push((now, survivor));
            for version in &mut block.versions[survivor + 1..] {
                version.is_lost = true;
                version.check(index);
            }
        }
    }
}

impl Version {
    fn check(&self, block: usize) {
        if let Some(operation) = self.promised_for.filter(|_| self.is_lost) {
            panic!(
                "what operation {operation} wrote to block {block} was said to be durable, and is lost"
            );
        }
    }
}
