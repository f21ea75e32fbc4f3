//! Ways of choosing blocks at random.

use std::mem;
use std::ops::Range;

use fastrand::Rng;

use crate::job::values::Amount;
use crate::job::{BlockSizes, Distribution};

#[inline]
pub fn block_size(sizes: &BlockSizes, rng: &mut Rng) -> u64 {
    match *sizes {
        BlockSizes::Range(least, most) if least == most => least,
        BlockSizes::Range(least, most) => least * rng.u64(1..=most / least),
        BlockSizes::Split(ref sizes) => *weighted(sizes, rng),
    }
}

/// One of `choices`, whose shares add up to 1.
fn weighted<'a, T>(choices: &'a [(T, f64)], rng: &mut Rng) -> &'a T {
    let mut left = rng.f64();
    let chosen = choices.iter().find(|choice| {
        left -= choice.1;
        left < 0.
    });
    &chosen.unwrap_or(&choices[0]).0
}

/// A random permutation of `0..count` that needs no table.
///
/// Adding, multiplying by an odd number and folding the high half into the low can each be undone
/// within a power of two, so together they permute it. A result past `count` goes through again.
#[derive(Clone)]
struct Permutation {
    count: u64,
    mask: u64,
    half: u32,
    keys: [u64; 3],
}

impl Permutation {
    fn new(count: u64, rng: &mut Rng) -> Self {
        let mask = count.next_power_of_two() - 1;
        let half = mask.count_ones().div_ceil(2).max(1);
        Self { count, mask, half, keys: [(); 3].map(|()| rng.u64(..)) }
    }

    fn at(&self, mut value: u64) -> u64 {
        loop {
            for key in self.keys {
                value = value.wrapping_add(key).wrapping_mul(0x9e37_79b9_7f4a_7c15) & self.mask;
                value ^= value >> self.half;
            }
            if value < self.count {
                return value;
            }
        }
    }
}

/// How far [`RandomMap`] looks for a free block before it draws again, in words of 64 blocks.
const SEARCH_WORDS: usize = 64;

/// Hands out every block once, in a random order, as fio's random map does.
#[derive(Clone)]
pub struct RandomMap {
    order: Permutation,
    next: u64,
    free: u64,
    /// A bit for each block. Only I/Os of several blocks need it.
    taken: Option<Vec<u64>>,
}

impl RandomMap {
    pub fn new(blocks: u64, in_runs: bool) -> Self {
        let order = Permutation::new(blocks, &mut Rng::with_seed(0));
        let taken = in_runs.then(|| vec![0; blocks.div_ceil(64) as usize]);
        Self { order, next: 0, free: blocks, taken }
    }

    pub fn restart(&mut self, rng: &mut Rng) {
        (self.order, self.next) = (Permutation::new(self.order.count, rng), 0);
        self.free = self.order.count;
        self.taken.iter_mut().for_each(|taken| taken.fill(0));
    }

    /// Returns a first block and a count, which is under `most` if a taken block is in the way.
    ///
    /// As in fio, a draw that is taken moves on to the next free block. That fills gaps from their
    /// start, so fewer I/Os are cut short.
    pub fn take(&mut self, most: u64) -> Option<(u64, u64)> {
        while self.next < self.order.count && self.free > 0 {
            let first = self.order.at(self.next);
            self.next += 1;
            let Some(taken) = &mut self.taken else { return Some((first, 1)) };
            let Some(first) = free_from(taken, first) else { continue };
            let take_block = |block: &u64| {
                let (word, bit) = (&mut taken[(block / 64) as usize], 1 << (block % 64));
                let was_free = *word & bit == 0;
                *word |= bit;
                was_free
            };
            let count = (first..self.order.count.min(first + most)).take_while(take_block).count();
            if count > 0 {
                self.free -= count as u64;
                return Some((first, count as u64));
            }
        }
        None
    }
}

