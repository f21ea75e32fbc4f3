//! DH-HMAC-CHAP against a target that changes its mind, or lies.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farblock::{Command, DhchapKey, Error, Namespace, Options, PathState, Status, blocking};
use farblock_nvme::admin::{AdminOpcode, Identify, Subject};
use farblock_nvme::auth::{Group, Hash, Key, Keys, Terms};
use farblock_nvme::fabrics::{Connected, FabricsType};
use farblock_nvme::nvm::IoOpcode;

use crate::fake::{Asked, Fake, Guard, Pdu};
use crate::model::start;
use crate::target::Drive;
use crate::{MIB, SECOND, assert_same, connect, finish, noise, options, wait_until};

pub fn new_keys() -> Keys {
    Keys::new(Key::generate(None), Some(Key::generate(Some(Hash::Sha384))))
}

pub fn guarded(drive: &Drive, keys: &Keys) -> Fake {
    let fake = Fake::serving(drive);
    fake.guard(Guard::new(keys.clone()));
    fake
}

fn with(keys: &Keys) -> Options {
    let options = options().dhchap_key(keys.host.current.reveal().parse().unwrap());
    match &keys.controller {
        Some(key) => options.dhchap_controller_key(key.current.reveal().parse().unwrap()),
        None => options,
    }
}

fn is_auth(asked: &Asked) -> bool {
    matches!(asked.command.fabrics_type(), Some(FabricsType::AUTH_SEND | FabricsType::AUTH_RECEIVE))
}

/// How many exchanges have come as far as the target's verdict.
fn exchanges(fake: &Fake) -> usize {
    fake.seen(|it| it.command.fabrics_type() == Some(FabricsType::AUTH_RECEIVE)).len() / 2
}

fn controllers(fake: &Fake) -> usize {
    BTreeSet::from_iter(fake.seen(|it| it.controller != 0).iter().map(|it| it.controller)).len()
}

/// Expects a refusal with these words, before the target has been asked to do anything.
#[track_caller]
fn is_refused(fake: &Fake, options: &Options, words: &str) {
    let outcome = finish(Namespace::connect_with(&[fake.url().parse().unwrap()], options));
    let Err(error @ Error::Authentication { .. }) = outcome else { panic!("{outcome:?}") };
    assert!(error.to_string().contains(words), "{error}");
    let is_work = |it: &Asked| {
        it.controller != 0
            && !is_auth(it)
            && it.command.fabrics_type() != Some(FabricsType::CONNECT)
    };
    assert_eq!(fake.seen(is_work).len(), 0);
}

/// Has `change` rewrite the target's message with this ID.
fn forge(fake: &Fake, id: u8, change: fn(&mut Vec<u8>)) {
    fake.script(move |asked, answer| {
        if is_auth(asked) && answer[0].data.starts_with(&[1, id]) {
            let mut message = answer[0].data.clone();
            change(&mut message);
            answer[0] = Pdu::data(asked.id(), 0, message);
        }
    });
}

#[test]
fn a_refusal_names_its_cause() {
    let (drive, keys) = (Drive::new(1, MIB, 512), new_keys());
    let fake = guarded(&drive, &keys);
    let stranger = Keys::new(Key::generate(None), None);
    is_refused(&fake, &options(), "none was given");
    is_refused(&fake, &with(&stranger), "refused this host's key");

    // Linux can end the connection before its verdict is out.
    fake.script(|asked, answer| {
        if is_auth(asked) && answer[0].data.starts_with(&[0, 0xf1]) {
            answer[0].cut_after = Some(0);
        }
    });
    is_refused(&fake, &with(&stranger), "hung up instead of accepting this host's key");
    fake.script(|_, _| ());

    fake.guard(Guard::new(Keys { controller: None, ..keys.clone() }));
    is_refused(&fake, &with(&keys), "has no controller key");
    let mut guard = Guard::new(keys.clone());
    guard.terms = Terms { hashes: vec![], ..Terms::default() };
    fake.guard(guard.clone());
    is_refused(&fake, &with(&keys), "no hash in common");
    guard.terms = Terms { groups: vec![], ..Terms::default() };
    fake.guard(guard);
    is_refused(&fake, &with(&keys), "no Diffie-Hellman group in common");

    fake.script(|asked, answer| {
        if asked.command.fabrics_type() == Some(FabricsType::CONNECT) {
            let result = Connected::new().with_secure(true).value().into();
            *answer = vec![Pdu::response(asked.id(), Status::SUCCESS, result)];
        }
    });
    is_refused(&fake, &with(&keys), "does not take secure concatenation");
    is_refused(&fake, &options(), "demands TLS");

    let alone = options().dhchap_controller_key(keys.host.current.reveal().parse().unwrap());
    let outcome = blocking::Namespace::connect_with(&[fake.url().parse().unwrap()], &alone);
    assert!(matches!(outcome, Err(Error::Key(_))), "{outcome:?}");
    assert!(!format!("{alone:?}").contains(&keys.host.current.reveal()[10..30]));
}

