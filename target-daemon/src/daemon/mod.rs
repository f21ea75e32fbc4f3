//! The life of the daemon: load, listen, answer the control socket, stop.

mod systemd;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farblock_backend::drive;
use farblock_fabric::{Endpoint, Transport};
use farblock_target_api::status::{Listener, Subsystem};
use farblock_target_api::{Action, ErrorCode, Status};
use rustix::process::{Resource, getrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::config::Config;
use crate::reconcile::{self, Loaded, Reconciler};
use crate::server::{CallQueue, Service, Socket, control};
use crate::state::Folder;
use crate::sys::quoted;
use crate::{display, metrics};

/// Serves `config` until SIGTERM or SIGINT.
pub async fn serve(config: Config, keep_identifiers: bool) -> Result<()> {
    raise_limits();
    let mut hangup = signal(SignalKind::hangup())?;
    reconcile::check_machine(&config)?;
    // Without a file no reload could mend a namespace later, so any fault fails the start.
    if config.file.is_none() {
        reconcile::inspect(&config, keep_identifiers)?;
    }
    systemd::starting(3 * drive::LOCK_TIMEOUT);
    let folder = Arc::new(Folder::lock(&config.locations.state_dir()?)?);
    let socket = Socket::bind(&config.locations.control_socket()?)?;
    let control_listener = socket.listener()?;
    let metrics = metrics::Socket::new(metrics::bind(config.metrics_address)?);
    let loaded = Loaded::new(&config, &folder, keep_identifiers)?;

    // Until here a signal just ends the process, which has nothing to drain and may be waiting.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let reconciler = loaded.start(metrics)?;
    announce(&reconciler.status(), &reconciler.served().endpoints.concat());

    let (queue, mut clients) = (CallQueue::new(reconciler.clone()), JoinSet::new());
    tokio::select! {
        never = control::serve(control_listener, &mut clients, queue.clone()) => match never {},
        never = metrics::serve(&reconciler.metrics, reconciler.clone()) => match never {},
        never = systemd::feed_watchdog(reconciler.clone()) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = async {
            while hangup.recv().await.is_some() {
                reload(&queue).await;
            }
        } => {}
    }
    info!("stopping");
    systemd::stopping();
    clients.shutdown().await;
    drop(queue);
    let reconciler = unshared(reconciler).await;
    let losses = [reconciler.prepare_stop(), reconciler.volumes.kept_files()].concat();
    losses.iter().for_each(|loss| warn!("{loss}"));
    reconciler.volumes.leave_pools();
    drop(reconciler.volumes);
    unshared(reconciler.target).await.stop()?;
    anyhow::ensure!(
        losses.is_empty(),
        "stopped, and the data of a deleted file is lost unless it was copied out: {}",
        losses.join("; ")
    );
    info!("stopped, with every write flushed");
    Ok(())
}

/// Waits for the threads that are making a change. Each ends within its own deadlines.
async fn unshared<T>(mut shared: Arc<T>) -> T {
    loop {
        match Arc::try_unwrap(shared) {
            Ok(value) => return value,
            Err(still) => shared = still,
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn reload(queue: &CallQueue<Reconciler>) {
    match queue.change(Action::Reload.into()).await {
        Ok(outcome) => info!("reloaded, with {} changes", outcome.changes.len()),
        Err(error) if error.code == ErrorCode::NoConfigFile => warn!("SIGHUP is ignored: {error}"),
        // The reload has logged its error.
        Err(_) => {}
    }
}

/// Each drive and connection takes a descriptor, and registered buffers are locked memory.
fn raise_limits() {
    farblock_fabric::memlock::raise_limits();
    if let Some(files @ ..1024) = getrlimit(Resource::Nofile).current {
        warn!(
            "the limit of {files} open files leaves room for few hosts. Raise it with `ulimit -n` \
             or LimitNOFILE"
        );
    }
}

/// The `listening on` lines come last, so whoever waits for them has seen the rest.
fn announce(status: &Status, endpoints: &[Endpoint]) {
    let endpoint =
        |listener: &Listener| endpoints.iter().find(|it| it.to_string() == listener.address);
    let online = status.listeners.iter().filter(|it| it.offline.is_none());
    let online = online.filter_map(|listener| Some((listener, endpoint(listener)?)));
    for subsystem in status.subsystems.iter().filter(|it| it.volume.is_none()) {
        info!("serving {}", subsystem.nqn);
        for namespace in subsystem.namespaces.iter().filter(|it| it.offline.is_none()) {
            info!("  {}", display::namespace(namespace));
        }
        let offers = |it: &Listener| {
            let is_listed =
                subsystem.listeners.as_ref().is_none_or(|all| all.contains(&it.configured));
            is_listed && !it.discovery_only
        };
        if let Some((listener, &endpoint)) = online.clone().find(|it| offers(it.0))
            && (subsystem.allow_any_host || !subsystem.hosts.is_empty())
        {
            info!("  to connect: {}", connect_command(status, subsystem, endpoint, listener.tls));
        }
    }
    if let Some(address) = status.metrics_address {
        info!("metrics are at http://{address}/metrics");
    }
    for Listener { address, offline, .. } in &status.listeners {
        offline.iter().for_each(|reason| warn!("the listener {address} is offline: {reason}"));
    }
    for (_, endpoint) in online {
        info!("listening on {endpoint}");
    }
}

fn connect_command(
    status: &Status,
    subsystem: &Subsystem,
    Endpoint { transport, socket }: Endpoint,
    tls: bool,
) -> String {
    let address = match socket.ip() {
        ip if !ip.is_unspecified() => ip.to_string(),
        _ if transport == Transport::Rdma => "THIS_MACHINE".to_owned(),
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.to_string(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.to_string(),
    };
    let (port, nqn) = (socket.port(), quoted(&subsystem.nqn));
    let host = subsystem.hosts.first().map(|host| {
        let own = subsystem.grants.get(host).cloned().unwrap_or_default();
        let defined = status.hosts.iter().find(|it| it.nqn == *host && !own.allow_no_key);
        let has_key = own.key_file.is_some() || defined.is_some_and(|it| it.key_file.is_some());
        let has_tls_key =
            own.tls_key_file.is_some() || defined.is_some_and(|it| it.tls_key_file.is_some());
        let flags = match (tls, has_tls_key, has_key) {
            (true, false, true) => " --dhchap-secret ITS_KEY --concat",
            (true, ..) => " --tls",
            (false, _, true) => " --dhchap-secret ITS_KEY",
            (false, _, false) => "",
        };
        format!(" -q {}{flags}", quoted(host))
    });
    let host = host.unwrap_or_else(|| if tls { " --tls" } else { "" }.to_owned());
    format!("nvme connect -t {transport} -a {address} -s {port} -n {nqn}{host}")
}
