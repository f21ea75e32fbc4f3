//! The target's TCP stream and commands.
//!
//! An input is the doings of hosts on up to eight connections. A bystander uses a subsystem that
//! they are not let into, through the same workers and buffers. `line` checks each PDU that the
//! target sends, and the end of [`run`] checks the rest.

mod seeds;

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::time::Duration;

use farblock_fabric::Transport;
use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, FabricsType};
use farblock_nvme::nvm::{BlockRange, Control, DatasetManagement, IoOpcode};
use farblock_nvme::{Command, CommandFlags, Direction, Nqn};
use farblock_sim::world::{self, BLOCK, Drive};
use farblock_sim::{NQN, namespace, subsystem};
use farblock_target_core::export::{Access, Grant, ReservationStore, SubsystemExport, WriteCache};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

pub use self::seeds::seeds;
use crate::line::Line;
use crate::script::{self, HURRY, Step};
use crate::stage::{ANA_STATES, Stage, caller, listener};

// The kinds of step. `who` is the connection.
/// Connect anew. `how` has the digests, and `count` the alignment.
const GREET: u8 = 0;
/// The body has its arguments. `how` chooses the host and the subsystem, and `count` the connection
/// whose controller an I/O queue joins.
const CONNECT: u8 = 1;
/// The body is an [`Order`], sent `count` more times. It moves `number` bytes.
const COMMAND: u8 = 2;
/// Meet R2T number `count` with `number` bytes.
const DELIVER: u8 = 3;
/// See [`Step::damage`]. It befalls the next PDU.
const DAMAGE: u8 = 4;
/// Send `count` bytes of the body as they are.
const RAW: u8 = 5;
/// With `how`, stop meeting R2Ts (1) or reading (2).
const SULK: u8 = 6;
const CLOSE: u8 = 7;
/// Let `count` times 150 ms pass.
const WAIT: u8 = 8;
/// The operator sets the ANA state `how` for group `count`.
const ANA: u8 = 9;
/// The operator changes the exports to those of `how`.
const RECONFIGURE: u8 = 10;
/// Drive `how` fails `count` of 256 operations, and is slow at `number` of them.
const AIL: u8 = 11;
const KINDS: u8 = 12;

/// In a command's `how`: its data is in its capsule, and its arguments say how much there is.
const IN_CAPSULE: u8 = 1;
const FITTED: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Order {
    opcode: u8,
    /// Those to change.
    flags: u8,
    id: U16,
    nsid: U32,
    dwords: [U32; 6],
    data: [u8; 32],
}

const BLOCKS: usize = 256;
const MOST_COMMANDS: usize = 700;
const SECRET_BLOCKS: usize = 8;
const PRIVATE: &str = "nqn.2026-12.org.example:private";

/// Too long for the damage to one PDU to spell it out.
const BYSTANDER: &str = "nqn.2026-12.org.example:a-bystander-whose-name-no-other-host-can-come-by";

/// The host that may only read, and only the first namespace.
const READER: u8 = 3;

const WRITABLE_DRIVE: usize = 0;
const READ_ONLY_DRIVE: usize = 1;
const STORE_DRIVE: usize = 2;
const PRIVATE_DRIVE: usize = 3;

/// Plays one input. Gives the opcodes that have succeeded, each with whether its queue was for I/O
/// and whether it was fused.
pub fn run(input: &[u8]) -> BTreeSet<(bool, u8, bool)> {
    let (setting, steps) = script::read(input);
    let mut sector = [0; BLOCK];
    fastrand::Rng::with_seed(1).fill(&mut sector);
    let (secret, fixed) = (sector.repeat(SECRET_BLOCKS), [7; 8 * BLOCK]);
    let blank = ReservationStore::blank(namespace(1, 0, 0).uuid);
    let drives = vec![
        Drive::new(BLOCKS),
        Drive::holding(&fixed),
        Drive::holding(&blank),
        Drive::new(SECRET_BLOCKS),
    ];
    let offered = exports(&blank);
    let stage = Stage::new(setting, drives, vary(&offered, setting >> 2));
    let mut hosts = Hosts { stage, offered, lines: [None; 8], commands: 0 };

    let bystander = hosts.stage.attach(BYSTANDER, 0xbb, PRIVATE);
    let whole = BlockRange::new(0, SECRET_BLOCKS as u32, Control::new());
    hosts.stage.demand(bystander, Command::new(IoOpcode::WRITE.0, 1, whole), &secret);
    for step in steps {
        hosts.play(step);
        if step.kind & HURRY == 0 {
            hosts.stage.run(Duration::ZERO);
        }
    }

    let (mut stage, first) = (hosts.stage, bystander + 1);
    if setting & 0x80 == 0 {
        await_answers(&mut stage, first);
    }
    stage.lines[first..].iter_mut().for_each(|line| line.pipe.close(&mut stage.machine));
    let read = Command::new(IoOpcode::READ.0, 1, whole);
    assert!(stage.demand(bystander, read, &[0; SECRET_BLOCKS * BLOCK]).data == secret);
    stage.finish();

    let drive = stage.world.borrow_mut().drives[READ_ONLY_DRIVE].sync_and_read();
    assert!(drive == fixed, "a read-only namespace has changed");
    let mut succeeded = BTreeSet::new();
    for line in &stage.lines[first..] {
        let mut pieces = line.heard.iter().flat_map(|data| data.chunks(128));
        let is_secret = |piece| sector.chunks(128).any(|it| it == piece);
        assert!(!pieces.any(is_secret), "a host has been sent another's data");
        let is_io = binding(line).is_some_and(|(queue_id, _)| queue_id > 0);
        let answers = line.answered.iter().filter(|it| it.completion.status().is_success());
        let reader = caller(&host_name(READER), 0, NQN, 0).host;
        let names_reader =
            |data| ConnectData::ref_from_bytes(data).is_ok_and(|it| it.host == reader);
        if is_io && line.is_orderly && answers.clone().take(1).any(|it| names_reader(&it.data)) {
            answers.clone().skip(1).for_each(|it| check_reading(&it.command));
        }
        succeeded.extend(answers.map(|it| (is_io, it.command.opcode, it.command.flags.fuse() > 0)));
    }
    succeeded
}

