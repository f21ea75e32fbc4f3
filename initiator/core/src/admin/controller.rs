//! Bringing one controller up, and the admin commands that everything else uses.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use farblock_fabric::host::{MAX_DEPTH, QueueSpec};
use farblock_fabric::io::Io;
use farblock_fabric::{
    CHUNK_BYTES, ConnectOptions, ConnectionError, Endpoint, Lookup, Source, Transport,
};
use farblock_nvme::admin::{
    AdminOpcode, EventMask, FeatureId, Features, GetLogPage, Identify, QueueCounts, Subject,
};
use farblock_nvme::fabrics::{
    ADMIN_QUEUE_DEPTH, Capabilities, Configuration, ControllerStatus, FabricsType, Property,
};
use farblock_nvme::identify::{self, NvmLimits, limit_bytes};
use farblock_nvme::log::LogId;
use farblock_nvme::{Arguments, CntlId, Command, Nsid, Qid};
use futures_lite::FutureExt;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::connect::Dialer;
use super::error::{ControllerError, Result, optional};
use super::queue::AdminQueue;
use super::runtime::{AdminRuntime, until};
use crate::fencing::Lease;
use crate::session::{Association, Limits};
use crate::types::{Address, COMMAND_TIMEOUT, CONNECT_TIMEOUT, ConnectParams};

/// How many I/O queues to ask for. A target spends next to nothing on those that stay unused.
const QUEUES_WANTED: u16 = 128;

const NO_ARGUMENTS: [U32; 6] = [U32::ZERO; 6];

/// An enabled controller.
pub(crate) struct Controller<I: Io> {
    pub queue: AdminQueue<I>,
    pub endpoint: Endpoint,
    /// The source and the class that its queues ask for.
    options: ConnectOptions,
    /// The address of this end.
    pub source: Option<IpAddr>,
    cntlid: CntlId,
    capabilities: Capabilities,
    /// The Identify Controller data.
    pub id_ctrl: Box<identify::Controller>,
}

impl<I: Io> Controller<I> {
    /// Connects to the first of the address's endpoints that answers.
    pub async fn connect(
        runtime: &Rc<AdminRuntime<I>>,
        address: &Address,
        params: &ConnectParams,
    ) -> Result<Self> {
        let mut outcome = Err(ControllerError::Other("the name has no address".into()));
        for endpoint in runtime.timeout(CONNECT_TIMEOUT, resolve(runtime, address)).await? {
            outcome = Self::connect_to(runtime, endpoint, address.source(), params).await;
            let Err(ControllerError::Connection(_) | ControllerError::Timeout(_)) = outcome else {
                break;
            };
        }
        outcome
    }

    async fn connect_to(
        runtime: &Rc<AdminRuntime<I>>,
        mut endpoint: Endpoint,
        source: Option<&str>,
        params: &ConnectParams,
    ) -> Result<Self> {
        let source = source.map(|name| Source::find(name, endpoint.socket.ip())).transpose();
        let source = source.map_err(ConnectionError::from)?;
        endpoint.socket = source.map_or(endpoint.socket, |it| it.complete(endpoint.socket));
        let options = ConnectOptions { source, network: params.options.network };
        let spec = QueueSpec {
            queue_id: Qid::ADMIN.0,
            controller_id: 0,
            depth: ADMIN_QUEUE_DEPTH,
            in_capsule_bytes: 0,
            digests: params.digests(),
            options,
        };
        let (queue, connected) = Dialer { runtime, endpoint, spec, params }.connect().await?;
        let mut controller = Self {
            source: queue.source(),
            queue,
            endpoint,
            options,
            cntlid: CntlId(connected.controller_id()),
            capabilities: Capabilities::new(),
            id_ctrl: Box::default(),
        };
        runtime.timeout(CONNECT_TIMEOUT, controller.enable()).await?;
        Ok(controller)
    }

    /// Sets CC.EN, waits for CSTS.RDY, and identifies the controller.
    async fn enable(&mut self) -> Result<()> {
        self.capabilities = Capabilities::from_value(self.property(Property::CAPABILITIES).await?);
        if self.capabilities.min_page_shift() != 0 {
            return Err(ControllerError::Other("the target's pages are larger than 4 KiB".into()));
        }
        self.configure(Configuration::STANDARD.with_enable(true)).await?;
        loop {
            match ControllerStatus::from_value(self.property(Property::STATUS).await? as u32) {
                status if status.fatal() => {
                    return Err(ControllerError::Other("the controller has failed".into()));
                }
                status if status.ready() => break,
                _ => self.queue.runtime.sleep(Duration::from_millis(10)).await,
            }
        }
        *self.id_ctrl = self.identify(Subject::CONTROLLER, Nsid(0)).await?;
        Ok(())
    }

