//! Writes that were reported as failed and can still land, across all connections of this process.
//!
//! A program that is told of a failure often connects again and writes the same blocks. So such a
//! write's controller holds back every session that has one of the same namespaces, old or new.
//! Other processes learn of it from the journal.

use std::collections::HashSet;
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use farblock_fabric::Timestamp;

use crate::control::FAREWELL;
use crate::identity::Identity;
use crate::lease::Lease;
use crate::session::{Order, Session, View};

/// The sessions of one process, and the controllers whose failed writes can still land.
#[derive(Default)]
pub struct OrphanRegistry {
    /// Each with all the namespaces that it has ever had.
    sessions: Vec<(Weak<Session>, HashSet<Identity>)>,
    orphans: Vec<Orphan>,
}

struct Orphan {
    lease: Arc<Lease>,
    namespaces: HashSet<Identity>,
    /// When it is harmless, even if no session is left to fence it.
    expiry: Timestamp,
}

/// Call this before `view` is published, so that no write to its namespaces starts too soon.
pub(crate) fn introduce(session: &Arc<Session>, view: &View, now: Timestamp) {
    let mut book = session.book.lock().unwrap();
    book.sessions.retain(|(session, _)| session.strong_count() > 0);
    let index = book.find(session).unwrap_or_else(|| {
        book.sessions.push((Arc::downgrade(session), HashSet::new()));
        book.sessions.len() - 1
    });
    let infos = view.namespaces.values().map(|namespace| &namespace.info);
    book.sessions[index].1.extend(infos.map(|info| Identity::of(&session.terms.nqn, info)));
    book.spread(now);
}

/// Call this before the program is told that a write on `lease` has failed.
pub(crate) fn leave(session: &Session, lease: &Arc<Lease>, now: Timestamp) {
    let mut book = session.book.lock().unwrap();
    if !session.bar_writes(lease) {
        return;
    }
    if let Some(journal) = &session.journal {
        journal.abandon(lease, now);
    }
    if let Some(index) = book.find(session) {
        let (namespaces, expiry) = (book.sessions[index].1.clone(), now + FAREWELL + lease.timeout);
        book.orphans.push(Orphan { lease: lease.clone(), namespaces, expiry });
        book.spread(now);
    }
}

impl OrphanRegistry {
    pub(crate) fn of_this_process() -> Arc<Mutex<Self>> {
        static BOOK: LazyLock<Arc<Mutex<OrphanRegistry>>> = LazyLock::new(Arc::default);
        BOOK.clone()
    }

    fn find(&self, session: &Session) -> Option<usize> {
        self.sessions.iter().position(|(known, _)| ptr::eq(known.as_ptr(), session))
    }

    /// Makes each session wait for the orphans that concern it, and see to their fences.
    fn spread(&mut self, now: Timestamp) {
        self.orphans.retain(|orphan| now < orphan.expiry && !orphan.lease.is_fenced());
        for Orphan { lease, namespaces, .. } in &self.orphans {
            let concerned = self.sessions.iter().filter(|(_, its)| !its.is_disjoint(namespaces));
            for session in concerned.filter_map(|(session, _)| session.upgrade()) {
                if session.bar_writes(lease) {
                    session.order(Order::Fence(lease.clone()));
                }
            }
        }
    }
}
