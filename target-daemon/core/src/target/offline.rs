//! Namespaces whose drive is missing. Hosts wait for them, or are failed, until
//! [`Target::activate`] brings the storage.

use std::slice;

use farblock_nvme::Nqn;

use super::Target;
use crate::error::ChangeError;
use crate::export::{Absence, Storage};

impl Target {
    /// Why a namespace has no storage. `None` if it has, or if there is no such namespace.
    pub fn absence(&self, subsystem: &Nqn, nsid: u32) -> Option<Absence> {
        let access = self.namespace(subsystem, nsid).ok()?.state.access();
        access.storage.is_none().then_some(access.absence)
    }

    /// Makes a namespace [`Absence::Offline`], and returns the storage that it had, unflushed. That
    /// storage has the current reservations, and can be given to [`Target::activate`] again.
    ///
    /// No operation starts after this has returned. It waits for the running ones until the drive
    /// timeout, and fails only if there is no such namespace.
    pub fn take_offline(&self, subsystem: &Nqn, nsid: u32) -> Result<Option<Storage>, ChangeError> {
        let (_changing, namespace) = (self.changing.lock(), self.namespace(subsystem, nsid)?);
        let taken = {
            let mut access = namespace.state.access.lock().unwrap();
            access.absence = Absence::Offline;
            access.storage.take()
        };
        self.enforce(slice::from_ref(&namespace));
        Ok(taken.map(|shared| {
            let mut storage = Storage::clone(&shared);
            if let Some(store) = &mut storage.reservations {
                store.set_loaded(&namespace.state.access().reservations);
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
        namespace.state.access.lock().unwrap().absence = Absence::Failed;
        self.enforce(slice::from_ref(&namespace));
        Ok(())
    }
}
