//! How `list` and `disconnect` reach the processes that serve mounts and devices.
//!
//! Each such process listens on its own Unix socket in the user's runtime folder. It greets a
//! client with its [`Report`] as one line of JSON. The client may then send `"stop"` or
//! `"watch"`. Either is acknowledged, and a last line gives the outcome when the process ends.

use std::fs::{self, DirBuilder};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, process, thread};

use anyhow::{Context, anyhow, ensure};
use farblock::{PathInfo, PathState, Uuid};
use farblock_core::frontend::runtime_folder;
use serde::{Deserialize, Serialize};

/// How long either end waits for a line that should come at once.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a process serves.
#[derive(Serialize, Deserialize)]
pub struct Report {
    /// `mount` or `device`.
    pub kind: String,
    pub path: String,
    /// The `MAJOR:MINOR` of the mount or device.
    pub device: String,
    pub pid: Option<u32>,
    pub state: String,
    pub subsystems: Vec<SubsystemReport>,
}

#[derive(Serialize, Deserialize)]
pub struct SubsystemReport {
    pub nqn: String,
    pub namespaces: Vec<u32>,
    pub paths: Vec<PathReport>,
}

#[derive(Serialize, Deserialize)]
pub struct PathReport {
    pub address: String,
    pub state: String,
    pub error: Option<String>,
}

impl From<PathInfo> for PathReport {
    fn from(PathInfo { address, state, error, .. }: PathInfo) -> Self {
        Self { address: address.to_string(), state: state.to_string(), error }
    }
}

impl fmt::Display for PathReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.address, self.state)?;
        self.error.iter().try_for_each(|error| write!(f, " ({error})"))
    }
}

/// The state of an attachment whose I/O fails, since it has lost its claim.
pub const CLAIM_LOST: &str = "claim-lost";

/// One word for an attachment, from the paths of each of its subsystems.
pub fn state_of<'a>(subsystems: impl Iterator<Item = &'a [PathInfo]> + Clone) -> &'static str {
    let works = |path: &PathInfo| matches!(path.state, PathState::Live | PathState::Standby);
    // A healthy pair has one path that is inaccessible.
    let is_connected = |path: &PathInfo| works(path) || path.state == PathState::Inaccessible;
    if !subsystems.clone().all(|paths| paths.iter().any(works)) {
        "connecting"
    } else if subsystems.flatten().all(is_connected) {
        "live"
    } else {
        "degraded"
    }
}

/// Refuses a folder in which another user could plant or replace a socket.
fn check(folder: &Path) -> anyhow::Result<()> {
    let metadata = folder.symlink_metadata()?;
    let is_mine = metadata.uid() == rustix::process::geteuid().as_raw();
    ensure!(is_mine && metadata.mode() & 0o022 == 0, "other users can write to it");
    Ok(())
}

fn unusable(folder: &Path) -> String {
    let folder = folder.display();
    format!("cannot keep sockets in {folder}. Set FARBLOCK_RUNTIME_DIR to a short path of your own")
}

/// The runtime folder, made if need be.
pub fn own_folder() -> anyhow::Result<PathBuf> {
    let folder = runtime_folder();
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.map_err(Into::into).and_then(|()| check(&folder)).with_context(|| unusable(&folder))?;
    Ok(folder)
}

/// The serving process's end. Its socket is removed on drop.
pub struct Server {
    listener: UnixListener,
    path: PathBuf,
    watchers: Arc<Mutex<Vec<UnixStream>>>,
}

impl Server {
    pub fn bind() -> anyhow::Result<Self> {
        let folder = own_folder()?;
        // Process IDs repeat across containers.
        let name = format!("{}-{:08x}", process::id(), Uuid::new_v4().as_fields().0);
        let (draft, path) = (folder.join(&name), folder.join(name + ".sock"));
        let bind = || {
            // It gets its name once it listens, or a client might remove it as stale.
            let listener = UnixListener::bind(&draft)?;
            fs::rename(&draft, &path)?;
            anyhow::Ok(listener)
        };
        let listener = bind().with_context(|| unusable(&folder))?;
        Ok(Self { listener, path, watchers: Arc::default() })
    }

