use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use farblock_backend::drive::Refusal;
use farblock_fabric::key_file;
use farblock_target_api::Adoption;
use farblock_target_core::export::{Key, NamespaceExport};
use proptest::prelude::*;
use rustix::fs::CWD;
use tempfile::TempDir;
use uuid::Uuid;

use super::check;
use super::load::{Loader, check_creatable};
use super::start::plan_start;
use crate::config::Config;
use crate::state::{Folder, LoadRequest};

/// A folder of files to serve, with a state folder inside.
struct Site(TempDir);

impl Site {
    fn with(files: &[&str]) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|name| site.replace(name, 0));
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Puts a new file at `name`, whose bytes are all `fill`.
    fn replace(&self, name: &str, fill: u8) {
        fs::write(self.path("draft"), [fill; 8192]).unwrap();
        self.rename("draft", name);
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn swap(&self, a: &str, b: &str) {
        [(a, "spare"), (b, a), ("spare", b)].iter().for_each(|(from, to)| self.rename(from, to));
    }

    /// A subsystem with a namespace for each list of keys.
    fn config(&self, namespaces: &[&str]) -> Config {
        let mut text = "state_dir = 'state'\n[[subsystem]]\nnqn = 'a'\n".to_owned();
        for (keys, id) in namespaces.iter().zip(1..) {
            text += &format!("[[subsystem.namespace]]\nid = {id}\n{}\n", keys.replace(", ", "\n"));
        }
        fs::write(self.path("f.toml"), text).unwrap();
        Config::read(&self.path("f.toml")).unwrap()
    }

    /// Loads the namespaces, and asserts that a check beforehand gave the same verdict.
    fn serve(&self, namespaces: &[&str]) -> Result<Vec<NamespaceExport>, String> {
        let config = self.config(namespaces);
        let text = |error| format!("{error:#}");
        let checked = check(&config).map_err(text);
        let folder = Folder::lock(&self.path("state")).unwrap();
        let mut loader = Loader::locking(&config, &folder, Duration::ZERO).unwrap();
        let loaded = plan_start(&mut loader, true, false).map_err(text);
        assert_eq!(checked.err().as_ref(), loaded.as_ref().err());
        let mut exports = loaded?.exports;
        loader.save().unwrap();
        loader.finish();
        Ok(exports.remove(0).namespaces)
    }

    /// Does what `farblockd adopt` does for the only namespace.
    fn adopt(&self, keys: &str, keep_identifiers: bool) {
        let (config, folder) = (self.config(&[keys]), Folder::lock(&self.path("state")).unwrap());
        let mut loader = Loader::locking(&config, &folder, Duration::ZERO).unwrap();
        let nqn = &loader.subsystem(&config.subsystems[0], None).unwrap().nqn;
        let adoption = Some(Adoption { keep_identifiers, reset_reservations: false });
        let wanted = &config.subsystems[0].namespaces[0];
        loader.open(LoadRequest { adoption, ..LoadRequest::new(nqn, wanted) }).unwrap();
        loader.save().unwrap();
        loader.finish();
    }

    fn ids(&self, namespaces: &[&str]) -> Vec<(Uuid, [u8; 16])> {
        self.serve(namespaces).unwrap().iter().map(|export| (export.uuid, export.nguid)).collect()
    }

    #[track_caller]
    fn refuses(&self, namespaces: &[&str], words: &str) -> String {
        let message = self.serve(namespaces).unwrap_err();
        assert!(message.contains(words), "wanted {words:?} in: {message}");
        message
    }
}

const A: &str = "path = 'a'";
const B: &str = "path = 'b'";
const UUID: &str = "uuid = '00000000-0000-0000-0000-000000000001'";

#[test]
fn identifiers_follow_the_drive() {
    let site = Site::with(&["a", "b"]);
    let (a, b) = (site.ids(&[A])[0], site.ids(&[B])[0]);
    assert!(a.0 != b.0 && a.1 != b.1);
    assert_eq!(site.ids(&[B, A]), [b, a]);
    site.rename("a", "c");
    assert_eq!(site.ids(&["path = 'c'"]), [a]);
}

#[test]
fn a_replaced_file_is_refused_until_the_remedy_is_followed() {
    let site = Site::with(&["a"]);
    let before = site.ids(&[A]);
    site.replace("a", 0);
    assert!(site.refuses(&[A], "different drive").contains("`farblockd adopt a 1`"));
    site.adopt(A, true);
    assert_eq!(site.ids(&[A]), before);
    site.replace("a", 1);
    site.refuses(&[A], "different drive");
    site.adopt(A, false);
    assert_ne!(site.ids(&[A]), before);
}

