//! Runs `farblockd` in a folder of its own, and reads its log.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Well under the daemon's own wait for a claim, so a refusal that comes late fails its test.
const DEADLINE: Duration = Duration::from_secs(60);

/// A process that is killed when dropped.
pub struct Daemon {
    child: Child,
    lines: Receiver<String>,
    pub log: String,
}

impl Daemon {
    /// Runs in `dir`, with `arguments` split at spaces.
    pub fn run(dir: &Path, arguments: &str) -> Self {
        let mut child = command(dir, arguments).stderr(Stdio::piped()).spawn().unwrap();
        let (stderr, (sender, lines)) = (child.stderr.take().unwrap(), mpsc::channel());
        thread::spawn(move || {
            BufReader::new(stderr).lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Self { child, lines, log: String::new() }
    }

    /// Serves to any host on a free port, with the state folder `dir/state`.
    pub fn serve(dir: &Path, arguments: &str) -> Self {
        let fixed = "--allow-any-host --listen tcp://127.0.0.1:0 --state-dir state";
        Self::run(dir, &format!("serve {arguments} {fixed}"))
    }

    #[track_caller]
    pub fn logs(mut self, words: &str) -> Self {
        while !self.log.contains(words) {
            assert!(self.read_line(), "it ended without {words:?}:\n{}", self.log);
        }
        self
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        self.logs("\nlistening on tcp://127.0.0.1:")
    }

    #[track_caller]
    pub fn exits(mut self, code: i32, words: &str) {
        while self.read_line() {}
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.log);
        assert!(self.log.contains(words), "wanted {words:?} in:\n{}", self.log);
    }

    pub fn signal(self, signal: Signal) -> Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    #[track_caller]
    fn read_line(&mut self) -> bool {
        match self.lines.recv_timeout(DEADLINE) {
            Ok(line) => self.log += &format!("{line}\n"),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("it went quiet after:\n{}", self.log),
        }
        true
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn command(dir: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farblockd"));
    command.current_dir(dir).env_remove("FARBLOCK_LOG").args(arguments.split_whitespace());
    command
}

/// The only subsystem of the daemon whose state folder is `dir/state`.
pub fn subsystem(dir: &Path) -> Value {
    let output = command(dir, "status --json --state-dir state").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["subsystems"][0].take()
}
