//! Loading one namespace: claiming its drive, and finding its identifiers and reservations.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use farblock_fabric::{Disk, MemoryDisk, Size};
use farblock_target_core::export::{Geometry, Medium, NamespaceExport, Storage};
use tracing::info;

use super::step::{Footprint, Step, check_whole};
use super::{BRIEF_PATIENCE, Deed, Loader, OpenDrive, contents, export, notes};
use crate::config::Namespace;
use crate::drive::{self, BLOCK_BYTES, Facts, Refusal, User, Users, generic};
use crate::state::reservations::{self, Place};
use crate::state::session::Session;
use crate::state::{self, Folder, Subject};

impl Loader<'_> {
    pub(super) fn load(
        &mut self,
        subject: Subject<'_>,
        step: &Step<'_>,
        needs_store: bool,
    ) -> Result<NamespaceExport> {
        let wanted = subject.wanted;
        self.check_descriptors(wanted)?;
        let mark = self.undo.mark();
        let export =
            self.open(subject, step, needs_store).inspect_err(|_| self.undo.back_to(mark))?;
        self.count_descriptors(wanted);
        self.footprints.extend(step.footprint().map(|it| (it, wanted.label())));
        Ok(export)
    }

    fn open(
        &mut self,
        subject: Subject<'_>,
        step: &Step<'_>,
        needs_store: bool,
    ) -> Result<NamespaceExport> {
        let wanted = subject.wanted;
        // What another target can take over has all of its identifiers configured.
        let is_own = wanted.shared_reservations.is_none();
        self.check_free(step, wanted)?;
        let patience = self.deadline.saturating_duration_since(Instant::now());
        let (facts, disk) = match (step, self.folder) {
            (&(Step::Allocate { bytes } | Step::StandBy { bytes }), folder) => {
                let allocates = folder.is_some() && matches!(step, Step::Allocate { .. });
                let has_new_serial = self.state.has_new_serial(subject.nqn);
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
            (&Step::Create { bytes, .. }, None) => {
                self.state.permit_creation(subject)?;
                if is_own {
                    self.check_space()?;
                    self.count_space();
                }
                let identity = self.state.unrecorded(wanted)?;
                let geometry =
                    Geometry::plain(wanted.block_bytes.unwrap_or(*BLOCK_BYTES.start()), bytes);
                return Ok(export(wanted, identity, None, geometry));
            }
            (Step::Open { facts, .. }, None) => (facts.clone(), None),
            (Step::Open { path, block_device, .. }, Some(_)) => {
                let file = drive::claim(
                    block_device.as_deref().unwrap_or(path),
                    wanted.read_only,
                    patience,
                )?;
                // The path may have changed since it was inspected. The descriptor can't.
                let facts = Facts::of(&file, wanted.read_only)?;
                let passthrough =
                    block_device.as_ref().map(|_| generic::open(path, &file, wanted.read_only));
                let mut disk = Disk::from(OwnedFd::from(file));
                if let Some(passthrough) = passthrough {
                    disk = disk.with_passthrough(passthrough?);
                }
                (facts, Some(disk))
            }
            (&Step::Create { path, bytes }, Some(_)) => {
                self.state.permit_creation(subject)?;
                if is_own {
                    self.check_space()?;
                }
                let file = self.undo.create(path, bytes)?;
                let facts = Facts::of(&file, wanted.read_only)?;
                check_whole(bytes, wanted.block_bytes.unwrap_or(facts.least_block_bytes))?;
                info!("created {} with {}", path.display(), Size(bytes));
                (facts, Some(OwnedFd::from(file).into()))
            }
        };
        if let Some(bytes) = wanted.bytes().filter(|_| !is_own) {
            ensure!(
                bytes == facts.bytes,
                "it holds {} bytes, and `size` says {bytes}. Check the path, or set size on both \
                 targets",
                facts.bytes
            );
        }
        let finding = self.state.identify(subject, &facts)?;
        let identity = finding.identity;
        let own = reservations::own_path(&self.state_dir, identity.uuid);
        if is_own {
            self.check_not_truncated(subject, &facts, &finding, &own)?;
        }
        let geometry = facts.geometry(identity.block_bytes)?;
        let needs_space = is_own && (finding.is_new || self.state.has_new_serial(subject.nqn));
        if matches!(step, Step::Open { .. }) {
            self.check_not_left_over(subject, &facts, &finding)?;
            if needs_space {
                self.check_space()?;
            }
        }
        let path = wanted.shared_reservations.as_ref().unwrap_or(&own);
        if !path.exists() && own.exists() {
            bail!(
                "its reservations are still in {}. Move that to {}",
                own.display(),
                path.display()
            );
        }
        let place = Place {
            path,
            identity,
            must_exist: needs_store,
            is_known: finding.is_known,
            retired: finding.was_retired.then_some(&finding.file),
            subject,
        };
        let storage = match disk {
            None => place.check().map(|()| None)?,
            Some(disk) => {
                let drives = drive::health::watch(&disk);
                let medium =
                    if facts.is_device { Medium::Device(disk) } else { Medium::File(disk) };
                let mut storage = Storage::from(medium);
                storage.drives = drives;
                if *path == own {
                    state::create_folder(own.parent().unwrap_or(&own))?;
                }
                if !path.exists() {
                    self.undo.note(Deed::Wrote(path.clone(), None))?;
                }
                storage.reservations = Some(place.open(patience, &mut self.warnings)?);
                Some(storage)
            }
        };
        let mut last = File::open(path).ok().and_then(Session::read);
        let keeps_root = self.config.user.is_none();
        if let Some(changed) = contents::change(subject, &facts, &finding, last, keeps_root) {
            let is_accepted = subject.keeps_identifiers() || wanted.is_promotable && !needs_store;
            if !is_accepted {
                return Err(changed.into());
            }
            last = None;
        }
        // A copy of the drive may lack writes.
        let last = last.filter(|_| !is_own || !finding.is_new);
        let mut export = export(wanted, identity, storage, geometry);
        let patience = self.turn_end.map_or(drive::PATIENCE, |_| BRIEF_PATIENCE);
        OpenDrive::begin(&mut export, last, patience, &mut self.undo, &mut self.warnings)?;
        if needs_space {
            self.count_space();
        }
        if self.folder.is_some() || self.is_successor {
            notes::log_cache(wanted, &facts);
        }
        self.warnings.extend(notes::of_drive(wanted, &facts, geometry));
        self.warnings.extend(self.state.enter(subject, finding));
        Ok(export)
    }

    fn check_free(&self, step: &Step<'_>, wanted: &Namespace) -> Result<(), Refusal> {
        let Some(own) = step.footprint() else { return Ok(()) };
        if let Some((_, path)) = self.footprints.iter().find(|other| own.overlaps(&other.0)) {
            return Err(Refusal::Twice(path.clone()));
        }
        let Footprint::Existing(extent) = &own else { return Ok(()) };
        let users = self.users.get_or_init(Users::survey);
        let ignored = self.is_successor.then(|| Folder::owner(&self.state_dir, users)).flatten();
        match users.holders(extent).find(|&user| Some(user) != ignored) {
            Some(&User::Locker { pid, ref name })
                if name == "farblockd"
                    && wanted.shared_reservations.is_some()
                    && !wanted.is_promotable =>
            {
                Err(Refusal::ActiveElsewhere { pid, group: wanted.ana_group })
            }
            holder => holder.map_or(Ok(()), |user| Err(Refusal::InUse(user.clone()))),
        }
    }
}

/// With room to grow, which costs only addresses, unless the machine counts those.
fn allocate(bytes: u64) -> Result<Storage> {
    let room = usize::try_from(bytes.saturating_mul(16).max(16 << 30))?;
    let memory = MemoryDisk::new(room).or_else(|_| MemoryDisk::new(bytes as usize));
    let memory =
        memory.map_err(|error| anyhow!("cannot map {}: {error}. Ask for less", Size(bytes)))?;
    Ok(Medium::Memory(memory).into())
}
