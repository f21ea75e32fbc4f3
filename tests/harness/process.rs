//! Running programs, and checking their exit status and output.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, thread};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::wait::{DEADLINE, poll};

/// A command made of the words of `line`. No shell reads it, so it has no quoting.
pub fn run(line: impl AsRef<str>) -> Run {
    let mut words = line.as_ref().split_whitespace();
    Run::new(words.next().expect("a program")).args(words)
}

/// Runs a Bash script, every step of which must succeed.
#[track_caller]
pub fn sh(script: impl AsRef<str>) -> Output {
    run("bash -euo pipefail -c").arg(script.as_ref()).succeeds()
}

/// A command that has not started yet.
#[must_use]
pub struct Run {
    command: Command,
    deadline: Duration,
}

impl Run {
    /// Runs `program`, with nothing on its standard input.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.stdin(Stdio::null());
        Self { command, deadline: DEADLINE }
    }

    /// Adds one argument, as it is.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments, as they are.
    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Starts it in `folder`.
    pub fn within(mut self, folder: impl AsRef<Path>) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Gives it a file of these bytes as its standard input.
    pub fn input(self, bytes: &[u8]) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
        self.input_from(file)
    }

    /// Gives it this file or pipe as its standard input.
    pub fn input_from(mut self, file: File) -> Self {
        self.command.stdin(file);
        self
    }

    /// Allows it longer than [`DEADLINE`].
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Starts it in the background.
    #[track_caller]
    pub fn spawn(mut self) -> Process {
        let line = format!("{:?}", self.command);
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let child = self.command.spawn().unwrap_or_else(|error| panic!("{line}: {error}"));
        Process { line, child, stdout, stderr, deadline: self.deadline }
    }

    /// Runs it to its end, whatever that is.
    #[track_caller]
    pub fn output(self) -> Output {
        self.spawn().wait()
    }

    /// Runs it, and expects exit status 0.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.output().exited(0)
    }

    /// Runs it, and expects exit status 1.
    #[track_caller]
    pub fn fails(self) -> Output {
        self.output().exited(1)
    }
}

/// A running program. Dropping it kills it, and shows its log if the test has failed.
pub struct Process {
    line: String,
    child: Child,
    stdout: File,
    stderr: File,
    deadline: Duration,
}

impl Process {
    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has written to standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stderr)).into_owned()
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> Vec<u8> {
        contents(&self.stdout)
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until `look` finds something in the log's whole lines. It must not end before that.
    #[track_caller]
    pub fn wait_for_log<T>(&mut self, mut look: impl FnMut(&str) -> Option<T>) -> T {
        let found = poll(self.deadline, || {
            let running = self.is_running();
            let found = self.log().rsplit_once('\n').and_then(|(lines, _)| look(lines));
            (found.is_some() || !running).then_some(found)
        });
        let Some(Some(found)) = found else { panic!("{} never logged what it should", self.line) };
        found
    }

    /// Sends it a signal, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let Some(status) = poll(self.deadline, || self.child.try_wait().unwrap()) else {
            panic!("gave up waiting for {} to end", self.line)
        };
        let (line, stdout, stderr) = (self.line.clone(), self.stdout(), self.log());
        Output { line, status, stdout, stderr }
    }

    /// Sends it SIGTERM, and expects exit status 0.
    #[track_caller]
    pub fn stop(&mut self) -> Output {
        self.signal(Signal::TERM);
        self.wait().exited(0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the log of {}\n{}", self.line, self.log());
        }
        let _ = self.child.kill();
        // A process that is stuck in the kernel must not hide the failure that left it there.
        poll(Duration::from_secs(10), || self.child.try_wait().ok()?);
    }
}

/// Reads a file without moving the offset that it shares with its writer.
fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

/// How a program ended, and what it wrote.
pub struct Output {
    line: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Expects this exit status.
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert!(self.status.code() == Some(code), "expected exit status {code} of {self}");
        self
    }

    /// Expects each of these words in standard error, in either case.
    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        let said = self.stderr.to_lowercase();
        for word in words {
            assert!(said.contains(&word.to_lowercase()), "expected {word:?} from {self}");
        }
        self
    }

    /// Standard output as text, without white space around it.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim().to_owned()
    }

    /// Standard output as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, which ended with {}", self.line, self.status)?;
        match str::from_utf8(&self.stdout) {
            Ok(text) if !text.contains('\0') => f.write_str(text)?,
            _ => writeln!(f, "({} bytes of data)", self.stdout.len())?,
        }
        f.write_str(&self.stderr)
    }
}

/// A temporary folder.
#[derive(Debug)]
pub struct Scratch(TempDir);

impl Scratch {
    /// Makes an empty one.
    pub fn new() -> Self {
        Self(TempDir::with_prefix("farblock-").unwrap())
    }

    /// The path of `name` in it, which need not exist.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).into_os_string().into_string().unwrap()
    }

    /// Makes a file of these bytes, and gives its path.
    pub fn file(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Makes a file that only its owner can read, as a key's must be, and gives its path.
    pub fn private_file(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.file(name, bytes);
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        path
    }

    /// Makes a folder, and gives its path.
    pub fn folder(&self, name: &str) -> String {
        let path = self.path(name);
        fs::create_dir(&path).unwrap();
        path
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}
