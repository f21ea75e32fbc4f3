//! Loading the keys of hosts.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use farblock_fabric::key_file::{self, KeyFileError};
use farblock_nvme::Nqn;
use farblock_target_core::export::{Grant, Keys};

use super::options::Recheck;
use super::served::Served;
use crate::config::{self, KeyFiles};

/// The grant of a subsystem's host. The host keeps the keys that it has, unless it is given other
/// files or they are rechecked.
pub fn grant(
    served: &Served,
    (nqn, host): (&Nqn, &Nqn),
    wanted: &config::Grant,
    recheck: &Recheck,
    warnings: &mut Vec<String>,
) -> Result<Grant> {
    let before = served.config.subsystem(nqn).and_then(|it| it.grants.get(host));
    let has_same_files = before.is_some_and(|it| it.key_files == wanted.key_files);
    let old = served.export(nqn).and_then(|it| it.grants.get(host)).filter(|_| has_same_files);
    let kept = match recheck {
        Recheck::Keys(subsystem, named) if (subsystem, named) == (nqn, host) => None,
        Recheck::Everything => None,
        _ => old,
    };
    // A start locks out only the host that has a fault. A live change that adds one is refused.
    let may_lock_out = matches!(recheck, Recheck::Start { is_strict: false, .. })
        || old.is_some_and(|it| it.suspended.is_some());
    let mut grant = Grant::default();
    match (&wanted.fault, &wanted.key_files, kept) {
        (Some(fault), ..) => {
            ensure!(may_lock_out, "host {host}: {fault}");
            warnings.extend(kept.is_none().then(|| format!("{host} is locked out: {fault}")));
            grant.suspended = Some(fault.clone());
        }
        (None, None, _) => {}
        (None, Some(_), Some(kept)) => grant = kept.clone(),
        (None, Some(files), None) => match read_keys(files, warnings) {
            Ok(keys) => grant.keys = Some(keys),
            Err(error) if may_lock_out => {
                warnings
                    .push(format!("{host} cannot connect until a reload finds its keys: {error}"));
                grant.suspended = Some(error.to_string());
            }
            Err(error) => bail!("host {host}: {error}"),
        },
    }
    (grant.namespaces, grant.read_only) = (wanted.namespaces.clone(), wanted.read_only);
    Ok(grant)
}

fn read_keys(files: &KeyFiles, warnings: &mut Vec<String>) -> Result<Keys, KeyFileError> {
    let mut read = |path: &Path| {
        let file = key_file::read(path)?;
        let warning = file.warning.filter(|it| !warnings.contains(it));
        warnings.extend(warning);
        Ok::<_, KeyFileError>(file.key)
    };
    let host = read(&files.host)?;
    Ok(Keys { host, controller: files.controller.as_deref().map(read).transpose()? })
}
