//! Whom the active target of a pair admits, and where that is kept for the other target.
//!
//! Each namespace's reservation store has a copy after its label, so any one store is enough. A
//! copy has two slots and a save replaces the older, so a torn write leaves the previous record.
//! The slots alternate page by page, so a record needs no more room than twice its length.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use farblock_nvme::{KeyKind, KeySet, Nqn};
use farblock_target_core::export::{Grant, HostKeys, Keys, ReservationStore};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::config::Namespace;

const PAGE_BYTES: usize = 4096;
/// The pair's label takes one page.
const LABEL_OFFSET: u64 = ReservationStore::BYTES as u64;
const FIRST_OFFSET: u64 = LABEL_OFFSET + PAGE_BYTES as u64;
const MAGIC: [u8; 8] = *b"FBADMIT1";
/// Far more than the largest configuration comes to.
const MAX_JSON_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdmissionRecord {
    pub nqn: String,
    /// The rights of each host, by NQN. `None` if any host is let in.
    pub hosts: Option<BTreeMap<String, Rights>>,
    /// The UUID of each NSID.
    pub namespaces: BTreeMap<u32, Uuid>,
}

/// What one host must prove, and may then use. By default it proves nothing and may use everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rights {
    /// The first of the keys that it may prove. Version 0.1.0 reads only this one.
    pub key_digest: Option<String>,
    /// The others: the old key during a rotation, and its TLS keys if it has both kinds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_key_digests: Vec<String>,
    /// `None` for all namespaces.
    pub namespaces: Option<BTreeSet<u32>>,
    pub read_only: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    /// The CRC-32C of the rest of the header, and of the JSON that follows.
    checksum: U32,
    json_bytes: U32,
    generation: U64,
}

/// A slot whose checksum is right.
struct Slot {
    generation: u64,
    json: Vec<u8>,
}

impl Rights {
    pub fn of(host: &Nqn, grant: &Grant) -> Self {
        let dhchap = grant.keys.dhchap.iter().flat_map(|keys| keys.host.iter());
        let tls = grant.keys.tls.iter().flat_map(|keys| keys.iter());
        let mut digests = dhchap.map(|it| digest(host, it)).chain(tls.map(|it| digest(host, it)));
        Self {
            key_digest: digests.next(),
            more_key_digests: digests.collect(),
            namespaces: grant.namespaces.clone(),
            read_only: grant.read_only,
        }
    }

    /// What both this and `grant` allow. If this demands a key, only the keys that it vouches for
    /// are left, and that may be none.
    pub fn narrow(&self, host: &Nqn, grant: &Grant) -> Grant {
        let mut both = grant.clone();
        if self.key_digest.is_some() {
            let dhchap = grant.keys.dhchap.as_ref().and_then(|keys| {
                Some(Keys { host: self.vouched(host, &keys.host)?, ..keys.clone() })
            });
            let tls = grant.keys.tls.as_ref().and_then(|keys| self.vouched(host, keys));
            both.keys = HostKeys { dhchap, tls };
        }
        both.namespaces = match (&grant.namespaces, &self.namespaces) {
            (Some(own), Some(limit)) => Some(own & limit),
            (own, limit) => own.clone().or_else(|| limit.clone()),
        };
        both.read_only |= self.read_only;
        both
    }

    /// A key that replaces a recorded one counts, since this target may be the first of the two to
    /// rotate. An old key that is not recorded does not, since the other target has retired it.
    fn vouched<K: KeyKind>(&self, host: &Nqn, keys: &KeySet<K>) -> Option<KeySet<K>> {
        let is_recorded = |key: &K| {
            let digest = digest(host, key);
            self.key_digest.iter().chain(&self.more_key_digests).any(|it| *it == digest)
        };
        if keys.old.as_ref().is_some_and(is_recorded) {
            return Some(keys.clone());
        }
        is_recorded(&keys.current).then(|| keys.current.clone().into())
    }

    pub fn forget_keys(&mut self) {
        (self.key_digest, self.more_key_digests) = Default::default();
    }
}

