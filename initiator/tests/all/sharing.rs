//! Compare-and-write, Copy and Verify, and hosts that write parts of one block.

use std::time::Duration;

use farblock::{Error, Namespace, Status, blocking};
use farblock_nvme::admin::Subject;
use farblock_nvme::identify;
use farblock_nvme::nvm::{CopyTo, IoOpcode};
use zerocopy::FromBytes;

use crate::fake::{Asked, Fake, Pdu};
use crate::model::start;
use crate::relay::Relay;
use crate::target::{Drive, NQN, Target};
use crate::{MIB, SECOND, TIMEOUT, assert_same, connect, finish, host, noise, wait_until};

const OLD: [u8; 512] = [0; 512];
const NEW: [u8; 512] = [0x3c; 512];

fn served(bytes: usize) -> Target {
    Target::serving(&[(NQN, &[&Drive::new(1, bytes, 512)])])
}

/// A target that says that it has every command, and gives I/O the status that `answer` names.
pub fn scripted(mut answer: impl FnMut(&Asked) -> Option<u16> + Send + 'static) -> Fake {
    answering(move |asked, pdus| {
        if let Some(status) = answer(asked) {
            *pdus = vec![Pdu::response(asked.id(), Status::from_bits(status), 0)];
        }
    })
}

/// The same, where `answer` may change all that is sent for an I/O command.
fn answering(mut answer: impl FnMut(&Asked, &mut Vec<Pdu>) + Send + 'static) -> Fake {
    let fake = Fake::serving(&Drive::new(1, MIB, 512));
    fake.script(move |asked, pdus| {
        if asked.identifies(Subject::CONTROLLER) {
            let it = identify::Controller::mut_from_bytes(&mut pdus[0].data).unwrap();
            it.commands = it.commands.with_compare(true).with_reservations(true).with_copy(true);
            (it.fused, it.copy_formats) = (1.into(), 1.into());
        } else if asked.identifies(Subject::NAMESPACE) {
            let it = identify::Namespace::mut_from_bytes(&mut pdus[0].data).unwrap();
            (it.reservations, it.copy_ranges_less_one) = (0x7e, 2);
            (it.max_copy_range_blocks, it.max_copy_blocks) = (4.into(), 10.into());
        } else if asked.queue != 0 && !asked.connects_io_queue() {
            answer(asked, pdus);
        }
    });
    fake
}

#[test]
fn a_pair_writes_only_over_what_it_expects_even_on_the_shallowest_queue() {
    let target = served(MIB);
    let disk = connect(&target.url(1), &host(1).depth(1).data_digest(true));
    let most = disk.info().unwrap().max_compare_and_write_bytes as usize;
    let (zeroes, data) = (vec![0; most], noise(1, most));
    finish(disk.compare_and_write(512, &zeroes, &data)).unwrap();
    let mut nearly = data.clone();
    nearly[most - 1] ^= 1;
    let swap = |offset, old: &[u8], new: &[u8]| finish(disk.compare_and_write(offset, old, new));
    assert!(matches!(swap(512, &nearly, &zeroes), Err(Error::Miscompare)));
    assert!(matches!(swap(1, &OLD, &NEW), Err(Error::Unaligned { .. })));
    assert!(matches!(swap(0, &[0; 100], &[1; 100]), Err(Error::Unaligned { .. })));
    assert!(matches!(swap(MIB as u64, &OLD, &NEW), Err(Error::OutOfRange { .. })));
    let large = vec![0; most + 512];
    for (old, new) in [(&large[..], &large[..]), (&OLD, &large[..1536]), (&[], &[])] {
        assert!(matches!(swap(0, old, new), Err(Error::Unsupported(_))));
    }
    assert_same(&target.drive().contents()[..most + 1024], &[&OLD, &data[..], &OLD].concat());
}

#[test]
fn a_write_to_part_of_a_block_keeps_what_another_host_wrote_after_its_read() {
    let target = served(MIB);
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &host(1).keep_alive(10 * TIMEOUT));
    relay.hold_from(&NEW[..100]);
    let write = start(disk.write_at(10, NEW[..100].to_vec()));
    wait_until("the block is on its way back", || relay.holds(&NEW[..100]));
    target.drive().memory.write(0, b"other host");
    relay.let_go();
    finish(write).unwrap();
    assert_same(&target.drive().contents()[..111], &[b"other host", &NEW[..100], &[0]].concat());
}

