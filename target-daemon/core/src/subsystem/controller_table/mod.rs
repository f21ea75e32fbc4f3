//! The controllers of one subsystem, and the part of the gate that keeps a dead controller's writes
//! in order.
//!
//! A host that has lost a queue sends its writes again on another, and then goes on to newer ones.
//! If an original were still on its way to the disk, it could land last. So when a queue closes, it
//! puts the writes that it leaves running, its orphans, at the front of their namespaces' write
//! locks.
//!
//! Any thread may end a controller, but only a queue's worker can close the queue. Between the two
//! the queue is *evicted*, and nobody else knows what it has started. For that short time this
//! table lets no disk operation of the subsystem start.
//!
//! Otherwise the check is one load: `open_until`. That is no later than any controller's expiry. So
//! the first command after a KATO has run out finds the gate shut and ends that controller itself,
//! however long this process or one of its workers was paused.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use farblock_fabric::Timestamp;
use farblock_nvme::{CntlId, Nqn, Qid};

use super::ana::Port;
use super::controller::Controller;
use crate::export::Fenced;
use crate::ids::{Host, HostKey, QueueHandle};
use crate::mailbox::{Draining, Mailboxes, Message};
use crate::stats::{Incident, Incidents};

pub(crate) const MAX_IO_QUEUES: u16 = 256;

/// Why an I/O queue cannot join a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JoinError {
    NoSuchController,
    NotEnabled,
    BadQueueId,
    QueueInUse,
}

struct ControllerEntry {
    controller: Arc<Controller>,
    /// The controller's queues, by QID.
    queues: BTreeMap<Qid, QueueHandle>,
    /// How many I/O queues the controller may have. 0 while it is not enabled.
    io_queue_limit: u16,
}

#[derive(Default)]
struct TableState {
    entries: BTreeMap<CntlId, ControllerEntry>,
    /// The I/O queues that are evicted and not yet closed, each with its controller's token.
    evicted: Vec<(u64, QueueHandle)>,
    /// For each closed queue that had orphans: its controller's token, and whether they have
    /// completed. Only Fence asks.
    closed: Vec<(u64, Draining)>,
    last_token: u64,
    last_id: u16,
    /// No controller expires before this.
    first_expiry: Timestamp,
}

pub(crate) struct ControllerTable {
    /// The [`Timestamp`] until which operations may start without the lock.
    open_until: AtomicU64,
    table: Mutex<TableState>,
    mailboxes: Arc<Mailboxes>,
    incidents: Arc<Incidents>,
    ids: RangeInclusive<u16>,
}

impl ControllerTable {
    pub(crate) fn new(
        mailboxes: Arc<Mailboxes>,
        incidents: Arc<Incidents>,
        ids: RangeInclusive<u16>,
    ) -> Self {
        Self { open_until: AtomicU64::new(0), table: Mutex::default(), mailboxes, incidents, ids }
    }

    /// Ends the controllers that have expired, makes a change, and sets the gate to match.
    fn change<T>(&self, now: Timestamp, change: impl FnOnce(&mut TableState) -> T) -> T {
        let mut table = self.table.lock().unwrap();
        if now >= table.first_expiry {
            self.expire(&mut table, now);
        }
        let result = change(&mut table);
        let open_until = if table.evicted.is_empty() { table.first_expiry.0 } else { 0 };
        self.open_until.store(open_until, SeqCst);
        result
    }

    fn expire(&self, table: &mut TableState, now: Timestamp) {
        let expired = table.entries.extract_if(.., |_, entry| entry.controller.expiry() <= now);
        for (id, entry) in expired.collect::<Vec<_>>() {
            let Host { nqn, name, peer, .. } = &*entry.controller.host;
            let ms = entry.controller.kato_ms();
            self.incidents.count(Incident::ExpiredKeepAlive);
            tracing::warn!(
                host = %nqn, %peer, controller = id.0, reason = "no keep-alive",
                "dropping controller {id} of {name} at {peer}: no keep-alive for {ms} ms"
            );
            self.evict(table, entry.controller.token, entry.queues);
        }
        let expiries = table.entries.values().map(|entry| entry.controller.expiry());
        table.first_expiry = expiries.min().unwrap_or(Timestamp::NEVER);
    }

