//! The identifiers that hosts know, and the drives that they belong to.
//!
//! Identifiers belong to a drive, not to a path or a namespace ID. A drive that is renamed or
//! renumbered keeps its own, and a drive that is new never gets another's. Records outlive their
//! place in the configuration, so a drive that comes back is recognised.

mod drives;
mod folder;
mod grants;
mod ids;
mod label;
mod record;
pub mod reservations;
pub mod session;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use farblock_nvme::Nqn;
use uuid::Uuid;

pub use drives::{DriveMatch, Identity, LoadRequest};
pub use folder::{FILES, Folder, INTENT_LOG, SUBFOLDERS, encode, read};
pub use ids::UsedIds;
use record::{DriveRecord, SubsystemRecord, TargetRecord};

use crate::config::{Config, Subsystem};

/// The state folder's records, with the changes that serving a configuration makes to them.
#[derive(Clone)]
pub struct State {
    dir: PathBuf,
    default_nqn: Option<Nqn>,
    subsystems: BTreeMap<Nqn, SubsystemRecord>,
    /// The drive records, by the file that holds each.
    drives: BTreeMap<PathBuf, DriveRecord>,
    damage: folder::Damage,
    /// The drive records that some namespace is using.
    taken: BTreeSet<PathBuf>,
    /// The serial numbers, UUIDs and NGUIDs that have been handed out.
    issued: BTreeSet<(&'static str, String)>,
    /// The folder had no subsystem record when it was read.
    is_fresh: bool,
    /// The subsystems whose serial number is neither configured nor saved.
    new_serials: BTreeSet<Nqn>,
    /// Which records have changed since they were read or saved.
    unsaved_default: bool,
    unsaved_subsystems: BTreeSet<Nqn>,
    unsaved_drives: BTreeSet<PathBuf>,
}

impl State {
    /// Reads the folder `dir`, which need not exist.
    pub fn read(dir: &Path) -> Result<Self> {
        let mut damage = folder::Damage::new();
        let target = folder::read::<TargetRecord>(&dir.join(folder::TARGET), &mut damage)?;
        let subsystems = folder::read_all::<SubsystemRecord>(&dir.join("subsystems"), &mut damage)?;
        Ok(Self {
            dir: dir.to_owned(),
            is_fresh: subsystems.is_empty(),
            new_serials: BTreeSet::new(),
            default_nqn: target.map(|target| target.default_nqn),
            subsystems: subsystems.into_iter().map(|(_, it)| (it.nqn.clone(), it)).collect(),
            drives: folder::read_all(&dir.join("drives"), &mut damage)?.into_iter().collect(),
            damage,
            taken: BTreeSet::new(),
            issued: BTreeSet::new(),
            unsaved_default: false,
            unsaved_subsystems: BTreeSet::new(),
            unsaved_drives: BTreeSet::new(),
        })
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
        self.is_fresh
    }

    /// Whether a subsystem's serial number is new, and would be lost without a save.
    pub fn has_new_serial(&self, nqn: &Nqn) -> bool {
        self.new_serials.contains(nqn)
    }

    /// What is wrong with each file that cannot be read, and what to do.
    pub fn damage(&self) -> impl Iterator<Item = String> {
        self.damage.values().map(|fault| {
            format!("{fault}. Restore it from a backup, or delete it to give what it describes new identifiers")
        })
    }

    /// The files that [`State::save`] would write, with what they hold now.
    pub fn unsaved(&self) -> impl Iterator<Item = (PathBuf, Option<Vec<u8>>)> {
        let subsystems = self.unsaved_subsystems.iter().map(|nqn| self.subsystem_file(nqn));
        let files = self.unsaved_drives.iter().cloned().chain(subsystems);
        files.map(|file| (file.clone(), fs::read(file).ok()))
    }

    /// Saves the changed records. Those of drives go first, since a subsystem's record refers to
    /// them.
    pub fn save(&mut self, folder: &Folder) -> Result<()> {
        let drives = std::mem::take(&mut self.unsaved_drives).into_iter();
        let drives = drives.map(|file| Ok((file.clone(), folder::encode(&self.drives[&file])?)));
        folder.write(&drives.collect::<Result<Vec<_>>>()?)?;
        let mut files = Vec::new();
        if let Some(default_nqn) = self.default_nqn.clone().filter(|_| self.unsaved_default) {
            files.push((
                self.dir.join(folder::TARGET),
                folder::encode(&TargetRecord { default_nqn })?,
            ));
        }
        for nqn in std::mem::take(&mut self.unsaved_subsystems) {
            files.push((self.subsystem_file(&nqn), folder::encode(&self.subsystems[&nqn])?));
        }
        folder.write(&files)
    }

