//! Background tasks: taking a file offline that was deleted, replaced or truncated, bringing
//! offline namespaces and listeners back, and failing the I/O of those that stay away too long.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use farblock_backend::drive::with_timeout;
use farblock_nvme::Nqn;
use farblock_target_core::export::{NamespaceExport, Storage};
use tracing::{debug, error, warn};

use super::load::{
    CHANGE_DRIVE_TIMEOUT, Fault, Loader, Offline, OpenDrive, Outage, SHORT_FLUSH_TIMEOUT, Trigger,
    accept_command, lost_copy, lost_file,
};
use super::options::Recheck;
use super::plan::plan;
use super::served::Served;
use super::unresolved::resolvable;
use super::{Reconciler, by_subsystem};
use crate::config::Namespace;
use crate::state::LoadRequest;
use crate::sys::copy_command;

const PERIOD: Duration = Duration::from_secs(1);

/// A task pauses for this many times as long as its last run took, up to `MAX_PAUSE`.
const IDLE_FACTOR: u32 = 10;
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// Says whether a task has work to do. It holds neither a lock nor the daemon, because a dead file
/// system can block it for ever.
type HasWork = fn(&Served) -> bool;

/// Checks again and does the work, under the change lock.
type Work = fn(&Reconciler);

/// Starts a thread for each task. They end with the daemon.
pub fn start(reconciler: &Arc<Reconciler>) -> io::Result<()> {
    let tasks: [(_, HasWork, Work); 4] = [
        ("watch-files", |served| faults(served).next().is_some(), Reconciler::drop_faulty_files),
        ("retry-offline", |served| !worth_retrying(served).is_empty(), Reconciler::retry_offline),
        ("time-outages", |served| !overdue(served).is_empty(), Reconciler::fail_overdue),
        ("find-listeners", |served| resolvable(served).next().is_some(), Reconciler::open_resolved),
    ];
    for (name, has_work, work) in tasks {
        let reconciler = Arc::downgrade(reconciler);
        let thread = thread::Builder::new().name(name.into());
        thread.spawn(move || repeat(&reconciler, has_work, work))?;
    }
    Ok(())
}

fn repeat(reconciler: &Weak<Reconciler>, has_work: HasWork, work: Work) -> Option<()> {
    let mut pause = PERIOD;
    loop {
        thread::sleep(pause);
        let (start, served) = (Instant::now(), reconciler.upgrade()?.served());
        if has_work(&served) {
            work(&*reconciler.upgrade()?);
        }
        pause = (start.elapsed() * IDLE_FACTOR).clamp(PERIOD, MAX_PAUSE);
    }
}

type Faulty<'a> = (&'a Nqn, &'a Namespace, &'a NamespaceExport, Arc<OpenDrive>, Fault);

fn faults(served: &Served) -> impl Iterator<Item = Faulty<'_>> {
    served.online().filter_map(|(nqn, export)| {
        let drive = OpenDrive::of(export)?;
        let fault = drive.fault(export.label.as_ref())?;
        Some((nqn, served.namespace(nqn, export.id)?.0, export, drive, fault))
    })
}

fn worth_retrying(served: &Served) -> BTreeSet<(Nqn, u32)> {
    let is_worth = |((nqn, id), outage): &(&(Nqn, u32), &Outage)| {
        let Some((wanted, _)) = served.namespace(nqn, *id) else { return false };
        let can_be_made = wanted.bytes().is_some() && outage.known.is_none();
        // Without root, no drive can be opened.
        let is_retried = outage.is_retried && !served.has_dropped_root;
        is_retried
            && match wanted.path().and_then(|path| path.metadata().ok()) {
                // Somebody may still be copying the file into place.
                Some(found) => !(found.is_file() && outage.awaits_new_file),
                None => can_be_made,
            }
    };
    served.offline.iter().filter(is_worth).map(|it| it.0.clone()).collect()
}

fn overdue(served: &Served) -> Vec<(Nqn, u32)> {
    let timeout = served.offline_timeout();
    let is_overdue = |((nqn, id), outage): &(&(Nqn, u32), &Outage)| {
        // Another target may serve a shared namespace, and hosts must not prefer a path that fails.
        let is_own = |(wanted, _): (&Namespace, _)| !wanted.is_shared();
        !outage.has_timed_out
            && outage.known.is_some()
            && outage.since.elapsed() >= timeout
            && served.namespace(nqn, *id).is_some_and(is_own)
    };
    served.offline.iter().filter(is_overdue).map(|it| it.0.clone()).collect()
}

