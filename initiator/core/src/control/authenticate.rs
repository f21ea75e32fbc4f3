//! Authenticating an admin queue: after its Connect, and again whenever the target wants it.

use std::cell::Cell;

use async_lock::Mutex;
use farblock_fabric::ConnectionError;
use farblock_fabric::io::Io;
use farblock_nvme::{Command, Completion, Status};

use super::controller::Controller;
use super::hub::{Fault, until};
use crate::auth::{Handshake, Step};
use crate::session::COMMAND_TIMEOUT;

/// How often one command may make its queue authenticate.
const TRIES: usize = 3;

/// Where an admin queue stands.
#[derive(Default)]
pub(super) struct Standing {
    /// How often it has authenticated.
    rounds: Cell<u64>,
    /// Held during an exchange. A queue has room for only one.
    turn: Mutex<()>,
}

impl<I: Io> Controller<I> {
    /// Sends a command and waits for its answer, authenticating if the target wants that first.
    pub(super) async fn exchange(
        &self,
        command: Command,
        data: &mut [u8],
    ) -> Result<Completion, Fault> {
        for _ in 0..TRIES {
            let rounds = self.standing.rounds.get();
            let answer = self.queue.exchange(command, data).await?;
            if answer.status().kind() != Status::AUTHENTICATION_REQUIRED {
                return Ok(answer);
            }
            self.authenticate(Some(rounds)).await?;
        }
        self.queue.exchange(command, data).await
    }

    /// Authenticates again, if the target has ever asked for it.
    pub(super) async fn renew(&self) -> Result<(), Fault> {
        if self.standing.rounds.get() == 0 { Ok(()) } else { self.authenticate(None).await }
    }

    /// Authenticates, unless another task has since the count was `rounds`. A failure ends the
    /// queue, so that nothing more goes to a target that may not be who it says.
    pub(super) async fn authenticate(&self, rounds: Option<u64>) -> Result<(), Fault> {
        let (hub, standing) = (&self.queue.hub, &self.standing);
        let _turn = until(|| standing.turn.try_lock()).await;
        if rounds.is_none_or(|rounds| rounds == standing.rounds.get()) {
            let outcome = hub.within(COMMAND_TIMEOUT, self.shake_hands()).await;
            outcome.inspect_err(|fault| self.queue.close_for(fault.clone()))?;
            standing.rounds.set(standing.rounds.get() + 1);
        }
        hub.poll_again();
        Ok(())
    }

    async fn shake_hands(&self) -> Result<(), Fault> {
        let mut handshake = Handshake::start(&self.terms, 0, self.queue.hub.waker());
        loop {
            let (command, mut data) = match until(|| handshake.step()).await {
                Step::Submit(command, data) => (command, data),
                Step::Over(outcome) => return Ok(outcome?),
            };
            match self.queue.exchange(command, &mut data).await {
                Ok(answer) => handshake.answer(answer.status(), data),
                Err(Fault::Connection(error)) if matches!(*error, ConnectionError::Closed) => {
                    return Err(handshake.hung_up().map_or(Fault::Connection(error), Fault::from));
                }
                Err(fault) => return Err(fault),
            }
        }
    }
}
