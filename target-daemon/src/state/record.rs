//! What each state file holds.

use std::collections::BTreeMap;

use farblock_backend::drive;
use farblock_nvme::Nqn;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use uuid::Uuid;

use super::ids::UsedIds;
use crate::config;

/// `target.json`
#[derive(Serialize, Deserialize)]
pub struct TargetRecord {
    #[serde(with = "nqn")]
    pub default_nqn: Nqn,
}

/// `subsystems/*.json`
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SubsystemRecord {
    #[serde(with = "nqn")]
    pub nqn: Nqn,
    #[serde(deserialize_with = "serial")]
    pub serial: String,
    /// The UUID that each namespace ID last had.
    pub namespaces: BTreeMap<String, Uuid>,
    #[serde(default)]
    pub used_ids: UsedIds,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<GrantRecord>,
}

/// A host's grant of one NSID, and the UUID of the volume that the grant was made for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct GrantRecord {
    pub host: String,
    pub id: u32,
    pub volume: Uuid,
}

/// `drives/*.json`
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DriveRecord {
    /// Where it was last served from.
    pub path: String,
    pub fingerprint: String,
    #[serde(deserialize_with = "block_size")]
    pub block_size: u32,
    #[serde(deserialize_with = "identifier")]
    pub uuid: Uuid,
    /// Nil for none.
    pub nguid: Uuid,
    /// The drive has left the configuration, so another drive may have its path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retired: bool,
    /// The subsystem and NSID that the drive last had, once it has left them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left: Option<(String, u32)>,
    /// The path that its data was copied from, for as long as the configuration still names that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_path: Option<String>,
    /// How much of it was last served.
    #[serde(default)]
    pub size_bytes: u64,
}

mod nqn {
    use super::*;

    pub fn serialize<S: serde::Serializer>(nqn: &Nqn, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(nqn.as_str())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Nqn, D::Error> {
        config::subsystem_nqn(&String::deserialize(from)?).map_err(|_| Error::custom("bad NQN"))
    }
}

fn serial<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    config::serial(&String::deserialize(from)?).map_err(|_| Error::custom("bad serial number"))
}

fn block_size<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    let bytes = u32::deserialize(from)?;
    if drive::is_block_size(bytes) { Ok(bytes) } else { Err(Error::custom("bad block size")) }
}

fn identifier<'de, D: Deserializer<'de>>(from: D) -> Result<Uuid, D::Error> {
    let id = Uuid::deserialize(from)?;
    if id.is_nil() { Err(Error::custom("an identifier is zero")) } else { Ok(id) }
}
