//! Authentication Send and Receive. The `verifier` makes sense of their messages.
//!
//! Until a queue has proved its host's key it has no binding, and so no other command can run. A
//! bound queue may prove it again, and goes on serving meanwhile. One failure closes the queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_fabric::io::Io;
use farblock_fabric::target::TargetEvent;
use farblock_nvme::auth::{ControllerExchange, Failure, MESSAGE_BYTES, Names, Progress};
use farblock_nvme::fabrics::Authentication;
use farblock_nvme::{Command, Direction, Nqn, Status};

use super::Queue;
use super::deadlines::PATIENCE;
use super::request::Stage;
use crate::catalog::Contents;
use crate::commands::Answer;
use crate::context::Context;
use crate::controller::Controller;
use crate::verifier::{Case, Errand, Verdict};

/// How long the news of a failure has to reach its host, before the queue is closed.
const PARTING: Duration = Duration::from_secs(1);

/// One exchange.
pub(super) struct Trial {
    pub case: Arc<Case>,
    stage: Step,
    /// What the host is to fetch next.
    answer: Option<Vec<u8>>,
    deadline: Timestamp,
}

enum Step {
    /// The host's message is due.
    Awaiting(ControllerExchange),
    AtVerifier,
    Passed,
    Failed,
}

/// All that can be checked before any data moves.
pub(super) fn check(command: &Command) -> Result<(), Status> {
    let (arguments, length) = (command.arguments::<Authentication>(), command.sgl.length());
    if arguments.protocol != Authentication::PROTOCOL {
        Err(Status::INVALID_FIELD)
    } else if arguments.bytes != length || !(1..=2 * MESSAGE_BYTES).contains(&(length as usize)) {
        Err(Status::SGL_LENGTH_INVALID)
    } else {
        Ok(())
    }
}

impl Queue {
    /// The subsystem and controller that it has, or has applied for.
    pub(super) fn association(&self) -> Option<(&Nqn, &Controller)> {
        let applied = self.application.as_ref().map(|it| (&it.subsystem, &*it.controller));
        self.binding.as_ref().map(|it| (&it.subsystem.nqn, &*it.controller)).or(applied)
    }

    /// Runs either command. `None` if it is answered later.
    pub(super) fn authenticate(
        &mut self,
        cx: &mut Context<impl Io>,
        tag: u16,
    ) -> Result<Option<Answer>, Status> {
        match self.requests[tag.into()].command.direction() {
            Direction::ToTarget => self.take_message(cx, tag).map(|()| None),
            _ => self.give_message(tag, cx.now).map(Some),
        }
    }

    fn take_message(&mut self, cx: &mut Context<impl Io>, tag: u16) -> Result<(), Status> {
        let mut trial = match self.trial.take() {
            Some(trial) => trial,
            None => self.open_trial(&cx.contents, cx.now).ok_or(Status::SEQUENCE_ERROR)?,
        };
        let (exchange, case) = (trial.take_exchange(), Arc::downgrade(&trial.case));
        self.trial = Some(trial);
        let (exchange, request) =
            (exchange.ok_or(Status::SEQUENCE_ERROR)?, &mut self.requests[tag.into()]);
        let message = request.buffers.input.take().expect("it has been fetched").to_vec();
        request.stage = Stage::AtVerifier;
        let (from, goes_first) = (self.peer.socket.ip(), self.is_vouched_for());
        cx.catalog.verifier.ask(
            Errand { place: self.place, tag, case, exchange, message },
            from,
            goes_first,
        );
        Ok(())
    }

    /// Whether it applies for a controller that has authenticated from the same address.
    fn is_vouched_for(&self) -> bool {
        self.application.as_ref().map(|it| &it.controller).is_some_and(|it| {
            it.is_authenticated.get() == Some(&true)
                && it.host.peer.socket.ip() == self.peer.socket.ip()
        })
    }

    /// `None` unless it has connected as a host that has a key.
    fn open_trial(&self, contents: &Contents, now: Timestamp) -> Option<Box<Trial>> {
        let (subsystem, controller) = self.association()?;
        let (whole, host) = (contents.subsystems.get(subsystem)?, &controller.host.nqn);
        let (keys, terms) = (whole.keys_of(host)?.clone(), whole.terms.clone());
        let names = Names { host: host.clone(), subsystem: subsystem.clone() };
        let (case, stage) =
            (Arc::new(Case { names, keys, terms }), Step::Awaiting(Default::default()));
        Some(Box::new(Trial { case, stage, answer: None, deadline: now + PATIENCE }))
    }

