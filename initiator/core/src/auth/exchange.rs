//! One exchange from its first message to its last, on a thread that may block.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;

use async_lock::Semaphore;
use farblock_fabric::fork::ProcessLocal;
use farblock_nvme::auth::{self, Failure, HostExchange, Keys, MESSAGE_BYTES};
use farblock_nvme::fabrics::{Authentication, FabricsType};
use farblock_nvme::tls::Psk;
use farblock_nvme::{Command, Qid, Status};

use super::{AuthError, DhchapChoice};
use crate::types::ConnectParams;

/// All I/O queues of a path connect at once. If they all computed at once too, they would crowd out
/// the threads that carry I/O, and could all miss their deadlines together. An admin queue does not
/// wait here, since its keep-alives wait for it.
static ARITHMETIC: ProcessLocal<Semaphore> = ProcessLocal::new(|| Semaphore::new(2));

static NEXT_TRANSACTION_ID: AtomicU16 = AtomicU16::new(1);

/// What an exchange tells the queue's thread.
pub(super) enum Progress {
    /// Submit this command, with this data or this room for data.
    Submit(Command, Vec<u8>),
    /// What it means if the target closes the connection from now on.
    ErrorOnClose(AuthError),
    /// With the key for TLS, if it was to generate one.
    Finished(Result<Option<Psk>, AuthError>),
}

/// The other end of a [`Handshake`](super::Handshake).
pub(super) struct Exchange {
    pub progress: Sender<Progress>,
    pub completions: Receiver<(Status, Vec<u8>)>,
    pub waker: Waker,
    pub qid: Qid,
    pub choice: DhchapChoice,
    pub concatenates: bool,
}

impl Exchange {
    pub fn report(&self, progress: Progress) {
        if self.progress.send(progress).is_ok() {
            self.waker.wake_by_ref();
        }
    }

    pub fn authenticate(&self, params: &ConnectParams) -> Result<Option<Psk>, AuthError> {
        let given = params.options.keys();
        let missing = if self.concatenates { AuthError::KeyRequired } else { AuthError::NoKey };
        let host = self.choice.choose(&given.host.ok_or(missing)?.0.read()).into();
        let keys = Keys { host, controller: given.controller.map(|key| key.0.read()) };
        let is_mutual = keys.controller.is_some();
        let transaction = NEXT_TRANSACTION_ID.fetch_add(1, Relaxed);
        let mut exchange =
            HostExchange::new(params.names(), keys, auth::Terms::default(), transaction);
        if self.concatenates {
            exchange = exchange.concatenating();
        }
        let give_up = |exchange: &HostExchange, failure: Failure| {
            let error = AuthError::of(failure, is_mutual);
            if let Some(message) = exchange.failure(failure) {
                self.report(Progress::ErrorOnClose(error.clone()));
                _ = self.send(message);
            }
            error
        };

        self.send(exchange.negotiate())?;
        let challenge = self.receive()?;
        let permit = (self.qid != Qid::ADMIN).then(|| ARITHMETIC.acquire_blocking());
        let reply = exchange.reply(&challenge);
        drop(permit);
        let reply = reply.map_err(|failure| give_up(&exchange, failure))?;
        self.report(Progress::ErrorOnClose(AuthError::HungUp));
        self.send(reply)?;
        let last = exchange.confirm(&self.receive()?);
        last.map_err(|failure| give_up(&exchange, failure))?.map_or(Ok(()), |it| self.send(it))?;
        Ok(exchange.psk().cloned())
    }

    fn send(&self, message: Vec<u8>) -> Result<(), AuthError> {
        self.execute(FabricsType::AUTH_SEND, message).map(drop)
    }

    fn receive(&self) -> Result<Vec<u8>, AuthError> {
        self.execute(FabricsType::AUTH_RECEIVE, vec![0; MESSAGE_BYTES])
    }

    fn execute(&self, kind: FabricsType, data: Vec<u8>) -> Result<Vec<u8>, AuthError> {
        let sqe = kind.command(Authentication::new(data.len() as u32));
        self.report(Progress::Submit(sqe, data));
        match self.completions.recv() {
            Ok((status, data)) if status.is_success() => Ok(data),
            Ok((status, _)) => Err(AuthError::Status(kind, status)),
            // The queue is gone, so nobody will see this error.
            Err(_) => Err(AuthError::HungUp),
        }
    }
}