/// The host's NQN is hashed too, so that the record does not show which hosts share a key.
fn digest(host: &Nqn, key: &impl KeyKind) -> String {
    let hash = Sha256::new().chain_update(MAGIC).chain_update(host.as_str()).chain_update([0]);
    hash.chain_update(key.text()).finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl AdmissionRecord {
    /// The newest record of a subsystem in any of these reservation stores, which must be locked.
    pub fn newest(nqn: &Nqn, stores: &[&Path], warnings: &mut Vec<String>) -> Option<Self> {
        let mut found = Vec::new();
        for path in stores {
            match File::open(path).and_then(|file| read_slots(&file)) {
                Ok(slots) => found.extend(slots.into_iter().flatten()),
                Err(error) => {
                    let path = path.display();
                    warnings.push(format!("cannot read the admission record in {path}: {error}"));
                }
            }
        }
        found.sort_by_key(|slot| slot.generation);
        let mut records = found.iter().rev().map(|slot| serde_json::from_slice::<Self>(&slot.json));
        records.find_map(|record| record.ok().filter(|it| it.nqn == nqn.as_str()))
    }

    /// Whether the record has a namespace with this NSID or this UUID.
    pub fn mentions(&self, namespace: &Namespace) -> bool {
        self.namespaces.contains_key(&namespace.id)
            || self.namespaces.values().any(|&uuid| Some(uuid) == namespace.uuid)
    }

    /// Makes this the newest record in each of these stores, durably. After a failure, the other
    /// stores are still written.
    pub fn save(&self, stores: &[&Path]) -> Result<()> {
        let json = serde_json::to_vec(self)?;
        let opened = Vec::from_iter(stores.iter().map(|path| self.open(path)));
        let slots = opened.iter().flatten().flat_map(|(_, slots)| slots.iter().flatten());
        let generation = slots.map(|slot| slot.generation.saturating_add(1)).max().unwrap_or(1);
        let bytes = encode(generation, &json);
        let mut outcome = Ok(());
        for (path, opened) in stores.iter().zip(opened) {
            let saved = opened.and_then(|(file, slots)| {
                let [first, second] = slots.map(|slot| slot.map(|it| it.generation));
                Ok(write_slot(&file, usize::from(second < first), &bytes)?)
            });
            outcome = outcome.and(saved.with_context(|| path.display().to_string()));
        }
        outcome
    }

    fn open(&self, path: &Path) -> Result<(File, [Option<Slot>; 2])> {
        let file = File::options().read(true).write(true).open(path)?;
        let slots = read_slots(&file)?;
        // Since the store was locked, its path may have come to lead to somebody's data.
        let mut label = [0; PAGE_BYTES];
        let length = file.read_at(&mut label, LABEL_OFFSET)?;
        let label = label[..length].split(|&byte| byte == 0).next().unwrap_or_default();
        let label: Value = serde_json::from_slice(label).unwrap_or_default();
        ensure!(label["nqn"] == self.nqn, "it no longer has the label of {}", self.nqn);
        Ok((file, slots))
    }
}

fn offset(slot: usize, page: usize) -> u64 {
    FIRST_OFFSET + ((2 * page + slot) * PAGE_BYTES) as u64
}

fn checksum(header: &Header, json: &[u8]) -> u32 {
    let rest = [header.json_bytes.as_bytes(), header.generation.as_bytes(), json];
    rest.into_iter().fold(0, crc32c::crc32c_append)
}

fn encode(generation: u64, json: &[u8]) -> Vec<u8> {
    let (json_bytes, generation) = ((json.len() as u32).into(), generation.into());
    let mut header = Header { magic: MAGIC, checksum: 0.into(), json_bytes, generation };
    header.checksum = checksum(&header, json).into();
    let mut bytes = [header.as_bytes(), json].concat();
    bytes.resize(bytes.len().next_multiple_of(PAGE_BYTES), 0);
    bytes
}

fn write_slot(file: &File, slot: usize, bytes: &[u8]) -> io::Result<()> {
    for (page, bytes) in bytes.chunks(PAGE_BYTES).enumerate() {
        file.write_all_at(bytes, offset(slot, page))?;
    }
    file.sync_data()
}

fn read_slots(file: &File) -> io::Result<[Option<Slot>; 2]> {
    // Drop the cached pages, since the other machine may have written the slots.
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    let [first, second] = [0, 1].map(|slot| match read_slot(file, slot) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        read => read,
    });
    Ok([first?, second?])
}

