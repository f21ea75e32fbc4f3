//! What `GET /v1/status` answers. `docs/reference/control-api.md` describes each field.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::volume::{Name, Pool};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub config: Option<String>,
    /// Why the last reload was refused, if it was.
    pub reload_error: Option<String>,
    pub metrics_address: Option<SocketAddr>,
    /// The upper bound of each bucket of a [`Latency`] but the last.
    pub latency_bounds_us: Vec<u64>,
    pub listeners: Vec<Listener>,
    #[serde(default)]
    pub referrals: Vec<Referral>,
    pub drives: Vec<Drive>,
    #[serde(default)]
    pub pools: Vec<Pool>,
    /// Whether every host that has no key is refused.
    #[serde(default)]
    pub require_keys: bool,
    #[serde(default)]
    pub hosts: Vec<DefinedHost>,
    /// Those of the configuration, and then those of volumes and exported snapshots.
    pub subsystems: Vec<Subsystem>,
    #[serde(default)]
    pub incidents: Incidents,
}

impl Status {
    /// The short names of the hosts that have one, by NQN.
    pub fn host_names(&self) -> BTreeMap<&str, &str> {
        self.hosts.iter().filter_map(|it| Some((&*it.nqn, it.name.as_deref()?))).collect()
    }
}

/// A host that has a `[[host]]` table, or that is locked out because it has lost that.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DefinedHost {
    pub nqn: String,
    pub name: Option<String>,
    pub groups: Vec<String>,
    pub key_file: Option<String>,
    pub controller_key_file: Option<String>,
    pub tls_key_file: Option<String>,
    /// The pool in Ceph whose own definition this is. Its keys are not in files, and show as `Ceph`.
    pub pool: Option<String>,
    /// Why the host is locked out, if it is.
    pub key_error: Option<String>,
    /// Whether one of its key files holds an old key too.
    pub rotating: bool,
    /// How many controllers it has, in all subsystems.
    pub controllers: usize,
    /// How many of those have proved a key that is old or removed.
    pub old_key_controllers: usize,
}

/// How often hosts have not got in, or not stayed, since the daemon started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Incidents {
    pub refusals: u64,
    pub failed_authentications: u64,
    pub expired_keep_alives: u64,
    pub empty_discoveries: u64,
}

