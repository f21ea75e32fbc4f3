//! From a configuration to open drives with saved identifiers, one namespace at a time.
//!
//! A [`Loader`] that has the state folder claims, creates and saves. One that hasn't makes the same
//! checks as far as looking allows, and changes nothing.

mod grants;
mod notes;
mod step;
#[cfg(test)]
mod tests;
mod undo;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use farblock_fabric::{Disk, MemoryDisk, Size};
use farblock_nvme::Nqn;
use farblock_target::export::{Geometry, Medium, NamespaceExport, Storage, SubsystemExport};
use tracing::{error, info, warn};

pub use self::grants::Reading;
use self::step::{Footprint, Step, check_whole};
pub use self::undo::{Deed, Undo};
use crate::config::{Config, Namespace, Source, Subsystem};
use crate::drive::{self, BLOCK_BYTES, Extent, Facts, Refusal, User, Users, generic};
use crate::state::reservations::{self, Place};
use crate::state::{self, Folder, Identity, State, Subject};
use crate::user;

/// How long a running daemon waits for the writes of another target that has just died.
pub const LIVE_PATIENCE: Duration = Duration::from_secs(20);

/// Why each namespace that is configured and not served is so.
pub type Offline = BTreeMap<(Nqn, u32), String>;

pub struct Loader<'a> {
    config: &'a Config,
    pub state: State,
    state_dir: PathBuf,
    folder: Option<&'a Folder>,
    /// When to stop waiting for drives that a dead process still has.
    deadline: Instant,
    users: OnceCell<Users>,
    /// The drives that namespaces have, with their paths.
    footprints: Vec<(Footprint, String)>,
    /// What may surprise the operator.
    pub warnings: Vec<String>,
    /// Whether it looks on behalf of a daemon that would replace the one on its state folder.
    is_successor: bool,
    pub undo: Undo,
}

/// Makes the checks of a start, and changes nothing. What the daemon that is running on the same
/// state folder holds counts as free.
pub fn check(config: &Config) -> Result<()> {
    check_machine(config)?;
    let mut loader = Loader { is_successor: true, ..Loader::looking(config)? };
    let loaded = loader.load_all(None);
    loader.log_warnings();
    loaded.map(drop)
}

pub fn check_machine(config: &Config) -> Result<()> {
    let allowed = farblock_fabric::cores::allowed()?;
    if let Some(core) = config.cores.iter().find(|core| !allowed.contains(core)) {
        bail!("cores: this process may not run on core {core}. Remove it");
    }
    user::find(config)?;
    config.listeners.iter().try_for_each(|(listener, _)| Ok(listener.resolve().map(drop)?))
}

impl<'a> Loader<'a> {
    pub fn looking(config: &'a Config) -> Result<Self> {
        let state_dir = config.places.state_dir()?;
        Ok(Self::with(config, &state_dir, State::read(&state_dir)?))
    }

    pub fn claiming(config: &'a Config, folder: &'a Folder, patience: Duration) -> Result<Self> {
        let loader = Self::with(config, folder.path(), State::read(folder.path())?);
        Ok(Self { folder: Some(folder), deadline: Instant::now() + patience, ..loader })
    }

    /// One that looks, and goes by `state` instead of reading the folder.
    pub fn with(config: &'a Config, state_dir: &Path, state: State) -> Self {
        let (users, footprints, is_successor, undo) = Default::default();
        let state_dir = state_dir.to_owned();
        let (folder, deadline, warnings) = (None, Instant::now(), Vec::new());
        Self {
            config,
            state,
            state_dir,
            folder,
            deadline,
            users,
            footprints,
            warnings,
            is_successor,
            undo,
        }
    }

