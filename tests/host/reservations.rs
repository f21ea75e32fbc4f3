//! The rules of reservations, command by command.

use std::fs;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::tcp::memory_target;
use farblock_tests::raw::{Data, Report, Sharer, block_command, command, copy_sources, fused};
use farblock_tests::{MIB, NQN, Scratch, Serve, Target};

const INVALID_FIELD: u16 = 0x02;

const CONFLICT: u16 = 0x83;

const IGNORE_KEY: u32 = 1 << 3;

/// Hosts with the keys 1, 2 and 3, of which the first holds `kind` unless that is 0.
fn registrants(target: &Target, kind: u8) -> [Sharer; 3] {
    let mut hosts = [1, 2, 3].map(|key| {
        let mut host = Sharer::connect(target.tcp(), &format!("host-{key}"));
        assert_eq!(host.register(key), 0);
        host
    });
    if kind != 0 {
        assert_eq!(hosts[0].acquire(1, kind), 0);
    }
    hosts
}

/// The generation, the type, the keys and the holders' keys.
fn state(host: &mut Sharer) -> (u32, u8, Vec<u64>, Vec<u64>) {
    let Report { generation, kind, keys, .. } = host.report();
    let holders = keys.iter().filter(|it| it.1).map(|it| it.0).collect();
    (generation, kind, keys.iter().map(|it| it.0).collect(), holders)
}

fn file_target(scratch: &Scratch) -> (String, Serve) {
    let file = scratch.file("disk", pattern(1, MIB));
    let serve =
        Serve::namespace(&format!("path = '{file}'\nblock_size = 512\nwrite_cache = 'back'"));
    (file, serve)
}

/// Tries every I/O command, and expects what `rights` allows: `rw`, `r` or nothing.
fn assert_rights(host: &mut Sharer, file: &str, rights: &str, who: &str) {
    let before = fs::read(file).unwrap();
    let (old, new) = (Data::InCapsule(&before[..512]), before[..512].iter().map(|it| !it));
    let (new, sources) = (Vec::from_iter(new), copy_sources(&[(0, 1)]));
    let unused = [0u32, 8, 64, 0].map(u32::to_le_bytes).concat();
    let one = |opcode, start| block_command(opcode, start, 1);
    for (needs, name, command, data) in [
        ('r', "Read", one(IoOpcode::READ, 0), Data::Expect(512)),
        ('r', "Compare", one(IoOpcode::COMPARE, 0), old),
        ('r', "Verify", one(IoOpcode::VERIFY, 0), Data::None),
        ('w', "Write", one(IoOpcode::WRITE, 1), Data::InCapsule(&new)),
        ('w', "Write by R2T", one(IoOpcode::WRITE, 2), Data::OnRequest(&new)),
        ('w', "Write Zeroes", one(IoOpcode::WRITE_ZEROES, 3), Data::None),
        ('w', "Flush", command(0x00, 1, &[]), Data::None),
        ('w', "Deallocate", command(0x09, 1, &[0, 4]), Data::InCapsule(&unused)),
        ('w', "Copy", command(0x19, 1, &[4]), Data::InCapsule(&sources)),
    ] {
        let expected = if rights.contains(needs) { 0 } else { CONFLICT };
        assert_eq!(host.queue.execute(command, data).code(), expected, "{name} by {who}");
    }
    let pair = host.queue.statuses([
        (fused(1, one(IoOpcode::COMPARE, 0)), old),
        (fused(2, one(IoOpcode::WRITE, 0)), Data::InCapsule(&new)),
    ]);
    if rights.contains('w') {
        assert_eq!(pair, [0, 0], "a fused pair by {who}");
        // So that the next host's commands have something to change.
        host.queue.write(0, &pattern(new[0].into(), 64 << 10)).result();
    } else {
        assert!(pair.contains(&CONFLICT) && !pair.contains(&0), "{pair:x?} for {who}");
        assert_same(&fs::read(file).unwrap(), &before);
    }
}

