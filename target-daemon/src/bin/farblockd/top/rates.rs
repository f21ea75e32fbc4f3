//! From two readings of the counters to what happened between them.

use std::collections::BTreeMap;
use std::iter;
use std::time::Duration;

use farblock_target_api::status::{Counters, Status};
use serde::Serialize;

/// The counters of a namespace, or of a host in one subsystem.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// The time that the commands took together, and how many fell in each bucket.
    pub seconds: f64,
    pub buckets: Vec<u64>,
}

/// One reading of a namespace, or of a host in one subsystem.
#[derive(Clone, Default)]
pub struct Reading {
    /// Readings with one name make one row.
    pub name: String,
    pub path: Option<String>,
    /// Why it serves no I/O, and whether that is a fault.
    pub idle: Option<(String, bool)>,
    pub media_errors: u64,
    pub totals: Totals,
}

/// One reading of everything. The keys tell counters apart.
#[derive(Default)]
pub struct Sample {
    /// The upper bounds of all buckets but the last, in seconds.
    pub bounds: Vec<f64>,
    pub namespaces: BTreeMap<String, Reading>,
    pub hosts: BTreeMap<String, Reading>,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub seconds: f64,
    pub total: Rates,
    pub namespaces: Vec<Row>,
    pub hosts: Vec<Row>,
}

#[derive(Serialize)]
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

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Rates {
    pub reads_per_second: f64,
    pub writes_per_second: f64,
    pub bytes_read_per_second: f64,
    pub bytes_written_per_second: f64,
    pub mean_seconds: Option<f64>,
    /// The bound of the bucket that has the 99th percentile, or the last bound if it is beyond.
    pub p99_seconds: Option<f64>,
}

impl Totals {
    fn of(it: &Counters) -> Self {
        let mut all = Self::default();
        for latency in [&it.read_latency, &it.write_latency] {
            let (seconds, buckets) = (latency.total_us as f64 / 1e6, latency.counts.clone());
            all.add(&Self { seconds, buckets, ..Self::default() });
        }
        let Counters { reads, writes, bytes_read, bytes_written, .. } = *it;
        Self { reads, writes, bytes_read, bytes_written, ..all }
    }

    /// The increase since `before`. Counters that have decreased were reset, so all that they hold
    /// is new.
    fn since(&self, before: &Self) -> Self {
        let later = || {
            let buckets = self.buckets.iter().zip(before.buckets.iter().chain(iter::repeat(&0)));
            Some(Self {
                reads: self.reads.checked_sub(before.reads)?,
                writes: self.writes.checked_sub(before.writes)?,
                bytes_read: self.bytes_read.checked_sub(before.bytes_read)?,
                bytes_written: self.bytes_written.checked_sub(before.bytes_written)?,
                seconds: (self.seconds - before.seconds).max(0.0),
                buckets: buckets
                    .map(|(now, then)| now.checked_sub(*then))
                    .collect::<Option<_>>()?,
            })
        };
        later().unwrap_or_else(|| self.clone())
    }

    fn add(&mut self, other: &Self) {
        (self.reads, self.writes) = (self.reads + other.reads, self.writes + other.writes);
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.seconds += other.seconds;
        self.buckets.resize(self.buckets.len().max(other.buckets.len()), 0);
        self.buckets.iter_mut().zip(&other.buckets).for_each(|(sum, count)| *sum += count);
    }

    fn rates(&self, seconds: f64, bounds: &[f64]) -> Rates {
        let (commands, mut below) = (self.buckets.iter().sum::<u64>(), 0);
        let bucket = self.buckets.iter().position(|count| {
            below += count;
            below > 0 && below >= commands - commands / 100
        });
        Rates {
            reads_per_second: self.reads as f64 / seconds,
            writes_per_second: self.writes as f64 / seconds,
            bytes_read_per_second: self.bytes_read as f64 / seconds,
            bytes_written_per_second: self.bytes_written as f64 / seconds,
            mean_seconds: (commands > 0).then(|| self.seconds / commands as f64),
            p99_seconds: bucket.and_then(|bucket| bounds.get(bucket).or(bounds.last()).copied()),
        }
    }
}

impl Sample {
    pub fn of(status: &Status) -> Self {
        let bounds = status.latency_bounds_us.iter().map(|&bound| bound as f64 / 1e6).collect();
        let mut sample = Self { bounds, ..Self::default() };
        let reading = |name, counters: &Counters| Reading {
            name,
            media_errors: counters.media_errors,
            totals: Totals::of(counters),
            ..Reading::default()
        };
        for subsystem in &status.subsystems {
            for it in &subsystem.namespaces {
                let name = format!("{}/{}", subsystem.nqn, it.id);
                let idle = match &it.offline {
                    Some(reason) => {
                        // There is room only for the cause.
                        let cause = reason.split_once(&format!("{}: ", it.path));
                        Some((format!("OFFLINE: {}", cause.map_or(&**reason, |it| it.1)), true))
                    }
                    None => (!it.active).then(|| ("on standby".to_owned(), false)),
                };
                let (key, path) = (format!("{name} {:?}", it.uuid), Some(it.path.clone()));
                sample
                    .namespaces
                    .insert(key, Reading { path, idle, ..reading(name, &it.counters) });
            }
            for it in &subsystem.connected_hosts {
                let key = format!("{}\n{}", subsystem.nqn, it.nqn);
                sample.hosts.insert(key, reading(it.nqn.clone(), &it.counters));
            }
        }
        sample
    }

    pub fn since(&self, before: &Self, elapsed: Duration) -> Report {
        let seconds = elapsed.as_secs_f64().max(1e-6);
        let rows = |now: &BTreeMap<String, Reading>, then: &BTreeMap<String, Reading>| {
            let (mut by_name, mut total) = (BTreeMap::new(), Totals::default());
            for (key, reading) in now {
                let done = match then.get(key) {
                    Some(then) => reading.totals.since(&then.totals),
                    None => reading.totals.clone(),
                };
                let sum = by_name.entry(&reading.name).or_insert((reading, 0, Totals::default()));
                sum.1 += reading.media_errors;
                sum.2.add(&done);
                total.add(&done);
            }
            let rows = by_name.into_values().map(|(reading, media_errors, done)| Row {
                name: reading.name.clone(),
                path: reading.path.clone(),
                state: reading.idle.as_ref().map(|idle| idle.0.clone()),
                is_offline: reading.idle.as_ref().is_some_and(|idle| idle.1),
                media_errors,
                rates: done.rates(seconds, &self.bounds),
            });
            (rows.collect(), total.rates(seconds, &self.bounds))
        };
        let (namespaces, total) = rows(&self.namespaces, &before.namespaces);
        Report { seconds, total, namespaces, hosts: rows(&self.hosts, &before.hosts).0 }
    }
}
