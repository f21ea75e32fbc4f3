//! The subcommands that change a running daemon. Each is one call of the control API.

use anyhow::Result;
use clap::{Args, Subcommand};
use farblock_nvme::Nqn;
use farblock_target::config;
use farblock_target::sys::absolute_text;
use farblock_target_api::volume::VolumeAction;
use farblock_target_api::{Action, Adoption, AnaChange, Flags, Item};
use farblock_target_core::AnaState;
use farblock_target_core::export::NamespaceExport;
use serde_json::Value;

use super::common::DaemonArgs;
use super::namespace::{Namespace, Which};
use super::role;
use super::values::{Network, address, given, set, up_to};

#[derive(Subcommand)]
pub enum Changing {
    /// Make a running daemon serve what its configuration file says now
    Reload {
        /// Let namespaces become smaller, which loses the data beyond their new end
        #[arg(long)]
        allow_shrink: bool,
        /// Set up the reservations of what is new in a promoted subsystem, if they are blank
        #[arg(long)]
        init: bool,
        /// Take namespaces away even from hosts that have reserved them or are using them
        #[arg(long)]
        force: bool,
    },
    /// Add, remove, resize or limit a namespace
    #[command(subcommand)]
    Namespace(Namespace),
    /// Add or remove a subsystem
    #[command(subcommand)]
    Subsystem(Subsystem),
    /// Add or remove a listener
    #[command(subcommand)]
    Listener(Listener),
    /// Add or remove another target that discovery leads to
    #[command(subcommand)]
    Referral(Referral),
    /// Make this the active target of a replicated pair: open and check the drives, and serve them
    Promote {
        /// The subsystem [default: the only one that is promotable]
        nqn: Option<Nqn>,
        /// This is the pair's first promotion, so set up its reservations if they are blank
        #[arg(long)]
        init: bool,
    },
    /// Make this the standby of a replicated pair: drain, flush and close the drives
    Demote {
        /// The subsystem [default: the only one that is promotable]
        nqn: Option<Nqn>,
    },
    /// Move this gateway's volumes to the other gateways, as before an upgrade
    Drain {
        /// Move them even if their hosts are connected to no other gateway
        #[arg(long)]
        force: bool,
        /// Take volumes again, as a restart also does
        #[arg(long, conflicts_with = "force")]
        undo: bool,
    },
    /// Accept the drive that a namespace has now, after its own was replaced or changed, or its state damaged
    Adopt {
        #[command(flatten)]
        which: Which,
        /// The new drive, if it has another path than the old one
        #[arg(value_parser = absolute_text)]
        path: Option<String>,
        /// It holds the old data, or was changed on purpose, so let hosts take it for the same disk
        #[arg(long)]
        keep_identifiers: bool,
        /// Start with no reservations, if they are missing or damaged
        #[arg(long)]
        reset_reservations: bool,
        /// Let the copy be smaller than the old drive
        #[arg(long, requires = "keep_identifiers")]
        allow_shrink: bool,
        /// Go on even if the daemon has the last copy of a deleted file, which is then lost
        #[arg(long)]
        force: bool,
    },
    /// Set how listeners serve a group of namespaces
    Ana {
        /// optimized, non-optimized or inaccessible
        state: AnaState,
        /// The namespaces' ana_group
        #[arg(long, default_value_t = 1, value_parser = up_to(NamespaceExport::MAX_ANA_GROUP))]
        group: u32,
        /// Only at this listener [default: at all]
        #[arg(long, value_name = "ADDRESS", value_parser = address)]
        listener: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum Subsystem {
    /// Add a subsystem, with no namespaces yet
    Add {
        /// Its name
        #[arg(value_parser = config::new_subsystem_nqn)]
        nqn: Nqn,
        /// Let in whoever can reach a listener
        #[arg(long)]
        allow_any_host: bool,
        /// [default: generated once, and saved]
        #[arg(long, value_parser = config::serial)]
        serial: Option<String>,
        /// Serve it only at this listener. May be repeated [default: at all]
        #[arg(long, value_name = "ADDRESS", value_parser = address)]
        listener: Vec<String>,
    },
    /// Remove a subsystem with its namespaces, and disconnect its hosts
    Remove {
        /// Its name
        nqn: Nqn,
        /// Delete its namespaces' identifiers and reservations too
        #[arg(long)]
        forget: bool,
        /// Remove it even if a host has reserved one of its namespaces or is using one
        #[arg(long)]
        force: bool,
    },
}

#[derive(Subcommand)]
pub enum Listener {
    /// Listen at an address too. The first takes the place of the default one on loopback
    Add {
        #[command(flatten)]
        at: Where,
        /// Serve discovery and no subsystem, as hosts expect at TCP port 8009
        #[arg(long)]
        discovery_only: bool,
        /// Require TLS there
        #[arg(long)]
        tls: bool,
        /// Undo --tls
        #[arg(long, conflicts_with = "tls")]
        no_tls: bool,
        #[command(flatten)]
        network: Network,
    },
    /// Stop listening at an address, and disconnect the hosts there
    Remove(Where),
}

#[derive(Subcommand)]
pub enum Referral {
    /// Lead hosts to another target
    Add(Where),
    /// Stop leading hosts to a target
    Remove(Where),
}

#[derive(Args)]
pub struct Where {
    /// Such as rdma://192.0.2.1 or tcp://192.0.2.1:4420
    #[arg(value_parser = address)]
    address: String,
}

impl Changing {
    /// The action, with `flags` set as it asks.
    pub async fn into_action(self, flags: &mut Flags, daemon: &DaemonArgs) -> Result<Action> {
        Ok(match self {
            Self::Reload { allow_shrink, init, force } => {
                (flags.allow_shrink, flags.init, flags.force) = (allow_shrink, init, force);
                Action::Reload
            }
            Self::Namespace(namespace) => namespace.into_action(flags),
            Self::Subsystem(Subsystem::Add { nqn, allow_any_host, serial, listener }) => {
                let listeners = (!listener.is_empty()).then(|| listener.into());
                let keys = [
                    ("allow_any_host", set(allow_any_host)),
                    ("serial", serial.map(Value::from)),
                    ("listeners", listeners),
                ];
                Action::Put(Item::Subsystem(nqn), given(keys))
            }
            Self::Subsystem(Subsystem::Remove { nqn, forget, force }) => {
                (flags.forget, flags.force) = (forget, force);
                Action::Remove(Item::Subsystem(nqn))
            }
            Self::Listener(Listener::Add { at, discovery_only, tls, no_tls, network }) => {
                let tls = set(tls).or(no_tls.then_some(Value::Null));
                let keys = [
                    given([("discovery_only", set(discovery_only)), ("tls", tls)]),
                    network.keys(),
                ];
                Action::Put(Item::Listener(at.address), keys.concat())
            }
            Self::Listener(Listener::Remove(it)) => Action::Remove(Item::Listener(it.address)),
            Self::Referral(Referral::Add(it)) => Action::Put(Item::Referral(it.address), vec![]),
            Self::Referral(Referral::Remove(it)) => Action::Remove(Item::Referral(it.address)),
            Self::Promote { nqn, init } => {
                flags.init = init;
                Action::Promote(role::subsystem_or_only(nqn, daemon).await?)
            }
            Self::Drain { force, undo } => {
                flags.force = force;
                Action::Volume(if undo { VolumeAction::Undrain } else { VolumeAction::Drain })
            }
            Self::Demote { nqn } => Action::Demote(role::subsystem_or_only(nqn, daemon).await?),
            Self::Adopt {
                which,
                path,
                keep_identifiers,
                reset_reservations,
                allow_shrink,
                force,
            } => {
                (flags.allow_shrink, flags.force) = (allow_shrink, force);
                let adoption = Adoption { keep_identifiers, reset_reservations };
                Action::Adopt(which.nqn, which.id, path, adoption)
            }
            Self::Ana { state, group, listener } => {
                Action::Ana(AnaChange { group, state: state.to_string(), listener })
            }
        })
    }
}
