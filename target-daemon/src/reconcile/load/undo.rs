//! Putting files back as they were, when a start or a change fails part of the way.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use farblock_backend::drive;

use super::intent_log::{Entry, IntentLog, restore};

/// Dropping this runs its actions, the last first. With an intent log, the next start does so after
/// a crash.
#[derive(Default)]
#[must_use]
pub struct Undo {
    actions: Vec<Box<dyn FnOnce() + Send>>,
    pub intent_log: Option<IntentLog>,
}

impl Undo {
    /// Call this before the step that `action` undoes.
    pub fn push(&mut self, action: impl FnOnce() + Send + 'static) {
        self.actions.push(Box::new(action));
    }

    /// Remembers what files hold, or that they do not exist. Do not write them if this fails.
    pub fn preserve(&mut self, paths: Vec<PathBuf>) -> Result<()> {
        let files = Vec::from_iter(paths.into_iter().map(|path| (fs::read(&path).ok(), path)));
        let entries = files.iter().cloned().map(|(before, path)| Entry::Wrote { path, before });
        self.log(entries.collect())?;
        for (before, path) in files {
            self.push(move || restore(&path, before.as_deref()));
        }
        Ok(())
    }

    /// Adds to the intent log, if there is one.
    pub fn log(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.intent_log.as_mut().map_or(Ok(()), |intent_log| intent_log.add(entries))
    }

    pub fn create(&mut self, path: &Path, bytes: u64) -> Result<File> {
        let (path, draft) = (path.to_owned(), drive::draft_of(path));
        self.log(vec![Entry::Created { path: path.clone(), draft: draft.clone() }])?;
        let file = drive::create(&path, &draft, bytes)?;
        self.push(move || restore(&path, None));
        Ok(file)
    }

    /// A point for [`Undo::roll_back_to`].
    pub fn mark(&self) -> usize {
        self.actions.len()
    }

    /// Records are removed before their files, since the next start would refuse a record without
    /// its file.
    pub fn roll_back_to(&mut self, mark: usize) {
        self.actions.drain(mark..).rev().for_each(|action| action());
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