    fn give_message(&mut self, tag: u16, now: Timestamp) -> Result<Answer, Status> {
        let mut into = self.requests[tag.into()].buffers.output.take().expect("it has a length");
        let due = &mut self.trial.as_mut().ok_or(Status::SEQUENCE_ERROR)?.answer;
        if due.as_ref().ok_or(Status::SEQUENCE_ERROR)?.len() > into.len() {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        let mut answer = due.take().unwrap_or_default();
        answer.resize(into.len(), 0);
        into.copy_from_slice(&answer);
        if let Some(trial) = self.trial.as_mut().filter(|it| matches!(it.stage, Step::Failed)) {
            trial.fail(None, now);
        }
        self.trial.take_if(|it| it.is_over());
        Ok(Answer::success(0, Some(into)))
    }

    /// The verifier has dealt with a message.
    pub(crate) fn hear(
        &mut self,
        cx: &mut Context<impl Io>,
        verdict: Verdict,
        arrivals: &mut VecDeque<TargetEvent>,
    ) {
        // A key that has been changed meanwhile must not pass.
        self.catch_up(cx, arrivals);
        let Some(mut trial) = self.trial.take() else { return };
        let (Verdict { tag, exchange, outcome }, mut answer) = (verdict, Answer::success(0, None));
        match outcome {
            Ok(Progress { answer, is_complete: false }) => {
                (trial.stage, trial.answer) = (Step::Awaiting(exchange), answer)
            }
            Ok(Progress { answer: last, is_complete: true }) => {
                let (hash, group) = exchange.chosen().expect("it has been challenged");
                let how = if last.is_none() { "mutually authenticated" } else { "authenticated" };
                (trial.stage, trial.answer) = (Step::Passed, last);
                if let Some(application) = self.application.take() {
                    let proof = format!("{how} with {hash} and {group}");
                    if let Err(refusal) = self.bind(cx, *application, Some(&proof)) {
                        answer = refusal;
                        trial.fail(None, cx.now);
                    }
                }
            }
            Err(failure) => {
                self.log_refusal(&format!("authentication has failed: {}", explain(failure)));
                trial.fail(exchange.failure(failure), cx.now);
            }
        }
        self.trial = Some(trial).filter(|it| !it.is_over());
        self.complete(cx, tag, answer);
    }

    /// Whether it has failed, and its host has had the time to hear that. A bound queue forgets an
    /// exchange that its host has given up.
    pub(super) fn has_failed_trial(&mut self, now: Timestamp) -> bool {
        let is_bound = self.binding.is_some();
        let is_idle = |it: &Trial| matches!(it.stage, Step::Awaiting(_) | Step::Passed);
        self.trial.take_if(|it| is_bound && now > it.deadline && is_idle(it));
        self.trial.as_ref().is_some_and(|it| matches!(it.stage, Step::Failed) && now > it.deadline)
    }

    /// Says why a queue that ends has not been let in, if that is for want of a proof.
    pub(super) fn log_abandoned_trial(&self, has_left: bool) -> bool {
        match self.trial.as_ref().map(|it| &it.stage) {
            Some(Step::Failed) => {}
            _ if self.application.is_none() => return false,
            // A host that is in may well open a queue and then find that it needs none.
            _ if has_left && self.is_vouched_for() => {}
            None => self.log_refusal("it must authenticate, and has not tried. Give it its key"),
            Some(_) => self.log_refusal("it has not finished authenticating"),
        }
        true
    }

    fn log_refusal(&self, reason: &str) {
        let (Some((subsystem, controller)), peer) = (self.association(), self.peer) else { return };
        let host = &controller.host.nqn;
        tracing::warn!(%host, %peer, %subsystem, reason, "refused {host} at {peer}: {reason}");
    }
}

impl Trial {
    /// `None` unless a message is due.
    fn take_exchange(&mut self) -> Option<ControllerExchange> {
        let Step::Awaiting(exchange) = &mut self.stage else { return None };
        let exchange = std::mem::take(exchange);
        (self.stage, self.answer) = (Step::AtVerifier, None);
        Some(exchange)
    }

    fn fail(&mut self, answer: Option<Vec<u8>>, now: Timestamp) {
        self.deadline = now + if answer.is_some() { PATIENCE } else { PARTING };
        (self.stage, self.answer) = (Step::Failed, answer);
    }

    fn is_over(&self) -> bool {
        matches!(self.stage, Step::Passed) && self.answer.is_none()
    }
}

fn explain(failure: Failure) -> String {
    let remedy = match failure {
        Failure::WrongKey => "Give it the key in its dhchap_key_file",
        Failure::NoControllerKey => "Add a dhchap_controller_key_file for it",
        Failure::Hash | Failure::Group => {
            "Compare its settings with dhchap_hashes and dhchap_groups"
        }
        Failure::Refused(_) => {
            return "it does not accept this target's answer. Give it the key in its \
                    dhchap_controller_key_file, and see its own log"
                .into();
        }
        _ => return failure.to_string(),
    };
    format!("{failure}. {remedy}")
}
