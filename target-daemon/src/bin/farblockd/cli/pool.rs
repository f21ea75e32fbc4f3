//! `farblockd pool`.

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use farblock_target::config::{PoolSource, thin_pool};
use farblock_target::display;
use farblock_target::sys::absolute_text;
use farblock_target_api::routes::VolumeQuery;
use farblock_target_api::volume::check_word;
use farblock_target_api::{Action, Flags, Item};

use super::common::{Call, Common};
use super::values::given;

#[derive(Subcommand)]
pub enum Pool {
    /// Carve volumes from an LVM thin pool or a folder, and serve those that it holds
    #[command(group(ArgGroup::new("place").args(["lvm", "directory"]).required(true)))]
    Add {
        /// Its name
        #[arg(value_parser = check_word)]
        name: String,
        /// A thin pool
        #[arg(long, value_name = "GROUP/POOL", value_parser = thin_pool)]
        lvm: Option<PoolSource>,
        /// A folder, which takes snapshots if it is on XFS or btrfs
        #[arg(long, value_name = "FOLDER", value_parser = absolute_text)]
        directory: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Show each pool's space
    List(Call),
    /// Stop serving a pool's volumes. They stay in it, as they are
    Remove {
        /// Its name
        name: String,
        /// Remove it even if hosts are using its volumes
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
}

impl Pool {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Add { name, lvm, directory, common } => {
                let keys = given([
                    ("lvm", lvm.map(|it| it.to_string().into())),
                    ("directory", directory.map(Into::into)),
                ]);
                common.change(Action::Put(Item::Pool(name), keys), Flags::default()).await
            }
            Self::List(call) => {
                call.show(VolumeQuery::Pools, |it: &Vec<_>| display::volumes::pools(it)).await
            }
            Self::Remove { name, force, common } => {
                common
                    .change(Action::Remove(Item::Pool(name)), Flags { force, ..Flags::default() })
                    .await
            }
        }
    }
}