#[test]
fn a_crash_before_the_configuration_names_a_copy_never_serves_the_original_as_another_disk() {
    let site = Site::with(&["a", "b"]);
    let before = site.ids(&[A]);
    site.adopt(B, true);
    site.refuses(&[A], "different drive");
    site.adopt(B, true);
    assert_eq!(site.ids(&[B]), before);
}

#[test]
fn swapped_paths_are_refused_until_the_configuration_follows() {
    let site = Site::with(&["a", "b"]);
    let before = site.ids(&[A, B]);
    site.swap("a", "b");
    site.refuses(&[A, B], "different drive");
    assert_eq!(site.ids(&[B]), before[..1]);
    site.swap("a", "b");
    site.refuses(&[B], "different drive");
    assert_eq!(site.ids(&[A, B]), before);
}

#[test]
fn a_file_that_has_gone_is_not_replaced_by_an_empty_one() {
    let (site, sized) = (Site::with(&[]), "path = 'a', size = '1M'");
    let before = site.ids(&[sized]);
    assert_eq!(site.ids(&[sized]), before);
    fs::remove_file(site.path("a")).unwrap();
    site.refuses(&[sized], "now missing");
    assert!(!site.path("a").exists());
    site.adopt(sized, false);
    assert_ne!(site.ids(&[sized]), before);
}

#[test]
fn a_configured_uuid_moves_to_other_data_only_on_purpose() {
    let site = Site::with(&["a", "b"]);
    let before = site.ids(&[&format!("{A}, {UUID}")]);
    assert_eq!(before[0].0, Uuid::from_u128(1));
    assert_eq!(site.ids(&[A]), before);
    site.refuses(&[&format!("memory = 512, {UUID}")], "belongs to a different drive");
    let moved = format!("{B}, {UUID}");
    site.refuses(&[&moved], "belongs to a different drive");
    site.adopt(&moved, true);
    assert_eq!(site.ids(&[&moved]), before);
}

#[test]
fn memory_gets_new_identifiers_unless_they_are_configured() {
    let site = Site::with(&[]);
    let namespaces = ["memory = '1M'", &format!("memory = '1M', {UUID}")];
    let (first, second) = (site.ids(&namespaces), site.ids(&namespaces));
    assert!(first[0].0 != second[0].0 && first[0].1 != second[0].1);
    assert_eq!(first[1], second[1]);
}

#[test]
fn any_number_of_drives_may_have_no_nguid_and_that_is_recorded() {
    let site = Site::with(&["a", "b"]);
    let first = site.ids(&["path = 'a', nguid = 'none'", "path = 'b', nguid = 'none'"]);
    assert_eq!([first[0].1, first[1].1], [[0; 16]; 2]);
    assert_eq!(site.ids(&["path = 'a'", "path = 'b'"]), first);
}

#[test]
fn the_block_size_is_the_recorded_one() {
    let site = Site::with(&["a"]);
    site.ids(&["path = 'a', block_size = 8192"]);
    assert_eq!(site.serve(&[A]).unwrap()[0].geometry.block_bytes, 8192);
    site.refuses(&["path = 'a', block_size = 4096"], "recorded block size is 8192");
}

#[test]
fn a_size_never_changes_an_existing_file() {
    let site = Site::with(&[]);
    fs::write(site.path("a"), [7; 8200]).unwrap();
    for keys in ["path = 'a', size = '4K'", "path = 'a', size = '1M'"] {
        assert_eq!(site.serve(&[keys]).unwrap()[0].geometry.bytes(), 8192);
        assert_eq!(fs::read(site.path("a")).unwrap(), [7; 8200]);
    }
    fs::write(site.path("b"), []).unwrap();
    site.refuses(&["path = 'b', size = '1M'"], "never resized");
}

#[test]
fn one_file_is_exported_once_under_any_name() {
    let site = Site::with(&["a"]);
    symlink("a", site.path("soft")).unwrap();
    symlink(".", site.path("here")).unwrap();
    fs::hard_link(site.path("a"), site.path("hard")).unwrap();
    site.refuses(&[A, "path = 'soft'"], "already exported");
    site.refuses(&[A, "path = 'hard'"], "already exported");
    site.refuses(&["path = 'n', size = '1M'", "path = 'here/n', size = '1M'"], "already exported");
    let _running = site.serve(&[A]).unwrap();
    site.refuses(&["path = 'hard'"], &format!("process {}", std::process::id()));
}