    /// Removes a controller, and evicts its queues.
    fn end(&self, table: &mut TableState, id: CntlId) {
        if let Some(entry) = table.entries.remove(&id) {
            self.evict(table, entry.controller.token, entry.queues);
        }
    }

    fn evict(&self, table: &mut TableState, token: u64, queues: BTreeMap<Qid, QueueHandle>) {
        for (queue_id, handle) in queues {
            if queue_id != Qid::ADMIN {
                self.open_until.store(0, SeqCst);
                table.evicted.push((token, handle));
            }
            self.mailboxes.send(handle.worker, Message::Evict(handle));
        }
    }

    /// Whether a disk operation may start now. If not, every worker is woken when it may.
    #[inline]
    pub(crate) fn is_open(&self, now: Timestamp) -> bool {
        now.0 < self.open_until.load(SeqCst) || self.change(now, |table| table.evicted.is_empty())
    }

    pub(crate) fn expire_controllers(&self, now: Timestamp) {
        self.change(now, |_| ());
    }

    /// Creates a controller whose admin queue is `handle`. `None` if every CNTLID is in use. It has
    /// no KATO yet, because no host sends Keep Alive while it authenticates.
    pub(crate) fn create(
        &self,
        (host, port): (Host, Arc<Port>),
        handle: QueueHandle,
        now: Timestamp,
    ) -> Option<Arc<Controller>> {
        self.change(now, |table| {
            // CNTLIDs go round from an arbitrary start, because a host may still remember an
            // earlier one.
            let (first, last) = self.ids.clone().into_inner();
            if table.last_id == 0 {
                table.last_id = first + (now.0 / 1000 % self.ids.len() as u64) as u16;
            }
            let ids = (table.last_id + 1..=last).chain(first..=table.last_id);
            let free = ids.map(CntlId).find(|id| !table.entries.contains_key(id));
            let id = free.or_else(|| self.displace_unauthenticated(table))?;
            table.last_id = id.0;
            table.last_token = now.0.max(table.last_token + 1);
            let controller = Arc::new(Controller::new(id, table.last_token, host, port));
            let queues = BTreeMap::from([(Qid::ADMIN, handle)]);
            let entry =
                ControllerEntry { controller: controller.clone(), queues, io_queue_limit: 0 };
            table.entries.insert(controller.id, entry);
            Some(controller)
        })
    }

    /// Frees the CNTLID of the controller that has waited longest to authenticate. Otherwise anyone
    /// who knows a host's NQN could take every CNTLID.
    fn displace_unauthenticated(&self, table: &mut TableState) -> Option<CntlId> {
        let all = table.entries.values().map(|entry| &entry.controller);
        let id = all.filter(|it| it.is_authenticated.get().is_none()).min_by_key(|it| it.token)?.id;
        self.end(table, id);
        Some(id)
    }

    /// The controller with this CNTLID, if it belongs to `host`.
    pub(crate) fn find(&self, id: CntlId, host: &Host) -> Option<Arc<Controller>> {
        let table = self.table.lock().unwrap();
        table.entries.get(&id).map(|it| it.controller.clone()).filter(|it| it.host.is(host))
    }

    /// Adds an I/O queue to a controller of the same host.
    pub(crate) fn join(
        &self,
        (id, queue_id): (CntlId, Qid),
        host: &Host,
        handle: QueueHandle,
        now: Timestamp,
    ) -> Result<Arc<Controller>, JoinError> {
        self.change(now, |table| {
            let entry = table.entries.get_mut(&id).filter(|entry| entry.controller.host.is(host));
            let entry = entry.ok_or(JoinError::NoSuchController)?;
            if entry.io_queue_limit == 0 {
                Err(JoinError::NotEnabled)
            } else if queue_id.0 > entry.io_queue_limit {
                Err(JoinError::BadQueueId)
            } else if *entry.queues.entry(queue_id).or_insert(handle) == handle {
                Ok(entry.controller.clone())
            } else {
                Err(JoinError::QueueInUse)
            }
        })
    }

    pub(crate) fn set_kato_ms(&self, controller: &Controller, ms: u32, now: Timestamp) {
        self.change(now, |table| {
            if table.entry(controller).is_some() {
                controller.set_kato_ms(ms, now);
                table.first_expiry = table.first_expiry.min(controller.expiry());
            }
        });
    }