    /// Sets CC.SHN, which tells the target that the host is leaving.
    pub(super) async fn shut_down(&self) -> Result<()> {
        self.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1)).await
    }

    async fn configure(&self, configuration: Configuration) -> Result<()> {
        let property = Property::new(Property::CONFIGURATION, configuration.value().into());
        self.run(FabricsType::PROPERTY_SET.command(property), &mut []).await.map(drop)
    }

    async fn property(&self, offset: u32) -> Result<u64> {
        self.run(FabricsType::PROPERTY_GET.command(Property::new(offset, 0)), &mut []).await
    }

    /// The result of a command that succeeds in time.
    pub(super) async fn run(&self, sqe: Command, data: &mut [u8]) -> Result<u64> {
        let cqe =
            self.queue.runtime.timeout(COMMAND_TIMEOUT, self.queue.execute(sqe, data)).await?;
        match cqe.status() {
            status if status.is_success() => Ok(cqe.result.get()),
            status => Err(ControllerError::Status { opcode: AdminOpcode(sqe.opcode), status }),
        }
    }

    pub(super) async fn run_without_data(
        &self,
        opcode: AdminOpcode,
        arguments: impl Arguments,
    ) -> Result<u64> {
        self.run(Command::new(opcode.0, 0, arguments), &mut []).await
    }

    pub(super) async fn identify<T: FromBytes + IntoBytes>(
        &self,
        subject: Subject,
        nsid: Nsid,
    ) -> Result<T> {
        let mut data = T::new_zeroed();
        let sqe = Command::new(AdminOpcode::IDENTIFY.0, nsid.0, Identify::new(subject));
        self.run(sqe, data.as_mut_bytes()).await.map(|_| data)
    }

    /// Fills `into` from `offset` of a log page, which also unmasks that log's event.
    pub async fn read_log(&self, log: LogId, lsp: u8, offset: u64, into: &mut [u8]) -> Result<()> {
        let step = self.mdts_bytes();
        for (part, offset) in into.chunks_mut(step).zip((offset..).step_by(step)) {
            let mut arguments = GetLogPage::new(log, offset, part.len() as u32);
            arguments.flags.set_specific(lsp);
            self.run(Command::new(AdminOpcode::GET_LOG_PAGE.0, 0, arguments), part).await?;
        }
        Ok(())
    }

    /// Enables those of the `wanted` events that the controller has. False if it refuses.
    pub async fn enable_events(&self, wanted: EventMask) -> Result<bool> {
        let mask =
            Features::new(FeatureId::EVENT_MASK, wanted.value() & self.id_ctrl.events.value());
        Ok(optional(self.run_without_data(AdminOpcode::SET_FEATURES, mask).await)?.is_some())
    }

    /// Sends an Asynchronous Event Request, and waits for its result. `None` if that is refused.
    pub async fn next_event(&self) -> Result<Option<u32>> {
        let sqe = Command::new(AdminOpcode::EVENT_REQUEST.0, 0, NO_ARGUMENTS);
        let cqe = self.queue.execute(sqe, &mut []).await?;
        Ok(cqe.status().is_success().then_some(cqe.result.get() as u32))
    }

    /// Sends Keep Alive three times in each KATO. Ends only when the controller has stopped
    /// working.
    pub async fn keep_alive<T>(&self) -> Result<T> {
        let (runtime, kato) = (&self.queue.runtime, self.queue.params.options.keep_alive);
        let send = async {
            loop {
                runtime.sleep(kato / 3).await;
                let keep_alive = self.run_without_data(AdminOpcode::KEEP_ALIVE, NO_ARGUMENTS);
                runtime.timeout(kato, keep_alive).await?;
            }
        };
        send.or(self.queue.broken()).await
    }

    /// The MDTS in bytes, or what one buffer holds if that is less.
    pub(super) fn mdts_bytes(&self) -> usize {
        let mdts = limit_bytes(self.id_ctrl.max_transfer_shift).unwrap_or(u64::MAX);
        mdts.min(CHUNK_BYTES as u64) as usize
    }

    /// How many commands one of its I/O queues can have in flight, by MQES and MAXCMD.
    fn max_in_flight(&self) -> u16 {
        let maxcmd = Some(self.id_ctrl.max_commands.get()).filter(|&maxcmd| maxcmd > 0);
        self.capabilities.max_depth_less_one().min(maxcmd.unwrap_or(u16::MAX))
    }

    /// Whether it takes a fused Compare and Write.
    pub(super) fn can_fuse(&self) -> bool {
        self.id_ctrl.fused.get() & 1 != 0 && self.max_in_flight() >= 2
    }

    /// Agrees on the number of I/O queues, and learns what those queues need to know.
    pub(super) async fn associate(&self) -> Result<Association> {
        let (id_ctrl, params) = (&self.id_ctrl, &self.queue.params);
        let wanted =
            Features::new(FeatureId::QUEUE_COUNT, QueueCounts::pairs(QUEUES_WANTED).value());
        let granted = self.run_without_data(AdminOpcode::SET_FEATURES, wanted).await?;
        let qids = 1..=QueueCounts::from_value(granted as u32).pair_count().min(QUEUES_WANTED);
        let lease = Lease::new(self.cntlid, id_ctrl.association, self.lease_timeout().await?);

        // A fused pair takes two entries, however shallow the queue is to be.
        let min_in_flight = if self.can_fuse() { 2 } else { 1 };
        let in_flight = params.options.depth.max(min_in_flight).min(self.max_in_flight());
        let has_in_capsule_data = id_ctrl.in_capsule_offset == 0
            && (self.endpoint.transport == Transport::Tcp || id_ctrl.sgl.in_capsule());
        let spec = QueueSpec {
            queue_id: 0,
            controller_id: self.cntlid.0,
            depth: in_flight.clamp(1, MAX_DEPTH - 1) + 1,
            in_capsule_bytes: if has_in_capsule_data { id_ctrl.in_capsule_bytes() } else { 0 },
            digests: params.digests(),
            options: self.options,
        };
        Ok(Association {
            source: self.source,
            endpoint: self.endpoint,
            credentials: self.queue.credentials.clone(),
            lease,
            spec,
            limits: self.limits().await?,
            has_extensions: id_ctrl.association.is_farblock() && id_ctrl.instance != [0; 16],
            has_volatile_cache: id_ctrl.write_cache.present(),
            free_qids: Mutex::new(qids.map(Qid).collect()),
            loss: OnceLock::new(),
            reauthentications: 0.into(),
        })
    }

    /// How long the controller can go on writing after the host's last command to it.
    async fn lease_timeout(&self) -> Result<Duration> {
        let (id_ctrl, asked) = (&self.id_ctrl, self.queue.params.options.keep_alive);
        // The target may have rounded the KATO up to a multiple of its KAS.
        let timer = Features::new(FeatureId::KEEP_ALIVE_TIMER, 0);
        let kato = match optional(self.run_without_data(AdminOpcode::GET_FEATURES, timer).await)? {
            Some(ms) => asked.max(Duration::from_millis((ms as u32).into())),
            None => asked + Duration::from_millis(u64::from(id_ctrl.keep_alive_step.get()) * 100),
        };
        let periods = if id_ctrl.attributes.traffic_keeps_alive() { 3 } else { 2 };
        Ok(kato * periods + Duration::from_millis(id_ctrl.quiesce_ms.get().into()))
    }

    async fn limits(&self) -> Result<Limits> {
        let nvm = optional(self.identify(Subject::COMMAND_SET_CONTROLLER, Nsid(0)).await)?;
        let nvm: NvmLimits = nvm.unwrap_or_default();
        let mdts_bytes = self.mdts_bytes() as u64;
        let discard_blocks = Some(nvm.max_range_blocks.get()).filter(|&blocks| blocks > 0);
        Ok(Limits {
            mdts_bytes,
            write_zeroes_bytes: limit_bytes(nvm.write_zeroes_shift).unwrap_or(mdts_bytes),
            verify_bytes: limit_bytes(nvm.verify_shift).unwrap_or(mdts_bytes),
            discard_blocks: discard_blocks.unwrap_or(u32::MAX),
        })
    }
}

/// Looks the name up on another thread, so that a slow name server delays no keep-alive.
async fn resolve<I: Io>(runtime: &AdminRuntime<I>, address: &Address) -> Result<Vec<Endpoint>> {
    let waker = runtime.waker();
    let lookup = Lookup::start(address, move || waker.wake());
    until(|| lookup.take()).await.map_err(|error| ControllerError::Other(error.to_string()))
}
