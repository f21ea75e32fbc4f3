//! Putting files back as they were, when a start or a change fails part of the way.

use std::fs::File;
use std::path::PathBuf;

use tracing::warn;

use crate::state;

/// Dropping this undoes what it lists, the last first.
#[derive(Default)]
#[must_use]
pub struct Undo(Vec<Deed>);

pub enum Deed {
    /// With what it held before, if it was there.
    Wrote(PathBuf, Option<Vec<u8>>),
    /// With the size that it had.
    Enlarged(File, u64),
}

impl Undo {
    pub fn note(&mut self, deed: Deed) {
        self.0.push(deed);
    }

    pub fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Undo {
    /// Records go before their files, since a record without its file refuses the next start.
    fn drop(&mut self) {
        for deed in self.0.iter().rev() {
            match deed {
                Deed::Wrote(path, before) => state::restore(path, before.as_deref())
                    .unwrap_or_else(|error| {
                        warn!("cannot put {} back as it was: {error}", path.display())
                    }),
                Deed::Enlarged(file, bytes) => file
                    .set_len(*bytes)
                    .unwrap_or_else(|error| warn!("cannot give a file its old size back: {error}")),
            }
        }
    }
}
