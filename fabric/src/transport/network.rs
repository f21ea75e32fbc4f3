//! How a connection uses the network: where it leaves from, and its traffic class.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use if_addrs::{IfAddr, Interface};

use crate::parse_time;

/// The settings that both ends of a connection have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NetworkOptions {
    /// The IP header's type of service (ToS) or traffic class, which is four times the DSCP.
    pub tos: Option<u8>,
    pub ack_timeout: Option<AckTimeout>,
}

/// How long an InfiniBand or RoCE card waits for an acknowledgement before it sends again. Cards
/// count it as an exponent: the time is 4.096 µs times that power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckTimeout(u8);

impl AckTimeout {
    const UNIT: Duration = Duration::from_nanos(4096);

    /// The nearest time that a card can count, from 1 ms to 69 s.
    pub fn near(time: Duration) -> Self {
        Self(time.div_duration_f64(Self::UNIT).log2().round().clamp(8., 24.) as u8)
    }

    pub fn time(self) -> Duration {
        Self::UNIT * (1 << self.0)
    }

    pub(crate) fn exponent(self) -> u8 {
        self.0
    }
}

impl FromStr for AckTimeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // SPDK's setting is the exponent, which must not pass for seconds.
        let is_bare = text.trim().parse::<f64>().is_ok();
        let range = Duration::from_millis(1)..=Duration::from_secs(70);
        let time = parse_time(text).ok().filter(|time| !is_bare && range.contains(time));
        time.map(Self::near).ok_or("give a time from 1ms to 70s with its unit, as in 67ms".into())
    }
}

/// Reads a ToS byte, in decimal or as `0x68`.
pub fn parse_tos(text: &str) -> Result<u8, String> {
    let tos = text.strip_prefix("0x").map_or(text.parse(), |hex| u8::from_str_radix(hex, 16));
    tos.map_err(|_| "give a number up to 255. It is four times the DSCP, so 104 for DSCP 26".into())
}

/// The index of the interface that has this address.
pub fn interface_with(ip: IpAddr) -> Option<u32> {
    if_addrs::get_if_addrs().ok()?.into_iter().find(|it| it.ip() == ip)?.index
}

/// Why no other machine can reach this one at `ip`, if that is so.
pub fn address_fault(ip: IpAddr) -> Option<String> {
    let all =
        if_addrs::get_if_addrs().ok().filter(|_| !ip.is_unspecified() && !ip.is_loopback())?;
    let own = Vec::from_iter(all.iter().filter(|it| it.ip() == ip));
    match own.first() {
        None => Some(format!("this machine no longer has the address {ip}")),
        Some(first) if !own.iter().any(|it| it.is_oper_up()) => {
            Some(format!("the link of {} is down", first.name))
        }
        Some(_) => None,
    }
}

impl fmt::Display for AckTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}ms", self.time().as_millis())
    }
}

/// How a host makes a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectOptions {
    /// `None` leaves the choice to the routing table.
    pub source: Option<Source>,
    pub network: NetworkOptions,
}

/// The local end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Its port is 0.
    pub address: SocketAddr,
    /// The index of the interface, if the user named one. TCP is then bound to that too.
    pub interface: Option<u32>,
}

impl Source {
    /// The source that `name`, an IP address or an interface, stands for on the way to `to`.
    pub fn find(name: &str, to: IpAddr) -> io::Result<Self> {
        let missing = |text: String| io::Error::new(io::ErrorKind::AddrNotAvailable, text);
        let (all, family) = (if_addrs::get_if_addrs()?, if to.is_ipv4() { "IPv4" } else { "IPv6" });
        match name.parse::<IpAddr>() {
            Ok(ip) if ip.is_ipv4() != to.is_ipv4() => {
                Err(missing(format!("the source {ip} cannot reach an {family} address")))
            }
            Ok(ip) => match all.iter().find(|it| it.ip() == ip) {
                None if !ip.is_loopback() => Err(missing(format!(
                    "this machine does not have the source address {ip}. See `ip address`"
                ))),
                found => Ok(Self::at(ip, found.and_then(|it| it.index), None)),
            },
            Err(_) => {
                let own = all.iter().filter(|it| it.name == name);
                let best =
                    own.filter(|it| can_reach(it.ip(), to)).min_by_key(|it| !is_near(it, to));
                best.map(|it| Self::at(it.ip(), it.index, it.index)).ok_or_else(|| {
                    missing(format!(
                        "this machine has no interface {name} with an {family} address. See `ip \
                         address`"
                    ))
                })
            }
        }
    }

    fn at(ip: IpAddr, zone: Option<u32>, interface: Option<u32>) -> Self {
        let address = match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, 0, 0, zone.unwrap_or(0)).into()
            }
            _ => (ip, 0).into(),
        };
        Self { address, interface }
    }

    /// `to`, in this source's zone if it is link-local and names none.
    pub fn complete(&self, mut to: SocketAddr) -> SocketAddr {
        if let (SocketAddr::V6(to), SocketAddr::V6(own)) = (&mut to, self.address)
            && to.ip().is_unicast_link_local()
            && to.scope_id() == 0
        {
            to.set_scope_id(own.scope_id());
        }
        to
    }
}

/// Whether both are of one family, and link-local or not alike.
fn can_reach(own: IpAddr, to: IpAddr) -> bool {
    match (own, to) {
        (IpAddr::V6(own), IpAddr::V6(to)) => {
            own.is_unicast_link_local() == to.is_unicast_link_local()
        }
        _ => own.is_ipv4() == to.is_ipv4(),
    }
}

/// Whether `to` is in the subnet of an interface's address.
fn is_near(interface: &Interface, to: IpAddr) -> bool {
    match (&interface.addr, to) {
        (IfAddr::V4(own), IpAddr::V4(to)) => own.ip & own.netmask == to & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(to)) => own.ip & own.netmask == to & own.netmask,
        _ => false,
    }
}

#[test]
fn an_ack_timeout_is_the_nearest_that_a_card_counts() {
    // The InfiniBand specification's table has 67.1 ms for 14, and 1.07 s for 18.
    for (millis, exponent) in [(0, 8), (1, 8), (60, 14), (70, 14), (1000, 18), (u64::MAX, 24)] {
        assert_eq!(AckTimeout::near(Duration::from_millis(millis)).exponent(), exponent);
    }
    assert_eq!(AckTimeout(14).to_string(), "67ms");
    assert!((8..=24).map(AckTimeout).all(|it| it.to_string().parse() == Ok(it)));
    assert!(["14", "0ms", "2m", "soon"].iter().all(|it| it.parse::<AckTimeout>().is_err()));
}