#[test]
fn every_command_follows_the_conflict_table() {
    let scratch = Scratch::new();
    let (file, serve) = file_target(&scratch);
    let target = serve.start();
    let mut stranger = Sharer::connect(target.tcp(), "stranger");
    for (kind, of_registrant, of_stranger) in [
        (0, "rw", "rw"),
        (1, "r", "r"),
        (2, "", ""),
        (3, "rw", "r"),
        (4, "rw", ""),
        (5, "rw", "r"),
        (6, "rw", ""),
    ] {
        let [mut holder, mut registrant, _] = registrants(&target, kind);
        for (host, rights, who) in [
            (&mut holder, "rw", "the holder"),
            (&mut Sharer::connect(target.tcp(), "host-1"), "rw", "the holder's second controller"),
            (&mut registrant, of_registrant, "a registrant"),
            (&mut stranger, of_stranger, "a stranger"),
        ] {
            assert_rights(host, &file, rights, &format!("{who} under type {kind}"));
            assert_eq!(host.report().kind, kind);
        }
        assert_eq!(holder.clear(1), 0);
    }
}

#[test]
fn a_key_is_registered_replaced_and_unregistered() {
    let target = memory_target();
    let mut host = Sharer::connect(target.tcp(), "host");
    assert_eq!([host.unregister(1), host.send(0x0d, 2, &[1, 2])], [CONFLICT; 2]);
    assert_eq!([host.register(1), host.register(1), host.register(2)], [0, 0, CONFLICT]);
    assert_eq!([host.send(0x0d, 2, &[9, 2]), host.unregister(9)], [CONFLICT; 2]);
    assert_eq!(
        [host.send(0x0d, 3, &[1, 2]), host.send(0x0d, 1 << 30, &[0, 1])],
        [INVALID_FIELD; 2]
    );
    assert_eq!(state(&mut host), (2, 0, vec![1], vec![]));

    assert_eq!([host.acquire(1, 1), host.send(0x0d, 2, &[1, 2])], [0, 0]);
    assert_eq!(host.send(0x0d, 2 | IGNORE_KEY, &[9, 3]), 0);
    drop(host);
    let mut host = Sharer::connect(target.tcp(), "host");
    assert_eq!(state(&mut host), (4, 1, vec![3], vec![3]));

    // Some kernels unregister by replacing the key with 0.
    assert_eq!(host.send(0x0d, 2, &[3, 0]), 0);
    assert_eq!(state(&mut host), (5, 0, vec![], vec![]));
}

#[test]
fn only_a_registrant_with_its_key_acquires_releases_and_clears() {
    let target = memory_target();
    let [mut a, mut b, _] = registrants(&target, 0);
    let mut stranger = Sharer::connect(target.tcp(), "stranger");
    assert_eq!([a.acquire(1, 0), a.acquire(1, 7)], [INVALID_FIELD; 2]);
    assert_eq!(a.send(0x11, 0x100 | IGNORE_KEY, &[1, 0]), INVALID_FIELD);
    assert_eq!([a.acquire(1, 1), a.acquire(1, 1)], [0, 0]);
    assert_eq!([a.acquire(1, 2), b.acquire(2, 1)], [CONFLICT; 2]);
    for (host, key) in [(&mut stranger, 1), (&mut a, 2)] {
        let all =
            [host.acquire(key, 1), host.preempt(key, 1, 3), host.release(key, 1), host.clear(key)];
        assert_eq!(all, [CONFLICT; 4]);
    }
    assert_eq!([a.release(1, 2), a.send(0x15, 0x100 | IGNORE_KEY, &[1])], [INVALID_FIELD; 2]);
    assert_eq!(b.release(2, 1), 0, "a release by another registrant does nothing");
    assert_eq!(state(&mut stranger), (3, 1, vec![1, 2, 3], vec![1]));

    assert_eq!(a.release(1, 1), 0);
    assert_eq!(state(&mut a), (3, 0, vec![1, 2, 3], vec![]));
    assert_eq!([a.acquire(1, 2), b.clear(2)], [0, 0]);
    assert_eq!(state(&mut a), (4, 0, vec![], vec![]));
}

