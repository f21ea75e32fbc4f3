//! What stands between the initiator and the real target, and tampers with the target's replies.

use std::collections::BTreeMap;

use farblock_fabric::io::{Accepted, Io, Sockets};
use farblock_fabric::{Timestamp, Transport};
use farblock_nvme::Command;
use farblock_nvme::tcp::{CommandPdu, PduKind, ResponsePdu, Transfer};
use farblock_sim::pool;
use farblock_sim::world::Machine;
use zerocopy::IntoBytes;

use crate::pipe::{Pdu, Pipe};
use crate::script::{Step, WIRE};
use crate::stage::{Stage, listener};

// What a rule does to a PDU. It is the upper half of a step's `how`.
/// See [`Step::damage`].
pub const PATCH: u8 = 0;
pub const DROP: u8 = 1;
/// The copy is patched.
pub const REPEAT: u8 = 2;
/// Data goes in two PDUs, cut at `number`, and the second is patched.
pub const SPLIT: u8 = 3;
/// Only the first of those is sent.
pub const SHORTEN: u8 = 4;
/// `count` bytes of the body come first.
pub const PRECEDE: u8 = 5;
pub const HANG_UP: u8 = 6;
const DEEDS: u8 = 7;

/// Which PDUs a rule is for. It is the end of the step's body.
#[derive(Clone, Copy)]
pub struct Aim {
    pub kind: PduKind,
    /// The opcode of their command, plus 0x20 on an I/O queue.
    pub opcode: u8,
    /// The first byte of its arguments, or 0xff for any.
    pub detail: u8,
    /// How many to let pass first.
    pub spared: u8,
    /// How many more than one to tamper with.
    pub more: u8,
}

impl Aim {
    pub fn into_step(self, mut step: Step) -> Step {
        let Self { kind, opcode, detail, spared, more } = self;
        step.body[59..].copy_from_slice(&[kind.0, opcode, detail, spared, more]);
        step
    }

    fn of(step: &Step) -> Self {
        let [.., kind, opcode, detail, spared, more] = step.body;
        Self { kind: PduKind(kind), opcode, detail, spared: spared % 8, more: more % 16 }
    }
}

struct Connection {
    host: Pipe,
    target: Pipe,
    is_io: bool,
    /// By ID.
    commands: BTreeMap<u16, Command>,
}

pub struct Relay {
    machine: Machine,
    connections: Vec<Connection>,
    pub rules: Vec<(Aim, Step)>,
    /// The rules that have been applied.
    pub applied: Vec<Step>,
}

impl Relay {
    pub fn new(stage: &Stage) -> Self {
        let (connections, rules, applied) = Default::default();
        Self { machine: Machine::new(&stage.world, pool(1)), connections, rules, applied }
    }

    pub fn add_rule(&mut self, step: &Step) {
        self.rules.push((Aim::of(step), *step));
    }

    /// Does what there is to do and gives the present, or else never.
    pub fn turn(&mut self, stage: &mut Stage) -> Timestamp {
        if stage.strays.is_empty() && stage.world.borrow().due(self.machine.id) > stage.now() {
            return Timestamp::NEVER;
        }
        let Self { machine, connections, rules, applied } = self;
        while machine.event().is_some() {}
        machine.poll(Timestamp::NEVER);
        for incoming in stage.strays.drain(..) {
            let Accepted::Tcp(stream) = incoming.origin else { unreachable!("every path is TCP") };
            let host = Pipe::new(machine.add_socket(stream, 0).unwrap());
            let target = Pipe::new(
                machine
                    .connect_socket(listener(Transport::Tcp).socket, Default::default(), 0)
                    .unwrap(),
            );
            connections.push(Connection { host, target, is_io: false, commands: BTreeMap::new() });
        }
        connections.retain_mut(|connection| {
            connection.pass_commands(machine);
            for pdu in connection.target.receive(machine) {
                let rule = connection.choose(&pdu, rules);
                applied.extend(rule);
                match rule {
                    Some(step) => tamper(&step, pdu, &mut connection.host, machine),
                    None => connection.host.send(&pdu.encode()),
                }
            }
            let is_over = connection.host.is_closed || connection.target.is_closed;
            for pipe in [&mut connection.host, &mut connection.target] {
                if is_over { pipe.close(machine) } else { pipe.flush(machine) }
            }
            !is_over
        });
        stage.now()
    }
}

