//! DH-HMAC-CHAP, for admin and I/O queues alike.
//!
//! Reading keys can block and the arithmetic takes tens of milliseconds, so each exchange runs on a
//! thread of its own, in `conversation`. The queue's owner only carries its commands: it takes them
//! from a [`Handshake`], and hands their answers back.

mod conversation;
mod key;
mod refusal;

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Waker;
use std::thread;

use farblock_nvme::fabrics::Connected;
use farblock_nvme::{Command, Status};
use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use self::conversation::{Conversation, News};
pub use self::key::DhchapKey;
pub(crate) use self::refusal::Refusal;
use crate::session::ConnectParams;

/// Whether a queue must authenticate, given the result of its Connect.
///
/// A target that is to prove itself cannot get out of it by not asking. Two silences are normal:
/// Linux never asks on a discovery controller, and its newer versions ask on the admin queue alone.
pub(crate) fn is_due(
    terms: &ConnectParams,
    queue_id: u16,
    connected: Connected,
) -> Result<bool, Refusal> {
    let must_ask =
        terms.options.dhchap_controller_key.is_some() && queue_id == 0 && !terms.nqn.is_discovery();
    match connected.authenticate() {
        _ if connected.secure() => Err(Refusal::Tls),
        false if must_ask => Err(Refusal::NeverAsked),
        asked => Ok(asked),
    }
}

/// What a handshake wants next.
pub(crate) enum Step {
    /// That this command be sent, with this data or this room for data, and answered.
    Submit(Command, Vec<u8>),
    /// Nothing more.
    Over(Result<(), Refusal>),
}

/// One exchange on one queue. Dropping it ends its thread.
pub(crate) struct Handshake {
    news: Receiver<News>,
    answers: Sender<(Status, Vec<u8>)>,
    if_hung_up: Option<Refusal>,
}

impl Handshake {
    /// `waker` is used whenever there is a new [`Step`].
    pub(crate) fn start(terms: &ConnectParams, queue_id: u16, waker: Waker) -> Self {
        let ((sender, news), (answers, receiver)) = (mpsc::channel(), mpsc::channel());
        let conversation = Conversation {
            news: sender.clone(),
            answers: receiver,
            waker: waker.clone(),
            is_admin: queue_id == 0,
        };
        let terms = terms.clone();
        let spawned = thread::Builder::new().name("farblock-auth".into()).spawn(move || {
            // The queue's thread may be pinned, and its core is the one to stay off.
            _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
            conversation.hold(&terms);
        });
        if let Err(error) = spawned {
            let cause = format!("cannot start a thread: {error}");
            _ = sender.send(News::Step(Step::Over(Err(Refusal::System(cause)))));
            waker.wake();
        }
        Self { news, answers, if_hung_up: None }
    }

    /// The next step, once it is known.
    pub(crate) fn step(&mut self) -> Option<Step> {
        loop {
            match self.news.try_recv() {
                Ok(News::Step(step)) => return Some(step),
                Ok(News::IfHungUp(refusal)) => self.if_hung_up = Some(refusal),
                Err(TryRecvError::Empty) => return None,
                Err(TryRecvError::Disconnected) => {
                    return Some(Step::Over(Err(Refusal::System("its thread has failed".into()))));
                }
            }
        }
    }

    /// Takes the answer to the last command, and its data.
    pub(crate) fn answer(&self, status: Status, data: Vec<u8>) {
        _ = self.answers.send((status, data));
    }

    /// Why the exchange has failed, if the target's hanging up says so. Linux ends the controller
    /// when an exchange fails, and need not answer first.
    pub(crate) fn hung_up(&self) -> Option<Refusal> {
        self.if_hung_up.clone()
    }
}
