//! Which metrics there are. `docs/reference/monitoring.md` lists them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, iter};

use farblock_backend::drive::health::WARNINGS;
use farblock_target_api::cluster::Cluster;
use farblock_target_api::status::{
    Caps, Counters, DefinedHost, Drive, Grant, Latency, Namespace, Status, Subsystem,
};
use farblock_target_api::volume::Pool;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use Value::{Counter, Gauge, Histogram, Microseconds};

const LOCKED_OUT: &str = "1 if its key files are of no use";

/// Most samples of a namespace have the same labels, and share them.
type Labels = Arc<Vec<(&'static str, String)>>;

#[derive(Debug)]
enum Value {
    Gauge(f64),
    Counter(u64),
    /// A counter of time, which is given in seconds.
    Microseconds(u64),
    Histogram(Latency),
}

#[derive(Debug)]
struct Scrape {
    /// The samples of each metric, by its name and its help.
    families: BTreeMap<(String, &'static str), Vec<(Labels, Value)>>,
    bounds: Vec<f64>,
}

pub fn text(status: Status) -> String {
    let bounds = status.latency_bounds_us.iter().map(|&bound| bound as f64 / 1e6);
    let bounds = bounds.chain([f64::INFINITY]).collect();
    let mut scrape = Scrape { families: BTreeMap::new(), bounds };
    scrape.daemon(&status);
    let (mut registry, mut text) = (Registry::with_prefix("farblock"), String::new());
    registry.register_collector(Box::new(scrape));
    prometheus_text::encode(&mut text, &registry).expect("a string takes anything");
    text
}

impl Scrape {
    fn daemon(&mut self, status: &Status) {
        let none = Labels::default();
        let version = with(&none, "version", &status.version);
        self.add("build_info", "The version of farblockd", &version, Gauge(1.0));
        let refused = flag(status.reload_error.is_some());
        self.add("reload_failed", "1 if the last reload was refused", &none, refused);
        let it = status.incidents;
        for (name, help, count) in [
            ("refusals", "Connections that were refused", it.refusals),
            (
                "failed_authentications",
                "Queues that did not prove their key",
                it.failed_authentications,
            ),
            (
                "expired_keep_alives",
                "Controllers dropped for their silence",
                it.expired_keep_alives,
            ),
            ("empty_discoveries", "Discoveries that offered a host nothing", it.empty_discoveries),
        ] {
            self.add(name, help, &none, Counter(count));
        }
        for listener in &status.listeners {
            let address = with(&none, "listener", &listener.address);
            let help = "1 if its address, link or RDMA device is missing";
            self.add("listener_offline", help, &address, flag(listener.offline.is_some()));
            for (group, state) in &listener.ana {
                let own = with(&with(&address, "group", group), "state", state);
                self.add("ana_info", "The state of an ANA group at a listener", &own, Gauge(1.0));
            }
        }
        let hosts = BTreeMap::from_iter(status.hosts.iter().rev().map(|it| (&it.nqn, it)));
        hosts.into_values().for_each(|host| self.host(host));
        status.pools.iter().for_each(|pool| self.pool(pool));
        status.subsystems.iter().for_each(|subsystem| self.subsystem(subsystem));
        status.drives.iter().for_each(|drive| self.drive(drive));
    }

    fn host(&mut self, host: &DefinedHost) {
        let labels = with(&Labels::default(), "host", &host.nqn);
        if let Some(name) = &host.name {
            self.add("host_info", "Its short name", &with(&labels, "name", name), Gauge(1.0));
        }
        if host.key_file.is_some() || host.tls_key_file.is_some() || host.key_error.is_some() {
            self.add("host_locked_out", LOCKED_OUT, &labels, flag(host.key_error.is_some()));
        }
    }

    fn pool(&mut self, it: &Pool) {
        let labels = with(&Labels::default(), "pool", &it.name);
        let mut add = |name, help, value| self.add(name, help, &labels, value);
        add("pool_offline", "1 if it cannot be opened", flag(it.offline.is_some()));
        if it.offline.is_none() {
            add("pool_size_bytes", "Its size", Gauge(it.size_bytes as f64));
            add("pool_used_bytes", "What is allocated in it", Gauge(it.used_bytes as f64));
            add(
                "pool_provisioned_bytes",
                "The sum of its volumes' sizes",
                Gauge(it.provisioned_bytes as f64),
            );
            let help = "The part of its metadata or inodes that is used";
            add("pool_metadata_used_ratio", help, Gauge(it.metadata_used_ratio));
            add(
                "pool_warnings",
                "The things in it that need the operator",
                Gauge(it.warnings.len() as f64),
            );
        }
        it.cluster.iter().for_each(|cluster| self.cluster(cluster, &labels));
    }

    fn cluster(&mut self, it: &Cluster, pool: &Labels) {
        let unserved = it.groups.iter().filter(|group| group.gateway.is_none()).count();
        let mut add = |name, help, value| self.add(name, help, pool, value);
        add(
            "pool_lease_lapsed",
            "1 if this gateway is out of touch with Ceph",
            flag(!it.has_lease),
        );
        add(
            "pool_takeovers",
            "Clients that this gateway has had blocklisted",
            Counter(it.takeovers),
        );
        add("pool_expulsions", "Times that this gateway was expelled", Counter(it.expulsions));
        add("pool_unserved_groups", "Groups that no gateway serves", Gauge(unserved as f64));
        for gateway in &it.gateways {
            let labels = with(&with(pool, "gateway", gateway.number), "name", &gateway.name);
            self.add(
                "gateway_groups",
                "The groups that it serves",
                &labels,
                Gauge(gateway.groups.len() as f64),
            );
            self.add(
                "gateway_info",
                "Its state",
                &with(&labels, "state", gateway.state),
                Gauge(1.0),
            );
        }
    }

    fn subsystem(&mut self, subsystem: &Subsystem) {
        let labels = with(&Labels::default(), "subsystem", &subsystem.nqn);
        let controllers = Gauge(subsystem.controllers.len() as f64);
        self.add("subsystem_controllers", "Connected controllers", &labels, controllers);
        if let Some(volume) = &subsystem.volume {
            let help = "The volume or snapshot that a subsystem serves";
            self.add("volume_info", help, &with(&labels, "volume", volume), Gauge(1.0));
        }
        for namespace in &subsystem.namespaces {
            self.namespace(namespace, &with(&labels, "nsid", namespace.id));
        }
        for host in &subsystem.connected_hosts {
            let labels = with(&labels, "host", &host.nqn);
            let own = subsystem.controllers.iter().filter(|it| it.host_nqn == host.nqn);
            let encrypted = own.clone().filter(|it| it.encrypted).count();
            let old = own.clone().filter(|it| it.has_old_key()).count();
            for (name, help, count) in [
                ("host_controllers", "Its controllers", own.count()),
                ("host_encrypted_controllers", "Its controllers that have TLS", encrypted),
                ("host_old_key_controllers", "Its controllers whose key has been replaced", old),
            ] {
                self.add(name, help, &labels, Gauge(count as f64));
            }
            self.traffic("host", &labels, &host.counters, host.caps);
            for own in &host.namespaces {
                self.totals("host_namespace", &with(&labels, "nsid", own.id), &own.counters);
            }
        }
        let has_key = |it: &Grant| it.key_file.is_some() || it.tls_key_file.is_some();
        for (host, grant) in subsystem.grants.iter().filter(|it| has_key(it.1)) {
            let (labels, value) = (with(&labels, "host", host), flag(grant.key_error.is_some()));
            self.add("host_locked_out", LOCKED_OUT, &labels, value);
        }
    }

    fn namespace(&mut self, it: &Namespace, labels: &Labels) {
        let uuid = it.uuid.map(|uuid| uuid.to_string()).unwrap_or_default();
        let names = with(&with(labels, "path", &it.path), "uuid", uuid);
        self.add("namespace_info", "The path and UUID of a namespace", &names, Gauge(1.0));
        for drive in &it.drives {
            let help = "An NVMe drive that a namespace lies on";
            self.add("namespace_drive_info", help, &with(labels, "drive", drive), Gauge(1.0));
        }
        let mut add = |name, help, value| self.add(name, help, labels, value);
        let help = "1 if its drive is missing, refused or no longer whole";
        add("namespace_offline", help, flag(it.offline.is_some()));
        add("namespace_active", "0 if offline or on standby", flag(it.active));
        add("namespace_size_bytes", "Its size", Gauge(it.size_bytes as f64));
        if let Some(bytes) = it.used_bytes {
            add("namespace_used_bytes", "What a volume has allocated", Gauge(bytes as f64));
        }
        let help = "The most commands under way while several hosts compete";
        add("namespace_max_depth", help, Gauge(it.max_depth.into()));
        if let Some(held) = &it.reservations {
            let registrants = Gauge(held.registrants.len() as f64);
            add("namespace_registrants", "Hosts that have a reservation key", registrants);
            add("namespace_reserved", "1 if a reservation is held", flag(held.kind.is_some()));
        }
        self.traffic("namespace", labels, &it.counters, it.caps);
    }

    /// What namespaces and hosts both have.
    fn traffic(&mut self, kind: &str, labels: &Labels, it: &Counters, caps: Caps) {
        let mut add = |name, help, labels: &Labels, value| {
            self.add(&format!("{kind}_{name}"), help, labels, value);
        };
        if let Some(cap) = caps.max_iops {
            add("max_iops", "Its cap on commands in a second", labels, Gauge(cap.get() as f64));
        }
        if let Some(cap) = caps.max_bandwidth {
            let bytes = Gauge(cap.get() as f64);
            add("max_bandwidth_bytes", "Its cap on data in a second", labels, bytes);
        }
        add("media_errors", "Operations that the medium failed", labels, Counter(it.media_errors));
        for (op, latency) in [("read", &it.read_latency), ("write", &it.write_latency)] {
            let (labels, latency) = (with(labels, "op", op), Histogram(latency.clone()));
            add("latency_seconds", "From arrival until the medium has finished", &labels, latency);
        }
        self.totals(kind, labels, it);
    }

    /// The part of that which is few enough series to give for each host in each namespace too.
    fn totals(&mut self, kind: &str, labels: &Labels, it: &Counters) {
        let mut add = |name, help, labels: &Labels, value| {
            self.add(&format!("{kind}_{name}"), help, labels, value);
        };
        let help = "Time that reads and writes have waited for a cap, max_depth or memory";
        add("wait_seconds", help, labels, Microseconds(it.wait_us));
        let help = "Time that reads and writes have been at the drive";
        add("drive_seconds", help, labels, Microseconds(it.drive_us));
        for (op, commands, bytes) in
            [("read", it.reads, it.bytes_read), ("write", it.writes, it.bytes_written)]
        {
            let labels = with(labels, "op", op);
            add("commands", "Reads and writes", &labels, Counter(commands));
            add("bytes", "The data of reads and writes", &labels, Counter(bytes));
        }
    }

    fn drive(&mut self, drive: &Drive) {
        let labels =
            Arc::new(vec![("drive", drive.name.clone()), ("serial", drive.serial.clone())]);
        let unreadable = flag(drive.error.is_some());
        self.add("drive_unreadable", "1 if its health cannot be read", &labels, unreadable);
        let Some(health) = &drive.health else { return };
        for name in WARNINGS {
            let raised = flag(health.critical_warnings.iter().any(|raised| raised == name));
            let labels = with(&labels, "warning", name);
            self.add("drive_critical_warning", "1 if it is raised", &labels, raised);
        }
        let mut add = |name, help, value| self.add(name, help, &labels, value);
        if let Some(celsius) = health.celsius {
            add("drive_temperature_celsius", "Its temperature", Gauge(celsius.into()));
        }
        let ratio = |percent: u8| Gauge(f64::from(percent) / 100.0);
        add("drive_spare_ratio", "Spare capacity left", ratio(health.spare_percent));
        add("drive_wear_ratio", "Expected life used", ratio(health.used_percent));
        let seconds = health.power_on_hours.saturating_mul(3600);
        add("drive_power_on_seconds", "Time that it has been on", Counter(seconds));
        add("drive_media_errors", "Errors in its life", Counter(health.media_errors));
    }

    fn add(&mut self, name: &str, help: &'static str, labels: &Labels, value: Value) {
        self.families.entry((name.to_owned(), help)).or_default().push((labels.clone(), value));
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for ((name, help), samples) in &self.families {
            let kind = match samples[0].1 {
                Gauge(_) => MetricType::Gauge,
                Counter(_) | Microseconds(_) => MetricType::Counter,
                Histogram(_) => MetricType::Histogram,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(&**labels)?;
                match value {
                    Gauge(value) => sample.encode_gauge(value)?,
                    Counter(value) => sample.encode_counter::<NoLabelSet, _, u64>(value, None)?,
                    Microseconds(time) => {
                        sample.encode_counter::<NoLabelSet, _, u64>(&(*time as f64 / 1e6), None)?
                    }
                    Histogram(Latency { counts, total_us }) => {
                        let padded = counts.iter().copied().chain(iter::repeat(0));
                        let buckets = Vec::from_iter(self.bounds.iter().copied().zip(padded));
                        let (sum, count) = (*total_us as f64 / 1e6, counts.iter().sum());
                        sample.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    Arc::new(labels.iter().cloned().chain([(name, value.to_string())]).collect())
}

fn flag(is_set: bool) -> Value {
    Gauge(u8::from(is_set).into())
}
