//! Creating a volume, empty or as a clone.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive::{BLOCK_BYTES, is_block_size};
use farblock_fabric::Size;
use farblock_target_api::ErrorCode::AlreadyExists;
use farblock_target_api::volume::{Name, NewVolume};
use farblock_target_api::{Flags, Outcome};

use super::catalog::{Image, OpenPool, require_volume_name};
use super::draft::{Draft, commit};
use super::hosts::{check_hosts, describe_grant};
use super::update::{bandwidth, check_labels, iops, size, whole_blocks};
use super::{Volumes, invalid};
use crate::config::ceph_name;
use crate::pool::{RbdPool, Record};

impl Volumes {
    pub(super) fn create(&self, name: &Name, asked: &NewVolume, flags: Flags) -> Result<Outcome> {
        require_volume_name(name)?;
        let bytes = asked.size.as_ref().map(|it| size("size", it)).transpose()?;
        let block_size = asked.block_size.as_ref().map(block_size).transpose()?;
        let mut record = Record::new(name.clone(), 0, block_size.unwrap_or(*BLOCK_BYTES.start()));
        (record.origin, record.shared) = (asked.from.clone(), asked.shared);
        record.labels = asked.labels.clone();
        let known = asked.from.iter().chain([name]).find_map(|it| self.find(it).ok()?);
        let home = known.map(|it| it.pool).or_else(|| self.pool(asked.pool.as_deref()).ok());
        let settings = home.as_ref().map_or(self.settings.load_full(), |it| self.settings_of(it));
        for (host, permission) in &asked.hosts {
            let other = record.hosts.insert(self.grantee(&settings, host)?, *permission);
            ensure!(
                other.is_none_or(|it| it == *permission),
                invalid(format!("host {host} is given both as a writer and as a reader"))
            );
        }
        record.max_iops = asked.max_iops.as_ref().map(iops).transpose()?.flatten();
        record.max_bandwidth = asked.max_bandwidth.as_ref().map(bandwidth).transpose()?.flatten();
        check_hosts(&record)?;
        check_labels(&record)?;
        ensure!(
            bytes.is_some() || asked.from.is_some() || asked.adopt.is_some(),
            invalid("give a size, or a snapshot to clone")
        );
        ensure!(
            asked.adopt.is_none() || bytes.is_none() && asked.from.is_none(),
            invalid("an adopted image keeps its size and its contents")
        );
        if let Some(existing) = self.find(name)? {
            let is_that_image =
                |image: &String| existing.pool.path(&existing.record).ends_with(image);
            let other =
                AlreadyExists.with(format!("volume {name} exists already, and is another image"));
            ensure!(asked.adopt.as_ref().is_none_or(is_that_image), other);
            check_same(&existing, &record, (bytes, block_size), asked.pool.as_deref())?;
            return Ok(self.outcome(Vec::new(), [name]));
        }
        self.check_name_is_free(name)?;
        self.check_room()?;

        let source = asked.from.as_ref().map(|from| self.get_snapshot(from)).transpose()?;
        let pool = match &source {
            Some(source) => {
                check_clone(source, asked, (bytes, block_size))?;
                (record.block_size, record.contents) =
                    (source.record.block_size, source.record.contents);
                source.pool.clone()
            }
            None => self.pool(asked.pool.as_deref())?,
        };
        let adoption = asked.adopt.as_ref().map(|image| adoption(&pool, image)).transpose()?;
        let bytes = bytes
            .or(adoption.map(|it| it.2))
            .or(source.as_ref().map(|it| it.record.size_bytes))
            .expect("one of the three is given");
        record.size_bytes = whole_blocks(bytes, record.block_size)?;
        ensure!(
            adoption.is_none() || record.size_bytes == bytes,
            invalid(format!("the image has {bytes} bytes, which is no whole number of blocks"))
        );
        if let Some((shared, image, _)) = adoption.filter(|_| !flags.dry_run) {
            shared.adopt(&record, image)?;
            shared.gateway.settle()?;
        } else if !flags.dry_run {
            let draft = match &source {
                Some(source) => clone(&source.record, record, &pool),
                None => allocate(record, block_size, &pool),
            };
            let draft =
                draft.with_context(|| format!("cannot create {name} in pool {}", pool.name))?;
            record = draft.record.clone();
            self.serve(commit(vec![draft])?)?;
        }
        let origin = asked.from.as_ref().map(|from| format!(", from {from}"));
        let origin = origin
            .or(adoption.map(|it| format!(", which is the image {}", it.1)))
            .unwrap_or_default();
        let size = Size(record.size_bytes).exact();
        let mut changes =
            vec![format!("create volume {name} in pool {}: {size}{origin}", pool.name)];
        for (host, permission) in &record.hosts {
            changes.push(describe_grant(name, &settings.title(host), *permission));
        }
        let mut outcome = self.outcome(changes, [name]);
        outcome.warnings.extend(record.hosts.keys().filter_map(|host| settings.empty_group(host)));
        let advice =
            format!("no host may use {name} yet. Run `farblockd volume allow {name} HOST`");
        outcome.warnings.extend(record.hosts.is_empty().then_some(advice));
        Ok(outcome)
    }

