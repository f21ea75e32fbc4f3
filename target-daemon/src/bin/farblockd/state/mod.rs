//! The identifiers that hosts know, and the drives that they belong to.
//!
//! Identifiers belong to a drive, not to a path or a namespace ID. A drive that is renamed or
//! renumbered keeps its own, and a drive that is new never gets another's. Records outlive their
//! place in the configuration, so a drive that comes back is recognised.

mod folder;
mod record;
pub mod reservations;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use farblock_nvme::Nqn;
use tracing::{info, warn};
use uuid::Uuid;

pub use folder::{Folder, create_folder};
use record::{DriveRecord, SubsystemRecord, TargetRecord};

use crate::config::{Namespace, Subsystem};
use crate::drive::{BLOCK_BYTES, Facts};

/// The state folder's records, with the changes that serving a configuration makes to them.
pub struct State {
    dir: PathBuf,
    default_nqn: Option<Nqn>,
    subsystems: BTreeMap<Nqn, SubsystemRecord>,
    /// By the file that holds each.
    drives: BTreeMap<PathBuf, DriveRecord>,
    /// The drive records that a namespace has taken.
    taken: BTreeSet<PathBuf>,
    /// The serial numbers, UUIDs and NGUIDs that have been handed out.
    issued: BTreeSet<(&'static str, String)>,
    unsaved: BTreeMap<PathBuf, Vec<u8>>,
}

/// How hosts see a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub uuid: Uuid,
    pub nguid: Uuid,
    pub block_bytes: u32,
}

impl State {
    /// Reads the folder `dir`, which need not exist.
    pub fn read(dir: &Path) -> Result<Self> {
        let target = folder::read::<TargetRecord>(&dir.join("target.json"))?;
        let subsystems = folder::read_all::<SubsystemRecord>(&dir.join("subsystems"))?;
        Ok(Self {
            dir: dir.to_owned(),
            default_nqn: target.map(|target| target.default_nqn),
            subsystems: subsystems.into_iter().map(|(_, it)| (it.nqn.clone(), it)).collect(),
            drives: folder::read_all(&dir.join("drives"))?.into_iter().collect(),
            taken: BTreeSet::new(),
            issued: BTreeSet::new(),
            unsaved: BTreeMap::new(),
        })
    }

