//! `farblock`.

use std::fs;

use serde_json::Value;

use crate::{HOST, Process, Run, Scratch, binaries, run, wait_until};

/// `farblock` with the words of `line` as its arguments, as [`HOST`].
pub fn farblock(line: impl AsRef<str>) -> Run {
    farblock_as(HOST, line)
}

/// Like [`farblock()`], as the host with this NQN.
pub fn farblock_as(host: &str, line: impl AsRef<str>) -> Run {
    Run::new(binaries().join("farblock")).args(line.as_ref().split_whitespace()).args([
        "--host-nqn",
        host,
        "--host-id",
        &host_id(host),
    ])
}

/// A UUID that belongs to this host name alone.
pub(crate) fn host_id(host: &str) -> String {
    format!("{:08x}-0000-4000-8000-000000000001", crc32c::crc32c(host.as_bytes()))
}

/// A running `farblock mount`.
pub struct Mount {
    /// Its process.
    pub process: Process,
    folder: String,
    _scratch: Scratch,
}

impl Mount {
    /// Mounts on a new folder. `line` has the namespaces and any options.
    #[track_caller]
    pub fn start(line: &str) -> Self {
        let scratch = Scratch::new();
        let folder = scratch.folder("mount");
        let mut process = farblock(format!("mount {line} {folder}")).spawn();
        process.wait_for_log(|log| log.contains("mounted").then_some(()));
        let mount = Self { process, folder, _scratch: scratch };
        assert!(mount.is_mounted(), "nothing is mounted on {}", mount.folder);
        mount
    }

    /// The folder that it is mounted on.
    pub fn folder(&self) -> &str {
        &self.folder
    }

    /// The path of a namespace's file.
    pub fn file(&self, nqn: &str, nsid: u32) -> String {
        let name = nqn.replace(|c: char| !c.is_alphanumeric() && !".-".contains(c), "_");
        format!("{}/{name}-n{nsid}", self.folder)
    }

    /// What `farblock list` says of it.
    #[track_caller]
    pub fn listing(&self) -> Value {
        let list = Run::new(binaries().join("farblock")).args(["list", "--json"]).succeeds().json();
        let mut all = list["attachments"].as_array().unwrap().iter();
        all.find(|it| it["path"] == *self.folder).unwrap().clone()
    }

    /// Waits until `farblock list` shows these states for the paths of its first subsystem.
    #[track_caller]
    pub fn wait_for_paths(&self, states: &[&str]) {
        wait_until(&format!("the paths to be {states:?}"), || {
            let paths = &self.listing()["subsystems"][0]["paths"];
            states.iter().enumerate().all(|(index, state)| paths[index]["state"] == *state)
        });
    }

    /// Ends it with SIGTERM, and expects it to unmount and succeed.
    #[track_caller]
    pub fn stop(mut self) {
        self.process.stop();
        assert!(!self.is_mounted(), "{} is still mounted", self.folder);
    }

    /// Whether the kernel still has the mount.
    pub fn is_mounted(&self) -> bool {
        fs::read_to_string("/proc/self/mounts").unwrap().contains(&format!(" {} ", self.folder))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if self.is_mounted() {
            run("umount --lazy").arg(&self.folder).output();
        }
    }
}
