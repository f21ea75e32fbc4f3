//! Decides each I/O: its direction, its size, its file and its place.
//!
//! A workload follows from its seed alone, so a clone repeats it. That is how `verify` finds what
//! was written without keeping a list.

mod extent;
mod random;
#[cfg(test)]
mod tests;

use std::ops::Range;

use fastrand::Rng;

use self::extent::Extent;
pub use self::random::Distribution;
use self::random::weighted;
use crate::job::Job;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
    Trim,
}

impl Direction {
    pub const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Trim];

    pub fn name(self) -> &'static str {
        ["read", "write", "trim"][self as usize]
    }
}

/// The `rw` option.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub name: String,
    pub directions: &'static [Direction],
    pub random: bool,
    /// How many I/Os follow each other from one random offset.
    pub run: u64,
    /// How many bytes a sequential job skips after each I/O.
    pub gap: i64,
}

impl Default for Pattern {
    fn default() -> Self {
        Self { name: "read".into(), directions: &[Direction::Read], random: false, run: 1, gap: 0 }
    }
}

impl Pattern {
    pub fn is_mixed(&self) -> bool {
        self.directions == [Direction::Read, Direction::Write]
    }

    /// Whether each trim is followed by a write of the same blocks.
    pub fn writes_after_trim(&self) -> bool {
        self.directions == [Direction::Trim, Direction::Write]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum BlockSizes {
    /// Any multiple of the first, up to the second.
    Range(u64, u64),
    /// Sizes, each with its share of the I/Os.
    Split(Vec<(u64, f64)>),
}

impl BlockSizes {
    /// The ends of a range, or all of a split.
    pub fn bounds(&self) -> Vec<u64> {
        match self {
            Self::Range(least, most) => vec![*least, *most],
            Self::Split(sizes) => sizes.iter().map(|size| size.0).collect(),
        }
    }

    pub fn least(&self) -> u64 {
        self.bounds().into_iter().min().unwrap_or(0)
    }

    pub fn most(&self) -> u64 {
        self.bounds().into_iter().max().unwrap_or(0)
    }

    fn draw(&self, rng: &mut Rng) -> u64 {
        match *self {
            Self::Range(least, most) if least == most => least,
            Self::Range(least, most) => least * rng.u64(1..=most / least),
            Self::Split(ref sizes) => *weighted(sizes, rng),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub direction: Direction,
    /// Which of the job's files.
    pub file: usize,
    pub offset: u64,
    pub length: u64,
}

/// The `file_service_type` option: how a job goes from one of its files to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    /// Each in turn, for so many I/Os.
    RoundRobin(u64),
    /// Any, for so many I/Os.
    Random(u64),
    /// Each to its end.
    Sequential,
}

impl Default for Service {
    fn default() -> Self {
        Self::RoundRobin(1)
    }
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
    /// Whether it was told how much or how long to do. It then goes round and round the regions,
    /// and each pass carries on from the last.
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

    /// Starts another pass.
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

    fn restart(&mut self, directions: &[Direction]) {
        self.extents.iter_mut().for_each(|extent| extent.restart(directions, &mut self.rng));
        self.turn_to(0);
    }

    fn turn_to(&mut self, file: usize) {
        self.file = file;
        self.turn_left = match self.service {
            Service::RoundRobin(count) | Service::Random(count) => count,
            Service::Sequential => self.extents[file].bytes,
        };
    }

    /// The next I/O of this pass. A mix leaves it to chance unless `forced` gives the direction.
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
        let wanted = self.sizes[direction as usize].draw(&mut self.rng);
        let (position, length) = match self.place(direction, wanted) {
            None if self.wraps => {
                self.restart(&[direction]);
                self.place(direction, wanted)?
            }
            placed => placed?,
        };
        self.bytes_left = self.bytes_left.saturating_sub(length);
        self.count_left -= 1;
        let spent = if self.service == Service::Sequential { length } else { 1 };
        self.turn_left = self.turn_left.saturating_sub(spent);
        let offset = self.extents[self.file].start + position;
        Some(Access { direction, file: self.file, offset, length })
    }

    /// A position and a length in the file whose turn it is, or else in the next that has room.
    fn place(&mut self, direction: Direction, wanted: u64) -> Option<(u64, u64)> {
        let count = self.extents.len();
        let following = |file: usize| if file + 1 == count { 0 } else { file + 1 };
        if self.turn_left == 0 {
            let file = match self.service {
                Service::Random(_) => self.rng.usize(..count),
                _ => following(self.file),
            };
            self.turn_to(file);
        }
        for _ in 0..count {
            let extent = &mut self.extents[self.file];
            let mut placed = extent.place(direction, wanted, &mut self.rng);
            if placed.is_none() && self.wraps_each_file {
                extent.restart(&[direction], &mut self.rng);
                placed = extent.place(direction, wanted, &mut self.rng);
            }
            if placed.is_some() {
                return placed;
            }
            self.turn_to(following(self.file));
        }
        None
    }
}
