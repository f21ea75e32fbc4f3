//! DH-HMAC-CHAP, for admin and I/O queues alike.
//!
//! Reading keys can block and the arithmetic takes tens of milliseconds, so each exchange runs on a
//! thread of its own, in `exchange`. The queue's thread polls a [`Handshake`], which submits that
//! exchange's commands.

mod credentials;
mod error;
mod exchange;

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Waker;
use std::thread;

use farblock_fabric::host::Connection;
use farblock_fabric::io::Io;
use farblock_fabric::{Buf, ConnectionError, Purpose, Timestamp};
use farblock_nvme::fabrics::Connected;
use farblock_nvme::tls::Psk;
use farblock_nvme::{Command, Qid, Status};
use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

pub(crate) use self::credentials::{Credentials, DhchapChoice};
pub(crate) use self::error::AuthError;
use self::exchange::{Exchange, Progress};
use crate::types::ConnectParams;

/// Whether a queue must authenticate, given the result of its Connect.
///
/// A target that is to prove itself cannot avoid that by not asking. There are three exceptions:
/// Linux never asks on a discovery controller, its newer versions ask on the admin queue alone, and
/// with TLS the target has proved a key already.
pub(crate) fn is_required(
    params: &ConnectParams,
    (qid, credentials): (Qid, &Credentials),
    connected: Connected,
) -> Result<bool, AuthError> {
    let must_ask = params.options.keys().controller.is_some()
        && qid == Qid::ADMIN
        && !params.nqn.is_discovery()
        && credentials.psk.is_none();
    match connected.authenticate() || connected.secure() {
        false if must_ask => Err(AuthError::NeverAsked),
        asked => Ok(asked),
    }
}

/// One authentication of one queue. Dropping it ends its thread.
pub(crate) struct Handshake {
    progress: Receiver<Progress>,
    completions: Sender<(Status, Vec<u8>)>,
    /// A command that waits for room in the queue, or for memory.
    unsent: Option<(Command, Vec<u8>)>,
    is_computing: bool,
    error_on_close: Option<AuthError>,
}

impl Handshake {
    /// `waker` is used whenever [`Handshake::poll`] has something to do. If it `concatenates`, it
    /// generates a key for TLS.
    pub fn start(
        params: &ConnectParams,
        (qid, credentials): (Qid, &Credentials),
        concatenates: bool,
        waker: Waker,
    ) -> Self {
        let (sender, progress) = mpsc::channel();
        let (completions, receiver) = mpsc::channel();
        let exchange = Exchange {
            progress: sender.clone(),
            completions: receiver,
            waker: waker.clone(),
            qid,
            choice: credentials.dhchap.clone(),
            concatenates,
        };
        let params = params.clone();
        let spawned = thread::Builder::new().name("farblock-auth".into()).spawn(move || {
            // The queue's thread may be pinned, and this one must not inherit its core.
            _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
            exchange.report(Progress::Finished(exchange.authenticate(&params)));
        });
        if let Err(error) = spawned {
            let error = AuthError::System(format!("cannot start a thread: {error}"));
            _ = sender.send(Progress::Finished(Err(error)));
            waker.wake();
        }
        Self { progress, completions, unsent: None, is_computing: true, error_on_close: None }
    }

    /// Submits the next command with `token`, if one is ready. Gives the outcome at the end.
    pub fn poll(
        &mut self,
        io: &mut impl Io,
        connection: &mut Connection,
        token: u64,
    ) -> Option<Result<Option<Psk>, AuthError>> {
        loop {
            match self.progress.try_recv() {
                Ok(Progress::Submit(sqe, data)) => {
                    self.unsent = Some((sqe, data));
                    self.is_computing = false;
                }
                Ok(Progress::ErrorOnClose(error)) => self.error_on_close = Some(error),
                Ok(Progress::Finished(outcome)) => return Some(outcome),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => {
                    return Some(Err(AuthError::System("its thread has failed".into())));
                }
            }
        }
        if let Some((sqe, data)) = &self.unsent
            && connection.has_room()
            && let Some(mut buffer) = io.allocate(Purpose::Capsule, data.len())
        {
            buffer.copy_from_slice(data);
            connection.submit(io, token, *sqe, Some(buffer), Timestamp::NEVER);
            self.unsent = None;
        }
        None
    }

    /// Takes the status and the data of the command that was submitted.
    pub fn complete(&mut self, status: Status, data: Option<Buf>) {
        self.is_computing = true;
        _ = self.completions.send((status, data.as_deref().unwrap_or_default().into()));
    }

    /// Whether the last poll had a command to submit, and could not.
    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Whether the handshake waits for its own thread, and not for the target.
    pub fn is_computing(&self) -> bool {
        self.is_computing
    }

    /// Why authentication has failed, if the end of the connection says so. Linux ends the
    /// controller when an exchange fails, and need not complete the command first.
    pub fn explain(&self, error: &ConnectionError) -> Option<AuthError> {
        self.error_on_close.clone().filter(|_| matches!(error, ConnectionError::Closed))
    }
}
