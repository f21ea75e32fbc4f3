//! The life of one path: connect, keep alive, follow events, lose, and connect again.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_nvme::Command;
use farblock_nvme::admin::{AdminOpcode, Event, EventMask, FeatureId, Features};
use farblock_nvme::log::LogId;
use farblock_nvme::reservation::{Notification, NotificationKind};
use futures_lite::{FutureExt, future};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::controller::{Controller, Trouble, optional};
use super::hub::until;
use super::scan::scan;
use super::{Control, fence};
use crate::reservation::Notice;
use crate::session::Association;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// How long a controller must last for the pauses to start short again.
const SETTLED: Duration = Duration::from_secs(5);

/// The least time between two scans, whatever asks for them.
pub(super) const SCAN_PAUSE: Duration = Duration::from_millis(100);

/// How often to look again while a namespace is inaccessible, in case no event says otherwise.
const RESCAN: Duration = Duration::from_secs(2);

/// More reservation notifications than a log can count. It bounds one that never runs dry.
const MOST_NOTICES: usize = 1024;

pub(super) const NO_ARGUMENTS: [U32; 6] = [U32::ZERO; 6];

/// Keeps a controller on the path for as long as the session lasts and the path is not withdrawn.
pub(super) async fn maintain<I: Io + 'static>(control: Rc<Control<I>>, path: usize) {
    let mut pause = FIRST_PAUSE;
    loop {
        until(|| (!control.is_withdrawn(path)).then_some(())).await;
        let start = control.hub.now();
        attend(&control, path).await;
        if control.hub.now() > start + SETTLED {
            pause = FIRST_PAUSE;
        }
        control.hub.sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// One controller, from its Connect to its loss.
pub(super) async fn attend<I: Io + 'static>(control: &Rc<Control<I>>, path: usize) {
    let (hub, session) = (&control.hub, &control.session);
    let renewals = control.renewals.get();
    let address = control.atlas.borrow().paths[path].address.clone();
    let opened = async {
        let controller = Controller::connect(hub, &address, &session.terms).await?;
        let association = controller.associate(&session.terms).or(keep_alive(&controller)).await?;
        Ok((Rc::new(controller), Arc::new(association)))
    };
    let (controller, association) = match opened.await {
        Ok(opened) => opened,
        Err(trouble) => return control.path_failed(path, trouble, hub.now()),
    };
    let given_up = async { Err(Trouble::Other(until(|| association.loss.get()).await.0.clone())) };
    let withdrawn = async {
        until(|| control.is_withdrawn(path).then_some(())).await;
        Err(Trouble::Other("the path is no longer offered".into()))
    };
    let Err(trouble) = given_up
        .or(withdrawn)
        .or(keep_alive(&controller))
        .or(follow(control, path, &controller, &association))
        .or(await_events(control, &controller))
        .or(renew(control, &controller, &association, renewals))
        .await;
    session.lose(&association, trouble.to_string(), trouble.since(hub.now()));
    controller.queue.close();
    control.controller_lost(path, &association, trouble);
    hub.spawn(fence::fence(control.clone(), association.lease.clone()));
}

/// Ends only when the controller has stopped answering.
pub(super) async fn keep_alive<I: Io, T>(controller: &Controller<I>) -> Result<T, Trouble> {
    let (hub, timeout) = (&controller.queue.hub, controller.terms.options.keep_alive);
    let beat = async {
        loop {
            hub.sleep(timeout / 3).await;
            hub.within(timeout, controller.ask(AdminOpcode::KEEP_ALIVE, NO_ARGUMENTS)).await?;
        }
    };
    beat.or(async { Err(controller.queue.broken().await.into()) }).await
}

/// Scans the controller's namespaces at the start, and again whenever they may have changed.
async fn follow<I: Io + 'static>(
    control: &Control<I>,
    path: usize,
    controller: &Rc<Controller<I>>,
    association: &Arc<Association>,
) -> Result<Infallible, Trouble> {
    let notices = EventMask::new().with_namespace_changed(true).with_ana_changed(true);
    let mask =
        Features::new(FeatureId::EVENT_MASK, notices.value() & controller.identity.events.value());
    optional(controller.ask(AdminOpcode::SET_FEATURES, mask).await)?;
    loop {
        let seen = control.rescans.get();
        let sightings = scan(controller).await?;
        let unsettled = sightings.values().any(|sighting| sighting.preference.is_none());
        control.controller_scanned(path, controller, association, sightings, seen);
        control.hub.sleep(SCAN_PAUSE).await;
        let asked = until(|| (control.rescans.get() != seen).then_some(()));
        asked
            .or(async {
                if unsettled { control.hub.sleep(RESCAN).await } else { future::pending().await }
            })
            .await;
    }
}

/// Authenticates again whenever the application asks. The I/O queues follow the admin queue, since
/// that is where Linux's target takes up a new key.
async fn renew<I: Io>(
    control: &Control<I>,
    controller: &Controller<I>,
    association: &Association,
    mut seen: u64,
) -> Result<Infallible, Trouble> {
    loop {
        seen = until(|| Some(control.renewals.get()).filter(|&now| now != seen)).await;
        controller.renew().await?;
        association.renewals.fetch_add(1, Release);
        control.session.stir();
    }
}

/// Keeps one event request with the controller.
async fn await_events<I: Io + 'static>(
    control: &Control<I>,
    controller: &Controller<I>,
) -> Result<Infallible, Trouble> {
    let request = Command::new(AdminOpcode::EVENT_REQUEST.0, 0, NO_ARGUMENTS);
    loop {
        let answer = controller.exchange(request, &mut []).await?;
        if !answer.status().is_success() {
            return future::pending().await;
        }
        // Reading the log unmasks the event. A scan reads the ANA log itself.
        let event = Event::from_value(answer.result.get() as u32);
        if event == Event::NAMESPACE_CHANGED {
            optional(controller.read_log(LogId::CHANGED_NAMESPACES, 0, 0, &mut [0; 4096]).await)?;
        }
        if event == Event::RESERVATION {
            optional(pass_notices_on(control, controller).await)?;
        } else {
            control.rescan();
        }
        control.hub.sleep(SCAN_PAUSE).await;
    }
}

/// Empties the log of reservation notifications into the application's listeners.
async fn pass_notices_on<I: Io>(
    control: &Control<I>,
    controller: &Controller<I>,
) -> Result<(), Trouble> {
    for _ in 0..MOST_NOTICES {
        let mut record = Notification::default();
        controller.read_log(LogId::RESERVATIONS, 0, 0, record.as_mut_bytes()).await?;
        let notice = match record.kind {
            NotificationKind(0) => break,
            NotificationKind::REGISTRATION_PREEMPTED => Notice::Preempted,
            NotificationKind::RESERVATION_RELEASED => Notice::Released,
            NotificationKind::RESERVATION_PREEMPTED => Notice::Cleared,
            _ => continue,
        };
        let listeners = control.session.listeners.lock().unwrap().clone();
        listeners.iter().for_each(|listener| listener(record.nsid.get(), notice));
    }
    Ok(())
}
