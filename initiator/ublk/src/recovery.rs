//! Taking over the device of a process that has died.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use farblock_core::frontend::{self, Claim};
use farblock_core::polled::Subsystem;
use farblock_core::{Namespace, NamespaceInfo};

use crate::abi::{DeviceInfo, state};
use crate::control::{Control, disk_path};
use crate::record::Record;
use crate::registry::DeviceLock;
use crate::sharing::check_usable;

/// How long the kernel may take to release a process that has died.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// If the record's last process has left a disk, waits until the kernel has quiesced it.
pub fn wait_for_orphan(control: &Control, lock: &DeviceLock) -> Result<Option<DeviceInfo>> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    while let Some(info) = lock.record().device(control)? {
        match info.state {
            state::QUIESCED => return Ok(Some(info)),
            state::DEAD => return lock.remove_device(control, true).map(|()| None),
            _ if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
            _ => bail!(
                "the kernel has not yet let go of the last process of {}. Connect again",
                disk_path(info.number)
            ),
        }
    }
    Ok(None)
}

/// Refuses to recover a disk on a namespace that cannot take the I/O that it holds.
pub fn check_compatible(number: u32, record: &Record, namespace: &NamespaceInfo) -> Result<()> {
    let change = if namespace.block_size != record.block_size {
        format!("has blocks of {} bytes now, not {}", namespace.block_size, record.block_size)
    } else if namespace.size_bytes < record.size_bytes {
        format!("has shrunk from {} to {} bytes", record.size_bytes, namespace.size_bytes)
    } else if namespace.read_only && !record.read_only {
        "is read-only now".into()
    } else {
        return Ok(());
    };
    Err(cannot_recover(number, &change))
}

pub fn cannot_recover(number: u32, change: &str) -> anyhow::Error {
    let path = disk_path(number);
    anyhow!(
        "cannot recover {path}: its namespace {change}. Export it as it was and connect again, or \
         give up the I/O that waits with `farblock disconnect --force {path}`"
    )
}

/// Resumes the claim of a device that is being recovered, if it had one.
pub fn resume_claim(
    record: &Record,
    number: u32,
    namespace: Namespace,
    runtime_folder: &Path,
) -> Result<Option<Claim>> {
    let path = disk_path(number);
    let give_up = format!("Give up the I/O that waits with `farblock disconnect --force {path}`");
    if !record.claimed {
        let explain = |error| anyhow!("cannot recover {path}: {error:#}. {give_up}");
        return check_usable(&namespace, !record.read_only).map(|()| None).map_err(explain);
    }
    Claim::resume(record.claim_key, namespace, runtime_folder).map(Some).map_err(|error| {
        anyhow!(
            "cannot recover {path}: {error:#}. {give_up}. If no other host has written since, you \
             can run `farblock reservation acquire` and connect again instead"
        )
    })
}

/// Makes flushes cover the writes that a dead process acknowledged, and records this process's
/// unflushed writes for the next.
pub fn persist_caches(subsystem: &Subsystem, nsid: u32, lock: &Arc<DeviceLock>) {
    let weak = Arc::downgrade(lock);
    frontend::persist_cache_epochs(subsystem, nsid, lock.record().caches, move |caches| {
        if let Some(Err(error)) = weak.upgrade().map(|it| it.update(|it| it.caches = caches)) {
            tracing::warn!("cannot record the target's cache for recovery: {error}");
        }
    });
}

/// Tells the driver that a new process is taking over.
pub fn start(control: &Control, number: u32) -> Result<()> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let Err(error) = control.start_recovery(number) else { return Ok(()) };
        match error.raw_os_error() {
            // The kernel is still tearing down the dead process's rings.
            Some(libc::EBUSY) if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
            // An earlier attempt has already started the recovery.
            Some(libc::EINVAL) => return Ok(()),
            _ => bail!("cannot recover {}: {error}. Connect again", disk_path(number)),
        }
    }
}
