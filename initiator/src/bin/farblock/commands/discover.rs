//! `farblock discover`.

use farblock::{Address, Cluster, DiscoveryEntry, EntryKind, Host, blocking};
use serde_json::json;

use crate::flags::Connection;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// The target, as in tcp://node1 or rdma://192.0.2.1:4420
    address: Address,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { address, json, connection }: Arguments) -> anyhow::Result<()> {
    let Cluster { entries, unanswered, skipped, .. } =
        blocking::discover_cluster(&address, &connection.one_shot_options()?)?;
    for (node, error) in &unanswered {
        tracing::warn!("no word from {node} on what it offers: {error}");
    }
    if let [first, rest @ ..] = &skipped[..] {
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        tracing::info!("skipped the referral to {first}{more}: this machine has no RDMA device");
    }
    let is_whole = unanswered.is_empty() && skipped.is_empty();
    if is_whole && !entries.iter().any(|entry| entry.kind == EntryKind::Storage) {
        let host = connection.host().map_or_else(Host::of_this_machine, Ok)?;
        tracing::info!(
            "{address} offers no storage to the host {}. Add that name to a subsystem's allowed \
             hosts",
            host.nqn()
        );
    }
    if json {
        let entry = |it: &DiscoveryEntry| {
            let (address, nqn, kind) =
                (it.address.to_string(), it.nqn.as_str(), it.kind.to_string());
            json!({"address": address, "nqn": nqn, "kind": kind, "requires_tls": it.requires_tls})
        };
        let unanswered = unanswered
            .iter()
            .map(|(node, error)| json!({"address": node.to_string(), "error": error.to_string()}));
        output::json(&json!({
            "entries": Vec::from_iter(entries.iter().map(entry)),
            "unanswered": Vec::from_iter(unanswered),
            "skipped": Vec::from_iter(skipped.iter().map(Address::to_string)),
        }))
    } else {
        let rows = entries.iter().map(|it| {
            let tls = if it.requires_tls { ", requires TLS" } else { "" };
            [it.address.to_string(), it.nqn.to_string(), format!("{}{tls}", it.kind)]
        });
        output::table([["ADDRESS", "NQN", "KIND"].map(String::from)].into_iter().chain(rows))
    }
}
