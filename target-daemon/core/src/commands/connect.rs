//! Connect: the one way in. A queue applies for a controller, new or existing, and is bound to it
//! at once, or when it has proved its host's key.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::target::{Connection, MAX_DEPTH};
use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::fabrics::{ANY_CONTROLLER, BadParameter, Connect, ConnectData};
use farblock_nvme::{Nqn, NqnError, Status};

use super::Answer;
use crate::ana::Port;
use crate::catalog::{Contents, Snapshot, Subsystem};
use crate::census::Seat;
use crate::controller::{Controller, Host};
use crate::export::{Limits, NamespaceExport};
use crate::mailbox::Place;
use crate::roster::{JoinError, MAX_IO_QUEUES, Roster};
use crate::tenant::Tenant;

/// How long a discovery controller lives if its host asks for no keep-alive.
const DISCOVERY_KEEP_ALIVE_MS: u32 = 120_000;

/// Linux reads an ANA log with room for as many namespaces as a controller says that there can be.
const USUAL_NAMESPACES: usize = 1024;

/// What a host that gives no name is called.
const UNNAMED: &str = "(unnamed)";

/// What a queue is, once it has been let in.
pub(crate) struct Binding {
    /// As its host sees it.
    pub subsystem: Snapshot,
    /// The generation of the subsystem's IDs that its host had scanned by then.
    pub scanned: u64,
    /// The reused IDs that it lacks, each with the generation that its host has yet to scan.
    pub hidden: Vec<(u32, u64)>,
    pub controller: Arc<Controller>,
    pub tenant: Arc<Tenant>,
    /// The caps on its host.
    pub limits: Limits,
    pub queue_id: u16,
    /// Its host may change nothing.
    pub read_only: bool,
    /// Its host may not do everything.
    pub is_limited: bool,
    /// What Identify says on this queue. A host asks once, so these don't follow a change.
    pub has_write_cache: bool,
    pub most_namespaces: usize,
}

/// What a queue's completions say of it, from Connect on.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub queue_id: u16,
    pub depth: u16,
    /// The host wants to be told the queue's head.
    pub flow_control: bool,
}

/// A Connect that is in order. Its queue can do nothing yet, and has no place in an existing
/// controller. A new controller is not enabled, and not shown.
pub(crate) struct Application {
    pub subsystem: Nqn,
    pub roster: Arc<Roster>,
    pub controller: Arc<Controller>,
    pub shape: Shape,
    keep_alive_ms: u32,
    peer: Endpoint,
    place: Place,
}

/// The connection that a Connect came on.
pub(crate) struct Caller<'a> {
    pub link: &'a Connection,
    pub port: Arc<Port>,
    pub peer: Endpoint,
    pub place: Place,
    pub seat: &'a Seat,
}

/// Why a Connect is refused: for the log, and for the host.
struct Refusal(String, Answer);

impl Refusal {
    fn log(self, host: &dyn Display, subsystem: &dyn Display, peer: Endpoint) -> Answer {
        let Self(reason, answer) = self;
        tracing::warn!(%host, %peer, %subsystem, reason, "refused {host} at {peer}: {reason}");
        answer
    }
}

pub(crate) fn connect(
    arguments: Connect,
    data: &ConnectData,
    caller: Caller<'_>,
    contents: &Contents,
    now: Timestamp,
) -> Result<Application, Answer> {
    let peer = caller.peer;
    apply(arguments, data, caller, contents, now)
        .map_err(|it| it.log(&data.host, &data.subsystem, peer))
}

