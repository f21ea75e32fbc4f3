//! Chooses offsets within one file's region. Positions count from the start of the region.

use std::ops::Range;

use fastrand::Rng;

use super::random::{BlockSampler, RandomMap};
use crate::job::{Direction, Distribution, Job, Zones};

#[derive(Clone)]
enum Order {
    Sequential,
    /// Sequential within a zone, which starts at `start` and has had `done` bytes of I/O.
    Strided {
        zones: Zones,
        start: u64,
        done: u64,
    },
    /// At random, but each block once.
    RandomMap(RandomMap),
    /// At random, whatever came before.
    Sample(BlockSampler),
}

#[derive(Clone)]
pub struct Extent {
    pub start: u64,
    pub bytes: u64,
    order: Order,
    /// `gap` and `run` are copied from the job's [`Pattern`](crate::job::Pattern).
    gap: i64,
    run: u64,
    least: [u64; 3],
    /// The smallest block.
    unit: u64,
    /// Random offsets are drawn as multiples of this.
    alignment: u64,
    /// A drawn offset is then rounded down to a multiple of its direction's entry here.
    grids: [u64; 3],
    pub run_left: u64,
    /// Where each direction's next sequential I/O starts.
    positions: [i64; 3],
}

impl Extent {
    /// The region must hold the job's largest block.
    pub fn new(job: &Job, region: &Range<u64>, rng: &mut Rng) -> Self {
        let (bytes, unit) = (region.end - region.start, job.smallest_block());
        let alignment = job.blockalign.unwrap_or(unit);
        let least = Direction::ALL.map(|direction| job.block_sizes(direction).least());
        let grids = least.map(|least| job.blockalign.unwrap_or(least));
        let has_one_grid = job.pattern.directions.iter().all(|&it| grids[it as usize] == unit);
        let is_uniform = job.distribution == Distribution::Uniform && job.pattern.run == 1;
        let order = if let Some(zones) = job.zones() {
            Order::Strided { zones, start: 0, done: 0 }
        } else if !job.pattern.random {
            Order::Sequential
        } else if is_uniform && !job.norandommap && has_one_grid {
            Order::RandomMap(RandomMap::new(bytes / unit, job.largest_block() > unit))
        } else {
            let offsets = (bytes - unit) / alignment + 1;
            Order::Sample(BlockSampler::new(&job.distribution, offsets, alignment, rng))
        };
        Self {
            start: region.start,
            bytes,
            order,
            gap: job.pattern.gap,
            run: job.pattern.run,
            least,
            unit,
            alignment,
            grids,
            run_left: 0,
            positions: [0; 3],
        }
    }

    /// Goes back to the start of the region, or takes a new random order.
    pub fn restart(&mut self, directions: &[Direction], rng: &mut Rng) {
        for &direction in directions {
            self.positions[direction as usize] = self.first_position(direction);
        }
        match &mut self.order {
            Order::RandomMap(map) => map.restart(rng),
            Order::Strided { start, done, .. } => (*start, *done) = (0, 0),
            _ => {}
        }
    }

    fn first_position(&self, direction: Direction) -> i64 {
        let least = self.least[direction as usize];
        let goes_backwards = self.gap + (least as i64) < 0;
        if goes_backwards { ((self.bytes / least).saturating_sub(1) * least) as i64 } else { 0 }
    }

    /// The next position, and as much of `size` as fits there. `None` once the region is used up.
    #[inline(always)]
    pub fn next_offset(
        &mut self,
        direction: Direction,
        size: u64,
        rng: &mut Rng,
    ) -> Option<(u64, u64)> {
        let next = &mut self.positions[direction as usize];
        let (position, length) = match &mut self.order {
            Order::RandomMap(map) => {
                let most = if size == self.unit { 1 } else { size / self.unit };
                let (block, count) = map.take(most)?;
                return Some((block * self.unit, count * self.unit));
            }
            Order::Sequential => {
                let position = u64::try_from(*next).ok()?;
                let room = self.bytes.checked_sub(position)?;
                let fits = || room - room % self.least[direction as usize];
                (position, Some(if size <= room { size } else { fits() }).filter(|it| *it > 0)?)
            }
            Order::Strided { zones, start, done } => {
                let mut position = *next as u64;
                if *done >= zones.size {
                    (*start, *done) = (*start + zones.range + zones.skip, 0);
                    position = *start;
                } else if position >= *start + zones.range {
                    position = *start;
                }
                if position + size > self.bytes {
                    (position, *start, *done) = (0, 0, 0);
                }
                *done += size;
                (position, size)
            }
            Order::Sample(_) if self.run_left > 0 && *next as u64 + size <= self.bytes => {
                self.run_left -= 1;
                (*next as u64, size)
            }
            Order::Sample(sampler) => {
                self.run_left = self.run - 1;
                let drawn = sampler.draw(rng) * self.alignment;
                let (position, grid) =
                    (drawn.min(self.bytes - size), self.grids[direction as usize]);
                let is_on_grid = position == drawn && grid == self.alignment;
                (if is_on_grid { position } else { position - position % grid }, size)
            }
        };
        *next = ((position + length) as i64).saturating_add(self.gap);
        Some((position, length))
    }
}
