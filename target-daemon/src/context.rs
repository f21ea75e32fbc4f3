//! What a worker lends to whichever queue it is serving.

use std::sync::Arc;
use std::task::Waker;

use farblock_fabric::Moment;
use farblock_fabric::io::{Io, Owner};

use crate::admission::Admission;
use crate::catalog::Catalog;
use crate::gate::View;

/// A request among all those of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestId {
    pub owner: Owner,
    pub tag: u16,
}

impl RequestId {
    pub(crate) fn token(self) -> u64 {
        u64::from(self.owner) << 16 | u64::from(self.tag)
    }

    pub(crate) fn from_token(token: u64) -> Self {
        Self { owner: (token >> 16) as Owner, tag: token as u16 }
    }
}

pub(crate) struct Context<I> {
    pub io: I,
    pub worker: usize,
    pub catalog: Arc<Catalog>,
    /// By the index of each namespace.
    pub views: Vec<View>,
    /// This worker's own.
    pub waker: Waker,
    /// When this turn began.
    pub now: Moment,
    pub admission: Admission,
    /// The requests that the gate is holding.
    pub gated: Vec<RequestId>,
}

impl<I: Io> Context<I> {
    pub(crate) fn new(mut io: I, worker: usize, catalog: Arc<Catalog>) -> Self {
        let views = Vec::from_iter(catalog.namespaces.iter().map(|namespace| {
            let mut view = View::default();
            view.refresh(&mut io, namespace);
            view
        }));
        let (now, waker, admission) = (io.now(), io.waker(), Admission::new());
        Self { io, worker, catalog, views, waker, now, admission, gated: Vec::new() }
    }

    /// Takes requests off the waiting lists.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&RequestId) -> bool) {
        self.admission.forget(&is_gone);
        self.gated.retain(|id| !is_gone(id));
    }
}
