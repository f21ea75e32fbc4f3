//! From two readings of the counters to what happened between them.

use std::collections::BTreeMap;
use std::time::Duration;

use farblock_target_api::status::{Counters, Latency, Status};
use serde::Serialize;

/// One reading of a namespace, or of a host in one subsystem. Its row has no figures yet, and
/// readings with one name make one row of a report.
pub type Reading = (Row, Counters);

/// One reading of everything. The keys tell counters apart.
#[derive(Default)]
pub struct Sample {
    /// The upper bounds of all buckets but the last, in seconds.
    pub bounds: Vec<f64>,
    pub namespaces: BTreeMap<String, Reading>,
    pub hosts: BTreeMap<String, Reading>,
    pub hosts_by_namespace: BTreeMap<String, Reading>,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub seconds: f64,
    pub total: Rates,
    pub namespaces: Vec<Row>,
    pub hosts: Vec<Row>,
    pub hosts_by_namespace: Vec<Row>,
}

impl Report {
    /// The rows of the two tables.
    pub fn tables(&self, is_by_namespace: bool) -> [&[Row]; 2] {
        [&self.namespaces, if is_by_namespace { &self.hosts_by_namespace } else { &self.hosts }]
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Row {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Why it serves no I/O.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    #[serde(skip)]
    pub is_offline: bool,
    pub media_errors: u64,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Clone, Default, Serialize)]
pub struct Rates {
    pub reads_per_second: f64,
    pub writes_per_second: f64,
    pub bytes_read_per_second: f64,
    pub bytes_written_per_second: f64,
    pub mean_seconds: Option<f64>,
    /// The part of the mean that was spent waiting for a cap, for `max_depth` or for memory.
    pub wait_seconds: Option<f64>,
    /// The part that was spent at the drive.
    pub drive_seconds: Option<f64>,
    /// The bound of the bucket that has the 99th percentile, or the last bound if it is beyond.
    pub p99_seconds: Option<f64>,
}

impl Rates {
    fn of(done: &Counters, seconds: f64, bounds: &[f64]) -> Self {
        let latency = combine_latency(&done.read_latency, &done.write_latency, u64::saturating_add);
        let (commands, mut below) = (latency.counts.iter().sum::<u64>(), 0);
        let bucket = latency.counts.iter().position(|count| {
            below += count;
            below > 0 && below >= commands - commands / 100
        });
        let mean = |micros: u64| (commands > 0).then(|| micros as f64 / 1e6 / commands as f64);
        Self {
            reads_per_second: done.reads as f64 / seconds,
            writes_per_second: done.writes as f64 / seconds,
            bytes_read_per_second: done.bytes_read as f64 / seconds,
            bytes_written_per_second: done.bytes_written as f64 / seconds,
            mean_seconds: mean(latency.total_us),
            wait_seconds: mean(done.wait_us),
            drive_seconds: mean(done.drive_us),
            p99_seconds: bucket.and_then(|bucket| bounds.get(bucket).or(bounds.last()).copied()),
        }
    }
}

impl Sample {
    pub fn of(status: &Status) -> Self {
        let bounds = status.latency_bounds_us.iter().map(|&bound| bound as f64 / 1e6).collect();
        let mut sample = Self { bounds, ..Self::default() };
        let names = status.host_names();
        let has_lapsed = status.pools.iter().flat_map(|it| &it.cluster).any(|it| !it.has_lease);
        for subsystem in &status.subsystems {
            for it in &subsystem.namespaces {
                let (name, path) = (format!("{}/{}", subsystem.nqn, it.id), Some(it.path.clone()));
                let mut row = Row { name, path, ..Row::default() };
                if let Some(reason) = &it.offline {
                    // There is room only for the cause.
                    let cause = reason.split_once(&format!("{}: ", it.path));
                    row.state = Some(format!("OFFLINE: {}", cause.map_or(&**reason, |it| it.1)));
                    row.is_offline = true;
                } else if it.active && it.gateway.is_some() && has_lapsed {
                    (row.state, row.is_offline) =
                        (Some("OFFLINE: Ceph does not answer".to_owned()), true);
                } else if !it.active {
                    let elsewhere = it.gateway.map(|number| format!("at gateway {number}"));
                    row.state = Some(elsewhere.unwrap_or("on standby".to_owned()));
                }
                let key = format!("{} {:?}", row.name, it.uuid);
                sample.namespaces.insert(key, (row, it.counters.clone()));
            }
            for it in &subsystem.connected_hosts {
                let host = names.get(&*it.nqn).copied().unwrap_or(&it.nqn);
                let reading =
                    (Row { name: host.to_owned(), ..Row::default() }, it.counters.clone());
                sample.hosts.insert(format!("{}\n{}", subsystem.nqn, it.nqn), reading);
                for own in &it.namespaces {
                    let name = format!("{host} on {}/{}", subsystem.nqn, own.id);
                    let row = Row { name: name.clone(), ..Row::default() };
                    sample.hosts_by_namespace.insert(name, (row, own.counters.clone()));
                }
            }
        }
        sample
    }

