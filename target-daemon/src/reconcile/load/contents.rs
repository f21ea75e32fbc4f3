//! Refusing a drive whose contents are not what its hosts expect.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use farblock_backend::drive;
use farblock_fabric::Size;
use tracing::warn;

use super::{Loader, Trigger};
use crate::state::session::{Phase, Session};
use crate::state::{DriveMatch, LoadRequest};

/// The drive is the recorded one, but its contents are not. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ContentsChanged(String);

/// How the operator accepts the present contents of a namespace's path as the same disk.
pub fn accept_command(request: LoadRequest<'_>, has_root: bool) -> String {
    if request.wanted.is_promotable {
        "run `farblockd promote --init`".to_owned()
    } else if request.is_adoptable() && has_root {
        format!("run {}", request.adopt_command(" --keep-identifiers"))
    } else {
        "start farblockd once with --keep-identifiers".to_owned()
    }
}

/// Fails with [`ContentsChanged`] if a recorded drive is not as it was when it was last served.
pub fn check(found: &DriveMatch<'_>, last: Option<Session>, has_root: bool) -> Result<()> {
    let (request, info) = (found.request, &found.info);
    // Another target may have written to a shared drive or resized it, and its size is configured.
    let is_shared = request.wanted.is_shared();
    let recorded = found.recorded_bytes.filter(|_| !is_shared);
    let least = least_bytes(recorded, last);
    let what = match last.map(|it| it.phase) {
        _ if info.bytes < least && !request.may_shrink => {
            format!("it holds {}, and had {} when it was served", Size(info.bytes), Size(least))
        }
        Some(Phase::Truncated) if recorded.is_some() || is_shared => {
            "it was truncated, and may have lost data".to_owned()
        }
        Some(Phase::Closed { modified: Some(then) })
            if recorded.is_some() && info.modified.is_some_and(|now| now != then) =>
        {
            "it was rewritten after the daemon stopped with hosts connected".to_owned()
        }
        _ => return Ok(()),
    };
    bail!(ContentsChanged(format!(
        "{what}, so hosts may remember other contents. If the change is meant, unmount it on \
         them, and then {}",
        accept_command(request, has_root)
    )))
}

/// The least that a drive must hold. Either source can miss a resize: the record when the daemon
/// lacks root or space, and the session in a crash.
fn least_bytes(recorded: Option<u64>, last: Option<Session>) -> u64 {
    recorded.map_or(0, |bytes| last.map_or(bytes, |it| it.size_bytes.min(bytes)))
}

impl Loader<'_> {
    /// Refuses a file that is smaller than when it was served. A loader that locks also records
    /// that in the reservation `store`, since enlarging the file brings no data back.
    pub(super) fn check_not_truncated(&self, found: &DriveMatch<'_>, store: &Path) -> Result<()> {
        let (request, info) = (found.request, &found.info);
        let last = File::open(store).ok().and_then(Session::read);
        let size_bytes = least_bytes(found.recorded_bytes, last);
        let is_meant = request.may_shrink || request.keeps_identifiers();
        if info.is_device || info.bytes >= size_bytes || is_meant {
            return Ok(());
        }
        if self.folder.is_some() {
            let (phase, writers) = (Phase::Truncated, Default::default());
            let session = Session { cache_epoch: 0, size_bytes, phase, writers };
            let file = File::options().write(true).open(store);
            if let Err(error) = file.and_then(|file| Session::save(Some(session), file)) {
                warn!("cannot record that {} was truncated: {error}", request.wanted.label());
            }
        }
        check(found, last, self.config.user.is_none())
    }

    /// Refuses an existing file where `size` asks for a new one, since it may be an earlier
    /// tenant's.
    pub(super) fn check_not_leftover(&self, found: &DriveMatch<'_>) -> Result<()> {
        let (request, wanted) = (found.request, found.request.wanted);
        let Some(path) = wanted.path().filter(|_| wanted.bytes().is_some()) else { return Ok(()) };
        // `serve FILE --size` is repeated at each start, and a shared drive must have a `size`.
        let asks_for_new = wanted.origin.is_some() && !wanted.is_shared();
        if found.info.is_device || !asks_for_new || request.adoption.is_some() {
            return Ok(());
        }
        let is_own = match self.trigger {
            _ if found.has_stayed || found.is_known && wanted.uuid.is_some() => true,
            Trigger::Call => false,
            _ if found.has_returned => true,
            _ if found.was_retired => false,
            // With no records at all, there is no evidence that a file is another's.
            Trigger::Start if self.state.is_fresh() => true,
            // A start that was killed before it saved its records leaves a file with no data.
            _ => File::open(path).is_ok_and(|file| drive::is_hole_from(&file, 0)),
        };
        ensure!(
            is_own || !found.is_recorded || found.was_retired,
            "it was last served as another namespace, and may hold an earlier tenant's data. If \
             you have only renamed the subsystem or renumbered the namespace, leave out the size, \
             and it keeps its data and identifiers. For an empty volume, give another path"
        );
        let moved = match self.state.last_identity(request.nqn, wanted.id) {
            Some(_) if !found.is_recorded => format!(
                "If it is this namespace's volume, copied here, run {}. ",
                request.adopt_command(" --keep-identifiers")
            ),
            _ => String::new(),
        };
        ensure!(
            is_own,
            "it exists already. {moved}To serve what it holds as it is, leave out the size. It may \
             hold an earlier tenant's data, so for an empty volume, give another path or move it \
             away"
        );
        Ok(())
    }
}
