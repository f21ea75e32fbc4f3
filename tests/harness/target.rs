//! `farblockd`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::Value;

use crate::{DEADLINE, NQN, Output, Process, Run, Scratch, Signal, Transport, binaries, card, lab};

/// `farblockd` with the words of `line` as its arguments.
pub fn farblockd(line: impl AsRef<str>) -> Run {
    Run::new(binaries().join("farblockd")).args(line.as_ref().split_whitespace())
}

#[derive(Clone)]
enum Exports {
    Arguments(String),
    Config(String),
}

/// A way to start `farblockd serve`. It and its clones share one state folder.
///
/// Unless told otherwise it listens on both transports in the guest and on the card, and elsewhere
/// on a loopback address of its own.
#[derive(Clone)]
pub struct Serve {
    scratch: Arc<Scratch>,
    exports: Exports,
    listeners: Vec<String>,
    listener_keys: String,
    wrapper: Vec<String>,
}

impl Serve {
    /// Serves a drive or file as namespace 1 of [`NQN`], to any host.
    pub fn path(path: &str) -> Self {
        Self::arguments(&format!("{path} --nqn {NQN} --allow-any-host"))
    }

    /// The same from a configuration, given the namespace's keys, such as `memory = '8M'`.
    pub fn namespace(keys: &str) -> Self {
        Self::config(&format!(
            "[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n\
             [[subsystem.namespace]]\nid = 1\n{keys}"
        ))
    }

    /// Serves from the command line. Listeners, state folder and control socket are added.
    pub fn arguments(line: &str) -> Self {
        Self::new(Exports::Arguments(line.to_owned()))
    }

    /// Serves from a configuration. Listeners, state folder and control socket are added.
    pub fn config(toml: &str) -> Self {
        Self::new(Exports::Config(toml.to_owned()))
    }

    fn new(exports: Exports) -> Self {
        let listeners = if lab::is_guest() {
            lab::TRANSPORTS.map(lab::address).into()
        } else if card::is_plugged() {
            vec![card::ADDRESS.into(), loopback()]
        } else {
            vec![loopback()]
        };
        let (listener_keys, wrapper) = Default::default();
        Self { scratch: Arc::default(), exports, listeners, listener_keys, wrapper }
    }

    /// Listens at these addresses only.
    pub fn listen(self, addresses: &[&str]) -> Self {
        Self { listeners: addresses.iter().map(|&address| address.to_owned()).collect(), ..self }
    }

    /// Gives every listener of a configuration these keys, such as `inaccessible = [1]`.
    pub fn listener_keys(self, keys: &str) -> Self {
        Self { listener_keys: keys.to_owned(), ..self }
    }

    /// Starts through another program that takes a command, such as `prlimit`.
    pub fn through(self, wrapper: &[&str]) -> Self {
        Self { wrapper: wrapper.iter().map(|&word| word.to_owned()).collect(), ..self }
    }

    /// Uses the state folder of `earlier`, as a changed set-up of the same machine would.
    pub fn after(self, earlier: &Self) -> Self {
        Self { scratch: earlier.scratch.clone(), ..self }
    }

    /// The state folder.
    pub fn state_dir(&self) -> String {
        self.scratch.path("state")
    }

    /// Starts the target, and waits until it listens.
    #[track_caller]
    pub fn start(&self) -> Target {
        self.start_with(self.command())
    }

    #[track_caller]
    fn start_with(&self, command: Run) -> Target {
        let mut process = command.spawn();
        let listeners = process.wait_for_log(|log| {
            let address = |rest: &str| rest.split_whitespace().next().map(str::to_owned);
            let found: Vec<_> = log.split("listening on ").skip(1).filter_map(address).collect();
            (found.len() == self.listeners.len()).then_some(found)
        });
        Target { process, serve: Self { listeners, ..self.clone() } }
    }

    /// Expects the target to fail without ever listening.
    #[track_caller]
    pub fn refused(&self) -> Output {
        let mut process = self.command().spawn();
        crate::wait_until("the target to give up", || {
            let running = process.is_running();
            assert!(!process.log().contains("listening on"), "the target started");
            !running
        });
        process.wait().exited(1)
    }

    fn program(&self) -> Run {
        let program = binaries().join("farblockd");
        match self.wrapper.split_first() {
            Some((wrapper, rest)) => Run::new(wrapper).args(rest).arg(program),
            None => Run::new(program),
        }
    }

