//! TCP sockets. The ring says when one has changed, and plain non-blocking calls move the bytes,
//! so no operation on a socket ever holds a buffer.
//!
//! Hearing from the ring takes a wake-up at the sender and a system call here. So a socket whose
//! data keeps coming is taken off the ring, and simply read in every poll until it falls silent.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use farblock_nvme::tls::Psk;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use slab::Slab;

use super::tls::{Records, SpareBuffers};
use crate::system::fork::Uninherited;
use crate::system::ring::{Cqe, Ring, Source, UserData};
use crate::system::spin::{LONGEST_SPIN, Spin};
use crate::transport::io::{ConnId, ConnectionEvent, Event, SocketId};
use crate::{ConnectOptions, NetworkOptions, Timestamp};

const EVENTS: i16 = libc::POLLIN | libc::POLLOUT | libc::POLLRDHUP;
const HANGUP: i16 = libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR;

/// A send never blocks, and a closed peer raises no signal.
pub(super) const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// TCP_NOTSENT_LOWAT. More data would only wait in the kernel, and fall out of the cache there.
const UNSENT_BYTES: c_int = 512 << 10;
/// The most sockets that are busy-polled. With more, the ring's one system call is cheaper.
const MAX_BUSY_POLLED: usize = 2;
/// A socket is busy-polled after so many receives in quick succession.
const BUSY_POLL_STREAK: u32 = 64;

/// A connection on its way from a listener to a worker.
pub struct Stream {
    pub(crate) socket: TcpStream,
    pub(crate) tls: Option<Box<Records>>,
}

impl From<TcpStream> for Stream {
    fn from(socket: TcpStream) -> Self {
        Self { socket, tls: None }
    }
}

impl AsRawFd for Stream {
    fn as_raw_fd(&self) -> c_int {
        self.socket.as_raw_fd()
    }
}

#[derive(Default)]
pub(crate) struct SocketTable {
    sockets: Slab<Socket>,
    /// The sockets that are read in every poll, and that the ring does not watch.
    busy_polled: Vec<usize>,
    spare: SpareBuffers,
}

/// A closed socket keeps its index and its descriptor until the ring's poll of it has ended.
struct Socket {
    stream: Uninherited<TcpStream>,
    tls: Option<Box<Records>>,
    /// `None` once it has been closed.
    conn: Option<ConnId>,
    is_watched: bool,
    received_at: Timestamp,
    /// How many receives in a row have come soon after the one before.
    streak: u32,
}

impl Socket {
    fn watch(&mut self, ring: &mut Ring, index: usize) {
        if !mem::replace(&mut self.is_watched, true) {
            ring.watch(self.stream.as_raw_fd(), EVENTS, UserData(Source::Socket, index));
        }
    }
}

impl SocketTable {
    pub(crate) fn add(
        &mut self,
        (stream, tls): (Uninherited<TcpStream>, Option<Box<Records>>),
        conn: ConnId,
        ring: &mut Ring,
    ) -> io::Result<SocketId> {
        stream.set_nodelay(true)?;
        // If the kernel refuses this, sending is only slower.
        _ = set_option(&*stream, (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT), UNSENT_BYTES);
        let (conn, received_at) = (Some(conn), Timestamp::default());
        let index = self.sockets.insert(Socket {
            stream,
            tls,
            conn,
            is_watched: false,
            received_at,
            streak: 0,
        });
        self.sockets[index].watch(ring, index);
        Ok(SocketId(index))
    }

    pub(crate) fn start_tls(&mut self, SocketId(index): SocketId, psk: &Psk) -> io::Result<()> {
        self.sockets[index].tls = Some(Records::connecting(psk)?.into());
        Ok(())
    }

    pub(crate) fn source(&self, SocketId(index): SocketId) -> Option<SocketAddr> {
        self.sockets[index].stream.local_addr().ok()
    }

    /// The ring reports that a socket has changed.
    pub(crate) fn completed(&mut self, cqe: Cqe, ring: &mut Ring, events: &mut VecDeque<Event>) {
        let Cqe { user_data: UserData(_, index), result, more } = cqe;
        let socket = &mut self.sockets[index];
        socket.is_watched = more;
        if let Some(conn) = socket.conn {
            let hangup =
                if result < 0 { result != -libc::ECANCELED } else { result as i16 & HANGUP != 0 };
            events.push_back(Event::Connection(conn, ConnectionEvent::Socket { hangup }));
            if !self.busy_polled.contains(&index) {
                socket.watch(ring, index);
            }
        } else if !more {
            self.sockets.remove(index);
        }
    }

