//! The networks between guests: an Ethernet switch for each, in which paths can be cut.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread;

use farblock_tests::Scratch;

/// Frames that wait for one guest. More are dropped, so a guest that stalls holds up no other.
const QUEUE_FRAMES: usize = 4096;

/// A /24, whose machines go by the last byte of their address.
pub struct Network {
    prefix: &'static str,
    switch: Arc<Mutex<Switch>>,
    sockets: Scratch,
}

#[derive(Default)]
struct Switch {
    ports: HashMap<u8, SyncSender<Vec<u8>>>,
    /// The cuts, each as the sending machine and the receiving one.
    cuts: HashSet<(u8, u8)>,
}

impl Network {
    /// `prefix` is the first three bytes of its addresses.
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, switch: Arc::default(), sockets: Scratch::new() }
    }

    /// Makes a port for every boot of this machine, and gives the guest's `--link` for it.
    pub fn port(&self, machine: u8) -> String {
        let path = self.sockets.path(&machine.to_string());
        let (listener, switch) = (UnixListener::bind(&path).unwrap(), self.switch.clone());
        thread::spawn(move || {
            for cable in listener.incoming() {
                // It ends with an error when the guest does.
                let _ = forward(machine, cable.unwrap(), &switch);
            }
        });
        format!("{}.{machine}:{path}", self.prefix)
    }

    /// Drops all frames between two machines. Neither sees its link go down.
    pub fn cut(&self, one: u8, other: u8) {
        self.switch.lock().unwrap().cuts.extend([(one, other), (other, one)]);
    }

    /// Ends every cut.
    pub fn mend(&self) {
        self.switch.lock().unwrap().cuts.clear();
    }
}

/// QEMU puts the length of each frame before it, in four bytes.
fn forward(from: u8, cable: UnixStream, switch: &Mutex<Switch>) -> io::Result<()> {
    let (port, frames) = mpsc::sync_channel::<Vec<u8>>(QUEUE_FRAMES);
    let mut output = cable.try_clone()?;
    thread::spawn(move || frames.iter().try_for_each(|frame| output.write_all(&frame)));
    switch.lock().unwrap().ports.insert(from, port);

    let mut input = BufReader::new(cable);
    loop {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let mut frame = length.to_vec();
        frame.resize(4 + u32::from_be_bytes(length) as usize, 0);
        input.read_exact(&mut frame[4..])?;
        // A guest's hardware address ends with its IP address.
        let (for_all, addressee) = (frame[4] & 1 == 1, frame[9]);
        let switch = switch.lock().unwrap();
        for (&to, port) in &switch.ports {
            if to != from && (for_all || to == addressee) && !switch.cuts.contains(&(from, to)) {
                let _ = port.try_send(frame.clone());
            }
        }
    }
}
