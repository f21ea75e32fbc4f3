//! Loading one namespace: locking its drive, and finding its identifiers and reservations.

use std::fs::File;
use std::sync::Arc;
use std::sync::Once;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farblock_backend::MemoryDisk;
use farblock_backend::drive::{self, DriveInfo, Refusal, User, Users};
use farblock_fabric::Size;
use farblock_target_core::export::{NamespaceExport, Storage, WriteCache};
use tracing::info;

use super::action::{Footprint, LoadAction};
use super::{Loader, OpenDrive, OwnFiles, SHORT_FLUSH_TIMEOUT, Trigger, contents, export};
use crate::config::Namespace;
use crate::state::reservations::StoreLocation;
use crate::state::session::Session;
use crate::state::{Folder, LoadRequest};
use crate::sys::durable;

impl Loader<'_> {
    pub(super) fn load(
        &mut self,
        request: LoadRequest<'_>,
        action: &LoadAction<'_>,
    ) -> Result<NamespaceExport> {
        let wanted = request.wanted;
        if let Some(path) = wanted.path() {
            self.own_files
                .get_or_init(|| OwnFiles::new(self.config, &self.state.dir))
                .check(path)?;
        }
        self.check_descriptors(wanted)?;
        self.check_free(action, wanted)?;
        let mark = self.undo.mark();
        let loaded = self.try_load(request, action);
        let export = loaded.inspect_err(|_| self.undo.roll_back_to(mark))?;
        self.count_descriptors(wanted);
        self.footprints.add(action.footprint(), wanted.label());
        Ok(export)
    }

    fn try_load(
        &mut self,
        request: LoadRequest<'_>,
        action: &LoadAction<'_>,
    ) -> Result<NamespaceExport> {
        let wanted = request.wanted;
        // A shared namespace has all of its identifiers configured.
        let (is_own, locks) = (!wanted.is_shared(), self.folder.is_some());
        let has_new_serial = self.state.new_serials.contains(request.nqn);
        let timeout = self.lock_deadline.saturating_duration_since(Instant::now());
        let (info, backend) = match *action {
            LoadAction::Allocate { bytes } | LoadAction::StandBy { bytes } => {
                self.state.check_grants(request, self.config, wanted.uuid)?;
                if has_new_serial {
                    self.check_space()?;
                }
                let allocates = locks && matches!(action, LoadAction::Allocate { .. });
                let storage = allocates.then(|| allocate(bytes)).transpose()?;
                let mut export = export(wanted, self.state.unrecorded(wanted)?, bytes);
                export.storage = storage;
                self.has_new_identifiers |= has_new_serial;
                return Ok(export);
            }
            LoadAction::Open { ref info, .. } if !locks => (info.clone(), None),
            LoadAction::Open { path, .. } => {
                let (backend, info) = farblock_backend::open(path, wanted.read_only, timeout)?;
                (info, Some(backend))
            }
            LoadAction::Create { path, bytes } => {
                self.state.check_creation(request, self.trigger == Trigger::Start)?;
                self.state.check_grants(request, self.config, wanted.uuid)?;
                if is_own {
                    self.check_space()?;
                }
                if !locks {
                    if is_own {
                        self.count_space();
                    }
                    return Ok(export(wanted, self.state.unrecorded(wanted)?, bytes));
                }
                let file = self.undo.create(path, bytes)?;
                let mut info = DriveInfo::of(&file, wanted.read_only)?;
                // Only the file itself tells how large its file system's blocks are.
                info.bytes =
                    info.geometry(wanted.block_bytes.unwrap_or(info.min_block_bytes))?.bytes();
                if info.bytes < bytes {
                    file.set_len(info.bytes).and_then(|()| file.sync_all())?;
                }
                info!("created {} with {}", path.display(), Size(info.bytes).exact());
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
        let found = self.state.identify(request, info)?;
        let (identity, info) = (found.identity, &found.info);
        let own = self.state.own_store(identity.uuid);
        if is_own {
            self.check_not_truncated(&found, &own)?;
        }
        let geometry = info.geometry(identity.block_bytes)?;
        let needs_space = is_own && (found.is_new || has_new_serial);
        if matches!(action, LoadAction::Open { .. }) {
            self.check_not_leftover(&found)?;
            if needs_space {
                self.check_space()?;
            }
        }
        if !found.has_stayed {
            self.state.check_grants(request, self.config, Some(identity.uuid))?;
        }
        let path = wanted.shared_reservations.as_ref().unwrap_or(&own);
        if !path.exists() && own.exists() {
            let (own, path) = (own.display(), path.display());
            bail!("its reservations are still in {own}. Move that to {path}");
        }
        let store = StoreLocation { path, drive: &found };
        let unusable = || format!("cannot use its reservations in {}", path.display());
        let mut export = export(wanted, identity, info.bytes);
        export.geometry = geometry;
        if let Some(backend) = backend {
            let storage = export.storage.insert(Storage::new(backend));
            storage.drives = storage.backend.watch_health();
            if *path == own {
                durable::create_folder(own.parent().unwrap_or(&own))?;
            }
            if !path.exists() {
                self.undo.preserve(vec![path.clone()])?;
            }
            let opened = store.open(timeout, &mut self.warnings);
            storage.reservations = Some(opened.with_context(unusable)?);
        } else {
            store.check().with_context(unusable)?;
        }
        let mut last = File::open(path).ok().and_then(Session::read);
        let keeps_root = self.config.user.is_none();
        if let Err(changed) = contents::check(&found, last, keeps_root) {
            let is_accepted =
                request.keeps_identifiers() || wanted.is_promotable && !request.needs_store;
            if !is_accepted {
                return Err(changed);
            }
            last = None;
        }
        // A copy of the drive may lack some writes, so it does not continue the last session.
        let last = last.filter(|_| !is_own || !found.is_new);
        let timeout = self.retry_deadline.map_or(drive::LOCK_TIMEOUT, |_| SHORT_FLUSH_TIMEOUT);
        OpenDrive::begin(&mut export, last, timeout, &mut self.undo, &mut self.warnings)?;
        if needs_space {
            self.count_space();
        }
        self.note_surprises(wanted, info, geometry.bytes());
        self.warnings.extend(self.state.record_drive(found));
        Ok(export)
    }

    /// Warns of a drive that works, but perhaps not as the operator expects.
    fn note_surprises(&mut self, wanted: &Namespace, info: &DriveInfo, served_bytes: u64) {
        let (path, mut warn) = (wanted.label(), |warning| self.warnings.push(warning));
        let differs = |&bytes: &u64| {
            !(info.bytes..info.bytes + u64::from(info.min_block_bytes)).contains(&bytes)
        };
        if let Some(bytes) = wanted.bytes().filter(differs) {
            let (actual, given) = (Size(info.bytes), Size(bytes));
            warn(format!(
                "{path} exists and keeps its {actual}: the size {given} only creates a missing \
                 file. To resize it, run `farblockd namespace resize NQN ID SIZE`"
            ));
        }
        if let tail @ 1.. = info.bytes - served_bytes {
            warn(format!(
                "the last {tail} bytes of {path} are less than a block, and are not served"
            ));
        }
        if !info.direct {
            warn(format!(
                "the file system of {path} refuses O_DIRECT, so its I/O goes through the page cache"
            ));
        }
        // A replicated device never has a unique fingerprint, and its disks get replaced.
        if !info.fingerprint.unique && !wanted.is_promotable {
            warn(format!(
                "{path} has no serial number or birth time, so a replacement may go unnoticed"
            ));
        }
        // Slow write-through is no fault, so it is no warning.
        let is_slow = info.volatile_cache && wanted.write_cache == WriteCache::Through;
        if is_slow && !wanted.read_only && (self.folder.is_some() || self.is_successor) {
            static NOTICE: Once = Once::new();
            NOTICE.call_once(|| {
                info!(
                    "{path} has a volatile write cache, so each write waits for stable media, as \
                     on any other such drive. write_cache = \"back\" (--write-cache back) is \
                     faster, but if this machine loses power, hosts lose the writes that they have \
                     not flushed, and Linux's are never told"
                );
            });
        }
    }

    fn check_free(&self, action: &LoadAction<'_>, wanted: &Namespace) -> Result<(), Refusal> {
        let Some(own) = action.footprint() else { return Ok(()) };
        if let Some(path) = self.footprints.user_of(&own) {
            return Err(Refusal::Twice(path.clone()));
        }
        let Footprint::Existing(extent) = &own else { return Ok(()) };
        let users = self.users.get_or_init(Users::scan);
        let ignored = self.is_successor.then(|| Folder::owner(&self.state.dir, users)).flatten();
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
        .or_else(|_| MemoryDisk::new(bytes as usize))
        .map_err(|error| anyhow!("cannot map {}: {error}. Ask for less", Size(bytes)))?;
    Ok(Storage::new(Arc::new(memory)))
}
