//! The control thread of one subsystem. It owns every admin queue, and so keep-alive, events,
//! reconnection and fencing go on whatever the application's threads are doing.

mod atlas;
mod authenticate;
mod controller;
mod copies;
pub(crate) mod crawl;
mod discovery;
mod fence;
mod hub;
mod listed;
mod path;
mod scan;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::vendor;
use futures_lite::FutureExt;

use self::atlas::{Atlas, Scan};
use self::controller::{Controller, Trouble};
pub use self::hub::Executor;
use self::hub::{Hub, until};
use self::scan::Sighting;
use crate::raw;
use crate::session::{
    AdminDone, Association, CONNECT_TIMEOUT, ConnectParams, Order, Session, View,
};
use crate::{Address, Command, DiscoveryEntry, Error, PathInfo, SubsystemInfo, orphans};

/// Once one path works, how long the first connection waits for the others.
const STRAGGLERS: Duration = Duration::from_secs(2);

/// How long to spend on telling the targets that the host is leaving.
pub(crate) const FAREWELL: Duration = Duration::from_millis(500);

/// Reads the discovery log at `address`.
pub(crate) fn discover(
    io: impl Io,
    address: &Address,
    terms: &ConnectParams,
) -> Result<Vec<DiscoveryEntry>, Error> {
    discovering(io, address.clone(), terms.clone()).run()
}

/// The same, a turn at a time.
pub fn discovering<'a, I: Io + 'a>(
    io: I,
    address: Address,
    terms: ConnectParams,
) -> Executor<'a, I, Result<Vec<DiscoveryEntry>, Error>> {
    let hub = Hub::new(io);
    Executor::new(hub.clone(), async move {
        let found = discovery::discover(&hub, &address, &terms).await;
        found.map_err(|trouble| trouble.into_error(&address, &terms))
    })
}

/// Connects, says how that went, and then looks after the session until it is closed.
pub fn attend<'a, I: Io + 'static>(
    io: I,
    session: Arc<Session>,
    connected: impl FnOnce(Result<(), Error>) + 'a,
) -> Executor<'a, I, ()> {
    let hub = Hub::new(io);
    session.control.get_or_init(|| hub.waker());
    let control = Rc::new(Control {
        atlas: Atlas::new(&session.addresses).into(),
        targets: vec![None; session.addresses.len()].into(),
        hub,
        session,
        controllers: RefCell::default(),
        growing: RefCell::default(),
        rescans: Cell::new(0),
        renewals: Cell::new(0),
        started: Cell::new(false),
        may_gain_paths: Cell::new(false),
    });
    Executor::new(control.hub.clone(), async move {
        let outcome = control.start().await;
        let works = outcome.is_ok();
        connected(outcome);
        if works {
            control.obey().await;
        }
        control.controllers.take();
        for order in control.session.take_orders(true) {
            if let Order::Admin(_, _, done) = order {
                done(Err(Error::Closed));
            }
        }
    })
}

/// A controller that has been scanned and not lost.
type Live<I> = (Rc<Controller<I>>, Arc<Association>);

struct Control<I: Io> {
    hub: Rc<Hub<I>>,
    session: Arc<Session>,
    atlas: RefCell<Atlas>,
    controllers: RefCell<Vec<Live<I>>>,
    /// The target that each path last led to.
    targets: RefCell<Vec<Option<vendor::Association>>>,
    /// The paths on which one more controller is being connected.
    growing: RefCell<BTreeSet<usize>>,
    /// Rises whenever every controller should be scanned again.
    rescans: Cell<u64>,
    /// Rises whenever every controller should authenticate again.
    renewals: Cell<u64>,
    /// Views are published from now on.
    started: Cell<bool>,
    may_gain_paths: Cell<bool>,
}

