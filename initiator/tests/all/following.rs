//! A mount of a cluster whose first node has no change events, and so is polled.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use farblock_nvme::fabrics::{Connect, FabricsType};
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::{Status, identify};
use zerocopy::FromBytes;

use crate::command::{failed, succeeded};
use crate::fake::{Fake, Pdu};
use crate::mount::{Site, has_fuse};
use crate::referrals::{dead, service};
use crate::relay::Relay;
use crate::target::{Drive, Target};
use crate::{MIB, wait_until};

fn node(nqn: &str) -> Target {
    Target::serving(&[(nqn, &[&Drive::new(1, MIB, 512)])])
}

fn mount(first: &Fake, flags: &[&str]) -> Site {
    Site::mounted(&[&[&*first.address(), "--keep-alive=2", "--queues=1"], flags].concat())
}

fn names(site: &Site) -> Vec<String> {
    site.files().into_iter().map(|(name, _)| name).collect()
}

#[track_caller]
fn wait_for_files(site: &Site, expected: &[&str]) {
    wait_until(&format!("the files are {expected:?}"), || names(site) == expected);
}

fn open(site: &Site, name: &str) -> File {
    File::options().read(true).write(true).open(site.folder.join(name)).unwrap()
}

fn attached(site: &Site) -> usize {
    site.listed()["subsystems"].as_array().unwrap().len()
}

#[test]
fn a_service_that_refuses_to_keep_a_connection_is_polled_and_names_stay() {
    if !has_fuse() {
        return;
    }
    let (first, old, new) = (service(), node("a:b"), node("a_b"));
    first.script(|asked, answer| {
        let connects = asked.command.fabrics_type() == Some(FabricsType::CONNECT);
        if connects && asked.command.arguments::<Connect>().keep_alive_ms != 0 {
            *answer = vec![Pdu::response(asked.id(), Status::INVALID_FIELD, 0)];
        }
    });
    first.list(&[old.address()], None);
    let site = mount(&first, &[]);
    let inode = open(&site, "a_b-n1").metadata().unwrap().ino();

    first.list(&[new.address(), old.address()], None);
    wait_until("the second file comes", || names(&site).len() == 2);
    let latecomer = names(&site).remove(0);
    assert!(latecomer.starts_with("a_b+"), "{latecomer}");
    assert_eq!(open(&site, "a_b-n1").metadata().unwrap().ino(), inode);
    first.list(&[new.address()], None);
    wait_for_files(&site, &[&latecomer]);
    open(&site, &latecomer).write_all_at(b"new", 0).unwrap();
    assert_eq!(new.drive().contents()[..3], *b"new");
}

#[test]
fn a_withdrawn_subsystem_is_flushed_before_it_goes_or_else_reported() {
    if !has_fuse() {
        return;
    }
    let (first, cached, lost) = (service(), service(), service());
    for (node, nqn) in [(&cached, "cached"), (&lost, "lost")] {
        node.list(&[], Some(nqn));
        node.script(move |asked, answer| {
            if asked.identifies(farblock_nvme::admin::Subject::CONTROLLER) {
                let identity = identify::Controller::mut_from_bytes(&mut answer[0].data).unwrap();
                identity.write_cache.set_present(true);
                identity.subsystem = nqn.parse::<farblock::Nqn>().unwrap().to_wire();
            } else if asked.is_io(IoOpcode::FLUSH) && nqn == "lost" {
                *answer = vec![Pdu::response(asked.id(), Status::INTERNAL_ERROR.permanent(), 0)];
            }
        });
    }
    first.list(&[cached.address(), lost.address()], None);
    let mut site = mount(&first, &["--write-cache", "back"]);
    for name in ["cached-n1", "lost-n1"] {
        open(&site, name).write_all_at(&[1; 512], 0).unwrap();
    }
    first.list(&[], None);
    wait_for_files(&site, &[]);
    wait_until("one is let go", || attached(&site) == 1);
    wait_until("it was flushed", || !cached.seen(|it| it.is_io(IoOpcode::FLUSH)).is_empty());
    failed(site.run_on_folder(&["disconnect", "--force"]), 1, "to lost-n1 could not be flushed");
    assert_eq!(site.exit_status(), Some(1));
}

#[test]
fn a_subsystem_that_cannot_be_reached_is_listed_and_retried_but_fails_a_claim() {
    if !has_fuse() {
        return;
    }
    let (first, good, late, later) = (service(), node("good"), service(), node("later"));
    late.list(&[], Some("late"));
    late.script(|asked, answer| {
        if asked.identifies(farblock_nvme::admin::Subject::ACTIVE_NAMESPACES) {
            *answer = vec![Pdu::response(asked.id(), Status::INTERNAL_ERROR.permanent(), 0)];
        }
    });
    first.list(&[late.address()], None);
    let (other, address) = (Site::new(), first.address());
    failed(other.run_on_folder(&["mount", &address]), 1, "the target failed");
    first.list(&[late.address(), good.address()], None);
    let both = ["mount", &late.address(), &good.address(), "--claim"];
    failed(other.run_on_folder(&both), 1, "the target failed");
    let dead = dead();
    let neither = ["mount", &address, &dead.address(), "--claim"];
    failed(other.run_on_folder(&neither), 1, "offers no namespace");

    let site = mount(&first, &[]);
    assert_eq!(names(&site), ["good-n1"]);
    assert!(site.log().contains("late is left out for now"), "{}", site.log());
    let listed = site.listed();
    assert_eq!((&listed["state"], attached(&site)), (&"connecting".into(), 2));
    late.script(|_, _| ());
    wait_for_files(&site, &["good-n1", "late-n1"]);

    // What is claimed stays, and nothing joins it.
    first.front(&[late.address()], "good", good.address());
    let down = self::dead();
    let claimed = mount(&first, &[&down.address(), "--claim"]);
    first.front(&[dead.address()], "later", later.address());
    wait_for_files(&site, &["later-n1"]);
    wait_until("it has the news", || claimed.log().contains(&dead.address()));
    assert_eq!((names(&claimed), attached(&claimed)), (vec!["good-n1".into()], 1));
    succeeded(claimed.run_on_folder(&["disconnect"]));
}

#[test]
fn a_relay_stays_the_only_way_to_the_target_behind_it() {
    if !has_fuse() {
        return;
    }
    let target = node("s");
    let relay = Relay::to(&target);
    let site = Site::mounted(&[&relay.address()]);
    let paths = &site.listed()["subsystems"][0]["paths"];
    assert_eq!(
        (paths.as_array().unwrap().len(), &paths[0]["address"]),
        (1, &relay.address().into())
    );
}
