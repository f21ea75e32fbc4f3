//! Chooses each I/O: its direction, size, file and offset.
//!
//! A workload depends only on its seed, so a clone repeats it. That is how `verify` finds what was
//! written without keeping a list.

mod extent;
mod random;
#[cfg(test)]
mod tests;

use std::ops::Range;

use fastrand::Rng;

use self::extent::Extent;
use self::random::block_size;
use crate::job::{BlockSizes, Direction, Job, Pattern, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub direction: Direction,
    /// The index of one of the job's files.
    pub file: usize,
    pub offset: u64,
    pub length: u64,
}

/// One thread's I/Os, a pass at a time.
#[derive(Clone)]
pub struct Workload {
    rng: Rng,
    pattern: Pattern,
    /// The chance of a read in a mix.
    read_percent: u64,
    sizes: [BlockSizes; 3],
    /// The smallest block.
    unit: u64,
    extents: Vec<Extent>,
    service: Service,
    /// The file whose turn it is.
    file: usize,
    /// What is left of that turn: I/Os, or with [`Service::Sequential`] bytes.
    turn_left: u64,
    /// The job has a set amount of I/O or time. It then wraps around its regions, and each pass
    /// carries on from the last.
    wraps: bool,
    /// As in fio, a random job that runs for a time starts each file again as soon as it is used up.
    /// Any other finishes all of its files first.
    wraps_each_file: bool,
    pass_bytes: u64,
    pass_count: u64,
    bytes_left: u64,
    count_left: u64,
}

impl Workload {
    /// There is a region for each file, and each must hold the job's largest block.
    pub fn new(job: &Job, regions: &[Range<u64>], seed: u64) -> Self {
        let (mut rng, unit) = (Rng::with_seed(seed), job.smallest_block());
        let extents = Vec::from_iter(regions.iter().map(|it| Extent::new(job, it, &mut rng)));
        let bytes = extents.iter().map(|extent| extent.bytes).fold(0, u64::saturating_add);
        let pass_bytes = job.pass_bytes(bytes);
        let is_counted = job.number_ios > 0 && job.pattern.gap == 0;
        let mut workload = Self {
            rng,
            pattern: job.pattern.clone(),
            read_percent: job.read_percent,
            sizes: Direction::ALL.map(|direction| job.block_sizes(direction)),
            unit,
            extents,
            service: job.service,
            file: 0,
            turn_left: 0,
            wraps: job.io_size.is_some() || pass_bytes < bytes || job.time_based || is_counted,
            wraps_each_file: job.time_based && job.pattern.random,
            pass_bytes: pass_bytes.max(unit),
            pass_count: if job.number_ios == 0 { u64::MAX } else { job.number_ios },
            bytes_left: 0,
            count_left: 0,
        };
        workload.restart(&Direction::ALL);
        workload.refill();
        workload
    }

    pub fn rewind(&mut self) {
        if !self.wraps {
            self.restart(&Direction::ALL);
        }
        self.refill();
    }

    fn refill(&mut self) {
        (self.bytes_left, self.count_left) = (self.pass_bytes, self.pass_count);
        self.extents.iter_mut().for_each(|extent| extent.run_left = 0);
    }

    #[cold]
    fn restart(&mut self, directions: &[Direction]) {
        self.extents.iter_mut().for_each(|extent| extent.restart(directions, &mut self.rng));
        self.turn_to(0);
    }

    #[inline(always)]
    fn turn_to(&mut self, file: usize) {
        self.file = file;
        self.turn_left = match self.service {
            Service::RoundRobin(count) | Service::Random(count) => count,
            Service::Sequential => self.extents[file].bytes,
        };
    }

    /// The next I/O of this pass. A mixed job picks the direction at random, unless it is `forced`.
    #[inline(always)]
    pub fn next(&mut self, forced: Option<Direction>) -> Option<Access> {
        if self.bytes_left < self.unit || self.count_left == 0 {
            return None;
        }
        let direction = match forced {
            Some(direction) => direction,
            None if !self.pattern.is_mixed() => self.pattern.directions[0],
            None if self.rng.u64(..100) < self.read_percent => Direction::Read,
            None => Direction::Write,
        };
        let size = block_size(&self.sizes[direction as usize], &mut self.rng);
        if self.turn_left == 0 {
            self.next_turn();
        }
        let (position, length) =
            match self.extents[self.file].next_offset(direction, size, &mut self.rng) {
                Some(found) => found,
                None => self.offset_elsewhere(direction, size)?,
            };
        self.bytes_left = self.bytes_left.saturating_sub(length);
        self.count_left -= 1;
        let used = if self.service == Service::Sequential { length } else { 1 };
        self.turn_left = self.turn_left.saturating_sub(used);
        let offset = self.extents[self.file].start + position;
        Some(Access { direction, file: self.file, offset, length })
    }

    #[inline(always)]
    fn following_file(&self) -> usize {
        if self.file + 1 == self.extents.len() { 0 } else { self.file + 1 }
    }

    #[inline(always)]
    fn next_turn(&mut self) {
        let file = match self.service {
            Service::Random(_) => self.rng.usize(..self.extents.len()),
            _ => self.following_file(),
        };
        self.turn_to(file);
    }

    /// A position and a length, once the file whose turn it is has been used up.
    #[cold]
    fn offset_elsewhere(&mut self, direction: Direction, size: u64) -> Option<(u64, u64)> {
        let found = self.first_with_room(direction, size);
        if found.is_some() || !self.wraps {
            return found;
        }
        self.restart(&[direction]);
        self.first_with_room(direction, size)
    }

    /// A position and a length in the file whose turn it is, or else in the next that has room.
    fn first_with_room(&mut self, direction: Direction, size: u64) -> Option<(u64, u64)> {
        for _ in 0..self.extents.len() {
            let extent = &mut self.extents[self.file];
            let mut found = extent.next_offset(direction, size, &mut self.rng);
            if found.is_none() && self.wraps_each_file {
                extent.restart(&[direction], &mut self.rng);
                found = extent.next_offset(direction, size, &mut self.rng);
            }
            if found.is_some() {
                return found;
            }
            self.turn_to(self.following_file());
        }
        None
    }
}
