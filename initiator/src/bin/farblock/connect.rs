//! `farblock connect`.

use std::io::{self, Write};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::ensure;
use farblock::Location;
use farblock::ublk::{self, Control, Device, Event, Registry, Turn, Wanted};
use sd_notify::NotifyState;

use crate::attachment::{self, Report, Server, SubsystemReport};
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
    /// Keep all other hosts out while it is connected, or fail if one has it reserved
    #[arg(long)]
    claim: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(
    Arguments { paths, foreground, name, read_only, claim, connection }: Arguments,
) -> anyhow::Result<()> {
    if !foreground && !background::is_the_copy() {
        return Control::open().and_then(|_| background::start());
    }
    // First, since even a question to the driver starts a thread.
    ublk::shield_from_memory_pressure();
    let control = Control::open()?;
    let wanted = Wanted::locate(&paths, connection.options()?, read_only, claim, name)?;
    let folder = attachment::own_folder()?;
    let registry = Registry::within(&folder);
    let limit = Instant::now() + PATIENCE;
    let tenure = loop {
        match wanted.turn(&registry, &control)? {
            Turn::Granted(tenure) => break tenure,
            Turn::Taken(Some(number)) if devices::server_of(number)?.is_some() => {
                let path = ublk::disk_path(number);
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
    if let Some(user) = &user
        && !write_back::attempt(device)
    {
        tracing::warn!("{} {user}, and what was not yet written to it is lost", device.path());
    }
    device.remove(user.is_some())?;
    tracing::info!("disconnected {}", device.path());
    Ok(())
}

fn report(device: &Device) -> Report {
    let (subsystem, nsid) = device.namespace();
    let paths = subsystem.paths();
    let state = match subsystem.namespace(nsid) {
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
