//! One exchange from its first message to its last, on the thread that may block.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;

use async_lock::Semaphore;
use farblock_nvme::Status;
use farblock_nvme::auth::{self, Failure, HostExchange, Keys, MESSAGE_BYTES, Names};
use farblock_nvme::fabrics::{Authentication, FabricsType};

use super::{DhchapKey, Refusal, Step};
use crate::session::ConnectParams;

/// All I/O queues of a path connect at once. If they all computed at once too, they would crowd out
/// the threads that carry I/O, and could all miss their deadlines together. An admin queue does not
/// wait here, since its keep-alives wait for it.
static ARITHMETIC: Semaphore = Semaphore::new(2);

static TRANSACTIONS: AtomicU16 = AtomicU16::new(1);

/// What a conversation tells its handshake.
pub(super) enum News {
    Step(Step),
    /// What it means if the target hangs up from now on.
    IfHungUp(Refusal),
}

/// The other end of a [`Handshake`](super::Handshake).
pub(super) struct Conversation {
    pub news: Sender<News>,
    pub answers: Receiver<(Status, Vec<u8>)>,
    pub waker: Waker,
    pub is_admin: bool,
}

impl Conversation {
    pub(super) fn hold(&self, terms: &ConnectParams) {
        self.tell(News::Step(Step::Over(self.run(terms))));
    }

    fn tell(&self, news: News) {
        if self.news.send(news).is_ok() {
            self.waker.wake_by_ref();
        }
    }

    fn run(&self, ConnectParams { host, nqn, options, .. }: &ConnectParams) -> Result<(), Refusal> {
        let keys = Keys {
            host: options.dhchap_key.as_ref().ok_or(Refusal::NoKey)?.current(),
            controller: options.dhchap_controller_key.as_ref().map(DhchapKey::current),
        };
        let is_mutual = keys.controller.is_some();
        let names = Names { host: host.nqn().clone(), subsystem: nqn.clone() };
        let transaction = TRANSACTIONS.fetch_add(1, Relaxed);
        let mut exchange = HostExchange::new(names, keys, auth::Terms::default(), transaction);
        let give_up = |exchange: &HostExchange, failure: Failure| {
            let refusal = Refusal::of(failure, is_mutual);
            if let Some(message) = exchange.failure(failure) {
                self.tell(News::IfHungUp(refusal.clone()));
                _ = self.send(message);
            }
            refusal
        };

        self.send(exchange.negotiate())?;
        let challenge = self.receive()?;
        let turn = (!self.is_admin).then(|| ARITHMETIC.acquire_blocking());
        let reply = exchange.reply(&challenge);
        drop(turn);
        let reply = reply.map_err(|failure| give_up(&exchange, failure))?;
        self.tell(News::IfHungUp(Refusal::HungUp));
        self.send(reply)?;
        let last = exchange.confirm(&self.receive()?);
        last.map_err(|failure| give_up(&exchange, failure))?.map_or(Ok(()), |it| self.send(it))
    }

    fn send(&self, message: Vec<u8>) -> Result<(), Refusal> {
        self.ask(FabricsType::AUTH_SEND, message).map(drop)
    }

    fn receive(&self) -> Result<Vec<u8>, Refusal> {
        self.ask(FabricsType::AUTH_RECEIVE, vec![0; MESSAGE_BYTES])
    }

    fn ask(&self, kind: FabricsType, data: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        let command = kind.command(Authentication::new(data.len() as u32));
        self.tell(News::Step(Step::Submit(command, data)));
        match self.answers.recv() {
            Ok((status, data)) if status.is_success() => Ok(data),
            Ok((status, _)) => Err(Refusal::Status(status)),
            // The queue is gone, so nobody will hear this.
            Err(_) => Err(Refusal::HungUp),
        }
    }
}
