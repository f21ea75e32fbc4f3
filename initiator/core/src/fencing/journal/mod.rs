//! What the processes of one host tell each other about their writes, in small files.
//!
//! Before its first write to a namespace, a controller gets a record there that says whether it has
//! writes in flight. If its process dies with some, or reports one as failed, the record is left
//! abandoned. Every session looks for such records before it sends a write, and holds its writes
//! until their controllers are fenced. A session that only reads touches no file.
//!
//! Another user's record counts only if it proves that its owner could write to the namespace
//! anyway. Where no record can be made, writes go on without one.

mod lease_record;
#[expect(unsafe_code)]
mod mapping;
mod ranges;
mod record;
#[cfg(test)]
mod tests;
mod watcher;

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex, Once, OnceLock};

use farblock_fabric::Timestamp;
use farblock_nvme::Nsid;
use zerocopy::IntoBytes;

use self::lease_record::{Body, LeaseRecord};
pub(crate) use self::ranges::RangeLock;
use self::ranges::Ranges;
use self::record::{Credentials, Kind, Record};
use self::watcher::PeerWatcher;
use super::Fencing;
use super::lease::{Lease, WriteBarrier};
use crate::types::{ConnectParams, NamespaceDigest, NamespaceInfo, Nqn, Options};

/// One session's records.
pub(crate) struct Journal {
    nqn: Nqn,
    options: Options,
    /// Started at the first write.
    watcher: OnceLock<Arc<PeerWatcher>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The namespaces that it has written to.
    written: BTreeMap<Nsid, Credentials>,
    leases: Vec<Arc<LeaseRecord>>,
    ranges: BTreeMap<Nsid, Option<Arc<Ranges>>>,
}

impl Journal {
    pub fn new(params: &ConnectParams) -> Self {
        let (nqn, options) = (params.nqn.clone(), params.options.clone());
        Self { nqn, options, watcher: OnceLock::new(), state: Mutex::default() }
    }

    fn watcher(&self) -> &Arc<PeerWatcher> {
        self.watcher.get_or_init(PeerWatcher::of_this_process)
    }

    /// Starts to follow the namespace's records, and gives what it takes to add one.
    fn follow(&self, state: &mut State, namespace: &NamespaceInfo) -> Credentials {
        let keys = self.options.keys().digests();
        let credentials =
            Credentials { namespace: NamespaceDigest::of(&self.nqn, namespace), keys };
        self.watcher().follow(credentials.topic());
        state.written.insert(Nsid(namespace.id), credentials.clone());
        credentials
    }

    fn create(&self, kind: Kind, credentials: &Credentials, body: &[u8]) -> Option<Record> {
        static WARNING: Once = Once::new();

        let created = self.watcher().create(kind, credentials, body);
        if let Err(error) = &created {
            WARNING.call_once(|| {
                tracing::warn!(
                    "cannot make a file in /dev/shm or the runtime folder: {error}. Other programs \
                     of this host will not wait for this one's writes. Make either one writable"
                );
            });
        }
        created.ok()
    }

    fn record_of(&self, lease: &Arc<Lease>, namespace: &NamespaceInfo) -> Arc<LeaseRecord> {
        let (mut state, nsid) = (self.state.lock().unwrap(), Nsid(namespace.id));
        let known = state.leases.iter().find(|it| it.nsid == nsid && Arc::ptr_eq(&it.lease, lease));
        known.cloned().unwrap_or_else(|| {
            let credentials = self.follow(&mut state, namespace);
            let body = Body::new(lease, false, Timestamp::now());
            let record = self.create(Kind::Lease, &credentials, body.as_bytes());
            // Once it is fenced, a queue that is still busy is so with other controllers.
            record.iter().flat_map(Record::paths).for_each(|path| lease.remove_when_fenced(path));
            let record = Arc::new(LeaseRecord { lease: lease.clone(), nsid, record });
            state.leases.push(record.clone());
            record
        })
    }

    /// Raises `barrier` for other processes' orphans on this session's namespaces, unless the list
    /// of orphans still has this `version`. Gives its present version.
    fn adopt_orphans(&self, barrier: &WriteBarrier, version: Option<u64>) -> u64 {
        let latest = self.watcher().peers().version;
        if version != Some(latest) {
            let (state, now) = (self.state.lock().unwrap(), Timestamp::now());
            for (name, record, lease) in &self.watcher().peers().orphans {
                let concerns =
                    |it: &Credentials| it.topic() == name.topic && record.is_trusted_by(it);
                if lease.expiry > Some(now) && state.written.values().any(concerns) {
                    barrier.adopt(lease);
                }
            }
        }
        latest
    }

