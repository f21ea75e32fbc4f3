//! The processes that share one runtime folder and rely on one claim. They count as one user of it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(super) struct Users {
    /// Each process has a shared lock on this file.
    shared: File,
    /// This file has the key of the claim that counts them, and outlasts a process that is killed.
    counted: PathBuf,
}

impl Users {
    /// Adds this process. `name` stands for the host and the namespace.
    pub(super) fn join(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(format!("{name}.claim"));
        let shared = File::create(&path).and_then(|file| file.lock_shared().map(|()| file));
        let shared = shared.with_context(|| format!("cannot lock {}", path.display()))?;
        Ok(Self { shared, counted: path.with_extension("counted") })
    }

    /// Keeps the others from taking the claim, until the file is dropped.
    pub(super) fn lock(&self) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(&self.counted)?;
        file.lock().map(|()| file)
    }

    pub(super) fn are_counted_by(&self, key: u64) -> bool {
        fs::read_to_string(&self.counted).is_ok_and(|it| it == key.to_string())
    }

    /// Records which claim counts these processes. With 0, none does.
    pub(super) fn set_counted_by(&self, key: u64) -> io::Result<()> {
        fs::write(&self.counted, key.to_string())
    }

    /// Removes this process. If it was the last, runs `last`, and no other joins meanwhile.
    pub(super) fn leave<T>(&self, last: impl FnOnce() -> T) -> Option<T> {
        if self.shared.unlock().is_ok() && self.shared.try_lock().is_err() {
            return None;
        }
        let outcome = last();
        _ = self.shared.unlock();
        Some(outcome)
    }
}
