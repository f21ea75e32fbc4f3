//! What decides, for one namespace, whether an operation may start.
//!
//! Each worker goes by a copy of the [`Rules`], in its [`View`]. Whoever changes them sends every
//! worker a [`Drain`]. A worker that gets one takes a new copy, and keeps the drain until those of
//! its disk operations that the change affects are over. So when the last copy of the drain is gone,
//! the change holds on every core, and nothing that it forbids is still on its way.
//!
//! A compare-and-write joins the line for its bytes, which makes later writes to them join too. When
//! its turn comes, it drains the writes that had started before. While there is none, a write pays
//! one atomic load for all this.

mod line;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use farblock_fabric::io::{DiskId, Io};
use farblock_nvme::Status;

pub(crate) use self::line::{Line, Turn, overlap};
use crate::ana::AnaState;
use crate::catalog::Namespace;
use crate::controller::Controller;
use crate::export::{Absence, Limits, Medium, Storage};
use crate::mailbox::{Mail, Mailboxes};
use crate::pacing::{Limiter, drive_of};
use crate::reservations::{Holders, HostId, Reservations};
use crate::usage::Usage;

#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub storage: Option<Arc<Storage>>,
    /// Why there is no storage, if there is none.
    pub absence: Absence,
    /// The storage has been missing since the target started.
    is_late: bool,
    pub reservations: Arc<Reservations>,
    pub holders: Arc<Holders>,
    /// The same for namespaces whose storage shares a drive.
    pub drive: u64,
}

impl Rules {
    /// Those of a namespace that has just been added.
    pub(crate) fn at_start(storage: Option<Storage>, absence: Absence) -> Self {
        let is_late = storage.is_some() || absence != Absence::Standby;
        let mut rules = Self { absence, is_late, ..Self::default() };
        storage.into_iter().for_each(|storage| rules.activate(storage));
        rules
    }

    /// Takes `storage`, with the reservations that it had when it was opened. A restart ends those
    /// that don't persist, and a move from another target does not.
    pub(crate) fn activate(&mut self, storage: Storage) {
        let loaded = storage.reservations.as_ref().map(|store| store.loaded());
        let is_restart = self.is_late;
        self.set_reservations(loaded.filter(|it| it.persistent || !is_restart).unwrap_or_default());
        self.stand_by();
        self.drive = drive_of(&storage.medium);
        self.storage = Some(storage.into());
    }

    /// Whenever it has no storage from now on, another target has that.
    pub(crate) fn stand_by(&mut self) {
        (self.absence, self.is_late) = (Absence::Standby, false);
    }

    pub(crate) fn set_reservations(&mut self, reservations: Reservations) {
        self.holders = self.holders.after(&reservations).into();
        self.reservations = reservations.into();
    }

    /// Whether reservations can last as long as the blocks do.
    pub(crate) fn can_persist(&self) -> bool {
        self.storage.as_ref().is_none_or(|storage| {
            storage.reservations.is_some() || matches!(storage.medium, Medium::Memory(_))
        })
    }
}

#[derive(Default)]
pub(crate) struct Gate {
    pub rules: Mutex<Rules>,
    /// For the bytes of compare-and-writes, and of writes that must land before any later one.
    pub writes: Arc<Line>,
    /// Changes of the reservations take turns.
    pub reserving: Arc<Line>,
    /// The flushes that are running. One may hear of a loss in place of another.
    pub flushes: Arc<Line>,
    /// Large discards and zeroings take turns.
    pub sweeps: Arc<Line>,
    pub limiter: Limiter,
    pub usage: Usage,
    lost_writes: AtomicBool,
}

impl Gate {
    pub(crate) fn new(rules: Rules) -> Self {
        let usage = Usage::default();
        rules.storage.iter().for_each(|storage| usage.inherit(storage));
        Self { rules: rules.into(), usage, ..Self::default() }
    }

    pub(crate) fn rules(&self) -> Rules {
        self.rules.lock().unwrap().clone()
    }

    /// A flush has failed. The kernel reports that once and then forgets the data, so no later
    /// flush may claim that everything is safe.
    pub(crate) fn note_lost_writes(&self) {
        self.rules().storage.inspect(|storage| storage.tell(|it| it.lost_writes()));
        self.lost_writes.store(true, Release);
    }

    pub(crate) fn has_lost_writes(&self) -> bool {
        self.lost_writes.load(Acquire)
    }
}

/// What a command needs of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Read,
    Write,
    /// Only that this path reaches it.
    Path,
    /// Only that this target has it.
    Storage,
}

