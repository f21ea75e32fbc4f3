//! One connection ID: a listener, or one end of a connection, from its request to its end.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::{mem, process, ptr};

use rustix::io::{self, Errno};
use rustix::net::{self, Shutdown, SocketAddrAny};

use super::socket::{self, EPHEMERAL_PORTS, Kind, Message, Parameters};
use crate::completion_queue::PairHandle;
use crate::device::{self, Device, PORT};
use crate::events::{Events, Subject};
use crate::object::Object;
use crate::queue_pair::{Payload, Terms};
use crate::report::{breach, journal};
use crate::settings::SETTINGS;
use crate::wire::{Mapping, Side, Wire};
use crate::{sys, waker};

pub type EventChannel = Object<sys::rdma_event_channel, Events<Event>>;

pub struct Event {
    pub kind: sys::rdma_cm_event_type,
    pub status: i32,
    pub id: Subject,
    /// Of a request to connect. The event counts as the listener's.
    pub listener: Option<Subject>,
    /// What the peer sent.
    pub parameters: Parameters,
}

enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// It has sent a request with these parameters.
    Connecting(Mapping, Parameters),
    /// This listener has taken its socket, and the program has yet to hear of it.
    Incoming(Subject),
    /// It has received a request with these parameters.
    Requested(Mapping, Parameters),
    Accepted,
    Connected,
    Disconnected,
    /// It was never connected, and never will be.
    Failed,
}

pub struct Id {
    raw: Arc<Object<sys::rdma_cm_id, ()>>,
    pub channel: Arc<EventChannel>,
    pub pair: Option<Arc<PairHandle>>,
    state: State,
    socket: Option<Arc<OwnedFd>>,
    own: SocketAddr,
    peer: SocketAddr,
    device: Option<&'static Device>,
    tos: Option<u8>,
    pub ack_timeout: Option<u8>,
}

impl Id {
    pub fn new(channel: Arc<EventChannel>, raw: sys::rdma_cm_id) -> Self {
        let raw = Object::new(sys::rdma_cm_id { channel: channel.raw(), ..raw }, ());
        let nowhere = (Ipv4Addr::UNSPECIFIED, 0).into();
        let (state, own, peer) = (State::Idle, nowhere, nowhere);
        let (pair, socket, device, tos, ack_timeout) = Default::default();
        Self { raw, channel, pair, state, socket, own, peer, device, tos, ack_timeout }
    }

