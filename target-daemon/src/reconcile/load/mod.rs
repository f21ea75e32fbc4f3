//! From a configured namespace to a locked drive with saved identifiers.
//!
//! A [`Loader`] that has the state folder locks drives, creates files and saves records. One that
//! only inspects makes the same checks as far as it can, and changes nothing.

mod action;
mod contents;
pub mod intent_log;
mod namespace;
mod offline;
mod open_drive;
mod own_files;
mod resources;
mod undo;

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farblock_backend::drive::Users;
use farblock_target_core::Target;
use farblock_target_core::export::{Geometry, NamespaceExport, SubsystemExport};
use tracing::warn;

#[cfg(test)]
pub use self::action::check_creatable;
pub use self::action::leads_to;
use self::action::{Footprint, Footprints, LoadAction};
pub use self::contents::{ContentsChanged, accept_command};
pub use self::offline::{Offline, Outage, lost_copy, lost_file};
pub use self::open_drive::{Fault, OpenDrive};
use self::own_files::OwnFiles;
use self::resources::ResourceUse;
pub use self::resources::spare_descriptors;
pub use self::undo::Undo;
use crate::config::{Config, Namespace, Subsystem};
use crate::state::{Folder, Identity, LoadRequest, State};

/// How long a change waits for a drive: for the writes of a target that has just died, or a flush.
pub const CHANGE_DRIVE_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a drive may take over a flush that the operator did not ask for, while changes wait.
pub const SHORT_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    Start,
    Reload,
    /// A call of the control API has edited it.
    Call,
}

pub struct Loader<'a> {
    pub config: &'a Config,
    pub trigger: Trigger,
    pub state: State,
    /// `None` if the loader only inspects.
    folder: Option<&'a Folder>,
    /// The loader inspects on behalf of a daemon that would replace the one on its state folder.
    pub is_successor: bool,
    /// When to stop waiting for drives that a dead process still has locked.
    lock_deadline: Instant,
    /// When a background retry must stop trying more drives, to let other changes in.
    pub retry_deadline: Option<Instant>,
    users: OnceCell<Users>,
    own_files: OnceCell<OwnFiles>,
    footprints: Footprints,
    resources: ResourceUse,
    /// Why the state folder can take no new record, if an earlier save has shown that.
    pub save_failure: Option<String>,
    /// Some namespace must not be served unless the state is saved.
    pub has_new_identifiers: bool,
    pub warnings: Vec<String>,
    pub undo: Undo,
}

impl<'a> Loader<'a> {
    pub fn inspecting(config: &'a Config) -> Result<Self> {
        Ok(Self::with_state(config, State::read(&config.locations.state_dir()?)?))
    }

    pub fn locking(config: &'a Config, folder: &'a Folder, timeout: Duration) -> Result<Self> {
        let loader = Self::with_state(config, State::read(&folder.path)?);
        Ok(Self { folder: Some(folder), lock_deadline: Instant::now() + timeout, ..loader })
    }

    /// A loader that only inspects, and goes by `state` instead of reading the state folder.
    pub fn with_state(config: &'a Config, state: State) -> Self {
        Self {
            config,
            trigger: Trigger::Start,
            state,
            folder: None,
            is_successor: false,
            lock_deadline: Instant::now(),
            retry_deadline: None,
            users: OnceCell::new(),
            own_files: OnceCell::new(),
            footprints: Footprints::default(),
            resources: ResourceUse::default(),
            save_failure: None,
            has_new_identifiers: false,
            warnings: Vec::new(),
            undo: Undo::default(),
        }
    }

    /// A subsystem with no namespaces or grants yet. `served` is what hosts know of it already.
    pub fn subsystem(
        &mut self,
        wanted: &Subsystem,
        served: Option<&SubsystemExport>,
    ) -> Result<SubsystemExport> {
        let (nqn, serial) = self.state.subsystem(wanted, served.map(|it| &*it.serial))?;
        self.state.update_grants(&nqn, wanted);
        let mut export = SubsystemExport::new(nqn, serial, wanted.access.clone(), Vec::new());
        export.controller_ids = wanted.controller_ids.clone().unwrap_or(export.controller_ids);
        (export.model, export.host_limits) = (wanted.model.clone(), wanted.host_limits.clone());
        (export.terms, export.listeners) = (wanted.terms.clone(), wanted.listeners.clone());
        Ok(export)
    }

    /// Keeps the namespaces that are loaded from now on off the drives that `target` has.
    pub fn reserve_drives(&mut self, target: &Target, exports: &[SubsystemExport]) {
        for SubsystemExport { nqn, namespaces, .. } in exports {
            for export in namespaces {
                let extent = target.backend(nqn, export.id).and_then(|it| it.extent());
                self.footprints.add(extent.map(Footprint::Existing), export.label.clone());
            }
        }
    }

    /// Locks or creates the drive of a namespace. A failure leaves nothing behind.
    pub fn open(&mut self, request: LoadRequest<'_>) -> Result<NamespaceExport> {
        let mut open = || self.load(request, &LoadAction::new(request.wanted)?);
        open().with_context(|| cannot_export(request.wanted))
    }

    /// Describes a namespace from its configuration alone, and leaves its drive to another target.
    pub fn stand_by(&mut self, request: LoadRequest<'_>) -> Result<NamespaceExport> {
        let bytes = request.wanted.bytes().expect("a shared namespace has a configured size");
        let loaded = self.load(request, &LoadAction::StandBy { bytes });
        loaded.with_context(|| cannot_export(request.wanted))
    }

    /// Locks a drive that another target may have served, and reads its reservations. This never
    /// creates the drive, and creates the reservation store only with `init`.
    pub fn take_over(&mut self, request: LoadRequest<'_>, init: bool) -> Result<NamespaceExport> {
        let request = LoadRequest { needs_store: !init, ..request };
        let mut take = || match LoadAction::new(request.wanted)? {
            action @ LoadAction::Open { .. } => self.load(request, &action),
            _ => bail!("it does not exist. Check the path"),
        };
        take().with_context(|| cannot_export(request.wanted))
    }

    /// Puts the changed records on stable media.
    pub fn save(&mut self) -> Result<()> {
        let Some(folder) = self.folder else { return Ok(()) };
        self.undo.preserve(self.state.unsaved_files())?;
        self.state.save(folder)
    }

    pub fn log_warnings(&mut self) {
        self.warnings.drain(..).for_each(|warning| warn!("{warning}"));
    }

    /// Keeps all that the loader has done. Dropping the loader instead undoes it.
    pub fn finish(self) -> State {
        self.undo.discard();
        self.state
    }
}

fn cannot_export(namespace: &Namespace) -> String {
    namespace.at_origin(&format!("cannot export {}", namespace.label()))
}

/// A namespace with no storage yet, and a plain geometry.
fn export(wanted: &Namespace, identity: Identity, bytes: u64) -> NamespaceExport {
    let geometry = Geometry::plain(identity.block_bytes, bytes);
    let mut export = NamespaceExport::new(wanted.id, identity.uuid, None, geometry);
    (export.label, export.nguid) = (wanted.label(), identity.nguid.into_bytes());
    (export.read_only, export.write_cache) = (wanted.read_only, wanted.write_cache);
    (export.ana_group, export.limits) = (wanted.ana_group, wanted.limits);
    export.max_depth = wanted.max_depth;
    export
}
