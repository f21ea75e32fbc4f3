//! The columns of the tables: what each shows, and how it sorts.

use std::cmp::Ordering;

use clap::ValueEnum;
use farblock_fabric::printable;

use super::rates::{Rates, Report, Row};

/// How wide every column but the name is.
pub const WIDTH: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Column {
    Name,
    Iops,
    #[strum(to_string = "READS/s")]
    Reads,
    #[strum(to_string = "WRITES/s")]
    Writes,
    #[strum(to_string = "READ/s")]
    ReadBytes,
    #[strum(to_string = "WRITE/s")]
    WriteBytes,
    Mean,
    P99,
    Errors,
    Wait,
    Drive,
}

impl Column {
    /// Those with numbers, from left to right.
    pub fn figures() -> &'static [Self] {
        &Self::value_variants()[1..]
    }

    fn value(self, rates: &Rates, media_errors: u64) -> Option<f64> {
        match self {
            Self::Name => None,
            Self::Iops => Some(rates.reads_per_second + rates.writes_per_second),
            Self::Reads => Some(rates.reads_per_second),
            Self::Writes => Some(rates.writes_per_second),
            Self::ReadBytes => Some(rates.bytes_read_per_second),
            Self::WriteBytes => Some(rates.bytes_written_per_second),
            Self::Mean => rates.mean_seconds,
            Self::Wait => rates.wait_seconds,
            Self::Drive => rates.drive_seconds,
            Self::P99 => rates.p99_seconds,
            Self::Errors => Some(media_errors as f64),
        }
    }

    pub fn text(self, rates: &Rates, media_errors: u64) -> String {
        let Some(value) = self.value(rates, media_errors) else { return "-".to_owned() };
        match self {
            Self::ReadBytes | Self::WriteBytes => {
                scaled(value, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
            }
            Self::Mean | Self::P99 | Self::Wait | Self::Drive => {
                scaled(value * 1e6, 1000.0, &["us", "ms", "s"])
            }
            _ => scaled(value, 1000.0, &["", "k", "M", "G"]),
        }
    }

    /// Offline namespaces first, then names from A and numbers from the largest.
    pub fn sort(self, is_reversed: bool, report: &mut Report) {
        let value = |row: &Row| self.value(&row.rates, row.media_errors).unwrap_or(-1.0);
        let order = |a: &Row, b: &Row| {
            let order = value(b).total_cmp(&value(a)).then_with(|| by_name(a, b));
            b.is_offline.cmp(&a.is_offline).then(if is_reversed { order.reverse() } else { order })
        };
        report.namespaces.sort_by(order);
        report.hosts.sort_by(order);
        report.hosts_by_namespace.sort_by(order);
    }
}

/// A number at the end of a name counts as a number.
fn by_name(a: &Row, b: &Row) -> Ordering {
    fn key(row: &Row) -> (&str, usize, &str) {
        (row.name.trim_end_matches(|it: char| it.is_ascii_digit()), row.name.len(), &row.name)
    }
    key(a).cmp(&key(b))
}

/// About three digits of `value`, in the unit that suits it.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = match value {
        _ if unit == 0 => usize::from(value > 0.0 && value < 0.95),
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[unit])
}

/// What all namespaces have done together.
pub fn summary(report: &Report) -> String {
    let [iops, read, written, mean, p99] =
        [Column::Iops, Column::ReadBytes, Column::WriteBytes, Column::Mean, Column::P99]
            .map(|column| column.text(&report.total, 0));
    format!("{iops} IOPS, read {read}/s, write {written}/s, mean {mean}, p99 {p99}")
}

/// The whole report, for what is not a terminal. Names come last, so that none is cut.
pub fn plain(report: &Report, is_by_namespace: bool) -> String {
    let cells = |text: &dyn Fn(Column) -> String| -> String {
        Column::figures().iter().map(|&column| format!("{:>WIDTH$}", text(column))).collect()
    };
    let mut text = summary(report) + "\n";
    for (title, rows) in ["NAMESPACE", "HOST"].iter().zip(report.tables(is_by_namespace)) {
        text += &format!("{}  {title}\n", cells(&|column| column.to_string()));
        for row in rows {
            let figures = cells(&|column| column.text(&row.rates, row.media_errors));
            let state = row.state.as_ref().map_or(String::new(), |state| format!(" ({state})"));
            text += &format!("{figures}  {}{}\n", printable(&row.name), printable(&state));
        }
    }
    text + "\n"
}
