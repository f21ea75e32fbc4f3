//! The results with fio's field names, units, order and layout.

use std::fmt;

use super::{BATCH_CLASSES, DEPTH_CLASSES, Entry, Report, percentages};
use crate::job::{Direction, Metric, Setting, SteadyState, main_name};
use crate::run::steady_state::Window;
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

/// With `bins`, it has the histograms. `idleness` is that of all CPUs, if any, and then of each.
pub fn of(report: &Report, bins: bool, idleness: &[f64]) -> Json {
    let mut fields = vec![
        ("fio version", Text(cli::VERSION.into())),
        ("timestamp", Whole(report.time.unix_timestamp() as u64)),
        ("timestamp_ms", Whole((report.time.unix_timestamp_nanos() / 1_000_000) as u64)),
        ("time", Text(system::date(report.time))),
    ];
    let globals = report.entries.last().map(|entry| &entry.task.job.inherited);
    fields.extend(globals.filter(|it| !it.is_empty()).map(|it| ("global options", options(it))));
    fields.push((
        "jobs",
        List(report.entries.iter().map(|entry| job(report, entry, bins)).collect()),
    ));
    if let [all, each @ ..] = idleness {
        let each = each.iter().enumerate().map(|(cpu, &it)| (format!("cpu-{cpu}"), Real(it)));
        fields.push((
            "cpu_idleness",
            object([("system".into(), Real(*all))].into_iter().chain(each)),
        ));
    }
    object(fields)
}

/// The options as a JSON object, with the last value of each.
fn options<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Json {
    let mut fields = Vec::<(String, _)>::new();
    for Setting { name, value, .. } in settings {
        let name = main_name(name);
        fields.retain(|field| field.0 != name);
        fields.push((name.into(), Text(value.clone().unwrap_or_default())));
    }
    Object(fields)
}

pub fn job(report: &Report, entry: &Entry, bins: bool) -> Json {
    let (job, stats) = (entry.task.job, &entry.stats);
    let classes =
        |names: [&str; 7], counts| object(names.into_iter().zip(percentages(counts).map(Real)));
    let [nanoseconds, microseconds, milliseconds] = entry
        .latency_classes()
        .map(|unit| object(unit.into_iter().map(|(name, share)| (name, Real(share)))));
    let ([user, system], (target, window, percentile, depth)) = (entry.cpu(), entry.latency_goal());
    let name =
        Setting { name: "name".into(), value: Some(job.name.clone()), origin: String::new() };
    let sync = [
        ("total_ios", Whole(stats.syncs.summary.count)),
        ("lat_ns", latencies(&stats.syncs, &job.percentiles, bins)),
    ];
    let mut fields = vec![
        ("jobname", Text(job.name.clone())),
        ("groupid", Whole(entry.task.group as u64)),
        ("error", Whole(entry.error() as u64)),
        ("eta", Whole(0)),
        ("elapsed", Whole((stats.runtime.as_secs_f64() / entry.threads as f64).ceil() as u64)),
        ("job options", options([&name].into_iter().chain(&job.own).chain(&job.point))),
    ];
    fields.extend(Direction::ALL.map(|it| (it.name(), flow(report, entry, it, bins))));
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
        ("latency_depth", Whole(depth as u64)),
        ("latency_target", Whole(target)),
        ("latency_percentile", Real(percentile)),
        ("latency_window", Whole(window)),
    ]);
    fields.extend(job.description.clone().map(|text| ("desc", Text(text))));
    fields.extend(entry.steady_state.as_ref().map(|window| ("steadystate", steady_state(window))));
    object(fields)
}

fn steady_state(window: &Window) -> Json {
    let SteadyState { criterion, duration, .. } = window.options;
    let mean = |metric| Whole(window.mean(metric) as u64);
    let values = |metric| List(window.values(metric).map(|it| Whole(it as u64)).collect());
    let mut data = vec![("bw_mean", mean(Metric::Bandwidth)), ("iops_mean", mean(Metric::Iops))];
    if criterion.metric == Metric::Latency {
        data.extend([("lat_mean", mean(Metric::Latency)), ("lat_ns", values(Metric::Latency))]);
    }
    data.extend([("iops", values(Metric::Iops)), ("bw", values(Metric::Bandwidth))]);
    let measure = |is_meant: bool| {
        Real(if is_meant && window.measure.is_finite() { window.measure } else { 0. })
    };
    object([
        ("ss", Text(criterion.to_string())),
        ("duration", Whole(duration.as_secs())),
        ("attained", Whole(window.is_attained.into())),
        ("criterion", Text(format!("{:.6}{}", window.criterion, criterion.unit()))),
        ("max_deviation", measure(!criterion.is_slope)),
        ("slope", measure(criterion.is_slope)),
        ("data", object(data)),
    ])
}

fn flow(report: &Report, entry: &Entry, direction: Direction, bins: bool) -> Json {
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
        ("slat_ns", latencies(&Histogram::default(), &[], false)),
        ("clat_ns", latencies(&flow.latencies, &job.percentiles, bins)),
        ("lat_ns", latencies(&flow.latencies, of_total, bins)),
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

fn latencies(latencies: &Histogram, percentiles: &[f64], bins: bool) -> Json {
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
        let bin = |(latency, count): (u64, u64)| (latency.to_string(), Whole(count));
        fields.extend(bins.then(|| ("bins", object(latencies.buckets().map(bin)))));
    }
    object(fields)
}
