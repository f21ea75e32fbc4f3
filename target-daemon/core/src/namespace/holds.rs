//! The Hold command: a queue may change a namespace only for as long as its host has held the
//! reservation without a break.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use farblock_nvme::{Nsid, Status};
use uuid::Uuid;

use super::{AccessState, AccessType, Namespace, NamespaceState};
use crate::ids::HostId;
use crate::reservations::Reservations;

/// The holds of one queue, or the newest among a controller's queues, by NSID.
#[derive(Default)]
pub(crate) struct Holds(BTreeMap<Nsid, Hold>);

#[derive(Clone)]
struct Hold {
    namespace: Uuid,
    /// A namespace that is removed and added again gets a new state, whose revisions start afresh.
    state: Weak<NamespaceState>,
    /// The first revision of the reservations in which the host must be a holder.
    revision: u64,
}

impl Hold {
    fn is_on(&self, namespace: &Namespace) -> bool {
        ptr::eq(self.state.as_ptr(), Arc::as_ptr(&namespace.state))
    }

    fn is_intact(&self, namespace: &Namespace, host: &HostId, access: &AccessState) -> bool {
        self.is_on(namespace) && access.holders.has_held_since(host, self.revision)
    }
}

impl Holds {
    /// A second Hold on a queue changes nothing, so it cannot revive one that has been lost.
    /// `newest` is the controller's record, which gets a copy.
    pub(crate) fn add(
        &mut self,
        namespace: &Namespace,
        access: &AccessState,
        newest: &Mutex<Self>,
    ) {
        let nsid = namespace.nsid();
        if self.0.get(&nsid).is_some_and(|hold| hold.is_on(namespace)) {
            return;
        }
        // Without storage the reservations are unknown, so the next revision is the first to count.
        let revision = access.holders.revision + u64::from(access.storage.is_none());
        let state = Arc::downgrade(&namespace.state);
        let hold = Hold { namespace: namespace.export.uuid, state, revision };
        newest.lock().unwrap().0.insert(nsid, hold.clone());
        self.0.insert(nsid, hold);
    }

    /// Whether there is a hold on `namespace` that has not been lost.
    pub(crate) fn has_intact(
        &self,
        namespace: &Namespace,
        host: &HostId,
        access: &AccessState,
    ) -> bool {
        self.0.get(&namespace.nsid()).is_some_and(|it| it.is_intact(namespace, host, access))
    }

    #[inline]
    pub(crate) fn check(
        &self,
        namespace: &Namespace,
        access_type: AccessType,
        host: &HostId,
        access: &AccessState,
    ) -> Result<(), Status> {
        if access_type == AccessType::Write
            && let Some(hold) = self.0.get(&namespace.nsid())
            && hold.namespace == namespace.export.uuid
            && !hold.is_intact(namespace, host, access)
        {
            return Err(Status::RESERVATION_CONFLICT.permanent());
        }
        Ok(())
    }
}

/// Since when each holder of a reservation has held it without a break.
///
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