#[test]
fn a_reservation_ends_with_its_last_holder() {
    for kind in 1..=6 {
        let target = memory_target();
        let [mut a, mut b, mut c] = registrants(&target, kind);
        assert_eq!(a.unregister(1), 0);
        let (left, holders) = if kind >= 5 { (kind, vec![2, 3]) } else { (0, vec![]) };
        assert_eq!(state(&mut a), (4, left, vec![2, 3], holders));
        let told: &[u8] = if matches!(kind, 3 | 4) { &[2] } else { &[] };
        assert_eq!(b.notifications(), told, "type {kind}");
        assert_eq!([b.unregister(2), c.unregister(3)], [0, 0]);
        assert_eq!(state(&mut a), (6, 0, vec![], vec![]));
    }
}

#[test]
fn a_preemption_removes_its_victims_and_takes_what_they_held() {
    // The host with key 2 asks for type 3. Then come the state, and what each host is told.
    let none = Vec::new;
    for (held, victim, kind, keys, holders, told) in [
        (0, 1, 0, vec![2, 3], vec![], [vec![1], none(), none()]),
        (1, 1, 3, vec![2, 3], vec![2], [vec![1], none(), vec![2]]),
        (3, 1, 3, vec![2, 3], vec![2], [vec![1], none(), none()]),
        (2, 3, 2, vec![1, 2], vec![1], [none(), none(), vec![1]]),
        (5, 0, 3, vec![2], vec![2], [vec![1], none(), vec![1]]),
        (6, 1, 6, vec![2, 3], vec![2, 3], [vec![1], none(), none()]),
    ] {
        for preempt in [Sharer::preempt, Sharer::preempt_and_abort] {
            let (target, case) = (memory_target(), format!("key {victim} under type {held}"));
            let mut hosts = registrants(&target, held);
            assert_eq!(preempt(&mut hosts[1], 2, 3, victim), 0, "{case}");
            assert_eq!(state(&mut hosts[0]), (4, kind, keys.clone(), holders.clone()), "{case}");
            assert_eq!(hosts.each_mut().map(Sharer::notifications), told, "{case}");
        }
    }
}

#[test]
fn a_preemption_removes_every_host_that_shares_the_key() {
    let target = memory_target();
    let [_, mut b, _] = registrants(&target, 1);
    assert_eq!(Sharer::connect(target.tcp(), "twin").register(1), 0);
    assert_eq!(b.preempt(2, 1, 1), 0);
    assert_eq!(state(&mut b), (5, 1, vec![2, 3], vec![2]));
}

#[test]
fn a_short_report_still_counts_every_registrant() {
    let target = memory_target();
    let mut hosts = registrants(&target, 4);
    let whole = hosts[0].report_bytes(256);
    assert_eq!(whole[..7], [3, 0, 0, 0, 4, 3, 0]);
    for entry in whole[64..].chunks(64) {
        assert_eq!(entry[16..32], hosts[usize::from(entry[8]) - 1].id);
    }
    for length in [8, 64, 100] {
        assert_eq!(hosts[1].report_bytes(length), whole[..length]);
    }
    let short_ids = hosts[0].queue.execute(command(0x0e, 1, &[63, 0]), Data::Expect(256));
    assert_eq!(short_ids.code(), 0x18);
}

#[test]
fn notifications_are_logged_in_order_and_raise_an_event() {
    let target = memory_target();
    let [mut a, mut b, _] = registrants(&target, 1);
    assert_eq!(a.release(1, 1), 0);
    assert_eq!(b.notification(), [0; 64], "nobody else gains or loses by types 1 and 2");

    b.controller.admin.submit(command(0x0c, 0, &[]), Data::None);
    assert_eq!([a.acquire(1, 3), a.release(1, 3), a.clear(1)], [0; 3]);
    assert_eq!(b.controller.admin.next_reply().unwrap().result(), 0x80_0006);
    assert_eq!(b.notification()[..16], [1, 0, 0, 0, 0, 0, 0, 0, 2, 1, 0, 0, 1, 0, 0, 0]);
    assert_eq!(b.notification()[..16], [2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 1, 0, 0, 0]);
    assert_eq!([a.notification(), b.notification()], [[0; 64]; 2]);

    // Reading the log has made way for the next event.
    assert_eq!([a.register(1), b.register(2), a.preempt(1, 1, 2)], [0; 3]);
    assert_eq!(b.controller.admin.execute(command(0x0c, 0, &[]), Data::None).result(), 0x80_0006);
    assert_eq!(b.notifications(), [1]);
}