    pub fn raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.raw()
    }

    pub fn subject(&self) -> Subject {
        self.raw() as Subject
    }

    /// Its own address and its peer's.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.own, self.peer)
    }

    pub(super) fn socket(&self) -> Option<&OwnedFd> {
        self.socket.as_deref()
    }

    pub(super) fn is_listening(&self) -> bool {
        matches!(self.state, State::Listening)
    }

    /// Its listener, for as long as the program has not heard of it.
    pub(super) fn pending_at(&self) -> Option<Subject> {
        if let State::Incoming(listener) = self.state { Some(listener) } else { None }
    }

    /// Whether closing it must wait for its connect to end.
    pub fn is_connecting_gracefully(&self) -> bool {
        SETTINGS.profile.closes_gracefully && matches!(self.state, State::Connecting(..))
    }

    /// Whether it has asked its peer to close, and has had no answer.
    pub fn is_closing(&self) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.with(|pair, _| pair.is_closing))
    }

    /// Binds it to the device that has its address.
    pub fn bind_to_device(&mut self) {
        let device = *self.device.insert(device::with_address(self.own.ip()));
        // SAFETY: the program reads these only after the call or the event that sets them.
        unsafe { ((*self.raw()).verbs, (*self.raw()).port_num) = (device.raw(), PORT) };
    }

    pub(super) fn device_removed(&self, device: &Device) {
        if self.device.is_some_and(|own| ptr::eq(own, device)) {
            self.raise(sys::RDMA_CM_EVENT_DEVICE_REMOVAL, 0, Parameters::NONE);
        }
    }

    /// The kernel reads it when it resolves the route, or starts to listen.
    pub fn set_tos(&mut self, tos: u8) -> io::Result<()> {
        if !matches!(self.state, State::Idle | State::Bound | State::AddressResolved) {
            breach!("a traffic class was set too late to have any effect");
        }
        self.tos = Some(tos);
        Ok(())
    }

    fn journal(&self, what: &str) {
        let Self { own, tos, ack_timeout, .. } = self;
        journal(format_args!(
            "{what} at {} with class {tos:?} and timeout {ack_timeout:?}",
            own.ip()
        ));
    }

    /// Shows the program its addresses.
    fn set_addresses(&mut self, own: SocketAddr, peer: SocketAddr) {
        (self.own, self.peer) = (own, peer);
        let raw = self.raw();
        // SAFETY: each place has room for any address. The program reads them only after the call
        // or the event that sets them.
        unsafe {
            let route = &raw mut (*raw).route.addr;
            let places: [*mut u8; 2] = [
                (&raw mut (*route).__bindgen_anon_1).cast(),
                (&raw mut (*route).__bindgen_anon_2).cast(),
            ];
            for (place, address) in places.into_iter().zip([own, peer].map(SocketAddrAny::from)) {
                place.copy_from(address.as_ptr().cast(), address.addr_len() as usize);
            }
        }
    }

    fn raise(&self, kind: sys::rdma_cm_event_type, status: i32, parameters: Parameters) {
        let id = self.subject();
        self.channel.push(id, Event { kind, status, id, listener: None, parameters });
    }

    fn send(&self, kind: Kind, parameters: Parameters, files: &[BorrowedFd]) {
        let message = Message { kind, parameters, from: self.own.into(), to: self.peer.into() };
        socket::send(self.socket().expect("it has a peer"), &message, files);
    }

    fn watch(&mut self, socket: OwnedFd) -> io::Result<()> {
        waker::watch(&socket, self.subject())?;
        self.socket = Some(socket.into());
        Ok(())
    }

    pub fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        let State::Idle = self.state else { return Err(Errno::INVAL) };
        if !address.ip().is_loopback() && !address.ip().is_unspecified() {
            return Err(Errno::ADDRNOTAVAIL);
        } else if address.ip().is_loopback() && device::with_address(address.ip()).is_removed() {
            return Err(Errno::NODEV);
        }
        let (socket, address) = socket::bind(address)?;
        self.set_addresses(address, self.peer);

        (self.socket, self.state) = (Some(socket.into()), State::Bound);
        Ok(())
    }

    pub fn listen(&mut self) -> io::Result<()> {
        let (State::Bound, Some(socket)) = (&self.state, self.socket()) else {
            return Err(Errno::INVAL);
        };
        net::listen(socket, libc::SOMAXCONN)?;
        waker::watch(socket, self.subject())?;
        self.state = State::Listening;
        self.journal("listens");
        Ok(())
    }

    /// A new ID for a socket that this listener has accepted.
    pub(super) fn incoming(&self, socket: OwnedFd) -> io::Result<Self> {
        // SAFETY: the program leaves a listener's fields alone.
        let (context, ps) = unsafe { ((*self.raw()).context, (*self.raw()).ps) };
        let raw = sys::rdma_cm_id { context, ps, qp_type: sys::IBV_QPT_RC, ..Default::default() };
        let mut id = Self::new(self.channel.clone(), raw);
        id.state = State::Incoming(self.subject());
        id.watch(socket)?;
        Ok(id)
    }

    pub fn resolve_address(&mut self, from: Option<IpAddr>, to: SocketAddr) -> io::Result<()> {
        static CONNECTIONS: AtomicU16 = AtomicU16::new(0);
        let State::Idle = self.state else { return Err(Errno::INVAL) };
        let routed = Ipv4Addr::new(127, device::with_address(to.ip()).number as u8, 0, 1);
        let loopback = if to.is_ipv4() { routed.into() } else { Ipv6Addr::LOCALHOST.into() };
        let from = from.filter(|from| !from.is_unspecified()).unwrap_or(loopback);
        if !from.is_loopback() {
            return Err(Errno::ADDRNOTAVAIL);
        }
        if !to.ip().is_loopback() || !device::with_address(from).is_up() {
            self.raise(sys::RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV, Parameters::NONE);
            return Ok(());
        }
        // The port only tells connections apart in logs.
        let serial = process::id() as usize * 64 + usize::from(CONNECTIONS.fetch_add(1, Relaxed));
        let port = EPHEMERAL_PORTS.start + (serial % EPHEMERAL_PORTS.len()) as u16;
        self.set_addresses((from, port).into(), to);
        self.bind_to_device();
        self.state = State::AddressResolved;
        self.raise(sys::RDMA_CM_EVENT_ADDR_RESOLVED, 0, Parameters::NONE);
        Ok(())
    }

    pub fn resolve_route(&mut self) -> io::Result<()> {
        let State::AddressResolved = self.state else { return Err(Errno::INVAL) };
        self.state = State::RouteResolved;
        self.raise(sys::RDMA_CM_EVENT_ROUTE_RESOLVED, 0, Parameters::NONE);
        Ok(())
    }

    pub fn connect(&mut self, parameters: Parameters) -> io::Result<()> {
        let (State::RouteResolved, Some(_)) = (&self.state, &self.pair) else {
            return Err(Errno::INVAL);
        };
        let size = SETTINGS.profile.private_data.map(|sizes| sizes.request);
        let parameters = within_limits(parameters)?.padded(size)?;
        self.journal("connects");
        match socket::connect(self.peer) {
            Ok(socket) => {
                let (mapping, file) = Mapping::create()?;
                self.watch(socket)?;
                self.send(Kind::Request, parameters, &[file.as_fd()]);
                self.state = State::Connecting(mapping, parameters);
            }
            Err(Errno::CONNREFUSED) => self.rejected(SETTINGS.profile.no_listener_status, None),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn accept(&mut self, parameters: Parameters) -> io::Result<()> {
        let size = SETTINGS.profile.private_data.map(|sizes| sizes.reply);
        let parameters = within_limits(parameters)?.padded(size)?;
        let (mapping, request) = match mem::replace(&mut self.state, State::Failed) {
            State::Requested(mapping, request) => (mapping, request),
            other => {
                self.state = other;
                return Err(Errno::INVAL);
            }
        };
        let (wanted, offered) = (parameters.initiator_depth, request.responder_resources);
        if wanted > offered {
            breach!(
                "rdma_accept asks for {wanted} RDMA READs at once, but the peer serves {offered}"
            );
        }
        let terms = Terms {
            max_reads: wanted,
            rnr_retry_count: parameters.rnr_retry_count,
            payload: Payload::of_connection(&request.private_data),
        };
        if !self.connect_pair(mapping, Side::Passive, terms) {
            return Err(Errno::INVAL);
        }
        self.send(Kind::Reply, parameters, &[]);
        self.state = State::Accepted;
        self.journal("accepts");
        Ok(())
    }

    /// False if it has no queue pair, or one that has failed. The peer is then rejected.
    fn connect_pair(&mut self, mapping: Mapping, side: Side, terms: Terms) -> bool {
        let wire = Wire::new(mapping, side, self.socket.clone().expect("it has a peer"));
        let pair = self.pair.as_ref();
        let is_connected = pair.is_some_and(|pair| pair.with(|pair, _| pair.connect(wire, terms)));
        if !is_connected {
            self.close();
        }
        is_connected
    }

    pub fn reject(&mut self, parameters: Parameters) -> io::Result<()> {
        let State::Requested(..) = self.state else { return Err(Errno::INVAL) };
        let size = SETTINGS.profile.private_data.map(|sizes| sizes.reject);
        self.send(Kind::Reject, parameters.padded(size)?, &[]);
        self.state = State::Failed;
        Ok(())
    }

    /// Both ends hear of it through their sockets.
    pub fn disconnect(&mut self) -> io::Result<()> {
        let is_graceful = SETTINGS.profile.closes_gracefully
            && matches!(self.state, State::Accepted | State::Connected);
        if let Some(pair) = &self.pair {
            pair.with(|pair, _| if is_graceful { pair.is_closing = true } else { pair.fail() });
        }
        match (&self.state, self.socket()) {
            (State::Accepted | State::Connected, Some(socket)) => {
                net::shutdown(socket, if is_graceful { Shutdown::Write } else { Shutdown::Both })
            }
            (State::Disconnected, _) => Ok(()),
            _ => Err(Errno::INVAL),
        }
    }

    pub(super) fn received(&mut self, message: Message, file: Option<OwnedFd>) {
        let parameters = message.parameters;
        match (message.kind, mem::replace(&mut self.state, State::Failed)) {
            (Kind::Request, State::Incoming(listener)) => {
                let mapping = file.ok_or(Errno::MFILE).and_then(Mapping::of);
                let mapping = mapping.expect("the card cannot map a connection's memory");
                self.set_addresses(message.to.into(), message.from.into());
                if !device::with_address(self.own.ip()).is_up() {
                    self.state = State::Incoming(listener);
                    _ = net::shutdown(self.socket().expect("it has a peer"), Shutdown::Both);
                    return;
                }
                self.bind_to_device();
                self.state = State::Requested(mapping, parameters);
                let (kind, id) = (sys::RDMA_CM_EVENT_CONNECT_REQUEST, self.subject());
                let event = Event { kind, status: 0, id, listener: Some(listener), parameters };
                self.channel.push(listener, event);
            }
            (Kind::Reply, State::Connecting(mapping, request)) => {
                let terms = Terms {
                    max_reads: request.initiator_depth.min(parameters.responder_resources),
                    rnr_retry_count: request.rnr_retry_count,
                    payload: Payload::of_connection(&request.private_data),
                };
                if self.connect_pair(mapping, Side::Active, terms) {
                    self.send(Kind::ReadyToUse, Parameters::NONE, &[]);
                    self.state = State::Connected;
                    self.raise(sys::RDMA_CM_EVENT_ESTABLISHED, 0, parameters);
                } else {
                    self.raise(sys::RDMA_CM_EVENT_CONNECT_ERROR, -libc::EINVAL, Parameters::NONE);
                }
            }
            (Kind::ReadyToUse, State::Accepted) => {
                self.state = State::Connected;
                self.raise(sys::RDMA_CM_EVENT_ESTABLISHED, 0, Parameters::NONE);
            }
            (Kind::Reject, State::Connecting(..)) => {
                self.rejected(SETTINGS.profile.rejected_status, Some(parameters));
            }
            (_, state) => self.state = state,
        }
    }

    /// The peer has disconnected, destroyed its ID or died.
    pub(super) fn socket_closed(&mut self) {
        self.close();
        if let Some(pair) = &self.pair {
            pair.with(|pair, completions| pair.disconnected(completions));
        }
        match self.state {
            State::Connecting(..) | State::Requested(..) => {
                self.rejected(SETTINGS.profile.rejected_status, None);
            }
            State::Accepted | State::Connected => {
                self.state = State::Disconnected;
                self.raise(sys::RDMA_CM_EVENT_DISCONNECTED, 0, Parameters::NONE);
            }
            _ => {}
        }
    }

    fn rejected(&mut self, status: i32, parameters: Option<Parameters>) {
        let size = SETTINGS.profile.private_data.map_or(0, |sizes| sizes.reject);
        let zeroes = Parameters { private_data_len: size, ..Parameters::NONE };
        self.state = State::Failed;
        self.raise(sys::RDMA_CM_EVENT_REJECTED, status, parameters.unwrap_or(zeroes));
    }

    /// Its queue pair may keep the socket open, so the peer is told outright.
    pub(super) fn close(&mut self) {
        if let Some(socket) = self.socket.take() {
            waker::unwatch(&socket);
            _ = net::shutdown(&socket, Shutdown::Both);
        }
    }
}

fn within_limits(parameters: Parameters) -> io::Result<Parameters> {
    let reads = parameters.responder_resources.max(parameters.initiator_depth);
    if reads <= SETTINGS.profile.max_rd_atom { Ok(parameters) } else { Err(Errno::INVAL) }
}
