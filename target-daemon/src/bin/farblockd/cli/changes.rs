//! The subcommands that change a running daemon. Each is one call of the control API.

use std::num::NonZeroU64;
use std::path;

use clap::builder::TypedValueParser;
use clap::{ArgGroup, Args, Subcommand, value_parser};
use farblock_fabric::Address;
use farblock_nvme::Nqn;
use farblock_target::AnaState;
use farblock_target::export::NamespaceExport;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Daemon;
use super::grant::Grant;
use crate::config::{self, Keys};
use crate::control::calls::{Action, AnaChange, Change, Flags, Item};
use crate::state::Adoption;

#[derive(Subcommand)]
pub enum Changing {
    /// Make a running daemon serve what its configuration file says now
    Reload {
        /// Let namespaces become smaller, which loses the data beyond their new end
        #[arg(long)]
        allow_shrink: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Add, remove, resize or limit a namespace
    #[command(subcommand)]
    Namespace(Namespace),
    /// Add or remove a subsystem
    #[command(subcommand)]
    Subsystem(Subsystem),
    /// Let a host use a subsystem, shut it out, or limit it
    #[command(subcommand)]
    Host(Host),
    /// Add or remove a listener
    #[command(subcommand)]
    Listener(Listener),
    /// Accept the drive that a namespace has now, after its own was replaced or its state damaged
    Adopt {
        #[command(flatten)]
        which: Which,
        /// The new drive, if it has another path than the old one
        #[arg(value_parser = absolute_text)]
        path: Option<String>,
        /// It holds a copy of the old data, so let hosts take it for the same disk
        #[arg(long)]
        keep_identifiers: bool,
        /// Start with no reservations, if they are missing or damaged
        #[arg(long)]
        reset_reservations: bool,
        /// Let the copy be smaller than the old drive
        #[arg(long, requires = "keep_identifiers")]
        allow_shrink: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Set how listeners serve a group of namespaces
    Ana {
        /// optimized, non-optimized or inaccessible
        state: AnaState,
        /// The namespaces' ana_group
        #[arg(long, default_value_t = 1, value_parser = up_to(NamespaceExport::MAX_ANA_GROUP))]
        group: u32,
        /// Only at this listener [default: at all]
        #[arg(long, value_name = "ADDRESS")]
        listener: Option<Address>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Subcommand)]
pub enum Namespace {
    /// Export a drive, a file or memory
    Add(Box<NewNamespace>),
    /// Stop exporting a namespace. Its drive or file is left as it is
    Remove {
        #[command(flatten)]
        which: Which,
        /// Delete its identifiers and reservations too
        #[arg(long)]
        forget: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Resize a file or memory, or take up the new size of a device
    Resize {
        #[command(flatten)]
        which: Which,
        /// Such as 20G [default: the size that its device or file has now]
        #[arg(value_parser = size)]
        size: Option<Value>,
        /// Let it become smaller, which loses the data beyond its new end
        #[arg(long)]
        allow_shrink: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Cap what all hosts together do with a namespace
    #[command(group(some_cap()))]
    Limit {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        caps: Caps,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub struct NewNamespace {
    /// The subsystem
    nqn: Nqn,
    /// A block device or file
    #[arg(required_unless_present = "memory", value_parser = absolute_text)]
    path: Option<String>,
    /// Export this much memory instead, whose contents end with the daemon
    #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with_all = ["path", "size"])]
    memory: Option<Value>,
    /// [default: the one that has this path already, or one above all others]
    #[arg(long, value_parser = up_to(NamespaceExport::MAX_ID))]
    id: Option<u32>,
    /// Create a missing file with this size, such as 10G
    #[arg(long, value_parser = size)]
    size: Option<Value>,
    /// [default: the recorded one, or the drive's smallest]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    block_size: Option<Value>,
    /// [default: generated once, and saved]
    #[arg(long)]
    uuid: Option<Uuid>,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Whether a write is durable when it completes, or at the next flush [default: through]
    #[arg(long, value_name = "MODE", value_parser = ["through", "back"])]
    write_cache: Option<String>,
    /// Its ANA group [default: 1]
    #[arg(long, value_name = "GROUP", value_parser = up_to(NamespaceExport::MAX_ANA_GROUP))]
    ana_group: Option<u32>,
    #[command(flatten)]
    caps: Caps,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
pub enum Subsystem {
    /// Add a subsystem, with no namespaces yet
    Add {
        /// Its name
        #[arg(value_parser = config::subsystem_nqn)]
        nqn: Nqn,
        /// Let in whoever can reach a listener
        #[arg(long)]
        allow_any_host: bool,
        /// [default: generated once, and saved]
        #[arg(long, value_parser = config::serial)]
        serial: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Remove a subsystem with its namespaces, and disconnect its hosts
    Remove {
        /// Its name
        nqn: Nqn,
        /// Delete its namespaces' identifiers and reservations too
        #[arg(long)]
        forget: bool,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Subcommand)]
pub enum Host {
    /// Let a host connect, or change its keys and what it may use
    Add {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN
        host: Nqn,
        #[command(flatten)]
        grant: Grant,
        #[command(flatten)]
        caps: Caps,
        #[command(flatten)]
        common: Common,
    },
    /// Disconnect a host, keep it out, and forget its keys and limits
    Remove {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN
        host: Nqn,
        #[command(flatten)]
        common: Common,
    },
    /// Close a host's connections, so that it must prove its key again
    Disconnect {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN
        host: Nqn,
        #[command(flatten)]
        common: Common,
    },
    /// Cap what a host does with a subsystem
    #[command(group(some_cap()))]
    Limit {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN [default: each host that has no cap of its own]
        host: Option<Nqn>,
        #[command(flatten)]
        caps: Caps,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Subcommand)]
pub enum Listener {
    /// Listen at an address too. The first takes the place of the default one on loopback
    Add(Where),
    /// Stop listening at an address, and disconnect the hosts there
    Remove(Where),
}

#[derive(Args)]
pub struct Where {
    /// Such as rdma://192.0.2.1 or tcp://192.0.2.1:4420
    address: Address,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Which {
    /// The subsystem
    nqn: Nqn,
    /// The namespace's ID
    #[arg(value_parser = up_to(NamespaceExport::MAX_ID))]
    id: u32,
}

#[derive(Args)]
pub struct Caps {
    /// The most commands in a second, or none
    #[arg(long, value_name = "N", value_parser = iops)]
    max_iops: Option<Value>,
    /// The most data in a second, such as 200M, or none
    #[arg(long, value_name = "SIZE", value_parser = bandwidth)]
    max_bandwidth: Option<Value>,
}

#[derive(Args)]
pub struct Common {
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: Daemon,
}

impl Changing {
    pub fn into_change(self) -> (Change, Common) {
        let mut flags = Flags::default();
        let (action, common) = match self {
            Self::Reload { allow_shrink, common } => {
                flags.allow_shrink = allow_shrink;
                (Action::Reload, common)
            }
            Self::Namespace(namespace) => namespace.into_action(&mut flags),
            Self::Subsystem(Subsystem::Add { nqn, allow_any_host, serial, common }) => {
                let keys = given([
                    ("allow_any_host", set(allow_any_host)),
                    ("serial", serial.map(Value::from)),
                ]);
                (Action::Put(Item::Subsystem(nqn), keys), common)
            }
            Self::Subsystem(Subsystem::Remove { nqn, forget, common }) => {
                flags.forget = forget;
                (Action::Remove(Item::Subsystem(nqn)), common)
            }
            Self::Host(Host::Add { nqn, host, grant, caps, common }) => {
                (Action::Put(Item::Host(nqn, host), [grant.keys(), caps.keys("")].concat()), common)
            }
            Self::Host(Host::Remove { nqn, host, common }) => {
                (Action::Remove(Item::Host(nqn, host)), common)
            }
            Self::Host(Host::Disconnect { nqn, host, common }) => {
                (Action::Disconnect(nqn, host), common)
            }
            Self::Host(Host::Limit { nqn, host: Some(host), caps, common }) => {
                (Action::Patch(Item::Host(nqn, host), caps.keys("")), common)
            }
            Self::Host(Host::Limit { nqn, host: None, caps, common }) => {
                (Action::Patch(Item::Subsystem(nqn), caps.keys("host_")), common)
            }
            Self::Listener(Listener::Add(it)) => {
                (Action::Put(Item::Listener(it.address), Keys::new()), it.common)
            }
            Self::Listener(Listener::Remove(it)) => {
                (Action::Remove(Item::Listener(it.address)), it.common)
            }
            Self::Adopt {
                which,
                path,
                keep_identifiers,
                reset_reservations,
                allow_shrink,
                common,
            } => {
                flags.allow_shrink = allow_shrink;
                (
                    Action::Adopt(
                        which.nqn,
                        which.id,
                        path,
                        Adoption { keep_identifiers, reset_reservations },
                    ),
                    common,
                )
            }
            Self::Ana { state, group, listener, common } => {
                let (state, listener) = (state.to_string(), listener.map(|it| it.to_string()));
                (Action::Ana(AnaChange { group, state, listener }), common)
            }
        };
        (Change { action, flags: Flags { dry_run: common.dry_run, ..flags } }, common)
    }
}

impl Namespace {
    fn into_action(self, flags: &mut Flags) -> (Action, Common) {
        match self {
            Self::Add(it) => {
                let mut keys = given([
                    ("path", it.path.map(Value::from)),
                    ("memory", it.memory),
                    ("size", it.size),
                    ("block_size", it.block_size),
                    ("uuid", it.uuid.map(|it| json!(it))),
                    ("read_only", set(it.read_only)),
                    ("write_cache", it.write_cache.map(Value::from)),
                    ("ana_group", it.ana_group.map(Value::from)),
                ]);
                keys.extend(it.caps.keys(""));
                match it.id {
                    Some(id) => (Action::Put(Item::Namespace(it.nqn, id), keys), it.common),
                    None => (Action::Append(it.nqn, keys), it.common),
                }
            }
            Self::Remove { which, forget, common } => {
                flags.forget = forget;
                (Action::Remove(Item::Namespace(which.nqn, which.id)), common)
            }
            Self::Resize { which, size, allow_shrink, common } => {
                flags.allow_shrink = allow_shrink;
                (Action::Resize(which.nqn, which.id, size), common)
            }
            Self::Limit { which, caps, common } => {
                (Action::Patch(Item::Namespace(which.nqn, which.id), caps.keys("")), common)
            }
        }
    }
}

impl Caps {
    fn keys(self, prefix: &str) -> Keys {
        given([
            (&format!("{prefix}max_iops"), self.max_iops),
            (&format!("{prefix}max_bandwidth"), self.max_bandwidth),
        ])
    }
}

pub(super) fn given<const N: usize>(keys: [(&str, Option<Value>); N]) -> Keys {
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn set(flag: bool) -> Option<Value> {
    flag.then_some(Value::Bool(true))
}

fn some_cap() -> ArgGroup {
    ArgGroup::new("cap").args(["max_iops", "max_bandwidth"]).required(true).multiple(true)
}

fn up_to(most: u32) -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(most))
}

/// The daemon has another working folder, and its file holds only UTF-8.
pub fn absolute_text(text: &str) -> Result<String, String> {
    let path = path::absolute(text).map_err(|error| error.to_string())?;
    path.into_os_string().into_string().map_err(|_| "its folder's name is not UTF-8".to_owned())
}

/// As it was typed, for the file.
fn size(text: &str) -> Result<Value, String> {
    super::size(text)
        .map(|bytes| if text.parse() == Ok(bytes) { json!(bytes) } else { json!(text) })
}

fn iops(text: &str) -> Result<Value, String> {
    match text.parse::<NonZeroU64>() {
        Ok(iops) => Ok(json!(iops)),
        Err(_) if text == "none" => Ok(Value::Null),
        Err(_) => Err("give a whole number above zero, or none".to_owned()),
    }
}

fn bandwidth(text: &str) -> Result<Value, String> {
    if text == "none" { Ok(Value::Null) } else { size(text.strip_suffix("/s").unwrap_or(text)) }
}
