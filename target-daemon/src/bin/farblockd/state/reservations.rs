//! Opening the file or device that keeps a namespace's reservations.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use farblock_target::export::{Medium, ReservationStore};
use uuid::Uuid;

use super::folder;
use crate::drive;

/// Where a namespace that only this target serves has its reservations.
pub fn own_path(state_dir: &Path, namespace: Uuid) -> PathBuf {
    state_dir.join(format!("reservations/{namespace}"))
}

/// Claims the store, and with `may_create` makes it first if there is none. The namespace's drive
/// must be claimed.
pub fn open(
    path: &Path,
    namespace: Uuid,
    may_create: bool,
    patience: Duration,
) -> Result<ReservationStore> {
    let failed = || format!("cannot use its reservations in {}", path.display());
    if !path.exists() {
        let is_device =
            path.is_symlink() || path.starts_with("/dev") && !path.starts_with("/dev/shm");
        ensure!(
            may_create && !is_device,
            "{}: it does not exist. Give the same place as the other target has",
            failed()
        );
        folder::create(path, &ReservationStore::blank(namespace)).with_context(failed)?;
    }
    let file = drive::claim(path, false, patience).with_context(failed)?;
    let (is_device, mut contents) =
        (file.metadata()?.file_type().is_block_device(), read(&file).with_context(failed)?);
    // A device can't be missing until its first use, so there zeroes stand for that.
    if may_create && is_device && contents == [0; ReservationStore::BYTES] {
        contents = ReservationStore::blank(namespace);
        file.write_all_at(&contents, 0).and_then(|()| file.sync_data()).with_context(failed)?;
    }
    let disk = OwnedFd::from(file).into();
    let medium = if is_device { Medium::Device(disk) } else { Medium::File(disk) };
    checked(ReservationStore::open(medium, &contents, namespace)).with_context(failed)
}

/// Refuses a file that [`open`] would.
pub fn check(path: &Path, namespace: Uuid) -> Result<()> {
    let Some(file) = File::open(path).ok().filter(|_| path.is_file()) else { return Ok(()) };
    let contents = read(&file)?;
    let store =
        ReservationStore::open(Medium::File(OwnedFd::from(file).into()), &contents, namespace);
    checked(store)
        .map(drop)
        .with_context(|| format!("cannot use its reservations in {}", path.display()))
}

fn read(file: &File) -> Result<Vec<u8>> {
    // A dead process may have left it unflushed, and another machine may have written it since.
    file.sync_data()?;
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    let mut contents = Vec::new();
    file.take(ReservationStore::BYTES as u64).read_to_end(&mut contents)?;
    Ok(contents)
}

fn checked(store: Result<ReservationStore, impl std::fmt::Display>) -> Result<ReservationStore> {
    store.map_err(|damage| {
        anyhow!(
            "{damage}. Check the path, or restore it from a backup. To start with no reservations, \
             stop every host that they keep out, and then delete the file or zero the device"
        )
    })
}