impl Reconciler {
    fn drop_faulty_files(&self) {
        let _guard = self.change_lock.lock();
        let old = self.served();
        for (nqn, wanted, export, drive, fault) in faults(&old) {
            let (id, file) = (wanted.id, drive.keep_file().expect("only a file has faults"));
            let accept = accept_command(LoadRequest::new(nqn, wanted), !old.has_dropped_root);
            let (path, copy) = (&export.label, copy_command(&file));
            let reason = match fault {
                Fault::Deleted => format!(
                    "{path} was deleted or replaced while it was served. The daemon has the last \
                     copy: save it with {copy} before the daemon stops. To serve that again, move \
                     it to {path}, and {accept}"
                ),
                Fault::Replaced => format!(
                    "{path} was replaced while it was served. Move the old file back, or save it \
                     with {copy}. To serve the new one as the same disk, {accept}"
                ),
                Fault::Truncated => {
                    drive.record_truncation();
                    format!(
                        "{path} was truncated while it was served. What is left can be saved with \
                         {copy}. To serve what it holds now as the same disk, unmount it on its \
                         hosts, and then {accept}"
                    )
                }
            };
            let outage = Outage {
                is_retried: fault == Fault::Replaced,
                kept: Some(file),
                ..Outage::new(reason, Some(export.clone()))
            };
            outage.log(nqn, id);
            drop(drive);
            self.take_offline(nqn, id, self.served().without(nqn, id, outage));
        }
    }

    /// Stops serving a namespace and releases its drive. `without` is what is then served.
    pub(super) fn take_offline(&self, nqn: &Nqn, id: u32, without: Served) {
        let storage = self.target.take_offline(nqn, id).ok().flatten();
        self.served.store(Arc::new(without));
        if let Some(Storage { backend, observer, .. }) = storage
            && !matches!(with_timeout(CHANGE_DRIVE_TIMEOUT, move || backend.flush()), Some(Ok(())))
        {
            warn!("cannot flush the drive of namespace {id} of {nqn}. Recent writes may be lost");
            observer.iter().for_each(|it| it.lost_writes());
        }
    }

    fn retry_offline(&self) {
        self.retry().unwrap_or_else(|error| debug!("cannot try offline namespaces: {error:#}"));
    }

    /// Inspects before it locks: a drive that is refused may belong to somebody else, who would
    /// find it busy once a second. Other changes go on during the inspection, since a failing drive
    /// may never answer.
    fn retry(&self) -> Result<()> {
        let options = |names| Recheck::Retry(names).into();
        let served = self.served();
        let (config, mut names) = (&served.config, worth_retrying(&served));
        let mut loader = Loader::inspecting(config)?;
        loader.trigger = Trigger::Reload;
        let plan = plan(
            &served,
            Some((&self.target, &self.volumes)),
            &options(names.clone()),
            &mut loader,
        )?;
        names.retain(|name| !plan.offline.contains_key(name));
        let _guard = self.change_lock.lock();
        if !Arc::ptr_eq(&served, &self.served()) {
            // A change has come in between, so the inspection is out of date.
            return Ok(());
        }
        self.update_outages(plan.offline);
        if !names.is_empty() {
            self.apply(&self.served(), config.clone(), None, &options(names))?;
        }
        Ok(())
    }

    /// Records why namespaces are still offline, and logs each new reason.
    pub(super) fn update_outages(&self, outages: Offline) {
        let mut served = Served::clone(&self.served());
        for ((nqn, id), outage) in outages {
            let old = served.offline.insert((nqn.clone(), id), outage.clone());
            if old.is_some_and(|old| old.reason != outage.reason) {
                warn!("namespace {id} of {nqn} is still offline: {outage}");
            }
        }
        self.served.store(Arc::new(served));
    }

    fn fail_overdue(&self) {
        let _guard = self.change_lock.lock();
        let mut new = Served::clone(&self.served());
        for name @ (nqn, id) in &overdue(&new) {
            let outage = new.offline.get_mut(name).expect("it is offline");
            outage.has_timed_out = true;
            self.target.fail_offline(nqn, *id).unwrap_or_else(|error| debug!("{error}"));
            let seconds = outage.since.elapsed().as_secs();
            error!(subsystem = %nqn, namespace = id, "namespace {id} of {nqn} has been offline for {seconds} s, so its I/O now fails");
        }
        self.served.store(Arc::new(new));
    }

    /// Prepares for the target to stop. Gives a sentence for each deleted file that is then lost.
    pub fn prepare_stop(&self) -> Vec<String> {
        let (served, controllers) = (self.served(), self.target.controllers());
        let controllers = by_subsystem(&controllers);
        for subsystem in &served.exports {
            let hosts = BTreeSet::from_iter(
                controllers.get(&subsystem.nqn).into_iter().flatten().map(|it| &it.host),
            );
            for export in &subsystem.namespaces {
                let sees = |host| {
                    let ids = subsystem.grants.get(host).and_then(|it| it.namespaces.as_ref());
                    ids.is_none_or(|ids| ids.contains(&export.id))
                };
                if hosts.iter().copied().any(sees) {
                    OpenDrive::of(export).inspect(|drive| drive.mark_hosts_connected());
                }
            }
        }
        let mut losses = Vec::from_iter(served.offline.iter().filter_map(lost_copy));
        // A file may have been deleted since the watcher last ran.
        let unnoticed = move || {
            let deleted = faults(&served).filter(|it| it.4 == Fault::Deleted);
            Ok(Vec::from_iter(deleted.map(|(nqn, wanted, ..)| lost_file(nqn, wanted.id))))
        };
        losses.extend(with_timeout(SHORT_FLUSH_TIMEOUT, unnoticed).into_iter().flatten().flatten());
        losses
    }
}
