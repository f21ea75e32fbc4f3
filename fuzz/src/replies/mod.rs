//! The initiator's handling of replies and log pages.
//!
//! The real initiator talks to the real target, so it gets as far as it would in earnest. An input
//! says what the application does, and how the `relay` between the two spoils what comes back.

mod relay;
mod seeds;

use std::collections::BTreeMap;
use std::time::Duration;

use farblock::polled::{Completed, Operation};
use farblock::reservation::{Action, Kind, Report};
use farblock::{Address, DiscoveryEntry, Host, NamespaceInfo, Options, Policy};
use farblock_fabric::{Timestamp, Transport};
use farblock_nvme::Command;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::{ReservationType, Reserve};
use farblock_sim::initiator::{self, Discovery, Engine, Subsystem};
use farblock_sim::world::{BLOCK, Drive, Machine, ThreadId};
use farblock_sim::{NQN, namespace, pool, subsystem};
use farblock_target_core::export::NamespaceExport;
use zerocopy::IntoBytes;

use self::relay::Relay;
pub use self::seeds::seeds;
use crate::script::{self, HURRY, Step};
use crate::stage::{ANA_STATES, Stage, listener};

// The kinds of step.
/// The relay gets a rule: see [`relay::Aim`].
const RULE: u8 = 0;
/// The application starts operation `how` on namespace `who`, over `count` more blocks than one
/// from block `number` on. The first such step connects.
const OPERATION: u8 = 1;
const DISCOVER: u8 = 2;
/// Let `count` times 50 ms pass.
const WAIT: u8 = 3;
/// The target has news of kind `how`.
const NEWS: u8 = 4;
const KINDS: u8 = 5;

const BLOCKS: usize = 128;
const DEADLINE: Duration = Duration::from_secs(3);

/// What every block holds, and what a buffer holds before a read.
const CONTENTS: u8 = 0;
const UNREAD: u8 = 0xa5;

/// How far an input has got.
#[derive(Debug, Default)]
pub struct Outcome {
    /// How many operations have succeeded, and how many failed.
    pub operations: (usize, usize),
    /// How many entries discovery has found.
    pub entries: usize,
    /// How many rules have not met their PDU.
    pub idle_rules: usize,
}

/// Plays one input.
pub fn run(input: &[u8]) -> Outcome {
    let (setting, steps) = script::read(input);
    let namespaces = vec![namespace(1, 0, BLOCKS), namespace(2, 1, 8)];
    let drives = vec![Drive::new(BLOCKS), Drive::new(8)];
    let mut stage = Stage::new(setting & 3, drives, vec![subsystem(namespaces.clone())]);
    let mut host = Application::new(&stage, setting);
    for step in steps {
        match (step.kind & !HURRY) % KINDS {
            RULE => host.relay.add_rule(step),
            OPERATION => host.operate(&mut stage, step),
            DISCOVER => host.discover(&mut stage),
            WAIT => host.run(&mut stage, Duration::from_millis(50) * step.count.into()),
            NEWS => make_news(&mut stage, step, &namespaces),
            _ => unreachable!(),
        }
        if step.kind & HURRY == 0 {
            host.run(&mut stage, Duration::ZERO);
        }
    }
    host.run(&mut stage, Duration::from_millis(200));
    host.outcome.idle_rules = host.relay.rules.drain(..).count();
    let outcome = host.finish(&mut stage);
    stage.finish();
    outcome
}

fn make_news(stage: &mut Stage, step: &Step, namespaces: &[NamespaceExport]) {
    match usize::from(step.how % 6) {
        state @ 0..3 => {
            drop(stage.target.set_ana_state(listener(Transport::Tcp), 1, ANA_STATES[state]))
        }
        count @ 3..5 => stage.target.reconfigure(vec![subsystem(namespaces[..count - 2].into())]),
        // Another host clears the reservations. It needs the relay to stand still meanwhile.
        _ if stage.lines.is_empty() => {
            let line = stage.attach("nqn.2026-12.org.example:rival", 9, NQN);
            let command = |opcode: IoOpcode, action| {
                Command::new(opcode.0, 1, Reserve::new(action, ReservationType(0)))
            };
            let register = command(IoOpcode::RESERVATION_REGISTER, Reserve::REGISTER);
            stage.call(line, register, [0u64, 9].as_bytes());
            let clear = command(IoOpcode::RESERVATION_RELEASE, Reserve::CLEAR);
            stage.call(line, clear, 9u64.as_bytes());
        }
        _ => {}
    }
}

/// What is known of an operation that is under way.
struct Expected {
    buffer_bytes: Option<usize>,
    is_read: bool,
    is_report: bool,
}

