//! Asking a running target what it is doing. None of this waits for a worker or a drive.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farblock_backend::Backend;
use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::{KeyAge, Nqn, Nsid, Qid};
use uuid::Uuid;

use super::Target;
use crate::ids::HostKey;
use crate::namespace::usage::Usage;
use crate::reservations::Reservations;
use crate::stats::{Counters, HostCounters, Incident};

/// A host's association with a subsystem.
#[derive(Clone, Debug)]
pub struct ControllerInfo {
    pub subsystem: Nqn,
    /// The CNTLID.
    pub id: u16,
    pub host: Nqn,
    /// The ID by which reservations know the host.
    pub host_id: Uuid,
    pub is_authenticated: bool,
    /// The admin queue has TLS.
    pub is_encrypted: bool,
    /// How the key that the admin queue has last proved stands among the host's keys now.
    pub key: Option<KeyAge>,
    /// The address that the admin queue comes from.
    pub peer: Endpoint,
    /// The listener of the admin queue.
    pub listener: Endpoint,
    pub io_queues: usize,
    pub queues: Vec<QueueInfo>,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueInfo {
    /// The QID, which is 0 for the admin queue.
    pub id: u16,
    pub core: usize,
}

impl Target {
    /// The hosts that are connected now, other than to the discovery service.
    pub fn controllers(&self) -> Vec<ControllerInfo> {
        let (config, mut all) = (self.shared.snapshot(), Vec::new());
        for subsystem in config.subsystems.values().filter(|it| !it.nqn.is_discovery()) {
            for (controller, queues) in subsystem.controllers.list() {
                let Some(&is_authenticated) = controller.is_authenticated.get() else { continue };
                let keys = config.keys_of(subsystem, &controller.host.nqn);
                let cores = queues.iter().map(|(id, queue)| (id.0, self.plan.cores[queue.worker]));
                all.push(ControllerInfo {
                    subsystem: subsystem.nqn.clone(),
                    id: controller.id.0,
                    host: controller.host.nqn.clone(),
                    host_id: Uuid::from_bytes(controller.host.id),
                    is_authenticated,
                    is_encrypted: controller.is_encrypted.load(Relaxed),
                    key: controller.key.lock().unwrap().as_ref().map(|key| keys.age_of(key)),
                    peer: controller.host.peer,
                    listener: controller.port.endpoint,
                    io_queues: queues.range(Qid(1)..).count(),
                    queues: cores.map(|(id, core)| QueueInfo { id, core }).collect(),
                });
            }
        }
        all
    }

    /// The connected hosts that have written to a namespace, or have read it in the last 30 s.
    pub fn users(&self, subsystem: &Nqn, nsid: u32) -> Vec<Nqn> {
        let now = Timestamp::now();
        self.hosts(subsystem, nsid, |it, host| it.has_written(host) || it.has_just_read(host, now))
    }

    /// The hosts that are connected to a subsystem.
    pub fn connected_hosts(&self, subsystem: &Nqn, nsid: u32) -> Vec<Nqn> {
        self.hosts(subsystem, nsid, |_, _| true)
    }

    /// The connected hosts that have written to a namespace.
    pub fn writers(&self, subsystem: &Nqn, nsid: u32) -> Vec<Nqn> {
        self.hosts(subsystem, nsid, Usage::has_written)
    }

    fn hosts(&self, nqn: &Nqn, nsid: u32, is_meant: impl Fn(&Usage, &HostKey) -> bool) -> Vec<Nqn> {
        let Ok(subsystem) = self.subsystem(nqn) else { return Vec::new() };
        let Ok(namespace) = subsystem.namespace(Nsid(nsid)) else { return Vec::new() };
        let mut hosts = subsystem.controllers.connected_hosts(Timestamp::now());
        hosts.retain(|host| is_meant(&namespace.state.usage, host));
        Vec::from_iter(BTreeSet::from_iter(hosts.into_iter().map(|(_, host)| host)))
    }

    /// The backend of a namespace, if this target has it. The drive stays locked as long as this
    /// copy exists.
    pub fn backend(&self, subsystem: &Nqn, nsid: u32) -> Option<Arc<dyn Backend>> {
        Some(self.namespace(subsystem, nsid).ok()?.state.access().storage?.backend.clone())
    }

    /// The names of the drives whose health a namespace shows.
    pub fn drives(&self, subsystem: &Nqn, nsid: u32) -> Vec<String> {
        let storage = self.namespace(subsystem, nsid).ok().and_then(|it| it.state.access().storage);
        storage.iter().flat_map(|it| &it.drives).map(|drive| drive.name().to_owned()).collect()
    }

    /// What a namespace has done. `None` if there is no such namespace.
    pub fn counters(&self, subsystem: &Nqn, nsid: u32) -> Option<Counters> {
        Some(Counters::sum([&self.namespace(subsystem, nsid).ok()?.stats]))
    }

    /// What each host that is connected to a subsystem has done there.
    pub fn host_counters(&self, subsystem: &Nqn) -> Vec<(Nqn, HostCounters)> {
        let tenants = self.shared.snapshot().subsystems.get(subsystem).map(|it| it.tenants.list());
        tenants.into_iter().flatten().map(|(host, it)| (host, it.stats.counters())).collect()
    }

    /// How often something has happened since the target started.
    pub fn incidents(&self, incident: Incident) -> u64 {
        self.shared.incidents.get(incident)
    }

    /// The reservations of a namespace. `None` unless this target has its storage.
    pub fn reservations(&self, subsystem: &Nqn, nsid: u32) -> Option<Arc<Reservations>> {
        let access = self.namespace(subsystem, nsid).ok()?.state.access();
        access.storage.and(Some(access.reservations))
    }
}
