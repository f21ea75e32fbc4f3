//! The Connect command. An admin queue gets a new controller, and an I/O queue names an existing
//! one. The queue is bound to that controller at once, or after authentication if its host has a
//! key.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use farblock_fabric::target::{Connection, MAX_DEPTH};
use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::auth::Names;
use farblock_nvme::fabrics::{ANY_CONTROLLER, BadParameter, Connect, ConnectData};
use farblock_nvme::{CntlId, Nqn, NqnError, Qid, Status};

use crate::commands::{QueueContext, QueueParams, Response};
use crate::export::{KeyAge, Limits, NamespaceExport};
use crate::ids::{Host, QueueHandle};
use crate::listen::limits::ConnectionPermit;
use crate::namespace::holds::Holds;
use crate::subsystem::Subsystem;
use crate::subsystem::ana::{AnaState, AnaStates, Port};
use crate::subsystem::config::ConfigSnapshot;
use crate::subsystem::controller::Controller;
use crate::subsystem::controller_table::{ControllerTable, JoinError, MAX_IO_QUEUES};
use crate::subsystem::keys::{Demand, ProvedKey, TlsPeer};

/// The KATO of a discovery controller whose host asks for none.
const DISCOVERY_KATO_MS: u32 = 120_000;

/// The lowest MNAN that Identify Controller reports. Linux sizes its buffer for the ANA log page by
/// MNAN, so this leaves room for namespaces that are added later.
const MIN_MNAN: usize = 1024;

/// The name that stands in for an empty HOSTNQN.
const UNNAMED: &str = "(unnamed)";

/// A valid Connect whose queue is not yet bound. An I/O queue has not joined its controller, and an
/// admin queue's new controller is neither enabled nor listed.
pub(crate) struct PendingConnect {
    pub subsystem: Nqn,
    pub controllers: Arc<ControllerTable>,
    pub controller: Arc<Controller>,
    pub params: QueueParams,
    pub demand: Demand,
    kato_ms: u32,
    peer: Endpoint,
    handle: QueueHandle,
}

pub(crate) struct ConnectOrigin<'a> {
    pub connection: &'a Connection,
    pub port: Arc<Port>,
    pub peer: Endpoint,
    pub handle: QueueHandle,
    pub permit: &'a ConnectionPermit,
    pub tls: Option<&'a TlsPeer>,
}

/// Why a Connect is refused: for the log, and for the host.
pub(crate) struct Refusal(String, pub Response);

impl Refusal {
    pub(crate) fn log(
        self,
        (host, name): (&dyn Display, &dyn Display),
        subsystem: &dyn Display,
        peer: Endpoint,
        queue: Qid,
    ) -> Response {
        let Self(reason, response) = self;
        tracing::warn!(
            %host, %peer, %subsystem, command = "Connect", queue = queue.0,
            status = %response.status, reason,
            "refused {name} at {peer}: {reason}"
        );
        response
    }
}

/// Whether a Connect has only the end of the NQN of a subsystem that its host may use. `farblock`
/// tries such a name before it asks discovery, so its refusal is no incident.
pub(crate) fn has_short_name(data: &ConnectData, config: &ConfigSnapshot) -> bool {
    let (Ok(name), Ok(host)) = (Nqn::from_wire(&data.subsystem), Nqn::from_wire(&data.host)) else {
        return false;
    };
    let end = format!(":{name}");
    let mut exports = config.subsystems.values().map(|subsystem| &subsystem.export);
    !config.subsystems.contains_key(&name)
        && exports.any(|it| it.nqn.as_str().ends_with(&end) && it.access.allows(&host))
}

