//! The status of attachments, as serving processes send it and `farblock list` prints it.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use farblock::PathState::{Inaccessible, Live, Standby};
use farblock::{Address, PathCounters, PathInfo};
use farblock_core::frontend::has_usable_path;
use farblock_fabric::Size;
use farblock_ublk::disk_path;
use serde::{Deserialize, Serialize};

use super::disk::Disk;
use super::mount_table::Entry;

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// `mount` or `device`.
    pub kind: String,
    pub path: String,
    /// The `MAJOR:MINOR` of the mount or device.
    pub device: String,
    /// The serving process, which fills this in if it answers.
    pub pid: Option<u32>,
    pub state: String,
    /// What `--tos` has set.
    pub tos: Option<u8>,
    /// Whether a mount has files open, in any mount namespace. `None` if its process does not say.
    pub has_open_files: Option<bool>,
    pub subsystems: Vec<SubsystemReport>,
}

impl Report {
    pub fn of_device(number: u32, state: &str, subsystems: Vec<SubsystemReport>) -> Self {
        let place = (disk_path(number), Disk::new(number).devices.remove(0));
        Self::new("device", place, state, subsystems)
    }

    pub fn of_mount(entry: Entry, state: &str, subsystems: Vec<SubsystemReport>) -> Self {
        Self::new("mount", (entry.folder.to_string_lossy().into(), entry.device), state, subsystems)
    }

    fn new(
        kind: &str,
        (path, device): (String, String),
        state: &str,
        subsystems: Vec<SubsystemReport>,
    ) -> Self {
        let (kind, state) = (kind.into(), state.into());
        Self { kind, path, device, pid: None, state, tos: None, has_open_files: None, subsystems }
    }
}

#[derive(Serialize, Deserialize)]
pub struct SubsystemReport {
    pub nqn: String,
    pub namespaces: Vec<u32>,
    pub paths: Vec<PathReport>,
}

impl SubsystemReport {
    pub fn new(
        nqn: impl ToString,
        namespaces: Vec<u32>,
        paths: Vec<PathInfo>,
        counters: &[(Address, PathCounters)],
    ) -> Self {
        let report = |path: PathInfo| {
            let own = counters.iter().find(|it| it.0 == path.address);
            PathReport { counters: own.map(|it| it.1.into()), ..path.into() }
        };
        let paths = paths.into_iter().map(report).collect();
        Self { nqn: nqn.to_string(), namespaces, paths }
    }
}

#[derive(Serialize, Deserialize)]
pub struct PathReport {
    pub address: String,
    pub state: String,
    pub error: Option<String>,
    pub source: Option<IpAddr>,
    #[serde(default)]
    pub encrypted: bool,
    #[serde(flatten)]
    pub counters: Option<Counters>,
}

#[derive(Serialize, Deserialize)]
pub struct Counters {
    reads: u64,
    writes: u64,
    bytes_read: u64,
    bytes_written: u64,
    errors: u64,
    mean_latency_us: Option<u64>,
    reconnections: u64,
}

impl From<PathCounters> for Counters {
    fn from(it: PathCounters) -> Self {
        let PathCounters {
            reads, writes, bytes_read, bytes_written, errors, reconnections, ..
        } = it;
        let mean_latency_us = it.mean_latency().map(|mean| mean.as_micros() as u64);
        Self { reads, writes, bytes_read, bytes_written, errors, mean_latency_us, reconnections }
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reads, writes, errors, reconnections, .. } = self;
        let (read, written) = (Size(self.bytes_read), Size(self.bytes_written));
        write!(f, "reads {reads} ({read}), writes {writes} ({written}), ")?;
        if let Some(mean) = self.mean_latency_us.map(Duration::from_micros) {
            write!(f, "mean latency {mean:?}, ")?;
        }
        write!(f, "errors {errors}, reconnections {reconnections}")
    }
}

impl From<PathInfo> for PathReport {
    fn from(PathInfo { address, source, is_encrypted, state, error, .. }: PathInfo) -> Self {
        Self {
            address: address.to_string(),
            state: state.to_string(),
            error,
            source,
            encrypted: is_encrypted,
            counters: None,
        }
    }
}

impl fmt::Display for PathReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.address, self.state)?;
        self.source.iter().try_for_each(|source| write!(f, ", from {source}"))?;
        f.write_str(if self.encrypted { ", with TLS" } else { "" })?;
        self.error.iter().try_for_each(|error| write!(f, " ({error})"))
    }
}

/// The state of a mount or device that has lost its claim, so that its I/O fails.
pub const CLAIM_LOST: &str = "claim-lost";

/// Sums up the state of a mount or device in one word, from the paths of each of its subsystems.
pub fn state_of<'a>(subsystems: impl Iterator<Item = &'a [PathInfo]> + Clone) -> &'static str {
    // An active/standby pair is healthy with one inaccessible path.
    let is_connected = |path: &PathInfo| matches!(path.state, Live | Standby | Inaccessible);
    if !subsystems.clone().all(has_usable_path) {
        "connecting"
    } else if subsystems.flatten().all(is_connected) {
        "live"
    } else {
        "degraded"
    }
}