    /// The NQN and serial number of a subsystem. `served` is the serial number to use if its record
    /// is damaged.
    pub fn subsystem(&mut self, wanted: &Subsystem, served: Option<&str>) -> Result<(Nqn, String)> {
        let nqn = match wanted.nqn.as_ref().or(self.default_nqn.as_ref()) {
            Some(nqn) => nqn.clone(),
            None => {
                self.unsaved_default = true;
                self.default_nqn.insert(Nqn::from_uuid(Uuid::new_v4())?).clone()
            }
        };
        let known = self.subsystems.get(&nqn);
        let serial = wanted.serial.as_deref().or(known.map(|known| &*known.serial)).or(served);
        let new = || Uuid::new_v4().simple().to_string().split_off(12);
        let serial = serial.map_or_else(new, str::to_owned);
        self.check_unused("serial", &serial)?;
        self.issued.insert(("serial", serial.clone()));
        if known.is_none() && wanted.serial.is_none() {
            self.new_serials.insert(nqn.clone());
        }
        let mut used_ids = self.used_ids(&nqn);
        used_ids.add(wanted.namespaces.iter().map(|it| it.id));
        let known = self.subsystems.get(&nqn);
        if known.is_none_or(|known| known.serial != serial || known.used_ids != used_ids) {
            let (namespaces, grants) = known
                .map(|known| (known.namespaces.clone(), known.grants.clone()))
                .unwrap_or_default();
            let record = SubsystemRecord {
                nqn: nqn.clone(),
                serial: serial.clone(),
                namespaces,
                used_ids,
                grants,
            };
            self.subsystems.insert(nqn.clone(), record);
            self.mark_unsaved(&nqn);
        }
        Ok((nqn, serial))
    }

    /// Retires the drives that have left the configuration. Their records stay, so that a drive
    /// which comes back is recognised, but they no longer reserve a path or an NSID.
    pub fn retire_all_but(&mut self, config: &Config) {
        let paths = BTreeSet::from_iter(config.namespaces().map(|it| it.label()));
        for (file, record) in &mut self.drives {
            if !record.retired && !self.taken.contains(file) && !paths.contains(&record.path) {
                record.retired = true;
                self.unsaved_drives.insert(file.clone());
            }
            if record.former_path.take_if(|path| !paths.contains(path)).is_some() {
                self.unsaved_drives.insert(file.clone());
            }
        }
        for (nqn, record) in &mut self.subsystems {
            if config.subsystem(nqn).is_none() && !std::mem::take(&mut record.grants).is_empty() {
                self.unsaved_subsystems.insert(nqn.clone());
            }
            let own = config.subsystem(nqn).into_iter().flat_map(|it| &it.namespaces);
            let ids = BTreeSet::from_iter(own.map(|it| it.id.to_string()));
            for (id, uuid) in record.namespaces.extract_if(.., |id, _| !ids.contains(id)) {
                record.used_ids.add(id.parse());
                self.unsaved_subsystems.insert(nqn.clone());
                // A drive whose path an offline namespace names is not retired, but has still left.
                let has_left = |file, drive: &DriveRecord| {
                    drive.uuid == uuid && (drive.retired || !self.taken.contains(file))
                };
                for (file, drive) in self.drives.iter_mut().filter(|it| has_left(it.0, it.1)) {
                    drive.left = id.parse().ok().map(|id| (nqn.to_string(), id));
                    self.unsaved_drives.insert(file.clone());
                }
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
        let left = self.drives.values().flat_map(|it| &it.left);
        used.add(left.filter(|left| left.0 == nqn.as_str()).map(|left| left.1));
        used
    }

    /// Adds NSIDs that the running daemon has used, and may have been unable to save.
    pub fn add_used_ids(&mut self, nqn: &Nqn, ids: &UsedIds) {
        if self.subsystems.get_mut(nqn).is_some_and(|it| it.used_ids.add(ids.iter())) {
            self.unsaved_subsystems.insert(nqn.clone());
        }
    }

    /// The UUID of the drive that a namespace last had.
    pub fn last_uuid(&self, nqn: &Nqn, id: u32) -> Option<Uuid> {
        self.subsystems.get(nqn)?.namespaces.get(&id.to_string()).copied()
    }

    /// The UUIDs of the drives that have left a namespace ID.
    fn former_uuids(&self, nqn: &Nqn, id: u32) -> Vec<Uuid> {
        let left = Some((nqn.to_string(), id));
        self.drives.values().filter(|it| it.left == left).map(|it| it.uuid).collect()
    }

    /// The retired drives that were last in a subsystem, or in one of its namespaces: the path of
    /// each, and its record and reservation store.
    pub fn retired_files(&self, nqn: &Nqn, id: Option<u32>) -> Vec<(String, [PathBuf; 2])> {
        let is_meant =
            |left: &(String, u32)| left.0 == nqn.as_str() && id.is_none_or(|id| id == left.1);
        let meant = self
            .drives
            .iter()
            .filter(|(_, it)| it.retired && it.left.as_ref().is_some_and(is_meant));
        meant
            .map(|(file, it)| {
                (it.path.clone(), [file.clone(), reservations::own_path(&self.dir, it.uuid)])
            })
            .collect()
    }

    /// A damaged record is not overwritten, so that the operator can restore it.
    fn mark_unsaved(&mut self, nqn: &Nqn) {
        if !self.damage.contains_key(&self.subsystem_file(nqn)) {
            self.unsaved_subsystems.insert(nqn.clone());
        }
    }

    fn subsystem_file(&self, nqn: &Nqn) -> PathBuf {
        // An NQN may hold slashes and dots, so it can't name a file.
        let name = Uuid::new_v5(&Uuid::NAMESPACE_OID, nqn.as_str().as_bytes());
        self.dir.join(format!("subsystems/{name}.json"))
    }

    fn check_unused(&self, key: &'static str, value: &str) -> Result<()> {
        let is_unused = !self.issued.contains(&(key, value.to_owned()));
        ensure!(
            is_unused,
            "the {key} {value} would be served twice. Configure a different `{key}`"
        );
        Ok(())
    }
}