fn apply(
    arguments: Connect,
    data: &ConnectData,
    Caller { link, port, peer, place, seat }: Caller<'_>,
    contents: &Contents,
    now: Timestamp,
) -> Result<Application, Refusal> {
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
    if !link.matches_queue(queue_id, depth) {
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
    if let Some(reason) = subsystem.grants.get(&nqn).and_then(|it| it.suspended.clone()) {
        return Err(Refusal(reason, Status::CONNECT_BUSY.into()));
    }
    // Asking now spares it authenticating in vain, and keeps it from displacing another applicant
    // for a controller ID. It is given its place when it is let in.
    seat_in(subsystem, &nqn, subsystem.keys_of(&nqn).is_some(), seat)?;
    let (host, id) = (Host { nqn, id: data.host_id, peer }, data.controller_id.get());
    let roster = subsystem.roster.clone();
    let controller = if queue_id != 0 {
        roster
            .find(id, &host)
            .ok_or_else(|| not_joined(JoinError::NoSuchController, id, queue_id))?
    } else if id == ANY_CONTROLLER {
        let created = roster.create((host, port), place, now);
        created.ok_or_else(|| {
            Refusal("every controller ID is in use".into(), Status::CONNECT_BUSY.into())
        })?
    } else {
        return Err(invalid(BadParameter::CONTROLLER_ID, "it asks for a fixed controller ID"));
    };
    let keep_alive_ms = match arguments.keep_alive_ms.get() {
        0 if subsystem.nqn.is_discovery() => DISCOVERY_KEEP_ALIVE_MS,
        asked => asked,
    };
    let shape = Shape { queue_id, depth, flow_control: !arguments.attributes.no_flow_control() };
    Ok(Application {
        subsystem: subsystem.nqn.clone(),
        roster,
        controller,
        shape,
        keep_alive_ms,
        peer,
        place,
    })
}

impl Application {
    /// Lets the queue in. `proof` says how it has proved its host's key, if it had to.
    pub(crate) fn accept(
        self,
        subsystem: &Arc<Subsystem>,
        proof: Option<&str>,
        seat: &mut Seat,
        local: Endpoint,
        now: Timestamp,
    ) -> Result<Binding, Answer> {
        self.bind(subsystem, proof, seat, local, now).map_err(|refusal| {
            self.withdraw(now);
            refusal.log(&self.controller.host.nqn, &self.subsystem, self.peer)
        })
    }

    /// Gives up the controller that was made for it.
    pub(crate) fn withdraw(&self, now: Timestamp) {
        if self.shape.queue_id == 0 {
            self.roster.leave(&self.controller, (0, self.place), std::iter::empty(), now);
        }
    }

    fn bind(
        &self,
        whole: &Arc<Subsystem>,
        proof: Option<&str>,
        seat: &mut Seat,
        local: Endpoint,
        now: Timestamp,
    ) -> Result<Binding, Refusal> {
        let (Self { roster, peer, .. }, queue_id) = (self, self.shape.queue_id);
        let (id, host) = (self.controller.id, &self.controller.host);
        let hosts_seat = seat_in(whole, &host.nqn, proof.is_some(), seat)?;
        let controller = match queue_id {
            0 => self.controller.clone(),
            _ => roster
                .join((id, queue_id), host, self.place, now)
                .map_err(|error| not_joined(error, id, queue_id))?,
        };
        if let Some(new) = hosts_seat {
            *seat = new;
        }
        match queue_id {
            0 => controller.scan.begin(whole.id_generation),
            _ => controller.scan.note_io_queue(&whole.id_history, host, local),
        }
        let (host, has_write_cache) = (&host.nqn, whole.has_write_cache());
        if queue_id == 0 {
            roster.set_keep_alive_ms(&controller, self.keep_alive_ms, now);
            controller.is_authenticated.get_or_init(|| proof.is_some());
            // Told of no cache, it will never flush one that is added later.
            controller.write_through.store(!has_write_cache, Relaxed);
        }
        if queue_id == 0 && !whole.nqn.is_discovery() {
            let (subsystem, proof) =
                (&whole.nqn, proof.map(|it| format!(", {it}")).unwrap_or_default());
            tracing::info!(
                %host, %peer, %subsystem, controller = id,
                "{host} at {peer} connected to {subsystem} as controller {id}{proof}"
            );
        }
        let mut binding = Binding {
            subsystem: whole.clone().into(),
            scanned: 0,
            hidden: Vec::new(),
            tenant: whole.tenants.of(host),
            limits: Limits::NONE,
            controller,
            queue_id,
            read_only: false,
            is_limited: false,
            has_write_cache,
            most_namespaces: (2 * whole.namespaces.len())
                .clamp(USUAL_NAMESPACES, NamespaceExport::MAX_ID as usize),
        };
        binding.follow(whole);
        Ok(binding)
    }
}

impl Binding {
    /// Whether its host has scanned since it last followed the subsystem.
    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        self.scanned != self.controller.scan.generation()
    }

    /// Its host has read the log of changed namespaces, which may end a scan.
    pub(crate) fn end_scan(&self, now: Timestamp) {
        let Self { subsystem, controller, .. } = self;
        let would_show = |scanned| self.hidden.iter().any(|&(_, since)| since <= scanned);
        match controller.scan.note_log(&subsystem.id_history) {
            // Linux refuses the new namespace on one path while another path still has the old.
            Ok(()) if would_show(controller.scan.generation()) => {
                let all = subsystem.roster.list().into_iter().map(|(other, _)| other);
                all.filter(|it| it.host.is(&controller.host)).for_each(|it| it.scan.request());
            }
            Err(listed) if would_show(listed) => {
                let (host, id) = (&controller.host.nqn, controller.id);
                tracing::info!(
                    %host, subsystem = %subsystem.nqn, controller = id,
                    "ending controller {id} of {host}, which must reconnect to use a reused \
                     namespace ID"
                );
                subsystem.roster.fence(id, controller.token, &controller.host, now);
            }
            _ => {}
        }
    }

    /// Takes up what its host may do in the subsystem as it is now.
    pub(crate) fn follow(&mut self, whole: &Arc<Subsystem>) {
        let host = &self.controller.host.nqn;
        let grant = whole.grants.get(host);
        (self.scanned, self.limits) =
            (self.controller.scan.generation(), whole.host_limits.of(host));
        (self.subsystem, self.hidden) = whole.seen_by(host, self.scanned);
        self.read_only = grant.is_some_and(|it| it.read_only);
        self.is_limited = grant.is_some_and(|it| it.read_only || it.namespaces.is_some());
    }
}

/// A place among `host`'s connections. `None` for discovery, where a connection keeps the one it has.
fn seat_in(
    subsystem: &Subsystem,
    host: &Nqn,
    is_authenticated: bool,
    old: &Seat,
) -> Result<Option<Seat>, Refusal> {
    let seat = (!subsystem.nqn.is_discovery()).then(|| old.for_host(host, is_authenticated));
    seat.transpose().map_err(|full| Refusal(full.to_string(), Status::CONNECT_BUSY.into()))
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

fn invalid(parameter: BadParameter, reason: impl ToString) -> Refusal {
    let (status, result) =
        (Status::CONNECT_INVALID_PARAMETERS.permanent(), parameter.value().into());
    Refusal(reason.to_string(), Answer { status, result, data: None })
}