#[test]
fn a_target_that_does_not_prove_itself_is_sent_nothing() {
    let (drive, keys) = (Drive::new(1, MIB, 512), new_keys());
    let fake = Fake::serving(&drive);
    is_refused(&fake, &with(&keys), "did not ask for authentication");

    fake.guard(Guard::new(Keys { controller: Some(Key::generate(None).into()), ..keys.clone() }));
    is_refused(&fake, &with(&keys), "failed to prove the controller key");

    fake.guard(Guard::new(keys.clone()));
    let lies: [fn(&mut Vec<u8>); 5] = [
        |success| success[20] ^= 1,
        // It says that it has no proof, that the proof is empty, or that it has one byte.
        |success| success[8] = 0,
        |success| success[6] = 0,
        |success| success[6] = 1,
        |success| success.truncate(16),
    ];
    for lie in lies {
        forge(&fake, 3, lie);
        is_refused(&fake, &with(&keys), "failed to prove the controller key");
    }
    // Success in place of a challenge.
    forge(&fake, 1, |challenge| challenge[1] = 3);
    is_refused(&fake, &with(&keys), "out of turn");
}

#[test]
fn an_io_queue_that_is_lied_to_carries_no_data() {
    let (drive, keys) = (Drive::new(1, MIB, 512), new_keys());
    let fake = guarded(&drive, &keys);
    fake.script(|asked, answer| {
        if asked.queue != 0 && is_auth(asked) && answer[0].data.starts_with(&[1, 3]) {
            answer[0].data[20] ^= 1;
        }
    });
    let disk = connect(&fake.url(), &with(&keys).queues(1).deadline(Some(SECOND)));
    let error = finish(disk.write_at(0, "secret")).unwrap_err();
    assert!(error.to_string().contains("failed to prove the controller key"), "{error}");
    assert_eq!(fake.seen(|it| it.queue != 0 && it.command.fabrics_type().is_none()).len(), 0);
}

#[test]
fn silence_is_accepted_where_nothing_is_to_be_proved() {
    let (drive, keys) = (Drive::new(1, MIB, 512), new_keys());
    let fake = Fake::serving(&drive);
    let one_way = connect(&fake.url(), &with(&Keys { controller: None, ..keys.clone() }));
    one_way.reauthenticate();
    finish(one_way.write_at(0, "one")).unwrap();
    drop(one_way);
    let address = fake.address().parse().unwrap();
    blocking::discover(&address, &with(&keys)).unwrap();
    assert_eq!(exchanges(&fake), 0);

    let mut guard = Guard::new(keys.clone());
    guard.guards_io_queues = false;
    fake.guard(guard);
    blocking::discover(&address, &with(&keys)).unwrap();
    assert_eq!(exchanges(&fake), 1);
    assert_eq!(finish(connect(&fake.url(), &with(&keys)).read_at(0, 3)).unwrap(), "one");
    assert_eq!(exchanges(&fake), 2);
}

