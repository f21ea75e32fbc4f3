//! Pools, volumes and snapshots as text.

use farblock_fabric::Size;
use farblock_target_api::cluster::{Cluster, GatewayState};
use farblock_target_api::volume::{Pool, Volume};

use super::{caps, few_hosts, optional_size, table};

pub fn pools(pools: &[Pool]) -> Vec<String> {
    let row = |it: &Pool| {
        let [used, metadata] = percentages(it);
        let sizes =
            [it.size_bytes, it.used_bytes, it.provisioned_bytes].map(|it| Size(it).to_string());
        let [size, used_bytes, provisioned] = sizes;
        let counts = [it.volumes, it.snapshots].map(|it| it.to_string());
        let [volumes, snapshots] = counts;
        let snapshots = if it.takes_snapshots { snapshots } else { "unsupported".to_owned() };
        let mut row = [
            it.name.clone(),
            place(it),
            size,
            format!("{used_bytes} ({used})"),
            metadata,
            provisioned,
            volumes,
            snapshots,
        ];
        if it.offline.is_some() {
            row[2..].fill("-".to_owned());
        } else if it.size_bytes == 0 {
            row[2..5].fill("-".to_owned());
        }
        row
    };
    let header =
        ["NAME", "PLACE", "SIZE", "USED", "METADATA", "PROVISIONED", "VOLUMES", "SNAPSHOTS"];
    let mut lines = table(header, pools.iter().map(row));
    lines.extend(pools.iter().flat_map(troubles));
    lines
}

/// A pool's lines in the status.
pub(super) fn pool(it: &Pool, lines: &mut Vec<String>) {
    if it.offline.is_none() {
        let (Pool { name, volumes, snapshots, .. }, [used, metadata]) = (it, percentages(it));
        let space = match (Size(it.used_bytes), Size(it.size_bytes)) {
            (_, Size(0)) => "space unknown".to_owned(),
            (bytes, size) if it.rbd.is_some() => format!("{bytes} of {size} used ({used})"),
            (bytes, size) => format!("{bytes} of {size} used ({used}), metadata {metadata}"),
        };
        lines.push(format!(
            "pool {name}: {}, {space}, volumes {volumes}, snapshots {snapshots}",
            place(it)
        ));
    }
    lines.extend(it.cluster.iter().flat_map(gateways).map(|line| format!("  {line}")));
    lines.extend(troubles(it));
}

/// A line for each gateway, and one for the groups that none serves.
pub fn gateways(cluster: &Cluster) -> Vec<String> {
    let mut lines = Vec::from_iter(cluster.gateways.iter().map(|it| {
        let own = cluster.groups.iter().filter(|group| group.gateway == Some(it.number));
        let state = match it.state {
            GatewayState::Down | GatewayState::NoListener => it.state.to_string().to_uppercase(),
            state => state.to_string(),
        };
        format!(
            "gateway {} on {}{}: {state}, groups {}, volumes {}, at {}",
            it.number,
            it.name,
            if it.is_this { " (this one)" } else { "" },
            it.groups.len(),
            own.map(|group| group.volumes).sum::<usize>(),
            it.listeners.join(" "),
        )
    }));
    let unserved = Vec::from_iter(
        cluster.groups.iter().filter(|it| it.gateway.is_none()).map(|it| it.id.to_string()),
    );
    lines.extend(
        (!unserved.is_empty()).then(|| format!("groups with NO GATEWAY: {}", unserved.join(", "))),
    );
    lines
}

fn troubles(Pool { name, offline, warnings, .. }: &Pool) -> impl Iterator<Item = String> {
    let offline = offline.iter().map(move |reason| format!("pool {name} is OFFLINE: {reason}"));
    offline.chain(warnings.iter().map(move |warning| format!("WARNING for pool {name}: {warning}")))
}

fn place(pool: &Pool) -> String {
    let rbd = pool.rbd.as_ref().map(|it| format!("rbd {it}"));
    pool.lvm.clone().or(pool.directory.clone()).or(rbd).unwrap_or_default()
}

fn percentages(pool: &Pool) -> [String; 2] {
    let data = pool.used_bytes as f64 / pool.size_bytes.max(1) as f64;
    [data, pool.metadata_used_ratio].map(|ratio| format!("{:.0}%", ratio * 100.0))
}

pub fn volumes(volumes: &[Volume]) -> Vec<String> {
    let row = |it: &Volume| {
        let state = match (&it.offline, it.connected_hosts.is_empty()) {
            (Some(_), _) => "OFFLINE",
            (None, true) => "idle",
            (None, false) => "in use",
        };
        let (size, hosts) = (Size(it.size_bytes).to_string(), hosts(it));
        [
            it.name.to_string(),
            it.pool.clone(),
            size,
            optional_size(it.used_bytes),
            state.to_owned(),
            hosts,
            labels(it),
        ]
    };
    table(["NAME", "POOL", "SIZE", "USED", "STATE", "HOSTS", "LABELS"], volumes.iter().map(row))
}

pub fn snapshots(snapshots: &[Volume]) -> Vec<String> {
    let row = |it: &Volume| {
        let hosts = hosts(it);
        [
            it.name.to_string(),
            it.pool.clone(),
            Size(it.size_bytes).to_string(),
            it.created.clone(),
            hosts,
            labels(it),
        ]
    };
    table(["NAME", "POOL", "SIZE", "TAKEN", "HOSTS", "LABELS"], snapshots.iter().map(row))
}

fn hosts(volume: &Volume) -> String {
    let names = volume.hosts.keys().map(|host| volume.host_names.get(host).unwrap_or(host));
    few_hosts(&Vec::from_iter(names.map(String::as_str)))
}

fn labels(volume: &Volume) -> String {
    Vec::from_iter(volume.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
}

pub fn volume(it: &Volume) -> Vec<String> {
    let mut rows = vec![("name", it.name.to_string())];
    rows.extend(it.offline.clone().map(|reason| ("OFFLINE", reason)));
    rows.extend([
        ("pool", it.pool.clone()),
        ("size", format!("{} in {}-byte blocks", Size(it.size_bytes).exact(), it.block_size)),
        ("used", optional_size(it.used_bytes)),
        ("nqn", it.nqn.clone()),
        ("namespace", format!("{}, uuid {}", it.nsid, it.uuid)),
        ("path", it.path.clone()),
        ("created", it.created.clone()),
    ]);
    let gateway = it.gateway.map_or("no gateway".to_owned(), |number| format!("gateway {number}"));
    rows.extend(it.group.map(|group| ("group", format!("{group}, at {gateway}"))));
    rows.extend(it.origin.as_ref().map(|origin| ("origin", origin.to_string())));
    rows.extend(it.shared.then(|| ("shared", "several hosts may write".to_owned())));
    for (host, permission) in &it.hosts {
        let state = if it.connected_hosts.contains(host) { ", connected" } else { "" };
        let host = it.host_names.get(host).unwrap_or(host);
        rows.push((
            if permission.read_only { "reader" } else { "writer" },
            format!("{host}{state}"),
        ));
    }
    rows.extend(caps(it.caps).map(|caps| ("at most", caps)));
    rows.extend(it.labels.iter().map(|(key, value)| ("label", format!("{key}={value}"))));
    farblock_fabric::columns(rows.into_iter().map(|(key, value)| [key.to_owned(), value]))
}