    /// The drive records that [`State::save`] would create.
    pub fn new_drive_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.taken.iter().filter(|file| !file.exists())
    }

    /// Whether a drive with this UUID has been served before.
    pub fn knew(&self, uuid: Uuid) -> bool {
        self.drives.iter().any(|(file, record)| record.uuid == uuid && file.exists())
    }

    pub fn save(self, folder: &Folder) -> Result<()> {
        folder.write(&Vec::from_iter(self.unsaved))
    }

    /// The name and serial number of a subsystem.
    pub fn subsystem(&mut self, wanted: &Subsystem) -> Result<(Nqn, String)> {
        let nqn = match wanted.nqn.as_ref().or(self.default_nqn.as_ref()) {
            Some(nqn) => nqn.clone(),
            None => {
                let default_nqn = Nqn::from_uuid(Uuid::new_v4())?;
                let record = folder::encode(&TargetRecord { default_nqn: default_nqn.clone() })?;
                self.unsaved.insert(self.dir.join("target.json"), record);
                self.default_nqn.insert(default_nqn).clone()
            }
        };
        let known = self.subsystems.get(&nqn);
        let serial = wanted.serial.clone().or(known.map(|known| known.serial.clone()));
        let serial = serial.unwrap_or_else(|| Uuid::new_v4().simple().to_string().split_off(12));
        let namespaces = known.map(|known| known.namespaces.clone()).unwrap_or_default();
        self.issue("serial", &serial)?;
        self.put_subsystem(SubsystemRecord {
            nqn: nqn.clone(),
            serial: serial.clone(),
            namespaces,
        })?;
        Ok((nqn, serial))
    }

    /// The identity of a namespace in memory or on standby, which is recorded nowhere.
    pub fn unrecorded(&mut self, wanted: &Namespace) -> Result<Identity> {
        let uuid = wanted.uuid.unwrap_or_else(Uuid::new_v4);
        let block_bytes = wanted.block_bytes.unwrap_or(*BLOCK_BYTES.start());
        let identity =
            Identity { uuid, nguid: wanted.nguid.unwrap_or(nguid_of(uuid)), block_bytes };
        // A standby has a record of its drive if it has been active before.
        let is_own =
            |record: &DriveRecord| wanted.shared_reservations.is_some() && record.uuid == uuid;
        let own_file =
            self.drives.iter().find(|(_, record)| is_own(record)).map(|(file, _)| file.clone());
        self.issue_identity(identity, own_file.as_ref())?;
        Ok(identity)
    }

    /// Refuses to let an empty file take the place of a drive that has gone missing.
    pub fn permit_creation(&self, wanted: &Namespace) -> Result<()> {
        match self.other_at(&wanted.label(), None) {
            Some((file, _)) => bail!(
                "it was served before and is now missing. Mount its file system or put it back. \
                 To start again with an empty file and new identifiers, delete {}",
                file.display()
            ),
            None => Ok(()),
        }
    }

    /// The identity of the drive that `wanted` leads to, as a namespace of subsystem `nqn`.
    pub fn drive(&mut self, nqn: &Nqn, wanted: &Namespace, facts: &Facts) -> Result<Identity> {
        let (path, id) = (wanted.label(), wanted.id.to_string());
        let previous = self.subsystems.get(nqn).and_then(|it| it.namespaces.get(&id)).copied();
        let own = self.recognise(&path, facts);
        // A drive that keeps its namespace may take any path: the operator has followed it there.
        if own.is_none_or(|(_, own)| Some(own.uuid) != previous)
            && let Some((file, recorded)) = self.other_at(&path, own.map(|(file, _)| file))
        {
            bail!(
                "it leads to a different drive than the recorded one: {:?}, not {:?}. Give the \
                 path that the recorded drive has now. If that drive was replaced on purpose, \
                 delete {} and this one gets identifiers of its own",
                facts.fingerprint.text,
                recorded.fingerprint,
                file.display()
            );
        }
        let identity = identity(wanted, facts, own)?;
        let file = match own {
            Some((file, own)) => {
                if own.path != path {
                    info!("{path} is the drive that was served as {}", own.path);
                }
                file.clone()
            }
            None => self.dir.join(format!("drives/{}.json", Uuid::new_v4())),
        };
        self.issue_identity(identity, Some(&file))?;

        let Identity { uuid, nguid, block_bytes: block_size } = identity;
        if let Some(previous) = previous.filter(|&previous| previous != uuid)
            && let Some(before) = self.drives.values().find(|record| record.uuid == previous)
        {
            warn!(
                "namespace {id} of {nqn} was {} with UUID {previous}, and is now {path} with UUID \
                 {uuid}. Hosts will see a different disk",
                before.path
            );
        }
        let fingerprint = facts.fingerprint.text.clone();
        let record = DriveRecord { path, fingerprint, block_size, uuid, nguid };
        if self.drives.get(&file) != Some(&record) {
            self.unsaved.insert(file.clone(), folder::encode(&record)?);
            self.drives.insert(file.clone(), record);
        }
        self.taken.insert(file);
        if let Some(subsystem) = self.subsystems.get(nqn).filter(|_| previous != Some(uuid)) {
            let mut subsystem = subsystem.clone();
            subsystem.namespaces.insert(id, uuid);
            self.put_subsystem(subsystem)?;
        }
        Ok(identity)
    }

    /// A record other than `own_file` of a drive that was served from `path`.
    fn other_at(&self, path: &str, own_file: Option<&PathBuf>) -> Option<(&PathBuf, &DriveRecord)> {
        self.drives.iter().find(|(file, record)| record.path == path && Some(*file) != own_file)
    }

    /// The record of this very drive, under whatever path.
    fn recognise(&self, path: &str, facts: &Facts) -> Option<(&PathBuf, &DriveRecord)> {
        let mut alike = self.drives.iter().filter(|(file, record)| {
            record.fingerprint == facts.fingerprint.text && !self.taken.contains(*file)
        });
        // Snapshots and cheap enclosures repeat fingerprints. A twin that is still at the recorded
        // path keeps the record.
        let moved_here = |record: &DriveRecord| match Facts::inspect(record.path.as_ref(), true) {
            Ok(there) if there.fingerprint == facts.fingerprint => there.extent == facts.extent,
            _ => facts.fingerprint.unique,
        };
        let in_place = alike.clone().find(|(_, record)| record.path == path);
        in_place.or_else(|| alike.find(|(_, record)| moved_here(record)))
    }

    fn put_subsystem(&mut self, record: SubsystemRecord) -> Result<()> {
        if self.subsystems.get(&record.nqn) != Some(&record) {
            // An NQN may hold slashes and dots, so it can't name a file.
            let name = Uuid::new_v5(&Uuid::NAMESPACE_OID, record.nqn.as_str().as_bytes());
            let file = self.dir.join(format!("subsystems/{name}.json"));
            self.unsaved.insert(file, folder::encode(&record)?);
            self.subsystems.insert(record.nqn.clone(), record);
        }
        Ok(())
    }

    fn issue_identity(&mut self, identity: Identity, own_file: Option<&PathBuf>) -> Result<()> {
        let Identity { uuid, nguid, .. } = identity;
        let mut others = self.drives.iter().filter(|(file, _)| Some(*file) != own_file);
        let is_alike = |it: &DriveRecord| it.uuid == uuid || it.nguid == nguid && !nguid.is_nil();
        if let Some((file, other)) = others.find(|(_, it)| is_alike(it)) {
            bail!(
                "its uuid or nguid belongs to a different drive, last served as {}. Give it \
                 another. If the data was moved here on purpose, delete {}",
                other.path,
                file.display()
            );
        }
        self.issue("uuid", &uuid.to_string())?;
        if nguid.is_nil() { Ok(()) } else { self.issue("nguid", &nguid.to_string()) }
    }

    fn issue(&mut self, key: &'static str, value: &str) -> Result<()> {
        if !self.issued.insert((key, value.to_owned())) {
            bail!("the {key} {value} would be served twice. Configure a different `{key}`");
        }
        Ok(())
    }
}

