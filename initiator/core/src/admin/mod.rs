//! The admin thread's work for one subsystem. It owns every admin queue, so keep-alive, events,
//! reconnection and fencing go on whatever the application's threads are doing. It never waits for
//! a target, so many subsystems can share one thread.
//!
//! | File | Has |
//! |---|---|
//! | `runtime`, `queue`, `controller` | The executor, and admin commands as futures on it |
//! | `connect` | Connect, TLS, and trying each key |
//! | `path` | The tasks of one path and its controller |
//! | `scan` | A controller's namespaces and their ANA states |
//! | `path_table`, `copy_check` | Which paths lead to the same data, and the snapshot that follows |
//! | `gateways` | The paths that a pool's gateways name |
//! | `fence` | Ending a lost controller |

mod connect;
mod controller;
mod copy_check;
mod error;
mod fence;
mod gateways;
mod path;
mod path_table;
mod queue;
mod runtime;
mod scan;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::vendor;
use futures_lite::FutureExt;

pub(crate) use self::controller::Controller;
pub(crate) use self::error::ControllerError;
use self::gateways::WantedPaths;
pub(crate) use self::path::MIN_SCAN_INTERVAL;
use self::path_table::{Path, PathTable};
pub(crate) use self::queue::MAX_SMALL_DATA_BYTES;
pub use self::runtime::Executor;
pub(crate) use self::runtime::{AdminRuntime, until};
use crate::session::{Association, ControlMessage, Session};
use crate::types::{
    CONNECT_TIMEOUT, Command, Error, NamespaceDigest, PathInfo, SHUTDOWN_TIMEOUT, SubsystemInfo,
    raw,
};

/// Once one path works, how long the first connection waits for the others.
const OTHER_PATHS_TIMEOUT: Duration = Duration::from_secs(2);

/// A subsystem's whole admin task. It connects, tells `connected` how that went, and then looks
/// after the session until that is closed.
pub fn run_admin<'a, I: Io + 'static>(
    io: I,
    session: Arc<Session>,
    connected: impl FnOnce(Result<(), Error>) + 'a,
) -> Executor<'a, I, ()> {
    let runtime = AdminRuntime::new(io);
    session.mailbox.waker.get_or_init(|| runtime.waker());
    let admin = Rc::new(Admin {
        table: PathTable::new(&session.addresses).into(),
        wanted: WantedPaths::new(session.addresses.clone()).into(),
        runtime,
        session,
        controllers: RefCell::default(),
        growing: RefCell::default(),
        scan_round: Cell::new(0),
        reauthentications: Cell::new(0),
        is_publishing: Cell::new(false),
        may_gain_paths: Cell::new(false),
    });
    Executor::new(admin.runtime.clone(), async move {
        let outcome = admin.connect().await;
        let is_connected = outcome.is_ok();
        connected(outcome);
        if is_connected {
            admin.handle_messages().await;
            admin.shut_down().await;
        }
        admin.controllers.take();
        admin.session.mailbox.close();
    })
}

/// A controller that has been scanned and not lost.
type LiveController<I> = (Rc<Controller<I>>, Arc<Association>);

struct Admin<I: Io> {
    runtime: Rc<AdminRuntime<I>>,
    session: Arc<Session>,
    table: RefCell<PathTable>,
    wanted: RefCell<WantedPaths>,
    controllers: RefCell<Vec<LiveController<I>>>,
    /// The paths on which one more controller is being connected.
    growing: RefCell<BTreeSet<usize>>,
    /// Rises whenever every controller should be scanned again.
    scan_round: Cell<u64>,
    /// Rises whenever every controller should authenticate again.
    reauthentications: Cell<u64>,
    is_publishing: Cell<bool>,
    may_gain_paths: Cell<bool>,
}

