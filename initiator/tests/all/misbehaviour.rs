//! A target that breaks the rules yields an error: never wrong data, a panic or a hang.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use farblock::{Error, Namespace, Options, Status};
use farblock_nvme::admin::{AdminOpcode, Subject};
use farblock_nvme::identify;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::PduKind;
use fastrand::Rng;
use zerocopy::FromBytes;

use crate::fake::{Asked, Fake, Pdu};
use crate::model::start;
use crate::target::Drive;
use crate::{MIB, SECOND, assert_same, connect_with_one_retry, finish, noise, options};

const LENGTH: usize = 16 << 10;

/// Changes the correct answer to the command with this ID.
type Fault = fn(u16, &mut Vec<Pdu>);

fn checked() -> Options {
    options().queues(1).header_digest(true).data_digest(true).keep_alive(SECOND)
}

fn try_connect(fake: &Fake, options: &Options) -> Result<Namespace, Error> {
    finish(Namespace::connect_with(&[fake.url().parse().unwrap()], options))
}

fn success(id: u16) -> Pdu {
    Pdu::response(id, Status::SUCCESS, 0)
}

/// Runs the cases side by side, since most of their time is waiting.
fn each<T: Send>(cases: impl IntoIterator<Item = (impl ToString, T)>, check: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for (name, case) in cases {
            let thread = thread::Builder::new().name(name.to_string());
            thread.spawn_scoped(scope, || check(case)).unwrap();
        }
    });
}

/// A fault that happens once is got over. One that lasts gives an error with these words.
fn survives_once_and_reports_always(opcode: IoOpcode, (fault, words): (Fault, &str)) {
    let drive = Drive::new(1, MIB, 512);
    let fake = Fake::serving(&drive);
    let disk = connect_with_one_retry(&[fake.url()], &checked().deadline(None));
    let attempt = |seed, mut times: usize| {
        fake.script(move |asked, answer| {
            // A write's last answer is left alone.
            let is_first = answer.first().is_some_and(|pdu| pdu.kind != PduKind::RESPONSE);
            if asked.is_io(opcode) && is_first && times > 0 {
                times -= 1;
                fault(asked.id(), answer);
            }
        });
        let data = noise(seed, LENGTH);
        finish(disk.write_at(0, data.clone()))?;
        assert_same(&drive.contents()[..LENGTH], &data);
        finish(disk.read_at(0, LENGTH)).map(|read| assert_same(&read, &data))
    };
    attempt(1, 1).unwrap();
    let error = attempt(2, usize::MAX).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
    if let Error::Protocol(what) = error {
        assert!(what.contains(&format!("{opcode:?} of namespace 1 on queue ")), "{what}");
    }
    attempt(3, 0).unwrap();
}

#[test]
fn a_bad_answer_to_a_read_is_never_taken_for_data() {
    fn junk(id: u16, offset: usize, length: usize) -> Pdu {
        Pdu::data(id, offset, vec![0xee; length])
    }
    let (stranger, early, outside) = ("not in flight", "before all data", "outside the requested");
    let cases: [(_, (Fault, _)); _] = [
        ("data for no command", (|id, it| it[0] = junk(id + 1, 0, LENGTH), stranger)),
        ("data for an earlier one", (|id, it| it[0] = junk(id ^ 0x400, 0, LENGTH), stranger)),
        ("a response for no command", (|_, it| it[1] = success(0xffff), stranger)),
        ("no data", (|_, it| drop(it.remove(0)), early)),
        ("success first", (|_, it| it.reverse(), early)),
        ("short data", (|id, it| it[0] = junk(id, 0, LENGTH - 4), early)),
        ("surplus data", (|id, it| it[0] = junk(id, 0, LENGTH + 4), outside)),
        ("data twice", (|id, it| it.insert(1, junk(id, 0, LENGTH)), outside)),
        (
            "one half twice",
            (|id, it| drop(it.splice(..1, vec![junk(id, 0, LENGTH / 2); 2])), outside),
        ),
        ("data with a gap", (|id, it| it[0] = junk(id, 512, LENGTH - 512), outside)),
        ("less than its header says", (|_, it| it[0].data.truncate(512), "invalid field")),
        ("an R2T", (|id, it| it[0] = Pdu::ready(id, 0, LENGTH), "out of sequence")),
        ("an unknown PDU", (|_, it| it[1].spoil = Some(2), "invalid field")),
        ("a bad header digest", (|_, it| it[0].spoil = Some(24), "header digest")),
        ("a bad data digest", (|_, it| it[0].spoil = Some(1000), "damaged in transit")),
        (
            "short data that claims success",
            (
                |id, it| {
                    *it = vec![junk(id, 0, 512)];
                    it[0].flags.set_success(true);
                },
                early,
            ),
        ),
        (
            "damaged data that claims success",
            (
                |_, it| {
                    it.truncate(1);
                    (it[0].spoil, it[0].flags) = (Some(1000), it[0].flags.with_success(true));
                },
                "damaged in transit",
            ),
        ),
    ];
    each(cases, |case| survives_once_and_reports_always(IoOpcode::READ, case));
}

