//! Since when each holder of a reservation has held it without a break.

use std::collections::BTreeMap;

use super::Reservations;
use crate::host::HostId;

/// Time is counted in revisions: one for each state of the reservations that this target has had.
#[derive(Clone, Debug, Default)]
pub(crate) struct Holders {
    pub revision: u64,
    since: BTreeMap<HostId, u64>,
}

impl Holders {
    /// The next revision, in which the reservations are `new`.
    pub(crate) fn after(&self, new: &Reservations) -> Self {
        let revision = self.revision + 1;
        let holders = new.keys.keys().filter(|host| new.is_holder(host));
        let since = holders.map(|host| (*host, self.since.get(host).copied().unwrap_or(revision)));
        Self { revision, since: since.collect() }
    }

    /// Whether `host` has been a holder in `revision` and in every later one.
    #[inline]
    pub(crate) fn has_held_since(&self, host: &HostId, revision: u64) -> bool {
        self.since.get(host).is_some_and(|&since| since <= revision)
    }
}
