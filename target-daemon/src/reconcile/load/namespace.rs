//! Loading one namespace: locking its drive, and finding its identifiers and reservations.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use farblock_backend::MemoryDisk;
use farblock_backend::drive::{self, BLOCK_BYTES, DriveInfo, Refusal, User, Users};
use farblock_fabric::Size;
use farblock_target_core::export::{Geometry, NamespaceExport, Storage};
use tracing::info;
use uuid::Uuid;

use super::action::{Footprint, LoadAction, check_whole};
use super::{
    Loader, OpenDrive, SHORT_FLUSH_TIMEOUT, UndoAction, contents, export, notes, own_files,
};
use crate::config::Namespace;
use crate::state::reservations::{self, StoreLocation};
use crate::state::session::Session;
use crate::state::{Folder, LoadRequest};
use crate::sys::durable;

impl Loader<'_> {
    pub(super) fn load(
        &mut self,
        request: LoadRequest<'_>,
        action: &LoadAction<'_>,
        needs_store: bool,
    ) -> Result<NamespaceExport> {
        let wanted = request.wanted;
        if let Some(path) = wanted.path() {
            own_files::check(path, self.config, &self.state_dir)?;
        }
        self.check_descriptors(wanted)?;
        let mark = self.undo.mark();
        let export = self
            .try_load(request, action, needs_store)
            .inspect_err(|_| self.undo.roll_back_to(mark))?;
        self.count_descriptors(wanted);
        self.footprints.extend(action.footprint().map(|it| (it, wanted.label())));
        Ok(export)
    }

    fn try_load(
        &mut self,
        request: LoadRequest<'_>,
        action: &LoadAction<'_>,
        needs_store: bool,
    ) -> Result<NamespaceExport> {
        let wanted = request.wanted;
        // A shared namespace has all of its identifiers configured.
        let is_own = !wanted.is_shared();
        self.check_free(action, wanted)?;
        let timeout = self.lock_deadline.saturating_duration_since(Instant::now());
        let (info, backend) = match (action, self.folder) {
            (&(LoadAction::Allocate { bytes } | LoadAction::StandBy { bytes }), folder) => {
                self.check_grants(request, wanted.uuid)?;
                let allocates = folder.is_some() && matches!(action, LoadAction::Allocate { .. });
                let has_new_serial = self.state.has_new_serial(request.nqn);
                if has_new_serial {
                    self.check_space()?;
                }
                let storage = allocates.then(|| allocate(bytes)).transpose()?;
                let identity = self.state.unrecorded(wanted)?;
                self.has_new_identifiers |= has_new_serial;
                return Ok(export(
                    wanted,
                    identity,
                    storage,
                    Geometry::plain(identity.block_bytes, bytes),
                ));
            }
            (&LoadAction::Create { bytes, .. }, None) => {
                self.state.check_creation(request)?;
                self.check_grants(request, wanted.uuid)?;
                if is_own {
                    self.check_space()?;
                    self.count_space();
                }
                let identity = self.state.unrecorded(wanted)?;
                let geometry =
                    Geometry::plain(wanted.block_bytes.unwrap_or(*BLOCK_BYTES.start()), bytes);
                return Ok(export(wanted, identity, None, geometry));
            }
            (LoadAction::Open { info, .. }, None) => (info.clone(), None),
            (LoadAction::Open { path, .. }, Some(_)) => {
                let (backend, info) = farblock_backend::open(path, wanted.read_only, timeout)?;
                (info, Some(backend))
            }
            (&LoadAction::Create { path, bytes }, Some(_)) => {
                self.state.check_creation(request)?;
                self.check_grants(request, wanted.uuid)?;
                if is_own {
                    self.check_space()?;
                }
                let file = self.undo.create(path, bytes)?;
                let info = DriveInfo::of(&file, wanted.read_only)?;
                check_whole(bytes, wanted.block_bytes.unwrap_or(info.min_block_bytes))?;
                info!("created {} with {}", path.display(), Size(bytes));
                (info, Some(farblock_backend::from_file(file)?))
            }
        };
        if let Some(bytes) = wanted.bytes().filter(|_| !is_own) {
            ensure!(
                bytes == info.bytes,
                "it holds {} bytes, and `size` says {bytes}. Check the path, or set size on both \
                 targets",
                info.bytes
            );
        }
        let found = self.state.identify(request, &info)?;
        let identity = found.identity;
        let own = reservations::own_path(&self.state_dir, identity.uuid);
        if is_own {
            self.check_not_truncated(request, &info, &found, &own)?;
        }
        let geometry = info.geometry(identity.block_bytes)?;
        let needs_space = is_own && (found.is_new || self.state.has_new_serial(request.nqn));
        if matches!(action, LoadAction::Open { .. }) {
            self.check_not_leftover(request, &info, &found)?;
            if needs_space {
                self.check_space()?;
            }
        }
        if !found.has_stayed {
            self.check_grants(request, Some(identity.uuid))?;
        }
        let path = wanted.shared_reservations.as_ref().unwrap_or(&own);
        if !path.exists() && own.exists() {
            bail!(
                "its reservations are still in {}. Move that to {}",
                own.display(),
                path.display()
            );
        }
        let store_location = StoreLocation {
            path,
            identity,
            must_exist: needs_store,
            is_known: found.is_known,
            retired: found.was_retired.then_some(&found.file),
            request,
        };
        let storage = match backend {
            None => store_location.check().map(|()| None)?,
            Some(backend) => {
                let mut storage = Storage::new(backend);
                storage.drives = storage.backend.watch_health();
                if *path == own {
                    durable::create_folder(own.parent().unwrap_or(&own))?;
                }
                if !path.exists() {
                    self.undo.push(UndoAction::Restore(path.clone(), None))?;
                }
                storage.reservations = Some(store_location.open(timeout, &mut self.warnings)?);
                Some(storage)
            }
        };
        let mut last = File::open(path).ok().and_then(Session::read);
        let keeps_root = self.config.user.is_none();
        if let Some(changed) = contents::change(request, &info, &found, last, keeps_root) {
            let is_accepted = request.keeps_identifiers() || wanted.is_promotable && !needs_store;
            if !is_accepted {
                return Err(changed.into());
            }
            last = None;
        }
        // A copy of the drive may lack some writes, so it does not continue the last session.
        let last = last.filter(|_| !is_own || !found.is_new);
        let mut export = export(wanted, identity, storage, geometry);
        let timeout = self.retry_deadline.map_or(drive::LOCK_TIMEOUT, |_| SHORT_FLUSH_TIMEOUT);
        OpenDrive::begin(&mut export, last, timeout, &mut self.undo, &mut self.warnings)?;
        if needs_space {
            self.count_space();
        }
        if self.folder.is_some() || self.is_successor {
            notes::log_cache(wanted, &info);
        }
        self.warnings.extend(notes::of_drive(wanted, &info, geometry));
        self.warnings.extend(self.state.record_drive(request, found));
        Ok(export)
    }

    fn check_grants(&self, request: LoadRequest<'_>, uuid: Option<Uuid>) -> Result<()> {
        let subsystem = self.config.subsystem(request.nqn);
        subsystem.map_or(Ok(()), |subsystem| self.state.check_grants(request, subsystem, uuid))
    }

    fn check_free(&self, action: &LoadAction<'_>, wanted: &Namespace) -> Result<(), Refusal> {
        let Some(own) = action.footprint() else { return Ok(()) };
        if let Some((_, path)) = self.footprints.iter().find(|other| own.overlaps(&other.0)) {
            return Err(Refusal::Twice(path.clone()));
        }
        let Footprint::Existing(extent) = &own else { return Ok(()) };
        let users = self.users.get_or_init(Users::scan);
        let ignored = self.is_successor.then(|| Folder::owner(&self.state_dir, users)).flatten();
        match users.holders(extent).find(|&user| Some(user) != ignored) {
            Some(&User::Locker { pid, ref name })
                if name == "farblockd" && wanted.is_shared() && !wanted.is_promotable =>
            {
                Err(Refusal::ActiveElsewhere { pid, group: wanted.ana_group })
            }
            holder => holder.map_or(Ok(()), |user| Err(Refusal::InUse(user.clone()))),
        }
    }
}

/// Maps memory with room to grow. That costs only address space, unless the machine limits
/// overcommit.
fn allocate(bytes: u64) -> Result<Storage> {
    let capacity = usize::try_from(bytes.saturating_mul(16).max(16 << 30))?;
    let memory = MemoryDisk::with_capacity(bytes as usize, capacity)
        .or_else(|_| MemoryDisk::new(bytes as usize));
    let memory =
        memory.map_err(|error| anyhow!("cannot map {}: {error}. Ask for less", Size(bytes)))?;
    Ok(Storage::new(Arc::new(memory)))
}