impl<I: Io + 'static> Control<I> {
    /// Tries every path once. Nothing is published before the end, so that the order of the paths
    /// decides what a namespace ID means, and not their speed.
    async fn start(self: &Rc<Self>) -> Result<(), Error> {
        (0..self.session.addresses.len())
            .for_each(|path| self.hub.spawn(path::maintain(self.clone(), path)));
        let all_tried = until(|| {
            let atlas = self.atlas.borrow();
            atlas
                .paths
                .iter()
                .all(|path| !path.live.is_empty() || path.outage.is_some())
                .then_some(())
        });
        let enough_waited = async {
            until(|| (!self.controllers.borrow().is_empty()).then_some(())).await;
            self.hub.sleep(STRAGGLERS).await;
            until(|| (!self.controllers.borrow().is_empty()).then_some(())).await;
        };
        all_tried.or(enough_waited).await;
        let Some((first, _)) = self.controllers.borrow().first().cloned() else {
            // An answer from a target says more than a path that is down.
            let errors = self
                .atlas
                .borrow()
                .paths
                .iter()
                .filter_map(|path| path.outage.clone())
                .collect::<Vec<_>>();
            let best = errors
                .into_iter()
                .min_by_key(|(error, _)| matches!(error, Error::Unreachable { .. }));
            return Err(best.map_or_else(
                || Error::Unsupported("no address was given".into()),
                |(error, _)| error,
            ));
        };
        self.started.set(true);
        self.publish();
        // A copy must be known for one before the first target has a chance to fail.
        let decided = until(|| (!self.atlas.borrow().is_undecided()).then_some(()));
        decided.or(self.hub.sleep(CONNECT_TIMEOUT)).await;
        let first = self.trusted_controller().map_or(first, |(controller, _)| controller);
        self.session.info.get_or_init(|| SubsystemInfo {
            nqn: self.session.terms.nqn.clone(),
            serial: first.identity.serial.to_string(),
            model: first.identity.model.to_string(),
            firmware: first.identity.firmware.to_string(),
        });
        Ok(())
    }

    /// Carries out orders until the session is closed, and then takes its leave.
    async fn obey(self: &Rc<Self>) {
        until(|| {
            self.session.take_orders(false).into_iter().for_each(|order| self.carry_out(order));
            self.session.is_closed().then_some(())
        })
        .await;
        let controllers = self.controllers.borrow().clone();
        let farewells = async {
            for (controller, _) in controllers {
                _ = controller.shut_down().await;
            }
        };
        farewells.or(self.hub.sleep(FAREWELL)).await;
    }

    fn carry_out(self: &Rc<Self>, order: Order) {
        let control = self.clone();
        match order {
            Order::Rescan => self.rescan(),
            Order::Paths(addresses) => self.set_paths(&addresses),
            Order::Reauthenticate => {
                self.renewals.set(self.renewals.get() + 1);
                self.hub.poll_again();
            }
            Order::Fence(lease) => self.hub.spawn(fence::fence(control, lease)),
            Order::Admin(command, data, done) => {
                self.hub.spawn(control.administer(command, data, Reply(Some(done))))
            }
            Order::MoreQueues(path) => {
                let live = &self.atlas.borrow().paths[path].live;
                let full =
                    live.iter().all(|it| it.association.free_queue_ids.lock().unwrap().is_empty());
                if full && !live.is_empty() && self.growing.borrow_mut().insert(path) {
                    self.hub.spawn(async move {
                        path::attend(&control, path).await;
                        // The queues ask again and again, and the target may keep refusing.
                        control.hub.sleep(path::LONGEST_PAUSE).await;
                        control.growing.borrow_mut().remove(&path);
                    });
                }
            }
        }
    }

    fn set_paths(self: &Rc<Self>, addresses: &[Address]) {
        self.may_gain_paths.set(true);
        {
            let (paths, nqn) = (&mut self.atlas.borrow_mut().paths, &self.session.terms.nqn);
            for path in paths.iter_mut() {
                let is_withdrawn = !addresses.contains(&path.address);
                if is_withdrawn && !path.is_withdrawn {
                    tracing::info!("{nqn} is no longer offered at {}", path.address);
                }
                path.is_withdrawn = is_withdrawn;
            }
            for address in addresses {
                if paths.iter().all(|path| path.address != *address) {
                    tracing::info!("{nqn} is offered at {address} too");
                    self.hub.spawn(path::maintain(self.clone(), paths.len()));
                    self.targets.borrow_mut().push(None);
                    paths.push(atlas::Path::new(address.clone()));
                }
            }
        }
        self.publish();
    }

    /// Runs an application's admin command on the first trusted controller. It is sent once.
    async fn administer(self: Rc<Self>, command: Command, mut data: Vec<u8>, reply: Reply) {
        let deadline = self.session.terms.options.deadline;
        let found = async { Some(until(|| self.trusted_controller()).await) };
        let too_late = async {
            self.hub.sleep(deadline.unwrap_or(Duration::MAX)).await;
            None
        };
        let Some((controller, association)) = found.or(too_late).await else {
            let reason = last_error(&self.session.view());
            return reply
                .send(Err(Error::Deadline { after: deadline.unwrap_or_default(), reason }));
        };
        if !raw::can_carry(&command, data.len(), controller.max_transfer_bytes()) {
            return reply
                .send(Err(Error::Unsupported("that command cannot carry so much data".into())));
        }
        let outcome = controller.run(command, &mut data).await.map_err(|trouble| {
            if let Trouble::Fault(fault) = &trouble {
                self.session.lose(&association, fault.to_string(), self.hub.now());
            }
            trouble.into_error(&association.endpoint.into(), &self.session.terms)
        });
        reply.send(outcome.map(|result| (result, data)));
    }

    fn rescan(&self) {
        self.rescans.set(self.rescans.get() + 1);
        self.hub.poll_again();
    }

    fn controller_scanned(
        &self,
        index: usize,
        controller: &Rc<Controller<I>>,
        association: &Arc<Association>,
        sightings: BTreeMap<u32, Sighting>,
        round: u64,
    ) {
        let instance = Some(controller.identity.instance).filter(|it| *it != [0; 16]);
        let scan = Scan {
            association: association.clone(),
            instance,
            sightings: sightings.clone(),
            round,
        };
        let serial = controller.identity.serial.to_string();
        self.atlas.borrow_mut().note_serial(index, serial, association.lease.name);
        {
            let path = &mut self.atlas.borrow_mut().paths[index];
            let mut live = path.live.iter_mut();
            if let Some(known) = live.find(|it| Arc::ptr_eq(&it.association, association)) {
                *known = scan;
            } else {
                path.live.push(scan);
                self.controllers.borrow_mut().push((controller.clone(), association.clone()));
                self.targets.borrow_mut()[index] = Some(association.lease.name);
                self.growing.borrow_mut().remove(&index);
            }
            (path.sightings, path.instance, path.outage) = (sightings, instance, None);
        }
        self.publish();
    }

    fn controller_lost(&self, path: usize, association: &Arc<Association>, trouble: Trouble) {
        self.controllers.borrow_mut().retain(|(_, it)| !Arc::ptr_eq(it, association));
        let is_another = |scan: &Scan| !Arc::ptr_eq(&scan.association, association);
        self.atlas.borrow_mut().paths[path].live.retain(is_another);
        self.path_failed(
            path,
            trouble,
            association.loss.get().map_or(self.hub.now(), |loss| loss.1),
        );
    }

    fn path_failed(&self, index: usize, trouble: Trouble, since: Timestamp) {
        {
            let path = &mut self.atlas.borrow_mut().paths[index];
            if path.live.is_empty() {
                let since = path.outage.take().map_or(since, |(_, earlier)| earlier);
                path.outage = Some((trouble.into_error(&path.address, &self.session.terms), since));
            }
        }
        self.publish();
    }

    fn publish(&self) {
        self.hub.poll_again();
        if !self.started.get() || self.session.is_closed() {
            return;
        }
        if self.atlas.borrow_mut().learn(self.rescans.get() + 1) {
            self.rescan();
        }
        let previous = self.session.view();
        let view = self.atlas.borrow_mut().view(&previous, self.hub.now());
        for path in &view.paths {
            announce(previous.paths.iter().find(|before| before.address == path.address), path);
        }
        let infos =
            |view: &View| view.namespaces.values().map(|it| it.info.clone()).collect::<Vec<_>>();
        let changed = view.paths != previous.paths || infos(&view) != infos(&previous);
        orphans::introduce(&self.session, &view, self.hub.now());
        self.session.publish(view);
        if changed {
            let watchers = self.session.watchers.lock().unwrap().clone();
            watchers.iter().for_each(|watcher| watcher());
        }
    }
}

