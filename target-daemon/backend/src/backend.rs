//! What every kind of storage can do.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::sync::Arc;

use uuid::Uuid;

use crate::channel::{Channel, CompletionPort};
use crate::drive::health::{self, DriveHealth};
use crate::drive::{Extent, cache};

/// What a backend learned of its storage when it opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// Every block that a discard frees then reads as zeroes.
    pub discards_to_zeroes: bool,
    /// The blocks outlast this process.
    pub is_persistent: bool,
    /// The largest size that [`Backend::resize`] can give it. `None` if only the operator can
    /// resize it.
    pub max_bytes: Option<u64>,
}

/// Open storage, which every worker shares. Other processes cannot lock the storage until the
/// backend and all of its channels are gone.
///
/// A worker may call `abilities`, `is_leased` and `open_channel`. The other methods can block.
pub trait Backend: Debug + Send + Sync {
    fn abilities(&self) -> Abilities;

    /// False while another target may have taken the storage over.
    fn is_leased(&self) -> bool {
        true
    }

    /// A channel for the calling worker, which ends its operations through `port`.
    fn open_channel(&self, port: CompletionPort) -> Box<dyn Channel>;

    fn bytes(&self) -> io::Result<u64>;

    /// Changes the size, durably. Blocks that are added read as zeroes.
    fn resize(&self, _bytes: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Puts every write that has completed on stable media.
    fn flush(&self) -> io::Result<()>;

    /// The locked device or file, if the storage is one of this machine's.
    fn descriptor(&self) -> Option<&Arc<File>> {
        None
    }

    /// The file that holds the blocks, if other programs can delete, replace or truncate it.
    fn regular_file(&self) -> Option<&Arc<File>> {
        None
    }

    /// Which bytes of this machine's drives and files the storage occupies.
    fn extent(&self) -> Option<Extent> {
        Extent::of(&self.descriptor()?.metadata().ok()?)
    }

    /// An ID that changes whenever the storage's volatile cache may have been lost. `None` if
    /// that cannot be told.
    fn cache_id(&self) -> Option<Uuid> {
        cache::attachment_id(self.descriptor()?).ok()
    }

    /// The health of the drives that the storage lies on. It is kept up to date until the result
    /// is dropped.
    fn watch_health(&self) -> Vec<Arc<DriveHealth>> {
        self.descriptor().map_or_else(Vec::new, health::watch)
    }
}
