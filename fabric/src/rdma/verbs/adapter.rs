//! The machine's RDMA devices, which all reactors of a process share.
//!
//! One thread reads their asynchronous events, logs those that an operator should know of, and tells
//! the reactors. It also lets go of a device that has been removed.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::context::{Context, Subject};
use super::control::{Outbox, Outcome};
use super::library::event_name;
use super::regions::Regions;
use super::sys;
use crate::fork::ProcessLocal;

const BROADCOM: u32 = 0x14e4;
const MARVELL: u32 = 0x1077;

/// The most receives in a shared receive queue. Up to this, it has one for every command that its
/// pairs can send, so that no sender has to try again.
const MAX_SHARED_RECEIVES: usize = 4096;

/// With fewer than this, each queue pair has receives of its own instead.
const MIN_SHARED_RECEIVES: usize = 32;

/// The memory for shared receives is divided among at most so many devices.
const MAX_SHARERS: usize = 8;

/// How often to look for a removal. A driver that waits for its users raises no event.
const CHECK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// What has happened to a device, for a reactor that uses it.
#[derive(Clone)]
pub(super) enum AdapterEvent {
    /// The queue pair with this number will take no more shared receives.
    LastReceive(u32),
    /// The connections in this scope are broken, for this reason.
    Failed(Scope, String),
}

#[derive(Clone, Copy)]
pub(super) enum Scope {
    QueuePair(u32),
    Port(u8),
    Device,
}

/// One device. Every object on it keeps it, so it is dropped only when it has been removed and the
/// last of those is gone.
pub(super) struct Adapter {
    pub context: Context,
    pub name: String,
    pub limits: sys::ibv_device_attr,
    can_invalidate: AtomicBool,
    shared_receives: OnceLock<usize>,
    /// A container may hide it.
    has_sysfs_path: bool,
    /// The reactors that have it open, by their serial number for it.
    users: Mutex<BTreeMap<usize, Weak<Outbox>>>,
    /// Those that keep a protection domain on it. `None` once it has been removed.
    region_tables: Mutex<Option<Vec<Weak<Regions>>>>,
}

#[derive(Default)]
struct Adapters {
    present: Vec<Arc<Adapter>>,
    /// The library may go on listing a device while its removal waits for this process.
    removed: Vec<Context>,
    is_watched: bool,
}

static ADAPTERS: ProcessLocal<Mutex<Adapters>> = ProcessLocal::new(Mutex::default);

impl Adapters {
    fn find(&self, context: Context) -> Option<Arc<Adapter>> {
        self.present.iter().find(|adapter| adapter.context == context).cloned()
    }
}

impl Adapter {
    /// The device that an ID is bound to.
    pub(super) fn of(context: Context) -> io::Result<Arc<Self>> {
        let mut all = ADAPTERS.lock().unwrap();
        if all.find(context).is_none() && !all.removed.contains(&context) {
            for other in Context::all() {
                if all.find(other).is_none() && !all.removed.contains(&other) {
                    match Self::new(other) {
                        Ok(adapter) => all.present.push(adapter.into()),
                        Err(error) if other == context => return Err(error),
                        Err(_) => {}
                    }
                }
            }
        }
        if !all.is_watched {
            thread::Builder::new().name("rdma-events".into()).spawn(watch)?;
            all.is_watched = true;
        }
        all.find(context).ok_or_else(removed)
    }

    fn new(context: Context) -> io::Result<Self> {
        let limits = context.limits()?;
        context.never_wait_for_events()?;
        // Broadcom's provider and Soft-iWARP advertise SEND_WITH_INV, and cannot post it.
        let can_invalidate = limits.device_cap_flags & sys::IBV_DEVICE_MEM_MGT_EXTENSIONS != 0
            && limits.vendor_id != BROADCOM
            && !context.is_iwarp();
        Ok(Self {
            context,
            name: context.name(),
            limits,
            can_invalidate: can_invalidate.into(),
            shared_receives: OnceLock::new(),
            has_sysfs_path: context.sysfs_path().exists(),
            users: Mutex::default(),
            region_tables: Some(Vec::new()).into(),
        })
    }

    /// Whether SEND_WITH_INV works. Without it, a host invalidates its own key.
    pub(super) fn can_invalidate(&self) -> bool {
        self.can_invalidate.load(Relaxed)
    }

    /// The device has refused a queue that had such a request in it.
    pub(super) fn stop_invalidating(&self) {
        if self.can_invalidate.swap(false, Relaxed) {
            tracing::warn!("{} may not invalidate keys, so hosts will do that", self.name);
        }
    }

    /// Whether its provider crashes on a completion whose queue pair has been destroyed.
    pub(super) fn keeps_stale_completions(&self) -> bool {
        self.limits.vendor_id == MARVELL
    }

