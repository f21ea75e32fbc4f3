//! The results with fio's field names, units, order and layout.

use std::fmt;

use super::{BATCH_CLASSES, DEPTH_CLASSES, Entry, Report, percentages};
use crate::job::{Direction, Setting};
use crate::stats::{Histogram, Summary};
use crate::{cli, system};

pub enum Json {
    Whole(u64),
    Real(f64),
    Text(String),
    List(Vec<Json>),
    Object(Vec<(String, Json)>),
}

use Json::{List, Object, Real, Text, Whole};

fn object<K: Into<String>>(fields: impl IntoIterator<Item = (K, Json)>) -> Json {
    Object(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

impl fmt::Display for Json {
    /// The formatter's width is used as the indentation.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |text: &str| serde_json::Value::from(text);
        let (brackets, items): (_, Vec<_>) = match self {
            Whole(number) => return write!(f, "{number}"),
            Real(number) => return write!(f, "{number:.6}"),
            Text(text) => return write!(f, "{}", quoted(text)),
            List(items) => (['[', ']'], items.iter().map(|item| (String::new(), item)).collect()),
            Object(fields) => {
                (['{', '}'], fields.iter().map(|(k, v)| (format!("{} : ", quoted(k)), v)).collect())
            }
        };
        let (outer, inner) = (f.width().unwrap_or(0), f.width().unwrap_or(0) + 2);
        write!(f, "{}", brackets[0])?;
        for (index, (key, value)) in items.into_iter().enumerate() {
            write!(f, "{}\n{:inner$}{key}{value:inner$}", if index > 0 { "," } else { "" }, "")?;
        }
        write!(f, "\n{:outer$}{}", "", brackets[1])
    }
}

pub fn of(report: &Report) -> Json {
    let mut fields = vec![
        ("fio version", Text(cli::VERSION.into())),
        ("timestamp", Whole(report.time.unix_timestamp() as u64)),
        ("timestamp_ms", Whole((report.time.unix_timestamp_nanos() / 1_000_000) as u64)),
        ("time", Text(system::date(report.time))),
    ];
    let globals = report.entries.last().map(|entry| &entry.task.job.inherited);
    fields.extend(globals.filter(|it| !it.is_empty()).map(|it| ("global options", options(it))));
    fields.push(("jobs", List(report.entries.iter().map(|entry| job(report, entry)).collect())));
    object(fields)
}

/// The options as a JSON object, with the last value of each.
fn options<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Json {
    let mut fields = Vec::<(String, _)>::new();
    for Setting { name, value, .. } in settings {
        fields.retain(|field| field.0 != *name);
        fields.push((name.clone(), Text(value.clone().unwrap_or_default())));
    }
    Object(fields)
}

fn job(report: &Report, entry: &Entry) -> Json {
    let (job, stats) = (entry.task.job, &entry.stats);
    let classes =
        |names: [&str; 7], counts| object(names.into_iter().zip(percentages(counts).map(Real)));
    let [nanoseconds, microseconds, milliseconds] = entry
        .latency_classes()
        .map(|unit| object(unit.into_iter().map(|(name, share)| (name, Real(share)))));
    let [user, system] = entry.cpu();
    let name =
        Setting { name: "name".into(), value: Some(job.name.clone()), origin: String::new() };
    let sync = [
        ("total_ios", Whole(stats.syncs.summary.count)),
        ("lat_ns", latencies(&stats.syncs, &job.percentiles)),
    ];
    let mut fields = vec![
        ("jobname", Text(job.name.clone())),
        ("groupid", Whole(entry.task.group as u64)),
        ("error", Whole(entry.error() as u64)),
        ("eta", Whole(0)),
        ("elapsed", Whole((stats.runtime.as_secs_f64() / entry.threads as f64).ceil() as u64)),
        ("job options", options([&name].into_iter().chain(&job.own).chain(&job.point))),
    ];
    fields.extend(Direction::ALL.map(|it| (it.name(), flow(report, entry, it))));
    fields.extend([
        ("sync", object(sync)),
        ("job_runtime", Whole(stats.runtime.as_millis() as u64)),
        ("usr_cpu", Real(user)),
        ("sys_cpu", Real(system)),
        ("ctx", Whole(stats.usage.switches)),
        ("majf", Whole(stats.usage.major_faults)),
        ("minf", Whole(stats.usage.minor_faults)),
        ("iodepth_level", classes(DEPTH_CLASSES, stats.depths)),
        ("iodepth_submit", classes(BATCH_CLASSES, stats.submitted)),
        ("iodepth_complete", classes(BATCH_CLASSES, stats.completed)),
        ("latency_ns", nanoseconds),
        ("latency_us", microseconds),
        ("latency_ms", milliseconds),
        ("latency_depth", Whole(job.iodepth as u64)),
        ("latency_target", Whole(0)),
        ("latency_percentile", Real(100.)),
        ("latency_window", Whole(0)),
    ]);
    fields.extend(job.description.clone().map(|text| ("desc", Text(text))));
    object(fields)
}

fn flow(report: &Report, entry: &Entry, direction: Direction) -> Json {
    let (job, flow) = (entry.task.job, entry.flow(direction));
    let (bandwidth, iops) = (&flow.kib_per_second, &flow.ios_per_second);
    let of_total = if job.lat_percentiles { &job.percentiles[..] } else { &[] };
    object([
        ("io_bytes", Whole(flow.bytes)),
        ("io_kbytes", Whole(flow.bytes / 1024)),
        ("bw_bytes", Whole(flow.bytes_per_second() as u64)),
        ("bw", Whole(flow.bytes_per_second() as u64 / 1024)),
        ("iops", Real(flow.iops())),
        ("runtime", Whole(flow.runtime_ms())),
        ("total_ios", Whole(flow.count())),
        ("short_ios", Whole(0)),
        ("drop_ios", Whole(0)),
        ("slat_ns", latencies(&Histogram::default(), &[])),
        ("clat_ns", latencies(&flow.latencies, &job.percentiles)),
        ("lat_ns", latencies(&flow.latencies, of_total)),
        ("bw_min", Whole(bandwidth.total(|it| it.min))),
        ("bw_max", Whole(bandwidth.total(|it| it.max))),
        ("bw_agg", Real(report.share(entry, direction))),
        ("bw_mean", Real(bandwidth.mean())),
        ("bw_dev", Real(bandwidth.deviation())),
        ("bw_samples", Whole(bandwidth.total(|it| it.count))),
        ("iops_min", Whole(iops.total(|it| it.min))),
        ("iops_max", Whole(iops.total(|it| it.max))),
        ("iops_mean", Real(iops.mean())),
        ("iops_stddev", Real(iops.deviation())),
        ("iops_samples", Whole(iops.total(|it| it.count))),
    ])
}

fn latencies(latencies: &Histogram, percentiles: &[f64]) -> Json {
    let summary @ Summary { min, max, count, .. } = latencies.summary;
    let mut fields = vec![
        ("min", Whole(min)),
        ("max", Whole(max)),
        ("mean", Real(summary.mean())),
        ("stddev", Real(summary.deviation())),
        ("N", Whole(count)),
    ];
    if count > 0 && !percentiles.is_empty() {
        let field =
            |&percent: &f64| (format!("{percent:.6}"), Whole(latencies.percentile(percent)));
        fields.push(("percentile", object(percentiles.iter().map(field))));
    }
    object(fields)
}
