//! Which identifiers a drive gets.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use farblock_backend::drive::{BLOCK_BYTES, DriveInfo};
use farblock_fabric::Size;
use farblock_nvme::Nqn;
use farblock_target_api::Adoption;
use farblock_target_core::export::NamespaceExport;
use uuid::Uuid;

use super::drive_records::{Key, Stored};
use super::{DriveRecord, State};
use crate::config::Namespace;
use crate::sys::quoted;

/// How hosts see a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub uuid: Uuid,
    pub nguid: Uuid,
    pub block_bytes: u32,
}

/// A namespace that is to be loaded, and what the operator allows for it.
#[derive(Clone, Copy)]
pub struct LoadRequest<'a> {
    pub nqn: &'a Nqn,
    pub wanted: &'a Namespace,
    pub adoption: Option<Adoption>,
    pub may_shrink: bool,
    /// It may have an NSID that a host is still granted for another volume.
    pub overrides_grants: bool,
    /// Another target may have served it, so its reservation store must have been set up.
    pub needs_store: bool,
}

/// How a drive matches the records, and what [`State::record_drive`] is to record of it.
pub struct DriveMatch<'a> {
    pub request: LoadRequest<'a>,
    pub info: DriveInfo,
    pub identity: Identity,
    /// The drive has been served with this UUID, and so must have reservations somewhere.
    pub is_known: bool,
    /// The drive has left the configuration since, so `farblockd adopt` may have no namespace to
    /// name.
    pub was_retired: bool,
    /// The drive has a record, with this UUID or another.
    pub is_recorded: bool,
    /// This is the drive that the namespace last had.
    pub has_stayed: bool,
    /// The drive was this same namespace when it left the configuration.
    pub has_returned: bool,
    /// The identifiers are new, and would be lost without a save.
    pub is_new: bool,
    /// The size that was last served, if hosts may still remember the drive.
    pub recorded_bytes: Option<u64>,
    pub file: PathBuf,
    record: DriveRecord,
}

impl<'a> LoadRequest<'a> {
    pub fn new(nqn: &'a Nqn, wanted: &'a Namespace) -> Self {
        let (may_shrink, overrides_grants, needs_store) = (false, false, false);
        Self { nqn, wanted, adoption: None, may_shrink, overrides_grants, needs_store }
    }

    pub fn is_adoptable(&self) -> bool {
        self.wanted.origin.is_some() && !self.wanted.is_promotable
    }

    pub fn adopt_command(&self, flags: &str) -> String {
        format!("`farblockd adopt {} {}{flags}`", quoted(self.nqn.as_str()), self.wanted.id)
    }

    /// How the operator overrides the record in `file`.
    fn remedy(&self, file: &Path) -> String {
        match self.is_adoptable() {
            true => format!("run {}", self.adopt_command("")),
            false => format!("delete {}", file.display()),
        }
    }

    pub fn keeps_identifiers(&self) -> bool {
        self.adoption.is_some_and(|it| it.keep_identifiers)
    }
}

impl State {
    /// Accounts for a namespace that is served already.
    pub fn keep(&mut self, export: &NamespaceExport) {
        self.issue(export.uuid, Uuid::from_bytes(export.nguid));
        if let Some((file, record)) = self.with_uuid(export.uuid) {
            let (file, mut record) = (file.clone(), record.clone());
            (record.path, record.size_bytes) = (export.label.clone(), export.geometry.bytes());
            (record.retired, record.left) = (false, None);
            self.taken.insert(file.clone());
            self.drives.insert(file, record);
        }
    }

    /// The identity of a namespace in memory or on standby, which is recorded nowhere.
    pub fn unrecorded(&mut self, wanted: &Namespace) -> Result<Identity> {
        let uuid = wanted.uuid.unwrap_or_else(Uuid::new_v4);
        let block_bytes = wanted.block_bytes.unwrap_or(*BLOCK_BYTES.start());
        let identity =
            Identity { uuid, nguid: wanted.nguid.unwrap_or(nguid_of(uuid)), block_bytes };
        // A standby has a record of its drive if it has been active before.
        let own = self.with_uuid(uuid).filter(|_| wanted.is_shared());
        self.check_identity(wanted, identity, own.map(|it| it.0))?;
        self.issue(identity.uuid, identity.nguid);
        Ok(identity)
    }

