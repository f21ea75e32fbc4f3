//! The TLS handshakes of one listener. They run on its acceptor's thread, so that no worker waits
//! for their arithmetic. The limits on unbound connections bound their number.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use farblock_fabric::io::{Accepted, Incoming};
use farblock_fabric::tls::{Handshake, HandshakeStep};
use farblock_fabric::{Endpoint, Reactor};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::acceptor::NewConnection;
use super::limits::ConnectionPermit;
use super::tls_keys::{TlsRefusal, choose_key};
use crate::stats::Incident;
use crate::subsystem::config::SharedConfig;

/// How many connections get a turn between two looks at the listener.
const BATCH: usize = 16;

pub(crate) struct Handshakes {
    epoll: OwnedFd,
    /// By serial number, which is also the order of their deadlines.
    pending: BTreeMap<u64, Pending>,
    started: u64,
}

struct Pending {
    handshake: Handshake,
    local: Endpoint,
    peer: Endpoint,
    permit: ConnectionPermit,
    deadline: Instant,
}

impl Handshakes {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            pending: BTreeMap::new(),
            started: 0,
        })
    }

    /// Takes a connection that came through a listener with TLS, and gives any other back.
    pub(crate) fn start(
        &mut self,
        (incoming, permit): NewConnection<Reactor>,
        shared: &SharedConfig,
    ) -> Option<NewConnection<Reactor>> {
        let needs_tls = shared.snapshot().port(incoming.local).is_some_and(|port| port.tls);
        let (local, peer) = (incoming.local, incoming.peer);
        let handshake = match incoming.origin {
            Accepted::Tcp(stream) if needs_tls => Handshake::new(stream),
            origin => return Some((Incoming { local, peer, origin }, permit)),
        };
        self.started += 1;
        match epoll::add(&self.epoll, &handshake, EventData::new_u64(self.started), EventFlags::IN)
        {
            Ok(()) => {
                let deadline = Instant::now() + shared.timeouts.host;
                self.pending
                    .insert(self.started, Pending { handshake, local, peer, permit, deadline });
            }
            Err(error) => log_failure(peer, &error, shared),
        }
        None
    }

    /// How long until the next deadline.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.pending.values().next().map(|it| it.deadline.saturating_duration_since(Instant::now()))
    }

    /// Gives some connections a turn, and returns those that are ready for a worker. One that has
    /// begun in plain text is among them, since it may be there for secure concatenation.
    pub(crate) fn advance(&mut self, shared: &SharedConfig) -> Vec<NewConnection<Reactor>> {
        let (mut events, mut ready) = (Vec::with_capacity(BATCH), Vec::new());
        if !self.pending.is_empty() {
            _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        }
        for serial in events.iter().map(|event| event.data.u64()) {
            let Some(mut pending) = self.pending.remove(&serial) else { continue };
            let outcome = pending.advance(shared);
            if outcome == Some(false) {
                self.pending.insert(serial, pending);
                continue;
            }
            let Pending { handshake, local, peer, permit, .. } = pending;
            _ = epoll::delete(&self.epoll, &handshake);
            let incoming = |_| Incoming { local, peer, origin: Accepted::Tcp(handshake.finish()) };
            ready.extend(outcome.map(incoming).zip(Some(permit)));
        }
        while self.timeout() == Some(Duration::ZERO)
            && let Some((_, late)) = self.pending.pop_first()
        {
            let seconds = shared.timeouts.host.as_secs_f64();
            let reason = format!("it did not finish its TLS handshake within {seconds} s");
            log_failure(late.peer, &reason, shared);
        }
        ready
    }
}

impl Pending {
    /// Whether it is ready for a worker. `None` if it has failed, which is logged.
    fn advance(&mut self, shared: &SharedConfig) -> Option<bool> {
        let peer = self.peer;
        match self.handshake.advance().map_err(|error| log_failure(peer, &error, shared)).ok()? {
            HandshakeStep::Waiting => Some(false),
            HandshakeStep::Plain | HandshakeStep::Done => Some(true),
            HandshakeStep::Hello(offered) => {
                match choose_key(&mut self.handshake, &offered, shared) {
                    Ok(proved) => {
                        self.permit.tls = Some(proved);
                        self.advance(shared)
                    }
                    Err(TlsRefusal { alert, names, reason }) => {
                        self.handshake.refuse(alert);
                        let Some(names) = names else {
                            log_failure(peer, &reason, shared);
                            return None;
                        };
                        let (host, subsystem) = (&names.host, &names.subsystem);
                        let name = shared.snapshot().name_of(host);
                        shared.incidents.count(Incident::FailedAuthentication);
                        tracing::warn!(%host, %peer, %subsystem, reason, "refused {name} at {peer}: {reason}");
                        None
                    }
                }
            }
        }
    }
}

fn log_failure(peer: Endpoint, reason: &dyn Display, shared: &SharedConfig) {
    shared.incidents.count(Incident::FailedAuthentication);
    tracing::warn!(%peer, %reason, "refused a connection from {peer}: {reason}");
}

impl AsFd for Handshakes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
