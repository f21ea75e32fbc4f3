//! What the daemon does unasked: it takes a file offline that is no longer whole, brings offline
//! namespaces back, and ends the hosts' wait for those that stay away.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use farblock_nvme::Nqn;
use farblock_target_core::export::{Medium, NamespaceExport, Storage};
use tracing::{debug, error, warn};

use super::plan::{Review, Wish};
use super::{Running, Served};
use crate::config::Namespace;
use crate::control::calls::{Flags, Refusal};
use crate::drive::cache;
use crate::load::{
    BRIEF_PATIENCE, Fault, LIVE_PATIENCE, Loader, Occasion, Offline, OpenDrive, Outage,
    accept_command, copy_command,
};
use crate::state::Subject;

const PERIOD: Duration = Duration::from_secs(1);

/// A task rests for at least this many times as long as its last turn took, up to `LONGEST_REST`.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(5);

/// As long as Linux tries to reconnect.
const DEFAULT_OFFLINE_TIMEOUT: Duration = Duration::from_secs(600);

/// Looks at what is served, with no lock and no hold on the daemon: a dead file system can keep it
/// for ever. True if there is something to do.
type Look = fn(&Served) -> bool;

/// Looks again and does it. It takes the lock of changes for what it changes.
type Act = fn(&Running);

/// Starts a thread for each task. They end with the daemon.
pub fn start(running: &Arc<Running>) -> io::Result<()> {
    let tasks: [(_, Look, Act); 3] = [
        ("watch-files", |served| faults(served).next().is_some(), Running::drop_faulty_files),
        ("retry-offline", |served| !worth_retrying(served).is_empty(), Running::retry_offline),
        ("time-outages", |served| !overdue(served).is_empty(), Running::fail_overdue),
    ];
    for (name, look, act) in tasks {
        let running = Arc::downgrade(running);
        thread::Builder::new().name(name.into()).spawn(move || repeat(&running, look, act))?;
    }
    Ok(())
}

fn repeat(running: &Weak<Running>, look: Look, act: Act) -> Option<()> {
    let mut rest = PERIOD;
    loop {
        thread::sleep(rest);
        let (start, served) = (Instant::now(), running.upgrade()?.served());
        if look(&served) {
            act(&*running.upgrade()?);
        }
        rest = (start.elapsed() * REST_FACTOR).clamp(PERIOD, LONGEST_REST);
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
        outage.is_retried
            && match wanted.path().and_then(|path| path.metadata().ok()) {
                // Somebody may still be copying it there.
                Some(found) => !(found.is_file() && outage.awaits_new_file),
                None => can_be_made,
            }
    };
    served.offline.iter().filter(is_worth).map(|it| it.0.clone()).collect()
}

fn overdue(served: &Served) -> Vec<(Nqn, u32)> {
    let timeout = served.config.offline_timeout.unwrap_or(DEFAULT_OFFLINE_TIMEOUT);
    let is_overdue = |((nqn, id), outage): &(&(Nqn, u32), &Outage)| {
        // Another target may serve it, and hosts must not prefer a path that fails.
        let is_own = |(wanted, _): (&Namespace, _)| wanted.shared_reservations.is_none();
        !outage.has_timed_out
            && outage.known.is_some()
            && outage.since.elapsed() >= timeout
            && served.namespace(nqn, *id).is_some_and(is_own)
    };
    served.offline.iter().filter(is_overdue).map(|it| it.0.clone()).collect()
}

