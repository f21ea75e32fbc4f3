use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use farblock_nvme::auth::{Hash, Names};
use farblock_nvme::tls::{Form, Psk, TlsKey};
use proptest::prelude::*;
use rustix::net::sockopt;

use super::*;

struct End {
    socket: TcpStream,
    records: Records,
    spare: SpareBuffers,
}

/// `None` if it would block.
fn ready(outcome: io::Result<usize>) -> Option<io::Result<usize>> {
    Some(outcome).filter(|it| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::WouldBlock))
}

impl End {
    fn send(&mut self, from: &[IoSlice<'_>]) -> Option<io::Result<usize>> {
        ready(self.records.send(&self.socket, from, &mut self.spare))
    }

    fn receive(&mut self, into: &mut [u8]) -> Option<io::Result<usize>> {
        let (first, second) = into.split_at_mut(into.len() / 3);
        let places = &mut [first, second].map(IoSliceMut::new);
        ready(self.records.receive(&self.socket, places, &mut self.spare))
    }
}

fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        assert!(Instant::now() < deadline, "it never happened");
        if let Some(outcome) = step() {
            return outcome;
        }
    }
}

fn psk(hash: Hash) -> Psk {
    let names = Names { host: "host".parse().unwrap(), subsystem: "subsystem".parse().unwrap() };
    TlsKey::generate(hash).psk(&names, Form::ALL[2]).unwrap()
}

/// A host that has sent its ClientHello through a socket that holds less than a batch.
fn hello(psk: &Psk) -> (End, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sockopt::set_socket_send_buffer_size(&socket, 40 << 10).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut host =
        End { socket, records: Records::connecting(psk).unwrap(), spare: Default::default() };
    assert!(host.send(&[]).is_none());
    (host, listener.accept().unwrap().0)
}

fn pair(hash: Hash) -> (End, End) {
    let right = psk(hash);
    let (mut host, accepted) = hello(&right);
    let mut handshake = Handshake::new(accepted.into());
    let offered =
        until(|| Some(handshake.advance().unwrap()).filter(|it| *it != HandshakeStep::Waiting));
    assert_eq!(offered, HandshakeStep::Hello(vec![right.identity.to_string().into()]));
    assert_eq!(handshake.try_key(&psk(hash)), Err(KeyMismatch::Binder));
    assert_eq!(handshake.try_key(&right), Ok(()));
    until(|| {
        host.send(&[]).transpose().unwrap();
        (handshake.advance().unwrap() == HandshakeStep::Done).then_some(())
    });
    let stream = handshake.finish();
    (host, End { socket: stream.socket, records: *stream.tls.unwrap(), spare: Default::default() })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn bytes_arrive_whole_however_they_are_cut_and_only_once_they_count_as_sent(
        piece in prop_oneof![1..200usize, 16_000..17_000usize, Just(1 << 20)],
        room in prop_oneof![500..2000usize, 16_000..400_000usize],
        hash in prop_oneof![Just(Hash::Sha256), Just(Hash::Sha384)],
    ) {
        let (mut host, mut target) = pair(hash);
        let data = Vec::from_iter((0..150_000u32).flat_map(u32::to_le_bytes));
        let (mut sent, mut received, mut place) = (0, Vec::<u8>::new(), vec![0; room]);
        until(|| {
            let pieces = |sent: usize| Vec::from_iter(data[sent..].chunks(piece).take(128).map(IoSlice::new));
            while sent < data.len() && let Some(count) = host.send(&pieces(sent)) {
                sent += count.unwrap();
            }
            let count = target.receive(&mut place).map_or(0, Result::unwrap);
            received.extend(&place[..count]);
            assert!(received.len() <= sent);
            (received.len() == data.len()).then_some(())
        });
        prop_assert!(received == data);
        drop(host);
        prop_assert_eq!(until(|| target.receive(&mut place)).unwrap(), 0);
    }
}

#[test]
fn a_forged_record_breaks_the_connection() {
    let (mut host, mut target) = pair(Hash::Sha256);
    host.socket.write_all(&[&[0x17, 3, 3, 0, 40][..], &[7; 40]].concat()).unwrap();
    let error = until(|| target.receive(&mut [0; 99])).unwrap_err();
    assert!(matches!(error.downcast(), Ok(TlsError::Broken(_))));
}

#[test]
fn a_host_tells_a_refusal_from_a_hang_up_and_from_plain_text() {
    let refusal = [0x15, 3, 3, 0, 2, 2, 115];
    for (answer, expected) in [
        (&refusal[..], TlsError::Refused(Alert::UNKNOWN_PSK_IDENTITY)),
        (&[], TlsError::HungUp),
        (&[3, 0, 24, 0, 24, 0, 0, 0], TlsError::NotTls),
    ] {
        let (mut host, mut target) = hello(&psk(Hash::Sha256));
        assert!(target.read(&mut [0; 4096]).unwrap() > 0);
        target.write_all(answer).unwrap();
        drop(target);
        let error = until(|| host.send(&[IoSlice::new(b"secret")])).unwrap_err();
        assert_eq!(error.downcast::<TlsError>().unwrap(), expected);
    }
}
