//! The life of the daemon: load, listen, answer the control socket, stop.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use farblock_fabric::{Endpoint, Transport};
use farblock_target::{Settings, Target};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::config::Config;
use crate::control::status::{Status, Subsystem};
use crate::control::{self, Socket};
use crate::drive::Users;
use crate::load::Plan;
use crate::roles::Running;
use crate::state::Folder;

/// Serves `config` until SIGTERM or SIGINT.
pub async fn serve(config: Config) -> Result<()> {
    raise_limits();
    let plan = Plan::new(&config, &Users::survey(), None)?;
    let folder = Folder::lock(&config.places.state_dir()?)?;
    let socket = Socket::bind(&config.places.control_socket()?)?;
    let control_listener = socket.listener()?;
    let (exports, created) = plan.load(&folder)?;

    // Until here a signal just ends the process, which has nothing to drain and may be waiting.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let mut settings = Settings::default();
    settings.cores = config.cores.clone();
    settings.buffer_memory = config.buffer_memory;
    settings.identity = folder.identity()?;
    let mut target = Target::start(exports.clone(), settings)?;
    let endpoints = match target.listen_with_ana(&config.listeners) {
        Ok(endpoints) => endpoints,
        Err(error) => {
            _ = target.stop();
            return Err(error.into());
        }
    };
    created.keep();
    let status = Status::new(&exports, &endpoints);
    drop(exports);
    announce(&status, &endpoints);

    let running = Running { target, config, folder, endpoints, status, changing: Mutex::default() };
    let (mut running, mut clients) = (Arc::new(running), JoinSet::new());
    tokio::select! {
        never = control::serve(control_listener, &mut clients, running.clone()) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = async {
            while hangup.recv().await.is_some() {
                warn!("SIGHUP is ignored. Restart farblockd to change its configuration");
            }
        } => {}
    }
    info!("stopping");
    clients.shutdown().await;
    // A change that is under way ends within its own deadlines.
    let running = loop {
        match Arc::try_unwrap(running) {
            Ok(running) => break running,
            Err(shared) => running = shared,
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    };
    running.target.stop()?;
    info!("stopped, with every write flushed");
    Ok(())
}

/// Each drive and connection takes a descriptor, and registered buffers are locked memory.
fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // Whatever later runs into the lower limit names it.
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

/// The `listening on` lines come last, so whoever waits for them has seen the rest.
fn announce(status: &Status, endpoints: &[Endpoint]) {
    for subsystem in &status.subsystems {
        info!("serving {}", subsystem.nqn);
        for namespace in &subsystem.namespaces {
            info!("  {namespace}");
        }
        if let Some(&endpoint) = endpoints.first()
            && (subsystem.allow_any_host || !subsystem.hosts.is_empty())
        {
            info!("  to connect: {}", connect_command(subsystem, endpoint));
        }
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
    let host = subsystem.hosts.first().map(|host| format!(" -q {}", quoted(host)));
    format!(
        "nvme connect -t {transport} -a {address} -s {port} -n {nqn}{}",
        host.unwrap_or_default()
    )
}

/// `text` as one word of a shell command.
fn quoted(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-._:/".contains(c)) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
