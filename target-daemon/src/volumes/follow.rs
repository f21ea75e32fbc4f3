//! The thread that makes the catalog and the target follow a pool in Ceph.
//!
//! It does so for every change, whichever gateway has made it, and takes no change lock. So a change
//! can wait for all gateways, its own among them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::Result;
use farblock_fabric::{Endpoint, Transport};
use farblock_nvme::Nqn;
use farblock_target_api::volume::Name;
use farblock_target_core::cluster::{self, Board, GatewayState, Incarnation, Listener, MAX_GROUPS};
use farblock_target_core::export::NamespaceExport;
use farblock_target_core::parts::Draining;
use farblock_target_core::{ControllerInfo, Target};
use tracing::warn;
use uuid::Uuid;

use super::catalog::{Image, OpenPool, State};
use super::serve::export;
use super::{Settings, Volumes};
use crate::config::{Host, KeyFiles};
use crate::gateway::catalog::{Catalog, Entry, Stage};
use crate::gateway::hosts::Definition;
use crate::gateway::{Assignment, Gateway, GroupPaths, Images, Report};

/// How often the listeners and the connections are looked at.
const PERIOD: Duration = Duration::from_millis(500);

/// A pool's groups take the highest ANA groups, since operators number theirs from 1.
const FIRST_ANA_GROUP: u32 = NamespaceExport::MAX_ANA_GROUP - MAX_GROUPS;

/// How a gateway serves an image.
#[derive(Clone)]
pub struct Placement {
    pub paths: Arc<GroupPaths>,
    pub slot: cluster::Slot,
}

impl Placement {
    pub fn ana_group(&self) -> u32 {
        FIRST_ANA_GROUP + self.paths.group
    }
}

struct Follower {
    volumes: Weak<Volumes>,
    pool: Weak<OpenPool>,
    gateway: Arc<Gateway>,
    /// What the target has been given.
    catalog: Option<Arc<Catalog>>,
    incarnation: Option<Incarnation>,
    served: HashMap<Nqn, Arc<Entry>>,
    /// The images whose names another pool has at this gateway.
    hidden: BTreeMap<Name, Image>,
    /// Tells when the writes are over that changes have forbidden, but could not wait out.
    undrained: Vec<Draining>,
    /// The last epoch that it had followed when there were none.
    applied: u64,
    /// The last change for which it has disconnected a host.
    disconnected: Option<Uuid>,
    /// The images that should be open, and the closed ones that were left out of those.
    wanted: Option<(Images, BTreeSet<Uuid>)>,
    report: (Report, Option<Instant>),
}

impl Volumes {
    /// Starts the follower of a pool whose gateway has joined.
    pub(super) fn follow(
        self: &Arc<Self>,
        pool: &Arc<OpenPool>,
        gateway: &Arc<Gateway>,
    ) -> io::Result<()> {
        gateway.attach(&self.target);
        let (volumes, pool, gateway) =
            (Arc::downgrade(self), Arc::downgrade(pool), gateway.clone());
        let follower = Follower {
            volumes,
            pool,
            gateway,
            catalog: None,
            incarnation: None,
            served: HashMap::new(),
            hidden: BTreeMap::new(),
            undrained: Vec::new(),
            applied: 0,
            disconnected: None,
            wanted: None,
            report: Default::default(),
        };
        thread::Builder::new().name("follow-pool".into()).spawn(|| follower.run()).map(drop)
    }
}

impl Follower {
    fn run(mut self) -> Option<()> {
        let mut fault = None;
        while let Some((board, membership)) = self.gateway.next_board(PERIOD) {
            let incarnation = membership.as_ref().map(|it| it.incarnation);
            let outcome = self.read(board).and_then(|(board, catalog)| {
                let Some((volumes, pool)) = self.volumes.upgrade().zip(self.pool.upgrade()) else {
                    return Ok(());
                };
                self.apply(&volumes, &pool, catalog, incarnation)?;
                self.disconnect(&volumes.target, &board)?;
                self.undrained.retain(|it| !it.is_over());
                if self.undrained.is_empty() {
                    self.applied = board.map.epoch;
                }
                let (images, report) = (self.wanted_images(&board), self.look(&volumes, &board));
                let offline_timeout = volumes.settings.load().offline_timeout;
                self.gateway.assign(
                    Assignment {
                        board,
                        membership,
                        images,
                        offline_timeout,
                        applied: self.applied,
                    },
                    report,
                )
            });
            let reason = outcome.err().map(|error| format!("{error:#}"));
            if mem::replace(&mut fault, reason.clone()) != reason {
                reason
                    .iter()
                    .for_each(|it| warn!("cannot follow pool {}: {it}", self.gateway.pool_name));
            }
            if reason.is_some() {
                thread::sleep(PERIOD);
            }
        }
        None
    }

