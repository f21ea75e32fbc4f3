//! `farblockd snapshot`.

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Args, Subcommand};
use farblock_target::display;
use farblock_target_api::routes::VolumeQuery;
use farblock_target_api::volume::{Name, VolumeAction};
use farblock_target_api::{Action, Flags};

use super::common::{Call, Common};

#[derive(Subcommand)]
pub enum Snapshot {
    /// Take a snapshot of one volume, or of several at one instant
    #[command(override_usage = "\
        farblockd snapshot create [OPTIONS] <VOLUME>... <SNAPSHOT>\n       \
        farblockd snapshot create [OPTIONS] <VOLUME@SNAPSHOT>...")]
    Create {
        /// The volumes, and then the snapshot's name
        #[arg(required = true, value_name = "NAME")]
        words: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
    /// List snapshots
    List {
        /// Only this volume's
        volume: Option<Name>,
        #[command(flatten)]
        call: Call,
    },
    /// Delete a snapshot. Its clones stay whole
    Delete {
        #[command(flatten)]
        which: Which,
        /// Delete it even if a host is reading it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub struct Which {
    /// The volume, or VOLUME@SNAPSHOT
    volume: String,
    /// The snapshot
    snapshot: Option<String>,
}

impl Which {
    pub fn name(self) -> Name {
        let names = names(&Vec::from_iter([self.volume].into_iter().chain(self.snapshot)));
        let Ok([name]) = <[_; 1]>::try_from(names) else {
            wrong_call("name one snapshot at a time")
        };
        name
    }
}

impl Snapshot {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create { words, common } => {
                common
                    .change(Action::Volume(VolumeAction::Snapshot(names(&words))), Flags::default())
                    .await
            }
            Self::List { volume, call } => {
                call.check_pools(None).await?;
                call.show(VolumeQuery::Snapshots(volume), |it: &Vec<_>| {
                    display::volumes::snapshots(it)
                })
                .await
            }
            Self::Delete { which, force, common } => {
                let action = Action::Volume(VolumeAction::Delete(which.name()));
                common.change(action, Flags { force, ..Flags::default() }).await
            }
        }
    }
}

/// Reads snapshots that are each written in full, or volumes and then one name for all.
fn names(words: &[String]) -> Vec<Name> {
    let full = match words {
        _ if words.iter().all(|it| it.contains('@')) => words.to_vec(),
        [volumes @ .., last] if !volumes.is_empty() && words.iter().all(|it| !it.contains('@')) => {
            volumes.iter().map(|volume| format!("{volume}@{last}")).collect()
        }
        _ => wrong_call("name a snapshot as in `db monday` or `db@monday`"),
    };
    full.iter().map(|it| it.parse().unwrap_or_else(|error| wrong_call(error))).collect()
}

pub fn wrong_call(message: impl std::fmt::Display) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).exit()
}
