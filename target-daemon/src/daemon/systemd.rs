//! Telling the service manager how the daemon is doing. Without one, all of this does nothing.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::reconcile::Reconciler;

fn notify(states: &[NotifyState<'_>]) {
    sd_notify::notify(states)
        .unwrap_or_else(|error| tracing::warn!("cannot notify systemd: {error}"));
}

/// Tells systemd that the start may take `timeout` longer.
pub fn starting(timeout: Duration) {
    notify(&[NotifyState::ExtendTimeoutUsec(timeout.as_micros().try_into().unwrap_or(u32::MAX))]);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Reports readiness, and then feeds the watchdog for as long as this thread and every worker
/// respond. A stalled drive blocks none of them, and a restart would not cure it.
pub async fn feed_watchdog(reconciler: Arc<Reconciler>) -> Infallible {
    notify(&[NotifyState::Ready, NotifyState::Status(&summary(&reconciler))]);
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        let asked = reconciler.clone();
        if spawn_blocking(move || asked.target.is_responsive(limit / 4)).await.unwrap_or(false) {
            notify(&[NotifyState::Watchdog, NotifyState::Status(&summary(&reconciler))]);
        } else {
            tracing::warn!("a worker has not taken a turn for {} ms", (limit / 4).as_millis());
        }
        sleep(limit / 8).await;
    }
}

fn summary(reconciler: &Reconciler) -> String {
    let served = reconciler.served();
    let (all, offline) = (served.config.namespaces().count(), served.offline.len());
    format!("namespaces: {} served, {offline} offline", all - offline)
}