    /// The catalog, with a board that is at least as new as `board`.
    fn read(&self, board: Arc<Board>) -> Result<(Arc<Board>, Arc<Catalog>)> {
        match self.catalog.as_ref().filter(|it| it.revision >= board.map.revision) {
            Some(catalog) => Ok((board, catalog.clone())),
            None => {
                self.gateway.store.read_all().map(|(read, catalog)| (read.board.into(), catalog))
            }
        }
    }

    fn apply(
        &mut self,
        volumes: &Volumes,
        pool: &Arc<OpenPool>,
        new: Arc<Catalog>,
        incarnation: Option<Incarnation>,
    ) -> Result<()> {
        // Another gateway may have told a host that these controllers can no longer write.
        if incarnation.is_some() && mem::replace(&mut self.incarnation, incarnation) != incarnation
        {
            self.served.keys().for_each(|nqn| volumes.target.end_controllers(nqn));
        }
        let Some(Incarnation { slot, .. }) = self.incarnation else { return Ok(()) };
        if self.catalog.as_ref().is_none_or(|old| old.revision != new.revision) {
            let mut subsystems = pool.subsystems.lock().unwrap();
            if !self.gateway.has_left() {
                self.reconfigure(volumes, pool, new, slot)?;
                *subsystems = self.served.keys().cloned().collect();
            }
        } else if !self.hidden.is_empty() {
            let _subsystems = pool.subsystems.lock();
            if !self.gateway.has_left() {
                self.hidden = volumes
                    .catalog
                    .write()
                    .unwrap()
                    .add_shared(&pool.name, mem::take(&mut self.hidden));
            }
        }
        Ok(())
    }

    /// Ends the controllers of the host that a change names, once.
    fn disconnect(&mut self, target: &Target, board: &Board) -> Result<()> {
        let change = board.map.change.as_ref().filter(|it| self.disconnected != Some(it.id));
        let Some((id, (host, only))) =
            change.and_then(|it| Some((it.id, it.disconnected.as_ref()?)))
        else {
            return Ok(());
        };
        let is_meant = |it: &ControllerInfo| {
            it.host.as_str() == host
                && only.as_ref().is_none_or(|only| it.subsystem.as_str() == only)
        };
        for it in target
            .controllers()
            .into_iter()
            .filter(|it| is_meant(it) && self.served.contains_key(&it.subsystem))
        {
            target.disconnect(&it.subsystem, &it.host)?;
        }
        self.disconnected = Some(id);
        Ok(())
    }

    fn reconfigure(
        &mut self,
        volumes: &Volumes,
        pool: &Arc<OpenPool>,
        new: Arc<Catalog>,
        slot: cluster::Slot,
    ) -> Result<()> {
        let old = self.catalog.clone().unwrap_or_default();
        let has_new_hosts = self.catalog.is_none() || !definitions(&old).eq(definitions(&new));
        if has_new_hosts {
            pool.hosts.store(Some(settings(&new).into()));
        }
        let is_same = |(uuid, entry): (&Uuid, &Arc<Entry>), other: &Catalog| {
            other.images.get(uuid) == Some(entry)
        };
        let gone = old.images.iter().filter(|&it| it.1.stage == Stage::Live && !is_same(it, &new));
        let gone = Vec::from_iter(gone.map(|it| it.1));
        let changed = new
            .images
            .iter()
            .filter(|&it| it.1.stage == Stage::Live && (has_new_hosts || !is_same(it, &old)));
        let changed = Vec::from_iter(changed.map(|it| it.1));

        let images = Vec::from_iter(changed.iter().map(|entry| {
            let (gateway, pool_id) = (Arc::downgrade(&self.gateway), self.gateway.pool_id);
            let paths = Arc::new(GroupPaths { gateway, pool_id, group: entry.group });
            let state = if entry.is_served() {
                State::Shared(Placement { paths, slot })
            } else {
                State::Closed
            };
            Image { record: entry.record.clone().into(), pool: pool.clone(), state }
        }));
        let settings = volumes.settings_of(pool);
        let exports = Vec::from_iter(images.iter().filter_map(|image| export(image, &settings)));
        volumes.target.check(&exports)?;

        let removed = BTreeSet::from_iter(gone.iter().map(|it| it.record.nqn()));
        self.served.retain(|nqn, _| !removed.contains(nqn));
        self.served.extend(
            changed.iter().filter(|it| it.is_served()).map(|&it| (it.record.nqn(), it.clone())),
        );
        let nqns = Vec::from_iter(exports.iter().map(|it| it.nqn.clone()));
        if volumes.target.reconfigure(exports, |nqn| removed.contains(nqn)).is_err() {
            self.undrained.push(volumes.target.watch_writes(&nqns));
        }
        let is_deleted =
            |it: &&&Arc<Entry>| changed.iter().all(|other| other.record.id != it.record.id);
        gone.iter().filter(is_deleted).for_each(|it| volumes.target.forget(&it.record.nqn()));

        // One write lock covers both, so that an image that changes is never missing.
        let (mut catalog, mut hidden) =
            (volumes.catalog.write().unwrap(), mem::take(&mut self.hidden));
        for Entry { record, .. } in gone.into_iter().map(Arc::as_ref) {
            hidden.remove(&record.name);
            if catalog.images.get(&record.name).is_some_and(|it| Arc::ptr_eq(&it.pool, pool)) {
                catalog.images.remove(&record.name);
            }
        }
        hidden.extend(images.into_iter().map(|it| (it.record.name.clone(), it)));
        self.hidden = catalog.add_shared(&pool.name, hidden);
        drop(catalog);
        volumes.update_awaited();
        (self.catalog, self.wanted) = (Some(new), None);
        Ok(())
    }

