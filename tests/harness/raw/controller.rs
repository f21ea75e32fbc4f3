//! Connecting, enabling, and the admin commands that tests often need.

use farblock_nvme::admin::{AdminOpcode, GetLogPage, Identify, Subject};
use farblock_nvme::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, Configuration, Connect};
use farblock_nvme::fabrics::{ConnectData, ControllerStatus, FabricsType, Property};
use farblock_nvme::log::LogId;
use farblock_nvme::tcp::Digests;
use farblock_nvme::{ALL_NAMESPACES, Arguments, Command, identify};
use zerocopy::{FromBytes, IntoBytes};

use super::{Connection, Data, Queue, Reply};
use crate::{HOST, NQN, wait_until};

/// The parameters of a connection. Start from [`Host::new`], and change what the test needs.
#[derive(Clone)]
pub struct Host {
    /// The target, as `tcp://IP:PORT`.
    pub address: String,
    /// The subsystem.
    pub subsystem: String,
    /// The host's name.
    pub name: String,
    /// The digests to use.
    pub digests: Digests,
    /// KATO.
    pub keep_alive_ms: u32,
}

impl Host {
    /// [`HOST`] for [`NQN`], with no digests, and a keep-alive timeout that no test reaches.
    pub fn new(address: &str) -> Self {
        Self {
            address: address.to_owned(),
            subsystem: NQN.to_owned(),
            name: HOST.to_owned(),
            digests: Digests::new(),
            keep_alive_ms: 600_000,
        }
    }

    /// Like [`Self::new`], with an NQN that ends in `name`.
    pub fn named(address: &str, name: impl std::fmt::Display) -> Self {
        Self { name: format!("nqn.2026-12.org.example:{name}"), ..Self::new(address) }
    }

    /// Its host ID, which goes with its name.
    pub fn id(&self) -> [u8; 16] {
        u128::from(crc32c::crc32c(self.name.as_bytes())).to_le_bytes()
    }

    /// Opens a connection and sends Connect, whatever comes of it.
    #[track_caller]
    pub fn try_connect(&self, controller_id: u16, queue_id: u16, depth: u16) -> (Queue, Reply) {
        let mut queue = Queue::new(Connection::open(&self.address, self.digests));
        let mut connect = Connect::default();
        connect.queue_id = queue_id.into();
        connect.depth_less_one = (depth - 1).into();
        connect.keep_alive_ms = if queue_id == 0 { self.keep_alive_ms } else { 0 }.into();
        let subsystem = self.subsystem.parse().unwrap();
        let mut data = ConnectData::new(&subsystem, self.id(), &subsystem, controller_id);
        data.host = farblock_nvme::Text::terminated(&self.name);
        let command = FabricsType::CONNECT.command(connect);
        let reply = queue.execute(command, Data::InCapsule(data.as_bytes()));
        (queue, reply)
    }

    /// Makes a controller, and leaves it disabled.
    #[track_caller]
    pub fn connect_disabled(&self) -> Controller {
        let (admin, reply) = self.try_connect(ANY_CONTROLLER, 0, ADMIN_QUEUE_DEPTH);
        Controller { id: reply.result() as u16, admin, host: self.clone() }
    }

    /// Makes a controller, and enables it.
    #[track_caller]
    pub fn connect(&self) -> Controller {
        let mut controller = self.connect_disabled();
        controller.configure(Configuration::STANDARD.with_enable(true));
        wait_until("the controller to be ready", || controller.status().ready());
        controller
    }
}

/// A controller, which lasts as long as this does.
pub struct Controller {
    /// Its ID.
    pub id: u16,
    /// Its admin queue.
    pub admin: Queue,
    host: Host,
}

impl Controller {
    /// Connects an I/O queue.
    #[track_caller]
    pub fn queue(&self, queue_id: u16, depth: u16) -> Queue {
        let (queue, reply) = self.host.try_connect(self.id, queue_id, depth);
        reply.result();
        queue
    }

    /// Runs an admin command that has no data and no namespace.
    #[track_caller]
    pub fn execute(&mut self, opcode: AdminOpcode, arguments: impl Arguments) -> Reply {
        self.admin.execute(Command::new(opcode.0, 0, arguments), Data::None)
    }

    /// Reads a property.
    #[track_caller]
    pub fn property(&mut self, offset: u32) -> u64 {
        let command = FabricsType::PROPERTY_GET.command(Property::new(offset, 0));
        self.admin.execute(command, Data::None).result()
    }

    /// Reads CSTS.
    #[track_caller]
    pub fn status(&mut self) -> ControllerStatus {
        ControllerStatus::from_value(self.property(Property::STATUS) as u32)
    }

    /// Writes CC.
    #[track_caller]
    pub fn configure(&mut self, configuration: Configuration) {
        let property = Property::new(Property::CONFIGURATION, configuration.value().into());
        self.admin.execute(FabricsType::PROPERTY_SET.command(property), Data::None).result();
    }

    /// Identifies the controller.
    #[track_caller]
    pub fn identify(&mut self) -> identify::Controller {
        let command = Command::new(AdminOpcode::IDENTIFY.0, 0, Identify::new(Subject::CONTROLLER));
        let data = self.admin.execute(command, Data::Expect(identify::BYTES)).into_data();
        identify::Controller::read_from_bytes(&data).unwrap()
    }

    /// Reads part of a log.
    #[track_caller]
    pub fn log(&mut self, log: LogId, offset: usize, length: usize) -> Reply {
        let arguments = GetLogPage::new(log, offset as u64, length as u32);
        let nsid = if log == LogId::DISCOVERY { 0 } else { ALL_NAMESPACES };
        let command = Command::new(AdminOpcode::GET_LOG_PAGE.0, nsid, arguments);
        self.admin.execute(command, Data::Expect(length))
    }
}
