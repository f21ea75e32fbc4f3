//! Carrying out a change of reservations: take the namespace's turn, work the change out, put it on
//! stable media, make it the rule, and wait until every worker goes by it.

use farblock_fabric::Purpose;
use farblock_fabric::io::{DiskOperation, Errno, Io, TOO_LATE};
use farblock_nvme::Status;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::NotificationKind;

use super::Queue;
use super::disk::Verdict;
use super::request::{Request, Task};
use crate::catalog::Held;
use crate::commands::Answer;
use crate::commands::connect::Binding;
use crate::context::Context;
use crate::export::ReservationStore;
use crate::gate::{Cause, Draining, Line, Turn};
use crate::reservations::{Action, Effects, MAX_REGISTRANTS, NO_ROOM, Reservations};
use crate::roster::Extent;

pub(super) struct Reserving {
    pub namespace: Held,
    /// What is asked for, and whether reservations are then to persist.
    pub wish: Option<(Action, Option<bool>)>,
    /// What comes of that, until it is the rule.
    outcome: Option<(Reservations, Effects)>,
    /// Where that is to be written, as what, and how many more times.
    saving: Option<(ReservationStore, Vec<u8>, u8)>,
    /// From when it is the rule.
    draining: Option<Draining>,
    /// What keeps a Claim's later writes waiting, and tells when its earlier ones are over.
    pause: Option<(Turn, Draining)>,
}

impl Reserving {
    pub(super) fn new(namespace: Held, wish: Option<(Action, Option<bool>)>) -> Box<Self> {
        Box::new(Self { namespace, wish, outcome: None, saving: None, draining: None, pause: None })
    }

    /// Whether any of it can have taken effect, or yet will.
    pub(super) fn has_begun(&self) -> bool {
        self.saving.is_some() || self.draining.is_some()
    }

    /// Whether a Claim can go ahead yet. Writes pause for it, so that a host's first write is either
    /// over before the Claim is judged, or is judged by the new reservation.
    fn check_claim(&mut self, cx: &Context<impl Io>, binding: &Binding) -> Result<bool, Status> {
        let (namespace, host) = (&*self.namespace, &binding.controller.host.id);
        let is_paused =
            |(turn, earlier): &(Turn, Draining)| turn.has_come(&cx.waker) && earlier.is_over();
        let is_ready = self.pause.as_ref().is_some_and(is_paused);
        if binding.subsystem.other_writer(namespace, &binding.controller, cx.now).is_some() {
            return Err(Status::ACCESS_DENIED.permanent());
        } else if is_ready || namespace.gate.rules().reservations.is_holder(host) {
            return Ok(true);
        }
        self.pause.get_or_insert_with(|| {
            let turn = namespace.gate.writes.join(Line::EVERYTHING);
            let (indices, cause) = (vec![namespace.index], Cause::Bytes(Line::EVERYTHING));
            (turn, Draining::start(&cx.catalog.mailboxes, indices, cause, cx.waker.clone()))
        });
        Ok(false)
    }

    fn work_out(&mut self, Binding { controller, .. }: &Binding) -> Result<(), Status> {
        let (action, persist) = self.wish.expect("its data has come");
        let rules = self.namespace.gate.rules();
        let Some(storage) = &rules.storage else { return Err(Status::ANA_INACCESSIBLE) };
        if persist == Some(true) && !rules.can_persist() {
            return Err(Status::INVALID_FIELD.permanent());
        }
        let (old, mut new) = (&*rules.reservations, Reservations::clone(&rules.reservations));
        let applied = new.apply(controller.host.id, action);
        if applied == Err(NO_ROOM) {
            let (host, namespace) = (&controller.host.nqn, &self.namespace.export.label);
            tracing::warn!(
                %host, %namespace,
                "{host} cannot register with {namespace}, which has its limit of {MAX_REGISTRANTS} \
                 registrants. Preempt those that have gone"
            );
        }
        let effects = applied.map_err(Status::permanent)?;
        new.persistent = persist.unwrap_or(old.persistent);
        // Even if nothing changes: an earlier command may have failed, and yet reached the store.
        self.saving =
            storage.reservations.as_ref().map(|store| (store.clone(), store.record(&new), 2));
        self.outcome = Some((new, effects));
        Ok(())
    }

