//! The results in fio's terse format: a line for each job, with semicolons between its fields.

use std::io::{self, Write};

use farblock_fabric::printable;

use super::{Entry, Report, percentages};
use crate::cli;
use crate::job::Direction;
use crate::stats::{Samples, Summary};

/// The format has room for this many percentiles.
const PERCENTILES: usize = 20;

pub fn results(f: &mut dyn Write, report: &Report, version: u8) -> io::Result<()> {
    // The format has no way to quote.
    let field = |text: &str| printable(text).replace(';', ",");
    for entry in &report.entries {
        let (job, usage) = (entry.task.job, entry.stats.usage);
        write!(f, "{version}")?;
        if version > 2 {
            write!(f, ";{}", cli::VERSION)?;
        }
        write!(f, ";{};{};{}", field(&job.name), entry.task.group, entry.error())?;
        for direction in Direction::ALL.into_iter().take(if version == 3 { 2 } else { 3 }) {
            flow(f, (report, entry, direction), version)?;
        }
        let [user, system] = entry.cpu();
        write!(f, ";{user:.6}%;{system:.6}%")?;
        write!(f, ";{};{};{}", usage.switches, usage.major_faults, usage.minor_faults)?;
        percentages(entry.stats.depths).iter().try_for_each(|share| write!(f, ";{share:.1}%"))?;
        let [nanoseconds, mut microseconds, milliseconds] = entry.latency_classes();
        microseconds[0].1 += nanoseconds.iter().map(|class| class.1).sum::<f64>();
        microseconds.iter().chain(&milliseconds).try_for_each(|it| write!(f, ";{:.2}%", it.1))?;
        if let Some(description) = &job.description {
            write!(f, "{};{}", if version == 2 { "\n" } else { "" }, field(description))?;
        }
        writeln!(f)?;
    }
    Ok(())
}

fn flow(
    f: &mut dyn Write,
    (report, entry, direction): (&Report, &Entry, Direction),
    version: u8,
) -> io::Result<()> {
    let (flow, percentiles) = (entry.flow(direction), &entry.task.job.percentiles);
    let (kib, rate) = (flow.bytes / 1024, flow.bytes_per_second() as u64 / 1024);
    write!(f, ";{kib};{rate};{};{}", flow.iops() as u64, flow.runtime_ms())?;
    latency(f, Summary::default())?;
    latency(f, flow.latencies.summary)?;
    for index in 0..PERCENTILES {
        match percentiles.get(index) {
            Some(&it) => write!(f, ";{it:.6}%={}", flow.latencies.percentile(it) / 1000)?,
            None => write!(f, ";0%=0")?,
        }
    }
    latency(f, flow.latencies.summary)?;
    let range = |it: &Samples| format!("{};{}", it.total(|it| it.min), it.total(|it| it.max));
    let spread = |it: &Samples| format!("{:.6};{:.6}", it.mean(), it.deviation());
    let (bandwidth, iops, share) =
        (&flow.kib_per_second, &flow.ios_per_second, report.share(entry, direction));
    write!(f, ";{};{share:.6}%;{}", range(bandwidth), spread(bandwidth))?;
    if version == 5 {
        let count = iops.total(|it| it.count);
        write!(f, ";{count};{};{};{count}", range(iops), spread(iops))?;
    }
    Ok(())
}

/// In microseconds.
fn latency(f: &mut dyn Write, summary: Summary) -> io::Result<()> {
    let (mean, deviation) = (summary.mean() / 1000., summary.deviation() / 1000.);
    write!(f, ";{};{};{mean:.6};{deviation:.6}", summary.min / 1000, summary.max / 1000)
}
