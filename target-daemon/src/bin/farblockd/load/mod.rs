//! From a configuration to open drives with saved identifiers.
//!
//! [`Plan::new`] finds what can be refused by looking. [`Plan::check`] goes on to compare with the
//! state folder, and [`Plan::load`] does that while it claims, creates and saves.

#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use farblock_fabric::{Disk, MemoryDisk, Size};
use farblock_nvme::Nqn;
use farblock_target::export::{
    Access, Geometry, Medium, NamespaceExport, Storage, SubsystemExport, WriteCache,
};
use rustix::fs::{AtFlags, CWD};
use tracing::{info, warn};

use crate::config::{Config, Namespace, Source};
use crate::drive::{self, BLOCK_BYTES, Facts, Refusal, User, Users, generic};
use crate::state::{self, Folder, Identity, State, reservations};

/// How long to wait for the writes of another target that has just died.
const TAKE_OVER_PATIENCE: Duration = Duration::from_secs(20);

/// A configuration whose drives have been looked at, and are fit to serve.
pub struct Plan<'a> {
    config: &'a Config,
    /// For each subsystem, a step for each namespace.
    steps: Vec<Vec<Step<'a>>>,
}

enum Step<'a> {
    /// With `block_device`, the path is an NVMe character device, and the facts are of the former.
    Open {
        path: &'a Path,
        block_device: Option<PathBuf>,
        facts: Facts,
    },
    Create {
        path: &'a Path,
        bytes: u64,
    },
    Allocate {
        bytes: u64,
    },
    /// The drive is left to another target.
    StandBy {
        bytes: u64,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Start,
    TakeOver,
}

/// The files that loading made. Dropping this removes them, so a failed start leaves none behind.
#[derive(Default)]
#[must_use]
pub struct Created(Vec<PathBuf>);

impl<'a> Plan<'a> {
    /// Looks at every drive and changes nothing. What `ignored` holds counts as free.
    pub fn new(config: &'a Config, users: &Users, ignored: Option<&User>) -> Result<Self> {
        if config.subsystems.is_empty() {
            warn!("there is nothing to serve. Add a [[subsystem]] to the configuration");
        }
        check_cores(&config.cores)?;
        for (listener, _) in &config.listeners {
            listener.resolve()?;
        }
        let mut steps: Vec<Vec<Step<'a>>> = Vec::new();
        for subsystem in &config.subsystems {
            let mut own = Vec::new();
            for namespace in &subsystem.namespaces {
                let step = match namespace.source {
                    Source::Path { create_bytes: Some(bytes), .. }
                        if config.stands_by(namespace) =>
                    {
                        Ok(Step::StandBy { bytes })
                    }
                    _ => Step::new(namespace),
                };
                let step = step.and_then(|step| {
                    step.check_free(steps.iter().flatten().chain(&own), users, ignored, namespace)?;
                    Ok(step)
                });
                own.push(step.with_context(|| refused(namespace))?);
            }
            steps.push(own);
        }
        Ok(Self { config, steps })
    }

    /// Refuses what [`Plan::load`] would, as far as that shows without changing anything.
    pub fn check(&self, state_dir: &Path) -> Result<()> {
        let mut state = State::read(state_dir)?;
        for (subsystem, steps) in self.config.subsystems.iter().zip(&self.steps) {
            let (nqn, _) = state.subsystem(subsystem)?;
            note_access(&nqn, &subsystem.access);
            for (wanted, step) in subsystem.namespaces.iter().zip(steps) {
                let checked = match step {
                    Step::Open { facts, .. } => identify(&mut state, &nqn, wanted, facts).and_then(
                        |(Identity { uuid, .. }, _)| {
                            let own = reservations::own_path(state_dir, uuid);
                            reservations::check(
                                wanted.shared_reservations.as_ref().unwrap_or(&own),
                                uuid,
                            )
                        },
                    ),
                    Step::Create { .. } => state.permit_creation(wanted),
                    Step::Allocate { .. } | Step::StandBy { .. } => {
                        state.unrecorded(wanted).map(drop)
                    }
                };
                checked.with_context(|| refused(wanted))?;
            }
        }
        Ok(())
    }