    /// Refuses to let an empty file take the place of a drive that has gone missing, or whose path
    /// has been mistyped. `is_start` is false for a change of a running daemon.
    pub fn check_creation(&self, request: LoadRequest<'_>, is_start: bool) -> Result<()> {
        let LoadRequest { nqn, wanted, adoption, .. } = request;
        ensure!(
            !request.keeps_identifiers(),
            "it does not exist, and an empty file can't stand for the old data. Put the copy there"
        );
        if adoption.is_some() {
            return Ok(());
        }
        let (id, path) = (wanted.id, wanted.label());
        // A command line numbers its paths anew at each start, so its NSIDs stand for no drive.
        let last = self.expected_uuid(nqn, wanted).filter(|_| request.is_adoptable());
        let expected = self.other_at(&path, None).or_else(|| self.with_uuid(last?));
        let Some((file, record)) = expected else { return self.check_records(request, false) };
        ensure!(
            record.path != path && record.former_path.as_ref() != Some(&path),
            "it was served before and is now missing. Mount its file system or put it back. If a \
             daemon still serves it, see `farblockd status` before you stop that. To start again \
             with an empty file and new identifiers, {}",
            request.remedy(file)
        );
        // A refused change leaves the old path in force, and `farblockd adopt` would act on that.
        let remedy = match is_start {
            true => request.remedy(file),
            false => "remove the namespace and add it again".to_owned(),
        };
        bail!(
            "it does not exist, and namespace {id} is on record: its last drive was {}. Check the \
             path. To start again with an empty file and new identifiers, give it another ID, or \
             {remedy}",
            record.path
        )
    }

    /// Refuses a namespace whose identifiers may be in a damaged or missing record.
    fn check_records(&self, request: LoadRequest<'_>, is_recognised: bool) -> Result<()> {
        let LoadRequest { nqn, wanted, adoption, .. } = request;
        if adoption.is_some() || !request.is_adoptable() {
            return Ok(());
        }
        if let Some(fault) = self.damage.get(&self.subsystem_file(nqn)) {
            bail!(
                "{fault}. Restore it from a backup and reload. To go on with a new serial number, \
                 run {}",
                request.adopt_command("")
            );
        }
        let previous = self.last_uuid(nqn, wanted.id);
        if !is_recognised && previous.is_some_and(|uuid| self.with_uuid(uuid).is_none()) {
            let drives = self.dir.join("drives");
            let fault = self.damage.iter().find(|it| it.0.starts_with(&drives));
            bail!(
                "its record cannot be found{}. Restore {} from a backup and reload. If it is still \
                 the same drive, you can run {} instead. Without that flag it gets new identifiers",
                fault.map(|it| format!(": {}", it.1)).unwrap_or_default(),
                drives.display(),
                request.adopt_command(" --keep-identifiers")
            );
        }
        Ok(())
    }

