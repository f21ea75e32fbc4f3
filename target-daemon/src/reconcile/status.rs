//! Gathering the status.

use std::collections::BTreeMap;
use std::path::PathBuf;

use farblock_backend::drive::health::{self, DriveReport};
use farblock_nvme::Nqn;
use farblock_target_api::status::{
    Caps, Controller, Counters, DefinedHost, Drive, Grant, Health, Host, HostNamespace, Incidents,
    KeyAge, Latency, Listener, Namespace, Queue, Referral, Registrant, Reservations, Role, Status,
    Subsystem,
};
use farblock_target_core::export::{self, Access, Limits, NamespaceExport, SubsystemExport};
use farblock_target_core::{Address, ControllerInfo, Endpoint, HostCounters, Incident};
use uuid::Uuid;

use super::served::Served;
use super::{Reconciler, by_subsystem};
use crate::volumes::ServedVolume;
use crate::{config, metrics};

impl Reconciler {
    pub(super) fn report(&self) -> Status {
        let (served, mut controllers) = (self.served(), self.target.controllers());
        controllers.sort_by_key(|controller| controller.id);
        let (by_subsystem, volumes) = (by_subsystem(&controllers), self.volumes.served());
        let subsystem = |(wanted, export): (&config::Subsystem, &SubsystemExport)| {
            let own = by_subsystem.get(&export.nqn).map_or(&[][..], Vec::as_slice);
            self.report_subsystem(&served, (wanted, export), own)
        };
        let volume = |it: &ServedVolume| {
            let mut report = subsystem((&it.described, &it.export));
            let namespace = &mut report.namespaces[0];
            (namespace.offline, namespace.used_bytes) = (it.offline.clone(), it.used_bytes);
            namespace.gateway = it.gateway;
            Subsystem { volume: Some(it.name.clone()), ..report }
        };
        let groups = served.config.ana_groups();
        let bound = served.config.listeners.iter().zip(&served.endpoints);
        let bound = bound.flat_map(|(wanted, own)| {
            (0..own.len().max(1)).map(move |position| (wanted, own.get(position).copied()))
        });
        let offline = self.target.offline_listeners();
        let listener = |(wanted, endpoint): (&config::Listener, Option<Endpoint>)| {
            let state =
                |&group: &u32| Some((group, self.target.ana_state(endpoint?, group)?.to_string()));
            let fault = match endpoint {
                Some(endpoint) => offline.iter().find(|it| it.0 == endpoint).map(|it| &it.1),
                None => served.unresolved.reason(&wanted.address),
            };
            Listener {
                address: endpoint.map_or(wanted.address.clone(), Into::into).to_string(),
                configured: wanted.address.to_string(),
                ana: groups
                    .iter()
                    .filter(|_| !wanted.is_discovery_only)
                    .filter_map(state)
                    .collect(),
                offline: fault.cloned(),
                discovery_only: wanted.is_discovery_only,
                tls: wanted.tls,
                tos: wanted.network.tos,
                ack_timeout: wanted.network.ack_timeout.map(|it| it.to_string()),
            }
        };
        let bounds = farblock_target_core::Latency::bounds();
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            config: served.config.file.as_ref().map(|file| file.display().to_string()),
            reload_error: self.reload_error.lock().unwrap().clone(),
            metrics_address: metrics::address(&self.metrics),
            drives: health::report().into_iter().map(drive_status).collect(),
            latency_bounds_us: bounds.map(|it| it.as_micros() as u64).collect(),
            listeners: bound.map(listener).collect(),
            referrals: served.referrals.iter().map(referral).collect(),
            pools: self.volumes.pools(),
            require_keys: served.config.require_keys,
            hosts: defined_hosts(&served, self.volumes.shared_hosts(), &controllers),
            subsystems: served
                .subsystems()
                .map(subsystem)
                .chain(volumes.iter().map(volume))
                .collect(),
            incidents: Incidents {
                refusals: self.target.incidents(Incident::Refusal),
                failed_authentications: self.target.incidents(Incident::FailedAuthentication),
                expired_keep_alives: self.target.incidents(Incident::ExpiredKeepAlive),
                empty_discoveries: self.target.incidents(Incident::EmptyDiscovery),
            },
        }
    }

    fn report_subsystem(
        &self,
        served: &Served,
        (wanted, export): (&config::Subsystem, &SubsystemExport),
        controllers: &[&ControllerInfo],
    ) -> Subsystem {
        let (nqn, limits) = (&export.nqn, &export.host_limits);
        let online = BTreeMap::from_iter(export.namespaces.iter().map(|it| (it.id, it)));
        let namespace = |it: &config::Namespace| {
            self.report_namespace(served, nqn, (it, online.get(&it.id).copied()))
        };
        let mut namespaces = Vec::from_iter(wanted.namespaces.iter().map(namespace));
        namespaces.sort_by_key(|it| it.id);
        // If several controllers share a host ID, the first gives the host's NQN.
        let names = BTreeMap::from_iter(controllers.iter().rev().map(|it| (it.host_id, &it.host)));
        let reservations = namespaces.iter_mut().flat_map(|it| &mut it.reservations);
        for registrant in reservations.flat_map(|it| &mut it.registrants) {
            registrant.host_nqn = names.get(&registrant.host_id).map(ToString::to_string);
        }
        let host = |(host, own): (Nqn, HostCounters)| Host {
            nqn: host.to_string(),
            caps: caps(limits.of(&host)),
            counters: counters(own.total),
            namespaces: own
                .namespaces
                .into_iter()
                .map(|(id, it)| HostNamespace { id, counters: counters(it) })
                .collect(),
        };
        let grant = |(host, it): (&Nqn, &config::Grant)| {
            let grant = Grant {
                key_file: shown(&it.key_files.dhchap),
                controller_key_file: shown(&it.key_files.controller),
                tls_key_file: shown(&it.key_files.tls),
                allow_no_key: it.allow_no_key,
                key_error: export.grants[host].suspended.clone(),
                namespaces: it.namespaces.clone(),
                read_only: it.read_only,
            };
            (host.to_string(), grant)
        };
        let role = if served.promoted.contains(nqn) { Role::Active } else { Role::Standby };
        let own_caps = |host: &Nqn| (host.to_string(), caps(limits.of(host)));
        Subsystem {
            nqn: nqn.to_string(),
            serial: export.serial.clone(),
            volume: None,
            role: wanted.is_promotable.then_some(role),
            allow_any_host: export.access == Access::AnyHost,
            hosts: match &export.access {
                Access::AnyHost => Vec::new(),
                Access::Hosts(hosts) => hosts.iter().map(ToString::to_string).collect(),
            },
            groups: wanted.groups().cloned().collect(),
            listeners: export
                .listeners
                .as_ref()
                .map(|all| all.iter().map(ToString::to_string).collect()),
            each_host_limits: caps(limits.each),
            host_limits: limits.own.keys().map(own_caps).collect(),
            grants: wanted.grants.iter().map(grant).collect(),
            namespaces,
            connected_hosts: self.target.host_counters(nqn).into_iter().map(host).collect(),
            controllers: controllers.iter().copied().map(controller).collect(),
            withheld: self.withheld_reasons(served, nqn),
        }
    }

    pub(super) fn report_namespace(
        &self,
        served: &Served,
        nqn: &Nqn,
        (wanted, export): (&config::Namespace, Option<&NamespaceExport>),
    ) -> Namespace {
        let id = wanted.id;
        let nguid = export.map(|it| Uuid::from_bytes(it.nguid)).filter(|it| !it.is_nil());
        Namespace {
            id,
            path: wanted.label(),
            offline: served.offline.get(&(nqn.clone(), id)).map(ToString::to_string),
            uuid: export.map(|it| it.uuid),
            nguid: nguid.map(|it| it.simple().to_string()),
            size_bytes: export.map_or(0, |it| it.geometry.bytes()),
            used_bytes: None,
            block_size: export.map_or(0, |it| it.geometry.block_bytes),
            read_only: wanted.read_only,
            write_cache: config::write_cache_name(wanted.write_cache).to_owned(),
            ana_group: wanted.ana_group,
            gateway: None,
            drives: self.target.drives(nqn, id),
            active: self.target.is_active(nqn, id),
            caps: caps(wanted.limits),
            max_depth: wanted.max_depth.get(),
            reservations: self.target.reservations(nqn, id).as_deref().map(reservations),
            counters: counters(self.target.counters(nqn, id).unwrap_or_default()),
        }
    }
}

