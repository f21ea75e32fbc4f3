//! From a configuration to open drives with saved identifiers, one namespace at a time.
//!
//! A [`Loader`] that has the state folder claims, creates and saves. One that hasn't makes the same
//! checks as far as looking allows, and changes nothing.

mod contents;
mod grants;
pub mod journal;
mod namespace;
mod notes;
mod offline;
mod open_drive;
mod room;
mod step;
#[cfg(test)]
mod tests;
mod undo;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock_target_core::export::{Geometry, Medium, NamespaceExport, Storage, SubsystemExport};
use tracing::{error, warn};

use self::contents::Changed;
pub use self::contents::accept_command;
pub use self::grants::Reading;
pub use self::offline::{Offline, Outage};
pub use self::open_drive::{Fault, OpenDrive, copy_command};
use self::room::Room;
use self::step::{Footprint, Step};
pub use self::undo::{Deed, Undo};
use crate::config::{Config, Namespace, Source, Subsystem};
use crate::drive::{self, Extent, Users};
use crate::state::{Adoption, Folder, Identity, State, Subject};
use crate::user;

/// How long a running daemon waits for the writes of another target that has just died.
pub const LIVE_PATIENCE: Duration = Duration::from_secs(20);

/// How long a drive may take over a flush that nobody has asked for, while other changes wait.
pub const BRIEF_PATIENCE: Duration = Duration::from_secs(5);

/// What a configuration is loaded for.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Start,
    Reload,
    /// A subcommand, or another call of the API, has edited it.
    Call,
}

pub struct Loader<'a> {
    config: &'a Config,
    pub state: State,
    state_dir: PathBuf,
    folder: Option<&'a Folder>,
    /// When to stop waiting for drives that a dead process still has.
    deadline: Instant,
    /// If it works unasked, when it is to stop taking up more drives and let other changes in.
    pub turn_end: Option<Instant>,
    users: OnceCell<Users>,
    /// The drives that namespaces have, with their paths.
    footprints: Vec<(Footprint, String)>,
    /// What may surprise the operator.
    pub warnings: Vec<String>,
    /// Whether it looks on behalf of a daemon that would replace the one on its state folder.
    is_successor: bool,
    pub undo: Undo,
    pub occasion: Occasion,
    /// Whether [`Loader::load_all`] lets changed drives keep their identifiers.
    keeps_identifiers: bool,
    room: Room,
    /// Some namespace must not be served unless the state is saved.
    pub has_new_identifiers: bool,
}

/// Makes the checks of a start, and changes nothing. What the daemon that is running on the same
/// state folder holds counts as free.
pub fn check(config: &Config) -> Result<()> {
    check_machine(config)?;
    let mut loader = Loader { is_successor: true, ..Loader::looking(config)? };
    journal::foresee(config, &loader.state_dir, &mut loader.state)?;
    let loaded = loader.load_all(None);
    loader.log_warnings();
    loaded.map(drop)
}

/// Refuses what a start without a configuration file would, before anything is locked or made.
pub fn look(config: &Config, keeps_identifiers: bool) -> Result<()> {
    match (Loader { keeps_identifiers, ..Loader::looking(config)? }).load_all(None) {
        // The start refuses that too, and records a truncation.
        Err(error) if error.is::<Changed>() => Ok(()),
        loaded => loaded.map(drop),
    }
}

/// Loads a configuration for a start, and saves its identifiers. If they cannot be saved, what is on
/// record already is served.
pub fn start<'a>(
    config: &'a Config,
    folder: &'a Folder,
    keeps_identifiers: bool,
) -> Result<(Loader<'a>, Vec<SubsystemExport>, Offline)> {
    journal::recover(config, folder)?;
    let mut failure = None;
    loop {
        let mut loader =
            Loader { keeps_identifiers, ..Loader::claiming(config, folder, drive::PATIENCE)? };
        loader.room.failure = failure.take();
        let mut offline = Offline::new();
        let exports = loader.load_all(config.file.is_some().then_some(&mut offline))?;
        if config.file.is_some() {
            loader.state.retire_all_but(config);
        }
        loader.log_warnings();
        if let Err(error) = loader.save() {
            warn!("{error:#}");
            // The second time, nothing new is let in.
            if loader.has_new_identifiers {
                failure = Some(format!("{error:#}"));
                continue;
            }
        }
        return Ok((loader, exports, offline));
    }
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
            turn_end: None,
            users,
            footprints,
            warnings,
            is_successor,
            undo,
            occasion: Occasion::Start,
            keeps_identifiers: false,
            room: Room::default(),
            has_new_identifiers: false,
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
                let subject = Subject { nqn, wanted, adoption: None, may_shrink: false };
                match (self.namespace_at_start(subject), &mut offline) {
                    (Ok(namespace), _) => export.namespaces.push(namespace),
                    (Err(error), None) => return Err(error),
                    (Err(error), Some(offline)) => {
                        let outage = self.outage(nqn, wanted, &error);
                        let reason = &outage.reason;
                        error!(subsystem = %nqn, namespace = id, reason, "namespace {id} of {nqn} is offline: {reason}");
                        offline.insert((nqn.clone(), id), outage);
                    }
                }
            }
            exports.push(export);
        }
        Ok(exports)
    }

    /// `serve --keep-identifiers` stands for `farblockd adopt` of each drive that needs it.
    fn namespace_at_start(&mut self, subject: Subject<'_>) -> Result<NamespaceExport> {
        if !self.keeps_identifiers {
            return self.namespace(subject);
        }
        let adoption = Some(Adoption { keep_identifiers: true, reset_reservations: false });
        let adopted = Subject { adoption, may_shrink: true, ..subject };
        if self.config.file.is_none() {
            return self.namespace(adopted).or_else(|_| self.namespace(subject));
        }
        // Here the operator has named no drive, and device names can swap at any boot.
        let is_file = subject.wanted.path().is_some_and(Path::is_file);
        match self.namespace(subject) {
            Err(error) if is_file || error.is::<Changed>() => {
                self.namespace(adopted).or(Err(error))
            }
            loaded => loaded,
        }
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
        let deeds = self.state.unsaved().map(|(path, before)| Deed::Wrote(path, before));
        self.undo.note_all(deeds.collect())?;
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
}

fn refused(namespace: &Namespace) -> String {
    namespace.at_origin(&format!("cannot export {}", namespace.label()))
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
