//! Growing a volume, and setting its caps and labels.

use std::num::NonZeroU64;

use anyhow::{Context, Result, ensure};
use farblock_fabric::Size;
use farblock_target_api::volume::{Name, Update};
use farblock_target_api::{ErrorCode, Flags, Outcome};
use serde_json::Value;

use super::catalog::{State, require_volume_name};
use super::{Volumes, invalid};
use crate::config::{self, MAX_IOPS, MIN_BANDWIDTH};
use crate::display;
use crate::pool::Record;

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 255;

/// More than LVM or any file system holds.
pub const MAX_BYTES: u64 = 1 << 62;

impl Volumes {
    pub(super) fn update(&self, name: &Name, update: &Update, flags: Flags) -> Result<Outcome> {
        let mut image = self.get(name)?;
        let (old, mut new) = (image.record.clone(), Record::clone(&image.record));
        if let Some(value) = &update.size {
            require_volume_name(name)?;
            new.size_bytes = whole_blocks(size("size", value)?, old.block_size)?;
            let refusal = format!(
                "{name} has {} already, and a volume only grows",
                Size(old.size_bytes).exact()
            );
            ensure!(new.size_bytes >= old.size_bytes, ErrorCode::WouldShrink.with(refusal));
        }
        new.max_iops = update.max_iops.as_ref().map_or(Ok(old.max_iops), iops)?;
        new.max_bandwidth =
            update.max_bandwidth.as_ref().map_or(Ok(old.max_bandwidth), bandwidth)?;
        for (key, value) in &update.labels {
            match value {
                Some(value) => new.labels.insert(key.clone(), value.clone()),
                None => new.labels.remove(key),
            };
        }
        check_labels(&new)?;
        let changes = describe(&old, &new);
        if new.size_bytes > old.size_bytes {
            // Growing a file that was truncated would hide that.
            image.require_online()?;
        }
        if !changes.is_empty() && !flags.dry_run {
            if new.size_bytes > old.size_bytes {
                let device =
                    if let State::Open(device) = &image.state { Some(device) } else { None };
                let fault = device.and_then(|it| it.fault(&image.pool.path(&old)));
                ensure!(fault.is_none(), fault.map(|it| it.reason).unwrap_or_default());
                image
                    .pool
                    .resize(&old, new.size_bytes)
                    .with_context(|| format!("cannot grow {name}"))?;
                if let Some(device) = device {
                    image.state = State::Open(device.resized(new.size_bytes).into());
                }
            }
            self.save(image, new)?;
        }
        Ok(self.outcome(changes, [name]))
    }
}

fn describe(old: &Record, new: &Record) -> Vec<String> {
    let (name, mut changes) = (&new.name, Vec::new());
    if new.size_bytes != old.size_bytes {
        let [from, to] = [old, new].map(|it| Size(it.size_bytes).exact());
        changes.push(format!("grow {name} from {from} to {to}"));
    }
    changes.extend(
        (new.limits() != old.limits()).then(|| display::limit(&name.to_string(), new.limits())),
    );
    let removed = old.labels.keys().filter(|key| !new.labels.contains_key(*key));
    changes.extend(removed.map(|key| format!("remove the label {key} of {name}")));
    let set = new.labels.iter().filter(|(key, value)| old.labels.get(*key) != Some(value));
    changes.extend(set.map(|(key, value)| format!("label {name} with {key}={value}")));
    changes
}

pub fn check_labels(record: &Record) -> Result<()> {
    ensure!(
        record.labels.len() <= MAX_LABELS,
        invalid(format!("labels: give at most {MAX_LABELS}"))
    );
    for (key, value) in &record.labels {
        let is_text = |it: &str| it.len() <= MAX_LABEL_BYTES && !it.contains(char::is_control);
        ensure!(
            is_text(key) && is_text(value) && !key.is_empty() && !key.contains('='),
            invalid(format!(
                "labels: a key or a value is one line of up to {MAX_LABEL_BYTES} bytes, and a key is \
                 not empty and has no ="
            ))
        );
    }
    Ok(())
}

/// Reads a number of bytes, with or without a unit.
pub fn size(key: &str, value: &Value) -> Result<u64> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let Size(bytes) = text.parse().map_err(|error| invalid(format!("{key}: {error}")))?;
    ensure!(bytes <= MAX_BYTES, invalid(format!("{key}: give at most {}", Size(MAX_BYTES))));
    Ok(bytes)
}

pub fn whole_blocks(bytes: u64, block_size: u32) -> Result<u64> {
    Ok(config::whole_blocks(bytes, block_size)
        .map_err(|error| invalid(format!("size: {error}")))?)
}

pub fn iops(value: &Value) -> Result<Option<NonZeroU64>> {
    let cap = value.as_u64().filter(|&it| it <= MAX_IOPS).and_then(NonZeroU64::new);
    ensure!(
        cap.is_some() || value.is_null(),
        invalid(format!("max_iops: give a number from 1 to {MAX_IOPS}"))
    );
    Ok(cap)
}

pub fn bandwidth(value: &Value) -> Result<Option<NonZeroU64>> {
    let Some(bytes) = (!value.is_null()).then(|| size("max_bandwidth", value)).transpose()? else {
        return Ok(None);
    };
    ensure!(
        bytes >= MIN_BANDWIDTH,
        invalid("max_bandwidth: give 64K or more. This is bytes in a second")
    );
    Ok(NonZeroU64::new(bytes))
}