struct Application {
    relay: Relay,
    options: Options,
    paths: Vec<Address>,
    has_digests: bool,
    threads: Vec<ThreadId>,
    /// `None` once it has ended, too.
    control: Option<(Subsystem<Machine>, ThreadId)>,
    queue: Option<(Engine<Machine>, ThreadId)>,
    discovery: Option<(Discovery<Machine>, ThreadId)>,
    has_submitted: bool,
    open: BTreeMap<u64, Expected>,
    tokens: u64,
    outcome: Outcome,
}

impl Application {
    fn new(stage: &Stage, setting: u8) -> Self {
        let has = |bit: u8| setting >> bit & 1 != 0;
        let options = Options::new()
            .keep_alive(Duration::from_secs(2))
            .deadline(Some(DEADLINE))
            .header_digest(has(2))
            .data_digest(has(3))
            .depth(if has(4) { 2 } else { 32 })
            .policy(if has(5) { Policy::RoundRobin } else { Policy::Failover });
        let paths =
            ["tcp://192.0.2.2", "tcp://192.0.2.3"].into_iter().take(1 + usize::from(has(6)));
        Self {
            relay: Relay::new(stage),
            options,
            paths: paths.map(|path| path.parse().unwrap()).collect(),
            has_digests: has(2) && has(3),
            threads: Vec::new(),
            control: None,
            queue: None,
            discovery: None,
            has_submitted: false,
            open: BTreeMap::new(),
            tokens: 0,
            outcome: Outcome::default(),
        }
    }

    fn spawn(&mut self, stage: &Stage) -> (Machine, ThreadId) {
        let machine = Machine::new(&stage.world, pool(2));
        let id = machine.id;
        self.threads.push(id);
        (machine, id)
    }

    fn run(&mut self, stage: &mut Stage, span: Duration) {
        stage.run_with(span, |stage| self.turn(stage));
    }

    /// Runs until `is_done`, which must not take for ever.
    fn run_until(&mut self, stage: &mut Stage, what: &str, is_done: impl Fn(&Self) -> bool) {
        for milliseconds in (0..19).map(|power| 1 << power) {
            if is_done(self) {
                return;
            }
            self.run(stage, Duration::from_millis(milliseconds));
        }
        panic!("{what} never ends");
    }

    /// Gives a turn to each thread that is due, and says when the next is.
    fn turn(&mut self, stage: &mut Stage) -> Timestamp {
        let (now, mut next) = (stage.now(), self.relay.turn(stage));
        let mut is_due = |thread: ThreadId| {
            let due = stage.world.borrow().due(thread);
            next = next.min(due.max(now));
            due <= now
        };
        self.control.take_if(|(control, thread)| is_due(*thread) && control.turn());
        if let Some((discovery, thread)) = &mut self.discovery
            && is_due(*thread)
            && let Some(found) = discovery.poll()
        {
            self.discovery = None;
            self.outcome.entries += found.iter().flatten().inspect(|it| check_entry(it)).count();
        }
        if let Some((queue, thread)) = &mut self.queue
            && (is_due(*thread) | std::mem::take(&mut self.has_submitted))
        {
            queue.wait_once(farblock_fabric::Timestamp::NEVER);
            next = now;
            Vec::from_iter(std::iter::from_fn(|| queue.completion()))
                .into_iter()
                .for_each(|completed| self.check(completed));
        }
        next
    }

    fn discover(&mut self, stage: &mut Stage) {
        let (machine, thread) = self.spawn(stage);
        let (address, host) = (self.paths[0].clone(), Host::from_id([1; 16]));
        self.discovery =
            Some((initiator::discover(machine, address, &self.options.clone().host(host)), thread));
        self.run_until(stage, "discovery", |it| it.discovery.is_none());
    }

    fn connect(&mut self, stage: &mut Stage) {
        let (machine, thread) = self.spawn(stage);
        let (host, nqn) = (Host::from_id([1; 16]), NQN.parse().unwrap());
        let control =
            Subsystem::connect(machine, self.paths.clone(), host, nqn, self.options.clone());
        self.control = Some((control, thread));
        self.run_until(stage, "connecting", |it| {
            it.control.as_ref().is_none_or(|(control, _)| control.connected().is_some())
        });
        let (machine, thread) = self.spawn(stage);
        self.queue = self.control.as_ref().map(|(control, _)| (control.queue(machine), thread));
    }

