//! The Hold command: a queue may change a namespace only for as long as its host has held the
//! reservation without a break.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Weak};

use farblock_nvme::Status;
use uuid::Uuid;

use crate::catalog::Namespace;
use crate::controller::Controller;
use crate::gate::{Claim, Gate, Need, Rules};
use crate::reservations::HostId;

/// A queue's holds, or the newest among a controller's queues, by namespace ID.
#[derive(Default)]
pub(crate) struct Holds(BTreeMap<u32, Hold>);

#[derive(Clone)]
struct Hold {
    namespace: Uuid,
    /// A namespace that was removed and added again has another, and its revisions start afresh.
    gate: Weak<Gate>,
    /// The first revision of the reservations in which the host must be a holder.
    revision: u64,
}

impl Hold {
    fn is_on(&self, namespace: &Namespace) -> bool {
        ptr::eq(self.gate.as_ptr(), Arc::as_ptr(&namespace.gate))
    }

    fn is_intact(&self, namespace: &Namespace, host: &HostId, rules: &Rules) -> bool {
        self.is_on(namespace) && rules.holders.has_held_since(host, self.revision)
    }
}

impl Holds {
    /// A second Hold on a queue changes nothing, so it cannot revive one that has been lost.
    pub(crate) fn add(&mut self, namespace: &Namespace, rules: &Rules, controller: &Controller) {
        let nsid = namespace.export.id;
        if self.0.get(&nsid).is_some_and(|hold| hold.is_on(namespace)) {
            return;
        }
        // The reservations are unknown until the storage brings them.
        let revision = rules.holders.revision + u64::from(rules.storage.is_none());
        let gate = Arc::downgrade(&namespace.gate);
        let hold = Hold { namespace: namespace.export.uuid, gate, revision };
        controller.holds.lock().unwrap().0.insert(nsid, hold.clone());
        self.0.insert(nsid, hold);
    }

    /// Whether there is a hold on `namespace` that has not been lost.
    pub(crate) fn has_intact(&self, namespace: &Namespace, host: &HostId, rules: &Rules) -> bool {
        self.0.get(&namespace.export.id).is_some_and(|it| it.is_intact(namespace, host, rules))
    }

    #[inline]
    pub(crate) fn permit(
        &self,
        Claim { namespace, need, .. }: Claim<'_>,
        host: &HostId,
        rules: &Rules,
    ) -> Result<(), Status> {
        if need == Need::Write
            && let Some(hold) = self.0.get(&namespace.export.id)
            && hold.namespace == namespace.export.uuid
            && !hold.is_intact(namespace, host, rules)
        {
            return Err(Status::RESERVATION_CONFLICT.permanent());
        }
        Ok(())
    }
}
