//! The halves of `list` and `disconnect` that deal with block devices.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use farblock_ublk::{self as ublk, Control, Record, Registry, STOP_LIMIT};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Signal, kill_process};

use crate::attachment::{self, Peer, Report, SubsystemReport};
use crate::disk::{self, Disk};
use crate::write_back;

/// How long a user may take to go away. udev looks at a device whenever a writer has closed it.
const SETTLE: Duration = Duration::from_secs(2);

/// How long a process may take to end, beyond what it spends on the target.
const EXIT: Duration = Duration::from_secs(30);

const STEP: Duration = Duration::from_millis(50);

pub fn report(number: u32, pid: Option<u32>, state: &str, served: SubsystemReport) -> Report {
    Report {
        kind: "device".into(),
        path: ublk::disk_path(number),
        device: Disk::new(number).device(),
        pid,
        state: state.into(),
        subsystems: vec![served],
    }
}

/// The process that serves a device, if it answers.
pub fn server_of(number: u32) -> anyhow::Result<Option<Peer>> {
    let path = ublk::disk_path(number);
    Ok(Peer::all()?.into_iter().find(|peer| peer.report.path == path))
}

/// The recorded devices that are missing from `answered`.
pub fn silent(answered: &[Report]) -> anyhow::Result<Vec<Report>> {
    let Ok(control) = Control::open() else { return Ok(Vec::new()) };
    let (registry, mut reports) = (Registry::within(&attachment::own_folder()?), Vec::new());
    for record in registry.records()? {
        let Some(number) = record.disk(&control)? else { continue };
        if !answered.iter().any(|report| report.path == ublk::disk_path(number)) {
            let state = if registry.take(&record)?.is_some() { "dead" } else { "no-answer" };
            let (nqn, nsid) = record.name();
            let served = SubsystemReport { nqn: nqn.into(), namespaces: vec![nsid], paths: vec![] };
            reports.push(report(number, None, state, served));
        }
    }
    Ok(reports)
}

/// The N of a path that leads to `/dev/ublkbN`.
pub fn number_of(path: &Path) -> Option<u32> {
    path.canonicalize().ok()?.to_str()?.strip_prefix("/dev/ublkb")?.parse().ok()
}

pub fn disconnect(number: u32, force: bool, unmount: bool) -> anyhow::Result<()> {
    let (control, path) = (Control::open()?, ublk::disk_path(number));
    let registry = Registry::within(&attachment::own_folder()?);
    let is_it = |record: &Record| record.disk(&control).is_ok_and(|disk| disk == Some(number));
    let record = registry.records()?.into_iter().find(is_it).with_context(|| {
        format!("{path} is not a Farblock device. `farblock list` shows those that are")
    })?;
    let server = server_of(number)?;
    if !force {
        let server = server.with_context(|| {
            format!(
                "the process of {path} is dead or stopped, so nothing can be flushed. Recover it \
                 with `farblock connect`, or add --force to fail its I/O"
            )
        })?;
        if unmount {
            unmount_all(number)?;
        }
        ensure_unused(number)?;
        return stop(&server).with_context(|| {
            format!("the process of {path} did not confirm that it has ended. Try --force")
        })?;
    }
    if let Some(outcome) = server.as_ref().and_then(stop) {
        return outcome;
    }
    let limit = Instant::now() + EXIT;
    while record.disk(&control)?.is_some() {
        if let Some(tenure) = registry.take(&record)? {
            let in_use = Disk::new(number).user().is_some();
            tenure.retire(&control, in_use)?;
            if record.is_claimed() {
                tracing::warn!(
                    "its claim, if this host still has it, stays until `farblock reservation unregister`"
                );
            }
            ensure!(
                record.is_read_only() || !in_use && !record.may_have_unflushed_writes(),
                "{path} is gone, but it had no process to flush it. What was not synced may be lost"
            );
            break;
        }
        ensure!(
            Instant::now() < limit,
            "the process of {path} does not end. Kill it, and try again"
        );
        // Only one process can have this open, and the driver waits for that one's requests.
        if let Some(pid) = disk::opener(&[ublk::char_path(number).into()]) {
            _ = kill_process(pid, Signal::KILL);
        }
        thread::sleep(STEP);
    }
    Ok(())
}

/// How the process ended. `None` if it did not say.
fn stop(server: &Peer) -> Option<anyhow::Result<()>> {
    server.stop().ok()?.outcome(write_back::LIMIT + STOP_LIMIT + EXIT)
}

/// The latest first, since it may lie within an earlier one. One that fails does not stop the rest.
fn unmount_all(number: u32) -> anyhow::Result<()> {
    let (disk, path) = (Disk::new(number), ublk::disk_path(number));
    let release = |folder: PathBuf| {
        // A path names only the topmost mount.
        let outcome = match disk.is_on_top_at(&folder) {
            true => unmount(&folder, UnmountFlags::NOFOLLOW).map_err(|error| error.to_string()),
            false => Err("another file system is mounted over it".into()),
        };
        match outcome {
            // Otherwise it has gone with one of its peers, or by another's hand.
            Err(cause) if disk.mounts().contains(&folder) => bail!(
                "cannot unmount {}: {cause}. Release it first, or use --force to fail the I/O of \
                 {path}",
                folder.display()
            ),
            _ => Ok(()),
        }
    };
    disk.mounts().into_iter().rev().map(release).fold(Ok(()), Result::and)
}

fn ensure_unused(number: u32) -> anyhow::Result<()> {
    let (path, limit) = (ublk::disk_path(number), Instant::now() + SETTLE);
    // This finds what cannot be seen from here, such as a mount in a container.
    let claimed = || {
        let opened = File::options().read(true).custom_flags(libc::O_EXCL).open(&path);
        let is_busy = opened.is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY));
        is_busy.then(|| "is in use, perhaps in a container".into())
    };
    while let Some(user) = Disk::new(number).user().or_else(claimed) {
        if Instant::now() >= limit {
            bail!("{path} {user}. Release it first, or add --force to fail its I/O");
        }
        thread::sleep(STEP);
    }
    Ok(())
}
