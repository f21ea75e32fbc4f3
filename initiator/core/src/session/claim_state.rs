//! What the reservations must say for a claim to hold, and whether it has been lost.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::types::Uuid;
use crate::types::reservation::Report;

/// A claim as the I/O queues check it.
pub struct ClaimState {
    /// What messages call the namespace.
    name: String,
    host_id: [u8; 16],
    /// Whether a key is the one that the host must hold the reservation with.
    is_own_key: Box<dyn Fn(u64) -> bool + Send + Sync>,
    notices: AtomicU64,
    loss: OnceLock<String>,
}

impl ClaimState {
    /// The claim of `host_id`. `name` stands for the namespace in messages.
    pub fn new(
        name: String,
        host_id: [u8; 16],
        is_own_key: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) -> Self {
        let (is_own_key, notices, loss) = (Box::new(is_own_key), 0.into(), OnceLock::new());
        Self { name, host_id, is_own_key, notices, loss }
    }

    pub(crate) fn is_held(&self, report: &Report) -> bool {
        report.registrant(self.host_id).is_some_and(|it| it.holds && (self.is_own_key)(it.key))
    }

    /// Checks a fresh report. True if it is the first to show that the claim is lost.
    pub(crate) fn mark_lost_unless_held(&self, report: &Report) -> bool {
        !self.is_held(report)
            && self.mark_lost(&describe_holder(report).unwrap_or("no host holds it".into()))
    }

    /// Logs how the claim was lost. False if it was lost already.
    pub(crate) fn mark_lost(&self, how: &str) -> bool {
        let loss = format!("this host has lost its claim on {}: {how}", self.name);
        let is_new = self.loss.set(loss.clone()).is_ok();
        if is_new {
            tracing::error!("{loss}. All of its I/O fails from now on. Disconnect it");
        }
        is_new
    }

    /// What has happened, once the claim is lost.
    #[inline]
    pub(crate) fn loss(&self) -> Option<&str> {
        self.loss.get().map(String::as_str)
    }

    /// Notes that another host has changed the reservations, so every queue must check again.
    pub(crate) fn count_notice(&self) {
        self.notices.fetch_add(1, AcqRel);
    }

    pub(crate) fn notices(&self) -> u64 {
        self.notices.load(Acquire)
    }
}

/// Who holds the reservation, as in "the host ID (key 0x1) holds it as exclusive-access".
pub fn describe_holder(report: &Report) -> Option<String> {
    let (kind, holder) = (report.kind?, report.registrants.iter().find(|it| it.holds));
    Some(match holder {
        Some(holder) if !kind.is_held_by_all() => {
            let (id, key) = (Uuid::from_bytes(holder.host_id), holder.key);
            format!("the host {id} (key {key:#x}) holds it as {kind}")
        }
        _ => format!("its registrants hold it as {kind}"),
    })
}