#[test]
fn a_load_does_not_notice_that_the_target_wants_authentication_again() {
    let (drive, keys) = (Drive::new(1, 4 * MIB, 512), new_keys());
    let fake = guarded(&drive, &keys);
    let turned_away = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let counts = turned_away.clone();
    fake.script(move |asked, answer| {
        if answer.last().and_then(Pdu::status) == Some(Status::AUTHENTICATION_REQUIRED) {
            counts[usize::from(asked.queue != 0)].fetch_add(1, Relaxed);
        }
    });
    let disk = connect(&fake.url(), &with(&keys).queues(2).depth(8).keep_alive(30 * SECOND));
    let identify = Command::new(AdminOpcode::IDENTIFY.0, 0, Identify::new(Subject::CONTROLLER));
    for (round, &group) in Group::ALL.iter().enumerate() {
        let data = noise(round as u64, 4 * MIB);
        // In the capsule, and too large for it.
        let size = [4 << 10, 32 << 10][round % 2];
        let mut writes = Vec::new();
        for (index, part) in data.chunks(size).enumerate() {
            if index == 50 {
                let mut guard = Guard::new(keys.clone());
                guard.terms = Terms { hashes: vec![Hash::ALL[round % 3]], groups: vec![group] };
                fake.guard(guard);
            }
            writes.push(start(disk.write_at((index * size) as u64, part.to_vec())));
        }
        let admin = || start(async { disk.admin_command(identify, vec![0; 4096]).await.map(drop) });
        writes.extend([admin(), admin(), admin()]);
        writes.into_iter().for_each(|write| finish(write).unwrap());
        assert_same(&drive.contents(), &data);
        assert_same(&finish(disk.read_at(0, 4 * MIB)).unwrap(), &data);
    }
    assert!(turned_away.iter().all(|count| count.load(Relaxed) >= Group::ALL.len()));
    assert_eq!(controllers(&fake), 1);
    // However many commands were turned away, each queue has authenticated once a round.
    assert!(exchanges(&fake) <= 3 * (1 + Group::ALL.len()), "{}", exchanges(&fake));
}

#[test]
fn a_target_that_is_never_satisfied_yields_an_error() {
    let (drive, keys) = (Drive::new(1, MIB, 512), new_keys());
    let fake = guarded(&drive, &keys);
    let disk = connect(&fake.url(), &with(&keys).deadline(None));
    fake.script(|asked, answer| {
        if asked.is_io(IoOpcode::READ) || asked.identifies(Subject(0x77)) {
            *answer = vec![Pdu::response(asked.id(), Status::AUTHENTICATION_REQUIRED, 0)];
        }
    });
    let identify = Command::new(AdminOpcode::IDENTIFY.0, 0, Identify::new(Subject(0x77)));
    let admin = finish(disk.admin_command(identify, vec![0; 4096])).map(drop);
    for outcome in [admin, finish(disk.read_at(0, 512)).map(drop)] {
        assert!(matches!(outcome, Err(Error::Status(Status::AUTHENTICATION_REQUIRED))));
    }
}

#[test]
fn key_files_change_under_a_connection() {
    let (drive, keys) = (Drive::new(1, MIB, 512), Keys { controller: None, ..new_keys() });
    let (fake, folder) = (guarded(&drive, &keys), tempfile::tempdir().unwrap());
    let file = folder.path().join("key");
    farblock_fabric::key_file::create(&file, &keys.host.current).unwrap();
    let key = DhchapKey::from_file(&file).unwrap();
    let disk = connect(&fake.url(), &options().queues(2).dhchap_key(key.clone()));
    wait_until("every queue to authenticate", || exchanges(&fake) == 3);

    // The file is caught between an editor's steps.
    fs::write(&file, "").unwrap();
    disk.reauthenticate();
    wait_until("every queue to authenticate again", || exchanges(&fake) == 6);
    finish(disk.write_at(0, "old")).unwrap();
    assert!(key.warning().unwrap().contains("last good key"));
    assert_eq!(controllers(&fake), 1);

    // The target is the first to have the new key.
    let keys = Keys::new(Key::generate(None), None);
    fake.guard(Guard::new(keys.clone()));
    let held = start(disk.write_at(0, "new"));
    wait_until("the path to name the cause", || {
        let path = &disk.paths()[0];
        let error = path.error.as_deref().unwrap_or_default();
        path.state == PathState::Connecting && error.contains("refused this host's key")
    });
    wait_until("it to try again", || controllers(&fake) > 2);
    fs::write(&file, keys.host.current.reveal()).unwrap();
    finish(held).unwrap();
    assert_eq!(&drive.contents()[..3], b"new");
}
