//! The limits on connections: in all, for each host, and for each address.
//!
//! A connection starts unbound, known only by its address. It counts as a host's once a subsystem
//! has let it in. Anyone may use the discovery service under any name, so those connections stay
//! unbound. The two kinds have separate limits, so that unbound connections cannot crowd out a
//! host's.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use farblock_nvme::Nqn;

use crate::subsystem::keys::TlsPeer;

const DEFAULT_CONNECTIONS: usize = 1 << 18;

/// The default limit for one host. It is lower where this would take over half of the descriptors.
const DEFAULT_HOST_CONNECTIONS: usize = 1 << 14;

/// The most unbound connections. The limit is lower where this would take over half of the
/// descriptors.
const MAX_UNBOUND: usize = 1 << 14;

/// One address may have a quarter of the unbound connections, up to `MAX_PER_ADDRESS`.
const ADDRESS_DIVISOR: usize = 4;
const MAX_PER_ADDRESS: usize = 1024;

/// The limit for one address once half of the unbound connections are in use.
const MAX_PER_ADDRESS_WHEN_BUSY: usize = 4;

/// The last few descriptors are used only to tell hosts that they are refused.
const DESCRIPTORS_FOR_REFUSALS: usize = 8;

/// Whom a connection, and the memory that it holds, count against.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Peer {
    Unbound(IpAddr),
    /// A host that has authenticated is counted apart from any that only gives the same name.
    Host {
        nqn: Nqn,
        is_authenticated: bool,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitReached {
    #[error("the target has {0} connections, which is its limit. Raise max_connections")]
    Target(usize),
    #[error("it has {0} connections, which is a host's limit. Raise max_host_connections")]
    Host(usize),
    #[error("{0} connections have yet to join a subsystem, which is the limit")]
    Unbound(usize),
    #[error("{0} connections from its address have yet to join a subsystem, which is the limit")]
    Address(usize),
    #[error(
        "the target is at its limit of {0} open files. Raise that with `ulimit -n` or LimitNOFILE"
    )]
    Descriptors(usize),
}

/// How near a new connection is to the limit on open files.
#[derive(Clone, Copy)]
pub struct Descriptors {
    pub limit: usize,
    /// The connection's own descriptor, if it has one. The kernel gives out the lowest free number,
    /// so all below it are in use.
    pub own: Option<usize>,
}

impl Descriptors {
    /// How many descriptors connections may use. The rest are kept for the control socket, state
    /// files, drives and RDMA devices.
    fn for_connections(self) -> usize {
        self.limit.saturating_sub((self.limit / 8).clamp(48, 2048))
    }

    fn leave(self, spare: usize) -> bool {
        self.own.is_none_or(|own| own + spare < self.for_connections())
    }
}

/// Counts a target's connections, and decides whether there is room for another.
pub struct ConnectionLimits {
    max_connections: usize,
    max_host_connections: Option<usize>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    unbound: usize,
    of_hosts: usize,
    by_peer: BTreeMap<Peer, usize>,
}

impl Counts {
    fn of(&self, peer: &Peer) -> usize {
        self.by_peer.get(peer).copied().unwrap_or(0)
    }

    fn of_its_kind(&mut self, peer: &Peer) -> &mut usize {
        match peer {
            Peer::Unbound(_) => &mut self.unbound,
            Peer::Host { .. } => &mut self.of_hosts,
        }
    }
}

/// Counts one connection against the limits, until it is dropped.
pub struct ConnectionPermit {
    limits: Arc<ConnectionLimits>,
    pub(crate) peer: Peer,
    /// What its TLS handshake has shown, until its queue takes that.
    pub(crate) tls: Option<Arc<TlsPeer>>,
    descriptors: Descriptors,
}

impl ConnectionLimits {
    /// `None` stands for the default limit.
    pub fn new(max_connections: Option<usize>, max_host_connections: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            max_connections: max_connections.unwrap_or(DEFAULT_CONNECTIONS),
            max_host_connections,
            counts: Mutex::default(),
        })
    }

    /// A permit for a connection that has just arrived from `address`.
    pub fn admit(
        self: &Arc<Self>,
        address: IpAddr,
        descriptors: Descriptors,
    ) -> Result<ConnectionPermit, LimitReached> {
        let (mut counts, peer) = (self.counts.lock().unwrap(), Peer::Unbound(address));
        let unbound_limit = MAX_UNBOUND.min(descriptors.for_connections() / 2);
        let address_limit = match counts.unbound < unbound_limit / 2 {
            true => MAX_PER_ADDRESS.min(unbound_limit.div_ceil(ADDRESS_DIVISOR)),
            false => MAX_PER_ADDRESS_WHEN_BUSY,
        };
        if !descriptors.leave(0) || unbound_limit == 0 {
            Err(LimitReached::Descriptors(descriptors.limit))
        } else if counts.of(&peer) >= address_limit {
            Err(LimitReached::Address(counts.of(&peer)))
        } else if counts.unbound >= unbound_limit {
            Err(LimitReached::Unbound(counts.unbound))
        } else {
            Ok(self.permit(&mut counts, peer, descriptors))
        }
    }

    fn permit(
        self: &Arc<Self>,
        counts: &mut Counts,
        peer: Peer,
        descriptors: Descriptors,
    ) -> ConnectionPermit {
        *counts.of_its_kind(&peer) += 1;
        *counts.by_peer.entry(peer.clone()).or_default() += 1;
        ConnectionPermit { limits: self.clone(), peer, tls: None, descriptors }
    }
}

