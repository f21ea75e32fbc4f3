//! Moving a session's records through a socket that never blocks.
//!
//! Bytes count as sent only once the socket has taken the whole of their record. So a command whose
//! ciphertext still waits here is unsent to its connection, as it would be in plain text, and an
//! abort drops it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem;
use std::net::TcpStream;

use farblock_nvme::tls::Psk;
use rustix::net::{self, RecvFlags};

use super::session::{Buffers, Session};
use super::{HANDSHAKE_RECORD, TlsError};
use crate::tcp::sockets::SEND_FLAGS;

/// The most plain text in one record.
const RECORD_BYTES: usize = 16 << 10;

/// The most that one system call moves, and so what a connection may hold in each direction: nine
/// records, for 128 KiB of data and its header.
const BATCH_BYTES: usize = 9 * (RECORD_BYTES + 32);

/// The most system calls in one receive. Only records with next to no data fill so many batches.
const MAX_BATCHES: usize = 32;

/// The first byte of a record with an alert.
const ALERT_RECORD: u8 = 0x15;

/// One thread's buffers, which a connection keeps only while it has ciphertext in them.
#[derive(Default)]
pub(crate) struct SpareBuffers {
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// Small pieces are joined here, so that they share a record.
    plain: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The target has sent nothing yet.
    Unanswered,
    Answered,
    Established,
}

/// The TLS of one socket.
pub(crate) struct Records {
    session: Session,
    stage: Stage,
    /// For each record in the outbox, where it ends there and how much plain text it has.
    unsent: VecDeque<(usize, usize)>,
    /// How much of the outbox the socket has taken.
    sent: usize,
    /// The session has nothing to decrypt before more has come.
    is_starved: bool,
}

impl Records {
    /// For a host. Its first sends do the handshake.
    pub fn connecting(psk: &Psk) -> io::Result<Self> {
        Ok(Self { stage: Stage::Unanswered, ..Self::established(Session::client(psk)?) })
    }

    pub(super) fn established(session: Session) -> Self {
        let (stage, unsent) = (Stage::Established, VecDeque::new());
        Self { session, stage, unsent, sent: 0, is_starved: false }
    }

