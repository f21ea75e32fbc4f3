//! All that is known of a volume or a snapshot, as its pool stores it.
//! `docs/internals/formats.md` describes each field.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use farblock_backend::drive::is_block_size;
use farblock_nvme::Nqn;
use farblock_target_api::volume::{Name, Permission};
use farblock_target_core::export::{Limits, NamespaceExport};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::{GROUP_PREFIX, VOLUME_PREFIX};

const VERSION: u64 = 1;

/// The last second that RFC 3339 can write.
const MAX_SECONDS: u64 = 253_402_300_799;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u64,
    pub name: Name,
    /// The ID in its NQN.
    pub id: Uuid,
    /// The namespace's UUID, which also names the image in its pool.
    pub uuid: Uuid,
    /// How often its contents have been replaced. Of two images with one ID, the higher counts.
    pub generation: u32,
    /// The UUID of the image that this one has replaced.
    pub replaced: Option<Uuid>,
    /// The image counts only if the one with this UUID exists too.
    pub awaits: Option<Uuid>,
    /// Snapshots of one instant have the same time.
    pub created: SystemTime,
    /// For a snapshot, what backups know its contents by. For a volume, that of its origin.
    pub contents: Option<Uuid>,
    pub origin: Option<Name>,
    pub size_bytes: u64,
    pub block_size: u32,
    pub shared: bool,
    /// By NQN or `@GROUP`.
    pub hosts: BTreeMap<String, Permission>,
    pub max_iops: Option<NonZeroU64>,
    pub max_bandwidth: Option<NonZeroU64>,
    pub labels: BTreeMap<String, String>,
}

impl Record {
    /// An image with new identifiers, which no host may use.
    pub fn new(name: Name, size_bytes: u64, block_size: u32) -> Self {
        Self {
            version: VERSION,
            name,
            id: Uuid::new_v4(),
            uuid: Uuid::new_v4(),
            generation: 0,
            replaced: None,
            awaits: None,
            created: SystemTime::now(),
            contents: None,
            origin: None,
            size_bytes,
            block_size,
            shared: false,
            hosts: BTreeMap::new(),
            max_iops: None,
            max_bandwidth: None,
            labels: BTreeMap::new(),
        }
    }

    /// A new image with the contents of `source`.
    pub fn copy_of(source: &Self, name: Name) -> Self {
        let (contents, origin) = (source.contents, Some(source.name.clone()));
        Self { contents, origin, ..Self::new(name, source.size_bytes, source.block_size) }
    }

    /// This volume, with its name, NQN and settings, and with the contents of `image`.
    pub fn replaced_by(&self, image: Self) -> Self {
        let Self { uuid, contents, origin, size_bytes, block_size, .. } = image;
        let (generation, replaced) = (self.generation + 1, Some(self.uuid));
        Self {
            uuid,
            contents,
            origin,
            size_bytes,
            block_size,
            generation,
            replaced,
            ..self.clone()
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("every key is text")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }

        let Versioned { version } = serde_json::from_slice(bytes)?;
        ensure!(version == VERSION, "it has format version {version}. Upgrade farblockd");
        let record: Self = serde_json::from_slice(bytes)?;
        record.check().map(|()| record)
    }

    /// Refuses a stored record that could not be served.
    pub fn check(&self) -> Result<()> {
        let Self { size_bytes, block_size, .. } = *self;
        let has_size =
            is_block_size(block_size) && (block_size.into()..1 << 63).contains(&size_bytes);
        let seconds = self.created.duration_since(SystemTime::UNIX_EPOCH)?.as_secs();
        ensure!(
            has_size && seconds <= MAX_SECONDS && self.generation < u32::MAX,
            "a number is out of range"
        );
        Ok(())
    }

    pub fn nqn(&self) -> Nqn {
        let nqn = format!("{VOLUME_PREFIX}{}:{}", self.id.simple(), self.name);
        nqn.parse().expect("a name is short and printable")
    }

    pub fn nsid(&self) -> u32 {
        self.generation % NamespaceExport::MAX_ID + 1
    }

    pub fn is_snapshot(&self) -> bool {
        self.name.snapshot().is_some()
    }

    pub fn limits(&self) -> Limits {
        Limits { iops: self.max_iops, bytes_per_second: self.max_bandwidth }
    }

    pub fn has_groups(&self) -> bool {
        self.hosts.keys().any(|host| host.starts_with(GROUP_PREFIX))
    }

    pub fn writers(&self) -> impl Iterator<Item = &String> {
        self.hosts.iter().filter(|(_, it)| !it.read_only).map(|(host, _)| host)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STORED: &str = r#"{"version":1,"name":"db","id":"00000000-0000-0000-0000-000000000001",
        "uuid":"00000000-0000-0000-0000-000000000002","generation":65537,"replaced":null,
        "awaits":null,"created":{"secs_since_epoch":1,"nanos_since_epoch":2},"contents":null,
        "origin":"db@monday","size_bytes":8192,"block_size":4096,"shared":false,
        "hosts":{"a":{"read_only":true}},"max_iops":5,"max_bandwidth":null,"labels":{"k":"v"}}"#;

    #[test]
    fn version_one_is_read_whole_and_a_newer_one_is_refused() {
        let record = Record::decode(STORED.as_bytes()).unwrap();
        assert_eq!(record.encode(), STORED.replace(char::is_whitespace, "").as_bytes());
        let nqn = "nqn.2026-12.org.farblock.volume:00000000000000000000000000000001:db";
        assert_eq!((record.nqn().as_str(), record.nsid()), (nqn, 2));
        let refusal = Record::decode(br#"{"version":2}"#).unwrap_err();
        assert!(refusal.to_string().contains("Upgrade"));
    }

    proptest! {
        #[test]
        fn a_damaged_record_is_refused_or_can_still_be_served(at in 0..STORED.len(), damage in "[0-9@\"}]{0,12}") {
            let mut text = STORED.to_owned();
            text.replace_range(at..=at, &damage);
            if let Ok(record) = Record::decode(text.as_bytes()) {
                prop_assert!(record.size_bytes >= record.block_size.into() && record.block_size >= 512);
                prop_assert!(record.nqn().as_str().ends_with(&record.name.to_string()));
            }
        }
    }
}
