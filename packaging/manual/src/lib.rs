//! Man pages and shell completions, written by each program from its own argument definitions.
//!
//! This crate serves Farblock's programs, and is not a stable API.

#![forbid(unsafe_code)]

use std::path::Path;
use std::{env, fs, io, process};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

const FLAG: &str = "--write-manual";
const PROGRAMS: [&str; 3] = ["farblockd", "farblock", "farblock-bench"];

/// If the program was called as `PROGRAM --write-manual FOLDER`, fills that folder and exits.
///
/// The files are laid out as in Debian's `/usr/share`.
pub fn write_if_asked(command: impl FnOnce() -> Command) {
    let words = Vec::from_iter(env::args_os().skip(1));
    let [flag, folder] = &words[..] else { return };
    if flag != FLAG {
        return;
    }
    if let Err(error) = write(public(&command()), Path::new(folder)) {
        let folder = folder.display();
        eprintln!("error: cannot write the manual in {folder}: {error}. Give another folder");
        process::exit(1);
    }
    process::exit(0);
}

/// `command` without its hidden subcommands, which the shells would offer.
fn public(command: &Command) -> Command {
    let keep = |text: &str| &*text.to_owned().leak();
    let mut copy = Command::new(keep(command.get_name()))
        .version(keep(command.get_version().unwrap_or(env!("CARGO_PKG_VERSION"))))
        .disable_help_subcommand(true)
        .subcommand_required(command.is_subcommand_required_set())
        .args(command.get_arguments())
        .groups(command.get_groups())
        .subcommands(command.get_subcommands().filter(|it| !it.is_hide_set()));
    if let Some(text) = command.get_about() {
        copy = copy.about(text.clone());
    }
    if let Some(text) = command.get_long_about() {
        copy = copy.long_about(text.clone());
    }
    if let Some(text) = command.get_after_help() {
        copy = copy.after_help(text.clone());
    }
    if let Some(text) = command.get_overridden_usage() {
        copy = copy.override_usage(text.clone());
    }
    copy
}

fn write(mut command: Command, folder: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    for (shell, file) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/vendor-completions/_{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), &name, &mut script);
        save(&folder.join(file), &script)?;
    }
    command.build();
    write_pages(&command, &folder.join("man/man1"))
}

/// One page for `command`, and one for each subcommand below it.
fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let man = Man::new(command.clone())
        .title(name.to_uppercase())
        .date(env!("CARGO_PKG_VERSION"))
        .source("Farblock")
        .manual("Farblock Manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    // No hyphenation, which would break flags and paths.
    Roff::new().control("nh", []).to_writer(&mut page)?;
    man.render_name_section(&mut page)?;
    let usage = command.clone().render_usage().to_string();
    section("SYNOPSIS", usage.trim_start_matches("Usage:")).to_writer(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    if let Some(notes) = command.get_after_help() {
        section("NOTES", &notes.to_string()).to_writer(&mut page)?;
    }
    see_also(name).to_writer(&mut page)?;
    save(&folder.join(man.get_filename()), &page)?;
    command.get_subcommands().try_for_each(|below| write_pages(below, folder))
}

/// A section that keeps the line breaks of `text`.
fn section(title: &str, text: &str) -> Roff {
    let mut roff = Roff::new();
    roff.control("SH", [title]);
    for line in text.lines() {
        roff.text([roman(line.trim())]).control("br", []);
    }
    roff
}

fn see_also(name: &str) -> Roff {
    let mut roff = Roff::new();
    roff.control("SH", ["SEE ALSO"]);
    for program in PROGRAMS.into_iter().filter(|&program| program != name) {
        roff.text([bold(program), roman("(1),")]);
    }
    roff.text([roman("and the manual in /usr/share/doc/farblock/docs.")]);
    roff
}

fn save(file: &Path, bytes: &[u8]) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(file, bytes)
}
