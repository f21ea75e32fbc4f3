//! Checks the links in the manual, and the pages of it that other files name.

use std::fs;
use std::path::{Path, PathBuf};

/// A larger file is not source. It may be the disk image of the README's example.
const MAX_TEXT_BYTES: u64 = 1 << 20;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The name and text of each text file under `folder`, apart from hidden files and build output.
fn text_files(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name();
        if name == "target" || name.as_encoded_bytes().starts_with(b".") {
            continue;
        }
        let metadata = entry.metadata().unwrap();
        if metadata.is_dir() {
            files.extend(text_files(&entry.path()));
        } else if metadata.is_file()
            && metadata.len() <= MAX_TEXT_BYTES
            && let Ok(text) = fs::read_to_string(entry.path())
        {
            files.push((entry.path(), text));
        }
    }
    files
}

/// The parts of a page that are outside its code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2)
}

/// The anchor that GitHub gives to each heading of a page.
fn anchors(page: &str) -> impl Iterator<Item = String> {
    let headings = prose(page).flat_map(str::lines).filter(|line| line.starts_with('#'));
    headings.map(|heading| {
        let title = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        title.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).collect()
    })
}

/// The destination of each link on a page, apart from web addresses.
fn links(page: &str) -> impl Iterator<Item = &str> {
    let links = prose(page).flat_map(|text| text.split("](").skip(1));
    links.filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let file = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if anchor.is_empty() {
        return file.exists();
    }
    fs::read_to_string(file).is_ok_and(|text| anchors(&text).any(|heading| heading == anchor))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut pages = text_files(&repository());
    pages.retain(|(file, _)| file.extension() == Some("md".as_ref()));
    assert!(pages.iter().any(|(_, text)| links(text).next().is_some()));
    let mut broken = Vec::new();
    for (page, text) in &pages {
        broken.extend(links(text).filter(|link| !leads_somewhere(page, link)).map(|it| (page, it)));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let docs = repository().join("docs");
    let index = docs.join("README.md");
    let listed =
        Vec::from_iter(links(&fs::read_to_string(&index).unwrap()).map(|it| docs.join(it)));
    for (page, _) in text_files(&docs) {
        assert!(page == index || listed.contains(&page), "the index lacks {}", page.display());
    }
}

#[test]
fn every_page_that_a_message_or_a_comment_names_exists() {
    let mut named = Vec::new();
    for (file, text) in text_files(&repository()) {
        let words = text.split(|letter: char| !letter.is_alphanumeric() && !"/-.".contains(letter));
        let paths =
            words.filter_map(|word| Some(word[word.find("docs/")?..].trim_end_matches('.')));
        let pages = paths.filter(|path| path.ends_with(".md"));
        named.extend(pages.map(|page| (file.clone(), page.to_owned())));
    }
    assert!(!named.is_empty());
    named.retain(|(_, page)| !repository().join(page).exists());
    assert!(named.is_empty(), "{named:#?}");
}