    /// Works out the identity of the drive that has `info`, and changes nothing.
    pub fn identify<'a>(
        &self,
        request: LoadRequest<'a>,
        info: DriveInfo,
    ) -> Result<DriveMatch<'a>> {
        let LoadRequest { nqn, wanted, adoption, .. } = request;
        let (path, previous) = (wanted.label(), self.last_uuid(nqn, wanted.id));
        let mut own = self.recognise(&path, &info);
        let has_stayed = own.is_some_and(|(_, own)| Some(own.uuid) == previous);
        self.check_records(request, own.is_some())?;
        // A drive that stays in its namespace may have any path, since the operator has configured
        // that.
        if let Some((file, recorded)) = self.other_at(&path, own.map(|(file, _)| file))
            && !has_stayed
            && adoption.is_none()
        {
            let outcome = " and this one gets identifiers of its own. If it holds a copy of the \
                           data, use --keep-identifiers";
            let outcome = if wanted.is_promotable { "" } else { outcome };
            bail!(
                "it leads to a different drive than the recorded one: {:?}, not {:?}. Give the \
                 path that the recorded drive has now. If that drive was replaced on purpose, \
                 {}{outcome}",
                info.fingerprint.text,
                recorded.fingerprint,
                request.remedy(file)
            );
        }
        let (mut wanted, mut former_path) = (wanted.clone(), None);
        if request.keeps_identifiers() && !has_stayed {
            if let Some((_, own)) = own {
                bail!("it has identifiers of its own, from when it was served as {}", own.path);
            }
            let recorded = previous.and_then(|uuid| self.with_uuid(uuid));
            own = recorded.or(self.other_at(&path, None)).filter(|it| !self.taken.contains(it.0));
            wanted.uuid = wanted.uuid.or(previous);
            ensure!(own.is_some() || wanted.uuid.is_some(), "it has had no identifiers to keep");
            ensure!(
                own.is_some() || wanted.block_bytes.is_some(),
                "its block size is no longer on record. Give it the `block_size` that it had, and \
                 reload first"
            );
            if let Some((_, old)) = own {
                former_path = Some(old.path.clone()).filter(|old| *old != path);
                ensure!(
                    info.bytes >= old.size_bytes || request.may_shrink,
                    "it holds {}, so it is no whole copy of the {} that were served. If that is \
                     meant, give --allow-shrink (allow_shrink=true in the API)",
                    Size(info.bytes),
                    Size(old.size_bytes)
                );
            }
        }
        let identity = identity(&wanted, &info, own)?;
        let Identity { uuid, nguid, block_bytes } = identity;
        let new_file = || self.dir.join(format!("drives/{}.json", Uuid::new_v4()));
        let file = own.map_or_else(new_file, |(file, _)| file.clone());
        self.check_identity(&wanted, identity, Some(&file))?;
        let (own, fingerprint) = (own.map(|(_, own)| own), info.fingerprint.text.clone());
        let same = own.filter(|own| own.uuid == uuid && own.fingerprint == fingerprint);
        Ok(DriveMatch {
            request,
            identity,
            is_known: own.map(|own| own.uuid).or(previous) == Some(uuid),
            was_retired: own.is_some_and(|own| own.retired),
            is_recorded: own.is_some(),
            has_stayed,
            has_returned: own.is_some_and(|own| own.left == Some((nqn.to_string(), wanted.id))),
            is_new: same.is_none_or(|own| own.nguid != nguid),
            recorded_bytes: same.filter(|own| !own.retired).map(|own| own.size_bytes),
            file,
            record: DriveRecord {
                path,
                fingerprint,
                block_size: block_bytes,
                uuid,
                nguid,
                retired: false,
                left: None,
                former_path,
                size_bytes: info.bytes - info.bytes % u64::from(block_bytes),
            },
            info,
        })
    }

    /// Records that a drive is now a namespace. Gives warnings for the operator.
    pub fn record_drive(&mut self, found: DriveMatch<'_>) -> Vec<String> {
        let DriveMatch { request, file, record, .. } = found;
        let (LoadRequest { nqn, wanted, .. }, DriveRecord { path, uuid, .. }) = (request, &record);
        let (id, previous) = (wanted.id, self.last_uuid(nqn, wanted.id));
        let (own, mut notes) = (self.drives.get(&file), Vec::new());
        if let Some(own) = own.filter(|own| own.path != *path && record.former_path.is_none()) {
            notes.push(format!("{path} is the drive that was served as {}", own.path));
        }
        let mut earlier = own.map(|own| own.uuid).into_iter().chain(previous);
        if let Some(previous) = earlier.find(|it| it != uuid) {
            notes.push(format!(
                "namespace {id} of {nqn} is now {path} with UUID {uuid}, in place of {previous}. Hosts \
                 will see a different disk, which has none of that one's reservations"
            ));
        }
        if request.adoption.is_some() {
            self.drives.update(&Key::Path(path.clone()), |_, old| {
                old.retired |= old.path == *path;
                old.former_path.take_if(|former| former == path);
            });
        }
        // From now on the subsystem's record may replace a damaged one.
        self.damage.remove(&self.subsystem_file(nqn));
        if let Some(subsystem) = self.subsystems.get_mut(nqn) {
            subsystem.namespaces.insert(id.to_string(), *uuid);
        }
        self.issue(record.uuid, record.nguid);
        self.taken.insert(file.clone());
        self.drives.insert(file, record);
        notes
    }

    /// The identity and size that a namespace last had, if its drive is on record.
    pub fn last_identity(&self, nqn: &Nqn, id: u32) -> Option<(Identity, u64)> {
        let (_, it) = self.with_uuid(self.last_uuid(nqn, id)?)?;
        let identity = Identity { uuid: it.uuid, nguid: it.nguid, block_bytes: it.block_size };
        Some((identity, it.size_bytes))
    }

    /// Whether a drive that is on record is expected at `path`.
    pub fn expects_drive_at(&self, path: &str) -> bool {
        self.other_at(path, None).is_some()
    }

    /// The UUID of the drive that a namespace last had, unless it now asks for another volume.
    pub(super) fn expected_uuid(&self, nqn: &Nqn, wanted: &Namespace) -> Option<Uuid> {
        let last = self.last_uuid(nqn, wanted.id)?;
        (wanted.path().is_some() && wanted.uuid.is_none_or(|uuid| uuid == last)).then_some(last)
    }

    fn with_uuid(&self, uuid: Uuid) -> Option<Stored<'_>> {
        self.drives.find(&Key::Uuid(uuid)).next()
    }

    /// A record other than `own_file` of a drive that is expected at `path`.
    fn other_at(&self, path: &str, own_file: Option<&PathBuf>) -> Option<Stored<'_>> {
        self.drives.find(&Key::Path(path.to_owned())).find(|(file, _)| Some(*file) != own_file)
    }

    fn recognise(&self, path: &str, info: &DriveInfo) -> Option<Stored<'_>> {
        let alike = self.drives.find(&Key::Fingerprint(info.fingerprint.text.clone()));
        let mut alike = alike.filter(|(file, _)| !self.taken.contains(*file));
        // Snapshots and cheap enclosures repeat fingerprints. If a drive with the same fingerprint
        // is still at the recorded path, that one keeps the record.
        let moved_here = |record: &DriveRecord| match DriveInfo::inspect(record.path.as_ref(), true)
        {
            Ok(there) if there.fingerprint == info.fingerprint => there.extent == info.extent,
            _ => info.fingerprint.unique,
        };
        let in_place = alike.clone().find(|(_, record)| record.path == path);
        in_place.or_else(|| alike.find(|(_, record)| moved_here(record)))
    }

    fn check_identity(
        &self,
        wanted: &Namespace,
        identity: Identity,
        own_file: Option<&PathBuf>,
    ) -> Result<()> {
        let Identity { uuid, nguid, .. } = identity;
        let mut alike =
            self.drives.find(&Key::Uuid(uuid)).chain(self.drives.find(&Key::Nguid(nguid)));
        if let Some((file, other)) = alike.find(|(file, _)| Some(*file) != own_file) {
            let adopt = "use `farblockd adopt --keep-identifiers`, or ";
            let adopt = if wanted.is_promotable { "" } else { adopt };
            bail!(
                "its uuid or nguid belongs to a different drive, last served as {}. Give it \
                 another. If the data was moved here on purpose, {adopt}delete {}",
                other.path,
                file.display()
            );
        }
        self.check_unused("uuid", uuid)?;
        if nguid.is_nil() { Ok(()) } else { self.check_unused("nguid", nguid) }
    }

    fn issue(&mut self, uuid: Uuid, nguid: Uuid) {
        self.issued.extend([("uuid", uuid), ("nguid", nguid)]);
    }
}

