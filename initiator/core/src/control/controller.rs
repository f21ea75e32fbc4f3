//! Bringing one controller up, and the admin commands that everything else uses.

use std::rc::Rc;
use std::sync::OnceLock;
use std::time::Duration;

use farblock_fabric::host::{MAX_DEPTH, QueueSpec};
use farblock_fabric::io::Io;
use farblock_fabric::{CHUNK_BYTES, ConnectionError, Endpoint, Lookup, Timestamp, Transport};
use farblock_nvme::admin::{
    AdminOpcode, FeatureId, Features, GetLogPage, Identify, QueueCounts, Subject,
};
use farblock_nvme::fabrics::{
    ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, BadParameter, Capabilities, Configuration, Connected,
    ControllerStatus, FabricsType, Property,
};
use farblock_nvme::identify::{self, NvmLimits, limit_bytes};
use farblock_nvme::log::LogId;
use farblock_nvme::{Arguments, Command, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::authenticate::Standing;
use super::hub::{AdminQueue, Fault, Hub, until};
use crate::auth;
use crate::lease::Lease;
use crate::session::{Association, COMMAND_TIMEOUT, CONNECT_TIMEOUT, ConnectParams, Limits};
use crate::{Address, Error};

/// How many I/O queues to ask for. A target spends next to nothing on those that stay unused.
const QUEUES_WANTED: u16 = 128;

/// Why a controller cannot be used, or used any longer.
#[derive(Debug, thiserror::Error)]
pub(super) enum Trouble {
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error("the target failed an admin command: {0}")]
    Status(Status),
    #[error("{0}")]
    Other(String),
    #[error("the target has no such subsystem")]
    UnknownSubsystem,
    #[error("the target does not allow this host")]
    HostNotAllowed,
}

impl Trouble {
    pub(super) fn misbehaved(what: &'static str) -> Self {
        Fault::from(ConnectionError::Protocol(what)).into()
    }

    /// Since when the controller has not worked.
    pub(super) fn since(&self, now: Timestamp) -> Timestamp {
        if let Self::Fault(Fault::Silence(since)) = self { *since } else { now }
    }

    pub(super) fn into_error(self, address: &Address, terms: &ConnectParams) -> Error {
        let (address, nqn) = (address.clone(), terms.nqn.clone());
        match self {
            Self::UnknownSubsystem => Error::UnknownSubsystem { address, nqn },
            Self::HostNotAllowed => {
                Error::HostNotAllowed { address, nqn, host: terms.host.nqn().clone() }
            }
            Self::Fault(Fault::Refused(refusal)) => {
                let (host, reason) = (terms.host.nqn().clone(), refusal.to_string());
                Error::Authentication { address, nqn, host, reason }
            }
            Self::Status(status) => Error::Status(status),
            other => Error::Unreachable { address, reason: other.to_string() },
        }
    }
}

/// An enabled controller.
pub(super) struct Controller<I: Io> {
    pub queue: AdminQueue<I>,
    pub endpoint: Endpoint,
    id: u16,
    capabilities: Capabilities,
    pub identity: Box<identify::Controller>,
    pub terms: ConnectParams,
    pub standing: Standing,
}

impl<I: Io> Controller<I> {
    /// Connects to the first of the address's endpoints that answers.
    pub(super) async fn connect(
        hub: &Rc<Hub<I>>,
        address: &Address,
        terms: &ConnectParams,
    ) -> Result<Self, Trouble> {
        let mut outcome = Err(Trouble::Other("the name has no address".into()));
        for endpoint in hub.within(CONNECT_TIMEOUT, resolve(hub, address)).await? {
            outcome = Self::connect_to(hub, endpoint, terms).await;
            if !matches!(outcome, Err(Trouble::Fault(Fault::Connection(_) | Fault::Silence(_)))) {
                break;
            }
        }
        outcome
    }

