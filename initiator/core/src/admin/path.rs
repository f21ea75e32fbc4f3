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
use super::error::{ControllerError, optional};
use super::fence::fence;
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
type Failure = Result<Infallible, ControllerError>;

/// Keeps a controller on the path for as long as the session lasts and the path is not withdrawn.
pub(super) async fn maintain<I: Io + 'static>(admin: Rc<Admin<I>>, path: usize) {
    let mut delay = MIN_RECONNECT_DELAY;
    loop {
        until(|| (!admin.is_withdrawn(path)).then_some(())).await;
        let start = admin.runtime.now();
        run_controller(&admin, path).await;
        if admin.runtime.now() > start + STABLE_TIME {
            delay = MIN_RECONNECT_DELAY;
        }
        admin.runtime.sleep(delay).await;
        delay = (delay * 2).min(MAX_RECONNECT_DELAY);
    }
}

/// One controller, from its Connect to its loss.
pub(super) async fn run_controller<I: Io + 'static>(admin: &Rc<Admin<I>>, path: usize) {
    let (runtime, session) = (&admin.runtime, &admin.session);
    let reauthentications = admin.reauthentications.get();
    let address = admin.table.borrow().paths[path].address.clone();
    let connect = async {
        let controller = Controller::connect(runtime, &address, &session.params).await?;
        let association = controller.associate().or(controller.keep_alive()).await?;
        Ok((Rc::new(controller), Arc::new(association)))
    };
    let (controller, association) = match connect.await {
        Ok(connected) => connected,
        Err(error) => return admin.path_failed(path, error, runtime.now()),
    };
    let lost_by_another_thread = async {
        Err(ControllerError::Other(until(|| association.loss.get()).await.reason.clone()))
    };
    let withdrawn = async {
        until(|| admin.is_withdrawn(path).then_some(())).await;
        Err(ControllerError::Other("the path is no longer offered".into()))
    };
    let Err(error) = lost_by_another_thread
        .or(withdrawn)
        .or(controller.keep_alive())
        .or(keep_scanning(admin, path, &controller, &association))
        .or(handle_events(admin, &controller))
        .or(reauthenticate_when_asked(admin, &controller, &association, reauthentications))
        .await;
    session.mark_lost(&association, error.to_string(), error.since(runtime.now()));
    controller.queue.close();
    admin.controller_lost(path, &association, error);
    runtime.spawn(fence(admin.clone(), association.lease.clone()));
}

/// Scans the controller's namespaces at the start, and again whenever they may have changed.
async fn keep_scanning<I: Io + 'static>(
    admin: &Admin<I>,
    path: usize,
    controller: &Rc<Controller<I>>,
    association: &Arc<Association>,
) -> Failure {
    let events = EventMask::new().with_namespace_changed(true).with_ana_changed(true);
    controller.enable_events(events).await?;
    loop {
        let round = admin.scan_round.get();
        let namespaces = scan(controller).await?;
        let has_inaccessible = namespaces.values().any(|scan| scan.preference.is_none());
        admin.controller_scanned(path, controller, association, namespaces, round);
        admin.runtime.sleep(MIN_SCAN_INTERVAL).await;
        let asked = until(|| (admin.scan_round.get() != round).then_some(()));
        if has_inaccessible {
            asked.or(admin.runtime.sleep(INACCESSIBLE_SCAN_INTERVAL)).await;
        } else {
            asked.await;
        }
    }
}

/// The I/O queues follow the admin queue, since that is where Linux's target takes up a new key.
async fn reauthenticate_when_asked<I: Io>(
    admin: &Admin<I>,
    controller: &Controller<I>,
    association: &Association,
    mut seen: u64,
) -> Failure {
    loop {
        seen = until(|| Some(admin.reauthentications.get()).filter(|&asked| asked != seen)).await;
        controller.queue.reauthenticate().await?;
        association.reauthentications.fetch_add(1, Release);
        admin.session.notify();
    }
}

/// Keeps one Asynchronous Event Request with the controller.
async fn handle_events<I: Io + 'static>(admin: &Admin<I>, controller: &Controller<I>) -> Failure {
    while let Some(event) = controller.next_event().await?.map(Event::from_value) {
        // Reading the log unmasks the event. A scan reads the ANA log itself.
        if event == Event::NAMESPACE_CHANGED {
            optional(controller.read_log(LogId::CHANGED_NAMESPACES, 0, 0, &mut [0; 4096]).await)?;
        }
        if event == Event::RESERVATION {
            optional(deliver_notices(admin, controller).await)?;
        } else {
            admin.rescan();
        }
        admin.runtime.sleep(MIN_SCAN_INTERVAL).await;
    }
    future::pending().await
}

/// Empties the Reservation Notification log into the application's listeners.
async fn deliver_notices<I: Io>(
    admin: &Admin<I>,
    controller: &Controller<I>,
) -> Result<(), ControllerError> {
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
        let listeners = admin.session.notice_listeners.lock().unwrap().clone();
        listeners.iter().for_each(|listener| listener(record.nsid.into(), notice));
    }
    Ok(())
}
