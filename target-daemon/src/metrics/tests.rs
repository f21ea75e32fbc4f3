use std::collections::BTreeSet;
use std::num::NonZeroU64;

use farblock_target_api::cluster::{Cluster, Gateway, GatewayState};
use farblock_target_api::status::*;
use farblock_target_api::volume::Pool;

use super::families::text;

const ALERTS: &str = include_str!("../../../configs/alerts.yml");
const MANUAL: &str = include_str!("../../../docs/reference/monitoring.md");

/// Has something for every metric.
fn status(path: &str) -> Status {
    let caps = Caps { max_iops: NonZeroU64::new(1), max_bandwidth: NonZeroU64::new(2) };
    let write_latency = Latency { counts: vec![3, 4], total_us: 1500 };
    let counters = Counters { writes: 7, write_latency, ..Counters::default() };
    let reservations =
        Some(Reservations { kind: None, generation: 0, persistent: false, registrants: vec![] });
    let (path, drives) = (path.to_owned(), vec!["nvme0".to_owned()]);
    let used_bytes = Some(1);
    let namespace = Namespace {
        id: 1,
        path,
        drives,
        caps,
        reservations,
        counters,
        used_bytes,
        ..Namespace::default()
    };
    let subsystem = Subsystem {
        nqn: "db".to_owned(),
        volume: "db".parse().ok(),
        namespaces: vec![namespace],
        connected_hosts: vec![Host {
            caps,
            namespaces: vec![Default::default()],
            ..Host::default()
        }],
        grants: [(String::new(), Grant { key_file: Some(String::new()), ..Grant::default() })]
            .into(),
        ..Subsystem::default()
    };
    let health = Some(Health { celsius: Some(-3), ..Health::default() });
    let gateway = Gateway {
        number: 1,
        name: String::new(),
        is_this: true,
        state: GatewayState::Serving,
        listeners: vec![],
        groups: vec![],
    };
    let cluster = Some(Cluster { gateways: vec![gateway], ..Cluster::default() });
    Status {
        latency_bounds_us: vec![16, 32, 64],
        listeners: vec![Listener { ana: [(1, String::new())].into(), ..Listener::default() }],
        hosts: vec![DefinedHost { name: Some(String::new()), ..DefinedHost::default() }],
        pools: vec![Pool { cluster, ..Pool::default() }],
        subsystems: vec![subsystem],
        drives: vec![Drive { health, ..Drive::default() }],
        ..Status::default()
    }
}

fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    words.filter(|word| word.starts_with("farblock_")).collect()
}

#[test]
fn a_histogram_has_every_bucket_and_each_includes_those_below() {
    let text = text(status(""));
    let value = |suffix: &str, label: &str| {
        let start = format!("farblock_namespace_latency_seconds_{suffix}{{");
        let own = text.lines().filter(|it| it.starts_with(&start) && it.contains("op=\"write\""));
        let found = own.filter(|it| it.contains(label)).map(|it| it.rsplit(' ').next().unwrap());
        Vec::from_iter(found.map(|it| it.parse::<f64>().unwrap()))
    };
    assert_eq!(value("bucket", "le="), [3.0, 7.0, 7.0, 7.0]);
    assert_eq!([value("bucket", "le=\"1.6e-05\""), value("bucket", "+Inf")], [[3.0], [7.0]]);
    assert_eq!([value("count", ""), value("sum", "")], [[7.0], [0.0015]]);
}

#[test]
fn a_name_cannot_end_its_label_or_its_line() {
    let text = text(status("a\"} 1\nb\\é"));
    assert!(text.contains(r#"path="a\"} 1\nb\\é""#), "{text}");
}

#[test]
fn the_alerts_and_the_manual_name_what_is_served() {
    let text = text(status(""));
    let samples = Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))).join("\n");
    let (served, used) = (names(&samples), names(ALERTS));
    assert!(used.len() >= 6 && used.is_subset(&served), "{:?}", used.difference(&served));
    assert!(names(MANUAL).iter().all(|name| names(&text).contains(name)), "{:?}", names(MANUAL));
    for family in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(names(MANUAL).contains(family), "the manual lacks {family}");
    }
}

#[test]
fn slow_readers_share_one_text_and_the_next_reader_gets_a_new_one() {
    let latest = super::Latest::default();
    let readers = ["first", "second"].map(|text| latest.text(|| text.to_owned()));
    assert_eq!(readers.each_ref().map(|it| it.as_ptr()), [readers[0].as_ptr(); 2]);
    drop(readers);
    assert_eq!(latest.text(|| "third".to_owned()), "third");
}
