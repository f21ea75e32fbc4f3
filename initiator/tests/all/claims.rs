//! One writer at a time. A mount takes the same claim as a device, which needs a guest.

use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::{io, thread};

use farblock::reservation::{Action, Kind, Report};
use farblock::{Uuid, blocking};
use farblock_nvme::admin::Subject;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::reservation::{Registrant, ReportHeader, ReservationType};
use farblock_nvme::{Status, identify};
use rustix::process::Signal;
use zerocopy::{FromBytes, IntoBytes};

use crate::command::{failed, succeeded};
use crate::fake::{Fake, Pdu};
use crate::mount::{Site, has_fuse};
use crate::relay::Relay;
use crate::target::{Drive, Target};
use crate::{MIB, connect, host, wait_until};

/// The ID of `host(1)`.
const ID: &str = "01010101-0101-0101-0101-010101010101";
const LATE: [u8; 4096] = [0xa5; 4096];

fn claiming(url: &str) -> Site {
    Site::mounted(&[url, "--claim", "--host-id", ID, "--keep-alive", "60"])
}

fn other_host(target: &Target) -> blocking::Namespace {
    connect(&target.url(1), &host(2)).into()
}

fn report(target: &Target) -> Report {
    other_host(target).reservations().unwrap()
}

/// Another host takes the namespace, and lets it go again.
fn break_the_claim(target: &Target, by_clearing: bool) {
    let (other, victim) = (other_host(target), report(target).registrants[0].key);
    other.reserve(Action::Register { key: 2 }).unwrap();
    if !by_clearing {
        other.reserve(Action::Preempt { key: 2, victim, kind: Kind::WriteExclusive }).unwrap();
    }
    other.reserve(Action::Clear { key: 2 }).unwrap();
}

#[track_caller]
fn assert_refused(outcome: io::Result<()>) {
    assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::EBADE));
}

#[track_caller]
fn assert_loss_is_shown(mut site: Site) {
    wait_until("the list shows it", || site.listed()["state"] == "claim-lost");
    failed(site.run_on_folder(&["disconnect"]), 1, "has lost its claim");
    assert_eq!(site.exit_status(), Some(1));
}

#[test]
fn a_write_that_waits_while_the_claim_is_broken_never_lands() {
    if !has_fuse() {
        return;
    }
    for (by_clearing, is_cut) in [(false, false), (false, true), (true, false), (true, true)] {
        let target = Target::new();
        let relay = Relay::to(&target);
        let site = claiming(&relay.url(1));
        let file = site.open();
        file.write_all_at(&[1; 4096], 0).unwrap();
        relay.hold_from(&LATE[..512]);
        thread::scope(|scope| {
            let write = scope.spawn(|| file.write_all_at(&LATE, 0));
            wait_until("it is on its way", || relay.holds(&LATE[..512]));
            is_cut.then(|| relay.cut());
            break_the_claim(&target, by_clearing);
            if is_cut {
                relay.lead_to(&target)
            } else {
                relay.let_go()
            }
            assert_refused(write.join().unwrap());
        });
        assert_refused(file.write_all_at(&LATE, 0));
        assert_eq!(target.drive().contents()[..4096], [1; 4096]);
        drop(file);
        assert_loss_is_shown(site);
    }
}

#[test]
fn an_idle_host_learns_of_its_loss_and_a_later_claim_of_its_own_does_not_hide_it() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let relay = Relay::to(&target);
    let away = claiming(&relay.url(1));
    relay.cut();
    break_the_claim(&target, false);
    let later = claiming(&target.url(1));
    relay.lead_to(&target);
    assert_loss_is_shown(away);
    later.open().write_all_at(&LATE, 0).unwrap();

    break_the_claim(&target, true);
    assert_loss_is_shown(later);
}

#[test]
fn on_another_target_the_claim_is_checked_when_a_path_can_reach_the_namespace_again() {
    const HELD: u8 = 0;
    const INACCESSIBLE: u8 = 1;
    const RELEASED: u8 = 2;
    if !has_fuse() {
        return;
    }
    let fake = Fake::serving(&Drive::new(1, MIB, 4096));
    let (state, writes) = (Arc::new(AtomicU8::new(HELD)), Arc::new(Mutex::new(Vec::new())));
    let (shared, seen) = (state.clone(), writes.clone());
    fake.script(move |asked, pdus| {
        let (state, id) = (shared.load(SeqCst), asked.id());
        if asked.identifies(Subject::CONTROLLER) {
            let it = identify::Controller::mut_from_bytes(&mut pdus[0].data).unwrap();
            it.commands.set_reservations(true);
        } else if asked.identifies(Subject::NAMESPACE) {
            identify::Namespace::mut_from_bytes(&mut pdus[0].data).unwrap().reservations = 0x7f;
        } else if asked.is_io(IoOpcode::WRITE) {
            seen.lock().unwrap().push(state);
            if state == INACCESSIBLE {
                *pdus = vec![Pdu::response(id, Status::ANA_INACCESSIBLE, 0)];
                shared.store(RELEASED, SeqCst);
            }
        } else if asked.is_io(IoOpcode::RESERVATION_REPORT) {
            let (mut header, mut holder) = (ReportHeader::default(), Registrant::default());
            if state != RELEASED {
                (header.kind, header.registrants) = (ReservationType::EXCLUSIVE_ACCESS, 1.into());
            }
            (holder.host_id, holder.key, holder.holds) = ([1; 16], 42.into(), 1);
            let mut report = [header.as_bytes(), holder.as_bytes()].concat();
            report.resize(asked.command.sgl.length() as usize, 0);
            *pdus = vec![Pdu::data(id, 0, report), Pdu::response(id, Status::SUCCESS, 0)];
        }
    });
    let site = claiming(&fake.url());
    // This target has no compare-and-write, so only the claim allows part of a block.
    site.open().write_all_at(&LATE[..100], 0).unwrap();
    state.store(INACCESSIBLE, SeqCst);
    assert_refused(site.open().write_all_at(&LATE, 0));
    assert_eq!(*writes.lock().unwrap(), [HELD, INACCESSIBLE]);
    assert_loss_is_shown(site);
}

