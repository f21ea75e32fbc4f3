//! Volumes, their snapshots, and the pools that hold them.

mod name;

use std::collections::BTreeMap;

use farblock_nvme::Nqn;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use uuid::Uuid;

pub use self::name::{Name, NameError, check_word};
use crate::cluster::Cluster;
use crate::status::Caps;

/// A change of volumes or snapshots.
#[derive(Debug, PartialEq)]
pub enum VolumeAction {
    /// Creates a volume, unless it exists just so.
    Create(Name, Box<NewVolume>),
    Update(Name, Update),
    /// Lets a host use a volume, or read a snapshot. Give its NQN, its short name or `@GROUP`.
    Allow(Name, Nqn, Permission),
    Revoke(Name, Nqn),
    /// Takes these snapshots at one instant.
    Snapshot(Vec<Name>),
    Rollback(Name, Rollback),
    /// Deletes a volume or a snapshot.
    Delete(Name),
    /// Moves this gateway's groups to other gateways, in every pool in Ceph.
    Drain,
    Undrain,
    /// Takes a gateway that is down out of a pool.
    ForgetGateway(String, u16),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Permission {
    pub read_only: bool,
}

/// A size here is a number of bytes, or text such as `"1T"`.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewVolume {
    /// Needed unless it is a clone or is adopted.
    pub size: Option<Value>,
    /// Needed if there are several.
    pub pool: Option<String>,
    /// The snapshot that it is a clone of.
    pub from: Option<Name>,
    /// The RBD image that becomes the volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adopt: Option<String>,
    pub block_size: Option<Value>,
    /// Several hosts may write to it.
    pub shared: bool,
    /// By NQN, short name or `@GROUP`.
    pub hosts: BTreeMap<String, Permission>,
    pub max_iops: Option<Value>,
    pub max_bandwidth: Option<Value>,
    pub labels: BTreeMap<String, String>,
}

/// What is left out stays as it is, and a null removes a cap or a label.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Update {
    /// It can only grow.
    pub size: Option<Value>,
    #[serde(deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
    pub max_iops: Option<Value>,
    #[serde(deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
    pub max_bandwidth: Option<Value>,
    pub labels: BTreeMap<String, Option<String>>,
}

fn even_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(from).map(Some)
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The part of the snapshot's name after the `@`.
    pub snapshot: String,
    /// The UUID that the volume had. With it, a repeated call never rolls back a second time.
    pub uuid: Option<Uuid>,
}

/// The options of an import, which travel in the query string.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Import {
    /// The pool for a new volume, if there are several.
    pub pool: Option<String>,
    /// Let a new volume have several writers.
    pub shared: bool,
    /// Replace what the volume holds, even if that is not the stream's base.
    pub overwrite: bool,
    /// Go on even if hosts are using the volume.
    pub force: bool,
    /// Take a stream that has no checksum, as `rbd export-diff` writes it.
    pub no_checksum: bool,
}

/// The status of a volume or a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub name: Name,
    pub pool: String,
    pub nqn: String,
    pub nsid: u32,
    pub uuid: Uuid,
    /// The logical volume, file or RBD image that holds its bytes.
    pub path: String,
    pub size_bytes: u64,
    /// What is allocated, including what it shares with snapshots and clones. `None` while it is
    /// not served.
    pub used_bytes: Option<u64>,
    pub block_size: u32,
    pub shared: bool,
    /// By NQN or `@GROUP`.
    pub hosts: BTreeMap<String, Permission>,
    pub connected_hosts: Vec<String>,
    /// The short names of those of `hosts` that have one.
    #[serde(default)]
    pub host_names: BTreeMap<String, String>,
    #[serde(flatten)]
    pub caps: Caps,
    pub labels: BTreeMap<String, String>,
    /// The snapshot that it was cloned or restored from, as that was named then.
    pub origin: Option<Name>,
    /// In the form of RFC 3339.
    pub created: String,
    /// In a pool in Ceph, its group and the gateway that serves that.
    pub group: Option<u32>,
    pub gateway: Option<u16>,
    /// Why hosts cannot use it, if they cannot.
    pub offline: Option<String>,
}

/// The status of a pool. An offline pool has only its name and its place.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    pub lvm: Option<String>,
    pub directory: Option<String>,
    pub rbd: Option<String>,
    pub offline: Option<String>,
    pub takes_snapshots: bool,
    pub size_bytes: u64,
    pub used_bytes: u64,
    /// The part that is used of a thin pool's metadata, or of a file system's inodes.
    pub metadata_used_ratio: f64,
    pub volumes: usize,
    pub snapshots: usize,
    /// The sum of its volumes' sizes.
    pub provisioned_bytes: u64,
    /// Its gateways, if it is in Ceph.
    pub cluster: Option<Cluster>,
    /// A sentence for each thing that needs the operator.
    pub warnings: Vec<String>,
}
