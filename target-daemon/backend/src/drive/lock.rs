//! Locking a drive for this process alone.
//!
//! A write submitted to io_uring can outlive its process, and keeps its open file alive until it
//! has landed. Every lock here belongs to the open file that will do the I/O, so the kernel lets
//! a successor have the drive only once the last such write is done.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, mem, process, thread};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{CWD, FlockOperation, RenameFlags, renameat_with};
use rustix::io::Errno;
use tracing::warn;
use uuid::Uuid;

use super::extent::Extent;
use super::refusal::Refusal;
use super::users::{User, Users};

/// How long a dead process's writes may take to land. It spans several of Linux's I/O timeouts.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_PERIOD: Duration = Duration::from_millis(20);
const SCAN_PERIOD: Duration = Duration::from_secs(2);

/// Opens `path` exclusively. Refuses at once if something alive holds it, and otherwise waits.
pub fn lock(path: &Path, read_only: bool, timeout: Duration) -> Result<File, Refusal> {
    let start = Instant::now();
    let (mut next_scan, mut announced) = (start, false);
    let mut holder = None;
    loop {
        if let Some(file) = try_lock(path, read_only)? {
            return Ok(file);
        }
        // Refuse only after one more try: the holder may have let go during the scan.
        if let Some(user) = holder {
            return Err(Refusal::InUse(user));
        }
        if start.elapsed() > timeout {
            return Err(Refusal::StillHeld(timeout.as_secs()));
        }
        if Instant::now() >= next_scan {
            holder = live_holder(path);
            next_scan = Instant::now() + SCAN_PERIOD;
            if holder.is_none() && !mem::replace(&mut announced, true) {
                warn!(
                    "waiting up to {} s for {}: no live process is seen to hold it, so an earlier \
                     one may still have writes in flight",
                    timeout.as_secs(),
                    path.display()
                );
            }
        }
        thread::sleep(RETRY_PERIOD);
    }
}

/// Waits until this process has no lock left on `path`. The kernel lets go of a file a moment after
/// its last operation has been reported.
pub fn await_release(path: &Path, timeout: Duration) -> Result<(), Refusal> {
    let start = Instant::now();
    while matches!(try_lock(path, true), Ok(None)) {
        match live_holder(path) {
            Some(User::Locker { pid, .. }) if pid != process::id() => break,
            _ if start.elapsed() > timeout => return Err(Refusal::StillHeld(timeout.as_secs())),
            _ => thread::sleep(RETRY_PERIOD),
        }
    }
    Ok(())
}

/// A temporary name beside `path`, for [`create`].
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(".farblock-{}.new", Uuid::new_v4()))
}

/// Creates a sparse file of `bytes` at `path`, durably and already locked. It gets its name last,
/// since an empty file that a crash left there would be refused for ever.
pub fn create(path: &Path, draft: &Path, bytes: u64) -> Result<File, Refusal> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(draft)?;
    let fill = || {
        if !(lock_file(&file)? && lock_range(&file, false)?) {
            return Err(io::Error::from(io::ErrorKind::ResourceBusy));
        }
        file.set_len(bytes)?;
        file.sync_all()?;
        match renameat_with(CWD, draft, CWD, path, RenameFlags::NOREPLACE) {
            // NFS lacks that flag, and a link replaces nothing either.
            Err(Errno::INVAL) => fs::hard_link(draft, path),
            renamed => Ok(renamed?),
        }
    };
    let named = fill();
    _ = fs::remove_file(draft);
    named?;
    let synced = File::open(path.parent().unwrap_or(path)).and_then(|folder| folder.sync_all());
    synced.inspect_err(|_| _ = fs::remove_file(path))?;
    Ok(file)
}

fn try_lock(path: &Path, read_only: bool) -> Result<Option<File>, Refusal> {
    let device = fs::metadata(path)?.file_type().is_block_device();
    let flags = if device { libc::O_EXCL } else { 0 };
    let file = match File::options().read(true).write(!read_only).custom_flags(flags).open(path) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(None),
        opened => opened?,
    };
    if file.metadata()?.file_type().is_block_device() != device {
        return Err(Refusal::Replaced);
    }
    // A device gets no flock, because udev ignores a device for as long as it has one.
    let is_locked = (device || lock_file(&file)?) && lock_range(&file, read_only)?;
    Ok(is_locked.then_some(file))
}

fn live_holder(path: &Path) -> Option<User> {
    let (extent, users) = (Extent::at(path)?, Users::scan());
    if let Some(holder) = users.holders(&extent).next() {
        return Some(holder.clone());
    }
    // A range lock that no live process has is a dead daemon's, and whoever else has the device
    // open does not hold it.
    let orphaned = File::open(path).and_then(|file| lock_range(&file, true)).is_ok_and(|got| !got);
    users.all(&extent).next().filter(|_| !orphaned).cloned()
}

/// Takes a `flock`, unless someone has one.
fn lock_file(file: &File) -> io::Result<bool> {
    let locked = match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
        // NFS gives exclusive locks only to writers.
        Err(Errno::BADF) => rustix::fs::flock(file, FlockOperation::NonBlockingLockShared),
        locked => locked,
    };
    match locked {
        Ok(()) => Ok(true),
        Err(Errno::WOULDBLOCK) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Takes an open file description lock on every byte, unless someone has a conflicting one.
/// Programs such as QEMU use this kind, which `flock` doesn't see.
fn lock_range(file: &File, shared: bool) -> io::Result<bool> {
    let kind = if shared { libc::F_RDLCK } else { libc::F_WRLCK } as libc::c_short;
    // Zeroes mean from the first byte to the last.
    let range = libc::flock { l_type: kind, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    match fcntl(file, FcntlArg::F_OFD_SETLK(&range)) {
        Ok(_) => Ok(true),
        Err(nix::Error::EAGAIN | nix::Error::EACCES) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}
