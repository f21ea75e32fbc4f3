//! One page of charts and tables, with no script and nothing to fetch.

use std::io::{self, Write};

use super::chart::{duration, escaped};
use super::figures::{Earlier, Figures};
use super::plots::{self, Row};
use super::{Entry, Report, json};
use crate::job::Setting;
use crate::numbers::{binary, decimal};
use crate::{cli, system};

pub fn page(f: &mut dyn Write, report: &Report, earlier: &[Earlier]) -> io::Result<()> {
    writeln!(f, r#"<!doctype html><html lang="en"><meta charset="utf-8">"#)?;
    writeln!(f, r#"<meta name="viewport" content="width=device-width, initial-scale=1">"#)?;
    writeln!(f, "<title>Benchmark report</title><style>{}</style>", include_str!("style.css"))?;
    writeln!(f, "<h1>Benchmark report</h1>")?;
    let busy = report.idleness.first().map(|idle| format!(" · {:.0}% busy", 100. - idle));
    let machine = escaped(&system::machine()) + &busy.unwrap_or_default();
    writeln!(f, "<p>{} · {}<br>{machine}</p>", system::date(report.time), cli::VERSION)?;

    let mut jobs = Vec::<Vec<&Entry>>::new();
    for entry in &report.entries {
        let (job, disks) = (entry.task.job, disks(entry));
        let is_same = |other: &Entry| {
            let own = other.task.job;
            (&own.name, &own.own, &self::disks(other)) == (&job.name, &job.own, &disks)
        };
        match jobs.iter_mut().find(|entries| is_same(entries[0])) {
            Some(entries) => entries.push(entry),
            None => jobs.push(vec![entry]),
        }
    }
    jobs.iter().try_for_each(|entries| section(f, report, entries, earlier))?;
    writeln!(f, "</html>")
}

/// Their names, unless they are among the sweep's settings.
fn disks(entry: &Entry) -> String {
    let is_swept = entry.task.job.point.iter().any(|axis| axis.name == "filename");
    if is_swept { String::new() } else { entry.task.names() }
}

/// One job, at every point of the sweep.
fn section(
    f: &mut dyn Write,
    report: &Report,
    entries: &[&Entry],
    earlier: &[Earlier],
) -> io::Result<()> {
    let (job, disks) = (entries[0].task.job, &disks(entries[0]));
    let is_shown =
        |it: &&Setting| it.name != "filename" && job.point.iter().all(|axis| axis.name != it.name);
    let settings = job.inherited.iter().chain(&job.own).filter(is_shown);
    let settings = settings.map(ToString::to_string).collect::<Vec<_>>().join(" ");
    writeln!(f, "<h2>{}</h2>", escaped(&job.name))?;
    writeln!(f, "<p>{}<br><code>{}</code></p>", escaped(disks), escaped(&settings))?;
    for failure in entries.iter().filter_map(|entry| entry.failure.as_ref()) {
        writeln!(f, r#"<p class="failed">{}</p>"#, escaped(&failure.text))?;
    }
    let rows = rows(report, entries, earlier);
    if rows.is_empty() {
        return Ok(());
    }
    for run in earlier.iter().filter(|run| rows.iter().all(|it| it.earlier != Some(&run.name))) {
        writeln!(f, r#"<p class="failed">{} has no job like this one.</p>"#, escaped(&run.name))?;
    }
    writeln!(f, r#"<div class="charts">"#)?;
    plots::all(&rows).iter().try_for_each(|chart| write!(f, "{chart}"))?;
    writeln!(f, "</div>")?;
    table(f, &rows)
}

/// This run's come first, and then those of each earlier one.
fn rows<'a>(report: &Report, entries: &[&'a Entry], earlier: &'a [Earlier]) -> Vec<Row<'a>> {
    let mut rows = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let (job, text) = (entry.task.job, json::job(report, entry, true).to_string());
        let own = serde_json::from_str(&text).expect("it is JSON");
        let copy = entries[..index].iter().filter(|it| it.task.job.point == job.point).count();
        let copies = entries.iter().filter(|it| it.task.job.point == job.point).count();
        let others = earlier.iter().filter_map(|run| {
            let like = Vec::from_iter(run.jobs(&job.name, &job.point));
            (like.len() == copies).then(|| (Some(&*run.name), like[copy]))
        });
        for (earlier, results) in [(None, &own)].into_iter().chain(others) {
            let timeline = earlier.is_none().then_some(&entry.stats.timeline);
            rows.extend(entry.active_flows().filter_map(|(direction, _)| {
                let figures = Figures::of(results, direction)?;
                Some(Row { earlier, entry: index, point: &job.point, direction, figures, timeline })
            }));
        }
    }
    rows.sort_by_key(|row| (row.earlier, row.direction as usize));
    rows
}

/// A column's heading, its figure, and how that is written.
type Column = (&'static str, fn(&Figures) -> Option<f64>, fn(f64) -> String);

const COLUMNS: [Column; 10] = [
    ("IOPS", |it| Some(it.iops), decimal),
    ("Bandwidth", |it| Some(it.bytes_per_second), |it| binary(it) + "B/s"),
    ("Mean", |it| Some(it.mean).filter(|it| *it > 0.), duration),
    ("p50", |it| it.percentile(50.), duration),
    ("p99", |it| it.percentile(99.), duration),
    ("p99.9", |it| it.percentile(99.9), duration),
    ("Max", |it| Some(it.max).filter(|it| *it > 0.), duration),
    ("I/Os", |it| Some(it.count), |it| it.to_string()),
    ("CPU a thread", |it| Some(it.cpu_percent), |it| format!("{it:.0}%")),
    ("CPU an I/O", |it| Some(it.cpu_per_io), duration),
];

/// Each of this run's rows is followed by the earlier runs', and by how it compares with them.
fn table(f: &mut dyn Write, rows: &[Row]) -> io::Result<()> {
    write!(f, r#"<div class="scroll"><table><tr><th>Run</th>"#)?;
    COLUMNS.iter().try_for_each(|(heading, ..)| write!(f, "<th>{heading}</th>"))?;
    let mut line = |name: &str, class: &str, cell: &dyn Fn(&Column) -> Option<String>| {
        write!(f, "</tr>\n<tr{class}><td>{}</td>", escaped(name))?;
        COLUMNS
            .iter()
            .try_for_each(|it| write!(f, "<td>{}</td>", cell(it).as_deref().unwrap_or("–")))
    };
    for own in rows.iter().filter(|row| row.earlier.is_none()) {
        for row in rows.iter().filter(|it| (it.entry, it.direction) == (own.entry, own.direction)) {
            line(&row.name(0), "", &|(_, figure, text)| figure(&row.figures).map(text))?;
            if let Some(file) = row.earlier {
                line(&format!("this run over {file}"), r#" class="ratio""#, &|(_, figure, _)| {
                    let ratio = figure(&own.figures)? / figure(&row.figures)?;
                    ratio.is_finite().then(|| format!("{ratio:.2}×"))
                })?;
            }
        }
    }
    writeln!(f, "</tr></table></div>")
}
