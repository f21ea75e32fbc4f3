//! The figures that a report shows. They are read from JSON, so that an earlier run's, or fio's, mean
//! the same as this run's.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::job::{Direction, Setting};

const MAX_BYTES: u64 = 256 << 20;

/// A percentile is shown only if this many I/Os lie beyond it.
const SAMPLES_BEYOND: f64 = 10.;

/// One direction of one job. Times are in nanoseconds.
pub struct Figures {
    pub count: f64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pub mean: f64,
    pub max: f64,
    /// The user and system time of each thread, in percent of its run time.
    pub cpu_percent: f64,
    /// That time for each I/O of any direction.
    pub cpu_per_io: f64,
    /// Each latency with its count, in order, if the results have a histogram.
    bins: Vec<(f64, f64)>,
    percentiles: Vec<(f64, f64)>,
}

impl Figures {
    /// `None` if the job did no such I/O.
    pub fn of(job: &Value, direction: Direction) -> Option<Self> {
        let (flow, number) = (&job[direction.name()], |value: &Value| value.as_f64().unwrap_or(0.));
        let pairs = |name: &str| {
            let fields = ["clat_ns", "lat_ns"].iter().find_map(|it| flow[it][name].as_object());
            let pair = |(key, value): (&String, &Value)| Some((key.parse().ok()?, value.as_f64()?));
            let mut pairs: Vec<(f64, f64)> =
                fields.into_iter().flatten().filter_map(pair).collect();
            pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
            pairs
        };
        let all: f64 = Direction::ALL.iter().map(|it| number(&job[it.name()]["total_ios"])).sum();
        let cpu_percent = number(&job["usr_cpu"]) + number(&job["sys_cpu"]);
        Some(Self {
            count: Some(number(&flow["total_ios"])).filter(|count| *count > 0.)?,
            iops: number(&flow["iops"]),
            bytes_per_second: number(&flow["bw_bytes"]),
            mean: number(&flow["lat_ns"]["mean"]),
            max: number(&flow["lat_ns"]["max"]),
            cpu_percent,
            cpu_per_io: cpu_percent / 100. * number(&job["job_runtime"]) * 1e6 / all,
            bins: pairs("bins"),
            percentiles: pairs("percentile"),
        })
    }

    /// `None` if it is not known, or there are too few I/Os to tell.
    pub fn percentile(&self, percent: f64) -> Option<f64> {
        if (self.count * percent.min(100. - percent) / 100.).round() < SAMPLES_BEYOND {
            return None;
        }
        let mut left = self.count * percent / 100.;
        let bin = self.bins.iter().find(|bin| {
            left -= bin.1;
            left <= 0.
        });
        let listed = || self.percentiles.iter().find(|it| it.0 == percent).map(|it| it.1);
        bin.map(|bin| bin.0).or_else(listed)
    }
}

/// The results that `--compare` names.
pub struct Earlier {
    pub name: String,
    jobs: Vec<Value>,
}

impl Earlier {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        let mut text = Vec::new();
        file.take(MAX_BYTES + 1).read_to_end(&mut text)?;
        ensure!(
            text.len() as u64 <= MAX_BYTES,
            "{name} is too large for results, which may have 256 MiB"
        );
        // Other formats may come first. With `--status-interval`, the last set is the whole run.
        let start = text.windows(2).position(|it| it == b"\n{").filter(|_| !text.starts_with(b"{"));
        let all = serde_json::Deserializer::from_slice(&text[start.unwrap_or(0)..]);
        let last = all.into_iter::<Value>().map_while(Result::ok).last();
        let Some(Value::Array(jobs)) = last.and_then(|mut it| it.get_mut("jobs").map(Value::take))
        else {
            bail!("{name} holds no results. Save them with --output-format=json");
        };
        Ok(Self { name, jobs })
    }

    /// The jobs that have this name and these settings. If all have one name, it may be any.
    pub fn jobs<'a>(
        &'a self,
        name: &'a str,
        point: &'a [Setting],
    ) -> impl Iterator<Item = &'a Value> {
        let has_one_name = self.jobs.iter().all(|job| job["jobname"] == self.jobs[0]["jobname"]);
        self.jobs.iter().filter(move |job| {
            let has = |it: &Setting| job["job options"][&it.name].as_str() == it.value.as_deref();
            (has_one_name || job["jobname"] == name) && point.iter().all(has)
        })
    }
}