impl<I: Io> Control<I> {
    /// Whether every path, now and later, is known to lead to this target.
    fn has_one_target(&self, name: &vendor::Association) -> bool {
        !self.may_gain_paths.get()
            && self.targets.borrow().iter().all(|it| it.is_some_and(|other| other.can_fence(name)))
    }

    /// Whether a command to this controller goes to the subsystem, and not to a copy of it.
    fn is_trusted(&self, association: &Arc<Association>) -> bool {
        self.atlas.borrow().is_trusted(association)
    }

    fn trusted_controller(&self) -> Option<Live<I>> {
        self.controllers.borrow().iter().find(|(_, it)| self.is_trusted(it)).cloned()
    }

    fn is_withdrawn(&self, path: usize) -> bool {
        self.atlas.borrow().paths[path].is_withdrawn
    }
}

/// Logs a path that has changed, or that doesn't work at the start.
fn announce(before: Option<&PathInfo>, PathInfo { address, state, error, .. }: &PathInfo) {
    match error {
        _ if before.is_some_and(|before| (&before.state, &before.error) == (state, error)) => {}
        Some(error) => tracing::warn!("the path {address} is {state}: {error}"),
        None if before.is_some() => tracing::info!("the path {address} is {state}"),
        None => {}
    }
}

/// What is wrong with the paths, for an error message.
pub(crate) fn last_error(view: &View) -> String {
    let faults = view.paths.iter().map(|PathInfo { address, state, error, .. }| match error {
        Some(error) => format!("{address}: {error}"),
        None => format!("{address} is {state}"),
    });
    faults.collect::<Vec<_>>().join("; ")
}

/// An application's callback, which is called even if its task is dropped.
struct Reply(Option<AdminDone>);

impl Reply {
    fn send(mut self, outcome: Result<(u64, Vec<u8>), Error>) {
        if let Some(done) = self.0.take() {
            done(outcome);
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|done| done(Err(Error::Closed)));
    }
}
