//! Flushing the drives that a target lets go of.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use farblock_fabric::Medium;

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
    let (done, outcome) = mpsc::channel();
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
        _ = done.send(faults.collect::<Vec<_>>().join("; "));
    };
    let faults = match thread::Builder::new().name("flush".into()).spawn(work) {
        Ok(_) => outcome
            .recv_timeout(STOP_TIMEOUT)
            .unwrap_or("a drive has not finished its flush".into()),
        Err(error) => format!("cannot start to flush: {error}"),
    };
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

fn flush_drive(namespace: &Namespace, storage: &Storage) -> Result<(), String> {
    let (Medium::Device(disk) | Medium::File(disk)) = &storage.medium else { return Ok(()) };
    let label = &namespace.export.label;
    if !namespace.caches_writes() {
        Ok(())
    } else if let Err(error) = rustix::fs::fdatasync(disk) {
        // The target may go on serving the drive, and the kernel reports this failure only once.
        namespace.state.note_lost_writes();
        Err(format!("cannot flush {label}: {error}"))
    } else if namespace.state.has_lost_writes() {
        Err(format!("an earlier flush of {label} failed"))
    } else {
        Ok(())
    }
}
