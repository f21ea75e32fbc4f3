//! The intent log: what a change is doing to files, so that after a crash the next start can finish
//! or undo it.
//!
//! The configuration file decides which: the change holds if the file says what the change was to
//! make it say. Each entry is durable before its step is taken. Nothing that a host may have
//! written to is undone.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use farblock_backend::drive::{self, DriveInfo};
use farblock_fabric::Size;
use farblock_nvme::Nqn;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::config::{Config, Namespace};
use crate::state::{self, Folder, INTENT_LOG, State};
use crate::sys::durable;

/// Dropping this deletes its file, since the change has then been finished or undone.
pub struct IntentLog {
    folder: Arc<Folder>,
    contents: Contents,
    is_saved: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    /// What the configuration says once the change holds. If this is empty, an interrupted change
    /// is always undone.
    #[serde(rename = "goals")]
    expected: Vec<ExpectedNamespace>,
    entries: Vec<Entry>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct ExpectedNamespace {
    nqn: String,
    id: u32,
    path: String,
    size: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A new backing file, and the temporary name under which it is created.
    Created { path: PathBuf, draft: PathBuf },
    /// A file of the state folder, with what it held before if it was there.
    Wrote { path: PathBuf, before: Option<Vec<u8>> },
    /// A backing file that gets another size.
    Resized { path: PathBuf, fingerprint: String, from: u64, to: u64 },
}

impl ExpectedNamespace {
    pub fn new(nqn: &Nqn, wanted: &Namespace) -> Self {
        Self { nqn: nqn.to_string(), id: wanted.id, path: wanted.label(), size: wanted.bytes() }
    }

    fn is_in(&self, config: &Config) -> bool {
        let subsystem = self.nqn.parse().ok().and_then(|nqn| config.subsystem(&nqn));
        let found = subsystem.and_then(|it| it.namespace(self.id));
        found.is_some_and(|it| it.label() == self.path && it.bytes() == self.size)
    }
}

impl IntentLog {
    /// The file is created with the first entry.
    pub fn new(folder: Arc<Folder>, expected: Vec<ExpectedNamespace>) -> Self {
        Self { folder, contents: Contents { expected, entries: Vec::new() }, is_saved: false }
    }

    pub fn add(&mut self, mut entries: Vec<Entry>) -> Result<()> {
        // A reservation store outside the state folder is never undone, since another target may
        // use it.
        let folder = &self.folder.path;
        entries.retain(|it| !matches!(it, Entry::Wrote { path, .. } if !path.starts_with(folder)));
        if entries.is_empty() {
            return Ok(());
        }
        self.contents.entries.append(&mut entries);
        self.is_saved = true;
        self.folder.write([(folder.join(INTENT_LOG), &self.contents)])
    }

    /// Call this at the commit point, before hosts see the change. Gives a log of the files that
    /// are yet to shrink, if there are any.
    pub fn commit(mut self) -> Option<Self> {
        let mut left = std::mem::take(&mut self.contents.entries);
        left.retain(|it| matches!(it, Entry::Resized { from, to, .. } if to < from));
        (!left.is_empty() && self.add(left).is_ok()).then_some(self)
    }
}

impl Drop for IntentLog {
    fn drop(&mut self) {
        if self.is_saved {
            remove(&self.folder);
        }
    }
}

fn remove(folder: &Folder) {
    let path = folder.path.join(INTENT_LOG);
    durable::remove(&path).unwrap_or_else(|it| warn!("cannot delete {}: {it}", path.display()));
}

impl Contents {
    fn read(state_dir: &Path) -> Result<Option<Self>> {
        let (path, mut damage) = (state_dir.join(INTENT_LOG), Default::default());
        let contents = state::read(&path, &mut damage)?;
        if contents.is_none() && path.exists() {
            warn!("{} is damaged, so an interrupted change stays half done", path.display());
        }
        Ok(contents)
    }

    fn holds(&self, config: &Config) -> bool {
        !self.expected.is_empty() && self.expected.iter().all(|namespace| namespace.is_in(config))
    }
}

/// Finishes or undoes the change in which the last daemon died, if it died in one.
pub fn recover(config: &Config, folder: &Folder) -> Result<()> {
    let Some(contents) = Contents::read(&folder.path)? else { return Ok(()) };
    let holds = contents.holds(config);
    info!("{} the change that was interrupted", if holds { "finishing" } else { "undoing" });
    for entry in contents.entries.iter().rev() {
        replay(entry, holds).unwrap_or_else(|error| warn!("{error:#}"));
    }
    remove(folder);
    Ok(())
}

/// Gives `state` the records that [`recover`] would leave.
pub fn simulate_recovery(config: &Config, state: &mut State) -> Result<()> {
    let undone = Contents::read(&state.dir)?.filter(|it| !it.holds(config)).unwrap_or_default();
    for entry in undone.entries.iter().rev() {
        if let Entry::Wrote { path, before } = entry {
            state.assume_contents(path, before.as_deref());
        }
    }
    Ok(())
}

fn replay(entry: &Entry, holds: bool) -> Result<()> {
    // Locking waits for the dead daemon's writes, which may still be in flight.
    let lock = |path: &Path| -> Result<File> {
        drive::lock(path, false, drive::LOCK_TIMEOUT)
            .with_context(|| format!("cannot open {}", path.display()))
    };
    match *entry {
        Entry::Wrote { ref path, ref before } if !holds => {
            _ = fs::remove_file(durable::draft_of(path));
            restore(path, before.as_deref());
        }
        Entry::Created { ref path, ref draft } if !holds => {
            _ = fs::remove_file(draft);
            if path.exists() && drive::is_hole_from(&lock(path)?, 0) {
                restore(path, None);
            }
        }
        Entry::Resized { ref path, ref fingerprint, from, to } => {
            let file = lock(path)?;
            let info = DriveInfo::of(&file, false)?;
            let (now, wanted) = if holds { (from, to) } else { (to, from) };
            let is_safe = holds || from < to && drive::is_hole_from(&file, from);
            if info.fingerprint.text == *fingerprint && info.bytes == now && is_safe {
                file.set_len(wanted).and_then(|()| file.sync_all()).with_context(|| {
                    format!("cannot give {} the size {}", path.display(), Size(wanted))
                })?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Makes a file hold `old` again, or with `None` deletes it.
pub fn restore(path: &Path, old: Option<&[u8]>) {
    let restored = match old {
        Some(old) if fs::read(path).is_ok_and(|now| now == old) => Ok(()),
        Some(old) => durable::write(path, old),
        None => durable::remove(path),
    };
    restored.unwrap_or_else(|error| warn!("cannot put {} back as it was: {error}", path.display()));
}

#[test]
fn a_stored_intent_log_opens_whole() {
    let stored = serde_json::json!({
        "version": 1,
        "goals": [{"nqn": "a", "id": 1, "path": "/a", "size": 512}],
        "entries": [
            {"created": {"path": "/a", "draft": "/b"}},
            {"wrote": {"path": "/c", "before": [1]}},
            {"resized": {"path": "/a", "fingerprint": "file 1", "from": 1024, "to": 512}},
        ],
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(INTENT_LOG), stored.to_string()).unwrap();
    let contents = Contents::read(folder.path()).unwrap().unwrap();
    assert_eq!((contents.expected.len(), contents.entries.len()), (1, 3));
}
