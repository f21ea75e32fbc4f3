//! Waiting for hosts, on either transport.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};

use farblock_nvme::rdma::{Reject, Rejection};
use zerocopy::IntoBytes;

use crate::rdma::verbs;
use crate::transport::io::{Accepted, Incoming};
use crate::{Endpoint, NetworkOptions, Reactor, Transport, tcp};

const BACKLOG: i32 = 4096;

/// An address at which hosts connect. Its descriptor is readable when one may be waiting.
///
/// An IPv6 wildcard takes only IPv6, so that `0.0.0.0` can listen on the same port.
pub struct Listener {
    endpoint: Endpoint,
    inner: Inner,
}

enum Inner {
    Tcp(TcpListener),
    Rdma(verbs::Listener),
}

impl Listener {
    /// Starts to listen. Port 0 picks a free one. An error names its remedy, and is of the kind
    /// [`io::ErrorKind::AddrNotAvailable`] if the address or its RDMA device is missing.
    pub fn bind(mut endpoint: Endpoint, options: NetworkOptions) -> io::Result<Self> {
        let inner = match endpoint.transport {
            Transport::Tcp => {
                tcp::sockets::listen(endpoint.socket, options, BACKLOG).map(Inner::Tcp)
            }
            Transport::Rdma => {
                verbs::Listener::bind(endpoint.socket, options, BACKLOG).map(Inner::Rdma)
            }
        };
        let inner = inner.map_err(explain)?;
        endpoint.socket.set_port(match &inner {
            Inner::Tcp(listener) => listener.local_addr()?.port(),
            Inner::Rdma(listener) => listener.port(),
        });
        Ok(Self { endpoint, inner })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// The next host that is waiting. [`io::ErrorKind::NetworkDown`] means that the device or the
    /// address has gone, and that only a new listener will work.
    pub fn accept(&self) -> io::Result<Option<Incoming<Reactor>>> {
        let accepted = match &self.inner {
            Inner::Tcp(listener) => listener.accept().and_then(|(stream, peer)| {
                Ok((stream.local_addr()?, peer, Accepted::Tcp(stream.into())))
            }),
            Inner::Rdma(listener) => listener.accept().map(|(request, private_data)| {
                let (local, peer) = request.id.addresses();
                (local, peer, Accepted::Rdma(request, private_data))
            }),
        };
        let at = |socket| Endpoint { transport: self.endpoint.transport, socket };
        match accepted {
            Ok((local, peer, origin)) => {
                Ok(Some(Incoming { local: at(local), peer: at(peer), origin }))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Incoming<Reactor> {
    /// Refuses it for lack of resources. NVMe/TCP cannot say so before Connect, and just closes.
    pub fn refuse(self) {
        if let Accepted::Rdma(request, _) = self.origin {
            request.id.reject(Reject::from(Rejection::NO_RESOURCES).as_bytes());
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.inner {
            Inner::Tcp(listener) => listener.as_fd(),
            Inner::Rdma(listener) => listener.as_fd(),
        }
    }
}

fn explain(error: io::Error) -> io::Error {
    let text = match error.raw_os_error() {
        Some(libc::EADDRINUSE) => {
            "the port is already in use. Stop the program that has it, or choose another port"
        }
        Some(libc::EADDRNOTAVAIL) => {
            "this machine has no such address. Choose one that `ip address` lists"
        }
        Some(libc::EACCES) => "ports below 1024 need privileges. Choose a higher port",
        _ => return error,
    };
    io::Error::new(error.kind(), text)
}
