//! Reservations, as two hosts see them through the library.

use std::io::{Read, Write};
use std::sync::mpsc;

use farblock::reservation::{Action, Kind, Notice, Report};
use farblock::{Error, blocking};
use farblock_nvme::nvm::IoOpcode;

use crate::model::start;
use crate::relay::Relay;
use crate::sharing::scripted;
use crate::target::Target;
use crate::{TIMEOUT, connect, connect_by, finish, host, wait_until};

/// Two hosts, each registered with its number as its key.
fn registrants(target: &Target) -> [blocking::Namespace; 2] {
    [1, 2].map(|number| {
        let disk = blocking::Namespace::from(connect(&target.url(1), &host(number)));
        disk.reserve(Action::Register { key: number.into() }).unwrap();
        disk
    })
}

/// Each registrant's number and key, and whether it holds the reservation.
fn listed(disk: &blocking::Namespace) -> Vec<(u8, u64, bool)> {
    let registrants = disk.reservations().unwrap().registrants.into_iter();
    let mut all = Vec::from_iter(registrants.map(|it| (it.host_id[0], it.key, it.holds)));
    all.sort_unstable();
    all
}

#[track_caller]
fn is_allowed(outcome: Result<(), Error>) -> bool {
    assert!(matches!(outcome, Ok(()) | Err(Error::ReservationConflict)), "{outcome:?}");
    outcome.is_ok()
}

#[test]
fn each_kind_lets_in_whom_its_name_says() {
    let target = Target::new();
    let [holder, registrant] = registrants(&target);
    let stranger = blocking::Namespace::from(connect(&target.url(1), &host(3)));
    let rights = |disk: &blocking::Namespace| {
        (is_allowed(disk.read_at(0, &mut [0])), is_allowed(disk.write_at(0, &[1; 4096])))
    };
    let (none, reads, both) = ((false, false), (true, false), (true, true));
    for (kind, expected) in [
        (Kind::WriteExclusive, [reads, reads]),
        (Kind::ExclusiveAccess, [none, none]),
        (Kind::WriteExclusiveRegistrantsOnly, [both, reads]),
        (Kind::ExclusiveAccessRegistrantsOnly, [both, none]),
        (Kind::WriteExclusiveAllRegistrants, [both, reads]),
        (Kind::ExclusiveAccessAllRegistrants, [both, none]),
    ] {
        holder.reserve(Action::Acquire { key: 1, kind }).unwrap();
        assert_eq!(stranger.reservations().unwrap().kind, Some(kind));
        assert_eq!((rights(&holder), [&registrant, &stranger].map(rights)), (both, expected));
        holder.reserve(Action::Release { key: 1, kind }).unwrap();
    }
    assert_eq!(rights(&stranger), both);
}

#[test]
fn a_host_hears_what_another_does_to_it() {
    let target = Target::new();
    let ([a, b], (tell, told)) = (registrants(&target), mpsc::channel());
    a.on_reservation_notice(move |notice| _ = tell.send(notice));
    let kind = Kind::WriteExclusiveRegistrantsOnly;
    b.reserve(Action::Acquire { key: 2, kind }).unwrap();
    b.reserve(Action::Release { key: 2, kind }).unwrap();
    assert_eq!(told.recv_timeout(TIMEOUT), Ok(Notice::Released));

    assert!(!is_allowed(a.reserve(Action::Replace { key: 2, new_key: 9 })));
    a.reserve(Action::Replace { key: 1, new_key: 9 }).unwrap();
    a.reserve(Action::Acquire { key: 9, kind }).unwrap();
    assert_eq!(listed(&b), [(1, 9, true), (2, 2, false)]);
    b.reserve(Action::PreemptAndAbort { key: 2, victim: 9, kind }).unwrap();
    assert_eq!(listed(&a), [(2, 2, true)]);
    a.reserve(Action::Register { key: 1 }).unwrap();
    b.reserve(Action::Preempt { key: 2, victim: 1, kind }).unwrap();
    assert_eq!([(); 2].map(|()| told.recv_timeout(TIMEOUT)), [Ok(Notice::Preempted); 2]);
    a.reserve(Action::Register { key: 1 }).unwrap();
    b.reserve(Action::Clear { key: 2 }).unwrap();
    assert_eq!((told.recv_timeout(TIMEOUT), listed(&a)), (Ok(Notice::Cleared), vec![]));
}

#[test]
fn a_reader_closes_cleanly_under_another_hosts_reservation_and_a_writer_does_not() {
    let target = Target::new();
    let [a, b] = registrants(&target);
    let (mut reader, mut writer) = (b.stream(), b.stream());
    writer.write_all(b"data").unwrap();
    a.reserve(Action::Acquire { key: 1, kind: Kind::WriteExclusive }).unwrap();
    reader.read_exact(&mut [0; 4]).unwrap();
    reader.flush().unwrap();
    assert!(matches!(writer.flush().unwrap_err().downcast(), Ok(Error::ReservationConflict)));
}

#[test]
fn a_change_moves_to_another_path_on_a_path_status_and_on_no_other() {
    for (status, moves) in [(0x302, true), (0x006, false), (0x083, false)] {
        let mut first_try = Some(status);
        let fake = scripted(move |_| first_try.take().or(Some(0)));
        let other = Relay::to_port(fake.port);
        let disk = connect_by(&[fake.url(), other.url(1)], &host(1));
        assert_eq!(finish(disk.reserve(Action::Clear { key: 1 })).is_ok(), moves);
        let sent = || fake.seen(|it| it.is_io(IoOpcode::RESERVATION_RELEASE)).len();
        wait_until("every try is on record", || sent() == 1 + usize::from(moves));
    }
}

#[test]
fn a_change_whose_connection_is_lost_is_not_repeated() {
    let (target, key) = (Target::new(), 0x0123_4567_89ab_cdef);
    let relay = Relay::to(&target);
    let disk = connect(&relay.url(1), &host(1).keep_alive(10 * TIMEOUT));
    relay.hold_from(&u64::to_le_bytes(key));
    let change = start(disk.reserve(Action::Register { key }));
    wait_until("it is on its way", || relay.holds(&key.to_le_bytes()));
    let stranded = relay.strand();
    relay.lead_to(&target);
    assert!(matches!(finish(change), Err(Error::OutcomeUnknown)));
    stranded.release();
    assert_eq!(listed(&disk.into()), []);
}

#[test]
fn a_report_that_is_cut_short_or_makes_no_sense_is_not_taken_for_a_whole_one() {
    let mut data = [0; 192];
    (data[4], data[5], data[64 + 2], data[64 + 8]) = (2, 2, 1, 7);
    assert!((0..192).all(|length| Report::decode(&data[..length]).unwrap().is_none()));
    let report = Report::decode(&data).unwrap().unwrap();
    assert_eq!(
        Vec::from_iter(report.registrants.iter().map(|it| (it.key, it.holds))),
        [(7, true), (0, false)]
    );
    data[4] = 7;
    assert!(matches!(Report::decode(&data), Err(Error::Protocol(_))));
}
