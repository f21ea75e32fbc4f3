//! Telling the service manager how the daemon is doing. Without one, all of this does nothing.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::live::Running;

fn notify(states: &[NotifyState<'_>]) {
    sd_notify::notify(states)
        .unwrap_or_else(|error| tracing::warn!("cannot notify systemd: {error}"));
}

/// The start may take this much longer.
pub fn starting(patience: Duration) {
    notify(&[NotifyState::ExtendTimeoutUsec(patience.as_micros().try_into().unwrap_or(u32::MAX))]);
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Says that the daemon is ready. From then on it feeds the watchdog for as long as this thread and
/// every worker take turns. A stalled drive stops none of them, and a restart would not cure it.
pub async fn attend(running: Arc<Running>) -> Infallible {
    notify(&[NotifyState::Ready, NotifyState::Status(&summary(&running))]);
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        let asked = running.clone();
        if spawn_blocking(move || asked.target.is_responsive(limit / 4)).await.unwrap_or(false) {
            notify(&[NotifyState::Watchdog, NotifyState::Status(&summary(&running))]);
        } else {
            tracing::warn!("a worker has not taken a turn for {} ms", (limit / 4).as_millis());
        }
        sleep(limit / 8).await;
    }
}

fn summary(running: &Running) -> String {
    let served = running.served();
    let (all, offline) = (served.config.namespaces().count(), served.offline.len());
    format!("namespaces: {} served, {offline} offline", all - offline)
}
