//! How many connections there are, whose they are, and whether there is room for another.
//!
//! A connection starts as a stranger, known only by its address, and is a host's once a subsystem has
//! let it in. Anyone may use the discovery service under any name, so its connections stay strangers.
//! The two kinds have separate places, so that no stranger takes a host's.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use farblock_nvme::Nqn;

const DEFAULT_CONNECTIONS: usize = 1 << 18;

/// Fewer, if these would take more than half of the descriptors.
const DEFAULT_HOST_CONNECTIONS: usize = 1 << 14;

/// Likewise.
const MOST_STRANGERS: usize = 1 << 14;

/// The part of the strangers' places that one address may have, and the most that this comes to.
const ADDRESS_PART: usize = 4;
const MOST_FROM_AN_ADDRESS: usize = 1024;

/// What an address may have once half of those places are taken.
const FROM_AN_ADDRESS_IN_A_CROWD: usize = 4;

/// The last descriptors that connections may have serve only to tell hosts that they are refused.
const DESCRIPTORS_FOR_REFUSALS: usize = 8;

/// Whom a connection, and the memory that it holds, count against.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Party {
    Stranger(IpAddr),
    /// One that has proved its key is kept apart from any that only gives its name.
    Host {
        nqn: Nqn,
        is_authenticated: bool,
    },
}

/// The limit that leaves no room.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Full {
    #[error("the target has {0} connections, which is its limit. Raise max_connections")]
    Target(usize),
    #[error("it has {0} connections, which is a host's limit. Raise max_host_connections")]
    Host(usize),
    #[error("{0} connections have yet to join a subsystem, which is the limit")]
    Strangers(usize),
    #[error("{0} connections from its address have yet to join a subsystem, which is the limit")]
    Address(usize),
    #[error(
        "the target is at its limit of {0} open files. Raise that with `ulimit -n` or LimitNOFILE"
    )]
    Descriptors(usize),
}

/// How near a new connection is to the limit on open files.
#[derive(Clone, Copy)]
pub(crate) struct Descriptors {
    pub limit: usize,
    /// The number of its own, if it has one. The kernel gives out the lowest that is free, so all
    /// below it are in use, whatever for.
    pub own: Option<usize>,
}

impl Descriptors {
    pub(crate) const AMPLE: Self = Self { limit: usize::MAX, own: None };

    /// The rest are kept for the control socket, state files, drives and RDMA devices.
    fn for_connections(self) -> usize {
        self.limit.saturating_sub((self.limit / 8).clamp(48, 2048))
    }

    fn leave(self, spare: usize) -> bool {
        self.own.is_none_or(|own| own + spare < self.for_connections())
    }
}

pub(crate) struct Census {
    most: usize,
    most_for_a_host: Option<usize>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    strangers: usize,
    of_hosts: usize,
    by_party: BTreeMap<Party, usize>,
}

impl Counts {
    fn of(&self, party: &Party) -> usize {
        self.by_party.get(party).copied().unwrap_or(0)
    }

    fn of_its_kind(&mut self, party: &Party) -> &mut usize {
        match party {
            Party::Stranger(_) => &mut self.strangers,
            Party::Host { .. } => &mut self.of_hosts,
        }
    }
}

/// One connection's place. Dropping it frees that.
pub(crate) struct Seat {
    census: Arc<Census>,
    pub party: Party,
    descriptors: Descriptors,
}

impl Census {
    pub(crate) fn new(most: Option<usize>, most_for_a_host: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            most: most.unwrap_or(DEFAULT_CONNECTIONS),
            most_for_a_host,
            counts: Mutex::default(),
        })
    }

    /// A place for a connection that has just come from `address`.
    pub(crate) fn admit(
        self: &Arc<Self>,
        address: IpAddr,
        descriptors: Descriptors,
    ) -> Result<Seat, Full> {
        let (mut counts, party) = (self.counts.lock().unwrap(), Party::Stranger(address));
        let places = MOST_STRANGERS.min(descriptors.for_connections() / 2);
        let for_its_address = match counts.strangers < places / 2 {
            true => MOST_FROM_AN_ADDRESS.min(places.div_ceil(ADDRESS_PART)),
            false => FROM_AN_ADDRESS_IN_A_CROWD,
        };
        if !descriptors.leave(0) || places == 0 {
            Err(Full::Descriptors(descriptors.limit))
        } else if counts.of(&party) >= for_its_address {
            Err(Full::Address(counts.of(&party)))
        } else if counts.strangers >= places {
            Err(Full::Strangers(counts.strangers))
        } else {
            Ok(self.seat(&mut counts, party, descriptors))
        }
    }

    fn seat(self: &Arc<Self>, counts: &mut Counts, party: Party, descriptors: Descriptors) -> Seat {
        *counts.of_its_kind(&party) += 1;
        *counts.by_party.entry(party.clone()).or_default() += 1;
        Seat { census: self.clone(), party, descriptors }
    }
}