/// An NVMe drive that namespaces lie on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Drive {
    /// The kernel's name for its controller, or for its subsystem if it can have several.
    pub name: String,
    pub model: String,
    pub serial: String,
    /// Why its health is missing or out of date.
    pub error: Option<String>,
    pub health: Option<Health>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub critical_warnings: Vec<String>,
    pub celsius: Option<i32>,
    pub spare_percent: u8,
    pub used_percent: u8,
    pub power_on_hours: u64,
    pub media_errors: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listener {
    /// Where it is bound.
    pub address: String,
    pub configured: String,
    /// The state of each group that has namespaces.
    pub ana: BTreeMap<u32, String>,
    /// Why no host can connect there now, if none can.
    pub offline: Option<String>,
    #[serde(default)]
    pub discovery_only: bool,
    /// Whether hosts must use TLS there.
    #[serde(default)]
    pub tls: bool,
    pub tos: Option<u8>,
    pub ack_timeout: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Referral {
    pub configured: String,
    /// What hosts are told. Empty while its name cannot be found.
    pub addresses: Vec<String>,
}

/// Whether a target has the drives that it shares with another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Active,
    Standby,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Subsystem {
    pub nqn: String,
    pub serial: String,
    /// The volume or snapshot that it serves, if it is one's.
    pub volume: Option<Name>,
    /// `None` unless it is promotable.
    pub role: Option<Role>,
    pub allow_any_host: bool,
    /// This has the hosts of `groups` too.
    pub hosts: Vec<String>,
    #[serde(default)]
    pub groups: Vec<String>,
    /// The only listeners that serve it. `None` for all.
    pub listeners: Option<Vec<String>>,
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    pub key_file: Option<String>,
    pub controller_key_file: Option<String>,
    pub tls_key_file: Option<String>,
    /// The keys of the host's definition do not count here.
    #[serde(default)]
    pub allow_no_key: bool,
    /// Why the host is locked out, if it is.
    pub key_error: Option<String>,
    /// `None` for all.
    pub namespaces: Option<BTreeSet<u32>>,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Namespace {
    pub id: u32,
    /// The drive or file, or `memory`.
    pub path: String,
    /// Why it is not served, if it isn't. It then has no identifiers and no size.
    pub offline: Option<String>,
    pub uuid: Option<Uuid>,
    pub nguid: Option<String>,
    pub size_bytes: u64,
    /// What is allocated, if it is a volume.
    pub used_bytes: Option<u64>,
    pub block_size: u32,
    pub read_only: bool,
    pub write_cache: String,
    pub ana_group: u32,
    /// For a volume in Ceph, the gateway that serves it.
    pub gateway: Option<u16>,
    /// False while it is offline, or its drive is left to another target.
    pub active: bool,
    /// The names of the NVMe drives that it lies on.
    pub drives: Vec<String>,
    #[serde(flatten)]
    pub caps: Caps,
    /// The most commands under way while several hosts compete. 0 from an older daemon.
    #[serde(default)]
    pub max_depth: u16,
    /// `None` unless it is active.
    pub reservations: Option<Reservations>,
    #[serde(flatten)]
    pub counters: Counters,
}

/// A host that is connected, with what it has done since it last had no controller.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Host {
    pub nqn: String,
    #[serde(flatten)]
    pub caps: Caps,
    #[serde(flatten)]
    pub counters: Counters,
    /// The same for each namespace that it has read or written.
    #[serde(default)]
    pub namespaces: Vec<HostNamespace>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostNamespace {
    pub id: u32,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Caps {
    pub max_iops: Option<NonZeroU64>,
    /// Bytes in a second.
    pub max_bandwidth: Option<NonZeroU64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub media_errors: u64,
    pub read_latency: Latency,
    pub write_latency: Latency,
    /// How long reads and writes have waited for a cap, for `max_depth` or for memory.
    #[serde(default)]
    pub wait_us: u64,
    /// How long they have been at the drive.
    #[serde(default)]
    pub drive_us: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// How many commands each bucket has. Empty buckets at the end are left out.
    pub counts: Vec<u64>,
    pub total_us: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservations {
    /// RTYPE, or `None` while nobody holds a reservation.
    #[serde(rename = "type")]
    pub kind: Option<u8>,
    pub generation: u32,
    pub persistent: bool,
    pub registrants: Vec<Registrant>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registrant {
    pub host_id: Uuid,
    /// Known only while it is connected.
    pub host_nqn: Option<String>,
    /// In hexadecimal, since many readers of JSON round large numbers.
    pub key: String,
    pub holder: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Controller {
    pub id: u16,
    pub host_nqn: String,
    pub host_id: Uuid,
    /// Whether it has proved a key.
    pub authenticated: bool,
    /// Whether it has TLS.
    #[serde(default)]
    pub encrypted: bool,
    /// `None` unless it has proved a key.
    pub key: Option<KeyAge>,
    pub transport: String,
    pub peer: String,
    pub listener: String,
    pub io_queues: usize,
    pub queues: Vec<Queue>,
}

impl Controller {
    /// Whether the key that it has proved has been replaced since.
    pub fn has_old_key(&self) -> bool {
        matches!(self.key, Some(KeyAge::Old | KeyAge::Removed))
    }
}

/// Where the key that a controller has proved stands in a rotation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyAge {
    Current,
    /// It is still accepted.
    Old,
    /// It is no longer accepted.
    Removed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Queue {
    /// 0 for the admin queue.
    pub id: u16,
    pub core: usize,
}
