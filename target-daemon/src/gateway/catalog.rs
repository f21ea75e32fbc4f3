//! The images and the hosts of a pool in Ceph. `docs/internals/formats.md` describes each field.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farblock_backend::rbd::{ImageName, Omap};
use farblock_nvme::Nqn;
use farblock_target_core::cluster::{GroupId, MAX_GROUPS};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::hosts::{Definition, SharedHost};
use super::versioned::{decode, encode};
use crate::pool::Record;

pub const PREFIX: &str = "catalog.";
const IMAGE: &str = "catalog.image.";
const HOST: &str = "catalog.host.";

#[derive(Clone, Default)]
pub struct Catalog {
    pub revision: u64,
    pub images: BTreeMap<Uuid, Arc<Entry>>,
    pub hosts: BTreeMap<Nqn, Arc<SharedHost>>,
    /// Why some keys cannot be read.
    pub damage: BTreeMap<String, String>,
}

/// A volume or a snapshot, and where its bytes are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub record: Record,
    pub stage: Stage,
    #[serde(flatten)]
    pub name: ImageName,
    /// Ceph's ID of the RBD image, once the entry has been live.
    pub image_id: Option<String>,
    /// How many clones lie between the RBD image and one that has all of its own blocks.
    pub depth: u32,
    pub group: GroupId,
    /// How often its reservations have been cleared.
    pub clearings: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The gateway with this instance is making it. It is deleted if that goes down.
    Draft(Uuid),
    Live,
    /// Its bytes are to be removed.
    Deleted,
    /// It has been cut to nothing, and stays for as long as it has snapshots or those have clones.
    Emptied,
}

impl Entry {
    pub fn key(uuid: Uuid) -> String {
        format!("{IMAGE}{uuid}")
    }

    /// Its key and its value.
    pub fn stored(&self) -> (String, Vec<u8>) {
        (Self::key(self.record.uuid), encode(self))
    }

    /// Whether it has a subsystem.
    pub fn is_served(&self) -> bool {
        self.stage == Stage::Live && !(self.record.is_snapshot() && self.record.hosts.is_empty())
    }

    pub fn reservations_object(&self) -> String {
        format!("farblock.reservations.{}.{}", self.record.uuid, self.clearings)
    }
}

impl SharedHost {
    /// Its key and its value.
    pub fn stored(&self, host: &Nqn) -> (String, Vec<u8>) {
        (format!("{HOST}{host}"), encode(self))
    }
}

impl Catalog {
    pub fn live(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.images.values().filter(|it| it.stage == Stage::Live)
    }

    pub fn entry(&self, record: &Record) -> Result<&Arc<Entry>> {
        self.images.get(&record.uuid).with_context(|| format!("{} has been deleted", record.name))
    }

    pub fn definition(&self, host: &Nqn) -> Option<&Definition> {
        self.hosts.get(host)?.definition.as_ref()
    }

    pub fn has_damaged_image(&self) -> bool {
        self.damage.keys().any(|key| key.starts_with(IMAGE))
    }

    pub fn is_damaged(&self, host: &Nqn) -> bool {
        self.damage.contains_key(&format!("{HOST}{host}"))
    }

    /// This catalog with some keys replaced. An empty value removes its key.
    pub fn with(mut self, values: Omap) -> Self {
        for (key, value) in values {
            self.damage.remove(&key);
            if let Err(error) = self.replace(&key, &value) {
                self.damage.insert(key, format!("{error:#}"));
            }
        }
        self
    }

    fn replace(&mut self, key: &str, value: &[u8]) -> Result<()> {
        if let Some(uuid) = key.strip_prefix(IMAGE) {
            let uuid = uuid.parse()?;
            self.images.remove(&uuid);
            if !value.is_empty() {
                let entry: Entry = decode(value)?;
                entry.record.check()?;
                ensure!(entry.record.uuid == uuid, "it describes another image");
                ensure!((1..=MAX_GROUPS).contains(&entry.group), "it is in no group");
                self.images.insert(uuid, entry.into());
            }
        } else if let Some(host) = key.strip_prefix(HOST) {
            let host: Nqn = host.parse()?;
            // A host whose keys cannot be read must not pass for one that has none.
            self.hosts.insert(host.clone(), SharedHost::unreadable().into());
            match value {
                [] => self.hosts.remove(&host),
                _ => self.hosts.insert(host, Arc::new(decode(value)?)),
            };
        }
        Ok(())
    }
}
