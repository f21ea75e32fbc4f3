//! `farblockd host`: who a host is, what it must prove, and what it may use.

use anyhow::Result;
use clap::{Args, Subcommand};
use farblock_nvme::Nqn;
use farblock_target::config::{self, KeyFiles};
use farblock_target::display;
use farblock_target::sys::absolute_text;
use farblock_target_api::volume::check_word;
use farblock_target_api::{Action, Flags, Item, Keys};
use farblock_target_core::export::NamespaceExport;
use serde_json::{Value, json};

use super::common::{Call, Common};
use super::values::{Caps, given, set, some_cap};
use crate::output::{print, print_lines};

#[derive(Subcommand)]
pub enum Host {
    /// Give a host its keys, a short name and groups, or change those
    Define {
        /// The host's NQN, or the short name that it has
        #[arg(value_parser = config::host_nqn)]
        host: Nqn,
        #[command(flatten)]
        definition: Definition,
        /// Take a namespace away from it even if it has reserved that or is using it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
    /// List the hosts that are defined
    List(Call),
    /// Disconnect a host, and remove it from every subsystem, group and volume
    Delete {
        /// The host's NQN or short name
        host: Nqn,
        #[command(flatten)]
        common: Common,
    },
    /// Let a host or a group use a subsystem, or change its keys and what it may use there
    Add {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN or short name, or @GROUP
        #[arg(value_parser = config::host_nqn)]
        host: Nqn,
        #[command(flatten)]
        grant: Grant,
        /// Take a namespace away from it even if it has reserved that or is using it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        caps: Caps,
        #[command(flatten)]
        common: Common,
    },
    /// Disconnect a host from a subsystem, keep it out, and forget its keys and limits there
    Remove {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN or short name, or @GROUP
        host: Nqn,
        #[command(flatten)]
        common: Common,
    },
    /// Close a host's connections, so that it must prove its key again
    #[command(override_usage = "\
        farblockd host disconnect [OPTIONS] <NQN> <HOST>\n       \
        farblockd host disconnect [OPTIONS] --all-subsystems <HOST>")]
    Disconnect {
        /// The subsystem
        #[arg(required_unless_present = "all_subsystems")]
        nqn: Option<Nqn>,
        /// The host's NQN or short name
        #[arg(required_unless_present = "all_subsystems")]
        host: Option<Nqn>,
        /// Close this host's connections to every subsystem
        #[arg(long, value_name = "HOST", conflicts_with_all = ["nqn", "host"])]
        all_subsystems: Option<Nqn>,
        #[command(flatten)]
        common: Common,
    },
    /// Cap what a host does with a subsystem
    #[command(group(some_cap()))]
    Limit {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN or short name, or @GROUP [default: each host that has no cap of its own]
        host: Option<Nqn>,
        #[command(flatten)]
        caps: Caps,
        #[command(flatten)]
        common: Common,
    },
}

/// What is left out stays as it is.
#[derive(Args)]
pub struct Definition {
    /// What commands, the status and the log call it, or none
    #[arg(long, value_parser = name)]
    name: Option<Value>,
    /// Its groups, such as web,backup, or none
    #[arg(long, value_parser = groups)]
    groups: Option<Value>,
    /// Make it prove the DH-HMAC-CHAP key in this file, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_key_file: Option<Value>,
    /// Prove to it the key in this file when it asks, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_controller_key_file: Option<Value>,
    /// Let it use TLS with the key in this file, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    tls_key_file: Option<Value>,
}

/// What is left out stays as it is.
#[derive(Args)]
pub struct Grant {
    /// Make it prove the key in this file here, or none [default: the one that it has, anywhere]
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_key_file: Option<Value>,
    /// Prove to it the key in this file when it asks, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_controller_key_file: Option<Value>,
    /// Let it use TLS here with the key in this file, or with none of this subsystem's own
    #[arg(long, value_name = "FILE", value_parser = file)]
    tls_key_file: Option<Value>,
    /// Forget the keys that it has here, so that those of `host define` count
    #[arg(long, conflicts_with_all = KeyFiles::SETTINGS)]
    defined_keys: bool,
    /// Show it only these namespaces, such as 1,2, or all, or none
    #[arg(long, value_name = "IDS", value_parser = ids)]
    namespaces: Option<Value>,
    /// Refuse its writes and its reservations
    #[arg(long)]
    read_only: bool,
    /// Undo --read-only
    #[arg(long, conflicts_with = "read_only")]
    read_write: bool,
}

impl Host {
    pub async fn run(self) -> Result<()> {
        let mut flags = Flags::default();
        let (action, common) = match self {
            Self::List(call) => return list(&call).await,
            Self::Define { host, definition, force, common } => {
                flags.force = force;
                (Action::Put(Item::DefinedHost(host), definition.keys()), common)
            }
            Self::Delete { host, common } => (Action::Remove(Item::DefinedHost(host)), common),
            Self::Add { nqn, host, grant, force, caps, common } => {
                flags.force = force;
                (Action::Put(Item::Host(nqn, host), [grant.keys(), caps.keys("")].concat()), common)
            }
            Self::Remove { nqn, host, common } => (Action::Remove(Item::Host(nqn, host)), common),
            Self::Disconnect { nqn, host, all_subsystems, common } => {
                let host = host.or(all_subsystems).expect("one of the two is required");
                (Action::Disconnect(nqn, host), common)
            }
            Self::Limit { nqn, host: Some(host), caps, common } => {
                (Action::Patch(Item::Host(nqn, host), caps.keys("")), common)
            }
            Self::Limit { nqn, host: None, caps, common } => {
                (Action::Patch(Item::Subsystem(nqn), caps.keys("host_")), common)
            }
        };
        common.change(action, flags).await
    }
}

async fn list(call: &Call) -> Result<()> {
    let hosts = call.daemon.lenient_client()?.status().await?.hosts;
    if call.json {
        print(serde_json::to_string_pretty(&hosts)? + "\n")
    } else {
        print_lines(&display::hosts::list(&hosts))
    }
}

impl Definition {
    fn keys(self) -> Keys {
        given([
            ("name", self.name),
            ("groups", self.groups),
            ("dhchap_key_file", self.dhchap_key_file),
            ("dhchap_controller_key_file", self.dhchap_controller_key_file),
            ("tls_key_file", self.tls_key_file),
        ])
    }
}

impl Grant {
    fn keys(self) -> Keys {
        let read_only = set(self.read_only).or(self.read_write.then_some(Value::Null));
        let needs_no_key = self.dhchap_key_file == Some(Value::Null)
            && self.tls_key_file.as_ref().is_none_or(Value::is_null);
        let or_forgotten =
            |value: Option<Value>| value.or(self.defined_keys.then_some(Value::Null));
        given([
            ("allow_no_key", or_forgotten(set(needs_no_key))),
            ("dhchap_key_file", or_forgotten(self.dhchap_key_file)),
            ("dhchap_controller_key_file", or_forgotten(self.dhchap_controller_key_file)),
            ("tls_key_file", or_forgotten(self.tls_key_file)),
            ("namespaces", self.namespaces),
            ("read_only", read_only),
        ])
    }
}

fn name(text: &str) -> Result<Value, String> {
    if text == "none" { Ok(Value::Null) } else { config::host_name(text).map(Value::from) }
}

fn groups(text: &str) -> Result<Value> {
    if text == "none" {
        return Ok(Value::Null);
    }
    let group = |it: &str| check_word(it.trim().trim_start_matches(config::GROUP_PREFIX));
    Ok(text.split(',').map(group).collect::<Result<_, _>>()?)
}

fn file(text: &str) -> Result<Value, String> {
    if text == "none" { Ok(Value::Null) } else { absolute_text(text).map(Value::from) }
}

fn ids(text: &str) -> Result<Value, &'static str> {
    let id =
        |it: &str| it.trim().parse().ok().filter(|id| (1..=NamespaceExport::MAX_ID).contains(id));
    let list: Option<Value> = text.split(',').map(id).collect();
    match text {
        "all" => Ok(Value::Null),
        "none" => Ok(json!([])),
        _ => list.ok_or("give IDs such as 1,2, or all, or none"),
    }
}
