//! `farblock disconnect`.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock::Location;
use farblock_core::frontend;
use farblock_fuse::SHUTDOWN_TIMEOUT;
use farblock_ublk::{self as ublk, Control, Record, Registry, STOP_TIMEOUT};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Signal, kill_process};

use crate::attach::disk::{self, Disk, WRITE_BACK_TIMEOUT};
use crate::attach::mount_table::{self, Entry};
use crate::attach::socket::{self, Peer};

/// How long to wait for the device's last user to go away. udev opens a device whenever a writer
/// has closed it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a serving process may take to exit, beyond the time that it waits for the target.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// The block device, the mounted folder, or the namespace that either has
    #[arg(value_name = "DEVICE|DIR|NAMESPACE")]
    path: PathBuf,
    /// Go ahead even if it is in use. Its I/O then fails
    #[arg(long)]
    force: bool,
    /// First unmount the file systems that are on the device
    #[arg(long, conflicts_with = "force")]
    unmount: bool,
}

pub fn run(Arguments { path, force, unmount }: Arguments) -> Result<()> {
    let path = match path.to_str().map(str::parse) {
        Some(Ok(location)) => attachment_of(&location)?,
        _ => path,
    };
    let entry = mount_table::find(&path)?;
    let folder = entry.is_none().then(|| path.canonicalize().ok()).flatten();
    // A mount that is gone from here may live on in another mount namespace.
    let peer = Peer::all()?.into_iter().find(|peer| match &entry {
        Some(entry) => peer.report.device == entry.device,
        None => {
            peer.report.kind == "mount" && folder.as_deref() == Some(Path::new(&peer.report.path))
        }
    });
    if entry.is_none() && peer.is_none() {
        let number =
            number_of(&path).with_context(|| unknown(path.display(), "mount or device"))?;
        return disconnect_device(number, force, unmount);
    }
    let watch = peer.as_ref().and_then(|peer| peer.watch().ok());
    if !force {
        entry.iter().try_for_each(Entry::unmount)?;
    }
    // An unmount ends the process only if no other mount namespace has a copy of the mount.
    if let Some(peer) = &peer
        && (force || is_unused(peer)?)
    {
        _ = peer.stop();
    }
    let outcome = watch.map(|watch| watch.outcome(SHUTDOWN_TIMEOUT + SHUTDOWN_TIMEOUT / 2));
    if force {
        // A server that answered has already detached the mount.
        entry.iter().try_for_each(Entry::abort)?;
    }
    match outcome {
        // The server is dead, stopped or another user's. The mount is gone all the same.
        None => Ok(()),
        Some(Some(outcome)) => outcome,
        Some(None) => bail!(
            "{} is unmounted, but its process did not confirm that it has flushed and ended. \
             `farblock list` shows whether it still runs",
            path.display()
        ),
    }
}

/// The one device or mount that has this namespace by this address. No target is asked.
fn attachment_of(location: &Location) -> Result<PathBuf> {
    let (peers, address) = (Peer::all()?, location.address().to_string());
    let reports = peers.iter().map(|peer| &peer.report);
    let subsystems =
        reports.flat_map(|report| report.subsystems.iter().map(move |it| (report, it)));
    let mut found = Vec::from_iter(subsystems);
    found.retain(|(_, subsystem)| subsystem.paths.iter().any(|path| path.address == address));
    if let Some(name) = location.nqn() {
        found = frontend::named(name, found, |(_, subsystem)| &subsystem.nqn);
    }
    found.retain(|(_, it)| location.nsid().is_none_or(|nsid| it.namespaces.contains(&nsid)));
    let [(report, subsystem)] = found[..] else {
        let choices =
            found.iter().map(|(report, it)| format!("\n  {} has {}", report.path, it.nqn));
        ensure!(
            !found.is_empty(),
            "no device or mount whose process answers has {location}. `farblock list` shows them all"
        );
        bail!("more than one matches. Name a device or a folder:{}", String::from_iter(choices));
    };
    ensure!(
        report.subsystems.len() == 1
            && (location.nsid().is_none() || subsystem.namespaces.len() == 1),
        "{} has other namespaces too. To disconnect them all, name that folder",
        report.path
    );
    Ok(report.path.clone().into())
}

