//! Making sure that a lost controller can no longer write, so that its writes can be sent again.
//!
//! Any target ends a controller when its keep-alive runs out, so waiting is always enough. A
//! Farblock target can be asked to end it sooner, through any other controller.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::admin::AdminOpcode;
use farblock_nvme::vendor::Fence;
use futures_lite::FutureExt;

use super::Control;
use super::hub::until;
use crate::lease::Lease;

const RETRY: Duration = Duration::from_millis(20);

pub(super) async fn fence<I: Io>(control: Rc<Control<I>>, lost: Arc<Lease>) {
    let hub = &control.hub;
    let expiry = Cell::new(lost.expiry.unwrap_or(hub.now() + lost.timeout));
    let expired = async {
        while hub.now() < expiry.get() {
            hub.sleep_until(expiry.get()).await;
        }
    };
    let fenced_by_another = until(|| lost.is_fenced().then_some(()));
    fenced_by_another.or(expired).or(ask(&control, &lost, &expiry)).await;
    control.session.fenced(&lost);
}

/// Ends when a target has confirmed it. Puts `expiry` off while one says that writes are running.
async fn ask<I: Io>(control: &Control<I>, lease: &Lease, expiry: &Cell<Timestamp>) {
    for attempt in 0.. {
        let controller = until(|| {
            let controllers = control.controllers.borrow();
            let able = controllers.iter().filter(|(_, it)| {
                // A cloned machine has the same name, and knows nothing of the original's writes.
                control.is_trusted(it) && it.lease.name.can_fence(&lease.name)
            });
            able.clone()
                .nth(attempt % able.count().max(1))
                .map(|(controller, _)| controller.clone())
        })
        .await;
        match controller.ask(AdminOpcode::FENCE, Fence::new(lease.cntlid.0, &lease.name)).await {
            Ok(Fence::DRAINED) => return,
            // That target will keep the old writes in order, which is enough if it is the only one.
            Ok(Fence::DRAINING) if control.has_one_target(&lease.name) => return,
            Ok(Fence::DRAINING) => expiry.set(control.hub.now() + lease.timeout),
            _ => {}
        }
        control.hub.sleep(RETRY).await;
    }
}
