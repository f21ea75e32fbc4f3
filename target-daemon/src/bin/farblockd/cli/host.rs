//! `farblockd host`: what a host must prove, and what it may use.

use clap::{Args, Subcommand};
use farblock_nvme::Nqn;
use farblock_target::config;
use farblock_target::sys::absolute_text;
use farblock_target_api::{Action, Flags, Item, Keys};
use farblock_target_core::export::NamespaceExport;
use serde_json::{Value, json};

use super::values::{Caps, given, set, some_cap};

#[derive(Subcommand)]
pub enum Host {
    /// Let a host connect, or change its keys and what it may use
    Add {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN
        #[arg(value_parser = config::host_nqn)]
        host: Nqn,
        #[command(flatten)]
        grant: Grant,
        /// Take a namespace away from it even if it has reserved that or is using it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        caps: Caps,
    },
    /// Disconnect a host, keep it out, and forget its keys and limits
    Remove {
        /// The subsystem
        nqn: Nqn,
        /// The host's NQN
        host: Nqn,
    },
    /// Close a host's connections, so that it must prove its key again
    #[command(override_usage = "\
        farblockd host disconnect [OPTIONS] <NQN> <HOST>\n       \
        farblockd host disconnect [OPTIONS] --all-subsystems <HOST>")]
    Disconnect {
        /// The subsystem
        #[arg(required_unless_present = "all_subsystems")]
        nqn: Option<Nqn>,
        /// The host's NQN
        #[arg(required_unless_present = "all_subsystems")]
        host: Option<Nqn>,
        /// Close this host's connections to every subsystem
        #[arg(long, value_name = "HOST", conflicts_with_all = ["nqn", "host"])]
        all_subsystems: Option<Nqn>,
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
    },
}

/// What is left out stays as it is.
#[derive(Args)]
pub struct Grant {
    /// Make it prove the key in this file, or none [default: the one that it has, in any subsystem]
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_key_file: Option<Value>,
    /// Prove to it the key in this file when it asks, or none
    #[arg(long, value_name = "FILE", value_parser = file)]
    dhchap_controller_key_file: Option<Value>,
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
    pub fn into_action(self, flags: &mut Flags) -> Action {
        match self {
            Self::Add { nqn, host, grant, force, caps } => {
                flags.force = force;
                Action::Put(Item::Host(nqn, host), [grant.keys(), caps.keys("")].concat())
            }
            Self::Remove { nqn, host } => Action::Remove(Item::Host(nqn, host)),
            Self::Disconnect { nqn, host, all_subsystems } => {
                let host = host.or(all_subsystems).expect("one of the two is required");
                Action::Disconnect(nqn, host)
            }
            Self::Limit { nqn, host: Some(host), caps } => {
                Action::Patch(Item::Host(nqn, host), caps.keys(""))
            }
            Self::Limit { nqn, host: None, caps } => {
                Action::Patch(Item::Subsystem(nqn), caps.keys("host_"))
            }
        }
    }
}

impl Grant {
    fn keys(self) -> Keys {
        let read_only = set(self.read_only).or(self.read_write.then_some(Value::Null));
        given([
            ("allow_no_key", set(self.dhchap_key_file == Some(Value::Null))),
            ("dhchap_key_file", self.dhchap_key_file),
            ("dhchap_controller_key_file", self.dhchap_controller_key_file),
            ("namespaces", self.namespaces),
            ("read_only", read_only),
        ])
    }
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
