//! Refusing a drive whose contents are not what its hosts expect.

use std::fs::File;

use anyhow::{Result, ensure};
use farblock_fabric::Size;

use super::{Loader, Occasion};
use crate::drive::{self, Facts};
use crate::state::session::{Phase, Session};
use crate::state::{Finding, Subject};

/// The drive is the recorded one, but its contents are not. The message names the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Changed(String);

/// How the operator lets hosts have what a namespace's path holds now, as the same disk.
pub fn accept_command(subject: Subject<'_>, has_root: bool) -> String {
    if subject.wanted.is_promotable {
        "run `farblockd promote --init`, or `farblockd reload --init` where it is active".to_owned()
    } else if subject.is_adoptable() && has_root {
        format!("run {}", subject.adopt_command(" --keep-identifiers"))
    } else {
        "start farblockd once with --keep-identifiers".to_owned()
    }
}

/// What has happened to a recorded drive since it was last served, if anything has.
pub fn change(
    subject: Subject<'_>,
    facts: &Facts,
    finding: &Finding,
    last: Option<Session>,
    has_root: bool,
) -> Option<Changed> {
    // Another target may have written to it or resized it, and its size is configured.
    let is_shared = subject.wanted.shared_reservations.is_some();
    let recorded = finding.recorded_bytes.filter(|_| !is_shared);
    // Either can miss a resize: the record without root or space, and the session in a crash.
    let least = recorded.map_or(0, |bytes| last.map_or(bytes, |it| it.size_bytes.min(bytes)));
    let what = match last.map(|it| it.phase) {
        _ if facts.bytes < least && !subject.may_shrink => {
            format!("it holds {}, and had {} when it was served", Size(facts.bytes), Size(least))
        }
        Some(Phase::Truncated) if recorded.is_some() || is_shared => {
            "it was truncated while it was served".to_owned()
        }
        Some(Phase::Closed { modified: Some(then) })
            if recorded.is_some() && facts.modified.is_some_and(|now| now != then) =>
        {
            "it was rewritten after the daemon stopped with hosts connected".to_owned()
        }
        _ => return None,
    };
    Some(Changed(format!(
        "{what}, so hosts may remember other contents. If the change is meant, unmount it on \
         them, and then {}",
        accept_command(subject, has_root)
    )))
}

impl Loader<'_> {
    /// `size` asks for a new, empty file. One that is there already may be an earlier tenant's.
    pub(super) fn check_not_left_over(
        &self,
        subject: Subject<'_>,
        facts: &Facts,
        finding: &Finding,
    ) -> Result<()> {
        let wanted = subject.wanted;
        let Some(path) = wanted.path().filter(|_| wanted.bytes().is_some()) else { return Ok(()) };
        // `serve FILE --size` is repeated at each start, and a shared drive must have a `size`.
        if facts.is_device
            || wanted.origin.is_none()
            || wanted.shared_reservations.is_some()
            || subject.adoption.is_some()
        {
            return Ok(());
        }
        let is_own = match self.occasion {
            _ if finding.has_stayed || finding.is_known && wanted.uuid.is_some() => true,
            Occasion::Call => false,
            _ if finding.is_recorded => !finding.was_retired || finding.has_returned,
            // With no records, nothing says whose any file is.
            Occasion::Start if self.state.is_fresh() => true,
            // As a start leaves it that is killed before it has saved the record.
            _ => File::open(path).is_ok_and(|file| drive::is_hole_from(&file, 0)),
        };
        ensure!(
            is_own,
            "it exists already, and may hold an earlier tenant's data. For an empty volume, delete \
             it or give another path. To serve what it holds, leave out the size"
        );
        Ok(())
    }
}
