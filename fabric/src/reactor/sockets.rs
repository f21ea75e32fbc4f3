//! TCP sockets. The ring says when one has changed, and plain non-blocking calls move the bytes,
//! so no operation on a socket ever holds a buffer.
//!
//! Hearing from the ring takes a wake-up at the sender and a system call here. So a socket whose
//! data keeps coming is taken off the ring, and simply tried in every turn until it falls silent.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::Reactor;
use super::ring::{Label, Reaped, Ring, Source};
use super::spin::LONGEST_SPIN;
use crate::io::{ConnId, ConnectionEvent, Event, SocketId, Sockets};
use crate::{Timestamp, calls};

const EVENTS: i16 = libc::POLLIN | libc::POLLOUT | libc::POLLRDHUP;
const HANGUP: i16 = libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR;

/// Little waits in the kernel, where it would only fall out of the cache.
const UNSENT_BYTES: i32 = 512 << 10;

/// The most sockets that are tried in every turn. With more, the ring's one call is cheaper.
const HOT_SOCKETS: usize = 2;

/// The streak that makes a socket one of those.
const HOT_STREAK: u32 = 64;

/// A socket keeps its place, and its descriptor, until its watch has ended.
pub(super) struct Socket {
    stream: TcpStream,
    /// `None` once it has been hung up.
    owner: Option<ConnId>,
    watched: bool,
    /// When data last came, and how often in a row it has come soon after the last.
    heard_at: Timestamp,
    streak: u32,
}

impl Reactor {
    pub(super) fn socket_changed(&mut self, Reaped { label, result, more }: Reaped) {
        let socket = &mut self.sockets[label.1];
        socket.watched = more;
        if let Some(owner) = socket.owner {
            let hangup =
                if result < 0 { result != -libc::ECANCELED } else { result as i16 & HANGUP != 0 };
            self.events.push_back(Event::Connection(owner, ConnectionEvent::Socket { hangup }));
            if !self.hot.contains(&label.1) {
                socket.watch(&mut self.ring, label.1);
            }
        } else if !more {
            self.sockets.remove(label.1);
        }
    }

    /// Has the owners of the hot sockets try them, and gives the silent ones back to the ring.
    pub(super) fn try_hot_sockets(&mut self, is_idle: bool) {
        let now = Timestamp::now();
        let heard_at = self.hot.iter().map(|&index| self.sockets[index].heard_at).max();
        if let Some(heard_at) = heard_at.filter(|_| is_idle) {
            self.spin.pause(now, now.since(heard_at));
        }
        self.hot.retain(|&index| {
            let socket = &mut self.sockets[index];
            let hot = now.since(socket.heard_at) < LONGEST_SPIN && self.spin.is_allowed(now);
            match socket.owner.filter(|_| hot) {
                Some(owner) => self
                    .events
                    .push_back(Event::Connection(owner, ConnectionEvent::Socket { hangup: false })),
                // A new watch reports whatever has come meanwhile.
                None => socket.watch(&mut self.ring, index),
            }
            hot
        });
    }

    fn heard_from(&mut self, index: usize) {
        let (socket, now) = (&mut self.sockets[index], Timestamp::now());
        let soon = now.since(mem::replace(&mut socket.heard_at, now)) < LONGEST_SPIN;
        socket.streak =
            if soon && self.spin.is_allowed(now) { socket.streak.saturating_add(1) } else { 0 };
        if socket.streak >= HOT_STREAK && self.hot.len() < HOT_SOCKETS && !self.hot.contains(&index)
        {
            self.hot.push(index);
            self.ring.unwatch(Label(Source::Socket, index));
        }
    }
}

impl Socket {
    fn watch(&mut self, ring: &mut Ring, index: usize) {
        if !mem::replace(&mut self.watched, true) {
            ring.watch(self.stream.as_raw_fd(), EVENTS, Label(Source::Socket, index));
        }
    }
}

impl Sockets for Reactor {
    type Stream = TcpStream;

    fn add_socket(&mut self, stream: TcpStream, owner: ConnId) -> io::Result<SocketId> {
        stream.set_nodelay(true)?;
        // If that is refused, sending is only slower.
        _ = calls::limit_unsent(stream.as_fd(), UNSENT_BYTES);
        let (owner, heard_at) = (Some(owner), Timestamp::default());
        let index =
            self.sockets.insert(Socket { stream, owner, watched: false, heard_at, streak: 0 });
        self.sockets[index].watch(&mut self.ring, index);
        Ok(SocketId(index))
    }

    fn connect_socket(&mut self, to: SocketAddr, owner: ConnId) -> io::Result<SocketId> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        // However this process ends, what it has not sent must not trickle out afterwards.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => self.add_socket(socket.into(), owner),
            Err(error) => Err(error.into()),
        }
    }

    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let (stream, flags) = (&self.sockets[socket.0].stream, RecvFlags::DONTWAIT);
        let bytes = match into {
            [only] => net::recv(stream, &mut **only, flags)?.0,
            _ => net::recvmsg(stream, into, &mut Default::default(), flags)?.bytes,
        };
        self.heard_from(socket.0);
        Ok(bytes)
    }

    fn send(&mut self, socket: SocketId, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let stream = &self.sockets[socket.0].stream;
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Ok(match from {
            [only] => net::send(stream, only, flags)?,
            _ => net::sendmsg(stream, from, &mut Default::default(), flags)?,
        })
    }

    fn close_socket(&mut self, id: SocketId, abort: bool) {
        let socket = &mut self.sockets[id.0];
        socket.owner = None;
        if abort {
            // Dissolving the association resets the connection and empties its queues at once.
            _ = net::connect_unspec(&socket.stream);
        } else {
            _ = sockopt::set_socket_linger(&socket.stream, None);
            _ = net::shutdown(&socket.stream, net::Shutdown::Write);
        }
        self.hot.retain(|&index| index != id.0);
        if socket.watched {
            self.ring.unwatch(Label(Source::Socket, id.0));
        } else {
            self.sockets.remove(id.0);
        }
    }
}