pub(crate) fn connect(
    arguments: Connect,
    data: &ConnectData,
    ConnectOrigin { connection, port, peer, handle, permit, tls }: ConnectOrigin<'_>,
    config: &ConfigSnapshot,
    now: Timestamp,
) -> Result<PendingConnect, Refusal> {
    let queue_id = Qid::from(arguments.queue_id);
    let depth = arguments.depth_less_one.get().saturating_add(1);
    if arguments.format != 0 {
        let response = Response::refusal(Status::CONNECT_INCOMPATIBLE_FORMAT);
        return Err(Refusal("its request has an unknown format".into(), response));
    }
    if !(2..=MAX_DEPTH).contains(&depth) {
        let reason = format!("a queue has 2 to {MAX_DEPTH} entries, not {depth}");
        return Err(invalid(BadParameter::DEPTH, reason));
    }
    if !connection.matches_queue(queue_id.0, depth) {
        return Err(invalid(BadParameter::QUEUE_ID, "its connection was set up for another queue"));
    }
    // SPDK's tools send an empty HOSTNQN unless they are given one.
    let named = match Nqn::from_wire(&data.host) {
        Err(NqnError::Empty) => UNNAMED.parse(),
        other => other,
    };
    let nqn = named.map_err(|error| invalid(BadParameter::HOST, error))?;
    let wanted = Nqn::from_wire(&data.subsystem).ok();
    if let Some(Names { host, subsystem }) = tls.map(|it| &it.names)
        && (host, Some(subsystem)) != (&nqn, wanted.as_ref())
    {
        let reason = format!("the identity of its TLS key is that of {host} for {subsystem}");
        return Err(Refusal(reason, Response::refusal(Status::CONNECT_INVALID_HOST)));
    }
    let Some(subsystem) = wanted.as_ref().and_then(|wanted| config.subsystems.get(wanted)) else {
        if let Some((wanted, prefix)) = wanted.zip(config.awaited_prefix)
            && wanted.as_str().starts_with(prefix)
        {
            return Err(busy(format!("{wanted} may be in a pool that is offline")));
        }
        let reason = format!("there is no subsystem {}", data.subsystem);
        return Err(invalid(BadParameter::SUBSYSTEM, reason));
    };
    if !subsystem.export.access.allows(&nqn) {
        let reason = format!(
            "it is not allowed to use {}. To let it in, add it with `farblockd host add`, \
             --allow-host or [[subsystem.host]], or to a volume with `farblockd volume allow`",
            subsystem.nqn
        );
        return Err(Refusal(reason, Response::refusal(Status::CONNECT_INVALID_HOST)));
    }
    if !port.offers(&subsystem.export) {
        let (nqn, listener) = (&subsystem.nqn, port.endpoint);
        let reason = format!("{nqn} is not served at {listener}. Discovery says where it is");
        return Err(invalid(BadParameter::SUBSYSTEM, reason));
    }
    if let Some(reason) = config.suspension(subsystem, &nqn) {
        return Err(busy(reason));
    }
    let demand = demand(config, (subsystem, &nqn), (&port, tls), queue_id).map_err(|reason| {
        Refusal(reason.into(), Response::refusal(Status::AUTHENTICATION_REQUIRED))
    })?;
    // The permit that counts is taken in `bind`. Checking the limits now spares the host a vain
    // authentication, and keeps it from taking the CNTLID of another host that is authenticating.
    permit_for(subsystem, &nqn, tls.is_some() || demand != Demand::Nothing, permit)?;
    let host = Host { name: config.name_of(&nqn), nqn, id: data.host_id, peer };
    let (controllers, id) = (subsystem.controllers.clone(), CntlId::from(data.controller_id));
    let controller = if queue_id != Qid::ADMIN {
        let found = controllers.find(id, &host);
        let found = found.ok_or_else(|| not_joined(JoinError::NoSuchController, id, queue_id))?;
        if found.lacks_tls() || found.is_encrypted.load(Relaxed) != tls.is_some() {
            let reason = "the queues of one controller must all have TLS, or none";
            return Err(Refusal(reason.into(), Response::refusal(Status::AUTHENTICATION_REQUIRED)));
        }
        found
    } else if id.0 == ANY_CONTROLLER {
        let created = controllers.create((host, port), handle, now);
        created.ok_or_else(|| busy("every controller ID is in use"))?
    } else {
        return Err(invalid(BadParameter::CONTROLLER_ID, "it asks for a fixed controller ID"));
    };
    let kato_ms = match arguments.keep_alive_ms.get() {
        0 if subsystem.nqn.is_discovery() => DISCOVERY_KATO_MS,
        asked => asked,
    };
    let params =
        QueueParams { queue_id, depth, flow_control: !arguments.attributes.no_flow_control() };
    let subsystem = subsystem.nqn.clone();
    Ok(PendingConnect { subsystem, controllers, controller, params, demand, kato_ms, peer, handle })
}

fn demand(
    config: &ConfigSnapshot,
    (subsystem, host): (&Subsystem, &Nqn),
    (port, tls): (&Port, Option<&TlsPeer>),
    queue_id: Qid,
) -> Result<Demand, &'static str> {
    let Some(TlsPeer { key, .. }) = tls else {
        return match config.demand(subsystem, host, port.tls)? {
            Demand::Concatenation if queue_id != Qid::ADMIN => {
                Err("its listener requires TLS, and its I/O queue has begun in plain text")
            }
            demand => Ok(demand),
        };
    };
    // The handshake has looked at the configuration too, but that may have changed since.
    match subsystem.nqn.is_discovery()
        || config.keys_of(subsystem, host).age_of(key) != KeyAge::Removed
    {
        true => Ok(Demand::Nothing),
        false => Err("the key of its TLS connection is not one that it has in this subsystem"),
    }
}

/// How a queue has authenticated.
pub(crate) struct Proof {
    pub key: ProvedKey,
    pub is_encrypted: bool,
    /// For the log.
    pub description: String,
}

impl PendingConnect {
    /// Removes the controller that was created for this Connect, if one was.
    pub(crate) fn withdraw(&self, now: Timestamp) {
        if self.params.queue_id == Qid::ADMIN {
            self.controllers.leave(&self.controller, (Qid::ADMIN, self.handle), None, now);
        }
    }

