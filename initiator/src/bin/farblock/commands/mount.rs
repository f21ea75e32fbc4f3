//! `farblock mount`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};
use farblock::{Location, Options};
use farblock_fuse::{Mount, Scope, Settings, ShutdownFailures};

use crate::attach::background;
use crate::attach::mount_table::{self, Entry};
use crate::attach::report::{CLAIM_LOST, Report, SubsystemReport, state_of};
use crate::attach::socket::{self, Peer, Server};
use crate::attach::update::Update;
use crate::flags::{Connection, UsageError};

#[derive(clap::Args)]
#[command(override_usage = "farblock mount [OPTIONS] <NAMESPACE>... <DIR>")]
pub struct Arguments {
    /// Namespaces as ADDRESS/NQN/NSID or ADDRESS/NAME, and last the folder. Leave parts out to mount
    /// every match in the cluster, now and later.
    /// Those that lead to the same subsystem are paths to it
    // One list, since clap would allow no flag between a list and a last argument.
    #[arg(required = true, value_name = "NAMESPACE|DIR")]
    operands: Vec<PathBuf>,
    /// Return once it is mounted, and leave a process to serve it
    #[arg(long)]
    background: bool,
    /// Give the mount at DIR these paths and keys, while it stays in use
    #[arg(long)]
    update: bool,
    /// Keep all other hosts out while it is mounted, or fail if one has a namespace reserved.
    /// Subsystems of other targets than those given are left out
    #[arg(long)]
    claim: bool,
    /// Promise that no other host writes. Without compare-and-write, parts of blocks need that
    #[arg(long)]
    only_writer: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (locations, folder) = split(&arguments.operands)?;
    if arguments.update {
        let shown = folder.display();
        let missing =
            || format!("{shown} is not a mount whose process answers. See `farblock list`");
        let device = mount_table::find(folder)?.with_context(missing)?.device;
        let peer = Peer::all()?.into_iter().find(|peer| peer.report.device == device);
        return peer.with_context(missing)?.update(Update::new(&locations, &arguments.connection)?);
    }
    if arguments.background && !background::is_child() {
        return background::start();
    }
    let folder = mount_point(folder)?;
    // A loop device's writeback waits for these threads, so they must not wait for writeback when
    // memory is short. This needs root, but so does making a loop device.
    _ = rustix::process::configure_io_flusher_behavior(true);
    // With --claim, following referrals would lock other hosts out of the whole cluster.
    let scope = if arguments.claim { Scope::Target } else { Scope::Cluster };
    let options = arguments.connection.options()?.only_writer(arguments.only_writer);
    let mount = Mount::connect(&locations, &options, scope)?;
    let server = Server::bind()?;

    let served = serve(&arguments, &folder, (&mount, options), &server);
    let ShutdownFailures { unflushed, unreleased } = mount.shut_down();
    if served.is_err() || !unflushed.is_empty() {
        unreleased.iter().for_each(|advice| tracing::warn!("{advice}"));
    }
    let shown = folder.display();
    let outcome = served.and_then(|()| {
        ensure!(
            unflushed.is_empty(),
            "{shown} is unmounted, but the last writes to {} could not be flushed. If the target \
             has lost power, write them again",
            unflushed.join(", ")
        );
        ensure!(unreleased.is_empty(), "{shown} is unmounted, but {}", unreleased.join(", and "));
        tracing::info!("disconnected {shown}");
        Ok(())
    });
    server.finish(&outcome);
    outcome
}

