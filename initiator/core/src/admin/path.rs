//! The life of one path: connect, keep alive, follow events, lose the controller, and connect
//! again.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_nvme::admin::{Event, EventMask};
use farblock_nvme::log::LogId;
use farblock_nvme::reservation::{Notification, NotificationKind};
use futures_lite::{FutureExt, future};
use zerocopy::IntoBytes;

use super::Admin;
use super::controller::Controller;
use super::error::{ControllerError, Result, optional};
use super::fence::fence;
use super::path_table::ControllerScan;
use super::runtime::until;
use super::scan::scan;
use crate::session::Association;
use crate::types::reservation::Notice;

const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(50);
pub(super) const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);

/// How long a controller must last for the reconnect delay to start short again.
const STABLE_TIME: Duration = Duration::from_secs(5);

/// The least time between two scans, whatever asks for them.
pub(crate) const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(100);

/// How often to scan while a namespace is inaccessible, in case no event says that it is back.
const INACCESSIBLE_SCAN_INTERVAL: Duration = Duration::from_secs(2);

/// More reservation notifications than a log can count. It bounds a log that never runs empty.
const MAX_NOTICES: usize = 1024;

/// A task that ends only when its controller fails.
type Failure = Result<Infallible>;

impl<I: Io + 'static> Admin<I> {
    /// Keeps a controller on the path until the session ends, except while the path is withdrawn.
    pub(super) async fn maintain(self: Rc<Self>, path: usize) {
        let mut delay = MIN_RECONNECT_DELAY;
        loop {
            until(|| (!self.is_withdrawn(path)).then_some(())).await;
            let start = self.runtime.now();
            self.run_controller(path).await;
            if self.runtime.now() > start + STABLE_TIME {
                delay = MIN_RECONNECT_DELAY;
            }
            self.runtime.sleep(delay).await;
            delay = (delay * 2).min(MAX_RECONNECT_DELAY);
        }
    }

    /// One controller, from its Connect to its loss.
    pub(super) async fn run_controller(self: &Rc<Self>, path: usize) {
        let (runtime, session) = (&self.runtime, &self.session);
        let reauthentications = self.reauthentications.get();
        let address = self.table.borrow().paths[path].address.clone();
        // This and a scan are boxed, so that their Identify data takes room only while they run.
        let connect = async {
            let controller = Controller::connect(runtime, &address, &session.params).await?;
            let association = controller.associate().or(controller.keep_alive()).await?;
            Ok((Rc::new(controller), Arc::new(association)))
        };
        let (controller, association) = match Box::pin(connect).await {
            Ok(connected) => connected,
            Err(error) => return self.path_failed(path, error, runtime.now()),
        };
        let lost_by_another_thread = async {
            Err(ControllerError::Other(until(|| association.loss.get()).await.reason.clone()))
        };
        let withdrawn = async {
            until(|| self.is_withdrawn(path).then_some(())).await;
            Err(ControllerError::Other("the path is no longer offered".into()))
        };
        let Err(error) = lost_by_another_thread
            .or(withdrawn)
            .or(controller.keep_alive())
            .or(self.keep_scanning(path, &controller, &association))
            .or(self.handle_events(&controller))
            .or(self.reauthenticate_when_asked(&controller, &association, reauthentications))
            .await;
        let since = if let ControllerError::Timeout(since) = error { since } else { runtime.now() };
        session.mark_lost(&association, error.to_string(), since);
        controller.queue.close();
        let is_another = |other: &Arc<Association>| !Arc::ptr_eq(other, &association);
        self.controllers.borrow_mut().retain(|(_, other)| is_another(other));
        self.table.borrow_mut().paths[path].live.retain(|scan| is_another(&scan.association));
        // Another thread may have given the controller up first.
        self.path_failed(path, error, association.loss.get().map_or(since, |loss| loss.since));
        runtime.spawn(fence(self.clone(), association.lease.clone()));
    }

    /// Scans the controller's namespaces at the start, and again whenever they may have changed.
    async fn keep_scanning(
        self: &Rc<Self>,
        path: usize,
        controller: &Rc<Controller<I>>,
        association: &Arc<Association>,
    ) -> Failure {
        let events = EventMask::new().with_namespace_changed(true).with_ana_changed(true);
        controller.enable_events(events).await?;
        let instance = Some(controller.id_ctrl.instance).filter(|instance| *instance != [0; 16]);
        loop {
            let round = self.scan_round.get();
            Box::pin(self.learn_paths(path, controller)).await?;
            let namespaces = Box::pin(scan(controller)).await?;
            let has_inaccessible = namespaces.values().any(|scan| scan.preference.is_none());
            let scan =
                ControllerScan { association: association.clone(), instance, namespaces, round };
            if self.table.borrow_mut().record(path, controller.id_ctrl.serial.to_string(), scan) {
                self.controllers.borrow_mut().push((controller.clone(), association.clone()));
                self.growing.borrow_mut().remove(&path);
            }
            self.publish();
            self.runtime.sleep(MIN_SCAN_INTERVAL).await;
            let asked = until(|| (self.scan_round.get() != round).then_some(()));
            let limit = if has_inaccessible { INACCESSIBLE_SCAN_INTERVAL } else { Duration::MAX };
            asked.or(self.runtime.sleep(limit)).await;
        }
    }

    /// The I/O queues follow the admin queue, which is where Linux's target takes up a new key.
    async fn reauthenticate_when_asked(
        &self,
        controller: &Controller<I>,
        association: &Association,
        mut seen: u64,
    ) -> Failure {
        loop {
            seen =
                until(|| Some(self.reauthentications.get()).filter(|&asked| asked != seen)).await;
            controller.queue.reauthenticate().await?;
            association.reauthentications.fetch_add(1, Release);
            self.session.notify();
        }
    }

    /// Keeps one Asynchronous Event Request with the controller.
    async fn handle_events(&self, controller: &Controller<I>) -> Failure {
        while let Some(event) = controller.next_event().await?.map(Event::from_value) {
            // Reading the log unmasks the event. A scan reads the ANA log itself.
            if event == Event::NAMESPACE_CHANGED {
                let list = &mut vec![0; 4096];
                optional(controller.read_log(LogId::CHANGED_NAMESPACES, 0, 0, list).await)?;
            }
            if event == Event::RESERVATION {
                optional(self.deliver_notices(controller).await)?;
            } else {
                self.rescan();
            }
            self.runtime.sleep(MIN_SCAN_INTERVAL).await;
        }
        future::pending().await
    }

    /// Empties the Reservation Notification log into the application's listeners.
    async fn deliver_notices(&self, controller: &Controller<I>) -> Result<()> {
        for _ in 0..MAX_NOTICES {
            let mut record = Notification::default();
            controller.read_log(LogId::RESERVATIONS, 0, 0, record.as_mut_bytes()).await?;
            let notice = match record.kind {
                NotificationKind(0) => break,
                NotificationKind::REGISTRATION_PREEMPTED => Notice::Preempted,
                NotificationKind::RESERVATION_RELEASED => Notice::Released,
                NotificationKind::RESERVATION_PREEMPTED => Notice::Cleared,
                _ => continue,
            };
            let listeners = self.session.notice_listeners.lock().unwrap().clone();
            listeners.iter().for_each(|listener| listener(record.nsid.into(), notice));
        }
        Ok(())
    }
}
