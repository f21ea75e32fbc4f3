//! Changing the size of a namespace. Its storage grows before hosts may use the new blocks, and
//! shrinks only once no host can reach the old ones.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
use farblock_fabric::Size;
use farblock_target_api::ErrorCode;
use farblock_target_core::export::{Medium, NamespaceExport};
use rustix::fs::{SeekFrom, seek};

use super::load::intent_log::Entry;
use super::load::{Undo, UndoAction};
use crate::drive::Fingerprint;

/// What the operator has said about one namespace's size.
pub struct Sizing {
    /// The size that it is to have.
    pub asked: Option<u64>,
    /// With no size asked, it takes the size of its storage if it can.
    pub follows: bool,
    /// The same, and it is an error if it cannot.
    pub must_follow: bool,
    pub may_shrink: bool,
}

/// A file or memory that the daemon is to resize.
pub struct Resize {
    medium: Medium,
    label: String,
    from: u64,
    to: u64,
}

impl Sizing {
    /// Gives `export` its new size, and says whether its storage must be resized too.
    pub fn plan(
        &self,
        export: &mut NamespaceExport,
        medium: Option<&Medium>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Resize>> {
        if self.asked.is_none() && !self.follows && !self.must_follow {
            return Ok(None);
        }
        let (served, block, label) =
            (export.geometry.bytes(), u64::from(export.geometry.block_bytes), &export.label);
        let actual = match medium {
            Some(Medium::Device(disk) | Medium::File(disk)) => seek(disk, SeekFrom::End(0))?,
            _ => served,
        };
        let bytes = self.asked.unwrap_or(actual / block * block);
        ensure!(
            bytes.is_multiple_of(block),
            "give a size that is a multiple of its block, {block} bytes"
        );
        match medium {
            Some(Medium::Device(_)) if bytes / block != actual / block => bail!(
                "{label} is a device of {}. Resize the device itself, and then run `farblockd \
                 namespace resize` with no size",
                Size(actual)
            ),
            Some(Medium::File(_))
                if export.read_only && self.asked.is_some_and(|it| it != actual) =>
            {
                bail!("it is read-only")
            }
            Some(Medium::Memory(memory)) if bytes > memory.size() as u64 => {
                bail!("its memory can grow only to {} before a restart", Size(memory.size() as u64))
            }
            _ => {}
        }
        let resize = medium.filter(|it| {
            self.asked.is_some_and(|it| it != actual) && !matches!(it, Medium::Device(_))
        });
        let from = if resize.is_some() { actual.max(served) } else { served };
        if bytes == 0 || bytes < from && !self.may_shrink {
            let (from, to) = (Size(from), Size(bytes));
            let fault = match bytes {
                0 => format!(
                    "{label} is gone or empty. Remove the namespace, or use `farblockd adopt`"
                ),
                _ => format!(
                    "{label} would shrink from {from} to {to}, which loses the data beyond. If \
                     that is meant, give --allow-shrink"
                ),
            };
            let code = if bytes == 0 { ErrorCode::Conflict } else { ErrorCode::WouldShrink };
            ensure!(self.asked.is_none() && !self.must_follow, code.with(fault));
            warnings.push(fault);
            return Ok(None);
        }
        export.geometry.blocks = bytes / block;
        Ok(resize.map(|it| Resize {
            medium: it.clone(),
            label: label.clone(),
            from: actual,
            to: bytes,
        }))
    }
}

impl Resize {
    pub fn grow(&self, undo: &mut Undo) -> Result<()> {
        if let (Medium::File(disk), true) = (&self.medium, self.to > self.from) {
            self.log(disk, undo)?;
            undo.push(UndoAction::Truncate(disk.as_fd().try_clone_to_owned()?.into(), self.from))?;
            self.set_length(disk)?;
        }
        Ok(())
    }

    /// Makes the next start shrink the file, in case the daemon dies after the commit point and
    /// before it has done so.
    pub fn log_shrink(&self, undo: &mut Undo) -> Result<()> {
        match &self.medium {
            Medium::File(disk) if self.to < self.from => self.log(disk, undo),
            _ => Ok(()),
        }
    }

    pub fn is_of(&self, label: &str) -> bool {
        self.label == label
    }

    fn log(&self, file: impl AsFd, undo: &mut Undo) -> Result<()> {
        let metadata = File::from(file.as_fd().try_clone_to_owned()?).metadata()?;
        let (path, fingerprint) = (self.label.clone().into(), Fingerprint::of_file(&metadata).text);
        undo.log(vec![Entry::Resized { path, fingerprint, from: self.from, to: self.to }])
    }

    pub fn shrink(&self) -> Result<()> {
        match &self.medium {
            _ if self.to > self.from => {}
            Medium::File(disk) => self.set_length(disk)?,
            Medium::Memory(memory) => memory.release(self.to as usize..self.from as usize),
            Medium::Device(_) => {}
        }
        Ok(())
    }

    fn set_length(&self, file: impl AsFd) -> Result<()> {
        let file = File::from(file.as_fd().try_clone_to_owned()?);
        let set = file.set_len(self.to).and_then(|()| file.sync_all());
        set.with_context(|| format!("cannot give {} the size {}", self.label, Size(self.to)))
    }
}