#[test]
fn a_pair_that_is_lost_is_never_sent_again_and_cannot_land_after_its_report() {
    let target = served(MIB);
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &host(1).keep_alive(10 * TIMEOUT));
    finish(disk.read_at(0, 512)).unwrap();
    relay.hold();
    let pair = start(disk.compare_and_write(0, &OLD, &NEW));
    wait_until("the pair is on its way", || relay.holds(&NEW));
    let stranded = relay.strand();
    relay.lead_to(&target);
    assert!(matches!(finish(pair), Err(Error::OutcomeUnknown)));
    stranded.release();
    assert_eq!(finish(disk.read_at(0, 512)).unwrap(), OLD[..]);
}

#[test]
fn a_pair_that_is_in_doubt_at_the_deadline_holds_later_writes_back() {
    let fake = scripted(|_| None);
    let relay = Relay::to_port(fake.port);
    let hasty = host(1).keep_alive(10 * TIMEOUT).deadline(Some(Duration::from_millis(100)));
    let disk = connect(&relay.url(1), &hasty);
    let reads = |disk: &Namespace| finish(disk.read_at(0, 512)).is_ok();
    wait_until("it reads", || reads(&disk));
    relay.hold();
    let pair = start(disk.compare_and_write(0, &OLD, &NEW));
    wait_until("the pair is on its way", || relay.holds(&NEW));
    let _stranded = relay.strand();
    assert!(matches!(finish(pair), Err(Error::OutcomeUnknown)));
    relay.lead_to_port(fake.port);
    wait_until("it reads again", || reads(&disk));
    let error = finish(disk.write_at(0, NEW.to_vec())).unwrap_err().to_string();
    assert!(error.contains("could still land"), "{error}");
}

#[test]
fn a_write_to_part_of_a_block_starts_again_when_its_pair_is_lost() {
    let target = served(MIB);
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &host(1).keep_alive(10 * TIMEOUT));
    relay.hold_from(&NEW[..100]);
    let write = start(disk.write_at(10, NEW[..100].to_vec()));
    wait_until("the pair is on its way", || relay.holds(&NEW[..100]));
    let stranded = relay.strand();
    target.drive().memory.write(0, b"other host");
    relay.lead_to(&target);
    finish(write).unwrap();
    stranded.release();
    assert_same(&target.drive().contents()[..111], &[b"other host", &NEW[..100], &[0]].concat());
}

#[test]
fn a_pair_is_sent_again_only_after_an_answer_that_proves_that_it_did_nothing() {
    let failed = |status| Some(Error::Status(Status::from_bits(status)).to_string());
    let cases = [
        ([0x302, 0x009], None),
        ([0x009, 0x022], None),
        ([0x000, 0x006], failed(0x006)),
        ([0x01b, 0x009], failed(0x01b)),
        ([0x009, 0x083], Some(Error::ReservationConflict.to_string())),
    ];
    for (statuses, error) in cases {
        let mut first_try = statuses.into_iter();
        let fake = scripted(move |_| first_try.next().or(Some(0)));
        let disk = connect(&fake.url(), &host(1).keep_alive(60 * SECOND));
        let outcome = finish(disk.compare_and_write(0, &OLD, &NEW));
        assert_eq!(outcome.err().map(|error| error.to_string()), error);
        // Its answer comes after those of all that was sent before.
        finish(disk.flush()).unwrap();
        let sent = fake.seen(|it| it.is_io(IoOpcode::COMPARE) || it.is_io(IoOpcode::WRITE));
        let sent =
            Vec::from_iter(sent.iter().map(|it| (it.command.opcode, it.command.flags.fuse())));
        assert_eq!(sent, [(0x05, 1), (0x01, 2)].repeat(if error.is_some() { 1 } else { 2 }));
    }
}

