//! The controllers of one subsystem, and the part of the gate that keeps a dead one's writes in order.
//!
//! A host that has lost a queue sends its writes again on another, and then goes on to newer ones.
//! If an original were still on its way to the disk, it could land last. So every media command
//! passes the gate just before its disk operation starts, and the gate holds it
//!
//! - while a queue has been evicted and its worker has not yet closed it, since nobody else knows
//!   what that queue has started; and
//! - while it overlaps a write that a closed queue left running.
//!
//! Most of the time neither is so, and the gate is one load: `open_until`. That is also no later
//! than any controller's expiry, so the first command after an expiry finds the gate shut and ends
//! that controller itself, however long this process or another of its workers was paused.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use farblock_fabric::Timestamp;
use farblock_nvme::Nqn;

use crate::ana::Port;
use crate::controller::{Controller, Host};
use crate::gate::overlap;
use crate::mailbox::{Mail, Mailboxes, Place};

/// The most I/O queues of one controller.
pub(crate) const MAX_IO_QUEUES: u16 = 256;

/// Bytes of one namespace.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub nsid: u32,
    pub bytes: Range<u64>,
}

impl Extent {
    fn overlaps(&self, other: &Self) -> bool {
        self.nsid == other.nsid && overlap(&self.bytes, &other.bytes)
    }
}

/// Why a queue cannot join a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JoinError {
    NoSuchController,
    NotEnabled,
    BadQueueId,
    QueueInUse,
}

struct Member {
    controller: Arc<Controller>,
    /// By queue ID.
    queues: BTreeMap<u16, Place>,
    /// How many I/O queues it may have. 0 while it is not enabled.
    io_queue_limit: u16,
}

/// What a queue of the controller with this token may still write.
struct Straggler {
    token: u64,
    place: Place,
    /// A request and its extent. `None` for anything, until the queue is closed.
    write: Option<(u16, Extent)>,
}

#[derive(Default)]
struct Books {
    members: BTreeMap<u16, Member>,
    stragglers: Vec<Straggler>,
    last_token: u64,
    last_id: u16,
    /// No member expires before this.
    first_expiry: Timestamp,
}

pub(crate) struct Roster {
    open_until: AtomicU64,
    books: Mutex<Books>,
    mailboxes: Arc<Mailboxes>,
    ids: RangeInclusive<u16>,
}

impl Roster {
    pub(crate) fn new(mailboxes: Arc<Mailboxes>, ids: RangeInclusive<u16>) -> Self {
        Self { open_until: AtomicU64::new(0), books: Mutex::default(), mailboxes, ids }
    }

    /// Ends the controllers that have expired, makes a change, and sets the gate to match.
    fn change<T>(&self, now: Timestamp, change: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books.lock().unwrap();
        if now >= books.first_expiry {
            self.expire(&mut books, now);
        }
        let result = change(&mut books);
        let open_until = if books.stragglers.is_empty() { books.first_expiry.0 } else { 0 };
        self.open_until.store(open_until, SeqCst);
        result
    }

    fn expire(&self, books: &mut Books, now: Timestamp) {
        let expired = books.members.extract_if(.., |_, member| member.controller.expiry() <= now);
        for (id, member) in expired.collect::<Vec<_>>() {
            let Host { nqn, peer, .. } = &member.controller.host;
            let ms = member.controller.keep_alive_ms();
            tracing::warn!(
                host = %nqn, %peer, controller = id, reason = "no keep-alive",
                "dropping controller {id} of {nqn} at {peer}: no keep-alive for {ms} ms"
            );
            self.evict(books, member.controller.token, member.queues);
        }
        let expiries = books.members.values().map(|member| member.controller.expiry());
        books.first_expiry = expiries.min().unwrap_or(Timestamp::NEVER);
    }

