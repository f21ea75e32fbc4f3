//! A mount of many subsystems, which share its threads.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use farblock_nvme::admin::AdminOpcode;

use crate::command::succeeded;
use crate::mount::{Site, has_fuse};
use crate::referrals::service;
use crate::relay::Relay;
use crate::target::{Drive, Target};
use crate::{MIB, wait_until};

/// Subsystems `s0` and up, each with a drive of its own.
fn serving(count: usize) -> (Target, Vec<Drive>) {
    let drives = Vec::from_iter((0..count).map(|_| Drive::new(1, MIB, 512)));
    let each = Vec::from_iter(drives.iter().enumerate().map(|(at, it)| (format!("s{at}"), [it])));
    let subsystems = Vec::from_iter(each.iter().map(|(nqn, drives)| (nqn.as_str(), &drives[..])));
    (Target::serving(&subsystems), drives.clone())
}

fn open(site: &Site, name: &str) -> File {
    File::options().read(true).write(true).open(site.folder.join(name)).unwrap()
}

fn threads(site: &Site) -> usize {
    fs::read_dir(format!("/proc/{}/task", site.pid())).unwrap().count()
}

#[test]
fn a_hundred_subsystems_take_no_more_threads_than_one() {
    if !has_fuse() {
        return;
    }
    let [one, hundred] = [1, 100].map(|count| {
        let (target, drives) = serving(count);
        let site = Site::mounted(&[&target.address(), "--queues=2"]);
        assert_eq!(site.files().len(), count);
        for (index, drive) in drives.iter().enumerate() {
            let data = [index as u8 + 1; 512];
            open(&site, &format!("s{index}-n1")).write_all_at(&data, 0).unwrap();
            assert_eq!(drive.contents()[..512], data);
        }
        (site, target)
    });
    wait_until("both have as many threads", || threads(&hundred.0) == threads(&one.0));
    succeeded(hundred.0.run_on_folder(&["disconnect"]));
}

#[test]
fn silent_subsystems_delay_neither_the_keep_alive_nor_the_reconnection_of_another() {
    if !has_fuse() {
        return;
    }
    // Asked in turn, they would take far longer than any wait of this test.
    let ((many, _), good) = (serving(80), service());
    good.list(&[], Some("good"));
    let (to_many, to_good) = (Relay::to(&many), Relay::to_port(good.port));
    let site = Site::mounted(&[&to_many.address(), &to_good.address(), "--keep-alive=3"]);
    let paths = || {
        let subsystems = site.listed()["subsystems"].as_array().unwrap().clone();
        let (good, others): (Vec<_>, Vec<_>) =
            subsystems.iter().partition(|it| it["nqn"] == "good");
        let lost = others.iter().filter(|it| it["paths"][0]["state"] == "connecting").count();
        (good[0]["paths"][0].clone(), lost)
    };
    to_many.hold();
    wait_until("all 80 are lost", || paths().1 == 80);
    let keep_alives = || good.seen(|it| it.is_admin(AdminOpcode::KEEP_ALIVE)).len();
    let before = keep_alives();
    wait_until("keep-alives go on", || keep_alives() >= before + 3);
    assert_eq!((&paths().0["state"], &paths().0["reconnections"]), (&"live".into(), &0.into()));

    to_good.lead_to_port(good.port);
    wait_until("it connects again", || paths().0["reconnections"] == 1);
    open(&site, "good-n1").read_exact_at(&mut [0; 512], 0).unwrap();
    to_many.lead_to(&many);
    wait_until("all 80 are back", || paths().1 == 0);
}