    /// A write of the store is over. Returns the answer if that ends the command.
    pub(super) fn written(
        &mut self,
        cx: &Context<impl Io>,
        binding: &Binding,
        result: Result<(), Errno>,
    ) -> Option<Answer> {
        let (store, _, writes) = self.saving.as_mut().expect("it was being saved");
        match result {
            Ok(()) => {
                store.written();
                *writes -= 1;
                self.saving.take_if(|saving| saving.2 == 0);
                // One copy is enough for a restart to find, so it must hold now, whatever follows.
                self.enact(cx, binding);
                None
            }
            Err(TOO_LATE) => None,
            Err(error) => {
                let label = &self.namespace.export.label;
                tracing::error!(
                    "cannot save the reservations of {label}: {error}. Check the drive that keeps \
                     them"
                );
                self.saving = None;
                self.draining.is_none().then(|| Answer::refusal(Status::INTERNAL_ERROR))
            }
        }
    }

    fn enact(&mut self, cx: &Context<impl Io>, Binding { subsystem, controller, .. }: &Binding) {
        let Some((new, Effects { notified, aborted })) = self.outcome.take() else { return };
        let namespace = &self.namespace;
        if let Some((action @ (Action::Preempt { .. } | Action::Clear { .. }), _)) = self.wish {
            let verb = if let Action::Clear { .. } = action { "cleared" } else { "preempted" };
            tracing::info!(
                "{} has {verb} reservations of {}",
                controller.host.nqn,
                namespace.export.label
            );
        }
        namespace.gate.rules.lock().unwrap().set_reservations(new.clone());
        namespace.gate.usage.forget_writers(|host| {
            let mut told = notified.iter().filter(|it| it.0 == *host);
            !new.allows(host, true) || told.any(|it| it.1 != NotificationKind::RESERVATION_RELEASED)
        });
        for (other, _) in subsystem.roster.list() {
            let own = notified.iter().filter(|it| it.0 == other.host.id);
            own.for_each(|&(_, kind)| other.notices.lock().unwrap().add(namespace.export.id, kind));
        }
        let (namespaces, cause) = (vec![namespace.index], Cause::Rules { aborted });
        self.draining =
            Some(Draining::start(&cx.catalog.mailboxes, namespaces, cause, cx.waker.clone()));
    }
}

impl Queue {
    pub(super) fn judge_reservation(&mut self, cx: &mut Context<impl Io>, tag: u16) -> Verdict {
        let permitted = self.permits(cx, tag);
        let (Request { task: Task::Reserve(reserving), coordination, command, .. }, Some(binding)) =
            (&mut self.requests[tag.into()], &self.binding)
        else {
            unreachable!("only a bound queue has reservation commands");
        };
        let namespace = reserving.namespace.clone();
        if reserving.draining.is_none() {
            let turn = &mut coordination.get_or_insert_default().turn;
            let turn = turn.get_or_insert_with(|| namespace.gate.reserving.join(Line::EVERYTHING));
            let nothing = Extent { nsid: namespace.export.id, bytes: 0..0 };
            if let Err(status) = permitted {
                return Verdict::Answer(status.into());
            } else if !turn.has_come(&cx.waker)
                || !binding.subsystem.roster.admits(&nothing, cx.io.now())
            {
                return Verdict::Wait;
            }
            if IoOpcode(command.opcode) == IoOpcode::CLAIM {
                match reserving.check_claim(cx, binding) {
                    Err(status) => return Verdict::Answer(status.into()),
                    Ok(false) => return Verdict::Wait,
                    Ok(true) => {}
                }
            }
            if let Err(status) = reserving.work_out(binding) {
                return Verdict::Answer(status.into());
            }
        }
        let is_alive = binding.controller.expiry() > cx.io.now();
        if let Some((store, record, _)) =
            reserving.saving.as_ref().filter(|_| permitted.is_ok() && is_alive)
            && let Some(mut buffer) = cx.io.allocate(Purpose::Capsule, record.len())
        {
            buffer.copy_from_slice(record);
            let disk =
                *cx.views[namespace.index].store.get_or_insert_with(|| cx.io.attach(&store.medium));
            return Verdict::Start(
                disk,
                DiskOperation::Write { offset: store.spare_offset(), buffer, durable: true },
            );
        }
        if reserving.saving.take().is_some() && reserving.draining.is_none() {
            return Verdict::Answer(Status::INTERRUPTED.into());
        }
        reserving.enact(cx, binding);
        match reserving.draining.as_ref().is_some_and(Draining::is_over) {
            true => Verdict::Answer(Status::SUCCESS.into()),
            false => Verdict::Wait,
        }
    }
}
