//! A plain NVMe/TCP target with one namespace, whose every answer a test can change.
//!
//! It has no Fence command. A controller ends with its admin queue, or when its keep-alive runs out.

mod auth;
mod pdu;

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use farblock::{Address, Transport};
use farblock_nvme::admin::{AdminOpcode, FeatureId, Features, GetLogPage, Identify};
use farblock_nvme::admin::{QueueCounts, Subject};
use farblock_nvme::auth::Names;
use farblock_nvme::discovery::{Entry, EntryKind, Header, TransportType};
use farblock_nvme::fabrics::{
    BadParameter, Capabilities, Connect, ConnectData, Connected, FabricsType, Property,
};
use farblock_nvme::identify::{self, Identifiers};
use farblock_nvme::log::{AnaGroup, AnaHeader, AnaState, LogId};
use farblock_nvme::nvm::{BlockRange, IoOpcode};
use farblock_nvme::tcp::{CommandPdu, Digests, Initialize, PduKind, Transfer};
use farblock_nvme::{Command, Direction, Nqn, Status, Text};
use zerocopy::{FromBytes, IntoBytes};

pub use self::auth::Guard;
use self::auth::Standing;
pub use self::pdu::Pdu;
use crate::target::{Drive, NQN};

/// The most data that it takes in a capsule. It asks for more with an R2T.
const IN_CAPSULE_BYTES: usize = 4096;

/// What an answer is for.
#[derive(Clone, Copy, Debug)]
pub struct Asked {
    pub controller: u16,
    pub queue: u16,
    /// All zeroes for the first PDU of a connection.
    pub command: Command,
}

impl Asked {
    pub fn id(&self) -> u16 {
        self.command.id.get()
    }

    pub fn is_io(&self, opcode: IoOpcode) -> bool {
        self.queue != 0 && self.command.opcode == opcode.0
    }

    pub fn is_admin(&self, opcode: AdminOpcode) -> bool {
        self.queue == 0 && self.command.opcode == opcode.0
    }

    pub fn identifies(&self, subject: Subject) -> bool {
        self.is_admin(AdminOpcode::IDENTIFY)
            && self.command.arguments::<Identify>().subject == subject
    }

    pub fn connects_io_queue(&self) -> bool {
        self.queue != 0 && self.command.fabrics_type() == Some(FabricsType::CONNECT)
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub queues: u16,
    pub transfer_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { queues: 8, transfer_bytes: 128 << 10 }
    }
}

type Script = Box<dyn FnMut(&Asked, &mut Vec<Pdu>) + Send>;

pub struct Fake {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

struct State {
    drive: Drive,
    limits: Limits,
    script: Script,
    /// The keep-alive timeout of each controller, and when it runs out.
    controllers: BTreeMap<u16, (Duration, Instant)>,
    last_controller: u16,
    refusal: Option<(Status, u32)>,
    /// Each command, and a cell that is set once its answer has been written.
    journal: Vec<(Asked, Arc<OnceLock<()>>)>,
    guard: Option<Guard>,
    /// The discovery log. It tells nobody of a change.
    listing: (Header, Vec<Entry>),
}

impl Fake {
    pub fn serving(drive: &Drive) -> Self {
        Self::limited(drive, Limits::default())
    }

