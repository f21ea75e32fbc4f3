//! `farblockd serve`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{ArgGroup, Args};
use farblock_fabric::Address;
use farblock_nvme::Nqn;
use farblock_target::config::{self, Config, Listener, Locations, Namespace, Source, Subsystem};
use farblock_target_core::export::{Access, WriteCache};

use super::values::{Network, absolute, bytes};

#[derive(Args)]
#[command(group(ArgGroup::new("access").args(["allow_host", "allow_any_host", "config"]).required(true)))]
pub struct Serve {
    /// Block devices or files, which become namespaces 1, 2 and so on
    #[arg(value_name = "PATH", required_unless_present = "config", value_parser = absolute())]
    paths: Vec<PathBuf>,
    /// Take every setting from this file
    #[arg(long, value_name = "FILE", conflicts_with_all = [
        "paths", "size", "nqn", "listen", "discovery", "tos", "ack_timeout", "write_cache", "user",
        "state_dir", "control",
    ])]
    config: Option<PathBuf>,
    /// Let hosts take a drive that has shrunk, or was rewritten or replaced, for the same disk
    #[arg(long)]
    pub keep_identifiers: bool,
    /// Create each missing file with this size, such as 10G. Never resizes one
    #[arg(long, value_parser = bytes)]
    size: Option<u64>,
    /// The name of the subsystem [default: generated once, and saved]
    #[arg(long, value_parser = config::new_subsystem_nqn)]
    nqn: Option<Nqn>,
    /// rdma://HOST[:PORT] or tcp://HOST[:PORT]. May be repeated [default: tcp://127.0.0.1:4420]
    #[arg(long, value_name = "ADDRESS", verbatim_doc_comment)]
    #[allow(rustdoc::broken_intra_doc_links)]
    #[arg(value_parser = Address::of_target)]
    listen: Vec<Address>,
    /// Serve discovery alone at this address too. nvme-cli looks for it at TCP port 8009
    #[arg(long, value_name = "ADDRESS", value_parser = Address::of_target)]
    discovery: Vec<Address>,
    #[command(flatten)]
    network: Network,
    /// Let in the host with this name. May be repeated
    #[arg(long, value_name = "NQN", value_parser = config::host_nqn)]
    allow_host: Vec<Nqn>,
    /// Let in whoever can reach a listener
    #[arg(long)]
    allow_any_host: bool,
    /// Whether a write is durable when it completes (through), or at the next flush (back)
    #[arg(long, value_name = "through|back", default_value = "through")]
    #[arg(value_parser = config::write_cache)]
    write_cache: WriteCache,
    /// Drop root for this user once the drives are open
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Where identifiers are kept [default: /var/lib/farblock for root, else ~/.local/state/farblock]
    #[arg(long, value_name = "DIR", value_parser = absolute())]
    state_dir: Option<PathBuf>,
    /// The control socket [default: DIR/control, or /run/farblock/control for root without --state-dir]
    #[arg(long, value_name = "SOCKET", value_parser = absolute())]
    control: Option<PathBuf>,
}

impl Serve {
    pub fn into_config(self) -> Result<Config> {
        if let Some(file) = &self.config {
            return Config::read(file);
        }
        let size = self.size.map(|bytes| config::whole_blocks(bytes, 512)).transpose();
        let create_bytes = size.map_err(|error| anyhow!("--size: {error}"))?;
        let namespace = |(path, id)| Namespace {
            write_cache: self.write_cache,
            ..Namespace::new(id, Source::Path { path, create_bytes })
        };
        let namespaces = self.paths.into_iter().zip(1..).map(namespace).collect();
        let access =
            if self.allow_any_host { Access::AnyHost } else { Access::Hosts(self.allow_host) };
        let listens_by_default = self.listen.is_empty();
        let mut listeners = config::or_loopback(self.listen.into_iter().map(Into::into).collect());
        let for_discovery = |it: Address| Listener { is_discovery_only: true, ..it.into() };
        listeners.extend(self.discovery.into_iter().map(for_discovery));
        listeners.iter_mut().for_each(|it| it.network = self.network.options());
        Ok(Config {
            locations: Locations { state_dir: self.state_dir, control_socket: self.control },
            user: self.user,
            listens_by_default,
            listeners,
            subsystems: [Subsystem { namespaces, ..Subsystem::new(self.nqn, access) }]
                .into_iter()
                .collect(),
            ..Config::default()
        })
    }
}