impl Running {
    fn drop_faulty_files(&self) {
        let _changing = self.changing.lock();
        let old = self.served();
        for (nqn, wanted, export, drive, fault) in faults(&old) {
            let (id, file) = (wanted.id, drive.keep_file().expect("only a file has faults"));
            let subject = Subject { nqn, wanted, adoption: None, may_shrink: false };
            let accept = accept_command(subject, self.last_state.is_none());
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
                    drive.note_truncation();
                    format!(
                        "{path} was truncated while it was served. What is left can be saved with \
                         {copy}. To serve what it holds now as the same disk, unmount it on its \
                         hosts, and then {accept}"
                    )
                }
            };
            error!(subsystem = %nqn, namespace = id, reason, "namespace {id} of {nqn} is offline: {reason}");
            let outage = Outage {
                is_retried: fault == Fault::Replaced,
                kept: Some(file),
                ..Outage::new(reason, Some(export.clone()))
            };
            drop(drive);
            self.take_offline(nqn, id, self.served().without(nqn, id, outage));
        }
    }

    /// Stops serving a namespace, which `without` has as offline, and lets go of its drive.
    pub(super) fn take_offline(&self, nqn: &Nqn, id: u32, without: Served) {
        let storage = self.target.take_offline(nqn, id).ok().flatten();
        *self.served.lock().unwrap() = Arc::new(without);
        if let Some(Storage { medium: Medium::Device(disk) | Medium::File(disk), observer, .. }) =
            &storage
            && !matches!(cache::flush(disk, LIVE_PATIENCE), Some(Ok(())))
        {
            warn!("cannot flush the drive of namespace {id} of {nqn}. Recent writes may be lost");
            observer.iter().for_each(|it| it.lost_writes());
        }
    }

    fn retry_offline(&self) {
        // Without root, no drive can be opened.
        if self.last_state.is_none() {
            self.retry().unwrap_or_else(|error| debug!("cannot try offline namespaces: {error}"));
        }
    }

    /// Looks before it claims: a drive that is refused may be somebody else's, who would find it
    /// busy once a second. Other changes go on while it looks, since a sick drive may never answer.
    fn retry(&self) -> Result<(), Refusal> {
        let wish = |names| Wish { flags: Flags::default(), review: Review::Retry(names) };
        let served = self.served();
        let (config, mut names) = (&served.config, worth_retrying(&served));
        let mut loader = Loader::looking(config)?;
        loader.occasion = Occasion::Reload;
        let plan = self.plan(&served, config, &wish(names.clone()), &mut loader)?;
        names.retain(|name| !plan.offline.contains_key(name));
        let _changing = self.changing.lock();
        if !Arc::ptr_eq(&served, &self.served()) {
            // What it has seen may be out of date.
            return Ok(());
        }
        self.note_outages(plan.offline);
        if !names.is_empty() {
            self.apply(&self.served(), config.clone(), None, &wish(names))?;
        }
        Ok(())
    }

    /// Takes up why namespaces are still offline, and logs each new reason.
    pub(super) fn note_outages(&self, outages: Offline) {
        let mut served = Served::clone(&self.served());
        for ((nqn, id), outage) in outages {
            let old = served.offline.insert((nqn.clone(), id), outage.clone());
            if old.is_some_and(|old| old.reason != outage.reason) {
                warn!("namespace {id} of {nqn} is still offline: {outage}");
            }
        }
        *self.served.lock().unwrap() = Arc::new(served);
    }

    fn fail_overdue(&self) {
        let _changing = self.changing.lock();
        let mut new = Served::clone(&self.served());
        for name @ (nqn, id) in &overdue(&new) {
            let outage = new.offline.get_mut(name).expect("it is offline");
            outage.has_timed_out = true;
            self.target.fail_offline(nqn, *id).unwrap_or_else(|error| debug!("{error}"));
            let seconds = outage.since.elapsed().as_secs();
            error!(subsystem = %nqn, namespace = id, "namespace {id} of {nqn} has been offline for {seconds} s, so its I/O now fails");
        }
        *self.served.lock().unwrap() = Arc::new(new);
    }

    /// Gets ready for the target to stop. Gives what that loses.
    pub fn prepare_stop(&self) -> Vec<String> {
        let (served, controllers) = (self.served(), self.target.controllers());
        let connected = BTreeSet::from_iter(controllers.iter().map(|it| (&it.subsystem, &it.host)));
        for subsystem in &served.exports {
            let hosts = Vec::from_iter(connected.iter().filter(|it| *it.0 == subsystem.nqn));
            for export in &subsystem.namespaces {
                let sees = |host| {
                    let ids = subsystem.grants.get(host).and_then(|it| it.namespaces.as_ref());
                    ids.is_none_or(|ids| ids.contains(&export.id))
                };
                if hosts.iter().any(|it| sees(it.1)) {
                    OpenDrive::of(export).inspect(|drive| drive.note_hosts());
                }
            }
        }
        let mut losses = Vec::from_iter(served.offline.iter().filter_map(loss));
        // A file may have been deleted since the last look.
        let unnoticed = move || {
            let deleted = faults(&served).filter(|it| it.4 == Fault::Deleted);
            Ok(Vec::from_iter(deleted.map(|(nqn, wanted, ..)| lost_file(nqn, wanted.id))))
        };
        losses.extend(cache::within(BRIEF_PATIENCE, unnoticed).into_iter().flatten().flatten());
        losses
    }
}

/// What is lost when the daemon lets go of the file that an outage has kept, if anything is.
pub fn loss(((nqn, id), outage): (&(Nqn, u32), &Outage)) -> Option<String> {
    outage.last_copy().map(|_| lost_file(nqn, *id))
}

fn lost_file(nqn: &Nqn, id: u32) -> String {
    format!("the deleted file of namespace {id} of {nqn} is no longer kept")
}