    pub fn since(&self, before: &Self, elapsed: Duration) -> Report {
        let seconds = elapsed.as_secs_f64().max(1e-6);
        let rates = |done: &Counters| Rates::of(done, seconds, &self.bounds);
        let rows = |now: &BTreeMap<String, Reading>, then: &BTreeMap<String, Reading>| {
            let (mut by_name, mut total) = (BTreeMap::new(), Counters::default());
            for (key, (row, counters)) in now {
                let done =
                    then.get(key).map_or(counters.clone(), |then| increase(counters, &then.1));
                let (row, sum) =
                    by_name.entry(&row.name).or_insert((row.clone(), Counters::default()));
                row.media_errors += counters.media_errors;
                *sum = combine(sum, &done, u64::saturating_add);
                total = combine(&total, &done, u64::saturating_add);
            }
            let rows = by_name.into_values().map(|(row, sum)| Row { rates: rates(&sum), ..row });
            (rows.collect(), rates(&total))
        };
        let (namespaces, total) = rows(&self.namespaces, &before.namespaces);
        let hosts = rows(&self.hosts, &before.hosts).0;
        let hosts_by_namespace = rows(&self.hosts_by_namespace, &before.hosts_by_namespace).0;
        Report { seconds, total, namespaces, hosts, hosts_by_namespace }
    }
}

/// If any counter has decreased they were reset, so all that they hold is new.
fn increase(now: &Counters, before: &Counters) -> Counters {
    let is_reset = combine(now, before, u64::max) != *now;
    if is_reset { now.clone() } else { combine(now, before, u64::saturating_sub) }
}

/// Applies `operation` to each pair of counters.
fn combine(a: &Counters, b: &Counters, operation: fn(u64, u64) -> u64) -> Counters {
    Counters {
        reads: operation(a.reads, b.reads),
        writes: operation(a.writes, b.writes),
        bytes_read: operation(a.bytes_read, b.bytes_read),
        bytes_written: operation(a.bytes_written, b.bytes_written),
        media_errors: operation(a.media_errors, b.media_errors),
        read_latency: combine_latency(&a.read_latency, &b.read_latency, operation),
        write_latency: combine_latency(&a.write_latency, &b.write_latency, operation),
        wait_us: operation(a.wait_us, b.wait_us),
        drive_us: operation(a.drive_us, b.drive_us),
    }
}

fn combine_latency(a: &Latency, b: &Latency, operation: fn(u64, u64) -> u64) -> Latency {
    let count = |it: &Latency, bucket: usize| it.counts.get(bucket).copied().unwrap_or(0);
    let buckets = 0..a.counts.len().max(b.counts.len());
    let counts = buckets.map(|bucket| operation(count(a, bucket), count(b, bucket))).collect();
    Latency { counts, total_us: operation(a.total_us, b.total_us) }
}
