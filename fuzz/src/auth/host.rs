//! Hosts before the real target, which wants a key of them. One with the key has got in already.

use std::time::Duration;

use farblock_nvme::Command;
use farblock_nvme::auth::{HostExchange, MESSAGE_BYTES, Terms};
use farblock_nvme::fabrics::{ANY_CONTROLLER, Authentication, FabricsType, Property};
use farblock_sim::world::Drive;
use farblock_sim::{namespace, subsystem};
use farblock_target_core::export::Grant;

use super::*;
use crate::stage::{Stage, caller, enable, queue};

// The kinds of step. The lowest two bits of `who` are the connection.
/// Connect anew: as an I/O queue of the honest host's controller if `count` is odd. `how` chooses
/// the keys, and only with 0 and 1 is the host's among them.
const CONNECT: u8 = 0;
/// See [`compose`]. It then fetches the answer.
const EXCHANGE: u8 = 1;
/// The same, without fetching, or waiting.
const SEND: u8 = 2;
/// Fetch `number` bytes.
const RECEIVE: u8 = 3;
/// The body is a command, which moves `number` bytes.
const COMMAND: u8 = 4;
/// Let `count` times 150 ms pass.
const WAIT: u8 = 5;
const KINDS: u8 = 6;

const SUCCESS_1: [u8; 2] = [1, 3];

struct Applicant {
    line: usize,
    controller: u16,
    has_key: bool,
    exchange: HostExchange,
    /// The last message that it has fetched.
    heard: Vec<u8>,
}

impl Applicant {
    fn connect(
        stage: &mut Stage,
        choice: u8,
        (queue_id, controller): (u16, u16),
        terms: &Terms,
    ) -> Self {
        let line = stage.dial();
        stage.lines[line].greet(0, 0);
        let data = caller(HOST, 1, NQN, controller);
        let connect = FabricsType::CONNECT.command(queue(queue_id, 32));
        let answer = stage.call(line, connect, data.as_bytes()).expect("Connect has an answer");
        let controller = answer.completion.result.get() as u16;
        let keys = keys(usize::from(choice % 6 / 2), (choice & 1 == 0).then_some(1));
        let exchange = HostExchange::new(names(), keys, terms.clone(), 1);
        Self { line, controller, has_key: choice % 6 < 2, exchange, heard: Vec::new() }
    }

    /// What an honest host would say to what it has heard.
    fn next_message(&mut self) -> Option<Vec<u8>> {
        let made = match self.heard.first_chunk() {
            Some([1, 1]) => self.exchange.reply(&self.heard).map(Some),
            Some(&SUCCESS_1) => self.exchange.confirm(&self.heard),
            _ => return Some(self.exchange.negotiate()),
        };
        made.unwrap_or_else(|failure| self.exchange.failure(failure))
    }

    fn send(&self, stage: &mut Stage, message: &[u8], in_capsule: bool) {
        let bytes = message.len() as u32;
        let command = FabricsType::AUTH_SEND.command(Authentication::new(bytes));
        stage.lines[self.line].submit(command, bytes, message, in_capsule);
    }

    fn receive(&mut self, stage: &mut Stage, bytes: usize) {
        let command = FabricsType::AUTH_RECEIVE.command(Authentication::new(bytes as u32));
        let answer = stage.call(self.line, command, &vec![0; bytes]);
        let answer = answer.filter(|it| it.completion.status().is_success());
        self.heard = answer.map(|it| it.data).unwrap_or_default();
    }
}

pub fn run(setting: u8, steps: &[Step], terms: Terms) -> Vec<String> {
    let (mut export, mut grant) = (subsystem(vec![namespace(1, 0, 8)]), Grant::default());
    grant.keys.dhchap = Some(keys(0, Some(1)));
    export.grants.insert(names().host, grant);
    export.terms.groups = vec![Group::Null, Group::Ffdhe2048];
    let stage = &mut Stage::new(setting, vec![Drive::new(8)], vec![export]);

    let quick = Terms { groups: vec![Group::Null], ..Terms::default() };
    let mut honest = Applicant::connect(stage, 0, (0, ANY_CONTROLLER), &quick);
    let mut recording = Vec::new();
    for _ in 0..3 {
        let message = honest.next_message().expect("the target has proved itself");
        honest.send(stage, &message, true);
        stage.run(Duration::ZERO);
        if recording.len() < 4 {
            honest.receive(stage, MESSAGE_BYTES);
        }
        recording.extend([message, honest.heard.clone()]);
    }
    stage.demand(honest.line, enable(), &[]);

    let (mut applicants, mut places) = (Vec::new(), [None; 4]);
    for step in steps {
        let (kind, place) = (step.kind % KINDS, &mut places[usize::from(step.who % 4)]);
        if kind == CONNECT {
            let io_queue = (u16::from(step.count), honest.controller);
            let wanted = if step.count % 2 == 1 { io_queue } else { (0, ANY_CONTROLLER) };
            *place = Some(applicants.len());
            applicants.push(Applicant::connect(stage, step.how, wanted, &terms));
        } else if let Some(index) = *place {
            play(stage, &mut applicants[index], step, &recording);
        }
    }
    let status = FabricsType::PROPERTY_GET.command(Property::new(Property::STATUS, 0));
    let flush = Command::new(0, 1, [0.into(); 6]);
    for applicant in &applicants {
        stage.lines[applicant.line].submit(status, 0, &[], false);
        stage.lines[applicant.line].submit(flush, 0, &[], false);
    }
    stage.run(Duration::ZERO);
    // One that has the key may have ended that controller, and no other.
    if applicants.iter().all(|applicant| !applicant.has_key) {
        assert_eq!(stage.demand(honest.line, status, &[]).completion.result, 1);
    }
    stage.finish();
    applicants.iter().map(|applicant| judge(stage, applicant)).collect()
}

