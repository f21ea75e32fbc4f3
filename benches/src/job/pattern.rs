//! The access pattern that a job asks for.

use super::values::Amount;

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
}

/// The `file_service_type` option: how a job goes from one of its files to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    /// Each file in turn, for this many I/Os.
    RoundRobin(u64),
    /// A random file, for this many I/Os.
    Random(u64),
    /// Each file to its end.
    Sequential,
}

impl Default for Service {
    fn default() -> Self {
        Self::RoundRobin(1)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Distribution {
    #[default]
    Uniform,
    Zipf(f64),
    Pareto(f64),
    Normal(f64),
    /// The size of each zone, and its share of the I/Os.
    Zoned(Vec<(Amount, f64)>),
}

/// `zonemode=strided`: `size` bytes of I/O go to the first `range` bytes, and then `skip` are skipped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Zones {
    pub size: u64,
    pub range: u64,
    pub skip: u64,
}
