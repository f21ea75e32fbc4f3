//! `farblock connect`.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use farblock::Location;
use farblock_core::frontend::ClaimOptions;
use farblock_ublk::{
    self as ublk, Control, Device, DeviceSpec, Event, LockAttempt, Registry, Sharing,
};
use sd_notify::NotifyState;

use super::udev;
use crate::attach::disk::Disk;
use crate::attach::report::{CLAIM_LOST, Report, SubsystemReport, state_of};
use crate::attach::socket::{self, Peer, Server};
use crate::attach::{background, write_back};
use crate::flags::Connection;

/// How long to wait for another process that holds the device's lock to either answer or exit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct Arguments {
    /// The namespace as ADDRESS/NQN/NSID. Several are paths to it
    #[arg(required = true, value_name = "NAMESPACE")]
    paths: Vec<Location>,
    /// Serve the device from this process, instead of returning
    #[arg(long)]
    foreground: bool,
    /// Have udev link /dev/farblock/NAME to the device
    #[arg(long, value_parser = udev::name)]
    name: Option<String>,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    hosts: OtherHosts,
    #[command(flatten)]
    connection: Connection,
}

/// By default, a writable device keeps other hosts from writing.
#[derive(clap::Args)]
#[command(next_help_heading = "Other hosts (by default they may only read)")]
struct OtherHosts {
    /// Keep them from reading too
    #[arg(long)]
    claim: bool,

    /// Take the namespace from a host that has died. That host can never write again
    #[arg(long, conflicts_with = "read_only")]
    take_over: bool,

    /// Let them write too, as a cluster file system or a live migration needs
    #[arg(long, conflicts_with_all = ["claim", "take_over", "only_writer"])]
    shared: bool,

    /// Promise that none of them writes, where the target cannot keep them from it
    #[arg(long, conflicts_with_all = ["claim", "take_over"])]
    only_writer: bool,
}

impl OtherHosts {
    fn sharing(&self) -> Sharing {
        let options = ClaimOptions { is_exclusive: self.claim, takes_over: self.take_over };
        match self {
            Self { shared: true, .. } => Sharing::Shared,
            Self { only_writer: true, .. } => Sharing::OnlyWriter,
            _ => Sharing::Claimed(options),
        }
    }
}

pub fn run(
    Arguments { paths, foreground, name, read_only, hosts, connection }: Arguments,
) -> anyhow::Result<()> {
    if !foreground && !background::is_child() {
        return Control::open().and_then(|_| background::start());
    }
    // This must come before any thread starts, and even a query to the driver starts one.
    ublk::prevent_writeback_deadlock();
    let control = Control::open()?;
    let spec = DeviceSpec::locate(&paths, connection.options()?, read_only, hosts.sharing(), name)?;
    let folder = socket::private_runtime_folder()?;
    let registry = Registry::within(&folder);
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let device_lock = loop {
        let path = match spec.try_lock(&registry, &control)? {
            LockAttempt::Acquired(device_lock) => break device_lock,
            LockAttempt::Held(number) => number.map(ublk::disk_path),
        };
        if let Some(path) = path
            && let Some(peer) = Peer::serving(&path)?
        {
            ensure!(
                peer.report.state != CLAIM_LOST,
                "the namespace is {path}, which has lost its claim and fails all I/O. \
                 Disconnect it, and connect again"
            );
            tracing::info!("{path} is connected already, and keeps its paths and options");
            return Ok(writeln!(io::stdout(), "{path}")?);
        }
        ensure!(
            Instant::now() < deadline,
            "another process has this namespace, and does not answer. Let it go on or kill \
             it, and connect again"
        );
        thread::sleep(Duration::from_millis(50));
    };
    let server = Server::bind()?;
    let device = Arc::new(Device::prepare(control, device_lock, &spec, &folder)?);
    let outcome = serve(&device, &server, foreground);
    server.finish(&outcome);
    outcome
}

/// Serves until told to stop, and removes the device. An earlier error leaves it for recovery.
fn serve(device: &Arc<Device>, server: &Server, foreground: bool) -> anyhow::Result<()> {
    let (events, received) = mpsc::channel();
    let stop = || {
        let events = events.clone();
        move || _ = events.send(Event::Stop)
    };
    background::on_signals(stop())?;
    device.start(&events)?;
    let reported = device.clone();
    server.serve(move || report(&reported), stop())?;

    let announce = || match foreground {
        true => {
            let status = format!("Serving {}", device.path());
            sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&status)])?;
            Ok(writeln!(io::stdout(), "{}", device.path())?)
        }
        false => background::detach(&server.log_path(), &device.path()),
    };
    if let Err(error) = announce() {
        tracing::warn!("{} is served, but that could not be reported: {error:#}", device.path());
    }
    while received.recv() == Ok(Event::Changed) {
        device.follow();
    }

    let user = Disk::new(device.number()).user();
    let unwritten = user.as_ref().filter(|_| !write_back::run_helper(device));
    let lost = unwritten.map(|user| {
        format!("{} {user}, and what was not yet written to it is lost", device.path())
    });
    device
        .remove(user.is_some())
        .inspect_err(|_| lost.iter().for_each(|it| tracing::warn!("{it}")))?;
    if let Some(lost) = lost {
        bail!(lost);
    }
    tracing::info!("disconnected {}", device.path());
    Ok(())
}

fn report(device: &Device) -> Report {
    let (subsystem, nsid) = device.namespace();
    let paths = subsystem.paths();
    let state = match subsystem.namespace(nsid) {
        Ok(_) if device.has_lost_claim() => CLAIM_LOST,
        Ok(_) => state_of([&paths[..]].into_iter()),
        Err(_) => "missing",
    };
    let subsystem = SubsystemReport::new(subsystem.info().nqn, vec![nsid], paths);
    Report::of_device(device.number(), state, vec![subsystem])
}
