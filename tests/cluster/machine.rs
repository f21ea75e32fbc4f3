//! A guest that takes commands, and whose drive and logs outlast its power.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

use farblock_tests::{DEADLINE, binaries, repository, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::network::Network;

/// It runs `tests/cluster/shell`, whose functions its scripts can call.
pub struct Machine {
    pub name: &'static str,
    /// The last byte of its addresses.
    pub number: u8,
    folder: PathBuf,
    links: Vec<String>,
    guest: Child,
    replies: Receiver<String>,
}

impl Machine {
    /// Starts to boot, with an empty drive. Its RDMA device is on the first network.
    pub fn new(test: &str, name: &'static str, number: u8, networks: &[&Network]) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cluster").join(test).join(name);
        _ = fs::remove_dir_all(&folder);
        let links = Vec::from_iter(networks.iter().map(|network| network.port(number)));
        let (guest, replies) = boot(name, &folder, &links);
        Self { name, number, folder, links, guest, replies }
    }

    /// Starts to boot again. Only the drive is as it was.
    pub fn power_on(&mut self) {
        assert!(!self.is_on(), "{} is on", self.name);
        (self.guest, self.replies) = boot(self.name, &self.folder, &self.links);
    }

    /// Kills its emulator.
    pub fn power_off(&mut self) {
        assert!(self.is_on(), "{} is off", self.name);
        self.kill();
        self.wait_until_off();
    }

    fn kill(&self) {
        let pid = fs::read_to_string(self.folder.join("pid")).ok();
        if let Some(pid) = pid.and_then(|text| Pid::from_raw(text.trim().parse().ok()?)) {
            _ = kill_process(pid, Signal::KILL);
            _ = fs::remove_file(self.folder.join("pid"));
        }
    }

    /// Whether the emulator runs. A reset of the guest ends it too.
    pub fn is_on(&mut self) -> bool {
        self.guest.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait_until_off(&mut self) {
        wait_until(&format!("{} to stop", self.name), || !self.is_on());
    }

    /// Starts a Bash script. [`Self::finish`] must be next.
    #[track_caller]
    pub fn start(&mut self, script: impl AsRef<str>) {
        let input = self.guest.stdin.as_mut().unwrap();
        let sent = input.write_all(format!("{}\0", script.as_ref()).as_bytes());
        assert!(sent.is_ok(), "{} is off", self.name);
    }

    /// Waits for the script, every step of which must succeed, and gives all that it wrote.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        let [Ok(output), Ok(status)] = [(); 2].map(|()| self.replies.recv_timeout(DEADLINE)) else {
            panic!("{} has stopped, or its script never ended", self.name)
        };
        assert!(status == "0", "a script on {} ended with {status}:\n{output}", self.name);
        output.trim().to_owned()
    }

    /// Runs a Bash script, every step of which must succeed, and gives all that it wrote.
    #[track_caller]
    pub fn sh(&mut self, script: impl AsRef<str>) -> String {
        self.start(script);
        self.finish()
    }

    /// Its system log, of every boot.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap_or_default()).into()
    }

    /// Waits for these words past the first `known` bytes of its log.
    #[track_caller]
    pub fn wait_for_log(&self, known: usize, words: &str) {
        wait_until(&format!("{} to log `{words}`", self.name), || {
            self.log()[known..].contains(words)
        });
    }

    /// The folder that it has as `$LAB_OUT`.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The file that is its drive.
    pub fn drive(&self) -> PathBuf {
        self.folder.join("drive")
    }

    /// Deletes its drive, so that its next boot finds an empty one.
    pub fn replace_drive(&mut self) {
        assert!(!self.is_on(), "{} is on", self.name);
        fs::remove_file(self.drive()).unwrap();
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if self.is_on() {
            self.kill();
        }
        // This closes its input, which ends a guest that had no process to kill yet.
        _ = self.guest.wait();
        _ = fs::remove_file(self.drive());
        if thread::panicking() {
            let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
            for path in files.map(|file| file.path()) {
                let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
                let lines = Vec::from_iter(text.lines());
                let end = &lines[lines.len().saturating_sub(60)..];
                eprintln!("--- the end of {}\n{}", path.display(), end.join("\n"));
            }
        }
    }
}

/// Runs a script on two machines at the same time, and gives what each wrote.
#[track_caller]
pub fn on_both(machines: &mut [Machine; 2], script: &str) -> [String; 2] {
    let [one, other] = machines;
    one.start(script);
    other.start(script);
    [one.finish(), other.finish()]
}

fn boot(name: &str, folder: &Path, links: &[String]) -> (Child, Receiver<String>) {
    fs::create_dir_all(folder).unwrap();
    let mut guest = Command::new(repository().join("tests/lab/guest"))
        .args(["--cpus", "1", "--memory", "1024", "--timeout", "3600", "--stdin", "--keep"])
        .arg(folder)
        .args(links.iter().flat_map(|link| ["--link", link]))
        .arg(repository().join("tests/cluster/shell"))
        .arg(name)
        .arg(binaries())
        .env("LAB_OUT", folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(fs::File::create(folder.join("emulator.log")).unwrap())
        .spawn()
        .unwrap();
    let (sender, replies) = mpsc::channel();
    let parts = BufReader::new(guest.stdout.take().unwrap()).split(0).map_while(Result::ok);
    let mut texts = parts.map(|part| String::from_utf8_lossy(&part).into_owned());
    thread::spawn(move || texts.try_for_each(|text| sender.send(text)));
    (guest, replies)
}
