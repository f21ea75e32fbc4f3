//! How far one controller's host has followed the removal of namespaces.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use farblock_fabric::Endpoint;

use super::{HostPath, IdHistory};
use crate::ids::Host;

/// A host has scanned a generation once it has read the Active Namespace List and then the Changed
/// Namespace List. Linux reads the latter only after it has ended all I/O to the namespaces that
/// are gone.
#[derive(Default)]
pub(crate) struct Scan {
    generation: AtomicU64,
    state: Mutex<State>,
    /// The host should be asked to scan, because another of its controllers has been shown a reused
    /// NSID.
    is_due: AtomicBool,
}

#[derive(Default)]
struct State {
    has_identified: bool,
    has_io_queues: bool,
    /// Set if the host opened an I/O queue before it identified any namespace, as Linux does.
    path: Option<Arc<HostPath>>,
    /// The generation of the list that the host has begun to read, and of the last one that it
    /// finished.
    listing: u64,
    listed: u64,
}

impl Scan {
    /// The newest generation that the host has scanned.
    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    /// Starts a new controller at the subsystem's current generation.
    pub(crate) fn begin(&self, generation: u64) {
        self.generation.store(generation, Release);
    }

    pub(crate) fn note_identifiers(&self) {
        self.state.lock().unwrap().has_identified = true;
    }

    /// The host has read a page of the list of namespaces.
    pub(crate) fn note_list(&self, generation: u64, is_first: bool, is_last: bool) {
        let mut state = self.state.lock().unwrap();
        state.has_identified = true;
        if is_first {
            state.listing = generation;
        }
        if is_last {
            state.listed = state.listing;
        }
    }

    pub(crate) fn note_io_queue(&self, history: &IdHistory, host: &Host, address: Endpoint) {
        let mut state = self.state.lock().unwrap();
        if !state.has_io_queues && !state.has_identified {
            let address = address.to_string();
            let path = HostPath { host: host.nqn.clone(), host_id: host.id, address };
            let (path, scanned) = history.enter_path(path, self.generation());
            self.generation.store(scanned, Release);
            state.path = Some(path);
        }
        state.has_io_queues = true;
    }

    /// The host has read the Changed Namespace List.
    ///
    /// A host that does not behave like Linux may still have a command on its way. It checks
    /// identifiers before it uses a new controller, so it must reconnect to see what it has listed.
    /// The error is the generation of that list.
    pub(crate) fn note_log(&self, history: &IdHistory) -> Result<(), u64> {
        let state = self.state.lock().unwrap();
        if state.has_io_queues && state.path.is_none() {
            return Err(state.listed);
        }
        if state.listed > self.generation() {
            self.generation.store(state.listed, Release);
            if let Some(path) = &state.path {
                history.change(|record| {
                    record.paths.insert(path.clone(), state.listed) != Some(state.listed)
                });
            }
        }
        Ok(())
    }

    /// A host resends nothing after it has shut a controller down.
    pub(crate) fn note_shutdown(&self, history: &IdHistory) {
        if let Some(path) = &self.state.lock().unwrap().path {
            history.change(|record| record.paths.remove(path).is_some());
        }
    }

    pub(crate) fn request(&self) {
        self.is_due.store(true, Release);
    }

    /// Whether a scan has been requested since this was last asked.
    pub(crate) fn take_request(&self) -> bool {
        self.is_due.load(Acquire) && self.is_due.swap(false, Acquire)
    }
}
