//! `farblockd volume`.

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use farblock_nvme::Nqn;
use farblock_target::{config, display};
use farblock_target_api::routes::VolumeQuery;
use farblock_target_api::volume::{
    self, Name, NewVolume, Permission, Rollback, Update, VolumeAction,
};
use farblock_target_api::{Action, Flags};
use serde_json::Value;
use uuid::Uuid;

use super::backup::{Export, Import};
use super::common::{Call, Common};
use super::snapshot::{Which, wrong_call};
use super::values::{Caps, size, some_cap};
use crate::output::{print, print_lines};

#[derive(Subcommand)]
pub enum Volume {
    /// Create a volume, empty, as a clone of a snapshot, or from an RBD image
    Create(Box<Create>),
    /// List volumes
    List {
        /// Only those in this pool
        #[arg(long)]
        pool: Option<String>,
        /// Only those with this label. May be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
        label: Vec<(String, String)>,
        #[command(flatten)]
        call: Call,
    },
    /// Show all about a volume or a snapshot
    Show {
        /// VOLUME or VOLUME@SNAPSHOT
        name: Name,
        #[command(flatten)]
        call: Call,
    },
    /// Make a volume larger
    Grow {
        /// The volume
        name: Name,
        /// Its new size, such as 2T
        #[arg(value_parser = size)]
        size: Value,
        #[command(flatten)]
        common: Common,
    },
    /// Let a host use a volume or read a snapshot. Unless the volume is shared, that fences its writer
    Allow {
        /// VOLUME or VOLUME@SNAPSHOT
        name: Name,
        /// The host's NQN or short name, or @GROUP
        #[arg(value_parser = config::host_nqn)]
        host: Nqn,
        /// Let it only read, beside the writer
        #[arg(long)]
        read_only: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Disconnect a host, and keep it out
    Revoke {
        /// VOLUME or VOLUME@SNAPSHOT
        name: Name,
        /// The host's NQN or short name, or @GROUP
        host: Nqn,
        #[command(flatten)]
        common: Common,
    },
    /// Cap what all hosts together do with a volume
    #[command(group(some_cap()))]
    Limit {
        /// VOLUME or VOLUME@SNAPSHOT
        name: Name,
        #[command(flatten)]
        caps: Caps,
        #[command(flatten)]
        common: Common,
    },
    /// Set or remove labels
    #[command(group(ArgGroup::new("some").args(["labels", "remove"]).required(true).multiple(true)))]
    Label {
        /// VOLUME or VOLUME@SNAPSHOT
        name: Name,
        /// The labels to set
        #[arg(value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, String)>,
        /// Remove this label. May be repeated
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Return a volume to one of its snapshots. What was written since is lost
    Rollback {
        #[command(flatten)]
        which: Which,
        /// Only if the volume has this UUID. A repeated command then never rolls it back again
        #[arg(long)]
        uuid: Option<Uuid>,
        /// Roll it back even if a host is using it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Delete a volume and its data
    Delete {
        /// The volume, or a snapshot as VOLUME@SNAPSHOT
        name: Name,
        /// Delete its snapshots too
        #[arg(long)]
        with_snapshots: bool,
        /// Delete it even if a host is using it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Write a snapshot, or its changes since another, in Ceph's RBD diff format
    Export(Export),
    /// Create or update a volume from the output of export
    Import(Import),
}

#[derive(Args)]
pub struct Create {
    /// Its name
    name: Name,
    /// Such as 1T. Space is taken only as it is written [default for a clone: the snapshot's]
    #[arg(long, value_parser = size, required_unless_present_any = ["from", "adopt"])]
    size: Option<Value>,
    /// [default: the only one]
    #[arg(long)]
    pool: Option<String>,
    /// Make it a clone of this snapshot
    #[arg(long, value_name = "VOLUME@SNAPSHOT")]
    from: Option<Name>,
    /// Make this RBD image the volume, with its name, its size and its contents
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["from", "size"])]
    adopt: Option<String>,
    /// Let this host read and write. With --shared, it may be repeated, or be @GROUP
    #[arg(long, value_name = "HOST", value_parser = config::host_nqn)]
    allow_host: Vec<Nqn>,
    /// Let this host or @GROUP only read. May be repeated
    #[arg(long, value_name = "HOST", value_parser = config::host_nqn)]
    allow_reader: Vec<Nqn>,
    /// Let several hosts write, as for a cluster file system
    #[arg(long)]
    shared: bool,
    /// [default: the pool's smallest]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    block_size: Option<Value>,
    #[command(flatten)]
    caps: Caps,
    /// May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    common: Common,
}

impl Volume {
    pub async fn run(self) -> Result<()> {
        let mut flags = Flags::default();
        let (action, common) = match self {
            Self::List { pool, label, call } => return list(pool, &label, &call).await,
            Self::Show { name, call } => {
                return call.show(VolumeQuery::One(name), display::volumes::volume).await;
            }
            Self::Export(export) => return export.run().await,
            Self::Import(import) => return import.run().await,
            Self::Create(create) => create.into_action(),
            Self::Grow { name, size, common } => (
                VolumeAction::Update(name, Update { size: Some(size), ..Update::default() }),
                common,
            ),
            Self::Allow { name, host, read_only, common } => {
                (VolumeAction::Allow(name, host, Permission { read_only }), common)
            }
            Self::Revoke { name, host, common } => (VolumeAction::Revoke(name, host), common),
            Self::Limit { name, caps: Caps { max_iops, max_bandwidth }, common } => (
                VolumeAction::Update(name, Update { max_iops, max_bandwidth, ..Update::default() }),
                common,
            ),
            Self::Label { name, labels, remove, common } => {
                let set = labels.into_iter().map(|(key, value)| (key, Some(value)));
                let labels = remove.into_iter().map(|key| (key, None)).chain(set).collect();
                (VolumeAction::Update(name, Update { labels, ..Update::default() }), common)
            }
            Self::Rollback { which, uuid, force, common } => {
                let name = which.name();
                let snapshot = name.snapshot().unwrap_or_default().to_owned();
                flags.force = force;
                (VolumeAction::Rollback(name.volume(), Rollback { snapshot, uuid }), common)
            }
            Self::Delete { name, with_snapshots, force, common } => {
                (flags.with_snapshots, flags.force) = (with_snapshots, force);
                (VolumeAction::Delete(name), common)
            }
        };
        common.change(Action::Volume(action), flags).await
    }
}

impl Create {
    fn into_action(self) -> (VolumeAction, Common) {
        if let Some(host) = self.allow_reader.iter().find(|it| self.allow_host.contains(it)) {
            wrong_call(format!("{host} is given to both --allow-host and --allow-reader"));
        }
        let grants = |hosts: Vec<Nqn>, read_only| {
            hosts.into_iter().map(move |it| (it.to_string(), Permission { read_only }))
        };
        let volume = NewVolume {
            size: self.size,
            pool: self.pool,
            from: self.from,
            adopt: self.adopt,
            block_size: self.block_size,
            shared: self.shared,
            hosts: grants(self.allow_host, false).chain(grants(self.allow_reader, true)).collect(),
            max_iops: self.caps.max_iops,
            max_bandwidth: self.caps.max_bandwidth,
            labels: self.label.into_iter().collect(),
        };
        (VolumeAction::Create(self.name, volume.into()), self.common)
    }
}

async fn list(pool: Option<String>, labels: &[(String, String)], call: &Call) -> Result<()> {
    call.check_pools(pool.as_ref()).await?;
    let client = call.daemon.lenient_client()?;
    let is_meant = |name: &String| pool.as_ref().is_none_or(|it| it == name);
    let mut volumes: Vec<volume::Volume> =
        serde_json::from_slice(&client.volumes_json(&VolumeQuery::Volumes).await?)?;
    volumes.retain(|it| {
        is_meant(&it.pool) && labels.iter().all(|(key, value)| it.labels.get(key) == Some(value))
    });
    if call.json {
        print(serde_json::to_string_pretty(&volumes)? + "\n")
    } else {
        print_lines(&display::volumes::volumes(&volumes))
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE, as in team=web")?;
    Ok((key.to_owned(), value.to_owned()))
}