/// What is configured, else what is recorded, else something new.
fn identity(
    wanted: &Namespace,
    facts: &Facts,
    own: Option<(&PathBuf, &DriveRecord)>,
) -> Result<Identity> {
    if let Some((file, DriveRecord { block_size, .. })) = own
        && let Some(other) = wanted.block_bytes.filter(|wanted| wanted != block_size)
    {
        bail!(
            "its recorded block size is {block_size}, not {other}, and what hosts have stored \
             depends on it. Set block_size = {block_size}. To serve it as a new disk, delete {}",
            file.display()
        );
    }
    if let Some((file, DriveRecord { block_size, .. })) = own
        && *block_size < facts.least_block_bytes
    {
        bail!(
            "its recorded block size is {block_size}, but its own blocks now have {} bytes. Give \
             it its old format back. To serve it as a new disk, delete {}",
            facts.least_block_bytes,
            file.display()
        );
    }
    let own = own.map(|(_, own)| own);
    let uuid = wanted.uuid.or(own.map(|own| own.uuid)).unwrap_or_else(Uuid::new_v4);
    let recorded_nguid = own.filter(|own| own.uuid == uuid).map(|own| own.nguid);
    let block_bytes = wanted.block_bytes.or(own.map(|own| own.block_size));
    Ok(Identity {
        uuid,
        nguid: wanted.nguid.or(recorded_nguid).unwrap_or(nguid_of(uuid)),
        block_bytes: block_bytes.unwrap_or(facts.least_block_bytes),
    })
}

/// Derived, so that configuring a UUID is enough to fix both identifiers.
fn nguid_of(uuid: Uuid) -> Uuid {
    Uuid::new_v5(&uuid, b"nguid")
}
