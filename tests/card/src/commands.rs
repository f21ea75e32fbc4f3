//! What a test can do to another process's card: it sends one line to an abstract socket that is
//! named after the network and the process.
//!
//! | Line | Effect |
//! |---|---|
//! | `down N`, `up N` | The port of device N goes down, or comes back. |
//! | `remove N` | Device N is removed. |
//! | `hold`, `release` | Making a queue pair waits, or goes on. |

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process;
use std::sync::{Condvar, LazyLock, Mutex};

use crate::device::DEVICES;
use crate::report::{breach, journal};
use crate::settings::SETTINGS;
use crate::{cm, waker};

/// What [`waker::sleep`] gives for the socket. No ID lies at this address.
pub const TOKEN: usize = 1;

static SOCKET: LazyLock<UnixDatagram> = LazyLock::new(|| {
    let name = format!("farblock-card/{}/{}", SETTINGS.network, process::id());
    let socket = SocketAddr::from_abstract_name(name).and_then(|it| UnixDatagram::bind_addr(&it));
    socket.expect("the card needs a socket for its commands")
});

static IS_HELD: Mutex<bool> = Mutex::new(false);
static RELEASED: Condvar = Condvar::new();

pub fn open() {
    waker::watch(&*SOCKET, TOKEN).expect("the card needs to watch its commands");
}

/// The socket must be readable.
pub fn obey() {
    let mut bytes = [0; 64];
    let length = SOCKET.recv(&mut bytes).unwrap_or_default();
    let line = String::from_utf8_lossy(&bytes[..length]);
    let (word, number) = line.split_once(' ').unwrap_or((&line, ""));
    match (word, number.parse().ok().and_then(|number: usize| DEVICES.get(number))) {
        ("down" | "up", Some(device)) => device.set_port(word == "up"),
        ("remove", Some(device)) => {
            device.remove();
            cm::device_removed(device);
        }
        ("hold" | "release", None) => {
            *IS_HELD.lock().unwrap() = word == "hold";
            RELEASED.notify_all();
        }
        _ => breach!("the card has no command {line:?}"),
    }
    journal(format_args!("obeyed {line}"));
}

pub fn wait_while_held() {
    let is_held = IS_HELD.lock().unwrap();
    if *is_held {
        journal(format_args!("held"));
    }
    drop(RELEASED.wait_while(is_held, |is_held| *is_held));
}