    /// Where the process logs once it is in the background.
    pub fn log_path(&self) -> PathBuf {
        self.path.with_extension("log")
    }

    /// Answers clients on another thread.
    pub fn serve(
        &self,
        report: impl Fn() -> Report + Send + 'static,
        stop: impl Fn() + Send + 'static,
    ) -> io::Result<()> {
        let (listener, watchers) = (self.listener.try_clone()?, self.watchers.clone());
        let answer = move |mut client: UnixStream| -> anyhow::Result<()> {
            client.set_read_timeout(Some(PATIENCE))?;
            client.set_write_timeout(Some(PATIENCE))?;
            send(&mut client, &report())?;
            let request: String = receive(&mut BufReader::new(&client))?;
            let mut watchers = watchers.lock().unwrap_or_else(PoisonError::into_inner);
            send(&mut client, &"ok")?;
            watchers.push(client);
            if request == "stop" {
                stop();
            }
            Ok(())
        };
        let accept = move || {
            for client in listener.incoming() {
                match client {
                    Ok(client) => _ = answer(client),
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        thread::Builder::new().name("farblock-socket".into()).spawn(accept).map(drop)
    }

    /// Tells the clients that wait how the process has ended.
    pub fn finish(self, outcome: &anyhow::Result<()>) {
        if outcome.is_ok() {
            _ = fs::remove_file(self.log_path());
        }
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let watchers = self.watchers.clone();
        drop(self);
        for watcher in watchers.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            _ = send(watcher, &failure);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// A serving process that has answered.
pub struct Peer {
    pub report: Report,
    socket: PathBuf,
}

/// A serving process that will say how it ends.
pub struct Watch(BufReader<UnixStream>);

impl Peer {
    /// Every process of this user that answers. The sockets of dead ones are removed.
    pub fn all() -> anyhow::Result<Vec<Self>> {
        let folder = runtime_folder();
        if !folder.exists() {
            return Ok(Vec::new());
        }
        let entries = check(&folder).and_then(|()| Ok(fs::read_dir(&folder)?));
        let paths = entries.with_context(|| unusable(&folder))?.flatten().map(|entry| entry.path());
        let sockets = paths.filter(|path| path.extension().is_some_and(|end| end == "sock"));
        Ok(sockets
            .filter_map(|socket| Some(Self { report: greet(&socket).ok()?.1, socket }))
            .collect())
    }

    pub fn watch(&self) -> anyhow::Result<Watch> {
        self.ask("watch")
    }

    /// Tells the process to end, whatever is in use.
    pub fn stop(&self) -> anyhow::Result<Watch> {
        self.ask("stop")
    }

    fn ask(&self, request: &str) -> anyhow::Result<Watch> {
        let (mut stream, _) = greet(&self.socket)?;
        send(stream.get_mut(), &request)?;
        receive::<String>(&mut stream)?;
        Ok(Watch(stream))
    }
}

impl Watch {
    /// Waits for the process to end, and gives its outcome. `None` if it did not say.
    pub fn outcome(mut self, limit: Duration) -> Option<anyhow::Result<()>> {
        self.0.get_ref().set_read_timeout(Some(limit)).ok()?;
        let failure: Option<String> = receive(&mut self.0).ok()?;
        // The socket closes as the process exits.
        _ = self.0.read(&mut [0]);
        Some(failure.map_or(Ok(()), |failure| Err(anyhow!(failure))))
    }
}

fn greet(socket: &Path) -> anyhow::Result<(BufReader<UnixStream>, Report)> {
    let stream = UnixStream::connect(socket).inspect_err(|error| {
        if error.kind() == ErrorKind::ConnectionRefused {
            _ = fs::remove_file(socket);
        }
    })?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut stream = BufReader::new(stream);
    let report = receive(&mut stream)?;
    Ok((stream, report))
}

fn send(stream: &mut UnixStream, message: &impl Serialize) -> anyhow::Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn receive<T: serde::de::DeserializeOwned>(stream: &mut impl BufRead) -> anyhow::Result<T> {
    let mut line = String::new();
    stream.take(16 << 20).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
