//! `farblockd pool`.

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use farblock_target::config::{PoolSource, ceph_name, thin_pool};
use farblock_target::display;
use farblock_target::sys::absolute_text;
use farblock_target_api::routes::VolumeQuery;
use farblock_target_api::volume::{VolumeAction, check_word};
use farblock_target_api::{Action, Flags, Item};

use super::common::{Call, Common};
use super::values::given;

#[derive(Subcommand)]
#[expect(clippy::large_enum_variant, reason = "a process has only one")]
pub enum Pool {
    /// Carve volumes from an LVM thin pool, a folder or a pool in Ceph, and serve those that it holds
    #[command(group(ArgGroup::new("place").args(["lvm", "directory", "rbd"]).required(true)))]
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
        /// A pool in Ceph, of which this daemon becomes a gateway
        #[arg(long, value_name = "POOL", value_parser = ceph_name)]
        rbd: Option<String>,
        /// Ceph's configuration [default: where `rbd` looks]
        #[arg(long, value_name = "FILE", value_parser = absolute_text, conflicts_with_all = ["lvm", "directory"])]
        ceph_conf: Option<String>,
        /// The cephx user [default: admin]
        #[arg(long, value_name = "USER", conflicts_with_all = ["lvm", "directory"])]
        ceph_user: Option<String>,
        /// How long this gateway may be silent before another takes over [default: 2s]
        #[arg(long, value_name = "TIME", conflicts_with_all = ["lvm", "directory"])]
        lease: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Show each pool's space
    List(Call),
    /// Take a gateway that is gone for good out of a pool in Ceph
    Forget {
        /// The pool's name
        name: String,
        /// The gateway's number, as `status` shows it
        gateway: u16,
        #[command(flatten)]
        common: Common,
    },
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
            Self::Add { name, lvm, directory, rbd, ceph_conf, ceph_user, lease, common } => {
                let keys = given([
                    ("lvm", lvm.map(|it| it.to_string().into())),
                    ("directory", directory.map(Into::into)),
                    ("rbd", rbd.map(Into::into)),
                    ("ceph_conf", ceph_conf.map(Into::into)),
                    ("ceph_user", ceph_user.map(Into::into)),
                    ("lease", lease.map(Into::into)),
                ]);
                common.change(Action::Put(Item::Pool(name), keys), Flags::default()).await
            }
            Self::Forget { name, gateway, common } => {
                let action = Action::Volume(VolumeAction::ForgetGateway(name, gateway));
                common.change(action, Flags::default()).await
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
