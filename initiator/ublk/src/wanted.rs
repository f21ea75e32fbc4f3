//! Whether a namespace has a device already, and whether that device may be taken over.

use std::sync::Arc;

use anyhow::{Context, bail};

use super::record::{Identity, Record, Registry, Tenure};
use super::{Control, Sharing, disk_path};
use farblock_core::polled::Subsystem;
use farblock_core::{Address, Location, NamespaceInfo, Nqn, Options};

/// A namespace that should have a device.
pub struct Wanted {
    pub(super) addresses: Vec<Address>,
    pub(super) nqn: Nqn,
    pub(super) namespace: NamespaceInfo,
    pub(super) identity: Identity,
    pub(super) options: Options,
    pub(super) read_only: bool,
    pub(super) sharing: Sharing,
    device_name: Option<String>,
}

/// Who is to serve it.
pub enum Turn {
    /// This process.
    Granted(Arc<Tenure>),
    /// Another, which may be starting, serving or dying. This is its disk, if it has one.
    Taken(Option<u32>),
}

impl Wanted {
    /// Asks the target what `paths` lead to. That connection carries no I/O, and ends here.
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

    /// Finds the namespace's record, or starts one.
    pub fn turn(&self, registry: &Registry, control: &Control) -> anyhow::Result<Turn> {
        let _alone = registry.lock()?;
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
            return match registry.take(record)? {
                Some(tenure) if disk.is_some() => Ok(Turn::Granted(tenure.into())),
                Some(tenure) => self.grant_new(tenure),
                None => Ok(Turn::Taken(disk)),
            };
        }
        for record in &records {
            let Some(abandoned) = registry.take(record)? else { continue };
            match record.disk(control)? {
                None => abandoned.retire(control, true)?,
                Some(number) if record.identity.has_name_of(&self.identity) => {
                    check_fit(number, record, &self.namespace)?;
                    return Err(unfit(number, "has other identifiers now, so it is other data"));
                }
                Some(_) => {}
            }
        }
        let tenure = registry.add(self.identity.clone()).context("cannot start a record")?;
        self.grant_new(tenure)
    }

    /// A device keeps its mode, so no flag may ask for another. Gives what it has, and that flag.
    fn mismatch(&self, record: &Record) -> Option<(&'static str, &'static str)> {
        Some(match self.sharing {
            Sharing::Claimed(terms) if terms.is_exclusive && !record.claimed => {
                ("has no claim", "--claim")
            }
            Sharing::Claimed(terms) if terms.is_exclusive && record.lets_others_read => {
                ("other hosts may read", "--claim")
            }
            Sharing::Claimed(terms) if terms.takes_over && !record.claimed => {
                ("has no claim", "--take-over")
            }
            Sharing::Shared if record.claimed => ("is claimed", "--shared"),
            _ => return None,
        })
    }

    /// The name is recorded under the registry's lock, so that two devices can't both take it.
    fn grant_new(&self, tenure: Tenure) -> anyhow::Result<Turn> {
        tenure.update(|record| {
            (record.device_name, record.caches) = (self.device_name.clone(), Vec::new())
        })?;
        Ok(Turn::Granted(tenure.into()))
    }

    /// A device keeps its name for life, and shares it with no other.
    fn check_name(
        &self,
        records: &[Record],
        registry: &Registry,
        control: &Control,
    ) -> anyhow::Result<()> {
        let Some(name) = self.device_name.as_deref() else { return Ok(()) };
        for record in records {
            let is_same = record.identity.is_same(&self.identity);
            let (has_name, (nqn, nsid)) = (record.device_name() == Some(name), record.name());
            match record.disk(control)?.map(disk_path) {
                Some(path) if is_same && !has_name => bail!(
                    "the namespace is {path}, which is not named {name}. Disconnect it, or drop \
                     --name"
                ),
                Some(path) if has_name && !is_same => bail!(
                    "{name} is the name of {path}, which holds other data (namespace {nsid} of \
                     {nqn:?}). Disconnect it, or choose another name"
                ),
                None if has_name && !is_same && registry.take(record)?.is_none() => bail!(
                    "another process is giving the name {name} to namespace {nsid} of {nqn:?}. \
                     Choose another name"
                ),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Refuses a namespace that cannot take the I/O that the disk of `record` is holding.
pub(super) fn check_fit(
    number: u32,
    record: &Record,
    namespace: &NamespaceInfo,
) -> anyhow::Result<()> {
    let change = if namespace.block_size != record.block_size {
        format!("has blocks of {} bytes now, not {}", namespace.block_size, record.block_size)
    } else if namespace.size_bytes < record.size_bytes {
        format!("has shrunk from {} to {} bytes", record.size_bytes, namespace.size_bytes)
    } else if namespace.read_only && !record.read_only {
        "is read-only now".into()
    } else {
        return Ok(());
    };
    Err(unfit(number, &change))
}

fn unfit(number: u32, change: &str) -> anyhow::Error {
    let path = disk_path(number);
    anyhow::anyhow!(
        "cannot recover {path}: its namespace {change}. Export it as it was and connect again, or \
         give up the I/O that waits with `farblock disconnect --force {path}`"
    )
}
