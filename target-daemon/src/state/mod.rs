//! The identifiers that hosts know, and the drives that they belong to.
//!
//! Identifiers belong to a drive, not to a path or a namespace ID. A drive that is renamed or
//! renumbered keeps its own, and a drive that is new never gets another's. Records outlive their
//! place in the configuration, so a drive that comes back is recognised.

mod drive_records;
mod drives;
mod folder;
mod grants;
mod keyed_hosts;
mod label;
mod record;
pub mod reservations;
pub mod session;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use farblock_nvme::Nqn;
use uuid::Uuid;

use drive_records::{DriveRecords, Key};
pub use drives::{DriveMatch, Identity, LoadRequest, nguid_of};
pub use folder::{FILES, Folder, INTENT_LOG, POOLS, SUBFOLDERS, read};
pub use record::UsedIds;
use record::{DriveRecord, SubsystemRecord, TargetRecord};

use crate::config::{Config, Subsystem};

/// The state folder's records, with the changes that serving a configuration makes to them.
#[derive(Clone, Default)]
pub struct State {
    pub dir: PathBuf,
    default_nqn: Option<Nqn>,
    subsystems: BTreeMap<Nqn, SubsystemRecord>,
    drives: DriveRecords,
    /// The hosts that had a key in their definition, as last read or saved.
    pub keyed_hosts: BTreeSet<Nqn>,
    damage: folder::Damage,
    /// The drive records that some namespace is using.
    taken: HashSet<PathBuf>,
    /// The UUIDs and NGUIDs that have been handed out.
    issued: HashSet<(&'static str, Uuid)>,
    /// The subsystems whose serial number is new, and would be lost without a save.
    pub new_serials: BTreeSet<Nqn>,
    has_new_default: bool,
    /// The records as they were last read or saved.
    saved_subsystems: BTreeMap<Nqn, SubsystemRecord>,
    saved_drives: BTreeMap<PathBuf, DriveRecord>,
}

impl State {
    /// Reads the folder `dir`, which need not exist.
    pub fn read(dir: &Path) -> Result<Self> {
        let mut state = Self { dir: dir.to_owned(), ..Self::default() };
        let damage = &mut state.damage;
        let target = folder::read::<TargetRecord>(&dir.join(folder::TARGET), damage)?;
        state.default_nqn = target.map(|target| target.default_nqn);
        state.keyed_hosts = keyed_hosts::read(dir, damage)?;
        let subsystems = folder::read_all::<SubsystemRecord>(&dir.join("subsystems"), damage)?;
        state.subsystems = subsystems.into_values().map(|it| (it.nqn.clone(), it)).collect();
        state.saved_drives = folder::read_all(&dir.join("drives"), damage)?;
        state.drives.extend(state.saved_drives.clone());
        state.saved_subsystems = state.subsystems.clone();
        Ok(state)
    }

    /// Proceeds as if the record in `file` held `bytes`, or with `None` did not exist.
    pub fn assume_contents(&mut self, file: &Path, bytes: Option<&[u8]>) {
        let bytes = bytes.unwrap_or_default();
        if file.starts_with(self.dir.join("drives")) {
            self.drives.remove(file);
            self.drives.extend(serde_json::from_slice(bytes).map(|it| (file.to_owned(), it)));
        } else if let Some(nqn) = self.subsystems.keys().find(|it| self.subsystem_file(it) == file)
        {
            let nqn = nqn.clone();
            self.subsystems.remove(&nqn);
            self.subsystems.extend(serde_json::from_slice(bytes).map(|it| (nqn, it)));
        }
    }

    pub fn is_fresh(&self) -> bool {
        self.saved_subsystems.is_empty()
    }

    /// What is wrong with each file that cannot be read, and what to do.
    pub fn damage(&self) -> impl Iterator<Item = String> {
        self.damage.values().map(|fault| {
            format!("{fault}. Restore it from a backup, or delete it to give what it describes new identifiers")
        })
    }

