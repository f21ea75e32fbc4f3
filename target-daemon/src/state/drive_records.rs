//! The records of drives, by their files, and by each thing that a drive is looked up by.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::DriveRecord;

/// A drive's record, and the file that holds it.
pub type Stored<'a> = (&'a PathBuf, &'a DriveRecord);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Key {
    Uuid(Uuid),
    Nguid(Uuid),
    /// A path at which the drive is expected.
    Path(String),
    Fingerprint(String),
    /// The subsystem that the drive has left.
    Left(String),
}

#[derive(Clone, Default, derive_more::Deref)]
pub struct DriveRecords {
    #[deref]
    by_file: BTreeMap<PathBuf, DriveRecord>,
    files: HashMap<Key, BTreeSet<PathBuf>>,
}

fn keys(record: &DriveRecord) -> Vec<Key> {
    let mut keys = vec![Key::Uuid(record.uuid), Key::Fingerprint(record.fingerprint.clone())];
    keys.extend((!record.nguid.is_nil()).then_some(Key::Nguid(record.nguid)));
    keys.extend((!record.retired).then(|| Key::Path(record.path.clone())));
    keys.extend(record.former_path.clone().map(Key::Path));
    keys.extend(record.left.as_ref().map(|(nqn, _)| Key::Left(nqn.clone())));
    keys
}

impl DriveRecords {
    pub fn find(&self, key: &Key) -> impl Iterator<Item = Stored<'_>> + Clone + use<'_> {
        self.files.get(key).into_iter().flatten().map(|file| (file, &self.by_file[file]))
    }

    pub fn insert(&mut self, file: PathBuf, record: DriveRecord) {
        if self.by_file.get(&file) == Some(&record) {
            return;
        }
        self.remove(&file);
        for key in keys(&record) {
            self.files.entry(key).or_default().insert(file.clone());
        }
        self.by_file.insert(file, record);
    }

    pub fn remove(&mut self, file: &Path) {
        for key in self.by_file.remove(file).iter().flat_map(keys) {
            self.files.get_mut(&key).map(|files| files.remove(file));
        }
    }

    /// Changes each record that has `key`.
    pub fn update(&mut self, key: &Key, mut change: impl FnMut(&PathBuf, &mut DriveRecord)) {
        let found =
            Vec::from_iter(self.find(key).map(|(file, record)| (file.clone(), record.clone())));
        for (file, mut record) in found {
            change(&file, &mut record);
            self.insert(file, record);
        }
    }
}

impl Extend<(PathBuf, DriveRecord)> for DriveRecords {
    fn extend<I: IntoIterator<Item = (PathBuf, DriveRecord)>>(&mut self, records: I) {
        records.into_iter().for_each(|(file, record)| self.insert(file, record));
    }
}
