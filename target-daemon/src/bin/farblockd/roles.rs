//! A running daemon: what it serves at each listener, and which drives it has.
//!
//! Of two targets that can serve a namespace, the one that has claimed its drive is active. So a
//! group's drives are claimed before any listener serves it, and let go when none does.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use farblock_fabric::{Address, Endpoint};
use farblock_nvme::Nqn;
use farblock_target::{AnaState, Target};
use tracing::info;

use crate::config::{Config, Namespace};
use crate::control::status::{Controller, Counters, Status};
use crate::control::{AnaChange, Daemon};
use crate::load;
use crate::state::Folder;

pub struct Running {
    pub target: Target,
    pub config: Config,
    pub folder: Folder,
    pub endpoints: Vec<Endpoint>,
    /// As it was at the start.
    pub status: Status,
    pub changing: Mutex<()>,
}

impl Running {
    /// The namespaces of a group that another target can take over.
    fn shared(&self, group: u32) -> impl Iterator<Item = (&Nqn, &Namespace)> {
        let named = self.config.subsystems.iter().filter_map(|it| Some((it.nqn.as_ref()?, it)));
        let all = named.flat_map(|(nqn, it)| it.namespaces.iter().map(move |it| (nqn, it)));
        all.filter(move |(_, it)| it.ana_group == group && it.shared_reservations.is_some())
    }

    fn groups(&self) -> BTreeSet<u32> {
        self.config.subsystems.iter().flat_map(|it| &it.namespaces).map(|it| it.ana_group).collect()
    }

    fn listeners(&self, address: Option<&str>) -> Result<Vec<Endpoint>> {
        let Some(address) = address else { return Ok(self.endpoints.clone()) };
        let mut meant = address.parse::<Address>()?.resolve()?;
        meant.retain(|endpoint| self.endpoints.contains(endpoint));
        ensure!(!meant.is_empty(), "nothing listens on {address}. See `farblockd status`");
        Ok(meant)
    }

    /// Claims all of a group's drives, or none.
    fn take_over(&self, group: u32) -> Result<()> {
        let missing = Vec::from_iter(
            self.shared(group).filter(|(nqn, it)| !self.target.is_active(nqn, it.id)),
        );
        let storages = load::take_over(&missing, &self.folder)?;
        for ((nqn, namespace), storage) in missing.into_iter().zip(storages) {
            self.target.activate(nqn, namespace.id, storage)?;
            info!("took {} over", namespace.label());
        }
        Ok(())
    }

    fn hand_over(&self, group: u32) -> Result<()> {
        for (nqn, namespace) in
            self.shared(group).filter(|(nqn, it)| self.target.is_active(nqn, it.id))
        {
            self.target.deactivate(nqn, namespace.id)?;
            info!("let go of {}, with every write flushed", namespace.label());
        }
        Ok(())
    }
}

impl Daemon for Running {
    fn set_ana(&self, &AnaChange { group, ref state, ref listener }: &AnaChange) -> Result<()> {
        let state: AnaState = state.parse().map_err(|text: String| anyhow!(text))?;
        ensure!(
            self.groups().contains(&group),
            "no namespace has ana_group {group}. See `farblockd status`"
        );
        let (listeners, _changing) = (self.listeners(listener.as_deref())?, self.changing.lock());
        if state != AnaState::Inaccessible {
            self.take_over(group)?;
        }
        self.target.set_ana_state(&listeners, group, state)?;
        listeners.iter().for_each(|listener| info!("group {group} is {state} at {listener}"));
        let is_closed =
            |&it: &Endpoint| self.target.ana_state(it, group) == Some(AnaState::Inaccessible);
        if self.endpoints.iter().all(is_closed) { self.hand_over(group) } else { Ok(()) }
    }

    fn status(&self) -> Status {
        let (mut status, target, groups) = (self.status.clone(), &self.target, self.groups());
        for (listener, &endpoint) in status.listeners.iter_mut().zip(&self.endpoints) {
            let state =
                |&group: &u32| Some((group, target.ana_state(endpoint, group)?.to_string()));
            listener.ana = groups.iter().filter_map(state).collect();
        }
        let mut controllers = target.controllers();
        controllers.sort_by_key(|controller| controller.id);
        for subsystem in &mut status.subsystems {
            let Ok(nqn) = subsystem.nqn.parse() else { continue };
            for namespace in &mut subsystem.namespaces {
                namespace.active = target.is_active(&nqn, namespace.id);
                let Some(counted) = target.counters(&nqn, namespace.id) else { continue };
                namespace.counters = Counters {
                    reads: counted.reads,
                    writes: counted.writes,
                    bytes_read: counted.bytes_read,
                    bytes_written: counted.bytes_written,
                    media_errors: counted.media_errors,
                };
            }
            for controller in controllers.iter().filter(|controller| controller.subsystem == nqn) {
                subsystem.controllers.push(Controller {
                    id: controller.id,
                    host_nqn: controller.host.to_string(),
                    transport: controller.peer.transport.to_string(),
                    peer: controller.peer.socket.to_string(),
                    io_queues: controller.io_queues,
                });
            }
        }
        status
    }
}
