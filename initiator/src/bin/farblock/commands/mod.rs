//! The subcommands.

mod connect;
mod disconnect;
mod discover;
mod info;
mod key;
mod list;
mod mount;
mod read;
mod reservation;
mod sparse;
mod transfer;
mod udev;
mod write;

use clap::Parser;

use crate::attach::disk::Disk;
use crate::{doctor, flags};

/// Use NVMe over Fabrics drives from userspace, over RDMA and TCP.
#[derive(Parser)]
#[command(name = "farblock", version, after_help = AFTER_HELP, max_term_width = 100)]
pub enum Command {
    /// List the subsystems that a target and its cluster offer this host
    Discover(discover::Arguments),
    /// Describe a namespace
    Info(flags::Query),
    /// Copy bytes of a namespace to standard output
    Read(read::Arguments),
    /// Copy standard input into a namespace, and flush
    Write(write::Arguments),
    /// Show namespaces as files in a folder
    Mount(mount::Arguments),
    /// Show a namespace as a block device, or recover one whose process has died
    Connect(connect::Arguments),
    /// Remove a block device or a mount, and end the process that serves it
    Disconnect(disconnect::Arguments),
    /// List the block devices and mounts, and the state and counters of each path
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show or change which hosts may use a namespace
    #[command(subcommand)]
    Reservation(reservation::Command),
    /// Make and rotate keys for authentication and TLS
    #[command(subcommand)]
    Key(key::Command),
    /// Check this machine, and the path to a target, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    WriteBack { number: u32 },
    #[command(hide = true)]
    Udev { number: u32 },
}

const AFTER_HELP: &str = "\
An ADDRESS is rdma://HOST[:PORT] or tcp://HOST[:PORT], with port 4420 by default.
SOURCE@HOST leaves this machine by that IP address or interface.
A NAMESPACE is ADDRESS/NQN/NSID. Leave out what the target has only one of.
In place of an NQN that ends in :NAME, NAME will do.";

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Discover(arguments) => discover::run(arguments),
            Self::Info(arguments) => info::run(arguments),
            Self::Read(arguments) => read::run(arguments),
            Self::Write(arguments) => write::run(arguments),
            Self::Mount(arguments) => mount::run(arguments),
            Self::Connect(arguments) => connect::run(arguments),
            Self::Disconnect(arguments) => disconnect::run(arguments),
            Self::List { json } => list::run(json),
            Self::Reservation(command) => reservation::run(command),
            Self::Key(command) => key::run(command),
            Self::Doctor(arguments) => doctor::run(arguments),
            Self::WriteBack { number } => Ok(Disk::new(number).write_back()?),
            Self::Udev { number } => udev::run(number),
        }
    }
}
