//! A thousand idle connections that have each been busy once, and the memory that they cost.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_fabric::host::{Connection, HostEvent, QueueSpec};
use farblock_fabric::io::{ConnId, Event, Io};
use farblock_fabric::{Address, Endpoint, PoolSize, Purpose, Reactor, ReadBuffer, Role, Timestamp};
use farblock_nvme::Command;
use farblock_nvme::fabrics::{
    ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, Configuration, Connect, ConnectData, FabricsType, Property,
};
use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use procfs::process::Process;
use procfs::{Current, Meminfo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use zerocopy::IntoBytes;

use crate::Setup;
use crate::targets::{HOST, NQN};

const HOSTS: usize = 200;
const IO_QUEUES: u16 = 4;
const DEPTH: u16 = 128;

pub struct Crowd {
    connections: Vec<Connection>,
    io: Reactor,
    read_buffer: ReadBuffer,
    /// The growth in KiB of the target's process, and of the kernel for both ends.
    growth_kib: [u64; 2],
}

/// In KiB: the target's resident memory, and the kernel's unreclaimable memory.
fn memory(target: u32) -> Result<[u64; 2]> {
    let (process, kernel) = (Process::new(target as i32)?.status()?, Meminfo::current()?);
    Ok([process.vmrss.unwrap_or(0), (kernel.s_unreclaim.unwrap_or(0) + kernel.vmalloc_used) >> 10])
}

impl Crowd {
    /// Connects to the target that has this port and process ID.
    pub fn gather(setup: &Setup, port: u16, target: u32) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let address: Address = setup.address(port).parse()?;
        let size = PoolSize { transfer_bytes: 1 << 20, capsule_bytes: 0 };
        let (io, before) = (Reactor::new(Role::Host, size, size)?, memory(target)?);
        let mut crowd = Self {
            connections: Vec::new(),
            io,
            read_buffer: ReadBuffer::default(),
            growth_kib: [0; 2],
        };
        let to = address.resolve()?[0];
        for _ in 0..HOSTS {
            let controller = crowd.connect(to, 0, ANY_CONTROLLER)? as u16;
            let enabled = Configuration::STANDARD.with_enable(true).value().into();
            let enable = Property::new(Property::CONFIGURATION, enabled);
            crowd.exchange(FabricsType::PROPERTY_SET.command(enable), &[], 1)?;
            for queue_id in 1..=IO_QUEUES {
                crowd.connect(to, queue_id, controller)?;
                let read = Command::new(IoOpcode::READ.0, 1, BlockRange::new(0, 1, Control::new()));
                crowd.exchange(read, &[0; 4096], DEPTH - 1)?;
            }
        }
        let after = memory(target)?;
        crowd.growth_kib = [0, 1].map(|index| after[index].saturating_sub(before[index]));
        Ok(crowd)
    }

    /// Adds a connection whose controller needs no keep-alive, and returns the result of its
    /// Connect.
    fn connect(&mut self, to: Endpoint, queue_id: u16, controller_id: u16) -> Result<u64> {
        let depth = if queue_id == 0 { ADMIN_QUEUE_DEPTH } else { DEPTH };
        let digests = Default::default();
        let spec = QueueSpec { queue_id, controller_id, depth, in_capsule_bytes: 0, digests };
        self.connections.push(Connection::connect(
            &mut self.io,
            to,
            spec,
            self.connections.len() as ConnId,
        )?);
        let mut connect = Connect::default();
        (connect.queue_id, connect.depth_less_one) = (queue_id.into(), (depth - 1).into());
        let data = ConnectData::new(&HOST.parse()?, [2; 16], &NQN.parse()?, controller_id);
        self.exchange(FabricsType::CONNECT.command(connect), data.as_bytes(), 1)
    }

    /// Sends `count` copies of a command at once on the newest connection, and returns the last
    /// result.
    fn exchange(&mut self, command: Command, data: &[u8], count: u16) -> Result<u64> {
        let Self { connections, io, read_buffer, .. } = self;
        let (newest, deadline) =
            (connections.len() - 1, Timestamp::now() + Duration::from_secs(60));
        let (connection, mut events) = (&mut connections[newest], VecDeque::new());
        let (mut unsent, mut unanswered) = (count, count);
        while io.now() < deadline {
            while unsent > 0 && connection.has_room() {
                let mut buffer = io.allocate(Purpose::Transfer, data.len()).context("no buffer")?;
                buffer.copy_from_slice(data);
                connection.submit(io, 0, command, Some(buffer), deadline);
                unsent -= 1;
            }
            let busy = connection.poll(io, read_buffer, &mut events) || !events.is_empty();
            io.poll(if busy { Timestamp::default() } else { deadline });
            while let Some(event) = io.event() {
                match event {
                    Event::Connection(id, event) if id as usize == newest => {
                        connection.handle(io, event, &mut events)
                    }
                    _ => {}
                }
            }
            for event in events.drain(..) {
                match event {
                    HostEvent::Failed(error) => bail!("idle connection {newest} failed: {error}"),
                    HostEvent::Completed(_, cqe, _) => {
                        ensure!(cqe.status().is_success(), "{}", cqe.status());
                        unanswered -= 1;
                        if unanswered == 0 {
                            return Ok(cqe.result.get());
                        }
                    }
                    _ => {}
                }
            }
        }
        bail!("idle connection {newest} got no answer")
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.connections.len();
        let [target, kernel] = self.growth_kib.map(|kibibytes| kibibytes / count as u64);
        write!(
            f,
            "Each of the crowd's {count} connections takes {target} KiB in farblockd, and {kernel} KiB \
             in the kernel for its two ends."
        )
    }
}