    pub fn limited(drive: &Drive, limits: Limits) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State {
            drive: drive.clone(),
            limits,
            script: Box::new(|_, _| ()),
            controllers: BTreeMap::new(),
            last_controller: 0,
            refusal: None,
            journal: Vec::new(),
            guard: None,
            listing: Default::default(),
        };
        let fake =
            Self { port: listener.local_addr().unwrap().port(), state: Arc::new(state.into()) };
        let shared = fake.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || Connection::new(stream).serve(&shared));
            }
        });
        fake
    }

    pub fn address(&self) -> String {
        format!("tcp://127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("{}/{NQN}/1", self.address())
    }

    /// From now on `script` gets each correct answer, and what it leaves is sent.
    pub fn script(&self, script: impl FnMut(&Asked, &mut Vec<Pdu>) + Send + 'static) {
        self.state.lock().unwrap().script = Box::new(script);
    }

    /// From now on it demands authentication, also of the queues that are connected.
    pub fn guard(&self, guard: Guard) {
        let current = &mut self.state.lock().unwrap().guard;
        let epoch = current.as_ref().map_or(0, |it| it.epoch + 1);
        *current = Some(Guard { epoch, ..guard });
    }

    /// From now on its discovery log refers to these addresses, and lists `nqn` at its own.
    pub fn list(&self, referrals: &[String], nqn: Option<&str>) {
        self.list_at(referrals, nqn.map(|nqn| (nqn, self.address())));
    }

    /// From now on it serves discovery alone, and lists `nqn` at another address.
    pub fn front(&self, referrals: &[String], nqn: &str, address: String) {
        self.state.lock().unwrap().refusal = Some((Status::CONNECT_INVALID_HOST, 0));
        self.list_at(referrals, Some((nqn, address)));
    }

    /// The same, but it answers a Connect as a target does that has no such subsystem.
    pub fn front_without_subsystems(&self, referrals: &[String], nqn: &str, address: String) {
        let refusal = (Status::CONNECT_INVALID_PARAMETERS, BadParameter::SUBSYSTEM.value());
        self.state.lock().unwrap().refusal = Some(refusal);
        self.list_at(referrals, Some((nqn, address)));
    }

    fn list_at(&self, referrals: &[String], storage: Option<(&str, String)>) {
        let entry = |address: &String, kind, nqn: Nqn| {
            let (address, mut entry) = (address.parse::<Address>().unwrap(), Entry::default());
            entry.transport = match address.transport() {
                Transport::Rdma => TransportType::RDMA,
                Transport::Tcp => TransportType::TCP,
            };
            (entry.kind, entry.subsystem) = (kind, nqn.to_wire());
            entry.address = Text::spaced(address.host());
            entry.service = Text::spaced(&address.port().to_string());
            entry
        };
        let own = storage.map(|(nqn, at)| entry(&at, EntryKind::STORAGE, nqn.parse().unwrap()));
        let referrals = referrals.iter().map(|it| entry(it, EntryKind::REFERRAL, Nqn::discovery()));
        let (header, entries) = &mut self.state.lock().unwrap().listing;
        *entries = referrals.chain(own).collect();
        header.generation += 1;
        header.entries = (entries.len() as u64).into();
    }

    /// Everything of this kind that it has answered, or was kept from answering.
    pub fn seen(&self, is_wanted: impl Fn(&Asked) -> bool) -> Vec<Asked> {
        let journal = self.state.lock().unwrap().journal.clone();
        let wanted = journal.into_iter().filter(|(asked, _)| is_wanted(asked));
        wanted.inspect(|(_, written)| _ = written.wait()).map(|(asked, _)| asked).collect()
    }
}

struct Connection {
    stream: TcpStream,
    digests: Digests,
    controller: u16,
    queue: u16,
    /// The commands whose data has been asked for, and what has come of it.
    gathering: BTreeMap<u16, (Command, Vec<u8>)>,
    /// From its Connect on.
    standing: Option<Standing>,
}

impl Connection {
    fn new(stream: TcpStream) -> Self {
        _ = stream.set_nodelay(true);
        Self {
            stream,
            digests: Digests::new(),
            controller: 0,
            queue: 0,
            gathering: BTreeMap::new(),
            standing: None,
        }
    }

    fn serve(mut self, shared: &Mutex<State>) {
        while self.exchange(shared).is_some() {}
        if self.queue == 0 {
            shared.lock().unwrap().controllers.remove(&self.controller);
        }
    }

    /// Answers one PDU. `None` ends the connection.
    fn exchange(&mut self, shared: &Mutex<State>) -> Option<()> {
        let pdu = Pdu::receive(&self.stream, self.digests)?;
        let mut state = shared.lock().unwrap();
        let (command, mut answer) = self.answer(pdu, &mut state)?;
        let asked = Asked { controller: self.controller, queue: self.queue, command };
        (state.script)(&asked, &mut answer);
        // The host may act on the answer, and a test look for the command, before the write returns.
        let written = Arc::new(OnceLock::new());
        state.journal.push((asked, written.clone()));
        drop(state);
        let cut = answer.iter().position(|pdu| pdu.cut_after.is_some());
        answer.truncate(cut.map_or(usize::MAX, |cut| cut + 1));
        let bytes = Vec::from_iter(answer.iter().flat_map(|pdu| pdu.encode(self.digests)));
        let sent = self.stream.write_all(&bytes);
        _ = written.set(());
        sent.ok().filter(|()| cut.is_none())
    }

