//! Hosts that between them use every command.

use farblock_nvme::Arguments;
use farblock_nvme::admin::{FeatureId, Features, Identify, Subject};
use farblock_nvme::fabrics::{Configuration, OPCODE, Property};
use farblock_nvme::log::LogId;
use farblock_nvme::nvm::{CopyRange, CopyTo, DatasetRange};
use farblock_nvme::reservation::{Report, ReservationType, Reserve};

use super::*;
use crate::stage::{enable, queue};

const NONE: [U32; 6] = [U32::ZERO; 6];

fn step(who: u8, command: Command, bytes: usize, data: &[u8]) -> Step {
    let Command { opcode, nsid, dwords, .. } = command;
    let mut order =
        Order { opcode, flags: command.flags.fuse(), id: U16::ZERO, nsid, dwords, data: [0; 32] };
    order.data[..data.len()].copy_from_slice(data);
    let how = if data.is_empty() { 0 } else { IN_CAPSULE };
    Step::new(COMMAND, who, how).number(bytes as u32).body(order.as_bytes())
}

fn admin(opcode: AdminOpcode, nsid: u32, arguments: impl Arguments, bytes: usize) -> Step {
    step(0, Command::new(opcode.0, nsid, arguments), bytes, &[])
}

fn log(id: u8, bytes: u32) -> Step {
    let step = admin(AdminOpcode::GET_LOG_PAGE, u32::MAX, GetLogPage::new(LogId(id), 0, bytes), 0);
    Step { how: FITTED, ..step }
}

/// A command on the second connection, over so many blocks.
fn blocks(opcode: IoOpcode, count: u32, fuse: u8) -> Step {
    let mut command = Command::new(opcode.0, 1, BlockRange::new(0, count, Control::new()));
    command.flags.set_fuse(fuse);
    let how = if command.direction() == Direction::None { 0 } else { FITTED };
    Step { how, ..step(1, command, 0, &[]) }
}

/// Host number `host`, with its admin queue on connection `2 * host` and an I/O queue on the next.
fn arrival(host: u8, digests: u8) -> Vec<Step> {
    let (first, second) = (2 * host, 2 * host + 1);
    vec![
        Step::new(GREET, first, digests),
        Step::new(CONNECT, first, host).body(queue(0, 32).as_bytes()),
        step(first, enable(), 0, &[]),
        Step::new(GREET, second, digests).count(7),
        Step::new(CONNECT, second, host).count(first).body(queue(1, 64).as_bytes()),
    ]
}

fn identifying() -> Vec<Step> {
    let identify =
        |(subject, nsid)| admin(AdminOpcode::IDENTIFY, nsid, Identify::new(Subject(subject)), 4096);
    let property = |kind: FabricsType, offset, value| {
        step(0, Command::new(OPCODE, kind.0.into(), Property::new(offset, value)), 0, &[])
    };
    let shutdown = Configuration::STANDARD.with_enable(true).with_shutdown(1).value().into();
    let mut steps = [(0, 1), (1, 0), (2, 0), (3, 1), (5, 1), (6, 0)].map(identify).to_vec();
    steps.extend([0, 8, 0x14, 0x1c].map(|offset| property(FabricsType::PROPERTY_GET, offset, 0)));
    steps.extend([shutdown, 0].map(|value| property(FabricsType::PROPERTY_SET, 0x14, value)));
    steps
}

fn features(ids: &[u8]) -> Vec<Step> {
    let both = |&id: &u8| {
        let nsid = u32::from(id > FeatureId::HOST_ID.0);
        let bytes = if id == FeatureId::HOST_ID.0 { 16 } else { 0 };
        [AdminOpcode::GET_FEATURES, AdminOpcode::SET_FEATURES]
            .map(|opcode| admin(opcode, nsid, Features::new(FeatureId(id), 1), bytes))
    };
    ids.iter().flat_map(both).collect()
}

fn events() -> Vec<Step> {
    let mask = Features::new(FeatureId::EVENT_MASK, 0x900);
    let mut steps = vec![
        admin(AdminOpcode::SET_FEATURES, 0, mask, 0),
        admin(AdminOpcode::EVENT_REQUEST, 0, NONE, 0).count(2),
        Step::new(ANA, 0, 2),
        blocks(IoOpcode::READ, 1, 0),
        Step::new(RECONFIGURE, 0, 4),
        Step::new(WAIT, 0, 0).count(4),
        admin(AdminOpcode::KEEP_ALIVE, 0, NONE, 0),
        admin(AdminOpcode::ABORT, 0, NONE, 0),
        admin(AdminOpcode::FENCE, 0, NONE, 0),
    ];
    steps.extend([1, 2, 3, 4, 5, 0x0c, 0x80].map(|id| log(id, 512)));
    steps
}