    fn operate(&mut self, stage: &mut Stage, step: &Step) {
        if self.control.is_none() {
            self.connect(stage);
        }
        let (Some((control, _)), Some((queue, _))) = (&self.control, &mut self.queue) else {
            return;
        };
        let namespaces = control.namespaces();
        namespaces.iter().for_each(check_namespace);
        let chosen = namespaces.get(usize::from(step.who) % namespaces.len().max(1));
        let (nsid, block) = chosen.map_or((1, BLOCK as u64), |it| (it.id, it.block_size.into()));
        let (offset, length) =
            (u64::from(step.number.get()) * block, (u64::from(step.count) + 1) * block);
        let (choice, durable, key) = (step.how % 11, step.how > 127, 1);
        let bytes = if choice == 3 { 2 * length } else { length }.min(256 << 10) as usize;
        let Some(mut buffer) = queue.buffer(bytes) else { return };
        let (is_read, is_report) = (choice == 0, choice == 2);
        buffer.fill(if is_read || is_report { UNREAD } else { CONTENTS });
        let operation = match choice {
            0 => Operation::Read { offset, buffer },
            1 => Operation::Write { offset, buffer, durable },
            2 => Operation::ReportReservations { buffer },
            3 => Operation::CompareAndWrite { offset, buffer, durable },
            4 => Operation::Flush,
            5 => Operation::Discard { offset, length },
            6 => Operation::WriteZeroes { offset, length, deallocate: durable },
            7 => Operation::Verify { offset, length },
            8 => {
                let sources = vec![0..length, 0..block];
                Operation::Copy { sources, offset: offset + length, durable }
            }
            9 => Operation::Reserve(Action::Register { key }),
            _ => Operation::Reserve(Action::Acquire { key, kind: Kind::WriteExclusive }),
        };
        self.tokens += 1;
        let buffer_bytes = (choice < 4).then_some(bytes);
        self.open.insert(self.tokens, Expected { buffer_bytes, is_read, is_report });
        queue.submit(nsid, operation, self.tokens);
        self.has_submitted = true;
    }

    fn check(&mut self, Completed { token, result, buffer, .. }: Completed) {
        let expected = self.open.remove(&token).expect("an operation has ended twice");
        assert_eq!(buffer.as_ref().map(|it| it.len()), expected.buffer_bytes, "its buffer");
        if let Err(error) = result {
            assert!(!error.to_string().is_empty());
            return self.outcome.operations.1 += 1;
        }
        self.outcome.operations.0 += 1;
        let data = buffer.as_deref().unwrap_or_default();
        if expected.is_report {
            _ = Report::decode(data);
        }
        if expected.is_read {
            let applied = &self.relay.applied;
            let may_be_sent = applied.iter().any(|step| step.body.contains(&UNREAD));
            let has_gap = !may_be_sent && data.chunks(32).any(|part| part == [UNREAD; 32]);
            assert!(!has_gap, "a read has succeeded without its data");
            if self.has_digests && applied.iter().all(relay::is_accident) {
                assert!(data.iter().all(|&byte| byte == CONTENTS), "damage has passed the digests");
            }
        }
    }

    /// Every operation must end, and then the threads, with every buffer back.
    fn finish(mut self, stage: &mut Stage) -> Outcome {
        self.run_until(stage, "an operation", |it| it.open.is_empty());
        self.queue = None;
        self.control.iter().for_each(|(control, _)| control.close());
        self.run_until(stage, "closing", |it| it.control.is_none());
        self.run(stage, Duration::ZERO);
        for thread in self.threads {
            assert_eq!(stage.world.borrow().used_bytes(thread), 0, "a buffer has not come back");
        }
        self.outcome
    }
}

/// What the block device, the mount and the library take for granted.
fn check_namespace(it: &NamespaceInfo) {
    let block = it.block_size;
    let is_sound = block.is_power_of_two()
        && (512..=it.max_transfer_bytes).contains(&block)
        && it.max_transfer_bytes.is_multiple_of(block)
        && it.size_bytes.is_multiple_of(block.into())
        && i64::try_from(it.size_bytes).is_ok()
        && it.physical_block_size.is_power_of_two()
        && [it.physical_block_size, it.discard_granularity].iter().all(|&bytes| bytes >= block)
        && it.max_compare_and_write_bytes.is_multiple_of(block)
        && ![0, u32::MAX].contains(&it.id);
    assert!(is_sound, "{it:?}");
}

/// What `farblock discover` prints can be given back to it, and can't steer a terminal.
fn check_entry(entry: &DiscoveryEntry) {
    let (address, nqn) = (entry.address.to_string(), entry.nqn.to_string());
    assert_eq!(address.parse().as_ref(), Ok(&entry.address));
    assert!(!(address + &nqn).contains(char::is_control), "{entry:?}");
}
