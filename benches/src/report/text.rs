//! The results as fio prints them.

use std::io::{self, Write};
use std::process;

use farblock_fabric::printable;

use super::{BATCH_CLASSES, DEPTH_CLASSES, Entry, Report, percentages};
use crate::disk::{Kind, Task};
use crate::job::{Direction, Metric};
use crate::numbers::{binary, decimal};
use crate::run::steady_state::Window;
use crate::stats::{DirectionStats, Histogram, Samples, Summary};
use crate::{cli, system};

const UNITS: [(&str, u64); 3] = [("nsec", 1), ("usec", 1_000), ("msec", 1_000_000)];

/// What is about to run.
pub fn preamble(f: &mut dyn Write, tasks: &[Task]) -> io::Result<()> {
    for Task { job, group, disks, .. } in tasks.iter().filter(|task| task.copy == 0) {
        write!(f, "{}: (g={group}): rw={}, bs=", printable(&job.name), job.pattern.name)?;
        for (direction, letter) in Direction::ALL.into_iter().zip(['R', 'W', 'T']) {
            let sizes = job.block_sizes(direction);
            let [least, most] = [sizes.least(), sizes.most()].map(|it| binary(it as f64));
            write!(f, "({letter}) {least}B-{most}B, ")?;
        }
        let engine = if matches!(disks[0].kind, Kind::Local(_)) { "io_uring" } else { "farblock" };
        writeln!(f, "ioengine={engine}, iodepth={}", job.iodepth)?;
    }
    let plural = if tasks.len() == 1 { "" } else { "s" };
    writeln!(f, "{}\nStarting {} thread{plural}", cli::VERSION, tasks.len())
}

/// `idleness` is that of all CPUs, if any, and then of each.
pub fn results(f: &mut dyn Write, report: &Report, idleness: &[f64]) -> io::Result<()> {
    writeln!(f)?;
    report.entries.iter().try_for_each(|entry| job(f, report, entry))?;
    for members in report.entries.chunk_by(|a, b| a.task.group == b.task.group) {
        let group = members[0].task.group;
        writeln!(f, "\nRun status group {group} (all jobs):")?;
        Direction::ALL.into_iter().try_for_each(|it| status(f, it, report.group(group, it)))?;
    }
    if let [all, each @ ..] = idleness {
        writeln!(f, "\nCPU idleness:\n  system: {all:.2}%")?;
        let each = Vec::from_iter(each.iter().map(|it| format!("{it:.2}%")));
        if !each.is_empty() {
            writeln!(f, "  percpu: {}", each.join(", "))?;
        }
    }
    Ok(())
}

fn job(f: &mut dyn Write, report: &Report, entry: &Entry) -> io::Result<()> {
    let (job, stats) = (entry.task.job, &entry.stats);
    let (name, group, threads) = (printable(&job.name), entry.task.group, entry.threads);
    write!(f, "{name}: (groupid={group}, jobs={threads}): err={:2}", entry.error())?;
    entry.failure.iter().try_for_each(|failure| write!(f, " ({})", printable(&failure.text)))?;
    writeln!(f, ": pid={}: {}", process::id(), system::date(report.time))?;
    for text in job.description.iter().cloned().chain(job.point.iter().map(ToString::to_string)) {
        writeln!(f, "  Description  : [{}]", printable(&text))?;
    }
    for (direction, flow) in entry.active_flows() {
        let (name, iops, rate) = (direction.name(), decimal(flow.iops()), flow.bytes_per_second());
        let (total, time) = (binary(flow.bytes as f64), flow.runtime_ms());
        let (rate, in_decimal) = (binary(rate), decimal(rate));
        writeln!(f, "  {name}: IOPS={iops}, BW={rate}B/s ({in_decimal}B/s)({total}B/{time}msec)")?;
        latency(f, "clat", &flow.latencies.summary)?;
        latency(f, "lat", &flow.latencies.summary)?;
        percentiles(f, "clat", &flow.latencies, &job.percentiles)?;
        if job.lat_percentiles {
            percentiles(f, "lat", &flow.latencies, &job.percentiles)?;
        }
        let share = format!("per={:.2}%, ", report.share(entry, direction));
        samples(f, "bw (  KiB/s)", &flow.kib_per_second, &share)?;
        samples(f, "iops        ", &flow.ios_per_second, "")?;
    }
    for (classes, (unit, _)) in entry.latency_classes().into_iter().zip(UNITS) {
        let used = classes.iter().filter(|(_, share)| *share > 0.);
        let used: Vec<_> = used.map(|(end, it)| format!("{end}={:.2}%", it.max(0.01))).collect();
        used.chunks(5)
            .try_for_each(|line| writeln!(f, "  lat ({unit})   : {}", line.join(", ")))?;
    }
    if stats.syncs.summary.count > 0 {
        writeln!(f, "  fsync/fdatasync/sync_file_range:")?;
        latency(f, "sync", &stats.syncs.summary)?;
        percentiles(f, "sync", &stats.syncs, &job.percentiles)?;
    }
    let ([user, system], usage) = (entry.cpu(), stats.usage);
    writeln!(
        f,
        "  cpu          : usr={user:.2}%, sys={system:.2}%, ctx={}, majf={}, minf={}",
        usage.switches, usage.major_faults, usage.minor_faults
    )?;
    for (label, names, counts) in [
        ("IO depths   ", DEPTH_CLASSES, stats.depths),
        ("   submit   ", BATCH_CLASSES, stats.submitted),
        ("   complete ", BATCH_CLASSES, stats.completed),
    ] {
        let shares = names.iter().zip(percentages(counts));
        let shares: Vec<_> = shares.map(|(name, share)| format!("{name}={share:.1}%")).collect();
        writeln!(f, "  {label} : {}", shares.join(", "))?;
    }
    let ([reads, writes, trims], syncs) =
        (stats.flows.each_ref().map(DirectionStats::count), stats.syncs.summary.count);
    writeln!(
        f,
        "     issued rwts: total={reads},{writes},{trims},{syncs} short=0,0,0,0 dropped=0,0,0,0"
    )?;
    if let (target @ 1.., window, percent, depth) = entry.latency_goal() {
        let goal = format!("target={target}, window={window}, percentile={percent:.2}%");
        writeln!(f, "     latency   : {goal}, depth={depth}")?;
    }
    entry.steady_state.iter().try_for_each(|window| steady_state(f, window))
}

