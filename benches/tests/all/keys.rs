use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use farblock_nvme::auth::Key;

use crate::Bench;
use crate::target::Target;

#[test]
fn key_files_reach_the_connection_and_are_neither_shown_nor_overwritten() {
    let (bench, target, key) = (Bench::new(), Target::new(), Key::generate(None).reveal());
    fs::write(bench.path("key"), &key).unwrap();
    fs::set_permissions(bench.path("key"), Permissions::from_mode(0o640)).unwrap();
    let job = format!("--name=job --filename={} --size=64k", target.url(1));

    let ended = bench.run(&format!("--dhchap-key-file key {job}"));
    assert!(ended.succeeded && ended.errors.contains("chmod 600"), "{}", ended.errors);
    for (flags, words) in [
        (
            "--dhchap-key-file=key --dhchap-controller-key-file=key",
            "did not ask for authentication",
        ),
        ("--dhchap-controller-key-file=key", "needs --dhchap-key-file"),
        ("key", "it has a key"),
        ("--dhchap-key-file=missing", "cannot read the key file"),
        ("--dhchap-key-file=key --output=key", "holds a key"),
        (&format!("--dhchap-key-file={key}"), "an argument holds a key"),
    ] {
        let said = bench.failure(&format!("{flags} {job}"));
        assert!(said.contains(words) && !said.contains(&key[10..30]), "{said}");
    }
    assert_eq!(fs::read_to_string(bench.path("key")).unwrap(), key);
}