fn check_reading(command: &Command) {
    use IoOpcode as Op;
    let is_harmless = match Op(command.opcode) {
        Op::FLUSH => command.nsid != 2,
        Op::READ | Op::COMPARE | Op::VERIFY | Op::RESERVATION_REPORT => command.nsid == 1,
        Op::DATASET_MANAGEMENT => !command.arguments::<DatasetManagement>().attributes.deallocate(),
        _ => false,
    };
    assert!(is_harmless, "{command:?} is beyond its host's grant");
}

/// Once hosts and drives behave, each command is answered or its connection is closed.
fn await_answers(stage: &mut Stage, first: usize) {
    stage.lines.iter_mut().for_each(|line| (line.is_prompt, line.pipe.is_deaf) = (true, false));
    stage.world.borrow_mut().drives.iter_mut().for_each(|drive| drive.slow.0 = 0);
    let unanswered = |stage: &Stage| {
        let lines = stage.lines[first..].iter().filter(|it| it.is_orderly && !it.pipe.is_closed);
        let mut open = lines.flat_map(|line| &line.open).map(|open| open.0);
        open.find(|command| command.opcode != AdminOpcode::EVENT_REQUEST.0)
    };
    for seconds in [0, 1, 30, 90] {
        stage.run(Duration::from_secs(seconds));
        if unanswered(stage).is_none() {
            return;
        }
    }
    panic!("{:?} is never answered", unanswered(stage));
}

/// The IDs of a connection's queue and controller.
fn binding(line: &Line) -> Option<(u16, u16)> {
    let mut connects =
        line.answered.iter().filter(|it| it.command.fabrics_type() == Some(FabricsType::CONNECT));
    let it = connects.find(|it| it.completion.status().is_success())?;
    Some((it.command.arguments::<Connect>().queue_id.get(), it.completion.result.get() as u16))
}

fn exports(blank: &[u8]) -> [SubsystemExport; 2] {
    let (mut first, mut second) =
        (namespace(1, WRITABLE_DRIVE, BLOCKS), namespace(2, READ_ONLY_DRIVE, 8));
    let store = ReservationStore::open(world::backend(STORE_DRIVE), blank, first.uuid);
    first.storage.as_mut().unwrap().reservations = Some(store.unwrap());
    (second.read_only, second.ana_group) = (true, 2);
    let mut own = namespace(1, PRIVATE_DRIVE, SECRET_BLOCKS);
    (own.uuid, own.nguid, own.ana_group) = (uuid::Uuid::from_u128(9), [9; 16], 9);
    let access = Access::Hosts(vec![BYSTANDER.parse().unwrap()]);
    let private = SubsystemExport::new(PRIVATE.parse().unwrap(), "2".into(), access, vec![own]);
    let (mut open, mut grant) = (subsystem(vec![first, second]), Grant::default());
    (grant.read_only, grant.namespaces) = (true, Some([1].into()));
    open.grants.insert(host_name(READER).parse().unwrap(), grant);
    [open, private]
}

