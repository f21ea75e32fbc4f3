//! A control thread's work: making, connecting and destroying one reactor's queue pairs, and
//! registering its pool.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use farblock_nvme::rdma::{Reject, Rejection};
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::adapter::Adapter;
use super::cm::{self, CmEvent, CmId, EventChannel, no_device};
use super::control::{Outbox, Outcome};
use super::device::{OpenDevice, PoolMap};
use super::resources::{OwnedQp, Resources, at_most_255};
use super::{ConnectRequest, sys};
use crate::{ConnectOptions, ConnectionError, Mapping, Role};

/// InfiniBand's reasons for a rejection when nothing listens, and by the listener's program.
const ORDINARY_REJECTIONS: [i32; 2] = [8, 28];

/// What a new connection is to be like.
pub(super) struct Terms {
    pub depth: u16,
    /// For the request to connect, or for its answer.
    pub private_data: Vec<u8>,
    /// The memory of a pair that needs a domain of its own.
    pub staging: Option<Arc<Mapping>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A host has asked to connect, and has had no answer.
    Requested,
    Open,
    Stopped,
}

pub(super) struct Connection {
    // The queue pair comes first, since it must be destroyed before its ID.
    qp: Option<OwnedQp>,
    /// Kept until the reactor has taken the pair's last completion.
    resources: Option<Arc<Resources>>,
    id: CmId,
    /// The serial number of the device of which it is a user.
    device: Option<usize>,
    terms: Terms,
    phase: Phase,
}

impl Connection {
    fn new(id: CmId, terms: Terms, phase: Phase) -> Self {
        Self { qp: None, resources: None, id, device: None, terms, phase }
    }

    /// True if the device has agreed to stop, or has nothing to stop.
    fn stop(&mut self) -> bool {
        let phase = std::mem::replace(&mut self.phase, Phase::Stopped);
        if phase == Phase::Requested {
            self.id.reject(Reject::from(Rejection::NO_RESOURCES).as_bytes());
        }
        let context = self.resources.as_ref().map(|it| it.device.adapter.context);
        phase == Phase::Stopped || context.is_none_or(|it| self.id.stop(it.is_iwarp()).is_ok())
    }
}

pub(super) struct Manager {
    role: Role,
    outbox: Arc<Outbox>,
    pool: PoolMap,
    channel: Option<Arc<EventChannel>>,
    /// By the reactor's index.
    connections: FxHashMap<usize, Connection>,
    devices: Vec<OpenDevice>,
}

impl Manager {
    pub(super) fn new(role: Role, pool: PoolMap, outbox: Arc<Outbox>) -> Self {
        let (channel, connections, devices) = Default::default();
        Self { role, outbox, pool, channel, connections, devices }
    }

    fn channel(&mut self) -> io::Result<Arc<EventChannel>> {
        if let Some(channel) = &self.channel {
            return Ok(channel.clone());
        }
        let channel = EventChannel::new()?;
        self.outbox.push(Outcome::Channel(channel.clone()));
        Ok(self.channel.insert(channel).clone())
    }

    /// Takes a step for a connection, and reports its failure.
    fn attempt<E: Into<ConnectionError>>(
        &mut self,
        index: usize,
        step: impl FnOnce(&mut Self) -> Result<(), E>,
    ) {
        if let Err(error) = step(self) {
            self.outbox.push(Outcome::Failed(index, error.into()));
        }
    }

    pub(super) fn connect(
        &mut self,
        index: usize,
        to: SocketAddr,
        options: ConnectOptions,
        terms: Terms,
    ) {
        self.attempt(index, |this| {
            let id = CmId::new(&this.channel()?, index)?;
            let entry = this.connections.entry(index);
            let id = &entry.or_insert(Connection::new(id, terms, Phase::Open)).id;
            id.configure(options.network)?;
            id.resolve_address(options.source.map(|it| it.address), to).map_err(unroutable)
        });
    }

