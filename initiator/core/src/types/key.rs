//! Keys as the application gives them.

use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use farblock_fabric::key_file::{self, KeyFile};
use farblock_nvme::auth::Key;

use super::Uuid;
use super::error::Error;

/// A DH-HMAC-CHAP key in nvme-cli's format, `DHHC-1:...`. Nothing prints it, not even `Debug`.
///
/// It comes [from a file](Self::from_file), which can be changed live, or from text by
/// [`parse`](str::parse).
///
/// ```no_run
/// let key = farblock::DhchapKey::from_file("/etc/farblock/host.key")?;
/// let options = farblock::Options::new().dhchap_key(key);
/// # Ok::<(), farblock::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
pub struct DhchapKey {
    file: Option<PathBuf>,
    /// The last good key, and the last warning about its file.
    #[debug(skip)]
    last: Arc<Mutex<KeyFile>>,
}

impl DhchapKey {
    /// Reads a key from a file: now, and again at each authentication. While the file is
    /// unreadable or malformed, the last good key is used.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        // The process may change its folder.
        let file = path::absolute(path)
            .map_err(|error| Error::Key(format!("cannot find the key file: {error}")))?;
        let read = key_file::read(&file).map_err(|error| Error::Key(error.to_string()))?;
        read.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Self { file: Some(file), last: Arc::new(read.into()) })
    }

    /// What was wrong with its file when that was last read, such as that others can read it.
    /// Each new warning is logged too.
    pub fn warning(&self) -> Option<String> {
        self.last.lock().unwrap().warning.clone()
    }

    /// A hash of the last good key, which does not give the key away.
    pub(crate) fn digest(&self) -> Uuid {
        Uuid::new_v5(&Uuid::NAMESPACE_OID, self.last.lock().unwrap().key.reveal().as_bytes())
    }

    /// The key as it is now. This reads its file, so it can block.
    pub(crate) fn current(&self) -> Key {
        let read = self.file.as_deref().map(key_file::read);
        let mut last = self.last.lock().unwrap();
        let now = match read {
            None => return last.key.clone(),
            Some(Ok(now)) => now,
            Some(Err(error)) => {
                let warning = Some(format!("the last good key stays in use: {error}"));
                KeyFile { key: last.key.clone(), warning }
            }
        };
        if let Some(warning) = now.warning.as_ref().filter(|_| now.warning != last.warning) {
            tracing::warn!("{warning}");
        }
        *last = now;
        last.key.clone()
    }
}

impl FromStr for DhchapKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let key = text.parse::<Key>().map_err(|error| Error::Key(error.to_string()))?;
        Ok(Self { file: None, last: Arc::new(KeyFile { key, warning: None }.into()) })
    }
}
