//! Whether a namespace has a device already, and whether that device may be taken over.

use std::sync::Arc;

use anyhow::{Context, bail};

use super::record::{Identity, Record, Registry, Tenure};
use super::{Control, disk_path};
use crate::polled::Subsystem;
use crate::{Address, Location, NamespaceInfo, Nqn, Options};

/// A namespace that should have a device.
pub struct Wanted {
    pub(super) addresses: Vec<Address>,
    pub(super) nqn: Nqn,
    pub(super) namespace: NamespaceInfo,
    pub(super) identity: Identity,
    pub(super) options: Options,
    pub(super) read_only: bool,
    pub(super) claim: bool,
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
        claim: bool,
    ) -> anyhow::Result<Self> {
        let (subsystem, nsid) = Subsystem::locate(paths, &options)?;
        let (info, namespace) = (subsystem.info(), subsystem.namespace(nsid)?);
        Ok(Self {
            addresses: subsystem.paths().into_iter().map(|path| path.address).collect(),
            identity: Identity::of(&info, &namespace),
            nqn: info.nqn,
            namespace,
            options,
            read_only,
            claim,
        })
    }

    /// Finds the namespace's record, or starts one.
    pub fn turn(&self, registry: &Registry, control: &Control) -> anyhow::Result<Turn> {
        let _alone = registry.lock()?;
        let records = registry.records()?;
        if let Some(record) = records.iter().find(|it| it.identity.is_same(&self.identity)) {
            let disk = record.disk(control)?;
            if let Some(path) = disk.filter(|_| self.read_only && !record.read_only).map(disk_path)
            {
                bail!(
                    "the namespace is {path}, which is writable. Disconnect it, or drop --read-only"
                );
            }
            if let Some(path) = disk.filter(|_| self.claim && !record.claimed).map(disk_path) {
                bail!(
                    "the namespace is {path}, which has no claim. Disconnect it, or drop --claim"
                );
            }
            return Ok(registry
                .take(record)?
                .map(Arc::new)
                .map_or(Turn::Taken(disk), Turn::Granted));
        }
        for record in &records {
            let Some(abandoned) = registry.take(record)? else { continue };
            match record.disk(control)? {
                None => abandoned.retire(control, true)?,
                Some(number) if record.identity.has_name_of(&self.identity) => {
                    return Err(unfit(number, "has other identifiers now, so it is other data"));
                }
                Some(_) => {}
            }
        }
        let tenure = registry.add(self.identity.clone()).context("cannot start a record")?;
        Ok(Turn::Granted(tenure.into()))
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
