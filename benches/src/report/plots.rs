//! What each of a report's charts shows.

use super::chart::{Axis, Chart, Line, Point, amount, ticks};
use super::figures::Figures;
use crate::job::{Direction, Setting};
use crate::stats::{Timeline, Totals};

/// The percentiles that are plotted. The axis gives the same width to each further nine.
const PLOTTED: [f64; 9] = [1., 50., 75., 90., 97., 99., 99.7, 99.9, 99.99];

/// One direction of one job, at one point of the sweep.
pub struct Row<'a> {
    /// The file that it comes from, unless it is of this run.
    pub earlier: Option<&'a str>,
    /// Which of the section's entries it is, or is compared with.
    pub entry: usize,
    pub point: &'a [Setting],
    pub direction: Direction,
    pub figures: Figures,
    pub timeline: Option<&'a Timeline>,
}

impl Row<'_> {
    /// Its direction, its sweep settings without the first `skipped` axes, and its file.
    pub fn name(&self, skipped: usize) -> String {
        let settings = self.point.iter().skip(skipped);
        settings.fold(self.direction.name().into(), |name, it| format!("{name}, {it}"))
            + &self.source()
    }

    fn source(&self) -> String {
        self.earlier.map(|file| format!(" ({file})")).unwrap_or_default()
    }
}

pub fn all(rows: &[Row]) -> Vec<Chart> {
    let mut charts = vec![
        against_throughput("Mean latency", rows, |it| Some(it.mean)),
        against_throughput("99th percentile", rows, |it| it.percentile(99.)),
    ];
    for own in series(rows).filter(|rows| rows[0].earlier.is_none()) {
        let is_shown = |row: &&Row| {
            own.iter().any(|it| (it.entry, it.direction) == (row.entry, row.direction))
        };
        let shown = Vec::from_iter(rows.iter().filter(is_shown));
        charts.push(percentiles(&shown));
        let iops = |step: Totals, seconds| Some(step.count as f64 / seconds);
        charts.push(over_time(("IOPS", Axis::Amount), own, iops));
        let latency = |step: Totals, _| (step.count > 0).then(|| step.mean_latency());
        charts.push(over_time(("Mean latency", Axis::Latency), own, latency));
    }
    charts
}

/// Runs of rows that differ only along the first axis.
fn series<'a>(rows: &'a [Row<'a>]) -> impl Iterator<Item = &'a [Row<'a>]> {
    rows.chunk_by(|a, b| a.name(1) == b.name(1))
}

/// The name of a row among the others of its series.
fn member(row: &Row) -> String {
    row.point.first().map_or_else(|| row.name(0), |it| it.to_string() + &row.source())
}

fn against_throughput(what: &str, rows: &[Row], latency: fn(&Figures) -> Option<f64>) -> Chart {
    // IOPS of different sizes can't be compared.
    let in_bytes = rows[0].point.iter().any(|setting| setting.name == "bs");
    let rate =
        |Row { figures, .. }: &Row| if in_bytes { figures.bytes_per_second } else { figures.iops };
    let point = |row: &Row| {
        let label = row
            .point
            .first()
            .filter(|axis| axis.name != "filename")
            .and_then(|it| it.value.clone());
        let y = latency(&row.figures).filter(|it| *it > 0.)?;
        Some(Point { x: rate(row), y, label: label.unwrap_or_default() })
    };
    let line = |rows: &[Row], name| Line { name, points: rows.iter().filter_map(point).collect() };
    let first_axis = rows[0].point.first().map(|axis| &*axis.name);
    let lines = match first_axis {
        // Nothing lies between two of those.
        Some("filename" | "rw") => rows.chunks(1).map(|it| line(it, it[0].name(0))).collect(),
        _ => series(rows).map(|rows| line(rows, rows[0].name(1))).collect(),
    };
    let by = first_axis.map(|name| format!(", by {name}")).unwrap_or_default();
    Chart {
        title: format!("{what} against throughput{by}"),
        x_title: if in_bytes { "bytes a second" } else { "IOPS" },
        x_ticks: ticks(rows.iter().map(rate).fold(0., f64::max), amount),
        y_axis: Axis::Latency,
        has_dots: true,
        lines,
    }
}

fn percentiles(rows: &[&Row]) -> Chart {
    let nines = |percent: f64| -(1. - percent / 100.).log10();
    let line = |row: &&Row| {
        let point =
            |it| Some(Point { x: nines(it), y: row.figures.percentile(it)?, label: String::new() });
        Line { name: member(row), points: PLOTTED.into_iter().filter_map(point).collect() }
    };
    Chart {
        title: format!("Latency percentiles: {}", rows[0].name(1)),
        x_title: "percentile",
        x_ticks: [0., 50., 90., 99., 99.9, 99.99].map(|it| (nines(it), it.to_string())).into(),
        y_axis: Axis::Latency,
        has_dots: true,
        lines: rows.iter().map(line).collect(),
    }
}

/// `value` takes the I/O of one step, and its length in seconds.
fn over_time(
    (what, y_axis): (&str, Axis),
    rows: &[Row],
    value: fn(Totals, f64) -> Option<f64>,
) -> Chart {
    let line = |row: &Row| {
        let timeline = row.timeline.filter(|it| it.steps.len() > 2)?;
        // The last step is not whole.
        let (steps, seconds) = (timeline.steps.split_last()?.1, timeline.step().as_secs_f64());
        let point = |(index, step): (usize, &[Totals; 3])| {
            let y = value(step[row.direction as usize], seconds)?;
            Some(Point { x: (index as f64 + 0.5) * seconds, y, label: String::new() })
        };
        Some(Line {
            name: member(row),
            points: steps.iter().enumerate().filter_map(point).collect(),
        })
    };
    let lines = Vec::from_iter(rows.iter().filter_map(line));
    let end = lines.iter().flat_map(|line| &line.points).map(|it| it.x).fold(0., f64::max);
    Chart {
        title: format!("{what} over time: {}", rows[0].name(1)),
        x_title: "seconds",
        x_ticks: ticks(end, |it| it.to_string()),
        y_axis,
        has_dots: false,
        lines,
    }
}
