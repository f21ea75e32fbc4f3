//! The life of the daemon: load, listen, answer the control socket, stop.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farblock_fabric::{Endpoint, Transport};
use farblock_target_core::{Settings, Target};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::config::Config;
use crate::control::calls::{Action, Change, Flags};
use crate::control::status::{Status, Subsystem};
use crate::control::{self, Daemon, Desk, Socket};
use crate::live::{Referrals, Running, Served, watch};
use crate::shell::quoted;
use crate::state::{Folder, State};
use crate::{drive, load, metrics, systemd, user};

/// Serves `config` until SIGTERM or SIGINT.
pub async fn serve(config: Config, keeps_identifiers: bool) -> Result<()> {
    raise_limits();
    let mut hangup = signal(SignalKind::hangup())?;
    load::check_machine(&config)?;
    // With no file there is no way to mend a namespace later, and somebody is there to be told now.
    if config.file.is_none() {
        load::look(&config, keeps_identifiers)?;
    }
    systemd::starting(3 * drive::PATIENCE);
    let folder = Folder::lock(&config.places.state_dir()?)?;
    let socket = Socket::bind(&config.places.control_socket()?)?;
    let control_listener = socket.listener()?;
    let metrics = metrics::Socket::new(metrics::bind(config.metrics_address)?);
    let (mut loader, exports, offline) = load::start(&config, &folder, keeps_identifiers)?;

    // Until here a signal just ends the process, which has nothing to drain and may be waiting.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let mut settings = Settings::default();
    settings.cores = config.cores.clone();
    settings.buffer_memory = config.buffer_memory;
    settings.max_connections = config.max_connections;
    settings.max_host_connections = config.max_host_connections;
    settings.identity = folder.identity()?;
    settings.id_history = folder.id_history();
    let last_state = config.user.as_ref().map(|_| State::read(folder.path())).transpose()?;
    let has_dropped_root = user::assume(&config)?;
    let referrals = Referrals::default().renewed(&config.referrals, true, &mut loader.warnings);
    loader.log_warnings();
    let mut served = Served {
        config: config.clone(),
        endpoints: Vec::new(),
        exports: Served::bare(&exports),
        offline,
        referrals,
        promoted: BTreeSet::new(),
        used_ids: Served::used_ids(&exports, &loader.state),
    };
    let target = Target::start(served.with_offline(exports), settings)?;
    target.refer(&served.referrals.endpoints());
    let listeners = target.bind(&config.listeners, &[])?;
    loader.finish();
    served.endpoints = listeners.endpoints().into();
    listeners.open()?;
    let mut running = Arc::new(Running::new(
        target,
        (folder, last_state.filter(|_| has_dropped_root)),
        served,
        metrics,
    ));
    watch::start(&running).context("cannot start a thread")?;
    announce(&running.status(), &running.served().endpoints.concat());

    let (desk, mut clients) = (Desk::new(running.clone()), JoinSet::new());
    tokio::select! {
        never = control::serve(control_listener, &mut clients, desk.clone()) => match never {},
        never = metrics::serve(&running.metrics, running.clone()) => match never {},
        never = systemd::attend(running.clone()) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = async {
            while hangup.recv().await.is_some() {
                reload(&desk).await;
            }
        } => {}
    }
    info!("stopping");
    systemd::stopping();
    clients.shutdown().await;
    drop(desk);
    // A change that is under way ends within its own deadlines.
    let running = loop {
        match Arc::try_unwrap(running) {
            Ok(running) => break running,
            Err(shared) => running = shared,
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    let losses = running.prepare_stop();
    losses.iter().for_each(|loss| warn!("{loss}"));
    running.target.stop()?;
    anyhow::ensure!(
        losses.is_empty(),
        "stopped, and the data of a deleted file is lost unless it was copied out: {}",
        losses.join("; ")
    );
    info!("stopped, with every write flushed");
    Ok(())
}

async fn reload(desk: &Desk<Running>) {
    match desk.change(Change { action: Action::Reload, flags: Flags::default() }).await {
        Ok(outcome) => info!("reloaded, with {} changes", outcome.changes.len()),
        Err(refusal) if desk.daemon.served().config.file.is_none() => {
            warn!("SIGHUP is ignored: {refusal}")
        }
        // It has been logged.
        Err(_) => {}
    }
}

/// Each drive and connection takes a descriptor, and registered buffers are locked memory.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // Whatever later runs into the lower limit names it.
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    if let Some(files @ ..1024) = getrlimit(Resource::Nofile).current {
        warn!(
            "the limit of {files} open files leaves room for few hosts. Raise it with `ulimit -n` \
             or LimitNOFILE"
        );
    }
}

/// The `listening on` lines come last, so whoever waits for them has seen the rest.
fn announce(status: &Status, endpoints: &[Endpoint]) {
    for subsystem in &status.subsystems {
        info!("serving {}", subsystem.nqn);
        for namespace in subsystem.namespaces.iter().filter(|it| it.offline.is_none()) {
            info!("  {namespace}");
        }
        if let Some(&endpoint) = endpoints.first()
            && (subsystem.allow_any_host || !subsystem.hosts.is_empty())
        {
            info!("  to connect: {}", connect_command(subsystem, endpoint));
        }
    }
    if let Some(address) = status.metrics_address {
        info!("metrics are at http://{address}/metrics");
    }
    for endpoint in endpoints {
        info!("listening on {endpoint}");
    }
}

fn connect_command(subsystem: &Subsystem, Endpoint { transport, socket }: Endpoint) -> String {
    let address = match socket.ip() {
        ip if !ip.is_unspecified() => ip.to_string(),
        _ if transport == Transport::Rdma => "THIS_MACHINE".to_owned(),
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.to_string(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.to_string(),
    };
    let (port, nqn) = (socket.port(), quoted(&subsystem.nqn));
    let host = subsystem.hosts.first().map(|host| {
        let needs_key = subsystem.grants.get(host).is_some_and(|it| it.key_file.is_some());
        format!(" -q {}{}", quoted(host), if needs_key { " --dhchap-secret ITS_KEY" } else { "" })
    });
    format!(
        "nvme connect -t {transport} -a {address} -s {port} -n {nqn}{}",
        host.unwrap_or_default()
    )
}
