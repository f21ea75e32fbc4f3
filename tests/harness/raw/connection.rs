//! PDUs on a socket.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use crc32c::crc32c;
use farblock_nvme::tcp::Violation;
use farblock_nvme::tcp::{Common, Digests, Initialize, Layout, PduFlags, PduKind, Terminate};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::DEADLINE;

/// A PDU from the target, whose digests were right.
#[derive(Debug)]
pub struct Pdu {
    /// The common header (CH).
    pub common: Common,
    /// The data (DATA).
    pub data: Vec<u8>,
    header: Vec<u8>,
}

impl Pdu {
    /// The whole header, as the type of this kind of PDU.
    pub fn header<H: FromBytes>(&self) -> H {
        H::read_from_bytes(&self.header).expect("a header of that type")
    }
}

/// A TCP connection to a target.
pub struct Connection {
    stream: TcpStream,
    digests: Digests,
    /// MAXH2CDATA: the most data that the target takes in one PDU.
    pub max_data_bytes: usize,
}

impl Connection {
    /// Connects to `tcp://IP:PORT`, and sends nothing.
    #[track_caller]
    pub fn silent(address: &str) -> Self {
        Self::over(TcpStream::connect(address.strip_prefix("tcp://").unwrap()).unwrap())
    }

    /// Like [`Self::silent`], from another of this machine's addresses.
    #[track_caller]
    pub fn silent_from(source: Ipv4Addr, address: &str) -> Self {
        let to: SocketAddr = address.strip_prefix("tcp://").unwrap().parse().unwrap();
        let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
        let socket = net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
        net::bind(&socket, &SocketAddr::from((source, 0))).unwrap();
        net::connect(&socket, &to).unwrap();
        Self::over(socket.into())
    }

    fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_write_timeout(Some(DEADLINE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream, digests: Digests::new(), max_data_bytes: 0 }
    }

    /// Connects, and agrees on these digests.
    #[track_caller]
    pub fn open(address: &str, digests: Digests) -> Self {
        let mut connection = Self::silent(address);
        let mut request = Initialize::default();
        request.digests = digests;
        connection.send(&connection.encode(PduKind::INITIALIZE_REQUEST, false, &request, &[]));
        let pdu = connection.receive().expect("an answer to ICReq");
        assert_eq!(pdu.common.kind, PduKind::INITIALIZE_RESPONSE);
        let response: Initialize = pdu.header();
        assert_eq!((response.digests, response.alignment()), (digests, Ok(4)));
        let max_data_bytes = response.limit.get() as usize;
        assert!(max_data_bytes >= 4096 && max_data_bytes.is_multiple_of(4));
        Self { digests, max_data_bytes, ..connection }
    }

    /// The bytes of a correct PDU, for a test to send or to damage. The common header is filled in.
    pub fn encode<H>(&self, kind: PduKind, last: bool, header: &H, data: &[u8]) -> Vec<u8>
    where
        H: IntoBytes + Immutable,
    {
        let layout = Layout::new(kind, data.len(), self.digests, 4);
        let common = Common::new(kind, PduFlags::new().with_last(last), &layout);
        let mut bytes = [common.as_bytes(), &header.as_bytes()[size_of::<Common>()..]].concat();
        if layout.header_digest {
            bytes.extend(crc32c(&bytes).to_le_bytes());
        }
        bytes.extend(data);
        if layout.data_digest {
            bytes.extend(crc32c(data).to_le_bytes());
        }
        bytes
    }

    /// Sends bytes. If the target has closed the connection, the next receive tells.
    pub fn send(&mut self, bytes: &[u8]) {
        if let Err(error) = self.stream.write_all(bytes) {
            let closed = matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
            assert!(closed, "cannot send: {error}");
        }
    }

    /// Says that nothing more will be sent.
    pub fn finish(&mut self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Write);
    }

    /// Ends the connection with a TCP reset.
    pub fn reset(self) {
        sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO)).unwrap();
    }

    /// Whether the target has closed it by now, whatever is still unread.
    pub fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())).unwrap() > 0
    }

    /// Waits until the target has sent something, and leaves that unread.
    #[track_caller]
    pub fn wait_until_readable(&self) {
        assert_eq!(self.stream.peek(&mut [0]).unwrap(), 1);
    }

    /// The next PDU, or `None` once the target has closed the connection.
    #[track_caller]
    pub fn receive(&mut self) -> Option<Pdu> {
        let mut header = self.take(size_of::<Common>())?;
        let common = Common::read_from_bytes(&header).unwrap();
        let layout = common.layout(self.digests).expect("a well-formed PDU");
        assert_eq!(layout.padding, 0, "nobody asked for padding");
        header.extend(self.take(layout.header - header.len())?);
        if layout.header_digest {
            assert_eq!(self.take(4)?, crc32c(&header).to_le_bytes(), "the header's digest");
        }
        let data = self.take(layout.data)?;
        if layout.data_digest {
            assert_eq!(self.take(4)?, crc32c(&data).to_le_bytes(), "the data's digest");
        }
        Some(Pdu { common, data, header })
    }

    /// Expects the target to close the connection with no PDU other than a C2HTermReq, and gives
    /// the reason in that.
    #[track_caller]
    pub fn expect_close(&mut self) -> Option<Violation> {
        let pdu = self.receive()?;
        assert_eq!(pdu.common.kind, PduKind::TARGET_TERMINATE, "{pdu:?}");
        assert!(pdu.data.len() <= 128, "a C2HTermReq quotes at most 128 bytes");
        assert!(self.receive().is_none(), "a C2HTermReq is the last PDU");
        Some(pdu.header::<Terminate>().into())
    }

    #[track_caller]
    fn take(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        match self.stream.read_exact(&mut bytes).map_err(|error| error.kind()) {
            Ok(()) => Some(bytes),
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
            Err(kind) => panic!("the target neither answered nor closed: {kind}"),
        }
    }
}
