//! Where a target listens, and changing that.

use std::collections::BTreeMap;
use std::io;
use std::sync::MutexGuard;

use farblock_fabric::{Address, Endpoint, Listener, Size, Transport, memlock};

use super::changes::{STILL_RUNNING, await_drain};
use super::checks::check_group;
use super::{ChangeError, Target};
use crate::listen::acceptor::Acceptor;
use crate::subsystem::ana::AnaState;

/// Addresses that are bound, and serve nobody yet. Dropping this leaves the target as it was.
#[must_use]
pub struct NewListeners<'a> {
    target: &'a Target,
    acceptors: MutexGuard<'a, Vec<Acceptor>>,
    endpoints: Vec<Vec<Endpoint>>,
    bound: Vec<(Listener, BTreeMap<u32, AnaState>)>,
    outgoing: Vec<Endpoint>,
    /// The outgoing listeners that have already been closed, to free their ports.
    closed: Vec<Endpoint>,
}

impl Target {
    /// Listens at all of `addresses` or at none, and says where. Port 0 picks a free port.
    pub fn listen(&self, addresses: &[Address]) -> Result<Vec<Endpoint>, ChangeError> {
        let optimized = addresses.iter().map(|address| (address.clone(), BTreeMap::new()));
        let listeners = self.bind(&Vec::from_iter(optimized), &[])?;
        let endpoints = listeners.endpoints().concat();
        listeners.open().map(|()| endpoints)
    }

    /// Gets ready to listen at `addresses` in place of the listeners at `outgoing`. Each address
    /// comes with the states of its ANA groups that are not optimized.
    pub fn bind(
        &self,
        addresses: &[(Address, BTreeMap<u32, AnaState>)],
        outgoing: &[Endpoint],
    ) -> Result<NewListeners<'_>, ChangeError> {
        let (endpoints, bound, closed) = Default::default();
        let (acceptors, outgoing) = (self.acceptors.lock().unwrap(), outgoing.into());
        let mut new = NewListeners { target: self, acceptors, endpoints, bound, outgoing, closed };
        for (address, states) in addresses {
            states.keys().try_for_each(|&group| check_group(group)).map_err(ChangeError::new)?;
            let failed = |error| ChangeError::new(format!("cannot listen on {address}: {error}"));
            let mut own = Vec::new();
            for endpoint in address.resolve().map_err(failed)? {
                let listener = new.bind(endpoint).map_err(failed)?;
                own.push(listener.endpoint());
                new.bound.push((listener, states.clone()));
            }
            new.endpoints.push(own);
            if address.transport() == Transport::Rdma && self.plan.rdma_workers == 0 {
                return Err(failed(io::Error::other(memlock::advice())));
            }
        }
        if self.plan.is_limited_by_memlock()
            && addresses.iter().any(|it| it.0.transport() == Transport::Rdma)
        {
            let (workers, bytes) = (self.plan.rdma_workers, Size(self.plan.rdma_bytes));
            tracing::warn!(
                "the memlock limit keeps RDMA to {workers} of the workers, with {bytes} of buffers \
                 each. For full speed, raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity"
            );
        }
        Ok(new)
    }
}

impl NewListeners<'_> {
    fn bind(&mut self, endpoint: Endpoint) -> io::Result<Listener> {
        Listener::bind(endpoint).or_else(|error| {
            if error.kind() != io::ErrorKind::AddrInUse {
                return Err(error);
            }
            let port = |it: Endpoint| (it.transport, it.socket.port());
            let in_the_way = self.acceptors.extract_if(.., |it| {
                self.outgoing.contains(&it.endpoint) && port(it.endpoint) == port(endpoint)
            });
            self.closed.extend(in_the_way.map(|it| it.endpoint));
            Listener::bind(endpoint)
        })
    }

    pub fn endpoints(&self) -> &[Vec<Endpoint>] {
        &self.endpoints
    }

    /// Starts to serve, and disconnects the hosts at the outgoing listeners. Blocks until none of
    /// their operations is running. The change holds even if this fails.
    pub fn open(mut self) -> Result<(), ChangeError> {
        if self.bound.is_empty() && self.outgoing.is_empty() {
            return Ok(());
        }
        let Target { shared, changing, dispatcher, .. } = self.target;
        let (_changing, old) = (changing.lock(), shared.snapshot());
        self.closed.clear();
        self.acceptors.retain(|it| !self.outgoing.contains(&it.endpoint));
        let added =
            self.bound.iter().map(|(listener, states)| (listener.endpoint(), states.clone()));
        shared.change_ports(&self.outgoing, &Vec::from_iter(added));
        for (listener, _) in self.bound.drain(..) {
            let endpoint = listener.endpoint();
            let acceptor = Acceptor::start(endpoint, Some(listener), dispatcher.clone());
            let failed = |error| ChangeError(format!("cannot accept hosts at {endpoint}: {error}"));
            self.acceptors.push(acceptor.map_err(failed)?);
        }
        let affected = old.namespaces().filter(|_| !self.outgoing.is_empty()).map(|it| it.index);
        let drained =
            await_drain(shared.timeouts.drive, |waker| shared.drain(affected.collect(), waker));
        drained.then_some(()).ok_or(ChangeError(STILL_RUNNING.into()))
    }
}

impl Drop for NewListeners<'_> {
    fn drop(&mut self) {
        self.bound.clear();
        for &endpoint in &self.closed {
            let (listener, dispatcher) =
                (Listener::bind(endpoint).ok(), self.target.dispatcher.clone());
            match Acceptor::start(endpoint, listener, dispatcher) {
                Ok(acceptor) => self.acceptors.push(acceptor),
                Err(error) => tracing::error!("cannot accept hosts at {endpoint} again: {error}"),
            }
        }
    }
}
