//! Opening the file or device that keeps a namespace's reservations.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farblock_backend::{drive, from_file};
use farblock_fabric::Size;
use farblock_target_core::export::{DamagedStore, ReservationStore};

use super::DriveMatch;
use super::label::PairLabel;
use crate::sys::durable;

const FIRST_USE: &str =
    ". If neither has served it yet, give --init this once (init=true in the API)";

/// Where one namespace's reservation store is, and what is expected there.
pub struct StoreLocation<'a> {
    pub path: &'a Path,
    pub drive: &'a DriveMatch<'a>,
}

impl StoreLocation<'_> {
    /// Locks the store, and creates it first if that loses nothing. The drive must be locked.
    pub fn open(&self, timeout: Duration, warnings: &mut Vec<String>) -> Result<ReservationStore> {
        let uuid = self.drive.identity.uuid;
        let blank = ReservationStore::blank(uuid);
        if !self.path.exists() {
            self.check_blank_allowed()?;
            warnings.extend(self.blank_warning());
            durable::write(self.path, &blank)?;
        }
        let file = drive::lock(self.path, false, timeout)?;
        let (mut contents, label) = read(&file)?;
        let needs_blank = self.needs_blank(&file, &contents)?;
        let label = self.missing_label(&file, &label)?;
        if needs_blank {
            warnings.extend(self.blank_warning());
            file.write_all_at(&blank, 0).and_then(|()| file.sync_data())?;
            contents = blank;
        }
        if let Some(label) = label {
            file.write_all_at(&label.encode(), ReservationStore::BYTES as u64)?;
            file.sync_data()?;
        }
        Ok(ReservationStore::open(from_file(file)?, &contents, uuid)?)
    }

    /// Refuses what [`StoreLocation::open`] would.
    pub fn check(&self) -> Result<()> {
        if !self.path.exists() {
            return self.check_blank_allowed();
        }
        drive::check_kind(&self.path.metadata()?)?;
        let file = File::open(self.path)?;
        let (contents, label) = read(&file)?;
        self.needs_blank(&file, &contents)?;
        self.missing_label(&file, &label).map(drop)
    }

    fn may_reset(&self) -> bool {
        self.drive.request.adoption.is_some_and(|it| it.reset_reservations)
    }

    fn remedy(&self) -> String {
        let record = self.drive.file.display();
        let request = self.drive.request;
        let last = match (request.is_adoptable(), self.drive.was_retired) {
            (true, true) => format!("delete {record}, which gives it new identifiers too"),
            (true, false) => format!("run {}", request.adopt_command(" --reset-reservations")),
            (false, _) => "delete the file".to_owned(),
        };
        format!(
            "Check the path, or restore it from a backup. To start with no reservations, stop every \
             host that they keep out, and then {last}"
        )
    }

    fn check_blank_allowed(&self) -> Result<()> {
        let path = self.path;
        let is_device =
            path.is_symlink() || path.starts_with("/dev") && !path.starts_with("/dev/shm");
        ensure!(
            !self.drive.request.needs_store && (path.exists() || !is_device),
            "it does not exist, or is blank. Give the same place as the other target has{}",
            if self.drive.request.wanted.is_promotable { FIRST_USE } else { "" }
        );
        let is_lost = self.drive.is_known && self.drive.request.is_adoptable();
        ensure!(
            !is_lost || self.may_reset(),
            "they are missing. If they were kept elsewhere, move them here. {}",
            self.remedy()
        );
        Ok(())
    }

    fn blank_warning(&self) -> Option<String> {
        let wanted = self.drive.request.wanted;
        let (path, drive) = (self.path.display(), wanted.label());
        // One --init covers all of a pair's namespaces, and the other target may have served some.
        (self.drive.is_known || self.may_reset() || wanted.is_promotable).then(|| {
            format!("{path} is missing, blank or damaged, so {drive} starts with no reservations")
        })
    }

    /// The label to write, if the store needs one and lacks it. Refuses a label that differs.
    fn missing_label(&self, file: &File, stored: &[u8]) -> Result<Option<PairLabel>> {
        if !self.drive.request.wanted.is_promotable {
            return PairLabel::check_absent(stored).map(|()| None);
        }
        let label = PairLabel::new(self.drive.request, self.drive.identity)?;
        if label.is_in(stored)? {
            // After the first time, this target's own record of the drive notices a wrong path.
            if !self.drive.is_known {
                label.check_path(stored)?;
            }
            return Ok(None);
        }
        ensure!(
            stored.len() == PairLabel::BYTES || file.metadata()?.is_file(),
            "it is too small. Give it {} or more",
            Size((ReservationStore::BYTES + PairLabel::BYTES) as u64)
        );
        ensure!(!self.drive.request.needs_store, "they have no label. Check the path{FIRST_USE}");
        Ok(Some(label))
    }

    /// Whether `contents` are to be replaced by a blank store. Refuses any other unusable contents.
    fn needs_blank(&self, file: &File, contents: &[u8]) -> Result<bool> {
        let is_device = file.metadata()?.file_type().is_block_device();
        // A device exists before its first use, so zeroes stand for a missing store there. A pair's
        // file may be prepared in the same way.
        let may_be_blank = is_device || self.drive.request.wanted.is_promotable;
        if may_be_blank && contents == [0; ReservationStore::BYTES] {
            return self.check_blank_allowed().map(|()| true);
        }
        // A path that the operator gave may be a mistake, and lead to somebody's data.
        let (is_own, uuid) = (!self.drive.request.wanted.is_shared(), self.drive.identity.uuid);
        match ReservationStore::open(from_file(file.try_clone()?)?, contents, uuid) {
            Ok(_) => Ok(false),
            Err(DamagedStore::Unreadable) if self.may_reset() && is_own => Ok(true),
            Err(damage @ DamagedStore::Unreadable) if is_own => {
                bail!("{damage}. {}", self.remedy())
            }
            Err(damage @ DamagedStore::Foreign(_)) if !is_own => bail!(
                "{damage}. Check the path, and give both targets the same `uuid`. Only if that \
                 namespace is gone for good, delete the file or zero the device"
            ),
            Err(damage) => bail!(
                "{damage}. Check the path, or restore it from a backup. To start with no \
                 reservations, stop every host that they keep out, and then delete the file or zero \
                 the device"
            ),
        }
    }
}

/// The bytes of the store, and of the label after it.
fn read(file: &File) -> Result<(Vec<u8>, Vec<u8>)> {
    // A dead process may have left it unflushed, and another machine may have written it since.
    file.sync_data()?;
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    let mut contents = Vec::new();
    file.take((ReservationStore::BYTES + PairLabel::BYTES) as u64).read_to_end(&mut contents)?;
    let label = contents.split_off(ReservationStore::BYTES.min(contents.len()));
    Ok((contents, label))
}
