//! Names that stand for the NQN that ends so.

use std::fs::File;
use std::os::unix::fs::FileExt;

use farblock::polled::Subsystem;
use farblock::{Error, Options};
use farblock_nvme::admin::AdminOpcode;
use serde_json::Value;

use crate::command::{failed, farblock, succeeded};
use crate::mount::{Site, has_fuse};
use crate::referrals::{dead, service};
use crate::relay::Relay;
use crate::target::{Drive, Target};
use crate::{HOST, MIB, connect, finish, options, try_connect_by, wait_until};

const DB: &str = "nqn.2026-12.org.example:0001:db";
const OTHER_DB: &str = "nqn.2026-12.org.example:0002:db";

/// Each subsystem has one namespace, whose ID is 5.
fn node(nqns: &[&str]) -> Target {
    let drives = Vec::from_iter(nqns.iter().map(|_| Drive::new(5, MIB, 512)));
    let drives = Vec::from_iter(drives.iter().map(|drive| [drive]));
    Target::serving(&Vec::from_iter(nqns.iter().zip(&drives).map(|(nqn, it)| (*nqn, &it[..]))))
}

fn at(address: String, name: &str) -> String {
    format!("{address}/{name}")
}

/// The NQN that `urls` lead to, and the paths.
fn found(urls: &[String], options: &Options) -> Result<(String, Vec<String>), Error> {
    let disk = try_connect_by(urls, options)?;
    let paths = disk.paths().iter().map(|path| path.address.to_string()).collect();
    Ok((disk.subsystem().nqn.to_string(), paths))
}

#[track_caller]
fn nqn_of(url: String) -> String {
    found(&[url], &options()).unwrap().0
}

#[track_caller]
fn refused(urls: &[String], words: &[&str]) -> Error {
    let error = found(urls, &options()).unwrap_err();
    assert!(words.iter().all(|it| error.to_string().contains(it)), "{error}");
    error
}

#[test]
fn a_name_is_the_nqn_that_ends_so_unless_it_is_an_nqn_itself() {
    let target = node(&[DB, "nqn.a:mydb", "nqn.a:db@monday", "nqn.a:log", "log", "nqn.a:8", "8"]);
    for (name, nqn) in [
        ("db", DB),
        ("db/5", DB),
        ("0001:db", DB),
        ("db@monday", "nqn.a:db@monday"),
        ("log", "log"),
        ("8/5", "8"),
    ] {
        assert_eq!(nqn_of(at(target.address(), name)), nqn);
    }
    let addresses = [target.address().parse().unwrap()];
    let subsystem = Subsystem::connect(&addresses, &"db".parse().unwrap(), &options()).unwrap();
    assert_eq!(subsystem.info().nqn.as_str(), DB);
}

#[test]
fn a_name_that_is_ambiguous_all_digits_or_unknown_is_refused_with_the_candidates() {
    let target = node(&[DB, OTHER_DB, "nqn.a:7"]);
    let url = |name| at(target.address(), name);
    let error = refused(&[url("db")], &[&url(DB), &url(OTHER_DB)]);
    assert!(matches!(error, Error::Ambiguous { choices, .. } if choices.len() == 2));
    refused(&[url("7/5")], &["all digits", &url("nqn.a:7")]);
    let error = refused(&[url("b")], &["ends in :b", HOST, DB, OTHER_DB, "nqn.a:7"]);
    assert!(matches!(error, Error::UnknownSubsystem { .. }));
    refused(&[url("0001:db/1")], &[DB, "no namespace 1"]);
}

#[test]
fn an_exact_name_asks_no_discovery_and_a_short_one_says_that_it_must() {
    let fake = service();
    let relay = Relay::to_port(fake.port);
    let paths = [at(relay.address(), "plain").parse().unwrap()];
    Subsystem::locate(&paths, &options()).unwrap();
    assert_eq!(relay.arrivals().len(), 1);

    fake.front_without_subsystems(&[], DB, relay.address());
    fake.script(|asked, answer| {
        if asked.is_admin(AdminOpcode::GET_LOG_PAGE) {
            answer[0].data[8..16].fill(0xff);
        }
    });
    refused(&[at(fake.address(), "db")], &["Give the full NQN", "unknown format"]);
}

#[test]
fn several_paths_share_a_name_even_if_one_is_down_or_has_the_full_nqn() {
    let (target, other, down) = (node(&[DB]), node(&[OTHER_DB]), dead());
    let relay = Relay::to(&target);
    let addresses = [down.address(), relay.address(), target.address()];
    for names in [["db", "db", "db"], ["db", "db", DB], ["", "db", ""]] {
        let urls =
            Vec::from_iter(addresses.iter().zip(names).map(|(it, name)| at(it.clone(), name)));
        assert_eq!(found(&urls, &options()).unwrap(), (DB.into(), addresses.to_vec()));
    }
    refused(&[at(target.address(), "db"), at(other.address(), "db")], &[DB, OTHER_DB]);
}

#[test]
fn a_name_never_stands_for_a_subsystem_of_another_target() {
    let (front, near, far) = (service(), node(&[DB]), node(&[OTHER_DB]));
    let (url, exact, down) = (at(front.address(), "db"), node(&["db"]), dead());
    let refer = |to: &[String]| front.front_without_subsystems(to, "nqn.a:log", front.address());
    refer(&[far.address()]);
    let urls = [url.clone()];
    refused(&urls, &["other targets", &at(far.address(), OTHER_DB)]);
    let alone = found(&urls, &options().follow_referrals(false));
    assert!(matches!(alone, Err(Error::UnknownSubsystem { .. })), "{alone:?}");
    refer(&[near.address(), far.address()]);
    refused(&urls, &[&at(near.address(), DB), &at(far.address(), OTHER_DB)]);

    front.front_without_subsystems(&[far.address(), down.address()], DB, near.address());
    assert_eq!(nqn_of(url.clone()), DB);
    front.front_without_subsystems(&[exact.address()], DB, near.address());
    assert_eq!(nqn_of(url), "db");
}

