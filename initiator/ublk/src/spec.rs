//! What the user has asked for, checked against the devices that already exist.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use farblock_core::frontend;
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Location, NamespaceInfo, Nqn, Options};

use crate::control::{Control, disk_path};
use crate::record::{Identity, Record};
use crate::recovery::{cannot_recover, check_compatible};
use crate::registry::{DeviceLock, Registry};
use crate::sharing::Sharing;

const MAX_NAME_BYTES: usize = 64;

#[derive(clap::Args)]
pub struct Settings {
    /// Have udev link /dev/farblock/NAME to the device
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// Refuse writes
    #[arg(long)]
    pub(crate) read_only: bool,
    #[command(flatten)]
    pub(crate) sharing: Sharing,
}

impl Settings {
    /// The disks that have this name, if one is given, and whatever `paths` say of their namespace.
    /// Each comes with its NQN and its NSID.
    pub fn matching_disks(
        &self,
        paths: &[Location],
        registry: &Registry,
        control: &Control,
    ) -> Result<Vec<(u32, String, u32)>> {
        let mut disks = Vec::new();
        for record in registry.records()? {
            if (self.name.is_none() || self.name == record.device_name)
                && let Some(number) = record.disk(control)?
            {
                disks.push((number, record.identity.nqn, record.identity.nsid));
            }
        }
        for name in paths.iter().filter_map(Location::nqn) {
            disks = frontend::named(name, disks, |(_, nqn, _)| nqn);
        }
        disks.retain(|(.., nsid)| paths.iter().filter_map(Location::nsid).all(|it| it == *nsid));
        Ok(disks)
    }
}

fn has_same_short_name(one: &str, other: &str) -> bool {
    one.rsplit(':').next() == other.rsplit(':').next()
}

/// Parses a name that needs no escaping in udev, fstab or systemd, and is not a partition's.
fn name(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || !text.chars().all(is_plain) || text.len() > MAX_NAME_BYTES {
        return Err(format!(
            "give up to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `_` and `.`, with a letter \
             or digit first"
        ));
    }
    if text.rsplit_once("-part").is_some_and(|(_, end)| end.parse::<u32>().is_ok()) {
        return Err("names that end in -partN are for partitions. Choose another".into());
    }
    Ok(text.into())
}

/// A namespace that should have a device, and that device's options.
pub struct DeviceSpec {
    pub(crate) addresses: Vec<Address>,
    pub(crate) nqn: Nqn,
    pub(crate) namespace: NamespaceInfo,
    identity: Identity,
    pub(crate) options: Options,
    pub(crate) settings: Settings,
}

pub enum LockAttempt {
    Acquired(Arc<DeviceLock>),
    /// Another process has the lock, and perhaps this disk. It may be starting, serving or dying.
    Held(Option<u32>),
}

impl DeviceSpec {
    /// Identifies the namespace that `paths` lead to, over a connection that is then closed.
    ///
    /// If the device with the given `--name` exists, a short name keeps the meaning that it had.
    pub fn locate(
        paths: &[Location],
        (options, settings): (Options, Settings),
        registry: &Registry,
        control: &Control,
    ) -> Result<Self> {
        let is_short_for =
            |nqn: &str| paths.iter().filter_map(Location::nqn).any(|name| name.as_str() != nqn);
        let named =
            settings.name.as_ref().map(|_| settings.matching_disks(paths, registry, control));
        let (subsystem, nsid) = match named.transpose()?.as_deref() {
            Some([(number, nqn, _)]) if is_short_for(nqn) => {
                let (path, nqn) = (disk_path(*number), nqn.parse::<Nqn>()?);
                let paths = Vec::from_iter(paths.iter().map(|it| it.with_nqn(nqn.clone())));
                Subsystem::locate(&paths, &options).with_context(|| {
                    format!("that name stands for {nqn} until {path} is disconnected")
                })?
            }
            _ => Subsystem::locate(paths, &options)?,
        };
        let (nqn, namespace) = (subsystem.info().nqn, subsystem.namespace(nsid)?);
        let addresses = subsystem.paths().into_iter().map(|path| path.address).collect();
        let identity = Identity::of(&subsystem, &namespace);
        Ok(Self { addresses, nqn, namespace, identity, options, settings })
    }

