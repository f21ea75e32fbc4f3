//! The fake target's authentication.

use farblock_nvme::auth::{ControllerExchange, Keys, Names, Terms};
use farblock_nvme::fabrics::FabricsType;
use farblock_nvme::{Command, Status};

/// What it demands of hosts.
#[derive(Clone)]
pub struct Guard {
    pub keys: Keys,
    pub terms: Terms,
    /// Without it, only admin queues authenticate, as on newer versions of Linux.
    pub guards_io_queues: bool,
    /// A queue that authenticated in an earlier one must do so again.
    pub(super) epoch: u64,
}

impl Guard {
    pub fn new(keys: Keys) -> Self {
        Self { keys, terms: Terms::default(), guards_io_queues: true, epoch: 0 }
    }
}

/// How far one queue has come.
pub(super) struct Standing {
    names: Names,
    exchange: ControllerExchange,
    unfetched: Option<Vec<u8>>,
    proved_in: Option<u64>,
}

impl Standing {
    pub(super) fn new(names: Names) -> Self {
        Self { names, exchange: ControllerExchange::default(), unfetched: None, proved_in: None }
    }

    /// The outcome of a command, unless it may go on to be carried out.
    pub(super) fn intercept(
        &mut self,
        guard: &Guard,
        command: &Command,
        data: &[u8],
    ) -> Option<Result<Vec<u8>, Status>> {
        match command.fabrics_type() {
            Some(FabricsType::CONNECT) => None,
            Some(FabricsType::AUTH_SEND) => {
                match self.exchange.advance(data, &self.names, &guard.keys, &guard.terms) {
                    Ok(progress) => {
                        self.unfetched = progress.answer;
                        self.proved_in = progress.is_complete.then_some(guard.epoch);
                    }
                    Err(failure) => self.unfetched = self.exchange.failure(failure),
                }
                Some(Ok(vec![]))
            }
            Some(FabricsType::AUTH_RECEIVE) => {
                Some(self.unfetched.take().ok_or(Status::SEQUENCE_ERROR))
            }
            _ if self.proved_in == Some(guard.epoch) => None,
            _ => Some(Err(Status::AUTHENTICATION_REQUIRED)),
        }
    }
}