    /// Allows `limit` I/O queues. Returns false and changes nothing if the controller already has
    /// some.
    pub(crate) fn allow_io(&self, controller: &Controller, limit: u16, now: Timestamp) -> bool {
        self.change(now, |table| {
            let entry = table.entry(controller).filter(|entry| entry.queues.len() == 1);
            entry.map(|entry| entry.io_queue_limit = limit).is_some()
        })
    }

    pub(crate) fn stop_io(&self, controller: &Controller, now: Timestamp) {
        self.change(now, |table| {
            if let Some(entry) = table.entry(controller) {
                entry.io_queue_limit = 0;
                let queues = entry.queues.split_off(&Qid(1));
                self.evict(table, controller.token, queues);
            }
        });
    }

    /// Ends the controller with this CNTLID and token on behalf of `host`, if it still exists.
    pub(crate) fn fence(&self, id: CntlId, token: u64, host: &HostKey, now: Timestamp) -> Fenced {
        self.change(now, |table| {
            match table.entries.get(&id).filter(|entry| entry.controller.token == token) {
                Some(entry) if entry.controller.host.key() == *host => self.end(table, id),
                Some(_) => return Fenced::Denied,
                None => {}
            }
            let is_closed = table.evicted.iter().all(|(other, _)| *other != token);
            let mut own = table.closed.iter().filter(|(other, _)| *other == token);
            let is_drained = is_closed && own.all(|(_, orphans)| orphans.is_over());
            if is_drained { Fenced::Drained } else { Fenced::Draining }
        })
    }

    /// Ends every controller of `host`, or with `None` of all hosts, and says how many there were.
    pub(crate) fn disconnect(&self, host: Option<&Nqn>, now: Timestamp) -> usize {
        self.change(now, |table| {
            let is_meant =
                |it: &ControllerEntry| host.is_none_or(|host| it.controller.host.nqn == *host);
            let ids =
                Vec::from_iter(table.entries.iter().filter(|it| is_meant(it.1)).map(|it| *it.0));
            ids.iter().for_each(|&id| self.end(table, id));
            ids.len()
        })
    }

    /// Removes a queue that has closed. An admin queue takes its controller with it.
    ///
    /// The queue's orphans must be in their write locks by now. `orphans` tells when they are over.
    pub(crate) fn leave(
        &self,
        controller: &Controller,
        (queue_id, handle): (Qid, QueueHandle),
        orphans: Option<Draining>,
        now: Timestamp,
    ) {
        let token = controller.token;
        self.change(now, |table| {
            if let Some(entry) = table.entry(controller) {
                entry.queues.retain(|_, other| *other != handle);
                if queue_id == Qid::ADMIN {
                    self.end(table, controller.id);
                }
            }
            table.evicted.retain(|(_, other)| *other != handle);
            table.closed.extend(orphans.map(|orphans| (token, orphans)));
            table.closed.retain(|(_, orphans)| !orphans.is_over());
        });
        self.mailboxes.wake_all();
    }

    pub(crate) fn io_queues(&self, controller: &Controller) -> usize {
        self.table.lock().unwrap().entry(controller).map_or(0, |entry| entry.queues.len() - 1)
    }

    pub(crate) fn connected_hosts(&self, now: Timestamp) -> BTreeSet<HostKey> {
        let table = self.table.lock().unwrap();
        let all = table.entries.values().map(|entry| &entry.controller);
        all.filter(|it| it.is_live(now)).map(|it| it.host.key()).collect()
    }

    /// Each controller, with its queues by QID.
    pub(crate) fn list(&self) -> Vec<(Arc<Controller>, BTreeMap<Qid, QueueHandle>)> {
        let table = self.table.lock().unwrap();
        table.entries.values().map(|it| (it.controller.clone(), it.queues.clone())).collect()
    }
}

impl TableState {
    fn entry(&mut self, controller: &Controller) -> Option<&mut ControllerEntry> {
        let entry = self.entries.get_mut(&controller.id);
        entry.filter(|entry| entry.controller.token == controller.token)
    }
}

#[cfg(test)]
mod tests;
