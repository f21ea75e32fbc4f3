//! The target's side of a handshake.
//!
//! One identity can stand for several keys: the two of a rotation, and two derivations of each.
//! OpenSSL takes only one, so the ClientHello is kept and given to a new session for each key, until
//! its binder matches. Before that, a connection holds only the bytes that it has sent.

use std::io::{self, ErrorKind};
use std::mem;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use farblock_nvme::tls::Psk;
use rustix::net::{self, RecvFlags};

use super::session::Session;
use super::{Alert, HANDSHAKE_RECORD, Records, TlsError};
use crate::tcp::sockets::{SEND_FLAGS, Stream};

/// The most bytes that a host may send before its handshake is over. It needs under 3 KiB.
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;

/// A connection that a listener with TLS has taken.
pub struct Handshake {
    socket: TcpStream,
    /// What has come, until a key has matched.
    hello: Vec<u8>,
    received: usize,
    session: Option<Session>,
}

/// How far a handshake has come.
#[derive(Debug, PartialEq, Eq)]
pub enum HandshakeStep {
    /// Go on when its descriptor is readable.
    Waiting,
    /// The host has begun in plain text, of which nothing has been read.
    Plain,
    /// The host offers these identities. Try keys until one matches and go on, or refuse it.
    Hello(Vec<Vec<u8>>),
    /// The host has proved the key.
    Done,
}

/// Why a key is not the one that a host offers.
#[derive(Debug, PartialEq, Eq)]
pub enum KeyMismatch {
    /// The host has another key under that identity.
    Binder,
    /// The ClientHello is of no use with this key, in OpenSSL's words.
    Other(String),
}

impl Handshake {
    pub fn new(stream: Stream) -> Self {
        Self { socket: stream.socket, hello: Vec::new(), received: 0, session: None }
    }

    /// Reads once. It never blocks.
    pub fn advance(&mut self) -> io::Result<HandshakeStep> {
        let mut bytes = [0; 4096];
        let receive = |into: &mut [u8], flags| match net::recv(&self.socket, into, flags) {
            Ok((0, _)) => Err(io::Error::from(TlsError::HungUp)),
            Ok((count, _)) => Ok(count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            Err(error) => Err(error.into()),
        };
        if self.received == 0 {
            match receive(&mut bytes[..1], RecvFlags::DONTWAIT | RecvFlags::PEEK) {
                Ok(0) => return Ok(HandshakeStep::Waiting),
                Ok(_) if bytes[0] == HANDSHAKE_RECORD => {}
                // Whoever serves plain text also deals with a host that leaves without a word.
                _ => return Ok(HandshakeStep::Plain),
            }
        }
        let count = receive(&mut bytes, RecvFlags::DONTWAIT)?;
        self.received += count;
        if self.received > MAX_HANDSHAKE_BYTES {
            return Err(TlsError::Broken("its handshake is too long".into()).into());
        }
        let Some(session) = &mut self.session else {
            self.hello.extend(&bytes[..count]);
            return self.read_hello();
        };
        let is_over = feed(session, &bytes[..count])?;
        // A socket that is still empty has room for all of a handshake.
        let flight = mem::take(&mut session.buffers().outbox);
        if net::send(&self.socket, &flight, SEND_FLAGS)? < flight.len() {
            return Err(ErrorKind::WriteZero.into());
        }
        Ok(if is_over { HandshakeStep::Done } else { HandshakeStep::Waiting })
    }

    fn read_hello(&self) -> io::Result<HandshakeStep> {
        let mut session = Session::server(None)?;
        let outcome = feed(&mut session, &self.hello);
        let offered = mem::take(&mut session.buffers().offered);
        match outcome {
            _ if !offered.is_empty() => Ok(HandshakeStep::Hello(offered)),
            Ok(_) => Ok(HandshakeStep::Waiting),
            Err(error) => {
                _ = net::send(&self.socket, &session.buffers().outbox, SEND_FLAGS);
                let fault = format!("it offers no pre-shared key for TLS 1.3 ({error})");
                Err(io::Error::other(fault))
            }
        }
    }

    /// Takes `psk` for the connection, if the ClientHello was made with it.
    pub fn try_key(&mut self, psk: &Psk) -> Result<(), KeyMismatch> {
        let mut session =
            Session::server(Some(psk)).map_err(|error| KeyMismatch::Other(error.to_string()))?;
        match feed(&mut session, &self.hello) {
            Ok(_) => (self.session, self.hello) = (Some(session), Vec::new()),
            Err(TlsError::Broken(reason)) if reason.contains("binder") => {
                return Err(KeyMismatch::Binder);
            }
            Err(error) => return Err(KeyMismatch::Other(error.to_string())),
        }
        Ok(())
    }

    /// Tells the host why none of the target's keys matches. Nothing is encrypted so early.
    pub fn refuse(&self, Alert(description): Alert) {
        let fatal_alert = [0x15, 3, 3, 0, 2, 2, description];
        _ = net::send(&self.socket, &fatal_alert, SEND_FLAGS);
    }

    /// The connection for a worker, after [`HandshakeStep::Plain`] or [`HandshakeStep::Done`].
    pub fn finish(self) -> Stream {
        Stream { socket: self.socket, tls: self.session.map(|it| Records::established(it).into()) }
    }
}

/// Gives a session more ciphertext. True if its handshake is then over.
fn feed(session: &mut Session, bytes: &[u8]) -> Result<bool, TlsError> {
    let buffers = session.buffers();
    (buffers.inbox, buffers.unread) = (bytes.into(), 0..bytes.len());
    session.handshake()
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
