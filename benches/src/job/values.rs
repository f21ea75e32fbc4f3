//! How fio writes numbers, sizes, times and lists.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// What `k` and `KiB` mean. By default fio has them the other way round from the standard.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Units {
    /// `k` is 1024, and `KiB` is 1000.
    #[default]
    Traditional,
    /// `k` is 1000, and `KiB` is 1024.
    Standard,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Bytes(u64),
    Percent(u64),
}

impl Default for Amount {
    fn default() -> Self {
        Self::Bytes(0)
    }
}

impl Amount {
    /// In bytes. A percentage is of `whole`.
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => {
                (u128::from(whole) * u128::from(percent) / 100).try_into().unwrap_or(u64::MAX)
            }
        }
    }
}

impl Units {
    /// A whole number with a suffix, or arithmetic on such numbers.
    pub fn number(self, text: &str) -> Result<u64> {
        ensure!(text.len() <= 256, "that is too long for a number");
        let text = text.trim();
        for operators in [['+', '-'], ['*', '/']] {
            let mut nesting = 0;
            let found = text.char_indices().rfind(|&(_, c)| {
                nesting += i32::from(c == ')') - i32::from(c == '(');
                nesting == 0 && operators.contains(&c)
            });
            if let Some((at @ 1.., operator)) = found {
                let (left, right) = (self.number(&text[..at])?, self.number(&text[at + 1..])?);
                let result = match operator {
                    '+' => left.checked_add(right),
                    '-' => left.checked_sub(right),
                    '*' => left.checked_mul(right),
                    _ => left.checked_div(right),
                };
                return result.context("the result is negative or too large");
            }
        }
        match text.strip_prefix('(').and_then(|text| text.strip_suffix(')')) {
            Some(inner) => self.number(inner),
            None => self.literal(&text.to_ascii_lowercase()),
        }
    }

    fn literal(self, text: &str) -> Result<u64> {
        let (radix, text) = text.strip_prefix("0x").map_or((10, text), |digits| (16, digits));
        let (digits, suffix) =
            text.split_at(text.find(|c: char| !c.is_digit(radix)).unwrap_or(text.len()));
        let form = "give a whole number, which may end in k, m, g, t or p, as in 1536k";
        ensure!(!digits.is_empty(), form);
        let suffix = suffix.trim_start();
        let (power, has_i) = match *suffix.strip_suffix('b').unwrap_or(suffix).as_bytes() {
            [] => (0, false),
            [prefix, ref rest @ ..] if matches!(rest, [] | [b'i']) => {
                let index = b"kmgtp".iter().position(|&it| it == prefix).context(form)?;
                (index as u32 + 1, !rest.is_empty())
            }
            _ => bail!(form),
        };
        let base: u64 = if has_i == (self == Self::Standard) { 1024 } else { 1000 };
        let number = u64::from_str_radix(digits, radix).ok();
        number.and_then(|it| it.checked_mul(base.pow(power))).context("that number is too large")
    }

    pub fn within(self, text: &str, range: RangeInclusive<u64>) -> Result<u64> {
        let number = self.number(text)?;
        ensure!(range.contains(&number), "give from {} to {}", range.start(), range.end());
        Ok(number)
    }

    pub fn amount(self, text: &str) -> Result<Amount> {
        match text.strip_suffix('%') {
            Some(percent) => self.within(percent, 0..=100).map(Amount::Percent),
            None => self.within(text, 0..=i64::MAX as u64).map(Amount::Bytes),
        }
    }
}

/// A bare option is on.
pub fn boolean(text: Option<&str>) -> Result<bool> {
    match text {
        None | Some("1") => Ok(true),
        Some("0") => Ok(false),
        _ => bail!("give 0 or 1"),
    }
}

/// A time, which is in `default_unit` if it has none.
pub fn time(text: &str, default_unit: &str) -> Result<Duration> {
    let form = "give a whole number that may end in us, ms, s for seconds, m, h or d, as in 1500ms";
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = if unit.is_empty() { default_unit } else { unit };
    let microseconds: u64 = match &*unit.trim().to_ascii_lowercase() {
        "us" | "usec" => 1,
        "ms" | "msec" => 1_000,
        "s" | "sec" => 1_000_000,
        "m" | "min" => 60_000_000,
        "h" => 3_600_000_000,
        "d" => 86_400_000_000,
        _ => bail!(form),
    };
    let total = digits.parse().ok().and_then(|count| microseconds.checked_mul(count));
    total.map(Duration::from_micros).context(form)
}

/// Parses `READ,WRITE,TRIM`. The last value is repeated, and an empty one changes nothing.
pub fn each_direction<T>(
    text: &str,
    into: &mut [T; 3],
    parse: impl Fn(&str) -> Result<T>,
) -> Result<()> {
    let parts: Vec<_> = text.split(',').map(str::trim).collect();
    ensure!(parts.len() <= 3, "give at most three values: for reads, writes and trims");
    for (index, value) in into.iter_mut().enumerate() {
        match parts[index.min(parts.len() - 1)] {
            "" => {}
            part => *value = parse(part)?,
        }
    }
    Ok(())
}

/// `VALUE/PERCENT:...`. Entries without a percentage share what is left.
pub fn shares(text: &str, parse: impl Fn(&str) -> Result<u64>) -> Result<Vec<(u64, f64)>> {
    let mut entries = Vec::new();
    for entry in text.split_terminator(':') {
        let (value, percent) = entry.split_once('/').unwrap_or((entry, ""));
        let percent =
            (!percent.trim().is_empty()).then(|| Units::default().within(percent, 0..=100));
        entries.push((parse(value)?, percent.transpose()?));
    }
    let given: u64 = entries.iter().filter_map(|entry| entry.1).sum();
    let open = entries.iter().filter(|entry| entry.1.is_none()).count();
    let is_whole = given == 100 || (given < 100 && open > 0);
    ensure!(is_whole, "the percentages add up to {given}, not 100");
    let share = |percent: Option<u64>| {
        percent.map_or((100 - given) as f64 / open as f64, |percent| percent as f64) / 100.
    };
    Ok(entries.into_iter().map(|(value, percent)| (value, share(percent))).collect())
}

/// `0,5,8-15`.
pub fn cpus(text: &str) -> Result<Vec<usize>> {
    Ok(Vec::from_iter(farblock_fabric::cores::listed(text).context("list CPUs as in 0,5,8-15")?))
}

/// `50:99:99.9`.
pub fn percentiles(text: &str) -> Result<Vec<f64>> {
    let one = |part: &str| part.trim().parse::<f64>().ok().filter(|&it| it > 0. && it <= 100.);
    let all: Option<Vec<f64>> = text.split(':').map(one).collect();
    let mut all = all.context("list numbers above 0 and up to 100, as in 50:99:99.9")?;
    all.sort_by(f64::total_cmp);
    all.dedup();
    Ok(all)
}