    /// Loads the whole configuration. With `offline`, a namespace that is refused is entered there
    /// and left out. Otherwise it is an error, as is any damage to the state.
    pub fn load_all(&mut self, mut offline: Option<&mut Offline>) -> Result<Vec<SubsystemExport>> {
        for damage in self.state.damage() {
            ensure!(offline.is_some(), damage);
            warn!("{damage}");
        }
        if self.config.subsystems.is_empty() {
            let advice = "Add a [[subsystem]], or run `farblockd subsystem add`";
            self.warnings.push(format!("there is nothing to serve yet. {advice}"));
        }
        let mut exports = Vec::new();
        for subsystem in &self.config.subsystems {
            let mut export = self.subsystem(subsystem, None)?;
            self.warnings.extend(notes::of_access(&export.nqn, &export.access));
            let reading = if offline.is_some() { Reading::Try } else { Reading::Must };
            export.grants = self.grants(subsystem, |_| reading)?;
            self.note_idle_ids(subsystem);
            for wanted in &subsystem.namespaces {
                let (nqn, id) = (&export.nqn, wanted.id);
                match (
                    self.namespace(Subject { nqn, wanted, adoption: None, may_shrink: false }),
                    &mut offline,
                ) {
                    (Ok(namespace), _) => export.namespaces.push(namespace),
                    (Err(error), None) => return Err(error),
                    (Err(error), Some(offline)) => {
                        let reason = format!("{error:#}");
                        error!(subsystem = %nqn, namespace = id, reason, "namespace {id} of {nqn} is offline: {reason}");
                        offline.insert((nqn.clone(), id), reason);
                    }
                }
            }
            exports.push(export);
        }
        Ok(exports)
    }

    /// A subsystem with no namespaces or grants yet. `served` is what hosts know of it already.
    pub fn subsystem(
        &mut self,
        wanted: &Subsystem,
        served: Option<&SubsystemExport>,
    ) -> Result<SubsystemExport> {
        let (nqn, serial) = self.state.subsystem(wanted, served.map(|it| &*it.serial))?;
        let mut export = SubsystemExport::new(nqn, serial, wanted.access.clone(), Vec::new());
        export.controller_ids = wanted.controller_ids.clone().unwrap_or(export.controller_ids);
        (export.model, export.host_limits) = (wanted.model.clone(), wanted.host_limits.clone());
        export.terms = wanted.terms.clone();
        Ok(export)
    }

    /// Keeps other namespaces off a drive that this daemon has.
    pub fn reserve(&mut self, medium: &Medium, label: &str) {
        let extent = Extent::of_medium(medium);
        self.footprints.extend(extent.map(|it| (Footprint::Existing(it), label.to_owned())));
    }

    /// One that fails leaves nothing behind.
    pub fn namespace(&mut self, subject: Subject<'_>) -> Result<NamespaceExport> {
        let step = match subject.wanted.source {
            Source::Path { create_bytes: Some(bytes), .. }
                if self.config.stands_by(subject.wanted) =>
            {
                Ok(Step::StandBy { bytes })
            }
            _ => Step::new(subject.wanted),
        };
        let loaded = step.map_err(Into::into).and_then(|step| self.load(subject, &step, false));
        loaded.with_context(|| refused(subject.wanted))
    }

    /// Claims a drive that another target may have served, and reads its reservations. The drive is
    /// never created, and they are only with `init`.
    pub fn take_over(&mut self, subject: Subject<'_>, init: bool) -> Result<NamespaceExport> {
        let mut take = || match Step::new(subject.wanted)? {
            step @ Step::Open { .. } => self.load(subject, &step, !init),
            _ => bail!("it does not exist. Check the path"),
        };
        take().with_context(|| refused(subject.wanted))
    }

    /// The identifiers are on stable media when this returns.
    pub fn save(&mut self) -> Result<()> {
        let Some(folder) = self.folder else { return Ok(()) };
        self.state.unsaved().for_each(|(path, before)| self.undo.note(Deed::Wrote(path, before)));
        self.state.save(folder)
    }

    pub fn log_warnings(&mut self) {
        self.warnings.drain(..).for_each(|warning| warn!("{warning}"));
    }

