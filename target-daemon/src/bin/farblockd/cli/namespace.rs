//! `farblockd namespace`.

use std::num::NonZeroU16;

use clap::builder::TypedValueParser;
use clap::{Args, Subcommand};
use farblock_nvme::{Nqn, Nsid};
use farblock_target::config;
use farblock_target::sys::absolute_text;
use farblock_target_api::{Action, Flags, Item};
use farblock_target_core::export::{NamespaceExport, WriteCache};
use serde_json::{Value, json};
use uuid::Uuid;

use super::values::{Caps, given, set, size, some_cap, up_to};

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
        /// Remove it even if a host has reserved it or is using it, or the daemon has its last copy
        #[arg(long)]
        force: bool,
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
    },
    /// Cap what all hosts together do with a namespace
    #[command(group(some_cap().arg("max_depth")))]
    Limit {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        caps: Caps,
        /// The most commands under way while several hosts compete, or default
        #[arg(long, value_name = "N", value_parser = depth)]
        max_depth: Option<Value>,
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
    /// [default: the one that has this path already, or one that was never used]
    #[arg(long, value_parser = nsid())]
    id: Option<Nsid>,
    /// Create a new file with this size, such as 10G. A file that holds data is refused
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
    #[arg(long, value_name = "MODE", value_parser = config::write_cache)]
    write_cache: Option<WriteCache>,
    /// Its ANA group [default: 1]
    #[arg(long, value_name = "GROUP", value_parser = up_to(NamespaceExport::MAX_ANA_GROUP))]
    ana_group: Option<u32>,
    /// Keep its reservations in this file or device, which another target reaches too
    #[arg(long, value_name = "PATH", value_parser = absolute_text, conflicts_with = "memory")]
    #[arg(requires_all = ["size", "block_size", "uuid"])]
    reservations: Option<String>,
    /// It is new to both targets of a pair, so set up its reservations if they are blank
    #[arg(long, requires = "reservations")]
    init: bool,
    /// Use an ID even if a host is still granted it from an earlier volume
    #[arg(long, requires = "id")]
    force: bool,
    #[command(flatten)]
    caps: Caps,
    /// The most commands under way while several hosts compete, or default
    #[arg(long, value_name = "N", value_parser = depth)]
    max_depth: Option<Value>,
}

#[derive(Args)]
pub struct Which {
    /// The subsystem
    pub nqn: Nqn,
    /// The namespace's ID
    #[arg(value_parser = nsid())]
    pub id: Nsid,
}

impl Namespace {
    pub fn into_action(self, flags: &mut Flags) -> Action {
        match self {
            Self::Add(it) => {
                (flags.init, flags.force) = (it.init, it.force);
                let mut keys = given([
                    ("path", it.path.map(Value::from)),
                    ("memory", it.memory),
                    ("size", it.size),
                    ("block_size", it.block_size),
                    ("uuid", it.uuid.map(|it| json!(it))),
                    ("read_only", set(it.read_only)),
                    ("write_cache", it.write_cache.map(|it| config::write_cache_name(it).into())),
                    ("ana_group", it.ana_group.map(Value::from)),
                    ("reservations", it.reservations.map(Value::from)),
                    ("max_depth", it.max_depth),
                ]);
                keys.extend(it.caps.keys(""));
                match it.id {
                    Some(id) => Action::Put(Item::Namespace(it.nqn, id), keys),
                    None => Action::Append(it.nqn, keys),
                }
            }
            Self::Remove { which, forget, force } => {
                (flags.forget, flags.force) = (forget, force);
                Action::Remove(Item::Namespace(which.nqn, which.id))
            }
            Self::Resize { which, size, allow_shrink } => {
                flags.allow_shrink = allow_shrink;
                Action::Resize(which.nqn, which.id, size)
            }
            Self::Limit { which, caps, max_depth } => {
                let keys = [caps.keys(""), given([("max_depth", max_depth)])].concat();
                Action::Patch(Item::Namespace(which.nqn, which.id), keys)
            }
        }
    }
}

fn nsid() -> impl TypedValueParser<Value = Nsid> {
    up_to(NamespaceExport::MAX_ID).map(Nsid)
}

fn depth(text: &str) -> Result<Value, &'static str> {
    match text.parse::<NonZeroU16>() {
        Ok(depth) => Ok(json!(depth)),
        Err(_) if text == "default" => Ok(Value::Null),
        Err(_) => Err("give a number from 1 to 65535, or default"),
    }
}