#[test]
fn a_bad_request_for_a_writes_data_is_never_taken_for_success() {
    let (early, outside) = ("before all data", "outside the requested");
    let cases: [(_, (Fault, _)); _] = [
        ("success in its place", (|id, it| it[0] = success(id), early)),
        ("for no command", (|id, it| it[0] = Pdu::ready(id + 1, 0, LENGTH), "not in flight")),
        ("for nothing", (|id, it| it[0] = Pdu::ready(id, 0, 0), outside)),
        ("for too much", (|id, it| it[0] = Pdu::ready(id, 0, LENGTH + 4), outside)),
        ("with a gap", (|id, it| it[0] = Pdu::ready(id, 512, 512), outside)),
        ("far away", (|id, it| it[0] = Pdu::ready(id, 0xffff_fe00, 1024), outside)),
        ("half, and success", (|id, it| *it = vec![Pdu::ready(id, 0, 512), success(id)], early)),
        ("data in its place", (|id, it| it[0] = Pdu::data(id, 0, vec![0; 512]), "out of sequence")),
    ];
    each(cases, |case| survives_once_and_reports_always(IoOpcode::WRITE, case));
}

#[test]
fn an_answer_that_comes_again_is_not_taken_for_the_next_commands() {
    let drive = Drive::new(1, MIB, 512);
    let fake = Fake::serving(&drive);
    let (disk, data) = (connect_with_one_retry(&[fake.url()], &checked()), noise(1, 1024));
    finish(disk.write_at(0, data.clone())).unwrap();
    let (mut first, mut reads) = (Vec::new(), 0);
    fake.script(move |asked, answer| {
        reads += usize::from(asked.is_io(IoOpcode::READ));
        match reads {
            1 if asked.is_io(IoOpcode::READ) => first.clone_from(answer),
            2 if asked.is_io(IoOpcode::READ) => answer.clone_from(&first),
            _ => {}
        }
    });
    assert_same(&finish(disk.read_at(0, 512)).unwrap(), &data[..512]);
    assert_same(&finish(disk.read_at(512, 512)).unwrap(), &data[512..]);
}

