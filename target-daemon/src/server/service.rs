//! What the servers need from the daemon.

use std::sync::Arc;

use farblock_fabric::Address;
use farblock_target_api::{Action, Change, Error, ErrorCode, Outcome, Status};
use tokio::sync::Mutex;
use tokio::task::{JoinError, spawn_blocking};

use crate::volumes::Volumes;

pub trait Service: Send + Sync + 'static {
    /// This never waits for a change or a drive.
    fn status(&self) -> Status;

    /// This may block. [`CallQueue`] orders such calls.
    fn change(&self, change: &Change) -> Result<Outcome, Error>;

    fn volumes(&self) -> Result<&Arc<Volumes>, Error>;
}

/// Makes slow calls to a service one at a time, in the order in which they came.
pub struct CallQueue<S> {
    pub service: Arc<S>,
    lock: Arc<Mutex<()>>,
    /// Changes of volumes wait only for each other, so that a slow pool holds up no failover.
    volume_lock: Arc<Mutex<()>>,
}

impl<S: Service> CallQueue<S> {
    pub fn new(service: Arc<S>) -> Arc<Self> {
        Arc::new(Self { service, lock: Arc::default(), volume_lock: Arc::default() })
    }

    /// If the future is dropped, a call that has begun is finished, and any other is not made.
    pub async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&S) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        self.run_under(&self.lock, call).await
    }

    async fn run_under<T: Send + 'static>(
        &self,
        lock: &Arc<Mutex<()>>,
        call: impl FnOnce(&S) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let guard = lock.clone().lock_owned().await;
        let service = self.service.clone();
        let task = spawn_blocking(move || {
            let answer = call(&service);
            drop((service, guard));
            answer
        });
        task.await
    }

    pub async fn change(&self, change: Change) -> Result<Outcome, Error> {
        let lock =
            if let Action::Volume(_) = change.action { &self.volume_lock } else { &self.lock };
        self.run_under(lock, move |service| service.change(&change))
            .await
            .map_err(Error::unfinished)?
    }
}

/// Reads the address by which a call names a listener or a referral.
pub fn parse_address(text: &str) -> Result<Address, Error> {
    Address::of_target(text).map_err(|error| ErrorCode::InvalidRequest.with(error))
}
