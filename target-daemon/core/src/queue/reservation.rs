//! Carrying out a change of reservations: take the namespace's reservation lock, work out the new
//! state, save it on stable media, commit it, and wait until every worker uses it.

use farblock_backend::{DiskOperation, Errno, LEASE_LOST, TOO_LATE};
use farblock_fabric::Purpose;
use farblock_fabric::io::Io;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::NotificationKind;
use farblock_nvme::{Command, Status};

use super::channel::GateResult;
use super::worker_context::WorkerContext;
use crate::commands::QueueContext;
use crate::ids::RequestId;
use crate::mailbox::{Cause, Draining};
use crate::namespace::range_lock::{RangeLock, RangeLockGuard};
use crate::reservations::store::ReservationStore;
use crate::reservations::{Action, Effects, MAX_REGISTRANTS, NO_ROOM, Reservations};
use crate::subsystem::view::NamespaceRef;

pub(super) struct ReservationChange {
    pub namespace: NamespaceRef,
    /// The action, and the PTPL state that the command asks for. `None` until the keys have
    /// arrived.
    pub action: Option<(Action, Option<bool>)>,
    /// The new state and its effects on other hosts, until they are committed.
    outcome: Option<(Reservations, Effects)>,
    /// The store, the record to write to it, and how many copies are left to write.
    saving: Option<(ReservationStore, Vec<u8>, u8)>,
    /// The drain that started when the change was committed.
    draining: Option<Draining>,
    /// A Claim's lock on all writes, and the drain of the writes that had already started.
    pause: Option<(RangeLockGuard, Draining)>,
    guard: Option<RangeLockGuard>,
}

impl ReservationChange {
    pub(super) fn new(
        namespace: NamespaceRef,
        action: Option<(Action, Option<bool>)>,
    ) -> Box<Self> {
        Box::new(Self {
            namespace,
            action,
            outcome: None,
            saving: None,
            draining: None,
            pause: None,
            guard: None,
        })
    }

    /// Whether the change may have taken effect, or may yet.
    pub(super) fn has_begun(&self) -> bool {
        self.saving.is_some() || self.draining.is_some()
    }

    /// Whether a Claim can go ahead yet. Writes pause for it, so another host's first write either
    /// completes before the Claim is decided, or is checked against the new reservation.
    fn check_claim(
        &mut self,
        cx: &WorkerContext<impl Io>,
        context: &QueueContext,
    ) -> Result<bool, Status> {
        let (namespace, host) = (&*self.namespace, &context.controller.host.id);
        let is_paused = |(guard, earlier): &(RangeLockGuard, Draining)| {
            guard.is_granted(&cx.waker) && earlier.is_over()
        };
        let is_ready = self.pause.as_ref().is_some_and(is_paused);
        if context.subsystem.other_writer(namespace, &context.controller, cx.now).is_some() {
            return Err(Status::ACCESS_DENIED.permanent());
        } else if is_ready || namespace.state.access().reservations.is_holder(host) {
            return Ok(true);
        }
        self.pause.get_or_insert_with(|| {
            let guard = namespace.state.write_lock.enqueue(RangeLock::EVERYTHING);
            (guard, cx.drain(namespace.index, Cause::Bytes(RangeLock::EVERYTHING)))
        });
        Ok(false)
    }

    fn prepare(&mut self, QueueContext { controller, .. }: &QueueContext) -> Result<(), Status> {
        let (action, persist) = self.action.expect("its data has come");
        let access = self.namespace.state.access();
        let storage = access.storage.as_ref().filter(|_| !access.has_lapsed());
        let storage = storage.ok_or(Status::ANA_INACCESSIBLE)?;
        if persist == Some(true) && !access.can_persist() {
            return Err(Status::INVALID_FIELD.permanent());
        }
        let (old, mut new) = (&*access.reservations, Reservations::clone(&access.reservations));
        let applied = new.apply(controller.host.id, action);
        if applied == Err(NO_ROOM) {
            let (host, namespace) = (&controller.host.name, &self.namespace.export.label);
            tracing::warn!(
                host = %controller.host.nqn, %namespace,
                "{host} cannot register with {namespace}, which has its limit of {MAX_REGISTRANTS} \
                 registrants. Preempt those that have gone"
            );
        }
        let effects = applied.map_err(Status::permanent)?;
        new.persistent = persist.unwrap_or(old.persistent);
        // Save even if nothing changes: an earlier command may have failed, and yet reached the
        // store.
        self.saving =
            storage.reservations.as_ref().map(|store| (store.clone(), store.record(&new), 2));
        self.outcome = Some((new, effects));
        Ok(())
    }

