//! Asking a running target what it is doing. None of this waits for a worker or a drive.

use std::collections::BTreeSet;

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::Nqn;
use uuid::Uuid;

use crate::catalog::{Namespace, Subsystem};
use crate::export::Medium;
use crate::tally::Counters;
use crate::target::Target;
use crate::usage::HostKey;

/// A host's association with a subsystem.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ControllerInfo {
    /// The subsystem.
    pub subsystem: Nqn,
    /// The controller's ID.
    pub id: u16,
    /// The host.
    pub host: Nqn,
    /// The ID by which reservations know the host.
    pub host_id: Uuid,
    /// Whether it has proved a key.
    pub is_authenticated: bool,
    /// Where its admin queue comes from.
    pub peer: Endpoint,
    /// The listener of its admin queue.
    pub listener: Endpoint,
    /// How many I/O queues it has.
    pub io_queues: usize,
    /// Those and the admin queue.
    pub queues: Vec<QueueInfo>,
}

/// One connection of a controller.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueueInfo {
    /// 0 for the admin queue.
    pub id: u16,
    /// The core that serves it.
    pub core: usize,
}

/// Who is registered with a namespace, and who holds it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReservationInfo {
    /// Rises with each change of the registrants.
    pub generation: u32,
    /// Whether this outlasts a restart.
    pub persistent: bool,
    /// NVMe's number for the type of the reservation, if there is one.
    pub kind: Option<u8>,
    /// In the order of their host IDs.
    pub registrants: Vec<Registrant>,
}

/// A host that is registered with a namespace.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Registrant {
    /// Its host ID.
    pub host_id: Uuid,
    /// Its key.
    pub key: u64,
    /// Whether it holds the reservation.
    pub is_holder: bool,
}

impl Target {
    /// The hosts that are connected now, other than to the discovery service.
    pub fn controllers(&self) -> Vec<ControllerInfo> {
        let (contents, mut all) = (self.catalog.contents(), Vec::new());
        for subsystem in contents.subsystems.values().filter(|it| !it.nqn.is_discovery()) {
            for (controller, queues) in subsystem.roster.list() {
                let Some(&is_authenticated) = controller.is_authenticated.get() else { continue };
                let core = |worker: usize| self.plan.cores[worker];
                all.push(ControllerInfo {
                    subsystem: subsystem.nqn.clone(),
                    id: controller.id,
                    host: controller.host.nqn.clone(),
                    host_id: Uuid::from_bytes(controller.host.id),
                    is_authenticated,
                    peer: controller.host.peer,
                    listener: controller.port.endpoint,
                    io_queues: queues.range(1..).count(),
                    queues: Vec::from_iter(
                        queues
                            .iter()
                            .map(|(&id, place)| QueueInfo { id, core: core(place.worker) }),
                    ),
                });
            }
        }
        all
    }

    /// The connected hosts that have written to a namespace, or have read it in the last 30 s.
    pub fn users(&self, subsystem: &Nqn, nsid: u32) -> Vec<Nqn> {
        self.hosts(subsystem, nsid, Subsystem::users)
    }

    /// The connected hosts that have written to a namespace.
    pub fn writers(&self, subsystem: &Nqn, nsid: u32) -> Vec<Nqn> {
        self.hosts(subsystem, nsid, Subsystem::writers)
    }

    fn hosts(
        &self,
        subsystem: &Nqn,
        nsid: u32,
        list: fn(&Subsystem, &Namespace, Timestamp) -> Vec<HostKey>,
    ) -> Vec<Nqn> {
        let contents = self.catalog.contents();
        let Some(namespace) = contents.namespace(subsystem, nsid) else { return Vec::new() };
        let hosts = list(&contents.subsystems[subsystem], namespace, Timestamp::now());
        Vec::from_iter(BTreeSet::from_iter(hosts.into_iter().map(|(_, host)| host)))
    }

    /// Whether a flush of a namespace has failed, so that its cache has lost acknowledged writes.
    pub fn has_lost_writes(&self, subsystem: &Nqn, nsid: u32) -> bool {
        self.namespace(subsystem, nsid).is_ok_and(|it| it.gate.has_lost_writes())
    }

    /// The medium of a namespace, if this target has it. Its claim lasts as long as this copy.
    pub fn medium(&self, subsystem: &Nqn, nsid: u32) -> Option<Medium> {
        let storage = self.catalog.contents().namespace(subsystem, nsid)?.gate.rules().storage?;
        Some(storage.medium.clone())
    }

    /// The names of the drives whose health a namespace shows.
    pub fn drives(&self, subsystem: &Nqn, nsid: u32) -> Vec<String> {
        let contents = self.catalog.contents();
        let storage = contents.namespace(subsystem, nsid).and_then(|it| it.gate.rules().storage);
        storage.iter().flat_map(|it| &it.drives).map(|drive| drive.name().to_owned()).collect()
    }

    /// What a namespace has done. `None` if there is no such namespace.
    pub fn counters(&self, subsystem: &Nqn, nsid: u32) -> Option<Counters> {
        Some(Counters::sum([&self.catalog.contents().namespace(subsystem, nsid)?.tallies]))
    }

    /// What each host that is connected to a subsystem has done there.
    pub fn host_counters(&self, subsystem: &Nqn) -> Vec<(Nqn, Counters)> {
        let tenants = self.catalog.contents().subsystems.get(subsystem).map(|it| it.tenants.list());
        tenants
            .into_iter()
            .flatten()
            .map(|(host, it)| (host, Counters::sum([&it.tallies])))
            .collect()
    }

    /// The reservations of a namespace. `None` unless this target has its storage.
    pub fn reservations(&self, subsystem: &Nqn, nsid: u32) -> Option<ReservationInfo> {
        let rules = self.catalog.contents().namespace(subsystem, nsid)?.gate.rules();
        let it = rules.storage.and(Some(rules.reservations))?;
        let registrant = |(host, &key)| Registrant {
            is_holder: it.is_holder(host),
            host_id: Uuid::from_bytes(*host),
            key,
        };
        Some(ReservationInfo {
            generation: it.generation,
            persistent: it.persistent,
            kind: it.held.map(|(kind, _)| kind.0),
            registrants: it.keys.iter().map(registrant).collect(),
        })
    }
}
