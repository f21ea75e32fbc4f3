//! Changing the paths of a subsystem that is in use.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use farblock_nvme::Nsid;

use super::polled::Subsystem;
use crate::session::ControlMessage;
use crate::types::{Address, CONNECT_TIMEOUT, Error, PathInfo, PathState, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Replaces the subsystem's paths, in the background. A caller that will ever do so must call this
/// once before any I/O, since fencing must allow for paths that come later.
pub fn set_paths(subsystem: &Subsystem, addresses: Vec<Address>) {
    subsystem.session().send(ControlMessage::SetPaths(addresses));
}

/// Whether the subsystem is served by gateways that take turns.
pub fn has_gateways(subsystem: &Subsystem) -> bool {
    subsystem.session().snapshot().has_gateways
}

/// Whether any of these paths can carry I/O.
pub fn has_usable_path(paths: &[PathInfo]) -> bool {
    paths.iter().any(|path| matches!(path.state, PathState::Live | PathState::Standby))
}

/// The paths that a subsystem is to have, and the namespaces that must stay usable.
pub struct PathChange<'a> {
    /// The connection to change.
    pub subsystem: &'a Subsystem,
    /// Its new paths.
    pub addresses: Vec<Address>,
    /// The IDs of the namespaces that are attached.
    pub nsids: Vec<u32>,
}

impl PathChange<'_> {
    /// Fails unless the new paths lead to the subsystem, and serve whatever the old ones do.
    fn check(&self) -> Result<()> {
        let snapshot = self.subsystem.session().snapshot();
        let stays =
            |address| self.addresses.contains(address) || snapshot.learned_paths.contains(address);
        let requires_tls = self.subsystem.session().params.options.requires_tls();
        let is_lost = |nsid: &&u32| {
            let mut serving =
                snapshot.routes.iter().filter(|it| it.serves.contains_key(&Nsid(**nsid)));
            serving.clone().next().is_some() && !serving.any(|it| stays(&it.address))
        };
        let staying =
            Vec::from_iter(snapshot.paths.iter().filter(|it| stays(&it.address)).cloned());
        let is_plain = |path: &PathInfo| path.controller_id.is_some() && !path.is_encrypted;
        if requires_tls && !staying.is_empty() && staying.iter().all(is_plain) {
            let reason = "it is connected in plain text. Name a listener that has TLS".into();
            return Err(Error::Unreachable { address: self.addresses[0].clone(), reason });
        }
        let reason = match (self.nsids.iter().find(is_lost), has_usable_path(&staying)) {
            (None, true) => return Ok(()),
            (Some(nsid), true) => format!("it does not serve namespace {nsid} now"),
            (_, false) => staying.first().map_or("it has not been tried".into(), |it| {
                it.error.clone().unwrap_or_else(|| format!("it is {}", it.state))
            }),
        };
        Err(Error::Unreachable { address: self.addresses[0].clone(), reason })
    }
}

/// As [`set_paths`] for each subsystem, but no path goes before those that stay can carry the I/O.
/// If that does not come about for all in time, all keep their old paths. Otherwise, paths that
/// use the old key of a rotation connect again. This blocks.
pub fn replace_paths(changes: &[PathChange<'_>]) -> Result<()> {
    let old = Vec::from_iter(changes.iter().map(|it| addresses_of(it.subsystem)));
    for (change, old) in changes.iter().zip(&old) {
        let added = change.addresses.iter().filter(|it| !old.contains(it));
        set_paths(change.subsystem, old.iter().chain(added).cloned().collect());
    }
    let check = || changes.iter().try_for_each(PathChange::check);
    wait_until(|| check().is_ok());
    let outcome = check();
    for (PathChange { subsystem, addresses, .. }, old) in changes.iter().zip(&old) {
        let addresses = if outcome.is_ok() { addresses } else { old };
        set_paths(subsystem, addresses.clone());
        wait_until(|| {
            HashSet::<_>::from_iter(&addresses_of(subsystem)) == HashSet::from_iter(addresses)
        });
        if outcome.is_ok() {
            subsystem.session().send(ControlMessage::UseNewKeys);
        }
    }
    outcome
}

/// The addresses of a subsystem's paths, but for those that its gateways name by themselves.
pub fn addresses_of(subsystem: &Subsystem) -> Vec<Address> {
    let snapshot = subsystem.session().snapshot();
    let all = snapshot.paths.iter().map(|path| &path.address);
    all.filter(|it| !snapshot.learned_paths.contains(it)).cloned().collect()
}

fn wait_until(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    while !holds() && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
    }
}
