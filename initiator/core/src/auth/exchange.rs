//! One exchange from its first message to its last, on a thread that may block.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;

use async_lock::Semaphore;
use farblock_fabric::fork::ProcessLocal;
use farblock_nvme::auth::{self, Failure, HostExchange, Keys, MESSAGE_BYTES, Names, Reason};
use farblock_nvme::fabrics::{Authentication, FabricsType};
use farblock_nvme::{Command, Qid, Status};

use crate::types::{ConnectParams, DhchapKey};

/// All I/O queues of a path connect at once. If they all computed at once too, they would crowd out
/// the threads that carry I/O, and could all miss their deadlines together. An admin queue does not
/// wait here, since its keep-alives wait for it.
static ARITHMETIC: ProcessLocal<Semaphore> = ProcessLocal::new(|| Semaphore::new(2));

static NEXT_TRANSACTION_ID: AtomicU16 = AtomicU16::new(1);

/// Why an exchange has failed. Each message gives the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum AuthError {
    #[error(
        "the target demands a key, and none was given. Give this host's with --dhchap-key-file"
    )]
    NoKey,
    #[error("the target refused this host's key. Give the key that the target has for this host")]
    WrongKey,
    /// Targets give the same reason for both.
    #[error(
        "the target refused this host's key, or has no controller key to prove itself with. Give \
         both ends the same two keys"
    )]
    WrongKeyOrNoProof,
    #[error(
        "the target hung up instead of accepting this host's key. Give both ends the same keys, \
         and see the target's log"
    )]
    HungUp,
    #[error(
        "the target failed to prove the controller key, so it has another or is an impostor. \
         Check the address, and give both ends the same controller key"
    )]
    Impostor,
    #[error(
        "a controller key was given, but the target did not ask for authentication, so it has \
         proved nothing. Check the address, and give the target both keys for this host"
    )]
    NeverAsked,
    #[error(
        "the target has no hash in common with this host. Allow SHA-256, SHA-384 or SHA-512 there"
    )]
    Hash,
    #[error(
        "the target has no Diffie-Hellman group in common with this host. Allow one of ffdhe2048 \
         to ffdhe8192 there, or the null group"
    )]
    Group,
    #[error("the target demands TLS, which Farblock lacks. Allow this host without it")]
    Tls,
    #[error("the target does not take DH-HMAC-CHAP. Turn that on there")]
    Protocol,
    #[error("the target failed the authentication command {0:?}: {1}. See its log")]
    Status(FabricsType, Status),
    #[error("the exchange with the target broke down: {0}. See its log")]
    Broken(Failure),
    #[error("{0}")]
    System(String),
}

impl AuthError {
    fn of(failure: Failure, is_mutual: bool) -> Self {
        match failure {
            Failure::Refused(Reason::FAILED) if is_mutual => Self::WrongKeyOrNoProof,
            Failure::Refused(Reason::FAILED) => Self::WrongKey,
            Failure::WrongKey | Failure::NoControllerKey => Self::Impostor,
            Failure::Hash | Failure::Refused(Reason::HASH) => Self::Hash,
            Failure::Group | Failure::Refused(Reason::GROUP) => Self::Group,
            Failure::Refused(Reason::SECURE_CHANNEL) => Self::Tls,
            Failure::Refused(Reason::PROTOCOL) => Self::Protocol,
            other => Self::Broken(other),
        }
    }
}

/// What an exchange tells the queue's thread.
pub(super) enum Progress {
    /// Submit this command, with this data or this room for data.
    Submit(Command, Vec<u8>),
    /// What it means if the target closes the connection from now on.
    ErrorOnClose(AuthError),
    Finished(Result<(), AuthError>),
}

/// The other end of a [`Handshake`](super::Handshake).
pub(super) struct Exchange {
    pub progress: Sender<Progress>,
    pub completions: Receiver<(Status, Vec<u8>)>,
    pub waker: Waker,
    pub qid: Qid,
}

impl Exchange {
    pub fn report(&self, progress: Progress) {
        if self.progress.send(progress).is_ok() {
            self.waker.wake_by_ref();
        }
    }

    pub fn authenticate(&self, params: &ConnectParams) -> Result<(), AuthError> {
        let ConnectParams { host, nqn, options, .. } = params;
        let keys = Keys {
            host: options.keys().host.ok_or(AuthError::NoKey)?.current(),
            controller: options.keys().controller.as_ref().map(DhchapKey::current),
        };
        let is_mutual = keys.controller.is_some();
        let names = Names { host: host.nqn().clone(), subsystem: nqn.clone() };
        let transaction = NEXT_TRANSACTION_ID.fetch_add(1, Relaxed);
        let mut exchange = HostExchange::new(names, keys, auth::Terms::default(), transaction);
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
        last.map_err(|failure| give_up(&exchange, failure))?.map_or(Ok(()), |it| self.send(it))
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
