use std::fs;

use farblock_target_core::export::Access;

use super::*;

fn subsystem(nqn: Option<&str>, serial: Option<&str>) -> Subsystem {
    let nqn = nqn.map(|nqn| nqn.parse().unwrap());
    Subsystem { serial: serial.map(str::to_owned), ..Subsystem::new(nqn, Access::AnyHost) }
}

fn start(dir: &Path, wanted: &Subsystem) -> (Nqn, String) {
    let mut state = State::read(dir).unwrap();
    let names = state.subsystem(wanted, None).unwrap();
    state.save(&Folder::lock(dir).unwrap()).unwrap();
    names
}

#[test]
fn names_and_serials_are_kept_whatever_the_name_holds() {
    let dir = tempfile::tempdir().unwrap();
    let wanted = [None, Some("../../a/\"b\" é"), Some("c")].map(|nqn| subsystem(nqn, None));
    let first = wanted.each_ref().map(|wanted| start(dir.path(), wanted));
    assert_eq!(wanted.each_ref().map(|wanted| start(dir.path(), wanted)), first);
    assert_eq!(BTreeSet::from_iter(first.iter().map(|(_, serial)| serial)).len(), 3);
    assert!(first.iter().all(|(_, serial)| serial.len() == 20));
}

#[test]
fn subsystems_may_share_a_serial_since_hosts_tell_them_apart_by_nqn() {
    let dir = tempfile::tempdir().unwrap();
    let (_, serial) = start(dir.path(), &subsystem(Some("a"), None));
    let mut state = State::read(dir.path()).unwrap();
    state.subsystem(&subsystem(Some("b"), Some(&serial)), None).unwrap();
    assert_eq!(state.subsystem(&subsystem(Some("a"), None), None).unwrap().1, serial);
}

#[test]
fn version_one_is_read_and_no_part_of_it_passes_for_the_whole() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("drives/any.json");
    let text = r#"{"version": 1, "path": "/a", "fingerprint": "file 1", "block_size": 4096,
        "uuid": "00000000-0000-0000-0000-000000000001",
        "nguid": "00000000-0000-0000-0000-000000000002"}"#;
    fs::create_dir(file.parent().unwrap()).unwrap();
    let read = |text: &str| {
        fs::write(&file, text).unwrap();
        State::read(dir.path()).map_err(|error| error.to_string())
    };
    let record = &read(text).unwrap().drives[&file];
    assert_eq!((record.block_size, record.uuid.as_u128(), record.nguid.as_u128()), (4096, 1, 2));

    let cut = (0..text.len()).map(|length| text[..length].to_owned());
    let edits = [("4096", "4097"), ("0001", "0000"), ("nguid", "guid"), ("n\": 1", "n\": 0")];
    for damaged in cut.chain(edits.map(|(right, wrong)| text.replace(right, wrong))) {
        let state = read(&damaged).unwrap();
        assert!(state.drives.is_empty(), "{damaged}");
        assert!(state.damage().next().unwrap().contains("any.json is damaged"), "{damaged}");
    }
    assert!(read(r#"{"version": 2}"#).err().unwrap().contains("Upgrade"));
}

#[test]
fn a_save_that_was_cut_short_leaves_the_old_contents() {
    let dir = tempfile::tempdir().unwrap();
    let before = start(dir.path(), &subsystem(None, None));
    let file = fs::read_dir(dir.path().join("subsystems")).unwrap().next().unwrap().unwrap().path();
    fs::write(file.with_extension("new"), "{\"vers").unwrap();
    assert_eq!(start(dir.path(), &subsystem(None, None)), before);
    start(dir.path(), &subsystem(None, Some("other")));
    assert_eq!(start(dir.path(), &subsystem(None, None)).1, "other");
}

#[test]
fn two_live_daemons_never_share_an_identity_and_a_successor_does() {
    let dir = tempfile::tempdir().unwrap();
    let (a, b) = (dir.path().join("a"), dir.path().join("b"));
    let first = Folder::lock(&a).unwrap();
    let identity = first.identity().unwrap();
    assert!(Folder::lock(&a).err().unwrap().to_string().contains("in use by process"));
    assert_ne!(Folder::lock(&b).unwrap().identity().unwrap(), identity);
    drop(first);

    let second = Folder::lock(&a).unwrap();
    assert_eq!(second.identity().unwrap(), identity);
    fs::remove_file(a.join("lock")).unwrap();
    assert_ne!(Folder::lock(&a).unwrap().identity().unwrap(), identity);
}