/// Mounts, serves until told to stop, and unmounts.
fn serve(
    arguments: &Arguments,
    folder: &Path,
    (mount, options): (&Mount, Options),
    server: &Server,
) -> Result<()> {
    // Why serving has ended: `Ok` for a stop request or an unmount, or else FUSE's error.
    let (end, ended) = mpsc::channel::<io::Result<()>>();
    if arguments.claim {
        mount.claim(&socket::private_runtime_folder()?)?;
    }
    let signalled = end.clone();
    background::on_signals(move || _ = signalled.send(Ok(())))?;
    let unmounted = end.clone();
    mount
        .serve(folder, arguments.settings, move |outcome| _ = unmounted.send(outcome))
        .map_err(|error| explain(folder, &error))?;
    let entry = mount_table::find(folder)?.context("the folder was unmounted at once")?;

    let wait_for_stop = || {
        let (described, mounted) = (mount.clone(), entry.clone());
        let (moved, tos) = (mount.clone(), farblock_core::frontend::tos(&options));
        let update = move |it: Update| it.apply(&options, |paths| moved.set_locations(paths));
        server.serve(
            move || Report { tos, ..report(&described, &mounted) },
            move || _ = end.send(Ok(())),
            update,
        )?;
        match &mount.names()[..] {
            [] => {
                tracing::warn!("mounted {}, but the target has no namespace yet", folder.display())
            }
            names => tracing::info!("mounted {}: {}", folder.display(), names.join(", ")),
        }
        if arguments.background {
            background::detach(&server.log_path(), "")?;
        }
        ended.recv()?.context("the kernel's FUSE connection failed. Mount again")
    };
    wait_for_stop().and(entry.detach())
}

fn split(operands: &[PathBuf]) -> Result<(Vec<Location>, &Path), UsageError> {
    let parse = |operand: &PathBuf| operand.to_string_lossy().parse::<Location>();
    match operands {
        [.., last] if parse(last).is_ok() => {
            Err(UsageError("the folder is missing. Give it after the namespaces".into()))
        }
        [] | [_] => Err(UsageError("give one or more namespaces, and then the folder".into())),
        [locations @ .., folder] => {
            let locations = locations.iter().map(parse).collect::<Result<_, _>>();
            Ok((locations.map_err(|error| UsageError(error.to_string()))?, folder))
        }
    }
}

fn mount_point(folder: &Path) -> Result<PathBuf> {
    let shown = folder.display();
    if mount_table::find(folder)?.is_some() {
        bail!(
            "{shown} holds a mount already. Use another folder, add --update to change its paths, \
             or run `farblock disconnect {shown}`"
        );
    }
    match folder.canonicalize() {
        Ok(folder) if folder.is_dir() => Ok(folder),
        Ok(_) => bail!("cannot mount on {shown}: it is not a folder. Name a folder"),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("cannot mount on {shown}: it does not exist. Make it with `mkdir`")
        }
        Err(error) => bail!("cannot mount on {shown}: {error}. Use another folder"),
    }
}

fn explain(folder: &Path, error: &io::Error) -> anyhow::Error {
    let cause = error.to_string();
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let remedy = match device.map_err(|error| error.kind()) {
        Err(ErrorKind::PermissionDenied) => "Get access to /dev/fuse, or mount as root",
        Err(_) => "FUSE is missing: run `modprobe fuse`, or give the container /dev/fuse",
        _ if cause.contains("user_allow_other") => {
            "Add the line user_allow_other to /etc/fuse.conf, or drop --allow-other"
        }
        _ if cause.contains("mount helper") => "Install fuse3, or mount as root",
        _ => "FUSE must be allowed here, and the folder must be one that you can write to",
    };
    anyhow::anyhow!("cannot mount on {}: {}. {remedy}", folder.display(), cause.trim())
}

fn report(mount: &Mount, entry: &Entry) -> Report {
    let subsystems = mount.subsystems();
    let state = match mount.has_lost_claim() {
        true => CLAIM_LOST,
        false => state_of(subsystems.iter().map(|served| &served.paths[..])),
    };
    let subsystems = subsystems
        .into_iter()
        .map(|it| SubsystemReport::new(it.nqn, it.namespaces, it.paths, &it.counters));
    let report = Report::of_mount(entry.clone(), state, subsystems.collect());
    Report { has_open_files: Some(mount.has_open_files()), ..report }
}
