//! Asking the kernel how it would reach an address, as `ip route get` does. No packet is sent.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Debug, Default)]
pub struct Route {
    /// The index of the interface that packets leave by.
    pub interface: u32,
    pub source: Option<IpAddr>,
    pub gateway: Option<IpAddr>,
    /// The address is this machine's own.
    pub is_local: bool,
}

/// `struct nlmsghdr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

/// `struct rtmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    family: u8,
    destination_bits: u8,
    unused: [u8; 5],
    kind: u8,
    flags: u32,
}

/// The length and kind that come before an attribute's value.
type Attribute = [u16; 2];

pub fn to(peer: SocketAddr) -> io::Result<Route> {
    let (family, ip) = match peer.ip().to_canonical() {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    let message = Message {
        family: family as u8,
        destination_bits: ip.len() as u8 * 8,
        ..Message::default()
    };
    let mut body = message.as_bytes().to_vec();
    let mut attach = |kind, value: &[u8]| {
        body.extend([(size_of::<Attribute>() + value.len()) as u16, kind].as_bytes());
        body.extend(value);
    };
    attach(libc::RTA_DST, &ip);
    if let SocketAddr::V6(peer) = peer {
        attach(libc::RTA_OIF, peer.scope_id().as_bytes());
    }
    let header = Header {
        length: (size_of::<Header>() + body.len()) as u32,
        kind: libc::RTM_GETROUTE,
        flags: libc::NLM_F_REQUEST as u16,
        ..Header::default()
    };

    let kernel = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    send(&kernel, &[header.as_bytes(), &body].concat(), SendFlags::empty())?;
    // The kernel has answered by the time that the send returns.
    let mut answer = [0; 4096];
    let (length, _) = recv(&kernel, &mut answer, RecvFlags::DONTWAIT)?;
    parse(&answer[..length]).unwrap_or_else(|| Err(io::Error::other("the answer is cut short")))
}

fn parse(answer: &[u8]) -> Option<io::Result<Route>> {
    let (header, body) = Header::read_from_prefix(answer).ok()?;
    if header.kind != libc::RTM_NEWROUTE {
        return Some(Err(io::Error::from_raw_os_error(-i32::read_from_prefix(body).ok()?.0)));
    }
    let (message, mut rest) = Message::read_from_prefix(body).ok()?;
    let mut route = Route { is_local: message.kind == libc::RTN_LOCAL, ..Route::default() };
    while let Ok(([length, kind], _)) = Attribute::read_from_prefix(rest) {
        let value = rest.get(size_of::<Attribute>()..length.into())?;
        let v4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
        let ip = v4.or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok();
        match kind {
            libc::RTA_OIF => route.interface = u32::read_from_bytes(value).ok()?,
            libc::RTA_PREFSRC => route.source = ip,
            libc::RTA_GATEWAY => route.gateway = ip,
            _ => {}
        }
        rest = rest.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
    }
    Some(Ok(route))
}
