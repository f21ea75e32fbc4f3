//! What the user has asked for, checked against the devices that already exist.

use std::sync::Arc;

use anyhow::{Context, bail};
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Location, NamespaceInfo, Nqn, Options};

use crate::control::{Control, disk_path};
use crate::identity::Identity;
use crate::record::Record;
use crate::recovery::{cannot_recover, check_compatible};
use crate::registry::{DeviceLock, Registry};
use crate::sharing::Sharing;

/// A namespace that should have a device, and that device's options.
pub struct DeviceSpec {
    pub(crate) addresses: Vec<Address>,
    pub(crate) nqn: Nqn,
    pub(crate) namespace: NamespaceInfo,
    pub(crate) identity: Identity,
    pub(crate) options: Options,
    pub(crate) read_only: bool,
    pub(crate) sharing: Sharing,
    device_name: Option<String>,
}

/// The result of [`DeviceSpec::try_lock`].
pub enum LockAttempt {
    /// This process is to serve the device.
    Acquired(Arc<DeviceLock>),
    /// Another process has the lock, and perhaps this disk. It may be starting, serving or dying.
    Held(Option<u32>),
}

impl DeviceSpec {
    /// Identifies the namespace that `paths` lead to, over a connection that is then closed.
    pub fn locate(
        paths: &[Location],
        options: Options,
        read_only: bool,
        sharing: Sharing,
        device_name: Option<String>,
    ) -> anyhow::Result<Self> {
        let (subsystem, nsid) = Subsystem::locate(paths, &options)?;
        let (info, namespace) = (subsystem.info(), subsystem.namespace(nsid)?);
        Ok(Self {
            addresses: subsystem.paths().into_iter().map(|path| path.address).collect(),
            identity: Identity::of(&subsystem, &namespace),
            nqn: info.nqn,
            namespace,
            options,
            read_only,
            sharing,
            device_name,
        })
    }

    /// Tries to lock the namespace's record, which is created if there is none.
    pub fn try_lock(&self, registry: &Registry, control: &Control) -> anyhow::Result<LockAttempt> {
        let _registry_lock = registry.lock()?;
        let records = registry.records()?;
        self.check_name(&records, registry, control)?;
        if let Some(record) = records.iter().find(|it| it.identity.is_same(&self.identity)) {
            let disk = record.disk(control)?;
            if let Some(path) = disk.filter(|_| self.read_only && !record.read_only).map(disk_path)
            {
                bail!(
                    "the namespace is {path}, which is writable. Disconnect it, or drop --read-only"
                );
            }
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
                Some(_) => {}
            }
        }
        let lock = registry.add(self.identity.clone()).context("cannot start a record")?;
        self.prepare_new(lock)
    }

    /// An existing device keeps its sharing mode. If a flag asks for another, returns a description
    /// of the device's mode, and that flag.
    fn mismatch(&self, record: &Record) -> Option<(&'static str, &'static str)> {
        Some(match self.sharing {
            Sharing::Claimed(claim) if claim.is_exclusive && !record.claimed => {
                ("has no claim", "--claim")
            }
            Sharing::Claimed(claim) if claim.is_exclusive && record.lets_others_read => {
                ("other hosts may read", "--claim")
            }
            Sharing::Claimed(claim) if claim.takes_over && !record.claimed => {
                ("has no claim", "--take-over")
            }
            Sharing::Shared if record.claimed => ("is claimed", "--shared"),
            _ => return None,
        })
    }

    /// Prepares the record for a new device. The registry is locked meanwhile, so two devices
    /// cannot take the same name.
    fn prepare_new(&self, lock: DeviceLock) -> anyhow::Result<LockAttempt> {
        lock.update(|record| {
            (record.device_name, record.caches) = (self.device_name.clone(), Vec::new())
        })?;
        Ok(LockAttempt::Acquired(lock.into()))
    }

    /// Fails if `--name` would rename a device, or is another device's name.
    fn check_name(
        &self,
        records: &[Record],
        registry: &Registry,
        control: &Control,
    ) -> anyhow::Result<()> {
        let Some(name) = self.device_name.as_deref() else { return Ok(()) };
        for record in records {
            let is_same = record.identity.is_same(&self.identity);
            let (has_name, (nqn, nsid)) = (record.device_name == self.device_name, record.name());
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
