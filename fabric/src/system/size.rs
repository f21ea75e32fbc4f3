//! Sizes as people write them: `4096`, `512K`, `1.5 GiB`.

use std::fmt;
use std::str::FromStr;

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// A number of bytes. `K`, `M`, `G`, `T` and `P` are powers of 1024, however they are spelt. A
/// fraction of a byte is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {reason}")]
pub struct SizeError {
    text: String,
    reason: &'static str,
}

impl Size {
    /// As it is displayed, and with the bytes too if that is rounded.
    pub fn exact(self) -> String {
        match self.to_string() {
            text if text.parse() == Ok(self) => text,
            text => format!("{text} ({} bytes)", self.0),
        }
    }
}

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let bad = |reason| SizeError { text: text.to_owned(), reason };
        let malformed = || bad("give a number and, if you like, K, M, G or T, as in 512M");
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
        let (number, unit) = lower.split_at(digits);
        let power = match unit.trim_start().as_bytes() {
            [] | [b'b'] => 0,
            [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
                1 + b"kmgtp".iter().position(|known| known == prefix).ok_or_else(malformed)?
            }
            _ => return Err(malformed()),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.is_empty() || fraction.contains('.') || (power == 0 && whole != number) {
            return Err(malformed());
        }
        let too_large = || bad("it is too large");
        let scaled = format!("{whole}{fraction}").parse::<u64>().map_err(|_| too_large())?;
        let scale = 10u128.checked_pow(fraction.len() as u32).ok_or_else(too_large)?;
        let bytes = u128::from(scaled) << (10 * power);
        u64::try_from(bytes / scale).map(Self).map_err(|_| too_large())
    }
}

/// Exact where a unit divides the size, and otherwise rounded to two decimals.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let (step, unit) = (1u64 << (10 * power), UNITS[power]);
        if self.0.is_multiple_of(step) {
            f.pad(&format!("{} {unit}", self.0 / step))
        } else {
            f.pad(&format!("{:.2} {unit}", self.0 as f64 / step as f64))
        }
    }
}
