//! Many hosts on one thread, with bare connections that need no keep-alive.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farblock_fabric::host::{Connection, HostEvent, QueueSpec};
use farblock_fabric::io::{ConnId, Event, Io, RDMA_IN_CAPSULE_BYTES};
use farblock_fabric::target::MAX_IN_CAPSULE_BYTES;
use farblock_fabric::{
    Address, Buf, Endpoint, PoolSize, Purpose, Reactor, ReadBuffer, Role, Timestamp, Transport,
};
use farblock_nvme::Command;
use farblock_nvme::fabrics::{
    ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, Configuration, Connect, ConnectData, FabricsType, Property,
};
use zerocopy::IntoBytes;

use crate::Setup;
use crate::targets::NQN;

/// The entries of each I/O queue.
pub const DEPTH: u16 = 128;

pub struct Hosts {
    pub connections: Vec<Connection>,
    pub io: Reactor,
    read_buffer: ReadBuffer,
    target: Endpoint,
}

impl Hosts {
    pub fn new(setup: &Setup, port: u16) -> Result<Self> {
        let size = PoolSize { transfer_bytes: 16 << 20, capsule_bytes: 0 };
        Ok(Self {
            connections: Vec::new(),
            io: Reactor::new(Role::Host, size, size)?,
            read_buffer: ReadBuffer::default(),
            target: setup.address(port).parse::<Address>()?.resolve()?[0],
        })
    }

    /// Adds a controller, and gives the indices of its I/O queues in `connections`.
    pub fn add(&mut self, nqn: &str, id: [u8; 16], io_queues: u16) -> Result<Vec<usize>> {
        let (host, subsystem) = (nqn.parse()?, NQN.parse()?);
        let data = |controller| ConnectData::new(&host, id, &subsystem, controller);
        let controller = self.connect(0, ANY_CONTROLLER, &data(ANY_CONTROLLER))? as u16;
        let enabled = Configuration::STANDARD.with_enable(true).value().into();
        let enable =
            FabricsType::PROPERTY_SET.command(Property::new(Property::CONFIGURATION, enabled));
        self.exchange(self.connections.len() - 1, enable, &[], 1)?;
        let first = self.connections.len();
        for queue_id in 1..=io_queues {
            self.connect(queue_id, controller, &data(controller))?;
        }
        Ok((first..self.connections.len()).collect())
    }

    /// Adds a connection, and returns the result of its Connect.
    fn connect(&mut self, queue_id: u16, controller_id: u16, data: &ConnectData) -> Result<u64> {
        let depth = if queue_id == 0 { ADMIN_QUEUE_DEPTH } else { DEPTH };
        let in_capsule_bytes = match self.target.transport {
            Transport::Rdma => RDMA_IN_CAPSULE_BYTES,
            Transport::Tcp => MAX_IN_CAPSULE_BYTES,
        };
        let spec = QueueSpec {
            queue_id,
            controller_id,
            depth,
            in_capsule_bytes,
            digests: Default::default(),
            options: Default::default(),
        };
        let index = self.connections.len();
        self.connections.push(Connection::connect(
            &mut self.io,
            self.target,
            spec,
            None,
            index as ConnId,
        )?);
        let mut connect = Connect::default();
        (connect.queue_id, connect.depth_less_one) = (queue_id.into(), (depth - 1).into());
        self.exchange(index, FabricsType::CONNECT.command(connect), data.as_bytes(), 1)
    }

    pub fn buffer(&mut self, bytes: usize) -> Result<Buf> {
        self.io.allocate_waiting(Purpose::Transfer, bytes).context("the pool is too small")
    }

    /// Sends `count` copies of a command at once on one connection, and returns the last result.
    /// No other connection may have commands in flight.
    pub fn exchange(
        &mut self,
        index: usize,
        command: Command,
        data: &[u8],
        count: u16,
    ) -> Result<u64> {
        let (deadline, mut events) = (Timestamp::now() + Duration::from_secs(60), VecDeque::new());
        let (mut unsent, mut unanswered) = (count, count);
        while self.io.now() < deadline {
            while unsent > 0 && self.connections[index].has_room() {
                let mut buffer = self.buffer(data.len())?;
                buffer.copy_from_slice(data);
                self.connections[index].submit(&mut self.io, 0, command, Some(buffer), deadline);
                unsent -= 1;
            }
            let busy =
                self.connections[index].poll(&mut self.io, &mut self.read_buffer, &mut events);
            let wait_until =
                if busy || !events.is_empty() { Timestamp::default() } else { deadline };
            self.poll(wait_until, &mut events);
            for event in events.drain(..) {
                match event {
                    HostEvent::Failed(error) => bail!("connection {index} has failed: {error}"),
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
        bail!("connection {index} got no answer")
    }

    /// Polls the reactor. That is all that RDMA connections need.
    pub fn poll(&mut self, deadline: Timestamp, events: &mut VecDeque<HostEvent>) {
        self.io.poll(deadline);
        while let Some(event) = self.io.event() {
            if let Event::Connection(id, event) = event {
                self.connections[id as usize].handle(&mut self.io, event, events);
            }
        }
    }
}