    /// Handles a completed write to the store. Gives the status if that ends the command.
    #[inline(never)]
    pub(super) fn written(
        &mut self,
        cx: &WorkerContext<impl Io>,
        context: &QueueContext,
        result: Result<(), Errno>,
    ) -> Option<Status> {
        let (store, _, writes) = self.saving.as_mut().expect("it was being saved");
        match result {
            Ok(()) => {
                store.written();
                *writes -= 1;
                self.saving.take_if(|saving| saving.2 == 0);
                // A restart would find this one copy, so the change must take effect now, whatever
                // follows.
                self.commit(cx, context);
                None
            }
            Err(TOO_LATE) => None,
            // The gateway that has taken over may or may not have found this copy.
            Err(LEASE_LOST) => {
                self.saving = None;
                self.draining.is_none().then(|| Status::INTERRUPTED.permanent())
            }
            Err(error) => {
                let label = &self.namespace.export.label;
                tracing::error!(
                    "cannot save the reservations of {label}: {error}. Check the drive that keeps \
                     them"
                );
                self.saving = None;
                self.draining.is_none().then(|| Status::INTERNAL_ERROR.permanent())
            }
        }
    }

    fn commit(&mut self, cx: &WorkerContext<impl Io>, context: &QueueContext) {
        let QueueContext { subsystem, controller, .. } = context;
        let Some((new, Effects { notified, aborted })) = self.outcome.take() else { return };
        let namespace = &self.namespace;
        if let Some((action @ (Action::Preempt { .. } | Action::Clear { .. }), _)) = self.action {
            let verb = if let Action::Clear { .. } = action { "cleared" } else { "preempted" };
            let (host, label) = (&controller.host.name, &namespace.export.label);
            tracing::info!("{host} has {verb} reservations of {label}");
        }
        namespace.state.access.lock().unwrap().set_reservations(new.clone());
        namespace.state.usage.forget_writers(|host| {
            let mut told = notified.iter().filter(|it| it.0 == *host);
            !new.allows(host, true) || told.any(|it| it.1 != NotificationKind::RESERVATION_RELEASED)
        });
        for (other, _) in subsystem.controllers.list() {
            let own = notified.iter().filter(|it| it.0 == other.host.id);
            own.for_each(|&(_, kind)| other.notices.lock().unwrap().add(namespace.nsid(), kind));
        }
        self.draining = Some(cx.drain(namespace.index, Cause::Access { aborted }));
    }

    /// Takes the change as far as it can go. `permitted` says whether its queue may use the
    /// namespace.
    #[inline(never)]
    pub(super) fn check_gate(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        context: &QueueContext,
        id: RequestId,
        command: &Command,
        permitted: Result<(), Status>,
    ) -> GateResult {
        let namespace = self.namespace.clone();
        if self.draining.is_none() {
            let lock = &namespace.state.reservation_lock;
            let guard = self.guard.get_or_insert_with(|| lock.enqueue(RangeLock::EVERYTHING));
            if let Err(status) = permitted {
                return GateResult::end(status);
            } else if !guard.is_granted(&cx.waker)
                || !context.subsystem.controllers.is_open(cx.io.now())
            {
                return GateResult::Wait;
            }
            if IoOpcode(command.opcode) == IoOpcode::CLAIM {
                match self.check_claim(cx, context) {
                    Err(status) => return GateResult::end(status),
                    Ok(false) => return GateResult::Wait,
                    Ok(true) => {}
                }
            }
            if let Err(status) = self.prepare(context) {
                return GateResult::end(status);
            }
        }
        let is_alive = context.controller.expiry() > cx.io.now();
        if let Some((store, record, _)) =
            self.saving.as_ref().filter(|_| permitted.is_ok() && is_alive)
            && let buffer = cx.io.allocate(Purpose::Capsule, record.len())
            && (buffer.is_some() || cx.io.is_growing())
        {
            let Some(mut buffer) = buffer else { return GateResult::Wait };
            buffer.copy_from_slice(record);
            let channel = &mut cx.channels[namespace.index];
            let disk = *channel.store.get_or_insert_with(|| cx.disks.open(&*store.backend));
            let offset = store.spare_offset();
            let operation = DiskOperation::Write { offset, buffer, durable: true };
            cx.start(id, &context.controller, (namespace.index, disk), operation);
            return GateResult::Started;
        }
        if self.saving.take().is_some() && self.draining.is_none() {
            return GateResult::end(Status::INTERRUPTED);
        }
        self.commit(cx, context);
        match self.draining.as_ref().is_some_and(Draining::is_over) {
            true => GateResult::end(Status::SUCCESS),
            false => GateResult::Wait,
        }
    }
}
