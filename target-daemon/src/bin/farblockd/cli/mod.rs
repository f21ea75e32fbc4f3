//! The command line.

mod changes;
mod host;
mod namespace;
mod role;
mod values;

use std::io;
use std::path::{self, PathBuf};

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser};
use farblock_fabric::{Address, Size};
use farblock_nvme::Nqn;
use farblock_target_core::export::{Access, WriteCache};

pub use self::changes::Changing;
pub use self::values::absolute_text;
use crate::config::{self, Config, Namespace, Places, Source, Subsystem};

/// Exports drives and files with NVMe over Fabrics, on RDMA and TCP.
#[derive(Parser)]
#[command(name = "farblockd", version)]
pub enum Command {
    /// Export drives and files until SIGTERM or SIGINT
    #[command(override_usage = "\
        farblockd serve [OPTIONS] <PATH>... <--allow-host <NQN>...|--allow-any-host>\n       \
        farblockd serve [--keep-identifiers] --config <FILE>")]
    Serve(Serve),
    /// Check a configuration and its drives, and change nothing
    Check {
        /// The configuration file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Print a configuration like one that nvmetcli saved for the kernel's target
    Import(crate::import::Import),
    /// Show what a running daemon serves, and to whom
    Status(Status),
    /// Print whether a promotable subsystem is active, on standby, or absent
    Role(role::Role),
    /// Watch IOPS, throughput and latency, by namespace and by host
    Top(crate::top::Top),
    #[command(flatten)]
    Change(Changing),
}

#[derive(Args)]
#[command(group(ArgGroup::new("access").args(["allow_host", "allow_any_host", "config"]).required(true)))]
pub struct Serve {
    /// Block devices or files, which become namespaces 1, 2 and so on
    #[arg(value_name = "PATH", required_unless_present = "config", value_parser = absolute())]
    paths: Vec<PathBuf>,
    /// Take every setting from this file
    #[arg(long, value_name = "FILE", conflicts_with_all = [
        "paths", "size", "nqn", "listen", "write_cache", "user", "state_dir", "control",
    ])]
    config: Option<PathBuf>,
    /// Let hosts take a drive that has shrunk, or was rewritten or replaced, for the same disk
    #[arg(long)]
    pub keep_identifiers: bool,
    /// Create each missing file with this size, such as 10G. Never resizes one
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// The name of the subsystem [default: generated once, and saved]
    #[arg(long, value_parser = config::new_subsystem_nqn)]
    nqn: Option<Nqn>,
    /// rdma://HOST[:PORT] or tcp://HOST[:PORT]. May be repeated [default: tcp://127.0.0.1:4420]
    #[arg(long, value_name = "ADDRESS", verbatim_doc_comment)]
    #[allow(rustdoc::broken_intra_doc_links)]
    listen: Vec<Address>,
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

#[derive(Args)]
pub struct Status {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: Daemon,
}

/// Which daemon is meant.
#[derive(Args)]
pub struct Daemon {
    /// Ask the daemon on this control socket
    #[arg(long, value_name = "SOCKET", value_parser = absolute())]
    control: Option<PathBuf>,
    /// Ask the daemon that was given this state folder
    #[arg(long, value_name = "DIR", value_parser = absolute())]
    state_dir: Option<PathBuf>,
    /// Ask the daemon that was given this configuration
    #[arg(long, value_name = "FILE", conflicts_with_all = ["control", "state_dir"])]
    config: Option<PathBuf>,
}

impl Serve {
    pub fn into_config(self) -> Result<Config> {
        if let Some(file) = &self.config {
            return Config::read(file);
        }
        let namespace = |(path, id)| Namespace {
            write_cache: self.write_cache,
            ..Namespace::new(id, Source::Path { path, create_bytes: self.size })
        };
        let namespaces = self.paths.into_iter().zip(1..).map(namespace).collect();
        let access =
            if self.allow_any_host { Access::AnyHost } else { Access::Hosts(self.allow_host) };
        Ok(Config {
            file: None,
            listens_by_default: self.listen.is_empty(),
            referrals: Vec::new(),
            places: Places { state_dir: self.state_dir, control_socket: self.control },
            cores: Vec::new(),
            buffer_memory: None,
            max_connections: None,
            max_host_connections: None,
            metrics_address: None,
            offline_timeout: None,
            user: self.user,
            listeners: config::or_loopback(
                self.listen.into_iter().map(|it| (it, Default::default())).collect(),
            ),
            subsystems: vec![Subsystem {
                nqn: self.nqn,
                serial: None,
                model: None,
                access,
                controller_ids: None,
                is_promotable: false,
                host_limits: Default::default(),
                grants: Default::default(),
                terms: Default::default(),
                namespaces,
            }],
        })
    }
}

impl Daemon {
    pub fn socket(&self) -> Result<PathBuf> {
        if let Some(file) = &self.config {
            return Config::read(file)?.places.control_socket();
        }
        let places =
            Places { state_dir: self.state_dir.clone(), control_socket: self.control.clone() };
        let socket = places.control_socket()?;
        if places == Places::default() && !socket.exists() {
            // A daemon that was told to use the usual state folder has its socket there.
            let inside =
                Places { state_dir: Some(places.state_dir()?), ..places }.control_socket()?;
            return Ok(if inside.exists() { inside } else { socket });
        }
        Ok(socket)
    }
}

fn absolute() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| -> io::Result<_> { path::absolute(path) })
}

fn size(text: &str) -> Result<u64, String> {
    match text.parse().map_err(|error| format!("{error}"))? {
        Size(0) => Err("give a size above zero".to_owned()),
        Size(bytes) => Ok(bytes),
    }
}
