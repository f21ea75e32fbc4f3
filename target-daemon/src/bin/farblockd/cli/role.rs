//! The subcommands for a replicated pair, which a cluster manager calls.

use anyhow::{Context, Result, bail};
use farblock_nvme::Nqn;
use farblock_target_api::status::Subsystem;
use farblock_target_api::{Client, ClientError};

use super::common::{Call, DaemonArgs};

/// A line that says `active`, `standby` or `absent`. An error means that the role is not known.
pub async fn ask(nqn: Option<Nqn>, Call { json, daemon }: &Call) -> Result<String> {
    let subsystems = match promotable(&daemon.client()?).await {
        Err(ClientError::NoDaemon(_)) => Vec::new(),
        subsystems => subsystems?,
    };
    let role = match nqn {
        Some(nqn) => subsystems.iter().find(|it| it.nqn == nqn.as_str()).and_then(|it| it.role),
        None if subsystems.is_empty() => None,
        None => only(subsystems)?.role,
    };
    let role = role.map_or("absent".to_owned(), |role| role.to_string());
    Ok(if *json { format!("{:#}\n", serde_json::json!({ "role": role })) } else { role + "\n" })
}

/// `given`, or else the only subsystem of the daemon that is promotable.
pub async fn subsystem_or_only(given: Option<Nqn>, daemon: &DaemonArgs) -> Result<Nqn> {
    match given {
        Some(nqn) => Ok(nqn),
        None => Ok(only(promotable(&daemon.client()?).await?)?.nqn.parse()?),
    }
}

async fn promotable(client: &Client) -> Result<Vec<Subsystem>, ClientError> {
    let status = match client.status().await {
        // A daemon that is stopping hangs up on its last clients, and is then gone.
        Err(ClientError::Interrupted(..)) => client.status().await,
        status => status,
    };
    Ok(status?.subsystems.into_iter().filter(|it| it.role.is_some()).collect())
}

fn only(mut subsystems: Vec<Subsystem>) -> Result<Subsystem> {
    if subsystems.len() > 1 {
        let names = Vec::from_iter(subsystems.into_iter().map(|it| it.nqn));
        bail!("several subsystems are promotable. Name one of {}", names.join(", "));
    }
    subsystems.pop().context("no subsystem has promotable = true. See docs/tasks/pair.md")
}
