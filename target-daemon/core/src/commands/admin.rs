//! The admin queue's state, and which command goes where.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::admin::{Abort, AdminOpcode, Event, EventMask};
use farblock_nvme::fabrics::{Configuration, ControllerStatus, FabricsType};
use farblock_nvme::log::{LogId, Warnings};
use farblock_nvme::vendor::Fence;
use farblock_nvme::{Command, Status};

use super::connect::Binding;
use super::{features, identify, logs, properties};
use crate::catalog::{Catalog, Contents, Held};
use crate::health;
use crate::roster::MAX_IO_QUEUES;

/// How many event requests may wait at once.
pub(crate) const EVENT_REQUESTS: usize = 4;

/// What only the admin queue knows of its controller. A reset returns it to its default.
#[derive(Debug)]
pub(crate) struct Admin {
    pub configuration: Configuration,
    pub status: ControllerStatus,
    pub io_queues: u16,
    pub events: EventMask,
    /// The critical warnings that the host has had an event for, and that are still raised.
    reported_warnings: u8,
    /// The count of ANA changes in the last log that the host has read.
    pub ana_seen: u64,
    /// The generation of the last discovery log that it has read.
    pub discovery_seen: Option<u64>,
    /// The namespaces that have come, gone or changed since it last asked.
    pub changed_namespaces: BTreeSet<u32>,
    /// The logs whose events have been given, and are masked until the host reads them.
    pub masked: Vec<LogId>,
}

impl Default for Admin {
    fn default() -> Self {
        Self {
            configuration: Configuration::new(),
            status: ControllerStatus::new(),
            io_queues: MAX_IO_QUEUES,
            events: EventMask::new(),
            reported_warnings: 0,
            ana_seen: 0,
            discovery_seen: None,
            changed_namespaces: BTreeSet::new(),
            masked: Vec::new(),
        }
    }
}

/// What an admin command can see.
#[derive(Clone, Copy)]
pub(crate) struct Scene<'a> {
    pub binding: &'a Binding,
    pub catalog: &'a Catalog,
    pub contents: &'a Contents,
    /// The address that the host reached.
    pub local: Endpoint,
    pub now: Timestamp,
}

/// What the queue is to do with an admin command that is in order.
pub(crate) enum Outcome {
    /// Answer with this result.
    Done(u64),
    /// Answer with this data.
    Data(Vec<u8>),
    /// Answer once every cache has been flushed.
    Flush,
    /// Answer when there is an event.
    AwaitEvent,
    /// End the event request with this ID, if there is one, and say whether there was.
    AbortEventRequest(u16),
    /// Answer once the namespace keeps its reservations through a power loss, or not.
    Persist(Held, bool),
    /// Forget the event requests, and answer.
    Reset,
}

impl Admin {
    pub(crate) fn execute(
        &mut self,
        command: &Command,
        scene: Scene<'_>,
    ) -> Result<Outcome, Status> {
        let Binding { subsystem, controller, .. } = scene.binding;
        let opcode = AdminOpcode(command.opcode);
        match (command.fabrics_type(), opcode) {
            (Some(FabricsType::PROPERTY_GET), _) => properties::get(self, command.arguments()),
            (Some(FabricsType::PROPERTY_SET), _) => {
                properties::set(self, command.arguments(), scene)
            }
            (Some(_), _) => Err(Status::INVALID_OPCODE),
            // A host that has shut the controller down may still be keeping it alive.
            (None, AdminOpcode::KEEP_ALIVE) => Ok(Outcome::Done(0)),
            _ if !self.status.ready() => Err(Status::SEQUENCE_ERROR),
            (None, AdminOpcode::IDENTIFY) => identify::identify(command, scene).map(Outcome::Data),
            (None, AdminOpcode::GET_LOG_PAGE) => {
                logs::read(self, command, scene).map(Outcome::Data)
            }
            (None, AdminOpcode::GET_FEATURES) => features::get(self, command, scene),
            (None, AdminOpcode::SET_FEATURES) => features::set(self, command, scene),
            (None, AdminOpcode::EVENT_REQUEST) => Ok(Outcome::AwaitEvent),
            // Abort may decline, and does so for any command that will end by itself.
            (None, AdminOpcode::ABORT) => Ok(match command.arguments::<Abort>() {
                abort if abort.queue_id == 0 => Outcome::AbortEventRequest(abort.command_id.get()),
                _ => Outcome::Done(1),
            }),
            (None, AdminOpcode::FENCE) if !subsystem.nqn.is_discovery() => {
                let fence: Fence = command.arguments();
                let (id, token) = (fence.controller_id.get(), fence.token.get());
                let drained = subsystem.roster.fence(id, token, &controller.host, scene.now);
                let drained = drained.ok_or(Status::ACCESS_DENIED)?;
                Ok(Outcome::Done(if drained { Fence::DRAINED } else { Fence::DRAINING }))
            }
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    /// An event that the host wants and has not been given.
    pub(crate) fn take_event(
        &mut self,
        binding: &Binding,
        catalog: &Catalog,
        contents: &Contents,
    ) -> Option<Event> {
        let ana_changed =
            self.events.ana_changed() && catalog.ana_changes.load(SeqCst) != self.ana_seen;
        let has_notice = !binding.controller.notices.lock().unwrap().is_empty();
        self.changed_namespaces.extend(binding.hidden.iter().map(|&(id, _)| id));
        if binding.controller.scan.take_request() {
            let reused = binding.subsystem.namespaces.iter().filter(|it| it.reused_since > 0);
            self.changed_namespaces.extend(reused.map(|it| it.export.id));
        }
        let namespace_changed =
            self.events.namespace_changed() && !self.changed_namespaces.is_empty();
        let discovery_changed = self.events.discovery_changed()
            && binding.subsystem.nqn.is_discovery()
            && *self.discovery_seen.get_or_insert(contents.generation) != contents.generation;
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
        self.take_health_event(binding)
    }

    fn take_health_event(&mut self, binding: &Binding) -> Option<Event> {
        if self.events.health() == 0 {
            return None;
        }
        let raised = health::warnings(&binding.subsystem.namespaces).into_bits();
        self.reported_warnings &= raised;
        let new = raised & self.events.health() & !self.reported_warnings;
        if new == 0 || self.masked.contains(&LogId::HEALTH) {
            return None;
        }
        // The log that the host is sent to has them all.
        self.reported_warnings |= new;
        self.masked.push(LogId::HEALTH);
        Some(match Warnings::from_bits(new) {
            new if new.spare_low() => Event::SPARE_LOW,
            new if new.temperature() => Event::TEMPERATURE,
            _ => Event::RELIABILITY_DEGRADED,
        })
    }
}
