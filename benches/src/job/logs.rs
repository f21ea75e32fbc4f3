//! The options that write results over time.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use super::given::{Given, Unsupported};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogKind {
    Bandwidth,
    Iops,
    Latency,
    /// Always empty, since submission is not timed by itself.
    SubmissionLatency,
}

#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// How the files' names start: for bandwidth, IOPS and latency. Empty for the job's name.
    prefixes: [Option<String>; 3],
    /// Zero for a line for each I/O.
    pub average: Duration,
    pub has_offsets: bool,
    pub has_unix_times: bool,
    /// All threads, and all runs, add to one file.
    pub is_shared: bool,
}

impl Logs {
    pub(super) fn apply(&mut self, name: &str, given: Given) -> Result<()> {
        let prefix = Some(given.value.unwrap_or_default().into());
        match name {
            "write_bw_log" => self.prefixes[0] = prefix,
            "write_iops_log" => self.prefixes[1] = prefix,
            "write_lat_log" => self.prefixes[2] = prefix,
            "log_avg_msec" => self.average = given.milliseconds()?,
            "log_offset" => self.has_offsets = given.switch()?,
            "log_unix_epoch" => self.has_unix_times = given.switch()?,
            "per_job_logs" => self.is_shared = !given.switch()?,
            _ => bail!(Unsupported),
        }
        Ok(())
    }

    /// The files of the thread with this index in the whole run.
    pub fn files(&self, job: &str, index: usize) -> Vec<(LogKind, PathBuf)> {
        use LogKind::*;
        let number = if self.is_shared { String::new() } else { format!(".{}", index + 1) };
        let [bandwidth, iops, latency] = &self.prefixes;
        let all = [
            (Bandwidth, bandwidth, "bw"),
            (Iops, iops, "iops"),
            (Latency, latency, "lat"),
            (Latency, latency, "clat"),
            (SubmissionLatency, latency, "slat"),
        ];
        let file = |(kind, prefix, word): (_, &Option<String>, _)| {
            let prefix = prefix.as_deref().map(|it| if it.is_empty() { job } else { it })?;
            Some((kind, format!("{prefix}_{word}{number}.log").into()))
        };
        all.into_iter().filter_map(file).collect()
    }
}
