//! The admin queue's commands, Property Get and Set among them, and the asynchronous events.

mod discovery;
mod features;
mod identify;
mod logs;
mod properties;

use std::collections::BTreeSet;

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::admin::{Abort, AdminOpcode, Event, EventMask};
use farblock_nvme::fabrics::{Configuration, ControllerStatus, FabricsType};
use farblock_nvme::log::{LogId, Warnings};
use farblock_nvme::vendor::Fence;
use farblock_nvme::{Cid, Command, Nsid, Qid, Status};
use uuid::Uuid;

use super::QueueContext;
use crate::export::{FenceRequest, Fenced};
use crate::namespace::health;
use crate::subsystem::config::{ConfigSnapshot, SharedConfig};
use crate::subsystem::view::NamespaceRef;

/// How many Asynchronous Event Requests may be outstanding: AERL + 1.
pub(crate) const MAX_ASYNC_EVENT_REQUESTS: usize = 4;

/// The controller state that only the admin queue uses, such as CC and CSTS. A controller reset
/// (CC.EN cleared) returns it to its default.
#[derive(Debug, Default)]
pub(crate) struct AdminState {
    pub cc: Configuration,
    pub csts: ControllerStatus,
    /// The Number of Queues that the host has been granted, once it has asked.
    pub io_queues: Option<u16>,
    pub events: EventMask,
    /// The critical warnings that the host has had an event for, and that are still raised.
    pub reported_warnings: u8,
    /// The change count in the last ANA log page that the host read.
    pub ana_seen: u64,
    /// The generation counter (GENCTR) in the last Discovery log page that the host read.
    pub discovery_seen: Option<u64>,
    /// The namespaces that were added, removed or changed since the host last read their list.
    pub changed_namespaces: BTreeSet<Nsid>,
    /// The log pages whose events have been reported. Those stay masked until the host reads the
    /// page.
    pub masked: Vec<LogId>,
}

#[derive(Clone, Copy)]
pub(crate) struct AdminContext<'a> {
    pub context: &'a QueueContext,
    pub shared: &'a SharedConfig,
    pub config: &'a ConfigSnapshot,
    /// The target's address on this connection.
    pub local: Endpoint,
    /// How much data this connection takes in a capsule.
    pub in_capsule_bytes: usize,
    pub now: Timestamp,
}

/// What the queue must do to complete an admin command that has succeeded.
pub(crate) enum Outcome {
    /// Complete with this command-specific result in the CQE.
    Done(u64),
    /// Send this data, and complete.
    Data(Vec<u8>),
    /// Complete once every write cache has been flushed.
    Flush,
    /// Complete when there is an asynchronous event.
    AwaitEvent,
    /// Abort the Asynchronous Event Request with this CID, if there is one, and report whether
    /// there was.
    AbortEventRequest(Cid),
    /// Set the namespace's Persist Through Power Loss (PTPL) state, and then complete.
    Persist(NamespaceRef, bool),
    /// Drop the outstanding Asynchronous Event Requests, and complete.
    Reset,
}

