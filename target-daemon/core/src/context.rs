//! What a worker lends to whichever queue it is serving.

use std::sync::Arc;
use std::task::Waker;

use farblock_fabric::Timestamp;
use farblock_fabric::io::{ConnId, Io};

use crate::admission::Admission;
use crate::aside::Room;
use crate::catalog::{Catalog, Contents};
use crate::gate::View;
use crate::pacing::Pacer;

/// A request among all those of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    pub owner: ConnId,
    pub tag: u16,
}

impl RequestId {
    pub(crate) fn token(self) -> u64 {
        u64::from(self.owner) << 16 | u64::from(self.tag)
    }

    pub(crate) fn from_token(token: u64) -> Self {
        Self { owner: (token >> 16) as ConnId, tag: token as u16 }
    }
}

pub(crate) struct Context<I> {
    pub io: I,
    pub worker: usize,
    pub catalog: Arc<Catalog>,
    /// What this worker goes by.
    pub contents: Arc<Contents>,
    /// By the index of each namespace.
    pub views: Vec<View>,
    /// This worker's own.
    pub waker: Waker,
    /// When this turn began.
    pub now: Timestamp,
    pub admission: Admission,
    pub pacer: Pacer,
    /// The requests that the gate is holding.
    pub gated: Vec<RequestId>,
}

impl<I: Io> Context<I> {
    pub(crate) fn new(io: I, worker: usize, catalog: Arc<Catalog>, room: Room) -> Self {
        let (now, waker, admission) = (io.now(), io.waker(), Admission::new(room));
        let (contents, views, gated) = Default::default();
        let pacer = Pacer::new(worker);
        let mut cx =
            Self { io, worker, catalog, contents, views, waker, now, admission, pacer, gated };
        cx.catch_up();
        cx
    }

    /// Takes up the newest contents.
    pub(crate) fn catch_up(&mut self) {
        if self.contents.version == self.catalog.version() {
            return;
        }
        self.contents = self.catalog.contents();
        let mut namespaces = vec![None; self.contents.slots.len()];
        self.contents.namespaces().for_each(|it| namespaces[it.index] = Some(it));
        self.views.resize_with(namespaces.len(), View::default);
        self.views.iter_mut().zip(namespaces).for_each(|(view, it)| view.follow(&mut self.io, it));
        self.admission.forget_idle_shares();
    }

    /// Takes up the newest rules of the namespaces with these indices.
    pub(crate) fn refresh(&mut self, namespaces: &[usize]) {
        let mut has_moved = false;
        for &index in namespaces {
            let (drive, view) = (self.views[index].rules.drive, &mut self.views[index]);
            view.refresh(&mut self.io);
            has_moved |= view.rules.drive != drive;
        }
        if has_moved {
            self.admission.forget_idle_shares();
        }
    }

    /// Takes requests off the waiting lists.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&RequestId) -> bool) {
        self.admission.forget(&is_gone);
        self.gated.retain(|id| !is_gone(id));
    }
}
