//! How connection managers find and talk to each other: abstract Unix sockets, named by address.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::settings::SETTINGS;
use crate::wire::DOORBELL;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The ports that a bind to port 0 chooses from.
pub const EPHEMERAL_PORTS: std::ops::Range<u16> = 32768..61000;

#[derive(Clone, Copy, PartialEq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// It comes with the connection's shared file.
    Request,
    Reply,
    ReadyToUse,
    Reject,
}

/// The parts of an `rdma_conn_param` that the card heeds.
#[derive(Clone, Copy, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct Parameters {
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub rnr_retry_count: u8,
    pub private_data_len: u8,
    pub private_data: [u8; 255],
}

impl Parameters {
    pub const NONE: Self = Self {
        responder_resources: 0,
        initiator_depth: 0,
        rnr_retry_count: 0,
        private_data_len: 0,
        private_data: [0; 255],
    };

    /// Pads the private data with zeroes, if its message has a fixed `size`.
    pub fn padded(self, size: Option<u8>) -> io::Result<Self> {
        match size {
            Some(size) if self.private_data_len > size => Err(Errno::INVAL),
            Some(size) => Ok(Self { private_data_len: size, ..self }),
            None => Ok(self),
        }
    }
}

#[derive(Clone, Copy, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct Address {
    ip: [u8; 16],
    port: [u8; 2],
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port().to_be_bytes() }
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        Self::new(Ipv6Addr::from(address.ip).to_canonical(), u16::from_be_bytes(address.port))
    }
}

#[derive(Clone, Copy, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct Message {
    pub kind: Kind,
    pub parameters: Parameters,
    pub from: Address,
    pub to: Address,
}

#[expect(clippy::large_enum_variant, reason = "it is only ever a return value")]
pub enum Received {
    Message(Message, Option<OwnedFd>),
    Nothing,
    Closed,
}

fn name(address: SocketAddr) -> io::Result<SocketAddrUnix> {
    let name = format!("farblock-card/{}/{address}", SETTINGS.network);
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

fn open() -> io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// Also gives the address, with the port that was chosen for port 0.
pub fn bind(mut address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
    let socket = open()?;
    let any = EPHEMERAL_PORTS.start..=EPHEMERAL_PORTS.end - 1;
    for port in if address.port() == 0 { any } else { address.port()..=address.port() } {
        address.set_port(port);
        match net::bind(&socket, &name(address)?) {
            Err(Errno::ADDRINUSE) => {}
            outcome => return outcome.map(|()| (socket, address)),
        }
    }
    Err(Errno::ADDRINUSE)
}

/// Connects to the listener on `address`, or else to one on its port and any address.
pub fn connect(address: SocketAddr) -> io::Result<OwnedFd> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = open()?;
    match net::connect(&socket, &name(address)?) {
        Err(Errno::CONNREFUSED) => net::connect(&socket, &name((any, address.port()).into())?),
        outcome => outcome,
    }?;
    Ok(socket)
}

pub fn accept(listener: &OwnedFd) -> io::Result<OwnedFd> {
    net::accept_with(listener, FLAGS)
}

/// If the peer has gone, [`receive`] will say so.
pub fn send(socket: &OwnedFd, message: &Message, files: &[BorrowedFd]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    let bytes = [IoSlice::new(message.as_bytes())];
    _ = net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL);
}

pub fn receive(socket: &OwnedFd) -> Received {
    let mut bytes = [0; size_of::<Message>()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(&mut bytes)];
    // Messages can still be waiting after an error, such as that of a reset.
    let Ok(received) = net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) else {
        return Received::Nothing;
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match &bytes[..received.bytes] {
        bytes if bytes == DOORBELL => Received::Nothing,
        bytes => Message::try_read_from_bytes(bytes)
            .map_or(Received::Closed, |message| Received::Message(message, file)),
    }
}