    /// Nothing is to be undone.
    pub fn finish(self) -> State {
        self.undo.keep();
        self.state
    }

    fn load(
        &mut self,
        subject: Subject<'_>,
        step: &Step<'_>,
        needs_store: bool,
    ) -> Result<NamespaceExport> {
        let (wanted, mut undo) = (subject.wanted, Undo::default());
        self.check_free(step, wanted)?;
        let patience = self.deadline.saturating_duration_since(Instant::now());
        let (facts, disk) = match (step, self.folder) {
            (&(Step::Allocate { bytes } | Step::StandBy { bytes }), folder) => {
                let allocates = folder.is_some() && matches!(step, Step::Allocate { .. });
                let storage = allocates.then(|| allocate(bytes)).transpose()?;
                let identity = self.state.unrecorded(wanted)?;
                return Ok(export(
                    wanted,
                    identity,
                    storage,
                    Geometry::plain(identity.block_bytes, bytes),
                ));
            }
            (&Step::Create { bytes, .. }, None) => {
                self.state.permit_creation(subject)?;
                let identity = self.state.unrecorded(wanted)?;
                self.footprints.extend(step.footprint().map(|it| (it, wanted.label())));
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
                let file = drive::create(path, bytes)?;
                undo.note(Deed::Wrote(path.to_owned(), None));
                let facts = Facts::of(&file, wanted.read_only)?;
                check_whole(bytes, wanted.block_bytes.unwrap_or(facts.least_block_bytes))?;
                info!("created {} with {}", path.display(), Size(bytes));
                (facts, Some(OwnedFd::from(file).into()))
            }
        };
        if let Some(bytes) = wanted.bytes().filter(|_| wanted.shared_reservations.is_some()) {
            ensure!(
                bytes == facts.bytes,
                "it holds {} bytes, and `size` says {bytes}. Check the path, or set size on both \
                 targets",
                facts.bytes
            );
        }
        let finding = self.state.identify(subject, &facts)?;
        let (identity, geometry) =
            (finding.identity, facts.geometry(finding.identity.block_bytes)?);
        let own = reservations::own_path(&self.state_dir, identity.uuid);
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
                    undo.note(Deed::Wrote(path.clone(), None));
                }
                storage.reservations = Some(place.open(patience, &mut self.warnings)?);
                Some(storage)
            }
        };
        if self.folder.is_some() || self.is_successor {
            notes::log_cache(wanted, &facts);
        }
        self.warnings.extend(notes::of_drive(wanted, &facts, geometry));
        self.warnings.extend(self.state.enter(subject, finding));
        self.undo.append(undo);
        self.footprints.extend(step.footprint().map(|it| (it, wanted.label())));
        Ok(export(wanted, identity, storage, geometry))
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

fn refused(namespace: &Namespace) -> String {
    namespace.at_origin(&format!("cannot export {}", namespace.label()))
}

/// With room to grow, which costs only addresses, unless the machine counts those.
fn allocate(bytes: u64) -> Result<Storage> {
    let room = usize::try_from(bytes.saturating_mul(16).max(16 << 30))?;
    let memory = MemoryDisk::new(room).or_else(|_| MemoryDisk::new(bytes as usize));
    let memory =
        memory.map_err(|error| anyhow!("cannot map {}: {error}. Ask for less", Size(bytes)))?;
    Ok(Medium::Memory(memory).into())
}

fn export(
    wanted: &Namespace,
    identity: Identity,
    storage: Option<Storage>,
    geometry: Geometry,
) -> NamespaceExport {
    let mut export = NamespaceExport::new(wanted.id, identity.uuid, storage, geometry);
    (export.label, export.nguid) = (wanted.label(), identity.nguid.into_bytes());
    (export.read_only, export.write_cache) = (wanted.read_only, wanted.write_cache);
    (export.ana_group, export.limits) = (wanted.ana_group, wanted.limits);
    export
}
