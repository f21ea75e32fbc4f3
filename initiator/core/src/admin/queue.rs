//! An admin queue, whose commands are futures. It authenticates whenever the target asks.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;

use async_lock::Mutex;
use farblock_fabric::host::{Connection, QueueSpec};
use farblock_fabric::io::{ConnId, Io};
use farblock_fabric::{ConnectionError, Endpoint, Purpose, Timestamp};
use farblock_nvme::tls::Psk;
use farblock_nvme::{Command, Completion, Direction, Qid, Status};

use super::error::{ControllerError, Result};
use super::runtime::{AdminRuntime, Connections, QueueState, until};
use crate::auth::{Credentials, Handshake};
use crate::types::{COMMAND_TIMEOUT, ConnectParams};

/// Up to this size, a command's data uses the capsule part of the pool.
pub(crate) const MAX_SMALL_DATA_BYTES: usize = 16 << 10;

/// How often one command may make its queue authenticate.
const MAX_AUTHENTICATIONS: usize = 3;

/// One connection for admin commands. Dropping it closes it.
pub(crate) struct AdminQueue<I: Io> {
    pub runtime: Rc<AdminRuntime<I>>,
    pub params: ConnectParams,
    pub credentials: Credentials,
    slot: usize,
    next_token: Cell<u64>,
    authentications: Cell<u64>,
    /// Held during a handshake, since a queue can have only one.
    handshake_lock: Mutex<()>,
}

impl<I: Io> AdminQueue<I> {
    pub(super) fn open(
        runtime: &Rc<AdminRuntime<I>>,
        endpoint: Endpoint,
        spec: QueueSpec,
        params: &ConnectParams,
        credentials: Credentials,
    ) -> Result<Self> {
        let Connections { io, queues, .. } = &mut *runtime.connections.borrow_mut();
        let psk = credentials.psk.as_ref();
        let connection =
            Connection::connect(io, endpoint, spec, psk, queues.vacant_key() as ConnId)?;
        Ok(Self {
            runtime: runtime.clone(),
            params: params.clone(),
            credentials,
            slot: queues.insert(QueueState::new(connection)),
            next_token: Cell::new(0),
            authentications: Cell::new(0),
            handshake_lock: Mutex::new(()),
        })
    }

    /// The address of this end, once the queue is connected.
    pub(super) fn source(&self) -> Option<IpAddr> {
        self.with_state(|io, queue| queue.connection.source(io)).map(|it| it.ip().to_canonical())
    }

    /// Sends a command and waits for its CQE, for as long as that takes. `data` is sent or filled,
    /// as the opcode says. If the target wants authentication first, the command is sent again.
    pub async fn execute(&self, sqe: Command, data: &mut [u8]) -> Result<Completion> {
        for _ in 0..MAX_AUTHENTICATIONS {
            let authentications = self.authentications.get();
            let cqe = self.execute_once(sqe, data).await?;
            if cqe.status().kind() != Status::AUTHENTICATION_REQUIRED {
                return Ok(cqe);
            }
            self.authenticate(Some(authentications)).await?;
        }
        self.execute_once(sqe, data).await
    }

    pub(super) async fn execute_once(&self, sqe: Command, data: &mut [u8]) -> Result<Completion> {
        let token = self.new_token();
        let is_small = data.len() <= MAX_SMALL_DATA_BYTES;
        let purpose = if is_small { Purpose::Capsule } else { Purpose::Transfer };
        self.wait_for(|io, queue| {
            queue.connection.has_room().then_some(())?;
            let mut buffer = None;
            if !data.is_empty() {
                buffer = io.allocate(purpose, data.len());
                self.runtime.is_out_of_memory.set(buffer.is_none());
                buffer.as_mut()?.copy_from_slice(data);
            }
            queue.connection.submit(io, token, sqe, buffer, Timestamp::NEVER);
            Some(())
        })
        .await?;
        let (cqe, buffer) = self.wait_for(|_, queue| queue.completions.remove(&token)).await?;
        if let Some(buffer) = buffer.filter(|_| sqe.direction() == Direction::ToHost) {
            data.copy_from_slice(&buffer);
            // Another task may be waiting for this memory.
            self.runtime.poll_again();
        }
        Ok(cqe)
    }