    fn answer(&mut self, pdu: Pdu, state: &mut State) -> Option<(Command, Vec<Pdu>)> {
        let (command, data) = match pdu.kind {
            PduKind::INITIALIZE_REQUEST => {
                let mut terms: Initialize = pdu.header();
                (self.digests, terms.limit) = (terms.digests, (64 << 10).into());
                let answer = Pdu::new(PduKind::INITIALIZE_RESPONSE, terms, vec![]);
                return Some((Command::default(), vec![answer]));
            }
            PduKind::COMMAND => (pdu.header::<CommandPdu>().command, pdu.data),
            _ => {
                let id = pdu.header::<Transfer>().command_id.get();
                let (command, earlier) = self.gathering.remove(&id)?;
                (command, [earlier, pdu.data].concat())
            }
        };
        let (id, length) = (command.id.get(), command.sgl.length() as usize);
        if command.direction() == Direction::ToTarget && data.len() < length {
            let ready = data.is_empty().then(|| Pdu::ready(id, 0, length));
            self.gathering.insert(id, (command, data));
            return Some((command, ready.into_iter().collect()));
        }
        if command.fabrics_type() == Some(FabricsType::CONNECT) {
            let subsystem = &ConnectData::ref_from_bytes(&data).unwrap().subsystem;
            if let Some((status, result)) = state.refusal
                && !Nqn::from_wire(subsystem).unwrap().is_discovery()
            {
                return Some((command, vec![Pdu::response(id, status, result.into())]));
            }
            self.connect(command.arguments(), &data, state)?;
        }
        state.controllers.retain(|_, (_, expiry)| Instant::now() < *expiry);
        state.controllers.get(&self.controller)?;
        let guard = state.guard.as_ref().filter(|it| self.queue == 0 || it.guards_io_queues);
        let intercepted =
            guard.and_then(|it| self.standing.as_mut()?.intercept(it, &command, &data));
        let outcome = match command.fabrics_type() {
            _ if intercepted.is_some() => intercepted?.map(|data| (0, data)),
            Some(kind) => Ok((self.fabrics(kind, &command, guard.is_some()), vec![])),
            None if length > state.limits.transfer_bytes => Err(Status::INVALID_FIELD),
            None if self.queue != 0 => state.io(&command, &data).map(|data| (0, data)),
            None if command.opcode == AdminOpcode::EVENT_REQUEST.0 => {
                return Some((command, vec![]));
            }
            None => state.admin(self.controller, &command),
        };
        let answer = match outcome {
            Err(status) => vec![Pdu::response(id, status.permanent(), 0)],
            Ok((result, mut data)) => {
                // Like SPDK, it does not pad an authentication message.
                if command.fabrics_type() != Some(FabricsType::AUTH_RECEIVE) {
                    data.resize(length, 0);
                }
                let has_data = command.direction() == Direction::ToHost && length > 0;
                let data = has_data.then(|| Pdu::data(id, 0, data));
                data.into_iter().chain([Pdu::response(id, Status::SUCCESS, result)]).collect()
            }
        };
        Some((command, answer))
    }

    fn connect(&mut self, connect: Connect, data: &[u8], state: &mut State) -> Option<()> {
        self.queue = connect.queue_id.get();
        let data = ConnectData::ref_from_bytes(data).unwrap();
        let [host, subsystem] = [&data.host, &data.subsystem].map(|it| Nqn::from_wire(it).unwrap());
        self.standing = Some(Standing::new(Names { host, subsystem }));
        self.controller = data.controller_id.get();
        if self.queue == 0 {
            // A discovery controller asks for none.
            let ms = Some(connect.keep_alive_ms.get()).filter(|&ms| ms > 0).unwrap_or(120_000);
            let timeout = Duration::from_millis(ms.into());
            state.last_controller += 1;
            self.controller = state.last_controller;
            state.controllers.insert(self.controller, (timeout, Instant::now() + timeout));
        }
        (self.queue <= state.limits.queues).then_some(())
    }