    /// The command that starts the target.
    pub fn command(&self) -> Run {
        let command = self.program();
        let (state, control) = (self.state_dir(), self.scratch.path("control"));
        match &self.exports {
            Exports::Arguments(line) => command
                .args(["serve", "--state-dir", &state, "--control", &control])
                .args(self.listeners.iter().flat_map(|address| ["--listen", address]))
                .args(line.split_whitespace()),
            Exports::Config(toml) => {
                let mut text =
                    format!("state_dir = '{state}'\ncontrol_socket = '{control}'\n{toml}");
                for address in &self.listeners {
                    text += &format!("\n[[listener]]\naddress = '{address}'\n");
                    text += &self.listener_keys;
                }
                command.args(["serve", "--config", &self.scratch.file("farblock.toml", text)])
            }
        }
    }
}

/// A free port that no other test can take while its target restarts.
fn loopback() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    let [.., high, low] = process::id().to_be_bytes();
    format!("tcp://127.{high}.{low}.{}:0", 2 + NEXT.fetch_add(1, Ordering::Relaxed) % 250)
}

/// A running `farblockd`.
pub struct Target {
    /// Its process.
    pub process: Process,
    serve: Serve,
}

impl Target {
    /// Where it listens.
    pub fn addresses(&self) -> &[String] {
        &self.serve.listeners
    }

    /// The first address at which it listens on `transport`.
    pub fn address(&self, transport: Transport) -> &str {
        let found = self.addresses().iter().find(|it| it.starts_with(&transport.to_string()));
        found.expect("a listener on that transport")
    }

    /// The first address at which it listens on TCP.
    pub fn tcp(&self) -> &str {
        self.address(Transport::Tcp)
    }

    /// Namespace 1 of [`NQN`], as `farblock` names it.
    pub fn namespace(&self, transport: Transport) -> String {
        format!("{}/{NQN}/1", self.address(transport))
    }

    /// What `farblockd status --json` says.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.ask("status --json").succeeds().json()
    }

    /// `farblockd` for it, with the words of `line`.
    pub fn ask(&self, line: impl AsRef<str>) -> Run {
        farblockd(line).arg("--control").arg(self.control_socket())
    }

    /// Makes one call of its control API, and gives the answer's body.
    #[track_caller]
    pub fn http(&self, method: &str, path: &str, body: &str) -> Value {
        let (mut stream, mut answer) =
            (UnixStream::connect(self.control_socket()).unwrap(), String::new());
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let request =
            format!("{method} {path} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream
            .write_all(request.as_bytes())
            .and_then(|()| stream.read_to_string(&mut answer))
            .unwrap();
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
    }

    /// `farblockd ana` for it, with the words of `line`.
    pub fn ana(&self, line: impl AsRef<str>) -> Run {
        self.ask(format!("ana {}", line.as_ref()))
    }

    /// Its control socket.
    pub fn control_socket(&self) -> String {
        self.serve.scratch.path("control")
    }

    /// Its configuration file, if it has one.
    pub fn config_file(&self) -> String {
        self.serve.scratch.path("farblock.toml")
    }

    /// Why namespace `index` of its first subsystem is offline, which it must be.
    #[track_caller]
    pub fn offline(&self, index: usize) -> Output {
        let status = self.status();
        let reason = status["subsystems"][0]["namespaces"][index]["offline"].as_str();
        let mut shown = self.ask("status").succeeds();
        assert!(shown.text().contains(reason.expect("it is online")));
        assert!(self.process.log().contains("offline"));
        shown.stderr = reason.unwrap().to_owned();
        shown
    }

    /// The controllers of its first subsystem.
    #[track_caller]
    pub fn controllers(&self) -> Vec<Value> {
        self.status()["subsystems"][0]["controllers"].as_array().unwrap().clone()
    }

    /// Ends it with SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) {
        assert!(self.process.is_running(), "the target had ended by itself");
        self.process.signal(Signal::KILL);
        self.process.wait();
    }

    /// Ends it with SIGTERM, and expects exit status 0.
    #[track_caller]
    pub fn stop(&mut self) -> Output {
        self.process.stop()
    }

    /// Starts it again at the same addresses, once it has been killed or stopped.
    #[track_caller]
    pub fn restart(&mut self) {
        *self = self.serve.start();
    }

    /// The same from its configuration file as that is now. It must have as many listeners as before.
    #[track_caller]
    pub fn restart_as_changed(&mut self) {
        *self = self.serve.start_with(self.serve.program().args([
            "serve",
            "--config",
            &self.config_file(),
        ]));
    }
}