    /// Authenticates again with the current key, if the target has ever asked for it.
    pub(super) async fn reauthenticate(&self) -> Result<()> {
        if self.authentications.get() == 0 {
            return Ok(());
        }
        self.credentials.dhchap.reset();
        self.authenticate(None).await
    }

    /// Authenticates a new queue, and gives the key for TLS that this generates.
    pub(super) async fn concatenate(&self) -> Result<Psk> {
        let psk = self.runtime.timeout(COMMAND_TIMEOUT, self.handshake(true)).await?;
        Ok(psk.expect("it has concatenated"))
    }

    /// Authenticates, unless another task has done so since the count was `seen`. A failure closes
    /// the queue, so that nothing more goes to a target that may not be who it says.
    pub(super) async fn authenticate(&self, seen: Option<u64>) -> Result<()> {
        let _guard = until(|| self.handshake_lock.try_lock()).await;
        if seen.is_none_or(|seen| seen == self.authentications.get()) {
            let outcome = self.runtime.timeout(COMMAND_TIMEOUT, self.handshake(false)).await;
            outcome.inspect_err(|error| self.fail(error.clone()))?;
            self.authentications.update(|count| count + 1);
        }
        self.runtime.poll_again();
        Ok(())
    }

    async fn handshake(&self, concatenates: bool) -> Result<Option<Psk>> {
        let queue = (Qid::ADMIN, &self.credentials);
        let mut handshake =
            Handshake::start(&self.params, queue, concatenates, self.runtime.waker());
        let token = self.new_token();
        until(|| {
            self.with_state(|io, queue| {
                if let Some((cqe, buffer)) = queue.completions.remove(&token) {
                    handshake.complete(cqe.status(), buffer);
                }
                if let Some(outcome) = handshake.poll(io, &mut queue.connection, token) {
                    return Some(outcome.map_err(ControllerError::from));
                }
                if queue.connection.has_room() {
                    self.runtime.is_out_of_memory.set(handshake.has_unsent());
                }
                // The last message before a close may say why, so the handshake reads that first.
                let error = queue.error.clone().filter(|_| !handshake.is_computing())?;
                let explained = match &error {
                    ControllerError::Connection(error) => handshake.explain(error),
                    _ => None,
                };
                Some(Err(explained.map_or(error, ControllerError::from)))
            })
        })
        .await
    }

    /// Ends only when the queue breaks.
    pub(super) async fn broken<T>(&self) -> Result<T> {
        self.wait_for(|_, _| None).await
    }

    pub(super) fn close(&self) {
        self.fail(ConnectionError::Closed.into());
    }

    /// Closes the queue, and gives `error` to every task that waits on it.
    fn fail(&self, error: ControllerError) {
        let Connections { io, queues, events, .. } = &mut *self.runtime.connections.borrow_mut();
        let queue = &mut queues[self.slot];
        queue.error.get_or_insert(error);
        queue.connection.close(io, events);
        queue.take_events(events);
        self.runtime.poll_again();
    }

    fn new_token(&self) -> u64 {
        self.next_token.replace(self.next_token.get() + 1)
    }

    /// Waits until `step` gives something, or the queue breaks.
    async fn wait_for<T>(
        &self,
        mut step: impl FnMut(&mut I, &mut QueueState) -> Option<T>,
    ) -> Result<T> {
        let mut step = |io: &mut I, queue: &mut QueueState| {
            step(io, queue).map(Ok).or_else(|| queue.error.clone().map(Err))
        };
        until(|| self.with_state(&mut step)).await
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut I, &mut QueueState) -> T) -> T {
        let Connections { io, queues, .. } = &mut *self.runtime.connections.borrow_mut();
        work(io, &mut queues[self.slot])
    }
}

impl<I: Io> Drop for AdminQueue<I> {
    fn drop(&mut self) {
        self.close();
        self.with_state(|_, queue| queue.is_dropped = true);
    }
}
