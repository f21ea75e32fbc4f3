//! The thread that runs one queue's worker.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::{io, iter, process};

use anyhow::Context;
use farblock_core::frontend;
use farblock_core::polled::{Queue, Subsystem};
use farblock_fabric::CHUNK_BYTES;

use crate::worker::{Shared, Worker};

/// Starts the thread of queue `index`, and returns once it has its polled queue and buffers. It
/// serves once it is sent the character device, and calls `stopped` when the device is stopped.
pub fn spawn(
    subsystem: &Subsystem,
    shared: &Arc<Shared>,
    index: u16,
    stopped: impl FnOnce() + Send + 'static,
) -> anyhow::Result<(JoinHandle<()>, Sender<Arc<File>>)> {
    let (ready, is_ready) = mpsc::channel();
    let (starter, start) = mpsc::channel::<Arc<File>>();
    let (subsystem, shared) = (subsystem.clone(), shared.clone());
    let thread = thread::Builder::new().name("farblock-ublk".into()).spawn(move || {
        let queue = frontend::confirming_queue(&subsystem).map(with_resident_pool);
        _ = ready.send(queue.as_ref().map(drop).map_err(Clone::clone));
        if let (Ok(queue), Ok(device)) = (queue, start.recv()) {
            let mut worker = or_exit(|| Worker::new(queue, &shared, &device, index));
            or_exit(|| worker.run());
            stopped();
        }
    });
    let thread = thread.context("cannot start a thread. Use fewer queues")?;
    is_ready.recv()??;
    Ok((thread, starter))
}

/// Faults in the whole pool now, since there may be no free memory when writeback needs it.
fn with_resident_pool(mut queue: Queue) -> Queue {
    let mut chunks = Vec::from_iter(iter::from_fn(|| queue.buffer(CHUNK_BYTES)));
    chunks.iter_mut().for_each(|chunk| chunk.fill(0));
    queue
}

/// Exits if `step` fails. A device cannot work without one of its queues, but it can be recovered.
fn or_exit<T>(step: impl FnOnce() -> io::Result<T>) -> T {
    let outcome = panic::catch_unwind(AssertUnwindSafe(step));
    outcome.unwrap_or_else(|_| Err(io::Error::other("a bug"))).unwrap_or_else(|error| {
        tracing::error!("a queue has failed: {error}. Run `farblock connect` again");
        process::exit(1)
    })
}