    /// Tries to lock the namespace's record, which is created if there is none.
    pub fn try_lock(&self, registry: &Registry, control: &Control) -> Result<LockAttempt> {
        let _registry_lock = registry.lock()?;
        let records = registry.records()?;
        self.check_name(&records, registry, control)?;
        if let Some(record) = records.iter().find(|it| it.identity.is_same(&self.identity)) {
            let disk = record.disk(control)?;
            if let Some((path, (has, flag))) = disk.map(disk_path).zip(self.mismatch(record)) {
                bail!("the namespace is {path}, which {has}. Disconnect it, or drop {flag}");
            }
            return match registry.try_lock(record)? {
                Some(lock) if disk.is_some() => Ok(LockAttempt::Acquired(lock.into())),
                Some(lock) => self.prepare_new(lock),
                None => Ok(LockAttempt::Held(disk)),
            };
        }
        for record in &records {
            let Some(abandoned) = registry.try_lock(record)? else { continue };
            match record.disk(control)? {
                None => abandoned.remove(control, true)?,
                Some(number) if record.identity.has_name_of(&self.identity) => {
                    check_compatible(number, record, &self.namespace)?;
                    let change = "has other identifiers now, so it is other data";
                    return Err(cannot_recover(number, change));
                }
                Some(number) if has_same_short_name(&record.identity.nqn, self.nqn.as_str()) => {
                    let Identity { nqn, nsid, .. } = &record.identity;
                    tracing::warn!(
                        "{} has no process, and is not recovered, since it holds other data \
                         (namespace {nsid} of {nqn})",
                        disk_path(number)
                    );
                }
                Some(_) => {}
            }
        }
        let lock = registry.add(self.identity.clone()).context("cannot start a record")?;
        self.prepare_new(lock)
    }

    /// An existing device keeps its mode. If a flag asks for another, returns a description of the
    /// device's mode, and that flag.
    fn mismatch(&self, record: &Record) -> Option<(&'static str, &'static str)> {
        let Sharing { claim, take_over, shared, .. } = self.settings.sharing;
        Some(match record.claimed {
            _ if self.settings.read_only && !record.read_only => ("is writable", "--read-only"),
            false if claim => ("has no claim", "--claim"),
            false if take_over => ("has no claim", "--take-over"),
            true if claim && record.lets_others_read => ("other hosts may read", "--claim"),
            true if shared => ("is claimed", "--shared"),
            _ => return None,
        })
    }

    /// Prepares the record for a new device. The registry is locked meanwhile, so two devices
    /// cannot take the same name.
    fn prepare_new(&self, lock: DeviceLock) -> Result<LockAttempt> {
        lock.update(|record| {
            (record.device_name, record.caches) = (self.settings.name.clone(), Vec::new())
        })?;
        Ok(LockAttempt::Acquired(lock.into()))
    }

    /// Fails if `--name` would rename a device, or is another device's name.
    fn check_name(&self, records: &[Record], registry: &Registry, control: &Control) -> Result<()> {
        let Some(name) = self.settings.name.as_deref() else { return Ok(()) };
        for record in records {
            let is_same = record.identity.is_same(&self.identity);
            let has_name = record.device_name == self.settings.name;
            let Identity { nqn, nsid, .. } = &record.identity;
            match record.disk(control)?.map(disk_path) {
                Some(path) if is_same && !has_name => bail!(
                    "the namespace is {path}, which is not named {name}. Disconnect it, or drop \
                     --name"
                ),
                Some(path) if has_name && !is_same => bail!(
                    "{name} is the name of {path}, which holds other data (namespace {nsid} of \
                     {nqn:?}). Disconnect it, or choose another name"
                ),
                None if has_name && !is_same && registry.try_lock(record)?.is_none() => bail!(
                    "another process is giving the name {name} to namespace {nsid} of {nqn:?}. \
                     Choose another name"
                ),
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder_add_a_property_or_pass_for_a_partition() {
        for good in ["db", "0", "db-1.old_copy", "spare-parts", &"x".repeat(64)] {
            assert_eq!(name(good).as_deref(), Ok(good));
        }
        for bad in ["", "..", "-a", "a/b", "a b", "a\nB=1", "é", "db-part1", &"x".repeat(65)] {
            assert!(name(bad).is_err(), "{bad:?}");
        }
    }
}
