//! Asks the kernel how it would reach an address, as `ip route get` does. No packet is sent.

use std::io;
use std::net::{IpAddr, SocketAddr};

use farblock_fabric::Source;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::AddressFamily::{Inet, Inet6};
use netlink_packet_route::RouteNetlinkMessage::{GetRoute, NewRoute};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};

#[derive(Debug, Default)]
pub struct Route {
    pub interface: u32,
    pub source: Option<IpAddr>,
    pub gateway: Option<IpAddr>,
    pub is_local: bool,
}

pub fn to(peer: SocketAddr, from: Option<Source>) -> io::Result<Route> {
    let reply = query(peer, from)?;
    let mut route = Route { is_local: reply.header.kind == RouteType::Local, ..Route::default() };
    let ip = |address| match address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    };
    for attribute in reply.attributes {
        match attribute {
            RouteAttribute::Oif(index) => route.interface = index,
            RouteAttribute::PrefSource(address) => route.source = ip(address),
            RouteAttribute::Gateway(address) => route.gateway = ip(address),
            _ => {}
        }
    }
    Ok(Route { source: from.map(|it| it.address.ip()).or(route.source), ..route })
}

/// Sends RTM_GETROUTE, and returns the kernel's reply.
fn query(peer: SocketAddr, from: Option<Source>) -> io::Result<RouteMessage> {
    let (ip, mut message) = (peer.ip().to_canonical(), RouteMessage::default());
    (message.header.address_family, message.header.destination_prefix_length) =
        if ip.is_ipv4() { (Inet, 32) } else { (Inet6, 128) };
    message.attributes.push(RouteAttribute::Destination(ip.into()));
    if let Some(source) = from {
        message.header.source_prefix_length = message.header.destination_prefix_length;
        message.attributes.push(RouteAttribute::Source(source.address.ip().into()));
    }
    let zone = if let SocketAddr::V6(peer) = peer { Some(peer.scope_id()) } else { None };
    message.attributes.extend(from.and_then(|it| it.interface).or(zone).map(RouteAttribute::Oif));
    let mut request = NetlinkMessage::from(GetRoute(message));
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut buffer = [0; 4096];
    request.serialize(&mut buffer);

    let kernel = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    send(&kernel, &buffer[..request.buffer_len()], SendFlags::empty())?;
    // The kernel has replied by the time that the send returns.
    let (length, _) = recv(&kernel, &mut buffer, RecvFlags::DONTWAIT)?;
    match NetlinkMessage::deserialize(&buffer[..length]).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(NewRoute(reply)) => Ok(reply),
        NetlinkPayload::Error(error) => Err(error.to_io()),
        _ => Err(io::Error::other("its reply is not a route")),
    }
}
