//! What decides who may use a namespace: its storage and its reservations.

use std::sync::Arc;

use crate::export::{Absence, Storage};
use crate::reservations::Reservations;
use crate::reservations::holders::Holders;

/// A namespace's storage and reservations. Each worker has a copy, which a drain renews.
#[derive(Clone, Default)]
pub(crate) struct AccessState {
    pub storage: Option<Arc<Storage>>,
    /// Why there is no storage, if there is none.
    pub absence: Absence,
    /// No other target has had the storage since this one started, so activating it counts as a
    /// restart.
    is_first_owner: bool,
    pub reservations: Arc<Reservations>,
    pub holders: Arc<Holders>,
}

impl AccessState {
    /// The state of a namespace that has just been added.
    pub(crate) fn at_start(storage: Option<Storage>, absence: Absence) -> Self {
        let is_first_owner = storage.is_some() || absence != Absence::Standby;
        let mut access = Self { absence, is_first_owner, ..Self::default() };
        storage.into_iter().for_each(|storage| access.activate(storage));
        access
    }

    /// Takes `storage`, with the reservations that were in it when it was opened. Reservations
    /// without PTPL end at a restart, but survive a move from another target.
    pub(crate) fn activate(&mut self, storage: Storage) {
        let loaded = storage.reservations.as_ref().map(|store| store.loaded());
        let is_restart = self.is_first_owner;
        self.set_reservations(loaded.filter(|it| it.persistent || !is_restart).unwrap_or_default());
        self.stand_by();
        self.storage = Some(storage.into());
    }

    /// From now on, being without storage means that another target has it.
    pub(crate) fn stand_by(&mut self) {
        (self.absence, self.is_first_owner) = (Absence::Standby, false);
    }

    pub(crate) fn set_reservations(&mut self, reservations: Reservations) {
        self.holders = self.holders.after(&reservations).into();
        self.reservations = reservations.into();
    }

    /// Whether reservations can last as long as the blocks do.
    pub(crate) fn can_persist(&self) -> bool {
        self.storage.as_ref().is_none_or(|storage| {
            storage.reservations.is_some() || !storage.backend.abilities().is_persistent
        })
    }
}

/// What a command needs of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AccessType {
    Read,
    Write,
    /// Only that the namespace is accessible on this path. Reservations do not apply.
    Path,
    /// Only that this target has the storage.
    Storage,
}