/// The first clear bit at or shortly after `block`.
fn free_from(taken: &[u64], block: u64) -> Option<u64> {
    let mut passed = (1 << (block % 64)) - 1;
    (block / 64..).zip(&taken[(block / 64) as usize..]).take(SEARCH_WORDS).find_map(|(at, word)| {
        let ones = (word | mem::take(&mut passed)).trailing_ones();
        (ones < 64).then_some(at * 64 + u64::from(ones))
    })
}

/// Draws blocks from a distribution. As in fio, the popular ones are scattered, except in zones.
#[derive(Clone)]
pub struct BlockSampler {
    /// `None` if every block is as likely as any other.
    curve: Option<Curve>,
    scatter: Permutation,
}

#[derive(Clone)]
enum Curve {
    /// The method of Gray et al., "Quickly generating billion-record synthetic databases".
    Zipf {
        zeta: f64,
        zeta_of_two: f64,
        eta: f64,
        alpha: f64,
    },
    Pareto {
        power: f64,
    },
    /// The mean of 12 uniform draws, moved by up to half of `spread` either way.
    Normal {
        spread: f64,
    },
    Zoned(Vec<(Range<u64>, f64)>),
}

/// The sum of `k^-theta` for `k` up to `count`. An integral stands in for the long tail.
fn zeta(count: u64, theta: f64) -> f64 {
    let exact = count.min(10_000);
    let integral = |end: u64| (end as f64 + 0.5).powf(1. - theta) / (1. - theta);
    (1..=exact).map(|k| (k as f64).powf(-theta)).sum::<f64>() + integral(count) - integral(exact)
}

impl BlockSampler {
    pub fn new(distribution: &Distribution, blocks: u64, block_bytes: u64, rng: &mut Rng) -> Self {
        let curve = match *distribution {
            Distribution::Uniform => None,
            Distribution::Zipf(theta) => {
                let (zeta_of_two, zeta) = (zeta(2, theta), zeta(blocks, theta));
                let eta = (1. - (2. / blocks as f64).powf(1. - theta)) / (1. - zeta_of_two / zeta);
                Some(Curve::Zipf { zeta, zeta_of_two, eta, alpha: 1. / (1. - theta) })
            }
            Distribution::Pareto(h) => Some(Curve::Pareto { power: h.ln() / (1. - h).ln() }),
            Distribution::Normal(percent) => {
                Some(Curve::Normal { spread: percent.min(50.) / 100. })
            }
            Distribution::Zoned(ref zones) => {
                let mut end_bytes = 0u64;
                let zone = |&(size, share): &(Amount, f64)| {
                    let start = (end_bytes / block_bytes).min(blocks - 1);
                    end_bytes = end_bytes.saturating_add(size.of(blocks * block_bytes));
                    (start..(end_bytes / block_bytes).clamp(start + 1, blocks), share)
                };
                Some(Curve::Zoned(zones.iter().map(zone).collect()))
            }
        };
        Self { curve, scatter: Permutation::new(blocks, rng) }
    }

    #[inline]
    pub fn draw(&self, rng: &mut Rng) -> u64 {
        match &self.curve {
            None => rng.u64(..self.scatter.count),
            Some(curve) => self.draw_from_curve(curve, rng),
        }
    }

    #[inline(never)]
    fn draw_from_curve(&self, curve: &Curve, rng: &mut Rng) -> u64 {
        let blocks = self.scatter.count;
        let rank = match *curve {
            Curve::Zoned(ref zones) => {
                let zone = weighted(zones, rng).clone();
                return rng.u64(zone);
            }
            Curve::Zipf { zeta, zeta_of_two, eta, alpha } => match rng.f64() {
                chance if chance * zeta < 1. => 0.,
                chance if chance * zeta < zeta_of_two => 1.,
                chance => blocks as f64 * (eta * chance - eta + 1.).powf(alpha),
            },
            Curve::Pareto { power } => blocks as f64 * rng.f64().powf(power),
            Curve::Normal { spread } => {
                let mean = (0..12).map(|_| rng.f64()).sum::<f64>() / 12.;
                blocks as f64 * (mean + spread * (rng.f64() - 0.5))
            }
        };
        self.scatter.at((rank as u64).min(blocks - 1))
    }
}
