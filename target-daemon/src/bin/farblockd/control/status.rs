//! What `GET /v1/status` answers. `docs/reference/control-api.md` describes each field.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU64;

use anyhow::Context;
use farblock_target_core::export::Limits;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::drive::health;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// The configuration file, if there is one.
    pub config: Option<String>,
    /// Why the last reload was refused, if it was.
    pub reload_error: Option<String>,
    /// Where metrics are served, if they are.
    pub metrics_address: Option<SocketAddr>,
    /// The longest time in each bucket of a [`Latency`] but the last.
    pub latency_bounds_us: Vec<u64>,
    pub listeners: Vec<Listener>,
    #[serde(default)]
    pub referrals: Vec<Referral>,
    pub drives: Vec<Drive>,
    pub subsystems: Vec<Subsystem>,
}

/// An NVMe drive that namespaces lie on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Drive {
    /// The kernel's name for its controller, or for its subsystem if it can have several.
    pub name: String,
    pub model: String,
    pub serial: String,
    /// Why its health is missing or out of date.
    pub error: Option<String>,
    pub health: Option<Health>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Health {
    pub critical_warnings: Vec<String>,
    pub celsius: Option<i32>,
    pub spare_percent: u8,
    pub used_percent: u8,
    pub power_on_hours: u64,
    pub media_errors: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listener {
    /// Where it is bound.
    pub address: String,
    pub configured: String,
    /// The state of each group that has namespaces.
    pub ana: BTreeMap<u32, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Referral {
    pub configured: String,
    /// What hosts are told. Empty while its name cannot be found.
    pub addresses: Vec<String>,
}

/// Of one target in a replicated pair.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Active,
    Standby,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Subsystem {
    pub nqn: String,
    pub serial: String,
    /// `None` unless it is promotable.
    pub role: Option<Role>,
    pub allow_any_host: bool,
    /// Those that are allowed.
    pub hosts: Vec<String>,
    pub each_host_limits: Caps,
    /// For the hosts that have limits of their own.
    pub host_limits: BTreeMap<String, Caps>,
    /// For the hosts that have keys, or may not use all of it.
    pub grants: BTreeMap<String, Grant>,
    /// What the file allows and a pair's last active target did not, in sentences.
    #[serde(default)]
    pub withheld: Vec<String>,
    pub namespaces: Vec<Namespace>,
    pub connected_hosts: Vec<Host>,
    pub controllers: Vec<Controller>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Grant {
    pub key_file: Option<String>,
    pub controller_key_file: Option<String>,
    /// Why those are of no use, if they aren't. The host cannot connect meanwhile.
    pub key_error: Option<String>,
    /// `None` for all.
    pub namespaces: Option<BTreeSet<u32>>,
    pub read_only: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Namespace {
    pub id: u32,
    /// The drive or file, or `memory`.
    pub path: String,
    /// Why it is not served, if it isn't. It then has no identifiers and no size.
    pub offline: Option<String>,
    pub uuid: Option<Uuid>,
    pub nguid: Option<String>,
    pub size_bytes: u64,
    pub block_size: u32,
    pub read_only: bool,
    pub write_cache: String,
    pub ana_group: u32,
    /// False while it is offline, or its drive is left to another target.
    pub active: bool,
    /// The names of those that it lies on.
    pub drives: Vec<String>,
    #[serde(flatten)]
    pub caps: Caps,
    /// `None` unless it is active.
    pub reservations: Option<Reservations>,
    #[serde(flatten)]
    pub counters: Counters,
}

/// A host that is connected, with what it has done since it last had no controller.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Host {
    pub nqn: String,
    #[serde(flatten)]
    pub caps: Caps,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Caps {
    pub max_iops: Option<NonZeroU64>,
    /// Bytes in a second.
    pub max_bandwidth: Option<NonZeroU64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counters {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub media_errors: u64,
    pub read_latency: Latency,
    pub write_latency: Latency,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Latency {
    /// How many commands each bucket has. Empty buckets at the end are left out.
    pub counts: Vec<u64>,
    pub total_us: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Reservations {
    /// `None` while nobody holds one.
    #[serde(rename = "type")]
    pub kind: Option<u8>,
    pub generation: u32,
    pub persistent: bool,
    pub registrants: Vec<Registrant>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Registrant {
    pub host_id: Uuid,
    /// Known only while it is connected.
    pub host_nqn: Option<String>,
    /// In hexadecimal, since many readers of JSON round large numbers.
    pub key: String,
    pub holder: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Controller {
    pub id: u16,
    pub host_nqn: String,
    pub host_id: Uuid,
    /// Whether it has proved a key.
    pub authenticated: bool,
    pub transport: String,
    pub peer: String,
    pub listener: String,
    pub io_queues: usize,
    pub queues: Vec<Queue>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Queue {
    /// 0 for the admin queue.
    pub id: u16,
    pub core: usize,
}

impl Status {
    /// Reads a daemon's answer.
    pub fn parse(json: &[u8]) -> anyhow::Result<Self> {
        serde_json::from_slice(json).context("the answer is not a status")
    }
}

impl From<farblock_nvme::log::Health> for Health {
    fn from(it: farblock_nvme::log::Health) -> Self {
        let narrow = |count: u128| count.try_into().unwrap_or(u64::MAX);
        Self {
            critical_warnings: health::warnings(it.warnings).into_iter().map(Into::into).collect(),
            celsius: (it.kelvin != 0).then(|| i32::from(it.kelvin.get()) - 273),
            spare_percent: it.spare_percent,
            used_percent: it.used_percent,
            power_on_hours: narrow(it.power_on_hours.get()),
            media_errors: narrow(it.media_errors.get()),
        }
    }
}

impl From<Limits> for Caps {
    fn from(limits: Limits) -> Self {
        Self { max_iops: limits.iops, max_bandwidth: limits.bytes_per_second }
    }
}

impl From<farblock_target_core::Counters> for Counters {
    fn from(it: farblock_target_core::Counters) -> Self {
        Self {
            reads: it.reads,
            writes: it.writes,
            bytes_read: it.bytes_read,
            bytes_written: it.bytes_written,
            media_errors: it.media_errors,
            read_latency: it.read_latency.into(),
            write_latency: it.write_latency.into(),
        }
    }
}

impl From<farblock_target_core::Latency> for Latency {
    fn from(it: farblock_target_core::Latency) -> Self {
        let used = it.counts().iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        Self { counts: it.counts()[..used].into(), total_us: it.total().as_micros() as u64 }
    }
}