fn play(stage: &mut Stage, applicant: &mut Applicant, step: &Step, recording: &[Vec<u8>]) {
    let bytes = step.number.get() % 9000;
    match step.kind % KINDS {
        kind @ (EXCHANGE | SEND) => {
            let message = compose(step, applicant.next_message(), recording, &applicant.heard);
            applicant.send(stage, &message, step.how < 0x80);
            if kind == EXCHANGE {
                stage.run(Duration::ZERO);
                applicant.receive(stage, MESSAGE_BYTES);
            }
        }
        RECEIVE => applicant.receive(stage, bytes as usize),
        COMMAND => {
            // The line gives it an ID of its own, so that every answer can be told apart.
            let mut command = Command::read_from_bytes(&step.body).unwrap();
            command.id = 0.into();
            stage.lines[applicant.line].submit(command, bytes, &[0], step.how & 1 != 0);
        }
        WAIT => stage.run(Duration::from_millis(150) * step.count.into()),
        _ => unreachable!("it has connected"),
    }
}

/// Without the key, nothing succeeds but connecting and authenticating, and that never ends well.
fn judge(stage: &Stage, applicant: &Applicant) -> String {
    let line = &stage.lines[applicant.line];
    let open = [FabricsType::CONNECT, FabricsType::AUTH_SEND, FabricsType::AUTH_RECEIVE].map(Some);
    let mut succeeded = line.answered.iter().filter(|it| it.completion.status().is_success());
    let is_in = succeeded.any(|it| !open.contains(&it.command.fabrics_type()));
    let has_passed = line.heard.iter().any(|message| message.starts_with(&SUCCESS_1));
    assert!(applicant.has_key || !is_in && !has_passed, "a host has got in without its key");
    match line.heard.iter().find(|message| message.starts_with(&[0, 0xf1])) {
        Some(failure) => format!("reason {}", failure[7]),
        None => if is_in { "accepted" } else { "unfinished" }.into(),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (own, wait) = (Step::new(EXCHANGE, 0, OWN), Step::new(WAIT, 0, 0).count(255));
    let recorded = |index: u8| Step::new(EXCHANGE, 4 * index, RECORDED);
    let patched = |place, byte| Step::new(EXCHANGE, 0, PATCHED).number(place).body(&[byte]);
    let echoed = Step::new(EXCHANGE, 0, ECHOED | PATCHED).number(1).body(&[2]);
    let command = Step::new(COMMAND, 0, 0).body(enable().as_bytes());
    let (send, receive) = (Step::new(SEND, 0, 0x80), Step::new(RECEIVE, 0, 0).number(16));
    let plots = [
        (0, 0, vec![own; 6]),
        (0, 1, vec![own, own, command]),
        (0, 2, vec![own; 3]),
        (0, 4, vec![command, own, command, own, command, wait]),
        (0, 5, vec![recorded(0), recorded(2), recorded(4)]),
        (0, 5, vec![own, echoed]),
        (0, 5, vec![patched(10, 0)]),
        (0, 4, vec![own, patched(6, 0)]),
        (0, 4, vec![send, send, receive, wait]),
        (WITH_GROUP, 4, vec![own; 2]),
    ];
    let mut seeds = Vec::new();
    for (setting, choice, plot) in plots {
        for queue_id in [0, 1] {
            let steps = [&[Step::new(CONNECT, 0, choice).count(queue_id)], &plot[..]].concat();
            seeds.push(script::write(FALSE_HOST | setting, &steps));
        }
    }
    seeds
}