    fn fabrics(&self, kind: FabricsType, command: &Command, is_guarded: bool) -> u64 {
        match (kind, command.arguments::<Property>().offset.get()) {
            (FabricsType::CONNECT, _) => Connected::new()
                .with_controller_id(self.controller)
                .with_authenticate(is_guarded)
                .value()
                .into(),
            (_, Property::CAPABILITIES) => Capabilities::new().with_max_depth_less_one(63).value(),
            (_, offset) => (offset == Property::STATUS).into(),
        }
    }
}

impl State {
    fn io(&self, command: &Command, data: &[u8]) -> Result<Vec<u8>, Status> {
        let (range, block) = (command.arguments::<BlockRange>(), self.drive.block_bytes as usize);
        let (offset, length) = (range.start.get() as usize * block, command.sgl.length() as usize);
        let mut read = vec![0; length];
        match IoOpcode(command.opcode) {
            IoOpcode::FLUSH => {}
            _ if length != range.blocks() as usize * block => return Err(Status::INVALID_FIELD),
            _ if offset + length > self.drive.memory.size() => {
                return Err(Status::LBA_OUT_OF_RANGE);
            }
            IoOpcode::READ => self.drive.memory.read(offset as _, &mut read),
            IoOpcode::WRITE => self.drive.memory.write(offset as _, data),
            _ => return Err(Status::INVALID_OPCODE),
        }
        Ok(read)
    }

    fn admin(&mut self, controller: u16, command: &Command) -> Result<(u64, Vec<u8>), Status> {
        let (timeout, expiry) = self.controllers.get_mut(&controller).unwrap();
        let result = match (AdminOpcode(command.opcode), command.arguments::<Features>().feature) {
            (AdminOpcode::KEEP_ALIVE, _) => {
                *expiry = Instant::now() + *timeout;
                0
            }
            (AdminOpcode::GET_FEATURES, FeatureId::KEEP_ALIVE_TIMER) => timeout.as_millis() as u32,
            (AdminOpcode::SET_FEATURES, _) => QueueCounts::pairs(self.limits.queues).value(),
            (AdminOpcode::IDENTIFY, _) => return Ok((0, self.identify(command.arguments()))),
            (AdminOpcode::GET_LOG_PAGE, _) => return Ok((0, self.log(command.arguments()))),
            _ => return Err(Status::INVALID_OPCODE),
        };
        Ok((result.into(), vec![]))
    }

    fn identify(&self, Identify { subject, .. }: Identify) -> Vec<u8> {
        match subject {
            Subject::CONTROLLER => {
                let mut it = identify::Controller::default();
                (it.version, it.ana_groups) = (0x1_0400.into(), 1.into());
                it.max_transfer_shift = identify::limit_shift(self.limits.transfer_bytes);
                it.sharing.set_ana(true);
                it.set_in_capsule_bytes(IN_CAPSULE_BYTES);
                it.as_bytes().into()
            }
            Subject::NAMESPACE => {
                let mut it = identify::Namespace::default();
                let blocks = self.drive.memory.size() as u64 / u64::from(self.drive.block_bytes);
                (it.blocks, it.capacity, it.ana_group) = (blocks.into(), blocks.into(), 1.into());
                it.formats[0].block_shift = self.drive.block_bytes.ilog2() as u8;
                it.as_bytes().into()
            }
            Subject::ACTIVE_NAMESPACES => vec![1],
            Subject::IDENTIFIERS => {
                Identifiers { uuid: self.drive.uuid.into_bytes(), ..Default::default() }.encode()
            }
            _ => vec![],
        }
    }

    /// All logs but ANA's and discovery's are zeroes.
    fn log(&self, GetLogPage { log, offset, .. }: GetLogPage) -> Vec<u8> {
        let (mut header, mut group) = (AnaHeader::default(), AnaGroup::default());
        (header.groups, group.id, group.state) = (1.into(), 1.into(), AnaState::OPTIMIZED.0);
        let whole = match log {
            LogId::ANA => [header.as_bytes(), group.as_bytes()].concat(),
            LogId::DISCOVERY => [self.listing.0.as_bytes(), self.listing.1.as_bytes()].concat(),
            _ => vec![],
        };
        whole.get(offset.get() as usize..).unwrap_or_default().into()
    }
}
