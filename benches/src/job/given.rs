//! One option's value, and the ways to read it.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result};

use super::values::{self, Units};

#[derive(Clone, Copy)]
pub struct Given<'a> {
    pub value: Option<&'a str>,
    pub units: Units,
}

impl<'a> Given<'a> {
    pub fn text(self) -> Result<&'a str> {
        self.value.filter(|it| !it.is_empty()).context("give it a value")
    }

    pub fn switch(self) -> Result<bool> {
        values::boolean(self.value)
    }

    pub fn number(self) -> Result<u64> {
        self.units.number(self.text()?)
    }

    pub fn within(self, range: RangeInclusive<u64>) -> Result<u64> {
        self.units.within(self.text()?, range)
    }

    pub fn seconds(self) -> Result<Duration> {
        values::time(self.text()?, "s")
    }

    pub fn microseconds(self) -> Result<Duration> {
        values::time(self.text()?, "us")
    }

    pub fn milliseconds(self) -> Result<Duration> {
        Ok(Duration::from_millis(self.within(0..=u32::MAX.into())?))
    }

    /// A number for each of reads, writes and trims.
    pub fn each_direction(self, into: &mut [u64; 3]) -> Result<()> {
        values::each_direction(self.text()?, into, |it| self.units.number(it))
    }
}

/// The error for an option of another name. Each group of options passes those on to the next.
#[derive(Debug)]
pub struct Unsupported;

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("that option is not supported")
    }
}