/// Each part of the identity is the configured one, or else the recorded one, or else new.
fn identity(wanted: &Namespace, info: &DriveInfo, own: Option<Stored<'_>>) -> Result<Identity> {
    if let Some((file, &DriveRecord { block_size, .. })) = own {
        let (given, least) = (wanted.block_bytes.unwrap_or(block_size), info.min_block_bytes);
        let remedy = format!("To serve it as a new disk, delete {}", file.display());
        ensure!(
            given == block_size,
            "its recorded block size is {block_size}, not {given}, and what hosts have stored \
             depends on it. Set block_size = {block_size}. {remedy}"
        );
        ensure!(
            block_size >= least,
            "its recorded block size is {block_size}, but its own blocks now have {least} bytes. \
             Give it its old format back. {remedy}"
        );
    }
    let own = own.map(|(_, own)| own);
    let uuid = wanted.uuid.or(own.map(|own| own.uuid)).unwrap_or_else(Uuid::new_v4);
    let recorded_nguid = own.filter(|own| own.uuid == uuid).map(|own| own.nguid);
    let block_bytes = wanted.block_bytes.or(own.map(|own| own.block_size));
    Ok(Identity {
        uuid,
        nguid: wanted.nguid.or(recorded_nguid).unwrap_or(nguid_of(uuid)),
        block_bytes: block_bytes.unwrap_or(info.min_block_bytes),
    })
}

/// The NGUID is derived, so that configuring a UUID is enough to fix both identifiers.
pub fn nguid_of(uuid: Uuid) -> Uuid {
    Uuid::new_v5(&uuid, b"nguid")
}