fn steady_state(f: &mut dyn Write, window: &Window) -> io::Result<()> {
    let (criterion, rate) = (window.options.criterion, window.mean(Metric::Bandwidth));
    let attained = if window.is_attained { "yes" } else { "no" };
    let iops = decimal(window.mean(Metric::Iops));
    write!(
        f,
        "  steadystate  : attained={attained}, bw={}B/s ({}B/s), ",
        binary(rate),
        decimal(rate)
    )?;
    let kind = if criterion.is_slope { "slope" } else { "mean dev" };
    let (metric, unit) = (criterion.metric.name(), criterion.unit());
    writeln!(f, "iops={iops}, {metric} {kind}={:.3}{unit}", window.criterion)
}

/// The largest unit in which the minimum is over 2 and the maximum over 99.
fn unit_for(least: u64, greatest: u64) -> (&'static str, u64) {
    UNITS.into_iter().rfind(|(_, it)| least > 2 * it && greatest > 99 * it).unwrap_or(UNITS[0])
}

fn latency(f: &mut dyn Write, name: &str, summary: &Summary) -> io::Result<()> {
    let (unit, scale) = unit_for(summary.min, summary.max);
    let (min, max) = (summary.min / scale, summary.max / scale);
    let (mean, deviation) = (summary.mean() / scale as f64, summary.deviation() / scale as f64);
    writeln!(
        f,
        "    {name:>4} ({unit}): min={min}, max={max}, avg={mean:5.2}, stdev={deviation:5.2}"
    )
}

fn percentiles(f: &mut dyn Write, name: &str, of: &Histogram, list: &[f64]) -> io::Result<()> {
    let values: Vec<_> = list.iter().map(|&percent| of.percentile(percent)).collect();
    let greatest = values[values.len() - 1];
    let (unit, scale) = unit_for(values[0], greatest);
    let width = greatest.div_ceil(scale).to_string().len().max(5);
    let decimals = |percent: &f64| percent.to_string().split('.').nth(1).map_or(0, str::len);
    let decimals = list.iter().map(decimals).fold(2, usize::max);
    let cell = |(percent, value): (&f64, &u64)| {
        format!("{percent:0$.decimals$}th=[{1:width$}]", decimals + 3, value.div_ceil(scale))
    };
    let cells: Vec<_> = list.iter().zip(&values).map(cell).collect();
    let lines: Vec<_> = cells.chunks(4).map(|line| format!("     | {}", line.join(", "))).collect();
    writeln!(f, "    {name} percentiles ({unit}):\n{}", lines.join(",\n"))
}

fn samples(f: &mut dyn Write, label: &str, samples: &Samples, share: &str) -> io::Result<()> {
    let (min, max) = (samples.total(|it| it.min), samples.total(|it| it.max));
    let (mean, deviation) = (samples.mean(), samples.deviation());
    match samples.total(|it| it.count) {
        0 => Ok(()),
        count => writeln!(
            f,
            "   {label}: min={min:5}, max={max:5}, {share}avg={mean:5.2}, stdev={deviation:5.2}, \
             samples={count}"
        ),
    }
}

fn status(
    f: &mut dyn Write,
    direction: Direction,
    (flows, sum): (Vec<&DirectionStats>, DirectionStats),
) -> io::Result<()> {
    let Some(shortest) = flows.iter().map(|flow| flow.runtime_ms()).min() else { return Ok(()) };
    let rates = || flows.iter().map(|flow| flow.bytes_per_second());
    let (slowest, fastest) = (rates().fold(f64::MAX, f64::min), rates().fold(0., f64::max));
    let [all, slowest, fastest, bytes] =
        [sum.bytes_per_second(), slowest, fastest, sum.bytes as f64]
            .map(|value| (binary(value), decimal(value)));
    write!(f, "{:>7}: bw={}B/s ({}B/s), ", direction.name().to_uppercase(), all.0, all.1)?;
    write!(f, "{}B/s-{}B/s ({}B/s-{}B/s), ", slowest.0, fastest.0, slowest.1, fastest.1)?;
    writeln!(f, "io={}B ({}B), run={shortest}-{}msec", bytes.0, bytes.1, sum.runtime_ms())
}