#[test]
fn a_connection_never_takes_a_new_subsystem_of_the_same_name_for_its_own() {
    // Even the namespace's identifiers are the same.
    let drive = Drive::new(5, MIB, 512);
    let [old, new] = [DB, OTHER_DB].map(|nqn| Target::serving(&[(nqn, &[&drive])]));
    let relay = Relay::to(&old);
    let disk = connect(&at(relay.address(), "db"), &options());
    relay.lead_to(&new);
    let missing = format!("has no subsystem {DB}");
    wait_until("it is refused", || disk.paths()[0].error.iter().any(|it| it.contains(&missing)));
    relay.lead_to(&old);
    finish(disk.write_at(0, "old")).unwrap();
    assert_eq!(drive.contents()[..3], *b"old");
}

#[test]
fn the_commands_take_a_name_and_show_the_nqn() {
    let target = node(&[DB, "nqn.a:x:log", "nqn.b:x:log"]);
    let url = at(target.address(), "db");
    let run = |arguments: &[&str]| farblock(arguments).output().unwrap();
    let info: Value = serde_json::from_slice(&succeeded(run(&["info", &url, "--json"]))).unwrap();
    assert_eq!((&info["nqn"], &info["nsid"]), (&DB.into(), &5.into()));
    let input = tempfile::tempfile().unwrap();
    input.write_all_at(b"short", 0).unwrap();
    succeeded(farblock(&["write", &url]).stdin(input).output().unwrap());
    assert_eq!(target.drive().contents()[..5], *b"short");
    assert_eq!(succeeded(run(&["read", &url, "--length=5"])), b"short");
    succeeded(run(&["reservation", "show", &url]));
    failed(run(&["read", &at(target.address(), "log")]), 1, "nqn.b:x:log");

    let report = String::from_utf8(succeeded(run(&["doctor", &url]))).unwrap();
    assert!(report.contains(&format!("{DB}/5")), "{report}");
    for (name, candidate) in [("log", "nqn.b:x:log"), ("none", DB)] {
        let output = run(&["doctor", &at(target.address(), name)]);
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.code() == Some(1) && report.contains(candidate), "{report}");
    }
}

#[test]
fn a_mount_resolves_a_name_once_for_its_updates_and_its_disconnect() {
    if !has_fuse() {
        return;
    }
    let (target, new) = (node(&[DB, "nqn.a:log"]), node(&[OTHER_DB]));
    let (relay, url) = (Relay::to(&target), at(target.address(), "db"));
    let mut site = Site::mounted(&[&url]);
    let name = "nqn.2026-12.org.example_0001_db-n5";
    assert_eq!(site.files(), [(name.into(), MIB as u64)]);
    assert_eq!(site.listed()["subsystems"][0]["nqn"], DB);

    let update = |url: &str| site.run_on_folder(&["mount", "--update", url]);
    failed(update(&at(new.address(), "db")), 1, &format!("has no subsystem {DB}"));
    failed(update(&at(target.address(), "log")), 1, "only the addresses can change");
    let moved = at(relay.address(), "db");
    succeeded(update(&moved));
    assert_eq!(site.listed()["subsystems"][0]["paths"][0]["address"], relay.address());
    let file = File::options().write(true).open(site.folder.join(name)).unwrap();
    file.write_all_at(b"moved", 0).unwrap();
    drop(file);
    assert_eq!(target.drive().contents()[..5], *b"moved");

    failed(site.command(&["disconnect", &url]).output().unwrap(), 1, "no device or mount");
    succeeded(site.command(&["disconnect", &moved]).output().unwrap());
    assert_eq!(site.exit_status(), Some(0));
}

#[test]
fn a_mount_joins_the_names_of_one_subsystem_and_refuses_an_ambiguous_one() {
    if !has_fuse() {
        return;
    }
    let (target, front) = (node(&[DB, "nqn.a:log", "nqn.a:x", "nqn.b:x"]), service());
    let (relay, url) = (Relay::to(&target), |name| at(target.address(), name));
    failed(Site::new().run_on_folder(&["mount", &url("x")]), 1, &url("nqn.b:x"));
    front.front_without_subsystems(&[target.address()], "nqn.a:other", front.address());
    let referred = Site::new().run_on_folder(&["mount", &at(front.address(), "log")]);
    failed(referred, 1, &url("nqn.a:log"));
    let site = Site::mounted(&[&url("db"), &at(relay.address(), DB), &url("log")]);
    let listed = site.listed();
    let subsystems = listed["subsystems"].as_array().unwrap().iter();
    let paths = subsystems.map(|it| (it["nqn"].as_str().unwrap(), it["paths"].as_array().unwrap()));
    assert_eq!(Vec::from_iter(paths.map(|(nqn, all)| (nqn, all.len())))[0], (DB, 2));
    assert_eq!(site.files()[1].0, "nqn.a_log-n5");
    failed(site.command(&["disconnect", &url("db")]).output().unwrap(), 1, "other namespaces too");
}