/// What a request is working on.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub namespace: &'a Namespace,
    pub need: Need,
    /// Where the bytes of its current step end.
    pub end: u64,
}

/// One namespace as one worker knows it.
#[derive(Default)]
pub(crate) struct View {
    /// `None` once the namespace has been removed.
    gate: Option<Arc<Gate>>,
    bytes: u64,
    pub limits: Limits,
    pub rules: Rules,
    pub disk: Option<DiskId>,
    /// That of the storage.
    pub cache_epoch: u64,
    /// The reservations' medium, once it has been used.
    pub store: Option<DiskId>,
    /// How many of this worker's operations on it are running, and how many of those have taken so
    /// long that the drive counts as stalled.
    pub running: usize,
    pub stalled: usize,
}

impl View {
    /// Takes up a namespace as it is now, or its removal.
    pub(crate) fn follow(&mut self, io: &mut impl Io, namespace: Option<&Namespace>) {
        self.gate = namespace.map(|it| it.gate.clone());
        if let Some(Namespace { export, .. }) = namespace {
            (self.bytes, self.limits) = (export.geometry.bytes(), export.limits);
        }
        self.refresh(io);
    }

    pub(crate) fn refresh(&mut self, io: &mut impl Io) {
        let rules = self.gate.as_ref().map(|gate| gate.rules()).unwrap_or_default();
        if rules.storage.as_ref().map(Arc::as_ptr) != self.rules.storage.as_ref().map(Arc::as_ptr) {
            self.disk.take().into_iter().chain(self.store.take()).for_each(|disk| io.detach(disk));
            self.disk = rules.storage.as_ref().map(|storage| io.attach(&storage.medium));
        }
        self.cache_epoch = rules.storage.as_ref().map_or(0, |storage| storage.cache_epoch);
        self.rules = rules;
    }

    #[inline]
    pub(crate) fn permits(
        &self,
        controller: &Controller,
        Claim { namespace, need, end }: Claim<'_>,
    ) -> Result<(), Status> {
        let group = namespace.export.ana_group;
        let allows = |writes| self.rules.reservations.allows(&controller.host.id, writes);
        match need {
            _ if self.disk.is_none() => Err(match self.gate {
                Some(_)
                    if self.rules.absence == Absence::Failed
                        && controller.port.state(group) != AnaState::Inaccessible =>
                {
                    Status::NAMESPACE_NOT_READY.permanent()
                }
                Some(_) => Status::ANA_INACCESSIBLE,
                None => Status::INVALID_NAMESPACE.permanent(),
            }),
            _ if end > self.bytes => Err(Status::LBA_OUT_OF_RANGE.permanent()),
            Need::Storage => Ok(()),
            _ if controller.port.state(group) == AnaState::Inaccessible => {
                Err(Status::ANA_INACCESSIBLE)
            }
            Need::Read | Need::Write if !allows(need == Need::Write) => {
                Err(Status::RESERVATION_CONFLICT.permanent())
            }
            _ => Ok(()),
        }
    }
}

/// Which disk operations a [`Drain`] waits for.
pub(crate) enum Cause {
    /// Those that change these bytes.
    Bytes(Range<u64>),
    /// Those that the rules now forbid, those of queues that may no longer be here, and all of these
    /// hosts', whose commands are aborted.
    Rules { aborted: Vec<HostId> },
}

pub(crate) struct Drain {
    /// By their indices.
    pub namespaces: Vec<usize>,
    pub cause: Cause,
    waker: Waker,
}

impl Drain {
    pub(crate) fn is_awaited(self: &Arc<Self>) -> bool {
        Arc::weak_count(self) > 0
    }
}

impl Drop for Drain {
    fn drop(&mut self) {
        self.waker.wake_by_ref();
    }
}

/// A drain as its sender sees it.
pub(crate) struct Draining(Weak<Drain>);

impl Draining {
    /// Sends a drain to every worker. `waker` is used when it is over.
    pub(crate) fn start(
        mailboxes: &Mailboxes,
        namespaces: Vec<usize>,
        cause: Cause,
        waker: Waker,
    ) -> Self {
        let drain = Arc::new(Drain { namespaces, cause, waker });
        mailboxes.send_all(|| Mail::Drain(drain.clone()));
        Self(Arc::downgrade(&drain))
    }

    pub(crate) fn is_over(&self) -> bool {
        let is_over = self.0.strong_count() == 0;
        // What the workers did before they let go comes before whatever the caller does next.
        fence(Acquire);
        is_over
    }
}