fn read_slot(file: &File, slot: usize) -> io::Result<Option<Slot>> {
    let mut page = [0; PAGE_BYTES];
    file.read_exact_at(&mut page, offset(slot, 0))?;
    let (header, rest) = Header::read_from_prefix(&page).expect("a page is longer");
    let (mut json, json_bytes) = (rest.to_vec(), header.json_bytes.get() as usize);
    if header.magic != MAGIC || json_bytes > MAX_JSON_BYTES {
        return Ok(None);
    }
    for index in 1..(size_of::<Header>() + json_bytes).div_ceil(PAGE_BYTES) {
        file.read_exact_at(&mut page, offset(slot, index))?;
        json.extend(page);
    }
    json.truncate(json_bytes);
    let is_whole = header.checksum == checksum(&header, &json);
    Ok(is_whole.then(|| Slot { generation: header.generation.get(), json }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;
    use tempfile::NamedTempFile;

    use super::*;

    fn store(nqn: &str) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        let label = format!(r#"{{"nqn":"{nqn}","version":1}}"#);
        file.as_file().write_all_at(label.as_bytes(), LABEL_OFFSET).unwrap();
        file
    }

    fn record(hosts: usize) -> AdmissionRecord {
        let hosts = (0..hosts).map(|index| (format!("host{index}"), Rights::default()));
        AdmissionRecord {
            nqn: "pair".into(),
            hosts: Some(hosts.collect()),
            namespaces: BTreeMap::new(),
        }
    }

    fn newest(stores: &[&Path]) -> Option<AdmissionRecord> {
        AdmissionRecord::newest(&"pair".parse().unwrap(), stores, &mut Vec::new())
    }

    #[test]
    fn a_copy_that_missed_a_save_is_outranked_and_other_data_is_never_written() {
        let files = ["pair", "pair", "other"].map(store);
        let [first, second, other] = files.each_ref().map(NamedTempFile::path);
        record(3).save(&[first, second]).unwrap();
        record(2).save(&[second]).unwrap();
        assert_eq!(newest(&[first, second]), Some(record(2)));
        let before = fs::read(other).unwrap();
        assert!(record(1).save(&[other, first, second]).is_err());
        assert_eq!((newest(&[first]), fs::read(other).unwrap()), (Some(record(1)), before));
    }

    /// Every later release must read this.
    #[test]
    fn version_1_is_read() {
        let json = br#"{"nqn":"pair","hosts":{"a":{"key_digest":null,"namespaces":[2],"read_only":true}},"namespaces":{}}"#;
        let rest = [&(json.len() as u32).to_le_bytes()[..], &7u64.to_le_bytes(), json].concat();
        let checksum = crc32c::crc32c(&rest).to_le_bytes();
        let file = store("pair");
        file.as_file().set_len(76 << 10).unwrap();
        let slot = [&b"FBADMIT1"[..], &checksum, &rest].concat();
        file.as_file().write_all_at(&slot, 72 << 10).unwrap();
        let rights = Rights { namespaces: Some([2].into()), read_only: true, ..Rights::default() };
        assert_eq!(newest(&[file.path()]).unwrap().hosts, Some([("a".into(), rights)].into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn a_torn_save_leaves_the_old_record_or_the_new(
            sizes in proptest::collection::vec(0..200_usize, 2..5),
            landed: u64,
        ) {
            let (file, records) = (store("pair"), Vec::from_iter(sizes.into_iter().map(record)));
            let mut torn = Vec::new();
            for record in &records {
                torn = fs::read(&file).unwrap();
                record.save(&[file.path()]).unwrap();
                prop_assert_eq!(&newest(&[file.path()]).unwrap(), record);
            }
            let whole = fs::read(&file).unwrap();
            torn.resize(whole.len(), 0);
            for (index, (old, new)) in torn.chunks_mut(512).zip(whole.chunks(512)).enumerate() {
                if landed >> (index % 64) & 1 == 1 {
                    old.copy_from_slice(new);
                }
            }
            fs::write(&file, torn).unwrap();
            prop_assert!(records[records.len() - 2..].contains(&newest(&[file.path()]).unwrap()));
        }
    }
}