    /// Claims every drive. The identifiers are on stable media when this returns.
    pub fn load(&self, folder: &Folder) -> Result<(Vec<SubsystemExport>, Created)> {
        let mut state = State::read(folder.path())?;
        let (mut exports, mut created) = (Vec::new(), Created::default());
        for (subsystem, steps) in self.config.subsystems.iter().zip(&self.steps) {
            let (nqn, serial) = state.subsystem(subsystem)?;
            note_access(&nqn, &subsystem.access);
            let mut namespaces = Vec::new();
            for (wanted, step) in subsystem.namespaces.iter().zip(steps) {
                let export =
                    step.load((&mut state, folder), (&nqn, wanted), &mut created, Occasion::Start);
                namespaces.push(export.with_context(|| refused(wanted))?);
            }
            let mut export =
                SubsystemExport::new(nqn, serial, subsystem.access.clone(), namespaces);
            export.controller_ids =
                subsystem.controller_ids.clone().unwrap_or(export.controller_ids);
            export.model = subsystem.model.clone();
            exports.push(export);
        }
        created.0.extend(state.new_drive_files().cloned());
        state.save(folder)?;
        Ok((exports, created))
    }
}

impl<'a> Step<'a> {
    fn new(wanted: &'a Namespace) -> Result<Self, Refusal> {
        let (path, create_bytes) = match &wanted.source {
            Source::Memory { bytes } => return Ok(Self::Allocate { bytes: *bytes }),
            Source::Path { path, create_bytes } => (path, *create_bytes),
        };
        let block_device = generic::block_device_of(path)?;
        match (
            Facts::inspect(block_device.as_ref().unwrap_or(path), wanted.read_only),
            create_bytes,
        ) {
            (Err(Refusal::Missing), _) if path.is_symlink() => Err(Refusal::DanglingLink),
            (Err(Refusal::Missing), Some(bytes)) => {
                check_creatable(path)?;
                check_whole(bytes, wanted.block_bytes.unwrap_or(*BLOCK_BYTES.start()))?;
                Ok(Self::Create { path, bytes })
            }
            (facts, _) => {
                let facts = facts?;
                facts.geometry(wanted.block_bytes.unwrap_or(facts.least_block_bytes))?;
                Ok(Self::Open { path, block_device, facts })
            }
        }
    }

