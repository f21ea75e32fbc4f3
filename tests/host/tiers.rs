//! No test can fall out of every tier unnoticed.
//!
//! `make test` runs every test in the workspace that is not ignored. The later tiers run the ignored
//! tests of four folders. That leaves two ways to lose a test: to ignore it in another folder, and
//! to put it in a file that no module declares.

use std::fs;
use std::path::{Path, PathBuf};

use farblock_tests::repository;

/// Each folder whose tests may be ignored, by its name in `tests/`, and the flag that runs them.
const LATER_TIERS: [(&str, &str); 4] = [
    ("guest", "--ignored"),
    ("release", "--ignored"),
    ("cluster", "--ignored"),
    ("ceph", "--include-ignored"),
];

/// Every Rust file of the project below `folder`.
fn sources(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        // Cargo tags the folders that it builds in.
        let is_skipped =
            name.starts_with('.') || name == "target" || path.join("CACHEDIR.TAG").exists();
        if entry.file_type().unwrap().is_dir() && !is_skipped {
            found.extend(sources(&path));
        } else if name.ends_with(".rs") {
            found.push(path);
        }
    }
    found
}

/// The lines of a file, without their indentation.
fn lines(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap_or_default().lines().map(|line| line.trim().into()).collect()
}

#[test]
fn a_test_is_ignored_only_where_a_later_tier_runs_it() {
    let (tests, makefile) = (repository().join("tests"), lines(&repository().join("Makefile")));
    for (tier, flag) in LATER_TIERS {
        let flags = format!("--test {tier} -- {flag}");
        assert!(makefile.iter().any(|line| line.contains(&flags)), "no goal has `{flags}`");
    }

    // The harness has the macro that declares a guest case for each transport.
    let may_ignore = |path: &Path| {
        path == tests.join("harness/lab.rs")
            || LATER_TIERS.iter().any(|(tier, _)| path.starts_with(tests.join(tier)))
    };
    let ignores = |line: &String| line.starts_with("#[ignore");
    let (allowed, lost): (Vec<_>, Vec<_>) = sources(repository())
        .into_iter()
        .filter(|path| lines(path).iter().any(ignores))
        .partition(|path| may_ignore(path));
    assert!(lost.is_empty(), "no tier runs the ignored tests of {lost:?}");
    assert!(!allowed.is_empty(), "the search finds no ignored test at all");
}

/// Whether Cargo builds the file as a crate's root, or its parent module declares it.
fn is_compiled(path: &Path) -> bool {
    let module = if path.ends_with("mod.rs") { path.parent().unwrap() } else { path };
    let (name, folder) = (module.file_stem().unwrap().to_str().unwrap(), module.parent().unwrap());
    let is_beside_manifest = folder.with_file_name("Cargo.toml").exists();
    if ["main", "lib"].contains(&name)
        || folder.ends_with("src/bin")
        || folder.ends_with("tests") && is_beside_manifest && folder != repository().join("tests")
    {
        return true;
    }
    let parents = ["main.rs", "lib.rs", "mod.rs"].map(|parent| folder.join(parent));
    let declares = |line: &String| line.ends_with(&format!("mod {name};")) && !line.contains("//");
    parents.iter().chain([&folder.with_extension("rs")]).any(|it| lines(it).iter().any(declares))
}

#[test]
fn every_file_with_tests_is_compiled() {
    let has_tests = |path: &PathBuf| {
        lines(path).iter().any(|line| line == "#[test]" || line == "over_each_transport! {")
    };
    let (compiled, lost): (Vec<_>, Vec<_>) =
        sources(repository()).into_iter().filter(has_tests).partition(|path| is_compiled(path));
    assert!(lost.is_empty(), "no module declares {lost:?}");
    assert!(compiled.contains(&repository().join(file!())), "the search misses this file");
}
