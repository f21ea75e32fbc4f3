//! A TCP path on loopback that a test can cut, silence, and lead elsewhere.

use std::io::{ErrorKind, Read, Write};
use std::mem;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use crate::target::{NQN, Target};
use crate::wait_until;

pub struct Relay {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    to: Option<u16>,
    holding: bool,
    trigger: Trigger,
    pipes: Vec<Arc<Pipe>>,
    arrivals: Vec<Instant>,
}

/// Bytes from the host that make their connection start to hold, once.
type Trigger = Arc<Mutex<Option<Vec<u8>>>>;

/// One connection.
struct Pipe {
    host: TcpStream,
    target: TcpStream,
    flow: Mutex<Flow>,
}

#[derive(Default)]
struct Flow {
    /// What the host has sent since the relay began to hold it.
    held: Option<Vec<u8>>,
    /// How often the target has sent something.
    answers: usize,
    target_closed: bool,
}

/// Connections that the host has lost, and that the target believes in.
pub struct Stranded(Vec<Arc<Pipe>>);

impl Relay {
    pub fn to(target: &Target) -> Self {
        Self::to_port(target.port)
    }

    pub fn to_port(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        relay.lead_to_port(port);
        let state = relay.state.clone();
        thread::spawn(move || {
            for host in listener.incoming().flatten() {
                let mut state = state.lock().unwrap();
                state.arrivals.push(Instant::now());
                if let Some(Ok(target)) = state.to.map(|to| TcpStream::connect(("127.0.0.1", to))) {
                    let pipe = Pipe::start(host, target, state.holding, state.trigger.clone());
                    state.pipes.push(pipe);
                }
            }
        });
        relay
    }

    pub fn url(&self, nsid: u32) -> String {
        format!("{}/{NQN}/{nsid}", self.address())
    }

    pub fn address(&self) -> String {
        format!("tcp://127.0.0.1:{}", self.port)
    }

    /// When each connection came, whatever became of it.
    pub fn arrivals(&self) -> Vec<Instant> {
        self.state.lock().unwrap().arrivals.clone()
    }

    /// Breaks every connection, and drops new ones.
    pub fn cut(&self) {
        self.strand().0.iter().for_each(|pipe| _ = pipe.target.shutdown(Shutdown::Both));
    }

    /// The same, but the target sees nothing of it.
    pub fn strand(&self) -> Stranded {
        self.hold();
        let mut state = self.state.lock().unwrap();
        (state.to, state.holding) = (None, false);
        state.pipes.iter().for_each(|pipe| _ = pipe.host.shutdown(Shutdown::Both));
        Stranded(mem::take(&mut state.pipes))
    }

    /// Lets nothing through on any connection, old or new: not even its end.
    pub fn hold(&self) {
        let mut state = self.state.lock().unwrap();
        state.holding = true;
        state
            .pipes
            .iter()
            .for_each(|pipe| _ = pipe.flow.lock().unwrap().held.get_or_insert_default());
    }

    /// Starts to hold one connection when the host sends these bytes on it.
    pub fn hold_from(&self, bytes: &[u8]) {
        *self.state.lock().unwrap().trigger.lock().unwrap() = Some(bytes.into());
    }

    /// Delivers what the host has sent since, and holds no more.
    pub fn let_go(&self) {
        for pipe in &self.state.lock().unwrap().pipes {
            let mut flow = pipe.flow.lock().unwrap();
            (&pipe.target).write_all(&flow.held.take().unwrap_or_default()).unwrap();
        }
    }

    /// Whether the host has sent these bytes, and they are being held.
    pub fn holds(&self, bytes: &[u8]) -> bool {
        self.state.lock().unwrap().pipes.iter().any(|pipe| {
            let flow = pipe.flow.lock().unwrap();
            flow.held.iter().any(|held| contains(held, bytes))
        })
    }

    pub fn lead_to(&self, target: &Target) {
        self.lead_to_port(target.port);
    }

    pub fn lead_to_port(&self, port: u16) {
        self.cut();
        self.state.lock().unwrap().to = Some(port);
    }
}

fn contains(bytes: &[u8], sought: &[u8]) -> bool {
    bytes.windows(sought.len()).any(|it| it == sought)
}

impl Stranded {
    /// Delivers what was held, and waits until the target has answered it or closed.
    pub fn release(self) {
        for pipe in self.0 {
            let (held, before) = {
                let flow = pipe.flow.lock().unwrap();
                (flow.held.clone().unwrap(), flow.answers)
            };
            _ = (&pipe.target).write_all(&held);
            wait_until("the target reacts", || {
                let flow = pipe.flow.lock().unwrap();
                held.is_empty() || flow.target_closed || flow.answers > before
            });
        }
    }
}

impl Pipe {
    fn start(host: TcpStream, target: TcpStream, holding: bool, trigger: Trigger) -> Arc<Self> {
        let flow = Flow { held: holding.then(Vec::new), ..Flow::default() };
        let pipe = Arc::new(Self { host, target, flow: flow.into() });
        let (up, down) = (pipe.clone(), pipe.clone());
        thread::spawn(move || {
            up.forward(&up.host, &up.target, |flow, bytes| {
                if trigger.lock().unwrap().take_if(|sought| contains(bytes, sought)).is_some() {
                    flow.held.get_or_insert_default();
                }
                flow.held.iter_mut().for_each(|held| held.extend(bytes));
            })
        });
        thread::spawn(move || {
            down.forward(&down.target, &down.host, |flow, bytes| {
                (flow.answers, flow.target_closed) = (flow.answers + 1, bytes.is_empty());
            })
        });
        pipe
    }

    /// `note` sees all that comes, and no bytes at the end.
    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream, note: impl Fn(&mut Flow, &[u8])) {
        _ = to.set_nodelay(true);
        let mut bytes = vec![0; 64 << 10];
        loop {
            let count = match from.read(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                other => other.unwrap_or(0),
            };
            let passes = {
                let mut flow = self.flow.lock().unwrap();
                note(&mut flow, &bytes[..count]);
                flow.held.is_none()
            };
            if passes && (count == 0 || to.write_all(&bytes[..count]).is_err()) {
                _ = to.shutdown(Shutdown::Both);
            }
            if count == 0 {
                return;
            }
        }
    }
}