#[test]
fn each_bit_of_the_mask_hides_one_kind_of_notification() {
    for (mask, told) in [(0, vec![2, 1, 3]), (2, vec![2, 3]), (4, vec![1, 3]), (8, vec![2, 1])] {
        let target = memory_target();
        let [mut a, mut b, _] = registrants(&target, 3);
        let admin = &mut b.controller.admin;
        admin.execute(command(0x09, 1, &[0x82, mask]), Data::None).result();
        assert_eq!(admin.execute(command(0x0a, 1, &[0x82]), Data::None).result(), u64::from(mask));
        assert_eq!([a.release(1, 3), a.preempt(1, 3, 2), b.register(2), a.clear(1)], [0; 4]);
        assert_eq!(b.notifications(), told, "mask {mask}");
    }
}

#[test]
fn reservations_outlast_the_target_unless_a_host_says_otherwise() {
    let by_register = |host: &mut Sharer, on| host.send(0x0d, (2 | on) << 30, &[0, 1]);
    let by_feature = |host: &mut Sharer, on| {
        host.controller.admin.execute(command(0x09, 1, &[0x83, on]), Data::None).code()
    };
    for persist in [by_register, by_feature] {
        let scratch = Scratch::new();
        let mut target = file_target(&scratch).1.start();
        let crash = |target: &mut Target| {
            target.kill();
            target.restart();
            Sharer::connect(target.tcp(), "host-1")
        };
        let before = registrants(&target, 2)[0].report();
        let mut host = crash(&mut target);
        assert!(before.persistent);
        assert_eq!(host.report(), before);
        assert_eq!(Sharer::connect(target.tcp(), "host-2").queue.read(0, 512).code(), CONFLICT);

        assert_eq!(persist(&mut host, 0), 0);
        assert_eq!(
            host.controller.admin.execute(command(0x0a, 1, &[0x83]), Data::None).result(),
            0
        );
        assert_eq!((host.report().persistent, host.report().kind), (false, 2));
        host = crash(&mut target);
        assert_eq!(state(&mut host), (0, 0, vec![], vec![]));

        assert_eq!([host.register(1), host.acquire(1, 4), persist(&mut host, 1)], [0; 3]);
        let before = host.report();
        assert_eq!(crash(&mut target).report(), before);
    }
}

#[test]
fn damaged_or_missing_reservations_are_reset_only_on_request() {
    let scratch = Scratch::new();
    let (_, serve) = file_target(&scratch);
    let mut target = serve.start();
    let before = registrants(&target, 2)[0].report();
    let uuid = target.status()["subsystems"][0]["namespaces"][0]["uuid"].clone();
    let path = format!("{}/reservations/{}", serve.state_dir(), uuid.as_str().unwrap());
    target.kill();
    let whole = fs::read(&path).unwrap();
    let report = || {
        let target = serve.start();
        Sharer::connect(target.tcp(), "host-1").report()
    };

    for damaged in [Vec::new(), vec![0; whole.len()], pattern(1, whole.len()), whole[..50].into()] {
        fs::write(&path, &damaged).unwrap();
        serve.start().offline(0).says(&[&path, "damaged", "--reset-reservations"]);
        assert_same(&fs::read(&path).unwrap(), &damaged);
    }
    // A crash can tear the start of the file or its middle, but never both.
    for at in [0, whole.len() / 2] {
        let mut torn = whole.clone();
        torn[at + 40..][..40].fill(0x55);
        fs::write(&path, torn).unwrap();
        assert_eq!(report(), before);
    }
    for (spoil, word) in [(Some("junk"), "damaged"), (None, "missing")] {
        spoil.map_or_else(|| fs::remove_file(&path), |junk| fs::write(&path, junk)).unwrap();
        let target = serve.start();
        target.offline(0).says(&[&path, word]);
        target.ask(format!("adopt {NQN} 1")).fails().says(&[word]);
        target.ask(format!("adopt {NQN} 1 --reset-reservations")).succeeds();
        assert_eq!(Sharer::connect(target.tcp(), "host-1").report().keys, []);
        assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["uuid"], uuid);
    }
}