/// The hosts of the file in its order, the deleted hosts, and then those of pools in Ceph.
fn defined_hosts(
    served: &Served,
    shared: Vec<DefinedHost>,
    controllers: &[ControllerInfo],
) -> Vec<DefinedHost> {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    controllers.iter().for_each(|it| by_host.entry(it.host.as_str()).or_default().push(it.key));
    let report = |nqn: &Nqn| {
        let (wanted, loaded) = (served.config.hosts.get(nqn), &served.hosts.by_nqn[nqn]);
        let files = wanted.map(|it| it.key_files.clone()).unwrap_or_default();
        DefinedHost {
            nqn: nqn.to_string(),
            name: loaded.name.clone(),
            groups: served.config.hosts.groups_of(nqn).to_vec(),
            key_file: shown(&files.dhchap),
            controller_key_file: shown(&files.controller),
            tls_key_file: shown(&files.tls),
            pool: None,
            key_error: loaded.suspended.clone(),
            rotating: loaded.keys.is_rotating(),
            controllers: 0,
            old_key_controllers: 0,
        }
    };
    let with_counts = |host: DefinedHost| {
        let ages = by_host.get(&*host.nqn).map_or(&[][..], Vec::as_slice);
        let old = ages.iter().flatten().filter(|&&age| age != export::KeyAge::Current);
        DefinedHost { controllers: ages.len(), old_key_controllers: old.count(), ..host }
    };
    let defined = served.config.hosts.iter().map(|it| &it.nqn);
    let own = defined.chain(served.deleted_hosts().map(|it| it.0)).map(report);
    own.chain(shared).map(with_counts).collect()
}

