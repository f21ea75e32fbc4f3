//! Looking a host's name up. The system's resolver blocks and has no deadline of its own, so each
//! name gets a thread that can be left behind.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use super::address::{Address, Endpoint};

/// Enough for glibc to pass over two dead name servers, at 5 s each.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(15);

/// The endpoints of a name. The list is never empty.
type Found = io::Result<Vec<Endpoint>>;

/// A lookup that is under way. An IP address needs none, and is finished at once.
pub struct Lookup {
    host: String,
    outcome: Receiver<Found>,
}

impl Address {
    /// Looks the host up, which may block for 15 s. The list is never empty.
    pub fn resolve(&self) -> io::Result<Vec<Endpoint>> {
        Lookup::start(self, || ()).finish(Instant::now() + LOOKUP_TIMEOUT)
    }
}

impl Lookup {
    /// Starts one. If its outcome is not there at once, `ready` is called when it is.
    pub fn start(address: &Address, ready: impl FnOnce() + Send + 'static) -> Self {
        Self::start_with(ask_system, address, ready)
    }

    fn start_with(
        resolver: impl FnOnce(&Address) -> Found + Send + 'static,
        address: &Address,
        ready: impl FnOnce() + Send + 'static,
    ) -> Self {
        let (done, outcome) = mpsc::channel();
        if address.host().parse::<IpAddr>().is_ok() {
            _ = done.send(resolver(address));
        } else {
            let (name, answer) = (address.clone(), done.clone());
            let started = thread::Builder::new().name("farblock-lookup".into()).spawn(move || {
                _ = answer.send(resolver(&name));
                ready();
            });
            if let Err(error) = started {
                _ = done.send(Err(unknown(address.host(), error)));
            }
        }
        Self { host: address.host().to_owned(), outcome }
    }

    pub fn take(&self) -> Option<Found> {
        self.outcome.try_recv().ok()
    }

    pub fn finish(self, deadline: Instant) -> Found {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let late = |_| Err(unknown(&self.host, "the name service did not answer in time"));
        self.outcome.recv_timeout(timeout).unwrap_or_else(late)
    }
}

fn ask_system(address: &Address) -> Found {
    let (transport, host) = (address.transport(), address.host());
    let sockets = (host, address.port()).to_socket_addrs().map_err(|error| unknown(host, error))?;
    let mut found = Vec::from_iter(sockets.map(|socket| Endpoint { transport, socket }));
    found.dedup();
    if found.is_empty() { Err(unknown(host, "it has no address")) } else { Ok(found) }
}

fn unknown(host: &str, cause: impl fmt::Display) -> io::Error {
    let text =
        format!("cannot find the host {host} ({cause}). Check the name, or give an IP address");
    io::Error::new(io::ErrorKind::NotFound, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_service_that_never_answers_costs_only_its_own_names() {
        let (_never, answer) = mpsc::channel();
        let silent = move |_: &Address| answer.recv().map_err(io::Error::other);
        let stuck = Lookup::start_with(silent, &"tcp://node2".parse().unwrap(), || ());
        let literal = Lookup::start(&"tcp://[::1]:7".parse().unwrap(), || ());
        assert!(stuck.take().is_none());
        let deadline = Instant::now();
        let error = stuck.finish(deadline).unwrap_err().to_string();
        assert!(error.contains("node2") && error.contains("in time"), "{error}");
        assert_eq!(literal.finish(deadline).unwrap()[0].socket, "[::1]:7".parse().unwrap());
    }

    #[test]
    fn the_outcome_is_there_when_it_is_announced() {
        let (ready, announced) = mpsc::channel();
        let address = "tcp://localhost:7".parse().unwrap();
        let lookup = Lookup::start(&address, move || ready.send(()).unwrap());
        announced.recv_timeout(Duration::from_secs(180)).unwrap();
        assert!(lookup.take().unwrap().unwrap().iter().all(|it| it.socket.ip().is_loopback()));
    }
}
