//! Loading the keys of hosts.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use farblock_fabric::key_file::{self, KeyFileError};
use farblock_nvme::{KeyKind, KeySet, Nqn};
use farblock_target_core::export::{Grant, HostExport, HostKeys, Keys};

use super::options::Recheck;
use super::served::Served;
use crate::config::{self, Host, KeyFiles};

/// The grant of a subsystem's host, which messages call `name`. The host keeps the keys that it
/// has, unless it is given other files or they are rechecked.
pub fn grant(
    served: &Served,
    (nqn, host, name): (&Nqn, &Nqn, &str),
    wanted: &config::Grant,
    recheck: &Recheck,
    warnings: &mut Vec<String>,
) -> Result<Grant> {
    let before = served.config.subsystem(nqn).and_then(|it| it.grants.get(host));
    let has_same_files = before.is_some_and(|it| it.key_files == wanted.key_files);
    let old = served.export(nqn).and_then(|it| it.grants.get(host)).filter(|_| has_same_files);
    let kept = old.filter(|_| !recheck.rereads_keys(Some(nqn), host));
    let may_lock_out = recheck.may_lock_out() || old.is_some_and(|it| it.suspended.is_some());
    let (keys, suspended) = match (&wanted.fault, kept) {
        (Some(fault), _) => {
            ensure!(may_lock_out, "host {name}: {fault}");
            warnings.extend(kept.is_none().then(|| format!("{name} is locked out: {fault}")));
            (HostKeys::default(), Some(fault.clone()))
        }
        (None, Some(kept)) if !wanted.key_files.is_empty() => {
            (kept.keys.clone(), kept.suspended.clone())
        }
        (None, _) => load(name, &wanted.key_files, may_lock_out, warnings)?,
    };
    Ok(Grant {
        keys,
        allow_no_key: wanted.allow_no_key,
        namespaces: wanted.namespaces.clone(),
        read_only: wanted.read_only,
        suspended,
    })
}

/// The same for a host's definition.
pub fn definition(
    served: &Served,
    wanted: &Host,
    recheck: &Recheck,
    warnings: &mut Vec<String>,
) -> Result<HostExport> {
    let Host { nqn, name, key_files, .. } = wanted;
    let has_same_files = served.config.hosts.get(nqn).is_some_and(|it| it.key_files == *key_files);
    let old = served.hosts.by_nqn.get(nqn).filter(|_| has_same_files);
    let may_lock_out = recheck.may_lock_out() || old.is_some_and(|it| it.suspended.is_some());
    let (keys, suspended) = match old.filter(|_| !recheck.rereads_keys(None, nqn)) {
        Some(kept) => (kept.keys.clone(), kept.suspended.clone()),
        None => load(name.as_deref().unwrap_or(nqn.as_str()), key_files, may_lock_out, warnings)?,
    };
    Ok(HostExport { name: name.clone(), keys, suspended })
}

/// A host's keys, or else why it is locked out.
fn load(
    name: &str,
    files: &KeyFiles,
    may_lock_out: bool,
    warnings: &mut Vec<String>,
) -> Result<(HostKeys, Option<String>)> {
    match read_all(files, warnings) {
        Ok(keys) => {
            // The host's key is how the target tells which controller key a host has.
            let is_half_rotated = keys.dhchap.as_ref().is_some_and(|Keys { host, controller }| {
                host.old.is_none() && controller.as_ref().is_some_and(|it| it.old.is_some())
            });
            let fault = format!(
                "host {name} has two controller keys and only one key of its own. Rotate the two \
                 files together, and retire their old keys together"
            );
            ensure!(may_lock_out || !is_half_rotated, fault);
            warnings.extend(is_half_rotated.then_some(fault));
            Ok((keys, None))
        }
        Err(error) if may_lock_out => {
            warnings.push(format!("{name} cannot connect until a reload finds its keys: {error}"));
            Ok((HostKeys::default(), Some(error.to_string())))
        }
        Err(error) => bail!("host {name}: {error}"),
    }
}

fn read_all(files: &KeyFiles, warnings: &mut Vec<String>) -> Result<HostKeys, KeyFileError> {
    let host = read(files.dhchap.as_deref(), warnings)?;
    let controller = read(files.controller.as_deref(), warnings)?;
    let dhchap = host.map(|host| Keys { host, controller });
    Ok(HostKeys { dhchap, tls: read(files.tls.as_deref(), warnings)? })
}

fn read<K: KeyKind>(
    path: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<Option<KeySet<K>>, KeyFileError> {
    let Some(file) = path.map(key_file::read).transpose()? else { return Ok(None) };
    let warning = file.warning.filter(|it| !warnings.contains(it));
    warnings.extend(warning);
    Ok(Some(file.keys))
}