#[test]
fn silence_from_any_step_of_connecting_on_ends_in_an_error() {
    // Gives the number of answers that it took to finish a read.
    let go_silent_after = |answers: usize, options: Options| {
        let (fake, count) =
            (Fake::serving(&Drive::new(1, MIB, 512)), Arc::new(AtomicUsize::new(0)));
        let counted = count.clone();
        fake.script(move |asked, answer| {
            let counts = !asked.is_admin(AdminOpcode::KEEP_ALIVE) && !answer.is_empty();
            if counted.fetch_add(counts.into(), Relaxed) >= answers {
                answer.clear();
            }
        });
        let disk = try_connect(&fake, &options)?;
        finish(disk.read_at(0, 512)).map(|_| count.load(Relaxed))
    };
    let steps = go_silent_after(usize::MAX, options().queues(1)).unwrap();
    assert!(steps > 15);
    each((0..steps).map(|step| (step, step)), |step| {
        match go_silent_after(step, checked().deadline(Some(3 * SECOND))) {
            Err(Error::Unreachable { .. } | Error::Deadline { .. }) => {}
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_target_that_answers_keep_alives_but_not_commands_is_given_up() {
    type Choice = fn(&Asked) -> bool;
    let cases: [(_, Choice); _] = [
        ("connecting a queue", Asked::connects_io_queue),
        ("reads", |it| it.is_io(IoOpcode::READ)),
        ("writes", |it| it.is_io(IoOpcode::WRITE)),
    ];
    each(cases, |is_ignored| {
        let fake = Fake::serving(&Drive::new(1, MIB, 512));
        fake.script(move |asked, answer| answer.retain(|_| !is_ignored(asked)));
        let disk =
            connect_with_one_retry(&[fake.url()], &checked().depth(2).deadline(Some(SECOND)));
        // Each reads its block and writes it. Two at a time, they would outlast the timeout.
        let writes = Vec::from_iter((0..400).map(|block| start(disk.write_at(block * 512, "a"))));
        finish(async {
            for write in writes {
                let outcome = write.await;
                assert!(matches!(outcome, Err(Error::Deadline { .. })), "{outcome:?}");
            }
        });
    });
}

#[test]
fn nonsense_about_a_namespace_is_refused() {
    fn namespace(page: &mut [u8]) -> &mut identify::Namespace {
        FromBytes::mut_from_bytes(page).unwrap()
    }
    type Edit = fn(&mut [u8]);
    let (missing, broken) = ("no namespace 1", "cannot reach");
    let cases: [(_, (_, Edit, _)); _] = [
        (
            "tiny blocks",
            (Subject::NAMESPACE, |it| namespace(it).formats[0].block_shift = 0, missing),
        ),
        (
            "vast blocks",
            (Subject::NAMESPACE, |it| namespace(it).formats[0].block_shift = 99, missing),
        ),
        ("a vast size", (Subject::NAMESPACE, |it| namespace(it).blocks = u64::MAX.into(), missing)),
        ("a short UUID", (Subject::IDENTIFIERS, |it| it[1] = 3, broken)),
        ("an endless list", (Subject::ACTIVE_NAMESPACES, |it| it.fill(1), broken)),
    ];
    each(cases, |(subject, edit, words)| {
        let fake = Fake::serving(&Drive::new(1, MIB, 512));
        fake.script(move |asked, answer| {
            answer
                .iter_mut()
                .take(asked.identifies(subject).into())
                .for_each(|it| edit(&mut it.data))
        });
        let error = try_connect(&fake, &options()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    });
}

/// A thread of the library that has panicked shows as one of these.
#[track_caller]
fn assert_no_panic<T>(outcome: &Result<T, Error>) {
    if let Err(error @ (Error::Closed | Error::System(_))) = outcome {
        panic!("{error}");
    }
}

#[test]
fn seeded_garbage_in_identify_logs_and_properties_gives_an_error_or_the_right_data() {
    let (drive, worked) = (Drive::new(1, MIB, 512), AtomicUsize::new(0));
    let data = noise(1, MIB);
    drive.memory.write(0, &data);
    let try_seed = |seed| {
        let (fake, mut rng) = (Fake::serving(&drive), Rng::with_seed(seed));
        fake.script(move |asked, answer| match &mut answer[..] {
            _ if asked.queue != 0 || rng.u8(..6) > 0 => {}
            [Pdu { data, .. }, _] => {
                let (share, extreme) = (rng.u8(1..), rng.bool());
                for byte in data {
                    if rng.u8(..) < share {
                        *byte = if extreme { 0xff } else { rng.u8(..) };
                    }
                }
            }
            [only] if only.kind == PduKind::RESPONSE && asked.command.fabrics_type().is_none() => {
                *only = Pdu::response(asked.id(), Status::SUCCESS, rng.u64(..) >> rng.u8(..64));
            }
            [only] if only.kind == PduKind::RESPONSE && rng.u8(..4) == 0 => {
                *only = Pdu::response(asked.id(), Status::SUCCESS, rng.u64(..) | 1);
            }
            _ => {}
        });
        let options = checked().deadline(Some(Duration::from_millis(200)));
        assert_no_panic(&finish(farblock::discover(&fake.address().parse().unwrap(), &options)));
        let read = try_connect(&fake, &options).and_then(|disk| finish(disk.read_at(0, LENGTH)));
        assert_no_panic(&read);
        if let Ok(read) = read {
            assert_same(&read, &data[..LENGTH]);
            worked.fetch_add(1, Relaxed);
        }
    };
    each((0..4).map(|part| (part, part)), |part| (part * 30..part * 30 + 30).for_each(try_seed));
    assert!((10..110).contains(&worked.into_inner()));
}

#[test]
fn seeded_faults_on_two_paths_never_give_a_wrong_byte() {
    each((0..4).map(|seed| (format!("seed {seed}"), seed)), |seed| {
        let drive = Drive::new(1, MIB, 512);
        let fakes = [0, 1].map(|path| {
            let (fake, mut rng) = (Fake::serving(&drive), Rng::with_seed(seed * 2 + path));
            fake.script(move |asked, answer| {
                let (id, at) = (asked.id(), rng.usize(..1 << 16));
                let Some(pdu) = answer.first_mut().filter(|_| asked.queue != 0) else { return };
                match rng.u8(..200) {
                    0 => pdu.spoil = Some(at),
                    1 => pdu.cut_after = Some(at % 64),
                    2 => answer.extend_from_within(..),
                    3 => *answer = vec![Pdu::response(id, Status::ANA_TRANSITION, 0)],
                    4 => *answer = vec![Pdu::response(id, Status::INTERNAL_ERROR, 0)],
                    5 => *answer = vec![Pdu::response(id, Status::WRITE_FAULT, 0)],
                    _ => {}
                }
            });
            fake
        });
        let options = checked().queues(2).policy(farblock::Policy::RoundRobin);
        let disk = connect_with_one_retry(
            &fakes.each_ref().map(Fake::url),
            &options.keep_alive(SECOND / 2),
        );
        let (mut rng, mut model, mut verified) = (Rng::with_seed(seed), drive.contents(), 0);
        for _ in 0..12 {
            let part = MIB / 4;
            let writes = Vec::from_iter((0..4).map(|index| {
                let length = rng.usize(1..part);
                let (at, data) =
                    (index * part + rng.usize(..part - length), noise(rng.u64(..), length));
                (at, start(disk.write_at(at as u64, data.clone())), data)
            }));
            for (at, write, data) in writes {
                let mut outcome = finish(write);
                while outcome.is_err() {
                    assert_no_panic(&outcome);
                    outcome = finish(disk.write_at(at as u64, data.clone()));
                }
                model[at..][..data.len()].copy_from_slice(&data);
            }
            assert_same(&drive.contents(), &model);
            let read = finish(disk.read_at(0, MIB));
            assert_no_panic(&read);
            verified += read.map(|read| assert_same(&read, &model)).iter().count();
        }
        assert!(verified > 0);
    });
}
