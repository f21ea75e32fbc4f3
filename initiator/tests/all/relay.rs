//! A TCP path on loopback that a test can cut, and lead elsewhere.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::target::{NQN, Target};

pub struct Relay {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    to: Option<u16>,
    sockets: Vec<TcpStream>,
}

impl Relay {
    pub fn to(target: &Target) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        relay.lead_to(target);
        let state = relay.state.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = state.lock().unwrap();
                let Some(Ok(far)) = state.to.map(|port| TcpStream::connect(("127.0.0.1", port)))
                else {
                    continue;
                };
                forward(&near, &far);
                forward(&far, &near);
                state.sockets.extend([near, far]);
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

    /// Breaks every connection, and drops new ones.
    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        state.to = None;
        state.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    pub fn lead_to(&self, target: &Target) {
        self.cut();
        self.state.lock().unwrap().to = Some(target.port);
    }
}

fn forward(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    _ = to.set_nodelay(true);
    thread::spawn(move || {
        _ = io::copy(&mut from, &mut to);
        _ = to.shutdown(Shutdown::Both);
    });
}