    async fn connect_to(
        hub: &Rc<Hub<I>>,
        endpoint: Endpoint,
        terms: &ConnectParams,
    ) -> Result<Self, Trouble> {
        let spec = QueueSpec {
            queue_id: 0,
            controller_id: 0,
            depth: ADMIN_QUEUE_DEPTH,
            in_capsule_bytes: 0,
            digests: terms.digests(),
        };
        let queue = AdminQueue::open(hub, endpoint, spec)?;
        let (command, mut data) = terms.connect(&spec, ANY_CONTROLLER);
        let answer =
            hub.within(CONNECT_TIMEOUT, queue.exchange(command, data.as_mut_bytes())).await?;
        let (status, result) = (answer.status(), answer.result.get() as u32);
        let connected = match status.kind() {
            Status::SUCCESS => Connected::from_value(result),
            Status::CONNECT_INVALID_HOST => return Err(Trouble::HostNotAllowed),
            Status::CONNECT_INVALID_PARAMETERS if result == BadParameter::SUBSYSTEM.value() => {
                return Err(Trouble::UnknownSubsystem);
            }
            Status::CONNECT_BUSY => {
                return Err(Trouble::Other(format!(
                    "the target refused the connection: {status}. It may be at a limit, so see its log"
                )));
            }
            _ => {
                return Err(Trouble::Other(format!("the target refused the connection: {status}")));
            }
        };
        let mut controller = Self {
            queue,
            endpoint,
            id: connected.controller_id(),
            capabilities: Capabilities::new(),
            identity: Box::default(),
            terms: terms.clone(),
            standing: Standing::default(),
        };
        if auth::is_due(terms, 0, connected).map_err(Fault::from)? {
            controller.authenticate(None).await?;
        }
        hub.within(CONNECT_TIMEOUT, controller.bring_up()).await?;
        Ok(controller)
    }

    async fn bring_up(&mut self) -> Result<(), Trouble> {
        self.capabilities = Capabilities::from_value(self.property(Property::CAPABILITIES).await?);
        self.enable().await?;
        *self.identity = self.identify(Subject::CONTROLLER, 0).await?;
        Ok(())
    }