    /// Raises an event for each busy-polled socket, and gives the silent ones back to the ring.
    #[inline]
    pub(crate) fn busy_poll(
        &mut self,
        is_idle: bool,
        spin: &mut Spin,
        ring: &mut Ring,
        events: &mut VecDeque<Event>,
    ) {
        let received_at = self.busy_polled.iter().map(|&index| self.sockets[index].received_at);
        let Some(latest) = received_at.max() else { return };
        let now = Timestamp::now();
        if is_idle {
            spin.pause(now, now.since(latest));
        }
        self.busy_polled.retain(|&index| {
            let socket = &mut self.sockets[index];
            let is_busy = now.since(socket.received_at) < LONGEST_SPIN && spin.is_allowed(now);
            match socket.conn.filter(|_| is_busy) {
                Some(conn) => events
                    .push_back(Event::Connection(conn, ConnectionEvent::Socket { hangup: false })),
                // A new poll reports whatever has come meanwhile.
                None => socket.watch(ring, index),
            }
            is_busy
        });
    }

    pub(crate) fn receive(
        &mut self,
        SocketId(index): SocketId,
        into: &mut [IoSliceMut<'_>],
        spin: &Spin,
        ring: &mut Ring,
    ) -> io::Result<usize> {
        let socket = &mut self.sockets[index];
        let (stream, flags) = (&*socket.stream, RecvFlags::DONTWAIT);
        let bytes = match (&mut socket.tls, into) {
            (Some(tls), into) => tls.receive(stream, into, &mut self.spare)?,
            (None, [only]) => net::recv(stream, &mut **only, flags)?.0,
            (None, into) => net::recvmsg(stream, into, &mut Default::default(), flags)?.bytes,
        };
        let now = Timestamp::now();
        let gap = now.since(mem::replace(&mut socket.received_at, now));
        let is_quick = gap < LONGEST_SPIN && spin.is_allowed(now);
        socket.streak = if is_quick { socket.streak.saturating_add(1) } else { 0 };
        if socket.streak >= BUSY_POLL_STREAK
            && self.busy_polled.len() < MAX_BUSY_POLLED
            && !self.busy_polled.contains(&index)
        {
            self.busy_polled.push(index);
            ring.unwatch(UserData(Source::Socket, index));
        }
        Ok(bytes)
    }

    pub(crate) fn send(
        &mut self,
        SocketId(index): SocketId,
        from: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let socket = &mut self.sockets[index];
        let (stream, flags) = (&*socket.stream, SEND_FLAGS);
        Ok(match (&mut socket.tls, from) {
            (Some(tls), _) => tls.send(stream, from, &mut self.spare)?,
            (None, [only]) => net::send(stream, only, flags)?,
            (None, _) => net::sendmsg(stream, from, &mut Default::default(), flags)?,
        })
    }

    /// Gives the connection that the socket belonged to.
    pub(crate) fn close(
        &mut self,
        SocketId(index): SocketId,
        abort: bool,
        ring: &mut Ring,
    ) -> Option<ConnId> {
        let socket = &mut self.sockets[index];
        let conn = socket.conn.take();
        socket.tls = None;
        if abort {
            // Connecting to AF_UNSPEC resets the connection and empties its queues at once.
            _ = net::connect_unspec(&*socket.stream);
        } else {
            _ = sockopt::set_socket_linger(&*socket.stream, None);
            _ = net::shutdown(&*socket.stream, net::Shutdown::Write);
        }
        self.busy_polled.retain(|&other| other != index);
        if socket.is_watched {
            ring.unwatch(UserData(Source::Socket, index));
        } else {
            self.sockets.remove(index);
        }
        conn
    }
}

/// Starts to connect, without waiting.
pub(crate) fn connect(to: SocketAddr, options: ConnectOptions) -> io::Result<TcpStream> {
    let socket = socket_for(to, options.network)?;
    if let Some(source) = options.source {
        if let Some(index) = source.interface {
            set_option(&socket, (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX), index as c_int)?;
        }
        // The port is then chosen at the connect, and need be free only for this target.
        set_option(&socket, (libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT), 1)?;
        net::bind(&socket, &source.address)?;
    }
    // However this process ends, what it has not sent must not trickle out afterwards.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// The connections that it accepts have its traffic class.
pub(crate) fn listen(
    address: SocketAddr,
    options: NetworkOptions,
    backlog: i32,
) -> io::Result<TcpListener> {
    let socket = socket_for(address, options)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    net::bind(&socket, &address)?;
    net::listen(&socket, backlog)?;
    Ok(socket.into())
}

fn socket_for(address: SocketAddr, options: NetworkOptions) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    match options.tos {
        Some(tos) if address.is_ipv4() => sockopt::set_ip_tos(&socket, tos)?,
        Some(tos) => sockopt::set_ipv6_tclass(&socket, tos.into())?,
        None => {}
    }
    Ok(socket)
}

/// Sets an option that is one integer.
fn set_option(
    socket: &impl AsRawFd,
    (level, name): (c_int, c_int),
    value: c_int,
) -> io::Result<()> {
    let (value, length) = (std::ptr::from_ref(&value).cast(), size_of::<c_int>() as _);
    // SAFETY: the value has that length.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
