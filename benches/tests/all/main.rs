//! `farblock-bench` as its users run it.

mod guard;
mod jobs;
mod keys;
mod output;
#[allow(dead_code)]
#[path = "../../../initiator/tests/all/target.rs"]
mod target;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A folder to run in. It is beside the build, since a tmpfs may have no direct I/O.
struct Bench(TempDir);

struct Ended {
    succeeded: bool,
    output: String,
    errors: String,
}

impl Bench {
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_farblock-bench"));
        command.current_dir(&self.0).arg("--host-nqn=nqn.2026-12.org.example:bench");
        command.args(arguments.split_whitespace());
        command
    }

    fn run(&self, arguments: &str) -> Ended {
        finish(&mut self.command(arguments))
    }

    /// The jobs of a run that succeeds.
    fn jobs(&self, arguments: &str) -> Value {
        self.run(&format!("--output-format=json {arguments}")).json()["jobs"].take()
    }

    /// The message of a run that fails.
    fn failure(&self, arguments: &str) -> String {
        let ended = self.run(arguments);
        assert!(!ended.succeeded, "{arguments} succeeded");
        ended.errors
    }
}

fn finish(command: &mut Command) -> Ended {
    let ended = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [output, errors] = [ended.stdout, ended.stderr].map(|it| String::from_utf8(it).unwrap());
    Ended { succeeded: ended.status.success(), output, errors }
}

impl Ended {
    fn json(&self) -> Value {
        assert!(self.succeeded, "{}", self.errors);
        serde_json::from_str(&self.output).unwrap()
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
