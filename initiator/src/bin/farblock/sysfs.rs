//! Reading sysfs and similar files, where a missing entry is no error.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// A file's trimmed text. It is empty if the file cannot be read, which is how sysfs shows an
/// attribute that does not apply.
pub fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// The names and paths of a folder's entries, sorted. It is empty if the folder cannot be read.
pub fn children(folder: impl AsRef<Path>) -> BTreeMap<String, PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect()
}
