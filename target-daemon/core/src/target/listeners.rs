//! Where a target listens, and changing that.

use std::io;
use std::sync::MutexGuard;

use farblock_fabric::{Address, Endpoint, Listener, NetworkOptions, Size, Transport, memlock};

use super::changes::{STILL_RUNNING, await_drain};
use super::checks::check_group;
use super::{ChangeError, Target};
use crate::export::ListenerExport;
use crate::listen::acceptor::Acceptor;

/// Addresses that are bound, and serve nobody yet. Dropping this leaves the target as it was.
#[must_use]
pub struct NewListeners<'a> {
    target: &'a Target,
    acceptors: MutexGuard<'a, Vec<Acceptor>>,
    endpoints: Vec<Vec<Endpoint>>,
    /// An error stands for a listener that starts offline.
    bound: Vec<(Endpoint, ListenerExport, io::Result<Listener>)>,
    outgoing: Vec<Endpoint>,
    /// The outgoing listeners that have already been closed, to free their ports.
    closed: Vec<(Endpoint, NetworkOptions)>,
}

impl Target {
    /// Listens at all of `addresses` or at none, and says where. Port 0 picks a free port.
    pub fn listen(&self, addresses: &[Address]) -> Result<Vec<Endpoint>, ChangeError> {
        let listeners =
            self.bind(&Vec::from_iter(addresses.iter().cloned().map(Into::into)), &[])?;
        if let Some(fault) = listeners.offline().next() {
            return Err(ChangeError(fault));
        }
        let endpoints = listeners.endpoints().concat();
        listeners.open().map(|()| endpoints)
    }

    /// Gets ready to listen at `addresses` in place of the listeners at `outgoing`. One whose
    /// address or RDMA device is missing starts offline, and opens when that comes.
    pub fn bind(
        &self,
        addresses: &[ListenerExport],
        outgoing: &[Endpoint],
    ) -> Result<NewListeners<'_>, ChangeError> {
        let (endpoints, bound, closed) = Default::default();
        let (acceptors, outgoing) = (self.acceptors.lock().unwrap(), outgoing.into());
        let mut new = NewListeners { target: self, acceptors, endpoints, bound, outgoing, closed };
        for export @ ListenerExport { address, ana, network, tls, .. } in addresses {
            ana.keys().try_for_each(|&group| check_group(group)).map_err(ChangeError::new)?;
            let failed = |error| ChangeError::new(format!("cannot listen on {address}: {error}"));
            if *tls && address.transport() == Transport::Rdma {
                return Err(failed(io::Error::other("RDMA has no TLS. Use a tcp:// address")));
            } else if *tls {
                farblock_fabric::tls::available().map_err(failed)?;
            }
            let mut own = Vec::new();
            for endpoint in address.resolve().map_err(failed)? {
                let listener = match new.bind(endpoint, *network) {
                    Err(error) if !may_come(endpoint, &error) => return Err(failed(error)),
                    listener => listener,
                };
                let endpoint = listener.as_ref().map_or(endpoint, Listener::endpoint);
                own.push(endpoint);
                new.bound.push((endpoint, export.clone(), listener));
            }
            new.endpoints.push(own);
            if address.transport() == Transport::Rdma && self.plan.rdma_workers == 0 {
                return Err(failed(io::Error::other(memlock::advice())));
            }
        }
        if self.plan.is_limited_by_memlock()
            && addresses.iter().any(|it| it.address.transport() == Transport::Rdma)
        {
            let (workers, bytes) = (self.plan.rdma_workers, Size(self.plan.rdma_bytes));
            tracing::warn!(
                "the memlock limit keeps RDMA to {workers} of the workers, with {bytes} of buffers \
                 each. For full speed, raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity"
            );
        }
        Ok(new)
    }

    /// The listeners at which no host can connect now, each with the reason.
    pub fn offline_listeners(&self) -> Vec<(Endpoint, String)> {
        let faults = self.listener_faults.lock().unwrap().clone();
        faults.into_iter().filter_map(|it| Some((it.endpoint, it.get()?))).collect()
    }
}

/// Whether a listener that cannot be bound is worth waiting for. Port 0 has no number until then.
fn may_come(endpoint: Endpoint, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AddrNotAvailable && endpoint.socket.port() != 0
}

impl NewListeners<'_> {
    fn bind(&mut self, endpoint: Endpoint, options: NetworkOptions) -> io::Result<Listener> {
        Listener::bind(endpoint, options).or_else(|error| {
            if error.kind() != io::ErrorKind::AddrInUse {
                return Err(error);
            }
            let port = |it: Endpoint| (it.transport, it.socket.port());
            let in_the_way = self.acceptors.extract_if(.., |it| {
                self.outgoing.contains(&it.endpoint) && port(it.endpoint) == port(endpoint)
            });
            self.closed.extend(in_the_way.map(|it| (it.endpoint, it.options)));
            Listener::bind(endpoint, options)
        })
    }

    pub fn endpoints(&self) -> &[Vec<Endpoint>] {
        &self.endpoints
    }

    /// A sentence for each listener that starts offline.
    pub fn offline(&self) -> impl Iterator<Item = String> {
        self.bound.iter().filter_map(|(endpoint, _, listener)| {
            Some(format!("cannot listen on {endpoint}: {}", listener.as_ref().err()?))
        })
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
        let added = self.bound.iter().map(|(endpoint, export, _)| (*endpoint, export.clone()));
        let added = Vec::from_iter(added);
        shared.change_ports(&self.outgoing, &added);
        for (endpoint, export, listener) in self.bound.drain(..) {
            let acceptor =
                Acceptor::start((endpoint, export.network), listener, dispatcher.clone());
            let acceptor = acceptor.map_err(|error| {
                let added = Vec::from_iter(added.iter().map(|it| it.0));
                self.acceptors.retain(|it| !added.contains(&it.endpoint));
                shared.change_ports(&added, &[]);
                ChangeError(format!("cannot accept hosts at {endpoint}: {error}"))
            })?;
            self.acceptors.push(acceptor);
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
        for &(endpoint, options) in &self.closed {
            let (listener, dispatcher) =
                (Listener::bind(endpoint, options), self.target.dispatcher.clone());
            match Acceptor::start((endpoint, options), listener, dispatcher) {
                Ok(acceptor) => self.acceptors.push(acceptor),
                Err(error) => tracing::error!("cannot accept hosts at {endpoint} again: {error}"),
            }
        }
        *self.target.listener_faults.lock().unwrap() =
            self.acceptors.iter().map(|it| it.fault.clone()).collect();
    }
}
