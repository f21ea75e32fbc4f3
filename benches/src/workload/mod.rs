//! Decides each I/O: its direction, its size and its place.
//!
//! A workload follows from its seed alone, so a clone repeats it. That is how `verify` finds what
//! was written without keeping a list.

mod random;
#[cfg(test)]
mod tests;

use std::ops::Range;

use fastrand::Rng;

pub use self::random::Distribution;
use self::random::{Cover, Sampler, weighted};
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
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone)]
enum Order {
    Sequential,
    /// At random, but each block once.
    Cover(Cover),
    /// At random, whatever came before.
    Sample(Sampler),
}

/// One thread's I/Os, a pass at a time. Positions count from the start of the region.
#[derive(Clone)]
pub struct Workload {
    rng: Rng,
    pattern: Pattern,
    /// The chance of a read in a mix.
    read_percent: u64,
    sizes: [BlockSizes; 3],
    least: [u64; 3],
    /// The smallest block.
    unit: u64,
    /// Random offsets are drawn as multiples of this.
    alignment: u64,
    /// They are then rounded down to their direction's grid.
    grids: [u64; 3],
    start: u64,
    bytes: u64,
    order: Order,
    /// Whether it was told how much or how long to do. It then goes round and round the region,
    /// and each pass carries on from the last.
    wraps: bool,
    pass_bytes: u64,
    pass_count: u64,
    bytes_left: u64,
    count_left: u64,
    run_left: u64,
    /// Where each direction's next sequential I/O starts.
    positions: [i64; 3],
}

impl Workload {
    /// The region must hold the job's largest block.
    pub fn new(job: &Job, region: Range<u64>, seed: u64) -> Self {
        let (mut rng, unit) = (Rng::with_seed(seed), job.smallest_block());
        let bytes = region.end - region.start;
        let alignment = job.blockalign.unwrap_or(unit);
        let sizes = Direction::ALL.map(|direction| job.block_sizes(direction));
        let least = sizes.each_ref().map(BlockSizes::least);
        let grids = least.map(|least| job.blockalign.unwrap_or(least));
        let has_one_grid = job.pattern.directions.iter().all(|&it| grids[it as usize] == unit);
        let is_uniform = job.distribution == Distribution::Uniform && job.pattern.run == 1;
        let order = if !job.pattern.random {
            Order::Sequential
        } else if is_uniform && !job.norandommap && has_one_grid {
            Order::Cover(Cover::new(bytes / unit, job.largest_block() > unit))
        } else {
            let places = (bytes - unit) / alignment + 1;
            Order::Sample(Sampler::new(&job.distribution, places, alignment, &mut rng))
        };
        let is_counted = job.number_ios > 0 && job.pattern.gap == 0;
        let mut workload = Self {
            rng,
            pattern: job.pattern.clone(),
            read_percent: job.read_percent,
            least,
            sizes,
            unit,
            alignment,
            grids,
            start: region.start,
            bytes,
            order,
            wraps: job.io_size.is_some() || job.time_based || is_counted,
            pass_bytes: job.io_size.map_or(bytes, |amount| amount.of(bytes)).max(unit),
            pass_count: if job.number_ios == 0 { u64::MAX } else { job.number_ios },
            bytes_left: 0,
            count_left: 0,
            run_left: 0,
            positions: [0; 3],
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
        (self.bytes_left, self.count_left, self.run_left) = (self.pass_bytes, self.pass_count, 0);
    }

    /// Goes back to the start of the region, or takes a new random order.
    fn restart(&mut self, directions: &[Direction]) {
        for &direction in directions {
            self.positions[direction as usize] = self.first_position(direction);
        }
        if let Order::Cover(cover) = &mut self.order {
            cover.restart(&mut self.rng);
        }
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
        Some(Access { direction, offset: self.start + position, length })
    }

    fn first_position(&self, direction: Direction) -> i64 {
        let least = self.least[direction as usize];
        let goes_backwards = self.pattern.gap + (least as i64) < 0;
        if goes_backwards { ((self.bytes / least).saturating_sub(1) * least) as i64 } else { 0 }
    }

    /// A position, and as much of `wanted` as fits there.
    fn place(&mut self, direction: Direction, wanted: u64) -> Option<(u64, u64)> {
        let next = &mut self.positions[direction as usize];
        let (position, length) = match &mut self.order {
            Order::Cover(cover) => {
                let most = if wanted == self.unit { 1 } else { wanted / self.unit };
                let (block, count) = cover.take(most)?;
                return Some((block * self.unit, count * self.unit));
            }
            Order::Sequential => {
                let position = u64::try_from(*next).ok()?;
                let room = self.bytes.checked_sub(position)?;
                let fits = || room - room % self.least[direction as usize];
                (position, Some(if wanted <= room { wanted } else { fits() }).filter(|it| *it > 0)?)
            }
            Order::Sample(_) if self.run_left > 0 && *next as u64 + wanted <= self.bytes => {
                self.run_left -= 1;
                (*next as u64, wanted)
            }
            Order::Sample(sampler) => {
                self.run_left = self.pattern.run - 1;
                let drawn = sampler.draw(&mut self.rng) * self.alignment;
                let (position, grid) =
                    (drawn.min(self.bytes - wanted), self.grids[direction as usize]);
                let is_on_grid = position == drawn && grid == self.alignment;
                (if is_on_grid { position } else { position - position % grid }, wanted)
            }
        };
        *next = ((position + length) as i64).saturating_add(self.pattern.gap);
        Some((position, length))
    }
}
