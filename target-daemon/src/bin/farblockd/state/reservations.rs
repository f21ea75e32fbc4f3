//! Opening the file or device that keeps a namespace's reservations.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_target::export::{DamagedStore, Medium, ReservationStore};
use tracing::warn;
use uuid::Uuid;

use super::{Subject, folder};
use crate::drive;

/// Where a namespace that only this target serves has its reservations.
pub fn own_path(state_dir: &Path, namespace: Uuid) -> PathBuf {
    state_dir.join(format!("reservations/{namespace}"))
}

/// Whether a namespace must have a store already.
#[derive(Clone, Copy, PartialEq)]
pub enum Expectation {
    /// It is new.
    None,
    /// This target has served it.
    Own,
    /// Another target has served it.
    Shared,
}

/// The store of one namespace.
pub struct Place<'a> {
    pub path: &'a Path,
    pub namespace: Uuid,
    pub expectation: Expectation,
    pub subject: Subject<'a>,
    /// The drive's record, if that has been retired.
    pub retired: Option<&'a Path>,
}

impl Place<'_> {
    /// Claims the store, and makes it first if that loses nothing. The drive must be claimed.
    pub fn open(&self, patience: Duration) -> Result<ReservationStore> {
        let open = || {
            let blank = ReservationStore::blank(self.namespace);
            if !self.path.exists() {
                self.permit_blank()?;
                self.note_blank();
                folder::create(self.path, &blank)?;
            }
            let file = drive::claim(self.path, false, patience)?;
            let mut contents = read(&file)?;
            if self.needs_blank(&file, &contents)? {
                self.note_blank();
                file.write_all_at(&blank, 0).and_then(|()| file.sync_data())?;
                contents = blank;
            }
            anyhow::Ok(ReservationStore::open(medium(file)?, &contents, self.namespace)?)
        };
        open().with_context(|| self.failed())
    }

    /// Refuses what [`Place::open`] would.
    pub fn check(&self) -> Result<()> {
        let check = || {
            if !self.path.exists() {
                return self.permit_blank();
            }
            drive::check_kind(&self.path.metadata()?)?;
            let file = File::open(self.path)?;
            self.needs_blank(&file, &read(&file)?).map(drop)
        };
        check().with_context(|| self.failed())
    }

    fn failed(&self) -> String {
        format!("cannot use its reservations in {}", self.path.display())
    }

    fn may_reset(&self) -> bool {
        self.subject.adoption.is_some_and(|it| it.reset_reservations)
    }

    fn remedy(&self) -> String {
        let last = match (self.subject.is_from_file(), self.retired) {
            (true, Some(record)) => {
                format!("delete {}, which gives it new identifiers too", record.display())
            }
            (true, None) => format!("run {}", self.subject.adopt_command(" --reset-reservations")),
            (false, _) => "delete the file".to_owned(),
        };
        format!(
            "Check the path, or restore it from a backup. To start with no reservations, stop every \
             host that they keep out, and then {last}"
        )
    }

    fn permit_blank(&self) -> Result<()> {
        let path = self.path;
        let is_device =
            path.is_symlink() || path.starts_with("/dev") && !path.starts_with("/dev/shm");
        ensure!(
            self.expectation != Expectation::Shared && (path.exists() || !is_device),
            "it does not exist, or is blank. Give the same place as the other target has"
        );
        let is_lost = self.expectation == Expectation::Own && self.subject.is_from_file();
        ensure!(
            !is_lost || self.may_reset(),
            "they are missing. If they were kept elsewhere, move them here. {}",
            self.remedy()
        );
        Ok(())
    }

    fn note_blank(&self) {
        if self.expectation != Expectation::None || self.may_reset() {
            let (path, drive) = (self.path.display(), self.subject.wanted.label());
            warn!("{path} is missing or damaged, so {drive} starts with no reservations");
        }
    }

    /// Whether `contents` are to be replaced by a blank store. Refuses any other that are of no use.
    fn needs_blank(&self, file: &File, contents: &[u8]) -> Result<bool> {
        let medium = medium(file.try_clone()?)?;
        // A device can't be missing until its first use, so there zeroes stand for that.
        if matches!(medium, Medium::Device(_)) && contents == [0; ReservationStore::BYTES] {
            return self.permit_blank().map(|()| true);
        }
        // A path that the operator gave may be a mistake, and lead to somebody's data.
        let is_own = self.subject.wanted.shared_reservations.is_none();
        match ReservationStore::open(medium, contents, self.namespace) {
            Ok(_) => Ok(false),
            Err(DamagedStore::Unreadable) if self.may_reset() && is_own => Ok(true),
            Err(damage @ DamagedStore::Unreadable) if is_own => {
                bail!("{damage}. {}", self.remedy())
            }
            Err(damage) => bail!(
                "{damage}. Check the path, or restore it from a backup. To start with no \
                 reservations, stop every host that they keep out, and then delete the file or zero \
                 the device"
            ),
        }
    }
}

fn medium(file: File) -> Result<Medium> {
    let is_device = file.metadata()?.file_type().is_block_device();
    let disk = OwnedFd::from(file).into();
    Ok(if is_device { Medium::Device(disk) } else { Medium::File(disk) })
}

fn read(file: &File) -> Result<Vec<u8>> {
    // A dead process may have left it unflushed, and another machine may have written it since.
    file.sync_data()?;
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    let mut contents = Vec::new();
    file.take(ReservationStore::BYTES as u64).read_to_end(&mut contents)?;
    Ok(contents)
}
