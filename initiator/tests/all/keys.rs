//! Keys on the command line.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use farblock_nvme::auth::Keys;
use serde_json::Value;

use crate::MIB;
use crate::authentication::{guarded, new_keys};
use crate::command::{failed, farblock, succeeded};
use crate::target::Drive;

#[test]
fn a_generated_key_is_private_replaces_nothing_and_lets_the_host_in() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let run = |line: &str| {
        farblock(&Vec::from_iter(line.split(' '))).current_dir(&folder).output().unwrap()
    };
    assert_eq!(succeeded(run("key generate host")), b"");
    succeeded(run("key generate controller --transform sha512"));
    let [host, controller] = ["host", "controller"].map(|it| fs::read_to_string(path(it)).unwrap());
    assert!(host.starts_with("DHHC-1:00:") && controller.starts_with("DHHC-1:03:"));
    assert_eq!(fs::metadata(path("host")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_ne!(succeeded(run("key generate")), succeeded(run("key generate")));

    symlink("elsewhere", path("link")).unwrap();
    failed(run("key generate host"), 1, "host exists");
    failed(run("key generate link"), 1, "link exists");
    assert_eq!(fs::read_to_string(path("host")).unwrap(), host);
    assert!(!path("elsewhere").exists());

    let keys = Keys::new(host.parse().unwrap(), controller.parse().ok());
    let fake = guarded(&Drive::new(1, MIB, 512), &keys);
    let with = |command: &str, host: &str| {
        let flags = format!("--dhchap-key-file {host} --dhchap-controller-key-file controller");
        run(&format!("{command} {} {flags}", fake.url()))
    };
    let quiet = with("read", "host");
    assert_eq!(quiet.stderr, b"");
    assert_eq!(succeeded(quiet).len(), MIB);
    failed(with("info", "controller"), 1, "refused this host's key");
    failed(with("info", "missing"), 1, "cannot read the key file");
    failed(run(&format!("info {}", fake.url())), 1, "--dhchap-key-file");
    let alone = format!("info {} --dhchap-controller-key-file controller", fake.url());
    failed(run(&alone), 2, "--dhchap-key-file");

    for mode in [0o644, 0o602] {
        fs::set_permissions(path("host"), Permissions::from_mode(mode)).unwrap();
        failed(with("read", "host"), 1, "everyone can read or change it");
    }
    fs::set_permissions(path("host"), Permissions::from_mode(0o640)).unwrap();
    let warned = with("read", "host");
    assert_eq!(String::from_utf8_lossy(&warned.stderr).matches("chmod 600").count(), 1);
    succeeded(warned);

    let finding = |host: &str, check: &str| {
        let report: Value = serde_json::from_slice(&with("doctor --json", host).stdout).unwrap();
        let mut findings = report["checks"].as_array().unwrap().iter();
        let found = findings.find(|it| it["check"] == check).unwrap();
        format!("{} {}", found["level"].as_str().unwrap(), found["message"].as_str().unwrap())
    };
    assert!(finding("host", "key").starts_with("warn others can read"));
    assert!(finding("host", "read").starts_with("ok"));
    assert!(finding("missing", "key").starts_with("fail cannot read the key file"));
    assert!(finding("controller", "access").starts_with("fail the target refused this host's key"));
}

#[test]
fn a_key_among_the_arguments_is_refused_and_not_repeated() {
    let (fake, key) =
        (guarded(&Drive::new(1, MIB, 512), &new_keys()), new_keys().host.current.reveal());
    let (url, joined) = (fake.url(), format!("--dhchap-key-file={key}"));
    let calls: [&[&str]; 5] = [
        &["info", &url, "--dhchap-key-file", &key],
        &["info", &url, &joined],
        &["info", &url, &key],
        &["info", &url, "--host-id", &key],
        &["doctor", &url, "--dhchap-secret", &key],
    ];
    for call in calls {
        let output = farblock(call).output().unwrap();
        assert!(!String::from_utf8_lossy(&output.stderr).contains(&key[10..30]));
        failed(output, 2, "an argument holds a key");
    }
}