    fn evict(&self, books: &mut Books, token: u64, queues: BTreeMap<u16, Place>) {
        for (queue_id, place) in queues {
            if queue_id != 0 {
                self.open_until.store(0, SeqCst);
                books.stragglers.push(Straggler { token, place, write: None });
            }
            self.mailboxes.send(place.worker, Mail::Evict(place));
        }
    }

    /// Whether an operation on `extent` may start now. If not, every worker is woken when it may.
    pub(crate) fn admits(&self, extent: &Extent, now: Timestamp) -> bool {
        now.0 < self.open_until.load(SeqCst)
            || self.change(now, |books| {
                let mut writes = books.stragglers.iter().map(|straggler| &straggler.write);
                writes.all(|write| write.as_ref().is_some_and(|(_, write)| !write.overlaps(extent)))
            })
    }

    /// Ends the controllers that have expired.
    pub(crate) fn sweep(&self, now: Timestamp) {
        self.change(now, |_| ());
    }

    /// A new controller, whose admin queue is at `place`. `None` if every ID is in use.
    /// It has no keep-alive timeout yet, since no host sends a keep-alive while it authenticates.
    pub(crate) fn create(
        &self,
        (host, port): (Host, Arc<Port>),
        place: Place,
        now: Timestamp,
    ) -> Option<Arc<Controller>> {
        self.change(now, |books| {
            // IDs go round from a chance start, since a host may still remember an earlier one.
            let (first, last) = self.ids.clone().into_inner();
            if books.last_id == 0 {
                books.last_id = first + (now.0 / 1000 % self.ids.len() as u64) as u16;
            }
            let mut ids = (books.last_id + 1..=last).chain(first..=books.last_id);
            let free = ids.find(|id| !books.members.contains_key(id));
            books.last_id = free.or_else(|| self.displace_applicant(books))?;
            books.last_token = now.0.max(books.last_token + 1);
            let controller = Arc::new(Controller::new(books.last_id, books.last_token, host, port));
            let queues = BTreeMap::from([(0, place)]);
            let member = Member { controller: controller.clone(), queues, io_queue_limit: 0 };
            books.members.insert(controller.id, member);
            Some(controller)
        })
    }

    /// Frees the ID of the controller that has waited longest to authenticate. Otherwise anyone who
    /// knows a host's name could take every ID.
    fn displace_applicant(&self, books: &mut Books) -> Option<u16> {
        let all = books.members.values().map(|member| &member.controller);
        let oldest =
            all.filter(|it| it.is_authenticated.get().is_none()).min_by_key(|it| it.token)?;
        let (id, token) = (oldest.id, oldest.token);
        let queues = books.members.remove(&id)?.queues;
        self.evict(books, token, queues);
        Some(id)
    }

    /// The controller with this ID, if it is that of `host`.
    pub(crate) fn find(&self, id: u16, host: &Host) -> Option<Arc<Controller>> {
        let books = self.books.lock().unwrap();
        books.members.get(&id).map(|it| it.controller.clone()).filter(|it| it.host.is(host))
    }

    /// Adds an I/O queue to a controller of the same host.
    pub(crate) fn join(
        &self,
        (id, queue_id): (u16, u16),
        host: &Host,
        place: Place,
        now: Timestamp,
    ) -> Result<Arc<Controller>, JoinError> {
        self.change(now, |books| {
            let member =
                books.members.get_mut(&id).filter(|member| member.controller.host.is(host));
            let member = member.ok_or(JoinError::NoSuchController)?;
            if member.io_queue_limit == 0 {
                Err(JoinError::NotEnabled)
            } else if queue_id > member.io_queue_limit {
                Err(JoinError::BadQueueId)
            } else if *member.queues.entry(queue_id).or_insert(place) == place {
                Ok(member.controller.clone())
            } else {
                Err(JoinError::QueueInUse)
            }
        })
    }

    pub(crate) fn set_keep_alive_ms(&self, controller: &Controller, ms: u32, now: Timestamp) {
        self.change(now, |books| {
            if books.member(controller).is_some() {
                controller.set_keep_alive_ms(ms, now);
                books.first_expiry = books.first_expiry.min(controller.expiry());
            }
        });
    }

