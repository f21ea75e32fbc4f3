//! Changing the paths of a subsystem that is in use.

use std::thread;
use std::time::{Duration, Instant};

use super::polled::Subsystem;
use crate::session::ControlMessage;
use crate::types::{Address, CONNECT_TIMEOUT, Error, PathInfo, PathState, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Replaces the subsystem's paths, in the background. A caller that will ever do so must call this
/// once before any I/O, since fencing must allow for paths that come later.
pub fn set_paths(subsystem: &Subsystem, addresses: Vec<Address>) {
    subsystem.session().send(ControlMessage::SetPaths(addresses));
}

/// Whether any of these paths can carry I/O.
pub fn has_usable_path(paths: &[PathInfo]) -> bool {
    paths.iter().any(|path| matches!(path.state, PathState::Live | PathState::Standby))
}

/// As [`set_paths`], but no path goes before one of those that stay can carry I/O. If none can in
/// time, the paths stay as they were. This blocks.
pub fn replace_paths(subsystem: &Subsystem, wanted: &[Address]) -> Result<()> {
    let old = Vec::from_iter(subsystem.paths().into_iter().map(|path| path.address));
    let added = wanted.iter().filter(|it| !old.contains(it));
    let staying =
        || Vec::from_iter(subsystem.paths().into_iter().filter(|it| wanted.contains(&it.address)));
    set_paths(subsystem, old.iter().chain(added).cloned().collect());
    let is_ready = wait_until(|| has_usable_path(&staying()));
    let first = staying().into_iter().next();
    let addresses = if is_ready { wanted } else { &old };
    set_paths(subsystem, addresses.into());
    wait_until(|| {
        let now = subsystem.paths();
        now.iter().all(|path| addresses.contains(&path.address))
            && addresses.iter().all(|it| now.iter().any(|path| path.address == *it))
    });
    match first {
        _ if is_ready => Ok(()),
        Some(PathInfo { address, state, error, .. }) => {
            let reason = error.unwrap_or_else(|| format!("it is {state}"));
            Err(Error::Unreachable { address, reason })
        }
        None => Err(Error::Closed),
    }
}

fn wait_until(holds: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    while !holds() && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
    }
    holds()
}
