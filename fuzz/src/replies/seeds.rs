//! One rule for each kind of reply, with an application that causes that reply.

use farblock_nvme::tcp::PduKind;

use super::relay::{Aim, DROP, HANG_UP, PATCH, PRECEDE, REPEAT, SHORTEN, SPLIT};
use super::*;
use crate::script::{DATA, HEADER, WIRE};

/// Puts `new` at `place` in a part of the first such reply to such a command.
fn rule(reply: (PduKind, u8, u8), deed: u8, part: u8, place: u32, new: &[u8]) -> Step {
    let (kind, opcode, detail) = reply;
    let step = Step::new(RULE, 0, deed << 4 | part).number(place).count(new.len() as u8 - 1);
    Aim { kind, opcode, detail, spared: 0, more: 0 }.into_step(step.body(new))
}

fn operation(choice: u8, blocks: u8) -> Step {
    Step::new(OPERATION, 0, choice).count(blocks - 1)
}

/// The inputs that the fuzzer starts from. The first tampers with nothing.
pub fn seeds() -> Vec<Vec<u8>> {
    let data = |opcode, detail| (PduKind::TARGET_DATA, opcode, detail);
    let response = |opcode| (PduKind::RESPONSE, opcode, 0xff);
    let patch = |reply, place, new: &[u8]| rule(reply, PATCH, DATA, place, new);
    let header = |reply, place, new: &[u8]| rule(reply, PATCH, HEADER, place, new);
    let (read, write, discover) = (operation(0, 24), operation(1, 48), Step::new(DISCOVER, 0, 0));
    let (wait, news) = (Step::new(WAIT, 0, 0).count(10), |kind| Step::new(NEWS, 0, kind));
    let everything = Vec::from_iter((0..11).map(|choice| operation(choice, 4)));
    let with = |rule: Step| [&[rule], &everything[..]].concat();
    let (read_data, ready) = (data(0x22, 0xff), (PduKind::READY_TO_TRANSFER, 0x21, 0xff));
    let greeting = (PduKind::INITIALIZE_RESPONSE, 0, 0);

    let mut plots = vec![
        [&everything[..], &[write, discover]].concat(),
        vec![header(greeting, 10, &[7, 0, 0, 0x10, 0, 0]), write],
        vec![header(response(0x7f), 8, &[0]), read],
        vec![header((PduKind::RESPONSE, 0x7f, 1), 8, &[1]), read],
        vec![header(response(0x9f), 22, &[4]), read],
        vec![header(response(0x09), 8, &[0]), read],
        vec![header(response(0x0a), 8, &[1, 1]), read],
        vec![header(response(0x18), 22, &[2]), read, wait, wait],
        vec![header(response(0x0c), 8, &[2, 0, 4]), read, news(1), wait],
        vec![header(response(0x21), 22, &[2, 6]), write],
        vec![header(response(0x25), 22, &[0x0a, 5]), operation(3, 1)],
        vec![
            rule(response(0x25), DROP, 0, 0, &[0]),
            header(response(0x21), 22, &[6, 1]),
            operation(3, 1),
        ],
        vec![header(ready, 16, &[0, 2]), write],
        vec![rule(ready, HANG_UP, 0, 0, &[0]), header(response(0xc0), 8, &[1]), write, wait],
        vec![rule(read_data, PATCH, WIRE, 100, &[1]), read],
        vec![rule(read_data, PRECEDE, 0, 0, &[3, 0, 24, 0, 24]).count(24), read],
        vec![patch(data(6, 2), 8, &[7]), read],
        vec![patch(data(6, 3), 1, &[8]), read],
        vec![patch(data(2, 0x0c), 32, &[2]), read, news(2), read, news(0), wait],
        vec![patch(data(2, 0x04), 0, &[1]), read, news(3), wait],
        vec![patch(data(2, 0x80), 8, &[1]), operation(9, 1), news(5), wait],
        vec![patch(data(0x2e, 0xff), 4, &[5, 2]), operation(9, 1), operation(2, 1)],
        vec![patch(data(2, 0x70), 8, &[1]), discover],
    ];
    let deeds = [DROP, REPEAT, SPLIT, SHORTEN];
    plots.extend(deeds.map(|deed| vec![rule(read_data, deed, DATA, 999, &[0]), read]));
    // Where Identify has the fields that the initiator reads.
    let controller = [4, 76, 80, 92, 96, 320, 344, 348, 514, 520, 532, 536, 768, 1792, 1800, 3072];
    plots.extend(controller.map(|place| with(patch(data(6, 1), place, &[1, 1]))));
    plots.extend([0, 8, 24, 38, 64, 74, 92, 99, 128].map(|at| with(patch(data(6, 0), at, &[1]))));
    plots.push(with(patch(data(6, 6), 0, &[1, 1, 1, 1, 1, 0, 0, 0])));
    // The second read of the discovery log is that of its entries.
    plots.extend([0, 32, 256, 512].map(|place| {
        let aim = Aim { kind: PduKind::TARGET_DATA, opcode: 2, detail: 0x70, spared: 1, more: 0 };
        vec![aim.into_step(patch(data(2, 0x70), place, b"::1")), discover]
    }));
    let settings = [0, 0b100_1100, 0b11_1111].into_iter().cycle();
    plots.iter().zip(settings).map(|(plot, setting)| script::write(setting, plot)).collect()
}
