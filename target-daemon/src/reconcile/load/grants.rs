//! Loading the keys of hosts.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use farblock_fabric::key_file::{self, KeyFileError};
use farblock_nvme::Nqn;
use farblock_target_core::export::{Grant, Key, Keys};

use super::Loader;
use crate::config::{KeyFiles, Subsystem};

/// What to do about a host's key files.
#[derive(Clone, Copy)]
pub enum KeyLoading<'a> {
    /// Keep the keys that the host has.
    Keep(&'a Grant),
    /// Read the files. If they are unusable, lock out this host alone.
    Try,
    Require,
}

impl Loader<'_> {
    pub fn grants<'a>(
        &mut self,
        wanted: &Subsystem,
        loading: impl Fn(&Nqn) -> KeyLoading<'a>,
    ) -> Result<BTreeMap<Nqn, Grant>> {
        let mut grants = BTreeMap::new();
        for (host, wanted) in &wanted.grants {
            let mut grant = Grant::default();
            match (&wanted.fault, &wanted.key_files, loading(host)) {
                (Some(fault), _, loading) => {
                    grant.suspended = Some(self.lock_out(host, fault, loading)?);
                }
                (_, None, _) => {}
                (_, _, KeyLoading::Keep(served)) => grant = served.clone(),
                (_, Some(files), loading) => match (self.keys(files), loading) {
                    (Ok(keys), _) => grant.keys = Some(keys),
                    (Err(error), KeyLoading::Require) => bail!("host {host}: {error}"),
                    (Err(error), _) => {
                        self.warnings.push(format!(
                            "{host} cannot connect until a reload finds its keys: {error}"
                        ));
                        grant.suspended = Some(error.to_string());
                    }
                },
            }
            (grant.namespaces, grant.read_only) = (wanted.namespaces.clone(), wanted.read_only);
            grants.insert(host.clone(), grant);
        }
        Ok(grants)
    }

    /// A start locks out a host whose table has a fault. A live change that adds such a table is
    /// refused.
    fn lock_out(&mut self, host: &Nqn, fault: &str, loading: KeyLoading<'_>) -> Result<String> {
        match loading {
            KeyLoading::Try => self.warnings.push(format!("{host} is locked out: {fault}")),
            KeyLoading::Keep(served) if served.suspended.is_some() => {}
            KeyLoading::Keep(_) | KeyLoading::Require => bail!("host {host}: {fault}"),
        }
        Ok(fault.to_owned())
    }

    pub fn warn_of_idle_grants(&mut self, subsystem: &Subsystem) {
        let idle = subsystem.granted_ids().filter(|it| subsystem.namespace(it.1).is_none());
        self.warnings.extend(idle.map(|(host, id)| {
            format!("{host} may use namespace {id}, and there is none. It will get whichever is given that ID")
        }));
    }

    fn keys(&mut self, files: &KeyFiles) -> Result<Keys, KeyFileError> {
        let host = self.key(&files.host)?;
        Ok(Keys {
            host,
            controller: files.controller.as_deref().map(|it| self.key(it)).transpose()?,
        })
    }

    fn key(&mut self, path: &Path) -> Result<Key, KeyFileError> {
        let file = key_file::read(path)?;
        let warning = file.warning.filter(|it| !self.warnings.contains(it));
        self.warnings.extend(warning);
        Ok(file.key)
    }
}
