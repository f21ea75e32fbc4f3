//! The file of a key for DH-HMAC-CHAP or TLS. During a rotation it has the old key too.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use farblock_nvme::auth::{Key, KeyError};
use farblock_nvme::{KeyKind, KeySet};
use rustix::fs::{Mode, OFlags};
use zeroize::Zeroizing;

/// Far more than two keys with their padding, in any encoding.
const MAX_FILE_BYTES: u64 = 4096;

#[derive(Debug)]
pub struct KeyFile<K> {
    pub keys: KeySet<K>,
    /// A sentence, if the file's group can read or change it.
    pub warning: Option<String>,
}

/// Why there is no key. The message has the remedy, and never any part of a key.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct KeyFileError {
    message: String,
    /// What is wrong with the file's text, if that is the fault.
    pub cause: Option<KeyError>,
}

impl KeyFileError {
    fn new(message: String) -> Self {
        Self { message, cause: None }
    }
}

/// Reads the keys in a file, which may start with a byte-order mark of UTF-8 or UTF-16. Refuses
/// a file that everyone can read or change.
pub fn read<K: KeyKind>(path: &Path) -> Result<KeyFile<K>, KeyFileError> {
    if Key::is_in(&path.to_string_lossy()) {
        let fault = "a key was given where the name of its file belongs. Others may have seen it, \
                     so make a new one, in a file";
        return Err(KeyFileError::new(fault.into()));
    }
    let name = path.display();
    let (bytes, mode) = contents(path)
        .map_err(|error| KeyFileError::new(format!("cannot read the key file {name}: {error}")))?;
    let mut text = Zeroizing::new(encoding_rs::UTF_8.decode(&bytes).0.into_owned());
    // Tools pad a key with NULs, and UTF-16 without a mark has one beside each character.
    text.retain(|character| character != '\0');
    let keys = text.parse().map_err(|error: KeyError| KeyFileError {
        message: format!("cannot use the key file {name}: {error}"),
        cause: Some(error),
    })?;
    // Checked after parsing, so that nobody is told to chmod a file that holds no key.
    if mode & 0o006 != 0 {
        return Err(KeyFileError::new(format!(
            "cannot use the key file {name}: everyone can read or change it. Close it with \
             `chmod 600`, and make a new key if anyone else may have seen this one"
        )));
    }
    let warning = (mode & 0o060 != 0).then(|| {
        format!("others can read or change the key file {name}. Close it to them with `chmod 600`")
    });
    Ok(KeyFile { keys, warning })
}

/// Saves a key in a new file that only its owner can read. It never replaces a file, and removes
/// the new one if writing fails.
pub fn create(path: &Path, key: &impl KeyKind) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let written = writeln!(file, "{}", key.text()).and_then(|()| file.sync_all());
    written.inspect_err(|_| _ = fs::remove_file(path))
}

/// Refuses a key among a program's arguments, without repeating it.
pub fn check_arguments(all: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<(), KeyFileError> {
    if !all.into_iter().any(|argument| Key::is_in(&argument.as_ref().to_string_lossy())) {
        return Ok(());
    }
    let fault = "an argument holds a key, and every user can see arguments. Make a new key with \
                 `farblock key generate [--tls] FILE`, and name that file with --dhchap-key-file or \
                 --tls-key-file";
    Err(KeyFileError::new(fault.into()))
}

fn contents(path: &Path) -> io::Result<(Zeroizing<Vec<u8>>, u32)> {
    // Opening a pipe would otherwise wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_FILE_BYTES as usize + 1));
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok((bytes, metadata.mode()))
}