#[test]
fn what_is_no_drive_is_named() {
    let site = Site::with(&[]);
    rustix::fs::mkfifoat(CWD, site.path("pipe"), rustix::fs::Mode::RWXU).unwrap();
    symlink("nowhere", site.path("link")).unwrap();
    site.refuses(&[A], "f.toml, line 4: cannot export");
    site.refuses(&[A], "does not exist");
    site.refuses(&["path = '.'"], "a folder");
    site.refuses(&["path = 'pipe'"], "a pipe");
    site.refuses(&["path = '/dev/null'"], "a character device");
    site.refuses(&["path = 'link', size = '1M'"], "a link");
    site.refuses(&["path = 'no/a', size = '1M'"], "its folder does not exist");
    assert!(matches!(check_creatable(Path::new("/dev/nvme9n9")), Err(Refusal::NoDevice)));
    assert_eq!(fs::read_dir(site.path("state")).unwrap().count(), 1, "only its lock");
}

#[test]
fn the_daemons_own_files_are_not_exported_under_any_name() {
    let site = Site::with(&["a", "key"]);
    let uuid = site.ids(&[A])[0].0;
    let store = format!("state/reservations/{uuid}");
    symlink("state", site.path("link")).unwrap();
    symlink("f.toml", site.path("soft")).unwrap();
    fs::hard_link(site.path(&store), site.path("hard")).unwrap();
    let new = ["state/change.json", "state/target.json.new", "link/drives/a.json"];
    for path in [&store, "state/lock", "link/lock", "hard"].into_iter().chain(new) {
        site.refuses(&[&format!("path = '{path}', size = '1M'")], "own files in the state folder");
    }
    assert!(new.iter().all(|path| !site.path(path).exists()));
    for path in ["f.toml", "soft"] {
        site.refuses(&[&format!("path = '{path}'")], "the daemon's configuration file");
    }

    fs::remove_file(site.path("key")).unwrap();
    key_file::create(&site.path("key"), &Key::generate(None)).unwrap();
    let host = "[[subsystem.host]], nqn = 'h', dhchap_key_file = 'key'";
    site.refuses(&[&format!("path = 'key', {host}")], "it is the key file");
    site.ids(&[
        A,
        "path = 'state/volume.img', size = '1M'",
        "path = 'state/drives/volume.img', size = '1M'",
    ]);
    site.ids(&[&format!("path = 'state/volume.img', {host}")]);
}

#[test]
fn a_start_that_fails_later_leaves_no_file_and_no_record() {
    let (site, sized) = (Site::with(&["b"]), "path = 'a', size = '1M'");
    let config = site.config(&[sized, "path = 'b', block_size = 8192"]);
    let folder = Folder::lock(&site.path("state")).unwrap();
    let mut loader = Loader::locking(&config, &folder, Duration::ZERO).unwrap();
    plan_start(&mut loader, true, false).and_then(|_| loader.save()).unwrap();
    drop(loader);
    drop(folder);
    assert!(!site.path("a").exists() && site.path("b").exists());
    site.ids(&["memory = '1M'", "path = 'b', block_size = 4096"]);

    site.replace("b", 0);
    site.refuses(&[sized, B], "different drive");
    assert!(!site.path("a").exists());
    site.ids(&[sized]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    /// The model: each file's bytes say which file it is.
    #[test]
    fn a_uuid_and_its_data_stay_together_whatever_happens_to_the_paths(
        steps in proptest::collection::vec((0..8, 0..3usize, 1..3usize), 1..14),
    ) {
        let (site, names) = (Site::with(&[]), ["a", "b", "c"]);
        names.iter().zip(100..).for_each(|(name, fill)| site.replace(name, fill));
        let mut uuids = HashMap::new();
        for (fill, (action, first, offset)) in (0..).zip(steps) {
            let chosen = [names[first], names[(first + offset) % 3]];
            match action {
                0 => site.replace(chosen[0], fill),
                1 => site.swap(chosen[0], chosen[1]),
                _ => {
                    let keys = chosen.map(|name| format!("path = '{name}'"));
                    let served = site.serve(&[&*keys[0], &*keys[1]][..offset]);
                    prop_assert!(served.as_ref().err().is_none_or(|e| e.contains("different drive")));
                    for export in served.unwrap_or_default() {
                        let mut data = [0];
                        File::open(&export.label)?.read_exact_at(&mut data, 0)?;
                        prop_assert_eq!(*uuids.entry(data).or_insert(export.uuid), export.uuid);
                    }
                }
            }
        }
        prop_assert_eq!(uuids.values().collect::<HashSet<_>>().len(), uuids.len());
    }
}