    /// Takes over a host's request, and makes its queue pair.
    pub(super) fn adopt(&mut self, index: usize, request: ConnectRequest, terms: Terms) {
        let ConnectRequest { id, reads, options } = request;
        if reads == 0 {
            id.reject(Reject::from(Rejection::READ_DEPTH).as_bytes());
            let error = io::Error::other(Rejection::READ_DEPTH.to_string());
            return self.outbox.push(Outcome::Failed(index, error.into()));
        }
        self.connections.insert(index, Connection::new(id, terms, Phase::Requested));
        self.attempt(index, |this| {
            let channel = this.channel()?;
            let id = &mut this.connections.get_mut(&index).expect("it has just been added").id;
            id.migrate(&channel, index)?;
            // The traffic class comes with the request.
            id.configure(crate::NetworkOptions { tos: None, ..options })?;
            this.create_qp(index, reads)
        });
    }

    /// Makes a connection's queue pair on the device that its ID is bound to, opening that if need
    /// be.
    fn create_qp(&mut self, index: usize, reads: u8) -> io::Result<()> {
        let connection = self.connections.get_mut(&index).expect("only `destroy` removes it");
        let context =
            connection.id.context().ok_or_else(|| no_device("carries this connection"))?;
        let adapter = Adapter::of(context)?;
        let is_usable = |it: &OpenDevice| !it.is_retired && it.device.adapter.context == context;
        let open = match self.devices.iter().position(is_usable) {
            Some(position) => &mut self.devices[position],
            None => {
                self.devices.push(OpenDevice::open(adapter, self.role, &self.pool, &self.outbox)?);
                self.devices.last_mut().expect("it has just been added")
            }
        };
        (open.users, connection.device) = (open.users + 1, Some(open.device.serial));
        let Terms { depth, staging, .. } = &connection.terms;
        let qp = OwnedQp::create(&connection.id, open, (*depth, reads), staging.as_ref())?;
        self.outbox.push(Outcome::Created(index, qp.0.clone()));
        (connection.resources, connection.qp) = (Some(qp.0.clone()), Some(qp));
        Ok(())
    }

    /// Asks to connect, or accepts. The pair's receives have been posted.
    pub(super) fn start(&mut self, index: usize) {
        self.attempt(index, |this| {
            let connection = this.connections.get_mut(&index).expect("only `destroy` removes it");
            let Connection { id, terms, resources, phase, .. } = connection;
            let resources = resources.as_ref().expect("the reactor has heard of them");
            if *phase == Phase::Requested {
                id.accept(&terms.private_data, resources.reads).map(|()| *phase = Phase::Open)
            } else {
                let served = at_most_255(resources.device.adapter.limits.max_qp_rd_atom);
                id.connect(&terms.private_data, served)
            }
        });
    }

    /// A message has come before the connection manager's word that the connection is up.
    pub(super) fn notify_established(&self, index: usize) {
        self.connections[&index].id.notify_established();
    }