fn media() -> Vec<Step> {
    let range = DatasetRange { context: U32::ZERO, blocks: 8.into(), start: 4.into() };
    let listing = |command, list: &[u8]| step(1, command, list.len(), list);
    let deallocate = DatasetManagement::deallocate(1);
    let copy = CopyTo::new(64, 1, Control::new());
    vec![
        Step { how: FITTED | IN_CAPSULE, ..blocks(IoOpcode::WRITE, 2, 0) },
        blocks(IoOpcode::WRITE, 40, 0),
        blocks(IoOpcode::READ, 40, 0),
        blocks(IoOpcode::COMPARE, 4, 0),
        Step { kind: COMMAND | HURRY, ..blocks(IoOpcode::COMPARE, 1, CommandFlags::FIRST) },
        blocks(IoOpcode::WRITE, 1, CommandFlags::SECOND),
        blocks(IoOpcode::WRITE_ZEROES, 9, 0),
        blocks(IoOpcode::VERIFY, 9, 0),
        blocks(IoOpcode::FLUSH, 1, 0),
        listing(Command::new(IoOpcode::DATASET_MANAGEMENT.0, 1, deallocate), range.as_bytes()),
        listing(Command::new(IoOpcode::COPY.0, 1, copy), CopyRange::new(0, 8).as_bytes()),
    ]
}

fn reservations(kind: u8) -> Vec<Step> {
    let reserve = |who, opcode: IoOpcode, action, keys: &[u64]| {
        let arguments = Reserve::new(action, ReservationType(kind));
        step(who, Command::new(opcode.0, 1, arguments), 8 * keys.len(), keys.as_bytes())
    };
    let mut steps = arrival(1, 0);
    steps.extend([
        admin(AdminOpcode::EVENT_REQUEST, 0, NONE, 0),
        reserve(1, IoOpcode::RESERVATION_REGISTER, Reserve::REGISTER, &[0, 1]),
        reserve(3, IoOpcode::RESERVATION_REGISTER, Reserve::REGISTER, &[0, 2]),
        reserve(1, IoOpcode::RESERVATION_ACQUIRE, Reserve::ACQUIRE, &[1, 0]),
        Step { kind: COMMAND | HURRY, ..blocks(IoOpcode::WRITE, 4, 0) },
        reserve(3, IoOpcode::RESERVATION_ACQUIRE, Reserve::PREEMPT_AND_ABORT, &[2, 1]),
        step(3, Command::new(IoOpcode::RESERVATION_REPORT.0, 1, Report::new(256)), 256, &[]),
        reserve(3, IoOpcode::RESERVATION_RELEASE, Reserve::RELEASE, &[2]),
        log(0x80, 64),
        reserve(1, IoOpcode::RESERVATION_REGISTER, Reserve::REGISTER, &[0, 1]),
        reserve(1, IoOpcode::RESERVATION_REGISTER, Reserve::REPLACE, &[1, 3]),
        reserve(3, IoOpcode::RESERVATION_ACQUIRE, Reserve::ACQUIRE, &[2, 0]),
        reserve(3, IoOpcode::RESERVATION_REGISTER, Reserve::UNREGISTER, &[2, 0]),
        reserve(3, IoOpcode::RESERVATION_REGISTER, Reserve::REGISTER, &[0, 2]),
        reserve(1, IoOpcode::RESERVATION_RELEASE, Reserve::CLEAR, &[3]),
    ]);
    steps
}

fn misbehaviour() -> [Vec<Step>; 3] {
    let (write, read) = (blocks(IoOpcode::WRITE, 256, 0), blocks(IoOpcode::READ, 256, 0));
    let (wait, deliver) = (Step::new(WAIT, 0, 0).count(255), Step::new(DELIVER, 1, 0).number(512));
    let damage = |part, place| Step::new(DAMAGE, 1, part).number(place).body(&[9]);
    let in_pieces = vec![
        Step::new(SULK, 1, 1),
        blocks(IoOpcode::WRITE, 3, 0),
        deliver,
        damage(script::WIRE, 100),
        deliver,
        deliver,
        damage(script::DATA, 0),
        Step { how: FITTED | IN_CAPSULE, ..blocks(IoOpcode::WRITE, 1, 0) },
        damage(script::HEADER, 47),
        blocks(IoOpcode::READ, 1, 0),
        Step::new(RAW, 1, 0).count(23).body(&[2, 0, 24, 0, 24]),
    ];
    let stalling = vec![Step::new(SULK, 1, 3), write.count(20), read.count(2), wait];
    let ailing = Step::new(AIL, 0, 0).count(80).number(128);
    let few = |opcode| blocks(opcode, 2, 0).count(5);
    let dying =
        vec![ailing, few(IoOpcode::WRITE), wait, few(IoOpcode::READ), Step::new(CLOSE, 0, 0)];
    [in_pieces, stalling, dying]
}

/// The inputs that the fuzzer starts from.
pub fn seeds() -> Vec<Vec<u8>> {
    let discovery = vec![
        Step::new(GREET, 4, 0),
        Step::new(CONNECT, 4, 4).body(queue(0, 32).as_bytes()),
        step(4, enable(), 0, &[]),
        Step { who: 4, ..log(0x70, 3072) },
    ];
    let settings = [features(&[1, 2, 4, 5, 6]), features(&[7, 0x0a, 0x0f, 0x81, 0x82, 0x83])];
    let by_reader = media().into_iter().map(|step| Step { who: 2 * READER + 1, ..step });
    let reading = arrival(READER, 0).into_iter().chain(by_reader).collect();
    let plots = [identifying(), events(), media(), discovery, reading];
    let plots = plots.into_iter().chain([2, 3, 6].map(reservations));
    let mut seeds = Vec::new();
    for plot in plots.chain(settings).chain(misbehaviour()) {
        for (setting, digests) in [(0, 0), (0b1111, 3)] {
            seeds.push(script::write(setting, &[arrival(0, digests), plot.clone()].concat()));
        }
    }
    seeds
}
