//! Flushing the drives that a target lets go of.

use std::sync::Arc;
use std::time::Duration;

use farblock_backend::drive::with_timeout;

use crate::export::Storage;
use crate::namespace::Namespace;

/// How long stopping waits for the drives to finish, and then for them to flush.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// Flushes drives on a new thread, because a dead drive may block it for ever. `are_closed` says
/// that no write is running or will follow. The observer of each drive that was flushed is then
/// told so.
pub(crate) fn flush(
    drives: Vec<(Namespace, Arc<Storage>)>,
    are_closed: bool,
) -> Result<(), String> {
    if drives.is_empty() {
        return Ok(());
    }
    let work = move || {
        // Each storage is dropped here, so it is free for another target once the caller drops it
        // too.
        let faults = drives.into_iter().filter_map(|(namespace, storage)| {
            let flushed = flush_drive(&namespace, &storage);
            match flushed {
                Ok(()) if are_closed => storage.tell(|it| it.closed()),
                Ok(()) => {}
                Err(_) => storage.tell(|it| it.lost_writes()),
            }
            flushed.err()
        });
        Ok(faults.collect::<Vec<_>>().join("; "))
    };
    let faults = match with_timeout(STOP_TIMEOUT, work) {
        Some(Ok(faults)) => faults,
        Some(Err(error)) => format!("cannot start to flush: {error}"),
        None => "a drive has not finished its flush".into(),
    };
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

fn flush_drive(namespace: &Namespace, storage: &Storage) -> Result<(), String> {
    let label = &namespace.export.label;
    if !namespace.caches_writes() || !storage.backend.abilities().is_persistent {
        Ok(())
    } else if let Err(error) = storage.backend.flush() {
        // The target may go on serving the drive, and the kernel reports this failure only once.
        namespace.state.note_lost_writes();
        Err(format!("cannot flush {label}: {error}"))
    } else if namespace.state.has_lost_writes() {
        Err(format!("an earlier flush of {label} failed"))
    } else {
        Ok(())
    }
}
