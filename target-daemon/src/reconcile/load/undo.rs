//! Putting files back as they were, when a start or a change fails part of the way.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use farblock_backend::Backend;
use farblock_backend::drive;
use farblock_backend::drive::with_timeout;
use tracing::warn;

use super::SHORT_FLUSH_TIMEOUT;
use super::intent_log::{Entry, IntentLog, restore};
use crate::state::session::Session;

/// Dropping this runs its actions, the last first. With an intent log, the next start does so after
/// a crash.
#[derive(Default)]
#[must_use]
pub struct Undo {
    actions: Vec<UndoAction>,
    pub intent_log: Option<IntentLog>,
}

pub enum UndoAction {
    /// Gives a file its old contents, or with `None` deletes it.
    Restore(PathBuf, Option<Vec<u8>>),
    /// Gives storage that was enlarged its old size.
    Resize(Arc<dyn Backend>, u64),
    /// Gives a reservation store its old session.
    RestoreSession(Arc<File>, Option<Session>),
}

impl Undo {
    /// Call this before the step that `action` undoes, and do not take that step if this fails.
    pub fn push(&mut self, action: UndoAction) -> Result<()> {
        self.push_all(vec![action])
    }

    pub fn push_all(&mut self, actions: Vec<UndoAction>) -> Result<()> {
        let entry = |action: &UndoAction| match action {
            UndoAction::Restore(path, before) => {
                Some(Entry::Wrote { path: path.clone(), before: before.clone() })
            }
            _ => None,
        };
        self.log(actions.iter().filter_map(entry).collect())?;
        self.actions.extend(actions);
        Ok(())
    }

    /// Adds to the intent log, if there is one.
    pub fn log(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.intent_log.as_mut().map_or(Ok(()), |intent_log| intent_log.add(entries))
    }

    /// Creates a backing file, already locked.
    pub fn create(&mut self, path: &Path, bytes: u64) -> Result<File> {
        let draft = drive::draft_of(path);
        self.log(vec![Entry::Created { path: path.to_owned(), draft: draft.clone() }])?;
        let file = drive::create(path, &draft, bytes)?;
        self.actions.push(UndoAction::Restore(path.to_owned(), None));
        Ok(file)
    }

    /// A point for [`Undo::roll_back_to`].
    pub fn mark(&self) -> usize {
        self.actions.len()
    }

    /// Records are removed before their files, since the next start would refuse a record without
    /// its file.
    pub fn roll_back_to(&mut self, mark: usize) {
        for action in self.actions.drain(mark..).rev() {
            match action {
                UndoAction::Restore(path, before) => restore(&path, before.as_deref()),
                UndoAction::Resize(backend, bytes) => {
                    backend.resize(bytes).unwrap_or_else(|error| {
                        warn!("cannot give the storage its old size back: {error}")
                    })
                }
                UndoAction::RestoreSession(store, session) => {
                    _ = with_timeout(SHORT_FLUSH_TIMEOUT, move || Session::save(session, store))
                }
            }
        }
    }

    /// Keeps all that has been done.
    pub fn discard(mut self) {
        self.actions.clear();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.roll_back_to(0);
    }
}