    async fn enable(&self) -> Result<(), Trouble> {
        if self.capabilities.min_page_shift() != 0 {
            return Err(Trouble::Other("the target's pages are larger than 4 KiB".into()));
        }
        self.configure(Configuration::STANDARD.with_enable(true)).await?;
        loop {
            match ControllerStatus::from_value(self.property(Property::STATUS).await? as u32) {
                status if status.fatal() => {
                    return Err(Trouble::Other("the controller has failed".into()));
                }
                status if status.ready() => return Ok(()),
                _ => self.queue.hub.sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Tells the target that the host is leaving.
    pub(super) async fn shut_down(&self) -> Result<(), Trouble> {
        self.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1)).await
    }

    async fn configure(&self, configuration: Configuration) -> Result<(), Trouble> {
        let property = Property::new(Property::CONFIGURATION, configuration.value().into());
        self.run(FabricsType::PROPERTY_SET.command(property), &mut []).await.map(drop)
    }

    async fn property(&self, offset: u32) -> Result<u64, Trouble> {
        self.run(FabricsType::PROPERTY_GET.command(Property::new(offset, 0)), &mut []).await
    }

    /// The result of a command that succeeds in time.
    pub(super) async fn run(&self, command: Command, data: &mut [u8]) -> Result<u64, Trouble> {
        let answer = self.queue.hub.within(COMMAND_TIMEOUT, self.exchange(command, data)).await?;
        answer
            .status()
            .is_success()
            .then_some(answer.result.get())
            .ok_or(Trouble::Status(answer.status()))
    }

    /// The same, for a command that has no data.
    pub(super) async fn ask(
        &self,
        opcode: AdminOpcode,
        arguments: impl Arguments,
    ) -> Result<u64, Trouble> {
        self.run(Command::new(opcode.0, 0, arguments), &mut []).await
    }

    pub(super) async fn identify<T: FromBytes + IntoBytes>(
        &self,
        subject: Subject,
        nsid: u32,
    ) -> Result<T, Trouble> {
        let mut answer = T::new_zeroed();
        let command = Command::new(AdminOpcode::IDENTIFY.0, nsid, Identify::new(subject));
        self.run(command, answer.as_mut_bytes()).await.map(|_| answer)
    }

    /// Fills `into` from `offset` of a log, which also unmasks that log's event.
    pub(super) async fn read_log(
        &self,
        log: LogId,
        specific: u8,
        offset: u64,
        into: &mut [u8],
    ) -> Result<(), Trouble> {
        let step = self.max_transfer_bytes();
        for (part, offset) in into.chunks_mut(step).zip((offset..).step_by(step)) {
            let mut arguments = GetLogPage::new(log, offset, part.len() as u32);
            arguments.flags.set_specific(specific);
            self.run(Command::new(AdminOpcode::GET_LOG_PAGE.0, 0, arguments), part).await?;
        }
        Ok(())
    }

    pub(super) fn max_transfer_bytes(&self) -> usize {
        limit_bytes(self.identity.max_transfer_shift).unwrap_or(u64::MAX).min(CHUNK_BYTES as u64)
            as usize
    }

    /// How many commands one of its I/O queues can have in flight.
    fn max_in_flight(&self) -> u16 {
        let most = Some(self.identity.max_commands.get()).filter(|&most| most > 0);
        self.capabilities.max_depth_less_one().min(most.unwrap_or(u16::MAX))
    }

    /// Whether it takes a Compare and a Write as one.
    pub(super) fn can_fuse(&self) -> bool {
        self.identity.fused.get() & 1 != 0 && self.max_in_flight() >= 2
    }

    /// Agrees on I/O queues, and learns what the queues need to know.
    pub(super) async fn associate(&self, terms: &ConnectParams) -> Result<Association, Trouble> {
        let identity = &self.identity;
        let wanted =
            Features::new(FeatureId::QUEUE_COUNT, QueueCounts::pairs(QUEUES_WANTED).value());
        let granted =
            QueueCounts::from_value(self.ask(AdminOpcode::SET_FEATURES, wanted).await? as u32);
        let queue_ids = 1..=granted.pair_count().min(QUEUES_WANTED);

        // A target may have rounded the timer up.
        let timer = optional(
            self.ask(AdminOpcode::GET_FEATURES, Features::new(FeatureId::KEEP_ALIVE_TIMER, 0))
                .await,
        )?;
        let step = Duration::from_millis(u64::from(identity.keep_alive_step.get()) * 100);
        let keep_alive = match timer {
            Some(ms) => terms.options.keep_alive.max(Duration::from_millis((ms as u32).into())),
            None => terms.options.keep_alive + step,
        };
        let periods = if identity.attributes.traffic_keeps_alive() { 3 } else { 2 };
        let bound = keep_alive * periods + Duration::from_millis(identity.quiesce_ms.get().into());

        let extra: NvmLimits =
            optional(self.identify(Subject::COMMAND_SET_CONTROLLER, 0).await)?.unwrap_or_default();
        let transfer = self.max_transfer_bytes() as u64;
        let limits = Limits {
            transfer,
            write_zeroes: limit_bytes(extra.write_zeroes_shift).unwrap_or(transfer),
            verify: limit_bytes(extra.verify_shift).unwrap_or(transfer),
            discard_blocks: Some(extra.max_range_blocks.get())
                .filter(|&blocks| blocks > 0)
                .unwrap_or(u32::MAX),
        };

        // A fused pair takes two entries, however shallow the queue is to be.
        let least = if self.can_fuse() { 2 } else { 1 };
        let in_flight = terms.options.depth.max(least).min(self.max_in_flight());
        let in_capsule = identity.in_capsule_offset == 0
            && (self.endpoint.transport == Transport::Tcp || identity.sgl.in_capsule());
        let spec = QueueSpec {
            queue_id: 0,
            controller_id: self.id,
            depth: in_flight.clamp(1, MAX_DEPTH - 1) + 1,
            in_capsule_bytes: if in_capsule { identity.in_capsule_bytes() } else { 0 },
            digests: terms.digests(),
        };
        Ok(Association {
            endpoint: self.endpoint,
            lease: Lease::new(self.id.into(), identity.association, bound),
            spec,
            limits,
            is_farblock: identity.association.is_farblock() && identity.instance != [0; 16],
            has_cache: identity.write_cache.present(),
            free_queue_ids: std::sync::Mutex::new(queue_ids.collect()),
            loss: OnceLock::new(),
            renewals: 0.into(),
        })
    }
}

/// For a command that a target is free to refuse.
pub(super) fn optional<T>(outcome: Result<T, Trouble>) -> Result<Option<T>, Trouble> {
    match outcome {
        Err(Trouble::Status(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// A slow name server delays no keep-alive.
async fn resolve<I: Io>(hub: &Hub<I>, address: &Address) -> Result<Vec<Endpoint>, Trouble> {
    let waker = hub.waker();
    let lookup = Lookup::start(address, move || waker.wake());
    until(|| lookup.take()).await.map_err(|error| Trouble::Other(error.to_string()))
}