impl AdminState {
    pub(crate) fn execute(
        &mut self,
        command: &Command,
        cx: AdminContext<'_>,
    ) -> Result<Outcome, Status> {
        let QueueContext { subsystem, controller, .. } = cx.context;
        let opcode = AdminOpcode(command.opcode);
        match (command.fabrics_type(), opcode) {
            (Some(FabricsType::PROPERTY_GET), _) => properties::get(self, command.arguments()),
            (Some(FabricsType::PROPERTY_SET), _) => properties::set(self, command.arguments(), cx),
            (Some(_), _) => Err(Status::INVALID_OPCODE),
            // A host may go on sending Keep Alive after it has shut the controller down (CC.SHN).
            (None, AdminOpcode::KEEP_ALIVE) => Ok(Outcome::Done(0)),
            _ if !self.csts.ready() => Err(Status::SEQUENCE_ERROR),
            (None, AdminOpcode::IDENTIFY) => identify::identify(command, cx).map(Outcome::Data),
            (None, AdminOpcode::GET_LOG_PAGE) => logs::read(self, command, cx).map(Outcome::Data),
            (None, AdminOpcode::GET_FEATURES) => features::get(self, command, cx),
            (None, AdminOpcode::SET_FEATURES) => features::set(self, command, cx),
            (None, AdminOpcode::EVENT_REQUEST) => Ok(Outcome::AwaitEvent),
            // Abort is best effort. It declines every command that will complete without it.
            (None, AdminOpcode::ABORT) => Ok(match command.arguments::<Abort>() {
                abort if Qid::from(abort.queue_id) == Qid::ADMIN => {
                    Outcome::AbortEventRequest(abort.command_id.into())
                }
                _ => Outcome::Done(1),
            }),
            (None, AdminOpcode::FENCE) if controller.lacks_tls() => {
                Err(Status::AUTHENTICATION_REQUIRED)
            }
            (None, AdminOpcode::FENCE) if !subsystem.nqn.is_discovery() => fence(command, cx),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    /// The next asynchronous event that the host has enabled and has not been told of.
    pub(crate) fn take_event(
        &mut self,
        context: &QueueContext,
        config: &ConfigSnapshot,
    ) -> Option<Event> {
        let ana_changed = self.events.ana_changed() && context.ana_changes != self.ana_seen;
        let has_notice = !context.controller.notices.lock().unwrap().is_empty();
        self.changed_namespaces.extend(context.hidden.iter().map(|&(id, _)| id));
        if context.controller.scan.take_request() {
            let reused = context.subsystem.namespaces.iter().filter(|it| it.reused_since > 0);
            self.changed_namespaces.extend(reused.map(|it| it.nsid()));
        }
        let namespace_changed =
            self.events.namespace_changed() && !self.changed_namespaces.is_empty();
        let discovery_changed = self.events.discovery_changed()
            && context.subsystem.nqn.is_discovery()
            && *self.discovery_seen.get_or_insert(config.generation) != config.generation;
        for (due, event) in [
            (namespace_changed, Event::NAMESPACE_CHANGED),
            (ana_changed, Event::ANA_CHANGED),
            (has_notice, Event::RESERVATION),
            (discovery_changed, Event::DISCOVERY_CHANGED),
        ] {
            if due && !self.masked.contains(&LogId(event.log())) {
                self.masked.push(LogId(event.log()));
                return Some(event);
            }
        }
        self.take_health_event(context)
    }

    fn take_health_event(&mut self, context: &QueueContext) -> Option<Event> {
        if self.events.health() == 0 {
            return None;
        }
        let raised = health::warnings(&context.subsystem.namespaces).into_bits();
        self.reported_warnings &= raised;
        let new = raised & self.events.health() & !self.reported_warnings;
        if new == 0 || self.masked.contains(&LogId::HEALTH) {
            return None;
        }
        // One event covers all new warnings, because the SMART log that it points to lists them
        // all.
        self.reported_warnings |= new;
        self.masked.push(LogId::HEALTH);
        Some(match Warnings::from_bits(new) {
            new if new.spare_low() => Event::SPARE_LOW,
            new if new.temperature() => Event::TEMPERATURE,
            _ => Event::RELIABILITY_DEGRADED,
        })
    }
}

/// The CNTLID tells which gateway has the controller.
fn fence(command: &Command, cx: AdminContext<'_>) -> Result<Outcome, Status> {
    let (QueueContext { subsystem, controller, .. }, fence) =
        (cx.context, command.arguments::<Fence>());
    let (id, token, host) = (fence.controller_id.get(), fence.token.get(), &controller.host);
    let fenced = match &subsystem.export.gateways {
        Some(gateways) if !subsystem.export.controller_ids.contains(&id) => {
            let request = FenceRequest {
                subsystem: subsystem.nqn.to_string(),
                controller_id: id,
                token,
                host: host.nqn.to_string(),
                host_id: Uuid::from_bytes(host.id),
            };
            gateways.fence(request).ok_or(Status::INTERRUPTED)?
        }
        _ => subsystem.controllers.fence(fence.controller_id.into(), token, &host.key(), cx.now),
    };
    match fenced {
        Fenced::Drained => Ok(Outcome::Done(Fence::DRAINED)),
        Fenced::Draining => Ok(Outcome::Done(Fence::DRAINING)),
        Fenced::Denied => Err(Status::ACCESS_DENIED),
    }
}