fn vary(exports: &[SubsystemExport; 2], choice: u8) -> Vec<SubsystemExport> {
    let mut exports = exports.to_vec();
    let (has, open) = (|bit: u8| choice >> bit & 1 != 0, &mut exports[0]);
    if has(0) {
        open.namespaces[0].write_cache = WriteCache::Back;
    }
    if has(1) {
        open.host_limits.each.iops = NonZeroU64::new(500);
        open.namespaces[0].limits.bytes_per_second = NonZeroU64::new(16 << 20);
    }
    if has(2) {
        open.namespaces.pop();
    }
    if has(3) {
        open.access = Access::Hosts(vec![host_name(0).parse().unwrap()]);
    }
    exports
}

fn host_name(index: u8) -> String {
    format!("nqn.2026-12.org.example:host{index}")
}

struct Hosts {
    stage: Stage,
    offered: [SubsystemExport; 2],
    /// The stage's line for each value of `who`.
    lines: [Option<usize>; 8],
    commands: usize,
}

impl Hosts {
    fn play(&mut self, step: &Step) {
        let (&Step { how, count, .. }, number) = (step, step.number.get());
        let (stage, kind) = (&mut self.stage, (step.kind & !HURRY) % KINDS);
        match kind {
            WAIT => stage.run(Duration::from_millis(150) * count.into()),
            ANA => {
                let (group, state) = (u32::from(count % 2) + 1, ANA_STATES[usize::from(how % 3)]);
                drop(stage.target.set_ana_state(listener(Transport::Tcp), group, state));
            }
            RECONFIGURE => stage.target.reconfigure(vary(&self.offered, how)),
            AIL => {
                let drive = &mut stage.world.borrow_mut().drives[usize::from(how) % PRIVATE_DRIVE];
                (drive.failing, drive.slow) = (count, (number as u8, Duration::from_secs(40)));
            }
            _ => self.play_on_line(kind, step),
        }
    }

    fn play_on_line(&mut self, kind: u8, step: &Step) {
        let (&Step { how, count, .. }, number, stage) = (step, step.number.get(), &mut self.stage);
        let other = self.lines[usize::from(count % 8)].and_then(|it| binding(&stage.lines[it]));
        let place = &mut self.lines[usize::from(step.who % 8)];
        place.take_if(|it| kind == GREET && stage.lines[*it].pipe.is_closed);
        let index = *place.get_or_insert_with(|| stage.dial());
        let line = &mut stage.lines[index];
        match kind {
            GREET => line.greet(how % 4, count),
            CONNECT => {
                let (arguments, _) = Connect::read_from_prefix(&step.body).unwrap();
                let joined = other.filter(|_| arguments.queue_id > 0).map(|it| it.1);
                // With a number it may name any controller, such as the bystander's.
                let controller = joined.unwrap_or(ANY_CONTROLLER) ^ number as u16;
                let discovery = Nqn::discovery();
                let subsystem =
                    [NQN, discovery.as_str(), PRIVATE, "none"][usize::from(how / 4 % 4)];
                let data = caller(&host_name(how % 4), how % 4 + 1, subsystem, controller);
                let command = FabricsType::CONNECT.command(arguments);
                line.submit(command, 1024, data.as_bytes(), how & 0x10 == 0);
            }
            COMMAND => {
                let order: Order = transmute!(step.body);
                let mut command = Command::new(order.opcode, order.nsid.get(), order.dwords);
                command.flags = CommandFlags::from_bits(command.flags.into_bits() ^ order.flags);
                command.id = order.id;
                let bytes = if how & FITTED != 0 { fitted_bytes(&command) } else { number };
                // Large commands count for more, to keep each input quick.
                for _ in 0..=count {
                    if self.commands >= MOST_COMMANDS {
                        break;
                    }
                    line.submit(command, bytes, &order.data, how & IN_CAPSULE != 0);
                    self.commands += 1 + bytes.min(256 << 10) as usize / 8192;
                }
            }
            DELIVER if line.asked.is_empty() => {}
            DELIVER => line.deliver(usize::from(count) % line.asked.len(), number.max(1) as usize),
            DAMAGE => line.damage = Some(*step),
            RAW => {
                line.is_orderly = false;
                line.pipe.send(&step.body[..=usize::from(count % 64)]);
            }
            SULK => (line.is_prompt, line.pipe.is_deaf) = (how & 1 == 0, how & 2 != 0),
            CLOSE => line.pipe.close(&mut stage.machine),
            _ => unreachable!("that step needs no connection"),
        }
    }
}

/// How much data a read, a write, a compare or a Get Log Page names. The last has no namespace here.
fn fitted_bytes(command: &Command) -> u32 {
    match command.direction() == Direction::ToHost && !(1..=2).contains(&command.nsid.get()) {
        true => command.arguments::<GetLogPage>().bytes() as u32,
        false => command.arguments::<BlockRange>().blocks() * BLOCK as u32,
    }
}