/// Whether a mount's process says that it has no open files. It fails if the process has some. The
/// kernel tells it of a close only afterwards, so this allows for a delay.
fn is_unused(peer: &Peer) -> Result<bool> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    while let Some(has_open_files) = peer.fresh_report().and_then(|it| it.has_open_files) {
        if !has_open_files {
            return Ok(true);
        }
        ensure!(
            Instant::now() < deadline,
            "{} is unmounted here, but its files are open by way of another mount, perhaps in a \
             container. Close them and disconnect again, or add --force to fail their I/O",
            peer.report.path
        );
        thread::sleep(POLL_INTERVAL);
    }
    Ok(false)
}

fn unknown(path: impl Display, kind: &str) -> String {
    format!("{path} is not a Farblock {kind}. `farblock list` shows those that are")
}

/// The N of a path that resolves to `/dev/ublkbN`.
fn number_of(path: &Path) -> Option<u32> {
    path.canonicalize().ok()?.to_str()?.strip_prefix("/dev/ublkb")?.parse().ok()
}

fn disconnect_device(number: u32, force: bool, unmount: bool) -> Result<()> {
    let (control, path) = (Control::open()?, ublk::disk_path(number));
    let registry = Registry::within(&socket::private_runtime_folder()?);
    let has_this_disk =
        |record: &Record| record.disk(&control).is_ok_and(|disk| disk == Some(number));
    let record = registry.records()?.into_iter().find(has_this_disk);
    let record = record.with_context(|| unknown(&path, "device"))?;
    let server = Peer::serving(&path)?;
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
    let deadline = Instant::now() + EXIT_TIMEOUT;
    while record.disk(&control)?.is_some() {
        if let Some(device_lock) = registry.try_lock(&record)? {
            let in_use = Disk::new(number).user().is_some();
            device_lock.remove(&control, in_use)?;
            if record.claimed {
                tracing::warn!(
                    "its claim, if this host still has it, stays until `farblock reservation unregister`"
                );
            }
            ensure!(
                record.read_only || !in_use && !record.may_have_unflushed_writes(),
                "{path} is gone, but it had no process to flush it. What was not synced may be lost"
            );
            break;
        }
        ensure!(
            Instant::now() < deadline,
            "the process of {path} does not end. Kill it, and try again"
        );
        // Only the serving process has this open, and the driver waits for its requests.
        if let Some(pid) = disk::opener(&[ublk::char_path(number).into()]) {
            _ = kill_process(pid, Signal::KILL);
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// Stops a serving process and returns its outcome. `None` if it reported none.
fn stop(server: &Peer) -> Option<Result<()>> {
    server.stop().ok()?.outcome(WRITE_BACK_TIMEOUT + STOP_TIMEOUT + EXIT_TIMEOUT)
}

/// Unmounts newest first, since a mount may lie within an older one. A failure stops no other.
fn unmount_all(number: u32) -> Result<()> {
    let (disk, path) = (Disk::new(number), ublk::disk_path(number));
    let release = |folder: PathBuf| {
        // A path names only the topmost mount.
        let outcome = match disk.is_on_top_at(&folder) {
            true => unmount(&folder, UnmountFlags::NOFOLLOW).map_err(|error| error.to_string()),
            false => Err("another file system is mounted over it".into()),
        };
        match outcome {
            // If it is no longer mounted, propagation or another process has unmounted it.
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

fn ensure_unused(number: u32) -> Result<()> {
    let (path, deadline) = (ublk::disk_path(number), Instant::now() + RELEASE_TIMEOUT);
    // An exclusive open detects unseen users, such as a mount in a container.
    let opened_exclusively = || {
        let opened = File::options().read(true).custom_flags(libc::O_EXCL).open(&path);
        let is_busy = opened.is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY));
        is_busy.then(|| "is in use, perhaps in a container".into())
    };
    while let Some(user) = Disk::new(number).user().or_else(opened_exclusively) {
        let may_wait = Instant::now() < deadline;
        ensure!(may_wait, "{path} {user}. Release it first, or add --force to fail its I/O");
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