impl ConnectionPermit {
    pub(crate) fn is_authenticated(&self) -> bool {
        matches!(self.peer, Peer::Host { is_authenticated: true, .. })
    }

    /// A permit for the same connection, counted against `host`.
    pub(crate) fn for_host(
        &self,
        host: &Nqn,
        is_authenticated: bool,
    ) -> Result<Self, LimitReached> {
        let Self { limits, descriptors, .. } = self;
        let peer = Peer::Host { nqn: host.clone(), is_authenticated };
        let mut counts = limits.counts.lock().unwrap();
        let half = descriptors.own.map_or(usize::MAX, |_| descriptors.for_connections() / 2);
        let host_limit = limits.max_host_connections.unwrap_or(DEFAULT_HOST_CONNECTIONS.min(half));
        if counts.of(&peer) >= host_limit {
            Err(LimitReached::Host(host_limit))
        } else if counts.of_hosts >= limits.max_connections {
            Err(LimitReached::Target(limits.max_connections))
        } else if !descriptors.leave(DESCRIPTORS_FOR_REFUSALS) {
            Err(LimitReached::Descriptors(descriptors.limit))
        } else {
            Ok(limits.permit(&mut counts, peer, *descriptors))
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.limits.counts.lock().unwrap();
        *counts.of_its_kind(&self.peer) -= 1;
        match counts.by_peer.get_mut(&self.peer) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.by_peer.remove(&self.peer),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;
    use std::net::Ipv4Addr;

    use super::*;

    fn admit(
        limits: &Arc<ConnectionLimits>,
        address: u32,
    ) -> Result<ConnectionPermit, LimitReached> {
        limits.admit(Ipv4Addr::from(address).into(), Descriptors { limit: usize::MAX, own: None })
    }

    #[test]
    fn by_default_four_thousand_hosts_have_room_for_64_queues_each() {
        let limits = ConnectionLimits::new(None, None);
        let permits = Vec::from_iter((0..4000).flat_map(|host| {
            let (nqn, unbound) = (format!("host{host}").parse().unwrap(), admit(&limits, host));
            Vec::from_iter(
                (0..65).map(|_| unbound.as_ref().unwrap().for_host(&nqn, false).unwrap()),
            )
        }));
        drop(permits);
        let counts = limits.counts.lock().unwrap();
        assert_eq!((counts.unbound, counts.of_hosts, counts.by_peer.len()), (0, 0, 0));
    }

    #[test]
    fn by_default_a_host_leaves_half_of_the_descriptors() {
        let descriptors = Descriptors { limit: 1024, own: Some(20) };
        let unbound = ConnectionLimits::new(None, None)
            .admit(Ipv4Addr::LOCALHOST.into(), descriptors)
            .unwrap();
        let permits =
            Vec::from_iter(iter::from_fn(|| unbound.for_host(&"a".parse().unwrap(), false).ok()));
        assert_eq!(permits.len(), (1024 - 128) / 2);
    }

    #[test]
    fn a_hosts_name_without_its_key_uses_none_of_its_connections() {
        let (unbound, nqn) =
            (admit(&ConnectionLimits::new(None, Some(1)), 1).unwrap(), "a".parse().unwrap());
        let _namesake = unbound.for_host(&nqn, false).unwrap();
        assert_eq!(unbound.for_host(&nqn, false).err(), Some(LimitReached::Host(1)));
        assert!(unbound.for_host(&nqn, true).is_ok());
    }

    #[test]
    fn it_takes_thousands_of_addresses_to_use_up_the_unbound_connections() {
        let limits = ConnectionLimits::new(None, None);
        let fill = |address| Vec::from_iter(iter::from_fn(|| admit(&limits, address).ok()));
        let by_address = Vec::from_iter((0..).map(fill).take_while(|permits| !permits.is_empty()));
        assert_eq!(
            (by_address[7].len(), by_address[8].len(), by_address.len()),
            (1024, 4, 8 + 2048)
        );
        assert_eq!(admit(&limits, u32::MAX).err(), Some(LimitReached::Unbound(16_384)));
        assert!(by_address[0][0].for_host(&"host".parse().unwrap(), false).is_ok());
    }
}