    /// Fills less than all of `into` only if the socket has no more.
    pub fn receive(
        &mut self,
        socket: &TcpStream,
        into: &mut [IoSliceMut<'_>],
        spare: &mut SpareBuffers,
    ) -> io::Result<usize> {
        if self.stage != Stage::Established {
            return Err(ErrorKind::WouldBlock.into());
        }
        let received = self.decrypt(socket, into, spare);
        self.return_inbox(spare);
        received
    }

    fn decrypt(
        &mut self,
        socket: &TcpStream,
        into: &mut [IoSliceMut<'_>],
        spare: &mut SpareBuffers,
    ) -> io::Result<usize> {
        let (mut count, mut batches, mut is_drained) = (0, 0, false);
        for place in into {
            let mut place = &mut place[..];
            while !place.is_empty() {
                if self.is_starved {
                    // With nothing to give, it must learn whether the stream has ended.
                    if is_drained && count > 0 {
                        return Ok(count);
                    } else if batches == MAX_BATCHES && is_drained {
                        return Err(ErrorKind::WouldBlock.into());
                    } else if batches == MAX_BATCHES {
                        return Err(TlsError::Broken("its records carry no data".into()).into());
                    }
                    match self.fill_inbox(socket, spare) {
                        Ok(0) => return Ok(count),
                        Ok(bytes) => is_drained = bytes < BATCH_BYTES,
                        Err(error) if error.kind() == ErrorKind::WouldBlock && count > 0 => {
                            return Ok(count);
                        }
                        Err(error) => return Err(error),
                    }
                    batches += 1;
                }
                let read = self.session.read(place)?;
                self.is_starved = read.is_none();
                match read {
                    Some(0) => return Ok(count),
                    Some(bytes) => (count, place) = (count + bytes, &mut place[bytes..]),
                    None => {}
                }
            }
        }
        Ok(count)
    }

    /// The session must have taken all that the inbox had.
    fn fill_inbox(&mut self, socket: &TcpStream, spare: &mut SpareBuffers) -> io::Result<usize> {
        let Buffers { inbox, unread, .. } = self.session.buffers();
        if inbox.len() < BATCH_BYTES {
            (*inbox, *unread) = (mem::take(&mut spare.inbox), 0..0);
            inbox.resize(BATCH_BYTES, 0);
        }
        *unread = 0..net::recv(socket, &mut inbox[..], RecvFlags::DONTWAIT)?.0;
        Ok(unread.end)
    }

    fn return_inbox(&mut self, spare: &mut SpareBuffers) {
        let Buffers { inbox, unread, .. } = self.session.buffers();
        if unread.start == unread.end && !inbox.is_empty() {
            (spare.inbox, *unread) = (mem::take(inbox), 0..0);
        }
    }

    /// What this does not report as sent must be at the start of `from` in the next call.
    pub fn send(
        &mut self,
        socket: &TcpStream,
        from: &[IoSlice<'_>],
        spare: &mut SpareBuffers,
    ) -> io::Result<usize> {
        if self.stage != Stage::Established {
            let shaken = self.handshake(socket, spare);
            self.return_inbox(spare);
            shaken?;
        }
        if self.unsent.is_empty() {
            self.encrypt(from, spare)?;
        }
        let mut count = 0;
        while count == 0 && !self.unsent.is_empty() {
            self.send_outbox(socket)?;
            while let Some((_, bytes)) = self.unsent.pop_front_if(|(end, _)| *end <= self.sent) {
                count += bytes;
            }
        }
        let outbox = &mut self.session.buffers().outbox;
        if self.sent == outbox.len() {
            (spare.outbox, self.sent) = (mem::take(outbox), 0);
            spare.outbox.clear();
        }
        Ok(count)
    }

    /// Makes a batch of records of the start of `from`.
    fn encrypt(&mut self, from: &[IoSlice<'_>], spare: &mut SpareBuffers) -> Result<(), TlsError> {
        let outbox = &mut self.session.buffers().outbox;
        if outbox.is_empty() {
            *outbox = mem::take(&mut spare.outbox);
            outbox.reserve_exact(BATCH_BYTES);
        }
        let joined = &mut spare.plain;
        joined.clear();
        for piece in from {
            let mut piece = &piece[..];
            while !piece.is_empty() {
                if self.unsent.len() == BATCH_BYTES / RECORD_BYTES {
                    return Ok(());
                }
                let part;
                (part, piece) = piece.split_at(piece.len().min(RECORD_BYTES - joined.len()));
                if part.len() == RECORD_BYTES {
                    self.add_record(part)?;
                    continue;
                }
                joined.extend_from_slice(part);
                if joined.len() == RECORD_BYTES {
                    self.add_record(joined)?;
                    joined.clear();
                }
            }
        }
        if joined.is_empty() { Ok(()) } else { self.add_record(joined) }
    }

    fn add_record(&mut self, plain: &[u8]) -> Result<(), TlsError> {
        self.session.write(plain)?;
        self.unsent.push_back((self.session.buffers().outbox.len(), plain.len()));
        Ok(())
    }

    fn send_outbox(&mut self, socket: &TcpStream) -> io::Result<()> {
        let waiting = &self.session.buffers().outbox[self.sent..];
        self.sent += net::send(socket, waiting, SEND_FLAGS)?;
        Ok(())
    }

    /// Would block until the host's handshake is over.
    #[cold]
    fn handshake(&mut self, socket: &TcpStream, spare: &mut SpareBuffers) -> io::Result<()> {
        for _ in 0..MAX_BATCHES {
            let is_over = self.session.handshake()?;
            while self.sent < self.session.buffers().outbox.len() {
                self.send_outbox(socket)?;
            }
            if is_over {
                self.stage = Stage::Established;
                return Ok(());
            }
            match self.fill_inbox(socket, spare) {
                Ok(0) => return Err(TlsError::HungUp.into()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                    return Err(TlsError::HungUp.into());
                }
                Err(error) => return Err(error),
            }
            let is_record =
                matches!(self.session.buffers().inbox[0], HANDSHAKE_RECORD | ALERT_RECORD);
            if mem::replace(&mut self.stage, Stage::Answered) == Stage::Unanswered && !is_record {
                return Err(TlsError::NotTls.into());
            }
        }
        Err(TlsError::Broken("its handshake has no end".into()).into())
    }
}
