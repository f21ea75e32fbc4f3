//! The flags of every command that connects.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use farblock::{
    DhchapKey, Error, Host, Location, Namespace, Nqn, Options, Policy, TlsKey, Uuid, WriteCache,
    blocking,
};
use farblock_core::bindings::{parse_deadline, parse_keep_alive};
use farblock_core::frontend;
use farblock_fabric::{AckTimeout, NetworkOptions, parse_tos};

/// How long a one-shot command holds I/O for a lost target.
const ONE_SHOT_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The name to connect under [default: /etc/nvme/hostnqn, else a generated, saved one]
    #[arg(long, value_name = "NQN", value_parser = Nqn::from_input)]
    host_nqn: Option<Nqn>,
    /// The ID to connect under [default: from --host-nqn, else /etc/nvme/hostid]
    #[arg(long, value_name = "UUID")]
    host_id: Option<Uuid>,
    /// A file with this host's DH-HMAC-CHAP key. It is read again at each authentication
    #[arg(long, value_name = "FILE")]
    pub dhchap_key_file: Option<PathBuf>,
    /// A file with the key that the target must prove to have
    #[arg(long, value_name = "FILE", requires = "dhchap_key_file")]
    pub dhchap_controller_key_file: Option<PathBuf>,
    /// A file with this host's TLS key. Every path is then encrypted, or refused
    #[arg(long, value_name = "FILE")]
    pub tls_key_file: Option<PathBuf>,
    /// Insist on TLS, with a key that is generated from the DH-HMAC-CHAP key
    #[arg(long, requires = "dhchap_key_file", conflicts_with = "tls_key_file")]
    pub concat: bool,
    /// With TLS, still use RDMA, and plain TCP where the target has no TLS
    #[arg(long)]
    allow_plain_text: bool,
    /// How many I/O queues on each path, each with a thread [default: one a core, up to 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    queues: Option<u16>,
    /// How many commands in flight on each queue
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    #[arg(default_value = "128")]
    depth: u16,
    /// The traffic class, as the IP header's ToS byte: four times the DSCP
    #[arg(long, value_name = "N", value_parser = parse_tos)]
    tos: Option<u8>,
    /// How long a RoCE or InfiniBand card waits before it sends again, such as 67ms
    #[arg(long, value_name = "TIME")]
    ack_timeout: Option<AckTimeout>,
    /// Check TCP headers with CRC32C
    #[arg(long)]
    header_digest: bool,
    /// Check TCP data with CRC32C
    #[arg(long)]
    data_digest: bool,
    /// How long a path may be silent before it is given up
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_keep_alive)]
    keep_alive: Duration,
    /// How long to hold I/O while no path works [default: 10m for mount and connect, else 30s]
    #[arg(long, value_name = "TIME|never", value_parser = |text: &str| parse_deadline(text).map(Deadline))]
    deadline: Option<Deadline>,
    /// When a write ends, on a target other than farblockd that has a volatile cache
    #[arg(long, value_enum, default_value_t, value_name = "MODE")]
    write_cache: WriteCacheName,
    /// How to choose among paths
    #[arg(long, value_enum, default_value_t)]
    policy: PolicyName,
    /// Add every other address at which the cluster lists the subsystem as a path
    #[arg(long)]
    all_paths: bool,
    /// Ask only the targets that are named, and not those that they refer to
    #[arg(long)]
    no_referrals: bool,
}

#[derive(Clone, Copy)]
struct Deadline(Option<Duration>);

#[derive(Clone, Copy, Default, ValueEnum)]
enum PolicyName {
    #[default]
    Failover,
    RoundRobin,
    LeastQueueDepth,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum WriteCacheName {
    /// Once a flush has made it durable
    #[default]
    #[value(alias = "write-through")]
    Through,
    /// Once the target has it
    #[value(alias = "write-back")]
    Back,
}

impl Connection {
    /// The options of a long-running command: `mount` or `connect`.
    pub fn options(&self) -> Result<Options, Error> {
        self.applied_to(Options::new())
    }

    pub fn one_shot_options(&self) -> Result<Options, Error> {
        self.applied_to(Options::new().deadline(Some(ONE_SHOT_DEADLINE)))
    }

    /// Connects for a one-shot command.
    pub fn namespace(&self, paths: &[Location]) -> Result<Connected, Error> {
        let namespace = blocking::Namespace::connect_with(paths, &self.one_shot_options()?)?;
        Ok(Connected(namespace.into()))
    }

    pub fn network(&self) -> NetworkOptions {
        NetworkOptions { tos: self.tos, ack_timeout: self.ack_timeout }
    }

    /// Whether the flags ask for TLS.
    pub fn has_tls(&self) -> bool {
        self.tls_key_file.is_some() || self.concat
    }

    /// The identity that the flags give, if they give one.
    pub fn host(&self) -> Option<Host> {
        frontend::host_of(self.host_nqn.clone(), self.host_id)
    }

    fn applied_to(&self, mut options: Options) -> Result<Options, Error> {
        if let Some(file) = &self.dhchap_key_file {
            options = options.dhchap_key(DhchapKey::from_file(file)?);
        }
        if let Some(file) = &self.dhchap_controller_key_file {
            options = options.dhchap_controller_key(DhchapKey::from_file(file)?);
        }
        if let Some(file) = &self.tls_key_file {
            options = options.tls_key(TlsKey::from_file(file)?);
        }
        options = options.secure_concatenation(self.concat).allow_plain_text(self.allow_plain_text);
        if let Some(host) = self.host() {
            options = options.host(host);
        }
        if let Some(tos) = self.tos {
            options = options.tos(tos);
        }
        if let Some(timeout) = self.ack_timeout {
            options = options.ack_timeout(timeout.time());
        }
        if let Some(queues) = self.queues {
            options = options.queues(queues.into());
        }
        if let Some(Deadline(deadline)) = self.deadline {
            options = options.deadline(deadline);
        }
        let policy = match self.policy {
            PolicyName::Failover => Policy::Failover,
            PolicyName::RoundRobin => Policy::RoundRobin,
            PolicyName::LeastQueueDepth => Policy::LeastQueueDepth,
        };
        let options = options.write_cache(match self.write_cache {
            WriteCacheName::Through => WriteCache::Through,
            WriteCacheName::Back => WriteCache::Back,
        });
        let options = options.depth(self.depth).keep_alive(self.keep_alive);
        let options = options.all_paths(self.all_paths).follow_referrals(!self.no_referrals);
        Ok(options.policy(policy).header_digest(self.header_digest).data_digest(self.data_digest))
    }
}

/// A namespace that is closed on drop, so that it disconnects cleanly before the process exits.
pub struct Connected(pub Namespace);

impl Drop for Connected {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The arguments of a command that makes one query or one change to a namespace.
#[derive(Args)]
pub struct Query {
    /// ADDRESS/NQN/NSID or ADDRESS/NAME. Several are paths to one namespace
    #[arg(required = true, value_name = "NAMESPACE")]
    pub paths: Vec<Location>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub connection: Connection,
}

/// A usage error that is found only after parsing. It makes the exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);
