//! Holding back the writes to some namespaces, so that their storage can be copied at one instant.

use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use farblock_nvme::Nqn;

use super::changes::{STILL_RUNNING, park_until, unparker};
use super::{ChangeError, Target};
use crate::mailbox::Cause;
use crate::namespace::range_lock::RangeLock;

impl Target {
    /// Runs `work` while no write to these namespaces is running. New writes wait at the gate, and
    /// reads go on.
    ///
    /// The pause ends before a waiting write would time out. If `work` has not finished by then,
    /// this waits for it and fails.
    pub fn with_writes_paused<T: Send>(
        &self,
        namespaces: &[(Nqn, u32)],
        work: impl FnOnce() -> T + Send,
    ) -> Result<T, ChangeError> {
        let find = |(subsystem, nsid): &(Nqn, u32)| self.namespace(subsystem, *nsid);
        let namespaces = namespaces.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let limit = self.shared.timeouts.drive * 4 / 5;
        let (deadline, waker) = (Instant::now() + limit, unparker());
        let locks = namespaces.iter().map(|it| it.state.write_lock.enqueue(RangeLock::EVERYTHING));
        let locks = Vec::from_iter(locks);
        // A write that passed the gate before the locks were entered is not in them.
        let (indices, all) = (namespaces.iter().map(|it| it.index), RangeLock::EVERYTHING);
        let draining =
            self.shared.mailboxes.drain(indices.collect(), Cause::Bytes(all), waker.clone());
        if !park_until(deadline, || {
            draining.is_over() && locks.iter().all(|it| it.is_granted(&waker))
        }) {
            return Err(ChangeError::new(STILL_RUNNING));
        }
        thread::scope(|scope| {
            let (done, outcome) = mpsc::channel();
            let worker = thread::Builder::new().name("paused".into());
            worker.spawn_scoped(scope, move || _ = done.send(work())).map_err(ChangeError::new)?;
            let outcome = outcome.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            drop(locks);
            outcome.map_err(|_| {
                ChangeError(format!(
                    "hosts can be paused for only {limit:?}, and that was not enough"
                ))
            })
        })
    }
}