    fn check_free<'b>(
        &self,
        earlier: impl Iterator<Item = &'b Step<'b>>,
        users: &Users,
        ignored: Option<&User>,
        wanted: &Namespace,
    ) -> Result<(), Refusal> {
        for other in earlier {
            let twin = match (self, other) {
                (Self::Open { facts, .. }, Step::Open { path, facts: other, .. }) => {
                    facts.extent.overlaps(&other.extent).then_some(path)
                }
                (Self::Create { path: own, .. }, Step::Create { path, .. }) => {
                    let folder = |path: &Path| fs::canonicalize(path.parent()?).ok();
                    (own.file_name() == path.file_name() && folder(own) == folder(path))
                        .then_some(path)
                }
                _ => None,
            };
            if let Some(path) = twin {
                return Err(Refusal::Twice(path.display().to_string()));
            }
        }
        let Self::Open { facts, .. } = self else { return Ok(()) };
        let holder = users.holders(&facts.extent).find(|&user| Some(user) != ignored);
        match holder {
            Some(&User::Locker { pid, ref name })
                if name == "farblockd" && wanted.shared_reservations.is_some() =>
            {
                Err(Refusal::ActiveElsewhere { pid, group: wanted.ana_group })
            }
            holder => holder.map_or(Ok(()), |user| Err(Refusal::InUse(user.clone()))),
        }
    }

    fn load(
        &self,
        (state, folder): (&mut State, &Folder),
        (nqn, wanted): (&Nqn, &Namespace),
        created: &mut Created,
        occasion: Occasion,
    ) -> Result<NamespaceExport> {
        let patience =
            if occasion == Occasion::Start { drive::PATIENCE } else { TAKE_OVER_PATIENCE };
        let file = match *self {
            Self::Allocate { bytes } | Self::StandBy { bytes } => {
                let identity = state.unrecorded(wanted)?;
                let storage =
                    matches!(self, Self::Allocate { .. }).then(|| allocate(bytes)).transpose()?;
                return Ok(export(
                    wanted,
                    identity,
                    storage,
                    Geometry::plain(identity.block_bytes, bytes),
                ));
            }
            Self::Open { path, ref block_device, .. } => {
                drive::claim(block_device.as_deref().unwrap_or(path), wanted.read_only, patience)?
            }
            Self::Create { path, bytes } => {
                state.permit_creation(wanted)?;
                let file = drive::create(path, bytes)?;
                created.0.push(path.to_owned());
                info!("created {} with {}", path.display(), Size(bytes));
                file
            }
        };
        // The path may have changed since it was inspected. The descriptor can't.
        let facts = Facts::of(&file, wanted.read_only)?;
        let (identity, geometry) = identify(state, nqn, wanted, &facts)?;
        if let Self::Create { bytes, .. } = *self {
            check_whole(bytes, geometry.block_bytes)?;
        }
        let disk = if let Self::Open { path, block_device: Some(_), .. } = self {
            let passthrough = generic::open(path, &file, wanted.read_only)?;
            Disk::from(OwnedFd::from(file)).with_passthrough(passthrough)
        } else {
            Disk::from(OwnedFd::from(file))
        };
        let medium = if facts.is_device { Medium::Device(disk) } else { Medium::File(disk) };
        let mut storage = Storage::from(medium);
        let own = reservations::own_path(folder.path(), identity.uuid);
        state::create_folder(own.parent().unwrap_or(&own))?;
        let path = wanted.shared_reservations.as_ref().unwrap_or(&own);
        if !path.exists() && own.exists() {
            bail!(
                "its reservations are still in {}. Move that to {}",
                own.display(),
                path.display()
            );
        } else if !path.exists() && occasion == Occasion::Start && state.knew(identity.uuid) {
            warn!(
                "{} is missing, so {} starts with no reservations",
                path.display(),
                wanted.label()
            );
        }
        created.0.extend((!path.exists()).then(|| path.clone()));
        storage.reservations =
            Some(reservations::open(path, identity.uuid, occasion == Occasion::Start, patience)?);
        Ok(export(wanted, identity, Some(storage), geometry))
    }
}

/// Claims the drives of namespaces that have been on standby, and reads their reservations.
pub fn take_over(namespaces: &[(&Nqn, &Namespace)], folder: &Folder) -> Result<Vec<Storage>> {
    if namespaces.is_empty() {
        return Ok(Vec::new());
    }
    let (mut state, users, mut created) =
        (State::read(folder.path())?, Users::survey(), Created::default());
    let mut storages = Vec::new();
    for &(nqn, wanted) in namespaces {
        let mut take = || {
            let step @ Step::Open { .. } = Step::new(wanted)? else {
                bail!("it does not exist. Check the path")
            };
            step.check_free([].into_iter(), &users, None, wanted)?;
            step.load((&mut state, folder), (nqn, wanted), &mut created, Occasion::TakeOver)
        };
        storages.extend(take().with_context(|| refused(wanted))?.storage);
    }
    state.save(folder)?;
    created.keep();
    Ok(storages)
}