    pub(super) fn read_events(&mut self) {
        let Some(channel) = self.channel.clone() else { return };
        loop {
            match channel.next() {
                Ok(event) => {
                    let connection = self.connections.get(&event.context_id);
                    if connection.is_some_and(|it| it.phase != Phase::Stopped) {
                        self.attempt(event.context_id, |this| this.advance(&event));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return,
            }
        }
    }

    fn advance(&mut self, event: &CmEvent) -> Result<(), ConnectionError> {
        let index = event.context_id;
        let cause = || io::Error::from_raw_os_error(event.status.saturating_abs());
        match event.kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                Ok(self.connections[&index].id.resolve_route().map_err(unroutable)?)
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Ok(self.create_qp(index, 0)?),
            sys::RDMA_CM_EVENT_ESTABLISHED => {
                self.outbox.push(Outcome::Established(index));
                Ok(())
            }
            sys::RDMA_CM_EVENT_REJECTED => Err(self.rejection(event)),
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => {
                Err(unroutable(cause()).into())
            }
            sys::RDMA_CM_EVENT_UNREACHABLE | sys::RDMA_CM_EVENT_CONNECT_ERROR => {
                let text = format!("the RDMA connection could not be set up: {}", cause());
                Err(io::Error::other(text).into())
            }
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL | sys::RDMA_CM_EVENT_ADDR_CHANGE => {
                Err(io::Error::other("the RDMA device or its address has gone").into())
            }
            _ => Err(ConnectionError::Closed),
        }
    }

    fn rejection(&self, CmEvent { private_data, status, .. }: &CmEvent) -> ConnectionError {
        match Reject::read_from_prefix(private_data) {
            Ok((reject, _)) if reject.reason.0 != 0 => ConnectionError::Rejected(reject.reason),
            _ if self.role == Role::Target => ConnectionError::Closed,
            // On iWARP the status is an error number, negated.
            _ if *status <= 0 || ORDINARY_REJECTIONS.contains(status) => ConnectionError::Refused,
            _ => {
                let text = format!("the connection was rejected with InfiniBand's reason {status}");
                io::Error::other(text).into()
            }
        }
    }

    pub(super) fn stop(&mut self, index: usize) {
        let has_stopped = self.connections.get_mut(&index).is_none_or(Connection::stop);
        self.outbox.push(Outcome::Stopped(index, has_stopped));
    }

    /// Has the reaper destroy a pair that has been stopped.
    pub(super) fn destroy(&mut self, index: usize) {
        let (mut connection, outbox) = (self.connections.remove(&index), self.outbox.clone());
        connection.iter_mut().for_each(|connection| connection.id.detach());
        cm::reap(move || {
            connection.iter_mut().for_each(|connection| connection.qp = None);
            outbox.push(Outcome::Destroyed(index, connection.map(Box::new)));
        });
    }

    /// Drops what is left of a connection, and closes its device if no other uses that.
    pub(super) fn finish(&mut self, connection: Connection) {
        let serial = connection.device;
        drop(connection);
        let Some(position) = self.devices.iter().position(|it| Some(it.device.serial) == serial)
        else {
            return;
        };
        self.devices[position].users -= 1;
        if self.devices[position].users == 0 {
            let mut unused = self.devices.swap_remove(position);
            // The next connection may register the pool again, under the same memlock limit.
            unused.regions.clear();
            self.outbox.push(Outcome::Unused(unused));
        }
    }

    /// Gives a device that has failed no new connection.
    pub(super) fn retire(&mut self, serial: usize) {
        self.devices.iter_mut().for_each(|it| it.is_retired |= it.device.serial == serial);
    }

    /// Registers chunks with every device, in order, until one fails.
    pub(super) fn register(&mut self, chunks: &[usize]) {
        let mut count = 0;
        let outcome = chunks.iter().try_for_each(|&chunk| {
            let mut usable = self.devices.iter_mut().filter(|it| !it.is_retired);
            let registered = usable.try_for_each(|it| it.register(&self.pool.mapping, chunk));
            registered.inspect_err(|_| self.deregister(chunk))?;
            self.pool.chunks.insert(chunk);
            count += 1;
            Ok(())
        });
        self.outbox.push(Outcome::Registered(count, outcome));
    }

    pub(super) fn deregister(&mut self, chunk: usize) {
        self.pool.chunks.remove(&chunk);
        self.devices.iter_mut().for_each(|it| _ = it.regions.remove(&chunk));
    }

    /// Stops every connection, and takes the pool away from the devices.
    pub(super) fn stop_all(&mut self) {
        self.connections.values_mut().for_each(|connection| _ = connection.stop());
        self.devices.iter_mut().for_each(|it| it.regions.clear());
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        for (_, mut connection) in self.connections.drain() {
            connection.id.detach();
            cm::reap(move || drop(connection));
        }
    }
}

fn unroutable(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::EADDRNOTAVAIL) => no_device("has a route to that address"),
        _ => io::Error::other(format!(
            "the address cannot be reached over RDMA: {error}. Check that `ping` reaches it through \
             an interface that `rdma link` lists"
        )),
    }
}
