//! What each state file holds.

use std::collections::{BTreeMap, BTreeSet};

use farblock_backend::drive;
use farblock_nvme::Nqn;
use farblock_target_core::export::NamespaceExport;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use uuid::Uuid;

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

/// The namespace IDs that a subsystem has ever had. A host may still hold I/O for any of them.
/// They are stored as ranges, each its first ID and its last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Vec<[u32; 2]>", try_from = "Vec<[u32; 2]>")]
pub struct UsedIds(BTreeSet<u32>);

impl UsedIds {
    /// True if any of `ids` is new.
    pub fn add(&mut self, ids: impl IntoIterator<Item = u32>) -> bool {
        let count = self.0.len();
        self.0.extend(ids.into_iter().filter(|id| (1..=NamespaceExport::MAX_ID).contains(id)));
        self.0.len() > count
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0.contains(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// The NSID after the highest that was used, or else the lowest that never was.
    pub fn unused(&self) -> Option<u32> {
        let above = self.0.last().unwrap_or(&0) + 1;
        (above..=NamespaceExport::MAX_ID).chain(1..above).find(|id| !self.0.contains(id))
    }
}

impl From<UsedIds> for Vec<[u32; 2]> {
    fn from(ids: UsedIds) -> Self {
        let ids = Vec::from_iter(ids.0);
        ids.chunk_by(|a, b| a + 1 == *b).map(|run| [run[0], run[run.len() - 1]]).collect()
    }
}

impl TryFrom<Vec<[u32; 2]>> for UsedIds {
    type Error = &'static str;

    fn try_from(ranges: Vec<[u32; 2]>) -> Result<Self, Self::Error> {
        let mut ids = BTreeSet::new();
        for [first, last] in ranges {
            let previous = ids.last().copied().unwrap_or(0);
            if first <= previous || last < first || last > NamespaceExport::MAX_ID {
                return Err("bad range of namespace IDs");
            }
            ids.extend(first..=last);
        }
        Ok(Self(ids))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_id_is_chosen_twice_through_any_saves(
            named in proptest::collection::vec(prop_oneof![1..40_u32, 65_530..=65_536_u32], 0..20),
        ) {
            let (mut used, mut all) = (UsedIds::default(), BTreeSet::new());
            for id in named {
                prop_assert_eq!(used.add([id]), all.insert(id));
                used = serde_json::from_str(&serde_json::to_string(&used)?)?;
                let chosen = used.unused().unwrap();
                prop_assert!((1..=65_536).contains(&chosen) && all.insert(chosen));
                used.add([chosen]);
            }
        }
    }

    #[test]
    fn none_is_left_once_all_were_used_and_ranges_are_checked() {
        let read = serde_json::from_str::<UsedIds>;
        assert_eq!(read("[[1, 65536]]").unwrap().unused(), None);
        for damaged in ["[[0, 1]]", "[[2, 1]]", "[[1, 65537]]", "[[1, 5], [5, 6]]"] {
            assert!(read(damaged).is_err(), "{damaged}");
        }
    }
}