    /// A new volume must not inherit the snapshots of one that was removed behind the daemon's back.
    pub(super) fn check_name_is_free(&self, name: &Name) -> Result<()> {
        let catalog = self.catalog();
        let Some(left) = catalog.snapshots_of(name).next() else { return Ok(()) };
        let left = &left.record.name;
        bail!(AlreadyExists.with(format!(
            "an earlier volume has left {left}. Delete that, or choose another name"
        )))
    }
}

/// The pool, the name and the size of an image that can be adopted.
fn adoption<'a>(pool: &'a OpenPool, image: &'a str) -> Result<(&'a RbdPool, &'a str, u64)> {
    let refusal =
        || invalid(format!("only a pool in Ceph adopts images, and {} is none", pool.name));
    let shared = pool.shared().ok_or_else(refusal)?;
    let image =
        image.strip_prefix(&format!("{}/", shared.gateway.store.login.pool)).unwrap_or(image);
    ceph_name(image).map_err(|fault| invalid(format!("adopt: {fault}")))?;
    Ok((shared, image, shared.examine(image)?))
}

fn block_size(value: &serde_json::Value) -> Result<u32> {
    let bytes = u32::try_from(size("block_size", value)?).ok().filter(|&it| is_block_size(it));
    Ok(bytes.ok_or_else(|| invalid("block_size: give a power of two from 512 to 65536"))?)
}

/// The size and the block size, as far as the call gives them.
type Sizes = (Option<u64>, Option<u32>);

/// Passes only a repeat of the call that made `existing`.
fn check_same(
    existing: &Image,
    asked: &Record,
    (bytes, block_size): Sizes,
    pool: Option<&str>,
) -> Result<()> {
    let own = &existing.record;
    let differences = [
        ("size", bytes.is_some_and(|it| it - it % u64::from(own.block_size) != own.size_bytes)),
        ("block size", block_size.is_some_and(|it| it != own.block_size)),
        ("pool", pool.is_some_and(|it| it != existing.pool.name)),
        ("origin", asked.origin != own.origin),
        ("hosts", asked.hosts != own.hosts || asked.shared != own.shared),
        ("caps", asked.limits() != own.limits()),
        ("labels", asked.labels != own.labels),
    ];
    let Some((what, _)) = differences.into_iter().find(|it| it.1) else { return Ok(()) };
    let name = &own.name;
    bail!(AlreadyExists.with(format!(
        "volume {name} exists already, and differs in its {what}. See `farblockd volume show {name}`"
    )))
}

fn check_clone(source: &Image, asked: &NewVolume, (bytes, block_size): Sizes) -> Result<()> {
    let (Record { name, size_bytes, .. }, pool) = (&*source.record, &source.pool.name);
    ensure!(
        asked.pool.as_ref().is_none_or(|it| it == pool),
        invalid(format!(
            "a clone stays in the pool of {name}, which is {pool}. To move it, export and import it"
        ))
    );
    ensure!(
        bytes.is_none_or(|it| it >= *size_bytes),
        invalid(format!("a clone of {name} needs at least its {}", Size(*size_bytes).exact()))
    );
    ensure!(
        block_size.is_none_or(|it| it == source.record.block_size),
        invalid(format!("a clone keeps the block size of {name}"))
    );
    Ok(())
}

fn clone(source: &Record, record: Record, pool: &Arc<OpenPool>) -> Result<Draft> {
    let draft = Draft::copy(source, record, pool)?;
    pool.resize(&draft.record, draft.record.size_bytes).map(|()| draft)
}

fn allocate(record: Record, block_size: Option<u32>, pool: &Arc<OpenPool>) -> Result<Draft> {
    let mut draft = Draft::empty(record, pool)?;
    draft.fit_blocks(block_size)?;
    Ok(draft)
}

impl Draft {
    /// Sets the block size, by default to the smallest that the storage can do, and rounds the size
    /// down to it.
    pub(super) fn fit_blocks(&mut self, block_size: Option<u32>) -> Result<()> {
        self.record.block_size = self.pool.block_size(&self.record, block_size)?;
        self.record.size_bytes = whole_blocks(self.record.size_bytes, self.record.block_size)?;
        Ok(())
    }
}
