//! Namespaces whose drive is missing. Hosts wait for them, or are failed, until
//! [`Target::activate`] brings the storage.

use std::slice;

use farblock_nvme::Nqn;

use crate::changes::ChangeError;
use crate::export::{Absence, Storage};
use crate::target::Target;

impl Target {
    /// Why a namespace has no storage. `None` if it has, or if there is no such namespace.
    pub fn absence(&self, subsystem: &Nqn, nsid: u32) -> Option<Absence> {
        let rules = self.namespace(subsystem, nsid).ok()?.gate.rules();
        rules.storage.is_none().then_some(rules.absence)
    }

    /// Makes a namespace [`Absence::Offline`], and gives the storage that it had, unflushed. That
    /// can be given to [`Target::activate`] again, and has the reservations as they are now.
    ///
    /// No operation starts after this has returned. It waits up to 25 s for those that are running,
    /// and fails only if there is no such namespace.
    pub fn take_offline(&self, subsystem: &Nqn, nsid: u32) -> Result<Option<Storage>, ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        let taken = {
            let mut rules = namespace.gate.rules.lock().unwrap();
            rules.absence = Absence::Offline;
            rules.storage.take()
        };
        self.enforce(slice::from_ref(&namespace));
        Ok(taken.map(|shared| {
            let mut storage = Storage::clone(&shared);
            if let Some(store) = &mut storage.reservations {
                store.set_loaded(&namespace.gate.rules().reservations);
            }
            storage
        }))
    }

    /// Makes an offline namespace [`Absence::Failed`].
    pub fn fail_offline(&self, subsystem: &Nqn, nsid: u32) -> Result<(), ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        if !matches!(self.absence(subsystem, nsid), Some(Absence::Offline | Absence::Failed)) {
            return Err(ChangeError(format!("namespace {nsid} of {subsystem} is not offline")));
        }
        namespace.gate.rules.lock().unwrap().absence = Absence::Failed;
        self.enforce(slice::from_ref(&namespace));
        Ok(())
    }
}