    /// The records that [`State::save`] would write.
    pub fn unsaved_files(&self) -> Vec<PathBuf> {
        let drives = self.unsaved_drives().map(|(file, _)| file);
        drives.chain(self.unsaved_subsystems().map(|(file, _)| file)).collect()
    }

    fn unsaved_drives(&self) -> impl Iterator<Item = (PathBuf, &DriveRecord)> {
        let changed = self.drives.iter().filter(|it| self.saved_drives.get(it.0) != Some(it.1));
        changed.map(|(file, record)| (file.clone(), record))
    }

    /// A damaged record is not overwritten, so that the operator can restore it.
    fn unsaved_subsystems(&self) -> impl Iterator<Item = (PathBuf, &SubsystemRecord)> {
        (self.subsystems.values())
            .filter(|&record| self.saved_subsystems.get(&record.nqn) != Some(record))
            .map(|record| (self.subsystem_file(&record.nqn), record))
            .filter(|(file, _)| !self.damage.contains_key(file))
    }

    /// Saves the changed records. Those of drives go first, since a subsystem's record refers to
    /// them.
    pub fn save(&mut self, folder: &Folder) -> Result<()> {
        folder.write(self.unsaved_drives())?;
        self.saved_drives = BTreeMap::clone(&self.drives);
        if let Some(default_nqn) = self.default_nqn.clone().filter(|_| self.has_new_default) {
            folder.write([(self.dir.join(folder::TARGET), TargetRecord { default_nqn })])?;
        }
        folder.write(self.unsaved_subsystems())?;
        self.saved_subsystems = self.subsystems.clone();
        Ok(())
    }

    /// The NQN and serial number of a subsystem. `served` is the serial number to use if its record
    /// is damaged.
    pub fn subsystem(&mut self, wanted: &Subsystem, served: Option<&str>) -> Result<(Nqn, String)> {
        let nqn = match wanted.nqn.as_ref().or(self.default_nqn.as_ref()) {
            Some(nqn) => nqn.clone(),
            None => {
                self.has_new_default = true;
                self.default_nqn.insert(Nqn::from_uuid(Uuid::new_v4())?).clone()
            }
        };
        let known = self.subsystems.get(&nqn);
        let serial = wanted.serial.as_deref().or(known.map(|known| &*known.serial)).or(served);
        let new = || Uuid::new_v4().simple().to_string().split_off(12);
        let serial = serial.map_or_else(new, str::to_owned);
        if known.is_none() && wanted.serial.is_none() {
            self.new_serials.insert(nqn.clone());
        }
        let mut used_ids = self.used_ids(&nqn);
        used_ids.add(wanted.namespaces.iter().map(|it| it.id));
        let known = self.subsystems.remove(&nqn);
        let (namespaces, grants) = known.map(|it| (it.namespaces, it.grants)).unwrap_or_default();
        let names = (nqn.clone(), serial.clone());
        let record = SubsystemRecord { nqn, serial, namespaces, used_ids, grants };
        self.subsystems.insert(record.nqn.clone(), record);
        Ok(names)
    }