impl Created {
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Created {
    /// Records go before their files, since a record without its file refuses the next start.
    fn drop(&mut self) {
        for path in self.0.iter().rev().filter(|path| path.exists()) {
            let removed = fs::remove_file(path)
                .and_then(|()| File::open(path.parent().unwrap_or(path))?.sync_all());
            if let Err(error) = removed {
                warn!("cannot remove the unused {}: {error}", path.display());
            }
        }
    }
}

fn refused(namespace: &Namespace) -> String {
    let origin = namespace.origin.as_ref().map(|origin| format!("{origin}: "));
    format!("{}cannot export {}", origin.unwrap_or_default(), namespace.label())
}

fn check_cores(cores: &[usize]) -> Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    match cores.iter().find(|&&core| !allowed.is_set(core)) {
        Some(core) => bail!("cores: this process may not run on core {core}. Remove it"),
        None => Ok(()),
    }
}

fn check_creatable(path: &Path) -> Result<(), Refusal> {
    let folder = path.parent().filter(|folder| folder.is_dir()).ok_or(Refusal::NoFolder)?;
    // A file there would be a mistyped device, kept in memory until the next boot.
    if fs::canonicalize(folder)?.starts_with("/dev")
        && !folder.starts_with("/dev/shm")
        && fs::metadata(folder)?.dev() == fs::metadata("/dev")?.dev()
    {
        return Err(Refusal::NoDevice);
    }
    Ok(rustix::fs::accessat(CWD, folder, rustix::fs::Access::WRITE_OK, AtFlags::EACCESS)?)
}

fn check_whole(bytes: u64, block_bytes: u32) -> Result<(), Refusal> {
    let whole = bytes.is_multiple_of(block_bytes.into());
    if whole { Ok(()) } else { Err(Refusal::PartialBlock { bytes, block_bytes }) }
}

fn identify(
    state: &mut State,
    nqn: &Nqn,
    wanted: &Namespace,
    facts: &Facts,
) -> Result<(Identity, Geometry)> {
    if let (Source::Path { create_bytes: Some(bytes), .. }, Some(_)) =
        (&wanted.source, &wanted.shared_reservations)
        && *bytes != facts.bytes
    {
        bail!(
            "it holds {} bytes, and `size` says {bytes}. Check the path, or set size on both targets",
            facts.bytes
        );
    }
    let identity = state.drive(nqn, wanted, facts)?;
    let geometry = facts.geometry(identity.block_bytes)?;
    note_drive(wanted, facts, geometry);
    Ok((identity, geometry))
}

fn allocate(bytes: u64) -> Result<Storage> {
    let memory = MemoryDisk::new(bytes.try_into()?)
        .map_err(|error| anyhow!("cannot map {}: {error}. Ask for less", Size(bytes)))?;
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
    export.ana_group = wanted.ana_group;
    export
}

fn note_access(nqn: &Nqn, access: &Access) {
    if *access == Access::Hosts(Vec::new()) {
        warn!("no host may use {nqn}. Add a [[subsystem.host]], or set allow_any_host = true");
    }
}

/// Logs what works, but perhaps not as the operator expects.
fn note_drive(wanted: &Namespace, facts: &Facts, geometry: Geometry) {
    let path = wanted.label();
    if let Source::Path { create_bytes: Some(bytes), .. } = wanted.source
        && bytes != facts.bytes
    {
        let (actual, given) = (Size(facts.bytes), Size(bytes));
        warn!("{path} exists and keeps its {actual}: the size {given} only creates a missing file");
    }
    if let tail @ 1.. = facts.bytes - geometry.bytes() {
        warn!("the last {tail} bytes of {path} are less than a block, and are not served");
    }
    if !facts.direct {
        warn!("the file system of {path} refuses O_DIRECT, so its I/O goes through the page cache");
    }
    if !facts.fingerprint.unique {
        warn!("{path} has no serial number or birth time, so a replacement may go unnoticed");
    }
    if facts.volatile_cache && wanted.write_cache == WriteCache::Through && !wanted.read_only {
        info!(
            "{path} has a volatile write cache, so each write waits for stable media. \
             write_cache = \"back\" (--write-cache back) is faster, but if this machine loses \
             power, hosts lose the writes that they have not flushed and are never told"
        );
    }
}
