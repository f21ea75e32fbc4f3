//! Making sure that a lost controller can no longer write, so that its writes can be sent again.
//!
//! Any target ends a controller when its KATO runs out, so waiting is always enough. A `farblockd`
//! can be asked to end it sooner, through any other controller.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_nvme::admin::AdminOpcode;
use farblock_nvme::vendor::Fence;
use futures_lite::FutureExt;

use super::Admin;
use super::runtime::until;
use crate::fencing::Lease;

const RETRY_DELAY: Duration = Duration::from_millis(20);

pub(super) async fn fence<I: Io>(admin: Rc<Admin<I>>, lost: Arc<Lease>) {
    let runtime = &admin.runtime;
    let expiry = Cell::new(lost.expiry.unwrap_or(runtime.now() + lost.timeout));
    let expired = async {
        while runtime.now() < expiry.get() {
            runtime.sleep_until(expiry.get()).await;
        }
    };
    let fenced_by_another = until(|| lost.is_fenced().then_some(()));
    fenced_by_another.or(expired).or(send_fence(&admin, &lost, &expiry)).await;
    admin.session.fencing.barrier.mark_fenced(&lost);
    admin.session.notify();
}

/// Ends when a target has confirmed the fence. Puts `expiry` off while one says that the
/// controller's writes are still running.
async fn send_fence<I: Io>(admin: &Admin<I>, lost: &Lease, expiry: &Cell<Timestamp>) {
    for attempt in 0.. {
        let controller = until(|| {
            let (controllers, table) = (admin.controllers.borrow(), admin.table.borrow());
            let able = controllers.iter().filter(|(_, association)| {
                // A cloned machine has the same name, and knows nothing of the original's writes.
                table.is_trusted(association) && association.lease.name.can_fence(&lost.name)
            });
            let next = able.clone().nth(attempt % able.count().max(1));
            next.map(|(controller, _)| controller.clone())
        })
        .await;
        let arguments = Fence::new(lost.cntlid.0, &lost.name);
        match controller.run_without_data(AdminOpcode::FENCE, arguments).await {
            Ok(Fence::DRAINED) => return,
            // That target will keep the old writes in order, which is enough if it is the only one.
            Ok(Fence::DRAINING) if admin.has_one_target(&lost.name) => return,
            Ok(Fence::DRAINING) => expiry.set(admin.runtime.now() + lost.timeout),
            _ => {}
        }
        admin.runtime.sleep(RETRY_DELAY).await;
    }
}