    /// Binds the queue to its controller.
    pub(crate) fn bind(
        &self,
        config: &ConfigSnapshot,
        proof: Option<Proof>,
        permit: &mut ConnectionPermit,
        local: Endpoint,
        now: Timestamp,
    ) -> Result<QueueContext, Refusal> {
        let whole = &config.subsystems[&self.subsystem];
        let (Self { controllers, peer, .. }, queue_id) = (self, self.params.queue_id);
        let (id, host) = (self.controller.id, &self.controller.host);
        let host_permit = permit_for(whole, &host.nqn, proof.is_some(), permit)?;
        let controller = match queue_id {
            Qid::ADMIN => self.controller.clone(),
            _ => controllers
                .join((id, queue_id), host, self.handle, now)
                .map_err(|error| not_joined(error, id, queue_id))?,
        };
        if let Some(new) = host_permit {
            *permit = new;
        }
        let has_write_cache = whole.has_write_cache();
        if queue_id == Qid::ADMIN {
            controller.scan.begin(whole.id_generation);
            controllers.set_kato_ms(&controller, self.kato_ms, now);
            if let Some(Proof { key, is_encrypted, .. }) = &proof {
                *controller.key.lock().unwrap() = Some(key.clone());
                controller.is_encrypted.store(*is_encrypted, Relaxed);
            }
            controller.is_authenticated.get_or_init(|| proof.is_some());
            // A host that sees no volatile write cache (VWC) never sends Flush. So its writes must
            // stay durable if a namespace with a cache is added later.
            controller.write_through.store(!has_write_cache, Relaxed);
        } else {
            controller.scan.note_io_queue(&whole.id_history, host, local);
        }
        let (host, name) = (&host.nqn, &host.name);
        if queue_id == Qid::ADMIN && !whole.nqn.is_discovery() {
            let (subsystem, proof) =
                (&whole.nqn, proof.map(|it| format!(", {}", it.description)).unwrap_or_default());
            tracing::info!(
                %host, %peer, %subsystem, controller = id.0,
                "{name} at {peer} connected to {subsystem} as controller {id}{proof}"
            );
        }
        let mut context = QueueContext {
            subsystem: whole.clone().into(),
            whole: Weak::new(),
            ana_states: AnaStates::all(AnaState::Inaccessible),
            ana_changes: 0,
            scanned: 0,
            hidden: Vec::new(),
            tenant: whole.tenants.of(host),
            limits: Limits::NONE,
            controller,
            params: self.params,
            is_revoked: false,
            keep_alive_reset_at: Timestamp::default(),
            holds: Holds::default(),
            views: Vec::new(),
            epoch: 1,
            read_only: false,
            is_limited: false,
            has_write_cache,
            max_namespaces: (2 * whole.namespaces.len())
                .clamp(MIN_MNAN, NamespaceExport::MAX_ID as usize),
        };
        context.follow(whole);
        context.follow_ana(config);
        Ok(context)
    }
}

/// A permit that counts against `host`. `None` for discovery, whose connections stay unbound.
fn permit_for(
    subsystem: &Subsystem,
    host: &Nqn,
    is_authenticated: bool,
    old: &ConnectionPermit,
) -> Result<Option<ConnectionPermit>, Refusal> {
    let permit = (!subsystem.nqn.is_discovery()).then(|| old.for_host(host, is_authenticated));
    permit.transpose().map_err(busy)
}

fn not_joined(error: JoinError, id: CntlId, queue_id: Qid) -> Refusal {
    let out_of_sequence = |reason| Refusal(reason, Status::SEQUENCE_ERROR.into());
    match error {
        JoinError::NoSuchController => {
            let mut refusal =
                invalid(BadParameter::CONTROLLER_ID, format!("it has no controller {id}"));
            // The controller may have expired a moment ago, and Linux never tries again after DNR.
            refusal.1.status.set_do_not_retry(false);
            refusal
        }
        JoinError::BadQueueId => invalid(
            BadParameter::QUEUE_ID,
            format!(
                "it was not granted queue {queue_id}. A controller has at most {MAX_IO_QUEUES}"
            ),
        ),
        JoinError::NotEnabled => out_of_sequence(format!("its controller {id} is not enabled")),
        JoinError::QueueInUse => {
            out_of_sequence(format!("its queue {queue_id} is connected already"))
        }
    }
}

fn busy(reason: impl ToString) -> Refusal {
    Refusal(reason.to_string(), Status::CONNECT_BUSY.into())
}

fn invalid(parameter: BadParameter, reason: impl ToString) -> Refusal {
    let (status, result) =
        (Status::CONNECT_INVALID_PARAMETERS.permanent(), parameter.value().into());
    Refusal(reason.to_string(), Response { status, result, data: None })
}