impl Connection {
    fn pass_commands(&mut self, machine: &mut Machine) {
        for pdu in self.host.receive(machine) {
            if pdu.kind() == PduKind::COMMAND {
                let command = pdu.read::<CommandPdu>().command;
                // The first is a Connect, which has the queue's ID there.
                self.is_io |= self.commands.is_empty() && command.dwords[0].get() >> 16 != 0;
                self.commands.insert(command.id.get(), command);
            }
            self.target.send(&pdu.encode());
        }
    }

    /// The first rule that wants this PDU.
    fn choose(&self, pdu: &Pdu, rules: &mut Vec<(Aim, Step)>) -> Option<Step> {
        let command = match pdu.kind() {
            PduKind::RESPONSE => self.commands.get(&pdu.read::<ResponsePdu>().completion.id.get()),
            PduKind::TARGET_DATA | PduKind::READY_TO_TRANSFER => {
                self.commands.get(&pdu.read::<Transfer>().command_id.get())
            }
            _ => None,
        };
        let index = rules.iter_mut().position(|(aim, _)| {
            let suits = |command: &Command| {
                aim.opcode == command.opcode.wrapping_add(0x20 * u8::from(self.is_io))
                    && [0xff, command.dwords[0].get() as u8].contains(&aim.detail)
            };
            let is_meant = aim.kind == pdu.kind() && command.is_none_or(suits);
            let is_hit = is_meant && aim.spared == 0;
            aim.spared = aim.spared.saturating_sub(is_meant.into());
            is_hit
        })?;
        let (aim, step) = rules[index];
        match aim.more {
            0 => _ = rules.remove(index),
            _ => rules[index].0.more -= 1,
        }
        Some(step)
    }
}

/// Whether a network could do that by chance, so that digests must catch it.
pub fn is_accident(step: &Step) -> bool {
    match deed(step) {
        PATCH => (step.how & 0xf) % 3 == WIRE,
        deed => deed == HANG_UP,
    }
}

fn deed(step: &Step) -> u8 {
    (step.how >> 4) % DEEDS
}

fn tamper(step: &Step, pdu: Pdu, host: &mut Pipe, machine: &mut Machine) {
    let patch = Step { how: step.how & 0xf, ..*step };
    match deed(step) {
        DROP => {}
        REPEAT => host.send(&[pdu.encode(), patch.damage(pdu)].concat()),
        SPLIT | SHORTEN if pdu.kind() == PduKind::TARGET_DATA && pdu.data.len() > 1 => {
            let cut = 1 + step.number.get() as usize % (pdu.data.len() - 1);
            let part = |offset: usize, data: &[u8], is_last: bool| {
                let mut header: Transfer = pdu.read();
                (header.offset, header.length) =
                    ((offset as u32).into(), (data.len() as u32).into());
                header.common.flags = if is_last { header.common.flags } else { 0.into() };
                Pdu::new(pdu.kind(), header.as_bytes(), data.into(), pdu.digests)
            };
            host.send(&part(0, &pdu.data[..cut], deed(step) == SHORTEN).encode());
            if deed(step) == SPLIT {
                host.send(&patch.damage(part(cut, &pdu.data[cut..], true)));
            }
        }
        PRECEDE => host.send(&[&step.body[..usize::from(step.count % 59)], &pdu.encode()].concat()),
        HANG_UP => host.close(machine),
        _ => host.send(&patch.damage(pdu)),
    }
}
