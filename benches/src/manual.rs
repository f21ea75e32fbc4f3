//! Converts the text of `--help` into a clap command, for the man page and the shell completions.
//!
//! It is not used for parsing, since clap cannot keep the order of options that fio's jobs need.

use clap::{Arg, ArgAction, Command, ValueHint};

use crate::cli::USAGE;
use crate::job;

pub fn command() -> Command {
    let [about, usage, example, jobs, options, flags] = Vec::from_iter(USAGE.split("\n\n"))[..]
    else {
        unreachable!("a test reads the same text")
    };
    let files = Arg::new("JOB_FILE").action(ArgAction::Append).value_hint(ValueHint::FilePath);
    Command::new("farblock-bench")
        .about(about)
        .override_usage(usage.trim_start_matches("Usage: "))
        .after_help(format!("An example:\n{example}"))
        .arg(files.help("Jobs in fio's format"))
        .arg(Arg::new("name").long("name").value_name("JOB").help(jobs))
        .args(flags.lines().skip(1).filter_map(flag))
        .args(job_options(options))
}

/// Parses a line such as `--output=FILE  Write the results`. clap adds `--help` and `--version`.
fn flag(line: &'static str) -> Option<Arg> {
    let (form, help) = line.trim().strip_prefix("--")?.split_once("  ")?;
    let named = |name| Arg::new(name).long(name).help(help.trim());
    Some(match form.split_once('=') {
        Some((name, "FILE")) => named(name).value_name("FILE").value_hint(ValueHint::FilePath),
        Some((name, value)) => named(name).value_name(value),
        None => named(form).action(ArgAction::SetTrue),
    })
}

/// Parses the table of job options. Each line has an optional topic, two spaces, and option names.
fn job_options(table: &'static str) -> impl Iterator<Item = Arg> {
    let names = table.lines().skip(1).filter_map(|line| line.rsplit("  ").next());
    names.flat_map(str::split_whitespace).map(|name| {
        let action = if job::is_switch(name) { ArgAction::SetTrue } else { ArgAction::Set };
        let option = Arg::new(name).long(name).help("As in fio").help_heading("Job options");
        if action.takes_values() { option.value_name("VALUE") } else { option }.action(action)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{self, Request};

    /// The error that the benchmark gives for a job with this one extra argument, if any.
    fn refusal(word: &str) -> Option<String> {
        let words = ["--name=job", "--filename=file", word].into_iter().map(Into::into);
        let check = |request| match request {
            Request::Run(arguments) => crate::sweep::jobs(&arguments.jobs.gather()?, &[]).map(drop),
            Request::Print(_) => Ok(()),
        };
        cli::parse(words).and_then(check).err().map(|error| format!("{error:#}"))
    }

    #[test]
    fn every_option_in_the_manual_exists_and_takes_a_value_if_it_says_so() {
        assert!(refusal("--no-such-option").unwrap().contains("not supported"));
        command().debug_assert();
        let command = command();
        let options = Vec::from_iter(command.get_arguments().filter(|it| !it.is_positional()));
        for name in ["sweep", "data-digest", "filename", "norandommap", "lat_percentiles"] {
            assert!(options.iter().any(|option| option.get_id() == name), "{name}");
        }
        for option in options {
            let said = refusal(&format!("--{}", option.get_id())).unwrap_or_default();
            assert!(!said.contains("not supported"), "{said}");
            // A log's name is the job's unless it is given.
            let wants_value =
                said.contains("give it a value") || option.get_id().as_str().ends_with("_log");
            assert_eq!(wants_value, option.get_action().takes_values(), "{}", option.get_id());
        }
    }
}