fn shown(file: &Option<PathBuf>) -> Option<String> {
    file.as_ref().map(|file| file.display().to_string())
}

fn referral((configured, endpoints): &(Address, Vec<Endpoint>)) -> Referral {
    let addresses = endpoints.iter().map(ToString::to_string).collect();
    Referral { configured: configured.to_string(), addresses }
}

fn controller(it: &ControllerInfo) -> Controller {
    Controller {
        id: it.id,
        host_nqn: it.host.to_string(),
        host_id: it.host_id,
        authenticated: it.is_authenticated,
        encrypted: it.is_encrypted,
        key: it.key.map(|age| match age {
            export::KeyAge::Current => KeyAge::Current,
            export::KeyAge::Old => KeyAge::Old,
            export::KeyAge::Removed => KeyAge::Removed,
        }),
        transport: it.peer.transport.to_string(),
        peer: it.peer.socket.to_string(),
        listener: it.listener.to_string(),
        io_queues: it.io_queues,
        queues: it.queues.iter().map(|it| Queue { id: it.id, core: it.core }).collect(),
    }
}

fn reservations(it: &farblock_target_core::Reservations) -> Reservations {
    let registrant = |(host, key)| Registrant {
        holder: it.is_holder(host),
        host_id: Uuid::from_bytes(*host),
        host_nqn: None,
        key: format!("{key:#x}"),
    };
    let (kind, registrants) =
        (it.held.map(|held| held.0.0), it.keys.iter().map(registrant).collect());
    Reservations { kind, generation: it.generation, persistent: it.persistent, registrants }
}

fn caps(limits: Limits) -> Caps {
    Caps { max_iops: limits.iops, max_bandwidth: limits.bytes_per_second }
}

fn counters(counters: farblock_target_core::Counters) -> Counters {
    Counters {
        reads: counters.reads,
        writes: counters.writes,
        bytes_read: counters.bytes_read,
        bytes_written: counters.bytes_written,
        media_errors: counters.media_errors,
        read_latency: latency(counters.read_latency),
        write_latency: latency(counters.write_latency),
        wait_us: counters.wait_time.as_micros() as u64,
        drive_us: counters.drive_time.as_micros() as u64,
    }
}

fn latency(latency: farblock_target_core::Latency) -> Latency {
    let used = latency.counts().iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
    let total_us = latency.total().as_micros() as u64;
    Latency { counts: latency.counts()[..used].into(), total_us }
}

fn drive_status(DriveReport { name, model, serial, error, health: log }: DriveReport) -> Drive {
    let narrow = |count: u128| count.try_into().unwrap_or(u64::MAX);
    let health = log.map(|log| Health {
        critical_warnings: health::warnings(log.warnings).into_iter().map(Into::into).collect(),
        celsius: (log.kelvin != 0).then(|| i32::from(log.kelvin.get()) - 273),
        spare_percent: log.spare_percent,
        used_percent: log.used_percent,
        power_on_hours: narrow(log.power_on_hours.get()),
        media_errors: narrow(log.media_errors.get()),
    });
    Drive { name, model, serial, error, health }
}
