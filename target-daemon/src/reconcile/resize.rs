//! Changing the size of a namespace. Its storage grows before hosts may use the new blocks, and
//! shrinks only once no host can reach the old ones.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive::Fingerprint;
use farblock_backend::{Abilities, Backend};
use farblock_fabric::Size;
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode;
use farblock_target_core::export::NamespaceExport;
use tracing::warn;

use super::load::Undo;
use super::load::intent_log::Entry;
use super::options::{ChangeOptions, Recheck};
use crate::config::{Namespace, whole_blocks};

pub struct Resize {
    backend: Arc<dyn Backend>,
    pub label: String,
    from: u64,
    to: u64,
}

/// Gives `export` the size that it has as `wanted`, and says whether its storage must be resized
/// too. With no size asked, a reload or a resize gives it the size of its storage.
pub fn plan_size(
    options: &ChangeOptions,
    (nqn, old, wanted): (&Nqn, &Namespace, &Namespace),
    export: &mut NamespaceExport,
    backend: Option<&Arc<dyn Backend>>,
    warnings: &mut Vec<String>,
) -> Result<Option<Resize>> {
    let is_given = options.resize(nqn, wanted.id);
    let asked = wanted.bytes().filter(|_| wanted.bytes() != old.bytes() || is_given == Some(true));
    let may_follow = matches!(options.recheck, Recheck::Everything) && !wanted.is_shared();
    let must_follow = is_given == Some(false);
    ensure!(
        !(must_follow && wanted.is_shared()),
        "another target can take it over, so its size must be configured. Give the new size"
    );
    if asked.is_none() && !may_follow && !must_follow {
        return Ok(None);
    }
    let (served, block) = (export.geometry.bytes(), u64::from(export.geometry.block_bytes));
    let label = export.label.clone();
    let actual = backend.map_or(Ok(served), |backend| backend.bytes())?;
    let asked = asked.map(|bytes| whole_blocks(bytes, export.geometry.block_bytes));
    let asked = asked.transpose().map_err(anyhow::Error::msg)?;
    let bytes = asked.unwrap_or(actual / block * block);
    let is_asked_to_change = asked.is_some_and(|asked| asked != actual);
    let abilities = backend.map(|backend| backend.abilities());
    match abilities {
        Some(Abilities { max_bytes: None, .. }) if bytes / block != actual / block => bail!(
            "{label} is a device of {}. Resize the device itself, and then run `farblockd \
             namespace resize` with no size",
            Size(actual)
        ),
        Some(Abilities { max_bytes: Some(_), is_persistent: true, .. })
            if export.read_only && is_asked_to_change =>
        {
            bail!("it is read-only")
        }
        Some(Abilities { max_bytes: Some(max), is_persistent: false, .. }) if bytes > max => {
            bail!("its memory can grow only to {} before a restart", Size(max))
        }
        _ => {}
    }
    let is_resizable = abilities.is_some_and(|abilities| abilities.max_bytes.is_some());
    let resize = backend.filter(|_| is_asked_to_change && is_resizable);
    let from = if resize.is_some() { actual.max(served) } else { served };
    if bytes == 0 || bytes < from && !options.flags.allow_shrink {
        let (from, to) = (Size(from), Size(bytes));
        let fault = match bytes {
            0 => ErrorCode::Conflict.with(format!(
                "{label} is gone or empty. Remove the namespace, or use `farblockd adopt`"
            )),
            _ => ErrorCode::WouldShrink.with(format!(
                "{label} would shrink from {from} to {to}, which loses the data beyond. If \
                 that is meant, give --allow-shrink (allow_shrink=true in the API)"
            )),
        };
        ensure!(asked.is_none() && !must_follow, fault);
        warnings.push(fault.message);
        return Ok(None);
    }
    export.geometry.blocks = bytes / block;
    Ok(resize.cloned().map(|backend| Resize { backend, label, from: actual, to: bytes }))
}

impl Resize {
    pub fn grow(&self, undo: &mut Undo) -> Result<()> {
        if self.to > self.from {
            self.log(undo)?;
            let (backend, from) = (self.backend.clone(), self.from);
            let warn = |error| warn!("cannot give the storage its old size back: {error}");
            undo.push(move || backend.resize(from).unwrap_or_else(warn));
            self.apply()?;
        }
        Ok(())
    }

    /// Makes the next start shrink the file, in case the daemon dies after the commit point and
    /// before it has done so.
    pub fn log_shrink(&self, undo: &mut Undo) -> Result<()> {
        if self.to < self.from { self.log(undo) } else { Ok(()) }
    }

    pub fn shrink(&self) -> Result<()> {
        if self.to < self.from { self.apply() } else { Ok(()) }
    }

    fn log(&self, undo: &mut Undo) -> Result<()> {
        let Some(file) = self.backend.regular_file() else { return Ok(()) };
        let (path, fingerprint) =
            (self.label.clone().into(), Fingerprint::of_file(&file.metadata()?).text);
        undo.log(vec![Entry::Resized { path, fingerprint, from: self.from, to: self.to }])
    }

    fn apply(&self) -> Result<()> {
        let resized = self.backend.resize(self.to);
        resized.with_context(|| format!("cannot give {} the size {}", self.label, Size(self.to)))
    }
}