    /// How many shared receives each of a target's reactors has on this device, out of `budget` on
    /// all devices. It is 0 if pairs have their own. It is settled once, since a host is told at one
    /// reactor what holds at all of them. `probe` says whether such a queue can be made.
    pub(super) fn shared_receives(
        &self,
        budget: usize,
        probe: impl FnOnce(usize) -> bool,
    ) -> usize {
        *self.shared_receives.get_or_init(|| {
            let present = ADAPTERS.lock().unwrap().present.clone();
            let taken: usize = present.iter().filter_map(|it| it.shared_receives.get()).sum();
            let entries = (budget / present.len().clamp(1, MAX_SHARERS))
                .min(budget.saturating_sub(taken))
                .min(MAX_SHARED_RECEIVES)
                .min(self.limits.max_srq_wr as usize)
                .min(self.limits.max_cqe as usize / 2);
            // On iWARP, a message that finds no receive ends its connection.
            let can_share = self.limits.max_srq > 0 && self.limits.max_srq_sge > 1;
            let is_usable = can_share && !self.context.is_iwarp() && entries >= MIN_SHARED_RECEIVES;
            if is_usable && probe(entries) { entries } else { 0 }
        })
    }

    pub(super) fn subscribe(&self, serial: usize, outbox: &Arc<Outbox>) {
        self.users.lock().unwrap().insert(serial, Arc::downgrade(outbox));
    }

    pub(super) fn unsubscribe(&self, serial: usize) {
        self.users.lock().unwrap().remove(&serial);
    }

    /// Has `regions` give its protection domain up when the device is removed.
    pub(super) fn add_region_table(&self, regions: &Arc<Regions>) -> io::Result<()> {
        let mut tables = self.region_tables.lock().unwrap();
        let tables = tables.as_mut().ok_or_else(removed)?;
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(regions));
        Ok(())
    }

    /// Tells the user with this serial number, or else every user.
    fn tell(&self, only: Option<usize>, event: &AdapterEvent) {
        let users = self.users.lock().unwrap();
        let meant = users.range(only.unwrap_or(0)..=only.unwrap_or(usize::MAX));
        let meant = Vec::from_iter(meant.filter_map(|(&serial, it)| Some((serial, it.upgrade()?))));
        drop(users);
        for (serial, outbox) in meant {
            outbox.push(Outcome::Adapter(serial, event.clone()));
        }
    }

    fn fail(&self, scope: Scope, reason: String) {
        tracing::warn!("{reason}");
        self.tell(None, &AdapterEvent::Failed(scope, reason));
    }

    /// Handles the events that have come. False if the device has been removed.
    fn read_events(&self) -> bool {
        loop {
            match self.context.next_event() {
                Ok((kind, subject)) => self.handle(kind, subject),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    let is_there = !self.has_sysfs_path || self.context.sysfs_path().exists();
                    return is_there && error.kind() == io::ErrorKind::WouldBlock;
                }
            }
        }
    }

    fn handle(&self, kind: sys::ibv_event_type, subject: Subject) {
        let name = &self.name;
        let report = || format!("the RDMA device {name} reports \"{}\"", event_name(kind));
        match (kind, subject) {
            (sys::IBV_EVENT_QP_LAST_WQE_REACHED, Subject::QueuePair { serial, number }) => {
                self.tell(Some(serial), &AdapterEvent::LastReceive(number));
            }
            (
                sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR,
                Subject::QueuePair { serial, number },
            ) => self.tell(Some(serial), &AdapterEvent::Failed(Scope::QueuePair(number), report())),
            (sys::IBV_EVENT_PORT_ERR, Subject::Port(port)) => {
                self.fail(
                    Scope::Port(port),
                    format!("port {port} of the RDMA device {name} is down"),
                );
            }
            (sys::IBV_EVENT_PORT_ACTIVE, Subject::Port(port)) => {
                tracing::info!("port {port} of the RDMA device {name} is up");
            }
            (sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR | sys::IBV_EVENT_DEVICE_FATAL, _) => {
                self.fail(Scope::Device, format!("{}. Check the kernel's log", report()));
            }
            _ => tracing::debug!("{}", report()),
        }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        if let Err(error) = self.context.release() {
            tracing::warn!("cannot let go of the RDMA device {}: {error}", self.name);
        }
    }
}

fn removed() -> io::Error {
    io::Error::new(io::ErrorKind::AddrNotAvailable, "its RDMA device has gone")
}

/// Runs for as long as there is a device.
fn watch() {
    loop {
        let mut all = ADAPTERS.lock().unwrap();
        let present = all.present.clone();
        if present.is_empty() {
            all.is_watched = false;
            return;
        }
        drop(all);
        let readable = |it| PollFd::from_borrowed_fd(Context::events(it), PollFlags::IN);
        let mut watched = Vec::from_iter(present.iter().map(|it| readable(&it.context)));
        // An interrupted wait only makes the loop go round early.
        _ = poll(&mut watched, Some(&CHECK_INTERVAL));
        for adapter in present.iter().filter(|adapter| !adapter.read_events()) {
            let mut all = ADAPTERS.lock().unwrap();
            all.present.retain(|other| !Arc::ptr_eq(other, adapter));
            all.removed.push(adapter.context);
            drop(all);
            adapter
                .fail(Scope::Device, format!("the RDMA device {} has been removed", adapter.name));
            let tables = adapter.region_tables.lock().unwrap().take().unwrap_or_default();
            tables.iter().filter_map(Weak::upgrade).for_each(|table| table.forget(adapter));
        }
    }
}
