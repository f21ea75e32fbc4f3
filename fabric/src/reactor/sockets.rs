//! TCP sockets. The ring says when one has changed, and plain non-blocking calls move the bytes,
//! so no operation on a socket ever holds a buffer.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::Reactor;
use super::ring::{Label, Reaped, Source};
use crate::io::{Event, LinkEvent, Owner, SocketId, Sockets};

const EVENTS: i16 = libc::POLLIN | libc::POLLOUT | libc::POLLRDHUP;
const HANGUP: i16 = libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR;

/// A socket keeps its place, and its descriptor, until its watch has ended.
pub(super) struct Socket {
    stream: TcpStream,
    /// `None` once it has been hung up.
    owner: Option<Owner>,
}

impl Reactor {
    pub(super) fn socket_changed(&mut self, Reaped { label, result, more }: Reaped) {
        let socket = &self.sockets[label.1];
        if let Some(owner) = socket.owner {
            let hangup = result < 0 || result as i16 & HANGUP != 0;
            self.events.push_back(Event::Link(owner, LinkEvent::Socket { hangup }));
            if !more {
                self.ring.watch(socket.stream.as_raw_fd(), EVENTS, label);
            }
        } else if !more {
            self.sockets.remove(label.1);
        }
    }
}

impl Sockets for Reactor {
    type Stream = TcpStream;

    fn adopt(&mut self, stream: TcpStream, owner: Owner) -> io::Result<SocketId> {
        stream.set_nodelay(true)?;
        let fd = stream.as_raw_fd();
        let index = self.sockets.insert(Socket { stream, owner: Some(owner) });
        self.ring.watch(fd, EVENTS, Label(Source::Socket, index));
        Ok(SocketId(index))
    }

    fn dial(&mut self, to: SocketAddr, owner: Owner) -> io::Result<SocketId> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        // However this process ends, what it has not sent must not trickle out afterwards.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => self.adopt(socket.into(), owner),
            Err(error) => Err(error.into()),
        }
    }

    fn receive(&mut self, socket: SocketId, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let (stream, flags) = (&self.sockets[socket.0].stream, RecvFlags::DONTWAIT);
        Ok(match into {
            [only] => net::recv(stream, &mut **only, flags)?.0,
            _ => net::recvmsg(stream, into, &mut Default::default(), flags)?.bytes,
        })
    }

    fn send(&mut self, socket: SocketId, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let stream = &self.sockets[socket.0].stream;
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Ok(match from {
            [only] => net::send(stream, only, flags)?,
            _ => net::sendmsg(stream, from, &mut Default::default(), flags)?,
        })
    }

    fn hang_up(&mut self, id: SocketId, abort: bool) {
        let socket = &mut self.sockets[id.0];
        socket.owner = None;
        if abort {
            // Dissolving the association resets the connection and empties its queues at once.
            _ = net::connect_unspec(&socket.stream);
        } else {
            _ = sockopt::set_socket_linger(&socket.stream, None);
            _ = net::shutdown(&socket.stream, net::Shutdown::Write);
        }
        self.ring.unwatch(Label(Source::Socket, id.0));
    }
}
