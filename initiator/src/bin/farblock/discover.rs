//! `farblock discover`.

use farblock::{Address, EntryKind, Host, blocking};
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
    let entries = blocking::discover(&address, &connection.one_shot_options()?)?;
    if !entries.iter().any(|entry| entry.kind == EntryKind::Storage) {
        let host = connection.host().map_or_else(Host::of_this_machine, Ok)?;
        tracing::info!(
            "{address} offers no storage to the host {}. Add that name to a subsystem's allowed \
             hosts",
            host.nqn()
        );
    }
    let rows =
        entries.iter().map(|e| [e.address.to_string(), e.nqn.to_string(), e.kind.to_string()]);
    if json {
        let entry =
            |[address, nqn, kind]: [_; 3]| json!({"address": address, "nqn": nqn, "kind": kind});
        output::json(&json!({"entries": Vec::from_iter(rows.map(entry))}))
    } else {
        output::table([["ADDRESS", "NQN", "KIND"].map(String::from)].into_iter().chain(rows))
    }
}
