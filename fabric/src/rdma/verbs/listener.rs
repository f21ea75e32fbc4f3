//! Taking requests to connect.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::adapter::Adapter;
use super::cm::{CmId, EventChannel, no_device};
use super::sys;
use crate::NetworkOptions;

const LISTENER_CONTEXT: usize = 0;

pub(crate) struct Listener {
    id: CmId,
    channel: Arc<EventChannel>,
    options: NetworkOptions,
}

/// A host's request for an RDMA connection. Dropping it refuses it.
pub struct ConnectRequest {
    pub(crate) id: CmId,
    /// How many RDMA READs at once the host will serve.
    pub(super) reads: u8,
    /// Its listener's.
    pub(super) options: NetworkOptions,
}

impl ConnectRequest {
    pub(super) fn is_iwarp(&self) -> bool {
        self.id.context().is_some_and(|context| context.is_iwarp())
    }
}

impl Listener {
    pub(crate) fn bind(
        address: SocketAddr,
        options: NetworkOptions,
        backlog: i32,
    ) -> io::Result<Self> {
        let channel = EventChannel::new()?;
        let mut id = CmId::new(&channel, LISTENER_CONTEXT)?;
        let not_here = || no_device(&format!("has the address {}", address.ip()));
        id.bind(address).map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => not_here(),
            _ => error,
        })?;
        match id.context() {
            // From now on the device is watched, so that it is let go if it is removed.
            Some(context) => _ = Adapter::of(context)?,
            // A loopback address binds, to no device.
            None if !address.ip().is_unspecified() => return Err(not_here()),
            None => {}
        }
        id.configure(options)?;
        id.listen(backlog)?;
        Ok(Self { id, channel, options })
    }

    pub(crate) fn port(&self) -> u16 {
        self.id.port()
    }

    pub(crate) fn accept(&self) -> io::Result<(ConnectRequest, Vec<u8>)> {
        loop {
            let event = self.channel.next()?;
            if let Some((id, reads)) = event.request {
                // As in `bind`. A failure comes up again when the request gets its queue pair.
                _ = id.context().map(Adapter::of);
                return Ok((
                    ConnectRequest { id, reads, options: self.options },
                    event.private_data,
                ));
            }
            let gone = [sys::RDMA_CM_EVENT_DEVICE_REMOVAL, sys::RDMA_CM_EVENT_ADDR_CHANGE];
            if event.context_id == LISTENER_CONTEXT && gone.contains(&event.kind) {
                let text = "its RDMA device or address has gone";
                return Err(io::Error::new(io::ErrorKind::NetworkDown, text));
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
