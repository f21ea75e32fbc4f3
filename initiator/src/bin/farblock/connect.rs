//! `farblock connect`.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{bail, ensure};
use farblock::Location;
use farblock_core::frontend::ClaimOptions;
use farblock_ublk::{self as ublk, Control, Device, Event, Registry, Sharing, Turn, Wanted};
use sd_notify::NotifyState;

use crate::attachment::{self, CLAIM_LOST, Report, Server, SubsystemReport};
use crate::disk::Disk;
use crate::flags::Connection;
use crate::{background, devices, udev, write_back};

/// How long to wait for another process that has the namespace to either answer or end.
const PATIENCE: Duration = Duration::from_secs(90);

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
        match self {
            Self { shared: true, .. } => Sharing::Shared,
            Self { only_writer: true, .. } => Sharing::OnlyWriter,
            _ => Sharing::Claimed(ClaimOptions {
                is_exclusive: self.claim,
                takes_over: self.take_over,
            }),
        }
    }
}

pub fn run(
    Arguments { paths, foreground, name, read_only, hosts, connection }: Arguments,
) -> anyhow::Result<()> {
    if !foreground && !background::is_the_copy() {
        return Control::open().and_then(|_| background::start());
    }
    // First, since even a question to the driver starts a thread.
    ublk::shield_from_memory_pressure();
    let control = Control::open()?;
    let wanted = Wanted::locate(&paths, connection.options()?, read_only, hosts.sharing(), name)?;
    let folder = attachment::own_folder()?;
    let registry = Registry::within(&folder);
    let limit = Instant::now() + PATIENCE;
    let tenure = loop {
        match wanted.turn(&registry, &control)? {
            Turn::Granted(tenure) => break tenure,
            Turn::Taken(Some(number)) if devices::server_of(number)?.is_some() => {
                let path = ublk::disk_path(number);
                ensure!(
                    devices::server_of(number)?.is_none_or(|it| it.report.state != CLAIM_LOST),
                    "the namespace is {path}, which has lost its claim and fails all I/O. Disconnect it, and connect again"
                );
                tracing::info!("{path} is connected already, and keeps its paths and options");
                return Ok(writeln!(io::stdout(), "{path}")?);
            }
            Turn::Taken(_) => ensure!(
                Instant::now() < limit,
                "another process has this namespace, and does not answer. Let it go on or kill \
                 it, and connect again"
            ),
        }
        thread::sleep(Duration::from_millis(50));
    };
    let server = Server::bind()?;
    let device = Arc::new(Device::prepare(control, tenure, &wanted, &folder)?);
    let outcome = serve(&device, &server, foreground);
    server.finish(&outcome);
    outcome
}

/// An error before the end leaves the device to be recovered.
fn serve(device: &Arc<Device>, server: &Server, foreground: bool) -> anyhow::Result<()> {
    let (events, happened) = mpsc::channel();
    let stop = || {
        let events = events.clone();
        move || _ = events.send(Event::Stop)
    };
    background::on_signals(stop())?;
    device.start(&events)?;
    let described = device.clone();
    server.serve(move || report(&described), stop())?;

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
    while happened.recv() == Ok(Event::Changed) {
        device.follow();
    }

    let user = Disk::new(device.number()).user();
    let unwritten = user.as_ref().filter(|_| !write_back::attempt(device));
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
        Ok(_) => attachment::state_of([&paths[..]].into_iter()),
        Err(_) => "missing",
    };
    let served = SubsystemReport {
        nqn: subsystem.info().nqn.to_string(),
        namespaces: vec![nsid],
        paths: paths.into_iter().map(Into::into).collect(),
    };
    devices::report(device.number(), Some(process::id()), state, served)
}