    /// Has other processes wait for `lease`. Call this before one of its writes is reported as
    /// failed.
    pub fn abandon(&self, lease: &Arc<Lease>, now: Timestamp) {
        let (state, body) = (self.state.lock().unwrap(), Body::new(lease, true, now));
        for written in state.leases.iter().filter(|it| Arc::ptr_eq(&it.lease, lease)) {
            // Queues still count in the first record, so this is a second.
            let credentials = &state.written[&written.nsid];
            if let Some(record) = self.create(Kind::Lease, credentials, body.as_bytes()) {
                record.paths().for_each(|path| lease.remove_when_fenced(path));
                record.abandon();
            }
        }
    }

    /// A lock on `bytes` among the host's processes, unless there is nowhere to record it.
    pub fn lock(
        &self,
        namespace: &NamespaceInfo,
        bytes: Range<u64>,
        is_exclusive: bool,
    ) -> Option<RangeLock> {
        let mut state = self.state.lock().unwrap();
        if !state.ranges.contains_key(&Nsid(namespace.id)) {
            let credentials = self.follow(&mut state, namespace);
            let record = self.create(Kind::Ranges, &credentials, &vec![0; ranges::BODY_BYTES]);
            let ranges = record.map(|it| Ranges::new(it, self.watcher().clone(), credentials));
            state.ranges.insert(Nsid(namespace.id), ranges);
        }
        state.ranges[&Nsid(namespace.id)].as_ref().map(|ranges| ranges.lock(bytes, is_exclusive))
    }

    /// Says that the session is still alive. Call this before each keep-alive.
    pub fn renew(&self) {
        let leases = &mut self.state.lock().unwrap().leases;
        leases.retain(|record| !record.lease.is_fenced());
        leases.iter().for_each(|record| record.renew(Timestamp::now()));
    }

    /// Removes the records that are not in use, once the session has ended.
    pub fn retire(&self) {
        let state = self.state.lock().unwrap();
        state.leases.iter().flat_map(|it| &it.record).for_each(Record::retire);
        state.ranges.values().flatten().for_each(|ranges| ranges.record.retire());
    }
}

/// One engine's part in its session's records.
#[derive(Default)]
pub(crate) struct JournalWriter {
    /// The records of the controllers that it has written on, and whether it is counted in each.
    records: Vec<(Arc<LeaseRecord>, bool)>,
    /// The version of the orphans that it has last acted on.
    version: Option<u64>,
    /// The engine has looked for orphans during this poll, and so after each of its requests came
    /// in.
    has_checked: bool,
}

impl JournalWriter {
    /// Whether a write to `nsid` may be sent on `lease` now. If so, the record shows it as in
    /// flight.
    pub fn may_send(
        &mut self,
        fencing: &Fencing,
        lease: &Arc<Lease>,
        nsid: Nsid,
        namespace: impl FnOnce() -> Option<NamespaceInfo>,
    ) -> bool {
        let Some(journal) = &fencing.journal else { return true };
        let is_it = |record: &LeaseRecord| record.nsid == nsid && Arc::ptr_eq(&record.lease, lease);
        let index = match self.records.iter().position(|(record, _)| is_it(record)) {
            Some(index) => index,
            None => {
                let Some(namespace) = namespace() else { return false };
                self.records.retain(|(record, is_busy)| *is_busy || !record.lease.is_fenced());
                self.records.push((journal.record_of(lease, &namespace), false));
                (self.version, self.has_checked) = (None, false);
                self.records.len() - 1
            }
        };
        if !mem::replace(&mut self.has_checked, true) {
            self.version = Some(journal.adopt_orphans(&fencing.barrier, self.version));
        }
        if fencing.barrier.is_up() {
            return false;
        }
        let (record, is_busy) = &mut self.records[index];
        *is_busy = *is_busy || record.enter();
        *is_busy
    }

    /// Call this at the end of each poll. The engine `is_idle` if it has no request.
    pub fn end_poll(&mut self, is_idle: bool) {
        self.has_checked = false;
        for (record, is_busy) in self.records.iter_mut().filter(|_| is_idle) {
            if mem::take(is_busy) {
                record.leave();
            }
        }
    }
}

impl Drop for JournalWriter {
    /// By now the engine has orphaned the controllers of its last writes.
    fn drop(&mut self) {
        self.end_poll(true);
    }
}
