//! The Unix sockets through which other commands reach serving processes.
//!
//! Each serving process listens on its own socket in the user's runtime folder. It first sends a
//! client its [`Report`], as one line of JSON. The client may then send a [`Request`]. That is
//! acknowledged, and a last line gives the outcome: of an update, or else when the process exits.

use std::fs::{self, DirBuilder};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, anyhow, ensure};
use farblock::Uuid;
use farblock_core::frontend::{lock, runtime_folder, spawn};
use serde::{Deserialize, Serialize};

use super::report::Report;
use super::update::Update;

/// How long either end waits for a line that the other sends at once.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a process may take to find and try its new paths.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Request {
    Watch,
    Stop,
    Update(Update),
}

/// Refuses a folder in which another user could plant or replace a socket.
fn check(folder: &Path) -> Result<()> {
    let metadata = folder.symlink_metadata()?;
    let is_mine = metadata.uid() == rustix::process::geteuid().as_raw();
    ensure!(is_mine && metadata.mode() & 0o022 == 0, "other users can write to it");
    Ok(())
}

fn unusable(folder: &Path) -> String {
    let folder = folder.display();
    format!("cannot keep sockets in {folder}. Set FARBLOCK_RUNTIME_DIR to a short path of your own")
}

/// Creates the runtime folder if it is missing, and checks that it is private.
pub fn private_runtime_folder() -> Result<PathBuf> {
    let folder = runtime_folder();
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.map_err(Into::into).and_then(|()| check(&folder)).with_context(|| unusable(&folder))?;
    Ok(folder)
}

/// The serving process's listener. Its socket file is removed on drop.
pub struct Server {
    listener: UnixListener,
    path: PathBuf,
    watchers: Arc<Mutex<Vec<UnixStream>>>,
}

impl Server {
    pub fn bind() -> Result<Self> {
        let folder = private_runtime_folder()?;
        // Process IDs repeat across containers.
        let name = format!("{}-{:08x}", process::id(), Uuid::new_v4().as_fields().0);
        let (temporary, path) = (folder.join(&name), folder.join(name + ".sock"));
        // The socket gets its name once it listens, or a client might remove it as stale.
        let listener = UnixListener::bind(&temporary).with_context(|| unusable(&folder))?;
        fs::rename(&temporary, &path).with_context(|| unusable(&folder))?;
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
        update: impl Fn(Update) -> Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let update = Arc::new(Mutex::new(update));
        let (listener, watchers) = (self.listener.try_clone()?, self.watchers.clone());
        let answer = move |mut client: UnixStream| -> Result<()> {
            client.set_read_timeout(Some(REPLY_TIMEOUT))?;
            client.set_write_timeout(Some(REPLY_TIMEOUT))?;
            send(&mut client, &Report { pid: Some(process::id()), ..report() })?;
            let request = receive(&mut BufReader::new(&client))?;
            let mut watchers = lock(&watchers);
            send(&mut client, &"ok")?;
            if let Request::Update(wanted) = request {
                let update = update.clone();
                return Ok(spawn("farblock-update", move || {
                    let failure = lock(&update)(wanted).err().map(|error| format!("{error:#}"));
                    _ = send(&mut client, &failure);
                })?);
            }
            watchers.push(client);
            if let Request::Stop = request {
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

    /// Sends the process's outcome to the clients that are waiting for it.
    pub fn finish(self, outcome: &Result<()>) {
        if outcome.is_ok() {
            _ = fs::remove_file(self.log_path());
        }
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let watchers = self.watchers.clone();
        drop(self);
        for watcher in lock(&watchers).iter_mut() {
            _ = send(watcher, &failure);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// A serving process, as its clients see it.
pub struct Peer {
    pub report: Report,
    socket: PathBuf,
}

/// A connection on which a serving process will report how it exits.
pub struct Watch(BufReader<UnixStream>);

impl Peer {
    /// Every serving process of this user that answers. The sockets of dead ones are removed.
    pub fn all() -> Result<Vec<Self>> {
        let folder = runtime_folder();
        if !folder.exists() {
            return Ok(Vec::new());
        }
        let entries = check(&folder).and_then(|()| Ok(fs::read_dir(&folder)?));
        let paths = entries.with_context(|| unusable(&folder))?.flatten().map(|entry| entry.path());
        let sockets = paths.filter(|path| path.extension().is_some_and(|end| end == "sock"));
        let peer = |socket: PathBuf| Some(Self { report: connect(&socket).ok()?.1, socket });
        Ok(sockets.filter_map(peer).collect())
    }

    /// The process that serves the block device at `path`, if it answers.
    pub fn serving(path: &str) -> Result<Option<Self>> {
        Ok(Self::all()?.into_iter().find(|peer| peer.report.path == path))
    }

    pub fn watch(&self) -> Result<Watch> {
        self.request(&Request::Watch)
    }

    /// Tells the process to exit, even if its mount or device is in use.
    pub fn stop(&self) -> Result<Watch> {
        self.request(&Request::Stop)
    }

    /// Gives the process new paths and keys, and waits until it has them.
    pub fn update(&self, update: Update) -> Result<()> {
        let path = &self.report.path;
        let outcome =
            self.request(&Request::Update(update)).ok().and_then(|it| it.outcome(UPDATE_TIMEOUT));
        let silent =
            || format!("the process of {path} does not answer, or is too old to be updated");
        outcome.with_context(silent)?.with_context(|| format!("{path} is not updated"))?;
        tracing::info!("{path} has these paths and keys now, and keeps its other options");
        Ok(())
    }

    /// What the process says now. `None` once it has ended.
    pub fn fresh_report(&self) -> Option<Report> {
        Some(connect(&self.socket).ok()?.1)
    }

    fn request(&self, request: &Request) -> Result<Watch> {
        let (mut stream, _) = connect(&self.socket)?;
        send(stream.get_mut(), request)?;
        receive::<String>(&mut stream)?;
        Ok(Watch(stream))
    }
}

impl Watch {
    /// Waits for the process to exit, and returns its outcome. `None` if it reported none.
    pub fn outcome(mut self, timeout: Duration) -> Option<Result<()>> {
        self.0.get_ref().set_read_timeout(Some(timeout)).ok()?;
        let failure: Option<String> = receive(&mut self.0).ok()?;
        // The socket closes as the process exits.
        _ = self.0.read(&mut [0]);
        Some(failure.map_or(Ok(()), |failure| Err(anyhow!(failure))))
    }
}

fn connect(socket: &Path) -> Result<(BufReader<UnixStream>, Report)> {
    let stream = UnixStream::connect(socket).inspect_err(|error| {
        if error.kind() == ErrorKind::ConnectionRefused {
            _ = fs::remove_file(socket);
        }
    })?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    let mut stream = BufReader::new(stream);
    let report = receive(&mut stream)?;
    Ok((stream, report))
}

fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn receive<T: serde::de::DeserializeOwned>(stream: &mut impl BufRead) -> Result<T> {
    let mut line = String::new();
    stream.take(16 << 20).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
