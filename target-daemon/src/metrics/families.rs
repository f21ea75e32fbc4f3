//! Which metrics there are. `docs/reference/monitoring.md` lists them.

use std::fmt;

use farblock_backend::drive::health::WARNINGS;
use farblock_target_api::status::{Caps, Counters, Health, Latency, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

/// Things of one kind, each with the labels that tell it from the others.
type Series<T> = [(Labels, T)];

struct Scrape(Status);

struct Writer<'a> {
    encoder: DescriptorEncoder<'a>,
    /// The upper bound of each bucket, in seconds.
    bounds: Vec<f64>,
}

pub fn text(status: Status) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("farblock"), String::new());
    registry.register_collector(Box::new(Scrape(status)));
    prometheus_text::encode(&mut text, &registry).expect("a string takes anything");
    text
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let bounds = self.0.latency_bounds_us.iter().map(|&bound| bound as f64 / 1e6);
        let mut writer = Writer { encoder, bounds: bounds.chain([f64::INFINITY]).collect() };
        writer.daemon(&self.0)?;
        writer.namespaces(&self.0)?;
        writer.hosts(&self.0)?;
        writer.drives(&self.0)
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Writer<'_> {
    fn daemon(&mut self, status: &Status) -> fmt::Result {
        self.info(
            "build",
            "The version of farblockd",
            [vec![("version", status.version.clone())]],
        )?;
        let refused = [(Vec::new(), status.reload_error.is_some())];
        self.gauge("reload_failed", "1 if the last reload was refused", &refused, |&it| flag(it))?;
        let states = status.listeners.iter().flat_map(|it| {
            it.ana.iter().map(|(group, state)| {
                let (listener, group) = (it.address.clone(), group.to_string());
                vec![("listener", listener), ("group", group), ("state", state.clone())]
            })
        });
        self.info("ana", "The state of an ANA group at a listener", states)?;
        let all = status.subsystems.iter().map(|it| (vec![("subsystem", it.nqn.clone())], it));
        self.gauge("subsystem_controllers", "Connected controllers", &Vec::from_iter(all), |it| {
            Some(it.controllers.len() as f64)
        })
    }

    fn namespaces(&mut self, status: &Status) -> fmt::Result {
        let all = Vec::from_iter(status.subsystems.iter().flat_map(|subsystem| {
            subsystem.namespaces.iter().map(|it| {
                (vec![("subsystem", subsystem.nqn.clone()), ("nsid", it.id.to_string())], it)
            })
        }));
        let names = all.iter().map(|(labels, it)| {
            let uuid = it.uuid.map(|uuid| uuid.to_string()).unwrap_or_default();
            with(&with(labels, "path", &it.path), "uuid", &uuid)
        });
        self.info("namespace", "The path and UUID of a namespace", names)?;
        let drives = (all.iter())
            .flat_map(|(labels, it)| it.drives.iter().map(|drive| with(labels, "drive", drive)));
        self.info("namespace_drive", "An NVMe drive that a namespace lies on", drives)?;
        self.gauge(
            "namespace_offline",
            "1 if its drive is missing, refused or no longer whole",
            &all,
            |it| flag(it.offline.is_some()),
        )?;
        self.gauge("namespace_active", "0 if offline or on standby", &all, |it| flag(it.active))?;
        self.gauge("namespace_size_bytes", "Its size", &all, |it| Some(it.size_bytes as f64))?;
        self.gauge("namespace_registrants", "Hosts that have a reservation key", &all, |it| {
            Some(it.reservations.as_ref()?.registrants.len() as f64)
        })?;
        self.gauge("namespace_reserved", "1 if a reservation is held", &all, |it| {
            flag(it.reservations.as_ref()?.kind.is_some())
        })?;
        let help = "The most commands under way while several hosts compete";
        self.gauge("namespace_max_depth", help, &all, |it| Some(it.max_depth.into()))?;
        self.traffic("namespace", &all, |it| (&it.counters, it.caps))
    }

    fn hosts(&mut self, status: &Status) -> fmt::Result {
        let all = Vec::from_iter(status.subsystems.iter().flat_map(|subsystem| {
            subsystem.connected_hosts.iter().map(move |it| {
                let own = subsystem.controllers.iter().filter(|own| own.host_nqn == it.nqn);
                let labels = vec![("subsystem", subsystem.nqn.clone()), ("host", it.nqn.clone())];
                (labels, (it, own.count()))
            })
        }));
        self.gauge("host_controllers", "Its controllers", &all, |it| Some(it.1 as f64))?;
        let keyed = Vec::from_iter(status.subsystems.iter().flat_map(|subsystem| {
            subsystem.grants.iter().filter(|it| it.1.key_file.is_some()).map(|(host, it)| {
                (vec![("subsystem", subsystem.nqn.clone()), ("host", host.clone())], it)
            })
        }));
        self.gauge("host_locked_out", "1 if its key files are of no use", &keyed, |it| {
            flag(it.key_error.is_some())
        })?;
        self.traffic("host", &all, |it| (&it.0.counters, it.0.caps))
    }

    fn drives(&mut self, status: &Status) -> fmt::Result {
        let labels =
            |name: &str, serial: &str| vec![("drive", name.into()), ("serial", serial.into())];
        let all = Vec::from_iter(status.drives.iter().map(|it| (labels(&it.name, &it.serial), it)));
        self.gauge("drive_unreadable", "1 if its health cannot be read", &all, |it| {
            flag(it.error.is_some())
        })?;
        let known = all.into_iter().filter_map(|(labels, it)| Some((labels, it.health.as_ref()?)));
        let known: Vec<(_, &Health)> = known.collect();
        let warnings = Vec::from_iter(known.iter().flat_map(|(labels, it)| {
            let is_raised = |name| it.critical_warnings.iter().any(|raised| raised == name);
            WARNINGS.map(|name| (with(labels, "warning", name), is_raised(name)))
        }));
        self.gauge("drive_critical_warning", "1 if it is raised", &warnings, |&it| flag(it))?;
        self.gauge("drive_temperature_celsius", "Its temperature", &known, |it| {
            it.celsius.map(f64::from)
        })?;
        self.gauge("drive_spare_ratio", "Spare capacity left", &known, |it| {
            Some(f64::from(it.spare_percent) / 100.0)
        })?;
        self.gauge("drive_wear_ratio", "Expected life used", &known, |it| {
            Some(f64::from(it.used_percent) / 100.0)
        })?;
        self.counter("drive_power_on_seconds", "Time that it has been on", &known, |it| {
            it.power_on_hours.saturating_mul(3600)
        })?;
        self.counter("drive_media_errors", "Errors in its life", &known, |it| it.media_errors)
    }

    /// What namespaces and hosts both have.
    fn traffic<T>(
        &mut self,
        kind: &str,
        all: &Series<T>,
        of: impl Fn(&T) -> (&Counters, Caps),
    ) -> fmt::Result {
        let name = |name| format!("{kind}_{name}");
        self.gauge(&name("max_iops"), "Its cap on commands in a second", all, |it| {
            Some(of(it).1.max_iops?.get() as f64)
        })?;
        self.gauge(&name("max_bandwidth_bytes"), "Its cap on data in a second", all, |it| {
            Some(of(it).1.max_bandwidth?.get() as f64)
        })?;
        self.counter(&name("media_errors"), "Operations that the medium failed", all, |it| {
            of(it).0.media_errors
        })?;
        let both: Vec<(_, (u64, u64, &Latency))> = Vec::from_iter(all.iter().flat_map(|it| {
            let (labels, it) = (&it.0, of(&it.1).0);
            [
                (with(labels, "op", "read"), (it.reads, it.bytes_read, &it.read_latency)),
                (with(labels, "op", "write"), (it.writes, it.bytes_written, &it.write_latency)),
            ]
        }));
        self.counter(&name("commands"), "Reads and writes", &both, |it| it.0)?;
        self.counter(&name("bytes"), "The data of reads and writes", &both, |it| it.1)?;

        let (name, help) = (name("latency_seconds"), "From arrival until the medium has finished");
        let mut family =
            self.encoder.encode_descriptor(&name, help, None, MetricType::Histogram)?;
        for (labels, (_, _, Latency { counts, total_us })) in &both {
            let padded = counts.iter().copied().chain(std::iter::repeat(0));
            let buckets = Vec::from_iter(self.bounds.iter().copied().zip(padded));
            let (sum, count) = (*total_us as f64 / 1e6, counts.iter().sum());
            family
                .encode_family(labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }

    fn info(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = Labels>,
    ) -> fmt::Result {
        let all = Vec::from_iter(all.into_iter().map(|labels| (labels, ())));
        self.gauge(&format!("{name}_info"), help, &all, |()| Some(1.0))
    }

    fn gauge<T>(
        &mut self,
        name: &str,
        help: &str,
        all: &Series<T>,
        value: impl Fn(&T) -> Option<f64>,
    ) -> fmt::Result {
        let mut family = self.encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        let mut all = all.iter().filter_map(|(labels, it)| Some((labels, value(it)?)));
        all.try_for_each(|(labels, value)| family.encode_family(labels)?.encode_gauge(&value))
    }

    fn counter<T>(
        &mut self,
        name: &str,
        help: &str,
        all: &Series<T>,
        value: impl Fn(&T) -> u64,
    ) -> fmt::Result {
        let mut family = self.encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        all.iter().try_for_each(|(labels, it)| {
            family.encode_family(labels)?.encode_counter::<NoLabelSet, _, u64>(&value(it), None)
        })
    }
}

fn with(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(name, value.to_owned())]).collect()
}

fn flag(is_set: bool) -> Option<f64> {
    Some(u8::from(is_set).into())
}