    /// Allows `limit` I/O queues. False, and nothing changes, if there are some already.
    pub(crate) fn allow_io(&self, controller: &Controller, limit: u16, now: Timestamp) -> bool {
        self.change(now, |books| {
            let member = books.member(controller).filter(|member| member.queues.len() == 1);
            member.map(|member| member.io_queue_limit = limit).is_some()
        })
    }

    /// Evicts the I/O queues, and allows no more.
    pub(crate) fn stop_io(&self, controller: &Controller, now: Timestamp) {
        self.change(now, |books| {
            if let Some(member) = books.member(controller) {
                member.io_queue_limit = 0;
                let queues = member.queues.split_off(&1);
                self.evict(books, controller.token, queues);
            }
        });
    }

    /// Ends the controller with this ID and token on behalf of `host`, if it is still there.
    /// Says whether all of its writes are over, or `None` if it is another host's.
    pub(crate) fn fence(&self, id: u16, token: u64, host: &Host, now: Timestamp) -> Option<bool> {
        self.change(now, |books| {
            if let Some(member) =
                books.members.get(&id).filter(|member| member.controller.token == token)
            {
                if !member.controller.host.is(host) {
                    return None;
                }
                let queues = books.members.remove(&id)?.queues;
                self.evict(books, token, queues);
            }
            Some(books.stragglers.iter().all(|straggler| straggler.token != token))
        })
    }

    /// Ends every controller of `host`, and says how many there were.
    pub(crate) fn expel(&self, host: &Nqn, now: Timestamp) -> usize {
        self.change(now, |books| {
            let own = Vec::from_iter(
                books.members.extract_if(.., |_, it| it.controller.host.nqn == *host),
            );
            let count = own.len();
            own.into_iter().for_each(|(_, it)| self.evict(books, it.controller.token, it.queues));
            count
        })
    }

    /// A queue has closed with these writes running. An admin queue takes its controller with it.
    pub(crate) fn leave(
        &self,
        controller: &Controller,
        (queue_id, place): (u16, Place),
        writes: impl Iterator<Item = (u16, Extent)>,
        now: Timestamp,
    ) {
        let token = controller.token;
        self.change(now, |books| {
            if let Some(member) = books.member(controller) {
                member.queues.retain(|_, other| *other != place);
                if queue_id == 0
                    && let Some(member) = books.members.remove(&controller.id)
                {
                    self.evict(books, token, member.queues);
                }
            }
            books.stragglers.retain(|straggler| straggler.place != place);
            books.stragglers.extend(writes.map(|write| Straggler {
                token,
                place,
                write: Some(write),
            }));
        });
        self.mailboxes.wake_all();
    }

    /// A write that a closed queue left running is over.
    pub(crate) fn landed(&self, place: Place, tag: u16, now: Timestamp) {
        self.change(now, |books| {
            books.stragglers.retain(|straggler| {
                straggler.place != place
                    || straggler.write.as_ref().is_none_or(|write| write.0 != tag)
            });
        });
        self.mailboxes.wake_all();
    }

    pub(crate) fn io_queues(&self, controller: &Controller) -> usize {
        self.books.lock().unwrap().member(controller).map_or(0, |member| member.queues.len() - 1)
    }

    /// Each controller, with its queues by their IDs.
    pub(crate) fn list(&self) -> Vec<(Arc<Controller>, BTreeMap<u16, Place>)> {
        let books = self.books.lock().unwrap();
        books.members.values().map(|it| (it.controller.clone(), it.queues.clone())).collect()
    }
}

impl Books {
    fn member(&mut self, controller: &Controller) -> Option<&mut Member> {
        self.members
            .get_mut(&controller.id)
            .filter(|member| member.controller.token == controller.token)
    }
}

#[cfg(test)]
mod tests;