#[test]
fn a_conflict_is_reported_by_a_target_that_keeps_the_compare_until_the_next_command() {
    let mut kept = None;
    let fake = answering(move |asked, pdus| {
        if asked.is_io(IoOpcode::COMPARE) {
            (kept, *pdus) = (Some(asked.id()), vec![]);
        } else if asked.is_io(IoOpcode::WRITE) {
            *pdus = vec![Pdu::response(asked.id(), Status::RESERVATION_CONFLICT, 0)];
        } else {
            pdus.extend(kept.take().map(|id| Pdu::response(id, Status::FUSED_PARTNER_MISSING, 0)));
        }
    });
    let disk = connect(&fake.url(), &host(1).depth(1).keep_alive(10 * TIMEOUT));
    for _ in 0..2 {
        assert!(matches!(finish(disk.write_at(1, "part")), Err(Error::ReservationConflict)));
    }
    assert_eq!(fake.seen(Asked::connects_io_queue).len(), 1);
}

#[test]
fn a_copy_gathers_any_number_of_sources_of_any_size() {
    let target = served(96 * MIB);
    let disk = blocking::Namespace::from(connect(&target.url(1), &host(1)));
    let mut expected = noise(1, 96 * MIB);
    target.drive().memory.write(0, &expected);
    let small = (0..600).map(|index| index * 4096..index * 4096 + index % 4 * 512).rev();
    let sources = Vec::from_iter(small.chain([512..40 * MIB, 95 * MIB..96 * MIB]));
    let data = sources.iter().map(|source| &expected[source.clone()]).collect::<Vec<_>>().concat();
    let wide = sources.iter().map(|source| source.start as u64..source.end as u64);
    disk.copy(wide, 40 << 20).unwrap();
    expected[40 * MIB..][..data.len()].copy_from_slice(&data);

    let refusal = |source, to| disk.copy([8192..8704, source], to).unwrap_err();
    assert!(refusal(512..1024, 0).to_string().contains("overlaps"));
    assert!(matches!(refusal(4096..4097, 0), Error::Unaligned { .. }));
    assert!(matches!(refusal(4095..4607, 0), Error::Unaligned { .. }));
    assert!(matches!(refusal(96 << 20..97 << 20, 1 << 20), Error::OutOfRange { .. }));
    assert!(matches!(refusal(0..512, (96 << 20) - 512), Error::OutOfRange { .. }));
    disk.copy([], 0).unwrap();
    assert_same(&target.drive().contents(), &expected);

    disk.verify(1, (96 << 20) - 1).unwrap();
    assert!(matches!(disk.verify(1, 96 << 20), Err(Error::OutOfRange { .. })));
}

#[test]
fn a_copy_is_split_at_each_of_the_targets_limits() {
    let fake = scripted(|_| Some(0));
    let disk = connect(&fake.url(), &host(1));
    let blocks = [0..1, 2..3, 4..5, 6..7, 10..29];
    finish(disk.copy(blocks.map(|it| it.start * 512..it.end * 512), 100 * 512)).unwrap();
    finish(disk.flush()).unwrap();
    let sent = fake.seen(|it| it.is_io(IoOpcode::COPY)).into_iter();
    let sent =
        sent.map(|it| it.command.arguments::<CopyTo>()).map(|it| (it.start.get(), it.ranges()));
    // At most 3 ranges, 4 blocks in each, and 10 in all: 1+1+1, 1+4+4, 4+4+2, 1.
    assert_eq!(Vec::from_iter(sent), [(100, 3), (103, 3), (112, 3), (122, 1)]);
}

#[test]
fn a_target_without_these_commands_is_not_sent_them() {
    let fake = Fake::serving(&Drive::new(1, MIB, 512));
    let disk = blocking::Namespace::from(connect(&fake.url(), &host(1)));
    let outcomes = [
        disk.compare_and_write(0, &OLD, &NEW),
        disk.copy([0..512, 512..1024], 4096),
        disk.verify(0, 512),
        disk.reservations().map(drop),
    ];
    assert!(outcomes.iter().all(|it| matches!(it, Err(Error::Unsupported(_)))), "{outcomes:?}");
    disk.write_at(1, b"part").unwrap();
    assert_eq!(finish(Namespace::from(disk).read_at(0, 6)).unwrap(), "\0part\0");
}