    /// Retires the drives that have left the configuration. Their records stay, so that a drive
    /// which comes back is recognised, but they no longer reserve a path or an NSID.
    pub fn retire_all_but(&mut self, config: &Config) {
        let paths = BTreeSet::from_iter(config.namespaces().map(|it| it.label()));
        // An offline namespace still waits for its drive, even if its path has been mistyped.
        let mut awaited = BTreeSet::new();
        for Subsystem { nqn, namespaces, .. } in &config.subsystems {
            awaited
                .extend(namespaces.iter().filter_map(|it| self.expected_uuid(nqn.as_ref()?, it)));
        }
        let retire = |(file, record): (&PathBuf, &DriveRecord)| {
            let is_wanted = paths.contains(&record.path) || awaited.contains(&record.uuid);
            let retired = record.retired || !is_wanted && !self.taken.contains(file);
            let former_path = record.former_path.clone().filter(|path| paths.contains(path));
            (retired != record.retired || former_path != record.former_path)
                .then(|| (file.clone(), DriveRecord { retired, former_path, ..record.clone() }))
        };
        let changed = Vec::from_iter(self.drives.iter().filter_map(retire));
        self.drives.extend(changed);
        for (nqn, record) in &mut self.subsystems {
            if config.subsystem(nqn).is_none() {
                record.grants.clear();
            }
            let own = config.subsystem(nqn).into_iter().flat_map(|it| &it.namespaces);
            let ids = BTreeSet::from_iter(own.map(|it| it.id.to_string()));
            for (id, uuid) in record.namespaces.extract_if(.., |id, _| !ids.contains(id)) {
                record.used_ids.add(id.parse());
                // A drive whose path an offline namespace names is not retired, but has still left.
                self.drives.update(&Key::Uuid(uuid), |file, drive| {
                    if drive.retired || !self.taken.contains(file) {
                        drive.left = id.parse().ok().map(|id| (nqn.to_string(), id));
                    }
                });
            }
        }
    }

    /// Whether a subsystem has ever been served from this folder.
    pub fn has_served(&self, nqn: &Nqn) -> bool {
        self.subsystems.contains_key(nqn)
    }

    /// The namespace IDs that a subsystem has had. Older folders have no list of them, and show
    /// only those of the drives that are on record.
    pub fn used_ids(&self, nqn: &Nqn) -> UsedIds {
        let record = self.subsystems.get(nqn);
        let mut used = record.map(|it| it.used_ids.clone()).unwrap_or_default();
        used.add(record.iter().flat_map(|it| it.namespaces.keys()).flat_map(|id| id.parse()));
        let left = self.drives.find(&Key::Left(nqn.to_string())).flat_map(|(_, it)| &it.left);
        used.add(left.map(|left| left.1));
        used
    }

    /// Adds NSIDs that the running daemon has used, and may have been unable to save.
    pub fn add_used_ids(&mut self, nqn: &Nqn, ids: &UsedIds) {
        if let Some(record) = self.subsystems.get_mut(nqn) {
            record.used_ids.add(ids.iter());
        }
    }

    pub fn last_uuid(&self, nqn: &Nqn, id: u32) -> Option<Uuid> {
        self.subsystems.get(nqn)?.namespaces.get(&id.to_string()).copied()
    }

    /// The retired drives that were last in a subsystem, or in one of its namespaces: the path of
    /// each, and its record and reservation store.
    pub fn retired_files(&self, nqn: &Nqn, id: Option<u32>) -> Vec<(String, [PathBuf; 2])> {
        let is_meant =
            |left: &(String, u32)| left.0 == nqn.as_str() && id.is_none_or(|id| id == left.1);
        let retired = self.drives.iter().filter(|(_, it)| it.retired);
        let meant = retired.filter(|(_, it)| it.left.as_ref().is_some_and(is_meant));
        meant.map(|(file, it)| (it.path.clone(), [file.clone(), self.own_store(it.uuid)])).collect()
    }

    /// Where a namespace that only this target serves has its reservations.
    pub fn own_store(&self, namespace: Uuid) -> PathBuf {
        self.dir.join(format!("reservations/{namespace}"))
    }

    fn subsystem_file(&self, nqn: &Nqn) -> PathBuf {
        // An NQN may hold slashes and dots, so it can't name a file.
        let name = Uuid::new_v5(&Uuid::NAMESPACE_OID, nqn.as_str().as_bytes());
        self.dir.join(format!("subsystems/{name}.json"))
    }

    fn check_unused(&self, key: &'static str, value: Uuid) -> Result<()> {
        if self.issued.contains(&(key, value)) {
            bail!("the {key} {value} would be served twice. Configure a different `{key}`");
        }
        Ok(())
    }
}