    fn wanted_images(&mut self, board: &Board) -> Images {
        let closed = board.map.change.as_ref().map(|it| it.closed.clone()).unwrap_or_default();
        self.wanted.take_if(|it| it.1 != closed);
        let wanted = self.wanted.get_or_insert_with(|| {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for entry in self.served.values().filter(|it| !closed.contains(&it.record.uuid)) {
                groups.entry(entry.group).or_default().push(entry.clone());
            }
            (groups.into(), closed)
        });
        wanted.0.clone()
    }

    /// What the other gateways need to know. Most of it is looked up only now and then.
    fn look(&mut self, volumes: &Volumes, board: &Board) -> Report {
        let ((report, time), target) = (&mut self.report, &volumes.target);
        if time.is_none_or(|it| it.elapsed() >= PERIOD) || report.state == GatewayState::Starting {
            (report.listeners, report.state) = listeners(target);
            let controllers = target.controllers().into_iter().filter(|it| it.io_queues > 0);
            let pairs = BTreeSet::from_iter(controllers.map(|it| (it.subsystem, it.host_id)));
            report.connections.clear();
            for entry in pairs.iter().filter_map(|(nqn, _)| self.served.get(nqn)) {
                *report.connections.entry(entry.group).or_default() += 1;
            }
            *time = Some(Instant::now());
        }

        let mut report = report.clone();
        let asked = board.map.change.iter().flat_map(|it| &it.asked);
        for Entry { record, .. } in
            asked.filter_map(|it| Some(&**self.catalog.as_ref()?.images.get(it)?))
        {
            report.users.extend(volumes.usage_here(record).0.map(|it| (record.uuid, it)));
        }
        report
    }
}

/// Where hosts can reach this gateway, and whether they can now. Loopback counts only if there is
/// nothing else.
fn listeners(target: &Target) -> (Vec<Listener>, GatewayState) {
    let (mut all, offline) = (target.storage_listeners(), target.offline_listeners());
    if all.iter().any(|it| !it.0.socket.ip().is_loopback()) {
        all.retain(|it| !it.0.socket.ip().is_loopback());
    }
    let works = |transport| {
        all.iter().any(|it| it.0.transport == transport && offline.iter().all(|off| off.0 != it.0))
    };
    let state = match all.iter().all(|it| works(it.0.transport)) {
        _ if all.is_empty() => GatewayState::Starting,
        true => GatewayState::Serving,
        false => GatewayState::NoListener,
    };
    let listener = |(it, tls): (Endpoint, bool)| Listener {
        is_rdma: it.transport == Transport::Rdma,
        socket: it.socket,
        tls,
    };
    (all.into_iter().map(listener).collect(), state)
}

fn definitions(catalog: &Catalog) -> impl Iterator<Item = (&Nqn, &Definition)> {
    catalog.hosts.iter().filter_map(|(nqn, it)| Some((nqn, it.definition.as_ref()?)))
}

/// The pool's own hosts, in the form that the configuration gives to other pools.
fn settings(catalog: &Catalog) -> Settings {
    let hosts = definitions(catalog).map(|(nqn, it)| Host {
        nqn: nqn.clone(),
        name: it.name().map(str::to_owned),
        groups: it.groups(),
        key_files: KeyFiles::default(),
    });
    let keys = definitions(catalog).map(|(nqn, it)| {
        let grant = it.grant();
        let place = |has_it: bool| has_it.then(|| "Ceph".into());
        let (dhchap, tls) = (grant.keys.dhchap.as_ref(), place(grant.keys.tls.is_some()));
        let controller = place(dhchap.is_some_and(|it| it.controller.is_some()));
        (nqn.clone(), (KeyFiles { dhchap: place(dhchap.is_some()), controller, tls }, grant))
    });
    let deleted = catalog.hosts.iter().filter(|it| it.1.is_deleted());
    Settings {
        hosts: hosts.collect(),
        keys: keys.collect(),
        deleted_hosts: Some(deleted.map(|it| it.0.clone()).collect()),
        ..Settings::default()
    }
}