#[test]
fn a_claim_ends_with_its_last_user_though_they_share_no_folder_and_one_was_killed() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let url = target.url(1);
    let [mut first, second, third] = [(); 3].map(|()| claiming(&url));
    first.signal(Signal::KILL);
    first.exit_status();
    succeeded(first.run_on_folder(&["disconnect"]));
    succeeded(first.run_on_folder(&["mount", &url, "--claim", "--background", "--host-id", ID]));
    for site in [second, first, third] {
        assert_eq!(report(&target).kind, Some(Kind::ExclusiveAccess));
        site.open().write_all_at(&LATE, 0).unwrap();
        succeeded(site.run_on_folder(&["disconnect"]));
    }
    assert_eq!(report(&target).registrants, []);
}

#[test]
fn users_that_claim_and_leave_at_the_same_time_are_each_counted_once() {
    if !has_fuse() {
        return;
    }
    let target = Target::new();
    let url = target.url(1);
    for _ in 0..3 {
        let sites = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(|| claiming(&url))).map(|it| it.join().unwrap())
        });
        assert_eq!(report(&target).registrants[0].key as u8, 4);
        thread::scope(|scope| {
            for site in &sites {
                scope.spawn(|| {
                    site.open().write_all_at(&LATE, 0).unwrap();
                    succeeded(site.run_on_folder(&["disconnect"]));
                });
            }
        });
        assert_eq!(report(&target).registrants, []);
    }
}

#[test]
fn a_clone_a_host_without_an_id_and_a_newcomer_beside_a_writer_get_no_claim() {
    if !has_fuse() {
        return;
    }
    let (target, site) = (Target::new(), Site::new());
    let url = target.url(1);
    let refused = |identity: &[&str], words| {
        let before = report(&target).registrants;
        let mount = [&["mount", &url, "--claim", "--background"], identity].concat();
        failed(site.run_on_folder(&mount), 1, words);
        assert_eq!(report(&target).registrants, before);
    };
    refused(&["--host-id", &Uuid::nil().to_string()], "/etc/nvme/hostid");

    let writer = connect(&url, &host(2));
    blocking::Namespace::from(writer.clone()).write_at(0, &LATE).unwrap();
    refused(&["--host-id", ID], writer.host().nqn().as_str());
    writer.close();

    let original = claiming(&url);
    refused(&["--host-id", ID, "--host-nqn", "nqn.2026-12.org.example:clone"], "/etc/nvme/hostid");
    original.open().write_all_at(&LATE, 0).unwrap();
    let rekey = ["reservation", "register", &url, "--key", "5", "--host-id", ID];
    failed(site.command(&rekey).output().unwrap(), 1, "that of a claim");
}

#[test]
fn a_reservation_made_by_hand_is_taken_up_and_a_chosen_key_stays() {
    if !has_fuse() {
        return;
    }
    let (target, site) = (Target::new(), Site::new());
    let url = target.url(1);
    let by_hand = |words: &[&str]| {
        let line = [&["reservation"], words, &[&url, "--host-id", ID]].concat();
        succeeded(site.command(&line).output().unwrap());
    };
    let left_by_a_claim = || {
        let claimed = claiming(&url);
        assert_eq!(report(&target).kind, Some(Kind::ExclusiveAccess));
        succeeded(claimed.run_on_folder(&["disconnect"]));
        let Report { kind, registrants, .. } = report(&target);
        (kind, Vec::from_iter(registrants.iter().map(|it| it.key)))
    };
    by_hand(&["acquire", "--type", "write-exclusive"]);
    assert_eq!(left_by_a_claim(), (None, vec![]));
    by_hand(&["register", "--key", "42"]);
    assert_eq!(left_by_a_claim(), (None, vec![42]));
    by_hand(&["acquire"]);
    assert_eq!(left_by_a_claim(), (Some(Kind::ExclusiveAccess), vec![42]));
}