impl Seat {
    /// Whether its connection has proved its host's key.
    pub(crate) fn is_authenticated(&self) -> bool {
        matches!(self.party, Party::Host { is_authenticated: true, .. })
    }

    /// A place for the same connection as one of `host`'s.
    pub(crate) fn for_host(&self, host: &Nqn, is_authenticated: bool) -> Result<Self, Full> {
        let Self { census, descriptors, .. } = self;
        let party = Party::Host { nqn: host.clone(), is_authenticated };
        let mut counts = census.counts.lock().unwrap();
        let half = descriptors.own.map_or(usize::MAX, |_| descriptors.for_connections() / 2);
        let most_for_it = census.most_for_a_host.unwrap_or(DEFAULT_HOST_CONNECTIONS.min(half));
        if counts.of(&party) >= most_for_it {
            Err(Full::Host(most_for_it))
        } else if counts.of_hosts >= census.most {
            Err(Full::Target(census.most))
        } else if !descriptors.leave(DESCRIPTORS_FOR_REFUSALS) {
            Err(Full::Descriptors(descriptors.limit))
        } else {
            Ok(census.seat(&mut counts, party, *descriptors))
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.census.counts.lock().unwrap();
        *counts.of_its_kind(&self.party) -= 1;
        match counts.by_party.get_mut(&self.party) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.by_party.remove(&self.party),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;
    use std::net::Ipv4Addr;

    use super::*;

    fn admit(census: &Arc<Census>, address: u32) -> Result<Seat, Full> {
        census.admit(Ipv4Addr::from(address).into(), Descriptors::AMPLE)
    }

    #[test]
    fn by_default_four_thousand_hosts_have_room_for_64_queues_each() {
        let census = Census::new(None, None);
        let seats = Vec::from_iter((0..4000).flat_map(|host| {
            let (nqn, stranger) = (format!("host{host}").parse().unwrap(), admit(&census, host));
            Vec::from_iter(
                (0..65).map(|_| stranger.as_ref().unwrap().for_host(&nqn, false).unwrap()),
            )
        }));
        drop(seats);
        let counts = census.counts.lock().unwrap();
        assert_eq!((counts.strangers, counts.of_hosts, counts.by_party.len()), (0, 0, 0));
    }

    #[test]
    fn by_default_a_host_leaves_half_of_the_descriptors() {
        let descriptors = Descriptors { limit: 1024, own: Some(20) };
        let stranger =
            Census::new(None, None).admit(Ipv4Addr::LOCALHOST.into(), descriptors).unwrap();
        let seats =
            Vec::from_iter(iter::from_fn(|| stranger.for_host(&"a".parse().unwrap(), false).ok()));
        assert_eq!(seats.len(), (1024 - 128) / 2);
    }

    #[test]
    fn a_hosts_name_without_its_key_takes_none_of_its_places() {
        let (stranger, nqn) =
            (admit(&Census::new(None, Some(1)), 1).unwrap(), "a".parse().unwrap());
        let _namesake = stranger.for_host(&nqn, false).unwrap();
        assert_eq!(stranger.for_host(&nqn, false).err(), Some(Full::Host(1)));
        assert!(stranger.for_host(&nqn, true).is_ok());
    }

    #[test]
    fn it_takes_thousands_of_addresses_to_fill_the_strangers_places() {
        let census = Census::new(None, None);
        let fill = |address| Vec::from_iter(iter::from_fn(|| admit(&census, address).ok()));
        let crowd = Vec::from_iter((0..).map(fill).take_while(|seats| !seats.is_empty()));
        assert_eq!((crowd[7].len(), crowd[8].len(), crowd.len()), (1024, 4, 8 + 2048));
        assert_eq!(admit(&census, u32::MAX).err(), Some(Full::Strangers(16_384)));
        assert!(crowd[0][0].for_host(&"host".parse().unwrap(), false).is_ok());
    }
}
