//! The `farblock` command.

#![forbid(unsafe_code)]

mod attachment;
mod background;
mod connect;
mod devices;
mod disconnect;
mod discover;
mod disk;
mod doctor;
mod flags;
mod info;
mod key;
mod list;
mod mount;
mod mount_table;
mod output;
mod read;
mod reservation;
mod transfer;
mod udev;
mod write;
mod write_back;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use farblock_fabric::key_file;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Use NVMe over Fabrics drives from userspace, over RDMA and TCP.
#[derive(Parser)]
#[command(name = "farblock", version, after_help = AFTER_HELP, max_term_width = 100)]
enum Command {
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
    /// List the block devices and mounts, and the state of each path
    List(list::Arguments),
    /// Show or change which hosts may use a namespace
    #[command(subcommand)]
    Reservation(reservation::Command),
    /// Make keys for authentication
    #[command(subcommand)]
    Key(key::Command),
    /// Check this machine, and the path to a target, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    WriteBack(write_back::Arguments),
    #[command(hide = true)]
    Udev(udev::Arguments),
}

const AFTER_HELP: &str = "\
An ADDRESS is rdma://HOST[:PORT] or tcp://HOST[:PORT], with port 4420 by default.
A NAMESPACE is ADDRESS/NQN/NSID. Leave out what the target has only one of.";

fn main() -> ExitCode {
    farblock_manual::write_if_asked(Command::command);
    // Before parsing, whose errors repeat the arguments.
    if let Err(error) = key_file::check_arguments(std::env::args_os()) {
        _ = writeln!(io::stderr(), "error: {error}");
        return ExitCode::from(2);
    }
    let command = Command::parse();
    output::start_log(matches!(command, Command::Mount(_) | Command::Connect(_)));
    raise_limits();
    let outcome = match command {
        Command::Discover(arguments) => discover::run(arguments),
        Command::Info(arguments) => info::run(arguments),
        Command::Read(arguments) => read::run(arguments),
        Command::Write(arguments) => write::run(arguments),
        Command::Mount(arguments) => mount::run(arguments),
        Command::Connect(arguments) => connect::run(arguments),
        Command::Disconnect(arguments) => disconnect::run(arguments),
        Command::List(arguments) => list::run(arguments),
        Command::Reservation(command) => reservation::run(command),
        Command::Key(command) => key::run(command),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::WriteBack(arguments) => write_back::run(arguments),
        Command::Udev(arguments) => udev::run(arguments),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A reader that has had enough, such as `head`, needs no message.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
        _ = writeln!(io::stderr(), "error: {error:#}");
    }
    if error.is::<WrongCall>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

/// Each queue takes descriptors on every path, and RDMA's buffers are locked memory.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// A mistake in the call that only shows after parsing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongCall(String);
