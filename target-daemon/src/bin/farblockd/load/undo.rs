//! Putting files back as they were, when a start or a change fails part of the way.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use farblock_target_core::export::Disk;
use tracing::warn;

use super::BRIEF_PATIENCE;
use super::journal::{Entry, Journal};
use crate::drive::cache;
use crate::state::session::Session;
use crate::{drive, state};

/// Dropping this undoes what it lists, the last first. With a journal, so does the next start.
#[derive(Default)]
#[must_use]
pub struct Undo {
    deeds: Vec<Deed>,
    pub journal: Option<Journal>,
}

pub enum Deed {
    /// With what it held before, if it was there.
    Wrote(PathBuf, Option<Vec<u8>>),
    /// With the size that it had.
    Enlarged(File, u64),
    /// A reservation store, with the session that it had.
    Opened(Disk, Option<Session>),
}

impl Undo {
    /// Comes before the deed, which must not be done if this fails.
    pub fn note(&mut self, deed: Deed) -> Result<()> {
        self.note_all(vec![deed])
    }

    pub fn note_all(&mut self, deeds: Vec<Deed>) -> Result<()> {
        let entry = |deed: &Deed| match deed {
            Deed::Wrote(path, before) => {
                Some(Entry::Wrote { path: path.clone(), before: before.clone() })
            }
            _ => None,
        };
        self.log(deeds.iter().filter_map(entry).collect())?;
        self.deeds.extend(deeds);
        Ok(())
    }

    /// Adds to the journal, if there is one.
    pub fn log(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.add(entries))
    }

    /// Creates a backing file, already claimed.
    pub fn create(&mut self, path: &Path, bytes: u64) -> Result<File> {
        let draft = drive::draft_of(path);
        self.log(vec![Entry::Created { path: path.to_owned(), draft: draft.clone() }])?;
        let file = drive::create(path, &draft, bytes)?;
        self.deeds.push(Deed::Wrote(path.to_owned(), None));
        Ok(file)
    }

    /// A point for [`Undo::back_to`].
    pub fn mark(&self) -> usize {
        self.deeds.len()
    }

    /// Records go before their files, since a record without its file refuses the next start.
    pub fn back_to(&mut self, mark: usize) {
        for deed in self.deeds.drain(mark..).rev() {
            match deed {
                Deed::Wrote(path, before) => put_back(&path, before.as_deref()),
                Deed::Enlarged(file, bytes) => file
                    .set_len(bytes)
                    .unwrap_or_else(|error| warn!("cannot give a file its old size back: {error}")),
                Deed::Opened(store, session) => {
                    _ = cache::within(BRIEF_PATIENCE, move || Session::save(session, store))
                }
            }
        }
    }

    /// Nothing is to be undone.
    pub fn keep(mut self) {
        self.deeds.clear();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.back_to(0);
    }
}

/// Makes a file hold `before` again, or with `None` be gone again.
pub fn put_back(path: &Path, before: Option<&[u8]>) {
    if before.is_none() || fs::read(path).ok().as_deref() != before {
        state::restore(path, before)
            .unwrap_or_else(|error| warn!("cannot put {} back as it was: {error}", path.display()));
    }
}