impl<I: Io + 'static> Admin<I> {
    /// Tries every path once. Nothing is published before the end, so that the order of the paths
    /// decides what an NSID means, and not their speed.
    async fn connect(self: &Rc<Self>) -> Result<(), Error> {
        for path in 0..self.session.addresses.len() {
            self.runtime.spawn(self.clone().maintain(path));
        }
        let is_tried = |path: &Path| !path.live.is_empty() || path.outage.is_some();
        let all_tried = until(|| self.table.borrow().paths.iter().all(is_tried).then_some(()));
        let one_works = || until(|| (!self.controllers.borrow().is_empty()).then_some(()));
        let waited_enough = async {
            one_works().await;
            self.runtime.sleep(OTHER_PATHS_TIMEOUT).await;
            one_works().await;
        };
        all_tried.or(waited_enough).await;
        let Some((first, _)) = self.controllers.borrow().first().cloned() else {
            return Err(self.connect_error());
        };
        self.is_publishing.set(true);
        self.publish();
        // A copy must be recognized before the first target has a chance to fail.
        let decided = until(|| (!self.table.borrow().is_undecided()).then_some(()));
        decided.or(self.runtime.sleep(CONNECT_TIMEOUT)).await;
        let first = self.trusted_controller().map_or(first, |(controller, _)| controller);
        self.session.info.get_or_init(|| SubsystemInfo {
            nqn: self.session.params.nqn.clone(),
            serial: first.id_ctrl.serial.to_string(),
            model: first.id_ctrl.model.to_string(),
            firmware: first.id_ctrl.firmware.to_string(),
        });
        Ok(())
    }

    /// Why no path works. A target's refusal says more than a path that is down.
    fn connect_error(&self) -> Error {
        let table = self.table.borrow();
        let errors = table.paths.iter().filter_map(|path| Some(&path.outage.as_ref()?.0));
        let best = errors.min_by_key(|error| matches!(error, Error::Unreachable { .. }));
        best.cloned().unwrap_or_else(|| Error::Unsupported("no address was given".into()))
    }

    /// Runs until the session is closed.
    async fn handle_messages(self: &Rc<Self>) {
        until(|| {
            self.session.mailbox.take().into_iter().for_each(|message| self.handle(message));
            self.session.is_closed().then_some(())
        })
        .await;
    }

    async fn shut_down(&self) {
        let controllers = self.controllers.borrow().clone();
        let shut_down_all = async {
            for (controller, _) in controllers {
                _ = controller.shut_down().await;
            }
        };
        shut_down_all.or(self.runtime.sleep(SHUTDOWN_TIMEOUT)).await;
    }

    fn handle(self: &Rc<Self>, message: ControlMessage) {
        let admin = self.clone();
        match message {
            ControlMessage::Rescan => self.rescan(),
            ControlMessage::SetPaths(addresses) => {
                self.may_gain_paths.set(true);
                self.wanted.borrow_mut().given = addresses;
                self.follow_wanted_paths();
            }
            ControlMessage::MoreQueues(path) => self.add_controller(path),
            ControlMessage::Reauthenticate => {
                self.reauthentications.update(|count| count + 1);
                self.runtime.poll_again();
            }
            ControlMessage::UseNewKeys => self.runtime.spawn(admin.use_new_keys()),
            ControlMessage::Fence(lease) => self.runtime.spawn(fence::fence(admin, lease)),
            ControlMessage::RawCommand(sqe, data, mut callback) => {
                self.runtime.spawn(async move { callback.call(admin.run_raw(sqe, data).await) });
            }
        }
    }

    /// Ends the controllers that have an old key, whose paths try the new one as they reconnect. Each
    /// waits for the one before, so that other paths carry the I/O meanwhile.
    async fn use_new_keys(self: Rc<Self>) {
        let all = Vec::from_iter(self.controllers.borrow().iter().map(|(_, it)| it.clone()));
        let options = &self.session.params.options;
        for association in all.iter().filter(|it| it.credentials.are_outdated(options)) {
            let reason = "it connects again with its new key".into();
            self.session.mark_lost(association, reason, self.runtime.now());
            let is_back = until(|| {
                let controllers = self.controllers.borrow();
                let mut live = controllers.iter().filter(|(_, it)| !it.is_lost());
                live.any(|(_, it)| it.endpoint == association.endpoint).then_some(())
            });
            is_back.or(self.runtime.sleep(CONNECT_TIMEOUT)).await;
        }
    }

    /// Gives a path one more controller, if those that it has are out of I/O queues.
    fn add_controller(self: &Rc<Self>, path: usize) {
        let live = &self.table.borrow().paths[path].live;
        let is_full = live.iter().all(|it| it.association.free_qids.lock().unwrap().is_empty());
        if is_full && !live.is_empty() && self.growing.borrow_mut().insert(path) {
            let admin = self.clone();
            self.runtime.spawn(async move {
                admin.run_controller(path).await;
                // The I/O threads ask again and again, and the target may keep refusing.
                admin.runtime.sleep(path::MAX_RECONNECT_DELAY).await;
                admin.growing.borrow_mut().remove(&path);
            });
        }
    }

    fn follow_wanted_paths(self: &Rc<Self>) {
        let addresses = &self.wanted_paths();
        let (mut table, nqn) = (self.table.borrow_mut(), &self.session.params.nqn);
        for path in &mut table.paths {
            let is_withdrawn = !addresses.contains(&path.address);
            if is_withdrawn && !path.is_withdrawn {
                tracing::info!("{} is no longer a path to {nqn}", path.address);
            } else if !is_withdrawn && path.is_withdrawn {
                tracing::info!("{} is a path to {nqn} again", path.address);
                path.outage = None;
            }
            path.is_withdrawn = is_withdrawn;
        }
        for address in addresses {
            if table.paths.iter().all(|path| path.address != *address) {
                tracing::info!("{address} is a new path to {nqn}");
                self.runtime.spawn(self.clone().maintain(table.paths.len()));
                table.paths.push(Path::new(address.clone()));
            }
        }
        drop(table);
        self.publish();
    }

    /// Runs an application's admin command on the first trusted controller. It is sent once.
    async fn run_raw(&self, sqe: Command, mut data: Vec<u8>) -> Result<(u64, Vec<u8>), Error> {
        let deadline = self.session.params.options.deadline;
        let found = async { Ok(until(|| self.trusted_controller()).await) };
        let too_late = async {
            self.runtime.sleep(deadline.unwrap_or(Duration::MAX)).await;
            let reason = self.session.snapshot().describe_paths();
            Err(Error::Deadline { after: deadline.unwrap_or_default(), reason })
        };
        let (controller, association) = found.or(too_late).await?;
        if !raw::can_carry(&sqe, data.len(), controller.mdts_bytes()) {
            return Err(Error::Unsupported("that command cannot carry so much data".into()));
        }
        match controller.run(sqe, &mut data).await {
            Ok(result) => Ok((result, data)),
            Err(error) => {
                if !matches!(error, ControllerError::Status { .. }) {
                    self.session.mark_lost(&association, error.to_string(), self.runtime.now());
                }
                Err(error.into_error(&association.endpoint.into(), &self.session.params))
            }
        }
    }

    fn rescan(&self) {
        self.scan_round.update(|round| round + 1);
        self.runtime.poll_again();
    }

    fn path_failed(&self, path: usize, error: ControllerError, since: Timestamp) {
        let mut table = self.table.borrow_mut();
        let path = &mut table.paths[path];
        if path.live.is_empty() {
            // The public error has only the status, so the log names the command.
            if path.outage.is_none() && matches!(error, ControllerError::Status { .. }) {
                tracing::warn!("{}: {error}", path.address);
            }
            let since = path.outage.take().map_or(since, |(_, earlier)| earlier);
            path.outage = Some((error.into_error(&path.address, &self.session.params), since));
        }
        drop(table);
        self.publish();
    }

    fn publish(&self) {
        let session = &self.session;
        self.runtime.poll_again();
        if !self.is_publishing.get() || session.is_closed() {
            return;
        }
        if self.table.borrow_mut().reconcile(self.scan_round.get() + 1) {
            self.rescan();
        }
        let previous = session.snapshot();
        let mut snapshot = self.table.borrow_mut().snapshot(&previous, self.runtime.now());
        snapshot.has_gateways = self.table.borrow().paths.iter().any(|it| it.endpoint.is_some());
        snapshot.learned_paths = self.wanted_paths().split_off(self.wanted.borrow().given.len());
        for path in &snapshot.paths {
            log_change(previous.paths.iter().find(|before| before.address == path.address), path);
        }
        let has_changed = snapshot.paths != previous.paths || snapshot.infos().ne(previous.infos());
        let digests = snapshot.infos().map(|info| NamespaceDigest::of(&session.params.nqn, info));
        session.fencing.add_namespaces(digests.collect(), self.runtime.now());
        session.publish(snapshot);
        if has_changed {
            let listeners = session.change_listeners.lock().unwrap().clone();
            listeners.iter().for_each(|listener| listener());
        }
    }
}

impl<I: Io> Admin<I> {
    /// Whether every path, now and later, is known to lead to this target.
    fn has_one_target(&self, name: &vendor::Association) -> bool {
        let leads_there = |path: &Path| path.target.is_some_and(|target| target.can_fence(name));
        !self.may_gain_paths.get() && self.table.borrow().paths.iter().all(leads_there)
    }

    fn trusted_controller(&self) -> Option<LiveController<I>> {
        self.controllers.borrow().iter().find(|(_, it)| self.table.borrow().is_trusted(it)).cloned()
    }

    fn is_withdrawn(&self, path: usize) -> bool {
        self.table.borrow().paths[path].is_withdrawn
    }
}

/// Logs a path that has changed, or that does not work at the start.
fn log_change(before: Option<&PathInfo>, PathInfo { address, state, error, .. }: &PathInfo) {
    match error {
        _ if before.is_some_and(|before| (&before.state, &before.error) == (state, error)) => {}
        Some(error) => tracing::warn!("the path {address} is {state}: {error}"),
        None if before.is_some() => tracing::info!("the path {address} is {state}"),
        None => {}
    }
}
