//! Connect: the one way in. It binds a queue to a controller, new or existing.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::target::{Link, MAX_DEPTH};
use farblock_fabric::{Endpoint, Moment};
use farblock_nvme::fabrics::{ANY_CONTROLLER, BadParameter, Connect, ConnectData};
use farblock_nvme::{Nqn, NqnError, Status};

use super::Answer;
use crate::ana::Port;
use crate::catalog::{Contents, Snapshot};
use crate::controller::{Controller, Host};
use crate::export::{Limits, NamespaceExport};
use crate::mailbox::Place;
use crate::roster::JoinError;
use crate::tenant::Tenant;

/// How long a discovery controller lives if its host asks for no keep-alive.
const DISCOVERY_KEEP_ALIVE_MS: u32 = 120_000;

/// Linux reads an ANA log with room for as many namespaces as a controller says that there can be.
const USUAL_NAMESPACES: usize = 1024;

/// What a host that gives no name is called.
const UNNAMED: &str = "(unnamed)";

/// What a queue is, once it has connected.
pub(crate) struct Binding {
    pub subsystem: Snapshot,
    pub controller: Arc<Controller>,
    pub tenant: Arc<Tenant>,
    /// The caps on its host.
    pub limits: Limits,
    pub queue_id: u16,
    pub depth: u16,
    /// The host wants to be told the queue's head.
    pub flow_control: bool,
    /// What Identify says on this queue. A host asks once, so these don't follow a change.
    pub has_write_cache: bool,
    pub most_namespaces: usize,
}

/// The connection that a Connect came on.
pub(crate) struct Caller<'a> {
    pub link: &'a Link,
    pub port: Arc<Port>,
    pub peer: Endpoint,
    pub place: Place,
}

/// Why a Connect is refused: for the log, and for the host.
struct Refusal(String, Answer);

pub(crate) fn connect(
    arguments: Connect,
    data: &ConnectData,
    caller: Caller<'_>,
    contents: &Contents,
    now: Moment,
) -> Result<Binding, Answer> {
    let peer = caller.peer;
    bind(arguments, data, caller, contents, now).map_err(|Refusal(reason, answer)| {
        let (host, subsystem) = (&data.host, &data.subsystem);
        tracing::warn!(%host, %peer, %subsystem, reason, "refused {host} at {peer}: {reason}");
        answer
    })
}

fn bind(
    arguments: Connect,
    data: &ConnectData,
    Caller { link, port, peer, place }: Caller<'_>,
    contents: &Contents,
    now: Moment,
) -> Result<Binding, Refusal> {
    let (queue_id, depth) =
        (arguments.queue_id.get(), arguments.depth_less_one.get().saturating_add(1));
    if arguments.format != 0 {
        let answer = Answer::refusal(Status::CONNECT_INCOMPATIBLE_FORMAT);
        return Err(Refusal("its request has an unknown format".into(), answer));
    }
    if !(2..=MAX_DEPTH).contains(&depth) {
        return Err(invalid(
            BadParameter::DEPTH,
            format!("a queue has 2 to {MAX_DEPTH} entries, not {depth}"),
        ));
    }
    if !link.suits(queue_id, depth) {
        return Err(invalid(BadParameter::QUEUE_ID, "its connection was set up for another queue"));
    }
    // SPDK's tools give no name unless they are told one.
    let named = match Nqn::from_wire(&data.host) {
        Err(NqnError::Empty) => UNNAMED.parse(),
        other => other,
    };
    let nqn = named.map_err(|error| invalid(BadParameter::HOST, error))?;
    let wanted = Nqn::from_wire(&data.subsystem).ok();
    let Some(subsystem) = wanted.and_then(|wanted| contents.subsystems.get(&wanted)) else {
        return Err(invalid(
            BadParameter::SUBSYSTEM,
            format!("there is no subsystem {}", data.subsystem),
        ));
    };
    if !subsystem.access.allows(&nqn) {
        let reason = format!(
            "it is not allowed to use {}. To let it in, add it with `farblockd host add`, \
             --allow-host or [[subsystem.host]]",
            subsystem.nqn
        );
        return Err(Refusal(reason, Answer::refusal(Status::CONNECT_INVALID_HOST)));
    }
    let (host, id) = (Host { nqn, id: data.host_id, peer }, data.controller_id.get());
    let controller = if queue_id != 0 {
        subsystem
            .roster
            .join((id, queue_id), &host, place, now)
            .map_err(|error| not_joined(error, id, queue_id))?
    } else if id == ANY_CONTROLLER {
        let keep_alive_ms = match arguments.keep_alive_ms.get() {
            0 if subsystem.nqn.is_discovery() => DISCOVERY_KEEP_ALIVE_MS,
            asked => asked,
        };
        let created = subsystem.roster.create((host, port), keep_alive_ms, place, now);
        created.ok_or_else(|| {
            Refusal("every controller ID is in use".into(), Status::CONNECT_BUSY.into())
        })?
    } else {
        return Err(invalid(BadParameter::CONTROLLER_ID, "it asks for a fixed controller ID"));
    };
    let (host, has_write_cache) = (&controller.host.nqn, subsystem.has_write_cache());
    if queue_id == 0 && !subsystem.nqn.is_discovery() {
        // Told of no cache, it will never flush one that is added later.
        controller.write_through.store(!has_write_cache, Relaxed);
        let (subsystem, controller) = (&subsystem.nqn, controller.id);
        tracing::info!(
            %host, %peer, %subsystem, controller,
            "{host} at {peer} connected to {subsystem} as controller {controller}"
        );
    }
    let most_namespaces = 2 * subsystem.namespaces.len();
    Ok(Binding {
        subsystem: Rc::new(subsystem.clone()),
        tenant: subsystem.tenants.of(host),
        limits: subsystem.host_limits.of(host),
        controller,
        queue_id,
        depth,
        flow_control: !arguments.attributes.no_flow_control(),
        has_write_cache,
        most_namespaces: most_namespaces.clamp(USUAL_NAMESPACES, NamespaceExport::MAX_ID as usize),
    })
}

fn not_joined(error: JoinError, id: u16, queue_id: u16) -> Refusal {
    let out_of_sequence = |reason| Refusal(reason, Status::SEQUENCE_ERROR.into());
    match error {
        JoinError::NoSuchController => {
            let mut refusal =
                invalid(BadParameter::CONTROLLER_ID, format!("it has no controller {id}"));
            // The controller may have expired a moment ago, and Linux never tries again after DNR.
            refusal.1.status.set_do_not_retry(false);
            refusal
        }
        JoinError::BadQueueId => {
            invalid(BadParameter::QUEUE_ID, format!("it was not granted queue {queue_id}"))
        }
        JoinError::NotEnabled => out_of_sequence(format!("its controller {id} is not enabled")),
        JoinError::QueueInUse => {
            out_of_sequence(format!("its queue {queue_id} is connected already"))
        }
    }
}

fn invalid(parameter: BadParameter, reason: impl ToString) -> Refusal {
    let (status, result) =
        (Status::CONNECT_INVALID_PARAMETERS.permanent(), parameter.value().into());
    Refusal(reason.to_string(), Answer { status, result, data: None })
}
