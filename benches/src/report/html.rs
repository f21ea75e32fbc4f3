//! One page of charts and tables, with no script and nothing to fetch.

use std::io::{self, Write};

use super::chart::{self, Chart, Line, Point, duration, escaped};
use super::{Entry, Report};
use crate::job::{Direction, Setting};
use crate::numbers::{binary, decimal};
use crate::stats::DirectionStats;
use crate::{cli, system};

/// The percentiles that are plotted. The axis gives the same width to each further nine.
const PLOTTED: [f64; 9] = [1., 50., 75., 90., 97., 99., 99.7, 99.9, 99.99];

/// One direction of one entry.
struct Row<'a> {
    point: &'a [Setting],
    direction: Direction,
    flow: &'a DirectionStats,
}

impl Row<'_> {
    /// Its direction and its sweep settings, without the first `skipped` axes.
    fn name(&self, skipped: usize) -> String {
        let settings = self.point.iter().skip(skipped);
        settings.fold(self.direction.name().into(), |name, it| format!("{name}, {it}"))
    }
}

pub fn page(f: &mut dyn Write, report: &Report) -> io::Result<()> {
    writeln!(f, r#"<!doctype html><html lang="en"><meta charset="utf-8">"#)?;
    writeln!(f, r#"<meta name="viewport" content="width=device-width, initial-scale=1">"#)?;
    writeln!(f, "<title>Benchmark report</title><style>{}</style>", include_str!("style.css"))?;
    let (date, machine) = (system::date(report.time), rustix::system::uname());
    let kernel = machine.release().to_string_lossy();
    writeln!(f, "<h1>Benchmark report</h1>")?;
    writeln!(f, "<p>{date} · {} · Linux {}</p>", cli::VERSION, escaped(&kernel))?;

    let mut jobs = Vec::<Vec<&Entry>>::new();
    for entry in &report.entries {
        let (job, disks) = (entry.task.job, &entry.task.names());
        let is_same = |other: &Entry| {
            let other = other.task;
            (&other.job.name, &other.job.own, &other.names()) == (&job.name, &job.own, disks)
        };
        match jobs.iter_mut().find(|entries| is_same(entries[0])) {
            Some(entries) => entries.push(entry),
            None => jobs.push(vec![entry]),
        }
    }
    jobs.iter().try_for_each(|entries| section(f, entries))?;
    writeln!(f, "</html>")
}

/// One job, at every point of the sweep.
fn section(f: &mut dyn Write, entries: &[&Entry]) -> io::Result<()> {
    let (job, disks) = (entries[0].task.job, &entries[0].task.names());
    let is_shown =
        |it: &&Setting| it.name != "filename" && job.point.iter().all(|axis| axis.name != it.name);
    let settings = job.inherited.iter().chain(&job.own).filter(is_shown);
    let settings = settings.map(ToString::to_string).collect::<Vec<_>>().join(" ");
    writeln!(f, "<h2>{}</h2>", escaped(&job.name))?;
    writeln!(f, "<p>{}<br><code>{}</code></p>", escaped(disks), escaped(&settings))?;
    for failure in entries.iter().filter_map(|entry| entry.failure.as_ref()) {
        writeln!(f, r#"<p class="failed">{}</p>"#, escaped(&failure.text))?;
    }
    let mut rows = Vec::new();
    for entry in entries {
        let point = &entry.task.job.point;
        rows.extend(entry.active_flows().map(|(direction, flow)| Row { point, direction, flow }));
    }
    rows.sort_by_key(|row| row.direction as usize);
    if rows.is_empty() {
        return Ok(());
    }

    writeln!(f, r#"<div class="charts">"#)?;
    write!(f, "{}", against_throughput("Mean latency", &rows, |it| it.latencies.summary.mean()))?;
    let tail = |flow: &DirectionStats| flow.latencies.percentile(99.) as f64;
    write!(f, "{}", against_throughput("99th percentile", &rows, tail))?;
    series(&rows).try_for_each(|rows| write!(f, "{}", percentiles(rows)))?;
    writeln!(f, "</div>")?;
    table(f, &rows)
}

/// Runs of rows that differ only along the first axis.
fn series<'a>(rows: &'a [Row<'a>]) -> impl Iterator<Item = &'a [Row<'a>]> {
    rows.chunk_by(|a, b| a.name(1) == b.name(1))
}

fn against_throughput(what: &str, rows: &[Row], latency: impl Fn(&DirectionStats) -> f64) -> Chart {
    // IOPS of different sizes can't be compared.
    let in_bytes = rows[0].point.iter().any(|setting| setting.name == "bs");
    let rate = |row: &Row| if in_bytes { row.flow.bytes_per_second() } else { row.flow.iops() };
    let point = |row: &Row| Point {
        x: rate(row),
        nanoseconds: latency(row.flow),
        label: row.point.first().and_then(|axis| axis.value.clone()).unwrap_or_default(),
    };
    let line =
        |rows: &[Row]| Line { name: rows[0].name(1), points: rows.iter().map(point).collect() };
    let by = rows[0].point.first().map(|axis| format!(", by {}", axis.name)).unwrap_or_default();
    let tick = |value: f64| {
        let prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
        let (scale, prefix) = prefixes.into_iter().find(|it| value >= it.0).unwrap_or((1., ""));
        format!("{}{prefix}", value / scale)
    };
    Chart {
        title: format!("{what} against throughput{by}"),
        x_title: if in_bytes { "bytes a second" } else { "IOPS" },
        x_ticks: chart::ticks(rows.iter().map(rate).fold(0., f64::max), tick),
        lines: series(rows).map(line).collect(),
    }
}

fn percentiles(rows: &[Row]) -> Chart {
    let nines = |percent: f64| -(1. - percent / 100.).log10();
    let line = |row: &Row| {
        let point = |percent| Point {
            x: nines(percent),
            nanoseconds: row.flow.latencies.percentile(percent) as f64,
            label: String::new(),
        };
        let name = row.point.first().map_or_else(|| row.name(0), ToString::to_string);
        Line { name, points: PLOTTED.map(point).into() }
    };
    Chart {
        title: format!("Latency percentiles: {}", rows[0].name(1)),
        x_title: "percentile",
        x_ticks: [0., 50., 90., 99., 99.9, 99.99].map(|it| (nines(it), it.to_string())).into(),
        lines: rows.iter().map(line).collect(),
    }
}

fn table(f: &mut dyn Write, rows: &[Row]) -> io::Result<()> {
    write!(f, r#"<div class="scroll"><table><tr>"#)?;
    for heading in ["Run", "IOPS", "Bandwidth", "Mean", "p50", "p99", "p99.9", "Max", "I/Os"] {
        write!(f, "<th>{heading}</th>")?;
    }
    for row @ Row { flow, .. } in rows {
        let (iops, rate) = (decimal(flow.iops()), binary(flow.bytes_per_second()));
        let name = escaped(&row.name(0));
        write!(f, "</tr>\n<tr><td>{name}</td><td>{iops}</td><td>{rate}B/s</td>")?;
        let summary = flow.latencies.summary;
        let [median, high, higher] =
            [50., 99., 99.9].map(|it| flow.latencies.percentile(it) as f64);
        for nanoseconds in [summary.mean(), median, high, higher, summary.max as f64] {
            write!(f, "<td>{}</td>", duration(nanoseconds))?;
        }
        write!(f, "<td>{}</td>", flow.count())?;
    }
    writeln!(f, "</tr></table></div>")
}
