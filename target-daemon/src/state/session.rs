//! How a namespace's drive was last left, written in a spare part of its reservation store.
//!
//! The store is the one place that follows a namespace to another target, needs no new space, and
//! stays writable once the daemon has dropped root. A record that cannot be read counts as none, which
//! gives a new cache epoch.

use std::io;
use std::os::fd::AsFd;

use farblock_backend::drive::Modified;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The last 4 KiB of the store's first slot, which no list of registrants reaches.
const OFFSET: u64 = 28 << 10;
/// One sector, so that a crash leaves the old record or the new one.
const BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub cache_epoch: u64,
    /// How much of the drive was served.
    pub size_bytes: u64,
    pub phase: Phase,
    #[serde(default)]
    pub writers: Writers,
}

/// The host IDs of some hosts that have written. If one is connected, the target refuses another
/// host's claim.
pub type Writers = [Option<Uuid>; 8];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The drive is being served, or its daemon died. `attachment` names the boot and the attached
    /// drive.
    Open { attachment: Uuid },
    /// Every write is on stable media. A file has `modified` if hosts were still connected.
    Closed { modified: Option<Modified> },
    /// A flush has failed.
    LostWrites,
    /// The file was truncated while it was served.
    Truncated,
}

impl Session {
    pub fn read(store: impl AsFd) -> Option<Self> {
        let mut sector = [0; BYTES];
        rustix::io::pread(store, &mut sector, OFFSET).ok()?;
        let length = sector.iter().position(|&byte| byte == 0)?;
        serde_json::from_slice(&sector[..length]).ok()
    }

    /// Replaces the record, or with `None` erases it. That is durable only once the store is synced.
    pub fn write(session: Option<Self>, store: impl AsFd) -> io::Result<()> {
        let mut sector = session.as_ref().map(serde_json::to_vec).transpose()?.unwrap_or_default();
        sector.resize(BYTES, 0);
        match rustix::io::pwrite(store, &sector, OFFSET)? {
            BYTES => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }

    /// Replaces or erases the record, durably.
    pub fn save(session: Option<Self>, store: impl AsFd) -> io::Result<()> {
        Self::write(session, &store)?;
        Ok(rustix::fs::fdatasync(store)?)
    }

    /// The session's cache epoch, if a flush of the drive that is attached now would cover all of
    /// its writes.
    pub fn surviving_epoch(&self, now: Uuid) -> Option<u64> {
        let has_survived = match self.phase {
            Phase::Open { attachment } => attachment == now,
            Phase::Closed { .. } => true,
            Phase::LostWrites | Phase::Truncated => false,
        };
        (has_survived && self.cache_epoch != 0).then_some(self.cache_epoch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_epoch_outlasts_only_a_clean_close_or_a_death_with_the_drive_still_attached() {
        let (store, [here, elsewhere]) =
            (tempfile::tempfile().unwrap(), [1, 2].map(Uuid::from_u128));
        assert_eq!(Session::read(&store), None);
        for (phase, survives) in [
            (Phase::Open { attachment: here }, true),
            (Phase::Open { attachment: elsewhere }, false),
            (Phase::Closed { modified: Some(Modified(i64::MIN, 999_999_999)) }, true),
            (Phase::Closed { modified: None }, true),
            (Phase::LostWrites, false),
            (Phase::Truncated, false),
        ] {
            let session = Session {
                cache_epoch: u64::MAX,
                size_bytes: u64::MAX,
                phase,
                writers: [Some(here); _],
            };
            Session::save(Some(session), &store).unwrap();
            assert_eq!(Session::read(&store), Some(session));
            assert_eq!(session.surviving_epoch(here), survives.then_some(u64::MAX), "{phase:?}");
        }
        Session::save(None, &store).unwrap();
        assert_eq!(Session::read(&store), None);
    }
}
