//! Keys as the application gives them.

use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use farblock_fabric::key_file::{self, KeyFile};
use farblock_nvme::auth::Key;
use farblock_nvme::{KeyKind, KeySet, tls};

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
#[derive(Clone, Debug)]
pub struct DhchapKey(pub(crate) KeySource<Key>);

/// A key for TLS in nvme-cli's format, `NVMeTLSkey-1:...`. Nothing prints it, not even `Debug`.
///
/// It comes [from a file](Self::from_file), which can be changed live, or from text by
/// [`parse`](str::parse).
///
/// ```no_run
/// let key = farblock::TlsKey::from_file("/etc/farblock/host.tls")?;
/// let options = farblock::Options::new().tls_key(key);
/// # Ok::<(), farblock::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TlsKey {
    pub(crate) source: KeySource<tls::TlsKey>,
    /// The index of the [`tls::Form`] that a target has last accepted, which is tried first.
    pub(crate) form: Arc<AtomicUsize>,
}

impl DhchapKey {
    /// Reads a key from a file: now, and again at each authentication. While the file is
    /// unreadable or malformed, the last good key is used. A second line may have an older key,
    /// for targets that do not have the first yet.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        KeySource::from_file(path.as_ref()).map(Self)
    }

    /// What was wrong with its file when that was last read, such as that others can read it.
    /// Each new warning is logged too.
    pub fn warning(&self) -> Option<String> {
        self.0.warning()
    }
}

impl TlsKey {
    /// Reads a key from a file: now, and again whenever a path connects. The file is as
    /// [`DhchapKey::from_file`] describes.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self { source: KeySource::from_file(path.as_ref())?, form: Arc::default() })
    }

    /// As [`DhchapKey::warning`].
    pub fn warning(&self) -> Option<String> {
        self.source.warning()
    }
}

impl FromStr for DhchapKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        KeySource::from_text(text).map(Self)
    }
}

impl FromStr for TlsKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self { source: KeySource::from_text(text)?, form: Arc::default() })
    }
}

/// Keys of either kind, and the file that they are read from.
#[derive(Clone, derive_more::Debug)]
pub(crate) struct KeySource<K> {
    file: Option<PathBuf>,
    /// The last good keys, and the last warning about their file.
    #[debug(skip)]
    last: Arc<Mutex<KeyFile<K>>>,
}

impl<K: KeyKind> KeySource<K> {
    fn from_file(path: &Path) -> Result<Self, Error> {
        // The process may change its folder.
        let file = path::absolute(path)
            .map_err(|error| Error::Key(format!("cannot find the key file: {error}")))?;
        let read = key_file::read(&file).map_err(|error| Error::Key(error.to_string()))?;
        read.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Self { file: Some(file), last: Arc::new(read.into()) })
    }

    fn from_text(text: &str) -> Result<Self, Error> {
        let keys = text.parse::<KeySet<K>>().map_err(|error| Error::Key(error.to_string()))?;
        Ok(Self { file: None, last: Arc::new(KeyFile { keys, warning: None }.into()) })
    }

    fn warning(&self) -> Option<String> {
        self.last.lock().unwrap().warning.clone()
    }

    /// The keys as they were last read.
    pub fn last(&self) -> KeySet<K> {
        self.last.lock().unwrap().keys.clone()
    }

    /// A hash of each key as it was last read, which does not give the key away.
    pub fn digests(&self) -> Vec<Uuid> {
        let digest = |key: &K| Uuid::new_v5(&Uuid::NAMESPACE_OID, key.text().as_bytes());
        self.last().iter().map(digest).collect()
    }

    /// The keys as they are now. This reads their file, so it can block.
    pub fn read(&self) -> KeySet<K> {
        let read = self.file.as_deref().map(key_file::read);
        let mut last = self.last.lock().unwrap();
        let now = match read {
            None => return last.keys.clone(),
            Some(Ok(now)) => now,
            Some(Err(error)) => {
                let warning = Some(format!("the last good key stays in use: {error}"));
                KeyFile { keys: last.keys.clone(), warning }
            }
        };
        if let Some(warning) = now.warning.as_ref().filter(|_| now.warning != last.warning) {
            tracing::warn!("{warning}");
        }
        *last = now;
        last.keys.clone()
    }
}
