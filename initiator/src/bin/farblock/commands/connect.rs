//! `farblock connect`.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use farblock::{Location, Options};
use farblock_core::frontend::{self, PathChange};
use farblock_ublk::{self as ublk, Control, Device, DeviceSpec, Event, LockAttempt, Registry};
use sd_notify::NotifyState::{Ready, Status};

use crate::attach::background;
use crate::attach::disk::{Disk, WRITE_BACK_TIMEOUT};
use crate::attach::report::{CLAIM_LOST, Report, SubsystemReport, state_of};
use crate::attach::socket::{self, Peer, Server};
use crate::attach::update::Update;
use crate::flags::Connection;

/// How long to wait for another process that holds the device's lock to either answer or exit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct Arguments {
    /// The namespace as ADDRESS/NQN/NSID or ADDRESS/NAME. Several are paths to it
    #[arg(required = true, value_name = "NAMESPACE")]
    paths: Vec<Location>,
    /// Serve the device from this process, instead of returning
    #[arg(long)]
    foreground: bool,
    /// Give the namespace's device these paths and keys, while it stays in use
    #[arg(long, conflicts_with = "foreground")]
    update: bool,
    #[command(flatten)]
    settings: ublk::Settings,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { paths, foreground, update, settings, connection }: Arguments) -> Result<()> {
    if update {
        return serving(&paths, &settings)?.update(Update::new(&paths, &connection)?);
    }
    if !foreground && !background::is_child() {
        return Control::open().and_then(|_| background::start());
    }
    // This must come before any thread starts, and even a query to the driver starts one.
    ublk::prevent_writeback_deadlock();
    let control = Control::open()?;
    let options = connection.options()?;
    let folder = socket::private_runtime_folder()?;
    let registry = Registry::within(&folder);
    let spec = DeviceSpec::locate(&paths, (options.clone(), settings), &registry, &control)?;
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
            tracing::info!(
                "{path} is connected already, and keeps its paths and options. To change its paths \
                 and keys, add --update"
            );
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
    let outcome = serve(&device, &server, options, foreground);
    server.finish(&outcome);
    outcome
}

/// The process of the one device that the arguments of an update stand for.
fn serving(paths: &[Location], settings: &ublk::Settings) -> Result<Peer> {
    let (control, registry) =
        (Control::open()?, Registry::within(&socket::private_runtime_folder()?));
    let path = match settings.matching_disks(paths, &registry, &control)?[..] {
        [(number, ..)] => ublk::disk_path(number),
        [] => bail!("no device has that namespace and name. `farblock list` shows them all"),
        ref several => {
            let line = |(number, nqn, nsid): &(u32, String, u32)| {
                format!("\n  {} is {nqn}/{nsid}", ublk::disk_path(*number))
            };
            let choices = String::from_iter(several.iter().map(line));
            bail!("several devices could be meant. Give the NQN and the ID, or --name:{choices}")
        }
    };
    let dead = || format!("the process of {path} is dead or stopped. Connect without --update");
    Peer::serving(&path)?.with_context(dead)
}

/// Serves until told to stop, and removes the device. An earlier error leaves it for recovery.
fn serve(device: &Arc<Device>, server: &Server, options: Options, foreground: bool) -> Result<()> {
    let (events, received) = mpsc::channel();
    let stop = || {
        let events = events.clone();
        move || _ = events.send(Event::Stop)
    };
    background::on_signals(stop())?;
    device.start(&events)?;
    let (reported, updated, tos) = (device.clone(), device.clone(), frontend::tos(&options));
    let update = move |update: Update| {
        update.apply(&options, |paths| {
            let (subsystem, nsid) = updated.namespace();
            let given = Vec::from_iter(paths.iter().map(|it| it.address().clone()));
            let found = frontend::connect_in_cluster(&given, &subsystem.info().nqn, &options)?;
            let addresses = frontend::addresses_of(&found);
            drop(found);
            Ok(frontend::replace_paths(&[PathChange { subsystem, addresses, nsids: vec![nsid] }])?)
        })
    };
    server.serve(move || Report { tos, ..report(&reported) }, stop(), update)?;

    let path = device.path();
    let announce = || match foreground {
        true => {
            sd_notify::notify(&[Ready, Status(&format!("Serving {path}"))])?;
            Ok(writeln!(io::stdout(), "{path}")?)
        }
        false => background::detach(&server.log_path(), &path),
    };
    if let Err(error) = announce() {
        tracing::warn!("{path} is served, but that could not be reported: {error:#}");
    }
    while received.recv() == Ok(Event::Changed) {
        device.follow();
    }

    let user = Disk::new(device.number()).user();
    let loss = |user| format!("{path} {user}, and what was not yet written to it is lost");
    let lost = user.as_ref().filter(|_| !write_back(device)).map(loss);
    let removed = device.remove(user.is_some());
    removed.inspect_err(|_| lost.iter().for_each(|it| tracing::warn!("{it}")))?;
    if let Some(lost) = lost {
        bail!(lost);
    }
    tracing::info!("disconnected {path}");
    Ok(())
}

/// Writes back the page cache for as long as the target is reachable, and returns whether that
/// succeeded. A helper does the waiting, because this process must never wait for its own device.
/// Removing the device ends a helper that is still blocked.
fn write_back(device: &Device) -> bool {
    let mut command = Command::new("/proc/self/exe");
    command.args(["write-back", &device.number().to_string()]).stdout(Stdio::null());
    let Ok(mut helper) = command.spawn() else { return false };
    let deadline = Instant::now() + WRITE_BACK_TIMEOUT;
    while device.is_reachable() && Instant::now() < deadline {
        if let Ok(Some(status)) = helper.try_wait() {
            return status.success();
        }
        thread::sleep(Duration::from_millis(10));
    }
    _ = helper.kill();
    false
}

fn report(device: &Device) -> Report {
    let (subsystem, nsid) = device.namespace();
    let paths = subsystem.paths();
    let state = match subsystem.namespace(nsid) {
        Ok(_) if device.has_lost_claim() => CLAIM_LOST,
        Ok(_) => state_of([&paths[..]].into_iter()),
        Err(_) => "missing",
    };
    let subsystem =
        SubsystemReport::new(subsystem.info().nqn, vec![nsid], paths, &subsystem.path_counters());
    Report::of_device(device.number(), state, vec![subsystem])
}
