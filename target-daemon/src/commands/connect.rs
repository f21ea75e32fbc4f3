//! Connect: the one way in. It binds a queue to a controller, new or existing.

use std::sync::Arc;

use farblock_fabric::target::{Link, MAX_DEPTH};
use farblock_fabric::{Endpoint, Moment};
use farblock_nvme::fabrics::{ANY_CONTROLLER, BadParameter, Connect, ConnectData};
use farblock_nvme::{Nqn, Status};

use super::Answer;
use crate::catalog::{Catalog, Subsystem};
use crate::controller::{Controller, Host};
use crate::mailbox::Place;
use crate::roster::JoinError;

/// How long a discovery controller lives if its host asks for no keep-alive.
const DISCOVERY_KEEP_ALIVE_MS: u32 = 120_000;

/// What a queue is, once it has connected.
pub(crate) struct Binding {
    pub subsystem: Arc<Subsystem>,
    pub controller: Arc<Controller>,
    pub queue_id: u16,
    pub depth: u16,
    /// The host wants to be told the queue's head.
    pub flow_control: bool,
}

/// The connection that a Connect came on.
pub(crate) struct Caller<'a> {
    pub link: &'a Link,
    pub peer: Endpoint,
    pub place: Place,
}

pub(crate) fn connect(
    arguments: Connect,
    data: &ConnectData,
    Caller { link, peer, place }: Caller<'_>,
    catalog: &Catalog,
    now: Moment,
) -> Result<Binding, Answer> {
    let (queue_id, depth) =
        (arguments.queue_id.get(), arguments.depth_less_one.get().saturating_add(1));
    if arguments.format != 0 {
        return Err(Answer::refusal(Status::CONNECT_INCOMPATIBLE_FORMAT));
    }
    if !(2..=MAX_DEPTH).contains(&depth) {
        return Err(invalid(BadParameter::DEPTH));
    }
    if !link.suits(queue_id, depth) {
        return Err(invalid(BadParameter::QUEUE_ID));
    }
    let nqn = Nqn::from_wire(&data.host).map_err(|_| invalid(BadParameter::HOST))?;
    let wanted = Nqn::from_wire(&data.subsystem).ok();
    let Some(subsystem) = wanted.and_then(|wanted| catalog.subsystems.get(&wanted)) else {
        tracing::warn!("refused {nqn} at {peer}: there is no subsystem {}", data.subsystem);
        return Err(invalid(BadParameter::SUBSYSTEM));
    };
    if !subsystem.access.allows(&nqn) {
        let name = &subsystem.nqn;
        tracing::warn!(
            "refused {nqn} at {peer}: it is not allowed to use {name}. To let it in, add it with \
             --allow-host or [[subsystem.host]]"
        );
        return Err(Answer::refusal(Status::CONNECT_INVALID_HOST));
    }
    let (host, id) = (Host { nqn, id: data.host_id, peer }, data.controller_id.get());
    let controller = if queue_id != 0 {
        subsystem.roster.join((id, queue_id), &host, place, now).map_err(|error| match error {
            // The controller may have expired a moment ago, and Linux never tries again after DNR.
            JoinError::NoSuchController => Answer {
                status: Status::CONNECT_INVALID_PARAMETERS,
                ..invalid(BadParameter::CONTROLLER_ID)
            },
            JoinError::BadQueueId => invalid(BadParameter::QUEUE_ID),
            JoinError::NotEnabled | JoinError::QueueInUse => Status::SEQUENCE_ERROR.into(),
        })?
    } else if id == ANY_CONTROLLER {
        let keep_alive_ms = match arguments.keep_alive_ms.get() {
            0 if subsystem.nqn.is_discovery() => DISCOVERY_KEEP_ALIVE_MS,
            asked => asked,
        };
        subsystem.roster.create(host, keep_alive_ms, place, now).ok_or(Status::CONNECT_BUSY)?
    } else {
        return Err(invalid(BadParameter::CONTROLLER_ID));
    };
    if queue_id == 0 && !subsystem.nqn.is_discovery() {
        let (host, name, id) = (&controller.host.nqn, &subsystem.nqn, controller.id);
        tracing::info!("{host} at {peer} connected to {name} as controller {id}");
    }
    let flow_control = !arguments.attributes.no_flow_control();
    Ok(Binding { subsystem: subsystem.clone(), controller, queue_id, depth, flow_control })
}

fn invalid(parameter: BadParameter) -> Answer {
    Answer {
        result: parameter.value().into(),
        ..Answer::refusal(Status::CONNECT_INVALID_PARAMETERS)
    }
}
